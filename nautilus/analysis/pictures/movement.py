"""Where a block's data is in one iteration of its loops: in global memory, shared memory and registers."""

from __future__ import annotations

from collections import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nautilus.analysis.pictures.flow import Flow, Statement, bounds_of, flow_of
from nautilus.analysis.pictures.mapping import Mapping, Owner, only
from nautilus.analysis.pictures.plane import Mark, Picture, Plane, marked, region
from nautilus.analysis.pictures.reach import Reach, distinct
from nautilus.analysis.pictures.zoom import Zoom, trace
from nautilus.analysis.sampling import Integers, depends_on_data, evaluate
from nautilus.ir import expr
from nautilus.ir.expr import TRUE, Load
from nautilus.ir.index import Var, flatten
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import Tile, TileKernel, is_shared

# A window on a tensor is so many times the part that is read: wider along a side where that part moves.
_WINDOW_STILL, _WINDOW_MOVING, _LEAST_WINDOW = 2, 8, 16


@dataclass(frozen=True, eq=False)
class Scene:
    """A statement that computes, and the loops by which one can step through it."""

    statement: Statement
    loops: tuple[Var, ...]


@dataclass(frozen=True)
class Holding:
    """A tensor or tile. What the block uses now is BLOCK, the owner's part CHOSEN, and prefetches AHEAD."""

    source: Tensor | Tile
    is_result: bool
    region: str  # the box around what is used now; empty if that is nothing
    content: str  # for a tile, the same as a part of a tensor: A[0…31, 21] for A_local[0…31]
    from_data: bool
    picture: Picture  # of registers that are filled anew in each step, on the tile that they are filled from
    ring: tuple[int | None, ...] = ()  # the iteration in each stage of a pipelined tile; None if it is free
    stage_in_use: int = 0

    @property
    def scope(self) -> str:
        return self.source.scope if isinstance(self.source, Tile) else "global"


@dataclass(frozen=True, eq=False)
class _Use:
    statement: Statement
    access: Load
    guard: Expr = TRUE

    @cached_property
    def reach(self) -> Reach:
        return flow_of(self.statement.kernel).reach(self.statement, self.access, self.guard)

    def by_block(self, ranges: dict[Var, range]) -> Integers:
        """Threads that read the same would count many times over, so they are left out where they can be."""
        by_threads = not ranges.keys().isdisjoint(self.statement.assign.layout.loops)
        reach = flow_of(self.statement.kernel).reach(self.statement, self.access, self.guard, by_threads)
        return reach.forward(ranges).elements


def scenes(kernel: TileKernel) -> list[Scene]:
    """One for each reduction and recurrence, or else for the statement that writes the result."""
    flow = flow_of(kernel)
    chosen = [x for x in flow.statements if x.reduces or x.state] or [flow.maker(flow.kernel.output)]
    return [Scene(statement, _stepped_loops(flow, statement)) for statement in chosen]


def first_visit(scene: Scene, mapping: Mapping, view: Zoom) -> list[int]:
    """The first iteration in which the scene's statement works for that element of the result."""
    statement, flow = scene.statement, flow_of(scene.statement.kernel)
    later = flow.statements[flow.statements.index(statement) + 1 :]
    points = trace(mapping, view, later.__contains__).points
    point = statement.assign.point
    reach = flow.written(statement, point.matters if point else TRUE, by_threads=False)
    start = {var: at[:1] for var, at in points.get(statement, {}).items()}
    visits = reach.given(view.tile).forward({}, start).values
    first = {var: int(at[0]) for var, at in visits.items() if len(at)} | view.tile
    return [first.get(loop, 0) for loop in scene.loops]


