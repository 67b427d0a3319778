"""Split: blocks take parts of a reduction, and a later launch merges what they found.

total_partial[part, i] = sum(f(i, part * span + j) for j in range(span))
total[i] = sum(total_partial[part, i] for part)
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from nautilus.auto.tactics.epilogue import store_beside
from nautilus.auto.tactics.grid import Tiling, bind_blocks
from nautilus.auto.tactics.loops import accumulator_of, cut, gather
from nautilus.graph.patterns.chains import Chain
from nautilus.ir.index import Var
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.primitives.base import LoopRef

Finisher = Callable[[Schedule, Collection[str]], None]  # schedules these stages as the rules guess best
_MERGING_THREADS = 128


def take_parts(stage: Stage, loop: LoopRef, span: int, **options: int) -> Stage:
    """`rfactor`, for parts of `span` steps of the loop."""
    part = cut(stage, loop, "part", rest=span)["part"]
    return stage.schedule[stage.schedule.rfactor(stage, part, **options)]


def take_tiles(stage: Stage, tilings: Sequence[Tiling]) -> Stage:
    """A part is one tile of each of these, at one value of the reduction's other axes."""
    others = [loop for loop in stage.reduce_axis if not any(loop.axis in axes for axes, _ in tilings)]
    tiles = [cut(stage, gather(stage, axes), "part", rest=span)["part"] for axes, span in tilings]
    return stage.schedule[stage.schedule.rfactor(stage, gather(stage, others + tiles, "part"))]


def split_chain(schedule: Schedule, chain: Chain, span: int, tile: int | None = None) -> dict[str, Stage]:
    """The stages that take the parts, by the name of the reduction that merges them.

    If data sets the length, they take one `tile` each in turn.
    """
    members = {member.name: member for member in chain.reductions}
    if not chain.waits:
        return {x: take_parts(schedule[x], own.formula.reduce_axes[0], span) for x, own in members.items()}
    (extreme,) = set(chain.waits.values())
    names = [extreme, *sorted(chain.waits, key=lambda name: schedule[name].place)]
    beside = [name for name in members if name not in names]
    options: dict[str, Any] = {"beside": beside, "run": tile if chain.has_length_from_data else None}
    parts = schedule.rfactor_dependent(extreme, span, **{name: x for name, x in options.items() if x})
    made = dict(zip(names + beside, parts, strict=True))
    return {name: schedule[made[name]] for name in members}


def merge_by_rows(root: Stage, chain: Chain, to_root: Mapping[Var, Var]) -> None:
    """One launch merges all the parts of a split chain. `to_root` has the host's axes as the root's.

    for row:                    blockIdx.x
        top = max(top_part[part, row] for part);  total = ...;  O[d] = ...
    """
    schedule, columns = root.schedule, [root.find(to_root[axis]) for axis in chain.columns]
    merging = [accumulator_of(schedule[member.name], root) for member in chain.reductions]
    grid = bind_blocks(root, [loop for loop in root.axis if loop not in columns], columns)
    for stage in merging:
        stage.compute_at(root, grid.block)
        stage.cooperate()
    for member in chain.stored:
        axes = {own: to_root.get(theirs, theirs) for own, theirs in member.to_root.items()}
        store_beside(schedule[member.name], root, grid.block, axes)
    root.cooperate(threads=_MERGING_THREADS)
