r"""A launch's memory traffic as formulas in its tile sizes, derived from Tile IR.

A statement moves one element for each point of its tile, each iteration of the loops around it, and each
block. The subscripts say what those extents are made of: in `A[i_block * 128 + i, ...]` the block index steps
by a tile B_i along an axis N_i, so it has N_i / B_i values, and `i` has B_i. Multiplied out, the tile sizes
that an operand does not use remain below the line, and that is reuse:

    4 N_i N_j N_k / B_j  +  4 N_i N_j N_k / B_i

Formulas count whole tiles: where one hangs over an edge, N is the size rounded up to it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal

from nautilus.algebra.typeset import name_latex
from nautilus.ir import dtypes, tile
from nautilus.ir.expr import Load
from nautilus.ir.index import Index, Quotient, Var
from nautilus.ir.layout import Layout, thread_digits
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import Assign, Body, Pipeline, Serial, Tile, TileKernel

Level = Literal["dram", "global", "shared"]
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
class Formula:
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


def traffic_formulas(kernel: TileKernel) -> dict[Level, Formula]:
    """For DRAM, each tensor once. For global and shared memory, what the threads read and write."""
    sizes = _Sizes(kernel)
    totals: dict[Level, dict[tuple[str, bool], Any]] = {"dram": {}, "global": {}, "shared": {}}
    for assign, loops in _assigns(kernel.body, tuple(kernel.blocks)):
        points = math.prod(map(sizes.extent, (*loops, *assign.layout.places))) * sizes.replicas(assign)
        for access, writes in _accesses(assign):
            source = access.source
            key, element = (source.name, writes), dtypes.size_of(source.dtype)
            level: Level = "global" if isinstance(source, Tensor) else "shared"
            totals[level][key] = totals[level].get(key, 0) + element * points
            if isinstance(source, Tensor):
                totals["dram"][key] = element * math.prod(map(sizes.dimension, access.indices, source.shape))
    return {level: sizes.formula(terms) for level, terms in totals.items()}


def _assigns(body: Body, loops: tuple[Var, ...]) -> Iterator[tuple[Assign, tuple[Var, ...]]]:
    for step in body:
        if isinstance(step, Assign):
            yield step, loops
        elif isinstance(step, Serial | Pipeline):
            copies = step.copies if isinstance(step, Pipeline) else ()
            yield from _assigns((*copies, *step.body), (*loops, step.var))


def _accesses(assign: Assign) -> list[tuple[Load, bool]]:
    every = [*((load, False) for load in tile.reads(assign)), (assign.target, True)]
    return [
        (load, writes) for load, writes in every if isinstance(load.source, Tensor) or tile.is_shared(load)
    ]


def _sums(subscript: Index) -> Iterator[list[tuple[Var, Fraction]]]:
    """The variables of each sum in a subscript, largest stride first. `i // 8` has a stride of 1/8."""
    digits = []
    for atom, weight in subscript.terms:
        match atom:
            case Var():
                digits.append((atom, Fraction(abs(weight))))
            case Quotient(Index(atom=Var() as var), divisor):
                digits.append((var, Fraction(abs(weight), divisor)))
            case _:
                for operand in atom.operands:
                    yield from _sums(operand)
    if digits:
        yield sorted(digits, key=lambda digit: (-digit[1], -digit[0].extent))


class _Sizes:
    """Gives each extent of the launch an expression. One that no subscript explains stays a number."""

    def __init__(self, kernel: TileKernel) -> None:
        import sympy

        self.sympy, self.kernel = sympy, kernel
        self.assigns = [assign for assign, _ in _assigns(kernel.body, ())]
        self.axes = {axis for assign in self.assigns for axis in assign.layout.places}
        self.sizes: dict[tuple[str, str, int], Size] = {}
        self.extents: dict[object, Any] = {}  # by loop variable, or by a tile axis's name and extent
        self.steps: dict[Var, tuple[Any, Fraction]] = {}
        # The output's subscripts come first, since they are the ones that the schedule split.
        accesses = [pair for assign in self.assigns for pair in _accesses(assign)]
        for access, _ in sorted(accesses, key=lambda pair: (tile.is_shared(pair[0]), not pair[1])):
            source = access.source
            for number, subscript in enumerate(access.indices):
                for digits in _sums(subscript):
                    self.learn(digits, source.axes[number] if isinstance(source, Tile) else None)

    def key(self, var: Var) -> object:
        return (var.name, var.extent) if var in self.axes else var

    def extent(self, var: Var) -> Any:
        return self.extents.get(self.key(var), self.sympy.Integer(var.extent))

    def learn(self, digits: list[tuple[Var, Fraction]], within: Var | None) -> None:
        """Each digit spans one step of the digit above it; the first spans the axis, or the tile `within`."""
        unit = min((stride for var, stride in digits if var in self.axes), default=Fraction(1))
        name = min((var for var, _ in digits), key=lambda var: (var not in self.axes, len(var.name))).name
        above: tuple[Any, Fraction] | None = None
        if within:
            above = self.extents.get((within.name, within.extent), within.extent), within.extent / unit
        for var, weight in digits:
            stride = weight / unit
            if self.key(var) not in self.extents:
                step = self.symbol("B", name, int(stride)) if stride > 1 and not within else stride
                self.steps[var] = step, stride
                self.extents[self.key(var)] = self.span(var, stride, above, name) / self.sympy.S.One / step
            step, own_stride = self.steps.get(var, (stride, stride))
            above = step * (stride / own_stride), stride

    def span(self, var: Var, stride: Fraction, above: tuple[Any, Fraction] | None, name: str) -> Any:
        reach = stride * var.extent
        if above and above[1] > 1 and (reach == above[1] or (var in self.axes and reach > above[1])):
            return above[0] + (reach - above[1])  # with any halo
        if above and above[1] > 1 and above[1] % reach == 0:
            return reach
        return self.symbol("N", var.name if above else name, int(reach)) if reach.denominator == 1 else reach

    def dimension(self, subscript: Index, size: int) -> Any:
        names = {var.name for var in subscript.vars}
        known = (each for (letter, axis, _), each in self.sizes.items() if letter == "N" and axis in names)
        found = next((each for each in known if each.value == size), None)
        return self.sympy.Symbol(found.name, positive=True) if found else self.sympy.Integer(size)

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
                factor *= self.extent(axis) / self.symbol("T", axis.name, axis.extent // along)
                left /= along
        return factor * left

    def consumer(self, assign: Assign) -> Layout:
        users = (
            x for x in self.assigns if any(load.source is assign.target.source for load in tile.reads(x))
        )
        return next(users, assign).layout

    def symbol(self, letter: str, axis: str, value: int) -> Any:
        if (letter, axis, value) not in self.sizes:
            primes = "'" * sum(key[:2] == (letter, axis) for key in self.sizes)
            latex = f"{letter}{primes}_{{{name_latex(axis)}}}"
            meaning = _MEANINGS[letter].format(axis)
            self.sizes[letter, axis, value] = Size(f"{letter}{primes}_{axis}", latex, value, meaning)
        return self.sympy.Symbol(self.sizes[letter, axis, value].name, positive=True)

    def formula(self, totals: Mapping[tuple[str, bool], Any]) -> Formula:
        sympy, sizes = self.sympy, sorted(self.sizes.values(), key=lambda size: "NBT".index(size.name[0]))
        spelling = {sympy.Symbol(size.name, positive=True): size.latex for size in sizes}
        values = {size.name: size.value for size in sizes}
        terms, used = [], set[str]()
        for (buffer, writes), total in totals.items():
            total = sympy.S.One * total
            latex = sympy.latex(total, symbol_names=spelling)
            terms.append(Term(buffer, writes, latex, round(_value(total, values)), total))
            used |= {symbol.name for symbol in total.free_symbols}
        return Formula(tuple(terms), tuple(size for size in sizes if size.name in used))


def _value(expression: Any, values: Mapping[str, int]) -> Any:
    value = expression.subs({symbol: values[symbol.name] for symbol in expression.free_symbols})
    return Fraction(int(value.p), int(value.q))
