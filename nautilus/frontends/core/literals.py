"""Arithmetic on plain numbers: exact on integers, else float64, with the same edge cases as in a kernel."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nautilus.errors import DefinitionError
from nautilus.frontends.core.limits import check_constant_bits
from nautilus.ir.dtypes import Number
from nautilus.ir.expr import COMPARISONS, ROUNDINGS
from nautilus.ir.spans import ON_INTEGERS

_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "floordiv": np.floor_divide,
    "mod": np.mod, "pow": np.power, "neg": np.negative, "abs": np.abs, "max": np.maximum, "min": np.minimum,
    "exp": np.exp, "exp2": np.exp2, "log": np.log, "log2": np.log2, "sqrt": np.sqrt, "sin": np.sin,
    "cos": np.cos, "tanh": np.tanh, "erf": math.erf, "erfc": math.erfc, "floor": np.floor, "ceil": np.ceil,
    "expm1": np.expm1, "log1p": np.log1p, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos,
    "atan": np.arctan, "atan2": np.arctan2, "sinh": np.sinh, "cosh": np.cosh, "round": np.rint,
    "trunc": np.trunc,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}  # fmt: skip


def _shift_left(value: int, count: int) -> int:
    check_constant_bits(count)
    return value << count


def _unchanged(*numbers: int) -> int:
    return numbers[0]


def _power(base: int, exponent: int) -> int:
    check_constant_bits(exponent * math.log2(abs(base) or 1))
    return int(base**exponent)


_ON_INTEGERS: dict[str, Callable[..., int]] = {
    **ON_INTEGERS,
    **dict.fromkeys(ROUNDINGS, _unchanged),
    "pow": _power,
    "shl": _shift_left,
}


def literal(value: Number) -> Number:
    if isinstance(value, int):
        check_constant_bits(value.bit_length())
    return value


def fold(name: str, *numbers: Number) -> Number:
    if name in COMPARISONS:
        return bool(getattr(operator, name)(*numbers))
    if name in ("shl", "shr") and numbers[1] < 0:
        raise DefinitionError(f"A shift by {numbers[1]} has no meaning.", "Shift the other way.")
    is_whole = all(isinstance(number, int) for number in numbers)
    if is_whole and name in _ON_INTEGERS and not (name == "pow" and numbers[1] < 0):
        return literal(_ON_INTEGERS[name](*numbers))
    with np.errstate(all="ignore"):
        result = float(_ON_FLOATS[name](*map(np.float64, numbers)))
    return literal(int(result)) if name in ROUNDINGS and math.isfinite(result) else result
