"""Gradients are right for every form, read well, and cost what their programs do."""

import math
import random

import numpy as np
import pytest

import nautilus as nt
from nautilus import analysis, frontends, reference
from nautilus.errors import ArgumentError
from nautilus.ir.expr import FUNCTIONS, ROUNDINGS
from nautilus.ir.tensor import Scatter
from nautilus.lower import lower
from nautilus.schedule.safety import unsafe_steps
from tests import kernels
from tests.composed import attention
from tests.forms.cases import CASES
from tests.fuzz.expressions import resized
from tests.gradients import oracles
from tests.kernels import H100
from tests.long import LONG, SCALE

SAMPLES = {sample.name: sample.text for sample in frontends.samples()}
X = "X: float64[6, 8]\n"
GATHERS = {
    "shifted": X + "W: float64[3]\nY: float64[6, 6]\nY[i, j] += X[i, j + r] * W[r]",
    "strided and dilated": X + "W: float64[2]\nY: float64[6, 2]\nY[i, j] += X[i, 3 * j + 2 * r + 1] * W[r]",
    "transposed": X + "Y: float64[6, 17]\n"
    "Y[i, j] = sum(X[i, (j - r) // 2] for r in range(3) if (j - r) % 2 == 0 and 0 <= j - r < 16)",
    "reshaped": X + "Y: float64[4, 12]\nY[a, b] = X[(a * 12 + b) // 8, (a * 12 + b) % 8] ** 2",
    "shared by a group": X + "Y: float64[17, 8]\nY[h, j] = X[h // 3, j] * h",
    "rolled and flipped": X + "Y: float64[6, 8]\nY[i, j] = X[5 - i, (j + 3) % 8] * i",
    "diagonal": X + "Y: float64[6]\nY[i] = X[i, i] * X[0, 7]",
    "clamped and mirrored": X + "Y: float64[9, 9]\nY[i, j] = X[min(max(i - 2, 0), 5), abs(j - 3)]",
    "labelled": X + "label: int32[6]\nY[i] = X[i, label[i]]",
    "largest": X + "Y[i] = X[i, argmax(X[i, j] ** 2 for j in range(8))]",
    "dynamic": "B = dynamic(3, max=9)\nT = dynamic(4, max=9)\nX: float64[B, T]\nY: float64[B * T]\n"
    "Y[n] = X[n // T, n % T] ** 2 / T\nZ: float64[T, B]\nZ[t, b] = Y[b * T + t]",
}
OTHERS = {
    "picked rows": X + "at: int32[20]\nY[t, j] = X[at[t], j] ** 2",
    "product": X + "Y[()] = prod(X[i, j] for i in range(3) for j in range(4) if i != j)",
    "running product": X + "Y: float64[6, 8]\nY[i, j] = prod(X[i, k] for k in range(j + 1))",
    "running maximum from the end": X + "Y: float64[6, 8]\nY[i, j] = max(X[i, k] for k in range(j, 8))",
    "nested": X + "Y[i] = tanh(sum(X[i, j] * max(X[k, j] for k in range(6)) for j in range(8)))",
    "ranks past the last": X + "Y: float64[6, 4]\n"
    "Y[i, r] = max(max((X[i, j] for j in range(i)), rank=r), -9)",
    "two steps back": X + "h: float64[6, 8]\n"
    "h[i, t] = sin(h[i, t - 1] * h[i, t - 2] + X[i, t]) if t > 1 else X[i, t]",
    "overwritten": X + "at: int32[6]\nC: inout[float64[4, 8]]\nC[at[t], j] = X[t, j]\nY[i] += C[i, j] ** 2",
    "a maximum that matters": X + "top[i] = max(X[i, j] for j in range(8))\nY[i] += exp(X[i, j] - top[i])",
    "two maxima": X + "a[i] = max(X[i, j] for j in range(8))\nb[i] = max(X[i, j] - a[i] for j in range(8))\n"
    "Y[i] = b[i] + log(sum(exp(X[i, j] - a[i] - b[i]) for j in range(8)))",
    "binary": X + "Y[i, j] = atan2(X[i, j], X[0, j]) + abs(X[i, j]) ** X[1, j] + X[i, j] % (X[2, j] + 9)",
}


