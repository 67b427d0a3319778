"""How elements flow through one block's program, from the tensors that it reads to those that it writes.

A tile holds other elements in each iteration of the loops around it. So here an element of a tile has those
iterations as its first coordinates: A_shared[k_outer, i, k]. Where data says which element a scatter writes,
the coordinates are those of its updates.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise, takewhile

import numpy as np

from nautilus.analysis.pictures.reach import MOST_POINTS, Reach, distinct
from nautilus.analysis.sampling import Integers, depends_on_data
from nautilus.ir import expr
from nautilus.ir.expr import TRUE, Load, Op, as_index
from nautilus.ir.index import Index, Var, index
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import (
    Assign,
    Body,
    Multiply,
    Pipeline,
    Serial,
    Tile,
    TileKernel,
    is_bulk_load,
    is_bulk_store,
)

_MOST_STEPS = MOST_POINTS // 8  # of a recurrence, that are followed back


def bounds_of(loop: Serial) -> list[Expr]:
    """Its first and its end, with the data that they read written out."""
    return [expr.substitute(bound, dict(loop.given)) for bound in (loop.first, loop.end)]


@dataclass(frozen=True, eq=False)
class Surroundings:
    """The loops around a statement. One that goes in strides is counted in turns, from 0."""

    loops: tuple[Var, ...] = ()  # outermost first
    turns: tuple[Var, ...] = ()  # those of them by which a persistent block goes from tile to tile
    places: Mapping[Var, Index] = field(default_factory=dict)  # of the loops that go in strides
    condition: Expr = TRUE  # false outside the bounds of a loop

    def inside(self, loop: Serial) -> Surroundings:
        first, end = (as_index(expr.substitute(bound, self.places)) for bound in bounds_of(loop))
        if loop.step == 1:
            condition = expr.all_of([self.condition, expr.at_most(first, loop.var), expr.less(loop.var, end)])
            return replace(self, loops=(*self.loops, loop.var), condition=condition)
        turn = Var(f"{loop.var.name}_turn", -(-loop.var.extent // loop.step))
        place = first + turn * loop.step
        condition = expr.all_of([self.condition, expr.less(place, end)])
        return Surroundings(
            (*self.loops, turn), (*self.turns, turn), {**self.places, loop.var: loop.at(place)}, condition
        )


@dataclass(frozen=True, eq=False)
class Statement:
    """A statement of Tile IR, with what stands around it."""

    kernel: TileKernel
    assign: Assign
    around: Surroundings
    pipeline: Pipeline | None = None  # in which it is one of the copies that run ahead
    state: object = None  # of a recurrence: the tile that takes its values from step to step

    @property
    def by_engine(self) -> bool:
        """No thread takes part, so its layout says nothing."""
        return is_bulk_load(self.assign) or is_bulk_store(self.assign)

    @property
    def reduces(self) -> bool:
        """Whether it takes the terms of a reduction."""
        assign = self.assign
        accumulates = assign.point and assign.combiner and isinstance(assign.target.source, Tile)
        return bool(accumulates) or isinstance(assign, Multiply)

    @property
    def scatters(self) -> bool:
        """Whether an element of its target has no one thread, since data chooses it or many add to it."""
        target = self.assign.target
        by_data = isinstance(target.source, Tensor) and any(map(depends_on_data, target.indices))
        return bool(self.assign.point) and (by_data or self.assign.is_atomic)

    @property
    def reads(self) -> list[tuple[Load, Expr]]:
        """Each with the condition under which it happens."""
        parts = (self.assign.value, self.assign.mask, *self.assign.target.indices)
        found = [read for part in parts for read in expr.guarded_loads(part)]
        return [(load, guard) for load, guard in found if guard is TRUE or (load, TRUE) not in found]

    @property
    def copied(self) -> Load | None:
        """What it reads, if it only moves that: perhaps to another type, and with zeros past an edge."""
        value = self.assign.value
        while isinstance(value, Op) and value.name in ("cast", "where"):
            if value.name == "where" and (
                expr.constant_value(value.operands[2]) != 0 or expr.loads(value.operands[0])
            ):
                return None
            value = value.operands[value.name == "where"]
        return value if isinstance(value, Load) and not (self.assign.combiner or self.state) else None

    def reach(
        self,
        subscripts: tuple[Index, ...],
        shape: tuple[int, ...],
        guard: Expr = TRUE,
        by_threads: bool = True,
    ) -> Reach:
        """In the variables of blocks, loops and threads. Unless `by_threads`, its axes may stand in."""
        layout, places = self.assign.layout, dict(self.around.places)
        condition = expr.all_of([self.assign.mask, guard])
        if by_threads or not self._fills_its_axes:
            places, condition = {**places, **layout.places}, expr.all_of([layout.active, condition])
        condition = expr.all_of([expr.substitute(condition, places), self.around.condition])
        return Reach.of((as_index(expr.substitute(at, places)) for at in subscripts), shape, condition)

    def points(self, by_threads: bool = True) -> Reach:
        """The values of its formula's axes."""
        assert self.assign.point
        element = self.assign.point.element
        return self.reach(tuple(element.values()), tuple(axis.extent for axis in element), TRUE, by_threads)

    @property
    def _fills_its_axes(self) -> bool:
        """It does not if a place has gaps, or if two axes have a digit in common."""
        places = self.assign.layout.places
        digits = {atom for at in places.values() for atom, _ in at.terms}
        return math.prod(atom.hi - atom.lo + 1 for atom in digits) >= math.prod(
            axis.extent for axis in places
        )


