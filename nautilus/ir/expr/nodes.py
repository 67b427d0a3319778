"""Constants, operators, loads and reductions, and the constructors that fold them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Protocol

from nautilus.ir import dtypes
from nautilus.ir.dtypes import Number
from nautilus.ir.expr.operators import COMBINERS, COMPARISONS, SYMBOLS, UNIFORM
from nautilus.ir.expr.sharing import text_with_names
from nautilus.ir.expr.traversal import as_index, walk
from nautilus.ir.index import Index, Symbolic, Var, greatest, index, least
from nautilus.ir.node import Expr
from nautilus.ir.sizes import by_size, ends, is_extent, lower_bound

_MOST_FOLDED_ATOMS = 100  # indices share nothing, so folding a chain of hash steps would blow up


class Source(Protocol):
    """What can be loaded from: a tensor, a tile or a buffer, according to the level."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...


class Const(Expr):
    """Make one with `const`. An int32 constant is an `Index` instead."""

    __match_args__ = ("value",)

    def __init__(self, literal: str, dtype: str) -> None:  # keyed by text, since 0.0 == -0.0 and nan != nan
        self.dtype, self.vars = dtype, frozenset()
        self.value: Number = float(literal) if dtype in dtypes.FLOATS else int(literal)
        if dtype == "bool":
            self.value = bool(self.value)

    def __repr__(self) -> str:
        return str(dtypes.to_numpy("float32").type(self.value) if self.dtype == "float32" else self.value)


class Op(Expr):
    """One of `operators`, `where` or `cast`; once lowered, `fma` or `shuffle_xor`. See `op`."""

    __match_args__ = ("name", "operands")

    def __init__(self, name: str, operands: tuple[Expr, ...], dtype: str) -> None:
        self.name, self.operands, self.dtype = name, operands, dtype
        self.vars = frozenset().union(*(operand.vars for operand in operands))

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands

    def map_children(self, change: Callable[[Expr], Expr]) -> Expr:
        changed = tuple(map(change, self.operands))
        if self.name == "cast":
            return cast(changed[0], self.dtype)
        if changed == self.operands:
            return self
        if self.name in COMPARISONS and all(isinstance(operand, Index) for operand in changed):
            return op(self.name, *changed)
        return op(self.name, *map(in_type_of, self.operands, changed))

    def __repr__(self) -> str:
        if text := text_with_names(self):
            return text
        if not _is_infix(self):
            name = self.dtype if self.name == "cast" else self.name
            return f"{name}({', '.join(map(repr, self.operands))})"
        parts = [f"({x!r})" if _is_infix(x) else repr(x) for x in self.operands]
        if self.name == "where":
            return f"{parts[1]} if {parts[0]} else {parts[2]}"
        return f" {SYMBOLS[self.name]} ".join(parts)


class Load(Expr):
    __match_args__ = ("source", "indices")

    def __init__(self, source: Source, indices: tuple[Index, ...]) -> None:
        self.source, self.indices, self.dtype = source, indices, source.dtype
        self.vars = frozenset().union(*(subscript.vars for subscript in indices))

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices

    def map_children(self, change: Callable[[Expr], Expr]) -> Expr:
        return Load(self.source, tuple(as_index(change(subscript)) for subscript in self.indices))

    def __repr__(self) -> str:
        return f"{self.source.name}[{', '.join(map(repr, self.indices)) or '()'}]"


