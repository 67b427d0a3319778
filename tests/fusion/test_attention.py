"""What makes attention and its gradient fast, at sizes that the emulator can check."""

import random

import numpy as np
import pytest

import nautilus as nt
from nautilus import frontends
from nautilus.analysis import pictures
from nautilus.analysis.pictures.handover import Handover
from nautilus.analysis.sampling import evaluate
from nautilus.auto import Options
from nautilus.auto.partition import divide
from nautilus.auto.rules.rolling_products import MatrixChainRule
from nautilus.ir import expr, tile
from nautilus.ir.index import index
from nautilus.lower import lower
from nautilus.schedule.safety import unsafe_steps
from tests.composed import COMPOSED
from tests.fusion.spellings import HEAD, PASSES, SPELLINGS
from tests.fuzz.attention import Variant
from tests.kernels import H100, assert_right, positive_inputs, run
from tests.long import LONG

SAMPLES = {sample.name: sample.text for sample in frontends.samples()}
HOPPER = {
    "instruction": "wgmma", "block_m": 64, "block_j": 64, "warp_rows": 16, "stages": 2, "load": "producer",
    "blocks_per_sm": 1, "persistent": False, "parts": 1,
}  # fmt: skip


def partition(program):
    return divide(lambda: nt.Schedule(program.outputs), H100, Options())


def scheduled(program, **wanted):
    def knobs(launch):
        rule = launch.rule
        if not isinstance(rule, MatrixChainRule):
            return rule.best_guesses(1)[0]
        return HOPPER | {"store": rule.knobs["store"][-1]} | wanted

    return partition(program).schedule_with(knobs)


def passes(program, schedule):
    """The launches that walk along an axis, each with its loop."""
    kernels = lower(schedule, program.args, H100).tiles
    return [(x, step) for x in kernels for step in tile.steps(x.body) if isinstance(step, tile.Pipeline)]


def turns(loop, point):
    return int(evaluate(loop.last_turn - loop.first, point))


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_spelling_stores_its_scores(name):
    rules = [type(launch.rule) for launch in partition(nt.parse(HEAD + SPELLINGS[name])).launches]
    assert rules == [MatrixChainRule] * PASSES.get(name, 1)


@pytest.mark.long
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_right(name):
    program = nt.parse(HEAD + SPELLINGS[name], H=1, T=72, D=24)
    assert_right(program, scheduled(program), seed=0)


@pytest.mark.parametrize(
    "variant",
    [
        Variant(mask="j <= i", has_cap=True),
        Variant(bias="pair", lengths="range"),
        Variant(mask="j <= i", group=4),
        Variant(dtype="float16", bias="key", is_dynamic=True),
    ],
    ids=["cap", "bias and lengths", "groups", "dynamic"],
)
def test_a_gradient_stores_no_scores(variant):
    divided = partition(variant.gradient())
    rules = [type(launch.rule).__name__ for launch in divided.launches]
    assert rules.count("MatrixChainRule") == 3
    assert max(divided.schedule[name].tensor.size for name in divided.stored) <= 2 * 16 * 4096 * 64


@pytest.mark.parametrize(
    ("variant", "width"),
    [
        (Variant(bias="key"), 64),
        (Variant(bias="slope", mask="j <= i", group=4), 64),
        (Variant(dtype="float16", bias="slope"), 256),
        (Variant(dtype="float32", bias="key", has_cap=True), 64),
    ],
    ids=["key", "slope", "wide", "float32"],
)
def test_the_gradient_of_a_float32_bias_stores_no_scores(variant, width):
    divided = partition(variant.gradient(None, D=width))
    assert max(divided.schedule[name].tensor.size for name in divided.stored) <= 2 * 16 * 4096 * width


def test_a_float16_gradient_stores_no_scores_where_a_row_might_be_empty():
    text = Variant(dtype="float16").text().replace("in range(T)", "in range(T) if abs(i - j) < 37")
    divided = partition(nt.grad(nt.parse(text)))
    assert max(divided.schedule[name].tensor.size for name in divided.stored) <= 2 * 4 * 4096 * 64


