"""Dynamic sizes, updates in place, scatter, scans, bounds from data and ranks, down to the emulator."""

import math
from functools import cache

import numpy as np
import pytest

import nautilus as nt
from nautilus import analysis, emulate, frontends
from nautilus.auto import Options, Space
from nautilus.emulate import KernelFault
from nautilus.errors import ArgumentError, DefinitionError, ScheduleError
from nautilus.ir import freedoms, specialise, thread
from nautilus.kernel import build
from nautilus.lower import lower
from tests.forms.cases import CASES
from tests.kernels import H100, best_guess, emulated, run, verified
from tests.long import LONG


def kernel_of(text, **options):
    program = nt.parse(text)
    return build(nt.default_schedule(program.outputs, H100, **options), program.args, H100)


def time_us(text, **sizes):
    program = nt.parse(text, **sizes)
    return analysis.estimate(lower(best_guess(program), program.args, H100).module, H100).time_us


@pytest.mark.parametrize("name", CASES)
def test_the_reference_and_the_kernel_agree_with_numpy(name):
    program = nt.parse(CASES[name].text)
    module = verified(lower(best_guess(program), program.args, H100)).module
    samples = emulate.choose_samples(program)
    inputs = emulate.draw(program, samples[0])
    for ours, theirs in zip(emulate.evaluate(program, inputs), CASES[name].oracle(*inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2**-7, atol=1e-6)
    chosen = samples[: 5 if LONG else 3]
    assert "elements agree" in emulate.check(program, module, samples=chosen, most_work=5e8)


@pytest.mark.parametrize("name", CASES)
def test_a_program_is_printed_and_read_back(name):
    program = nt.parse(CASES[name].text)
    again = nt.parse(frontends.to_notation(program))
    assert frontends.fingerprint(again.outputs) == frontends.fingerprint(program.outputs)
    assert [str(x) for x in again.args] == [str(x) for x in program.args]


def test_python_spells_the_same_programs():
    T = nt.dynamic("T", 40, max=3000)
    X, at, C = (
        nt.placeholder((T, 8), name="X"),
        nt.placeholder(T, "int32", "at"),
        nt.placeholder((9, 8), name="C"),
    )
    k = nt.reduce_axis(8, name="k")
    spelled = {
        "Y: inout[float32[9, 8]]\nY[i, d] = Y[i, d] * 2 + X[0, d]": nt.update(
            C, lambda i, d: C[i, d] * 2 + X[0, d]
        ),
        "Y: inout[float32[9, 8]]\nY[at[t], d] = X[t, d]": nt.scatter(
            C, X.shape, lambda t, d: ((at[t], d), X[t, d])
        ),
        "Y: float32[9]\nY[at[t]] += X[t, 0] / T": nt.scatter(9, T, lambda t: (at[t], X[t, 0] / T), add=True),
        "Y: float32[T]\nY[t] = (Y[t - 1] if t > 0 else 0) + X[t, 0]": nt.recurrence(
            T, lambda h, t: nt.where(t > 0, h[t - 1], 0) + X[t, 0]
        ),
        "Y: int32[T, 2]\nY[t, r] = argmax((X[t, k] for k in range(8)), rank=r)": nt.compute(
            (T, 2), lambda t, r: nt.argmax(X[t, k], axis=k, rank=r)
        ),
    }
    for text, tensor in spelled.items():
        program = nt.parse(f"T = dynamic(40, max=3000)\nX: float32[T, 8]\nat: int32[T]\n{text}")
        assert frontends.fingerprint([tensor]) == frontends.fingerprint(program.outputs)


def test_an_update_from_python_takes_its_inputs_place():
    R, X = nt.placeholder(5, name="R"), nt.placeholder(5, name="X")
    kernel = build(nt.default_schedule(nt.update(R, lambda i: R[i] + X[i]), H100), [R, X], H100)
    values = np.ones(5, "float32")
    assert kernel.emulate(values, np.arange(5, dtype="float32")) is None
    assert values.tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("T = dynamic(8)\nX: float32[T]\nY[i] = X[i]", "needs a max"),
        ("T = dynamic(9, max=64, multiple_of=4)\nX: float32[T]\nY[i] = X[i]", "in multiples of 4"),
        ("T = dynamic(8, max=64)\nX: float32[T]\nY: float32[T]\nY[i] = X[i + 1]", "cannot be proved"),
        ("T = dynamic(8, max=64)\nX: float32[T]\nY: float32[8]\nY[i] = X[i]", "cannot be proved"),
        ("T = dynamic(8, max=64)\nX: float32[T]\nY: float32[T - 2]\nY[i] = X[i]", "can be negative"),
        ("T = dynamic(8, max=64)\nX: float32[4]\nY[i] = X[i] * T", "could not read it"),
        ("T = dynamic(8, max=64)\nX: float32[T]\nY[i] = X[i] - X[-1]", "never wrap"),
        ("R: inout[float32[4]]\nY[i] = R[i]", "has no formula"),
        ("R: inout[float32[4]]\nR[i] -= i + 1", r"Write R\[i\] = R\[i\] - \(i \+ 1\)"),
        ("R: inout[float32[4, 2]]\nv: float32[2]\nR[-1, j] = v[j]", "nothing would be written"),
        ("h: float32[4, 2]\nh[t, d] = sum(h[t - 1, e] for e in range(2)) if t else 1", r"as h\[t - 1, e\]"),
        ("X: float32[4]\nY[i] = clamp(X[i], min=0)", "in order"),
        ("h: float32[9]\nh[t] = (h[t - 1] if t > 0 else 0) + (h[t + 1] if t < 8 else 0)", "both ways"),
        ("h: float32[9]\nh[t] = h[t - 1]", "out of range"),
        ("h: float32[9]\nh[t] = h[t] + 1", "declare it as inout"),
        ("h: float32[9]\nh[t] = h[t // 2]", "constant offsets"),
        ("h: float32[3, 3]\nh[i, j] = h[i - 1, j] + h[i, j - 1] if i * j > 0 else 1", "along both i and j"),
        ("X: float32[99]\nY: float32[65]\nY[r] = max((X[k] for k in range(99)), rank=r)", "at most 64"),
        ("X: float32[99]\nY: float32[3]\nY[r] = sum((X[k] for k in range(99)), rank=r)", "belongs to a max"),
    ],
)
def test_a_mistake_names_its_cause(text, cause):
    with pytest.raises(DefinitionError, match=cause):
        nt.parse(text)


