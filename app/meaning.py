"""What a formula says and asks for: its mathematics, its work, and its stages with their launches."""

import html

import streamlit as st

from app import theme, widgets, words
from app.crosslinks import root_of
from app.widgets import Fact
from app.work import Design
from nautilus import algebra, analysis
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Stage

_MOST_FORMULAS = 24
_LONGEST_LATEX = 20_000


def typeset(design: Design) -> None:
    program = design.program
    stages = [tensor for tensor in program.tensors if tensor.body]
    with st.container(border=True, key="nt-typeset", gap=None):
        for tensor in stages[:_MOST_FORMULAS]:
            if len(text := algebra.latex(tensor, program.names)) <= _LONGEST_LATEX:
                st.latex(text, width="content")
            else:
                widgets.note(f"The formula of {program.names[tensor]} is too long to typeset.")
        if len(stages) > _MOST_FORMULAS:
            widgets.note(f"… and {len(stages) - _MOST_FORMULAS} more stages.")


def workload(design: Design) -> None:
    work = analysis.workload(design.program)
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
    """The formula's tensors, and any other that is stored. A frame holds what one launch computes."""
    schedule, program = design.schedule, design.program
    stored = [schedule[launch.name] for launch in design.lowered.module.launches]
    stages = [stage for stage in schedule.stages if stage in stored or stage.tensor in program.names]
    names = program.names | schedule.names
    numbers = {
        tensor: number
        for number, tensor in enumerate(dict.fromkeys([*program.inputs, *(x.tensor for x in stages)]))
    }

    def sources(stage: Stage) -> set[Tensor]:
        """Through the copies that only the schedule has."""
        found: set[Tensor] = set()
        for source in {load.source for load in stage.formula.loads if isinstance(load.source, Tensor)}:
            found |= {source} if source in numbers else sources(schedule[source])
        return found

    def node(tensor: Tensor, scope: str) -> str:
        place = {"shared": "in shared memory", "local": "in registers", "inlined": "inlined"}.get(scope)
        detail = place or f"{tensor.dtype} {words.shape(tensor.shape) if tensor.shape else 'scalar'}"
        colour = theme.LEVELS.get(theme.LEVEL_OF_SCOPE.get(scope, ""), theme.MUTED)
        label = f'<<b>{html.escape(names[tensor])}</b><br/><font point-size="10">{detail}</font>>'
        return f'{numbers[tensor]} [label={label} color="{colour}" fillcolor="{colour}30"]'

    lines = [node(tensor, "global") for tensor in program.inputs]
    launches = {stage: _launches_of(stage) for stage in stages}
    for number, root in enumerate(stored, 1):
        members = (stage for stage in stages if launches[stage] == {root})
        nodes = "\n".join(node(stage.tensor, _place(stage)) for stage in members)
        lines.append(f'subgraph cluster_{number} {{ label="launch {number}"\n{nodes} }}')
    lines += [node(x.tensor, _place(x)) for x in stages if not any(launches[x] == {root} for root in stored)]
    edges = ((numbers[source], numbers[stage.tensor]) for stage in stages for source in sources(stage))
    lines += [f"{start} -> {end}" for start, end in sorted(edges)]
    with st.container(key="nt-stages"):
        st.graphviz_chart(_GRAPH.format(grey=theme.MUTED, body="\n".join(lines)))


def _place(stage: Stage) -> str:
    return "inlined" if stage.inlined else stage.scope


def _launches_of(stage: Stage) -> set[Stage]:
    """An inlined stage is computed in the launch of each reader."""
    readers = [stage]
    for later in stage.schedule.stages:
        if any(x.inlined and load.source is x.tensor for x in readers for load in later.formula.loads):
            readers.append(later)
    return {root_of(reader) for reader in readers if not reader.inlined}


_GRAPH = """digraph {{
graph [rankdir=LR bgcolor=transparent nodesep=0.2 ranksep=0.35 pad=0.05 fontname=Helvetica fontsize=10
       style="rounded,dashed" color="{grey}" labeljust=l]
node [shape=box style="rounded,filled" fontname=Helvetica fontsize=12 margin="0.12,0.07"]
edge [color="{grey}" arrowsize=0.6]
{body}
}}"""
