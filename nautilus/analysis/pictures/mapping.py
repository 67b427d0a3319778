"""Which block, thread and iteration of a launch has which element."""

from __future__ import annotations

import math
from collections import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nautilus.analysis.pictures.plane import Plane
from nautilus.analysis.pictures.reach import Reach
from nautilus.ir import expr
from nautilus.ir.expr import TRUE, Load, as_index
from nautilus.ir.index import Var
from nautilus.ir.layout import ThreadVar
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import Assign, Body, Pipeline, Serial, Tile, TileKernel


@dataclass(frozen=True, eq=False)
class Statement:
    """A statement of Tile IR, with what stands around it."""

    kernel: TileKernel
    assign: Assign
    loops: tuple[Var, ...]  # outermost first
    pipeline: Pipeline | None = None  # in which it is one of the copies that run ahead

    def reach(self, access: Load, guard: Expr = TRUE) -> Reach:
        """Of one of its accesses, in the variables of blocks, threads and loops."""
        assert isinstance(access.source, Tensor | Tile)
        layout = self.assign.layout
        subscripts = (as_index(expr.substitute(at, layout.places)) for at in access.indices)
        condition = expr.substitute(expr.all_of([layout.active, self.assign.mask, guard]), layout.places)
        return Reach.of(subscripts, access.source.shape, condition)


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
    spans_grid: bool  # False for a tile, of which each block has its own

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
    def visit(body: Body, loops: tuple[Var, ...]) -> Iterator[Statement]:
        for step in body:
            if isinstance(step, Assign):
                yield Statement(kernel, step, loops)
            if isinstance(step, Pipeline):
                yield from (Statement(kernel, copy, (*loops, step.var), step) for copy in step.copies)
            if isinstance(step, Serial | Pipeline):
                yield from visit(step.body, (*loops, step.var))

    return list(visit(kernel.body, ()))


def output_mapping(kernel: TileKernel, axis_names: Sequence[str]) -> Mapping:
    """Who writes each element of the launch's result."""
    store = next(each for each in reversed(statements(kernel)) if each.assign.target.source is kernel.output)
    reach = store.reach(store.assign.target)
    plane = Plane.suiting(kernel.output.name, axis_names, reach, kernel.blocks)
    return Mapping(kernel, reach, plane, (*store.loops, *store.assign.layout.loops), spans_grid=True)


def layout_mapping(statement: Statement) -> Mapping:
    """Who works on each point of a statement's tile. A reduction's tile has its reduced axes too."""
    layout = statement.assign.layout
    axes = list(layout.places)
    reach = Reach.of(layout.places.values(), [axis.extent for axis in axes], layout.active)
    plane = Plane.suiting(statement.assign.target.source.name, [axis.name for axis in axes], reach, ())
    return Mapping(statement.kernel, reach, plane, layout.loops, spans_grid=False)
