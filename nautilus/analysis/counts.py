"""Everything that a launch does, counted from Thread IR. There is no clock here; cost.py adds one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from nautilus.analysis.accesses import AccessCount, accesses_at, count_access
from nautilus.analysis.arithmetic import TENSOR_PIPES, count_instructions
from nautilus.analysis.multiplying import Multiplying, count_multiplying
from nautilus.analysis.registers import arrays_in_memory, guess_registers
from nautilus.analysis.reuse import Flow, flows
from nautilus.analysis.sampling import Sampler
from nautilus.analysis.sites import sites_of
from nautilus.analysis.waits import Waits, count_waits
from nautilus.errors import ArgumentError
from nautilus.ir.thread import Launch, Module
from nautilus.target import Target

TrueUse = Sequence[tuple[int, int]]  # the compiler's registers and spilled bytes, for each launch


@dataclass(frozen=True)
class LaunchCounts:
    """Totals over the whole grid, but for `waits`. Instructions and requests are those of warps."""

    name: str
    calls: int  # how often it runs; all other figures are those of one run
    blocks: int
    threads: int
    warps: int  # in a block
    shared_bytes: int
    registers: int
    spilled_bytes: int
    blocks_per_sm: int
    occupancy: float  # resident warps over the most that an SM holds, if there are blocks enough
    occupancy_limiter: str
    instructions: Mapping[str, float]  # by pipe, without those that access memory
    accesses: tuple[AccessCount, ...]
    flows: tuple[Flow, ...]
    waits: Waits
    main_loop_trips: float  # of the busiest loop that is not unrolled
    multiplying: Multiplying | None  # on tensor cores

    def total(self, quantity: str, scope: str | None = None, writes: bool | None = None) -> float:
        """A field of `AccessCount`, summed over the accesses of one kind."""
        chosen = (x for x in self.accesses if scope in (None, x.scope) and writes in (None, x.writes))
        return float(sum(getattr(count, quantity) for count in chosen))

    @cached_property
    def issued(self) -> float:
        """All instructions. An asynchronous copy is one, though it makes two accesses."""
        others = sum(count for pipe, count in self.instructions.items() if pipe not in TENSOR_PIPES)
        unissued = (
            x.requests for x in self.accesses if x.access.by_engine or (x.writes and x.access.asynchronous)
        )
        return others + self.total("requests") - sum(unissued)

    @property
    def l2_bytes(self) -> float:
        return sum(flow.l2 for flow in self.flows)

    def l2_served(self, sharing: float) -> float:
        """Of `l2_bytes`. Blocks on tensor cores keep in step, so that one read serves `sharing` SMs."""
        return max(self.l2_bytes / sharing, self.dram_bytes) if self.multiplying else self.l2_bytes

    @property
    def dram_bytes(self) -> float:
        return sum(flow.dram for flow in self.flows)


@dataclass(frozen=True)
class Counts:
    launches: tuple[LaunchCounts, ...]
    memory_bytes: int  # of all arguments and the workspace


def count(module: Module, target: Target, registers: TrueUse | None = None) -> Counts:
    """`registers` are the compiler's true figures; without them they are guessed."""
    module = module.at()
    if registers is not None and len(registers) != len(module.launches):
        raise ArgumentError(
            f"There are {len(module.launches)} launches, but {len(registers)} register counts."
        )
    uses = [None] * len(module.launches) if registers is None else registers
    calls = Counter(call.launch for call, _ in module.calls)
    launches = (
        _count(launch, calls[at], module, target, uses[at]) for at, launch in enumerate(module.launches)
    )
    return Counts(tuple(launches), sum(buffer.nbytes for buffer in module.args) + module.workspace_bytes)


def _count(
    launch: Launch, calls: int, module: Module, target: Target, use: tuple[int, int] | None
) -> LaunchCounts:
    sites, sampler = sites_of(launch), Sampler(launch, module.warp_size)
    accesses = [access for site in sites for access in accesses_at(site, launch)]
    in_memory = arrays_in_memory(accesses)
    counts = [
        count_access(x, sampler) for x in accesses if x.buffer.scope != "local" or x.buffer in in_memory
    ]
    waits = count_waits(sites, accesses, counts, sampler)
    registers, spilled = use or guess_registers(launch, sites, accesses, waits.registers_in_flight, target)
    occupancy = target.occupancy(launch.threads, registers, launch.shared_bytes)
    blocks = math.prod(launch.grid)
    by_pipe = count_instructions(sites, sampler)
    return LaunchCounts(
        name=launch.name,
        calls=calls,
        blocks=blocks,
        threads=launch.threads,
        warps=sampler.warps,
        shared_bytes=launch.shared_bytes,
        registers=registers,
        spilled_bytes=spilled,
        blocks_per_sm=occupancy.blocks_per_sm,
        occupancy=occupancy.fraction,
        occupancy_limiter=occupancy.limiter,
        instructions={pipe: each * blocks * sampler.warps for pipe, each in by_pipe.items() if each},
        accesses=tuple(counts),
        flows=tuple(flows(launch, counts, target, occupancy.blocks_per_sm)),
        waits=waits,
        main_loop_trips=max((math.prod(x.counter.extent for x in site.rolled) for site in sites), default=1),
        multiplying=count_multiplying(sites, counts, sampler),
    )