def snapshot(
    scene: Scene, owner: Owner, iteration: Sequence[int], axis_names: abc.Mapping[str, Sequence[str]]
) -> list[Holding]:
    """What the statement reads, each after what that was made from, and last what it writes."""
    main, now = scene.statement, dict(zip(scene.loops, iteration, strict=True))
    flow, block = flow_of(main.kernel), owner.block_values(main.kernel)
    uses: dict[object, list[_Use]] = {}
    for use in _uses(flow, main, set()):
        uses.setdefault(use.access.source, []).append(use)
    result = _Use(main, main.assign.target)
    fillers = {each.assign.target.source: each for each in flow.statements if each.pipeline}

    holdings = []
    for group in [*uses.values(), [result]]:
        source = group[0].access.source
        assert isinstance(source, Tensor | Tile)
        if 0 in source.shape:
            continue
        marks, depth = _marks(group, scene, owner, now), len(flow.loops_of(source))
        if filling := _refilling(flow, source, scene):
            picture = _picture(filling, _marks([filling], scene, owner, now), scene, axis_names)
        else:
            picture = _picture(group[0], marks, scene, axis_names)
        ring, stage = _ring(fillers[source], owner, now) if source in fillers else ((), 0)
        holdings.append(
            Holding(
                source=source,
                is_result=group[0] is result,
                region=region(source.name, marks[Mark.BLOCK][:, depth:]),
                content=_content(flow, source, distinct(marks[Mark.BLOCK]), block),
                from_data=any(use.reach.from_data for use in group),
                picture=picture,
                ring=ring,
                stage_in_use=stage,
            )
        )
    return holdings


def terms(scene: Scene, owner: Owner, iteration: Sequence[int]) -> dict[Var, Integers]:
    """The values of each axis of its reduction that the block takes in this iteration; empty for none."""
    statement = scene.statement
    if not (point := statement.assign.point):
        return {}
    now = owner.block_values(statement.kernel) | dict(zip(scene.loops, iteration, strict=True))
    reach = statement.reach(tuple(point.term.values()), tuple(axis.extent for axis in point.term)).given(now)
    landing = reach.forward({})
    taken = {axis: np.unique(at) for axis, at in zip(point.term, landing.elements.T, strict=True) if len(at)}
    return taken if landing.complete else {axis: np.arange(at[0], at[-1] + 1) for axis, at in taken.items()}


def is_skipped(scene: Scene, owner: Owner, iteration: Sequence[int]) -> bool:
    """Whether the block's loops leave this iteration out, as they do a tile that is wholly masked.

    A bound from data is taken to leave it in.
    """
    known = (x for x in expr.conjuncts(scene.statement.around.condition) if not depends_on_data(x))
    now = dict(zip(scene.loops, iteration, strict=True))
    return not _value(expr.all_of(known), scene.statement, owner, now)


def _value(node: Expr, statement: Statement, owner: Owner, now: abc.Mapping[Var, int]) -> int:
    node = expr.substitute(node, statement.around.places)
    blocks = owner.block_values(statement.kernel)
    return int(evaluate(node, {**dict.fromkeys(node.vars, 0), **blocks, **now}))


def _ring(copy: Statement, owner: Owner, now: abc.Mapping[Var, int]) -> tuple[tuple[int | None, ...], int]:
    """Threads choose a stage by the iteration. The copy engine takes them in turn, on from loop to loop."""
    pipeline, loops = copy.pipeline, copy.around.loops
    assert pipeline
    written = list(zip(bounds_of(pipeline), (0, pipeline.var.extent), strict=True))

    def bounds(at: abc.Mapping[Var, int]) -> list[int]:
        return [widest if depends_on_data(x) else _value(x, copy, owner, at) for x, widest in written]

    first, end = bounds(now)
    present = use = now.get(pipeline.var, 0)
    if copy.by_engine and len(loops) == 2:  # earlier runs of the loop may have been of other lengths
        earlier = (range(*bounds({**now, loops[0]: x})) for x in range(now.get(loops[0], 0)))
        use = sum(map(len, earlier)) + present - first
    elif copy.by_engine:
        use = _value(flatten(loops, (loop.extent for loop in loops)), copy, owner, now) - first
    stage = use % pipeline.stages
    held = (present + (slot - stage) % pipeline.stages for slot in range(pipeline.stages))
    return tuple(number if first <= present and number < end else None for number in held), stage


