"""`promote` adds the tensor cores' sums to an ordinary total, stretch by stretch, each with its scale."""

import numpy as np
import pytest

import nautilus as nt
from nautilus.errors import ScheduleError
from tests.kernels import ON_WGMMA, assert_steps_right, lowered, run

PRODUCT = "M, N, K = 72, 88, 104\nA: bfloat16[M, K]\nB: bfloat16[K, N]\nC[i, j] += A[i, k] * B[k, j]"
SCALED = PRODUCT.replace("C[i, j] +=", "s: float32[M, 4]\nt: float32[N]\nC[i, j] += s[i, k // 32] * t[j] *")
EACH_TILE = ON_WGMMA + 's["C_local"].promote()'
DIVIDED = PRODUCT.replace("C[i, j] +=", "s: float32[7]\nC[i, j] +=") + " / s[k // 16]"
WITHIN_A_TILE = EACH_TILE.replace(
    's["C_local"].tensorize("k_inner"',
    's["C_local"].split("k_inner", 16, names=["step", "term"])\ns["C_local"].tensorize("term"',
).replace(".swizzle()", ".swizzle(32)")
EVERY_TWO = (
    ON_WGMMA
    .replace('"i", "j")\n', '"i", "j")\ns["C_local"].split("k_outer", 2, names=["pair", "one"])\n')
    .replace('"C_local", "k_outer"', '"C_local", "one"')
    .replace('pipeline("k_outer"', 'pipeline("one"')
) + 's["C_local"].promote("pair")'  # fmt: skip


@pytest.mark.parametrize("unit", ["wgmma", "mma"])
@pytest.mark.parametrize(
    ("text", "steps"),
    [(SCALED, EACH_TILE), (SCALED.replace("k // 32", "k // 64"), EVERY_TWO), (DIVIDED, WITHIN_A_TILE)],
    ids=["each tile", "every two", "past the end"],
)
def test_a_stretch_gets_its_own_scale(text, steps, unit):
    assert_steps_right(text, steps.replace("wgmma", unit))


def test_a_long_sum_of_positive_terms_loses_its_bias():
    program = nt.parse(PRODUCT, M=64, N=32, K=2048)
    draws = np.random.default_rng(0)
    a, b = (draws.uniform(1, 2, x.shape).astype(nt.ir.dtypes.to_numpy(x.dtype)) for x in program.inputs)
    exact = a.astype("float64") @ b.astype("float64")
    plain, promoted = (
        abs((run(program, nt.Schedule.from_python(program.outputs, steps), [a, b])[0] / exact - 1).mean())
        for steps in (ON_WGMMA, EACH_TILE)
    )
    assert promoted < 2**-24 < plain / 10


@pytest.mark.parametrize(
    ("text", "steps", "cause"),
    [
        (PRODUCT, ON_WGMMA + 's["C_local"].promote("k_inner")', "not outside the instruction"),
        (PRODUCT, ON_WGMMA + 's["C_local"].promote("i")', "does not reduce"),
        (PRODUCT, 's["C"].promote()', "not on the tensor cores"),
        (SCALED, EVERY_TWO, "two tiles"),
    ],
)
def test_a_promotion_that_cannot_be_made_says_why(text, steps, cause):
    with pytest.raises(ScheduleError, match=cause):
        lowered(text, steps)
