"""The part of a design that belongs to one launch. Of a long program, the pages show only that."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from app.titles import MAX_TITLE
from app.work import Design, Work, root_of
from nautilus import frontends
from nautilus.ir.tensor import Compute, Program, Tensor
from nautilus.schedule import Stage
from nautilus.schedule.record import StageRecord

_MOST_SHOWN_WHOLE = 12  # launches, counted as often as they run


@dataclass(frozen=True)
class Frames:
    """A frame is a stored tensor of the formula, with those that are computed on the way to it."""

    holders: dict[Tensor, Stage]  # of each computed tensor's values
    twins: dict[StageRecord, StageRecord]  # for what a repeat computes on its way, the original's counterpart
    of_tensor: dict[Tensor, set[Tensor]]  # an inlined tensor is in each frame that reads it
    of_call: list[Tensor]


def is_long(design: Design) -> bool:
    return len(design.lowered.module.calls) > _MOST_SHOWN_WHOLE


def writer(design: Design, launch: int) -> Stage:
    lowered = design.lowered
    return design.schedule[lowered.tiles[launch].origin.stage or lowered.module.launches[launch].name]


def stages(design: Design, launch: int) -> list[Stage]:
    """Those of the schedule that have loops in the launch."""
    root = root_of(writer(design, launch))
    return [stage for stage in design.schedule.stages if root_of(stage) is root]


def frame(design: Design, launch: int) -> Tensor:
    """The stored tensor that the launch computes, or helps to."""
    calls = zip(design.lowered.module.calls, frames(design).of_call, strict=True)
    return next(stored for (call, _), stored in calls if call.launch == launch)


def knob_prefixes(design: Design, launch: int) -> set[str | None]:
    """What may stand before the dot in the names of its knobs."""
    return {writer(design, launch).name, design.program.names.get(frame(design, launch))}


def formulas(design: Design, launch: int) -> list[Compute]:
    """Those of the program in the launch's frame."""
    stored, of_tensor = frame(design, launch), frames(design).of_tensor
    return [tensor for tensor in design.program.stages if stored in of_tensor.get(tensor, ())]


def tensors(design: Design, launch: int) -> list[Tensor]:
    """Its formulas, and what they read."""
    near = {tensor for own in formulas(design, launch) for tensor in (own, *own.operands)}
    return [tensor for tensor in design.program.tensors if tensor in near]


def alone(design: Design, launch: int) -> Work:
    """The launch's formulas as a work of their own, whose inputs are what they read."""
    program, printed = design.program, frontends.to_notation(design.program)
    names = program.names | {x.old: program.names[x] for x in program.stages if x.old}
    computed, near = ({names[x] for x in own(design, launch)} for own in (formulas, tensors))
    lines, kept = printed.split("\n"), []
    for statement in ast.parse(printed).body:
        own = lines[statement.lineno - 1 : statement.end_lineno]
        match statement:
            case ast.Assign(_, ast.Call(ast.Name("dynamic"))):
                kept += own
            case ast.AnnAssign(ast.Name(name), ast.Subscript(ast.Name("inout"), plain)) if name in near:
                kept += own if name in computed else [f"{name}: {ast.unparse(plain)}"]
            case ast.AnnAssign(ast.Name(name)) if name in near:
                kept += own
            case ast.Assign([ast.Subscript(ast.Name(name))]) | ast.AugAssign(ast.Subscript(ast.Name(name))):
                kept += own * (name in computed)
    title = names.get(frame(design, launch), design.launch_names[launch])
    return design.work.with_formula("\n".join(kept) + "\n", title[:MAX_TITLE])


@lru_cache(maxsize=32)
def frames(design: Design) -> Frames:
    program, schedule = design.program, design.schedule
    producers = filter(None, map(schedule.producer, program.tensors))
    holders: dict[Tensor, Stage] = {stage.tensor: _holder(stage, program) for stage in producers}
    repeats = (stage.repeats for stage in schedule.stages if stage.repeats)
    twins = {own: twin for repeat in repeats for own, twin in repeat.inside.items()}
    owners = {stage: tensor for tensor, stage in holders.items() if not (stage.inlined or stage in twins)}
    of_tensor: dict[Tensor, set[Tensor]] = {}
    for tensor in reversed(program.tensors):
        if (stage := holders.get(tensor)) and not stage.inlined:
            of_tensor[tensor] = {_served_by(stage, owners)}
        for operand in tensor.operands:
            of_tensor.setdefault(operand, set()).update(of_tensor.get(tensor, ()))
    of_call = [
        _served_by(schedule[call.stage] if call.stage else writer(design, call.launch), owners)
        for call, _ in design.lowered.module.calls
    ]
    return Frames(holders, twins, of_tensor, of_call)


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
