"""The type rules. Both front ends build every expression here, and the result has each cast spelled out.

    apply("add", x, 1)      # for a bfloat16 x: float32(x) + 1.0
    apply("max", x, 0)      # a selection keeps its type: bfloat16(max(float32(x), 0.0))

A plain number has no type until it meets a value that has one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from nautilus.errors import DefinitionError
from nautilus.ir import dtypes
from nautilus.ir.dtypes import FLOATS, Number
from nautilus.ir.expr import BITWISE, COMPARISONS, FUNCTIONS, SYMBOLS, all_of, cast, const, op
from nautilus.ir.index import Index
from nautilus.ir.node import Expr
from nautilus.lang import limits, literals
from nautilus.lang.limits import checked

LARGEST_EXPANDED_POWER = 8

_WIDEST_FIRST = ("float64", "float32", "int64", "int32")
_MIRRORED = {"gt": "lt", "ge": "le"}
_ON_BOOLS = {"bitand": "and", "bitor": "or", "bitxor": "ne"}


@dataclass(frozen=True)
class Choice:
    """A choice among plain numbers, such as `0 if j <= i else -inf`. It adapts as they do."""

    condition: Expr
    chosen: Choice | Number
    other: Choice | Number
    numbers: tuple[Number, ...]


Operand = Expr | Choice | Number


def _numbers(operand: Operand) -> tuple[Number, ...]:
    if isinstance(operand, Expr):
        return ()
    return operand.numbers if isinstance(operand, Choice) else (operand,)


def _holds(dtype: str, number: Number) -> bool:
    if dtype in FLOATS or isinstance(number, bool):
        return True
    lowest, highest = dtypes.limits(dtype)
    return isinstance(number, int) and dtype != "bool" and lowest <= number <= highest


def common_type(*operands: Operand) -> str:
    """The type of a selection among `operands`. Arithmetic on them is done in its `arithmetic_type`."""
    types = {operand.dtype for operand in operands if isinstance(operand, Expr)} or {"bool"}
    widest = min(map(dtypes.arithmetic_type, types), key=_WIDEST_FIRST.index)
    dtype = types.pop() if len(types) == 1 else widest
    misfits = [number for operand in operands for number in _numbers(operand) if not _holds(dtype, number)]
    if not misfits:
        return dtype
    if any(isinstance(number, float) for number in misfits):
        return "float32"
    for wider in ("int32", "int64"):
        if all(_holds(wider, number) for number in misfits):
            return wider
    raise DefinitionError(f"{max(misfits, key=abs):.6g} does not fit in int64.", "Write it as a float.")


def convert(operand: Operand, dtype: str) -> Expr:
    if isinstance(operand, Choice):
        sides = convert(operand.chosen, dtype), convert(operand.other, dtype)
        return checked(op("where", operand.condition, *sides))
    if isinstance(operand, Expr):
        if dtype == "bool" and operand.dtype != "bool":
            return typed(apply("ne", operand, 0))
        return checked(cast(operand, dtype))
    if dtype in dtypes.INTEGERS and not math.isfinite(operand):
        raise DefinitionError(f"{dtype} has no {operand}.", "Use a float type, or a whole number.")
    return const(operand, dtype)


def typed(operand: Operand) -> Expr:
    """Numbers that meet no typed value are bool, int32 (int64 if need be) or float32."""
    return convert(operand, common_type(operand))


def where(condition: Operand, chosen: Operand, other: Operand) -> Operand:
    test = convert(condition, "bool")
    if isinstance(chosen, Expr) or isinstance(other, Expr):
        dtype = common_type(chosen, other)
        return checked(op("where", test, convert(chosen, dtype), convert(other, dtype)))
    if isinstance(condition, Number):
        return chosen if condition else other
    choice = Choice(test, chosen, other, _numbers(chosen) + _numbers(other))
    if len(choice.numbers) > limits.MAX_DEPTH:
        raise limits.too_deep()
    return choice


def apply(name: str, *operands: Operand) -> Operand:
    """Any operator or function of `nautilus.ir.expr`, or `gt`, `ge` or `invert`."""
    if name == "where":
        return where(*operands)
    if name in _MIRRORED:
        return apply(_MIRRORED[name], *reversed(operands))
    if name in ("and", "or", "not"):
        return _logic(name, operands)
    if name in (*BITWISE, "invert"):
        _require_integers(name, operands)
    numbers = [operand for operand in operands if isinstance(operand, Number)]
    if name == "invert":
        is_bool = common_type(*operands) == "bool"
        return apply("not", *operands) if is_bool else apply("bitxor", *operands, -1)
    if len(numbers) == len(operands):
        return literals.fold(name, *numbers)
    if name in COMPARISONS:
        operands = _with_whole_threshold(name, *operands)

    kept = common_type(*operands)
    if kept == "bool" and name in _ON_BOOLS:
        return apply(_ON_BOOLS[name], *operands)
    dtype = dtypes.arithmetic_type(kept)
    if dtype not in FLOATS and name in ("floor", "ceil"):
        return convert(operands[0], dtype)
    if dtype not in FLOATS and (name in ("div", *FUNCTIONS) or (name == "pow" and _is_negative(operands[1]))):
        dtype = "float32"
    values = [convert(operand, dtype) for operand in operands]
    if name == "pow" and isinstance(exponent := operands[1], Number) and _expands(exponent):
        return _multiplied_out(values[0], int(exponent))
    result = checked(op(name, *values))
    return convert(result, kept) if name in ("max", "min") else result


def _logic(name: str, operands: tuple[Operand, ...]) -> Operand:
    if all(isinstance(operand, Number) for operand in operands):
        return not operands[0] if name == "not" else all(operands) if name == "and" else any(operands)
    tests = [convert(operand, "bool") for operand in operands]
    return checked(all_of(tests) if name == "and" else op(name, *tests))


def _require_integers(name: str, operands: tuple[Operand, ...]) -> None:
    if common_type(0, *(x for x in operands if not isinstance(x, int))) in FLOATS:
        remedy = "A power is written **." if name == "bitxor" else "Convert the float first, as in int32(x)."
        raise DefinitionError(f"{SYMBOLS.get(name, '~')} takes integers, not floats.", remedy)


def _with_whole_threshold(name: str, left: Operand, right: Operand) -> tuple[Operand, Operand]:
    """`i < N / 2` stays a comparison of indices, which is exact, and which can guard a subscript."""
    if name in ("lt", "le"):
        up, down = ("ceil", "floor") if name == "lt" else ("floor", "ceil")
        if isinstance(left, Index) and isinstance(right, float) and abs(right) < limits.MAX_ELEMENTS:
            return left, literals.fold(up, right)
        if isinstance(right, Index) and isinstance(left, float) and abs(left) < limits.MAX_ELEMENTS:
            return literals.fold(down, left), right
    return left, right


def _is_negative(exponent: Operand) -> bool:
    return isinstance(exponent, Number) and exponent < 0


def _expands(exponent: Number) -> bool:
    return abs(exponent) <= LARGEST_EXPANDED_POWER and exponent == int(exponent)


def _multiplied_out(base: Expr, exponent: int) -> Expr:
    one = const(1, base.dtype)
    product = reduce(lambda left, right: op("mul", left, right), [base] * abs(exponent) or [one])
    return checked(op("div", one, product) if exponent < 0 else product)
