"""Hands tiles from TMA to the threads and back, through two mbarriers for each stage.

    producer: wait for `empty`; announce the bytes on `full`; start the copies
    consumer: wait for `full` before the first read; each warp arrives on `empty` after the last

Use number u of a ring of S stages takes slot u % S, in phase u // S. A bulk copy outside any pipeline is a
ring of one stage. An arrival does not wait for the warp's own reads, which the next copy could then overtake,
so a proxy fence comes first unless wgmma is the only reader.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nautilus.ir import tile
from nautilus.ir.expr import Load
from nautilus.ir.index import Computed, Index, IndexLike, Var, index
from nautilus.ir.instructions import (
    MbarrierArrive,
    MbarrierExpect,
    MbarrierInit,
    MbarrierWait,
    ProxyFence,
    TmaLoad,
)
from nautilus.ir.origin import Origin
from nautilus.ir.ragged import extreme
from nautilus.ir.thread import Block, Buffer, Comment, Declare, Let, Store
from nautilus.ir.tile import Assign, Body, Pipeline, Serial, Step
from nautilus.lower.thread.memory import Buffers
from nautilus.lower.thread.statements import unrolled
from nautilus.lower.thread.tma import Boxes


@dataclass(frozen=True)
class Ring:
    """Tiles that are first read by the same step and last read by the same step."""

    copies: tuple[Assign, ...]
    boxes: tuple[Boxes, ...]
    readers: tuple[Step, ...]
    read_by_threads: bool
    full: Buffer
    empty: Buffer | None  # if any stage is used twice

    @property
    def stages(self) -> int:
        return self.full.size

    def select(self, memory: Buffers, use: Index) -> None:
        for boxes in self.boxes:
            memory.ring_slots[boxes.tile] = use % self.stages

    def initialise(self, warps: int) -> Block:
        stage, origin = Var("stage", self.stages), self.copies[0].origin
        counts = {self.full: 1, self.empty: warps}
        body = tuple(
            MbarrierInit(Load(signals, (index(stage),)), count, origin=origin)
            for signals, count in counts.items()
            if signals
        )
        return unrolled((stage,), body, origin)

    def fill(self, memory: Buffers, use: Index, values: Mapping[Var, IndexLike]) -> Block:
        self.select(memory, use)
        origin, full = self.copies[0].origin, self.signal(self.full, use)
        names = " and ".join(boxes.tile.name for boxes in self.boxes)
        vacancy: Block = ()
        if self.empty and (phase := use // self.stages).hi:
            vacancy = (MbarrierWait(self.signal(self.empty, use), (phase + 1) % 2, origin=origin),)
        return (
            Comment(f"Have the copy engine fill {names}", origin=origin),
            *vacancy,
            MbarrierExpect(full, sum(boxes.nbytes for boxes in self.boxes), origin=origin),
            *(
                TmaLoad(place, boxes.tensor_map, corner, full, origin=copy.origin)
                for copy, boxes in zip(self.copies, self.boxes, strict=True)
                for place, corner in boxes.panels(memory, values)
            ),
        )

    def acquire(self, use: Index) -> Block:
        return (
            MbarrierWait(self.signal(self.full, use), use // self.stages % 2, origin=self.copies[0].origin),
        )

    def release(self, use: Index) -> Block:
        if not self.empty:
            return ()
        origin = self.copies[0].origin
        fence = (ProxyFence(origin=origin),) if self.read_by_threads else ()
        return (*fence, MbarrierArrive(self.signal(self.empty, use), origin=origin))

    def signal(self, signals: Buffer, use: Index) -> Load:
        return Load(signals, (use % self.stages,))


@dataclass(frozen=True)
class TurnCount:
    """The turns that a loop has taken in its earlier runs, as far as they decide slots and phases."""

    loop: Serial
    total: Buffer
    before: Var

    @staticmethod
    def of(loop: Serial) -> TurnCount:
        period = 2 * math.lcm(*(x.stages for x in tile.steps((loop,)) if isinstance(x, Pipeline)))
        name = loop.var.name
        return TurnCount(loop, Buffer(f"{name}_count", "int32", (1,), "local"), Var(f"{name}_before", period))

    def start(self) -> Block:
        origin = self.loop.origin
        return Declare(self.total, origin=origin), Store(self.total, index(0), index(0), origin=origin)

    def around(self, block: Block) -> Block:
        loop, origin = self.loop, self.loop.origin
        so_far = Computed(Load(self.total, (index(0),)), 0, self.before.hi)
        turns = extreme("max", [index(0), loop.last_turn - loop.first])
        return (
            Let(self.before, index(so_far), origin=origin),
            *block,
            Store(self.total, index(0), (self.before + turns) % self.before.extent, origin=origin),
        )


@dataclass(frozen=True)
class Baton:
    """Two warpgroups do their other work in turn, so that the products of one run meanwhile.

    Left alone, two that start in step stay so, and leave the tensor cores idle together.
    """

    signals: Buffer  # one for each warpgroup, on which the other arrives
    team: Index
    origin: Origin

    def initialise(self, warps: int) -> Block:
        team = Var("team", 2)
        init = MbarrierInit(Load(self.signals, (index(team),)), warps // 2, origin=self.origin)
        return unrolled((team,), (init,), self.origin)

    def take(self, use: Index) -> Block:
        wait = MbarrierWait(Load(self.signals, (self.team,)), (use + self.team + 1) % 2, origin=self.origin)
        return Comment("Take turns with the other warpgroup", origin=self.origin), wait

    def hand_on(self) -> Block:
        return (MbarrierArrive(Load(self.signals, ((self.team + 1) % 2,)), origin=self.origin),)


def make_rings(copies: Sequence[Assign], body: Body, memory: Buffers, use: Index) -> list[Ring]:
    """Groups the TMA loads among `copies` into rings, in the order in which `body` first reads them."""
    groups: dict[tuple[int, int], list[Assign]] = {}
    for copy in filter(tile.is_bulk_load, copies):
        readers = [number for number, step in enumerate(body) if copy.target.source in tile.sources((step,))]
        if readers:
            groups.setdefault((readers[0], readers[-1]), []).append(copy)
    ordinary = (x for x in tile.steps(body) if isinstance(x, Assign) and not x.in_background)
    ordinarily_read = tile.sources(tuple(ordinary))
    rings = []
    for _, own in sorted(groups.items()):
        boxes = tuple(Boxes.of(copy, memory) for copy in own)
        stem = "_".join(each.tile.name.removesuffix("_shared") for each in boxes)
        stages = boxes[0].tile.stages
        full = memory.allocate_shared(f"{stem}_full", "int64", (stages,))
        empty = memory.allocate_shared(f"{stem}_empty", "int64", (stages,)) if use.hi >= stages else None
        by_threads = any(each.tile in ordinarily_read for each in boxes)
        reading = tuple(x for x in body if any(each.tile in tile.sources((x,)) for each in boxes))
        rings.append(Ring(tuple(own), boxes, reading, by_threads, full, empty))
    return rings
