"""Dependent reductions become one pass, however they are spelled; where they cannot, the reason is given."""

import random
from functools import partial

import numpy as np
import pytest

import nautilus as nt
from nautilus import auto, emulate
from nautilus.auto.partition import divide
from nautilus.errors import ScheduleError
from nautilus.ir import thread, tile
from nautilus.ir.instructions import Mma, Wgmma
from nautilus.lower import lower
from tests.kernels import H100, assert_right, lowered, positive_inputs, run

HEADS = """
H, L, T, D = 4, 70, 100, 32
Q: {dtype}[H, L, D]
K: {dtype}[{heads}, T, D]
V: {dtype}[{heads}, T, D]
O: {dtype}[H, L, D]
"""
DOT = "sum(Q[h, i, d] * K[h, j, d] for d in range(D))"
SOFTMAX = """
top[h, i] = max(S[h, i, j] for j in range(T))
E[h, i, j] = exp(S[h, i, j] - top[h, i])
total[h, i] += E[h, i, j]
"""
DIVIDE_FIRST = SOFTMAX + "O[h, i, d] += E[h, i, j] / total[h, i] * V[h, j, d]"
SPELLINGS = {
    "divide first": f"S[h, i, j] = {DOT} / sqrt(D)" + DIVIDE_FIRST,
    "divide last": f"S[h, i, j] = {DOT} * 0.2{SOFTMAX}"
    "O[h, i, d] = sum(E[h, i, j] * V[h, j, d] for j in range(T)) / total[h, i]",
    "reciprocal": f"S[h, i, j] = {DOT} * 0.2{SOFTMAX}r[h, i] = 1 / total[h, i]\n"
    "O[h, i, d] += V[h, j, d] * (r[h, i] * E[h, i, j])",
    "scale on Q": "R[h, i, d] = Q[h, i, d] / sqrt(D)\nS[h, i, j] += R[h, i, d] * K[h, j, d]" + DIVIDE_FIRST,
    "exp2": f"S[h, i, j] = {DOT} * 0.25" + DIVIDE_FIRST.replace("exp(", "exp2("),
    "scale in the exponent": f"S[h, i, j] = {DOT}"
    + DIVIDE_FIRST.replace("exp(S[h, i, j] - top[h, i])", "exp((S[h, i, j] - top[h, i]) / sqrt(D))"),
    "mask by condition": f"S[h, i, j] = {DOT} / 6 if j <= i else -inf" + DIVIDE_FIRST,
    "mask turned round": f"S[h, i, j] = -inf if j > i or i - j >= 20 else {DOT} / 6" + DIVIDE_FIRST,
    "mask by added bias": f"S[h, i, j] = {DOT} / 6 + (0 if j <= i else -inf)" + DIVIDE_FIRST,
    "mask by range": f"""S[h, i, j] = {DOT} / 6
top[h, i] = max(S[h, i, j] for j in range(i + 1))
total[h, i] = sum(exp(S[h, i, j] - top[h, i]) for j in range(i + 1))
O[h, i, d] = sum(exp(S[h, i, j] - top[h, i]) / total[h, i] * V[h, j, d] for j in range(i + 1))""",
    "soft cap": f"S[h, i, j] = 20 * tanh({DOT} / 6 / 20)" + DIVIDE_FIRST,
    "distance penalty": f"S[h, i, j] = {DOT} / 6 - exp2(-(h + 1)) * abs(i - j)" + DIVIDE_FIRST,
    "bias tensor": f"bias: float32[L, T]\nS[h, i, j] = {DOT} / 6 + bias[i, j]" + DIVIDE_FIRST,
    "ragged lengths": f"length: int32[H]\nS[h, i, j] = {DOT} / 6 if j < length[h] else -inf" + DIVIDE_FIRST,
    "grouped queries": f"S[h, i, j] = {DOT} / 6".replace("K[h,", "K[h // 4,")
    + DIVIDE_FIRST.replace("V[h,", "V[h // 4,"),
    "no softmax": f"S[h, i, j] = {DOT} / 64\nO[h, i, d] += sigmoid(S[h, i, j]) * V[h, j, d]",
}  # fmt: skip


def attention(spelling, dtype="bfloat16", **sizes):
    heads = "H // 4" if spelling == "grouped queries" else "H"
    return nt.parse(HEADS.format(dtype=dtype, heads=heads) + SPELLINGS[spelling], **sizes)