def assert_right(program, sizes=()):
    pytest.importorskip("torch")
    judged = oracles.compare(program, sizes=sizes)
    assert judged["differences"] or judged["autograd"]


def gradient_at(text, *inputs):
    gradient = nt.grad(nt.parse(text))
    seeds = [np.ones(x.shape) for x in gradient.inputs[len(inputs) :]]
    return reference.evaluate(gradient, [*map(np.array, inputs), *seeds])


def formulas(text, **options):
    return [line for line in nt.grad(nt.parse(text), **options).text.splitlines() if " = " in line]


def has_gradient(text):
    program = nt.parse(text)
    return oracles.floats(program.inputs) and oracles.floats(program.outputs)


@pytest.mark.parametrize("name", [name for name, text in SAMPLES.items() if has_gradient(text)])
def test_each_sample(name):
    """Some sizes and offsets leave nothing to judge, such as more ranks than terms."""
    pytest.importorskip("torch")
    texts = (resized(SAMPLES[name], random.Random(seed), 2000, (3, 4, 5, 6)) for seed in range(9))
    assert any(oracles.compare(oracles.in_float64(text), seed).total() for seed, text in enumerate(texts))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if has_gradient(case.text)])
def test_each_form_has_a_gradient_that_builds(name):
    gradient = nt.grad(nt.parse(CASES[name].text))
    assert gradient.outputs and (not LONG or lower(kernels.best_guess(gradient), gradient.args, H100))


@pytest.mark.parametrize("name", GATHERS | OTHERS)
def test_once_and_twice(name):
    program = nt.parse((GATHERS | OTHERS)[name])
    assert_right(program)
    assert_right(nt.grad(program))
    assert name in OTHERS or not any(isinstance(stage, Scatter) for stage in nt.grad(program).stages)


@pytest.mark.parametrize("name", GATHERS | OTHERS if LONG else ["strided and dilated", "picked rows"])
def test_its_kernel_is_right(name):
    gradient = nt.grad(nt.parse((GATHERS | OTHERS)[name].replace("float64", "float32")))
    kernels.assert_right(gradient, kernels.best_guess(gradient), seed=0)


@pytest.mark.parametrize(
    "name", [*(x for x in FUNCTIONS if x not in (*ROUNDINGS, "atan2")), "gelu", "softplus"]
)
def test_each_function(name):
    assert_right(nt.parse(f"{X}Y[i, j] = {name}(sigmoid(X[i, j]))"))


@pytest.mark.parametrize("sizes", [(1, 1), (9, 2), (2, 7)])
def test_dynamic_sizes(sizes):
    assert_right(nt.parse(GATHERS["dynamic"]), sizes)


@pytest.mark.parametrize("seed", range(10 * SCALE))
def test_random_programs(seed):
    pytest.importorskip("torch")
    oracles.compare(oracles.fuzzed(seed), seed)


@pytest.mark.parametrize(
    "formula",
    [
        "Y[i] = sqrt(X[i]) if X[i] > 0 else 0",
        "S[i] = sqrt(X[i])\nY[i] = S[i] if X[i] > 0 else 0",
        "S[i] = sqrt(X[i])\nT[i] = 2 * S[i]\nY[()] = sum(T[i] / 2 for i in range(3) if X[i] > 0)",
        "S[i] = sqrt(X[i])\nY[()] = sum(S[i] for i in range(3) for k in range(3) if X[i] * k == 4)",
        "S[i] = sqrt(X[i])\nY[()] = S[2]",
        "S[i] = sqrt(abs(X[i]))\nY[i] = max(S[i], 1.5)",
        "S[i] = sqrt(abs(X[i]))\nY[()] = max(S[i] for i in range(3))",
    ],
)
def test_a_branch_that_is_not_taken_adds_no_nan(formula):
    assert gradient_at(f"X: float64[3]\n{formula}", [-1.0, 0, 4])[0].tolist() == [0, 0, 0.25]


