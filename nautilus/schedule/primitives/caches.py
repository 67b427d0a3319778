"""Primitives that add a stage which holds a copy, or a value that is needed again."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.ir import dtypes, expr, freedoms
from nautilus.ir.access import Access
from nautilus.ir.expr import Load, all_of, less, op
from nautilus.ir.index import Index, UnitAxis, Var, flatten, index, lasting_axis, unflatten
from nautilus.ir.names import Namer
from nautilus.ir.node import Expr
from nautilus.ir.ordering import after_their_needs
from nautilus.ir.tensor import Tensor
from nautilus.schedule import common_subexpressions, factors, operands, pieces
from nautilus.schedule.arguments import as_list, one_of, whole_number, yes_or_no
from nautilus.schedule.formula import Formula
from nautilus.schedule.inlining import with_inlined
from nautilus.schedule.primitives.base import SCOPES, LoopRef, primitive
from nautilus.schedule.primitives.checks import (
    reads_of,
    redirect,
    reduction_of,
    require_pure,
    require_unscheduled_reduction,
)
from nautilus.schedule.record import AnySchedule, StageRecord, StageRef
from nautilus.schedule.regrouping import derived_axis
from nautilus.schedule.uses import in_place_order


@primitive
def cache_read(
    schedule: AnySchedule,
    tensor: StageRef,
    scope: str,
    readers: Sequence[StageRef],
    access: int | None = None,
    reshaped: bool = False,
) -> Tensor:
    """A copy of `tensor` in "shared" or "local" memory, which `readers` use instead.

    With `access`, only that one of their distinct reads does, counted from 0: X[i, k] * X[j, k] wants a
    tile for each. With `reshaped`, the copy of one read has a dimension for each of its axes, so that a tile
    of X[i * 64 + j] is a box.
    """
    source, scope = schedule.tensor(tensor), one_of(scope, SCOPES, "scope")
    is_whole_copy = scope == "global" and access is None
    stages, reads = reads_of(schedule, source, readers, is_whole_copy and _is_read_inlined(schedule, source))
    if access is not None:
        reads = [reads[whole_number(access, "access", 0, len(reads) - 1)]]
    if not yes_or_no(reshaped, "reshaped"):
        return _cache(schedule, source, scope, stages, reads)
    if len(reads) > 1:
        raise ScheduleError("A reshaped copy serves one read.", "Pick it with access=.")
    return _cache(schedule, source, scope, stages, reads, Access.of(reads[0]).in_digits())


@primitive
def cache_operands(
    schedule: AnySchedule, tensor: StageRef, axes: Sequence[LoopRef], scope: str, dtype: str | None = None
) -> tuple[Tensor, ...]:
    """Tiles, in "shared" or "local" memory, of whatever a reduction's term computes from `axes` alone.

    Where cache_read copies a tensor, this stores values ready for use: padded, gathered or scaled. With
    `dtype`, a sum's factors and masks that use only `axes` become one tile of that type.
    """
    stage, scope = schedule[tensor], one_of(scope, SCOPES, "scope")
    formula = reduction_of(stage)
    chosen = [loop.axis for loop in map(stage.find, as_list(axes)) if loop.axis]
    staged = dict(_shared_tiles(schedule, formula, scope))
    found = operands.operands_within(formula, chosen)
    found = [part for part in found if not (isinstance(part, Load) and part.source in staged)]
    if dtype is not None and found:
        wanted = one_of(dtype, dtypes.FLOATS, "float type")
        operand, found = factors.operand_within(formula, chosen, wanted, schedule.ranges()), []
        if operand:
            formula, part = factors.joined(formula, chosen, operand)
            found = [part]
            if not operand.is_exact:
                schedule.freedoms[freedoms.rounded_to(dtype)] = None
    if not found:
        cause = f"No part of the term of {stage.name} reads memory through just these axes."
        raise ScheduleError(cause, "Name a reduction axis and the other axes of one operand.")
    stage.formula = formula
    return tuple(cache_operand(schedule, stage, part, scope, dtype is not None) for part in found)


@primitive
def cache_pieces(schedule: AnySchedule, tensor: StageRef, scope: str, readers: Sequence[StageRef]) -> Tensor:
    """A float32 tensor as three bfloat16 pieces, or a float16 one as two, along a new first axis.

    Each of `readers` is a sum with the tensor as a factor, which tensor cores can then take at float32's
    accuracy. Or it cuts the tensor's elements itself, and from now on copies their pieces instead.
    """
    source, scope = schedule.tensor(tensor), one_of(scope, SCOPES, "scope")
    name = schedule.names[source]
    if not (cut := pieces.CUTS.get(source.dtype)):
        raise ScheduleError(
            f"{name} is {source.dtype}. Only {' and '.join(pieces.CUTS)} are cut into pieces."
        )
    stages, reads = reads_of(schedule, source, readers)
    for stage, formula in stages.items():
        if not (_selected(stage, formula, source) or _sums_multiples(formula, source)):
            raise ScheduleError(f"{stage.name} must be a float32 sum, with {name} as a factor of its term.")
    producer = schedule.producer(source) if scope == "global" else None  # its names are the same at any size
    subscripts = [index(axis) for axis in producer.formula.axes] if producer else reads[0].indices
    axes, piece = _axes_like(subscripts, source.shape), Var("piece", cut.count)
    own = Formula((piece, *axes), cut.piece(Load(source, tuple(map(index, axes))), piece))
    stem = re.sub("(?<=.)(_padded|_operand|_global|_shared|_local)+$", "", name)
    name, unpadded = f"{stem}_pieces{'_shared' * (scope == 'shared')}", (cut.count, *source.data_shape)
    made = schedule.add_stage(name, own, next(iter(stages)), unpadded=unpadded)
    made.declared_scope, made.cut = scope, cut
    whole: dict[Expr, Expr] = {}
    for read in reads:
        whole[read] = whole[expr.cast(read, "float32")] = cut.joined(made.tensor, read.indices)
    for stage, formula in stages.items():
        if found := _selected(stage, formula, source):
            copied = Load(made.tensor, (index(formula.axes[0]), *found[1].indices))
            term = op("where", all_of(found[0]), copied, expr.const(0, copied.dtype))
            stage.formula = replace(formula, term=term)
        else:
            term = expr.replace_nodes(formula.term, whole)
            stage.formula = replace(formula, term=term, as_written=formula.as_written or formula.term)
    schedule.freedoms[freedoms.PIECES] = None
    return made.tensor


def _selected(stage: StageRecord, formula: Formula, source: Tensor) -> tuple[list[Expr], Load] | None:
    """If the stage cuts nothing but elements of `source` and zeros: where it takes an element, and which."""
    value = stage.cut.whole(formula.term) if stage.cut and stage.cut is pieces.CUTS[source.dtype] else None
    found = value and pieces.selection(value)
    return found if found and found[1].source is source else None


def _sums_multiples(formula: Formula, source: Tensor) -> bool:
    """Only then is a piece that is not finite sure to show in the result."""
    if formula.combiner != "add" or formula.term.dtype != "float32":
        return False
    product = operands.Factors.of(formula.term)
    others = [x for x in product.factors if not isinstance(operands.narrowed(x), Load)]
    return all(x.source is not source for x in expr.loads(*others, *product.divisors, formula.where))


@primitive
def cache_common(schedule: AnySchedule, tensor: StageRef, scope: str, readers: Sequence[StageRef]) -> Tensor:
    """A stage for the largest value that all `readers` compute alike from one element of `tensor`."""
    source, scope = schedule.tensor(tensor), one_of(scope, SCOPES, "scope")
    formulas, _ = reads_of(schedule, source, readers, always_expand=True)
    own = list(formulas.values())
    aligned = common_subexpressions.alignments(own, source)
    part = common_subexpressions.largest_common_part(own, aligned, source) if aligned else None
    is_held = isinstance(part, Load) and schedule.producer(source) and Access.of(part).is_plain
    if not aligned or part is None or is_held:
        raise ScheduleError(f"These stages compute nothing alike from {schedule.names[source]}.")
    axes = operands.axes_in_memory_order(part, own[0].axes + own[0].reduce_axes)
    name = _name_of(schedule, part, axes) or schedule.names[source]
    value = Formula(axes, operands.in_bounds_everywhere(part))
    cache = schedule.add_stage(f"{name}_{scope}", value, next(iter(formulas)))
    cache.declared_scope = scope
    for (stage, formula), pairs in zip(formulas.items(), aligned, strict=True):
        read = Load(cache.tensor, tuple(index(pairs[axis]) for axis in axes))
        redirect({stage: formula}, {expr.substitute(part, pairs): read})
    return cache.tensor


@primitive
def cache_write(
    schedule: AnySchedule, tensor: StageRef, scope: str, readers: Sequence[StageRef] = ()
) -> Tensor:
    """A stage in "local" or "shared" memory that takes over the computing. `tensor` copies from it.

    `readers` use it too, in place of `tensor`.
    """
    stage, scope = schedule[tensor], one_of(scope, SCOPES, "scope")
    require_pure(stage, "computed into a cache", or_recurrence=True)
    require_unscheduled_reduction(stage, "cache_write")
    dtype = None if stage.formula.combiner else stage.tensor.dtype  # a sum is rounded only as it is stored
    is_hidden = _is_read_inlined(schedule, stage.tensor)
    stages, reads = reads_of(schedule, stage.tensor, readers, is_hidden) if readers else ({}, [])
    role = "value" if scope == "global" else scope
    cache = schedule.add_stage(f"{stage.name}_{role}", stage.formula, stage, dtype)
    cache.declared_scope = scope
    redirect(stages, {read: expr.cast(Load(cache.tensor, read.indices), read.dtype) for read in reads})
    stage.formula = Formula(stage.formula.axes, Load(cache.tensor, tuple(map(index, stage.formula.axes))))
    stage.tree.drop_reduction()
    return cache.tensor


@primitive
def pad(
    schedule: AnySchedule,
    tensor: StageRef,
    multiples: Sequence[int],
    readers: Sequence[StageRef],
    order: Sequence[int] | None = None,
) -> Tensor:
    """A copy of `tensor`, made by a launch of its own, with each extent rounded up and zeros in the gap.

    Its rows are aligned, so that `readers` can use wide and asynchronous copies on any size. With
    `order`, such as [1, 0], its axes are also permuted, as by NumPy's transpose.
    """
    source = schedule.tensor(tensor)
    stages, reads = reads_of(schedule, source, readers)
    if not isinstance(multiples, list | tuple) or len(multiples) != len(source.shape):
        raise ScheduleError(f"pad takes a list with one multiple for each axis of {source!r}.")
    steps = [whole_number(multiple, "A multiple", most=4096) for multiple in multiples]
    shape = [-(-size // step) * step for size, step in zip(source.shape, steps, strict=True)]
    axes = _axes_like(reads[0].indices, shape, next(iter(stages.values())).axes)
    if producer := schedule.producer(source):  # then they are the same ones in every replay
        pairs = zip(producer.tensor.axis, axes, strict=True)
        axes = tuple(x if x.extent == 1 else derived_axis(own, x.name, x.extent) for own, x in pairs)
    elif order is not None:
        origins = [max(at.vars, key=lambda var: var.name, default=None) for at in reads[0].indices]
        axes = tuple(
            derived_axis(own, x.name, x.extent) if own and x.extent > 1 else x
            for own, x in zip(origins, axes, strict=True)
        )
    inside = all_of(less(axis, extent) for axis, extent in zip(axes, source.shape, strict=True))
    term: Expr = Load(source, tuple(map(index, axes)))
    if source.size:  # an empty copy is never made, but later steps must still find its read
        term = op("where", inside, term, expr.const(0, source.dtype))
    unchanged = list(range(len(axes)))
    order = [whole_number(x, "An axis", 0) for x in as_list(unchanged if order is None else order)]
    if sorted(order) != unchanged:
        raise ScheduleError(f"order must name each axis of {source!r} once, such as {unchanged[::-1]}.")
    formula = Formula(tuple(axes[axis] for axis in order), term)
    name, unpadded = f"{schedule.names[source]}_padded", tuple(source.data_shape[axis] for axis in order)
    padded = schedule.add_stage(name, formula, next(iter(stages)), unpadded=unpadded)
    redirect(
        stages, {read: Load(padded.tensor, tuple(read.indices[axis] for axis in order)) for read in reads}
    )
    return padded.tensor


def _is_read_inlined(schedule: AnySchedule, tensor: Tensor) -> bool:
    """Then a reader's own formula may not show all its reads of it."""
    return any(reader.inlined for reader in schedule.readers(tensor))


