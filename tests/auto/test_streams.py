"""What memory bounds is read as seldom as it can be, and the results are right."""

from dataclasses import replace

import numpy as np
import pytest

import nautilus as nt
from nautilus import analysis
from nautilus.auto import Options, Space
from nautilus.auto.rules.pairs import PairsRule
from nautilus.errors import ScheduleError
from nautilus.graph import long_rows, padding, products
from nautilus.lower import lower
from nautilus.schedule import Schedule
from nautilus.schedule.safety import unsafe_steps
from tests.fuzz import streams
from tests.kernels import H100, assert_right, best_guess, run
from tests.long import LONG, SCALE

NORM_BEFORE_A_PRODUCT = """B, T, D = 2, 6, 40
X: float32[B, T, D]
W: bfloat16[D, 16]
mean[b, i] = sum(X[b, i, j] for j in range(D)) / D
spread[b, i] = sum((X[b, i, j] - mean[b, i]) ** 2 for j in range(D)) / D
normal[b, i, j] = (X[b, i, j] - mean[b, i]) * rsqrt(spread[b, i] + 1e-5)
saved: float32[B, T, 1]
saved[b, i, j] = rsqrt(spread[b, i] + 1e-5)
flat: bfloat16[B * T, D]
flat[i, j] = normal[i // T, i % T, j]
Y[i, j] += flat[i, k] * W[k, j]
outputs = saved, flat, Y"""

NORM_GRADIENT = """N, C = 70, 12
dY: float32[N, C]
X: float32[N, C]
shift[c] += dY[n, c]
scale[c] += dY[n, c] * X[n, c]
dX[n, c] = dY[n, c] - shift[c] - X[n, c] * scale[c]
outputs = shift, scale, dX"""

MEAN_LOSS = """N, C = 40, 50
X: float32[N, C]
label: int32[N]
top[i] = max(X[i, j] for j in range(C))
total[i] += exp(X[i, j] - top[i])
loss[()] += top[i] + log(total[i]) - X[i, label[i]]"""

TWO_DISTANCES = """N, D = 40, 50
A: float32[N, D]
P: float32[N, D]
Q: float32[N, D]
near[i] += (A[i, j] - P[i, j]) ** 2
far[i] += (A[i, j] - Q[i, j]) ** 2
loss[()] += max(near[i] - far[i], 0)"""

THROUGH_ANOTHER_LAUNCH = """N, D = 40, 50
X: float32[N, D]
row[i] += X[i, j]
whole[()] += row[i]
Y[i, j] = X[i, j] * row[i] / whole[()]"""

ACROSS_ROWS = """N = 40
X: float32[N, N]
top[i] = max(X[i, j] for j in range(N))
Y[i, j] = X[i, j] - top[i] - top[j]"""

CHANNELS_FIRST = """N, C, H, W = 5, 3, 7, 9
X: float32[N, C, H, W]
mean[c] = sum(X[n, c, h, w] for n in range(N) for h in range(H) for w in range(W)) / (N * H * W)
spread[c] += (X[n, c, h, w] - mean[c]) ** 2 / (N * H * W)
Y[n, c, h, w] = (X[n, c, h, w] - mean[c]) * rsqrt(spread[c] + 1e-5)"""

CHANNELS_LAST = """N, H, C = 5, 31, 8
X: bfloat16[N, H, C]
mean[c] += X[n, h, c] / (N * H)
spread[c] += (mean[c] - X[n, h, c]) ** 2
outputs = mean, spread"""

GROUPS = """N, C, H = 2, 6, 35
X: float32[N, C, H]
A[n, c, h] = tanh(X[n, c, h])
mean: float32[N, 2]
mean[n, g] = sum(A[n, g * 3 + c, h] for c in range(3) for h in range(H)) / 105
spread[n, g] = sum((A[n, g * 3 + c, h] - mean[n, g]) ** 2 for c in range(3) for h in range(H)) / 105
Y[n, c, h] = (A[n, c, h] - mean[n, c // 3]) * rsqrt(spread[n, c // 3] + 1e-5)"""

