"""Packed integers are converted without conversion instructions, and give the bits that the formula gives."""

import numpy as np
import pytest

from nautilus import codegen, frontends
from nautilus.ir import dtypes
from tests.kernels import H100, emulated, lowered

NIBBLE = "(W[i, k // 2] >> 4 * (k % 2) & 15)"
# The value, and the helpers that print it as bfloat16 and as float16.
PAIRED, SINGLE = ("field_pair",) * 2, ("bit_field",) * 2
VALUES = {
    "scaled": (f"({NIBBLE} - zero[i]) * scale[i]", PAIRED),
    "signed": ("scale[i] * (((S[i, k // 4] >> k % 4 * 2 & 3) ^ 2) - 2)", PAIRED),
    "chosen": ("W[i, k // 2] // 16 if k % 2 == 0 else W[i, k // 2] % 16", PAIRED),
    "in a word": ("(V[i, k // 8] >> k % 8 * 4 & 15) - 8", PAIRED),
    "across bytes": ("V[i, k // 8] >> k % 8 * 3 & 7", PAIRED),
    "bytes": ("S[i, k] * scale[i]", ("bit_field", "field_pair")),
    "far from zero": (f"({NIBBLE} - signed_zero[i]) * scale[i]", ("bit_field", "field_pair")),
    "a wider scale": (f"{NIBBLE} * wide[i]", SINGLE),
}
STEPS = """
s["Y"].split("k", factor=8)
s["Y"].bind("i", "threadIdx.x")
s["Y"].vectorize("k_inner")
"""


@pytest.mark.parametrize("half", dtypes.HALVES)
def test_the_text_gives_the_formula_s_bits(run_text, half):
    declarations = (
        "W: uint8[256, 16]\nS: int8[256, 32]\nV: int32[256, 4]\nzero: uint8[256]\nsigned_zero: int8[256]\n"
        f"scale: {half}[256]\nwide: float32[256]\n"
    )
    formulas = (
        f"Y{n}: {half}[256, 32]\nY{n}[i, k] = {value}\n" for n, (value, _) in enumerate(VALUES.values())
    )
    text = declarations + "".join(formulas)
    program = frontends.parse(text)
    module = lowered(text, "".join(STEPS.replace("Y", f"Y{n}") for n in range(len(VALUES)))).module
    functions = codegen.print_module(module, "kernel", H100).functions.split("__global__")[1:]
    for function, (_, helpers) in zip(functions, VALUES.values(), strict=True):
        assert helpers[half == "float16"] in function

    draws = np.random.default_rng(0)  # any bits at all: subnormal, huge and infinite scales too
    inputs = [
        np.frombuffer(draws.bytes(x.nbytes), dtypes.to_numpy(x.dtype)).reshape(x.shape)
        for x in program.inputs
    ]
    blanks = [np.zeros(x.shape, dtypes.to_numpy(half)) for x in program.outputs]
    found = run_text(module, [*inputs, *blanks])[len(inputs) :]
    for name, got, wanted in zip(VALUES, found, emulated(program, module, inputs), strict=True):
        numbers = ~np.isnan(wanted.astype("float32"))
        assert (np.isnan(got.astype("float32")) != numbers).all(), name
        assert (got.view("uint16") == wanted.view("uint16"))[numbers].all(), name
