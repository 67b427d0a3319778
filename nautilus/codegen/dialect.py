"""How each GPU's compiler spells types, operators and instructions. The printer holds no spelling itself."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.resources import files

from nautilus.ir.expr import FUNCTIONS
from nautilus.target import Target

TYPES = {
    "float64": "double", "float32": "float", "float16": "float16", "bfloat16": "bfloat16",
    "float8_e4m3fn": "float8_e4m3fn", "float8_e5m2": "float8_e5m2",
    "int64": "int64", "int32": "int", "int16": "short", "int8": "int8", "uint8": "uint8", "bool": "bool",
}  # fmt: skip

# What moves so many bytes of a type in one access. The types that are not listed move as plain bits.
VECTORS = {
    ("float32", 8): "float2", ("float32", 16): "float4", ("float64", 16): "double2",
    ("int32", 8): "int2", ("int32", 16): "int4",
}  # fmt: skip
BIT_VECTORS = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}

Calls = dict[tuple[str, str], str]  # (operator, type of its operands) -> a call, with {} for the operands


def _calls(dtypes: tuple[str, ...], **functions: str) -> Calls:
    return {
        (name, dtype): function if "{}" in function else function + "({})"
        for name, function in functions.items()
        for dtype in dtypes
    }


_FLOATS, _INTEGERS = ("float32", "float64"), ("int32", "int64")
_C_MATH = {name: name for name in (*FUNCTIONS, "pow", "fma") if name != "sigmoid"}
_C_MATH |= {"abs": "fabs", "round": "rint"}

# An operator that has no call here is written with C's own sign.
_COMMON = (
    _calls(("float64",), **_C_MATH)
    | _calls(("float32",), **{name: f"{function}f" for name, function in _C_MATH.items()})
    | _calls(_FLOATS, max="max_nan", min="min_nan", floordiv="floor_fdiv", mod="floor_fmod")
    | _calls(_FLOATS, sigmoid="sigmoid")
    | _calls(("float32",), fast_exp2="fast_exp2", fast_reciprocal="fast_reciprocal", fast_rsqrt="fast_rsqrt")
    | _calls(("float32",), fast_tanh2="fast_tanh2", round_tf32="round_tf32")
    | _calls(_INTEGERS, add="wrap_add", sub="wrap_sub", mul="wrap_mul", neg="wrap_neg", abs="wrap_abs")
    | _calls(_INTEGERS, pow="wrap_pow", floordiv="floor_div", mod="floor_mod", max="max", min="min")
    | _calls(_INTEGERS, shl="shift_left", shr="shift_right", uniform="uniform")
)
_CUDA = _calls(_FLOATS + _INTEGERS, shuffle_xor="__shfl_xor_sync(0xffffffff, {})")
# The compiler would fuse a plain `a * b` with a sum that reads it, and has no pragma against that.
_CUDA |= _calls(("float32",), unfused_mul="__fmul_rn") | _calls(("float64",), unfused_mul="__dmul_rn")
_AMPERE = _calls(("float32",), max="max_nanf", min="min_nanf")
_HIP = _calls(_FLOATS + _INTEGERS, shuffle_xor="__shfl_xor")
# These round as IEEE 754 says, whatever options the file is compiled with.
_CUDA_STRICT = _calls(("float64",), add="__dadd_rn", sub="__dsub_rn", mul="__dmul_rn", div="__ddiv_rn") | (
    _calls(("float32",), add="__fadd_rn", sub="__fsub_rn", mul="__fmul_rn", div="__fdiv_rn")
    | _calls(("float32",), rsqrt="__frsqrt_rn")
)

_HIP_PREAMBLE = (
    "#ifndef __HIPCC_RTC__",
    "#include <hip/hip_runtime.h>",
    "#endif",
    "#pragma clang fp contract(off)",
)


@dataclass(frozen=True, eq=False)
class Dialect:
    calls: Calls
    helper_files: tuple[str, ...]  # in text/; a later file's helper replaces an earlier one of its name
    bounds_blocks: bool  # whether __launch_bounds__ takes the number of blocks that an SM should hold
    compile_command: str
    language: str  # as the compiler's -x names it, and the usual suffix of a file
    misaligned_error: str
    preamble: tuple[str, ...] = ()
    wrappers: Mapping[str, str] = field(default_factory=dict)  # further helpers, written for one kernel

    @cached_property
    def helpers(self) -> Mapping[str, str]:
        from_files = {name: text for file in self.helper_files for name, text in sections(file).items()}
        return {**from_files, **self.wrappers}

    @cached_property
    def words(self) -> frozenset[str]:
        """The functions and types that printed code may name, and a user's name must not hide."""
        spellings = (*self.calls.values(), *TYPES.values(), *VECTORS.values(), *BIT_VECTORS.values())
        return frozenset((*self.helpers, *identifiers(" ".join(spellings))))

    def helpers_for(self, code: str) -> dict[str, str]:
        """The helpers that `code` needs, each after those that it needs itself."""
        needed: dict[str, str] = {}

        def visit(text: str, user: str) -> None:
            used = identifiers(text)
            for name, definition in self.helpers.items():
                if name in used and name != user and name not in needed:
                    visit(definition, name)
                    needed[name] = definition

        visit(code, "")
        return needed


@cache
def dialect_of(target: Target, strict: bool = False) -> Dialect:
    if target.platform == "hip":
        return Dialect(
            _COMMON | _HIP,
            ("common.cuh", "hip.cuh"),
            bounds_blocks=False,  # a second number would count wavefronts there
            compile_command=f"hipcc -O3 -std=c++17 --offload-arch={target.architecture}",
            language="hip",
            misaligned_error="hipErrorInvalidValue",
            preamble=_HIP_PREAMBLE,
        )
    ampere = target.arch >= 80
    newer = {"sm_80.cuh": ampere, "sm_89.cuh": target.arch >= 89, "sm_90.cuh": target.arch == 90}
    virtual = target.architecture.replace("sm_", "compute_")
    return Dialect(
        _COMMON | _CUDA | (_AMPERE if ampere else {}) | (_CUDA_STRICT if strict else {}),
        ("common.cuh", "sm_75.cuh", *(file for file, applies in newer.items() if applies)),
        bounds_blocks=True,
        compile_command=f"nvcc -O3 -std=c++17 -arch={virtual} -code={target.architecture},{virtual}",
        language="cu",
        misaligned_error="cudaErrorMisalignedAddress",
    )


@cache
def sections(file: str) -> dict[str, str]:
    """The named parts of a file in text/."""
    parts = (files(__package__) / "text" / file).read_text(encoding="utf-8").split("\n//: ")[1:]
    return {name: text.strip() for name, _, text in (part.partition("\n") for part in parts)}


def identifiers(code: str) -> set[str]:
    return set(re.findall(r"\b[A-Za-z_]\w*", re.sub("//.*", "", code)))