ANY_LENGTH = """T = dynamic(150, max=400)
X: float64[3, T]
mean[i] += X[i, j] / T
spread[i] += (X[i, j] - mean[i]) ** 2"""

PLACE_OF_THE_LARGEST = "X: float32[2, 90, 5]\nY[b, j] = argmax(X[b, i, j] for i in range(90))"


def launches_reading(name, program, schedule):
    counts = analysis.count(lower(schedule, program.args, H100).module, H100).launches
    return sum(any(flow.buffer == name and not flow.writes for flow in launch.flows) for launch in counts)


def assert_all_right(program, count=3):
    space = Space(program.outputs, H100)
    for schedule in [space.schedule(space.starts()[0]), *space.sample_schedules(count)]:
        assert not unsafe_steps(schedule)
        assert_right(program, Schedule.from_python(program.outputs, schedule.to_python()))


@pytest.mark.parametrize(
    ("text", "tensor", "readers"),
    [
        (NORM_BEFORE_A_PRODUCT, "X", 1),
        (NORM_GRADIENT, "dY", 1),
        (MEAN_LOSS, "X", 2),  # the second takes one element of each row
        (TWO_DISTANCES, "A", 1),
        (THROUGH_ANOTHER_LAUNCH, "X", 2),
        (ACROSS_ROWS, "X", 2),
    ],
    ids=["a norm", "its gradient", "a loss", "two sums", "a cycle", "another row"],
)
def test_stages_that_sweep_one_tensor_share_a_launch_where_they_may(text, tensor, readers):
    program = nt.parse(text)
    assert launches_reading(tensor, program, best_guess(program)) == readers
    assert_all_right(program)


def test_the_sums_of_a_norms_gradient_share_one_pass_over_a_long_batch():
    program = nt.parse(NORM_GRADIENT, N=200_000, C=64)
    assert launches_reading("dY", program, best_guess(program)) == 2


def test_a_stage_that_is_stored_as_asked_ends_its_launch():
    program = nt.parse(MEAN_LOSS)
    assert launches_reading("X", program, best_guess(program, store=["top"])) == 3


@pytest.fixture
def short_parts(monkeypatch):
    for name, value in {"_ALONG": 16, "_ACROSS": 2, "_LEAST_WORK": 0, "LONGEST_KEPT_ROW": 32}.items():
        monkeypatch.setattr(long_rows, name, value)


@pytest.mark.parametrize("text", [CHANNELS_FIRST, CHANNELS_LAST, GROUPS, ANY_LENGTH, PLACE_OF_THE_LARGEST])
def test_a_long_row_is_cut_into_parts(text, short_parts):
    program = nt.parse(text)
    steps = best_guess(program).to_python()
    assert "recentre" in steps or "rfactor_dependent" in steps
    assert_all_right(program, 2)


def test_a_long_row_whose_mean_or_maximum_is_stored(short_parts):
    program = nt.parse(CHANNELS_FIRST)
    schedule = best_guess(program, store=["mean"])
    assert "recentre" in schedule.to_python()
    assert_right(program, schedule)
    program = nt.parse(
        "X: bfloat16[3, 90]\nt[i] = max(X[i, j] for j in range(90)) + 1\ns[i] += exp(X[i, j] - t[i])"
    )
    assert_right(program, best_guess(program, store=["t"]))


def test_a_variance_in_parts_keeps_its_accuracy_far_from_zero(short_parts):
    program = nt.parse(CHANNELS_FIRST + "\noutputs = spread")
    values = (1000 + np.random.default_rng(0).standard_normal((5, 3, 7, 9))).astype("float32")
    (spread,) = run(program, best_guess(program), [values])
    np.testing.assert_allclose(spread, values.astype("float64").var((0, 2, 3)), rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "readers"), [({}, 2), ({"strict": True}, 3), ({"disable": ["split"]}, 3)]
)
def test_a_large_norm_reads_its_input_once_for_both_statistics(options, readers):
    program = nt.parse(CHANNELS_FIRST, N=64, C=16, H=126, W=126)
    assert launches_reading("X", program, best_guess(program, **options)) == readers


