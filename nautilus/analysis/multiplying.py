"""What the time of a launch on tensor cores depends on, beyond the totals: what keeps them from working."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nautilus.analysis.accesses import AccessCount
from nautilus.analysis.arithmetic import TENSOR_PIPES, count_instructions
from nautilus.analysis.banks import SECTOR_BYTES
from nautilus.analysis.sampling import Sampler
from nautilus.analysis.sites import Site
from nautilus.ir import dtypes
from nautilus.ir.instructions import Mma, TmaLoad, Wgmma
from nautilus.ir.thread import Buffer, For, Roles, Wait


@dataclass(frozen=True)
class Multiplying:
    """Counts for one block. The ends are all that stands outside the loops which multiply."""

    by_warpgroups: bool
    warps: int  # that multiply; a producer does not
    tiles_ahead: int  # that may be on their way to shared memory while one is multiplied
    box_rows: float  # that TMA moves
    restarts: int  # how often the loops start on a new operand, which they keep and TMA must first bring
    end_instructions: float
    end_sectors: float  # that the threads store themselves
    split_sectors: float  # of those, the extra ones: several requests write one, as 16-bit fragments do
    torn_sectors: float  # the same where rows start inside sectors, so that the parts come far apart
    late_tiles: float  # that TMA starts on only once the one before has been multiplied
    busiest: float  # in a persistent grid, the most tiles that a block takes, over the mean


def count_multiplying(
    sites: Sequence[Site], accesses: Sequence[AccessCount], sampler: Sampler
) -> Multiplying | None:
    """None for a launch that does not use tensor cores."""
    products = [site for site in sites if isinstance(site.statement, Mma | Wgmma)]
    blocks = math.prod(sampler.launch.grid)
    if not products or not blocks:
        return None
    striding = [
        (x.loops[-1], x.statement) for x in sites if isinstance(x.statement, For) and x.statement.step > 1
    ]
    rounds = {loop: written.var.extent / written.step for loop, written in striding}  # of a persistent grid
    main_loops = {site.rolled[-1] for site in products if site.rolled} - rounds.keys()
    main_loops -= {outer for site in products for outer in site.rolled[:-1]}
    ends = [site for site in sites if main_loops.isdisjoint(site.loops)]
    by_pipe = count_instructions(ends, sampler)
    steps = [site.statement for site in sites]
    consumers = (step.roles[0].threads // sampler.warp_size for step in steps if isinstance(step, Roles))
    stores = [x for x in accesses if x.writes and not x.access.by_engine and x.access.site in ends]
    ragged = [x for x in stores if _row_bytes(x.access.buffer) % SECTOR_BYTES]
    loads = [(site, site.statement) for site in sites if isinstance(site.statement, TmaLoad)]
    late = (x for x, load in loads if not load.signal.indices[0].terms and not main_loops.isdisjoint(x.loops))
    boxes = (x for x in accesses if x.scope == "global" and x.access.by_engine)
    return Multiplying(
        by_warpgroups=any(isinstance(step, Wgmma) for step in steps),
        warps=next(consumers, sampler.warps),
        tiles_ahead=max(1, *map(_tiles_ahead, sites)),
        box_rows=sum(x.requests for x in boxes) / blocks,
        restarts=max((x.trips for x in sites if _is_kept(x, len(rounds) > 0)), default=0),
        end_instructions=sampler.warps * sum(x for pipe, x in by_pipe.items() if pipe not in TENSOR_PIPES),
        end_sectors=sum(x.sectors for x in stores) / blocks,
        split_sectors=sum(x.sectors - x.least_sectors for x in stores if x not in ragged) / blocks,
        torn_sectors=sum(x.sectors - x.least_sectors for x in ragged) / blocks,
        late_tiles=max((site.trips for site in late), default=0),
        busiest=max((math.ceil(mean) / mean for mean in rounds.values()), default=1),
    )


def _row_bytes(buffer: Buffer) -> int:
    return int(buffer.shape[-1]) * dtypes.size_of(buffer.dtype) if buffer.shape else 0


def _is_kept(site: Site, is_persistent: bool) -> bool:
    return isinstance(site.statement, TmaLoad) and not _tiles_ahead(site) and len(site.loops) <= is_persistent


def _tiles_ahead(site: Site) -> int:
    match site.statement:
        case TmaLoad(signal=signal):
            return signal.indices[0].hi - signal.indices[0].lo
        case Wait(pending):
            return pending + 1
    return 0
