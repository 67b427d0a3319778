"""Where a block's data is in one iteration of its loops: in global memory, shared memory and registers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nautilus.analysis.pictures.mapping import Owner, Statement, only, statements
from nautilus.analysis.pictures.plane import Mark, Picture, Plane, marked
from nautilus.analysis.pictures.reach import Reach
from nautilus.analysis.sampling import Integers, evaluate
from nautilus.ir import expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Var, flatten
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import Assign, Multiply, Tile, TileKernel

# A window on a tensor is so many times the part that is read: wider along a side where that part moves.
_WINDOW_STILL, _WINDOW_MOVING, _LEAST_WINDOW = 2, 8, 16


@dataclass(frozen=True, eq=False)
class Scene:
    """A statement that computes, and the loops by which one can step through it."""

    statement: Statement
    loops: tuple[Var, ...]
    everything: Sequence[Statement]  # in the launch


@dataclass(frozen=True)
class Holding:
    """A tensor or tile. What the block uses now is BLOCK, the owner's part CHOSEN, and prefetches AHEAD."""

    scope: str
    is_result: bool
    region: str  # the box around what is used now; empty if that is nothing
    from_data: bool
    picture: Picture
    ring: tuple[int | None, ...] = ()  # the iteration in each stage of a pipelined tile; None if it is free
    stage_in_use: int = 0


@dataclass(frozen=True, eq=False)
class _Use:
    statement: Statement
    access: Load
    reach: Reach


def scenes(kernel: TileKernel) -> list[Scene]:
    """One for each reduction, or else for the statement that writes the result."""
    everything = statements(kernel)
    chosen = [statement for statement in everything if _reduces(statement.assign)] or everything[-1:]
    return [Scene(statement, _stepped_loops(statement), everything) for statement in chosen]


def snapshot(
    scene: Scene, owner: Owner, iteration: Sequence[int], axis_names: Mapping[str, Sequence[str]]
) -> list[Holding]:
    """What the statement reads, each after what that was made from, and last what it writes."""
    main, now = scene.statement, dict(zip(scene.loops, iteration, strict=True))
    everything = scene.everything
    uses: dict[object, list[_Use]] = {}
    for use in _uses(main, everything, set()):
        uses.setdefault(use.access.source, []).append(use)
    result = _Use(main, main.assign.target, main.reach(main.assign.target))
    fillers = {each.assign.target.source: each for each in everything if each.pipeline}

    holdings = []
    for group in [*uses.values(), [result]]:
        source = group[0].access.source
        assert isinstance(source, Tensor | Tile)
        if 0 in source.shape:
            continue
        marks = _marks(group, scene, owner, now)
        names = [axis.name for axis in source.axes] if isinstance(source, Tile) else axis_names[source.name]
        plane = Plane.suiting(source.name, names, group[0].reach, [*main.kernel.blocks, *scene.loops])
        used = marks[Mark.BLOCK]
        window = (
            _window(plane, used, group[0].reach, scene) if isinstance(source, Tensor) and len(used) else None
        )
        ring, stage = _ring(fillers[source], owner, now) if source in fillers else ((), 0)
        holdings.append(
            Holding(
                scope=source.scope if isinstance(source, Tile) else "global",
                is_result=group[0] is result,
                region=plane.region(used) if len(used) else "",
                from_data=any(use.reach.from_data for use in group),
                picture=marked(plane, marks, window),
                ring=ring,
                stage_in_use=stage,
            )
        )
    return holdings


def is_skipped(scene: Scene, owner: Owner, iteration: Sequence[int]) -> bool:
    """Whether the block's loops leave this iteration out, as they do a tile that is wholly masked."""
    now = dict(zip(scene.loops, iteration, strict=True))
    return not _value(scene.statement.around.condition, scene.statement, owner, now)


