"""Gives each stage the axes of the reductions that it reads, so that no reshape stands between them.

    Y[h, i, d] = silu(C[i, h * 128 + d])          Y[j // 128, i, j % 128] = silu(C[i, j])
    Y[i, c] = X[i, c] - mean[i, c // 8]           Y[i, g * 8 + k] = X[i, g * 8 + k] - mean[i, g]

The reshape thus moves on to the next reader, and at last into the address at which an output is stored.
Where a reader cannot follow, the reduction takes the reader's axes instead.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable

from nautilus.graph.patterns.convolutions import Convolution
from nautilus.graph.patterns.structure import largest_read
from nautilus.graph.stages import (
    computed,
    fuse_axes,
    may_reorder,
    may_reshape,
    operands_of,
    reads_of,
    reductions_read,
    reshaped,
    sides_of,
    split_axes,
)
from nautilus.ir import expr
from nautilus.ir.access import Access, axis_map, digit_of, run_in, slides
from nautilus.ir.expr import Load
from nautilus.ir.index import Index, Var, index
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.formula import Formula

_SHORTEST_ROW = 8  # elements of a digit that is worth a tile of its own
_POOLS = (2, 4, 8)


def align_axes(schedule: Schedule) -> None:
    led = {_follow_stored_reader(stage) for stage in computed(schedule)}
    for stage in computed(schedule):
        if may_reshape(stage) and stage not in led:
            stage = split_axes(stage, _hidden_by_inputs(stage)) or stage
            stage = split_axes(stage, _digits_read(stage)) or stage
            if runs := _runs_to_fuse(stage):
                stage = fuse_axes(stage, runs)
                stage = split_axes(stage, _digits_read(stage)) or stage
            if flipped := _read_backwards(stage):
                for axis in flipped:
                    stage.reverse(axis)
                reshaped(stage)
    for stage in reversed(computed(schedule)):
        if not stage.stays_stored and stage not in led:
            _follow_readers(stage)


# A reader follows the reductions that it reads.


def _digits_read(stage: Stage) -> dict[Var, set[int]]:
    """The strides at which its axes come apart into subscripts of reductions.

    A chain needs its summed axis whole. So that comes apart only for a plain reduction over a convolution.
    """
    formula = stage.written_out
    strides: dict[Var, set[int]] = defaultdict(set)
    for read, source in reductions_read(stage).items():
        pools = not sides_of(formula) and any(slides(x, source.reduce_axes) for x in source.loads)
        if all(map(_is_made_of_digits, read.indices)):
            for axis, own in _by_axis(read.indices).items():
                # A product's element that is read several times, as by an upsampling, is stored anyway.
                if (pools or axis in formula.axes) and (_has_all_digits(read, axis) or not sides_of(source)):
                    strides[axis] |= own
    return strides


def _read_backwards(stage: Stage) -> list[Var]:
    """The kept axes along which it reads every reduction from the end."""
    subscripts = [at for read in reductions_read(stage) for at in read.indices]
    uses = {axis: {at for at in subscripts if axis in at.vars} for axis in stage.formula.axes}
    return [axis for axis, own in uses.items() if own == {axis.hi - axis}]


def _runs_to_fuse(stage: Stage) -> list[tuple[Var, ...]]:
    """Axes that together make up one subscript of a reduction, as `h * 128 + d` does."""
    reads = reductions_read(stage)
    found: dict[tuple[Var, ...], None] = {}
    for read in reads:
        for whole in (part for at in read.indices for part in _with_dividends(at)):
            if (run := run_in(whole)) and not any(set(run) & set(other) for other in found):
                is_whole = all(_uses_whole(other, whole, run) for other in reads)
                if is_whole and _may_fuse(stage, run):
                    found[run] = None
    return list(found)


def _with_dividends(at: Index) -> list[Index]:
    """Between shapes with no digits in common, a subscript is a digit of the flat position."""
    return [at, *(operand for atom in at.atoms() for operand in atom.operands)]


def _uses_whole(read: Load, whole: Index, run: tuple[Var, ...]) -> bool:
    """Whether the read uses the run's axes only together, as `whole`."""
    fused = Var("fused", whole.hi + 1)
    return expr.substitute(read, {run[-1]: fused - (whole - run[-1])}).vars.isdisjoint(run)


