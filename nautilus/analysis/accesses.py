"""Each access of a launch to memory: how often it runs, and what a warp pays for it each time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from nautilus.analysis import banks, sites
from nautilus.analysis.footprint import distinct_values
from nautilus.analysis.sampling import Sampler
from nautilus.analysis.sites import Loop, Site
from nautilus.ir import dtypes, expr, thread
from nautilus.ir.expr import Load
from nautilus.ir.index import Index, Var, flatten, index
from nautilus.ir.instructions import LoadMatrices, StoreMatrices, TmaLoad, TmaStore, Wgmma
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.ir.node import Expr
from nautilus.ir.origin import Origin
from nautilus.ir.thread import Buffer, Copy, Instruction, Launch, Store
from nautilus.target.matrix_units import WGMMA


@dataclass(frozen=True, eq=False)
class Access:
    site: Site
    buffer: Buffer
    offset: Index
    writes: bool
    elements: int = 1  # neighbours that a lane moves at once
    conditions: tuple[Expr, ...] = ()  # beyond those around the statement
    asynchronous: bool = False
    by_engine: bool = False  # TMA or a tensor core makes it, with no request from a warp

    @property
    def guards(self) -> tuple[Expr, ...]:
        return self.site.guards + self.conditions

    @property
    def element_bytes(self) -> int:
        return dtypes.size_of(self.buffer.dtype)

    @property
    def width(self) -> int:
        return self.elements * self.element_bytes


@dataclass(frozen=True)
class AccessCount:
    """Totals over the whole grid. `bytes` is as written; the rest is after the CUDA compiler's merging."""

    buffer: str
    scope: str
    writes: bool
    origin: Origin
    purpose: str
    width: int  # bytes a lane
    bytes: float
    requests: float  # one for each warp each time
    sectors: float = 0  # in global memory
    least_sectors: float = 0  # that would hold the bytes which the requests want
    wavefronts: float = 0  # cycles of the pipe that serves L1 and shared memory
    least_wavefronts: float = 0  # in shared memory, with no conflict
    access: Access = field(kw_only=True, repr=False, compare=False)


def accesses_at(site: Site, launch: Launch) -> Iterator[Access]:
    """Reads, then writes, of buffers in every scope."""
    statement = site.statement
    if isinstance(statement, Instruction):  # its operands are addresses, not reads
        yield from _instruction_accesses(site, launch)
        return
    for part in thread.expressions_of(statement):
        for load, guard in expr.guarded_loads(part):
            assert isinstance(load.source, Buffer)
            yield Access(site, load.source, load.indices[0], False, 1, expr.conjuncts(guard))
    match statement:
        case Store(buffer, offset):
            yield Access(site, buffer, offset, True)
        case Copy(target, to, source, start, count, when, asynchronous):
            yield Access(site, source, start, False, count, expr.conjuncts(when), asynchronous)
            yield Access(site, target, to, True, count, (), asynchronous)


def _instruction_accesses(site: Site, launch: Launch) -> Iterator[Access]:
    def tile_at(start: Load, writes: bool, elements: int, *conditions: Expr) -> Access:
        assert isinstance(start.source, Buffer)
        return Access(site, start.source, start.indices[0], writes, elements, conditions, True, True)

    thread_number = sites.thread_number(launch)
    match statement := site.statement:
        case LoadMatrices(_, row, count) | StoreMatrices(_, row, count):
            giving = expr.conjuncts(expr.less(thread_number % 32, 8 * count))
            elements = CHUNK_BYTES // dtypes.size_of(row.dtype)
            rows = tile_at(row, isinstance(statement, StoreMatrices), elements, *giving)
            yield replace(rows, asynchronous=False, by_engine=False)
        case Wgmma(_, a, b, n, a_layout):
            depth, leader = WGMMA.form(b.dtype).depth, expr.equal(thread_number % 128, 0)
            yield tile_at(b, False, n * depth, leader)
            if a_layout:
                yield tile_at(a, False, 64 * depth, leader)
        case TmaLoad(start, tensor_map, corner) | TmaStore(start, tensor_map, corner):
            *rows_of_box, length = tensor_map.box
            box = _loops_over(tuple(rows_of_box))
            within = (*(index(loop.counter) for loop in box), index(0))
            offset = flatten((at + row for at, row in zip(corner, within, strict=True)), tensor_map.shape)
            by_rows = replace(site, loops=(*site.loops, *box))
            stores = isinstance(statement, TmaStore)
            yield Access(by_rows, tensor_map.buffer, offset, stores, length, (), True, True)
            yield tile_at(start, not stores, math.prod(tensor_map.box))


