"""The primitive that multiplies a sum out through the product that it reads."""

from __future__ import annotations

from nautilus.errors import ScheduleError
from nautilus.ir import freedoms
from nautilus.ir.expr import op
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule.formula import Formula, element_of
from nautilus.schedule.linearity import Expansion
from nautilus.schedule.primitives.base import primitive
from nautilus.schedule.primitives.checks import reduction_of, require_unscheduled_reduction
from nautilus.schedule.record import AnySchedule, StageRef


@primitive
def expand(schedule: AnySchedule, tensor: StageRef, inner: StageRef) -> Tensor:
    """Writes the sum `inner` out in a sum that is linear in it, in float64, and returns the sum over both.

    What is only added to `inner` gets a sum of its own. `sum_first` can then choose another order.
    """
    stage, source = schedule[tensor], schedule[inner]
    formula = reduction_of(stage)
    if not (found := Expansion.of(formula, source.tensor, reduction_of(source), schedule.ranges())):
        cause = f"{stage.name} must be linear in {source.name}, and both float32 sums with no condition,"
        raise ScheduleError(f"{cause} of factors whose products fit float64.")
    require_unscheduled_reduction(stage, "expand")
    terms = stage.new_stage("terms", found.terms)
    total: Expr = element_of(terms)
    if found.rest:
        total = op("add", total, element_of(stage.new_stage("rest", found.rest)))
    stage.set_reduction(Formula(formula.axes, total))
    schedule.freedoms |= dict.fromkeys([freedoms.REORDERED, freedoms.FACTOR_MOVED])
    return terms
