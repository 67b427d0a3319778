"""Primitives that give a stage other axes than it was written with. None of them changes a value."""

from __future__ import annotations

from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.ir import expr, freedoms
from nautilus.ir.expr import TRUE, Load, all_of, at_most, less, op
from nautilus.ir.index import index
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule.arguments import whole_number, yes_or_no
from nautilus.schedule.formula import Formula
from nautilus.schedule.narrowing import Progression, progression
from nautilus.schedule.operands import Factors, has_computed_subscript, narrowed
from nautilus.schedule.primitives.base import LoopRef, primitive
from nautilus.schedule.primitives.checks import (
    reduction_of,
    require_pure,
    require_unplaced,
    require_unscheduled_reduction,
)
from nautilus.schedule.record import AnySchedule, StageRecord, StageRef
from nautilus.schedule.regrouping import derived_axis
from nautilus.schedule.reshaping import Reshape, reorders_terms


@primitive
def reshape(schedule: AnySchedule, tensor: StageRef) -> Tensor:
    """Makes a stage's loops, as split, fuse and reorder have left them, its axes.

    An output is still stored as it is declared. Any other tensor becomes a view of a new stage with those
    axes, which is returned.
    """
    stage = schedule[tensor]
    require_pure(stage, "reshaped")
    new = Reshape.of(stage.tree)
    require_unplaced(stage, "reshape", in_any_scope=new.axes == stage.formula.axes)
    if stage.tree.leaves == stage.tree.roots:
        raise ScheduleError(f"The loops of {stage.name} are its axes.", "Split, fuse or reorder them first.")
    moves = new.axes != stage.formula.axes
    if moves and stage.is_output and schedule.readers(stage.tensor):
        remedy = f'cache_write({stage.name}, "global", readers=...) gives them a stage of their own to read.'
        raise ScheduleError(f"{stage.name} is an output that other stages read.", remedy)
    formula = new.applied_to(stage.formula if new.is_element is TRUE else stage.written_out)
    if formula.rounds_by_order and reorders_terms(stage.tree):
        schedule.freedoms[freedoms.REORDERED] = None
    stage.steps = sorted({*stage.steps, *(step for loop in stage.tree.loops for step in loop.steps)})
    result = stage
    if moves and stage.is_output:
        element, where = (expr.substitute(part, new.values) for part in (stage.element, stage.stored_where))
        assert isinstance(element, Load)
        stage.stored_at, stage.stored_where = element.indices, all_of([new.is_element, where])
    elif moves:
        result = schedule.add_stage(f"{stage.name}_reshaped", formula, stage, stage.tensor.dtype)
        result.steps, result.compared, stage.compared = list(stage.steps), stage.compared, False
        formula = Formula(stage.formula.axes, Load(result.tensor, new.place))
    stage.start_over(formula)
    return result.tensor


@primitive
def narrow(schedule: AnySchedule, tensor: StageRef, axis: LoopRef, aligned: bool = False) -> Tensor:
    """Has a reduction's `axis` take only the values that the conditions on its terms leave.

    That is every n-th value under `(y - r) % n == 0`, one under an equation, and a window between two bounds
    that move together. A condition under which a factor of a sum is 0 counts too. With `aligned`, all phases
    of y read one window, which may be longer.

    For an axis that it keeps, a new stage takes the values that have any term, and is returned.
    """
    stage = schedule[tensor]
    formula, shortened = reduction_of(stage), stage.find(axis).axis
    if shortened is None:
        raise ScheduleError(f"narrow takes an axis of {stage.name}.")
    if stage.rolls:
        raise ScheduleError(f"{stage.name} rolls in another stage's loop.", "Apply narrow first.")
    require_unscheduled_reduction(stage, "narrow")
    found = progression(formula, shortened, yes_or_no(aligned, "aligned"))
    if not found or (shortened in formula.axes and not found.is_fixed):
        raise ScheduleError(
            f"No condition of {stage.name} leaves {axis} a shorter run of evenly spaced values."
        )
    if shortened in formula.axes:
        return _only_at(stage, found)
    if formula.rounds_by_order and found.reorders(formula):
        schedule.freedoms[freedoms.REORDERED] = None
    stage.set_reduction(found.applied_to(formula))
    return stage.tensor