def test_scores_are_stored_where_no_pass_fits_the_gpu():
    program = Variant(dtype="float32").gradient(D=256, L=1024, T=1024)
    schedule = nt.default_schedule(program.outputs, "t4")
    assert nt.build(schedule, program.args, "t4").workspace_bytes >= 2 * 4 * 1024 * 1024 * 4
    assert unsafe_steps(schedule) == []


def test_a_later_launch_may_read_the_total_both_directly_and_through_an_inlined_stage():
    program = Variant(dtype="float32", bias="slope").gradient(None, B=1, H=1, L=72, T=72, D=16)
    divided = divide(lambda: nt.Schedule(program.outputs), H100, Options(store=["d_total"]))
    assert_right(program, divided.schedule_with(lambda x: x.rule.best_guesses(1)[0]), seed=0)


def test_the_gradient_of_shared_heads_is_right():
    program = Variant(mask="j <= i", group=2).gradient(B=1, H=1, L=72, T=72, D=16)
    assert_right(program, schedule := scheduled(program), seed=0)
    assert unsafe_steps(schedule) == []


@pytest.mark.parametrize("has_cap", [False, True])
def test_every_pass_of_a_gradient_takes_the_quick_functions(has_cap):
    program = Variant(mask="j <= i", has_cap=has_cap).gradient(L=256, T=256)
    for _, loop in passes(program, scheduled(program)):
        values = (step.value for step in tile.steps(loop.body) if isinstance(step, tile.Assign))
        names = {node.name for node in expr.walk(*values) if isinstance(node, expr.Op)}
        assert "fast_exp2" in names and names.isdisjoint(["exp", "exp2", "tanh", "div"])


@pytest.mark.parametrize("has_cap", [False, True])
def test_huge_scores_cancel_against_the_maximum_of_an_earlier_pass(has_cap):
    text = Variant(has_cap=has_cap).text(B=1, H=1, L=40, T=40, D=24).replace("/ 40) * 5", "/ 4e11) * 3e9")
    program = nt.grad(nt.parse(text), "V")
    values = np.random.default_rng(0)
    inputs = [values.normal(size=x.shape).astype(x.dtype) for x in positive_inputs(program)]
    inputs[0] *= 2**35
    inputs[-1][:] = 1
    (found,) = run(program, scheduled(program), inputs)
    np.testing.assert_allclose(found.astype(float).sum(2), 40, rtol=0.01)  # each row's weights add up to 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("seed", range(2))
def test_huge_scores_cancel_whichever_knobs_each_pass_takes(dtype, seed):
    program = Variant(dtype=dtype, bias="key").gradient(("V", "bias"), B=1, H=1, L=72, T=72, D=64)
    draws = random.Random(seed)
    schedule = partition(program).schedule_with(
        lambda launch: max(launch.rule.sample(4, draws), key=lambda knobs: knobs.get("pieces", False))
    )
    assert "recompute" in schedule.to_python() and unsafe_steps(schedule) == []
    values = np.random.default_rng(seed)
    inputs = [values.normal(size=x.shape).astype(x.dtype) for x in positive_inputs(program)]
    inputs[0] *= 2**35
    inputs[-1][:] = 1
    d_values, d_bias = run(program, schedule, inputs)
    np.testing.assert_allclose(d_values.astype(float).sum(2), 72, rtol=0.01)
    assert np.isfinite(d_bias).all()


def test_a_weight_below_the_least_normal_float_still_counts():
    program = nt.parse(SAMPLES["attention_backward"], H=1, T=16, D=16)
    inputs = [np.zeros_like(x) for x in positive_inputs(program)]
    inputs[4][:], inputs[5][:] = 127 * np.log(2), 2.0**100
    *_, by_values = run(program, scheduled(program), inputs)
    np.testing.assert_allclose(by_values[0, :, 0].astype(float) * 2**27, np.arange(16, 0, -1), rtol=0.02)


