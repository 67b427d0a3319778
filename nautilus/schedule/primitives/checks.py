"""What several kinds of primitive look up and insist on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nautilus.errors import ScheduleError
from nautilus.ir import expr
from nautilus.ir.expr import Load
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule.arguments import as_list
from nautilus.schedule.formula import Formula
from nautilus.schedule.loops import Loop
from nautilus.schedule.primitives.base import LoopRef
from nautilus.schedule.record import AnySchedule, StageRecord, StageRef
from nautilus.schedule.uses import in_place_order


def unmarked(stage: StageRecord, reference: LoopRef) -> Loop:
    if mark := stage.mark_of(loop := stage.leaf(reference)):
        raise ScheduleError(mark, "Split it before that, and use the parts.")
    return loop


def distinct(loops: list[Loop]) -> list[Loop]:
    for position, loop in enumerate(loops):
        if loop in loops[:position]:
            raise ScheduleError(f"The loop {loop} is named twice.")
    return loops


def require_shared(stage: StageRecord, fate: str) -> None:
    if stage.scope != "shared":
        remedy = 'Apply this to the result of cache_read(..., "shared", ...).'
        raise ScheduleError(f"{stage.name} is not in shared memory, so it cannot be {fate}.", remedy)


def reduction_of(stage: StageRecord) -> Formula:
    if not stage.formula.combiner:
        read = (stage.schedule.producer(load.source) for load in stage.formula.loads)
        names = ", ".join(dict.fromkeys(own.name for own in read if own and own.formula.combiner))
        remedy = f"Name a reduction that it reads: {names}." if names else ""
        raise ScheduleError(f"{stage.name} is not a reduction.", remedy)
    return stage.written_out


def require_unscheduled_reduction(stage: StageRecord, action: str) -> None:
    if any(loop.reduces and (loop.steps or stage.guests(loop)) for loop in stage.tree.loops):
        cause = f"The reduction of {stage.name} has been scheduled already."
        raise ScheduleError(cause, f"Apply {action} first, and schedule the stage that it returns.")


def reads_of(
    schedule: AnySchedule, source: Tensor, readers: Sequence[StageRef], always_expand: bool = False
) -> tuple[dict[StageRecord, Formula], list[Load]]:
    """The readers' formulas, written out if they read `source` through inlined stages; and the reads."""
    actual = schedule.readers(source)
    stages = in_place_order({schedule[reader] for reader in as_list(readers)})
    indirect = [stage for stage in stages if always_expand or stage not in actual]
    formulas = {stage: stage.written_out if stage in indirect else stage.formula for stage in stages}
    reads = [[load for load in formula.loads if load.source is source] for formula in formulas.values()]
    if not reads or not all(reads):
        remedy = f"It is read by: {', '.join(stage.name for stage in actual) or 'nothing'}."
        raise ScheduleError(f"Each reader must be a stage that reads {schedule.names[source]}.", remedy)
    return formulas, list(dict.fromkeys(load for own in reads for load in own))


def redirect(formulas: Mapping[StageRecord, Formula], copies: Mapping[Expr, Expr]) -> None:
    for stage, formula in formulas.items():
        stage.formula = formula.map(lambda part: expr.replace_nodes(part, copies))


def require_unplaced(stage: StageRecord, action: str, in_any_scope: bool = False) -> None:
    claims = [stage.claim_on(loop) for loop in stage.tree.leaves]
    is_placed = (
        stage.inlined or stage.host or stage.cooperation or not (in_any_scope or stage.scope == "global")
    )
    if is_placed or any(claims) or stage.guests():
        cause = next(filter(None, claims), f"{stage.name} has been inlined, placed or shared out already.")
        raise ScheduleError(cause, f"Apply {action} first.")


def require_pure(stage: StageRecord, fate: str, or_recurrence: bool = False) -> None:
    if stage.formula.put or (stage.formula.carried and not or_recurrence):
        kind = "a scatter" if stage.formula.put else "a recurrence"
        raise ScheduleError(f"{stage.name} is {kind}, so it cannot be {fate}.")
