"""Primitives for running sums and recurrences."""

from nautilus.errors import ScheduleError
from nautilus.ir import dtypes, freedoms
from nautilus.ir.index import Var
from nautilus.ir.tensor import Tensor
from nautilus.schedule.arguments import whole_number
from nautilus.schedule.factors import may_overflow_by_order
from nautilus.schedule.prefixes import Prefix
from nautilus.schedule.primitives.base import primitive
from nautilus.schedule.primitives.checks import reduction_of, require_unplaced, require_unscheduled_reduction
from nautilus.schedule.record import AnySchedule, StageRef
from nautilus.schedule.recurrences import Affine, in_parts


@primitive
def running(schedule: AnySchedule, tensor: StageRef) -> Tensor:
    """Turns a reduction over a prefix or a suffix into a recurrence, which takes each term once.

    Returns the recurrence, which `tensor` then only reads.
    """
    stage = schedule[tensor]
    formula = reduction_of(stage)
    if not (prefix := Prefix.of(formula)):
        cause = f"{stage.name} is no reduction over j <= i or j >= i whose terms are the same for every i."
        raise ScheduleError(cause, "factor_out moves a factor that depends on i.")
    require_unscheduled_reduction(stage, "running")
    reorders = prefix.backward and formula.rounds_by_order
    if reorders:
        schedule.freedoms[freedoms.REORDERED] = None
    wide = reorders and formula.term.dtype == "float32" and may_overflow_by_order(formula, schedule.ranges())
    stage.set_reduction(prefix.as_recurrence(formula, stage.new_stage, wide))
    return schedule.tensor(stage.formula.loads[-1].source)


@primitive
def split_scan(schedule: AnySchedule, tensor: StageRef, factor: int, reduce: bool = False) -> Tensor:
    """Lets blocks share an affine recurrence: it starts afresh every `factor` steps, from a carry.

    New stages run each part alone, and scan the parts' results. Split the axis by `factor` afterwards.
    With `reduce`, a part of a plain running sum, maximum or minimum is totalled by a reduction instead.
    """
    stage, span = schedule[tensor], whole_number(factor, "factor", least=2)
    formula = stage.written_out
    if not (affine := Affine.of(formula)) or not isinstance(formula.carried[0].at.atom, Var):
        cause = f"{stage.name} is no whole recurrence of the form a * h + b, max(h, b) or min(h, b)"
        raise ScheduleError(f"{cause}, in a type of 32 or 64 bits.")
    require_unplaced(stage, "split_scan")
    stage.formula = in_parts(formula, affine, span, stage.new_stage, bool(reduce))
    if affine.combiner == "add" and formula.term.dtype in dtypes.FLOATS:
        schedule.freedoms[freedoms.REORDERED] = None
    return stage.tensor