def test_one_kernel_takes_every_size_and_refuses_the_rest():
    kernel = kernel_of("T = dynamic(64, max=200, min=0)\nX: float32[T]\nZ: float32[T]\nY[i] = X[i] + Z[i]")
    for count in (0, 1, 5, 63, 200):
        values = np.arange(count, dtype="float32")
        assert np.array_equal(kernel.emulate(values, values), 2 * values)
    with pytest.raises(ArgumentError, match="from 0 to 200"):
        kernel.emulate(*np.zeros((2, 201), "float32"))
    with pytest.raises(ArgumentError, match="X and Z disagree on T"):
        kernel.emulate(np.zeros(4, "float32"), np.zeros(5, "float32"))


def test_a_dynamic_product_keeps_tma_and_the_tensor_cores():
    source = kernel_of(CASES["dynamic_tensor_cores"].text.replace("200, max=1000", "4096, max=9000")).source
    assert "wgmma" in source and "cp.async.bulk.tensor" in source


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("terms", "part"), [("range(i + 1)", "rows"), ("range(j, N)", "columns")])
def test_a_triangular_product_of_dynamic_size_reads_its_padded_copies(dtype, terms, part):
    kernel = kernel_of(
        f"N = dynamic(2048, max=4096)\nA: {dtype}[N, N]\nB: {dtype}[N, N]\nC: float32[N, N]\n"
        f"C[i, j] = sum(A[i, k] * B[k, j] for k in {terms})"
    )
    assert "wgmma" in kernel.source
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 70, 70))
    expected = np.tril(a) @ b if part == "rows" else a @ np.tril(b)
    assert np.array_equal(kernel.emulate(a.astype(dtype), b.astype(dtype)), expected)


def test_a_launch_stays_for_what_it_stores_beside_a_rank_that_is_never_read():
    kernel = kernel_of(
        "X: float32[600, 7]\nbest: float32[600, 2]\nbest[i, j] = max((X[i, k] for k in range(7)), rank=j)\n"
        "Y: float32[600, 2]\nY[i, j] = max(best[i, k] for k in range(j))"
    )
    x = np.random.default_rng(0).normal(size=(600, 7)).astype("float32")
    assert np.array_equal(kernel.emulate(x), np.stack([np.full(600, -np.inf), x.max(1)], axis=1))


def product_in_bands(rows, columns):
    program = nt.parse(
        f"M = {rows}\nN = {columns}\nA: float16[M, 32]\nB: float16[32, N]\nC: float16[M, N]\n"
        "C[i, j] += A[i, k] * B[k, j]"
    )
    space = Space(program.outputs, H100, Options())
    knobs = next(x for x in space.starts() if x["store"] == "tma") | {"block_order": 8, "persistent": False}
    return program, knobs, verified(lower(space.schedule(knobs), program.args, H100)).module


