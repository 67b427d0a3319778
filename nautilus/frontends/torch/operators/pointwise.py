"""Pointwise operators, with PyTorch's broadcasting and type promotion, and those that make a tensor."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from nautilus.frontends.torch.operators.table import Call, Refusal, row, type_name
from nautilus.frontends.torch.terms import Array, Value, cast, compute, formula, mentions
from nautilus.ir import dtypes
from nautilus.ir.index import Index, index

_SAME_NAME = """
    abs acos asin atan ceil cos cosh erf erfc exp exp2 expm1 floor log log1p log2 relu rsqrt sigmoid silu sin
    sinh sqrt tan tanh trunc
"""
_IS_NEGATIVE = "({0} < 0 or 1 / {0} < 0)"  # -0.0 too
# The operands are converted to the result's type. Their names are those of ATen's schemas.
_ARITHMETIC = {name: f"{name}(x)" for name in _SAME_NAME.split()} | {
    "add": "x + alpha * other",
    "sub": "x - alpha * other",
    "rsub": "other - alpha * x",
    "mul": "x * other",
    "ldexp": "x * exp2(other)",
    "neg": "-x",
    "reciprocal": "1 / x",
    "remainder": "x % other",
    "fmod": "-(-x % abs(other)) if x < 0 else x % abs(other)",
    "sign": "0 if isnan(x) else sign(x)",
    "angle": "x if isnan(x) else pi if x < 0 else 0",
    "copysign": f"-abs(x) if {_IS_NEGATIVE.format('other')} else abs(x)",
    "maximum": "max(x, other)",
    "minimum": "min(x, other)",
    "fmax": "x if isnan(other) or x > other else other",
    "fmin": "x if isnan(other) or x < other else other",
    "clamp_min": "max(x, min)",
    "clamp_max": "min(x, max)",
    "where": "x if condition else other",
    "masked_fill": "value if mask else x",
    "log10": "log(x) / log(10)",
    "atan2": "atan2(x, other)",
    "atanh": "(log1p(x) - log1p(-x)) / 2",
    "acosh": "log(x) + log(2) if x > 1e9 else log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))",
    "asinh": "x if abs(x) < 1e-9 else sign(x) * (log(abs(x)) + log(2) if abs(x) > 1e9 else "
    "log1p(abs(x) + x**2 / (1 + sqrt(1 + x**2))))",
    "bitwise_and": "x & other",
    "bitwise_or": "x | other",
    "bitwise_xor": "x ^ other",
    "bitwise_not": "~x",
    "bitwise_left_shift __lshift__": "x << other",
    "bitwise_right_shift __rshift__": "x >> other",
    "logical_and": "x and other",
    "logical_or": "x or other",
    "logical_xor": "x != other",
    "logical_not": "not x",
    "hardtanh": "clamp(x, min_val, max_val)",
    "hardsigmoid": "clamp(x + 3, 0, 6) / 6",
    "hardswish": "x * clamp(x + 3, 0, 6) / 6",
    "leaky_relu": "x if x > 0 else x * negative_slope",
    "elu": "scale * (x if x > 0 else alpha * expm1(x * input_scale))",
    "mish": "x * tanh(softplus(x))",
}
# The operands are converted to their common type.
_TESTS = {
    "eq": "x == other", "ne": "x != other", "lt": "x < other", "le": "x <= other", "gt": "x > other",
    "ge": "x >= other", "isnan": "isnan(x)", "isinf": "isinf(x)", "signbit": _IS_NEGATIVE.format("x"),
}  # fmt: skip
_TANH_GELU = "0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))"
_INTEGER_POWER = "x ** max(exponent, 0) if exponent >= 0 else x ** (exponent % 2) if abs(x) == 1 else 0"


def elementwise(call: Call, template: str, operands: Mapping[str, Any], dtype: str = "") -> Array:
    """In `dtype`, by default the result's."""
    common = dtype or call.dtype

    def element(name: str, operand: Any, at: tuple[Index, ...]) -> Value:
        if not isinstance(operand, Array):
            if dtype and type(operand) is int and common not in (*dtypes.FLOATS, "bool"):
                return dtypes.represent(operand, common)  # in a comparison it wraps
            return bool(operand) if common == "bool" and name != "alpha" else operand
        if name in ("condition", "mask"):
            return operand.broadcast(at)
        # Like a Python number, a scalar factor of 16-bit values keeps its float32.
        is_factor = not operand.rank and common in dtypes.HALVES and template in ("x * other", "x / other")
        return cast(operand.broadcast(at), "float32" if is_factor else common)

    def value(*at: Index) -> Value:
        return formula(template, **{name: element(name, x, at) for name, x in operands.items()})

    alike = (x.names for x in operands.values() if isinstance(x, Array) and x.rank == len(call.shape))
    return compute(call.shape, call.dtype, value, names=next(alike, ()))


