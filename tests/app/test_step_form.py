"""The form for steps opens on values that the schedule accepts."""

import pytest

from app.schedule import arguments
from nautilus import frontends
from nautilus.errors import ScheduleError
from nautilus.schedule import Schedule
from tests.forms.cases import CASES
from tests.kernels import PRODUCT, TILED_PRODUCT

SOFTMAX = next(sample.text for sample in frontends.samples() if sample.name == "softmax")
INLINED = 's["E"].compute_inline()\n'
SUBJECTS = [
    (PRODUCT, ""),
    (PRODUCT, TILED_PRODUCT),
    (PRODUCT.replace("float32", "int8"), ""),
    ("X: float32[4, 16]\ns: float32[4]\nP[b] += X[b, k]\ny[()] += P[b] * s[b]", ""),
    (SOFTMAX, INLINED),
    ("X: float32[4, 16]\nc: float32[4]\nS[i] += (X[i, j] - c[i]) ** 2", ""),
    (PRODUCT.replace("* B[k, j]", "* B[k, j] * 2"), ""),
    ("X: float32[8, 64]\na[i] += X[i, k]\nb[i] += X[i, k]\ny[i] = a[i] - b[i]\n", ""),
    (PRODUCT, 's["C"].split("i", factor=4)\n'),
    (PRODUCT + "Y: float32[64, 8]\nY[i, j] = C[i, j] * C[i, j + 32]", ""),
    ("X: float32[16]\nY: float32[16]\nY[y] = sum(X[r] for r in range(16) if (y - r) % 2 == 0)", ""),
    ("A: float32[8, 8]\nB: float32[8, 8]\nv: float32[8]\ny[i] += A[i, j] * B[j, k] * v[k]", ""),
    ("E: float32[4, 8]\nt: float32[4]\nV: bfloat16[8]\nO[i] += bfloat16(E[i, j] / t[i]) * V[j]", ""),
    *(
        (CASES[name].text, "")
        for name in ("scatter_add", "scatter_last", "running_sum", "gated_recurrence", "sparse_rows")
    ),
]


@pytest.mark.parametrize("primitive", arguments.PRIMITIVES)
def test_every_primitive_has_starting_values_where_it_applies(primitive):
    found = 0
    for text, steps in SUBJECTS:
        outputs = frontends.parse(text).outputs
        if values := arguments.accepted(outputs, steps, primitive):
            trace = Schedule.from_python(outputs, f"{steps}{arguments.step_of(primitive, values)}").trace
            found += trace[-1].primitive == primitive
    assert found


@pytest.mark.parametrize("primitive", ["reorder", "fuse"])
@pytest.mark.parametrize("loops", [[], ["i"]])
def test_a_step_that_would_do_nothing_is_refused(primitive, loops):
    values = {"stage": "C", "loops": loops, "name": ""}
    with pytest.raises(ScheduleError, match="at least two loops"):
        arguments.apply(Schedule(frontends.parse(PRODUCT).outputs), primitive, values)