@pytest.mark.parametrize(
    "term", ["(X[i, j] - c[i]) ** 2 * X[i, j]", "(X[i, j] - X[j, i]) ** 2", "abs(X[i, j] - c[i])"]
)
def test_only_squared_differences_are_recentred(term):
    program = nt.parse(f"X: float32[8, 8]\nc: float32[8]\nS[i] += {term}")
    with pytest.raises(ScheduleError, match="no sum of squared differences"):
        Schedule(program.outputs).recentre("S")


def wide_accesses(program, schedule):
    """The bytes of a lane's widest access, by buffer and direction."""
    widths = {}
    for launch in analysis.count(lower(schedule, program.args, H100).module, H100).launches:
        for access in (x for x in launch.accesses if x.scope == "global"):
            key = access.buffer, access.writes
            widths[key] = max(widths.get(key, 0), access.width)
    return widths


@pytest.mark.parametrize(
    "formula",
    [
        "X: float32[3, 5, 6, 10]\nw: float32[5]\nY[n, c, h, v] = sigmoid(X[n, c, h, v]) * w[c]",
        "X: float32[3, 5, 2, 6, 7]\nw: float32[5]\nY[n, c, d, h, v] = X[n, c, d, h, v] / w[c]",
        "X: float32[7, 9, 11]\nY[b, i, j] = X[b, i, j] + 1\nZ[b, i, j] = X[b, i, j] * 2",
        "X: float32[9, 64]\nY: float32[9, 64]\nY[i, j] = X[i, 63 - j] * 2",
    ],
    ids=["two axes", "three", "an odd total", "backwards"],
)
def test_a_map_moves_whole_vectors_whatever_its_last_axis_is(formula):
    program = nt.parse(formula)
    space = Space(program.outputs, H100)
    schedule = space.schedule(space.default() | {"vector": 4})
    widths = wide_accesses(program, schedule)
    assert widths["X", False] == widths["Y", True] == 16
    assert_right(program, schedule)
    assert_all_right(program, 2)


@pytest.mark.parametrize(
    "formula",
    [
        "Y[i, j] = sum(X[i, k] for k in range(j, 64))",
        "S: float32[5, 63]\nS[i, j] = sum(X[i, k] for k in range(j + 1))\n"
        "Y[i, j] = S[i, j - 1] if j > 0 else 0",
        "S[i, j] = max(X[i, k] for k in range(j, 64))\nY[i, j] = S[i, j + 1] if j < 63 else X[i, j]",
    ],
    ids=["reverse", "exclusive", "both"],
)
def test_a_running_sum_is_one_launch_with_wide_stores_in_any_direction(formula):
    declared = "X: float32[5, 64]\nY: float32[5, 64]\n" + "S: float32[5, 64]\n" * formula.startswith("S[")
    program = nt.parse(declared + formula)
    space = Space(program.outputs, H100)
    schedule = space.schedule(space.default() | {"lanes": 8, "rows": 4, "steps": 4})
    assert wide_accesses(program, schedule)["Y", True] == 16 and len(space.rules) == 1
    assert_right(program, schedule)


def test_unrolled_reads_are_all_made_before_the_first_division():
    program = nt.parse("X: float32[3, 1001]\nD: float32[3, 1001]\ny[i] += X[i, j] / D[i, j] if j > i else 0")
    space = Space(program.outputs, H100)
    schedule = space.schedule(
        space.default() | {"lanes": 32, "rows": 1, "vector": 1, "unroll": 8, "parts": 1}
    )
    (launch,) = analysis.count(lower(schedule, program.args, H100).module, H100).launches
    assert launch.waits.global_trips == 4
    assert_right(program, schedule)