def test_the_longest_tiles_of_both_passes_start_first():
    program = nt.parse(SAMPLES["attention_backward"], H=4, T=512)
    for kernel, loop in passes(program, scheduled(program)):
        (block,) = kernel.blocks
        assert [turns(loop, {block: at}) for at in range(32)] == np.repeat(range(8, 0, -1), 4).tolist()


def test_persistent_blocks_get_equal_shares_of_a_triangle():
    program = nt.parse(SAMPLES["attention_causal"], B=1, H=33, T=1024)
    ((kernel, loop),) = passes(program, scheduled(program, persistent=True))
    (tiles,) = kernel.body
    taken = [[int(evaluate(tiles.at(index(x)), {})) for x in range(at, 528, 132)] for at in range(132)]
    assert sorted(np.ravel(taken)) == list(range(528))
    assert {sum(turns(loop, {tiles.var: number}) for number in own) for own in taken} == {2 * 17}


def test_the_pictures_follow_persistent_blocks_from_both_ends():
    program = nt.parse(SAMPLES["attention_causal"])
    lowered = lower(scheduled(program, persistent=True, block_m=128), program.args, H100)
    (kernel,), (launch,) = lowered.tiles, lowered.module.launches
    mapping = pictures.output_mapping(kernel, kernel.output, "bhid")
    first, last = (pictures.zoom(mapping, at, 32) for at in ((0, 0, 4095, 0), (3, 15, 0, 0)))
    assert first.owner.block == last.owner.block
    scene = pictures.scenes(kernel)[0]
    assert [pictures.first_visit(scene, mapping, view) for view in (first, last)] == [[0, 0], [1, 0]]
    assert [pictures.is_skipped(scene, first.owner, [turn, 2]) for turn in (0, 1)] == [False, True]
    handover = Handover(kernel, launch)
    signals = [x.signal for x in handover.events(handover.roles[1]) if x.signal.startswith("K_full")]
    assert signals[:6] == ["K_full[0]", "K_full[1]"] * 3


@pytest.mark.parametrize(
    ("variant", "knobs"),
    [
        (Variant(mask="j <= i"), {}),
        (Variant(mask="j <= i and (i - j < 20 or j < 4)"), {"block_j": 16, "load": "tma", "stages": 3}),
        (Variant(lengths="range", bias="key"), {"stages": 3}),
        (Variant(mask="j < i - 64", is_dynamic=True), {"block_j": 32}),
    ],
    ids=["triangle", "gap", "lengths", "no turns"],
)
def test_a_pipeline_runs_on_through_tiles_of_different_lengths(variant, knobs):
    program = nt.parse(variant.text(B=3, H=1, L=136, T=136, D=16))
    schedule = scheduled(program, **knobs)
    schedule["O"].persist(2)
    assert_right(program, schedule, seed=0)


def test_warpgroups_take_turns_from_one_tile_of_a_gradient_to_the_next():
    program = nt.parse(SAMPLES["attention_backward"], H=1, T=136, D=64)
    schedule = scheduled(program, block_m=128)
    schedule["dV"].persist(1)
    assert nt.build(schedule, program.args, H100).source.count("signal_wait(&turn") == 1
    assert_right(program, schedule, seed=0)


def test_both_results_and_the_row_statistics_go_by_tma():
    program = nt.parse(SAMPLES["attention_backward"], H=1, T=136, D=16)
    schedule = scheduled(program)
    schedule["dV"].persist(2)
    *_, (kernel, loop) = passes(program, schedule)
    assert len(list(filter(tile.is_bulk_load, loop.copies))) == 4
    assert len(list(filter(tile.is_bulk_store, tile.steps(kernel.body)))) == 2
    assert_right(program, schedule, seed=0)


