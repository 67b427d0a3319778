"""Emits a pipeline's work in the order that `overlap` gives it. A stage is freed as its last reader ends."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nautilus.ir import expr, tile
from nautilus.ir.index import Index
from nautilus.ir.instructions import WARPGROUP, WgmmaCommit, WgmmaWait
from nautilus.ir.thread import Block, If
from nautilus.ir.tile import Allocate, Multiply, Pipeline, Step
from nautilus.lower.thread.emitter import Emitter
from nautilus.lower.thread.overlap import Await, is_product, overlap, touched, work_in_turns
from nautilus.lower.thread.rings import Baton, Ring
from nautilus.lower.thread.statements import guarded


class OverlappedLoop:
    def __init__(self, emitter: Emitter, pipeline: Pipeline, outer: Index) -> None:
        self.emitter, self.pipeline, self.outer, self.origin = emitter, pipeline, outer, pipeline.origin
        self.plan, self.rings = overlap(pipeline), emitter.rings[pipeline]
        self.use = emitter.uses(pipeline, outer)
        self.use_before = self.use + 2 * pipeline.stages - 1  # has that slot and phase, and is not negative
        self.is_not_first = expr.less(pipeline.first, pipeline.turn)
        self.lasting = (self.plan.late,) if self.plan.late else self.plan.carried
        self.lasting_rings = [x for x in self.rings if not set(self.lasting).isdisjoint(x.readers)]
        self.unallocated = [step for step in pipeline.body if isinstance(step, Allocate)]
        is_loaded = pipeline.producer and not pipeline.copies_by_threads  # so nothing holds them in step
        has_two_teams = emitter.kernel.threads == 2 * WARPGROUP
        repeats = (pipeline.last_turn - pipeline.first).hi > 1
        self.in_turns = work_in_turns(self.plan) if has_two_teams and is_loaded and repeats else ()
        if self.in_turns:
            signals = emitter.memory.allocate_shared("turn", "int64", (2,))
            self.baton = Baton(signals, emitter.kernel.thread // WARPGROUP, self.origin)
            emitter.batons.append(self.baton)

    def before(self) -> Block:
        """An operand in registers is in use for as long as its product runs."""
        return self.allocate(self.lasting)

    def iteration(self) -> Block:
        block: Block = ()
        unread, done = list(self.rings), set[Step]()
        busy = [ring for ring in self.rings if ring not in self.lasting_rings]

        def finish(steps: Iterable[Step]) -> Block:
            done.update(steps)
            free = [ring for ring in busy if done.issuperset(ring.readers)]
            busy[:] = [ring for ring in busy if ring not in free]
            return _released(free, self.use)

        for event in self.plan.events:
            if isinstance(event, Await):
                if self.plan.late in event.ended:  # ptxas would wait early, but not across their loops
                    arriving = [ring for ring in unread if self.plan.late in ring.readers]
                    unread = [ring for ring in unread if ring not in arriving]
                    block += _acquired(arriving, self.use)
                block += self.wait(event.ended, event.running)
                if event.is_carried or self.plan.late in event.ended:
                    freeing = _released(self.lasting_rings, self.use_before)
                    block += guarded(self.is_not_first, freeing, self.origin)
                block += finish(x for x in event.ended if not (event.is_carried and x in self.lasting))
            elif event is self.plan.late:
                product = self.late_product(event, self.use_before)
                # The first iteration closes an empty group, so that the waits count alike in all.
                block += (
                    If(self.is_not_first, product, (WgmmaCommit(origin=self.origin),), origin=self.origin),
                )
            else:
                arriving = [ring for ring in unread if event in ring.readers]
                unread = [ring for ring in unread if ring not in arriving]
                block += self.baton.take(self.use) if event in self.in_turns[:1] else ()
                block += self.allocate([event]) + _acquired(arriving, self.use) + self.step(event, self.use)
                block += self.baton.hand_on() if event in self.in_turns[-1:] else ()
                block += () if is_product(event) else finish([event])
        return block

    def after(self) -> Block:
        pipeline, late = self.pipeline, self.plan.late
        last_use = self.emitter.uses(pipeline, self.outer, pipeline.last_turn - 1)
        has_run = expr.less(pipeline.first, pipeline.last_turn)
        ending = self.wait(self.lasting, ()) if self.lasting else ()
        if late:
            ending = guarded(has_run, self.late_product(late, last_use) + ending, self.origin)
        reused = _released(self.lasting_rings, last_use) if self.outer.hi else ()
        return ending + guarded(has_run, reused, self.origin)

    def late_product(self, product: Multiply, use: Index) -> Block:
        return self.step(replace(product, purpose=f"{product.purpose}, one iteration late"), use)

    def step(self, step: Step, use: Index) -> Block:
        for ring in self.rings:
            ring.select(self.emitter.memory, use)
        self.emitter.left_running |= {step} if is_product(step) else set()
        return self.emitter.body((step,), self.use)

    def allocate(self, steps: Sequence[Step]) -> Block:
        """The tiles that these are the first to touch."""
        new = [x for x in self.unallocated if any(x.tile in touched(step)[0] for step in steps)]
        self.unallocated = [x for x in self.unallocated if x not in new]
        return self.emitter.body(tuple(new), self.use)

    def wait(self, ended: Sequence[Multiply], running: Sequence[Multiply]) -> Block:
        lent = (x for x in _registers(ended) if x not in _registers(running))
        buffers = tuple(self.emitter.memory.buffers[x] for x in lent)
        return (WgmmaWait(len(running), buffers, origin=self.origin),)


def _registers(products: Iterable[Multiply]) -> dict[object, None]:
    return {x.source: None for step in products for x in (step.target, step.a) if not tile.is_shared(x)}


def _acquired(rings: Iterable[Ring], use: Index) -> Block:
    return tuple(statement for ring in rings for statement in ring.acquire(use))


def _released(rings: Iterable[Ring], use: Index) -> Block:
    return tuple(statement for ring in rings for statement in ring.release(use))