def _name_of(schedule: AnySchedule, value: Expr, axes: Sequence[Var]) -> str | None:
    """Of the inlined stage that this value is."""

    def inlined_readers(tensor: object) -> list[object]:
        return [reader.tensor for reader in schedule.uses.readers[tensor] if reader.inlined]

    read: list[object] = [load.source for load in expr.loads(value)]
    reached = after_their_needs(read, inlined_readers)
    for stage in in_place_order(filter(None, map(schedule.producer, reached))):
        formula = stage.written_out
        moving = [axis for axis in formula.axes if not axis.vanishes]
        alike = stage.inlined and len(moving) == len(axes)
        if alike and formula.at(dict(zip(moving, axes, strict=True))).term is value:
            return stage.name
    return None


def _cache(
    schedule: AnySchedule,
    source: Tensor,
    scope: str,
    stages: Mapping[StageRecord, Formula],
    reads: Sequence[Load],
    view: Access | None = None,
) -> Tensor:
    """With a `view`, the copy has its shape."""
    axes = _axes_like(view.subscripts, view.shape) if view else _axes_like(reads[0].indices, source.shape)
    element = unflatten(flatten(axes, view.shape), source.shape) if view else tuple(map(index, axes))
    name = f"{schedule.names[source].removesuffix('_shared').removesuffix('_padded')}_{scope}"
    unpadded = view.unpadded(source).shape if view else source.data_shape
    copy = schedule.add_stage(
        name, Formula(axes, Load(source, element)), next(iter(stages)), unpadded=unpadded
    )
    copy.declared_scope = scope
    if not view and (producer := schedule.producer(source)):
        copy.cut = producer.cut
    redirect(stages, {read: Load(copy.tensor, view.subscripts if view else read.indices) for read in reads})
    return copy.tensor