def test_padding_that_holds_nan_stays_out_of_a_products_gradient():
    text = (
        "X: float64[2, 1]\nW: float64[1]\nn: int32[()]\nC[i] += X[i, k] * W[k]\nY[i] = C[i] if i < n else 0"
    )
    assert [x.tolist() for x in gradient_at(text, [[3], [math.nan]], [2.0], np.int32(1))] == [[[2], [0]], [3]]


@pytest.mark.parametrize(
    ("formula", "at", "expected"),
    [
        ("Y[i] = relu(X[i])", [-1, 0, 2], [0, 0, 1]),
        ("Y[i] = abs(X[i])", [-1, 0, 2], [-1, 0, 1]),
        ("Y[()] = max(X[i] for i in range(3))", [1, 5, 5], [0, 1, 0]),
        ("Y[()] = prod(X[i] for i in range(3))", [2, 0, 3], [0, 6, 0]),
        ("Y[i] = X[i] ** 0.0 + floor(X[i]) + int32(X[i])", [-1, 0, 2], [0, 0, 0]),
    ],
)
def test_kinks_ties_and_zeros(formula, at, expected):
    assert gradient_at(f"X: float64[3]\n{formula}", np.array(at, float))[0].tolist() == expected


@pytest.mark.parametrize("start", [[0, 2, 2, 7], [5, 1, 9, 3], [-4, 2**31 - 1, 0, 4]])
def test_an_entry_finds_its_rows_whatever_the_offsets(start):
    text = (
        "s: int32[4]\nv: float64[7]\nY: float64[3]\nY[i] = sum(v[p] * (i + 1) for p in range(s[i], s[i + 1]))"
    )
    expected = [sum(i + 1 for i in range(3) if start[i] <= p < start[i + 1]) for p in range(7)]
    assert gradient_at(text, np.array(start, "int32"), np.ones(7))[0].tolist() == expected


def test_the_arguments_and_their_names():
    program = nt.parse(
        "A: bfloat16[4]\nn: int32[4]\nB: float32[4]\nU: float32[2]\nY[i] = A[i] * B[i]\nm[i] = n[i]"
    )
    gradient = nt.grad(program)
    assert str(gradient.args[4:]) == "(d_Y: float32[4], d_A: bfloat16[4], d_B: float32[4], d_U: float32[2])"
    assert [x.name for x in nt.grad(program, wrt=["B", "A"]).outputs] == ["d_B", "d_A"]
    assert [x.name for x in nt.grad(gradient, "d_Y").args[5:]] == ["d_d_A", "d_d_B", "d_d_U", "d_d_Y"]
    assert frontends.fingerprint(nt.parse(gradient.text).outputs) == frontends.fingerprint(gradient.outputs)


def test_tensors_from_python():
    x = nt.placeholder(3, name="x; import os")
    y = nt.compute(3, lambda i: x[i] ** 3, name="y")
    assert reference.evaluate(nt.grad([x, y], wrt=x), np.float32([[0, 1, 2], [1, 1, 1]]))[0].tolist() == [
        0,
        3,
        12,
    ]


@pytest.mark.parametrize(
    ("text", "wrt", "cause"),
    [
        ("weights: float32[4]\nY[i] = weights[i]", "weigths", "Did you mean weights"),
        ("A: float32[4]\nn: int32[4]\nY[i] = A[i] * n[i]", "n", "n is not a float"),
        ("A: float32[4]\nY[i] = A[i]", ["A", "A"], "names A twice"),
        ("A: float32[4]\nY[i] = A[i]", [], "names no input"),
        ("A: int32[4]\nY[i] = A[i] / 2", None, "no float input"),
        ("A: inout[float32[4]]\nA[i] = A[i] / 2", None, "of_updates=True"),
    ],
)
def test_a_mistake_names_its_cause(text, wrt, cause):
    with pytest.raises(ArgumentError, match=cause):
        nt.grad(nt.parse(text), wrt)


