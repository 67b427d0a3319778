"""How far a right kernel may be from the reference, operation by operation.

Every value of the reference comes with an error: a bound on its distance from what any right kernel holds at
that point. For a truth value, 1 means that it may go either way. An infinite error means that nothing is
known, not even whether the kernel has a number. docs/checking.md lists the allowances.
"""

from typing import NamedTuple

import numpy as np

from nautilus.ir import dtypes
from nautilus.ir.expr import COMPARISONS, ROUNDINGS
from nautilus.reference.semantics import OPERATORS, Value, convert


class Approximation(NamedTuple):
    value: Value  # floats of every type are held as float64
    error: Value = 0.0


# The relative error of one rounding. That of float64 is doubled, since the reference rounds too.
ROUNDOFF = {"float64": 2.0**-52, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
ROUNDOFF |= {"float8_e4m3fn": 2.0**-4, "float8_e5m2": 2.0**-3}

# In roundoffs of the result, also near 0: (a constant, and so many for each |x|).
_FUNCTION_ERRORS = {
    "exp": (8, 4),
    "exp2": (8, 4),
    "sigmoid": (16, 4),
    "log": (16, 0),
    "log2": (16, 0),
    "sqrt": (8, 0),
    "rsqrt": (8, 0),
    "erf": (16, 0),
    "erfc": (16, 0),
    "tanh": (16, 0),
    **dict.fromkeys(("expm1", "log1p", "tan", "asin", "acos", "atan", "sinh", "cosh"), (16, 0)),
    **dict.fromkeys(ROUNDINGS, (0, 0)),
}
_APPROXIMATE_TANH = 2.0**-16
_MAY_OVERFLOW = ("add", "sub", "mul", "pow", "exp", "exp2", "expm1", "sinh", "cosh")


def held_type(dtype: str) -> str:
    return "float64" if dtype in dtypes.FLOATS else dtype


def held_cast(value: Value, source: str, target: str) -> Value:
    """A cast between held values. Of the floats, only the narrow types round."""
    rounded = convert(value, held_type(source), "float64" if target == "float32" else target)
    return rounded.astype(held_type(target), copy=False)


def magnitude(value: Value) -> Value:
    """NaN and the infinities have none: rounding does not move them."""
    size = np.abs(np.asarray(value, np.float64))
    return size if np.isfinite(size.max(initial=0)) else np.where(np.isfinite(size), size, 0)


def distance(a: Value, b: Value) -> Value:
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    gap = np.abs(a - b)
    if not np.isnan(gap.max(initial=0)):
        return gap
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))


def within_type(value: Value, error: Value, dtype: str) -> Value:
    """`error`, widened where the type itself gives out: by flushing to zero, by overflow or by wrapping."""
    size = magnitude(value)
    if dtype in dtypes.FLOATS:
        limits = np.finfo(dtype)
        all_normal = size.min(initial=1) >= limits.tiny
        flushed = error + (limits.tiny if all_normal else np.minimum(size, limits.tiny))
        if size.max(initial=0) + np.max(error, initial=0) <= limits.max:  # as good as always, and quick
            return flushed
        return np.where(size + error > limits.max, np.inf, flushed)
    lowest, highest = dtypes.limits(dtype)
    return np.where(
        (error > 0) & ((value - error <= lowest - 1) | (value + error >= highest + 1)), np.inf, error
    )


def cast_error(result: Value, operand: Approximation, source: str, target: str) -> Value:
    value, error = operand
    if target == "bool":
        return 1.0 * ((error > 0) & ~(np.abs(value) > error))
    if target in ("float32", "float64"):
        if source in ("int32", "int64"):
            size = magnitude(value)
            return error + np.where(size * ROUNDOFF[target] > 1, size * ROUNDOFF[target], 0)
        if source == "float64":
            return within_type(value, error + ROUNDOFF[target] * magnitude(value), target)
        return error
    if not np.any(error):
        return 0.0
    # Rounding keeps order, so the kernel's result lies between the rounded ends. Mostly these are one number.
    low, high = (held_cast(end, "float64", target) for end in (value - error, value + error))
    unknown = np.isinf(error)
    if target in dtypes.INTEGERS:  # unless it wraps between them
        unknown = np.isinf(within_type(value, error, dtypes.arithmetic_type(target))) | (low > high)
        unknown |= error + 1 >= dtypes.limits(target)[1] // 2
    spread = np.maximum(distance(low, result), distance(high, result))
    return np.where(error > 0, np.where(unknown, np.inf, spread), 0)


def operator_error(
    name: str, dtype: str, result: Value, operands: list[Approximation], strict: bool
) -> Value:
    """`dtype` is the result's type."""
    errors = [operand.error for operand in operands]
    rounds = dtype in dtypes.FLOATS and name not in ("where", "max", "min", "neg", "abs", "uniform")
    if not rounds and not any(map(np.any, errors)):
        return 0.0
    if name == "where":
        return _choice_error(*operands)
    if dtype == "bool":
        return 1.0 * _may_flip(name, result, operands)
    if rounds:
        error = _float_error(name, ROUNDOFF[dtype], result, operands)
        if name == "tanh" and dtype == "float32" and not strict:
            error = error + _APPROXIMATE_TANH * magnitude(result)
    else:
        error = _inherited_error(name, result, operands)
    if not all(np.isfinite(np.max(each, initial=0)) for each in (*errors, result)):
        error = np.where(np.isinf(sum(errors)), np.inf, np.where(np.isnan(error), 0, error))
        if name in _MAY_OVERFLOW:  # even float64; an infinity that was there before is exact
            were_finite = np.isfinite(operands[0].value) & np.isfinite(operands[-1].value)
            error = np.where(were_finite & np.isinf(result), np.inf, error)
    return within_type(result, error, dtype) if rounds or dtype in dtypes.INTEGERS else error