def _shared_tiles(schedule: AnySchedule, reader: Formula, scope: str) -> list[tuple[object, Formula]]:
    """Those that a new tile in `scope` should compute again, and not read."""
    tiles = (stage for stage in schedule.uses.sources(reader) if stage.declared_scope == scope == "shared")
    return [
        (tile.tensor, tile.formula)
        for tile in tiles
        if tile.formula.is_pure and not (tile.formula.combiner or tile.compared)
    ]


def cache_operand(
    schedule: AnySchedule, stage: StageRecord, part: Expr, scope: str, unmasked: bool
) -> Tensor:
    """A tile for `unmasked` use spans just the reduction's range, so that it holds zeros past its end."""
    formula, largest = stage.formula, max(expr.loads(part), key=lambda load: len(load.vars))
    source = schedule.tensor(largest.source)
    moving = [at.atom for at in largest.indices if at.terms]
    depth = [axis for axis in formula.reduce_axes if unmasked and not axis.vanishes]
    is_plain = part is largest and len(moving) == len(part.vars) and set(moving) == part.vars
    if is_plain and Access(largest.indices, source.data_shape).spans(depth):
        return _cache(schedule, source, scope, {stage: formula}, [largest])
    view = Access.of(largest)
    if part is largest and source.unpadded and view.is_plain and view.unpadded(source).spans(part.vars):
        return _cache(schedule, source, scope, {stage: formula}, [largest], view)
    axes = tuple(axis for axis in depth if axis not in part.vars)
    axes += operands.axes_in_memory_order(part, formula.axes + formula.reduce_axes)
    value = operands.in_bounds_everywhere(part) if operands.is_guarded(part, formula) else part
    stem, own = schedule.names[source].removesuffix("_local"), Formula(axes, value)
    own = with_inlined(stem, own, *_shared_tiles(schedule, own, scope))  # so it is filled from global memory
    cache = schedule.add_stage(f"{stem}_{'operand' if scope == 'local' else scope}", own, stage)
    cache.declared_scope = scope
    read = Load(cache.tensor, tuple(map(index, axes)))
    stage.formula = replace(formula, term=expr.replace_nodes(formula.term, {part: read}))
    return cache.tensor


def _axes_like(
    subscripts: Sequence[Index], shape: Sequence[int], preferred: Sequence[Var] = ()
) -> tuple[Var, ...]:
    """Axes for a copy, named after the indices with which it is read.

    Of several in one subscript, the first that is `preferred` gives its name, at any size. Else the widest.
    """
    namer, axes = Namer(), []
    for position, (at, extent) in enumerate(zip(subscripts, shape, strict=True)):
        widest = max(at.vars, key=lambda var: (var.extent, var.name), default=None)
        model = next((var for var in preferred if var in at.vars), widest)
        name = namer(model.name if model else f"axis{position}")
        axes.append(lasting_axis(name, extent) if isinstance(model, UnitAxis) else Var(name, extent))
    return tuple(axes)
