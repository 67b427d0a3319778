"""A product whose rows are the pixels of an image with its channels first, and what follows it on the chip.

    C[n, f, y, x] += X[n, c, y + r, x + s] * W[f, c, r, s]       pixels: x, y, n    channel: c    taps: r, s
    P[n, f, y, x] = max(C[n, f, y, i, x, j] for i for j)         a follower, which needs i and j held whole
    M[n, f] += P[n, f, y, x]                                     another, which blocks can only take parts of

A block loads a box of such an image once, and every tap reads it there. A product with no taps is one too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.relations import may_join, own_axes, readers_of
from nautilus.graph.patterns.structure import Contraction, size
from nautilus.ir import expr
from nautilus.ir.access import MAX_BOX_RANK, axis_map, slides
from nautilus.ir.expr import Load, Op
from nautilus.ir.index import Var
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Stage
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import Factors, has_computed_subscript, narrowed
from nautilus.schedule.pieces import selection
from nautilus.target.matrix_units import COLUMN_STEP

MOST_COLUMNS = 256  # of a tile
_MOST_HELD_PIXELS, _MOST_FOLLOWERS = 64, 8
_FEWEST_PIXELS, _SHORTEST_ROW, _WIDEST_STRIDE, _WIDEST_WINDOW = 128, 6, 4, 32


@dataclass(frozen=True)
class Convolution:
    image: Load
    filters: Expr
    pixels: tuple[tuple[Var, ...], ...]  # by subscript from the last, each from its finest axis up
    columns: tuple[Var, ...]
    channel: Var
    taps: tuple[Var, ...]  # the other summed axes, in the order of the image's subscripts

    @staticmethod
    def of(formula: Formula) -> Convolution | None:
        found, term = Contraction.of(formula), formula.term
        if not (found and formula.combiner == "add" and isinstance(term, Op) and term.name == "mul"):
            return None
        depth = tuple(axis for axis in found.depth if not axis.vanishes)
        if (
            any(axis.is_dynamic for axis in depth)
            or expr.loads(formula.where)
            or has_computed_subscript(term)
        ):
            return None
        sides = (found.columns, found.rows), (found.rows, found.columns)
        pairs = (_operands(a, b, depth) for a, b in (term.operands, term.operands[::-1]))
        views = (_around(*pair, *own, depth) for pair in filter(None, pairs) for own in sides)
        return next(filter(None, views), None)

    @property
    def rows(self) -> tuple[Var, ...]:
        return tuple(axis for own in self.pixels for axis in own)

    @property
    def sliding(self) -> tuple[Var, ...]:
        """The taps that share a subscript with pixels."""
        beside = [at.vars for at in self.image.indices if not at.vars.isdisjoint(self.rows)]
        return tuple(tap for tap in self.taps if any(tap in own for own in beside))

    def stride(self, axis: Var) -> int:
        return next(weight for at in self.image.indices for atom, weight in at.terms if atom is axis)

    def may_hold(self, axes: set[Var]) -> bool:
        """Whether a block's tile can span all of these."""
        pixels, columns = (axes.intersection(side) for side in (self.rows, self.columns))
        is_regular = all(not x.is_dynamic and x.extent.bit_count() == 1 for x in pixels)
        are_finest = all(set(own[: len(axes.intersection(own))]) <= axes for own in self.pixels)
        fits = size(pixels) <= _MOST_HELD_PIXELS and size(columns) <= MOST_COLUMNS
        longest = max(self.columns, key=lambda axis: axis.extent)
        fits &= longest not in axes or longest.extent % COLUMN_STEP == 0
        return axes == pixels | columns and is_regular and are_finest and fits


def _operands(first: Expr, second: Expr, depth: tuple[Var, ...]) -> tuple[Load, Expr] | None:
    """The first factor must be an element or 0. The second is packed anyway, so it may be computed."""
    found, filters = selection(first), narrowed(second)
    if (
        not found
        or found[1].dtype != filters.dtype
        or len(Factors.of(filters).factors + Factors.of(filters).divisors) > 1
    ):
        return None
    reads = expr.loads(filters)
    is_apart = all(read.source is not found[1].source and not slides(read, depth) for read in reads)
    return (found[1], filters) if reads and is_apart and found[1].vars & filters.vars >= set(depth) else None


def _around(
    image: Load, filters: Expr, rows: tuple[Var, ...], columns: tuple[Var, ...], depth: tuple[Var, ...]
) -> Convolution | None:
    atoms = [atom for at in image.indices for atom, _ in at.terms if not atom.vars.isdisjoint(rows + depth)]
    is_linear = all(isinstance(atom, Var) for atom in atoms) and len(set(atoms)) == len(atoms)
    if not (is_linear and isinstance(image.source, Tensor) and image.vars >= set(rows)):
        return None
    by_stride = ([x for x, _ in reversed(at.terms) if x in rows] for at in reversed(image.indices))
    pixels = tuple(tuple(x for x in own if isinstance(x, Var)) for own in by_stride if own)
    last, alone = image.indices[-1], (at for at in image.indices if at.vars.isdisjoint(rows))
    channels = [x for at in alone for x in depth if dict(at.terms).get(x) == 1]
    if (
        not channels
        or not filters.vars.isdisjoint(rows)
        or last.vars - {*depth, *pixels[0]}
        or last.vars.isdisjoint(rows)
    ):
        return None
    channel = max(channels, key=lambda axis: axis.extent)
    taps = tuple(x for x in atoms if isinstance(x, Var) and x in depth and x is not channel)
    found, window = Convolution(image, filters, pixels, columns, channel, taps), last.part(taps.__contains__)
    is_dense = all(0 < found.stride(own[0]) <= _WIDEST_STRIDE for own in pixels if own is pixels[0])
    is_dense &= all(found.stride(x) > 0 for x in rows) and window.hi - window.lo < _WIDEST_WINDOW
    is_large = size(rows) >= _FEWEST_PIXELS and size(pixels[0]) >= _SHORTEST_ROW
    is_large &= all(
        size(own) >= size(at.vars & {*taps}) for own in pixels for at in image.indices if own[0] in at.vars
    )
    is_static = not any(axis.is_dynamic for axis in columns)
    return found if is_dense and is_large and is_static and len(image.indices) <= MAX_BOX_RANK else None