def _choice_error(condition: Approximation, chosen: Approximation, other: Approximation) -> Value:
    error = np.where(condition.value, chosen.error, other.error)
    if not np.any(condition.error):
        return error
    either = distance(chosen.value, other.value) + np.maximum(chosen.error, other.error)
    return np.where(condition.error > 0, either, error)


def _may_flip(name: str, result: Value, operands: list[Approximation]) -> Value:
    slack = sum(operand.error for operand in operands)
    if name in COMPARISONS:
        return (slack > 0) & ~(distance(operands[0].value, operands[1].value) > slack)
    settled = np.False_
    if name in ("and", "or"):  # by an operand that is certain and has the deciding value
        for value, error in operands:
            settled = settled | ((error == 0) & (value == (name == "or")))
    return (slack > 0) & ~settled


def _inherited_error(name: str, result: Value, operands: list[Approximation]) -> Value:
    """What the operands' errors become under an operation that is itself exact."""
    (a, a_error), (b, b_error) = operands[0], operands[-1]
    match name:
        case "neg" | "abs":
            return a_error
        case "add" | "sub":
            return a_error + b_error
        case "mul":
            return magnitude(a) * b_error + magnitude(b) * a_error + a_error * b_error
        case "max" | "min":  # the loser counts only by as much as it could overtake
            return np.fmax(a_error - distance(result, a), b_error - distance(result, b))
    return np.where(a_error + b_error > 0, np.inf, 0)


def _float_error(name: str, roundoff: float, result: Value, operands: list[Approximation]) -> Value:
    (a, a_error), (b, b_error) = operands[0], operands[-1]
    if name in ("add", "sub"):  # of the operands, not the result, since a chain of these may be regrouped
        return a_error + b_error + 2 * roundoff * (magnitude(a) + magnitude(b))
    size = magnitude(result)
    match name:
        case "mul":
            error = _inherited_error(name, result, operands) + 2 * roundoff * size
            # A term that a mask makes zero may be skipped, even if its other factor is not finite.
            return np.where(np.isnan(result) & ((a == 0) | (b == 0)), np.inf, error)
        case "div":
            clearance = np.abs(b) - b_error
            inherited = np.where(clearance > 0, (a_error + size * b_error) / clearance, 0)
            return np.where((b_error > 0) & (clearance <= 0), np.inf, inherited + 8 * roundoff * size)
        case "floordiv" | "mod":
            quotient = Approximation(a / b, _float_error("div", roundoff, a / b, operands))
            steps = np.where(a_error + b_error > 0, _spread("floor", np.floor(a / b), quotient), 0)
            if name == "floordiv":
                return steps + 4 * roundoff * size
            return a_error + (magnitude(a / b) + 1) * b_error + (steps + 2 * roundoff) * magnitude(b)
        case "pow":
            bases = a - a_error, a + a_error, np.where(np.abs(a) < a_error, 0, a)
            corners = [
                distance(base**power, result) for base in bases for power in (b - b_error, b + b_error)
            ]
            return np.max(corners, axis=0) + roundoff * size * (16 + 4 * magnitude(b * np.log(np.abs(a))))
        case "sin" | "cos":
            return a_error + 16 * roundoff * size
        case "atan2":  # it jumps where the first operand changes sign left of the origin
            clearance = np.hypot(a, b) - a_error - b_error
            jumps = (a_error + b_error > 0) & ((clearance <= 0) | ((b < 0) & (np.abs(a) <= a_error)))
            inherited = np.where(clearance > 0, (a_error + b_error) / clearance, 0)
            return np.where(jumps, np.inf, inherited + 16 * roundoff * size)
        case "tan" if np.any(a_error):
            has_pole = (a_error > 1) | (np.tan(a - a_error) > np.tan(a + a_error))
            return np.where(has_pole, np.inf, _spread(name, result, operands[0]) + 16 * roundoff * size)
    relative, growth = _FUNCTION_ERRORS[name]
    own = roundoff * size * (relative + growth * magnitude(a))
    return _spread(name, result, operands[0]) + own


def _spread(name: str, result: Value, operand: Approximation) -> Value:
    """For a monotonic function, which is farthest off at an end of its operand's range."""
    if not np.any(operand.error):
        return 0.0
    if name in ("exp", "exp2"):  # convex, so the upper end is the farther
        return distance(OPERATORS[name](operand.value + operand.error), result)
    ends = operand.value - operand.error, operand.value + operand.error
    return np.maximum(*(distance(OPERATORS[name](end), result) for end in ends))
