"""Which block, thread and iteration of a launch has which element."""

from __future__ import annotations

import math
from collections import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nautilus.analysis.pictures.plane import Plane
from nautilus.analysis.pictures.reach import Reach
from nautilus.ir import expr
from nautilus.ir.expr import TRUE, Load, as_index
from nautilus.ir.index import Index, Var
from nautilus.ir.layout import ThreadVar, thread_digits
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import (
    Assign,
    Body,
    Pipeline,
    Serial,
    Tile,
    TileKernel,
    is_bulk_load,
    is_bulk_store,
    reads,
)


@dataclass(frozen=True, eq=False)
class Surroundings:
    """The loops around a statement. One that goes in strides is counted in turns, from 0."""

    loops: tuple[Var, ...] = ()  # outermost first
    turns: tuple[Var, ...] = ()  # those of them by which a persistent block goes from tile to tile
    places: abc.Mapping[Var, Index] = field(default_factory=dict)  # of the loops that go in strides
    condition: Expr = TRUE  # false outside the bounds of a loop

    def inside(self, loop: Serial) -> Surroundings:
        first, end = (as_index(expr.substitute(bound, self.places)) for bound in (loop.first, loop.end))
        if loop.step == 1:
            condition = expr.all_of([self.condition, expr.at_most(first, loop.var), expr.less(loop.var, end)])
            return replace(self, loops=(*self.loops, loop.var), condition=condition)
        turn = Var(f"{loop.var.name}_turn", -(-loop.var.extent // loop.step))
        place = first + turn * loop.step
        condition = expr.all_of([self.condition, expr.less(place, end)])
        return Surroundings(
            (*self.loops, turn), (*self.turns, turn), {**self.places, loop.var: place}, condition
        )


@dataclass(frozen=True, eq=False)
class Statement:
    """A statement of Tile IR, with what stands around it."""

    kernel: TileKernel
    assign: Assign
    around: Surroundings
    pipeline: Pipeline | None = None  # in which it is one of the copies that run ahead

    @property
    def by_engine(self) -> bool:
        """No thread takes part, so its layout says nothing."""
        return is_bulk_load(self.assign) or is_bulk_store(self.assign)

    def reach(self, access: Load, guard: Expr = TRUE) -> Reach:
        """Of one of its accesses, in the variables of blocks, threads and loops."""
        assert isinstance(access.source, Tensor | Tile)
        layout = self.assign.layout
        places = {**layout.places, **self.around.places}
        subscripts = (as_index(expr.substitute(at, places)) for at in access.indices)
        condition = expr.substitute(expr.all_of([layout.active, self.assign.mask, guard]), places)
        return Reach.of(subscripts, access.source.shape, expr.all_of([condition, self.around.condition]))


@dataclass(frozen=True)
class Owner:
    block: tuple[int, ...]  # blockIdx
    thread: int  # its number in the block

    def thread_index(self, kernel: TileKernel) -> tuple[int, ...]:
        return tuple(self.thread // math.prod(kernel.block[:axis]) % kernel.block[axis] for axis in range(3))

    def block_ranges(self, kernel: TileKernel) -> dict[Var, range]:
        return {var: only(self.block[dimension]) for var, dimension in kernel.blocks.items()}

    def thread_ranges(self, kernel: TileKernel, reach: Reach) -> dict[Var, range]:
        """A range is empty where the statement leaves this thread idle."""
        position = self.thread_index(kernel)
        values = {
            var: self.thread if var.dimension is None else position[var.dimension]
            for var in reach.vars
            if isinstance(var, ThreadVar)
        }
        return {var: range(value, min(value + 1, var.extent)) for var, value in values.items()}


@dataclass(frozen=True, eq=False)
class Mapping:
    kernel: TileKernel
    reach: Reach
    plane: Plane
    loops: tuple[Var, ...]  # that a thread walks through, outermost first
    turns: tuple[Var, ...] = ()  # by which a persistent block goes from tile to tile
    spans_grid: bool = False  # as a result does; of a tile each block has its own
    by_engine: bool = (
        False  # the threads put the elements into shared memory, and the copy engine stores them
    )

    @property
    def tile_vars(self) -> list[Var]:
        """Those that say which tile is at hand."""
        return [*self.kernel.blocks, *self.turns]

    def block_index(self, values: abc.Mapping[Var, Any]) -> list[Any]:
        used = {dimension: values.get(var, 0) for var, dimension in self.kernel.blocks.items()}
        return [used.get(dimension, 0) for dimension in range(3)]

    def thread_number(self, values: abc.Mapping[Var, Any]) -> Any:
        """The lowest, where several threads hold the same."""
        threads = {var.dimension: at for var, at in values.items() if isinstance(var, ThreadVar)}
        if None in threads:
            return threads[None]
        return sum(at * math.prod(self.kernel.block[:dimension]) for dimension, at in threads.items())


def only(value: int) -> range:
    return range(value, value + 1)


def statements(kernel: TileKernel) -> list[Statement]:
    def visit(body: Body, around: Surroundings) -> Iterator[Statement]:
        for step in body:
            if isinstance(step, Assign):
                yield Statement(kernel, step, around)
            elif isinstance(step, Serial):
                inside = around.inside(step)
                if isinstance(step, Pipeline):
                    yield from (Statement(kernel, copy, inside, step) for copy in step.copies)
                yield from visit(step.body, inside)

    return list(visit(kernel.body, Surroundings()))


def output_mapping(kernel: TileKernel, output: Tensor, axis_names: Sequence[str]) -> Mapping:
    """Who writes each element of one of `kernel.outputs`."""
    everything = statements(kernel)
    store = next(each for each in everything if each.assign.target.source is output)
    writer = _through_the_engine(store, everything) if store.by_engine else store
    reach, turns = writer.reach(writer.assign.target), writer.around.turns
    plane = Plane.suiting(output.name, axis_names, reach, [*kernel.blocks, *turns])
    loops = (*writer.around.loops, *writer.assign.layout.loops)
    return Mapping(kernel, reach, plane, loops, turns, spans_grid=True, by_engine=store.by_engine)


def _through_the_engine(store: Statement, everything: Sequence[Statement]) -> Statement:
    """The statement that fills the tile which the copy engine stores, as if it wrote to the tensor itself."""
    (box,) = reads(store.assign)
    filler = next(each for each in everything if each.assign.target.source is box.source)
    pairs = zip(box.indices, filler.assign.target.indices, strict=True)
    moved = {read.atom: written for read, written in pairs if isinstance(read.atom, Var)}
    target = expr.substitute(store.assign.target, moved)
    assert isinstance(target, Load)
    mask = expr.all_of([filler.assign.mask, expr.substitute(store.assign.mask, moved)])
    return replace(filler, assign=replace(filler.assign, target=target, mask=mask))


def layout_mapping(statement: Statement) -> Mapping:
    """Who works on each point of a statement's tile. A reduced axis counts only if threads share it out."""
    whole, kept = statement.assign.layout, statement.assign.target.vars
    layout = whole.only([axis for axis, at in whole.places.items() if axis in kept or thread_digits([at])])
    axes = list(layout.places)
    reach = Reach.of(layout.places.values(), [axis.extent for axis in axes], layout.active)
    plane = Plane.suiting(statement.assign.target.source.name, [axis.name for axis in axes], reach, ())
    return Mapping(statement.kernel, reach, plane, layout.loops)
