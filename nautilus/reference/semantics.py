"""What each scalar operator means, in NumPy. The reference and the emulator both take it from here.

Operands are NumPy scalars or arrays. Callers silence NumPy's warnings, since overflow and division by zero
have defined results: integers wrap, `//` and `%` by zero give 0, and a shift by a count outside the type's
width moves every bit out.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nautilus.ir import dtypes

Value = Any  # a scalar, or an array that broadcasts against the others of its computation

_WORD = 0xFFFFFFFF


def _power(base: Value, exponent: Value) -> Value:
    """An integer's exponent is negative only in lanes that are masked out, where NumPy must not raise."""
    return np.power(base, exponent if base.dtype.kind == "f" else np.maximum(exponent, 0))


def _each(function: Callable[[float], float]) -> Callable[[Value], Value]:
    return lambda x: np.asarray(np.frompyfunc(function, 1, 1)(x), x.dtype)[()]


def philox(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    """Philox-4x32-10, on words that are held as uint64."""
    (a, b, c, d), (first_key, second_key) = counter, key
    for _ in range(10):
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = right >> 32 ^ b ^ first_key, right & _WORD, left >> 32 ^ d ^ second_key, left & _WORD
        first_key, second_key = first_key + 0x9E3779B9 & _WORD, second_key + 0xBB67AE85 & _WORD
    return [a, b, c, d]


def _uniform(seed: Value, n: Value) -> Value:
    seed, n = (np.asarray(x, np.int64).astype(np.uint64) for x in (seed, n))
    first = philox((n & _WORD, n >> 32, n * 0, n * 0), (seed & _WORD, seed >> 32))[0]
    return (first >> 8).astype(np.float32) * np.float32(2**-24)


def _flushed(x: Value) -> Value:
    """A subnormal value as zero, as the GPU's approximations take it. Their last two bits may differ."""
    return x * (np.abs(x) >= np.finfo(np.float32).tiny)


def round_tf32(x: Value, ties_to_even: bool = False) -> Value:
    """To the nearest float with 11 bits. A tie goes away from zero, as in cvt.rna."""
    bits = np.asarray(x).view(np.uint32)
    half = 0xFFF + (bits >> 13 & 1) if ties_to_even else 0x1000
    return np.where(np.isnan(x), x, ((bits + half) & 0xFFFFE000).view(np.float32))[()]


def _fma(a: Value, b: Value, c: Value) -> Value:
    if a.dtype == np.float64:
        return _fma_float64(a, b, c)
    product = np.multiply(a, b, dtype=np.float64)  # exact
    total = product + c
    # Rounding twice goes wrong only if the first lands just between two float32. Then it is moved off.
    if (is_tie := total.view(np.int64) & 0x1FFFFFFF == 0x10000000).any():
        lost = _lost_in_sum(product, c, total)
        total = np.where(is_tie & (lost != 0), np.nextafter(total, lost * np.inf), total)
    return total.astype(np.float32)[()]


def _fma_float64(a: Value, b: Value, c: Value) -> Value:
    """Dekker's exact product, added in two steps. In rare ties the last bit differs from a GPU's."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product = a * b
    low = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    rest = low + _lost_in_sum(product, c, total)
    total = np.where(np.isfinite(rest) & (rest != 0), total + rest, total)
    return np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), c, total)[()]


def _halves(x: Value) -> tuple[Value, Value]:
    high = ((np.asarray(x).view(np.int64) + 2**26) & -(2**27)).view(np.float64)
    return high, x - high


def _lost_in_sum(a: Value, b: Value, total: Value) -> Value:
    """Knuth's two-sum."""
    b_taken = total - a
    return (a - (total - b_taken)) + (b - b_taken)


OPERATORS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": _power,
    "neg": operator.neg,
    "abs": operator.abs,
    "max": np.maximum,
    "min": np.minimum,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "round": np.rint,
    "trunc": np.trunc,
    "uniform": _uniform,
    "tanh": np.tanh,
    "erf": _each(math.erf),
    "erfc": _each(math.erfc),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "floor": np.floor,
    "ceil": np.ceil,
    "fast_exp2": lambda x: _flushed(np.exp2(x)),
    "fast_rsqrt": lambda x: 1 / np.sqrt(_flushed(x)),
    "fast_reciprocal": lambda x: _flushed(1 / _flushed(x)),
    "fast_tanh2": lambda x: np.tanh(x * x.dtype.type(math.log(2) / 2)),
    "round_tf32": round_tf32,
    "fma": _fma,
}


def convert(value: Value, source: str, target: str) -> Value:
    """A cast. A float becomes an integer as on the GPU: see `_truncate`. Narrower integers then wrap."""
    if source in dtypes.FLOATS and target in dtypes.INTEGERS:
        value = _truncate(value.astype(np.float64), dtypes.arithmetic_type(target))
    if most := dtypes.FLOAT8.get(target):
        wide = value.astype(np.float64)
        value = np.where(np.isnan(wide), np.nan, wide.clip(-most, most))[()]
    return value.astype(dtypes.to_numpy(target))


def _truncate(value: Value, dtype: str) -> Value:
    """Rounds toward zero and saturates; NaN gives 0."""
    lowest, highest = dtypes.limits(dtype)
    too_high = value >= float(highest + 1)  # int64's own limit is no float64
    inside = np.where(too_high | np.isnan(value), 0, np.maximum(value, lowest))
    return np.where(too_high, highest, inside.astype(dtype))[()]
