"""Primitives that cut, join, order and mark a stage's loops."""

from __future__ import annotations

from collections.abc import Sequence

from nautilus.errors import ScheduleError
from nautilus.ir.access import Access
from nautilus.ir.index import linear
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.schedule.arguments import whole_number
from nautilus.schedule.loops import THREAD_UNITS, VIRTUAL_THREAD, Fuse, Loop, Split, listed
from nautilus.schedule.primitives.base import LoopRef, ThreadAxis, primitive, thread_axis
from nautilus.schedule.primitives.checks import distinct, unmarked
from nautilus.schedule.record import StageRecord, StageRef


@primitive
def split(
    stage: StageRecord,
    parent: LoopRef,
    factor: int | None = None,
    nparts: int | None = None,
    names: Sequence[str] = (),
) -> tuple[Loop, Loop]:
    """Cuts a loop in two: `factor` iterations inside, or `nparts` outside. It need not divide."""
    if (factor is None) == (nparts is None):
        raise ScheduleError("split takes either factor (the inner extent) or nparts (the outer one).")
    factor = None if factor is None else whole_number(factor, "factor")
    nparts = None if nparts is None else whole_number(nparts, "nparts")
    return _split(stage, _unclaimed(stage, parent, "split"), factor, nparts, names)


@primitive
def tile(
    stage: StageRecord, x_parent: LoopRef, y_parent: LoopRef, x_factor: int, y_factor: int
) -> tuple[Loop, Loop, Loop, Loop]:
    """Splits two loops and puts both outer parts outside: x_outer, y_outer, x_inner, y_inner."""
    x, y = distinct([_unclaimed(stage, loop, "tile") for loop in (x_parent, y_parent)])
    factors = whole_number(x_factor, "x_factor"), whole_number(y_factor, "y_factor")
    x_outer, x_inner = _split(stage, x, factors[0], None, ())
    y_outer, y_inner = _split(stage, y, factors[1], None, ())
    _reorder(stage, [x_outer, y_outer, x_inner, y_inner])
    return x_outer, y_outer, x_inner, y_inner


@primitive
def fuse(stage: StageRecord, *loops: LoopRef, name: str = "") -> Loop:
    """Joins neighbouring loops into one."""
    parts = distinct([_unclaimed(stage, loop, "fuse") for loop in loops])
    if not parts:
        raise ScheduleError("fuse needs the loops to join.")
    parts.sort(key=stage.tree.leaves.index)
    first, names = stage.tree.leaves.index(parts[0]), listed(parts)
    if stage.tree.leaves[first : first + len(parts)] != parts:
        raise ScheduleError(f"Only neighbours can be fused, which {names} are not.", "Reorder them first.")
    if len({loop.reduces for loop in parts}) > 1:
        raise ScheduleError(f"Some of {names} are reduced over and some not.", "Fuse each kind apart.")
    if len(parts) == 1:
        return parts[0]
    (fused,) = stage.new_loops([name or "_".join(loop.name for loop in parts)], parts[0].reduces)
    stage.tree.add(Fuse(tuple(parts), fused))
    return fused


@primitive
def reorder(stage: StageRecord, *loops: LoopRef) -> None:
    """Puts these loops in this order, in the positions that they held among the others."""
    _reorder(stage, distinct([stage.leaf(loop) for loop in loops]))


@primitive
def reverse(stage: StageRecord, var: LoopRef) -> Loop:
    """Runs a loop backwards, for instance so that the blocks with the most to do start first."""
    loop = _unclaimed(stage, var, "reverse")
    (backwards,) = stage.new_loops([f"{loop}_back"], loop.reduces)
    stage.tree.add(Fuse((loop,), backwards, backwards=True))
    return backwards


@primitive
def align(stage: StageRecord, var: LoopRef, multiple: int, tensor: StageRef | None = None) -> None:
    """Starts an axis early, at the last address before each row that is a multiple of so many elements.

    Vectors are then aligned in rows of any length. The address is that of the stage's own elements, or of its
    read of `tensor`. The turns before a row and after it do nothing.
    """
    loop, multiple = stage.find(var), whole_number(multiple, "multiple", 2, CHUNK_BYTES)
    formula, source = stage.written_out, stage.schedule.tensor(tensor or stage)
    if not loop.axis or stage.rolls or not formula.is_pure:
        raise ScheduleError(
            f"align takes an axis of a map or a reduction, which {loop} of {stage.name} is not."
        )
    accesses = [x for x in (stage.element, *formula.loads) if x.source is source]
    starts = (Access.of(x).address - loop.axis for x in accesses)
    start = next((x for x in starts if loop.axis not in x.vars and not x.children), None)
    if start is None or any(x is not loop and x.axis in start.vars for x in stage.leads):
        raise ScheduleError(f"{loop} of {stage.name} does not walk through {source.name} element by element.")
    stage.leads[loop] = (
        linear(((atom, weight % multiple) for atom, weight in start.terms), start.offset) % multiple
    )


@primitive
def bind(stage: StageRecord, ivar: LoopRef, thread_ivar: ThreadAxis | str) -> None:
    """Gives each iteration to another block or thread. A reduction may be bound to threads."""
    loop = unmarked(stage, ivar)
    unit = (thread_ivar if isinstance(thread_ivar, ThreadAxis) else thread_axis(thread_ivar)).unit
    if loop.reduces and unit not in THREAD_UNITS:
        remedy = f"Use rfactor on {loop} first, which keeps one partial result for each of its values."
        raise ScheduleError(f"{loop} is reduced over, so it cannot be bound to {unit}.", remedy)
    for other in stage.tree.leaves:
        if other.unit == unit != VIRTUAL_THREAD:
            remedy = f"Use another dimension, or fuse {other} and {loop} before binding."
            raise ScheduleError(f"{other} is already bound to {unit}.", remedy)
    loop.unit = unit


@primitive
def unroll(stage: StageRecord, var: LoopRef) -> None:
    """Has the CUDA compiler write out every iteration."""
    unmarked(stage, var).mode = "unroll"


@primitive
def vectorize(stage: StageRecord, var: LoopRef) -> None:
    """Makes one wide access of the innermost loop's, wherever they are contiguous and aligned."""
    unmarked(stage, var).mode = "vectorize"


def _split(
    stage: StageRecord, loop: Loop, factor: int | None, nparts: int | None, names: Sequence[str]
) -> tuple[Loop, Loop]:
    if not isinstance(names, list | tuple) or len(names) not in (0, 2):
        raise ScheduleError('names takes two names, such as ["i_block", "i_tile"].')
    outer, inner = stage.new_loops(names or [f"{loop}_outer", f"{loop}_inner"], loop.reduces)
    stage.tree.add(Split(loop, outer, inner, factor, nparts))
    return outer, inner


def _reorder(stage: StageRecord, loops: list[Loop]) -> None:
    incoming = iter(loops)
    stage.tree.leaves = [next(incoming) if loop in loops else loop for loop in stage.tree.leaves]


def _unclaimed(stage: StageRecord, reference: LoopRef, action: str) -> Loop:
    loop = unmarked(stage, reference)
    if claim := stage.claim_on(loop):
        raise ScheduleError(claim, f"First {action}, then compute_at.")
    return loop
