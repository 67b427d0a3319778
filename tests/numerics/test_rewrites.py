"""A default schedule may change rounding, and nothing else. Each case runs in the emulator, and on a GPU."""

import re

import numpy as np
import pytest

import nautilus as nt
from nautilus import auto
from nautilus.ir import dtypes
from nautilus.schedule.safety import unsafe_steps
from tests.kernels import H100

LARGEST = float(np.finfo("float32").max)


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def compute(request):
    """The default schedule's result, for inputs that are given by name and broadcast."""

    def compute(text, on_tensor_cores=None, options=None, steps=None, **values):
        program = nt.parse(text)
        schedule = nt.default_schedule(program.outputs, H100, **(options or {}))
        assert unsafe_steps(schedule) == []
        assert on_tensor_cores in (None, ".tensorize(" in schedule.to_python())
        assert (steps or "") in schedule.to_python()
        kernel = nt.build(schedule, program.args, H100)
        inputs = [np.full(x.shape, values[x.name]).astype(dtypes.to_numpy(x.dtype)) for x in program.inputs]
        results = (kernel if request.param == "gpu" else kernel.emulate)(*inputs)
        return [x.astype(float) for x in results] if isinstance(results, tuple) else results.astype(float)

    return compute


def assert_close(found, wanted, rtol=1e-5):
    np.testing.assert_allclose(found, np.broadcast_to(wanted, found.shape), rtol=rtol, equal_nan=True)


def ones_but(shape, place, value):
    array = np.ones(shape)
    array[place] = value
    return array


def product(term, dtype="bfloat16", result="float32", extra="", over="range(64)"):
    declarations = f"A: {dtype}[64, 64]\nB: {dtype}[64, 64]\n{extra}\nC: {result}[64, 64]\n"
    return f"{declarations}C[i, j] = sum({term} for k in {over})"


def attention(dtype="bfloat16", result=None, score="{}", mask="", keys=256, extra=""):
    dot = "sum(Q[i, d] * K[j, d] for d in range(32))"
    return f"""
    Q: {dtype}[64, 32]
    K: {dtype}[{keys}, 32]
    V: {dtype}[{keys}, 32]
    O: {result or dtype}[64, 32]
    {extra}
    S[i, j] = {score.format(dot)}
    top[i] = max(S[i, j] for j in range({keys}) {mask})
    total[i] = sum(exp(S[i, j] - top[i]) for j in range({keys}) {mask})
    O[i, d] = sum(exp(S[i, j] - top[i]) / total[i] * V[j, d] for j in range({keys}) {mask})
    """


# Moving a factor

PEAK = "X: float32[2, 64]\nm[i] = max(abs(X[i, j]) for j in range(64))\n"


@pytest.mark.parametrize("size", [2.5e19, 2.5e-26])
def test_a_protective_division_stays_in_the_sum(compute, size):
    assert_close(compute(PEAK + "s[i] += (X[i, j] / m[i]) ** 2\ny[i] = m[i] * sqrt(s[i])", X=size), 8 * size)


@pytest.mark.parametrize("term", ["X[i, j] / m[i]", "X[i, j] * (1 / m[i])", "X[i, j] / (m[i] + 1)"])
def test_a_sum_of_shares_does_not_overflow(compute, term):
    assert_close(compute(f"{PEAK}s[i] += {term}", X=1e37), 64)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [2.0**80, 2.0**-80])
@pytest.mark.parametrize(
    "term", ["A[i, k] * s[j] * B[k, j]", "A[i, k] * {} * B[k, j]", "A[i, k] * (B[k, j] / t[i])"]
)
def test_a_scale_of_any_size_stays_in_a_product(compute, dtype, size, term):
    text = product(term.format(1 / size), dtype, dtype, "s: float32[64]\nt: float32[64]")
    assert_close(compute(text, A=size, B=size, s=1 / size, t=size), 64 * size)


