"""From Tile IR to Thread IR: puts each layout's formulas in the place of its axes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from nautilus.ir import expr, thread, tile
from nautilus.ir.expr import Load, op
from nautilus.ir.index import Index, IndexLike, Var, flatten, index
from nautilus.ir.layout import Layout, ThreadVar, thread_digits
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.ir.thread import Barrier, Block, Buffer, Comment, Declare, For, Launch, Let, Statement
from nautilus.ir.tile import Allocate, AllReduce, Assign, Body, Pipeline, Serial, TileKernel
from nautilus.lower.barriers import find_barriers
from nautilus.lower.exchange import Exchange
from nautilus.lower.memory import Memory
from nautilus.lower.pipeline import emit_pipeline
from nautilus.lower.statements import Work, emit
from nautilus.target import Target


def make_threads(kernel: TileKernel, tensors: Mapping[Tensor, Buffer], target: Target) -> Launch:
    return ThreadBuilder(kernel, tensors, target).launch()


class ThreadBuilder:
    def __init__(self, kernel: TileKernel, tensors: Mapping[Tensor, Buffer], target: Target) -> None:
        self.kernel, self.target, self.memory = kernel, target, Memory(tensors)
        self.block_index = _hardware_index("blockIdx", kernel.grid)
        self.thread_index = _hardware_index("threadIdx", kernel.block)
        self.definitions: dict[Var, Index] = {
            var: index(self.block_index[d]) for var, d in kernel.blocks.items()
        }
        self.widened: dict[Var, Var] = {}
        self.everywhere(kernel.thread)
        reductions = (step for step in tile.steps(kernel.body) if isinstance(step, AllReduce))
        self.exchanges = {step: Exchange.plan(step, kernel.thread, target.warp_size) for step in reductions}
        self.barriers = find_barriers(
            kernel.body, [step for step, plan in self.exchanges.items() if plan.warps]
        )

    def launch(self) -> Launch:
        kernel = self.kernel
        body = self.body(kernel.body)
        parts = [part for statement in thread.statements(body) for part in thread.expressions_of(statement)]
        used = frozenset().union(*(part.vars for part in parts))
        names = (
            Let(var, value, origin=kernel.origin) for var, value in self.definitions.items() if var in used
        )
        assigns = (step for step in tile.steps(kernel.body) if isinstance(step, Assign))
        sources = (load.source for assign in assigns for load in tile.reads(assign))
        reads = tuple(self.memory.buffers[x] for x in dict.fromkeys(sources) if isinstance(x, Tensor))
        return Launch(
            kernel.output.name,
            self.block_index,
            self.thread_index,
            reads,
            (self.memory.buffers[kernel.output],),
            tuple(self.memory.shared),
            (*names, *body),
            kernel.min_blocks,
        )

    def body(self, body: Body) -> Block:
        return tuple(statement for step in body for statement in self.step(step))

    def step(self, step: tile.Step) -> Iterator[Statement]:
        if isinstance(step, Allocate):
            if (buffer := self.memory.allocate(step.tile)).scope == "local":
                yield Declare(buffer, origin=step.tile.origin)
            return
        if step in self.barriers:
            yield Barrier(self.barriers[step], origin=step.origin)
        match step:
            case Assign():
                yield Comment(step.purpose, origin=step.origin)
                yield from emit(self.work(step))
            case AllReduce():
                yield from self.exchanges[step].emit(self.memory)
            case Serial(var, body) if var.extent == 1:
                yield from self.body(body)
            case Serial(var, body):
                yield For(var, self.body(body), step.unroll or None, origin=step.origin)
            case Pipeline():
                yield from emit_pipeline(self, step)

    def work(self, assign: Assign, values: Mapping[Var, IndexLike] | None = None) -> Work:
        """The statement as one thread sees it, with `values` for serial loops that it runs ahead of."""
        layout = assign.layout
        places = {**layout.places, **(values or {})}
        wide = {var: self.everywhere(var) for var in layout.thread_vars}

        def for_thread(part: Expr) -> Expr:
            placed = expr.substitute(part, places)
            located = expr.rewrite(placed, lambda x: self.memory.locate(x) if isinstance(x, Load) else None)
            return expr.substitute(located, {var: new for var, new in wide.items() if new is not var})

        target, value = for_thread(assign.target), for_thread(assign.value)
        assert isinstance(target, Load) and isinstance(target.source, Buffer)
        conditions = [expr.less(new, var.extent) for var, new in wide.items()]
        conditions += [for_thread(layout.active), for_thread(assign.mask)]
        if target.source.scope != "local":
            conditions[:0] = self.first_replica(layout)
        elif not assign.combiner and expr.constant_value(value) is not None:
            conditions = []  # idle threads start too, so that they can join a reduction across threads
        if assign.combiner:
            value = op(assign.combiner, target, value)
        return Work(target, value, expr.conjuncts(expr.all_of(conditions)), layout, assign.origin)

    def everywhere(self, var: ThreadVar) -> Var:
        """The variable for the same hardware index that is defined for all threads, idle ones too."""
        if var not in self.widened:
            whole = flatten(reversed(self.thread_index), reversed(self.kernel.block))
            value = whole if var.dimension is None else index(self.thread_index[var.dimension])
            self.widened[var] = var if var.hi == value.hi else Var(var.name, value.hi + 1)
            self.definitions[self.widened[var]] = value
        return self.widened[var]

    def first_replica(self, layout: Layout) -> Iterator[Expr]:
        """Threads that differ only in digits which the layout does not use hold the same; one may write."""
        for var in layout.thread_vars:
            wide, start = self.everywhere(var), 1
            for digit in (digit for digit in thread_digits(layout.places.values()) if digit.var is var):
                yield expr.equal(wide // start % max(digit.step // start, 1), 0)
                start = max(start, digit.step * digit.extent)
            if start < var.extent:
                yield expr.less(wide, start)
        dimensions = {var.dimension for var in layout.thread_vars}
        if None not in dimensions:
            unused = (var for dimension, var in enumerate(self.thread_index) if dimension not in dimensions)
            yield from (expr.equal(var, 0) for var in unused)


def _hardware_index(name: str, extents: tuple[int, ...]) -> tuple[Var, Var, Var]:
    x, y, z = (Var(f"{name}.{dimension}", extent) for dimension, extent in zip("xyz", extents, strict=True))
    return x, y, z
