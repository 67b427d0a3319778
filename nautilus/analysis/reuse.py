"""What the caches save: the bytes that travel from L2 to the SMs, and from DRAM to L2.

One rule serves both. A cache keeps data from one iteration of a loop to the next if all that an iteration
touches fits in it. So an access costs its footprint over the outermost such loop, once for each iteration of
the loops further out. L1 sees one block at a time; L2 sees a wave of blocks, and the waves are one more loop.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from nautilus.analysis.accesses import Access, AccessCount
from nautilus.analysis.banks import SECTOR_BYTES
from nautilus.analysis.footprint import Extents, footprint
from nautilus.analysis.sites import Loop
from nautilus.ir.expr import Op
from nautilus.ir.index import Atom, Computed, Index, Var
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.ir.node import Expr
from nautilus.ir.thread import Buffer, Launch
from nautilus.target import Target

_L1_BEYOND_SHARED = 28 * 1024  # L1 and shared memory are one store; this much can never be shared
_TURNS_TO_DRIFT = 1024
_USABLE_L2 = 0.5  # large GPUs have two halves, and each may keep its own copy of a line


@dataclass(frozen=True)
class Flow:
    """The bytes of one buffer that cross each boundary, in one direction."""

    buffer: str
    writes: bool
    requested: float  # by the threads
    l1: float  # in whole sectors
    l2: float
    dram: float  # if L2 holds nothing at the start
    again: float = 0  # the share of that which is moved twice, since warps that share a sector drift apart


def usable_l2(target: Target) -> float:
    return target.l2_bytes * _USABLE_L2


def overflow(needed: float, capacity: float) -> float:
    """The share that a cache has lost by the time it is wanted again. Eviction is not strictly by age."""
    return min(max(needed / capacity - 1, 0), 1)


def flows(launch: Launch, counts: Sequence[AccessCount], target: Target, blocks_per_sm: int) -> list[Flow]:
    groups: dict[tuple[Buffer, bool], list[AccessCount]] = defaultdict(list)
    for count in counts:
        if count.scope == "global" and count.requests:
            groups[count.access.buffer, count.writes].append(count)
    reads = [count.access for (_, writes), group in groups.items() for count in group if not writes]
    streams = _streams(reads)
    blocks = math.prod(launch.grid)
    resident = max(min(blocks_per_sm, -(-blocks // target.sm_count)), 1)
    threads = {var: var.extent for var in launch.thread_index}
    l1_bytes = (target.shared_per_sm + _L1_BEYOND_SHARED) / resident - launch.shared_bytes
    l1 = _Cache(launch, streams, threads, max(l1_bytes, SECTOR_BYTES))
    l2 = _Cache(launch, streams, threads | _wave(launch, resident * target.sm_count), usable_l2(target))
    everything = _Cache(launch, streams, threads | _wave(launch, blocks), math.inf)

    found = []
    for (buffer, writes), group in groups.items():
        in_sectors = sum(count.sectors for count in group) * SECTOR_BYTES
        requested = sum(count.bytes for count in group)
        if writes:  # L1 writes through, and L2 gathers the parts of a sector
            to_sm, dram = in_sectors, min(in_sectors, requested)
        else:
            bypass = all(count.access.asynchronous and count.width >= CHUNK_BYTES for count in group)
            to_sm = in_sectors if bypass else min(in_sectors, l1.misses(buffer))
            same_for_all = all(count.access.offset.vars.isdisjoint(launch.block_index) for count in group)
            if same_for_all and not bypass and buffer.nbytes <= l1.capacity * resident / 2:
                to_sm *= min(target.sm_count / blocks, 1)  # it stays in L1 from one block to the next
            once = min(everything.misses(buffer), _whole_sectors(buffer))
            dram = min(to_sm, once if l2.keeps(()) else max(once, l2.misses(buffer)))
        found.append(Flow(buffer.name, writes, requested, in_sectors, to_sm, dram, _moved_again(group)))
    return found


def _moved_again(group: Sequence[AccessCount]) -> float:
    """An unaligned request shares its last sector with the next warp's. In a long loop L2 loses it."""
    shared = sum(
        min(x.sectors - x.least_sectors, x.requests) * min(x.access.site.trips / _TURNS_TO_DRIFT, 1)
        for x in group
        if x.access.site.rolled and not any(loop.has_barrier for loop in x.access.site.loops)
    )
    return shared / (sum(count.least_sectors for count in group) or 1)