PAIRS = {
    "gravity": next(sample.text for sample in nt.frontends.samples() if sample.name == "n_body"),
    "density": "N = 200\nx: float32[2, N]\ny: float32[2, N + 9]\n"
    "d[b, i] = sum(exp(-abs(x[b, i] - y[b, j])) for j in range(N + 9)) / 7",
    "rank": "N = dynamic(200, max=300)\nx: int32[N]\n"
    "r[i] = sum(int32(x[j] < x[i]) for j in range(N) if j != i)",
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_thread_takes_several_rows_of_a_sum_over_all_pairs(name):
    program = nt.parse(PAIRS[name], **({"N": 261} if name == "gravity" else {}))
    assert [type(rule) for rule in Space(program.outputs, H100).rules] == [PairsRule]
    assert_all_right(program, 2)


def test_what_unrolled_turns_share_is_counted_once():
    program = nt.parse(PAIRS["gravity"], N=4096)
    launch = analysis.count(lower(best_guess(program), program.args, H100).module, H100).launches[0]
    assert launch.instructions["special"] * 32 == pytest.approx(4096**2)  # one square root a pair


SUMMED_PRODUCT = """M, N, K = 20, 30, 25
X: float32[M, K]
W: float32[N, K]
b: float32[N]
P[i, j] = sum(X[i, k] * W[j, k] for k in range(K)) + b[j]
"""


@pytest.mark.parametrize(
    "term", ["P[i, j]", "(1 - P[i, j]) / 3", "(P[i, j] - X[i, 0]) * b[j]", "b[j] - 2 * P[i, j]"]
)
def test_a_sum_of_a_products_rows_takes_no_product(term, monkeypatch):
    large = nt.parse(f"{SUMMED_PRODUCT}y[i] += {term}", M=4096, N=4096, K=4096)
    time_us = analysis.estimate(lower(best_guess(large), large.args, H100).module, H100).time_us
    assert analysis.workload(large).floor_us(H100) < time_us < 100
    for name in "_LEAST_EXPANDED_GAIN", "_LAUNCH_COST", "_ELEMENT_COST":
        monkeypatch.setattr(products, name, 1)
    program = nt.parse(f"{SUMMED_PRODUCT}y[i] += {term}")
    assert "s.expand(" in best_guess(program).to_python()
    assert_all_right(program, 1)


def test_an_expanded_sum_is_finite_where_its_two_halves_alone_are_not():
    program = nt.parse(f"{SUMMED_PRODUCT}y[i] += P[i, j]", K=1)
    schedule = Schedule(program.outputs)
    schedule["P"].compute_inline()
    schedule.expand("y", "P_sum")
    inputs = [
        np.full(x.shape, value, "float32")
        for x, value in zip(program.inputs, (2.0**100, 2.0**27, -(2.0**127)), strict=True)
    ]
    assert not run(program, schedule, inputs)[0].any()


@pytest.mark.parametrize("term", ["abs(P[i, j])", "P[i, j] * P[i, j]", "1 / P[i, j]", "bfloat16(P[i, j])"])
def test_a_sum_that_is_not_linear_in_a_product_keeps_it(term):
    program = nt.parse(f"{SUMMED_PRODUCT}y[i] += {term}", M=4096, N=4096, K=4096)
    assert analysis.workload(program).flops > 2 * 4096**3
    schedule = Schedule(program.outputs)
    schedule["P"].compute_inline()
    with pytest.raises(ScheduleError, match="must be linear in"):
        schedule.expand("y", "P_sum")


def test_the_floor_of_a_loss_counts_every_logit_though_one_of_each_row_is_picked():
    text = MEAN_LOSS.replace("loss[()] += top[i] + log(total[i]) - X[i, label[i]]", "")
    text += "L[i, j] = X[i, j] - top[i] - log(total[i])\nloss[()] += L[i, label[i]]"
    assert analysis.workload(nt.parse(text)).least_bytes == 4 * (40 * 50 + 40 + 1)


UNALIGNED_OPERAND = """B, T, V, D = 2, 32, 131, 64
L: float32[B * T, V]
H: bfloat16[B * T, D]
E: bfloat16[V, D]
G: bfloat16[B, T, V]
G[b, t, v] = exp(L[b * T + t, v])
dH: float32[B * T, D]
dE[v, d] += G[k // T, k % T, v] * H[k, d]
dH[i, d] += G[i // T, i % T, v] * E[v, d]"""


def test_a_stored_operand_with_odd_rows_is_padded_once_and_moved_by_tma(monkeypatch):
    for name in "_LEAST_BYTES", "_LEAST_ROW_BYTES":
        monkeypatch.setattr(padding, name, 0)
    program = nt.parse(UNALIGNED_OPERAND)
    space = Space(program.outputs, H100, Options(store=["G"]))
    loads = {name: "producer" for name in space.knobs if name.endswith("load")}
    schedule = space.schedule(next(x | loads for x in space.starts() if space.accepts(x | loads)))
    assert len(loads) == 2 and schedule.to_python().count("s.pad(") == 1
    assert len(lower(schedule, program.args, H100).module.calls) == 3
    assert_right(program, schedule)


@pytest.mark.parametrize(
    ("dtype", "formula"),
    [
        ("float32", "sum(X[i, k] for k in range(j + 1))"),
        ("bfloat16", "sum(X[i, k] for k in range(j, 700))"),
        ("int32", "max(X[i, k] for k in range(j + 1))"),
        ("float32", "(Y[i, j - 1] if j > 0 else 3) - X[i, j]"),
    ],
)
def test_the_parts_of_a_plain_scan_are_totalled_by_a_reduction(dtype, formula):
    program = nt.parse(f"X: {dtype}[2, 700]\nY: {dtype}[2, 700]\nY[i, j] = {formula}")
    space = Space(program.outputs, H100)
    wanted = {"lanes": 32, "steps": 2, "rows": 1, "parts": 2}
    point = {knob: wanted.get(knob.split(".")[-1], value) for knob, value in space.starts()[0].items()}
    schedule = space.schedule(point)
    assert [x.formula.combiner is not None for x in schedule.stages if x.name.endswith("totals")] == [True]
    assert_right(program, schedule)


@pytest.mark.parametrize("parts", [1, 2])
def test_a_norms_sums_go_backwards_through_what_l2_cannot_hold(parts):
    program = nt.parse(NORM_GRADIENT.replace("70, 12", "600, 40").replace("scale, dX", "scale"))
    for gpu, is_backward in (H100, False), (replace(H100, l2_bytes=2**16), True):
        space = Space(program.outputs, gpu)
        wanted = {"lanes": 8, "rows": 4, "vector": 2, "unroll": 1, "parts": parts}
        schedule = space.schedule({knob: wanted[knob.split(".")[-1]] for knob in space.knobs})
        assert (".reverse(" in schedule.to_python()) == is_backward
    assert_right(program, schedule)


JOINED = """A: bfloat16[M, K]
B: bfloat16[M, K]
W: bfloat16[N, 2 * K]
both: bfloat16[M, 2 * K]
both[i, k] = A[i, k] if k < K else B[i, k - K]
Y[i, j] += both[i, k] * W[j, k]"""

POOLING = """Z: bfloat16[2, 10, 8]
X: bfloat16[2, 10, 8]
X[n, h, c] = relu(Z[n, h, c] * 0.7 + 0.1)
tap: int32[2, 8, 5]
tap[n, c, h] = argmax(X[n, 2 * h + k - 1, c] for k in range(3) if 2 * h + k >= 1)
top: bfloat16[2, 5, 8]
top[n, h, c] = max(X[n, 2 * h + k - 1, c] for k in range(3) if 2 * h + k >= 1)
at[n, h, c] = 2 * h + tap[n, c, h]
outputs = top, at"""


@pytest.mark.parametrize(("columns", "is_stored"), [(1024, True), (64, False)])
def test_a_concatenation_is_stored_for_a_product_that_reads_it_often(columns, is_stored):
    program = nt.parse(f"M, N, K = 8192, {columns}, 512\n{JOINED}")
    assert best_guess(program)["both"].inlined != is_stored


@pytest.mark.parametrize("saved", ["", ", X"])
def test_a_poolings_argmax_searches_the_image_and_no_copy_of_each_window(saved):
    program = nt.parse(POOLING + saved)
    schedule = best_guess(program)
    assert schedule["tap_term"].inlined
    with pytest.raises(ScheduleError):
        schedule["X"].compute_inline()
    assert_right(program, schedule)


ODD_ROWS = {
    "a map": "w: float32[N]\nY: bfloat16[M, N]\nY[i, j] = X[i, j] * w[j]",
    "two results": "Y[i, j] = X[i, j] + 1\nZ[i, j] = X[i, j] * 2",
    "a norm and its scale": "s[i] += X[i, j] ** 2\nY[i, j] = X[i, j] / s[i]\nZ[i] = 2 * s[i]",
    "a sum": "Y[i] += X[i, j] ** 2",
    "a softmax": "t[i] = max(X[i, j] for j in range(N))\ns[i] += exp(X[i, j] - t[i])\n"
    "Y: bfloat16[M, N]\nY[i, j] = exp(X[i, j] - t[i]) / s[i]",
}


@pytest.mark.parametrize("length", ["517", "4102", "dynamic(601, max=700)"])
@pytest.mark.parametrize("name", ODD_ROWS)
def test_rows_of_any_length_are_moved_in_aligned_vectors(name, length):
    program = nt.parse(f"M = 5\nN = {length}\nX: bfloat16[M, N]\n{ODD_ROWS[name]}")
    space = Space(program.outputs, H100)
    wanted = {"vector": 8, "lanes": 32, "parts": 1, "rows": 1 if "lanes" in space.knobs else 2}
    points = (space.default() | wanted | {"unroll": unroll} for unroll in (2, 1))
    schedule = space.schedule(next(filter(space.accepts, points)))
    widths = wide_accesses(program, schedule)
    assert widths["X", False] == 16 and (name == "a sum" or widths["Y", True] == 16)
    assert_right(program, Schedule.from_python(program.outputs, schedule.to_python()))


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ('s["S"].align("i", 4, "X")', "does not walk through X"),
        ('s["S"].split("j", 2)\ns["S"].align("j_inner", 4, "X")', "takes an axis"),
        ('s["S"].align("j", 1, "X")', "multiple"),
    ],
)
def test_only_an_axis_that_walks_through_memory_is_aligned(steps, cause):
    with pytest.raises(ScheduleError, match=cause):
        Schedule.from_python(nt.parse("X: float32[4, 9]\nS[i] += X[i, j]").outputs, steps)


