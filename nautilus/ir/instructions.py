"""Thread IR's statements for tensor cores and for TMA. Each is one PTX instruction.

An operand that is a `Load` stands for an address: the first of the elements that the instruction takes.
Register operands are runs of a local buffer, in the order in which PTX lists the fragment's elements.
"""

from __future__ import annotations

from dataclasses import dataclass

from nautilus.ir.expr import Load
from nautilus.ir.index import Index
from nautilus.ir.node import Expr
from nautilus.ir.thread import Buffer, Instruction, TensorMap

WARPGROUP = 128  # threads

# A whole warp executes these.


@dataclass(frozen=True)
class LoadMatrices(Instruction):
    """ldmatrix: `count` (1, 2 or 4) matrices of 8 rows of 16 bytes. Lane l gives row l % 8 of matrix l // 8.

    Each lane gets 4 bytes of each. Only 16-bit elements can be `transposed`.
    """

    registers: Load
    row: Load
    count: int
    transposed: bool


@dataclass(frozen=True)
class StoreMatrices(Instruction):
    """stmatrix, the reverse of `LoadMatrices`."""

    registers: Load
    row: Load
    count: int
    transposed: bool


@dataclass(frozen=True)
class Mma(Instruction):
    """mma.sync into four sums: 16 rows, 8 columns and 32 bytes of depth. float32 is cut short to TF32."""

    accumulator: Load
    a: Load
    b: Load


# A whole warpgroup, four warps from a multiple of four, executes these.


@dataclass(frozen=True)
class MatrixLayout:
    """The constant fields of a wgmma descriptor. The hardware applies the swizzle to the address."""

    swizzle: int  # 32, 64 or 128 bytes
    leading_bytes: int  # if transposed, from one panel of `swizzle` bytes to the next; else unused
    stride_bytes: int  # from one group of 8 rows to the next
    transposed: bool  # rows run along m or n, not along k


@dataclass(frozen=True)
class Wgmma(Instruction):
    """wgmma.mma_async into n / 2 sums: 64 rows, n columns and 32 bytes of depth.

    `a` is in registers if it has no layout. It runs until a `WgmmaWait` covers it.
    """

    accumulator: Load
    a: Load
    b: Load
    n: int
    a_layout: MatrixLayout | None
    b_layout: MatrixLayout
    accumulate: Expr  # where false, the accumulator is overwritten, and need not have been written


@dataclass(frozen=True)
class WgmmaFence(Instruction):
    """wgmma.fence: orders ordinary accesses to `registers` before the multiplications that follow."""

    registers: tuple[Buffer, ...]


@dataclass(frozen=True)
class WgmmaCommit(Instruction):
    """wgmma.commit_group."""


@dataclass(frozen=True)
class WgmmaWait(Instruction):
    """wgmma.wait_group. The CUDA compiler must not move an access to `registers` across it."""

    pending: int
    registers: tuple[Buffer, ...]


@dataclass(frozen=True)
class ProxyFence(Instruction):
    """fence.proxy.async: puts this thread's uses of shared memory before those of wgmma and bulk copies."""


# An mbarrier is an int64 in shared memory.


@dataclass(frozen=True)
class MbarrierInit(Instruction):
    """mbarrier.init, and the fence that shows it to TMA."""

    signal: Load
    arrivals: int


@dataclass(frozen=True)
class MbarrierExpect(Instruction):
    """mbarrier.arrive.expect_tx: one arrival, and the phase also awaits `nbytes` from TMA."""

    signal: Load
    nbytes: int


@dataclass(frozen=True)
class MbarrierArrive(Instruction):
    """A whole warp executes this: it synchronises, and then arrives once."""

    signal: Load


@dataclass(frozen=True)
class MbarrierWait(Instruction):
    """Waits until the phase of this parity has completed. On a fresh mbarrier, parity 1 passes at once."""

    signal: Load
    parity: Index


# One thread executes these, for the whole block.


@dataclass(frozen=True)
class TmaLoad(Instruction):
    """cp.async.bulk.tensor: the box at `corner`, outermost axis first, with zeros outside the tensor."""

    target: Load
    tensor_map: TensorMap
    corner: tuple[Index, ...]
    signal: Load


@dataclass(frozen=True)
class TmaStore(Instruction):
    """The reverse, leaving out what is outside the tensor. It is committed as a group of its own."""

    source: Load
    tensor_map: TensorMap
    corner: tuple[Index, ...]


@dataclass(frozen=True)
class TmaWait(Instruction):
    """Waits until all of this thread's `TmaStore`s have read their shared memory."""