@dataclass
class Demand:
    """The elements of one tensor or tile that are needed."""

    elements: Integers
    complete: bool = True  # False if there were too many, and some between the first and last were left out
    from_data: bool = False  # the data decides which of them are read

    def joined(self, other: Demand) -> Demand:
        """The data decides nothing if one of the two is sure of all their elements."""
        elements = distinct(np.concatenate([self.elements, other.elements]))
        is_sure = any(not x.from_data and len(x.elements) == len(elements) for x in (self, other))
        from_data = (self.from_data or other.from_data) and not is_sure
        return Demand(elements, self.complete and other.complete, from_data)


@dataclass(frozen=True)
class Trace:
    demands: Mapping[object, Demand]  # by tensor or tile
    points: Mapping[Statement, Mapping[Var, Integers]]  # at which each statement writes what is needed


class Flow:
    """Make one with `flow_of`."""

    def __init__(self, kernel: TileKernel) -> None:
        self.kernel, self.statements = kernel, list(_statements(kernel, kernel.body, Surroundings()))
        self.writers: dict[object, list[Statement]] = defaultdict(list)
        self._loops: dict[object, tuple[Var, ...]] = {}  # those around every use of each tile
        for statement in self.statements:
            target, loops = statement.assign.target, statement.around.loops
            self.writers[target.source].append(statement)
            for source in (access.source for access, _ in [(target, TRUE), *statement.reads]):
                pairs = zip(self._loops.get(source, loops), loops, strict=False)
                common = tuple(loop for loop, _ in takewhile(lambda pair: pair[0] is pair[1], pairs))
                self._loops[source] = common if isinstance(source, Tile) else ()

    def loops_of(self, source: object) -> tuple[Var, ...]:
        return self._loops[source]

    def maker(self, source: object) -> Statement:
        """Of the statements that write it, the one that evaluates its formula."""
        return max(self.writers[source], key=lambda each: each.assign.point is not None)

    def reach(self, statement: Statement, access: Load, guard: Expr = TRUE, by_threads: bool = True) -> Reach:
        assert isinstance(access.source, Tensor | Tile)
        loops = self.loops_of(access.source)
        shape = (*(loop.extent for loop in loops), *access.source.shape)
        return statement.reach((*map(index, loops), *access.indices), shape, guard, by_threads)

    def written(self, statement: Statement, guard: Expr = TRUE, by_threads: bool = True) -> Reach:
        """The elements of its target; or if it scatters, its updates."""
        if statement.scatters:
            return statement.points(by_threads)
        return self.reach(statement, statement.assign.target, guard, by_threads)

    def copies(self, statement: Statement) -> list[Statement]:
        """It, and back from it through copies of tiles, up to the statement that is no such copy."""
        read = statement.copied
        if read is None or not isinstance(read.source, Tile):
            return [statement]
        return [statement, *self.copies(self.maker(read.source))]

    def trace(
        self,
        source: object,
        elements: Integers,
        block: Mapping[Var, int],
        through: Callable[[Statement], object],
    ) -> Trace:
        """What those elements of a block are made from, back `through` some statements or all.

        A term that the lowering knows to leave its reduction as it is counts for nothing.
        """
        demands, points = {source: Demand(elements)}, {}
        for statement in reversed(self.statements):
            target, point = statement.assign.target, statement.assign.point
            if not (demand := demands.get(target.source)) or not len(demand.elements):
                continue
            written = self.written(statement, by_threads=False).given(block).unreduced()
            found, points[statement] = written.backward(demand.elements, statement.around.turns)
            if not (len(found) and through(statement)):
                continue
            needed, complete = points[statement], demand.complete
            if statement.state:
                needed, are_all = _with_earlier_steps(statement, needed, block)
                complete &= are_all
            for load, guard in (read for read in statement.reads if read[0].source is not statement.state):
                matters = expr.all_of([guard, point.matters if point else TRUE])
                reach = self.reach(statement, load, matters, by_threads=False).given(block)
                landing = reach.forward({}, reach.distinct_points(needed))
                from_data = demand.from_data or reach.from_data
                own = Demand(distinct(landing.elements), complete and landing.complete, from_data)
                demands[load.source] = demands[load.source].joined(own) if load.source in demands else own
        return Trace(demands, points)


