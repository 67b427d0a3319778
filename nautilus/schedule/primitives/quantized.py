"""Primitives for sums of narrow operands and their scales. `schedule/scales.py` has the arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.ir import dtypes, expr, freedoms
from nautilus.ir.expr import all_of, op
from nautilus.ir.tensor import Tensor
from nautilus.schedule import scales
from nautilus.schedule.arguments import as_list, one_of, whole_number
from nautilus.schedule.factors import is_mask
from nautilus.schedule.operands import by_axes, has_computed_subscript, in_bounds_everywhere
from nautilus.schedule.primitives.base import SCOPES, LoopRef, primitive
from nautilus.schedule.primitives.caches import cache_operand
from nautilus.schedule.primitives.checks import reduction_of, require_unscheduled_reduction
from nautilus.schedule.record import AnySchedule, StageRef

_NARROW = ("int8", "uint8", *dtypes.NARROW_FLOATS)


@primitive
def cache_quantized(
    schedule: AnySchedule,
    tensor: StageRef,
    columns: Sequence[LoopRef],
    types: Sequence[str] = (),
    scopes: Sequence[str] = (),
    along: LoopRef | None = None,
    block: int = 32,
) -> tuple[Tensor, ...]:
    """Tiles of a sum's two operands, in `types` that hold them exactly. The second goes with `columns`.

    By default each has the type in which it is stored, and is in shared memory.
    Factors that stay the same for `block` terms in a row of the axis `along`, by default the last, are
    scales. They stay in the term, for `promote` to apply.
    """
    stage, block = schedule[tensor], whole_number(block, "block", 2)
    formula, name = reduction_of(stage), stage.name
    if not {len(as_list(types)), len(as_list(scopes))} <= {0, 2}:
        raise ScheduleError('types and scopes take one entry for each operand, such as ["int8", "uint8"].')
    kept = [axis for loop in as_list(columns) if (axis := stage.find(loop).axis)]
    summed = formula.reduce_axes[-1] if along is None else stage.find(along).axis
    if (
        formula.combiner != "add"
        or summed not in formula.reduce_axes
        or has_computed_subscript(formula.where)
    ):
        raise ScheduleError(
            f"{name} must be a sum over {along or 'some axis'}, with no gather in its condition."
        )
    product, factor = scales.without_scales(formula, summed, block)
    second, first = by_axes(product, kept) if product else (None, None)
    if not (first and second and expr.loads(first) and expr.loads(second)):
        raise ScheduleError(
            f"The term of {name} is no product of two operands, of which one goes with these axes."
        )
    if factor and formula.term.dtype != "float32":
        raise ScheduleError(f"{name} has scales, so it must sum in float32.", "Apply factor_out first.")

    types = types or [expr.loads(value)[0].dtype for value in (first, second)]
    masks = [x for x in expr.conjuncts(formula.where) if is_mask(x, formula)]
    term, lift, parts = scales.spread(formula.term), 1.0, []
    for value, dtype in zip((first, second), types, strict=True):
        known = schedule.ranges().of(value, formula.where)
        if not (stored := scales.as_stored(value, one_of(dtype, _NARROW, "narrow type"), known)):
            raise ScheduleError(f"{dtype} is not sure to hold {value}.", "cache_operands can round it.")
        own = [x for x in masks if x.vars.isdisjoint(kept) == (value is first)]
        stored = in_bounds_everywhere(stored) if masks else stored
        parts.append(op("where", all_of(own), stored, expr.const(0, dtype)))
        term, power = scales.with_stand_in(term, value, known)
        lift *= power

    product = op("mul", *(expr.cast(part, term.dtype) for part in parts))
    if factor:
        lifted = op("mul", product, in_bounds_everywhere(term) if masks else term)
        product = op("mul", lifted, expr.const(1 / lift, term.dtype)) if lift > 1 else lifted
        schedule.freedoms[freedoms.FACTOR_MOVED] = None
    written = formula.as_written
    if term.dtype in dtypes.FLOATS and (factor or (masks and types[0] in dtypes.FLOATS)):
        written = op("where", all_of(masks), written or formula.term, expr.const(0, term.dtype))
    where = all_of(x for x in expr.conjuncts(formula.where) if x not in masks)
    places = [one_of(scope, SCOPES, "scope") for scope in scopes or ("shared", "shared")]
    stage.formula = replace(formula, term=product, where=where, as_written=written)
    return tuple(cache_operand(schedule, stage, *pair, True) for pair in zip(parts, places, strict=True))


@primitive
def merge_sums(schedule: AnySchedule, tensor: StageRef, inner: StageRef) -> Tensor:
    """Has a sum take the terms of the sum `inner`, which is a factor of its own terms, one by one.

    A sum of blocks' sums times their scales thus becomes one sum, in which `cache_quantized` finds both.
    """
    stage, other = schedule[tensor], schedule[inner]
    if not (merged := scales.merged(reduction_of(stage), other.tensor, reduction_of(other))):
        cause = f"{stage.name} must be a sum that has the unrounded sum {other.name} once, as a factor."
        raise ScheduleError(cause)
    require_unscheduled_reduction(stage, "merge_sums")
    stage.set_reduction(merged)
    if merged.rounds_by_order:
        schedule.freedoms[freedoms.REORDERED] = None
    return stage.tensor