def with_knobs(program, **wanted):
    """Of its one launch, before the cost model has its say, which at these sizes may be to store."""
    partition = divide(lambda: nt.Schedule(program.outputs), H100, auto.Options())
    (launch,) = partition.launches
    draws = partial(launch.rule.best_guesses, 32), partial(launch.rule.sample, 300, random.Random(0))
    knobs = next(point for draw in draws for point in draw() if wanted.items() <= point.items())
    return partition.schedule_with(lambda _: knobs)


def instructions(program, schedule):
    launches = lower(schedule, program.args, H100).module.launches
    return {type(statement) for launch in launches for statement in thread.statements(launch.body)}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("dtype", "knobs", "product"),
    [
        ("bfloat16", {"instruction": "wgmma", "block_j": 32}, Wgmma),
        ("bfloat16", {"instruction": "mma", "block_j": 64}, Mma),
        ("float32", {"block_j": 64}, thread.Store),
    ],
)
def test_each_spelling_is_one_launch_that_stores_no_scores(spelling, dtype, knobs, product):
    program = attention(spelling, dtype)
    schedule = with_knobs(program, **knobs)
    module = lower(schedule, program.args, H100).module
    assert (len(module.launches), module.workspace_bytes) == (1, 0)
    assert product in instructions(program, schedule)
    assert_right(program, schedule)


@pytest.mark.parametrize("size", [40, 64, 96, 128])
def test_head_sizes_in_float16(size):
    program = attention("mask by condition", "float16", H=1, D=size)
    schedule = with_knobs(program, instruction="wgmma")
    assert Wgmma in instructions(program, schedule)
    assert_right(program, schedule)


