"""Index arithmetic: sums of atoms with whole coefficients, each of which knows its range.

    >>> outer, inner = Var("outer", 8), Var("inner", 4)
    >>> i = outer * 4 + inner
    >>> i // 4, i % 4, i % 8, (i.lo, i.hi)
    (outer, inner, outer % 2 * 4 + inner, (0, 31))

The arithmetic is exact, and `//` and `%` round down. Every operator returns a simplified form, so most
questions (is this aligned, contiguous, in bounds, the same for every thread?) are answered by looking at it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from nautilus.ir.node import Expr, Node

INT32_MAX = 2**31 - 1
_REMEMBERED = 1024  # divisions; a lowering asks for the same few again and again
_SERIALS = itertools.count()


class Arithmetic:
    """The operators of indices and their atoms."""

    lo: int
    hi: int  # inclusive
    vars: frozenset[Var]

    def __add__(self, other: IndexLike) -> Index:
        if not isinstance(other, Arithmetic) and not hasattr(other, "__index__"):
            return NotImplemented  # a front-end value or a `Symbolic`, whose reflected operator takes over
        left, right = index(self), index(other)
        terms, offset = left.terms + right.terms, left.offset + right.offset
        return linear(terms, offset) if left.terms and right.terms else Index(terms, offset)

    def __mul__(self, factor: int) -> Index:
        if not hasattr(factor, "__index__"):
            return NotImplemented
        own = index(self)
        terms = tuple((atom, weight * factor) for atom, weight in own.terms if factor)
        return Index(terms, own.offset * factor)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: int) -> Index:
        return NotImplemented if isinstance(divisor, Symbolic) else _quotient(index(self), divisor)

    def __mod__(self, divisor: int) -> Index:
        return NotImplemented if isinstance(divisor, Symbolic) else _remainder(index(self), divisor)

    def __xor__(self, other: IndexLike) -> Index:
        return _xor(index(self), index(other))


IndexLike = Arithmetic | int


class Symbolic:
    """A whole number that is known only at run time. `sizes.Extent` gives it its arithmetic."""

    symbolic: Index


class Atom(Arithmetic):
    """A term of an index that is not itself a sum: a variable, a quotient, a remainder and so on."""

    text: str  # also orders the terms of a sum, so that generated code is the same in every process
    serial = 0
    is_dynamic = False  # it is, or its range ends at, a size that is given at run time

    @property
    def operands(self) -> tuple[Index, ...]:
        return ()

    def rebuild(self, *operands: Index) -> Index:
        return index(self)

    def joined(self, weights: Mapping[Atom, int]) -> Index | None:
        """A sum that holds this atom, in a shorter form, if another of its terms is the next digit."""
        return None

    def value_at(self, values: Mapping[Any, Any], compute: Callable[[Expr], Any] | None) -> Any:
        raise ValueError(f"{self} depends on data")

    def __repr__(self) -> str:
        return self.text


class Var(Atom):
    """A variable that takes `extent` values from `lo` upward. Two variables are never equal."""

    def __init__(self, name: str, extent: int, lo: int = 0) -> None:
        self.name = self.text = name
        self.is_dynamic = isinstance(extent, Symbolic)
        self.extent, self.lo, self.hi = extent, lo, lo + max(greatest(extent), 1) - 1
        self.serial = next(_SERIALS)
        self.vars = frozenset([self])

    @property
    def most(self) -> int:
        """How many values it may take, whatever the sizes are. Room for them is counted by this."""
        return self.hi - self.lo + 1

    @property
    def vanishes(self) -> bool:
        """Whether indices replace it by its only value."""
        return self.extent == 1

    @property
    def plain(self) -> Var:
        return self


class UnitAxis(Var):
    """An axis of extent 1 that does not vanish, so that a formula keeps the form it has at other sizes."""

    def __init__(self, name: str) -> None:
        super().__init__(name, 1)
        self._plain = Var(name, 1)

    @property
    def vanishes(self) -> bool:
        return False

    @property
    def plain(self) -> Var:
        """Its ordinary twin, which indices replace by 0."""
        return self._plain


def lasting_axis(name: str, extent: int) -> Var:
    """An axis that stays in the indices that use it, whatever its extent."""
    return UnitAxis(name) if extent == 1 else Var(name, extent)


class Quotient(Atom, Node):
    __match_args__ = ("operand", "divisor")

    def __init__(self, operand: Index, divisor: int) -> None:
        self.operand, self.divisor, self.vars = operand, divisor, operand.vars
        self.lo, self.hi = operand.lo // divisor, operand.hi // divisor
        self.text = f"{_bracketed(operand)} // {divisor}"

    @property
    def operands(self) -> tuple[Index, ...]:
        return (self.operand,)

    def rebuild(self, *operands: Index) -> Index:
        return operands[0] // self.divisor


class Remainder(Atom, Node):
    __match_args__ = ("operand", "divisor")

    def __init__(self, operand: Index, divisor: int) -> None:
        self.operand, self.divisor, self.vars = operand, divisor, operand.vars
        self.lo, self.hi = 0, divisor - 1
        self.text = f"{_bracketed(operand)} % {divisor}"

    @property
    def operands(self) -> tuple[Index, ...]:
        return (self.operand,)

    def rebuild(self, *operands: Index) -> Index:
        return operands[0] % self.divisor

    def joined(self, weights: Mapping[Atom, int]) -> Index | None:
        return _join_digits(self, weights)


class Xor(Atom, Node):
    """Of two indices that are never negative. Swizzles use it."""

    __match_args__ = ("left", "right")

    def __init__(self, left: Index, right: Index) -> None:
        self.left, self.right, self.vars = left, right, left.vars | right.vars
        self.lo, self.hi = 0, left.hi | (1 << right.hi.bit_length()) - 1
        self.text = f"({_bracketed(left)} ^ {_bracketed(right)})"

    @property
    def operands(self) -> tuple[Index, ...]:
        return self.left, self.right

    def rebuild(self, *operands: Index) -> Index:
        return operands[0] ^ operands[1]


class Fused(Atom, Node):
    """A fused axis, kept whole so that a tile of it can be recognised. Only the schedule level has these."""

    __match_args__ = ("operand",)

    def __init__(self, operand: Index) -> None:
        self.operand, self.vars, self.lo, self.hi = operand, operand.vars, operand.lo, operand.hi
        self.text = f"({operand})"

    @property
    def operands(self) -> tuple[Index, ...]:
        return (self.operand,)

    def rebuild(self, *operands: Index) -> Index:
        return index(Fused(operands[0])) if operands[0].terms else operands[0]


class Computed(Atom, Node):
    """An integer value that is no linear sum, such as `i * j` or `labels[i]`, used as a subscript.

    It must lie in `lo..hi` wherever it is evaluated; whoever makes one adds the guard that ensures this.
    """

    __match_args__ = ("value",)

    def __init__(self, value: Expr, lo: int, hi: int) -> None:
        self.value, self.vars, self.lo, self.hi = value, value.vars, lo, hi
        self.text = repr(value)


Term = tuple[Atom, int]


class Index(Arithmetic, Expr):
    """`offset + Σ weight · atom`. Make one with `index`, `linear` or the operators."""

    def __init__(self, terms: tuple[Term, ...], offset: int) -> None:
        self.terms, self.offset = terms, offset
        self.lo = self.hi = offset
        self.vars = frozenset()
        self._computed: tuple[Expr, ...] = ()
        self.is_dynamic = False
        for atom, weight in terms:
            self.lo += weight * (atom.lo if weight > 0 else atom.hi)
            self.hi += weight * (atom.hi if weight > 0 else atom.lo)
            self.vars |= atom.vars
            self.is_dynamic |= atom.is_dynamic
            if isinstance(atom, Computed):
                self._computed += (atom.value,)
            for operand in atom.operands:
                self._computed += operand._computed
                self.is_dynamic |= operand.is_dynamic
        self.dtype = "int32" if self.lo >= -INT32_MAX - 1 and self.hi <= INT32_MAX else "int64"

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is nothing more."""
        if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.offset:
            return self.terms[0][0]
        return None

    @property
    def alignment(self) -> int:
        """The greatest number known to divide every value; 0 if the value is always 0."""
        return math.gcd(self.offset, *(weight for _, weight in self.terms))

    @property
    def children(self) -> tuple[Expr, ...]:
        return self._computed

    def map_children(self, change: Callable[[Expr], Expr]) -> Index:
        def changed(atom: Atom) -> Atom | None:
            if isinstance(atom, Computed) and (value := change(atom.value)) is not atom.value:
                return Computed(value, atom.lo, atom.hi)
            return None

        return self.replace(changed) if self._computed else self

    def atoms(self) -> Iterable[Atom]:
        """The atoms at every depth."""
        for atom, _ in self.terms:
            yield atom
            for operand in atom.operands:
                yield from operand.atoms()

    def part(self, keep: Callable[[Atom], object]) -> Index:
        """The terms whose atom passes `keep`, without the offset."""
        return Index(tuple(term for term in self.terms if keep(term[0])), 0)

    def replace(self, replacement: Callable[[Atom], IndexLike | None]) -> Index:
        """With atoms replaced, outermost first. Where `replacement` gives None, the operands are tried."""
        terms: list[Term] = []
        offset, changed = self.offset, False
        for atom, weight in self.terms:
            new = replacement(atom)
            if new is None:
                old = atom.operands
                if not old or (operands := tuple([x.replace(replacement) for x in old])) == old:
                    terms.append((atom, weight))
                    continue
                new = atom.rebuild(*operands)
            new, changed = index(new), True
            terms += [(inner, factor * weight) for inner, factor in new.terms]
            offset += new.offset * weight
        return linear(terms, offset) if changed else self

    def substitute(self, values: Mapping[Var, IndexLike]) -> Index:
        """For indices with no `Computed` atom; `expr.substitute` takes any."""
        if self.vars.isdisjoint(values):
            return self
        return self.replace(lambda atom: values.get(atom) if isinstance(atom, Var) else None)

    def evaluate(self, values: Mapping[Any, Any], compute: Callable[[Expr], Any] | None = None) -> Any:
        """The value for integers or NumPy arrays of them. `compute` evaluates `Computed` atoms."""
        total: Any = self.offset
        for atom, weight in self.terms:
            match atom:
                case Var():
                    value = values[atom]
                case Quotient(operand, divisor):
                    value = operand.evaluate(values, compute) // divisor
                case Remainder(operand, divisor):
                    value = operand.evaluate(values, compute) % divisor
                case Xor(left, right):
                    value = left.evaluate(values, compute) ^ right.evaluate(values, compute)
                case Fused(operand):
                    value = operand.evaluate(values, compute)
                case Computed(expression) if compute:
                    value = compute(expression)
                case _:
                    value = atom.value_at(values, compute)
            total = total + (value if weight == 1 else value * weight)
        return total

    def __repr__(self) -> str:
        parts = [(w, atom.text if abs(w) == 1 else f"{atom.text} * {abs(w)}") for atom, w in self.terms]
        if self.offset or not parts:
            parts.append((self.offset, str(abs(self.offset))))
        parts.sort(key=lambda part: part[0] < 0)
        text = " ".join(f"{'-' if weight < 0 else '+'} {part}" for weight, part in parts)
        return text[2:] if text[0] == "+" else f"0 {text}" if self.terms else str(self.offset)


