"""Moves that change one number of the schedule: a tile's side, a count of threads, a pipeline's depth."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from nautilus.advise.situation import Launch, Move
from nautilus.schedule import Stage
from nautilus.schedule.loops import BLOCK_UNITS, THREAD_UNITS, Loop, Split

# For each kind of number: why more could help, and why less could.
_REASONS = {
    "threads": (
        "Larger blocks share more of what they read, and fewer of them have to start.",
        "Smaller blocks fit a multiprocessor in greater number, and spread more evenly over the GPU.",
    ),
    "lanes": (
        "More threads on a row have more of its reads under way at once.",
        "Fewer threads on a row have fewer parts to combine, and each does more between two exchanges.",
    ),
    "tile": (
        "In a larger tile, each element that is loaded serves more results.",
        "Smaller tiles make more blocks, which need less room and spread more evenly over the GPU.",
    ),
    "terms": (
        "Longer steps mean fewer barriers and fewer waits for memory.",
        "Shorter steps need less shared memory and fewer registers, so more blocks run at once.",
    ),
    "own": (
        "With more to do at once, a thread uses each value more often and waits less.",
        "With less to do at once, a thread needs fewer registers, so more warps run together.",
    ),
    "stages": (
        "With more tiles on their way, a slow one no longer stops the arithmetic.",
        "Fewer tiles take less shared memory, so more blocks run at once.",
    ),
}


def resize(launch: Launch) -> Iterator[Move]:
    # Stages that share threads, or a vector, must change together.
    groups = defaultdict[tuple[object, int], dict[int, tuple[str, Stage, Loop]]](dict)
    for position, entry in launch.steps("split", "tile"):
        stage = launch.now.schedule[entry.subject]
        inner = dict(
            zip(("factor", "x_factor", "y_factor"), (entry.loops[1], *entry.loops[1::2]), strict=False)
        )
        # A split that rfactor or reshape has since made an axis of is no longer among these.
        parts = {x.inner.name: x.inner for x in stage.tree.relations if isinstance(x, Split)}
        for argument in (name for name in inner if entry.given.get(name)):
            if loop := parts.get(inner[argument]):
                shared = loop.unit or (loop.mode == "vectorize" and loop.mode) or loop
                groups[shared, entry.given[argument]][position] = argument, stage, loop
    for (_, old), members in groups.items():
        _, stage, loop = next(iter(members.values()))
        # A promoted sum is accurate because its steps are short.
        for new in (old // 2,) if loop.reduces and launch.has("promote") else (old * 2, old // 2):
            changes = {position: {argument: new} for position, (argument, _, _) in members.items()}
            for extra in _with_warps(launch, stage, new / old):
                yield from _move(
                    launch, _kind(stage, loop), f"{loop} of {stage.name}", old, new, changes | extra
                )
    for position, entry in launch.steps("pipeline"):
        old = entry.given.get("stages", 2)
        for new in (old + 1, old - 1):
            yield from _move(launch, "stages", "the pipeline's depth", old, new, {position: {"stages": new}})
    for position, entry in launch.steps("cooperate"):
        old = entry.given.get("threads") or 0
        for new in (old * 2, old // 2):
            yield from _move(launch, "threads", "the block's threads", old, new, {position: {"threads": new}})


def _move(
    launch: Launch, kind: str, what: str, old: int, new: int, changes: dict[int, dict[str, Any]]
) -> Iterator[Move]:
    if new >= 1:
        title = f"{'Raise' if new > old else 'Lower'} {what} from {old} to {new}"
        counts = launch.estimate.counts
        is_cramped = counts.spilled_bytes or launch.estimate.waves < 1
        stake = launch.estimate.time_us / (3 if (new < old) == bool(is_cramped) else 5)
        why = _REASONS[kind][new < old]
        yield Move(f"resize {what} in {launch.root.name}", title, why, launch.now.setting(changes), stake)


def _with_warps(launch: Launch, stage: Stage, ratio: float) -> Iterator[dict[int, dict[str, Any]]]:
    """A block's tile on tensor cores changes with the same warps, or with as many more down its rows."""
    yield {}
    warps = {position: entry.given.get("warps", (2, 2)) for position, entry in launch.steps("tensorize")}
    if warps and stage is launch.root:
        yield {n: {"warps": [int(down * ratio), *rest]} for n, (down, *rest) in warps.items()}


def _kind(stage: Stage, loop: Loop) -> str:
    split = next(x for x in stage.tree.relations if isinstance(x, Split) and x.inner is loop)
    if loop.unit in THREAD_UNITS:
        return "lanes" if loop.reduces else "threads"
    if loop.reduces and loop.mode != "vectorize" and stage.guests():
        return "terms"
    is_block = split.outer.unit in BLOCK_UNITS or stage.cooperation or loop not in stage.tree.leaves
    return "tile" if is_block and not loop.reduces else "own"
