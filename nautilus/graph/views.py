"""A view moves no data: a reshape, permutation, slice, broadcast, concatenation, padding or exact cast."""

from __future__ import annotations

import math
from collections.abc import Container

from nautilus.graph.patterns.structure import Contraction, size
from nautilus.graph.stages import computed, operands_of, reads_of, sides_of
from nautilus.ir import dtypes, expr
from nautilus.ir.access import Access
from nautilus.ir.expr import MAX_DEPTH, Load, Op
from nautilus.ir.index import Var, least
from nautilus.ir.node import Expr
from nautilus.ir.ordering import after_their_needs
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.primitives.axes import stretches_read
from nautilus.schedule.primitives.rereading import may_glance

_MOST_OPERATIONS = 200  # that a view may add to a reader; views of views can double them with each step
_MOST_SLICES = 4  # each may take a launch
_ALIGNED = 8  # elements; a slice that starts elsewhere would spoil its operands' wide loads
_LARGE_PRODUCT, _MUCH_REUSE = 2**30, 256  # terms, in all and for each element of an operand


def is_view(value: Expr) -> bool:
    """Whether it only chooses, by its indices, which element or constant it is."""
    choices = {value}
    for node in reversed(list(expr.walk(value))):
        match node:
            case _ if node not in choices or expr.constant_value(node) is not None:
                pass
            case Load() if not expr.loads(*node.indices):
                pass
            case Op("where", (condition, *branches)) if not expr.loads(condition):
                choices.update(branches)
            case Op("cast", (inner,)) if dtypes.arithmetic_type(inner.dtype) == node.dtype:
                choices.add(inner)
            case _:
                return False
    return bool(expr.loads(value))


def final_readers(stage: Stage) -> list[Stage]:
    """Those that read it, themselves or through views."""

    def is_on_the_way(each: Stage) -> bool:
        return each is stage or (not (each.formula.combiner or each.compared) and is_view(each.formula.term))

    def readers(each: Stage) -> list[Stage]:
        return stage.schedule.readers(each.tensor) if is_on_the_way(each) else []

    return [each for each in after_their_needs([stage], readers) if not is_on_the_way(each)]


def are_compared_windows(stage: Stage) -> bool:
    """Whether it only gathers the windows that an argmax searches, as that of a pooling does."""
    if not (read := stage.compared and stage.copied):
        return False
    is_no_smaller = size(read.vars) >= stage.schedule.tensor(read.source).size
    return is_no_smaller and any(len(at.vars) > 1 for at in read.indices)


def inline_views(schedule: Schedule, fused: Container[str] = ()) -> None:
    for stage in computed(schedule):
        if stage.name not in fused and schedule.max_workspace is None and _is_joined_for_products(stage):
            stage.compute_root()
        elif are_compared_windows(stage):
            stage.compute_inline()
        else:
            inline_view(stage)


def _is_joined_for_products(stage: Stage) -> bool:
    """No tile of a concatenation can be fetched ahead, which costs a large product more than a copy does."""
    formula = stage.formula
    if formula.combiner or stage.stays_stored or len(formula.loads) < 2 or not is_view(formula.term):
        return False
    products = (x.formula for x in final_readers(stage) if Contraction.of(x.formula))
    terms = sum(size(product.axes) * product.terms for product in products)
    return terms >= max(_LARGE_PRODUCT, _MUCH_REUSE * stage.tensor.size)


def inline_view(stage: Stage) -> None:
    """If the stage is one, its readers take its subscripts into their own."""
    if stage.formula.combiner or stage.stays_stored or stage.compared or not is_view(stage.formula.term):
        return
    view = stage.written_out
    readers = [reader.formula for reader in stage.schedule.readers(stage.tensor)]
    places = max((sum(load.source is stage.tensor for load in x.loads) for x in readers), default=0)
    depth = view.depth + max((reader.depth for reader in readers), default=0)
    added = (expr.count_operations(view.term) - 1) * places
    if is_view(view.term) and added <= _MOST_OPERATIONS and depth < MAX_DEPTH // 2:
        stage.compute_inline()


def separate_slices(schedule: Schedule) -> None:
    """Of a reduction, only what is read is computed; and slices that are read apart can then fuse apart.

    C[i, j] += A[i, k] * B[k, j]                C_slice[i, j] += A[i, k] * B[k, j]
    Y[i, j] = silu(C[i, j]) * C[i, j + N]       C_slice_2[i, j] += A[i, k] * B[k, j + N]
    """
    for stage in reversed(computed(schedule)):
        waiting = [stage] if stage.formula.combiner and not stage.stays_stored else []
        while waiting:
            part = waiting.pop()
            if axis := next(
                (axis for axis in part.formula.axes if not axis.is_dynamic and _pays_to_separate(part, axis)),
                None,
            ):
                waiting += [schedule[tensor] for tensor in schedule.separate(part, axis)]
                part.compute_inline()


def compute_what_is_read(schedule: Schedule) -> None:
    """Of a reduction that is read in part, as on its diagonal, only that part is computed."""
    for stage in reversed(computed(schedule)):
        readers = list(schedule.computed_readers(stage)) if stage.formula.combiner else []
        if stage.stays_stored or len(readers) != 1 or len(reads := reads_of(stage)) != 1:
            continue
        read, reader = reads[0]
        is_part = 2 * math.prod(axis.most for axis in read.vars) <= least(stage.tensor.size)
        if is_part and not reader.put and may_glance(stage, readers[0]):
            schedule.recompute(stage, readers[0])


def _pays_to_separate(stage: Stage, axis: Var) -> bool:
    dimension, formula = stage.formula.axes.index(axis), stage.written_out
    stretches = stretches_read(stage, dimension)
    if stretches in ([], [range(axis.extent)]) or len(stretches) > _MOST_SLICES:
        return False
    if 2 * sum(map(len, stretches)) <= axis.extent and len(stretches) == 1:
        return True
    along_memory = any(axis in Access.of(operand).along_memory for operand in operands_of(formula))
    if sides_of(formula) and along_memory and any(stretch.start % _ALIGNED for stretch in stretches):
        return False
    extents = {len(stretch) for stretch in stretches}
    return all(
        not reader.combiner and _is_shifted_axis(read, dimension, extents) for read, reader in reads_of(stage)
    )


def _is_shifted_axis(read: Load, dimension: int, extents: set[int]) -> bool:
    at = read.indices[dimension]
    return isinstance(axis := (at - at.offset).atom, Var) and axis.extent in extents