def _bracketed(operand: Index) -> str:
    return repr(operand) if operand.atom else f"({operand})"


def index(value: IndexLike) -> Index:
    if isinstance(value, Index):
        return value
    if isinstance(value, Atom):
        constant = value.vanishes if isinstance(value, Var) else value.lo == value.hi
        return Index((), value.lo) if constant else Index(((value, 1),), 0)
    assert not isinstance(value, Arithmetic)
    return value.symbolic if isinstance(value, Symbolic) else Index((), int(value))


def as_written(subscript: Index) -> Expr:
    """Without the brackets around a value that is no linear sum."""
    return subscript.atom.value if isinstance(subscript.atom, Computed) else subscript


def greatest(extent: int) -> int:
    """Of an extent that may follow a size given at run time."""
    return extent.symbolic.hi if isinstance(extent, Symbolic) else extent


def least(extent: int) -> int:
    return extent.symbolic.lo if isinstance(extent, Symbolic) else extent


def linear(terms: Iterable[Term], offset: int = 0) -> Index:
    weights: dict[Atom, int] = {}
    for atom, weight in terms:
        weights[atom] = weights.get(atom, 0) + weight
    if len(weights) > 1:
        for low, weight in weights.items():
            if weight and (joined := low.joined(weights)) is not None:
                return joined + offset
    ordered = sorted(weights.items(), key=lambda term: (-abs(term[1]), term[0].text, term[0].serial))
    return Index(tuple(term for term in ordered if term[1]), offset)


