"""What a user holds in Python: values with operators, and tensors that can be subscripted."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from nautilus import algebra
from nautilus.errors import DefinitionError
from nautilus.frontends.core import limits
from nautilus.frontends.core.bounds import check_bounds
from nautilus.frontends.core.build import apply
from nautilus.frontends.core.dynamic import as_extent
from nautilus.frontends.core.literals import literal
from nautilus.frontends.core.loads import load, place_in
from nautilus.frontends.core.names import type_named
from nautilus.frontends.core.operands import (
    Flexible,
    Operand,
    common_type,
    convert,
    own_value,
    truth_of,
    wider,
    written_cast,
)
from nautilus.frontends.core.recurrences import carrying
from nautilus.frontends.core.reductions import ReductionRange
from nautilus.frontends.core.unit_axes import fold, folded
from nautilus.ir import tensor as math_level
from nautilus.ir.expr import Put, const
from nautilus.ir.index import Arithmetic, Symbolic, Var, index, least
from nautilus.ir.node import Expr
from nautilus.ir.scatter import element_by_element, riding
from nautilus.ir.sizes import Extent


def _unary(name: str) -> Callable[[object], Value]:
    return lambda self: call(name, self)


def _binary(name: str) -> Callable[[object, object], Value]:
    return lambda self, other: call(name, self, other)


def _both_ways(name: str) -> tuple[Callable[[object, object], Value], Callable[[object, object], Value]]:
    return _binary(name), lambda self, other: call(name, other, self)


class Value:
    """A scalar in a formula. Conditions combine with `&`, `|` and `~`."""

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operator to this class

    def __init__(self, operand: Operand) -> None:
        self.operand = operand

    @property
    def dtype(self) -> str:
        return common_type(self.operand)

    def astype(self, dtype: object) -> Value:
        return Value(written_cast(self.operand, type_named(dtype)))

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("bitand")
    __or__, __ror__ = _both_ways("bitor")
    __xor__, __rxor__ = _both_ways("bitxor")
    __lshift__, __rlshift__ = _both_ways("shl")
    __rshift__, __rrshift__ = _both_ways("shr")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("invert")
    __hash__ = object.__hash__

    def __pos__(self) -> Value:
        return self

    def __bool__(self) -> NoReturn:
        raise DefinitionError(
            "A value in a formula is not known yet, so Python cannot branch on it.",
            "Use nt.where, nt.max and nt.min. Join conditions with & | ~, as in (0 <= i) & (i < n).",
        )

    def __float__(self) -> NoReturn:
        raise DefinitionError(
            "A value in a formula is not known yet, so it is no Python number.",
            "Use nt.exp and the like in place of math.exp, and .astype to convert.",
        )

    def __repr__(self) -> str:
        return repr(own_value(self.operand))


class ReduceAxis(Value):
    """An index to reduce over. A schedule knows it by `var`."""

    def __init__(self, loop: ReductionRange) -> None:
        super().__init__(loop.value)
        self.loop, self.var = loop, loop.var.plain


class Tensor(math_level.Tensor):
    def __getitem__(self, subscripts: object) -> Value:
        listed = subscripts if isinstance(subscripts, tuple | list) else [subscripts]
        return Value(load(self, [operand_of(subscript) for subscript in listed]))

    def __call__(self, *subscripts: object) -> Value:
        """TVM's other spelling, as in `lambda *i: A(*i)`."""
        return self[subscripts]

    # A scalar needs no subscripts. For any other tensor, these raise an error that asks for them.
    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __pow__, __rpow__ = _both_ways("pow")
    __neg__ = _unary("neg")

    def __matmul__(self, other: object) -> NoReturn:
        raise DefinitionError("Tensors have no @.", 'Write nt.einsum("ik,kj->ij", A, B).')

    __iter__ = None  # or Python would subscript it with 0, 1, 2, ... for ever

    def _repr_latex_(self) -> str:
        """For notebooks: its formula, after those of all that it needs."""
        return algebra.display(math_level.in_order([self]))


class Input(Tensor, math_level.Input):
    pass


class Compute(Tensor, math_level.Compute):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Detached(Compute):
    """Its formula passes no gradient back. To all but `grad` it is a stage like any other."""

    custom: str = ""  # names a gradient that it has instead, and that the program does not hold


class Scatter(Compute, math_level.Scatter):
    pass


class Program(math_level.Program):
    def _repr_latex_(self) -> str:
        return algebra.display(self.tensors)


