"""Sizes that are given at run time, and the extents that follow from them.

    >>> tokens = Size("T", 4096, high=131072).extent
    >>> blocks = -(-tokens // 128)
    >>> blocks, int(blocks), blocks == 32
    ((T + 127) // 128, 32, False)

An `Extent` stands wherever a whole number of elements does. Its arithmetic is exact, and `==` holds only
where it does for every size, so correctness may rest on both, and on `least` and `greatest`. `int()` and `<`
take the typical size, and are for heuristics alone. Anything else that needs one number raises an error.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from nautilus.errors import DefinitionError
from nautilus.ir.index import (
    Arithmetic,
    Atom,
    Fused,
    Index,
    IndexLike,
    Quotient,
    Symbolic,
    Var,
    index,
    linear,
)
from nautilus.ir.node import Expr, Node

_SERIALS = itertools.count()
_SIGNS = {"mul": "*", "floordiv": "//", "mod": "%"}


class Size(Atom):
    """The same for all threads of a call, so it counts as a constant and is not among an index's `vars`."""

    is_dynamic = True

    def __init__(self, name: str, typical: int, high: int, low: int = 1, multiple_of: int = 1) -> None:
        self.name = self.text = name
        self.lo, self.hi = -(-low // multiple_of) * multiple_of, high // multiple_of * multiple_of
        self.typical, self.multiple_of = typical, multiple_of
        self.serial, self.vars = next(_SERIALS), frozenset()

    @property
    def extent(self) -> int:
        """Written as a multiple, so that indices know their alignment."""
        return extent_of(self // self.multiple_of * self.multiple_of)

    def value_at(self, values: Mapping[Any, Any], compute: Callable[[Expr], Any] | None) -> Any:
        return values.get(self, self.typical)


class BySize(Atom, Node):
    """An index times an extent, or its quotient or remainder by one. `size` has no constant factor."""

    __match_args__ = ("name", "operand", "size")
    is_dynamic = True

    def __init__(self, name: str, operand: Index, size: Index) -> None:
        self.name, self.operand, self.size, self.vars = name, operand, size, operand.vars
        left, right = (repr(x) if isinstance(x.atom, Var | Size) else f"({x})" for x in (operand, size))
        self.text = f"{left} {_SIGNS[name]} {right}"
        sizes = (size.lo, size.hi) if name == "mul" else (max(size.lo, 1), size.hi)
        corners = [getattr(operator, name)(x, n) for x in (operand.lo, operand.hi) for n in sizes]
        self.lo, self.hi = (0, size.hi - 1) if name == "mod" else (min(corners), max(corners))
        if name == "floordiv" and (last := _last_quotient(self)) is not None:
            self.hi = min(self.hi, last.hi)

    @property
    def operands(self) -> tuple[Index, ...]:
        return (self.operand,)

    def rebuild(self, *operands: Index) -> Index:
        return by_size(self.name, operands[0], self.size)

    def joined(self, weights: Mapping[Atom, int]) -> Index | None:
        """x // n * n + x % n = x."""
        if self.name != "mod":
            return None
        high = by_size("mul", by_size("floordiv", self.operand, self.size), self.size).atom
        if high is None or weights.get(high) != weights[self]:
            return None
        return (
            linear(term for term in weights.items() if term[0] not in (self, high))
            + self.operand * weights[self]
        )

    def value_at(self, values: Mapping[Any, Any], compute: Callable[[Expr], Any] | None) -> Any:
        size = self.size.evaluate(values)
        return getattr(operator, self.name)(
            self.operand.evaluate(values, compute), size or self.name != "mul"
        )


def by_size(name: str, x: Index, size: Index) -> Index:
    """`x * size`, `x // size` or `x % size`, for an index of sizes alone. A divisor of 0 counts as 1."""
    if not size.terms:
        result: Index = getattr(operator, name)(x, size.offset or int(name != "mul"))
        return result
    factor = size.alignment
    unit = size // factor
    if name == "mul":
        return sum((_product(atom, unit) * weight for atom, weight in x.terms), unit * x.offset) * factor
    whole, rest = _separate(x // factor, unit)
    is_digit = ends(rest)[0].lo >= 0 and ends(rest - unit)[1].hi < 0
    if name == "floordiv":
        return whole if is_digit else whole + BySize(name, rest, unit)
    return (rest if is_digit else index(BySize(name, rest, unit))) * factor + x % factor


def _product(atom: Atom, unit: Index) -> Index:
    """Two sizes stand in the order of their names, so that B * T is T * B."""
    if is_extent(index(atom)) and unit.atom and unit.atom.text < atom.text:
        return index(BySize("mul", unit, index(atom)))
    return index(BySize("mul", index(atom), unit))


def _separate(x: Index, unit: Index) -> tuple[Index, Index]:
    """(whole, rest) with x = whole * unit + rest."""
    whole, rest = index(0), x
    for atom, weight in x.terms:
        match atom:
            case BySize("mul", one, other) if unit in (one, other):
                whole, rest = whole + (other if one is unit else one) * weight, rest - atom * weight
    first, weight = unit.terms[0]
    times = dict(rest.terms).get(first, 0) // weight
    return whole + times, rest - unit * times


def _last_quotient(atom: BySize) -> Index | None:
    whole, rest = _separate(ends(atom.operand)[1] + 1, atom.size)
    return whole + max((rest.hi - 1) // max(atom.size.lo, 1), -1) if rest.hi < atom.size.hi else None


def ends(value: Index) -> tuple[Index, Index]:
    """Its lowest and highest value, in the sizes. They show that `i < T` holds for an axis of extent T."""
    if not value.is_dynamic:
        return index(value.lo), index(value.hi)
    low = high = index(value.offset)
    for atom, weight in value.terms:
        first, last = _ends_of(atom)[:: 1 if weight > 0 else -1]
        low, high = low + first * weight, high + last * weight
    return low, high


def _ends_of(atom: Atom) -> tuple[Index, ...]:
    match atom:
        case _ if is_extent(index(atom)):
            return index(atom), index(atom)
        case Var() if atom.is_dynamic:
            return index(atom.lo), index(atom.extent) + (atom.lo - 1)
        case Fused(operand):
            return ends(operand)
        case Quotient(operand):
            return tuple(map(atom.rebuild, ends(operand)))
        case BySize("mul", operand, size) if size.lo >= 0:
            return tuple(map(atom.rebuild, ends(operand)))
        case BySize("floordiv") if (last := _last_quotient(atom)) is not None:
            return index(atom.lo), last
        case BySize("mod", _, size):
            return index(0), size - 1
    return index(atom.lo), index(atom.hi)


def lower_bound(value: Index) -> int:
    """Closer than `value.lo` where a size meets its own rounding, since `x // n * n >= x - (n - 1)`."""
    plain = value
    for atom, weight in value.terms:
        if isinstance(atom, Quotient) and weight > 0 and weight % atom.divisor == 0:
            plain += (atom.operand - (atom.divisor - 1)) * (weight // atom.divisor) - atom * weight
    return max(value.lo, plain.lo)


def is_extent(value: Index) -> bool:
    """Whether it follows from sizes and constants alone."""
    return not value.vars and not value.children


def extent_of(value: Index) -> int:
    return Extent(value) if value.terms else value.offset


def typical(extent: int) -> int:
    return int(index(extent).evaluate({}))


def sizes_in(values: Iterable[IndexLike]) -> list[Size]:
    """In order of definition."""
    atoms = [atom for value in values for atom in index(value).atoms()]
    inside = (x.size if isinstance(x, BySize) else x.extent for x in atoms if isinstance(x, BySize | Var))
    found = {atom for atom in atoms if isinstance(atom, Size)}
    return sorted(found.union(*(sizes_in([value]) for value in inside)), key=lambda size: size.serial)


def plain(value: Index) -> Index:
    """For printing: with `T // 8 * 8` as T, where T is a multiple of 8."""
    for atom, weight in value.terms:
        match atom:
            case Quotient(Index(atom=Size() as size), step) if (
                step == size.multiple_of and weight % step == 0
            ):
                value += size * (weight // step) - atom * weight
    return value


def _arithmetic(compute: Callable[[Index, Index], Index], reflected: bool = False) -> Any:
    def method(self: Extent, other: Any) -> Any:
        if isinstance(other, float):
            self.__float__()
        if not isinstance(other, Arithmetic | Extent) and not hasattr(other, "__index__"):
            return NotImplemented
        result = compute(index(other), self.symbolic) if reflected else compute(self.symbolic, index(other))
        return result if isinstance(other, Arithmetic) else extent_of(result)

    return method


def _floordiv(x: Index, size: Index) -> Index:
    if x.hi <= 0 < size.lo and x.terms:  # so that -(-T // 128) reads as (T + 127) // 128
        return -by_size("floordiv", size - 1 - x, size)
    return by_size("floordiv", x, size)


def _ordering(compare: Callable[[Any, Any], bool]) -> Any:
    return lambda self, other: compare(int(self), int(other) if isinstance(other, Extent) else other)


if TYPE_CHECKING:
    _Whole = int
else:
    _Whole = object  # a subclass of int would pass for its typical value wherever Python takes a number


class Extent(Symbolic, _Whole):
    def __init__(self, symbolic: Index) -> None:
        self.symbolic = symbolic

    __add__ = __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mul__ = __rmul__ = _arithmetic(lambda size, x: by_size("mul", x, size))
    __floordiv__, __rfloordiv__ = _arithmetic(_floordiv), _arithmetic(_floordiv, reflected=True)
    __mod__ = _arithmetic(lambda x, size: by_size("mod", x, size))
    __rmod__ = _arithmetic(lambda x, size: by_size("mod", x, size), reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_ordering, (operator.lt, operator.le, operator.gt, operator.ge))

    def __neg__(self) -> int:
        return extent_of(-self.symbolic)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extent) and other.symbolic is self.symbolic

    def __hash__(self) -> int:
        return hash(self.symbolic)

    def __int__(self) -> int:
        """At least 2, so that it never passes for an axis that vanishes."""
        value = typical(self)
        return max(value, 2) if self.symbolic.lo >= 0 else value

    def __float__(self, other: object = None) -> NoReturn:
        raise DefinitionError(
            f"{self} is given at run time, so Python cannot compute a float from it.",
            "Compute with the value that nt.dynamic returned, as in 1 / T or nt.sqrt(T).",
        )

    __truediv__ = __rtruediv__ = __pow__ = __float__  # type: ignore[assignment]

    def __repr__(self) -> str:
        return repr(plain(self.symbolic))

    def __format__(self, _: str) -> str:
        return repr(self)
