"""The cost model's constants, as `benchmarks/cost_model.py fit` gives them from times on an H100."""

from collections.abc import Iterable
from dataclasses import dataclass

SM_BYTES_PER_CYCLE = 64  # between one SM and L2; not fitted


@dataclass(frozen=True)
class Constants:
    """Latencies are in cycles, and are what a warp sees. An overlap is the exponent of a `norm`."""

    launch_us: float = 0.914
    block_start: float = 160  # cycles between two blocks on one SM
    block_latency: float = 488  # from the end of a block to the first work of the one in its place
    l2_latency: float = 330
    dram_latency: float = 537
    shared_latency: float = 10
    barrier_latency: float = 75.9
    lone_issue: float = 1.65  # cycles an instruction, for a warp that has a scheduler to itself
    issue_efficiency: float = 0.873
    l2_efficiency: float = 1.08
    dram_efficiency: float = 0.94
    dram_write: float = 1.15  # the cost of a byte written, in bytes read
    spill_accesses: float = 0.0242  # to each spilled register, in an iteration of the main loop
    pipe_overlap: float = 2.68
    wait_overlap: float = 1.99
    memory_overlap: float = 12

    # Of launches on tensor cores
    mma_on_hopper: float = 0.693  # as a share of the rate of wgmma
    shared_issue: float = 1.11  # cycles that an instruction between products takes from the tensor core
    own_issue: float = 1.72  # and from its own warp
    l2_sharing: float = 3  # SMs that one read of L2 serves, when they fetch the same tiles at the same time
    box_row: float = 0.73  # cycles of TMA for each row, beyond its bytes
    store_sector: float = 0.904  # cycles: all blocks end together, and their stores queue up
    split_sector: float = 2.6  # more, where a sector is written in several parts
    handover_latency: float = 7.43  # of a barrier
    tile_latency: float = 1100
    ends_latency: float = 215  # to fetch a block's first tile, and to drain its last stores
    tensor_overlap: float = 8.27
    late_tile: float = 3000  # cycles; this and the next are fitted to convolutions on an H200
    torn_sector: float = 1.2  # in sectors of DRAM


FITTED = Constants()


def norm(times: Iterable[float], exponent: float) -> float:
    """Joins times that overlap in part: the exponent 1 adds them, and ∞ takes the longest."""
    return float(sum(time**exponent for time in times) ** (1 / exponent))