class Reduce(Expr):
    """`kind` of `term` over the values of `axes` at which `where` holds. Only the Math level has these.

    Axes start at 0 and have fixed extents: a bound that depends on an index is part of `where`.
    `argmax` and `argmin` have one axis, and give the first best value of it.
    """

    __match_args__ = ("kind", "term", "axes", "where")

    def __init__(self, kind: str, term: Expr, axes: tuple[Var, ...], where: Expr) -> None:
        self.kind, self.term, self.axes, self.where = kind, term, axes, where
        self.dtype = term.dtype if kind in COMBINERS else "int32"
        self.vars = (term.vars | where.vars) - set(axes)

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.where, self.term

    def map_children(self, change: Callable[[Expr], Expr]) -> Expr:
        return self.over(self.axes, change(self.term), change(self.where))

    def over(self, axes: tuple[Var, ...], term: Expr, where: Expr) -> Reduce:
        """The same kind of reduction, of other terms."""
        return Reduce(self.kind, term, axes, where)

    @property
    def count(self) -> int:
        """The most terms that it may have, counting those that `where` leaves out."""
        return math.prod(greatest(axis.extent) for axis in self.axes)

    @property
    def may_be_empty(self) -> bool:
        return self.where is not TRUE or not all(least(axis.extent) for axis in self.axes)

    def __repr__(self) -> str:
        loops = " ".join(f"for {axis} in range({axis.extent})" for axis in self.axes)
        return f"{self.kind}({self.term} {loops}{'' if self.where is TRUE else f' if {self.where}'})"


class Ranked(Reduce):
    """A maximum or minimum over one axis, or its index, once the `rank` best terms are left out."""

    def __init__(self, kind: str, term: Expr, axes: tuple[Var, ...], where: Expr, rank: Index) -> None:
        super().__init__(kind, term, axes, where)
        self.rank = rank
        self.vars |= rank.vars

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.where, self.term, self.rank

    def map_children(self, change: Callable[[Expr], Expr]) -> Expr:
        return Ranked(
            self.kind, change(self.term), self.axes, change(self.where), as_index(change(self.rank))
        )

    def over(self, axes: tuple[Var, ...], term: Expr, where: Expr) -> Reduce:
        return Ranked(self.kind, term, axes, where, self.rank)

    @property
    def may_be_empty(self) -> bool:
        return super().may_be_empty or least(self.axes[0].extent) <= self.rank.hi

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix(')')}, rank={self.rank})"


class Carried(Expr):
    """In a recurrence: the stage's own value, `offset` steps from this element along the axis `at`."""

    __match_args__ = ("at", "offset")

    def __init__(self, at: Index, offset: int, dtype: str) -> None:
        self.at, self.offset, self.dtype, self.vars = at, offset, dtype, at.vars

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.at,)

    def map_children(self, change: Callable[[Expr], Expr]) -> Expr:
        return Carried(as_index(change(self.at)), self.offset, self.dtype)

    def __repr__(self) -> str:
        return f"own[{self.at + self.offset}]"


class Put(Expr):
    """The whole formula of a scatter: where `where` holds, `value` goes to the element `at`.

    If several go to one, `merge` says that they "add" up or the "last" wins. It is "none" if none can meet.
    """

    __match_args__ = ("merge", "at", "value", "where")

    def __init__(self, merge: str, at: tuple[Index, ...], value: Expr, where: Expr) -> None:
        self.merge, self.at, self.value, self.where, self.dtype = merge, at, value, where, value.dtype
        self.vars = frozenset().union(*(child.vars for child in self.children))

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.where, self.value, *self.at

    def map_children(self, change: Callable[[Expr], Expr]) -> Expr:
        at = tuple(as_index(change(subscript)) for subscript in self.at)
        return Put(self.merge, at, in_type_of(self.value, change(self.value)), change(self.where))

    def __repr__(self) -> str:
        condition = "" if self.where is TRUE else f" if {self.where}"
        return f"[{', '.join(map(repr, self.at))}] {'+' * (self.merge == 'add')}= {self.value}{condition}"


def _is_infix(x: Expr) -> bool:
    if isinstance(x, Index):
        return bool(x.terms) and not isinstance(x.atom, Var)
    return isinstance(x, Op) and (x.name in SYMBOLS or x.name == "where")


def const(value: Number, dtype: str) -> Expr:
    if isinstance(value, Symbolic):
        return cast(value.symbolic, dtype)
    held = dtypes.represent(value, dtype)
    if dtype == "int32":
        return index(int(held))
    return Const(repr(held if dtype in dtypes.FLOATS else int(held)), dtype)


TRUE, FALSE = const(True, "bool"), const(False, "bool")


def constant_value(x: Expr) -> Number | None:
    if isinstance(x, Index):
        return None if x.terms else x.offset
    return x.value if isinstance(x, Const) else None