@dataclass(frozen=True)
class Tail:
    """A convolution, and the stages after it that one block can compute from its tile. The last is stored."""

    convolution: Convolution
    members: tuple[Member, ...]  # with their axes as the product's, the reduced ones too
    held: frozenset[Var]  # the product's axes that are reduced over within a tile
    parted: frozenset[Var]  # and those that the last member reduces over across tiles

    @staticmethod
    def starting(name: str, formula: Formula) -> Tail | None:
        found = Convolution.of(formula)
        first = Member(name, formula, own_axes(formula))
        return Tail(found, (first,), frozenset(), frozenset()) if found else None

    @staticmethod
    def of(members: Sequence[Member], names: Mapping[Any, str]) -> Tail | None:
        tail = Tail.starting(members[0].name, members[0].formula)
        for member in members[1:]:
            tail = tail and tail.followed_by(member.name, member.formula, names)
        return tail

    @property
    def inside(self) -> list[Member]:
        """All but the last, with their axes as that one's."""
        *others, last = self.members
        to_last = {theirs: own for own, theirs in last.to_root.items()}
        placings = (
            {own: to_last[x] for own, x in member.to_root.items() if x in to_last} for member in others
        )
        return [Member(x.name, x.formula, placing) for x, placing in zip(others, placings, strict=True)]

    @property
    def keeps_all_axes(self) -> bool:
        """Whether what is stored has an element for each of the product's."""
        first, last = self.members[0], self.members[-1]
        return not (last.formula.combiner and last is not first) and len(last.to_root) == len(first.to_root)

    @property
    def has_columns_last(self) -> bool:
        """Whether the result's memory runs along the filters."""
        last, longest = self.members[-1], max(self.convolution.columns, key=lambda axis: axis.extent)
        return [last.to_root[axis] for axis in last.formula.axes if axis in last.to_root][-1:] == [longest]

    def followed_by(self, name: str, formula: Formula, names: Mapping[Any, str]) -> Tail | None:
        if self.parted or not formula.is_pure or formula.combiner == "mul" or Contraction.of(formula):
            return None
        by_name, placing = {member.name: member for member in self.members}, dict[Var, Var]()
        for read in (x for x in formula.loads if names.get(x.source) in by_name):
            source = by_name[names[read.source]]
            pairs = axis_map(read, source.formula.axes, formula.axes + formula.reduce_axes)
            if pairs is None or any(
                placing.setdefault(theirs, source.to_root[own]) is not source.to_root[own]
                for own, theirs in pairs.items()
            ):
                return None
        axes = {axis for axis in formula.axes + formula.reduce_axes if axis.extent != 1}
        if placing.keys() != axes or len(set(placing.values())) < len(axes):
            return None
        held, parted = set(self.held), set[Var]()
        for axis in sorted(axes.intersection(formula.reduce_axes), key=lambda x: (int(x.extent), x.serial)):
            is_whole = axis.extent == placing[axis].extent
            (held if is_whole and self.convolution.may_hold(held | {placing[axis]}) else parted).add(
                placing[axis]
            )
        if any(axis.extent != placing[axis].extent for axis in axes if placing[axis] in held):
            return None
        if parted:  # then long axes are better cut into parts, which leaves the tile's shape free
            own = {placing[axis] for axis in axes.intersection(formula.reduce_axes)}
            held, parted = set(self.held), own - self.held
        members = (*self.members, Member(name, formula, placing))
        return Tail(self.convolution, members, frozenset(held), frozenset(parted))


def longest_tail(stage: Stage, formulas: Mapping[Stage, Formula], may_split: bool) -> Tail | None:
    """That reduces the stage's result, and of which other launches need only the last member."""
    tail, schedule = Tail.starting(stage.name, formulas[stage]), stage.schedule
    if not (tail and tail.convolution.sliding):  # what follows a plain product is a matter of chains
        return None
    inside, best = [stage], None
    while tail and len(inside) <= _MOST_FOLLOWERS and may_join(inside[-1]):
        waiting = {x for own in inside for x in readers_of(own, formulas)}.difference(inside)
        if not waiting:
            break
        inside.append(reader := min(waiting, key=lambda each: each.place))
        tail = tail.followed_by(reader.name, formulas[reader], schedule.names)
        if tail and len(waiting) == 1 and (tail.held or tail.parted) and (may_split or not tail.parted):
            best = tail
    return best
