"""Formulas that are on their way to being text. They keep a person's spelling, which the Math level does not.

Y = compute(X.shape, "float32", lambda i, j: formula("gelu(x) + b", x=X[i, j], b=bias[j]))
"""

from __future__ import annotations

import ast
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce

from nautilus.ir.dtypes import Number
from nautilus.ir.index import Arithmetic, Index, Symbolic, Var, index
from nautilus.ir.sizes import ends

Shape = Sequence[int]
_AXIS_NAMES = ("", "i", "ij", "bij", "bhij", "bghij")
_SERIALS = itertools.count()


@dataclass(frozen=True, eq=False)
class Term:
    parts: tuple[Part, ...]

    def __add__(self, other: Value) -> Part:
        return formula("a + b", a=self, b=other)

    def __sub__(self, other: Value) -> Part:
        return formula("a - b", a=self, b=other)

    def __mul__(self, other: Value) -> Part:
        return formula("a * b", a=self, b=other)

    def __truediv__(self, other: Value) -> Part:
        return formula("a / b", a=self, b=other)


Part = Term | Index | Number
Value = Term | Arithmetic | Number  # an extent passes for an int


@dataclass(frozen=True, eq=False)
class Formula(Term):
    """A piece of notation, in which `names` stand for the parts."""

    template: str
    names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Read(Term):
    """The parts are its subscripts."""

    array: Array


@dataclass(frozen=True, eq=False)
class Cast(Term):
    """Of its one part. It is printed only where it changes something."""

    dtype: str


@dataclass(frozen=True, eq=False)
class Reduction(Term):
    """The parts are the term, the condition, the rank, and where each axis stops."""

    kind: str
    axes: tuple[Var, ...]


@dataclass(frozen=True, eq=False)
class Put(Term):
    """The body of a scatter. The parts are the value, the condition and the subscripts that are written."""

    axes: tuple[Var, ...]
    adds: bool


@dataclass(eq=False)
class Array:
    """It holds `body`, converted to `dtype`, at each value of `axes`. An input has no body."""

    shape: tuple[int, ...]
    dtype: str
    axes: tuple[Var, ...] = ()
    body: Part | None = None
    role: str = ""  # among the arrays of one operator, such as "mean"
    module: str = ""
    operator: str = ""  # as the user called it
    step: str = ""  # the ATen operator, which may be one of several for that call
    detached: bool = False  # no gradient flows back through it
    custom: str = ""  # of one that is detached: what gives it a gradient in PyTorch all the same
    as_update: tuple[Array, Put] | None = None  # the same values, as a scatter into another array
    serial: int = field(default_factory=lambda: next(_SERIALS))  # above those of the arrays that it reads

    def __getitem__(self, at: Value | Sequence[Value]) -> Read:
        subscripts = at if isinstance(at, Sequence) else [at]
        assert len(subscripts) == self.rank
        return Read(tuple(x if isinstance(x, Term) else index(x) for x in subscripts), self)  # type: ignore[arg-type]

    def broadcast(self, at: Sequence[Value]) -> Read:
        """Its element at `at`, by PyTorch's rule for arrays with fewer or shorter axes."""
        return self[[0 if n == 1 else x for n, x in zip(self.shape, at[len(at) - self.rank :], strict=True)]]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def names(self) -> list[str]:
        return [axis.name for axis in self.axes] or axis_names(self.rank)


def axis_names(rank: int) -> list[str]:
    return list(_AXIS_NAMES[rank]) if rank < len(_AXIS_NAMES) else [f"i{n}" for n in range(rank)]


def new_axes(shape: Shape, names: Iterable[str] = ()) -> tuple[Var, ...]:
    return tuple(map(Var, list(names) or axis_names(len(shape)), shape))


def compute(
    shape: Shape, dtype: str, element: Callable[..., Value], role: str = "", names: Iterable[str] = ()
) -> Array:
    axes = new_axes(shape, names)
    body = 0 if 0 in shape else part_of(element(*map(index, axes)))
    return Array(tuple(shape), dtype, axes, body, role)


def copy_of(array: Array, detached: bool = False, custom: str = "") -> Array:
    copy = compute(array.shape, array.dtype, lambda *at: array[at], names=array.names)
    return replace(copy, detached=detached, custom=custom)


def part_of(value: Value) -> Part:
    if isinstance(value, Arithmetic | Symbolic):
        exact = index(value)
        return exact if exact.terms else exact.offset
    return value


