"""What one warp must wait for, in order. Other warps may fill those gaps; if there are few, nothing does.

Reads in one stretch of straight-line code fly together, so a stretch costs one round trip, or several if its
reads would not fit in the registers set aside for them. That is how unrolling and wide loads buy bandwidth.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass

from nautilus.analysis.accesses import Access, AccessCount
from nautilus.analysis.sampling import Sampler
from nautilus.analysis.sites import Loop, Site
from nautilus.ir import expr, thread
from nautilus.ir.instructions import LoadMatrices, Mma, TmaLoad
from nautilus.ir.thread import Barrier, Buffer, Copy, Store, Wait

_REGISTERS_IN_FLIGHT = 32  # the most that the compiler gives to reads whose values it has no place for yet
_SHUFFLE_STEPS, _MULTIPLY_STEPS = 7, 8  # a shuffle and an mma.sync take as long as this many additions


@dataclass(frozen=True)
class Waits:
    """Counts for one thread."""

    global_trips: float  # round trips to global memory, with nothing to do meanwhile
    prefetched_trips: float  # those that overlap work, divided by how many are under way at once
    shared_trips: float
    barriers: float
    chained: float  # operations that each need the result of the one before
    registers_in_flight: float


def count_waits(
    sites: Sequence[Site], accesses: Sequence[Access], counts: Sequence[AccessCount], sampler: Sampler
) -> Waits:
    warps = math.prod(sampler.launch.grid) * sampler.warps or 1
    stretches: dict[Hashable, list[tuple[Access, AccessCount]]] = defaultdict(list)
    for count in counts:
        access, site = count.access, count.access.site
        awaited = count.scope == "global" or (count.scope == "shared" and not access.by_engine)
        if awaited and not count.writes and count.requests:
            key = count.scope, _lead(access, sites, accesses), site.rolled, site.phase
            stretches[key].append((access, count))
    trips = {"global": 0.0, "prefetched": 0.0, "shared": 0.0}
    in_flight = 0.0
    # No read is moved across a branch, so each turn of a loop that has one waits for its own.
    branching = {loop for site in sites if site.loops and _branches(site) for loop in site.loops}
    for members in stretches.values():
        first, lead = members[0][0], _lead(members[0][0], sites, accesses)
        fenced = branching if first.buffer.scope == "global" else ()
        times = max(_repeats(access, fenced) * _reach(access, sampler) for access, _ in members)
        registers = sum(
            count.requests / warps * max(count.width / 4, 1)
            for access, count in members
            if not access.asynchronous and not _has_place(access)
        )
        in_flight = max(in_flight, min(registers / times, _REGISTERS_IN_FLIGHT))
        if lead:
            trips["prefetched"] = max(trips["prefetched"], times / lead)
        else:
            trips[first.buffer.scope] += max(times, registers / _REGISTERS_IN_FLIGHT)
    barriers = sum(
        site.trips * sampler.share(site.guards).warps for site in sites if isinstance(site.statement, Barrier)
    )
    chained = sum(_chain(site) * sampler.share(site.guards).warps for site in sites)
    return Waits(trips["global"], trips["prefetched"], trips["shared"], barriers, chained, in_flight)


def _branches(site: Site) -> bool:
    counters = [loop.counter for loop in site.loops]
    return any(expr.may_branch(part, counters) for part in thread.expressions_of(site.statement))


def _repeats(access: Access, branching: Container[Loop]) -> float:
    """How often the stretch of code around the access runs."""
    site = access.site
    fences = [x for x in site.loops if x.has_barrier or (x in branching and x.counter in access.offset.vars)]
    loops = site.loops[: max([len(site.rolled), *(site.loops.index(loop) + 1 for loop in fences)])]
    side_by_side = loops[-1].copies if loops and loops[-1] not in fences else 1
    return math.prod(loop.counter.extent for loop in loops) / side_by_side


def _reach(access: Access, sampler: Sampler) -> float:
    """The share of the stretches in which a block makes the access at all."""
    counters = {loop.counter for loop in access.site.rolled}
    uniform = (g for g in access.guards if g.vars & counters and g.vars.isdisjoint(sampler.threads))
    return sampler.share(tuple(uniform)).warps or 1.0


def _has_place(access: Access) -> bool:
    """Whether the value goes straight into registers that the program has declared."""
    match access.site.statement:
        case LoadMatrices():
            return True
        case Copy(target):
            return target.scope == "local"
        case Store(buffer, _, value):
            return buffer.scope == "local" and not any(load.source is buffer for load in expr.loads(value))
    return False


def _lead(read: Access, sites: Sequence[Site], accesses: Sequence[Access]) -> int:
    """By how many iterations a read of global memory runs ahead of the work that needs it."""
    if read.buffer.scope != "global" or not read.site.rolled:
        return 0
    if isinstance(statement := read.site.statement, TmaLoad):  # a ring has one signal for each stage
        slot = statement.signal.indices[0]
        return slot.hi - slot.lo
    if read.asynchronous:
        waits = (site.statement for site in sites if site.loops == read.site.rolled)
        return max((wait.pending + 1 for wait in waits if isinstance(wait, Wait)), default=0)
    later = accesses[accesses.index(read) :]
    held = next((each.buffer for each in later if each.site is read.site and each.writes), None)
    if held is None or not _has_place(read):
        return 0
    for each in later:
        if each.buffer is held and not each.writes:
            return 0
        if each.buffer.scope == "shared" and not each.writes:
            return int(_is_staged(held, later))
    return 0


def _is_staged(held: Buffer, later: Sequence[Access]) -> bool:
    """Whether the registers are on their way to shared memory."""
    readers = {each.site for each in later if each.buffer is held and not each.writes}
    return any(each.site in readers and each.writes and each.buffer.scope == "shared" for each in later)


def _chain(site: Site) -> float:
    """How many times the statement updates one and the same register."""
    match site.statement:
        case Mma(accumulator):
            apart = math.prod(loop.counter.extent for loop in site.loops if loop.counter in accumulator.vars)
            return site.trips / max(apart, 1) * _MULTIPLY_STEPS
        case Store(buffer, offset, value) if any(load.source is buffer for load in expr.loads(value)):
            apart = math.prod(loop.counter.extent for loop in site.loops if loop.counter in offset.vars)
            shuffles = any(isinstance(x, expr.Op) and x.name == "shuffle_xor" for x in expr.walk(value))
            return site.trips / max(apart, 1) * (_SHUFFLE_STEPS if shuffles else 1)
    return 0