def _templated(template: str, is_test: bool, call: Call, **operands: Any) -> Array:
    if stray := operands.keys() - mentions(template):
        raise Refusal(f"there is no formula for its argument {min(stray)}")
    return elementwise(call, template, operands, _common_type(call) if is_test else "")


def _common_type(call: Call) -> str:
    values = [getattr(x, "meta", {}).get("val", x) for x in call.node.args]
    plain = [{torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(x), x) for x in values]
    return type_name(torch.result_type(plain[0], plain[-1]))


for _names, _template in (_ARITHMETIC | _TESTS).items():
    row(_names)(partial(_templated, _template, _names in _TESTS))


@row("div true_divide")
def _div(call: Call, x: Any, other: Any, rounding_mode: str | None = None) -> Array:
    template = {None: "x / other", "floor": "x // other", "trunc": "trunc(x / other)"}[rounding_mode]
    if rounding_mode == "trunc" and call.dtype in dtypes.HALVES:
        template = f"trunc({call.dtype}(x / other))"
    elif rounding_mode == "trunc" and call.dtype not in dtypes.FLOATS:
        template = "x // other + (x % other != 0 and (x < 0) != (other < 0))"
    return elementwise(call, template, {"x": x, "other": other})


@row("floor_divide")
def _floor_divide(call: Call, x: Any, other: Any) -> Array:
    return _div(call, x, other, "floor")


@row("pow")
def _pow(call: Call, x: Any, exponent: Any) -> Array:
    template = "x ** exponent"
    if call.dtype in dtypes.FLOATS:
        template = {0.5: "sqrt(x)", -0.5: "rsqrt(x)"}.get(exponent, template)
        x = float(x) if isinstance(x, int) else x
    elif isinstance(exponent, Array):
        template = _INTEGER_POWER
    return elementwise(call, template, {"x": x, "exponent": exponent})


@row("round")
def _round(call: Call, x: Array, decimals: int = 0) -> Array:
    template = "round(x * ten) / ten" if decimals >= 0 else "round(x / ten) * ten"
    return elementwise(call, template, {"x": x, "ten": 10.0 ** abs(decimals)})


@row("clamp")
def _clamp(call: Call, x: Array, min: Any = None, max: Any = None) -> Array:
    template = "min(x, high)" if min is None else "max(x, low)" if max is None else "clamp(x, low, high)"
    return elementwise(call, template, {"x": x, "low": min, "high": max})


@row("hypot")
def _hypot(call: Call, x: Array, other: Array) -> Array:
    """Scaled, so that the squares do not overflow."""
    large = elementwise(call, "max(abs(x), abs(y))", {"x": x, "y": other})
    template = "inf if isinf(x) or isinf(y) else m * sqrt((x / m) ** 2 + (y / m) ** 2) if m != 0 else 0"
    return elementwise(call, template, {"x": x, "y": other, "m": large})


