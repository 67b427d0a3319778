"""From the grid down to one thread: four pictures, each of the chosen part of the one before."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nautilus.analysis.pictures.flow import Statement, Trace, flow_of
from nautilus.analysis.pictures.mapping import Mapping, Owner, only
from nautilus.analysis.pictures.plane import NOBODY, Picture, Plane
from nautilus.analysis.pictures.reach import Landing, flat_offsets
from nautilus.analysis.sampling import Integers
from nautilus.ir.index import Var
from nautilus.ir.layout import ThreadVar

_MOST_ELEMENTS = 1 << 16  # in a block's picture
_MOST_WRITES = 1 << 21  # to the tile that holds them, by threads that may repeat one another
_MOST_ROWS = 256
_MOST_GRID_CELLS, _MOST_GRID_SIDES = 4096, (64, 256)


@dataclass(frozen=True, eq=False)
class Zoom:
    element: tuple[int, ...]
    owner: Owner  # who computes it
    storer: int | None  # the thread that then stores it; None for TMA
    tile: dict[Var, int]  # the block's indices, and the turn of a persistent one
    whole: bool  # False if the block has more elements than the pictures show
    grid: Picture | None  # of block numbers, in which blockIdx.x counts fastest
    sampled: bool  # a cell of the grid stands for several tiles
    block: Picture  # of warp numbers
    warp: Picture  # of lanes
    thread: Picture  # of the order in which the thread takes its elements


def zoom(mapping: Mapping, element: Sequence[int], warp_size: int) -> Zoom:
    """On `element`, or on the first if nobody has that."""
    plane, reach = mapping.plane, mapping.reach
    found, solutions = reach.backward(np.array([element], np.int64), mapping.tile_vars)
    if not len(found):
        first = reach.forward({})
        element, solutions = first.elements[0].tolist(), dict(first.values)
    element, values = tuple(element), {var: int(at[0]) for var, at in solutions.items()}
    tile, ranges = {var: values.get(var, 0) for var in mapping.tile_vars}, _loop_ranges(mapping, values)
    fixed = ranges | {var: only(at) for var, at in tile.items()}
    landing = reach.forward(fixed)
    threads, order = _workers(mapping, landing, fixed)
    own = (landing.elements == element).all(axis=1)
    owner = Owner(tuple(mapping.block_index(values)), int(threads[own].min()))
    storer = None if mapping.relay and mapping.relay[0].by_engine else mapping.thread_number(values)

    places, centre = plane.project(landing.elements), plane.project(np.array([element], np.int64))[:, 0]
    in_warp, in_thread = threads // warp_size == owner.thread // warp_size, threads == owner.thread
    precedence = np.lexsort((-threads, in_warp, in_thread))  # of those who hold the same, the last is drawn

    def picture(part: Integers, numbers: Integers) -> Picture:
        return _compact(plane, places[:, part], numbers[part], centre)

    block = picture(precedence, threads // warp_size)
    grid = _grid(mapping, centre) if mapping.spans_grid else None
    return Zoom(
        element,
        owner,
        storer,
        tile,
        whole=all(len(part) == var.extent for var, part in ranges.items())
        and len(block.rows) == len(np.unique(places[0])),
        grid=grid,
        sampled=grid is not None and grid.steps != tuple(_tile(mapping)),
        block=block,
        warp=picture(precedence[in_warp[precedence]], threads % warp_size),
        thread=picture(np.flatnonzero(in_thread), order),
    )


def trace(mapping: Mapping, view: Zoom, through: Callable[[Statement], object] = lambda _: True) -> Trace:
    """What the element of a result is made from, back `through` some statements or all."""
    output, element = mapping.relay[0].assign.target.source, np.array([view.element], np.int64)
    return flow_of(mapping.kernel).trace(output, element, view.tile, through)


def _loop_ranges(mapping: Mapping, values: dict[Var, int]) -> dict[Var, range]:
    """All iterations, or where those are too many a part of the outer loops that holds `values`."""
    threads = math.prod(var.extent for var in values if isinstance(var, ThreadVar))
    ranges, room = {}, max(_MOST_ELEMENTS // threads, 1)
    for loop in reversed([loop for loop in mapping.loops if loop in values and loop not in mapping.turns]):
        count = min(loop.extent, room)
        start = values[loop] // count * count
        ranges[loop], room = range(start, min(start + count, loop.extent)), room // count
    return ranges


def _workers(mapping: Mapping, landing: Landing, ranges: dict[Var, range]) -> tuple[Integers, Integers]:
    """The thread that computes each element, and a number that grows as that thread goes on."""
    flow, values, loops = flow_of(mapping.kernel), landing.values, mapping.loops
    count = len(landing.elements)
    for copy, writer in pairwise(mapping.relay):
        assert copy.copied
        read = flow.reach(copy, copy.copied)
        still = {
            var: ranges[var].start if var in ranges else var.lo for var in read.vars if var not in values
        }
        wanted, _ = read.given(still).at(values, count)
        made = flow.reach(writer, writer.assign.target).unreduced().forward(ranges, most=_MOST_WRITES)
        keys, sought = (flat_offsets(each, read.shape) for each in (made.elements, wanted))
        ranking = np.lexsort(
            (keys * 0 + mapping.thread_number(made.values), keys)
        )  # the first replica writes
        found = ranking[keys[ranking].searchsorted(sought).clip(max=len(keys) - 1)]
        values = {var: at[found] for var, at in made.values.items()}
        loops = (*writer.around.loops, *writer.assign.layout.loops)
    order = np.zeros(count, np.int64)
    for loop in loops:
        if loop in values and loop not in mapping.turns:
            order = order * loop.extent + values[loop]
    return np.zeros_like(order) + mapping.thread_number(values), order


def _compact(plane: Plane, places: Integers, numbers: Integers, centre: Integers) -> Picture:
    """Of the rows and columns that are used, or of as many as fit around `centre`."""
    rows = _page(np.unique(places[0]), centre[0], _MOST_ROWS)
    columns = _page(np.unique(places[1]), centre[1], 4 * _MOST_ELEMENTS // len(rows))
    shown = np.isin(places[0], rows) & np.isin(places[1], columns)
    cells = np.full((len(rows), len(columns)), NOBODY, np.int64)
    cells[rows.searchsorted(places[0, shown]), columns.searchsorted(places[1, shown])] = numbers[shown]
    return Picture(plane, rows, columns, cells)


def _page(values: Integers, wanted: int, size: int) -> Integers:
    start = values.searchsorted(wanted) // size * size
    return values[start : start + size]


def _grid(mapping: Mapping, centre: Integers) -> Picture:
    """A cell for each block's tile. Where there are very many, it is for every few, `centre`'s among them."""
    plane, grid, tile = mapping.plane, mapping.kernel.grid, _tile(mapping)
    steps = tile.copy()
    while (counts := -(-np.array(plane.extents) // steps)).prod(dtype=float) > _MOST_GRID_CELLS or any(
        counts > _MOST_GRID_SIDES
    ):
        steps[(counts / _MOST_GRID_SIDES).argmax()] *= 2
    rows, columns = (np.arange(count) * step for count, step in zip(counts, steps, strict=True))
    rows[centre[0] // steps[0]], columns[centre[1] // steps[1]] = centre // tile * tile
    corners = np.stack([side.ravel() for side in np.meshgrid(rows, columns, indexing="ij")])
    cells, start = np.full(corners.shape[1], NOBODY, np.int64), 0
    while start < len(cells):  # a search with too many candidates gives up on the later elements
        found, values = mapping.reach.backward(plane.elements(corners[:, start:]), mapping.tile_vars)
        x, y, z = mapping.block_index(values)
        cells[start + found] = x + grid[0] * (y + grid[1] * z)
        start += found.max() + 1 if len(found) else len(cells)
    return Picture(plane, rows, columns, cells.reshape(counts), (int(steps[0]), int(steps[1])))


def _tile(mapping: Mapping) -> Integers:
    """How many neighbouring rows, and columns, the first block has."""
    first, lengths = dict.fromkeys(mapping.tile_vars, 0), np.ones(2, np.int64)
    for number, side in enumerate(mapping.plane.sides(mapping.reach.subscripts)):
        for atom, weight in reversed(side.substitute(first).terms):
            is_within = not atom.vars <= first.keys()  # a computed place of the tile is not substituted
            if is_within and 0 < weight <= lengths[number]:
                lengths[number] += (atom.hi - atom.lo) * weight
    return lengths
