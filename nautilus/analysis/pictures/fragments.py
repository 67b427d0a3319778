"""Which lane and register holds which element in one instruction of the tensor cores."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nautilus.analysis.pictures.plane import NOBODY, Picture, Plane
from nautilus.analysis.sampling import Integers, points
from nautilus.ir import dtypes
from nautilus.ir.expr import Load
from nautilus.ir.index import Index, Var
from nautilus.ir.layout import BANK_ROW_BYTES, CHUNK_BYTES, Layout, Storage, ThreadVar
from nautilus.ir.tile import Multiply, Tile, TileKernel, steps
from nautilus.target.matrix_units import COLUMN_STEP, MATRIX_UNITS, MatrixUnit
from nautilus.target.model import REGISTER_BYTES

LANES = 32
_MOST_COLUMNS = 16  # after which a wide instruction's pattern only repeats


@dataclass(frozen=True)
class InRegisters:
    tile: Tile
    lanes: Picture
    registers: Picture  # counted through the thread's array for the whole tile


@dataclass(frozen=True)
class InShared:
    tile: Tile
    swizzle: int
    chunks: Picture  # which 16 bytes of the 128 that the banks span


Fragment = InRegisters | InShared


@dataclass(frozen=True)
class MatrixStep:
    step: Multiply
    warps: int

    @property
    def unit(self) -> MatrixUnit:
        return MATRIX_UNITS[self.step.instruction or ""]

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """The block's m, n and k."""
        return tuple(axis.extent for axis in self.step.layout.places)

    @property
    def shape(self) -> tuple[int, int, int]:
        """One instruction's m, n and k."""
        *_, column_step, _, _ = self.step.layout.loops
        columns = min(column_step.extent * COLUMN_STEP, self.unit.most_columns)
        return self.unit.rows, columns, self.unit.form(self.step.a.dtype).depth

    @property
    def sums(self) -> int:
        """That each thread holds."""
        return self.step.layout.only(list(self.step.layout.places)[:2]).slots

    @property
    def pairs(self) -> int:
        """Of pieces, that are multiplied; 1 for operands that are whole."""
        return 1 + len(self.step.smaller)

    @property
    def instructions(self) -> int:
        """That each warp takes part in."""
        terms = self.pairs * math.prod(self.tile_shape)
        return terms * self.unit.warps // (math.prod(self.shape) * self.warps)

    def _first_terms(self) -> Integers:
        """Those of a warp's first instruction, which are apart if it is interleaved with others."""
        form, lane = self.unit.form(self.step.a.dtype), Var("lane", 4)
        steps = form.steps("k", form.depth * self.step.interleaved, self.step.interleaved)
        digits = form.b.digits()
        along = form.along(lane, steps, digits).substitute(dict.fromkeys(steps, 0))
        return np.unique(along.evaluate(points((lane, *digits), form.depth)))

    def fragments(self, warp: int) -> tuple[Fragment, Fragment, Fragment]:
        """The warp's part of its first instruction: of both operands, and of the accumulator."""
        step, (_, columns, _) = self.step, self.shape
        m, n, k = step.layout.places
        extents = {m: self.unit.rows // self.unit.warps, n: min(columns, _MOST_COLUMNS)}
        window = {
            axis: _evaluate(step.layout.places[axis], {}, warp * LANES) + np.arange(extent)
            for axis, extent in extents.items()
        }
        window[k] = _evaluate(step.corner[2], {}, warp * LANES) + self._first_terms()

        def fragment(access: Load, down: Var, across: Var) -> Fragment:
            return _fragment(access, {down: window[down], across: window[across]}, warp)

        return fragment(step.a, m, k), fragment(step.b, k, n), fragment(step.target, m, n)


def products(kernel: TileKernel) -> list[MatrixStep]:
    found = (step for step in steps(kernel.typical.body) if isinstance(step, Multiply))
    return [MatrixStep(step, kernel.threads // LANES) for step in found]


def _fragment(access: Load, window: Mapping[Var, Integers], warp: int) -> Fragment:
    tile, (rows, columns) = access.source, window.values()
    assert isinstance(tile, Tile)
    grid = dict(zip(window, np.meshgrid(rows, columns, indexing="ij"), strict=True))
    names, shape = tuple(axis.name for axis in window), tuple(axis.extent for axis in window)
    size = dtypes.size_of(tile.dtype)

    def picture(cells: Integers) -> Picture:
        return Picture(Plane(tile.name, names, shape, (0,), (1,)), rows, columns, cells)

    if isinstance(storage := tile.arrangement, Storage):
        offsets = _evaluate(storage.offset(access.indices, tile.shape, size), grid, 0)
        return InShared(tile, storage.swizzle, picture(offsets * size % BANK_ROW_BYTES // CHUNK_BYTES))
    wanted = tuple(_evaluate(at, grid, 0) for at in access.indices)
    lanes, slots = _holders(tile, storage, warp)
    return InRegisters(tile, picture(lanes[wanted]), picture(slots[wanted] * size // REGISTER_BYTES))


def _holders(tile: Tile, layout: Layout, warp: int) -> tuple[Integers, Integers]:
    """For each element of the tile, the lane of this warp that has it, and where in its array."""
    loops = points(layout.loops, layout.slots)
    lane = np.arange(LANES)[:, None]
    held = tuple(_evaluate(layout.places[axis], loops, warp * LANES + lane) for axis in tile.axes)
    slot = np.ravel_multi_index([loops[loop] for loop in layout.loops], [x.extent for x in layout.loops])
    lanes, slots = np.full((2, *tile.shape), NOBODY, np.int64)
    lanes[held], slots[held] = lane, slot
    return lanes, slots


def _evaluate(place: Index, values: Mapping[Var, Any], thread: Any) -> Any:
    """Any other loop is in its first iteration."""
    return place.evaluate(
        {var: thread if isinstance(var, ThreadVar) else values.get(var, var.lo) for var in place.vars}
    )