def test_it_reads_as_a_person_would_write_it():
    assert formulas(SAMPLES["gemm"], wrt="A") == ["d_A[i, k] = sum(d_C[i, j] * B[k, j] for j in range(4096))"]
    assert not any("arg" in line or "d_top" in line for line in formulas(SAMPLES["cross_entropy"]))


def test_a_stage_is_declared_only_where_its_formula_leaves_something_open():
    text = "X: float16[4, 1]\nA[i, j] = X[i, j] * 3\nB[i] = exp(A[i, 0])\nC: float32[4]\nC[i] = X[i, 0]\n"
    lines = nt.grad(nt.parse(text + "Y[i] = B[i] * C[i]")).text.split("\n\n")[1].splitlines()
    assert {line.partition(":")[0] for line in lines if ":" in line} == {"A", "C", "d_A", "d_X"}


def test_no_gradient_flows_through_a_detach():
    text = "X: float64[2]\nD[i] = detach(sum(X[j] for j in range(2)) * X[i])\nY[i] = D[i] * X[i]"
    assert gradient_at(text, [1.0, 2.0])[0].tolist() == [3, 6]
    x = nt.placeholder(2, name="x")
    constant = nt.detach(x)
    first = nt.grad([x, nt.compute(2, lambda i: x[i] ** 2 * constant[i])])
    assert reference.evaluate(nt.grad(first, "x"), np.float32([[1, 2], [1, 1], [1, 1]]))[0].tolist() == [2, 4]


@pytest.mark.parametrize("line", ["Y[i] = 2 * detach(X[i])", "Y[1 - i] = detach(X[i])"])
def test_a_detach_stands_around_a_whole_formula(line):
    with pytest.raises(nt.NautilusError, match="around a whole right side"):
        nt.parse(f"X: float32[2]\nY: float32[2]\n{line}")


def test_a_tensor_with_many_readers_and_a_long_chain_of_selections():
    lines = [f"Y{n}[i] = Y{n - 1}[i] * X[i] if Y{n - 1}[i] > {n % 7 - 9} else 0" for n in range(1, 450)]
    assert gradient_at("\n".join(["X: float64[1]", "Y0[i] = X[i]", *lines]), [1.0])[0] == 450


@pytest.mark.parametrize("mask", ["", " if j <= i else -inf"] if LONG else [""])
def test_the_gradient_of_attention_keeps_no_scores(mask):
    gradient = nt.grad(nt.parse(attention(f"dot[h, i, j] / 8{mask}")))
    module = lower(kernels.best_guess(gradient), gradient.args, H100).module
    assert module.workspace_bytes <= 3 * gradient.inputs[0].nbytes
    small = nt.grad(nt.parse(attention(f"dot[h, i, j] / 8{mask}"), H=1, L=70, T=70, D=32))
    schedule = kernels.best_guess(small)
    assert "recompute" in schedule.to_python() and unsafe_steps(schedule) == []
    kernels.assert_right(small, schedule, seed=0)


@pytest.mark.long
@pytest.mark.parametrize(
    "formula",
    [
        "Y[i] = sum(X[j] ** 2 for j in range(i + 1))",
        "Y[i] = max(X[j] for j in range(i + 1))",
        "s: int32[N + 1]\nY[i] = sum(X[p] ** 2 for p in range(s[i], s[i + 1]))",
    ],
)
def test_the_estimated_work_is_linear(formula):
    def time_us(size):
        gradient = nt.grad(nt.parse(f"N = {size}\nX: float32[N]\nY: float32[N]\n{formula}"))
        return analysis.estimate(
            lower(kernels.best_guess(gradient), gradient.args, H100).module, H100
        ).time_us

    assert time_us(2**22) < 20 * time_us(2**18)
