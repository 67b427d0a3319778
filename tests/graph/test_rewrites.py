"""Each rewrite of the graph level is made where it should be, and leaves the result right at ragged sizes."""

import random

import numpy as np
import pytest

import nautilus as nt
from nautilus import analysis, frontends
from nautilus.analysis import pictures
from nautilus.graph.simplify import simplify
from nautilus.ir.tensor import Program
from nautilus.lower import lower
from nautilus.schedule.safety import unsafe_steps
from tests import kernels
from tests.kernels import H100
from tests.long import LONG, SCALE

PRODUCT = "A: float16[72, 40]\nB: float16[40, 96]\nC[i, j] += A[i, k] * B[k, j]\n"
ATTENTION = """
Q: {half}[6, 40, 16]
K: {half}[6, 72, 16]
V: {half}[6, 72, 16]
S: float32[2, 3, 40, 72]
weights: {half}[6, 40, 72]
O: {result}[6, 40, 16]
dot[g, i, j] += Q[g, i, d] * K[g, j, d]
S[b, h, i, j] = dot[b * 3 + h, i, j] / 4
top[b, h, i] = max(S[b, h, i, j] for j in range(72))
E[b, h, i, j] = exp(S[b, h, i, j] - top[b, h, i])
total[b, h, i] += E[b, h, i, j]
weights[g, i, j] = E[g // 3, g % 3, i, j] / total[g // 3, g % 3, i]
O[g, i, d] += weights[g, i, j] * V[g, j, d]
"""
VIEWS = {
    "split heads": PRODUCT + "Y: float16[4, 72, 24]\nY[h, i, d] = tanh(C[i, h * 24 + d])",
    "split rows and heads": PRODUCT + "Y: float32[3, 3, 24, 32]\nY[b, h, t, d] = C[b * 24 + t, h * 32 + d]",
    "flat": PRODUCT + "Y: float32[72 * 96]\nY[p] = C[p // 96, p % 96] + 1",
    "no digits in common": PRODUCT
    + "Y: float32[27, 256]\nY[a, b] = C[(a * 256 + b) // 96, (a * 256 + b) % 96]",
    "slice": PRODUCT + "Y: float32[30, 40]\nY[i, j] = C[i + 5, j + 48] * 2",
    "flipped": PRODUCT + "Y: float32[72, 96]\nY[i, j] = C[71 - i, j]",
    "flattened convolution": """
        X: float32[2, 5, 9, 11]
        W: float32[12, 45]
        columns: float32[2, 45, 63]
        columns[n, k, p] = X[n, k // 9, p // 9 + k // 3 % 3, p % 9 + k % 3]
        Z[n, f, p] += W[f, k] * columns[n, k, p]
        Y: float32[2, 12, 7, 9]
        Y[n, f, y, x] = max(Z[n, f, y * 9 + x], 0)
    """,
    "group norm": """
        X: float32[3, 12, 5, 7]
        gain: float32[12]
        V: float32[3, 4, 105]
        V[n, g, k] = X[n, g * 3 + k // 35, k // 7 % 5, k % 7]
        mean[n, g] = sum(V[n, g, k] for k in range(105)) / 105
        spread[n, g] = sum((V[n, g, k] - mean[n, g]) ** 2 for k in range(105)) / 105
        Z[n, g, k] = (V[n, g, k] - mean[n, g]) * rsqrt(spread[n, g] + 1e-5)
        Y: float32[3, 12, 5, 7]
        Y[n, c, y, x] = Z[n, c // 3, c % 3 * 35 + y * 7 + x] * gain[c]
    """,
    "a last group that is short": """
        X: float32[5, 70]
        top: float32[5, 5]
        top[i, g] = max(X[i, g * 16 + k] for k in range(16) if g * 16 + k < 70)
        Y[i, j] = X[i, j] - top[i, j // 16]
    """,
    "keys of an image": """
        Q: float32[40, 16]
        K: float32[8, 9, 16]
        V: float32[72, 16]
        S[i, y, x] += Q[i, d] * K[y, x, d]
        O[i, d] += tanh(S[i, j // 9, j % 9]) * V[j, d]
    """,
    "transpose of merged axes": "X: float32[3, 50, 70]\nY: float32[70, 150]\nY[k, m] = X[m // 50, m % 50, k]",
    "transpose of split axes": "X: float32[150, 70]\nY: float32[3, 70, 50]\nY[b, k, t] = X[b * 50 + t, k]",
    "flat transpose": "X: float32[50, 70]\nY: float32[3500]\nY[p] = X[p % 50, p // 50]",
    "attention": ATTENTION.format(half="bfloat16", result="bfloat16"),
    "attention in float16": ATTENTION.format(half="float16", result="float16"),
}


