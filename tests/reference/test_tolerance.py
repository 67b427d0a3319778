"""The tolerance passes every right way to compute a result, and fails results that are slightly wrong."""

import pickle
from contextlib import nullcontext

import numpy as np
import pytest
from ml_dtypes import bfloat16

from nautilus import reference
from nautilus.errors import ArgumentError, CheckError
from nautilus.frontends import parse
from nautilus.ir import dtypes
from nautilus.ir.samples import Recipe, SampleInputs

f32 = np.float32
PRODUCT = "M, K = 16, 16\nA: {0}[M, K]\nB: {0}[K, M]\nC: {0}[M, M]\nC[i, j] += A[i, k] * B[k, j]"


def positive(program, seed=0):
    """Without cancellation, roundings that go one way show most."""
    recipes = tuple(Recipe(8 * seed + position, 0, 3) for position in range(len(program.inputs)))
    return reference.draw(program, SampleInputs("positive", recipes))


def check(program, inputs, output, **freedoms):
    (expected,) = reference.expect(program, inputs, **freedoms)
    expected.verify(np.asarray(output).astype(expected.dtype).ravel()[expected.places])
    return expected


def one_by_one(terms):
    """The order with the most error. Sums over the last axis, in the type of the terms."""
    return np.cumsum(terms, axis=-1)[..., -1]


def cut_off(x, bits=0):
    """Rounded toward zero to float32, and then by `bits` more bits."""
    rounded = x.astype(f32)
    rounded = np.where(abs(rounded) > abs(x), np.nextafter(rounded, f32(0)), rounded)
    return (rounded.view(np.int32) >> bits << bits).view(f32)


def to_tf32(x):
    return ((x.view(np.int32) + (1 << 12)) >> 13 << 13).view(f32)


def as_tensor_cores(a, b, depth):
    """A model: each product is cut off one bit below the running sum's last, and then the sum is cut off."""
    total, a, b = np.zeros((len(a), b.shape[1]), f32), a.astype(float), b.astype(float)
    for k in range(0, len(b), depth):
        terms = a.T[k : k + depth, :, None] * b[k : k + depth, None]
        grain = np.spacing(np.maximum(total, terms.max(axis=0).astype(f32))) / 2
        total = cut_off(total + np.floor(terms / grain).sum(axis=0) * grain)
    return total


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "k", "tile"),
    [
        ("float32", 40, 1),
        ("float32", 4096, 1),
        ("float32", 65536, 8),
        ("float64", 65536, 1),
        ("float16", 4096, 8),
        ("bfloat16", 40, 1),
        ("bfloat16", 4096, 16),
        ("bfloat16", 65536, 256),
    ],
)
def test_any_order_passes_and_a_dropped_tile_fails(dtype, tile, k, mixed):
    program = parse(PRODUCT.format(dtype), K=k)
    inputs = reference.sample_inputs(program) if mixed else positive(program, k)
    a, b = (x.astype(dtypes.arithmetic_type(dtype)) for x in inputs)
    check(program, inputs, a @ b)
    check(program, inputs, [one_by_one(row * b.T) for row in a])
    if dtypes.size_of(dtype) == 2 and not mixed:
        check(program, inputs, as_tensor_cores(a, b, 8))
    is_hidden = mixed and tile == 256  # so many terms mostly cancel, which is why checks take both kinds
    for kept in () if is_hidden else (slice(tile, None), slice(-tile)):
        with pytest.raises(CheckError, match=r"line 5: C\[\d+, \d+\] is .*, but should be"):
            check(program, inputs, a[:, kept] @ b[kept])


