"""Shows a tile statement to one thread: puts each layout's formulas in the place of its axes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from nautilus.ir import expr, thread
from nautilus.ir.expr import TRUE, Load, op
from nautilus.ir.index import Index, IndexLike, Var, flatten, index
from nautilus.ir.instructions import LoadMatrices, StoreMatrices
from nautilus.ir.layout import Layout, ThreadVar, thread_digits
from nautilus.ir.node import Expr
from nautilus.ir.thread import Block, Buffer, Declare, If, Let, Roles
from nautilus.ir.tile import Assign, Tile, TileKernel, is_shared
from nautilus.lower.thread.matrices import find_squares
from nautilus.lower.thread.memory import Buffers
from nautilus.lower.thread.selects import emit_with_selects, may_select
from nautilus.lower.thread.statements import Work, emit, guarded, unrolled
from nautilus.lower.visibility import without_masks
from nautilus.schedule.operands import in_bounds_everywhere
from nautilus.target import Target


class Assigns:
    def __init__(self, kernel: TileKernel, memory: Buffers, target: Target) -> None:
        self.kernel, self.memory, self.target = kernel, memory, target
        self.block_index = _hardware_index("blockIdx", kernel.grid)
        self.thread_index = _hardware_index("threadIdx", kernel.block)
        self.values: dict[Var, Index] = {var: index(self.block_index[d]) for var, d in kernel.blocks.items()}
        self.widened: dict[Var, Var] = {}
        self.everywhere(kernel.thread)

    def emit(self, assign: Assign) -> Block:
        if unmasked := without_masks(assign):
            whole, plain = unmasked
            return (If(whole, self.emit(plain), self.masked(assign), origin=assign.origin),)
        work = self.work(assign)
        return (not work.conditions and self.by_matrices(assign)) or emit(work)

    def masked(self, assign: Assign) -> Block:
        if not may_select(assign):
            return emit(self.work(assign))
        return emit_with_selects(self.work(replace(assign, value=in_bounds_everywhere(assign.value))))

    def by_matrices(self, assign: Assign) -> Block:
        """As ldmatrix or stmatrix; empty if neither will do."""
        target, source = assign.target, assign.value
        if is_shared(target):
            return self.store_matrices(assign) if self.target.arch >= 90 else ()
        to_registers = isinstance(target.source, Tile) and not assign.combiner
        if to_registers and isinstance(source, Load) and is_shared(source) and self.target.arch >= 75:
            return self.load_matrices(assign, source)
        return ()

    def load_matrices(self, assign: Assign, shared: Load) -> Block:
        if not (squares := find_squares(assign.layout, shared, self.kernel.thread, self.memory)):
            return ()
        work, origin = self.work(replace(assign, layout=squares.layout)), assign.origin
        start = work.target.indices[0] - squares.slot
        if not start.vars.isdisjoint(squares.inner):
            return ()
        registers = Load(work.target.source, (start,))
        load = LoadMatrices(registers, squares.row, squares.count, squares.transposed, origin=origin)
        return unrolled(squares.outer, (load,), origin)

    def store_matrices(self, assign: Assign) -> Block:
        shared, origin = assign.target, assign.origin
        if not (squares := find_squares(assign.layout, shared, self.kernel.thread, self.memory)):
            return ()
        work = self.work(replace(assign, layout=squares.layout))
        held = Buffer(f"{shared.source.name}_squares", shared.dtype, (squares.slot.hi + 1,), "local")
        one_instruction = replace(work.layout, loops=squares.inner)
        fill = replace(work, target=Load(held, (squares.slot,)), layout=one_instruction)
        registers = Load(held, (index(0),))
        store = StoreMatrices(registers, squares.row, squares.count, squares.transposed, origin=origin)
        return unrolled(squares.outer, (Declare(held, origin=origin), *emit(fill), store), origin)

    def work(self, assign: Assign, values: Mapping[Var, IndexLike] | None = None) -> Work:
        """The statement as one thread sees it, with `values` for serial loops that it runs ahead of."""
        layout = assign.layout
        places = {**layout.places, **(values or {})}
        wide = {var: self.everywhere(var) for var in layout.thread_vars}

        def for_thread(part: Expr) -> Expr:
            located = self.memory.located(expr.substitute(part, places))
            return expr.substitute(located, {var: new for var, new in wide.items() if new is not var})

        target, value = for_thread(assign.target), expr.cast(for_thread(assign.value), assign.target.dtype)
        assert isinstance(target, Load) and isinstance(target.source, Buffer)
        conditions = [expr.less(new, var.extent) for var, new in wide.items()]
        conditions += [for_thread(layout.active), for_thread(assign.mask)]
        if target.source.scope != "local":
            conditions[:0] = self.first_replica(layout)
        elif not assign.combiner and assign.mask is TRUE and expr.constant_value(value) is not None:
            conditions = []  # idle threads start too, so that they can join a reduction across threads
        if assign.is_fma:
            value = op("fma", *value.children, target)
        elif assign.combiner and not assign.is_atomic:
            value = op(assign.combiner, target, value)
        return Work(
            target,
            value,
            expr.conjuncts(expr.all_of(conditions)),
            layout,
            assign.origin,
            assign.is_atomic,
            assign.usual_share,
        )

    def everywhere(self, var: ThreadVar) -> Var:
        """The variable for the same hardware index that is defined for all threads, idle ones too."""
        if var not in self.widened:
            whole = flatten(reversed(self.thread_index), reversed(self.kernel.block))
            value = whole if var.dimension is None else index(self.thread_index[var.dimension])
            self.widened[var] = var if var.hi == value.hi else Var(var.name, value.hi + 1)
            self.values[self.widened[var]] = value
        return self.widened[var]

    def first_replica(self, layout: Layout) -> Iterator[Expr]:
        """Where several threads hold the same elements, the condition that picks the one that writes."""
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

    def definitions(self, block: Block) -> Block:
        """Gives the block and thread variables that `block` uses their values."""
        parts = (part for statement in thread.statements(block) for part in thread.expressions_of(statement))
        used = frozenset().union(*(part.vars for part in parts))
        return tuple(
            Let(var, value, origin=self.kernel.origin) for var, value in self.values.items() if var in used
        )

    def with_roles(self, setup: Block, roles: Roles) -> tuple[Block, Block]:
        """Widens the block by the producer's threads, of which the first does the work."""
        consumer, producer = roles.roles
        narrow, wide = self.thread_index[0], Var("threadIdx.x", consumer.threads + producer.threads)
        self.thread_index = (wide, *self.thread_index[1:])

        def widen(block: Block) -> Block:
            own = (
                thread.map_expressions(x, lambda part: expr.substitute(part, {narrow: wide})) for x in block
            )
            return tuple(thread.map_blocks(statement, widen) for statement in own)

        issuing = guarded(expr.equal(wide, consumer.threads), producer.body, self.kernel.origin)
        bodies = (widen(self.definitions(body) + body) for body in (consumer.body, issuing))
        both = tuple(replace(role, body=body) for role, body in zip(roles.roles, bodies, strict=True))
        return widen(setup), (Roles(both, origin=self.kernel.origin),)


def _hardware_index(name: str, extents: tuple[int, ...]) -> tuple[Var, Var, Var]:
    x, y, z = (Var(f"{name}.{dimension}", extent) for dimension, extent in zip("xyz", extents, strict=True))
    return x, y, z
