"""Element types. A type is its name; this module holds the facts about each."""

import math
from functools import cache
from typing import Any

import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = ("float64", "float32", *HALVES)
INTEGERS = ("int64", "int32", "int8", "uint8")
ALL = (*FLOATS, *INTEGERS, "bool")

_WIDENED = {"float16": "float32", "bfloat16": "float32", "int8": "int32", "uint8": "int32", "bool": "int32"}

Number = bool | int | float


@cache
def to_numpy(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        import ml_dtypes  # takes most of a second, which every worker of a tuning run would pay

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(dtype)


def size_of(dtype: str) -> int:
    return to_numpy(dtype).itemsize


def arithmetic_type(dtype: str) -> str:
    """The type in which values of `dtype` are computed. The narrow types are for storage only."""
    return _WIDENED.get(dtype, dtype)


def limits(dtype: str) -> tuple[Number, Number]:
    """The lowest and the highest value."""
    if dtype in FLOATS:
        return -math.inf, math.inf
    if dtype == "bool":
        return False, True
    info = np.iinfo(to_numpy(dtype))
    return int(info.min), int(info.max)


def represent(value: Number, dtype: str) -> Number:
    """`value` as `dtype` holds it: rounded if that is a float type, wrapped if an integer type."""
    if dtype == "bool":
        return bool(value)
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return float(np.float64(value).astype(to_numpy(dtype)))
    lowest, highest = limits(dtype)
    return (int(value) - lowest) % (highest - lowest + 1) + lowest