def formula(template: str, /, **operands: Value) -> Part:
    """Operands that the template does not name are dropped, and so are factors of 1."""
    parts = {name: part_of(value) for name, value in operands.items()}
    template = _without_factors(template, frozenset(name for name, part in parts.items() if part == 1))
    if template in parts:
        return parts[template]
    names = tuple(name for name in parts if name in mentions(template))
    return Formula(tuple(parts[name] for name in names), template, names)


@cache
def mentions(template: str) -> Mapping[str, int]:
    """How often each name stands for a value."""
    nodes = list(ast.walk(ast.parse(template)))
    functions = [node.func for node in nodes if isinstance(node, ast.Call)]
    return Counter(node.id for node in nodes if isinstance(node, ast.Name) and node not in functions)


@cache
def _without_factors(template: str, ones: frozenset[str]) -> str:
    class Dropper(ast.NodeTransformer):
        def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
            match self.generic_visit(node):
                case ast.BinOp(ast.Name(one), ast.Mult(), other) if one in ones:
                    return other
                case ast.BinOp(other, ast.Mult() | ast.Div(), ast.Name(one)) if one in ones:
                    return other
            return node

    return ast.unparse(Dropper().visit(ast.parse(template))) if ones else template


def cast(value: Value, dtype: str) -> Term:
    return Cast((part_of(value),), dtype)


def where(condition: Part, chosen: Value, other: Value) -> Part:
    if isinstance(condition, bool):
        return part_of(chosen if condition else other)
    return formula("a if c else b", a=chosen, c=condition, b=other)


def all_of(conditions: Iterable[Part]) -> Part:
    open_ones = {f"c{n}": condition for n, condition in enumerate(conditions) if condition is not True}
    if any(condition is False for condition in open_ones.values()):
        return False
    return formula(" and ".join(open_ones), **open_ones) if open_ones else True


def within(at: Index, stop: int, start: int = 0) -> Part:
    """`start <= at < stop`, less the sides that always hold."""
    (low, high), (least_over, most_over) = ends(at - start), ends(at - stop)
    if high.hi < 0 or least_over.lo >= 0:
        return False
    template = "start <= " * (low.lo < 0) + "at" + " < stop" * (most_over.hi >= 0)
    return template == "at" or formula(template, start=start, at=at, stop=stop)


def equal(left: Index, right: int) -> Part:
    gap = left - right
    return formula("a == b", a=left, b=right) if gap.terms else gap.offset == 0


def reduction(kind: str, term: Value, axes: Iterable[Var], where: Part = True, rank: Value = 0) -> Part:
    """An axis of extent 1 reads as 0, so it needs no loop."""
    loops = tuple(axis for axis in axes if axis.extent != 1)
    if not loops and where is True and not kind.startswith("arg"):
        return part_of(term)
    loops = loops or (Var("k", 1),)
    stops = (index(axis.extent) for axis in loops)
    return Reduction((part_of(term), where, part_of(rank), *stops), kind, loops)


def prefix(kind: str, term: Value, axis: Var, last: Index, where: Part = True) -> Part:
    """The reduction over the values of `axis` up to `last`."""
    return Reduction((part_of(term), where, 0, last + 1), kind, (axis,))


def total(term: Value, axes: Iterable[Var], where: Part = True) -> Part:
    return reduction("sum", term, axes, where)


def product(factors: Iterable[Value]) -> Value:
    one: Value = 1
    return reduce(lambda a, b: formula("a * b", a=a, b=b), factors, one)


def walk(part: Part) -> Iterator[Part]:
    """Its parts at every depth, each as often as the text would show it."""
    yield part
    if isinstance(part, Term):
        for position, inner in enumerate(part.parts):
            for _ in range(mentions(part.template)[part.names[position]] if isinstance(part, Formula) else 1):
                yield from walk(inner)


def reads(part: Part) -> list[Read]:
    return [node for node in walk(part) if isinstance(node, Read)]


def substitute(part: Part, values: Mapping[Var, Part]) -> Part:
    """An axis that is given more than an index must stand alone wherever it is used."""
    if isinstance(part, Term):
        return replace(part, parts=tuple(substitute(inner, values) for inner in part.parts))
    if not isinstance(part, Index):
        return part
    if isinstance(part.atom, Var):
        return values.get(part.atom, part)
    return part.substitute(values)  # type: ignore[arg-type]
