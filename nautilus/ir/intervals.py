"""Interval arithmetic that also knows how near to 0 a value can come, and how many bits it needs.

    >>> of_type("float16") * of_type("int8")
    Range(lo=-8384512.0, hi=8384512.0, least=5.96e-08, bits=18, whole=False)

Nothing here overflows or vanishes, so a result can be compared with the limits of a type.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from nautilus.ir import dtypes

_UNKNOWN_TO_NUMPY = {  # the largest and the smallest value, and the significant bits
    "bfloat16": (math.ldexp(2 - 2**-7, 127), 2.0**-133, 8),
    "float8_e4m3fn": (dtypes.FLOAT8["float8_e4m3fn"], 2.0**-9, 4),
    "float8_e5m2": (dtypes.FLOAT8["float8_e5m2"], 2.0**-16, 3),
}
_FULL = 64  # bits: more than any float has


@dataclass(frozen=True)
class Range:
    """The values lie in `lo..hi`. Any that is not 0 is at least `least` away from it."""

    lo: float = -math.inf
    hi: float = math.inf
    least: float = 0.0
    bits: int = _FULL  # significant ones; 1 for powers of two
    whole: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "least", max(self.least, self.lo, -self.hi, float(self.whole)))
        if self.whole and self.most < math.inf:
            object.__setattr__(self, "bits", min(self.bits, max(int(self.most - 1).bit_length(), 1)))

    @property
    def most(self) -> float:
        return max(-self.lo, self.hi)

    @property
    def may_be_zero(self) -> bool:
        return self.lo <= 0 <= self.hi

    def within(self, least: float, most: float) -> bool:
        """Whether the size of every value but 0 is between these."""
        return least <= self.least and self.most <= most

    def fits(self, dtype: str) -> bool:
        """Whether a cast to this float type changes no value of a float32."""
        narrow = of_type(dtype)
        same_exponents = dtype not in ("float16", *dtypes.FLOAT8)
        return self.bits <= narrow.bits and (same_exponents or self.within(narrow.least, narrow.most))

    def held_in(self, dtype: str) -> Range:
        """The range of its finite values after rounding to `dtype`."""
        own = of_type(dtype)
        if own.lo <= self.lo <= self.hi <= own.hi and self.least >= own.least and self.bits <= own.bits:
            return self
        lo, hi = (min(max(end, own.lo), own.hi) for end in (self.lo, self.hi))
        if self.least < own.least:  # the smallest values become 0
            lo, hi = min(lo, 0), max(hi, 0)
        return Range(lo, hi, max(self.least, own.least), min(self.bits, own.bits), self.whole)

    def __or__(self, other: Range) -> Range:
        ends = min(self.lo, other.lo), max(self.hi, other.hi)
        bits, whole = max(self.bits, other.bits), self.whole and other.whole
        return Range(*ends, min(self.least, other.least), bits, whole)

    def __neg__(self) -> Range:
        return replace(self, lo=-self.hi, hi=-self.lo)

    def __abs__(self) -> Range:
        return replace(self, lo=max(self.lo, -self.hi, 0), hi=self.most)

    def __add__(self, other: Range) -> Range:
        """If the operands can cancel, a sum other than 0 is still at least one ulp of the smaller."""
        both = self | other
        least = both.least * 2.0 ** (1 - both.bits) if both.lo < 0 < both.hi else both.least
        return Range(self.lo + other.lo, self.hi + other.hi, least, whole=both.whole)

    def __sub__(self, other: Range) -> Range:
        return self + -other

    def __mul__(self, other: Range) -> Range:
        corners = [a * b if a and b else 0.0 for a in (self.lo, self.hi) for b in (other.lo, other.hi)]
        least = self.least * other.least if self.least and other.least else 0.0
        bits = self.bits + other.bits - (1 in (self.bits, other.bits))
        return Range(min(corners), max(corners), least, min(bits, _FULL), self.whole and other.whole)

    def __truediv__(self, other: Range) -> Range:
        """A quotient by 0 is not finite, and so is left out."""
        least, most = (1 / end if end else math.inf for end in (other.most, other.least))
        sizes = Range(min(least, most), most, bits=1 if other.bits == 1 else _FULL)
        return self * (sizes if other.lo >= 0 else -sizes if other.hi <= 0 else sizes | -sizes)

    def summed(self, count: int) -> Range:
        """Of a sum of 1 to `count` such values."""
        many = self * Range(1, max(count, 1))
        return Range(many.lo, many.hi, (self + self).least, whole=self.whole)


def of_number(value: float) -> Range:
    if math.isnan(value) or not value:  # NaN is no part of any range
        return Range(0, 0, math.inf, 1, True)
    numerator = abs(value).as_integer_ratio()[0] if math.isfinite(value) else 1
    bits = (numerator // (numerator & -numerator)).bit_length()
    return Range(value, value, bits=bits, whole=float(value).is_integer())


@cache
def of_type(dtype: str) -> Range:
    """Its finite values."""
    if dtype not in dtypes.FLOATS:
        lowest, highest = dtypes.limits(dtype)
        return Range(float(lowest), float(highest), whole=True)
    if dtype in _UNKNOWN_TO_NUMPY:
        most, least, bits = _UNKNOWN_TO_NUMPY[dtype]
        return Range(-most, most, least, bits)
    info = np.finfo(dtype)
    return Range(float(info.min), float(info.max), float(info.smallest_subnormal), info.nmant + 1)


def least_normal(dtype: str) -> float:
    """Below this a float loses bits."""
    own = of_type(dtype)
    return math.ldexp(own.least, own.bits - 1)


def of_operator(name: str, operands: list[Range]) -> Range:
    """For an operator on floats, before its result is rounded."""
    a, b = operands[0], operands[-1]
    match name:
        case "add" | "sub" | "mul" | "div" | "neg" | "abs":
            return _ARITHMETIC[name](*operands)
        case "max" | "min":
            pick = max if name == "max" else min
            return replace(a | b, lo=pick(a.lo, b.lo), hi=pick(a.hi, b.hi))
        case "floor" | "ceil" | "round" | "trunc":
            return replace(_rising(getattr(np, name), a), whole=True)
        case "exp" | "exp2" | "sigmoid":
            return _rising(_FUNCTIONS[name], a)
        case "tanh" | "erf" | "sqrt":  # each rises through 0
            function = _FUNCTIONS[name]
            return replace(_rising(function, a), least=_rising(function, of_number(a.least)).lo)
        case "rsqrt":
            return of_number(1) / of_operator("sqrt", operands)
        case "log" | "log2":  # a float beside 1 is at least a last place away from it
            sizes = Range(a.least, max(a.hi, a.least))
            return replace(_rising(getattr(np, name), sizes), least=2.0**-54)
        case "erfc":
            return Range(0, 2)
        case "sin" | "cos":
            return Range(-1, 1)
        case "asin" | "acos" | "atan" | "atan2":
            return Range(-4, 4)
        case "uniform":
            return Range(0, 1, 2.0**-24, 24)
        case "pow" if a.lo > 0:
            return of_operator("exp", [_rising(np.log, a) * b])
    return Range()


def _rising(function: Callable[[float], float], operand: Range) -> Range:
    with np.errstate(all="ignore"):
        return Range(float(function(operand.lo)), float(function(operand.hi)))


_ARITHMETIC: dict[str, Callable[..., Range]] = {
    "add": Range.__add__, "sub": Range.__sub__, "mul": Range.__mul__, "div": Range.__truediv__,
    "neg": Range.__neg__, "abs": Range.__abs__,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[[float], float]] = {
    "exp": np.exp, "exp2": np.exp2, "tanh": math.tanh, "erf": math.erf,
    "sqrt": lambda x: math.sqrt(max(x, 0)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}  # fmt: skip