@pytest.mark.parametrize("size", ["2", "dynamic(2, max=3)"])
def test_tma_takes_the_parts_of_keys_that_have_five_dimensions_already(size):
    program = nt.parse(f"""
n = {size}
Q: bfloat16[2, n, n, 40, 16]
K: bfloat16[2, n, n, 256, 16]
V: bfloat16[2, n, n, 256, 16]
S: float32[2, n, n, 40, 256]
O: bfloat16[2, n, n, 40, 16]
S[b, g, h, i, j] += Q[b, g, h, i, d] * K[b, g, h, j, d]
top[b, g, h, i] = max(S[b, g, h, i, j] for j in range(256))
E[b, g, h, i, j] = exp(S[b, g, h, i, j] - top[b, g, h, i])
total[b, g, h, i] += E[b, g, h, i, j]
O[b, g, h, i, d] += E[b, g, h, i, j] / total[b, g, h, i] * V[b, g, h, j, d]
""")
    schedule = scheduled(program, store="direct", parts=2)
    ((_, loop),) = passes(program, schedule)
    assert len(list(filter(tile.is_bulk_load, loop.copies))) == 2
    for seed in range(4):
        assert_right(program, schedule, seed=seed)


@pytest.mark.parametrize("lengths", ["range", "mask"])
def test_the_parts_of_a_decoding_step_share_out_a_short_sequence(lengths):
    text = Variant(group=4, lengths=lengths).text(B=2, H=1, L=1, T=2000, D=16)
    program = nt.parse(text + "lse[b, h, i] = top[b, h, i] + log(total[b, h, i])\noutputs = O, lse")
    schedule = scheduled(program, instruction="mma", block_m=16, load="threads", store="direct", parts=2)
    ((kernel, loop),) = passes(program, schedule)
    (block,), ((length, _),) = kernel.blocks, loop.given
    assert [turns(loop, {block: at, length: 256}) for at in range(4)] == [2] * 4
    assert len(lower(schedule, program.args, H100).module.launches) == 2
    assert_right(program, schedule, seed=0)


def test_rows_past_the_end_put_no_mask_on_a_tile():
    program = nt.parse(SAMPLES["attention"], B=1, H=1, L=100, T=128, D=16)
    ((_, loop),) = passes(program, schedule := scheduled(program))
    weights = (x for x in loop.body if isinstance(x, tile.Assign) and x.target.source.name.startswith("E_"))
    assert {"where" in {getattr(node, "name", "") for node in expr.walk(x.value)} for x in weights} == {False}
    assert_right(program, schedule, seed=0)


_WITH_KEYS_AS_VALUES = (
    SAMPLES["attention_causal"].replace("* V[", "* K[").replace("V: bfloat16[B, H, T, D]\n", "")
)
OVERLAPPED = {
    "gradient": SAMPLES["attention_backward"],
    "keys as values": _WITH_KEYS_AS_VALUES,
    **({"two kinds of scores": COMPOSED["two kinds of scores"].text} if LONG else {}),
}


@pytest.mark.parametrize("name", OVERLAPPED)
def test_the_cuda_compiler_leaves_the_products_in_the_background(name, nvrtc):
    """Where it cannot follow the waits, it waits after each instruction, and only its log tells."""
    program = nt.parse(OVERLAPPED[name])
    log = nt.build(scheduled(program, block_m=128), program.args, H100).compiled.log
    assert "registers" in log and "serialized" not in log


def test_keys_that_are_the_values_too_may_be_taken_in_parts():
    program = nt.parse("""
        Q: bfloat16[16, 32]
        K: bfloat16[512, 32]
        O: bfloat16[16, 32]
        S[i, j] += Q[i, d] * K[j, d]
        top[i] = max(S[i, j] for j in range(512))
        total[i] += exp(S[i, j] - top[i])
        O[i, d] += exp(S[i, j] - top[i]) / total[i] * K[j, d]
    """)
    assert_right(program, scheduled(program, parts=2, store="direct"), seed=0)
