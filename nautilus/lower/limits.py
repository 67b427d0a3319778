"""Refuses a launch that the GPU, or the CUDA compiler, could not take."""

from nautilus.errors import LimitError
from nautilus.ir import thread
from nautilus.ir.thread import Block, Declare, For, Launch
from nautilus.ir.tile import TileKernel
from nautilus.target import Target

MAX_UNROLLED_STATEMENTS = 32_768
MAX_LOCAL_BYTES = 65_536  # a thread


def check_shape(kernel: TileKernel, target: Target) -> None:
    name, line = kernel.output.name, kernel.origin.line
    if kernel.threads > target.max_threads_per_block:
        shape = " × ".join(str(extent) for extent in kernel.block if extent > 1)
        cause = f"{name} has too many threads in a block ({shape}); {target.name} allows"
        remedy = "Split the bound loop, and bind only its inner part to threads."
        raise LimitError(f"{cause} {target.max_threads_per_block}.", remedy, line)
    for unit, extents, limits in (
        ("threadIdx", kernel.block, target.max_block),
        ("blockIdx", kernel.grid, target.max_grid),
    ):
        for dimension, extent, limit in zip("xyz", extents, limits, strict=True):
            if extent > limit:
                cause = f"{name} binds {extent:,} iterations to {unit}.{dimension}; {target.name} allows {limit:,}."
                raise LimitError(
                    cause, f"Split the loop, or use {unit}.x, which has the highest limit.", line
                )


def check_resources(launch: Launch, target: Target, line: int | None) -> None:
    if launch.shared_bytes > target.max_shared_per_block:
        tiles = ", ".join(f"{buffer.name} {buffer.nbytes:,}" for buffer in launch.shared)
        cause = (
            f"{launch.name} needs too much shared memory: {launch.shared_bytes:,} bytes a block ({tiles});"
        )
        remedy = "Use smaller tiles or fewer pipeline stages, or compute_at a loop further in."
        raise LimitError(f"{cause} {target.name} allows {target.max_shared_per_block:,}.", remedy, line)
    for statement in thread.statements(launch.body):
        if isinstance(statement, Declare) and statement.buffer.nbytes > MAX_LOCAL_BYTES:
            buffer = statement.buffer
            cause = f"Each thread would hold {buffer.nbytes:,} bytes of {buffer.name}; the limit is {MAX_LOCAL_BYTES:,}."
            remedy = (
                "Give a thread fewer elements: bind more loops, or move the reduction's loops further in."
            )
            raise LimitError(cause, remedy, line)
    if (size := unrolled_size(launch.body)) > MAX_UNROLLED_STATEMENTS:
        cause = (
            f"Unrolling {launch.name} gives {size:,} statements; the limit is {MAX_UNROLLED_STATEMENTS:,}."
        )
        raise LimitError(cause, "Split the loop, and unroll only its inner part.", line)


def unrolled_size(block: Block) -> int:
    total = 0
    for statement in block:
        copies = statement.var.extent if isinstance(statement, For) and statement.unroll else 1
        total += copies * max(sum(map(unrolled_size, thread.blocks_of(statement))), 1)
    return total