@pytest.mark.parametrize("columns", ["2048", "dynamic(2048, max=4096, multiple_of=8)"])
def test_tma_stores_a_dynamic_product_whose_blocks_go_in_bands(columns):
    program, _, module = product_in_bands("dynamic(2048, max=9000)", columns)
    draws = np.random.default_rng(0)
    a = draws.integers(-3, 4, (131, 32)).astype("float16")
    b = draws.integers(-3, 4, (32, 2048 if columns.isdigit() else 264)).astype("float16")
    assert np.array_equal(emulated(program, module, [a, b])[0], a @ b)


@pytest.mark.parametrize(("rows", "count"), [("dynamic(2048, max=9000)", 131), ("2900", 2900)])
def test_bands_start_no_block_past_the_last_row(rows, count):
    program, knobs, module = product_in_bands(rows, 2048)
    (launch,) = specialise.at_sizes(module, dict.fromkeys(program.dynamic, count)).launches
    assert math.prod(launch.grid) == math.ceil(count / knobs["block_m"]) * 2048 // knobs["block_n"]


def test_workspace_follows_the_size():
    text = "T = dynamic(64, max=100000)\nX: float32[T, 64]\nE[i, j] = exp(X[i, j])\nY[i] += E[i, j]"
    module = kernel_of(text, store=["E"]).lowered.module
    assert [module.at([rows]).workspace_bytes for rows in (1, 1000)] == [256, 256_000]


def test_old_values_are_copied_only_where_a_read_could_meet_a_new_one():
    assert not kernel_of(CASES["updates_that_read_each_other"].text).workspace_bytes
    assert kernel_of(CASES["update_from_neighbours"].text).workspace_bytes
    assert kernel_of(CASES["rows_copied_within_a_tensor"].text.replace("30", "9000")).workspace_bytes < 1000


def test_a_value_that_every_thread_holds_is_not_read_in_place():
    program = nt.parse("R: inout[float32[1]]\nR[i] = R[i] * 2")
    steps = """
s["R"].split("i", factor=8, names=["block", "thread"])
s["R"].bind("block", "blockIdx.x")
s["R"].bind("thread", "threadIdx.x")
s.cache_write("R", "local")
s["R_local"].compute_at("R", "block")
"""
    schedule = nt.Schedule.from_python(program.outputs, steps)
    assert run(program, schedule, [np.ones(1, "float32")])[0].tolist() == [2]


def test_an_empty_loop_guards_the_reads_in_its_condition():
    program = nt.parse(
        "N = dynamic(1, max=1, min=0)\nX: float32[N]\nY[()] = sum(X[k] for k in range(N) if X[k] > 0)"
    )
    assert run(program, nt.create_schedule(program.outputs), [np.ones(0, "float32")])[0] == 0


@pytest.mark.parametrize("count", [-(2**31), -3, 0, 4, 12, 2**31 - 1])
@pytest.mark.parametrize("ends", ["0, n[0], 2", "n[0], -1, -1", "n[0], 9, 2", "20, n[0], -3"])
def test_a_range_in_steps_stops_at_the_ends_of_its_tensor(ends, count):
    kernel = stepping(ends)
    values, taken = (
        -np.arange(1, 10, dtype="float32"),
        range(*(count if x == "n[0]" else int(x) for x in ends.split(", "))),
    )
    expected = max((values[j] for j in range(9) if j in taken), default=-math.inf)
    assert kernel.emulate(values, np.array([count], "int32")) == expected


@cache
def stepping(ends):
    return kernel_of(f"X: float32[9]\nn: int32[1]\nY[()] = max(X[j] for j in range({ends}))")


def test_the_emulator_finds_a_race_in_place(monkeypatch):
    monkeypatch.setattr("nautilus.lower.memory.reads_before_writing", lambda *_: True)
    kernel = kernel_of(CASES["update_from_neighbours"].text)
    with pytest.raises(KernelFault, match="updated in place"):
        kernel.emulate(np.zeros(700, "float32"))


def test_only_atomics_adds_floats_atomically():
    def is_atomic(kernel):
        steps = (x for launch in kernel.lowered.module.launches for x in thread.statements(launch.body))
        return any(isinstance(step, thread.AtomicAdd) for step in steps)

    steady, quick = (kernel_of(CASES["scatter_add"].text, atomics=allowed) for allowed in (False, True))
    assert not is_atomic(steady) and is_atomic(quick)
    assert freedoms.ATOMIC in quick.lowered.module.freedoms