def _join_digits(low: Remainder, weights: Mapping[Atom, int]) -> Index | None:
    """x // n * n + x % n = x, and x // n % m * n + x % n = x % (n * m)."""
    n, weight = low.divisor, weights[low]
    for high, high_weight in weights.items():
        if high_weight != weight * n or high.vars != low.vars:
            continue
        # A remainder drops inner remainders that its quotient keeps, so the two may spell x differently.
        above = high.operand.atom if isinstance(high, Remainder) else high
        is_same = isinstance(above, Quotient) and above.divisor == n and (above.operand % n).atom is low
        x = above.operand if is_same and isinstance(above, Quotient) else low.operand
        if high is (x // n).atom:
            whole = x
        elif isinstance(high, Remainder) and high.operand is x // n:
            whole = x % (n * high.divisor)
            if sum(bool(x.operands) for x, _ in whole.terms) > 1:  # it has come apart into two digits again
                continue
        else:
            continue
        return linear(term for term in weights.items() if term[0] not in (low, high)) + whole * weight
    return None


def separate(x: Index, n: int) -> tuple[Index, Index]:
    """(whole, rest) with x = whole * n + rest, where `whole` takes every term that n divides."""
    whole = Index(tuple((atom, weight // n) for atom, weight in x.terms if weight % n == 0), x.offset // n)
    return whole, Index(tuple(term for term in x.terms if term[1] % n), x.offset % n)


def _common_digit(x: Index, n: int) -> tuple[int, Index, Index] | None:
    """(g, high, low) with x = high * g + low and 0 <= low < g, for the greatest g > 1 that divides n."""
    for g in sorted({math.gcd(weight, n) for _, weight in x.terms} - {1}, reverse=True):
        high, low = separate(x, g)
        if (carry := low.lo // g) == low.hi // g:
            return g, high + carry, low - carry * g
    return None


@lru_cache(_REMEMBERED)
def _quotient(x: Index, n: int) -> Index:
    if n == 1:
        return x
    whole, rest = separate(x, n)  # (a * n + b) // n = a + b // n
    if rest.lo // n == rest.hi // n:
        return whole + rest.lo // n
    if digit := _common_digit(rest, n):  # (a * g + b) // (g * m) = a // m, for 0 <= b < g
        return whole + digit[1] // (n // digit[0])
    match rest.atom:
        case Quotient(inner, m):  # a // m // n = a // (m * n)
            return whole + inner // (m * n)
        case Remainder(inner, m) if m % n == 0:  # a % (n * k) // n = a // n % k
            return whole + inner // n % (m // n)
    if rest.lo < 0:  # shifted so that C's division, which rounds toward zero, gives the same
        return whole + rest.lo // n + Quotient(rest - rest.lo // n * n, n)
    return whole + Quotient(rest, n)


@lru_cache(_REMEMBERED)
def _remainder(x: Index, n: int) -> Index:
    _, rest = separate(x, n)  # (a * n + b) % n = b % n
    if rest.lo // n == rest.hi // n:
        return rest - rest.lo // n * n
    for atom, weight in rest.terms:
        if isinstance(atom, Remainder) and atom.divisor * weight % n == 0:  # a % (n * k) % n = a % n
            merged = rest + (atom.operand - atom) * weight
            if merged.dtype != "int32":  # weights multiply with each level of nesting
                merged = linear(((inner, factor % n) for inner, factor in merged.terms), merged.offset)
            return merged % n
    if digit := _common_digit(rest, n):  # (a * g + b) % (g * m) = a % m * g + b, for 0 <= b < g
        g, high, low = digit
        return high % (n // g) * g + low
    return index(Remainder(rest - min(rest.lo // n, 0) * n, n))


def _xor(left: Index, right: Index) -> Index:
    assert left.lo >= 0 and right.lo >= 0
    if not left.terms and not right.terms:
        return index(left.offset ^ right.offset)
    if left.hi == 0 or right.hi == 0:
        return left + right
    high, low = separate(left, reach := 1 << right.hi.bit_length())
    if high.hi > 0 and 0 <= low.lo <= low.hi < reach and high.lo >= 0:  # the bits above `right` pass through
        return high * reach + (low ^ right)
    return index(Xor(left, right))


def unfuse(x: Index) -> Index:
    """Without its `Fused` brackets, and simplified as far as that allows."""
    return x.replace(lambda atom: unfuse(atom.operand) if isinstance(atom, Fused) else None)


def flatten(coordinates: Iterable[IndexLike], shape: Iterable[int]) -> Index:
    """The row-major position of `coordinates` in `shape`."""
    position = index(0)
    for coordinate, extent in zip(coordinates, shape, strict=True):
        position = position * extent + coordinate
    return position


def unflatten(position: IndexLike, shape: Iterable[int]) -> tuple[Index, ...]:
    """The inverse of `flatten`. The first coordinate does not wrap, so that overshoot shows there."""
    extents = [max(extent, 1) for extent in shape]
    strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    digits = [index(position) // stride for stride in strides]
    return tuple(digit % extents[axis] if axis else digit for axis, digit in enumerate(digits))