@row("special_erfcx")
def _erfcx(call: Call, x: Array) -> Array:
    """From 4 on it is Laplace's continued fraction, since the product would lose bits and then overflow."""
    fraction = "x"
    for k in range(24 if call.dtype == "float64" else 6, 0, -1):
        fraction = f"x + {k / 2} / ({fraction})"
    return elementwise(call, f"exp(x * x) * erfc(x) if x < 4 else rsqrt(pi) / ({fraction})", {"x": x})


@row("gelu")
def _gelu(call: Call, x: Array, approximate: str) -> Array:
    return elementwise(call, _TANH_GELU if approximate == "tanh" else "gelu(x)", {"x": x})


@row("softplus")
def _softplus(call: Call, x: Array, beta: float, threshold: float) -> Array:
    template = "x if x * beta > threshold else log1p(exp(x * beta)) / beta"
    operands = {"x": x, "beta": beta, "threshold": threshold}
    return elementwise(call, "softplus(x * beta) / beta" if threshold == 20 else template, operands)


@row("log_sigmoid_forward")
def _log_sigmoid(call: Call, x: Array) -> Array:
    """PyTorch's own decomposition has two kinks at 0, which cancel in its value but not in its gradient."""
    exact = "x - log1p(exp(x)) if x < 0 else -log1p(exp(-x))"
    return elementwise(call, exact if call.dtype == "float64" else "-softplus(-x)", {"x": x})


@row("lerp")
def _lerp(call: Call, x: Array, end: Array, weight: Any) -> Array:
    """From the nearer end, so that both ends are exact."""
    low, high = "x + weight * (end - x)", "end - (1 - weight) * (end - x)"
    template = f"{low} if abs(weight) < 0.5 else {high}"
    if isinstance(weight, int | float):
        template = low if abs(weight) < 0.5 else high
    return elementwise(call, template, {"x": x, "end": end, "weight": weight})


@row("full full_like scalar_tensor fill empty empty_strided empty_permuted empty_like new_empty_strided")
def _full(call: Call, fill_value: Any = None, s: Any = None, value: Any = None, **_: Any) -> Array:
    """What PyTorch leaves unset is 0."""
    given = next((x for x in (fill_value, s, value) if x is not None), 0)
    return compute(call.shape, call.dtype, lambda *_: given[()] if isinstance(given, Array) else given)


@row("arange prims::iota")
def _arange(call: Call, start: Any = 0, step: Any = 1, **_: Any) -> Array:
    def element(i: Index) -> Value:
        if isinstance(step, int) and not isinstance(start, float):
            return i * step + index(start)
        return formula("start + float64(i) * step", start=start, i=i, step=step)

    return compute(call.shape, call.dtype, element)


@row("rand rand_like")
def _rand(call: Call, x: Any = None, size: Any = None) -> Array:
    """Rounding to 16 bits must not give 1."""
    below_one = 1 - torch.finfo(getattr(torch, call.dtype)).eps / 2
    template = "min(u, most)" if call.dtype in dtypes.NARROW_FLOATS else "u"
    return compute(
        call.shape, call.dtype, lambda *at: formula(template, u=call.uniform(at, call.shape), most=below_one)
    )


@row("randn randn_like")
def _randn(call: Call, x: Any = None, size: Any = None) -> Array:
    """By Box and Muller."""

    def element(*at: Index) -> Value:
        u, v = call.uniform(at, call.shape), call.uniform(at, call.shape)
        return formula("sqrt(-2 * log1p(-u)) * cos(2 * pi * v)", u=u, v=v)

    return compute(call.shape, call.dtype, element)


@row("native_dropout")
def _dropout(call: Call, x: Array, p: float, train: bool | None) -> list[Array]:
    p = 0 if train is False else p
    kept = compute(
        x.shape,
        "bool",
        lambda *at: not p or formula("u >= p", u=call.uniform(at, x.shape), p=p),
        "kept",
        x.names,
    )
    scale = 1 / (1 - p) if p < 1 else 0
    return [elementwise(call, "x * mask * scale", {"x": x, "mask": kept, "scale": scale}), kept]
