import pytest

import nautilus as nt
from nautilus.auto import Options, Space, notes
from nautilus.auto.space import PARTITION
from nautilus.errors import ArgumentError, LimitError
from tests.kernels import H100, assert_right
from tests.operators import OPERATORS

CHUNKS = """H, C, J, D = 16, 32, 64, 64
K: float32[H, C, J, D]
V: float32[H, C, J, D]
U[h, c, d, e] += K[h, c, j, d] * V[h, c, j, e]
S: float32[H, C, D, D]
S[h, c, d, e] = sum(U[h, p, d, e] for p in range(c))"""

SOFTMAX_GRADIENT = """N, D = 2048, 1024
P: bfloat16[N, N]
dP: bfloat16[N, N]
delta: float32[N]
Q: bfloat16[N, D]
K: bfloat16[N, D]
dS: bfloat16[N, N]
dQ: bfloat16[N, D]
dK: bfloat16[N, D]
dS[i, j] = P[i, j] * (dP[i, j] - delta[i])
dQ[i, d] += dS[i, j] * K[j, d]
dK[j, d] += dS[i, j] * Q[i, d]"""

NORMED = """M, N = 4096, 2048
X: bfloat16[M, N]
g: bfloat16[N]
W: bfloat16[N, N]
Z: bfloat16[M, N]
Y: bfloat16[M, N]
r[i] = rsqrt(sum(X[i, k] ** 2 for k in range(N)) / N)
Z[i, k] = X[i, k] * r[i] * g[k]
Y[i, j] += Z[i, k] * W[k, j]"""

SMALL = """X: float32[20, 30]
T[i, j] = 2 * X[i, j]
m[i] = max(T[i, j] for j in range(30))
Y[i, j] = T[i, j] - m[i]"""


def built(text, also=(), **options):
    program = nt.parse(text)
    outputs = [*(tensor for tensor in program.tensors if tensor.name in also), *program.outputs]
    return nt.build(nt.default_schedule(outputs, H100, **options), [*program.inputs, *outputs], H100)


def time_us(kernel):
    return nt.analysis.estimate(kernel.lowered.module, H100).time_us


@pytest.mark.parametrize(("text", "stage"), [(CHUNKS, "U"), (SOFTMAX_GRADIENT, "dS"), (NORMED, "Z")])
def test_making_a_stage_an_output_is_never_faster(text, stage):
    assert time_us(built(text)) <= 1.03 * time_us(built(text, also=[stage]))


@pytest.mark.parametrize("store", [["T"], ["m"], ["T", "m"], "T", ["Y"]])
def test_a_stage_is_stored_when_asked(store):
    program = nt.parse(SMALL)
    for schedule in (
        nt.default_schedule(program.outputs, H100, store=store),
        *nt.sample_schedules(program.outputs, H100, 2, store=store),
    ):
        kernel = nt.build(schedule, program.args, H100)
        assert {buffer.name for buffer in kernel.lowered.module.workspace} >= {*store} - {"Y"}
        assert_right(program, schedule, seed=0)
    assert built(SMALL).workspace_bytes == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": ["Q"]}, "Q is no stage. The stages are: T, m, Y"),
        ({"store": ["X"]}, "X is an input"),
        ({"store": [3]}, "names of stages"),
        ({"max_workspace": -1}, "at least 0, not -1"),
        ({"max_workspace": "1GB"}, "whole number of bytes"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ArgumentError, match=message):
        built(SMALL, **options)


@pytest.mark.parametrize("text", [SOFTMAX_GRADIENT, "X: float32[65536, 64]\ny[j] += X[i, j]"])
def test_the_workspace_can_be_limited(text):
    assert built(text).workspace_bytes > 0
    assert built(text, max_workspace=0).workspace_bytes == 0


def test_a_limit_that_cannot_be_met_names_what_is_stored():
    with pytest.raises(LimitError, match=r"needs 2,400 bytes .* max_workspace is 100\. .*: T\."):
        built(SMALL, store=["T"], max_workspace=100)


def test_the_tuner_may_try_a_close_partition():
    program = nt.parse(next(sample.text for sample in nt.frontends.samples() if sample.name == "conv2d"))
    space = Space(program.outputs, H100, Options(disable=["pieces"]))
    assert space.knobs[PARTITION][1] == "store P"
    (other,) = (point for point in space.neighbours(space.default()) if point[PARTITION] == "store P")
    assert other in space.starts() and other.keys() == space.knobs.keys()
    assert "P" in [
        launch.name for launch in nt.build(space.schedule(other), program.args, H100).lowered.module.launches
    ]


def test_variations_go_to_the_launch_that_takes_the_time():
    space = Space(nt.parse(NORMED + "\nv: float32[4096]\nw[i] = 2 * v[i]").outputs, H100)
    default = space.default()
    points = space.variations(default, 40)
    changed = [{name.split(".")[0] for name in point if point[name] != default[name]} for point in points]
    assert all(len(launches) <= 1 for launches in changed)
    assert changed.count({"Y"}) > 4 * changed.count({"w"}) and changed.count({"Y"}) > 15


def test_scores_are_stored_for_speed_only_where_there_is_room():
    text = OPERATORS["attention_and_its_mean_distance"][1]
    assert built(text, disable=["pieces"]).workspace_bytes < 2**24
    assert built(text, disable=["pieces"], max_workspace=2**31).workspace_bytes >= 2**30


def test_a_note_names_the_stored_stage_that_keeps_reductions_apart():
    program = nt.parse(OPERATORS["one_query"][1])
    assert "total waits for top: S is stored, as you asked." in notes(
        program.outputs, H100, Options(store="S")
    )


def test_a_limit_that_cannot_be_met_names_the_least_that_would_do():
    text = "A: bfloat16[1024, 1024]\nC[i, j] += A[i, k] * A[j, k]\nY[i] = max(C[i, j] for j in range(1024))"
    with pytest.raises(LimitError, match=f"needs {built(text).workspace_bytes:,} bytes"):
        built(text, max_workspace=0)


def test_a_row_that_is_read_through_an_inlined_stage_is_kept_in_registers():
    softmax = (
        "X: float32[4096, 1024]\ntop[i] = max(X[i, j] for j in range(1024))\n"
        "E[i, j] = exp(X[i, j] - top[i])\ntotal[i] += E[i, j]\nY[i, j] = E[i, j] / total[i]"
    )
    steps = nt.default_schedule(nt.parse(softmax).outputs, "h100").to_python()
    assert 's.cache_read("X", "local", ["top", "E"])' in steps


@pytest.mark.parametrize(
    ("rows", "is_stored"), [("8192", True), ("dynamic(8192, max=9000)", True), ("8", False)]
)
def test_weights_are_narrowed_once_if_many_rows_read_them(rows, is_stored):
    text = f"""M = {rows}
X: bfloat16[M, 768]
W: float32[768, 768]
narrow: bfloat16[768, 768]
narrow[k, j] = W[k, j]
Y[i, j] += X[i, k] * narrow[k, j]"""
    assert ("narrow" in Space(nt.parse(text).outputs, H100).ranking.best.stored) == is_stored