@pytest.mark.parametrize(
    "text",
    [
        product("A[i, k] * B[k, j] / 8", result="float32"),
        product("A[i, k] * B[k, j] * s[j] / 8", "float16", extra="s: float32[64]"),
    ],
    ids=["an ordinary constant", "any scale, beside operands of a narrow range"],
)
def test_a_factor_moves_where_that_is_safe(compute, text):
    assert_close(compute(text, True, steps='factor_out("C")', A=3, B=5, s=1), 120)


def test_a_softmax_total_leaves_its_sum_without_a_factor_from_data(compute):
    text = attention("float32", extra="gate: float32[64]").replace("* V[j, d]", "* (V[j, d] * gate[i])")
    assert_close(compute(text, steps='factor_out("O", safe=True)', Q=0, K=0, V=1e37, gate=1e-30), 1e7)


def test_factors_are_not_regrouped_so_that_they_vanish(compute):
    text = product("A[i, k] * B[k, j] * s[k, j]", result="bfloat16", extra="s: float32[64, 64]")
    assert_close(compute(text, A=2.0**100, B=2.0**-100, s=2.0**-100), 2.0**-94)


def test_a_divisor_does_not_move_to_a_factor_that_it_would_make_vanish(compute):
    text = product("B[k, j] * (A[i, k] / W[k, j])", result="bfloat16", extra="W: int8[64, 64]")
    assert_close(compute(text, A=2.0**126, B=2.0**-126, W=96), 64 / 96, 2.0**-8)


def test_regrouped_factors_that_overflow_are_taken_again(compute):
    text = product(
        "A[i, k] * W[k, j] * s[k, j]", result="bfloat16", extra="W: int8[64, 64]\ns: float32[64, 64]"
    )
    assert_close(compute(text, True, A=2.0**-100, B=0, W=64, s=2.0**126), 2.0**38)


def test_a_product_of_large_and_small_factors_keeps_its_order(compute):
    text = "X: float32[2, 512]\ny[i] = prod(X[i, j] for j in range(512))"
    assert_close(compute(text, X=np.resize([2.0**30, 2.0**-30], 512)), 1)


# Terms that are left out


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("disable", [(), ("wgmma", "tma")])
def test_an_excluded_nan_does_not_reach_a_product(compute, poison, disable):
    text = product("A[i, k] * B[k, j]", over="range(i + 1)")
    found = compute(text, True, {"disable": disable}, A=1, B=ones_but((64, 64), 63, poison))
    assert_close(found, np.append(np.arange(1, 64), poison)[:, None])


def test_a_mask_on_the_columns_hides_the_rows_nan(compute):
    text = product("A[i, k] * B[k, j]", "float16", over="range(64) if k >= j")
    found = compute(text, True, A=ones_but((64, 64), np.s_[:, 0], np.nan), B=1)
    assert_close(found, np.append(np.nan, np.arange(63, 0, -1)))


def test_an_excluded_nan_does_not_reach_tf32(compute):
    text = product("A[i, k] * B[k, j]", "float32", over="range(i)")
    found = compute(text, True, {"tf32": True}, A=1, B=ones_but((64, 64), 63, np.nan))
    assert_close(found, np.arange(64)[:, None])


@pytest.mark.parametrize("mask", ["if j < n[i]", "if j <= i", "if j < 100"])
def test_an_unused_cache_slot_may_hold_anything(compute, mask):
    stale = ones_but((128, 32), np.s_[100:], np.nan)
    assert_close(
        compute(attention(mask=mask, keys=128, extra="n: int32[64]"), Q=1, K=stale, V=stale, n=100), 1
    )


def test_fused_attention_takes_again_what_a_later_row_spoiled(compute):
    text = attention(mask="if j <= i", keys=64)
    values = np.where(np.arange(64) == 40, np.inf, np.arange(64))[:, None]
    found = compute(text, True, steps=".roll(", Q=1, K=1, V=values)
    assert_close(found, np.where(np.arange(64) < 40, np.arange(64) / 2, np.inf)[:, None], 2**-7)


# Rounding to 16 bits


