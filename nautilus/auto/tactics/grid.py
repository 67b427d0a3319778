"""Grid: which block computes which tile of a launch's result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nautilus.auto.tactics.loops import arrange, cut, gather, pick
from nautilus.graph.patterns.structure import size
from nautilus.ir.index import Var
from nautilus.schedule import Stage
from nautilus.schedule.loops import Loop

Tiling = tuple[Sequence[Var], int]  # some axes, and how much of them a block takes


@dataclass(frozen=True)
class Grid:
    root: Stage
    block: Loop
    inner: list[Loop]  # of the root, within a block


def tile_grid(root: Stage, rows: Tiling, columns: Tiling, band: int = 1) -> Grid:
    """Blocks that run together share operands in L2: `band` rows of tiles are walked column by column.

    for batch, i_band, j_block, i_row:      blockIdx.x
        for i_tile, j_tile:

    Blocks that fill up a last band do their work for nothing. So where only the columns make whole bands, as
    when the number of rows is given at run time, the two change places.
    """
    batch = [loop for loop in root.axis if loop.axis not in (*rows[0], *columns[0])]
    row, column = (cut(root, gather(root, x), "block", tile=span) if x else {} for x, span in (rows, columns))
    by_columns = _makes_bands(columns, band) and not _makes_bands(rows, band)
    banded, walked, role = (column, row, "column") if by_columns else (row, column, "row")
    order = cut(root, banded["block"], "band", **{role: band}) if banded else {}
    blocks = [*batch, *pick(order, "band"), *pick(walked, "block"), *pick(order, role)]
    if root.axis[-1] in batch and root.shape[-1] > 1:  # blocks that write the same sectors run together
        blocks.sort(key=lambda loop: loop is root.axis[-1])
    return bind_blocks(root, blocks, pick(row, "tile") + pick(column, "tile"))


def _makes_bands(tiling: Tiling, band: int) -> bool:
    axes, span = tiling
    return -(-size(axes) // span) % band == 0


def rows_first(root: Stage, batch: Sequence[Loop], row_block: Loop, most: float) -> list[Loop]:
    """Starts each tile of rows in a band of at most so many batch elements, before it starts the next.

    for batch_band, row_block, batch_member:
    """
    count = math.prod(loop.axis.extent for loop in batch if loop.axis)
    if count <= most:
        return [row_block, *batch]
    band = next((n for n in range(int(most), 1, -1) if count % n == 0), 1)
    if band == 1:
        return [*batch, row_block]
    bands, member = cut(root, gather(root, batch, "batch"), "band", member=band).values()
    return [bands, row_block, member]


def bind_blocks(root: Stage, blocks: list[Loop], inner: list[Loop]) -> Grid:
    arrange(root, blocks + inner)
    root.bind(block := gather(root, blocks, "block"), "blockIdx.x")
    return Grid(root, block, inner)
