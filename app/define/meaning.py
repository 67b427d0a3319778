"""What a formula says and asks for: its mathematics, its work, and its stages with their launches."""

import html
from collections.abc import Mapping

import streamlit as st

from app.ui import theme, widgets, words
from app.ui.widgets import Fact
from app.work import Design, root_of
from nautilus import algebra
from nautilus.ir.tensor import Program, Tensor
from nautilus.schedule import Stage

_MOST_FORMULAS = 24
_LONGEST_LATEX = 20_000
_GRAPH = """digraph {{
graph [rankdir=LR bgcolor=transparent nodesep=0.2 ranksep=0.35 pad=0.05 fontname=Helvetica fontsize=10
       style="rounded,dashed" color="{grey}" labeljust=l]
node [shape=box style="rounded,filled" fontname=Helvetica fontsize=12 margin="0.12,0.07"]
edge [color="{grey}" arrowsize=0.6]
{body}
}}"""


def typeset(design: Design) -> None:
    program = design.program
    stages = [tensor for tensor in program.tensors if tensor.body]
    with st.container(border=True, key="nt-typeset", gap=None):
        for tensor in stages[:_MOST_FORMULAS]:
            show_latex(algebra.latex(tensor, program.names), program.names[tensor])
        if len(stages) > _MOST_FORMULAS:
            widgets.note(f"… and {len(stages) - _MOST_FORMULAS} more stages.")


def show_latex(text: str, name: str) -> None:
    if len(text) <= _LONGEST_LATEX:
        st.latex(text, width="content")
    else:
        widgets.note(f"The formula of {name} is too long to typeset.")


def workload(design: Design) -> None:
    work = design.workload
    roofline = work.roofline(design.target, design.work.tf32)
    balance = roofline.peak_flops / roofline.peak_bytes
    widgets.facts(
        [
            Fact(
                "[[Arithmetic|FLOP]]",
                words.operations(work.flops),
                f"{words.duration(roofline.compute_us)} at the peak",
            ),
            Fact(
                "[[Least bytes]]",
                words.size(work.least_bytes),
                f"{words.duration(roofline.memory_us)} at the peak",
            ),
            Fact(
                "[[Intensity]]",
                f"{words.number(work.intensity)} FLOP/B",
                f"the GPU balances at {words.number(balance)}",
            ),
            Fact("[[Roofline]] floor", words.duration(roofline.floor_us), f"set by {roofline.limiter}"),
        ]
    )


def stage_graph(design: Design) -> None:
    """The formula's tensors. A frame holds a stored one, with those that are computed on the way to it."""
    program, schedule = design.program, design.schedule
    numbers = {tensor: number for number, tensor in enumerate(program.tensors)}
    holders = {tensor: _holder(stage, program) for tensor in numbers if (stage := schedule.producer(tensor))}
    owners = {stage: tensor for tensor, stage in holders.items() if not stage.inlined}
    launches: dict[Tensor, list[str]] = {}
    for number, launch in enumerate(design.lowered.module.launches, 1):
        launches.setdefault(_served_by(schedule[launch.name], owners), []).append(str(number))

    frames: dict[Tensor, set[Tensor]] = {}  # an inlined tensor is computed wherever it is read
    nodes: dict[Tensor | None, list[str]] = {stored: [] for stored in (None, *launches)}
    for tensor in reversed(program.tensors):
        stage = holders.get(tensor)
        if stage and not stage.inlined:
            frames[tensor] = {_served_by(stage, owners)}
        for operand in tensor.operands:
            frames.setdefault(operand, set()).update(frames.get(tensor, ()))
        own = frames.get(tensor, set()) & launches.keys() if tensor.body else set()
        scope = "global" if not tensor.body else stage.scope if stage and not stage.inlined else "inlined"
        nodes[own.pop() if len(own) == 1 else None].append(
            f"{numbers[tensor]} {_node(program, tensor, scope)}"
        )

    lines = nodes[None][::-1]
    for stored, listed in launches.items():
        label = f"launch{'es' * (len(listed) > 1)} {', '.join(listed)}"
        lines += [f'subgraph cluster_{numbers[stored]} {{ label="{label}"', *nodes[stored], "}"]
    lines += [f"{numbers[source]} -> {numbers[tensor]}" for tensor in numbers for source in tensor.operands]
    with st.container(key="nt-stages"):
        st.graphviz_chart(_GRAPH.format(grey=theme.MUTED, body="\n".join(lines)))
    for stored, listed in launches.items():
        if len(listed) > 1:
            parts = ", then ".join(design.lowered.module.launches[int(number) - 1].name for number in listed)
            name = program.names.get(stored, stored.name)
            widgets.note(f"This schedule takes {len(listed)} [[launches]] for {name}: {parts}.")


def _holder(stage: Stage, program: Program) -> Stage:
    """Of a tensor's values. Where only its last factor is inlined, that is the stage of its reduction."""
    sources = (load.source for load in stage.formula.loads if load.source not in program.names)
    return next(filter(None, map(stage.schedule.producer, sources)), stage) if stage.inlined else stage


def _served_by(stage: Stage, owners: Mapping[Stage, Tensor]) -> Tensor:
    """The formula's stored tensor that the stage's launch works toward, such as C for C_partial."""
    root = root_of(stage)
    readers = stage.schedule.readers(root.tensor)
    if readers and root not in owners:
        return _served_by(readers[0], owners)
    return owners.get(root, root.tensor)


def _node(program: Program, tensor: Tensor, scope: str) -> str:
    place = {"shared": "in shared memory", "local": "in registers", "inlined": "inlined"}.get(scope)
    detail = place or f"{tensor.dtype}<br/>{words.shape(tensor.shape) if tensor.shape else 'scalar'}"
    colour = theme.LEVELS.get(theme.LEVEL_OF_SCOPE.get(scope, ""), theme.MUTED)
    label = f'<<b>{html.escape(program.names[tensor])}</b><br/><font point-size="10">{detail}</font>>'
    return f'[label={label} color="{colour}" fillcolor="{colour}30"]'