def _may_fuse(stage: Stage, run: tuple[Var, ...]) -> bool:
    formula = stage.written_out
    if set(run) <= set(formula.reduce_axes):
        first = formula.reduce_axes.index(run[0])
        in_order = formula.reduce_axes[first : first + len(run)] == run
        return in_order or may_reorder(stage)
    return set(run) <= set(formula.axes) and all(
        set(run) <= set(x) or not set(run) & set(x) for x in sides_of(formula)
    )


# What a reshape of an input hides


def _hidden_by_inputs(stage: Stage) -> dict[Var, set[int]]:
    """Digits that show a sliding window, as in a flattened convolution; or a transpose."""
    formula, strides = stage.written_out, defaultdict[Var, set[int]](set)
    is_chained = any(
        not read.vars.isdisjoint(formula.reduce_axes) and not slides(read, formula.reduce_axes)
        for read in reductions_read(stage)
    )
    for read in formula.loads:
        subscripts = Access.of(read).subscripts
        if slides(read, formula.reduce_axes) if formula.combiner else _crosses(read, formula):
            for axis, own in _by_axis(subscripts).items():
                if _has_all_digits(read, axis) and not (is_chained and axis in formula.reduce_axes):
                    strides[axis] |= own
    return strides


def _crosses(read: Load, formula: Formula) -> bool:
    """Whether it reads along another digit than the one along which the stage is written."""
    last = next((axis for axis in reversed(formula.axes) if axis.extent > 1), None)
    subscripts = Access.of(read).subscripts
    if not (last and last in read.vars and (digit := digit_of(subscripts[-1]))):
        return False
    lowest = min(_by_axis(subscripts).get(last, ()), default=last.extent)
    return (digit.axis is not last or digit.stride > 1) and lowest >= _SHORTEST_ROW


# A stage follows its readers.


def _follow_stored_reader(stage: Stage) -> Stage | None:
    """A row's statistic takes the axes of the stage that normalises the row, if that must keep its own."""
    formula = stage.written_out
    if stage.stays_stored or not formula.combiner or sides_of(formula):
        return None
    row = largest_read(formula.term)
    for reader, own in stage.schedule.computed_readers(stage).items():
        reads_row = row and any(load.source is row.source for load in own.loads)
        if reads_row and own.is_pure and not own.combiner and not may_reshape(reader):
            read = next(load for load in own.loads if load.source is stage.tensor)
            if runs := _runs_joined(formula, [read]):
                return fuse_axes(stage, runs)
            pairs = zip(formula.axes, read.indices, strict=True)
            strides = {axis: [weight for _, weight in at.terms] for axis, at in pairs if run_in(at)}
            return split_axes(stage, strides) or (stage if axis_map(read, formula.axes) else None)
    return None


def _follow_readers(stage: Stage) -> None:
    if not (reads := reads_of(stage)):
        return
    formula = stage.written_out
    sides = set(itertools.chain(*sides_of(formula)))
    is_chained = sides and any(map(sides_of, reductions_read(stage).values()))  # it keeps its scores' axes
    # A convolution's tile can hold whole windows of a pooling after it, if their sizes are powers of two.
    own, *before = map(Convolution.of, (formula, *reductions_read(stage).values()))
    pixels, is_pooled = own.rows if own and own.sliding else (), any(x and x.sliding for x in (own, *before))
    strides = {}
    for dimension, axis in enumerate(formula.axes if formula.combiner else ()):
        runs = [run_in(read.indices[dimension]) for read, _ in reads]
        shapes = {tuple(own.extent for own in run or ()) for run in runs}
        is_summed = any(set(run or ()) & set(x.reduce_axes) for run, (_, x) in zip(runs, reads, strict=True))
        is_free = axis in pixels or (axis not in sides and not (is_summed and is_chained))
        if len(shapes) == 1 and runs[0] and is_free:
            steps = [weight for _, weight in reads[0][0].indices[dimension].terms]
            strides[axis] = steps if not is_pooled or steps[0] in _POOLS else []
    if split_axes(stage, strides):
        return
    order = _joining_order(formula, [read for read, _ in reads])
    if order != formula.axes:
        stage.reorder(*order)
        stage = reshaped(stage)
    if reduced := _runs_reduced(stage):
        fuse_axes(stage, reduced)


