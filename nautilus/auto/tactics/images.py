"""A convolution's image stays as it lies, its filters take the order of the sum, and it is stored in rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nautilus.auto.tactics.grid import Grid
from nautilus.auto.tactics.loops import Digit, arrange, cut, gather, in_digits, pick
from nautilus.graph.patterns.convolutions import Convolution, Tail
from nautilus.graph.stages import reshaped
from nautilus.ir import dtypes, expr
from nautilus.ir.access import Access
from nautilus.ir.expr import Load
from nautilus.ir.index import Var, index
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Stage
from nautilus.schedule.factors import is_mask
from nautilus.schedule.loops import Loop

_STORED_AT_ONCE = 8  # elements of a thread


def mask_image(stage: Stage, convolution: Convolution, dtype: str) -> None:
    """Conditions on the pixels join the read. Past the image's edge they are free: its tile holds 0."""
    schedule, formula = stage.schedule, stage.written_out
    axes = [axis for axis in formula.axes + formula.reduce_axes if axis not in convolution.columns]
    if any(is_mask(x, formula) and x.vars <= set(axes) for x in expr.conjuncts(formula.where)):
        (joined,) = schedule.cache_operands(stage, axes, "shared", dtype=dtype)
        schedule[joined].compute_inline()


def order_terms(stage: Stage, order: Sequence[Digit], multiple: int) -> None:
    """Leaves the sum two axes: the tile, and the place in that, which these digits make up."""
    schedule, positions = stage.schedule, {axis: n for n, axis in enumerate(stage.formula.reduce_axes)}
    for axis, position in positions.items():
        if axis.extent % (span := math.prod(x.extent for x in order if x.axis is axis)):
            schedule.pad_terms(stage, stage.reduce_axis[position], span)
    digits = [digit._replace(axis=stage.formula.reduce_axes[positions[digit.axis]]) for digit in order]
    tiles, inner = in_digits(stage, stage.formula.reduce_axes, digits, outer="tile")
    arrange(stage, [*tiles, *inner])
    gather(stage, tiles, "k_tile")
    gather(stage, inner, "k")
    schedule.reshape(stage)
    if stage.formula.reduce_axes[-1].extent % multiple:
        schedule.pad_terms(stage, stage.reduce_axis[-1], multiple)


def packed_already(convolution: Convolution) -> Load | None:
    """The read of the filters, if they are a float32 matrix whose aligned rows run along the whole sum."""
    if not (isinstance(read := convolution.filters, Load) and isinstance(read.source, Tensor)):
        return None
    access, axes = Access.of(read), (*convolution.columns, convolution.channel)
    is_matrix = access.axes[-2:] == axes and not convolution.taps
    is_whole = is_matrix and access.shape == read.source.shape and access.spans(axes)
    return read if is_whole and read.dtype == "float32" and access.shape[-1] * 4 % CHUNK_BYTES == 0 else None


def pack_filters(
    stage: Stage, convolution: Convolution, order: Sequence[Digit], row: int, dtype: str
) -> Stage:
    """A pre-pass that lays each block's columns out as rows, of `row` terms each. Returns their tile."""
    schedule, formula = stage.schedule, stage.formula
    kept = [axis for axis in formula.axes if axis not in convolution.rows]
    (tensor,) = schedule.cache_operands(stage, [*kept, *formula.reduce_axes], "global", dtype=dtype)
    packed, terms = schedule[tensor], formula.reduce_axes[-1]
    (read,) = (x for x in stage.formula.loads if x.source is tensor)
    own = {at.atom: axis for at, axis in zip(read.indices, packed.formula.axes, strict=True)}
    digits = [*(x._replace(axis=own[x.axis]) for x in order), Digit(own[terms], 1, row)]
    tiles, (*columns, within) = in_digits(packed, packed.formula.axes, digits, outer="block")
    arrange(packed, [*tiles, *columns, within])
    gather(packed, tiles, "block")
    gather(packed, columns, "column")
    packed = reshaped(packed)
    tile = schedule[schedule.cache_read(packed, "shared", [stage])]
    packed.bind((spread := packed.split(gather(packed, packed.axis, "place"), 256))[0], "blockIdx.x")
    packed.cooperate(spread[1], threads=256)
    return tile


def store_in_rows(total: Stage, grid: Grid, tail: Tail, axis: Var, part: int, threads: int) -> None:
    """The result passes through shared memory, `part` of the columns along `axis` at a time."""
    root, schedule, to_root = grid.root, grid.root.schedule, tail.members[-1].to_root
    own = next(x for x in root.formula.axes if to_root.get(x) is axis)
    columns = root.tree.leaves_from(root.find(own))[-1]
    pixels = [loop for loop in grid.inner if loop is not columns]
    turns: list[Loop] = []
    if tail.has_columns_last:
        digits = cut(root, columns, "part", inner=part)
        inner = [*pixels, *pick(digits, "inner")]
    else:  # a thread's elements differ in their columns, so that one condition on its pixel serves all
        run = math.gcd(index(root.tensor.shape[-1]).alignment, _STORED_AT_ONCE)
        turns, pixels = _in_turns(root, pixels, threads * run)
        at_once = math.gcd(part, max(_STORED_AT_ONCE * threads // _count(root, pixels), 1))
        digits = cut(root, columns, "part", turn=part // at_once, inner=at_once)
        inner = [*pick(digits, "inner"), *pixels]
    arrange(root, [digits["part"], *turns, *pick(digits, "turn"), *inner])
    root.unroll(digits["part"])
    # Values that a reduction has left in the lanes' registers must be used before the turn.
    made = schedule.cache_write(root, "shared") if tail.held else schedule.cache_read(total, "shared", [root])
    staging, copied = schedule[made], tail.members[-1 if tail.held else 0]
    staging.compute_at(root, digits["part"])
    axes = [copied.to_root.get(x) for x in copied.formula.axes]
    (*outer, along), column = staging.axis, staging.axis[axes.index(axis)]
    if axes[-1] in tail.convolution.rows:
        staging.transpose(*(loop for loop in outer if loop is not column), column, along)
    if axes[-1] in (*tail.convolution.rows, axis):  # lanes then differ in their banks
        staging.pad_rows(CHUNK_BYTES // dtypes.size_of(staging.tensor.dtype))
    root.cooperate(inner[0])


def _in_turns(stage: Stage, loops: list[Loop], at_once: int) -> tuple[list[Loop], list[Loop]]:
    """Loops over turns, and what is left of `loops` for each turn: `at_once` iterations, or more."""
    turns, left, excess = [], [], _count(stage, loops) // at_once
    for loop in loops:
        extent = _count(stage, [loop])
        if (count := max((x for x in range(1, excess + 1) if extent % x == 0), default=1)) == 1:
            left.append(loop)
            continue
        digits = cut(stage, loop, "turn", inner=extent // count)
        turns.append(digits["turn"])
        left += pick(digits, "inner")
        excess //= count
    return turns, left


def _count(stage: Stage, loops: Sequence[Loop]) -> int:
    return math.prod(stage.tree.whole_extents[loop] for loop in loops)