_flow = lru_cache(maxsize=64)(Flow)


def flow_of(kernel: TileKernel) -> Flow:
    """At the typical sizes. It is the same one each time, so that all pictures share its variables."""
    return _flow(kernel.typical)


def _with_earlier_steps(
    statement: Statement, points: Mapping[Var, Integers], block: Mapping[Var, int]
) -> tuple[dict[Var, Integers], bool]:
    """The points of a recurrence, with the block's steps that lead to them; and whether those are all."""
    point, reach = statement.assign.point, statement.points(by_threads=False).given(block).unreduced()
    assert point
    along = np.array([axis is point.along for axis in point.element])
    ends = distinct(reach.forward({}, points).elements)
    count = int(ends[:, along].max(initial=0) - reach.forward({}).elements[:, along].min()) + 1
    taken = min(count, max(_MOST_STEPS // max(len(ends), 1), 2))
    back = np.linspace(0, count - 1, taken).round().astype(np.int64)
    earlier = (ends[:, None] - back[:, None] * along).reshape(-1, len(along))
    return reach.backward(distinct(earlier[(earlier >= 0).all(axis=1)]))[1], taken == count


def _is_a_step(assign: Assign) -> bool:
    return bool(assign.point and assign.point.along)


def _statements(kernel: TileKernel, body: Body, around: Surroundings) -> Iterator[Statement]:
    """A recurrence's step and the copy that keeps its result count as one."""
    for before, step in pairwise((None, *body)):
        if isinstance(step, Assign) and isinstance(before, Assign) and _is_a_step(before):
            yield Statement(kernel, replace(before, target=step.target), around, state=before.target.source)
        elif isinstance(step, Assign) and not _is_a_step(step):
            yield Statement(kernel, step, around)
        elif isinstance(step, Serial):
            inside = around.inside(step)
            if isinstance(step, Pipeline):
                yield from (Statement(kernel, copy, inside, step) for copy in step.copies)
            yield from _statements(kernel, step.body, inside)