STEPS_OUTSIDE_THE_LANES = """
s.cache_write("h", "local")
s["h"].split("t", factor=2, names=["above", "step"])
s["h"].split("above", factor=2, names=["tile", "lane"])
s["h"].reorder("tile", "step", "lane")
s["h"].bind("lane", "threadIdx.x")
s["h_local"].compute_at("h", "lane")
"""


@pytest.mark.parametrize(
    ("name", "step", "cause"),
    [
        ("scatter_add", 's["Y"].bind("t", "blockIdx.x")', "may go to one element"),
        ("scatter_last", 's["C"].reverse("t")', "may go to one element"),
        ("recurrence_in_order", 's["h"].bind("t", "threadIdx.x")', "cannot share its steps"),
        ("recurrence_in_order", 's["h"].bind("t", "blockIdx.x")', "from the first, in order"),
        ("recurrence_in_order", 's["h"].reverse("t")', "from the first, in order"),
        ("gated_recurrence", 's["h"].compute_inline()', "is a recurrence"),
        ("gated_recurrence", STEPS_OUTSIDE_THE_LANES, "must take all steps of step"),
        ("dynamic_map", 's["Y"].bind("i", "threadIdx.x")', "known only at run time"),
    ],
)
def test_a_schedule_that_would_change_the_result_is_refused(name, step, cause):
    program = nt.parse(CASES[name].text)
    with pytest.raises(ScheduleError, match=cause):
        lower(nt.Schedule.from_python(program.outputs, step), program.args, H100)


@pytest.mark.parametrize(
    "name",
    ["gated_recurrence", "backward_recurrence", "running_mean_and_maximum", "interpolating_recurrence"],
)
def test_a_scan_is_right_across_lanes_warps_tiles_and_blocks(name):
    program = nt.parse(CASES[name].text.replace("600", "1100").replace("dynamic(40", "dynamic(1100"))
    space = Space(program.outputs, H100)
    wanted = {"lanes": 64, "steps": 2, "rows": 1, "vector": 1, "parts": 2}
    point = space.default() | {
        knob: value for knob, own in space.knobs.items() if (value := wanted.get(knob.split(".")[-1])) in own
    }
    module = verified(lower(space.schedule(point), program.args, H100)).module
    assert "elements agree" in emulate.check(program, module, samples=emulate.choose_samples(program)[:1])


def test_a_parallel_scan_keeps_a_zero_whose_factors_overflow():
    program = nt.parse(
        "a: float32[512]\nx: float32[512]\nh: float32[512]\nh[t] = a[t] * (h[t - 1] if t else 0) + x[t]"
    )
    schedule = nt.Schedule.from_python(program.outputs, 's["h"].bind("t", "threadIdx.x")')
    inputs = [np.full(512, 1e30, "float32"), (np.arange(512) == 511).astype("float32")]
    assert np.array_equal(emulated(program, lower(schedule, program.args, H100).module, inputs)[0], inputs[1])


@pytest.mark.parametrize(
    "start", [[0, 3, 19000, 19000, 19990, 20000], [2**31 - 1, -(2**31), 9000, 5, 2**30, 7]]
)
def test_uneven_and_hostile_offsets(start):
    kernel, start = kernel_of(CASES["uneven_rows"].text), np.array(start, "int32")
    value = np.random.default_rng(0).integers(9, size=(20000, 2)).astype("float32")
    assert np.array_equal(kernel.emulate(start, value), CASES["uneven_rows"].oracle(start, value)[0])


def test_ranks_put_nan_first_and_ties_in_order():
    kernel = kernel_of(CASES["top_k"].text)
    row = np.full((1, 50), -math.inf, "float32")
    row[0, [7, 30]] = math.nan
    best, at = kernel.emulate(row)
    assert at.tolist() == [[7, 30, 0]] and np.isnan(best[0, :2]).all() and best[0, 2] == -math.inf


@pytest.mark.parametrize(
    "text",
    [
        "N = 2**20\nX: float32[N]\nY: float32[N]\nY[i] = sum(X[j] for j in range(i + 1))",
        "N = 2**20\nX: float32[N]\nat: int32[N]\nY: float32[50]\nY[at[t]] += X[t]",
        "N = 2**20\ns: int32[N // 16 + 1]\nX: float32[N]\nY: float32[N // 16]\n"
        "Y[i] = sum(X[p] for p in range(s[i], s[i + 1]))",
        "N = 2**20\ns: int32[N + 1]\nX: float32[N]\nW: float32[N]\nY: float32[N]\n"
        "Y[i] = sum(X[p] * W[i] for p in range(s[i], s[i + 1]))",
    ],
    ids=["prefix", "scatter", "sparse", "short rows"],
)
def test_the_estimated_work_is_linear(text):
    assert time_us(text, N=2**24) < 20 * time_us(text)