@pytest.mark.parametrize(
    "spelling", ["mask by condition", "mask turned round", "mask by added bias", "mask by range"]
)
def test_wholly_masked_tiles_are_skipped(spelling):
    program = attention(spelling, H=1, L=1024, T=1024)
    (kernel,) = lower(with_knobs(program, block_m=64, block_j=64, parts=1), program.args, H100).tiles
    (loop,), (block,) = (
        [step for step in tile.steps(kernel.body) if isinstance(step, tile.Pipeline)],
        kernel.blocks,
    )

    def bound(value, at):
        def compute(node):
            if hasattr(node, "operands"):
                return {"max": max, "min": min}[node.name](map(compute, node.operands))
            return node.evaluate({block: at}, compute)

        return compute(value)

    visited = sum(bound(loop.end, at) - bound(loop.first, at) for at in range(16))
    assert visited == (16 + 15 if spelling == "mask turned round" else 16 * 17 // 2)


@pytest.mark.parametrize(
    ("rows", "spelling"), [(1, "divide first"), (1, "ragged lengths"), (20, "mask by condition")]
)
def test_few_rows_split_the_axis_over_blocks(rows, spelling):
    program = attention(spelling, H=2, L=rows, T=2100)
    schedule = with_knobs(program, parts=4)
    assert "rfactor_dependent" in schedule.to_python()
    assert_right(program, schedule)


def test_workspace_grows_at_most_linearly():
    def workspace(length):
        program = attention("divide first", L=length, T=length)
        return lower(nt.default_schedule(program.outputs, H100), program.args, H100).module.workspace_bytes

    assert workspace(16384) <= 16384 * 4 * 32 * 4 * 8


LONG_ROWS = "M, N = 2, 40001\nX: float32[M, N]\ntop[i] = max(X[i, j] for j in range(N))\n"
LOGITS = """
X: {0}[70, {1}]
W: {0}[{1}, 200]
label: int32[70]
logits[b, c] = sum(X[b, k] * W[k, c] for k in range({1})) / 16
top[b] = max(logits[b, c] for c in range(200))
total[b] += exp(logits[b, c] - top[b])
loss[b] = top[b] + log(total[b]) - logits[b, label[b]]
"""
OTHERS = {
    "log-sum-exp": LONG_ROWS + "y[i] = top[i] + log(sum(exp(X[i, j] - top[i]) for j in range(N)))",
    "long softmax": LONG_ROWS + "E[i, j] = exp(X[i, j] - top[i])\nz[i] += E[i, j]\nY[i, j] = E[i, j] / z[i]",
    "soft minimum": LONG_ROWS.replace("max", "min") + "y[i] += exp(top[i] - X[i, j]) * X[i, j]",
    "16-bit log-sum-exp": LONG_ROWS.replace("float32", "bfloat16")
    + "y[i] = top[i] + log(sum(exp(X[i, j] - top[i]) for j in range(N)))",
    "rounded maximum": LONG_ROWS.replace("top[i] =", "top: bfloat16[M]\ntop[i] =").replace(
        "X[i, j]", "40 * X[i, j]"
    )
    + "y[i] = top[i] + log(sum(exp(bfloat16(40 * X[i, j]) - top[i]) for j in range(N)))",
    "mean cross-entropy": LOGITS.format("bfloat16", 64).replace(
        "loss[b] = top[b] + log(total[b]) - logits[b, label[b]]",
        "loss[()] = sum(top[b] + log(total[b]) - logits[b, label[b]] for b in range(70)) / 70",
    ),
    "cross-entropy": LOGITS.format("bfloat16", 64),
    "deep cross-entropy": LOGITS.format("bfloat16", 320),
    "float32 cross-entropy": LOGITS.format("float32", 300),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_chains(name):
    program = nt.parse(OTHERS[name])
    fused = auto.Options(fuse=[x.name for x in program.tensors if x.operands])  # cost may store small scores
    assert all(dependence.fused for dependence in auto.dependences(program.outputs, H100, fused)[1])
    for schedule in auto.Space(program.outputs, H100, fused).sample_schedules(3):
        assert ".roll(" in schedule.to_python()
        pieces = sum(x.tensor.nbytes for x in schedule.stages if x.cut and x.scope == "global")
        assert lower(schedule, program.args, H100).module.workspace_bytes - pieces < 70 * 200 * 4
        assert_right(program, schedule)


def test_cross_entropy_of_few_rows_splits_its_classes():
    program = nt.parse(LOGITS.format("bfloat16", 128).replace("200", "2100"))
    space = auto.Space(program.outputs, H100)
    point = next(point for point in space.starts() if point["parts"] > 1)
    assert_right(program, space.schedule(point))


OPERANDS = "T = 200\nQ: bfloat16[T, 32]\nK: bfloat16[T, 32]\nV: bfloat16[T, 32]\n"
NARROW = OPERANDS + "O: bfloat16[T, 32]\n"
DOT = "sum(Q[i, d] * K[j, d] for d in range(32))"
SOFTMAX = """
top[i] = max(S[i, j] for j in {0})
total[i] = sum(exp(S[i, j] - top[i]) for j in {0})
O[i, d] = sum(exp(S[i, j] - top[i]) / total[i] * {1} * V[j, d] for j in {0})
"""
WHOLE_ROWS = SOFTMAX.format("range(T)", 1).replace(" * 1 * ", " * ")
AS_PEOPLE_WRITE_IT = {
    "declared scores": f"S: bfloat16[T, T]\nS[i, j] = {DOT} / 32{WHOLE_ROWS}",
    "narrow window as a range": f"S[i, j] = {DOT}" + SOFTMAX.format("range(max(0, i - 15), i + 1)", 2),
    "window by abs": f"S[i, j] = {DOT} if abs(i - j) <= 20 else -inf{WHOLE_ROWS}",
    "left padding by the lowest float": f"S[i, j] = {DOT} / 8 if j >= 130 else -3.4e38{WHOLE_ROWS}",
    "dropout": f"keep: bool[T, T]\nS[i, j] = {DOT}"
    + SOFTMAX.format("range(T)", "(1.25 if keep[i, j] else 0)"),
    "two bare products": f"S[i, j] = {DOT}\nO[i, d] += S[i, j] * V[j, d]",
    "two products, transposed": f"S[j, i] = {DOT}\nO[d, i] += V[j, d] * S[j, i]",
}


@pytest.mark.parametrize("name", AS_PEOPLE_WRITE_IT)
def test_a_chain_is_one_launch_on_tensor_cores(name):
    shape = "32, T" if "transposed" in name else "T, 32"
    program = nt.parse(f"{OPERANDS}O: bfloat16[{shape}]\n{AS_PEOPLE_WRITE_IT[name]}")
    schedule = nt.default_schedule(program.outputs, H100)
    assert len(lower(schedule, program.args, H100).module.launches) == 1
    assert schedule.to_python().count(".tensorize(") == 2
    assert_right(program, schedule)


def test_an_added_mask_of_the_lowest_float_hides_whole_tiles():
    program = nt.parse(f"{NARROW}mask: float32[T]\nS[i, j] = {DOT} / 8 + mask[j]{WHOLE_ROWS}")
    inputs = positive_inputs(program)
    inputs[-1][:] = np.where(np.arange(200) < 130, np.finfo("float32").min, 0)
    (found,) = run(program, with_knobs(program, block_j=64), inputs)
    np.testing.assert_allclose(found.astype(float), emulate.evaluate(program, inputs)[0], rtol=0.012)


def sampled(program, fuse=(), **wanted):
    """At sizes this small, the cost model may prefer to store what is not named in `fuse`."""
    space = auto.Space(program.outputs, H100, auto.Options(fuse=fuse))
    return space.schedule(next(filter(space.accepts, (point | wanted for point in space.sample(20)))))


def test_weights_that_the_user_rounds_reach_the_tensor_cores_in_float16():
    weighted = f"S[i, j] = {DOT} / 32\nO[i, d] += (float16(sigmoid(S[i, j])) if j <= i else 0) * V[j, d]"
    program = nt.parse(OPERANDS.replace("bfloat16", "float16") + weighted)
    schedule = sampled(program)
    assert schedule.to_python().count(".tensorize(") == 2
    assert_right(program, schedule)


@pytest.mark.parametrize(("dtype", "parts"), [("float16", 2), ("float32", 1)])
def test_the_extreme_of_a_product_stores_no_scores(dtype, parts):
    program = nt.parse(f"""
    X: {dtype}[21, 24]
    Y: {dtype}[1031, 24]
    least[i] = min(sum(X[i, d] * Y[j, d] for d in range(24)) for j in range(1031))
    """)
    schedule = sampled(program, ["least_sum"], parts=parts)
    assert lower(schedule, program.args, H100).module.workspace_bytes < 1031
    assert_right(program, schedule)


def test_heads_that_share_their_keys_are_the_rows_of_a_tile():
    program = attention("grouped queries", H=8, L=1, T=37)
    schedule = sampled(program)
    assert schedule.to_python().count(".tensorize(") == 2
    assert_right(program, schedule)


def test_a_chain_that_misses_the_tensor_cores_says_so():
    program = nt.parse(NARROW.replace("bfloat16", "float16") + AS_PEOPLE_WRITE_IT["two bare products"])
    (note,) = auto.notes(program.outputs, H100, auto.Options(fuse=["S"]))
    assert "not sure to fit float16" in note and "float16(...)" in note


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("level", [-10_000, 10_000])
def test_scores_near_ten_thousand(dtype, level):
    program = attention("bias tensor", dtype)
    inputs = positive_inputs(program)
    inputs[-1] += level
    (found,), (wanted,) = (
        run(program, with_knobs(program, block_j=32), inputs),
        emulate.evaluate(program, inputs),
    )
    np.testing.assert_allclose(found.astype(float), wanted, rtol=0.012 if dtype == "bfloat16" else 0.002)


def test_the_repair_is_derived():
    program = attention("scale in the exponent")
    _, (total, output) = auto.dependences(program.outputs, H100)
    assert total.derivation.factor is output.derivation.factor
    assert repr(total.derivation.factor).startswith("exp(")
    assert total.bytes_saved == 4 * 70 * 100 * 4 * 4


VARIANCE = "X: float32[4, 50000]\nmean[i] += X[i, j] / 50000\nspread[i] += (X[i, j] - mean[i]) ** 2"


def test_a_variance_keeps_its_passes_and_says_why():
    program = nt.parse(VARIANCE)
    (note,) = auto.notes(program.outputs, H100)
    assert "each term would need a factor of its own" in note
    assert ".roll(" not in nt.default_schedule(program.outputs, H100).to_python()


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        ("(X[i, j] - top[i]) ** 2", "a factor of its own"),
        ("X[i, j] / top[i]", "between 0 and 1"),
        ("exp(top[i] - X[i, j])", "between 0 and 1"),
        ("abs(X[i, j] - top[i])", "stands under abs"),
        ("exp(Y[i, j] - top[i])", "might overflow"),
    ],
)
def test_rolling_by_hand_is_refused_where_no_safe_repair_exists(term, reason):
    text = f"X: float32[4, 64]\nY: float32[4, 64]\ntop[i] = max(X[i, j] for j in range(64))\nz[i] += {term}"
    steps = 's["z"].bind("i", "blockIdx.x")\ns["z"].split("j", factor=16)\ns["top"].roll("z", "j_outer")'
    with pytest.raises(ScheduleError, match=reason):
        lowered(text, steps)


def test_strict_and_disabled_keep_the_passes_apart():
    program = attention("divide first")
    for options in {"strict": True}, {"disable": ["reduction_fusion"]}:
        assert ".roll(" not in nt.default_schedule(program.outputs, H100, **options).to_python()
