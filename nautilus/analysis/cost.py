"""From counts to a time.

An SM runs a few blocks at once, and a wave of them takes as long as its busiest resource, or somewhat longer
where several are close. To that come the waits which nothing fills: a scheduler's warps fill each other's
short waits, and an SM's blocks each other's waits for global memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from nautilus.analysis.arithmetic import TENSOR_PIPES, lanes
from nautilus.analysis.constants import FITTED, SM_BYTES_PER_CYCLE, Constants, norm
from nautilus.analysis.counts import Counts, LaunchCounts, TrueUse, count
from nautilus.analysis.reuse import overflow, usable_l2
from nautilus.analysis.tensor_cost import on_tensor_cores
from nautilus.ir.thread import Module
from nautilus.target import Target
from nautilus.target.model import REGISTER_BYTES, SCHEDULERS_PER_SM

LIMITERS = {
    "issue": "the rate at which instructions are issued",
    "float32": "float32 arithmetic",
    "float64": "float64 arithmetic",
    **dict.fromkeys(TENSOR_PIPES, "the tensor cores"),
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
_L2_WRITE = 2  # the cost of a sector written, in sectors read
_PARTLY_WRITTEN = 4  # a sector that leaves L2 so is read and written, twice
_ARITHMETIC_LATENCY = 4
_CACHED_INSTRUCTIONS = 2400  # an SM holds 2,048, and a few more go unnoticed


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
    def total_us(self) -> float:
        """Of all its calls."""
        return self.time_us * self.counts.calls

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
        if self.bound == "l1" and not self.counts.shared_bytes:
            return "the bandwidth of L1"
        return LIMITERS[self.bound]


@dataclass(frozen=True)
class Estimate:
    launches: tuple[LaunchEstimate, ...]

    @property
    def time_us(self) -> float:
        return sum(launch.total_us for launch in self.launches)

    @property
    def calls(self) -> int:
        return sum(launch.counts.calls for launch in self.launches)

    @property
    def tensor_pipes(self) -> set[str]:
        return {
            pipe for launch in self.launches for pipe in launch.counts.instructions if pipe in TENSOR_PIPES
        }

    @property
    def limiter(self) -> str:
        """In words, for the longest launch."""
        longest = max(self.launches, key=lambda launch: launch.total_us, default=None)
        return longest.limiter if longest else "nothing: there is no launch"


def estimate(module: Module, target: Target, registers: TrueUse | None = None) -> Estimate:
    """The time of one call among many, so that data which fits in L2 is found there."""
    return time_counts(count(module, target, registers), target)


def time_counts(counts: Counts, target: Target, constants: Constants = FITTED) -> Estimate:
    cold = overflow(counts.memory_bytes, usable_l2(target))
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
            wave = _Wave(launch, blocks, target, cold, constants)
            total, parts = wave.cycles()
            if launch.multiplying:
                total, parts = on_tensor_cores(launch, blocks, parts, target, constants)
            time_us += waves * total / cycles_per_us
            for resource, needed in parts.items():
                bounds[resource] += waves * needed / cycles_per_us
    busiest = -(-launch.blocks // target.sm_count)
    idle = 1 - launch.blocks / (busiest * target.sm_count) if busiest else 0
    warps = min(busiest, launch.blocks_per_sm) * launch.warps
    return LaunchEstimate(launch, time_us, dict(bounds), launch.blocks / at_once, warps, idle)


class _Wave:
    """Blocks that run at the same time. All figures are in cycles, on the busiest SM."""

    def __init__(
        self, launch: LaunchCounts, blocks: int, target: Target, cold: float, constants: Constants
    ) -> None:
        self.launch, self.target, self.cold, self.constants = launch, target, cold, constants
        self.resident = -(-blocks // target.sm_count)
        self.on_sm = self.resident / launch.blocks  # the share of the launch's totals
        self.on_gpu = blocks / launch.blocks
        self.warps_a_scheduler: float = -(-self.resident * launch.warps // SCHEDULERS_PER_SM)
        replaced = launch.blocks >= 2 * blocks and self.resident > 1 and not launch.multiplying
        if replaced:  # a scheduler with fewer warps ends them sooner and gets more, so the loads even out
            self.warps_a_scheduler = max(self.resident * launch.warps / SCHEDULERS_PER_SM, 1)
        self.all_warps = launch.blocks * launch.warps
        spilled = launch.spilled_bytes / REGISTER_BYTES * self.all_warps
        self.spills = spilled * (2 + constants.spill_accesses * (launch.main_loop_trips - 1))

    def cycles(self) -> tuple[float, dict[str, float]]:
        """The wave's, and those that each of LIMITERS would need alone."""
        constants, waits = self.constants, self.launch.waits
        pipes, l1, shared_out = self.pipes(), self.l1(), self.memory()
        short, long, round_trip = self.short_waits(), self.long_waits(), self.round_trip()
        issuing = max(pipes.values())
        one_warp = issuing / self.warps_a_scheduler
        core = self.with_waits(issuing, one_warp, short)
        fetching = waits.prefetched_trips * round_trip
        busy = norm((core, l1, fetching), constants.pipe_overlap)
        # Barriers keep a block's warps in step, so that they all wait at once.
        apart = self.resident if waits.barriers else max(self.resident, self.warps_a_scheduler)
        alone = self.with_waits(max(issuing / apart, one_warp), one_warp, short)
        on_sm = self.with_waits(busy, norm((alone, l1 / apart, fetching), constants.pipe_overlap), long)
        # Memory runs at its full rate only under a long queue, which a thread's round trips interrupt.
        memory = max(shared_out["l2"], shared_out["dram"]) + waits.global_trips * round_trip + fetching
        total = norm((on_sm, memory, shared_out["blocks"]), constants.memory_overlap)
        latency = max(short + long, fetching)
        return total, {**pipes, "l1": l1, **shared_out, "latency": latency}

    def with_waits(self, busy: float, own: float, waits: float) -> float:
        """Of `busy`, one worker does `own`. While it waits, the others can do the rest."""
        return own + norm((max(busy - own, 0), waits), self.constants.wait_overlap)

    def pipes(self) -> dict[str, float]:
        launch, rates = self.launch, lanes(self.target)
        warps = self.warps_a_scheduler * SCHEDULERS_PER_SM / self.all_warps  # if all had the busiest's load
        cycles = {
            pipe: count * warps * self.target.warp_size / rates[pipe]
            for pipe, count in launch.instructions.items()
        }
        issue = (launch.issued + self.spills) * warps / SCHEDULERS_PER_SM
        return cycles | {"issue": issue * self.fetching_code() / self.constants.issue_efficiency}

    def fetching_code(self) -> float:
        """How much a main loop that outgrows the instruction cache slows blocks that are out of step."""
        length = self.launch.issued / self.all_warps / self.launch.main_loop_trips
        return 1 + self.constants.uncached_code * (length > _CACHED_INSTRUCTIONS and self.resident > 1)

    def l1(self) -> float:
        launch = self.launch
        return (launch.total("wavefronts") + launch.instructions.get("shuffle", 0) + self.spills) * self.on_sm

    def memory(self) -> dict[str, float]:
        """With the starting of blocks, which is likewise outside the SM."""
        launch, target, constants = self.launch, self.target, self.constants
        spilled = launch.spilled_bytes * launch.threads * launch.blocks
        l2_rate = target.l2_gb_per_s * constants.l2_efficiency / target.clock_ghz
        dram_rate = target.dram_gb_per_s * constants.dram_efficiency / target.clock_ghz
        dram = sum(
            flow.dram
            * (constants.dram_write + _PARTLY_WRITTEN * flow.again if flow.writes else 1 + flow.again)
            for flow in launch.flows
        )
        written = sum(flow.l2 for flow in launch.flows if flow.writes) + spilled
        l2 = sum(flow.l2 for flow in launch.flows if not flow.writes) + written * _L2_WRITE
        return {
            "l2": l2 * max(self.on_sm / SM_BYTES_PER_CYCLE, self.on_gpu / l2_rate),
            "dram": dram * self.cold * self.on_gpu / dram_rate,
            "blocks": self.resident * constants.block_start,
        }

    def round_trip(self) -> float:
        constants, reads = self.constants, [flow for flow in self.launch.flows if not flow.writes]
        missed = self.cold * sum(flow.dram for flow in reads) / (sum(flow.l2 for flow in reads) or 1)
        return constants.l2_latency + (constants.dram_latency - constants.l2_latency) * missed

    def short_waits(self) -> float:
        """Of one warp: for its own results, and for shared memory."""
        constants, waits = self.constants, self.launch.waits
        issued = (self.launch.issued + self.spills) / self.all_warps
        alone = max(issued * constants.lone_issue, waits.chained * _ARITHMETIC_LATENCY)
        return max(alone - issued, 0) + waits.shared_trips * constants.shared_latency

    def long_waits(self) -> float:
        """Of one block: for global memory, at barriers, and to start."""
        constants, launch = self.constants, self.launch
        awaited = sum(flow.l2 for flow in launch.flows if flow.writes or not launch.waits.prefetched_trips)
        memory = launch.waits.global_trips * self.round_trip() + awaited / launch.blocks / SM_BYTES_PER_CYCLE
        return memory + launch.waits.barriers * constants.barrier_latency + constants.block_latency