def simplified(program, strict=False):
    schedule = nt.create_schedule((frontends.parse(program) if isinstance(program, str) else program).outputs)
    schedule.strict = strict
    schedule.strict = strict
    simplify(schedule, fused=(), allows_chains=not strict)
    return schedule


def steps_of(program, **options):
    return [step.primitive for step in simplified(program, **options).trace]


def checked(program, **options):
    """The module of its first schedule, which must be right and safe."""
    schedule = kernels.best_guess(program, **options)
    kernels.assert_right(program, schedule, seed=0)
    assert not unsafe_steps(schedule)
    return lower(schedule, program.args, H100).module


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_costs_no_launch(name):
    module = checked(frontends.parse(VIEWS[name]))
    assert len(module.launches) == 1 and not module.workspace


@pytest.mark.parametrize("name", ["split rows and heads", "a last group that is short", "flat transpose"])
def test_a_reshaped_output_can_be_drawn(name):
    program = frontends.parse(VIEWS[name])
    schedule = kernels.best_guess(program)
    axes, (kernel,) = pictures.axis_names(schedule.names), lower(schedule, program.args, H100).tiles
    last = tuple(extent - 1 for extent in kernel.output.shape)
    mapping = pictures.output_mapping(kernel, kernel.output, axes[kernel.output.name])
    view = pictures.zoom(mapping, last, 32)
    assert view.element == last and all(read.count for read in pictures.inputs_read(mapping, view, axes))
    for scene in pictures.scenes(kernel):
        assert pictures.snapshot(scene, view.owner, [0] * len(scene.loops), axes)[-1].is_result


def test_a_reshaped_output_is_right_under_every_way_to_store_it():
    for shape, read in (
        ("2, 72, 48", "i, h * 48 + d"),
        ("3, 24, 96", "h * 24 + i, d"),
        ("3, 72, 32", "i, h * 32 + d"),
    ):
        program = frontends.parse(f"{PRODUCT}Y: float32[{shape}]\nY[h, i, d] = C[{read}]")
        for schedule in nt.sample_schedules(program.outputs, H100, count=8 if LONG else 2):
            kernels.assert_right(program, schedule, seed=0)


def test_a_rounding_that_an_output_would_show_is_kept():
    assert "unround" in steps_of(VIEWS["attention"])
    assert "unround" not in steps_of(VIEWS["attention"], strict=True)
    assert "unround" not in steps_of(ATTENTION.format(half="bfloat16", result="float32"))
    assert "unround" not in steps_of(VIEWS["attention"] + "again[g, i] += weights[g, i, j]")


TWINS = {
    "axes": "D[q, p] += A[p, r] * B[r, q]\nY[i, j] = C[i, j] * D[j, i]",
    "operands": "D[i, j] += B[k, j] * A[i, k]\nY[i, j] = C[i, j] * D[i, j]",
    "twins of twins": """
        D[j, i] += B[k, j] * A[i, k]
        c[i] = max(C[i, j] + 1 for j in range(96))
        d[i] = max(1 + D[j, i] for j in range(96))
        Y[i] = c[i] * d[i]
    """,
}


@pytest.mark.parametrize("name", TWINS)
def test_equal_stages_count_once(name):
    program = frontends.parse(PRODUCT + TWINS[name])
    assert steps_of(program).count("reuse") == 1 + (name == "twins of twins")
    checked(program)


