"""How the printed text reads, and what the CUDA compiler makes of it."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import nautilus as nt
from nautilus import codegen, runtime, target
from nautilus.codegen.names import Names, ascii_name, comment
from nautilus.codegen.syntax import WIDTH
from nautilus.ir.expr import const, op
from nautilus.ir.index import Var, index
from nautilus.ir.thread import Barrier, Buffer, Comment, For, Let, Store
from tests.codegen.modules import at, axes, elementwise, one_launch, product

H100 = target.cuda("h100")
NAMES = [
    "int",
    "max",
    "threadIdx",
    "α",
    "alpha",
    "a.b",
    "x*/y",
    "A",
    "A",
    "NULL",
    "unix",
    "",
    "2x",
    "__half",
    "变量",
]
NAMES += ["float4", "expf", "infinity", "shared_memory", "test_kernel", "x\ny\\", "\ud800", "int_"]


def text_of(module, gpu=H100):
    return codegen.print_module(module, "test", gpu).text


def module_with_hostile_names():
    threads = axes("threadIdx", 4)
    reads = [Buffer(name, "float32", (4,), "global") for name in NAMES]
    out, total = Buffer("max", "float32", (4,), "global"), const(0, "float32")
    for buffer in reads:
        total = op("add", total, op("max", at(buffer, threads[0]), const(-np.inf, "float32")))
    body = [
        *(Comment(text) for text in (*NAMES, "ends in \\ ", "a\rreturn;", "a\u2028return;", "??/")),
        Barrier("x\nreturn; \\"),
        Store(out, index(threads[0]), total),
    ]
    return one_launch(body, reads, [out], threads)


def test_any_name_is_safe_and_distinct(run_text):
    inputs = [np.full(4, 2.0**position, "float32") for position in range(len(NAMES))]
    *_, out = run_text(module_with_hostile_names(), [*inputs, np.zeros(4, "float32")])
    assert list(out) == [2 ** len(NAMES) - 1] * 4


def test_any_name_compiles(nvrtc):
    assert runtime.compile_source(text_of(module_with_hostile_names()), H100).resources


@pytest.mark.parametrize(
    ("name", "spelled"),
    [("α", "alpha"), ("Δt", "Deltat"), ("größe", "grosse"), ("x*/y", "x_y"), ("W_Q", "W_Q")],
)
def test_names_stay_recognisable(name, spelled):
    assert ascii_name(name) == Names([]).declare(name, name) == spelled


@pytest.mark.parametrize(
    ("condition", "sign"),
    [
        ("X[i] < X[i + 1] and Y[i] < X[i]", "&&"),  # the second part reads memory
        ("i < 3 and X[i] < 0", "&&"),
        ("top > 0 and top < 1", "&"),
        ("top < 0 or not top < 1", "|"),
        ("top > 0 and exp(top) < 2", "&&"),
    ],
)
def test_only_comparisons_of_floats_at_hand_go_without_a_short_circuit(condition, sign):
    program = nt.parse(f"""
        X: float32[33]
        Y: float32[32]
        Z: float32[32]
        Z[i] = (top := Y[i] * Y[i] * Y[i] - 1, top if {condition} else 2)
    """)
    source = nt.build(nt.default_schedule(program.outputs, H100), program.args, H100).source
    assert re.findall(r" (&&?|\|\|?) ", source) == [sign]


def test_a_comment_is_one_line_that_joins_no_other():
    assert comment("a\nb\u202ec\\  ") == "// a b c\\."


def test_no_name_can_be_a_macro_of_the_toolkit(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    (tmp_path / "a.cu").write_text("#include <algorithm>\n#include <cstdio>\n#include <functional>\n")
    listing = subprocess.check_output(["nvcc", "-E", "-Xcompiler", "-dM", tmp_path / "a.cu"], text=True)
    macros = set(re.findall(r"^#define (\w+)\b(?!\()", listing, re.MULTILINE))
    assert {"NULL", "EOF"} <= macros
    assert macros.isdisjoint(Names([]).declare(macro, macro) for macro in macros)


def test_a_product_reads_as_a_person_would_write_it():
    source = codegen.print_module(product(4096, 4096), "gemm", H100)
    lines = source.text.splitlines()
    assert len(lines) == len(source.origins)
    assert max(map(len, lines)) <= WIDTH
    (update,) = (line for line, origin in zip(lines, source.origins, strict=True) if origin.line == 4)
    assert update.strip() == "total[i * 8 + j] = fmaf(A_local[i], B_local[j], total[i * 8 + j]);"
    assert (
        "gemm_kernel(const float* __restrict__ A, const float* __restrict__ B, float* __restrict__ C) {"
        in lines
    )
    assert "copy_async" in source.text
    assert not re.search("copy_or_zero|bfloat16|int64", source.text)


def test_long_lines_are_wrapped():
    assert max(map(len, text_of(module_with_hostile_names()).splitlines())) <= WIDTH


def test_a_variable_that_is_named_again_moves_its_pointer(run_text):
    threads, x, row = axes("t", 2), Buffer("x", "float32", (8,), "global"), Var("row", 7)
    out, i = Buffer("out", "float32", (8,), "global"), Var("i", 2)
    body = []
    for start in (0, 4):
        loop = For(i, (Store(out, row + i, at(x, 7 - row - i)),), unroll=True)
        body += [Let(row, threads[0] * 2 + start), loop]
    arrays = [np.arange(8, dtype="float32"), np.zeros(8, "float32")]
    assert list(run_text(one_launch(body, [x], [out], threads), arrays)[1]) == [7, 6, 5, 4, 3, 2, 1, 0]


def test_offsets_are_64_bit_only_where_they_must_be():
    def subscript(rows):
        blocks, threads = axes("i", rows), axes("j", 1024)
        out = Buffer("out", "uint8", (rows, 1024), "global")
        store = Store(out, blocks[0] * 1024 + threads[0], const(1, "uint8"))
        return re.search(r"out\[(.*)\] =", text_of(one_launch([store], [], [out], threads, blocks)))[1]

    assert subscript(2**21) == "i * 1024 + j"
    assert subscript(2**21 + 1) == "i * 1024LL + j"


def test_addresses_need_no_sign_fix_up_and_fold_their_constants(nvrtc):
    compiled = runtime.compile_source(text_of(product(4096, 4096)), H100)
    assert not re.search(r"shr\.s32\s.*, 31;|(div|rem|mul\.hi)\.s32", compiled.ptx)
    bases = re.findall(r"(?:ld\.shared|st\.global)\.v4\.\w+\s.*\[(%\w+)", compiled.ptx)
    assert (len(bases), len(set(bases))) == (16 * 4 + 16, 3)
    assert compiled.resources["test_kernel"].stack_bytes == 0


@pytest.mark.parametrize("strict", [False, True])
def test_the_compiler_can_form_no_fma_of_its_own(nvrtc, strict):
    threads = axes("t", 32)
    a, b = (at(Buffer(name, "float32", (32,), "global"), threads[0]) for name in "ab")
    product = op("mul", a, b)
    sums = [op("add", x, a) for x in (product, op("neg", product), op("where", op("lt", a, b), product, b))]
    ptx = runtime.compile_source(text_of(elementwise(sums, threads, strict)), H100).ptx
    assert "mul.rn.f32" in ptx and not re.search(r"fma|mul\.f32", ptx)