def _value(node: Expr, statement: Statement, owner: Owner, now: Mapping[Var, int]) -> int:
    node = expr.substitute(node, statement.around.places)
    blocks = {var: owner.block[dimension] for var, dimension in statement.kernel.blocks.items()}
    return int(evaluate(node, {**dict.fromkeys(node.vars, 0), **blocks, **now}))


def _ring(copy: Statement, owner: Owner, now: Mapping[Var, int]) -> tuple[tuple[int | None, ...], int]:
    """Threads choose a stage by the iteration. The copy engine takes them in turn, on from loop to loop."""
    pipeline, loops = copy.pipeline, copy.around.loops
    assert pipeline
    first, end = (_value(bound, copy, owner, now) for bound in (pipeline.first, pipeline.end))
    present = use = now.get(pipeline.var, 0)
    if copy.by_engine:
        use = _value(flatten(loops, (loop.extent for loop in loops)), copy, owner, now) - first
    stage = use % pipeline.stages
    held = (present + (slot - stage) % pipeline.stages for slot in range(pipeline.stages))
    return tuple(number if first <= present and number < end else None for number in held), stage


def _reduces(assign: Assign) -> bool:
    return bool(assign.combiner) or isinstance(assign, Multiply)


def _stepped_loops(statement: Statement) -> tuple[Var, ...]:
    """The loops around it, and the outermost of its own that it reduces over term by term."""
    assign = statement.assign
    moves_target = frozenset[Var]().union(*(at.vars for at in statement.reach(assign.target).subscripts))
    around = [loop for loop in statement.around.loops if loop.extent > 1]
    own = [loop for loop in assign.layout.loops if loop.extent > 1 and loop not in moves_target]
    return (*around, *own[:1]) if assign.combiner and not assign.instruction else tuple(around)


def _uses(statement: Statement, everything: Sequence[Statement], seen: set[object]) -> Iterator[_Use]:
    assign = statement.assign
    position = [each.assign for each in everything].index(assign)
    for access, guard in expr.guarded_loads(assign.value):
        if access.source not in seen:
            seen.add(access.source)
            for writer in everything[:position]:
                if writer.assign.target.source is access.source:
                    yield from _uses(writer, everything, seen)
        yield _Use(statement, access, statement.reach(access, guard))


def _marks(group: Sequence[_Use], scene: Scene, owner: Owner, now: dict[Var, int]) -> dict[Mark, Integers]:
    kernel = scene.statement.kernel
    parts: dict[Mark, list[Integers]] = {Mark.BLOCK: []}
    for use in group:
        inside = scene.loops if use.statement is scene.statement else use.statement.around.loops
        ranges = owner.block_ranges(kernel) | {loop: only(now[loop]) for loop in inside if loop in now}
        parts[Mark.BLOCK].append(use.reach.forward(ranges).elements)
        if not use.statement.by_engine:
            own = ranges | owner.thread_ranges(kernel, use.reach)
            parts.setdefault(Mark.CHOSEN, []).append(use.reach.forward(own).elements)
        if (pipeline := use.statement.pipeline) and pipeline.var in now:
            later = range(
                now[pipeline.var] + 1, min(now[pipeline.var] + pipeline.stages, pipeline.var.extent)
            )
            parts.setdefault(Mark.AHEAD, []).append(
                use.reach.forward(ranges | {pipeline.var: later}).elements
            )
    return {mark: np.concatenate(elements) for mark, elements in parts.items()}


def _window(plane: Plane, used: Integers, reach: Reach, scene: Scene) -> list[range]:
    window, moving = [], set(scene.loops) - set(scene.statement.around.turns)
    for places, side, extent in zip(
        plane.project(used), plane.sides(reach.subscripts), plane.extents, strict=True
    ):
        low, high = int(places.min()), int(places.max()) + 1
        factor = _WINDOW_STILL if side.vars.isdisjoint(moving) else _WINDOW_MOVING
        size = max((high - low) * factor, _LEAST_WINDOW)
        start = max(min(low // size * size, extent - size), 0)  # it turns like a page, so that the part moves
        window.append(range(start, min(max(start + size, high), extent)))
    return window
