"""What a launch asks of a multiprocessor, and so how many of its blocks fit there, from knobs alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nautilus.auto.group import Group
from nautilus.graph.patterns.structure import size
from nautilus.ir import dtypes
from nautilus.target import Target

MOST_REGISTERS = 240  # that a warp on the tensor cores can have beside a producer
_PRODUCER_THREADS, _PRODUCER_REGISTERS = 128, 24


@dataclass(frozen=True)
class BlockNeeds:
    threads: int  # that compute
    registers: float  # of each of them
    shared_bytes: int
    has_producer: bool = False

    def resident(self, target: Target) -> int:
        """A producer's threads need few registers, and leave the rest to the others."""
        producers = _PRODUCER_THREADS * self.has_producer
        threads = self.threads + producers
        mean = (self.registers * self.threads + producers * _PRODUCER_REGISTERS) / threads
        return target.occupancy(threads, int(mean), self.shared_bytes).blocks_per_sm


def staging_bytes(group: Group, elements: int, store: str, parts: int) -> int:
    """Of a result on its way through shared memory. Partial results are float32."""
    return 0 if store == "direct" else elements * (4 if parts > 1 else dtypes.size_of(group.result_type))


def element_bytes(group: Group) -> int:
    """Of the narrowest type that the group reads in bulk; 4 if it reads nothing."""
    reads = [load for member in group.members for load in member.formula.loads]
    most = max((size(load.vars) for load in reads), default=0)
    return min((dtypes.size_of(load.dtype) for load in reads if size(load.vars) == most), default=4)


def streaming_guess(group: Group, threads: int, blocks: int, bytes_a_thread: int, access_bytes: int) -> float:
    """Memory answers at full speed when enough bytes are asked for at once, in few enough requests."""
    target = group.target
    resident = min(blocks, target.sm_count * target.occupancy(threads).blocks_per_sm) * threads
    in_flight = max(resident, 1) * min(bytes_a_thread, 64) / target.sm_count
    work = blocks * threads * bytes_a_thread / (target.dram_gb_per_s * 1e3)
    habit = 1 + 0.02 * abs(math.log2(threads / 256)) + 0.4 / access_bytes
    return 2 + habit * work * max(1, 48_000 / in_flight)
