"""Inputs that bring faults out, and the poison that outputs are filled with beforehand."""

import numpy as np

from nautilus.emulate.semantics import Value
from nautilus.ir import dtypes
from nautilus.ir.expr import loads
from nautilus.ir.tensor import Program, Tensor

# A large input repeats this many random values. It is prime, so no tile or row stride meets a repetition.
_PERIOD = 1_048_573
_STRAY_SHARE = 1 / 32  # of subscripts that lie out of range

# Quiet NaNs with a payload. Arithmetic gives NaNs whose payload is all zeros or all ones.
_POISON_BITS = {"float64": 0x7FFDEAD0DEAD0BAD, "float32": 0x7FDEAD0B, "float16": 0x7EAD, "bfloat16": 0x7FD5}


def poison(dtype: str, second: bool = False) -> Value:
    """A scalar to fill an output with, so that an element which the kernel skips shows.

    Any integer may be a true result. So where such an output holds poison after a run, run again from the
    `second` poison: an element that holds each run's poison was not written.
    """
    size, numpy_type = dtypes.size_of(dtype), dtypes.to_numpy(dtype)
    if dtype in dtypes.FLOATS:
        return np.array(_POISON_BITS[dtype], f"u{size}").view(numpy_type)[()]
    if dtype == "bool":
        return np.bool_(not second)
    return np.frombuffer(bytes([0x5A if second else 0xA5] * size), numpy_type)[0]


def is_poison(array: Value) -> Value:
    """Where an array of floats still holds poison. For any other type one run cannot tell, so nowhere."""
    if array.dtype.name not in _POISON_BITS:
        return np.zeros(array.shape, bool)
    return array.view(f"u{array.itemsize}") == _POISON_BITS[array.dtype.name]


def sample_inputs(program: Program, seed: int = 0, *, negative: bool = False) -> list[Value]:
    """Numbers are all positive, or all `negative`: with a mean of zero, lost and padded terms would hide."""
    extents, inputs = _subscript_extents(program), []
    for position, tensor in enumerate(program.inputs):
        random = np.random.default_rng([seed % 2**64, position])
        values = _draw(random, tensor.dtype, min(tensor.size, _PERIOD), extents.get(tensor), negative)
        inputs.append(np.resize(values.astype(dtypes.to_numpy(tensor.dtype)), tensor.shape))
    return inputs


def _draw(random: np.random.Generator, dtype: str, count: int, extent: int | None, negative: bool) -> Value:
    sign = -1 if negative and dtype != "uint8" else 1
    if dtype == "bool":
        return random.random(count) < 0.5
    if dtype in dtypes.FLOATS:  # skewed: an average of evenly spread values hardly depends on its weights
        return sign * (1 / 16 + 3 * random.random(count) ** 3)
    if extent is None:
        return sign * random.integers(1, 100, count)
    strays = random.choice([-1, extent], count)
    subscripts = np.where(
        random.random(count) < _STRAY_SHARE, strays, random.integers(max(extent, 1), size=count)
    )
    lowest, highest = dtypes.limits(dtype)
    return subscripts % (highest + 1) if extent > highest else subscripts.clip(lowest, highest)


def _subscript_extents(program: Program) -> dict[Tensor, int]:
    """For each tensor whose values go into a subscript, the least extent that they index."""
    extents: dict[Tensor, int] = {}
    for tensor in reversed(program.tensors):
        for load in loads(tensor.body) if tensor.body else ():
            assert isinstance(load.source, Tensor)
            uses = [
                (inner, n)
                for at, n in zip(load.indices, load.source.shape, strict=True)
                for inner in loads(at)
            ]
            if tensor in extents:
                uses.append((load, extents[tensor]))
            for inner, extent in uses:
                assert isinstance(inner.source, Tensor)
                extents[inner.source] = min(extent, extents.get(inner.source, extent))
    return extents
