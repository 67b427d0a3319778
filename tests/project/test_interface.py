"""What outside programs rely on: the public names, and the Python program that defines the interface."""

import subprocess
import sys

import numpy as np
import pytest

import nautilus as nt

FUNCTIONS = """
    abs acos asin atan atan2 ceil clamp cos cosh erf erfc exp exp2 expm1 floor gelu isinf isnan log log1p log2
    max min relu round rsqrt sigmoid sign silu sin sinh softplus sqrt tan tanh trunc uniform where
"""
DEFINING = """
    argmax argmin compute detach dynamic einsum parse placeholder prod recurrence reduce_axis scatter sum
    update
"""
SCHEDULING = "AutoScheduler Schedule create_schedule default_schedule sample_schedules thread_axis"
THE_REST = "Kernel NautilusError build check from_torch grad search studio target"


def test_the_public_names_are_these_and_no_others():
    assert sorted(nt.__all__) == sorted(f"{FUNCTIONS} {DEFINING} {SCHEDULING} {THE_REST}".split())
    for name in set(nt.__all__) - {"search", "target"}:
        assert callable(getattr(nt, name)), name
    assert all(map(callable, [nt.search.minimize, nt.target.cuda, nt.target.hip]))
    with pytest.raises(AttributeError, match="no attribute 'tune'"):
        _ = nt.tune


def test_the_library_loads_neither_the_studio_nor_what_it_has_not_used():
    program = "import sys; from nautilus import *; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    loaded = set(done.stdout.split())
    assert "nautilus.tuning" in loaded
    assert loaded.isdisjoint({"streamlit", "plotly", "app", "sympy", "cupy", "torch", "distributed"})


def scheduled_product(rows, columns, depth, trials):
    """With no trials, the schedule is written by hand."""
    A = nt.placeholder((rows, depth), name="A", dtype="float32")
    B = nt.placeholder((depth, columns), name="B", dtype="float32")
    k = nt.reduce_axis((0, depth), name="k")
    C = nt.compute((rows, columns), lambda i, j: nt.sum(A[i, k] * B[k, j], axis=k), name="C")
    schedule = nt.create_schedule(C.op)
    if trials:
        tuner = nt.AutoScheduler(target=nt.target.cuda())
        task = tuner.create_task(schedule, [A, B, C], target=nt.target.cuda())
        schedule, log = tuner.tune(task, measure_number=trials, time_limit=3600)
        assert len(log) == trials
    else:
        row_tile, row = schedule[C].split(C.op.axis[0], factor=128)
        column_tile, column = schedule[C].split(C.op.axis[1], factor=128)
        schedule[C].reorder(row_tile, column_tile, row, column)
        schedule[C].bind(row_tile, nt.thread_axis("blockIdx.x"))
        schedule[C].bind(row, nt.thread_axis("threadIdx.x"))
    return nt.build(schedule, [A, B, C], target=nt.target.cuda(), name="gemm_kernel")


def assert_multiplies(run, rows, columns, depth):
    random = np.random.default_rng(0)
    a, b = random.random((rows, depth), np.float32), random.random((depth, columns), np.float32)
    c = np.full((rows, columns), np.nan, np.float32)
    run(a, b, c)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, rtol=2e-5)


@pytest.mark.parametrize("trials", [0, 3], ids=["by hand", "tuned"])
def test_the_product_is_right_in_the_emulator(trials):
    kernel = scheduled_product(130, 131, 9, trials)
    assert "gemm_kernel" in kernel.source
    assert_multiplies(kernel.emulate, 130, 131, 9)


@pytest.mark.gpu
@pytest.mark.parametrize("trials", [0, 16], ids=["by hand", "tuned"])
def test_the_product_is_right_on_the_gpu(trials):
    assert_multiplies(scheduled_product(520, 384, 257, trials), 520, 384, 257)


def test_a_notebook_shows_formulas_and_loops():
    program = nt.parse("X: float32[4, 8]\nT[i] += X[i, k]\nY[i] = exp(T[i])")
    shown = program._repr_latex_()
    assert shown.startswith(r"$$\begin{aligned}") and shown.endswith(r"\end{aligned}$$")
    declaration, total, result = shown.split(r" \\ ")
    assert r"X \in \text{float32}^{4 \times 8}" in declaration
    assert r"T_{i} = \sum" in total and "Y_{i} = e^" in result
    assert program.outputs[0]._repr_latex_() == shown

    schedule = nt.create_schedule(program.outputs)
    assert schedule._repr_markdown_() == f"```python\n{schedule.loop_nest()}```"
    assert "for k in" in schedule.loop_nest()

    hostile = nt.placeholder((2,), name=r"$$<b>\input{x}")
    assert not any(part in hostile._repr_latex_()[2:-2] for part in ("$", "<b>", r"\input"))


def test_the_first_manual_s_example_of_the_emulator_still_runs():
    from nautilus import emulate
    from nautilus.lang import parse
    from nautilus.lower import lower
    from nautilus.schedule import Schedule
    from nautilus.target import cuda

    program = parse("X: float32[20, 300]\ny[i] += X[i, k]")
    schedule = Schedule(program.outputs)
    schedule["y"].bind("i", "threadIdx.x")
    inputs, y = emulate.sample_inputs(program, seed=0), np.full(20, emulate.poison("float32"))
    emulate.run(lower(schedule, program.args, cuda("h100")).module, [*inputs, y])
    (expected,) = emulate.expect(program, inputs)
    expected.verify(y.ravel()[expected.places])
    np.testing.assert_allclose(y, emulate.evaluate(program, inputs)[0], rtol=1e-3, atol=1e-3)
