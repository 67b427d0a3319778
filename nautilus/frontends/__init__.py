"""The two front ends, the notation and Python. Both give the Math level, through the rules in `core`."""

# isort: off
from nautilus.frontends.einstein import einsum, einsum_notation
from nautilus.frontends.gallery import Sample, samples
from nautilus.frontends.notation.parser import parse, plain_sizes, read_program
from nautilus.frontends.notation.printer import fingerprint, to_notation
from nautilus.frontends.notation.text import decode
from nautilus.frontends.python import (
    abs, acos, argmax, argmin, asin, atan, atan2, ceil, clamp, compute, cos, cosh, detach, dynamic, erf, erfc,
    exp, exp2, expm1, floor, gelu, isinf, isnan, log, log1p, log2, max, min, placeholder, prod, recurrence,
    reduce_axis, relu, round, rsqrt, scatter, sigmoid, sign, silu, sin, sinh, softplus, sqrt, sum, tan, tanh,
    trunc, uniform, update, where,
)  # fmt: skip
from nautilus.frontends.values import ReduceAxis, Tensor, Value

__all__ = [
    "ReduceAxis", "Sample", "Tensor", "Value", "abs", "acos", "argmax", "argmin", "asin", "atan", "atan2",
    "ceil", "clamp", "compute", "cos", "cosh", "decode", "detach", "dynamic", "einsum", "einsum_notation",
    "erf", "erfc", "exp", "exp2", "expm1", "fingerprint", "floor", "gelu", "isinf", "isnan", "log", "log1p",
    "log2", "max", "min", "parse", "placeholder", "plain_sizes", "prod", "read_program", "recurrence",
    "reduce_axis", "relu", "round", "rsqrt", "samples", "scatter", "sigmoid", "sign", "silu", "sin", "sinh",
    "softplus", "sqrt", "sum", "tan", "tanh", "to_notation", "trunc", "uniform", "update", "where",
]  # fmt: skip