def identity(combiner: str, dtype: str) -> Expr:
    lowest, highest = dtypes.limits(dtype)
    return const({"add": 0, "mul": 1, "max": lowest, "min": highest}[combiner], dtype)


def cast(x: Expr, dtype: str) -> Expr:
    if x.dtype == dtype:
        return x
    value = constant_value(x)
    if value is not None and (dtype in dtypes.FLOATS or x.dtype not in dtypes.FLOATS):
        return const(value, dtype)
    match x:  # widening and then narrowing again changes nothing, but for an infinity in 8 bits
        case Op("cast", (inner,)) if inner.dtype == dtype and x.dtype == dtypes.arithmetic_type(dtype):
            if dtype != "float8_e5m2":
                return inner
    return Op("cast", (x,), dtype)


def op(name: str, *operands: Expr) -> Expr:
    """Folds index arithmetic and logic, and leaves floats alone: `x - x` is not 0 for every x."""
    match name, operands:
        case "where", (condition, chosen, other):
            if condition is TRUE or chosen is other:
                return chosen
            return other if condition is FALSE else Op(name, operands, chosen.dtype)
        case "and", (left, right) if FALSE in operands or TRUE in operands or left is right:
            return FALSE if FALSE in operands else right if left is TRUE else left
        case "or", (left, right) if FALSE in operands or TRUE in operands or left is right:
            return TRUE if TRUE in operands else right if left is FALSE else left
        case "not", (Const(value),):
            return const(not value, "bool")
        case "not", (Op("lt" | "le" as order, (Index() as left, Index() as right)),):
            return op("le" if order == "lt" else "lt", right, left)
        case "neg", (Index() as only,) if (-only).dtype == "int32":
            return -only
        case _, (Index() as left, Index() as right) if (folded := _fold(name, left, right)) is not None:
            return folded
    dtype = "bool" if name in COMPARISONS else "float32" if name == UNIFORM else operands[0].dtype
    return Op(name, operands, dtype)


def _fold(name: str, left: Index, right: Index) -> Expr | None:
    if name in COMPARISONS:
        low, high = _reach(left - right)
        samples = (low, high, min(max(low, 0), high))
        outcomes = {getattr(operator, name)(sample, 0) for sample in samples}
        return const(outcomes.pop(), "bool") if len(outcomes) == 1 else None
    result: Index | None = None
    if name in ("add", "sub"):
        result = getattr(operator, name)(left, right)
    elif name == "mul" and not (left.terms and right.terms):
        result = left * right.offset if left.terms else right * left.offset
    elif name in ("floordiv", "mod") and not right.terms and right.offset > 0:
        result = getattr(operator, name)(left, right.offset) if is_small(left) else None
    elif name == "mul" and (is_extent(left) or is_extent(right)):
        result = by_size(name, *sorted((left, right), key=is_extent))
    elif name in ("floordiv", "mod") and is_extent(right) and right.lo > 0 and is_small(left):
        result = by_size(name, left, right)
    elif name in ("max", "min") and not (gap := _reach(left - right))[0] < 0 < gap[1]:
        result = left if (gap[0] >= 0) == (name == "max") else right
    # Past int32 the result would change its type. The front end widens such operands first.
    return result if result is not None and result.dtype == "int32" else None


def _reach(value: Index) -> tuple[int, int]:
    if not value.is_dynamic:
        return value.lo, value.hi
    low, high = ends(value)
    return max(lower_bound(low), value.lo), min(-lower_bound(-high), value.hi)


def is_small(value: Index) -> bool:
    return next(itertools.islice(value.atoms(), _MOST_FOLDED_ATOMS, None), None) is None


def in_type_of(old: Expr, new: Expr) -> Expr:
    """`new`, cast to the type of `old` if they are indices: a ragged tile can widen one to int64."""
    return cast(new, old.dtype) if isinstance(old, Index) and isinstance(new, Index) else new


def loads(*roots: Expr) -> list[Load]:
    return [node for node in walk(*roots) if isinstance(node, Load)]