def operand_of(value: object) -> Operand:
    match value:
        case Value():
            return value.operand
        case Symbolic():
            return value.symbolic
        case Arithmetic():
            return index(value)
        case np.generic() if isinstance(number := value.item(), int | float):
            return number
        case int() | float():
            return literal(value)
        case math_level.Tensor(shape=()):
            return load(value, [])
        case math_level.Tensor():
            raise DefinitionError(
                f"{value.name} is a whole tensor.", "Read one element of it, by subscripts."
            )
    raise DefinitionError(
        f"A formula cannot hold a {type(value).__name__}.",
        "It is made of numbers, indices and single elements of tensors.",
    )


def call(name: str, *arguments: object) -> Value:
    return Value(apply(name, *map(operand_of, arguments)))


def shape_of(name: str, sizes: object) -> tuple[int, ...]:
    """Takes one size or several. A float will do if it is whole, as `1e6` is."""
    sizes = sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
    shape = []
    for size in sizes if isinstance(sizes, Iterable) and not isinstance(sizes, str) else [sizes]:
        number = size.item() if isinstance(size, np.generic) else size
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        if isinstance(number, Value | Expr | Flexible):
            operand = number.operand if isinstance(number, Value) else number
            number = own_value(operand) if (extent := as_extent(operand)) is None else extent
        if isinstance(number, Extent):
            if least(number) < 0:
                raise DefinitionError(
                    f"{name} has the size {number}, which can be negative.", "Raise the min."
                )
        elif type(number) is not int or literal(number) < 0:
            raise DefinitionError(
                f"{name} is given the size {number!r}.",
                "A size is a whole number, 0 or more." + " Divide with //." * isinstance(number, float),
            )
        shape.append(number)
        limits.check_shape(name, shape)
    return tuple(shape)


def define(
    name: str,
    axes: Sequence[Var],
    formula: Operand,
    dtype: str | None,
    line: int | None = None,
    any_order: bool = False,
    old: math_level.Tensor | None = None,
    own: math_level.Tensor | None = None,
    detached: bool = False,
    custom: str = "",
) -> Compute:
    """The stage that holds `formula` at every value of `axes`, in `dtype` or else in its own type.

    It overwrites the input `old`. In the formula of a recurrence, `own` stands for the stage itself.
    """
    body = convert(formula, dtype or common_type(formula))
    _check_formula(name, body, axes)
    body = carrying(body, own, axes) if own else body
    shape, kind = shape_of(name, [axis.extent for axis in axes]), Detached if detached else Compute
    stage = kind(name, shape, body.dtype, tuple(axes), body, line=line, any_order=any_order, old=old)
    return folded(replace(stage, custom=custom) if isinstance(stage, Detached) else stage)


def define_scatter(
    target: math_level.Tensor,
    updates: Sequence[Var],
    subscripts: Sequence[Operand],
    value: Operand,
    *,
    adds: bool,
    in_place: bool,
    condition: Operand = True,
    line: int | None = None,
) -> Scatter:
    """At each value of `updates`, `value` goes to an element of `target`, or of zeros that are like it."""
    at, inside = place_in(target, subscripts, guards_all=True)
    wide = wider(target.dtype, common_type(value, const(0, target.dtype))) if adds else target.dtype
    where = truth_of(apply("and", condition, inside))
    put = Put("add" if adds else "last", at, convert(value, wide), where)
    _check_formula(target.name, put, updates)
    plain, updates, old = fold(put), tuple(axis.plain for axis in updates), target if in_place else None
    assert isinstance(plain, Put)
    limits.check_shape(f"The updates of {target.name}", [axis.extent for axis in updates])
    names = {dimension: axis.name for axis, dimension in riding(plain, updates).items()}
    axes = tuple(Var(names.get(n, f"axis{n}"), extent) for n, extent in enumerate(target.shape))
    body = element_by_element(plain, updates, axes, old, target.dtype)
    return Scatter(
        target.name, target.shape, target.dtype, axes, body, line=line, old=old, updates=updates, put=plain
    )


def _check_formula(name: str, body: Expr, axes: Sequence[Var]) -> None:
    limits.check_operations(body)
    if stray := sorted(var.name for var in body.vars.difference(axes)):
        raise DefinitionError(
            f"{name} uses the index {stray[0]}, which is neither its own nor reduced.",
            f"Reduce over it, as in nt.sum(..., axis={stray[0]}).",
        )
    check_bounds(body, axes)
