"""The inputs that every check shares."""

import numpy as np
from ml_dtypes import bfloat16

from nautilus import reference
from nautilus.frontends import parse
from nautilus.ir.samples import PERIOD

PRODUCT = "A: float16[32, 4096]\nB: float16[4096, 32]\nC[i, j] += A[i, k] * B[k, j]\n"


def by_kind(program, seed=0):
    return {
        sample.kind: reference.draw(program, sample) for sample in reference.choose_samples(program, seed)
    }


def test_they_have_both_signs_and_several_scales():
    inputs = {kind: x for kind, (x,) in by_kind(parse("X: bf16[1000]\nY[i] = X[i]")).items()}
    assert list(inputs) == ["mixed", "positive", "negative", "large", "small"]
    assert inputs["positive"].min() > 0 > inputs["negative"].max()
    assert inputs["mixed"].dtype == bfloat16 and 0.4 < (inputs["mixed"] > 0).mean() < 0.6
    assert abs(inputs["large"]).max() > 100 and abs(inputs["small"]).max() < 0.01


def test_a_seed_fixes_them_and_picks_a_kind():
    text = "X: float32[100]\nY[i] = X[i]"
    (first,), (again,), (second,), (sixth,) = (
        reference.sample_inputs(parse(text), seed) for seed in (0, 0, 1, 5)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, sixth)
    assert second.min() > 0 > sixth.min()


def test_subscripts_lie_in_range_but_for_a_few():
    text = "X: f32[1500, 4]\nrow: int64[4000]\nshifted[n] = row[n] + 0\nY[n, j] = X[shifted[n], j]"
    _, row = by_kind(parse(text))["mixed"]
    assert 0.9 < ((row >= 0) & (row < 1500)).mean() < 1 and row.max() == 1500 and row.min() == -1


def test_bytes_take_every_value():
    signed, unsigned = by_kind(parse("a: int8[9000]\nb: uint8[9000]\nY[i] = a[i] * b[i]"))["mixed"]
    assert len(set(signed.tolist())) == len(set(unsigned.tolist())) == 256


def test_outputs_neither_saturate_nor_overflow_nor_vanish():
    for formula, low, high in (
        ("sigmoid(C[i, j])", 0.01, 0.99),
        ("exp(C[i, j])", 1e-4, 1e4),
        ("float16(C[i, j] ** 2)", 1e-4, 6e4),
        ("sqrt(C[i, j])", 1e-4, 1e4),
    ):
        program = parse(f"{PRODUCT}Y[i, j] = {formula}")
        for kind in ("mixed", "positive", "negative"):
            (result,) = reference.evaluate(program, by_kind(program)[kind])
            assert ((low < result) & (result < high)).mean() > 0.9, (formula, kind)


def test_no_term_of_a_long_sum_of_exponentials_overflows():
    program = parse("""
        Q: bfloat16[1024, 128]
        K: bfloat16[4096, 128]
        S[i, j] += Q[i, d] * K[j, d] / sqrt(128)
        total[i] += exp(S[i, j])
    """)
    for kind, (queries, keys) in by_kind(program).items():
        scores = queries.astype("float32") @ keys.astype("float32").T / 128**0.5
        assert scores.max() < np.log(np.finfo("float32").max), kind


def test_one_sample_has_both_sides_of_a_comparison():
    for threshold in (-3e7, 1e5):
        program = parse(f"{PRODUCT}Y[i, j] = C[i, j] > {threshold}")
        shares = [reference.evaluate(program, inputs)[0].mean() for inputs in by_kind(program).values()]
        assert any(0.05 < share < 0.95 for share in shares)


def test_a_softmax_gets_rows_of_very_negative_scores_and_of_very_large_ones():
    scores = "Q: bf16[20, 16]\nK: bf16[72, 16]\nS[i, j] += Q[i, d] * K[j, d]\n"
    weights = (
        "top[i] = max(S[i, j] for j in range(72))\nE[i, j] = exp(S[i, j] - top[i])\ntotal[i] += E[i, j]\n"
    )
    program = parse(f"{scores}{weights}P[i, j] = E[i, j] / total[i]\noutputs = P, top")
    tops = [
        reference.evaluate(program, reference.draw(program, x))[1] for x in reference.choose_samples(program)
    ]
    assert np.min(tops) < -104 and np.max(tops) > 1000


def test_the_answers_for_a_large_input_need_only_its_pattern():
    program = parse(f"X: float32[3, {PERIOD // 2}]\nY[i, j] = X[i, j]")
    sample = reference.choose_samples(program)[0]
    (pattern,), (whole,) = reference.patterns(program, sample), reference.draw(program, sample)
    (expected,) = reference.answer(program, sample, reference.Freedoms()).outputs
    assert pattern.size == PERIOD < expected.places.max()
    np.testing.assert_array_equal(expected.values, whole.ravel()[expected.places])


def test_the_negative_kind_can_be_asked_for():
    program = parse("X: float32[40]\nY[i] = 2 * X[i]")
    assert all((reference.sample_inputs(program, seed, negative=True)[0] < 0).all() for seed in range(3))


def test_small_inputs_give_a_softmax_maxima_of_exactly_zero():
    program = parse("""
Q: f32[24, 16]
K: f32[8, 16]
V: f32[8]
S[i, j] += Q[i, d] * K[j, d]
top[i] = max(S[i, j] / 4 for j in range(8))
O[i] += exp(S[i, j] / 4 - top[i]) * V[j]
""")
    (sample,) = (x for x in reference.choose_samples(program) if x.kind == "small")
    q, k, v = reference.draw(program, sample)
    top = (q @ k.T).max(axis=1)
    assert top.any() and not top.all() and v.all()


def test_capped_scores_are_driven_to_their_lowest():
    program = parse("""
X: f32[8, 16]
S[i, j] = 50 * tanh(X[i, j] / 50)
top[i] = max(S[i, j] for j in range(16))
Y[i] += exp(S[i, j] - top[i])
""")
    inputs = (reference.draw(program, sample)[0] for sample in reference.choose_samples(program))
    assert min(50 * np.tanh(x.max(axis=1).min() / 50) for x in inputs) < -45


def test_a_recurrence_is_started_afresh_by_factors_of_zero():
    text = "a: f32[64]\nx: f32[64]\nh: f32[64]\nh[t] = a[t] * (h[t - 1] if t > 0 else 0) + x[t]"
    a, x = by_kind(parse(text))["borderline"]
    assert a.any() and ((a == 0) & (x == 1)).any()
