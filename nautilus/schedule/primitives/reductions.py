"""Primitives that rewrite a reduction as several stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.ir import dtypes, expr, freedoms
from nautilus.ir.expr import Load, all_of, op
from nautilus.ir.index import Var, index
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Compute, Tensor
from nautilus.schedule import elimination, factors, operands, parts
from nautilus.schedule.arguments import as_list, one_of, whole_number, yes_or_no
from nautilus.schedule.deviations import Deviation
from nautilus.schedule.formula import Formula
from nautilus.schedule.loops import Loop
from nautilus.schedule.primitives.base import LoopRef, primitive
from nautilus.schedule.primitives.checks import (
    reduction_of,
    require_unscheduled_reduction,
)
from nautilus.schedule.record import AnySchedule, StageRecord, StageRef
from nautilus.schedule.regrouping import derived_axis, regrouped
from nautilus.schedule.repairs import find_repair, is_search


@primitive
def rfactor(schedule: AnySchedule, tensor: StageRef, axis: LoopRef, factor_axis: int = 0) -> Tensor:
    """Keeps a partial result for each value of the reduction loop `axis`, in a new stage.

    The partial results are independent, so blocks can share them out; `tensor` then only combines them.
    The new axis stands at position `factor_axis`.
    """
    stage = schedule[tensor]
    loop, formula = stage.leaf(axis), stage.formula
    position = whole_number(factor_axis, "factor_axis", -len(formula.axes) - 1, len(formula.axes))
    if not loop.reduces:
        raise ScheduleError(f"{stage.name} does not reduce over {loop}.", "Name a loop of its reduction.")
    for leaf in stage.tree.leaves:
        if leaf.reduces and (claim := stage.claim_on(leaf)):
            raise ScheduleError(claim, "Apply rfactor before that, and schedule the stage that it returns.")
    extents = stage.tree.extents(var.extent for var in formula.axes + formula.reduce_axes)
    resolved = stage.tree.resolve(extents, lambda leaf, extent: _axis_of(stage, leaf, extent))
    values = zip(formula.reduce_axes, stage.reduce_axis, strict=True)
    inner = formula.at({var: resolved.values[root] for var, root in values})
    inside = [condition for parent, condition in resolved.overshoots.items() if parent.reduces]
    kept, axes = resolved.vars[loop], list(formula.axes)
    axes.insert(position % (len(axes) + 1), kept)
    rest = tuple(var for leaf, var in resolved.vars.items() if leaf.reduces and leaf is not loop)
    inner = replace(inner, axes=tuple(axes), reduce_axes=rest, where=all_of([*inside, inner.where]))
    made = schedule.add_stage(f"{stage.name}_partial", inner, stage)
    made.steps += sorted({step for leaf in stage.tree.leaves if leaf.reduces for step in leaf.steps})

    stage.formula = Formula(
        formula.axes, Load(made.tensor, tuple(map(index, axes))), formula.combiner, (kept,)
    )
    stage.tree.drop_reduction()
    stage.add_axes([kept], reduces=True)
    if formula.rounds_by_order:
        schedule.freedoms[freedoms.REORDERED] = None
    return made.tensor


def _axis_of(stage: StageRecord, leaf: Loop, extent: int) -> Var:
    """The same one in every replay. A loop that was not cut keeps its own."""
    first = stage.tree.roots_of(leaf)[0].axis
    assert first
    return leaf.axis or derived_axis(first, leaf.name, extent).plain


@primitive
def factor_out(schedule: AnySchedule, tensor: StageRef, safe: bool = False) -> Tensor:
    """Moves what all terms share out of a reduction, and returns the reduction that remains.

    That is any common factor of a sum, or a positive constant factor of a maximum or minimum. With
    `safe`, factors stay inside if the sum might overflow or vanish without them.
    """
    stage, safe = schedule[tensor], yes_or_no(safe, "safe")
    formula = reduction_of(stage)
    if not (found := operands.common_factor(formula)):
        raise ScheduleError(f"{stage.name} has no common factor, or no plain bounds to say when it is empty.")
    if safe and not (found := factors.movable_factor(formula, schedule.ranges())):
        raise ScheduleError(f"Without its common factor, the sum of {stage.name} might overflow or vanish.")
    require_unscheduled_reduction(stage, "factor_out")
    term, factor = found
    rest = schedule.add_stage(f"{stage.name}_{formula.kind}", replace(formula, term=term), stage)
    whole = factor.value(Load(rest.tensor, tuple(map(index, formula.axes))))
    if formula.combiner == "add" and (nonempty := operands.has_terms(formula)):
        whole = op("where", nonempty, whole, expr.const(0, whole.dtype))
    stage.formula = Formula(formula.axes, whole)
    stage.tree.drop_reduction()
    if whole.dtype in dtypes.FLOATS:
        schedule.freedoms[freedoms.FACTOR_MOVED] = None
    return rest.tensor


@primitive
def sum_first(
    schedule: AnySchedule, tensor: StageRef, axes: Sequence[LoopRef], dtype: str | None = None
) -> tuple[Tensor, ...]:
    """Takes a sum of products in steps: for each of `axes` in turn, a stage sums the factors that use it.

    A step also sums over the axes that only its factors use. With `dtype`, all steps compute in that type.
    """
    stage = schedule[tensor]
    reduction_of(stage)
    formula = stage.product
    if not elimination.is_plain_sum(formula):
        raise ScheduleError(f"{stage.name} must be a sum with no condition on its terms.")
    require_unscheduled_reduction(stage, "sum_first")
    if dtype is not None:
        if formula.term.dtype not in dtypes.FLOATS:
            raise ScheduleError(f"{stage.name} sums integers, so it takes no dtype.")
        formula = elimination.widened(formula, one_of(dtype, (formula.term.dtype, "float64"), "wider type"))
    steps = {}
    for loop in map(stage.find, as_list(axes)):
        if loop.axis is None or loop.axis not in formula.term.vars.intersection(formula.reduce_axes):
            raise ScheduleError(f"No factor of {stage.name} is still summed over {loop}.")
        step, others = elimination.first_step(formula, loop.axis)
        left = tuple(axis for axis in formula.reduce_axes if axis not in step.reduce_axes)
        if not left:
            raise ScheduleError(f"Summing over {loop} leaves {stage.name} nothing to sum.", "Leave it out.")
        read = Load(step.as_tensor(loop.name), tuple(map(index, step.axes)))
        steps[read] = step
        formula = replace(formula, term=op("mul", read, others) if others else read, reduce_axes=left)
    made: dict[Expr, Expr] = {}
    for read, step in steps.items():
        partial = schedule.add_stage(f"{stage.name}_step", _reading(step, made), stage)
        made[read] = Load(partial.tensor, read.indices)
    stage.set_reduction(_reading(formula, made))
    if steps and formula.rounds_by_order:
        schedule.freedoms |= dict.fromkeys([freedoms.REORDERED, freedoms.FACTOR_MOVED])
    return tuple(schedule.tensor(load.source) for load in expr.loads(*made.values()))


def _reading(formula: Formula, reads: Mapping[Expr, Expr]) -> Formula:
    return formula.map(lambda part: expr.replace_nodes(part, reads))


@primitive
def unround(schedule: AnySchedule, tensor: StageRef) -> Tensor:
    """Leaves out the rounding to 16 bits of each factor of a sum that holds a part common to all terms.

    `factor_out` can then reach that part, and `cache_operands` can round the rest.
    """
    stage = schedule[tensor]
    formula = reduction_of(stage)
    if not (found := factors.rounded_products(formula)):
        raise ScheduleError(
            f"No factor of {stage.name} is a rounded product with a part common to all terms."
        )
    stage.formula = _reading(formula, found)
    schedule.freedoms[freedoms.UNROUNDED] = None
    return stage.tensor


@primitive
def regroup(
    schedule: AnySchedule, tensor: StageRef, axis: LoopRef, factor: int, band: LoopRef | None = None
) -> Tensor:
    """A stage that takes over a reduction, with `axis` as two: its group of `factor`, and the place in that.

    An operand that is read at `axis // factor` then depends on the group alone, and can be tiled. So can one
    that is read at `axis + band` or `axis - band`: the axis `band` then counts from the start of the group.
    """
    stage, factor = schedule[tensor], whole_number(factor, "factor")
    formula, cut = reduction_of(stage), stage.find(axis).axis
    if cut is None or cut not in formula.axes:
        kept = ", ".join(own.name for own in formula.axes) or "none"
        raise ScheduleError(f"regroup takes an axis that {stage.name} keeps. It keeps {kept}.")
    beside = None if band is None else stage.find(band).axis
    if band is not None and (beside is cut or beside not in formula.axes):
        raise ScheduleError(f"band must be another axis that {stage.name} keeps.")
    found = regrouped(formula, cut, factor, beside)
    require_unscheduled_reduction(stage, "regroup")
    grouped = schedule.add_stage(f"{stage.name}_grouped", found.formula, stage, stage.tensor.dtype)
    stage.formula = Formula(formula.axes, Load(grouped.tensor, found.place))
    stage.tree.drop_reduction()
    return grouped.tensor


@primitive
def rfactor_dependent(
    schedule: AnySchedule,
    tensor: StageRef,
    factor: int,
    beside: Sequence[StageRef] = (),
    run: int | None = None,
) -> tuple[Tensor, ...]:
    """Cuts a maximum's axis into parts of `factor`, for it and for all sums that read it along that axis.

    Each part reads its own maximum, so parts are independent; the stages themselves then only merge them,
    with a repair. An argmax's search for the maximum is cut with the sums, and the reductions `beside` them,
    over as long an axis, alike. Returns the new stages: the maximum's, the sums', and theirs. Their first
    axis is the part. With `run`, the parts take that many terms in turn, so that a length from data is shared
    out evenly.
    """
    stage, span = schedule[tensor], whole_number(factor, "factor")
    formulas, source = schedule.computed_readers(stage), reduction_of(stage)
    lengths = [axis.extent for axis in source.reduce_axes]
    waiting = {x: own for x, own in formulas.items() if [axis.extent for axis in own.reduce_axes] == lengths}
    searches = {x for x, own in waiting.items() if is_search(own, stage.tensor, source)}
    sums = {
        x: find_repair(x.name, own, stage.tensor, source) for x, own in waiting.items() if x not in searches
    }
    if len(lengths) != 1 or not waiting:
        raise ScheduleError(f"No sum reads {stage.name} along its one axis.", "Use rfactor, or inline first.")
    together = [stage, *waiting, *(schedule[other] for other in as_list(beside))]
    for other in together:
        if together.count(other) > 1 or [x.extent for x in reduction_of(other).reduce_axes] != lengths:
            raise ScheduleError(f"{other.name} is no further reduction over an axis of {lengths[0]}.")
        require_unscheduled_reduction(other, "rfactor_dependent")
    formulas = {other: other.written_out for other in together}
    part = derived_axis(source.reduce_axes[0], "part", max(-(-lengths[0] // span), 1)).plain
    if run is not None and (span % whole_number(run, "run") or part.is_dynamic):
        raise ScheduleError("run must divide factor, and the axis must have a fixed extent.")
    made: list[Compute] = []
    for other in together:
        formula = parts.partial(formulas[other], part, span, run)
        read = next((x for x in formulas[other].loads if x.source is stage.tensor), None)
        formula = parts.reading_part(formula, read, made[0]) if read else formula
        made.append(schedule.add_stage(f"{other.name}_part", formula, other).tensor)
        other.formula = parts.merged(formulas[other], made[-1])
        if other in sums:
            other.formula = parts.repaired(other.formula, sums[other], made[0], source.combiner or "")
        elif read:
            other.formula = parts.searched(other.formula, read, made[0])
        other.tree.drop_reduction()
        other.add_axes([part], reduces=True)
    if sums:
        schedule.freedoms[freedoms.PARTS_REPAIRED] = None
    return tuple(made)


@primitive
def recentre(schedule: AnySchedule, tensor: StageRef) -> Tensor:
    """Takes a sum of (x - centre) ** 2 about the mean of its own x, and moves it to the centre afterwards.

    After `rfactor`, the parts of a variance then need not wait for the mean of all. Returns the new sum of
    squares, which reads a new sum of x.
    """
    stage = schedule[tensor]
    written = reduction_of(stage)
    formula = stage.formula if Deviation.of(stage.formula) else written
    if not (found := Deviation.of(formula)):
        cause = f"{stage.name} is no sum of squared differences from one centre, over plain ranges."
        raise ScheduleError(cause, "factor_out moves other factors out of it.")
    require_unscheduled_reduction(stage, "recentre")
    stage.set_reduction(found.about_the_mean(formula, stage.new_stage))
    schedule.freedoms[freedoms.PARTS_REPAIRED] = None
    return max(schedule.uses.sources(stage.formula), key=lambda source: source.place).tensor
