"""The text of one line. It leaves out the casts, ranges and declarations that the parser would put back."""

from __future__ import annotations

import ast
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from typing import Any

from nautilus.errors import DefinitionError
from nautilus.frontends.core.loads import load
from nautilus.frontends.core.operands import Operand, typed, written_cast
from nautilus.frontends.notation.formula import FormulaReader
from nautilus.frontends.notation.printer import detached_text, index_text
from nautilus.frontends.torch.terms import Array, Cast, Formula, Part, Put, Read, Reduction, reads, substitute
from nautilus.ir import dtypes
from nautilus.ir.index import Index, Var, index
from nautilus.ir.node import Expr
from nautilus.ir.sizes import Size
from nautilus.ir.tensor import Input

_SPARE_NAMES = "klmpqrstuvabcdefg"


@dataclass(frozen=True)
class _Spelled:
    """`casts` stand around `tree`, the innermost first."""

    tree: ast.expr
    kind: str  # the type of `tree`, or its text if it is a number
    casts: tuple[str, ...] = ()

    @property
    def dtype(self) -> str:
        return (self.kind, *self.casts)[-1]

    @property
    def whole(self) -> ast.expr:
        return reduce(lambda tree, dtype: ast.Call(ast.Name(dtype), [tree], []), self.casts, self.tree)

    @property
    def text(self) -> str:
        return ast.unparse(self.whole)

    def uncast(self) -> _Spelled:
        return _Spelled(self.tree, self.kind, self.casts[:-1])


class Speller:
    """For the line of `array`. No index gets a `taken` name. The `squeezed` arrays show no axis of 1."""

    def __init__(
        self,
        array: Array,
        tensors: Mapping[Array, str],
        sizes: Mapping[Size, str],
        taken: Collection[str],
        squeezed: Collection[Array],
    ) -> None:
        self.array, self.tensors, self.sizes, self.taken = array, tensors, sizes, taken
        self.squeezed = squeezed
        self.axes: dict[Var, str] = {}
        self.extents: dict[Var, set[int]] = defaultdict(set)  # of the axes at which an index stands alone
        self.starts: dict[Var, Index] = {}  # of the ranges that do not start at 0
        self.is_evident = False  # the line needs no declaration

    def line(self, body: Part, is_update: bool) -> str:
        if isinstance(body, Put):
            return self._scatter(body)
        own = self._shown(self.array, self.array.axes)
        left = self._subscripted(self.array, self._bind(own))
        while isinstance(body, Cast) and body.dtype == self.array.dtype:
            (body,) = body.parts
        right, sign = self._spell(body), "="
        while right.casts[-1:] == (self.array.dtype,):
            right = right.uncast()
        text = right.text
        if isinstance(body, Reduction) and not is_update and self._is_plain_sum(body):
            text, sign = self._summand(body).text, "+="
        is_recurrence = any(read.array is self.array for read in reads(body))
        self.is_evident = right.dtype == self.array.dtype and self._are_evident(own) and not is_recurrence
        if is_update and any(len(self.extents[x]) == 1 and not self._are_evident([x]) for x in own):
            text = f"({text}{self._loops(own)})"  # or only as much would be written as is read
        return f"{left} {sign} {detached_text(text, self.array.custom) if self.array.detached else text}"

    def _shown(self, array: Array, subscripts: Sequence[Any]) -> list[Any]:
        return [
            at for at, n in zip(subscripts, array.shape, strict=True) if n != 1 or array not in self.squeezed
        ]

    def _scatter(self, put: Put) -> str:
        axes = [axis for axis in put.axes if axis.extent != 1]
        self._bind(axes)
        value, condition, *subscripts = put.parts
        left = self._subscripted(self.array, [self._spell(at).text for at in subscripts])
        on_left = set(self.extents).union(at.atom for at in subscripts if isinstance(at, Index))
        term, is_indirect = self._spell(value).text, any(reads(at) for at in subscripts)
        if not (condition is True and is_indirect and self._are_evident(axes) and on_left >= set(axes)):
            loops = self._loops(axes) or f" for {self._bind([Var('k', 1)])[0]} in range(1)"
            term = f"({term}{loops}{self._mask(condition)})"
        return f"{left} {'+' * put.adds}= {term}"

    def _bind(self, axes: Iterable[Var]) -> list[str]:
        names = []
        for axis in axes:
            if axis not in self.axes:
                wishes = itertools.chain([axis.name], _SPARE_NAMES, (f"i{n}" for n in itertools.count()))
                self.axes[axis] = next(
                    x for x in wishes if x not in self.taken and x not in self.axes.values()
                )
            names.append(self.axes[axis])
        return names

    def _are_evident(self, axes: Iterable[Var]) -> bool:
        return all(self.extents[axis] == {axis.extent} for axis in axes)

    def _is_plain_sum(self, node: Reduction) -> bool:
        _, condition, _, *stops = node.parts
        is_whole = all(stop is index(axis.extent) for axis, stop in zip(node.axes, stops, strict=True))
        return node.kind == "sum" and condition is True and is_whole and self._are_evident(node.axes)

    def _subscripted(self, array: Array, subscripts: Sequence[str]) -> str:
        return f"{self.tensors[array]}[{', '.join(subscripts) or '()'}]"

    def _loops(self, axes: Sequence[Var], stops: Sequence[Part] = ()) -> str:
        ends = (self._spell(stop).text for stop in stops or [index(axis.extent) for axis in axes])
        starts = (f"{self._spell(self.starts[x]).text}, " if x in self.starts else "" for x in axes)
        ranges = zip(axes, starts, ends, strict=True)
        return "".join(f" for {self.axes[x]} in range({start}{end})" for x, start, end in ranges)

    def _mask(self, condition: Part) -> str:
        return "" if condition is True else f" if {self._spell(condition).text}"

    def _spell(self, part: Part) -> _Spelled:
        match part:
            case Read():
                return self._read(part)
            case Cast((value,), dtype):
                inner = self._spell(value)
                is_whole = inner.dtype == "int32" or inner.dtype.lstrip("-").isdigit()
                if inner.dtype == dtype or (dtype == "int64" and is_whole and not reads(value)):
                    return inner  # arithmetic on indices is exact in any case
                return _Spelled(inner.tree, inner.kind, (*inner.casts, dtype))
            case Formula(parts, template, names):
                operands, kind = _with_fewest_casts(template, names, [self._spell(x) for x in parts])
                trees = {name: operand.whole for name, operand in zip(names, operands, strict=True)}
                return _Spelled(_filled(_tree(template), trees), kind)
            case Reduction((term, condition, rank, Index(terms=[(Var(), -1)]) as stop), kind, (axis,)):
                # A prefix of what is flipped is a suffix.
                flipped = [substitute(x, {axis: -axis + (axis.extent - 1)}) for x in (term, condition)]
                self.starts[axis] = -stop + axis.extent
                return self._spell(Reduction((*flipped, rank, index(axis.extent)), kind, (axis,)))
            case Reduction((_, condition, rank, *stops), kind, axes):
                self._bind(axes)
                summand = self._summand(part)
                text = f"{summand.text}{self._loops(axes, stops)}{self._mask(condition)}"
                text = text if rank == 0 else f"({text}), rank={self._spell(rank).text}"
                dtype = (
                    "int32" if kind.startswith("arg") else _with_fewest_casts(_like(kind), "x", [summand])[1]
                )
                return _Spelled(ast.Name(f"{kind}({text})"), dtype)
            case Index() if part.terms:
                return _Spelled(_tree(index_text(part, self.axes, self.sizes)), "int32")
        text = repr(part.offset if isinstance(part, Index) else part)
        return _Spelled(_tree(text), text)

    def _summand(self, node: Reduction) -> _Spelled:
        return _with_fewest_casts(_like(node.kind), "x", [self._spell(node.parts[0])])[0][0]

    def _read(self, read: Read) -> _Spelled:
        subscripts, own = [], self.array.axes
        places = list(enumerate(zip(read.parts, read.array.shape, strict=True)))
        for position, (at, extent) in self._shown(read.array, places):
            axis = at.atom if isinstance(at, Index) else None
            if (
                extent == 1
                and position < len(own)
                and own[position].extent == 1
                and own[position] in self.axes
            ):
                axis = own[position] if isinstance(at, Index) and at is index(0) else axis  # it had become 0
            if isinstance(axis, Var):
                self.extents[axis].add(extent)
            subscripts.append(self.axes[axis] if isinstance(axis, Var) else self._spell(at).text)
        return _Spelled(ast.Name(self._subscripted(read.array, subscripts)), read.array.dtype)


