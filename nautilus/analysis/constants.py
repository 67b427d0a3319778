"""The cost model's constants, as `benchmarks/cost_model.py fit` gives them from times on an H100."""

from collections.abc import Iterable
from dataclasses import dataclass

SM_BYTES_PER_CYCLE = 64  # between one SM and L2; not fitted


@dataclass(frozen=True)
class Constants:
    """Latencies are in cycles, and are what a warp sees. An overlap is the exponent of a `norm`."""

    launch_us: float = 0.737
    block_start: float = 156  # cycles between two blocks on one SM
    block_latency: float = 346  # from the end of a block to the first work of the one in its place
    l2_latency: float = 251
    dram_latency: float = 522
    shared_latency: float = 10.7
    barrier_latency: float = 105
    lone_issue: float = 1.7  # cycles an instruction, for a warp that has a scheduler to itself
    issue_efficiency: float = 0.886
    uncached_code: float = 0.114  # the further time of an instruction that the SM does not hold
    l2_efficiency: float = 1.19
    dram_efficiency: float = 0.918
    dram_write: float = 1.06  # the cost of a byte written, in bytes read
    spill_accesses: float = 0.0242  # to each spilled register, in an iteration of the main loop
    pipe_overlap: float = 2.61
    wait_overlap: float = 2.16
    memory_overlap: float = 5.42

    # Of launches on tensor cores
    mma_on_hopper: float = 0.718  # as a share of the rate of wgmma
    shared_issue: float = 0.933  # cycles that an instruction between products takes from the tensor core
    own_issue: float = 2.37  # and from its own warp
    l2_sharing: float = 3  # SMs that one read of L2 serves, when they fetch the same tiles at the same time
    box_row: float = 0.519  # cycles of TMA for each row, beyond its bytes
    store_sector: float = 0.18  # cycles: all blocks end together, and their stores queue up
    split_sector: float = 2.7  # more, where a sector is written in several parts
    handover_latency: float = 5.71  # of a barrier
    tile_latency: float = 694
    ends_latency: float = 189  # to fetch a block's first tile, and to drain its last stores
    tensor_overlap: float = 5.21
    late_tile: float = 3000  # cycles; this and the next are fitted to convolutions on an H200
    torn_sector: float = 1.2  # in sectors of DRAM


FITTED = Constants()


def norm(times: Iterable[float], exponent: float) -> float:
    """Joins times that overlap in part: the exponent 1 adds them, and ∞ takes the longest."""
    return float(sum(time**exponent for time in times) ** (1 / exponent))
