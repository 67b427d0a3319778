"""Stage operands: the way of a product's sides from global memory to tiles in shared memory.

for k_tile:
    A_shared[i, k] = A[...]      one tile, however many products read it
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from nautilus.auto.tactics.loops import arrange, as_stored, cut, gather
from nautilus.graph.patterns.products import Product, Side
from nautilus.ir import dtypes
from nautilus.ir.index import Var
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.operands import has_computed_subscript, operands_within
from nautilus.schedule.uses import in_place_order

Tiles = dict[Side, list[Stage]]
_PADDED_ROW_BYTES = 128
_LEAST_TILED_ROW = 16  # elements; a transposing pre-pass reads shorter rows as they come


def side_axes(reader: Stage, side: Side) -> list[Var]:
    """All that its operands may use."""
    batch = [axis for axis in reader.formula.axes if axis not in side.axes + side.others]
    return [*batch, *side.axes, *reader.formula.reduce_axes]


def cache_side(reader: Stage, side: Side, dtype: str | None, scope: str = "shared") -> list[Stage]:
    schedule, typed = reader.schedule, {"dtype": dtype} if dtype else {}
    axes, operands = side_axes(reader, side), side.operands
    if not dtype and any(map(has_computed_subscript, operands)):
        # The other side may have taken a gather's guard. Under a mask, the gather then stays in the term.
        left = operands_within(reader.written_out, axes)
        operands = [x for x in left if x in operands or not x.vars.isdisjoint(side.axes)]
    made = schedule.cache_operands(reader, axes, scope, **typed) if operands else ()
    return [schedule[tile] for tile in made]


def cache_sides(
    reader: Stage, product: Product, scope_of: Callable[[Side], str] = lambda _: "shared"
) -> Tiles:
    tiles = {side: cache_side(reader, side, product.dtype, scope_of(side)) for side in product.in_order}
    # The second side may have taken a tile of the first in.
    return {side: [x for x in tiles[side] if x.schedule.readers(x.tensor)] for side in product.sides}


def share_tiles(tiles: Tiles, twins: Mapping[Side, Side]) -> None:
    """Twin sides read one tile, which stays in `tiles` under the side that comes first in the schedule."""
    for first in dict.fromkeys(twins.values()):
        own = {tiles[side][0]: side for side in tiles if twins.get(side, side) is first}
        kept, *others = in_place_order(own)
        for tile in others:
            tile.schedule.reuse(kept, tile)
            tile.compute_inline()
            tiles[own[tile]] = []


def store_along(tile: Stage, side: Side, depth_last: bool) -> None:
    """Orders a tile's axes so that the reduction's are all last, or all first."""
    readers = (x for x in tile.schedule.readers(tile.tensor) if not x.inlined)
    read = next(load for reader in readers for load in reader.formula.loads if load.source is tile.tensor)
    kept = set(side.member.formula.axes)
    in_depth = {
        loop: bool(at.vars - kept)
        for loop, at in zip(tile.axis, read.indices, strict=True)
        if at.vars - kept or at.vars & set(side.axes)
    }
    order = sorted(in_depth, key=lambda loop: in_depth[loop] == depth_last)
    if order != list(in_depth):
        tile.transpose(*(loop for loop in tile.axis if loop not in in_depth), *order)


def spread_over_banks(tiles: Iterable[Stage]) -> None:
    """For threads that read down a column, 16 bytes each."""
    for tile in tiles:
        tile.pad_rows(CHUNK_BYTES // dtypes.size_of(tile.tensor.dtype))


def swizzle(tile: Stage, by_tma: bool) -> None:
    """For tensor cores."""
    tile.swizzle()
    if by_tma:
        tile.bulk_copy()


def repack(schedule: Schedule, name: str, readers: Sequence[Stage], last: Sequence[int] = ()) -> None:
    """A pre-pass that copies a tensor into aligned rows, with the dimensions `last` moved to the end."""
    if copy := padded_copy(schedule, name, readers, last):
        launch_copy(copy, as_stored(schedule, name), last)


def _moved(rank: int, last: Sequence[int]) -> list[int]:
    return [*(dimension for dimension in range(rank) if dimension not in last), *last]


def padded_copy(
    schedule: Schedule, name: str, readers: Sequence[Stage], last: Sequence[int], dtype: str | None = None
) -> Stage | None:
    """The stage of `repack`, with rows that would be aligned in `dtype`. None if it has been made already."""
    source = as_stored(schedule, name)
    if not any(load.source is source for reader in readers for load in reader.written_out.loads):
        return None
    order, multiples = _moved(len(source.shape), last), [1] * len(source.shape)
    if len(last) < 2:  # a gap inside axes that are fused would spoil their runs
        item = dtypes.size_of(dtype or source.dtype)
        is_short = source.shape[order[-1]] * item < CHUNK_BYTES
        multiples[order[-1]] = (CHUNK_BYTES if is_short else _PADDED_ROW_BYTES) // item
    return schedule[schedule.pad(source, multiples, readers, **({"order": order} if last else {}))]


def launch_copy(copy: Stage, source: Tensor, last: Sequence[int]) -> None:
    """Shares out a pre-pass among blocks. If it cuts values into pieces, one thread makes all of each."""
    schedule, unchanged = copy.schedule, list(range(len(source.shape)))
    order = _moved(len(unchanged), last)
    pieces, axes = copy.axis[: -len(order)], copy.axis[-len(order) :]
    # Short rows, as of a small image, are read a plane at a time.
    ending = unchanged[-1:] if source.shape[-1] >= _LEAST_TILED_ROW else unchanged[-2:]
    plane = [dimension for dimension in ending if last and dimension not in last]
    if math.prod(source.shape[dimension] for dimension in plane) >= _LEAST_TILED_ROW:
        across, columns = [axes[order.index(dimension)] for dimension in plane], axes[-1]
        batch = [loop for loop in axes if loop not in (*across, columns)]
        arrange(copy, [*batch, rows := gather(copy, across), columns])
        *blocks, first, _ = copy.tile(rows, columns, 64, 64)
        block = gather(copy, [*batch, *blocks], "block")
        tile = schedule[schedule.cache_read(source, "shared", [copy])]
        tile.compute_at(copy, block)
        tile.pad_rows(1)
    else:
        span = 2048 if order == unchanged else 512
        block, first = cut(copy, gather(copy, axes, "place"), "block", tile=span).values()
    arrange(copy, [block, *pieces])
    copy.bind(block, "blockIdx.x")
    copy.cooperate(pieces[0] if pieces else first, threads=256)
