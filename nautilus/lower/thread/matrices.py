"""Recognises a copy that a warp can make with ldmatrix or stmatrix, from its layout alone.

The lanes must hold 8 × 8 squares as the tensor cores do, and each square's rows, or its columns, must be
16-byte runs of shared memory. One instruction moves up to four squares.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Index, Var, flatten, index, unflatten
from nautilus.ir.layout import CHUNK_BYTES, Layout, ThreadVar
from nautilus.lower.thread.memory import Buffers
from nautilus.lower.vectors import is_contiguous
from nautilus.target.matrix_units import in_square


@dataclass(frozen=True)
class Squares:
    layout: Layout  # the statement's, with loops cut so that the last few make up one instruction
    outer: tuple[Var, ...]
    inner: tuple[Var, ...]  # over the squares, and over a lane's elements of each
    row: Load  # the address that this lane supplies
    count: int
    transposed: bool

    @property
    def slot(self) -> Index:
        return flatten(self.inner, (loop.extent for loop in self.inner))


def find_squares(layout: Layout, shared: Load, thread: ThreadVar, memory: Buffers) -> Squares | None:
    size = dtypes.size_of(shared.dtype)
    loops = [loop for loop in layout.loops if loop.extent > 1]
    if size > 4 or not loops or layout.thread_vars != [thread] or thread.extent % 32:
        return None
    pair = loops.pop() if size < 4 else Var("element", 1)
    digits: list[Var] = []
    while loops and len(digits) < 2 and loops[-1].extent % 2 == 0:
        whole = loops.pop()
        rest = Var(whole.name, whole.extent // 2)
        digit = Var(whole.name if whole.extent == 2 else "square", 2)
        places = {axis: at.substitute({whole: rest * 2 + digit}) for axis, at in layout.places.items()}
        layout, digits = replace(layout, places=places), [digit, *digits]
        loops += [rest] * (rest.extent > 1)

    warp, lane = Var("warp", thread.extent // 32), Var("lane", 32)
    places = {axis: at.substitute({thread: warp * 32 + lane}) for axis, at in layout.places.items()}
    down, across = in_square(lane, pair)
    row_axis, column_axis = (
        next((axis for axis, at in places.items() if (at - part).vars.isdisjoint((lane, pair))), None)
        for part in (down, across)
    )
    if pair.extent * size != 4 or len(places) != 2 or not (row_axis and column_axis):
        return None
    corners = {row_axis: places[row_axis] - down, column_axis: places[column_axis] - across}
    square = dict(zip(digits, unflatten(thread // 8 % 2 ** len(digits), [2] * len(digits)), strict=True))
    corners = {axis: at.substitute({**square, warp: thread // 32}) for axis, at in corners.items()}
    run = Var("run", CHUNK_BYTES // size)
    for rows, columns in [(row_axis, column_axis), (column_axis, row_axis)][: 2 if size == 2 else 1]:
        placed = expr.substitute(shared, {rows: corners[rows] + thread % 8, columns: corners[columns] + run})
        assert isinstance(placed, Load)
        found = memory.locate(placed)
        if is_contiguous(found.indices[0], run):
            inner = (*digits, pair)
            layout = Layout(
                layout.places, (*loops, *inner), frozenset((*loops, *inner)), pair if size < 4 else None
            )
            row = Load(found.source, (found.indices[0] - index(run),))
            return Squares(layout, tuple(loops), inner, row, 2 ** len(digits), rows is column_axis)
    return None