@cache
def _loops_over(rows: tuple[int, ...]) -> tuple[Loop, ...]:
    """The same for boxes of one shape, so that the panels of a tile count as one stream of reads."""
    return tuple(Loop(Var("row", extent), "whole", False) for extent in rows)


def count_access(access: Access, sampler: Sampler, as_written: bool = False) -> AccessCount:
    """`as_written` leaves out what the CUDA compiler will merge."""
    launch, share = sampler.launch, sampler.share(access.guards)
    blocks = math.prod(launch.grid)
    written = access.site.trips, access.offset, access.width
    repeats, offset, width = written if as_written else as_compiled(access)
    requests = blocks * sampler.warps * share.warps * repeats
    sectors = least_sectors = least_wavefronts = 0.0
    if access.by_engine and access.buffer.scope == "global":
        sectors = least_sectors = -(-width // banks.SECTOR_BYTES)
        wavefronts = 0.0
    elif access.by_engine:
        wavefronts = least_wavefronts = width / banks.LINE_BYTES
    elif access.buffer.scope == "local":  # the hardware interleaves the threads' arrays
        wavefronts = sampler.warp_size * max(width, banks.BANK_BYTES) / banks.LINE_BYTES
    else:
        offsets, active = sampler.sample(offset, access.guards)
        addresses = access.buffer.start + offsets * access.element_bytes
        if access.buffer.scope == "shared":
            wavefronts, least_wavefronts = banks.wavefronts(addresses, active, width, not access.writes)
        else:
            sectors = float(banks.distinct_units(addresses, active, banks.SECTOR_BYTES).mean())
            wanted = banks.distinct_units(addresses, active, width) * width
            least_sectors = float((-(-wanted // banks.SECTOR_BYTES)).mean())
            lines = float(banks.distinct_units(addresses, active, banks.LINE_BYTES).mean())
            wavefronts = max(lines, float(active.sum(axis=1).mean()) * width / (2 * banks.LINE_BYTES))
    return AccessCount(
        access.buffer.name,
        access.buffer.scope,
        access.writes,
        access.site.statement.origin,
        access.site.purpose,
        width,
        blocks * launch.threads * share.threads * access.site.trips * access.width,
        requests,
        requests * sectors,
        requests * least_sectors,
        requests * wavefronts,
        requests * least_wavefronts,
        access=access,
    )


def as_compiled(access: Access) -> tuple[float, Index, int]:
    """How often a thread issues the access, at which offset and how wide.

    In straight-line code the compiler reads each address once, lifts a read out of a loop that does not move
    it, and joins neighbours in shared memory, where it knows the alignment.
    """
    site, offset, width = access.site, access.offset, access.width
    if access.asynchronous or access.buffer.scope == "local":
        return site.trips, offset, width
    used = offset.vars.union(*(guard.vars for guard in access.guards))
    inner = _straight_line(site.loops, frozenset() if access.writes else used, access.writes)
    running = {loop.counter: loop.counter.extent for loop in inner}
    trips = math.prod(running.values())
    issued: float = trips if access.writes else math.prod(running[var] for var in used if var in running)
    if not access.writes and not any(var in running for guard in access.guards for var in guard.vars):
        issued = min(issued, distinct_values(offset, running))
    if access.buffer.scope == "shared":
        for var, weight in reversed(offset.terms):
            if isinstance(var, Var) and var in running and weight * access.element_bytes == width:
                rest = offset - var * weight
                if var in rest.vars or any(var in guard.vars for guard in access.guards):
                    continue
                if var.extent * width > 2 * CHUNK_BYTES:  # of a long run, only the ends can be out of line
                    rest, run = rest - rest.offset % (CHUNK_BYTES // access.element_bytes), 0
                else:
                    run = var.extent * width
                joined = math.gcd(run, rest.alignment * access.element_bytes, CHUNK_BYTES)
                if joined > width:
                    issued, offset, width = issued * width / joined, rest, joined
    return issued * site.trips / max(trips, 1), offset, width


def _straight_line(loops: Sequence[Loop], used: frozenset[Var], writes: bool) -> Sequence[Loop]:
    """The innermost loops across which the compiler can see the access whole."""
    depth = len(loops)
    for loop in reversed(loops):
        if loop.has_barrier or (loop.unrolling != "whole" and (writes or loop.counter in used)):
            break
        depth -= 1
    return loops[depth:]