def _like(kind: str) -> str:
    """A formula with the type rules of this reduction."""
    return "max(x, x)" if kind in ("max", "min") else "x + x"


@lru_cache(4096)
def _tree(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _filled(node: ast.expr, values: Mapping[str, ast.expr]) -> ast.expr:
    """A copy, with the values in the places of their names."""

    def fill(value: object) -> object:
        if isinstance(value, list):
            return [fill(each) for each in value]
        return _filled(value, values) if isinstance(value, ast.expr) else value

    if isinstance(node, ast.Name):
        return values.get(node.id, node)
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):  # nested ones need no brackets
        tests = [_filled(value, values) for value in node.values]
        nested = (x.values if isinstance(x, ast.BoolOp) and isinstance(x.op, ast.And) else [x] for x in tests)
        flat = (test for each in nested for test in each)
        # Python's printer would put a later comparison in brackets.
        return ast.BoolOp(
            node.op, [ast.Name(ast.unparse(x)) if isinstance(x, ast.Compare) else x for x in flat]
        )
    return type(node)(**{name: x if name == "func" else fill(x) for name, x in ast.iter_fields(node)})  # type: ignore[arg-type]


def _with_fewest_casts(
    template: str, names: Sequence[str], operands: list[_Spelled]
) -> tuple[list[_Spelled], str]:
    """A cast goes if the parser makes the very same formula without it. Also gives that formula's type."""

    def meaning(given: Sequence[_Spelled]) -> Expr:
        return _meaning(template, tuple(zip(names, ((x.kind, *x.casts) for x in given), strict=True)))

    meant = meaning(operands)
    for position in range(len(operands)):
        with suppress(DefinitionError):
            while operands[position].casts:
                shorter = [*operands[:position], operands[position].uncast(), *operands[position + 1 :]]
                if meaning(shorter) is not meant:
                    break
                operands = shorter
    return operands, meant.dtype


@lru_cache(4096)
def _meaning(template: str, operands: tuple[tuple[str, tuple[str, ...]], ...]) -> Expr:
    values = {name: reduce(written_cast, casts, _stand_in(name, kind)) for name, (kind, *casts) in operands}
    return typed(FormulaReader(values, {}).read(_tree(template)))


def _stand_in(name: str, kind: str) -> Operand:
    if kind in dtypes.ALL:
        return _some_value(name, kind)
    return float(kind) if kind.lstrip("-") in (repr(math.inf), repr(math.nan)) else ast.literal_eval(kind)


@cache
def _some_value(name: str, dtype: str) -> Expr:
    return load(Input(name, (), dtype), [])
