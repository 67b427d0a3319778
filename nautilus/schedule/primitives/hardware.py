"""Primitives that give a stage's work to parts of the GPU."""

from __future__ import annotations

from collections.abc import Sequence

from nautilus.errors import ScheduleError
from nautilus.schedule.arguments import one_of, whole_number, yes_or_no
from nautilus.schedule.primitives.base import LoopRef, primitive
from nautilus.schedule.primitives.checks import reduction_of, require_shared, unmarked
from nautilus.schedule.record import Cooperation, Promoting, StageRecord
from nautilus.target.matrix_units import MATRIX_UNITS

MAX_PIPELINE_STAGES = 16


@primitive
def pipeline(stage: StageRecord, var: LoopRef, stages: int = 2, producer: bool = False) -> None:
    """Keeps `stages` copies of the shared tiles that are loaded at this loop, and loads ahead.

    With `producer`, a further warp starts the bulk copies, and the others only compute.
    """
    count, loop = whole_number(stages, "stages", 2, MAX_PIPELINE_STAGES), unmarked(stage, var)
    loop.pipeline_stages, loop.has_producer = count, yes_or_no(producer, "producer")


@primitive
def cooperate(
    stage: StageRecord, first: LoopRef | None = None, threads: int | None = None, width: int | None = None
) -> None:
    """Leaves the loops from `first` inward (by default all) to the compiler to share out among threads.

    Neighbouring threads get neighbouring addresses, at most `width` elements each at a time. A shared
    stage whose loops were left alone does this anyway. `threads` sets the size of the block.
    """
    stage.cooperation = Cooperation(
        None if first is None else unmarked(stage, first),
        None if threads is None else whole_number(threads, "threads"),
        None if width is None else whole_number(width, "width", most=16),
    )


@primitive
def tensorize(
    stage: StageRecord,
    first: LoopRef | None = None,
    instruction: str = "mma",
    warps: Sequence[int] = (2, 2),
    tf32: bool = False,
) -> None:
    """Gives the loops from `first` inward (by default all) to the tensor cores, as "mma" or "wgmma".

    The stage must sum products of two tiles into registers. `warps` says how many share the rows and the
    columns, and with a third number the terms. float32 operands are rounded to TF32, which `tf32` must allow.
    """
    if not isinstance(warps, list | tuple) or len(warps) not in (2, 3):
        raise ScheduleError(
            "warps takes two numbers, for the rows and the columns, such as [4, 1], or three."
        )
    down, across, deep, *_ = (whole_number(count, "A number of warps", most=32) for count in (*warps, 1))
    loop = None if first is None else unmarked(stage, first)
    unit = one_of(instruction, MATRIX_UNITS, "matrix instruction")
    stage.cooperation = Cooperation(
        loop, 32 * down * across * deep, None, unit, (down, across, deep), yes_or_no(tf32, "tf32")
    )


@primitive
def promote(stage: StageRecord, var: LoopRef | None = None) -> None:
    """Has the tensor cores start from zero in each turn of this loop, and adds their sum to the total.

    By default that is the innermost loop outside the instruction. Factors that are the same for a whole turn,
    such as a block's scale, are applied to its sum.
    """
    reduction_of(stage)
    loop = None if var is None else stage.leaf(var)
    if loop and not loop.reduces:
        raise ScheduleError(f"{stage.name} does not reduce over {loop}.", "Name a loop of its reduction.")
    stage.promotion = Promoting(loop)


@primitive
def bulk_copy(stage: StageRecord, first: LoopRef | None = None) -> None:
    """Gives the loops from `first` inward (by default all) to Hopper's copy engine, TMA.

    The stage must copy a box of a tensor to shared memory, or back.
    """
    stage.cooperation = Cooperation(None if first is None else unmarked(stage, first), instruction="tma")


@primitive
def persist(stage: StageRecord, blocks: int) -> None:
    """Launches at most `blocks` blocks, which work through the iterations bound to blockIdx.x."""
    stage.persistent_blocks = whole_number(blocks, "blocks")


@primitive
def approximate(stage: StageRecord) -> None:
    """Lets the launch use the hardware's quick exponential and reciprocal on float32."""
    stage.approximates = True


@primitive
def min_blocks(stage: StageRecord, count: int) -> None:
    """Has the CUDA compiler use few enough registers for `count` blocks to share a multiprocessor."""
    stage.resident_blocks = whole_number(count, "count", most=32)


def double_buffer(stage: StageRecord) -> None:
    """Pipelines the loop at which this shared stage is computed, in two stages."""
    require_shared(stage, "double-buffered")
    if not stage.host:
        raise ScheduleError(f"{stage.name} is not computed at any loop yet.", "Apply compute_at first.")
    host, loop = stage.host
    if loop.pipeline_stages == 1:
        pipeline(host, loop, stages=2)


def set_store_predicate(stage: StageRecord, predicate: object) -> None:
    """Accepts what happens anyway: of the threads that share a reduction, the first stores it."""
    if predicate not in [(loop.unit, 0) for loop in stage.tree.leaves if loop.reduces and loop.unit]:
        cause = "A store predicate must be axis.var.equal(0), for a thread axis that shares the reduction."
        raise ScheduleError(cause, "Leave it out: each element is stored once in any case.")