def _whole_sectors(buffer: Buffer) -> int:
    return -(-buffer.nbytes // SECTOR_BYTES) * SECTOR_BYTES


def _wave(launch: Launch, blocks: int) -> dict[Var, int]:
    """The block indices that run together. Blocks start in order, with x fastest."""
    extents = {}
    for var in launch.block_index:
        extents[var] = max(min(var.extent, blocks), 1)
        blocks = round(blocks / extents[var])
    return extents


@dataclass(frozen=True, eq=False)
class _Stream:
    """Reads that differ only by constants, such as a stencil's."""

    access: Access
    offset: Index
    shifts: frozenset[int]

    def bytes(self, together: Extents, depth: int) -> float:
        """Touched while the loops from `depth` inward run."""
        access = self.access
        running = {**together, **{loop.counter: loop.counter.extent for loop in access.site.loops[depth:]}}
        granule = SECTOR_BYTES // access.element_bytes
        elements = footprint(self.offset, running, self.shifts, access.elements, granule)
        return min(elements * access.element_bytes, _whole_sectors(access.buffer))


def _streams(accesses: Iterable[Access]) -> list[_Stream]:
    alike: dict[Hashable, list[tuple[Access, Index]]] = defaultdict(list)
    for access in accesses:
        offset = access.offset.replace(_unclamped)
        alike[access.buffer, offset.terms, access.site.loops, access.elements].append((access, offset))
    return [_Stream(*group[0], frozenset(at.offset for _, at in group)) for group in alike.values()]


def _unclamped(atom: Atom) -> Index | None:
    """`min(max(x, 0), n)` is x but at the edges. A choice between two indices counts as the first."""
    if not isinstance(atom, Computed):
        return None
    value: Expr = atom.value
    if (
        isinstance(value, Op)
        and value.name == "where"
        and all(isinstance(x, Index) for x in value.operands[1:])
    ):
        value = value.operands[1]
    while isinstance(value, Op) and value.name in ("min", "max"):
        value = max(value.operands, key=lambda operand: len(operand.vars))
    return value if isinstance(value, Index) else None


class _Cache:
    def __init__(self, launch: Launch, streams: list[_Stream], together: Extents, capacity: float) -> None:
        self.launch, self.streams, self.together, self.capacity = launch, streams, together, capacity
        self.rounds = math.prod(var.extent / together.get(var, 1) for var in launch.block_index)
        self._keeps: dict[tuple[Loop, ...], bool] = {}

    def keeps(self, loops: tuple[Loop, ...]) -> bool:
        """Whether all fits that one iteration of the last of `loops` touches; with none, the whole body."""
        if loops not in self._keeps:
            inside = [stream for stream in self.streams if stream.access.site.loops[: len(loops)] == loops]
            self._keeps[loops] = self._union(inside, len(loops)) <= self.capacity
        return self._keeps[loops]

    @cached_property
    def _lost(self) -> float:
        return overflow(self._union(self.streams, 0), self.capacity)

    def misses(self, buffer: Buffer) -> float:
        own = [stream for stream in self.streams if stream.access.buffer is buffer]
        kept, lost = self._union(own, 0), self._lost
        if not lost:
            return kept * self.rounds
        total = 0.0
        for stream in own:
            loops = stream.access.site.loops
            depth = next((d for d in range(len(loops)) if self.keeps(loops[: d + 1])), len(loops))
            total += stream.bytes(self.together, depth) * math.prod(x.counter.extent for x in loops[:depth])
        return (lost * total + (1 - lost) * kept) * self.rounds

    def _union(self, streams: Sequence[_Stream], depth: int) -> float:
        """Streams that start at the same place in each block count as passes over the same data."""
        largest: dict[Hashable, float] = defaultdict(float)
        for stream in streams:
            start = stream.offset.part(lambda atom: atom.vars <= set(self.launch.block_index))
            key = stream.access.buffer, start
            largest[key] = max(largest[key], stream.bytes(self.together, depth))
        return sum(largest.values())