@pytest.mark.parametrize("seed", range(60 * SCALE if LONG else 6))
def test_random_maps_and_reductions_are_right(seed):
    with streams.small_limits():
        assert_all_right(nt.parse(streams.program_text(seed)), 2)


@pytest.mark.parametrize("parts", [1, 4])
def test_one_pass_over_a_long_odd_row_is_aligned(parts):
    text = "X: float32[2, 32771]\nt[i] = max(X[i, j] for j in range(32771))\ns[i] += exp(X[i, j] - t[i])"
    program = nt.parse(text + "\nY[i] = t[i] + log(s[i])")
    schedule = Space(program.outputs, H100).schedule({"threads": 128, "block_j": 2048, "parts": parts})
    assert wide_accesses(program, schedule)["X", False] == 16
    assert_right(program, schedule, seed=0)


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8"])
def test_a_sum_under_a_one_hot_condition_takes_one_term(dtype):
    text = f"label: {dtype}[6]\nE: float32[300, 5]\n"
    text += "Y[i, d] = sum((1.0 if label[i] == j else 0) * E[j, d] for j in range(300))"
    program = nt.parse(text)
    schedule = best_guess(program)
    assert "s.narrow(" in schedule.to_python()
    labels = np.array([0, 255, 299, 300, -1, 7]).astype(dtype)
    table = np.arange(1500, dtype="float32").reshape(300, 5)
    wanted = (labels[:, None] == np.arange(300)) @ table
    assert (run(program, schedule, [labels, table])[0] == wanted).all()


@pytest.mark.parametrize("first", ["X[n, c, h]", "sigmoid(X[n, c, h])"])
@pytest.mark.parametrize("store", [[], ["A"]])
def test_a_part_of_a_group_is_read_once_and_kept(first, store, short_parts):
    program = nt.parse(GROUPS.replace("tanh(X[n, c, h])", f"2 * {first}"), H=36)
    schedule = best_guess(program, store=store)
    launches = analysis.count(lower(schedule, program.args, H100).module, H100).launches
    (spread,) = (launch for launch in launches if "spread_sum_partial" in launch.name)
    assert sum(x.requested for x in spread.flows if not x.writes) < 1.2 * 4 * 2 * 6 * 36
    assert_right(program, schedule)