def test_every_output_tile_has_a_place():
    program = parse("x: f32[8192]\nY[i, j] = x[i] * x[j]")
    (expected,) = reference.expect(program, positive(program))
    rows, columns = np.divmod(expected.places, 8192)
    assert len(set(zip(rows // 128, columns // 128, strict=True))) == 64 * 64


@pytest.mark.parametrize("value", [0.1, 1 / 3, 1.7, None])
@pytest.mark.parametrize("n", [1000, 65536, 3_000_000])
def test_roundings_that_all_go_one_way_pass(n, value):
    program = parse(f"x: f32[{n}]\ny[()] += x[k]")
    (x,) = positive(program) if value is None else [np.full(n, value, f32)]
    check(program, [x], one_by_one(x))


@pytest.mark.parametrize("period", [2, 7, 100])
def test_terms_that_come_round_again_pass(period):
    program = parse(f"X: f32[32, {period}]\ny[i] = sum(X[i, k % {period}] for k in range({period * 2000}))")
    (x,) = positive(program)
    check(program, [x], one_by_one(np.tile(x, 2000)))


@pytest.mark.parametrize("n", [4096, 65536])
@pytest.mark.parametrize("steepness", [2, 4, 6, 12])
def test_faint_terms_that_the_sum_swallows_pass(steepness, n):
    program = parse(
        f"""
        X: f32[8, {n}]
        Y: f32[{n}, 4]
        E[i, k] = exp({steepness} * X[i, k])
        y[i] += E[i, k]
        Z[i, j] += E[i, k] * Y[k, j]
        """
    )
    x, y = positive(program)
    plain, weighted = reference.expect(program, [x, y])
    plain.verify(one_by_one(np.exp(steepness * x)))
    weighted.verify(one_by_one(np.exp(steepness * x)[:, None] * y.T).ravel())


def test_a_limit_on_chains_narrows_a_very_long_sum():
    program = parse("x: f32[2**22]\ny[()] += x[k]")
    (x,) = positive(program)
    partial_sums = one_by_one(x.reshape(1024, -1))
    check(program, [x], one_by_one(partial_sums), longest_chain=4096)
    with pytest.raises(CheckError):
        check(program, [x], one_by_one(partial_sums[1:]), longest_chain=4096)


def test_tf32_may_round_the_one_side_that_is_float32():
    program = parse("A: bf16[16, 256]\nB: f32[256, 16]\nC[i, j] += A[i, k] * B[k, j]")
    a, b = inputs = positive(program)
    product = as_tensor_cores(a, to_tf32(b), 8)
    check(program, inputs, product, tf32=True)
    with pytest.raises(CheckError):
        check(program, inputs, product)


def test_weights_that_are_all_alike_may_all_be_rounded_one_way():
    program = parse(
        "x: f32[4096]\nV: bf16[4096, 8]\nW: f32[4]\ny: bf16[4, 8]\ny[i, j] += exp(x[k] * W[i]) * V[k, j]"
    )
    _, v, w = positive(program)
    x = np.linspace(1, 1.0001, 4096, dtype=f32)
    weights = np.exp(x * w[:, None]).astype(bfloat16).astype(f32)
    check(program, [x, v, w], weights @ v.astype(f32))


def test_a_rectified_half_is_still_a_half():
    program = parse("A: f16[16, 8192]\nC[i, j] += max(A[i, k], 0) * max(A[j, k], 0)")
    (a,) = positive(program)
    check(program, [a], as_tensor_cores(a, a.T, 8))


def test_tf32_passes_only_where_asked_for():
    program = parse(PRODUCT.format("float32"), K=4096)
    inputs = positive(program)
    a, b = map(to_tf32, inputs)
    check(program, inputs, as_tensor_cores(a, b, 8), tf32=True)
    with pytest.raises(CheckError):
        check(program, inputs, a @ b)
    with pytest.raises(CheckError):
        check(program, inputs, a[:, 32:] @ b[32:], tf32=True)
    with pytest.raises(CheckError):
        check(program, inputs, np.matmul(*(cut_off(x, 13) for x in inputs)), tf32=True)


@pytest.mark.parametrize("outputs", ["Y", "C", "Y, total"])
def test_a_computed_factor_may_be_rounded_only_if_every_output_has_16_bits(outputs):
    program = parse(
        f"""
        A: bf16[16, 64]
        B: f32[64, 16]
        Y: bf16[16, 16]
        C[i, j] += A[i, k] * (1 + B[k, j])
        Y[i, j] = C[i, j]
        total[i] += C[i, j]
        outputs = {outputs}
        """
    )
    a, b = inputs = reference.sample_inputs(program)
    rounded = a.astype(f32) @ (1 + b).astype(bfloat16).astype(f32)
    expected = reference.expect(program, inputs)[0]
    with nullcontext() if outputs == "Y" else pytest.raises(CheckError):
        expected.verify(rounded.astype(expected.dtype).ravel())


@pytest.mark.parametrize(
    ("function", "cancelling"),
    [
        ("tanh(x[i])", lambda x: 1 - 2 / (np.exp(2 * x) + 1)),
        ("sin(x[i])", lambda x: np.cos(x - f32(np.pi / 2))),
        ("erf(x[i])", lambda x: (1 + f32(2 / np.sqrt(np.pi)) * x) - 1),
    ],
)
def test_a_function_whose_error_is_absolute_fails_near_zero(function, cancelling):
    program, x = parse(f"x: f32[99]\ny[i] = {function}"), np.linspace(1e-5, 1e-4, 99, dtype=f32)
    check(program, [x], reference.evaluate(program, [x])[0])
    with pytest.raises(CheckError):
        check(program, [x], cancelling(x))


ATTENTION = """
T = 512
Q: bf16[T, 64]
K: bf16[T, 64]
V: bf16[T, 64]
O: {}[T, 64]
S[i, j] = sum(Q[i, d] * K[j, d] for d in range(64)) / 8 if j < i else -inf
top[i] = max(S[i, j] for j in range(T))
E[i, j] = exp(S[i, j] - top[i])
total[i] += E[i, j]
P[i, j] = E[i, j] / total[i]
O[i, d] += P[i, j] * V[j, d]
"""


def rolling_attention(q, k, v, skipped=None, repair=True):
    """With a running maximum, and weights rounded to 16 bits."""
    q, k, v = (x.astype(f32) for x in (q, k, v))
    scores = np.where(np.tri(len(q), k=-1, dtype=bool), q @ k.T / f32(8), f32(-np.inf))
    top, total, out = np.full((len(q), 1), -np.inf, f32), f32(0), f32(0)
    with np.errstate(invalid="ignore"):
        for at in (slice(start, start + 64) for start in range(0, len(k), 64) if start != skipped):
            old, top = top, np.maximum(top, scores[:, at].max(axis=1, keepdims=True))
            weights, factor = np.exp(scores[:, at] - top), np.exp(old - top) if repair else f32(1)
            total = total * factor + weights.sum(axis=1, keepdims=True)
            out = out * factor + weights.astype(bfloat16).astype(f32) @ v[at]
        return out / total


def test_attention():
    program = parse(ATTENTION.format("bf16"))
    inputs = positive(program)
    right = rolling_attention(*inputs)
    with pytest.raises(CheckError):
        check(parse(ATTENTION.format("f32")), inputs, right)
    assert np.isfinite(check(program, inputs, right).tolerance).all()
    for wrong in (
        rolling_attention(*inputs, skipped=256),
        rolling_attention(*inputs, repair=False),
        np.nan_to_num(right),  # row 0 is wholly masked
    ):
        with pytest.raises(CheckError):
            check(program, inputs, wrong)
    with pytest.raises(CheckError):
        check(program, inputs, right, strict=True)


@pytest.mark.parametrize(
    ("formula", "compute"),
    [
        ("exp(s[i] / 4)", lambda s: np.exp2(s * f32(0.25 * np.log2(np.e)))),
        ("1 / (s[i] - 52)", lambda s: 1 / (s - 52)),
        ("log(s[i] / 52)", lambda s: np.log(s * (1 / f32(52)))),
        ("sqrt(s[i] - 52)", lambda s: np.sqrt(s - 52)),
        ("sin(s[i] * 100)", lambda s: np.sin(s * 100)),
        ("tanh(s[i] - 52) + sigmoid(52 - s[i])", lambda s: np.tanh(s - 52) + 1 / (1 + np.exp(s - 52))),
        ("(s[i] - 52) ** 3", lambda s: (s - 52) * (s - 52) * (s - 52)),
        ("s[i] ** (s[i] / 9)", lambda s: s ** (s / 9)),
        ("floor(s[i] * 64)", lambda s: np.floor(s * 64)),
        ("int32(s[i] * 64)", lambda s: (s * 64).astype(np.int32)),
        ("uint8(s[i] * 64)", lambda s: (s * 64).astype(np.int32).astype(np.uint8)),
        ("int32(s[i] * 64) % 7", lambda s: (s * 64).astype(np.int32) % 7),
        ("s[i] * 64 % 1.5", lambda s: s * 64 % f32(1.5)),
        ("s[i] * 64 // 1.5", lambda s: s * 64 // f32(1.5)),
        ("float16(s[i]) * 3", lambda s: s.astype(np.float16).astype(f32) * 3),
        ("5 if s[i] * 64 % 2 < 1 and s[i] > 9 else s[i]", lambda s: np.where(s * 64 % 2 < 1, 5, s)),
        ("max(s[i], 52)", lambda s: np.maximum(s, 52)),
        ("s[int32(s[i] * 64) % 100]", lambda s: s[(s * 64).astype(np.int32) % 100]),
        ("prod(s[i] / 52 for k in range(50))", lambda s: np.cumprod([s / 52] * 50, axis=0)[-1]),
    ],
)
def test_errors_are_carried_through(formula, compute):
    program = parse(f"X: f32[20000, 64]\ns[i] += X[i, k]\ny[i] = {formula}")
    (x,) = positive(program)
    (expected,) = reference.expect(program, [x])
    assert expected.is_whole and np.isfinite(expected.tolerance).mean() > 0.9
    with np.errstate(all="ignore"):
        expected.verify(compute(one_by_one(x)))
        with pytest.raises(CheckError):
            expected.verify(compute(one_by_one(x[:, 1:])))


def test_a_near_tie_may_go_either_way():
    program = parse("x: f32[5]\ny[()] = argmax(x[k] / 3 for k in range(5))")
    x = f32([0, 1, np.nextafter(f32(1), f32(2)), 0, 0])
    check(program, [x], 1)
    check(program, [x], 2)
    with pytest.raises(CheckError):
        check(program, [x], 4)


def test_copies_selections_and_integers_are_exact():
    program = parse("X: f32[5, 9]\ny[i] = max(X[i, k] if X[i, k] < 2 else -1 for k in range(9))")
    assert not reference.expect(program, positive(program))[0].tolerance.any()
    with pytest.raises(CheckError, match=str(2**62 + 1)):
        check(parse("x: int64[1]\ny[i] = x[i] + 1"), [np.array([2**62])], [2**62])


def test_overflow_and_underflow_of_the_type_pass():
    program = parse("x: f32[3]\ny[i] = exp(x[i]) / exp(x[i] - 1)")
    expected = check(program, [f32([100, -120, 1])], [np.nan, np.nan, np.e])
    assert np.isinf(expected.tolerance).tolist() == [True, True, False]


def test_a_sum_may_overflow_earlier_by_a_constant_factor_that_leaves_it():
    program = parse("X: f32[2]\nY: f32[1]\nY[i] = sum(X[k] / 4 for k in range(2))")
    check(program, [f32([2e38, 2e38])], [np.inf])
    for x, strict in (2e38, True), (1e38, False):
        with pytest.raises(CheckError):
            check(program, [f32([x, x])], [np.inf], strict=strict)


def test_a_sum_across_rows_may_skip_one_that_is_wholly_masked():
    program = parse("""
X: f32[2, 2]
S[i, j] = X[i, j] if j < i else -inf
top[i] = max(S[i, j] for j in range(2))
E[i, j] = exp(S[i, j] - top[i])
Y[j] = sum(E[i, j] for i in range(2))
""")
    x = f32([[1, 2], [3, 4]])
    check(program, [x], [np.nan, np.nan])
    check(program, [x], [1, 0])


def test_a_masked_term_may_be_skipped_though_its_other_factor_is_not_finite():
    program = parse(
        "V: f32[2, 1]\nO: f32[2, 1]\nO[i, d] = sum((1.0 if j <= i else 0.0) * V[j, d] for j in range(2))"
    )
    v = f32([[3], [np.inf]])
    check(program, [v], [3, np.inf])
    check(program, [v], [np.nan, np.inf])
    with pytest.raises(CheckError):
        check(program, [v], [3, 3])


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_poison_is_told_from_a_computed_nan(dtype):
    program = parse(f"x: {dtype}[1]\ny: {dtype}[1]\ny[i] = x[i] - x[i]")
    (expected,) = pickle.loads(pickle.dumps(reference.expect(program, [np.full(1, np.inf, dtype)])))
    expected.verify(np.full(1, np.nan, dtype))
    left = np.full(1, reference.poison(dtype))
    assert np.isnan(left) and reference.is_poison(left)
    with pytest.raises(CheckError, match=r"y\[0\] was never written"):
        expected.verify(left)
    with pytest.raises(ArgumentError, match="1 places"):
        expected.verify(np.zeros(2, dtype))


@pytest.mark.parametrize("dtype", [*dtypes.INTEGERS, "bool"])
def test_other_types_have_two_poisons(dtype):
    first, second = reference.poison(dtype), reference.poison(dtype, second=True)
    assert first != second and first.dtype == second.dtype == dtype