def _stepped_loops(flow: Flow, statement: Statement) -> tuple[Var, ...]:
    """The loops around it, and the outermost of its own that it reduces over term by term."""
    assign = statement.assign
    moves_target = flow.reach(statement, assign.target).unreduced().vars
    around = [loop for loop in statement.around.loops if loop.extent > 1]
    own = [loop for loop in assign.layout.loops if loop.extent > 1 and loop not in moves_target]
    return (*around, *own[:1]) if assign.combiner and not assign.instruction else tuple(around)


def _uses(flow: Flow, statement: Statement, seen: set[object]) -> Iterator[_Use]:
    earlier = flow.statements[: flow.statements.index(statement)]
    for access, guard in statement.reads:
        if access.source not in seen:
            seen.add(access.source)
            for writer in earlier:
                if writer.assign.target.source is access.source:
                    yield from _uses(flow, writer, seen)
        yield _Use(statement, access, guard)


def _refilling(flow: Flow, source: Tensor | Tile, scene: Scene) -> _Use | None:
    """The read by which registers get other elements in every step."""
    if not (isinstance(source, Tile) and source.scope == "local" and scene.loops):
        return None
    maker = flow.maker(source)
    if scene.loops[-1] not in flow.loops_of(source) or not (maker.copied and is_shared(maker.copied)):
        return None
    return _Use(maker, maker.copied)


def _picture(
    use: _Use, marks: dict[Mark, Integers], scene: Scene, axis_names: abc.Mapping[str, Sequence[str]]
) -> Picture:
    source = use.access.source
    assert isinstance(source, Tensor | Tile)
    depth = len(use.reach.shape) - len(source.shape)
    marks = {mark: elements[:, depth:] for mark, elements in marks.items()}
    reach = replace(use.reach, subscripts=use.reach.subscripts[depth:], shape=source.shape)
    names = [axis.name for axis in source.axes] if isinstance(source, Tile) else axis_names[source.name]
    plane = Plane.suiting(source.name, names, reach, [*scene.statement.kernel.blocks, *scene.loops])
    used = marks[Mark.BLOCK]
    window = _window(plane, used, reach, scene) if isinstance(source, Tensor) and len(used) else None
    return marked(plane, marks, window)


def _content(flow: Flow, source: object, elements: Integers, block: abc.Mapping[Var, int]) -> str:
    """Those elements of a tile as a part of the tensor that they were copied from, or are computed for."""
    if not isinstance(source, Tile):
        return ""
    maker = flow.copies(flow.maker(source))[-1]
    way = flow.trace(source, elements, block, lambda statement: statement.copied)
    if (read := maker.copied) and read.source in way.demands:
        return region(read.source.name, way.demands[read.source].elements)
    if not maker.assign.point or maker not in way.points:
        return ""
    reach = maker.points(by_threads=False).given(block).unreduced()
    return region(maker.assign.origin.stage, reach.forward({}, way.points[maker]).elements)


def _marks(group: Sequence[_Use], scene: Scene, owner: Owner, now: dict[Var, int]) -> dict[Mark, Integers]:
    kernel = scene.statement.kernel
    parts: dict[Mark, list[Integers]] = {Mark.BLOCK: []}
    for use in group:
        inside = scene.loops if use.statement is scene.statement else use.statement.around.loops
        fixed = owner.block_values(kernel) | {loop: now[loop] for loop in inside if loop in now}
        ranges = {var: only(at) for var, at in fixed.items()}
        parts[Mark.BLOCK].append(use.by_block(ranges))
        if not use.statement.by_engine:
            own = ranges | owner.thread_ranges(kernel, use.reach)
            parts.setdefault(Mark.CHOSEN, []).append(use.reach.forward(own).elements)
        if (pipeline := use.statement.pipeline) and pipeline.var in now:
            later = range(
                now[pipeline.var] + 1, min(now[pipeline.var] + pipeline.stages, pipeline.var.extent)
            )
            parts.setdefault(Mark.AHEAD, []).append(use.by_block(ranges | {pipeline.var: later}))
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
