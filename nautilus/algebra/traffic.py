r"""A launch's memory traffic as formulas in its tile sizes, derived from Tile IR.

A statement moves one element for each point of its tile, each iteration of the loops around it, and each
block. The subscripts say what those extents are made of: in `A[i_block * 128 + i, ...]` `i` runs through a
tile B_i of a dimension N_i, so the loops in that subscript have N_i / B_i values between them. Multiplied
out, the tile sizes that an operand does not use remain below the line, and that is reuse:

    4 N_i N_j N_k / B_j  +  4 N_i N_j N_k / B_i

Formulas count whole tiles: where one hangs over an edge, N is the size rounded up to it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal

from nautilus.algebra.latex_forms import name_latex
from nautilus.ir import dtypes, tile
from nautilus.ir.expr import Load
from nautilus.ir.index import Var
from nautilus.ir.layout import Layout, thread_digits
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import Assign, Body, Multiply, Pipeline, Serial, Tile, TileKernel

Level = Literal["dram", "global", "shared"]
_HALO = 8  # elements at most
_OVERHANG = 1.25  # at most so many more tiles than fill a tensor are put down to its edges
_GROUP_ROWS, _GROUP_THREADS = 64, 128  # of one wgmma
_MEANINGS = {"N": "the extent of {}", "B": "a block's tile along {}", "T": "a thread's tile along {}"}


@dataclass(frozen=True)
class Size:
    name: str  # such as B_i
    latex: str
    value: int
    meaning: str


@dataclass(frozen=True)
class Term:
    """The bytes that one buffer's reads, or its writes, move."""

    buffer: str
    writes: bool
    latex: str
    bytes: int
    expression: Any = field(repr=False, compare=False)


@dataclass(frozen=True)
class TrafficFormula:
    terms: tuple[Term, ...]
    sizes: tuple[Size, ...]

    @property
    def latex(self) -> str:
        return " + ".join(term.latex for term in self.terms) or "0"

    @property
    def bytes(self) -> int:
        return sum(term.bytes for term in self.terms)

    def at(self, values: Mapping[str, int]) -> float:
        """The bytes with some of the sizes changed, given by name."""
        chosen = {size.name: values.get(size.name, size.value) for size in self.sizes}
        return float(sum(_value(term.expression, chosen) for term in self.terms))


def traffic_formulas(kernel: TileKernel) -> dict[Level, TrafficFormula]:
    """For DRAM, each tensor once. For global and shared memory, what the threads read and write."""
    sizes = _Sizes(kernel.typical)
    totals: dict[Level, dict[tuple[str, bool], Any]] = {"dram": {}, "global": {}, "shared": {}}
    for assign, loops in sizes.assigns.items():
        for access, writes in _accesses(assign):
            source = access.source
            key, element = (source.name, writes), dtypes.size_of(source.dtype)
            level: Level = "global" if isinstance(source, Tensor) else "shared"
            moved = element * sizes.visits(loops) * sizes.elements(assign, access) * sizes.share(assign)
            totals[level][key] = totals[level].get(key, 0) + moved
            if isinstance(source, Tensor):
                totals["dram"][key] = element * sizes.whole(assign, access)
    return {level: sizes.formula(terms) for level, terms in totals.items()}


def _assigns(body: Body, loops: tuple[Var, ...]) -> Iterator[tuple[Assign, tuple[Var, ...]]]:
    for step in body:
        if isinstance(step, Assign):
            places = step.layout.places.values()  # they cover the loops in which a recurrence takes its steps
            yield step, tuple(loop for loop in loops if not any(loop in at.vars for at in places))
        elif isinstance(step, Serial):
            # A loop in strides is shared out among the blocks, which between them visit each value once.
            sharers = step.first.vars if step.step > 1 else frozenset()
            inside = (*(loop for loop in loops if loop not in sharers), step.var)
            yield from _assigns((*(step.copies if isinstance(step, Pipeline) else ()), *step.body), inside)


def _own_axes(layout: Layout) -> Iterator[Var]:
    """Without those that only name some digits of another, for the sake of a mask."""
    digits = {axis: {atom for atom, _ in at.terms} for axis, at in layout.places.items()}
    return (axis for axis, own in digits.items() if not any(own < other for other in digits.values() if own))


def _accesses(assign: Assign) -> list[tuple[Load, bool]]:
    reads = list(tile.reads(assign))
    if isinstance(assign, Multiply) and assign.smaller:  # a piece is read for each product that it is in
        reads = [load for pair in (*assign.smaller, (assign.a, assign.b)) for load in pair]
    every = [*((load, False) for load in reads), (assign.target, True)]
    return [pair for pair in every if isinstance(pair[0].source, Tensor) or tile.is_shared(pair[0])]


@dataclass(frozen=True)
class _Span:
    """Some dimensions of an access, with the tile's axes and the loops that together run through them."""

    dimensions: tuple[int, ...]
    axes: tuple[Var, ...]
    loops: frozenset[Var]