def _only_at(stage: StageRecord, run: Progression) -> Tensor:
    """Elsewhere the reduction has no terms."""
    formula, old, first = stage.written_out, run.axis, run.start.offset
    new = derived_axis(old, old.name, -((first - old.extent) // run.step))
    axes = tuple(new if each is old else each for each in formula.axes)
    dense = stage.new_stage("dense", replace(formula.at({old: new * run.step + first}), axes=axes))
    read = Load(dense, tuple(each // run.step if each is old else index(each) for each in formula.axes))
    assert formula.combiner
    inside = all_of([expr.equal(old % run.step, first), less(old // run.step, new.extent)])
    stage.formula = Formula(
        formula.axes, op("where", inside, read, expr.identity(formula.combiner, read.dtype))
    )
    stage.tree.drop_reduction()
    return dense


@primitive
def pad_terms(schedule: AnySchedule, tensor: StageRef, axis: LoopRef, multiple: int) -> Tensor:
    """Lengthens an axis of a sum of products to a `multiple`, with terms whose factors are all 0."""
    stage, step = schedule[tensor], whole_number(multiple, "multiple", most=4096)
    formula, old = reduction_of(stage), stage.find(axis).axis
    if old is None or old not in formula.reduce_axes or old.is_dynamic:
        raise ScheduleError(f"pad_terms takes an axis of a fixed length that {stage.name} reduces over.")
    product = Factors.of(formula.term)
    if formula.combiner != "add" or product.divisors or any(old not in x.vars for x in product.factors):
        raise ScheduleError(f"{stage.name} must be a sum of products whose factors all use {axis}.")
    if stage.rolls or has_computed_subscript(formula.term) or expr.loads(formula.where):
        raise ScheduleError(f"{stage.name} must not roll, gather, or have a condition on data.")
    require_unscheduled_reduction(stage, "pad_terms")
    new = derived_axis(old, old.name, -(-old.extent // step) * step)
    moved = formula.at({old: new})

    def padded(value: Expr) -> Expr:
        return op("where", less(new, old.extent), value, expr.const(0, value.dtype))

    def by_factors(part: Expr) -> Expr:
        if len(Factors.of(part).factors) > 1:
            return part.map_children(by_factors)
        return expr.cast(padded(narrowed(part)), part.dtype)

    term, written = by_factors(moved.term), moved.as_written and padded(moved.as_written)
    axes = tuple(new if each is old else each for each in formula.reduce_axes)
    stage.set_reduction(replace(moved, term=term, reduce_axes=axes, as_written=written))
    return stage.tensor


@primitive
def separate(schedule: AnySchedule, tensor: StageRef, axis: LoopRef) -> tuple[Tensor, ...]:
    """A stage for each stretch of `axis` that is read apart from the others. What nobody reads is left out.

    `tensor` becomes a view of the new stages, side by side.
    """
    stage = schedule[tensor]
    formula, cut = stage.formula, stage.find(axis).axis
    if cut is None or cut not in formula.axes or stage.is_output or stage.compared:
        raise ScheduleError(f"separate takes an axis that {stage.name} keeps, and no output.")
    require_pure(stage, "separated")
    require_unplaced(stage, "separate")
    if cut.is_dynamic:
        raise ScheduleError(f"The extent of {axis} is given at run time, so it has no fixed stretches.")
    stretches = stretches_read(stage, formula.axes.index(cut))
    if stretches in ([], [range(cut.extent)]):
        raise ScheduleError(f"The reads of {stage.name} leave no gap or seam along {axis}.")
    parts, view = list[Tensor](), expr.const(0, stage.tensor.dtype)
    for stretch in stretches:
        own = derived_axis(cut, cut.name, len(stretch))
        axes = tuple(own if each is cut else each for each in formula.axes)
        sliced = replace(formula.at({cut: own + stretch.start}), axes=axes)
        parts.append(schedule.add_stage(f"{stage.name}_slice", sliced, stage, stage.tensor.dtype).tensor)
        read = Load(parts[-1], tuple(x - stretch.start if x is cut else index(x) for x in formula.axes))
        view = op("where", all_of([at_most(stretch.start, cut), less(cut, stretch.stop)]), read, view)
    stage.start_over(Formula(formula.axes, view))
    return tuple(parts)


def stretches_read(stage: StageRecord, dimension: int) -> list[range]:
    """The ranges of a dimension that its readers may reach, in order. Those that overlap count as one."""
    readers = stage.schedule.computed_readers(stage).values()
    reads = (x.indices[dimension] for reader in readers for x in reader.loads if x.source is stage.tensor)
    stretches: list[range] = []
    for start, stop in sorted(
        {(max(at.lo, 0), min(at.hi + 1, stage.tensor.shape[dimension])) for at in reads}
    ):
        if stretches and start < stretches[-1].stop:
            stretches[-1] = range(stretches[-1].start, max(stop, stretches[-1].stop))
        elif start < stop:
            stretches.append(range(start, stop))
    return stretches