def test_a_float32_operand_is_not_rounded_for_a_float32_result(compute):
    text = product("A[i, k] * (1 + F[k, j])", extra="F: float32[64, 64]")
    assert_close(compute(text, False, A=1, B=0, F=0.003), 64.192)
    (note,) = auto.notes(nt.parse(text).outputs, H100)
    assert "C is float32" in note and "bfloat16(...)" in note
    assert_close(compute(text.replace("(1 + F", "bfloat16(1 + F"), True, A=1, B=0, F=0.003), 64)


def test_an_int32_operand_is_not_rounded(compute):
    assert_close(
        compute(product("A[i, k] * N[k, j]", extra="N: int32[64, 64]"), A=np.eye(64), B=0, N=257), 257
    )


def test_a_later_float32_output_forbids_rounding(compute):
    text = product("A[i, k] * (1 + F[k, j])", extra="F: float32[64, 64]\nD: bfloat16[64, 64]")
    text += "\nD[i, j] = C[i, j]\nE[i, j] = C[i, j] - 64"
    assert_close(compute(text, False, A=1, B=0, F=0.003)[1], 0.192, 1e-3)


@pytest.mark.parametrize("side", ["-B[k, j]", "abs(B[k, j])", "B[k, j] * (k <= j)", "(W[k, j] - 8.0)"])
def test_a_factor_that_16_bits_hold_exactly_uses_the_tensor_cores(side):
    program = nt.parse(product(f"A[i, k] * ({side})", extra="W: int8[64, 64]"))
    kernel = nt.build(nt.default_schedule(program.outputs, H100), program.args, H100)
    assert "mma" in kernel.source and "is rounded to" not in kernel.source


def test_a_factor_that_rounds_past_the_largest_float_is_taken_again(compute):
    text = product("A[i, k] * (1 + F[k, j])", result="bfloat16", extra="F: float32[64, 64]")
    assert_close(compute(text, True, A=2.0**-100, B=0, F=LARGEST), 2.0**34, 2**-8)


@pytest.mark.parametrize("result", ["float16", "float32"])
def test_small_weights_do_not_vanish_in_float16(compute, result):
    text = attention("float16", result).split("top[i] =")[0] + "b: float32[64]\n"
    found = compute(text + "O[i, d] += sigmoid(S[i, j] + b[i]) * V[j, d]", Q=0, K=0, V=1000, b=-20)
    assert_close(found, 256_000 * np.exp(-20), 1e-3)


def test_the_small_weights_of_a_float16_softmax_count(compute):
    text = attention("float16", score="{} + bias[j]", extra="bias: float32[256]")
    found = compute(text, True, Q=0, K=0, V=1000 * ones_but((256, 32), 0, 0), bias=-18 * ones_but(256, 0, 0))
    assert_close(found, 255_000 * np.exp(-18), 2e-3)


def test_tf32_rounds_to_the_nearest(compute):
    just_below = 1 - 2.0**-13
    for disable in (), ("tma",), ("wgmma",):
        text, options = product("A[i, k] * B[k, j]", "float32"), {"tf32": True, "disable": disable}
        assert_close(compute(text, True, options, A=just_below, B=just_below), 64, 0)


@pytest.mark.gpu
def test_a_tf32_convolution_has_no_more_bias_than_cudnn_s():
    torch = pytest.importorskip("torch")
    program = nt.parse("""
    X: float32[32, 8, 18, 34, 34]
    G: float32[16, 8, 3, 3, 3]
    C: float32[32, 16, 16, 32, 32]
    P: float32[32, 16, 8, 16, 16]
    C[n, f, z, y, x] += X[n, c, z + q, y + r, x + s] * G[f, c, q, r, s]
    P[n, f, z, y, x] = max(C[n, f, 2 * z + w // 4, 2 * y + w // 2 % 2, 2 * x + w % 2] for w in range(8))
    mean[n, f] += P[n, f, z, y, x] / 2048
    """)
    kernel = nt.build(nt.default_schedule(program.outputs, tf32=True), program.args)
    assert "tf32" in kernel.source
    layers, errors = torch.nn.functional, []
    for seed in range(6):
        torch.manual_seed(seed)
        x, g = (torch.rand(tensor.shape, device="cuda") for tensor in program.inputs)
        g = (g - 0.5) * 0.136  # as a fresh layer has them
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            exact, theirs = (
                layers.max_pool3d(layers.conv3d(x.to(dtype), g.to(dtype)), 2).mean((2, 3, 4))
                for dtype in (torch.float64, torch.float32)
            )
        errors.append([float((found - exact).norm()) for found in (kernel(x, g), theirs)])
    print("errors, ours and cuDNN's:", errors)
    assert all(ours <= 2 * theirs for ours, theirs in errors)