def _spans(assign: Assign, access: Load) -> list[_Span]:
    """Dimensions that share an axis, as those of a fused one do, are one span."""
    spans: list[_Span] = []
    for dimension, subscript in enumerate(access.indices):
        joined = [span for span in spans if subscript.vars & set(span.axes)]
        dimensions = (*(number for span in joined for number in span.dimensions), dimension)
        used = frozenset[Var]().union(*(access.indices[number].vars for number in dimensions))
        axes = tuple(axis for axis in assign.layout.places if axis in used)
        spans = [*(span for span in spans if span not in joined), _Span(dimensions, axes, used - set(axes))]
    return spans


@dataclass(frozen=True)
class _Tiling:
    """`loops` step through `tiles` tiles, which is `expression` in the sizes."""

    loops: frozenset[Var]
    tiles: int
    expression: Any


class _Sizes:
    """Gives each extent of the launch an expression. One that no subscript explains stays a number."""

    def __init__(self, kernel: TileKernel) -> None:
        import sympy

        self.sympy, self.kernel = sympy, kernel
        self.assigns = dict(_assigns(kernel.body, tuple(kernel.blocks)))
        ragged = (x for x in tile.steps(kernel.body) if isinstance(x, Serial) and x.usual_trips)
        self.usual_shares = {x.var: sympy.Rational(x.usual_trips, x.var.extent) for x in ragged}
        self.sizes: dict[tuple[str, str, int], Size] = {}
        self.tilings: list[_Tiling] = []
        self.extents: dict[tuple[str, int], Any] = {}  # of tiles' axes
        points = (assign.point for assign in self.assigns if assign.point)
        axes = sorted((x for point in points for x in (*point.element, *point.term)), key=lambda x: x.extent)
        self.longest = {axis.name: axis.extent for axis in axes}  # of the formulas' axes, by name
        self.twins = {  # an axis that covers a dimension of a tile is that dimension
            subscript.atom: dimension
            for assign in self.assigns
            for load in (assign.target, *tile.reads(assign))
            if isinstance(load.source, Tile)
            for subscript, dimension in zip(load.indices, load.source.axes, strict=True)
            if isinstance(subscript.atom, Var) and subscript.atom.extent == dimension.extent
        }
        # The output comes first, since its axes are the ones that the schedule split; then plain subscripts.
        accesses = [(assign, *pair) for assign in self.assigns for pair in _accesses(assign)]
        accesses.sort(key=lambda x: (tile.is_shared(x[1]), not x[2], -len(_spans(x[0], x[1]))))
        for assign, access, _ in accesses:
            for span in _spans(assign, access):
                self.learn(access, span)

    def key(self, axis: Var) -> tuple[str, int]:
        return self.twins.get(axis, axis).name, axis.extent

    def extent(self, axis: Var) -> Any:
        """An axis that is a little longer than a tile of its name is that tile with a halo."""
        name, extent = self.key(axis)
        shorter = [
            known for other, known in self.extents if other == name and known <= extent <= known + _HALO
        ]
        if not shorter:
            return self.sympy.Integer(extent)
        return self.extents[name, max(shorter)] + (extent - max(shorter))

    def learn(self, access: Load, span: _Span) -> None:
        source = access.source
        assert isinstance(source, Tensor | Tile)
        known = [axis for axis in span.axes if self.extent(axis).free_symbols]
        size = math.prod(source.shape[number] for number in span.dimensions)
        covered = math.prod(axis.extent for axis in span.axes)
        if known or not size or (isinstance(source, Tile) and not span.loops):
            return
        visits = math.prod(loop.extent for loop in span.loops)
        least = -(-size // covered)
        shares = range(visits // least, int(visits / least / _OVERHANG), -1)
        tiles = next((visits // share for share in shares if visits % share == 0), None)
        if tiles is None or (tiles == 1 and not span.axes):
            return
        if isinstance(source, Tile):
            whole = math.prod(self.extent(source.axes[number]) for number in span.dimensions)
            if tiles * covered == size:
                self.tilings.append(_Tiling(span.loops, tiles, whole / self.sympy.Integer(covered)))
            return
        name = self.name(access, span)
        is_axis = self.longest.get(name, size) == size  # and not several, or one that is divided
        places = " × ".join(str(number + 1) for number in sorted(span.dimensions))
        meaning = None if is_axis else f"the extent of {source.name}'s dimension {places}"
        whole = self.symbol("N", name, tiles * covered, meaning)
        for axis in span.axes:
            alone = tiles == 1 and len(span.axes) == 1
            self.extents[self.key(axis)] = whole if alone else self.symbol("B", *self.key(axis))
        self.tilings.append(_Tiling(span.loops, tiles, whole / math.prod(map(self.extent, span.axes))))

    def name(self, access: Load, span: _Span) -> str:
        if not span.axes:
            first = min((loop.name for loop in span.loops), default="")
            return self.kernel.labels.get(access.indices[span.dimensions[0]], first)
        names = sorted(self.key(axis)[0] for axis in span.axes)
        return "_".join(name for name in names if not any(name.startswith(f"{other}_") for other in names))

    def visits(self, loops: tuple[Var, ...]) -> Any:
        """How many times a statement within these loops runs, over all blocks."""
        left, product = math.prod(loop.extent for loop in loops), self.sympy.S.One
        for tiling in sorted(self.tilings, key=lambda x: (-len(x.loops), x.expression.is_Symbol)):
            if tiling.loops <= set(loops) and left % tiling.tiles == 0:
                product, left = product * tiling.expression, left // tiling.tiles
        return product * left

    def share(self, assign: Assign) -> Any:
        """Of its terms, that bounds from data are taken to leave."""
        shares = [self.usual_shares[loop] for loop in self.assigns[assign] if loop in self.usual_shares]
        return math.prod(shares) if shares else self.sympy.Rational(assign.usual_share)

    def elements(self, assign: Assign, access: Load) -> Any:
        """How many one block moves each time."""
        if assign.instruction != "wgmma":
            return math.prod(map(self.extent, _own_axes(assign.layout))) * self.replicas(assign)
        # The tensor cores read the right operand for every 64 rows, and the left for every group of columns.
        rows, columns, depth = assign.layout.places
        if columns in access.vars:
            return self.extent(depth) * self.extent(columns) * self.extent(rows) / _GROUP_ROWS
        digits = thread_digits([assign.layout.places[columns]])
        groups = math.prod(digit.extent for digit in digits if digit.step >= _GROUP_THREADS)
        return self.extent(depth) * self.extent(rows) * groups

    def whole(self, assign: Assign, access: Load) -> Any:
        """The elements of the tensor."""
        assert isinstance(access.source, Tensor)
        product = self.sympy.S.One
        for span in _spans(assign, access):
            size = math.prod(access.source.shape[number] for number in span.dimensions)
            name = self.name(access, span)
            product *= self.symbol("N", name, size) if ("N", name, size) in self.sizes else size
        return product

    def replicas(self, assign: Assign) -> Any:
        """How many threads read each element into registers of their own."""
        if isinstance(assign.target.source, Tensor) or tile.is_shared(assign.target):
            return 1
        layout, kernel = assign.layout, self.kernel
        own = thread_digits(layout.places.values())
        busy = {var.dimension: var.extent for var in layout.thread_vars}
        threads = busy.get(None) or math.prod(busy.get(d, size) for d, size in enumerate(kernel.block))
        left, factor = Fraction(threads, math.prod(digit.extent for digit in own)), self.sympy.S.One
        for axis, place in self.consumer(assign).places.items():
            digits = thread_digits([place])
            along = math.prod(digit.extent for digit in digits)
            if along > 1 and not set(digits) & set(own) and left % along == 0 and axis.extent % along == 0:
                factor *= self.extent(axis) / self.symbol("T", self.key(axis)[0], axis.extent // along)
                left /= along
        return factor * left

    def consumer(self, assign: Assign) -> Layout:
        users = (
            x for x in self.assigns if any(load.source is assign.target.source for load in tile.reads(x))
        )
        return next(users, assign).layout

    def symbol(self, letter: str, axis: str, value: int, meaning: str | None = None) -> Any:
        if (letter, axis, value) not in self.sizes:
            primes = "'" * sum(key[:2] == (letter, axis) for key in self.sizes)
            latex = f"{letter}{primes}_{{{name_latex(axis)}}}"
            meaning = meaning or _MEANINGS[letter].format(axis)
            self.sizes[letter, axis, value] = Size(f"{letter}{primes}_{axis}", latex, value, meaning)
        return self.sympy.Symbol(self.sizes[letter, axis, value].name, positive=True)

    def formula(self, totals: Mapping[tuple[str, bool], Any]) -> TrafficFormula:
        sympy, sizes = self.sympy, sorted(self.sizes.values(), key=lambda size: "NBT".index(size.name[0]))
        spelling = {sympy.Symbol(size.name, positive=True): size.latex for size in sizes}
        values = {size.name: size.value for size in sizes}
        terms, used = [], set[str]()
        for (buffer, writes), total in totals.items():
            total = sympy.S.One * total
            latex = sympy.latex(total, symbol_names=spelling)
            terms.append(Term(buffer, writes, latex, round(_value(total, values)), total))
            used |= {symbol.name for symbol in total.free_symbols}
        return TrafficFormula(tuple(terms), tuple(size for size in sizes if size.name in used))


def _value(expression: Any, values: Mapping[str, int]) -> Any:
    value = expression.subs({symbol: values[symbol.name] for symbol in expression.free_symbols})
    return Fraction(int(value.p), int(value.q))
