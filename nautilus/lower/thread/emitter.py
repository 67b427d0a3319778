"""Walks the steps of a block's program, and emits what one thread does for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from nautilus.ir import expr, thread, tile
from nautilus.ir.index import Index, Var, index
from nautilus.ir.instructions import ProxyFence, TmaStore, TmaWait
from nautilus.ir.layout import Storage
from nautilus.ir.tensor import Tensor
from nautilus.ir.thread import Barrier, Block, Buffer, Comment, Declare, For, Let, Statement, Store
from nautilus.ir.tile import (
    Allocate,
    AllReduce,
    AllScan,
    Assign,
    Body,
    Multiply,
    Pipeline,
    Retry,
    Serial,
    Step,
    TileKernel,
)
from nautilus.lower.thread.assigns import Assigns
from nautilus.lower.thread.exchange import Exchange
from nautilus.lower.thread.memory import Buffers
from nautilus.lower.thread.multiply import emit_multiply
from nautilus.lower.thread.retry import emit_retry
from nautilus.lower.thread.rings import Baton, Ring, TurnCount, make_rings
from nautilus.lower.thread.scan import emit_scan
from nautilus.lower.thread.statements import guarded
from nautilus.lower.thread.tma import Boxes
from nautilus.target import Target

Barriers = Mapping[Step, str]  # the steps that the block must wait before, each with the reason
Pipelining = Callable[["Emitter", Pipeline, Index], Block]


class Emitter:
    """`use`, in its methods, counts how often the enclosing loops have run the body before."""

    def __init__(
        self,
        kernel: TileKernel,
        tensors: Mapping[Tensor, Buffer],
        target: Target,
        barriers: Barriers,
        pipelining: Pipelining,
    ) -> None:
        self.kernel, self.target, self.memory = kernel, target, Buffers(tensors)
        self.barriers, self.pipelining = barriers, pipelining
        self.assigns = Assigns(kernel, self.memory, target)
        steps = list(tile.steps(kernel.body))
        for swizzled in (
            x for x in kernel.tiles if isinstance(x.arrangement, Storage) and x.arrangement.swizzle
        ):
            self.memory.allocate(swizzled)  # first, since a signal between two would leave a gap of 1 KB
        self.has_producer = any(isinstance(step, Pipeline) and step.producer for step in steps)
        self.left_running: set[Step] = set()  # wgmmas that their pipeline waits for
        self.rings: dict[Step, list[Ring]] = {}  # by the copy, or the pipeline, that starts them
        self.batons: list[Baton] = []
        self.counts: dict[Serial, TurnCount] = {}
        background = (step for step in steps if isinstance(step, Assign) and step.in_background)
        self.read_in_background = tile.sources(tuple(background))
        self.stored_in_background = tile.sources(tuple(filter(tile.is_bulk_store, steps)))

    def body(self, body: Body, use: Index, rings: Sequence[Ring] = ()) -> Block:
        """`rings` are those of the pipeline whose body this is."""
        rings = list(rings)
        block: list[Statement] = []
        for step in body:
            if isinstance(step, Assign) and tile.is_bulk_load(step):
                self.rings[step] = make_rings([step], body, self.memory, use)
                rings += self.rings[step]
                block += self.fill_unless_producer(self.rings[step], use, {})
                continue
            for ring in rings:
                ring.select(self.memory, use)
                block += ring.acquire(use) if step is ring.readers[0] else ()
            block += self.step(step, use)
            for ring in rings:
                block += ring.release(use) if step is ring.readers[-1] else ()
        return tuple(block)

    def step(self, step: Step, use: Index) -> Iterator[Statement]:
        if isinstance(step, Allocate):
            if (buffer := self.memory.allocate(step.tile)).scope == "local":
                yield Declare(buffer, origin=step.tile.origin)
            return
        if isinstance(step, Assign) and use.hi and step.target.source in self.stored_in_background:
            yield from self.by_one_thread((TmaWait(origin=step.origin),))
            yield Barrier(
                f"Wait until the copy engine has read {step.target.source.name}", origin=step.origin
            )
        elif step in self.barriers:
            yield Barrier(self.barriers[step], origin=step.origin)
        yield from self.given(step)
        match step:
            case AllScan():
                yield from emit_scan(
                    Exchange.plan(step, self.kernel.thread, self.target.warp_size), self.memory
                )
            case Assign():
                yield Comment(step.purpose, origin=step.origin)
                yield from self.assign(step)
            case AllReduce():
                yield from Exchange.plan(step, self.kernel.thread, self.target.warp_size).emit(self.memory)
            case Retry():
                yield from emit_retry(step, self.assigns)
            case Pipeline():
                self.rings[step] = make_rings(step.copies, step.body, self.memory, self.uses(step, use))
                yield from self.counted(step, use, self.pipelining(self, step, use))
            case Serial():
                yield from self.counted(
                    step, use, self.loop(step, self.body(step.body, self.uses(step, use)))
                )

    def given(self, step: Step) -> Block:
        """Reads a loop's bounds, where data sets them."""
        named = step.given if isinstance(step, Serial) else ()
        return tuple(
            Let(name, self.memory.located(value), origin=step.origin)
            for name, value in named
            if isinstance(step, Serial)
        )

    def assign(self, step: Assign) -> Block:
        if isinstance(step, Multiply):
            return emit_multiply(step, self.memory, self.kernel.thread, waits=step not in self.left_running)
        if tile.is_bulk_store(step):
            boxes = Boxes.of(step, self.memory)
            panels = boxes.panels(self.memory, {})
            return self.by_one_thread(
                tuple(TmaStore(at, boxes.tensor_map, to, origin=step.origin) for at, to in panels)
            )
        return self.assigns.emit(step) + self.fence([step])

    def fence(self, writes: Sequence[Assign]) -> Block:
        seen = (
            step
            for step in writes
            if tile.is_shared(step.target) and step.target.source in self.read_in_background
        )
        return tuple(ProxyFence(origin=step.origin) for step in seen)[:1]

    def loop(self, loop: Serial, body: Block) -> Block:
        if loop.turn is not loop.var and body:
            body = (Let(loop.var, loop.at(index(loop.turn)), origin=loop.origin), *body)
        if loop.var.extent == 1 or not body:
            return guarded(expr.less(loop.first, loop.end), body, loop.origin)
        unroll = False if isinstance(loop, Pipeline) or not loop.is_static else loop.unroll or None
        stop = loop.last_turn if loop.gap else loop.stop
        return (
            For(loop.turn, body, unroll, loop.start, stop, loop.step, loop.usual_trips, origin=loop.origin),
        )

    def uses(self, loop: Serial, outer: Index, value: Index | None = None) -> Index:
        """How often the loop's body has run before the turn `value`."""
        value = index(loop.turn) if value is None else value
        if loop.step > 1:
            return outer * -(-loop.var.extent // loop.step) + value // loop.step
        if count := self.count(loop, outer):
            return count.before + value - loop.first
        return outer * loop.var.extent + value - loop.first

    def count(self, loop: Serial, outer: Index) -> TurnCount | None:
        """For a loop with bulk loads that is entered again, and not always for as many turns."""
        if outer.hi and not loop.is_static and any(map(tile.is_bulk_load, tile.steps((loop,)))):
            return self.counts.setdefault(loop, TurnCount.of(loop))
        return None

    def counted(self, loop: Serial, outer: Index, block: Block) -> Block:
        count = self.count(loop, outer)
        return count.around(block) if count and block else block

    def with_counts(self, block: Block) -> Block:
        """A role's whole program, after the counts that it keeps."""
        stored = {x.buffer for x in thread.statements(block) if isinstance(x, Store)}
        return (
            *(x for count in self.counts.values() if count.total in stored for x in count.start()),
            *block,
        )

    def by_one_thread(self, block: Block) -> Block:
        return guarded(expr.equal(self.kernel.thread, 0), block, block[0].origin) if block else ()

    def fill_unless_producer(self, rings: Sequence[Ring], use: Index, values: Mapping[Var, Index]) -> Block:
        if self.has_producer:
            return ()
        return self.by_one_thread(tuple(x for ring in rings for x in ring.fill(self.memory, use, values)))
