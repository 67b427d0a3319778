"""The time of a wave of blocks on tensor cores, where copies and products run in the background."""

from __future__ import annotations

from collections.abc import Mapping

from nautilus.analysis.arithmetic import TENSOR_PIPES
from nautilus.analysis.banks import SECTOR_BYTES
from nautilus.analysis.constants import SM_BYTES_PER_CYCLE, Constants, norm
from nautilus.analysis.counts import LaunchCounts
from nautilus.target import Target
from nautilus.target.matrix_units import WGMMA
from nautilus.target.model import SCHEDULERS_PER_SM

_SUSTAINED = 0.9  # of the peak, as the power limit lowers the clock


def on_tensor_cores(
    launch: LaunchCounts, blocks: int, ordinary: Mapping[str, float], target: Target, constants: Constants
) -> tuple[float, dict[str, float]]:
    """The cycles of the wave and of each resource, given those that the model of other launches finds."""
    work, waits, resident = launch.multiplying, launch.waits, -(-blocks // target.sm_count)
    assert work
    turns, with_producers = (
        -(-resident * warps // SCHEDULERS_PER_SM) for warps in (work.warps, launch.warps)
    )
    on_busiest = turns * launch.warps / (with_producers * work.warps)  # a producer takes no share of the work
    cycles = dict(ordinary) | {pipe: ordinary[pipe] * on_busiest for pipe in (*launch.instructions, "issue")}
    rate = _SUSTAINED * (constants.mma_on_hopper if WGMMA.is_on(target) and not work.by_warpgroups else 1)
    cycles |= {pipe: cycles[pipe] / rate for pipe in TENSOR_PIPES if pipe in cycles}
    products = sum(cycles.get(pipe, 0) for pipe in TENSOR_PIPES)

    arriving = launch.l2_bytes / launch.blocks / SM_BYTES_PER_CYCLE + work.box_rows * constants.box_row
    l2_reads = launch.l2_served(constants.l2_sharing) * blocks / launch.blocks
    cycles["l2"] = max(arriving * resident, l2_reads * target.clock_ghz / target.l2_gb_per_s)

    # L2 fills a sector that is written in part from DRAM.
    torn = constants.torn_sector * work.torn_sectors * SECTOR_BYTES * launch.blocks
    cycles["dram"] *= 1 + torn / max(launch.dram_bytes, 1)

    # A warp has one tensor core, and does its other work between its products. Other warps fill the gaps.
    between = (launch.issued / launch.blocks - work.end_instructions) / work.warps
    own = products / turns + between * constants.own_issue + waits.barriers * constants.handover_latency
    own += max(waits.global_trips - 1, 0) * constants.tile_latency / 2
    own += work.late_tiles and work.late_tiles * constants.late_tile + arriving
    fetching = waits.prefetched_trips * constants.tile_latency + cycles["l2"] / resident / work.tiles_ahead
    cycles["latency"] = max(own, fetching)

    core = max(cycles[pipe] for pipe in (*launch.instructions, "issue"))
    core += min(products, between * turns) * constants.shared_issue
    resources = core, cycles["l1"], max(cycles["l2"], cycles["dram"]), cycles["latency"]
    # Only another block can use the tensor cores while this one starts and ends.
    ends = work.end_instructions / SCHEDULERS_PER_SM + work.end_sectors * constants.store_sector
    ends += work.split_sectors * constants.split_sector
    drains_and_fills = 2 * work.restarts + bool(work.restarts)
    ends += constants.tile_latency * drains_and_fills
    total = norm(resources, constants.tensor_overlap) + (ends + constants.ends_latency) / resident
    return work.busiest * total, cycles
