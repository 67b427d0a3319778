"""Nautilus: an auto-scheduling tensor compiler for tiled GPU kernels.

The names here are the public interface. Each is imported at its first use, so that the command line and the
tuner's child processes start quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nautilus.errors import NautilusError

if TYPE_CHECKING:
    # isort: off
    from nautilus import search, target
    from nautilus.auto import default_schedule, sample_schedules
    from nautilus.kernel import Kernel, check
    from nautilus.frontends import (
        abs, acos, argmax, argmin, asin, atan, atan2, ceil, clamp, compute, cos, cosh, detach, dynamic,
        einsum, erf, erfc, exp, exp2, expm1, floor, gelu, isinf, isnan, log, log1p, log2, max, min, parse,
        placeholder, prod, recurrence, reduce_axis, relu, round, rsqrt, scatter, sigmoid, sign, silu, sin,
        sinh, softplus, sqrt, sum, tan, tanh, trunc, uniform, update, where,
    )  # fmt: skip
    from nautilus.frontends.importing import from_torch
    from nautilus.gradients import grad
    from nautilus.schedule import Schedule, create_schedule, thread_axis
    from nautilus.tuning import AutoScheduler
    from nautilus.building import build
    from nautilus.serving.opening import studio

__all__ = [
    "AutoScheduler", "Kernel", "NautilusError", "Schedule", "abs", "acos", "argmax", "argmin", "asin", "atan",
    "atan2", "build", "ceil", "check", "clamp", "compute", "cos", "cosh", "create_schedule",
    "default_schedule", "detach", "dynamic", "einsum", "erf", "erfc", "exp", "exp2", "expm1", "floor",
    "from_torch", "gelu", "grad", "isinf", "isnan", "log", "log1p", "log2", "max", "min", "parse",
    "placeholder", "prod", "recurrence",
    "reduce_axis", "relu", "round", "rsqrt", "sample_schedules", "scatter", "search", "sigmoid", "sign",
    "silu", "sin", "sinh", "softplus", "sqrt", "studio", "sum", "tan", "tanh", "target", "thread_axis",
    "trunc", "uniform", "update", "where",
]  # fmt: skip

_HOMES = {
    "default_schedule": "auto",
    "sample_schedules": "auto",
    "Kernel": "kernel",
    "check": "kernel",
    "from_torch": "frontends.importing",
    "grad": "gradients",
    "Schedule": "schedule",
    "create_schedule": "schedule",
    "thread_axis": "schedule",
    "AutoScheduler": "tuning",
    "build": "building",
    "studio": "serving.opening",
}
# For names that tutorials on TVM use.
_INSTEAD = {
    "var": 'Write a number, or nt.dynamic("T", 4096, max=131072).',
    "size_var": 'Write a number, or nt.dynamic("T", 4096, max=131072).',
    "const": "Write the number itself.",
    "if_then_else": "Use nt.where.",
    "all": "Join conditions with &.",
    "any": "Join conditions with |.",
    "power": "Write x ** y.",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        remedy = f". {_INSTEAD[name]}" if name in _INSTEAD else ""
        raise AttributeError(f"module 'nautilus' has no attribute {name!r}{remedy}")
    if name in ("search", "target"):
        return importlib.import_module(f"nautilus.{name}")
    return getattr(importlib.import_module(f"nautilus.{_HOMES.get(name, 'frontends')}"), name)


def __dir__() -> list[str]:
    return __all__