def test_stages_that_only_look_alike_stay_apart():
    square = "A: float32[9, 9]\nC[i, j] += A[i, k] * A[k, j]\nY[i, j] = C[i, j] + sum({} for k in range(9))"
    assert "reuse" not in steps_of(square.format("A[i, k] * A[j, k]"))
    loops = "for i in range(9) for j in range(9)"
    sums = f"X: float32[9, 9]\nY[()] = sum(X[i, j] {loops}) * sum(X[j, i] {loops})"
    assert "reuse" in steps_of(sums) and "reuse" not in steps_of(sums, strict=True)


def chain(sizes, dtype="float32"):
    letters = "abcdefghijklmnop"[: len(sizes)]
    operands = [nt.placeholder(sizes[n : n + 2], name=f"M{n}", dtype=dtype) for n in range(len(sizes) - 1)]
    equation = ",".join(letters[n : n + 2] for n in range(len(operands)))
    return Program((*operands, nt.einsum(f"{equation}->a{letters[-1]}", *operands)))


def unmarked(program):
    return frontends.parse(frontends.to_notation(program).replace("any_order", ""))


def terms_of(program, **options):
    formulas = simplified(program, **options).expanded()
    return [(stage.tensor.size * own.terms, own.term.dtype) for stage, own in formulas.items()]


def test_a_chain_of_matrices_is_taken_in_pairs():
    assert terms_of(chain([512] * 5)) == [(512**3, "float32")] * 3
    assert terms_of(frontends.parse(frontends.to_notation(chain([512] * 5)))) == [(512**3, "float32")] * 3
    assert terms_of(chain([512] * 5), strict=True) == [(512**5, "float32")]
    assert terms_of(chain([4096, 4096, 4096, 2])) == [(2 * 4096**2, "float32")] * 2
    assert len(terms_of(chain([256] * 6 + [2] * 7))) < 12
    assert analysis.workload(chain([512] * 5)).flops == pytest.approx(3 * 2 * 512**3, rel=0.01)


def test_a_written_order_is_left_only_in_a_type_that_holds_every_step():
    assert terms_of(unmarked(chain([512] * 5))) == [(512**3, "float64")] * 3
    assert terms_of(unmarked(chain([512] * 5, "float16"))) == [(512**3, "float32")] * 3
    assert len(terms_of(unmarked(chain([512] * 4, "float64")))) == 1


def test_steps_are_right_where_a_pair_would_vanish():
    program = unmarked(chain([150, 141, 133, 127, 2]))
    fills = 1e30, 1e-30, 1e-30, 1e30
    inputs = [np.full(x.shape, fill, "float32") for x, fill in zip(program.inputs, fills, strict=True)]
    assert "sum_first" in steps_of(program)
    (result,) = kernels.run(program, kernels.best_guess(program), inputs)
    assert np.allclose(result, 141 * 133 * 127, rtol=1e-5)
    checked(chain([150, 141, 133, 127, 2]))


TRANSPOSED = {
    "conditions": """Y[f, y] = sum(
        X[c, (y + P - r) // S] * W[c, f, r] for c in range(5) for r in range(R)
        if (y + P - r) % S == 0 and 0 <= (y + P - r) // S < H)""",
    "zeros between": """U: float32[5, O + R - 1]
        Z = R - 1 - P
        U[c, y] = 0 if (y - Z) % S != 0 or y < Z or y - Z >= S * H else X[c, (y - Z) // S]
        Y[f, y] = sum(U[c, y + r] * W[c, f, R - 1 - r] for c in range(5) for r in range(R))""",
    "an equation": """Y[f, y] = sum(
        X[c, i] * W[c, f, r] for c in range(5) for i in range(H) for r in range(R) if y == i * S + r - P)""",
    "a stepped range": """Y[f, y] = sum(
        X[c, (y + P - r) // S] * W[c, f, r] for c in range(5) for r in range((y + P) % S, R, S)
        if 0 <= (y + P - r) // S < H)""",
    "over the inputs": """Y[f, y] = sum(
        X[c, i] * W[c, f, y + P - S * i] for c in range(5) for i in range(H) if 0 <= y + P - S * i < R)""",
}


