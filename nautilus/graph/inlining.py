"""The first guess at which stages to inline. The ranking weighs the doubtful ones by cost afterwards."""

from __future__ import annotations

from collections.abc import Container, Mapping

from nautilus.graph.patterns.chains import SLICED_LENGTH, WIDEST, WIDEST_SLICED
from nautilus.graph.patterns.relations import contractions_before
from nautilus.graph.patterns.structure import Contraction, size
from nautilus.ir import dtypes, expr
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.formula import Formula

# Lowering slows down with the depth and the operations of a formula, and a launch takes only so many tensors.
_LARGEST_TERM, _LARGEST_MAP = (100, 500), (expr.MAX_DEPTH - 20, 2000)
_MOST_REPEATED_NODES, _MOST_TENSORS = 200, 64
_MOST_REPEATED_READS = 32  # of memory, for one element
_LARGE_PRODUCT, _MUCH_REUSE = 2**30, 1024  # terms, in all and for each element of an operand
_FAR_LARGER, _MOST_SHARED_OPERANDS = 32, 3


def inline(schedule: Schedule, wanted: Container[str] = ()) -> None:
    """Forward, and then backward: a stage's readers may have become one, which needs it only once.

    Those that are `wanted` are inlined whatever that is likely to cost.
    """
    largest_output = max(tensor.size for tensor in schedule.outputs)
    for stage in (*schedule.stages, *reversed(schedule.stages)):
        if (
            stage.inlined
            or stage.stays_stored
            or stage.formula.carried
            or (stage.formula.combiner and not stage.is_short_reduction)
        ):
            continue
        readers = schedule.computed_readers(stage)
        if stage.name not in wanted:
            if stage.formula.combiner and not _outgrows_its_readers(stage, readers, largest_output):
                continue
            reasons = _repeats_many_reads, _is_better_as_epilogue, _narrows_for_a_product
            if any(reason(stage, readers) for reason in reasons):
                continue
        if may_inline(stage, readers):
            stage.compute_inline()


def may_inline(stage: Stage, readers: Mapping[Stage, Formula], stored: bool = False) -> bool:
    """Whether the primitive allows it, and the readers' formulas stay small enough to lower quickly.

    With `stored`, a copy of it stays in memory.
    """
    if (
        stage.compared
        or (stage.stays_stored and not stored)
        or stage.formula.carried
        or (stage.formula.combiner and not stage.is_short_reduction)
    ):
        return False
    formula = _as_inlined(stage)
    copies = 0
    for own in readers.values():
        copies += sum(load.source is stage.tensor for load in own.loads)
        deepest, most = _LARGEST_TERM if own.combiner else _LARGEST_MAP
        if formula.depth + own.depth > deepest or formula.operations + own.operations > most:
            return False
        if len({load.source for load in formula.loads + own.loads}) > _MOST_TENSORS:
            return False
    nodes = (isinstance(node, expr.Op | expr.Load) for node in expr.walk(formula.term))
    return copies < 2 or sum(nodes) * (copies - 1) <= _MOST_REPEATED_NODES


def _as_inlined(stage: Stage) -> Formula:
    return stage.written_out.term_by_term() if stage.formula.combiner else stage.written_out


def _repeats_many_reads(stage: Stage, readers: Mapping[Stage, Formula]) -> bool:
    """As a stencil of a stencil would."""
    formula = _as_inlined(stage)
    for own in readers.values():
        places = [x.indices for x in own.loads if x.source is stage.tensor]
        if len(places) > 1:
            values = [dict(zip(formula.axes, place, strict=True)) for place in places]
            reads = {expr.substitute(load, at) for load in formula.loads for at in values}
            if len(reads) > max(_MOST_REPEATED_READS, len(places)):
                return True
    return False


def _outgrows_its_readers(stage: Stage, readers: Mapping[Stage, Formula], largest_output: int) -> bool:
    """As the distances between all pairs of points do, which are better computed where they are used."""
    largest = max([largest_output, *(tensor.size for tensor in stage.tensor.operands)])
    return stage.tensor.size > _FAR_LARGER * largest and all(own.combiner for own in readers.values())


def _is_better_as_epilogue(stage: Stage, readers: Mapping[Stage, Formula]) -> bool:
    """After a contraction it is computed once at the end of that, and stored in the contraction's place.

    That beats once a tile in a second contraction, and several readers that each read all its operands.
    A shallow contraction may be the scores of a chain, though, and then nothing is stored at all.
    """
    after = [found for formula in readers.values() if (found := Contraction.of(formula))]
    operands = sum(size(load.vars) >= stage.tensor.size for load in stage.written_out.loads)
    is_shared = len(readers) > 1 and operands > 1
    is_normalised = len(readers) > 1 and any(own.terms > WIDEST for own in readers.values())
    is_wanted = after or is_shared or is_normalised
    if not (before := is_wanted and contractions_before(stage, stage.schedule.formulas)):
        return False
    if is_normalised and len(before[0].formula.reduce_axes) > 1:
        return True  # a convolution's tile holds too few pixels for their norm, so one of the two is stored
    depth = max(member.formula.terms for member in before)
    if after:
        width = max(depth, min(after[0].shape[:2]))
        has_extreme = any(formula.combiner in ("max", "min") for formula in readers.values())
        return width > (
            WIDEST_SLICED if has_extreme or after[0].shape[2] >= SLICED_LENGTH * width else WIDEST
        )
    return is_shared and (depth > WIDEST or operands > _MOST_SHARED_OPERANDS)


def _narrows_for_a_product(stage: Stage, readers: Mapping[Stage, Formula]) -> bool:
    """As a cast of weights does. Stored, each tile of it is half the bytes, and TMA can fetch it."""
    tensor, width = stage.tensor, dtypes.size_of(stage.tensor.dtype)
    if not any(
        dtypes.size_of(x.dtype) > width and size(x.vars) == tensor.size for x in stage.written_out.loads
    ):
        return False
    work = (size(own.axes) * own.terms for own in readers.values() if Contraction.of(own))
    is_large = max(work, default=0) >= max(_LARGE_PRODUCT, _MUCH_REUSE * tensor.size)
    return is_large and not contractions_before(stage, stage.schedule.formulas)
