"""The time of a wave of blocks on tensor cores, where copies and products run in the background.

The constants are set by hand, from a few timings on an H100.
"""

from __future__ import annotations

from collections.abc import Mapping

from nautilus.analysis.arithmetic import TENSOR_PIPES
from nautilus.analysis.counts import LaunchCounts
from nautilus.target import Target
from nautilus.target.matrix_units import WGMMA
from nautilus.target.model import SCHEDULERS_PER_SM

SM_BYTES_PER_CYCLE = 64  # between one SM and L2
_SUSTAINED = 0.83  # of the peak, as the power limit lowers the clock
_MMA_ON_HOPPER = 0.65  # of the rate of wgmma
_L2_SHARING = 2.5  # SMs that one read of L2 serves, when they fetch the same tiles at the same time
_OVERLAP = 6  # the exponent of the norm that joins the resources' times
_LONE_ISSUE = 2  # cycles an instruction, between a warp's products
_STORE_SECTOR = 2  # cycles: all blocks end together, and their stores queue up
_BARRIER_LATENCY, _TILE_LATENCY = 40, 700
_ENDS_LATENCY = 2000  # to fetch a block's first tile, and to drain its last stores


def on_tensor_cores(
    launch: LaunchCounts, blocks: int, ordinary: Mapping[str, float], target: Target
) -> tuple[float, dict[str, float]]:
    """The cycles of the wave and of each resource, given those that the model of other launches finds."""
    work, waits, resident = launch.multiplying, launch.waits, -(-blocks // target.sm_count)
    assert work
    turns, with_producers = (
        -(-resident * warps // SCHEDULERS_PER_SM) for warps in (work.warps, launch.warps)
    )
    on_busiest = turns * launch.warps / (with_producers * work.warps)  # a producer takes no share of the work
    cycles = dict(ordinary) | {pipe: ordinary[pipe] * on_busiest for pipe in (*launch.instructions, "issue")}
    rate = _SUSTAINED * (_MMA_ON_HOPPER if WGMMA.is_on(target) and not work.by_warpgroups else 1)
    products = {pipe: cycles[pipe] / rate for pipe in TENSOR_PIPES if pipe in cycles}
    cycles |= products
    cycles["l1"] -= work.fill_wavefronts * resident  # the copy engine's writes slip in between the reads

    arriving = launch.l2_bytes / launch.blocks / SM_BYTES_PER_CYCLE
    l2_reads = max(launch.l2_bytes / _L2_SHARING, launch.dram_bytes) * blocks / launch.blocks
    cycles["l2"] = max(arriving * resident, l2_reads * target.clock_ghz / target.l2_gb_per_s)

    # A warp has one tensor core, and does its other work between its products. Other warps fill the gaps.
    own = sum(products.values()) / turns + waits.barriers * _BARRIER_LATENCY
    own += (launch.issued / launch.blocks - work.end_instructions) / work.warps * _LONE_ISSUE
    own += max(waits.global_trips - 1, 0) * _TILE_LATENCY / 2
    fetching = waits.prefetched_trips * _TILE_LATENCY + cycles["l2"] / resident / work.tiles_ahead
    cycles["latency"] = max(own, fetching)

    core = max(cycles[pipe] for pipe in (*launch.instructions, "issue"))
    resources = core, cycles["l1"], max(cycles["l2"], cycles["dram"]), cycles["latency"]
    main = sum(needed**_OVERLAP for needed in resources) ** (1 / _OVERLAP)
    # Only another block can use the tensor cores while this one starts and ends.
    ends = work.end_instructions / SCHEDULERS_PER_SM + work.end_sectors * _STORE_SECTOR + _ENDS_LATENCY
    return work.busiest * (main + ends / resident), cycles
