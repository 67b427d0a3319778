"""From counts to a time.

An SM runs a few blocks at once. Each resource needs some time to serve them, and each block needs some time
for its own chain of waits, however idle the resources are. A wave of blocks takes about the longest of these
times, and somewhat more where several are close, since they never overlap perfectly.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nautilus.analysis.arithmetic import TENSOR_PIPES, lanes
from nautilus.analysis.counts import Counts, LaunchCounts, TrueUse, count
from nautilus.analysis.multiplying import Multiplying
from nautilus.analysis.registers import REGISTER_BYTES
from nautilus.analysis.reuse import usable_l2
from nautilus.ir.thread import Module
from nautilus.target import Target
from nautilus.target.matrix_units import WGMMA
from nautilus.target.model import SCHEDULERS_PER_SM

LIMITERS = {
    "issue": "the rate at which instructions are issued",
    "float32": "float32 arithmetic",
    "float64": "float64 arithmetic",
    "tensor": "the tensor cores",
    "tf32": "the tensor cores",
    "integer": "integer arithmetic and comparisons",
    "special": "special functions and conversions",
    "shuffle": "shuffles between lanes",
    "control": "branches and barriers",
    "l1": "the bandwidth of shared memory and L1",
    "l2": "the bandwidth of L2",
    "dram": "the bandwidth of DRAM",
    "latency": "latency, with too few warps to hide it",
    "blocks": "the rate at which blocks start",
    "launch": "the cost of a launch",
}
_SM_BYTES_PER_CYCLE = 64  # between one SM and L2
_ARITHMETIC_LATENCY = 4


@dataclass(frozen=True)
class Constants:
    """All that the model does not take from the target. Latencies are in cycles."""

    launch_us: float = 1.5
    block_start: float = 100  # cycles between two blocks on one SM
    l2_latency: float = 350
    dram_latency: float = 800
    shared_latency: float = 30
    barrier_latency: float = 40
    lone_issue: float = 1.5  # cycles an instruction, for a warp that has a scheduler to itself
    issue_efficiency: float = 0.85
    dram_efficiency: float = 0.92
    line_cycles: float = 1.0  # for L1 to serve one line of global memory
    overlap: float = 3.0  # the exponent of the norm that joins the times: 1 adds them, ∞ takes the longest

    # On tensor cores. These are set by hand, from a few timings on an H100.
    tensor_efficiency: float = 0.83  # the power limit lowers the clock
    hopper_mma_share: float = 0.65  # of the rate of wgmma, which is all that mma.sync reaches there
    tensor_overlap: float = 6.0  # copies and products run in the background
    l2_sharing: float = 2.5  # SMs that one read of L2 serves, when they fetch the same tiles at the same time
    loaded_latency: float = 700  # of a tile's first bytes, while all SMs are fetching
    store_sector_cycles: float = 2.0  # all blocks end together, and their stores queue up
    ends_latency: float = 2000  # to fetch a block's first tile and to drain its last stores


FITTED = Constants()


@dataclass(frozen=True)
class LaunchEstimate:
    counts: LaunchCounts
    time_us: float
    bounds_us: Mapping[str, float]  # how long each of LIMITERS would take alone
    waves: float  # blocks, over as many as the GPU holds at once
    resident_warps: int  # on the busiest SM
    idle_share: float  # of the SMs' time, because blocks do not divide evenly among them

    @property
    def name(self) -> str:
        return self.counts.name

    @property
    def registers(self) -> int:
        return self.counts.registers

    @property
    def occupancy(self) -> float:
        return self.counts.occupancy

    @property
    def bound(self) -> str:
        return max(self.bounds_us, key=self.bounds_us.__getitem__)

    @property
    def limiter(self) -> str:
        return LIMITERS[self.bound]


@dataclass(frozen=True)
class Estimate:
    launches: tuple[LaunchEstimate, ...]

    @property
    def time_us(self) -> float:
        return sum(launch.time_us for launch in self.launches)

    @property
    def limiter(self) -> str:
        """In words, for the longest launch."""
        longest = max(self.launches, key=lambda launch: launch.time_us, default=None)
        return longest.limiter if longest else "nothing: there is no launch"


def estimate(module: Module, target: Target, registers: TrueUse | None = None) -> Estimate:
    """The time of one call among many, so that data which fits in L2 is found there."""
    return time_counts(count(module, target, registers), target)


def time_counts(counts: Counts, target: Target, constants: Constants = FITTED) -> Estimate:
    cold = min(max(counts.memory_bytes / usable_l2(target) - 1, 0), 1)
    return Estimate(tuple(_time_launch(launch, target, cold, constants) for launch in counts.launches))


def _time_launch(launch: LaunchCounts, target: Target, cold: float, constants: Constants) -> LaunchEstimate:
    """`cold` is the share of the data that earlier calls have not left in L2."""
    at_once = max(launch.blocks_per_sm, 1) * target.sm_count
    full, rest = divmod(launch.blocks, at_once)
    cycles_per_us = target.clock_ghz * 1e3
    time_us = constants.launch_us
    bounds: dict[str, float] = defaultdict(float, launch=constants.launch_us)
    for waves, blocks in ((full, at_once), (1, rest)):
        if waves and blocks:
            cycles = _wave_cycles(launch, blocks, target, cold, constants)
            if launch.multiplying:
                resident = -(-blocks // target.sm_count)
                cycles |= _tensor_cycles(launch, cycles, resident, target, constants)
                wave = _join_on_tensor_cores(launch.multiplying, cycles, resident, constants)
            else:
                wave = _join(cycles, constants.overlap)
            time_us += waves * wave / cycles_per_us
            for resource, needed in cycles.items():
                bounds[resource] += waves * needed / cycles_per_us
    busiest = -(-launch.blocks // target.sm_count)
    idle = 1 - launch.blocks / (busiest * target.sm_count) if busiest else 0
    warps = min(busiest, launch.blocks_per_sm) * launch.warps
    return LaunchEstimate(launch, time_us, dict(bounds), launch.blocks / at_once, warps, idle)


def _wave_cycles(
    launch: LaunchCounts, blocks: int, target: Target, cold: float, constants: Constants
) -> dict[str, float]:
    resident = -(-blocks // target.sm_count)  # on the busiest SM
    on_sm, on_gpu = resident / launch.blocks, blocks / launch.blocks  # shares of the launch's totals
    warps = resident * (launch.multiplying.warps if launch.multiplying else launch.warps)
    evenness = warps / (-(-warps // SCHEDULERS_PER_SM) * SCHEDULERS_PER_SM)
    spills = launch.spilled_bytes / REGISTER_BYTES * launch.main_loop_trips * launch.blocks * launch.warps
    issued = launch.issued + spills

    pipes = lanes(target)
    cycles = {
        pipe: instructions * on_sm * target.warp_size / pipes[pipe] / evenness
        for pipe, instructions in launch.instructions.items()
    }
    cycles["issue"] = issued * on_sm / SCHEDULERS_PER_SM / evenness / constants.issue_efficiency
    lines = launch.total("wavefronts", "global")
    others = launch.total("wavefronts") - lines + launch.instructions.get("shuffle", 0) + spills
    cycles["l1"] = (lines * constants.line_cycles + others) * on_sm
    l2_reads = launch.l2_bytes
    if launch.multiplying:
        l2_reads = max(l2_reads / constants.l2_sharing, launch.dram_bytes)
    cycles["l2"] = max(
        launch.l2_bytes * on_sm / _SM_BYTES_PER_CYCLE,
        l2_reads * on_gpu * target.clock_ghz / target.l2_gb_per_s,
    )
    dram_bytes_per_cycle = target.dram_gb_per_s * constants.dram_efficiency / target.clock_ghz
    cycles["dram"] = launch.dram_bytes * cold * on_gpu / dram_bytes_per_cycle
    cycles["blocks"] = resident * constants.block_start
    cycles["latency"] = _lone_warp_cycles(launch, issued, cold, constants)
    return cycles


def _tensor_cycles(
    launch: LaunchCounts, cycles: Mapping[str, float], resident: int, target: Target, constants: Constants
) -> dict[str, float]:
    """The entries that differ on tensor cores: what those sustain, and what a warp waits for."""
    work, waits, rate = launch.multiplying, launch.waits, constants.tensor_efficiency
    assert work
    if WGMMA.is_on(target) and not work.by_warpgroups:
        rate *= constants.hopper_mma_share
    products = {pipe: cycles[pipe] / rate for pipe in TENSOR_PIPES if pipe in cycles}

    # A warp has one tensor core, and does its other work between its products. Other warps fill the gaps.
    own = sum(products.values()) / -(-resident * work.warps // SCHEDULERS_PER_SM)
    own += (launch.issued / launch.blocks - work.end_instructions) / work.warps * constants.lone_issue
    own += waits.barriers * constants.barrier_latency + max(waits.global_trips - 1, 0) * constants.l2_latency
    fetching = waits.prefetched_trips * constants.loaded_latency + cycles["l2"] / resident / work.tiles_ahead
    reading = cycles["l1"] - work.fill_wavefronts * resident  # the copy engine's writes slip in between
    return {**products, "l1": reading, "latency": max(own, fetching)}


def _join_on_tensor_cores(
    work: Multiplying, cycles: Mapping[str, float], resident: int, constants: Constants
) -> float:
    """Only another block can use the tensor cores while this one starts and ends."""
    ends = work.end_instructions / SCHEDULERS_PER_SM + work.end_sectors * constants.store_sector_cycles
    return work.busiest * (
        _join(cycles, constants.tensor_overlap) + (ends + constants.ends_latency) / resident
    )


def _lone_warp_cycles(launch: LaunchCounts, issued: float, cold: float, constants: Constants) -> float:
    waits, reads = launch.waits, [flow for flow in launch.flows if not flow.writes]
    missed = cold * sum(flow.dram for flow in reads) / (sum(flow.l2 for flow in reads) or 1)
    round_trip = constants.l2_latency + (constants.dram_latency - constants.l2_latency) * missed
    own = issued / (launch.blocks * launch.warps) * constants.lone_issue
    work = max(own, waits.chained * _ARITHMETIC_LATENCY)
    work += waits.shared_trips * constants.shared_latency + waits.barriers * constants.barrier_latency
    return max(work, waits.prefetched_trips * round_trip) + waits.global_trips * round_trip


def _join(cycles: Mapping[str, float], overlap: float) -> float:
    """The pipes are fed by the schedulers, so they and the issue count as one resource; so do L2 and DRAM."""
    apart = ("l1", "l2", "dram", "latency", "blocks")
    core = max(needed for resource, needed in cycles.items() if resource not in apart)
    memory = max(cycles["l2"], cycles["dram"])
    return _norm((core, cycles["l1"], memory, cycles["latency"], cycles["blocks"]), overlap)


def _norm(values: Iterable[float], exponent: float) -> float:
    return float(sum(value**exponent for value in values) ** (1 / exponent))