@pytest.mark.parametrize("spelling", TRANSPOSED)
@pytest.mark.parametrize(
    ("taps", "stride", "padding", "window"),
    [(3, 2, 1, 2), *[(4, 2, 1, 3), (2, 2, 0, 1), (7, 3, 2, 3)] * LONG],
)
def test_a_transposed_convolution_steps_over_its_zeros(spelling, taps, stride, padding, window):
    """Of 4 taps each phase has 2, but both phases may go through one window of 3."""
    program = frontends.parse(f"""
        H, R, S, P = 11, {taps}, {stride}, {padding}
        O = (H - 1) * S - 2 * P + R
        X: float32[5, H]
        W: float32[5, 6, R]
        Y: float32[6, O]
        {TRANSPOSED[spelling]}
        out[f, y] = max(Y[f, y], 0)
    """)
    formulas = simplified(program).expanded().values()
    (total,) = (formula for formula in formulas if formula.combiner)
    assert total.terms in (5 * -(-taps // stride), 5 * window) and total.axes[-1].extent == stride
    assert len(checked(program).launches) == 1


def any_condition(draws):
    def some(*choices):
        return draws.choice(choices)

    y, r, q, offset = some(1, 1, -1, 2, 0), some(1, -1, 2, -2, 3), some(0, 0, 1, -2), some(0, 1, -3, 7)
    linear = f"({y} * y + {r} * r + {q} * q + {offset})"
    n = some(2, 3, 4, 6)
    return some(
        f"{linear} % {n} == {draws.randrange(n)}", f"not {linear} % {n}",
        f"{linear} // {n} * {n} == {linear}", f"{linear} % {n} < 1", f"{linear} % {n} >= {n - 1}",
        f"{linear} == 0", f"0 <= {linear} < {n}", f"abs({linear}) <= {n}",
    )  # fmt: skip


def test_narrowing_loses_no_term_under_any_conditions():
    draws, narrowed = random.Random(0), 0
    for _ in range(cases := 20 * SCALE):
        conditions = " and ".join(any_condition(draws) for _ in range(draws.randint(1, 2)))
        kind, term, mask = draws.choice(
            [
                ("sum", "X[r] * W[q]", f"if {conditions}"),
                ("max", "X[r] + W[q]", f"if {conditions}"),
                ("sum", f"(X[r] if {conditions} else 0) * W[q]", ""),
            ]
        )
        program = frontends.parse(
            "X: float32[13]\nW: float32[7]\nY: float32[11]\n"
            f"Y[y] = {kind}({term} for r in range(13) for q in range(7) {mask})"
        )
        schedule = simplified(program, strict=draws.random() < 0.3)
        kernels.assert_right(program, schedule, seed=0)
        narrowed += "narrow" in schedule.to_python()
    assert narrowed > cases / 2


@pytest.mark.parametrize(
    "reader",
    [
        "Y: float32[72]\nY[i] = C[i, i]",
        "at: int32[5]\nY[p, j] = C[at[p], j]",
        "Y: float32[36, 48]\nY[i, j] = C[2 * i, 2 * j]",
    ],
)
def test_only_the_part_of_a_product_that_is_read_is_computed(reader):
    program = nt.parse(PRODUCT + reader)
    schedule = kernels.best_guess(program, disable=["padding", "split"])
    assert not lower(schedule, program.args, H100).module.workspace_bytes
    kernels.assert_right(program, schedule, seed=0)


def test_shifts_and_masks_of_indices_are_divisions():
    shifted, divided = (
        nt.parse(f"X: float32[99]\nY[i] = X[i] if {x} else 0") for x in ("i >> 3 == i & 3", "i // 8 == i % 4")
    )
    assert nt.create_schedule(shifted.outputs).loop_nest() == nt.create_schedule(divided.outputs).loop_nest()