def _joining_order(formula: Formula, reads: list[Load]) -> tuple[Var, ...]:
    """Its axes, with those side by side that its readers take as digits of one. The last stays the last."""
    orders = set()
    for read in reads:
        digits = [digit_of(at) for at in read.indices]
        wholes = [digit.axis if digit else position for position, digit in enumerate(digits)]
        ends = {whole: position for position, whole in enumerate(wholes)}
        ranks = [
            (ends[whole], -digit.stride if digit else 0) for whole, digit in zip(wholes, digits, strict=True)
        ]
        orders.add(
            tuple(axis for _, axis in sorted(zip(ranks, formula.axes, strict=True), key=lambda x: x[0]))
        )
    order = orders.pop()
    return order if not orders and order[-1:] == formula.axes[-1:] else formula.axes


def _runs_reduced(stage: Stage) -> list[tuple[Var, ...]]:
    """Neighbouring axes that every reader reduces over as one, and that lie as one in every operand."""
    formula, reads = stage.written_out, reads_of(stage)
    if not formula.combiner or reductions_read(stage):
        return []

    def may_join(whole: Var, outer: Var, inner: Var) -> bool:
        is_reduced = any(whole in reader.reduce_axes for _, reader in reads)
        return is_reduced and all(Access.of(x).runs_on(outer, inner) for x in operands_of(formula))

    return _runs_joined(formula, [read for read, _ in reads], may_join)


def _runs_joined(
    formula: Formula, reads: list[Load], may_join: Callable[[Var, Var, Var], bool] = lambda *_: True
) -> list[tuple[Var, ...]]:
    """Neighbouring axes that every read takes as digits of one axis of its own."""
    runs: list[tuple[Var, ...]] = []
    for dimension, (outer, inner) in enumerate(itertools.pairwise(formula.axes)):
        pairs = ((digit_of(x.indices[dimension]), digit_of(x.indices[dimension + 1])) for x in reads)
        if all(
            a
            and b
            and a.axis is b.axis
            and a.stride == b.stride * inner.extent
            and may_join(a.axis, outer, inner)
            for a, b in pairs
        ):
            runs.append((*runs.pop(), inner) if runs and runs[-1][-1] is outer else (outer, inner))
    return runs


# Digits


def _by_axis(subscripts: Iterable[Index]) -> dict[Var, set[int]]:
    """For each axis that they take apart, the strides at which its digits start and end."""
    strides: dict[Var, set[int]] = defaultdict(set)
    for digit in (digit_of(index(atom)) for at in subscripts for atom, _ in at.terms):
        if digit:
            strides[digit.axis] |= {
                stride for stride in (digit.stride, digit.end) if 1 < stride < digit.axis.extent
            }
    return strides


def _is_made_of_digits(at: Index) -> bool:
    """Whether its terms are axes, or digits of axes, and each starts where the next ends."""
    stride = 1
    for atom, weight in reversed(at.terms):
        if weight != stride or not (isinstance(atom, Var) or digit_of(index(atom))):
            return False
        stride *= atom.hi + 1
    return True


def _has_all_digits(read: Load, axis: Var) -> bool:
    digits = (digit_of(index(atom)) for at in read.indices for atom, _ in at.terms)
    spans = {digit.stride: digit.end for digit in digits if digit and digit.axis is axis}
    reached = 1
    while reached in spans and reached < axis.extent:
        reached = spans[reached]
    return reached >= axis.extent