# One value, several readers

SOFTMAX = """
X: float32[4, {length}]
top[i] = max({score} for j in range({length}))
E[i, j] = exp({score} - top[i])
total[i] += E[i, j]
Y[i, j] = E[i, j] / total[i]
"""


@pytest.mark.parametrize("score", ["X[i, j] * 0.7", "X[i, j] * 0.7 + 1", "X[i, j] / 3", "X[i, j] * X[i, j]"])
@pytest.mark.parametrize("length", [100, 40_000])
def test_a_softmax_of_a_huge_product_is_one_hot(compute, score, length):
    one_hot = np.arange(length) == np.array([[0], [63], [64], [99]])
    assert_close(compute(SOFTMAX.format(score=score, length=length), X=1e10 * one_hot), one_hot, 0)


def test_a_guard_and_what_it_guards_see_one_product(compute):
    text = "X: float32[64]\nc: float32[64]\nY[i] = sqrt(X[i] * 0.7 - c[i]) if X[i] * 0.7 >= c[i] else -1"
    x = np.linspace(1, 2, 64, dtype="float32")
    assert_close(compute(text, X=x, c=x * np.float32(0.7)), 0)


def test_a_product_with_one_reader_is_fused(compute):
    x = np.linspace(1, 2, 64, dtype="float32")
    found = compute("X: float32[64]\nc: float32[64]\nY[i] = X[i] * X[i] - c[i]", X=x, c=x * x)
    assert_close(found, x.astype(float) ** 2 - x * x, 0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("score", ["{} / sqrt(32)", "{} * 3.3", "{} / 7 + 0.1 * j"])
@pytest.mark.parametrize("size", [300, 1e6, 3e17])
def test_huge_scores_give_what_the_formula_does(compute, dtype, score, size):
    keys = size * np.where(np.arange(256) == 170, 1.25, -np.linspace(1, 2, 256))[:, None]
    text = attention(dtype, score=score) + "Z[i] = total[i]"
    weighted, total = compute(text, Q=size, K=keys, V=np.arange(256)[:, None])
    assert_close(weighted, 170, 2**-7)
    assert_close(total, 1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_scores_that_are_written_out_three_times_are_one_value(compute, dtype):
    text = (
        re.sub(r"S\[i, j\] = .*", "", attention(dtype))
        .replace("O[i, d]", "O[i, e]")
        .replace("V[j, d]", "V[j, e]")
    )
    text = text.replace("S[i, j]", "sum(Q[i, d] * K[j, d] for d in range(32))")
    draws = np.random.default_rng(0)
    queries, keys = (1e6 * draws.normal(size=(rows, 32)) for rows in (64, 256))
    assert_close(compute(text, steps=".roll(", Q=queries, K=keys, V=3), 3)


def test_the_label_s_logit_is_the_one_that_the_maximum_saw(compute):
    text = """
    X: bfloat16[70, 64]
    W: bfloat16[64, 200]
    label: int32[70]
    logits[b, c] += X[b, k] * W[k, c]
    top[b] = max(logits[b, c] for c in range(200))
    loss[b] = top[b] + log(sum(exp(logits[b, c] - top[b]) for c in range(200))) - logits[b, label[b]]
    """
    draws = np.random.default_rng(0)
    weights = draws.random((64, 200)) * np.where(np.arange(200) == 77, 3, 1)
    assert_close(compute(text, True, steps="pick", X=1e6 * draws.random((70, 64)), W=weights, label=77), 0)


@pytest.mark.parametrize(
    "exponent", ["X[i, j] / 2 - top[i]", "X[i, j] - bfloat16(top[i])", "-abs(X[i, j]) / 4 - top[i]"]
)
def test_a_sum_waits_for_a_maximum_that_does_not_bound_its_terms(compute, exponent):
    text = f"X: float32[1, 40000]\ntop[i] = max(X[i, j] for j in range(40000))\ny[i] += exp({exponent})"
    assert_close(compute(text, X=np.where(np.arange(40000) == 39999, 0, -1.002e9)), 1)


# Approximations


@pytest.mark.parametrize(
    ("epilogue", "a", "s", "wanted"),
    [
        ("tanh({} / 64)", 2.0**-30, 1, 2.0**-30),
        ("tanh({} / s[j])", 1, 1024, np.tanh(1 / 16)),
        ("{} / s[j]", 2.0**-120, 2.0**-140, 2.0**26),
        ("log(exp({} * s[j]))", -1, 1.5, -96),
        ("exp({0} / 128 if {0} / 128 < 1 else -inf)", 1, 1, np.exp(0.5)),
    ],
)
def test_an_approximation_is_good_near_zero(compute, epilogue, a, s, wanted):
    text = product("A[i, k] * B[k, j]", extra="s: float32[64]") + f"\nY[i, j] = {epilogue.format('C[i, j]')}"
    assert_close(compute(text, True, steps="approximate", A=a, B=1, s=s), wanted)


# What a hand schedule may still do


@pytest.mark.parametrize(
    ("text", "steps", "risk"),
    [
        (PEAK + "s[i] += X[i, j] / m[i]", 's.factor_out("s")', "overflow or vanish"),
        (
            product("A[i, k] * (1 + B[k, j])"),
            's.cache_operands("C", ["k", "j"], "shared", "bfloat16")',
            "rounded",
        ),
        (PEAK + "s[i] += exp(X[i, j] - m[i])", 's.rfactor_dependent("m", 8)', "unfinished"),
        ("X: float32[9]\ny[()] = prod(X[j] for j in range(9))", 's["y"].reverse("j")', "another order"),
    ],
)
def test_an_unsafe_step_is_the_user_s_choice_and_is_named(text, steps, risk):
    program = nt.parse(text)
    if "shared" in steps:
        steps += '\ns["B_shared"].compute_at("C", "j")'
    (found,) = unsafe_steps(nt.Schedule.from_python(program.outputs, steps))
    assert risk in found


# Notes and defaults


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (product("A[i, k] * F[k, j]", "int8", "int32", "F: int32[64, 64]"), "int8 or uint8"),
        (product("(label[i] == k) * B[k, j]", extra="label: int32[64]"), "W[label[i], j]"),
        (product("A[i, k] * B[k, j] * s[j]", extra="s: float32[64]"), "after the sum"),
    ],
)
def test_a_product_that_misses_the_tensor_cores_says_what_to_write(text, advice):
    (note,) = auto.notes(nt.parse(text).outputs, H100)
    assert "not on tensor cores" in note and advice in note


@pytest.mark.parametrize("result", ["bfloat16", "float32"])
def test_a_factor_that_reads_nothing_is_no_bulk_copy(compute, result):
    found = compute(
        product("A[i, k] * exp(-k / 64) * B[k, j]", result=result), result == "bfloat16", A=1, B=1
    )
    assert_close(found, np.exp(-np.arange(64) / 64).sum(), 2**-7 if result == "bfloat16" else 1e-5)


def test_a_fused_sum_whose_reader_needs_another_row_s_total_has_a_launch_of_its_own(compute):
    text = attention(keys=64).replace("/ total[i]", "/ total[(i + 1) % 64]")
    assert_close(compute(text, steps=".roll(", Q=1, K=1, V=3), 3)
