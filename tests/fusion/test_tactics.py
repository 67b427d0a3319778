"""Launches that compose several tactics: that they are found, are right at ragged sizes, and compile."""

import random

import numpy as np
import pytest

import nautilus as nt
from nautilus import codegen, emulate, runtime
from nautilus.analysis.sampling import evaluate
from nautilus.auto import Options
from nautilus.auto.partition import divide
from nautilus.graph.patterns import chain_forms, pieces
from nautilus.ir import freedoms, thread, tile
from nautilus.ir.index import index
from nautilus.ir.instructions import Wgmma
from nautilus.lower import lower
from nautilus.schedule.safety import unsafe_steps
from tests.composed import COMPOSED, attention
from tests.kernels import H100, assert_right, positive_inputs, run
from tests.long import LONG


@pytest.fixture(autouse=True)
def few_scores_are_enough(monkeypatch):
    """Or a deep product that is small enough to emulate would not be reduced by tiles."""
    monkeypatch.setattr(chain_forms, "_MANY_SCORES", 0)


def partition(program, **options):
    """Before the cost model has its say, which at small sizes might be to store after all."""
    return divide(lambda: nt.Schedule(program.outputs), H100, Options(**options))


def sampled(program, seed=0, options=None, **wanted):
    def knobs(launch):
        points = (
            x | {name: wanted[name] for name in x if name in wanted} for x in launch.rule.sample(60, draws)
        )
        return next(filter(launch.rule.accepts, points))

    draws = random.Random(seed)
    return partition(program, **options or {}).schedule_with(knobs)


def small(name, **sizes):
    return nt.parse(COMPOSED[name].text, **COMPOSED[name].small | sizes)


def rules(program):
    """Of a choice of two, the one for ordinary arithmetic."""
    return [type(launch.rule.chosen({})).__name__ for launch in partition(program).launches]


@pytest.mark.parametrize("name", COMPOSED)
def test_each_is_found_at_any_size(name):
    assert rules(nt.parse(COMPOSED[name].text)) == rules(small(name)) == COMPOSED[name].rules.split()


@pytest.mark.parametrize("seed", range(3 if LONG else 1))
@pytest.mark.parametrize("name", COMPOSED)
def test_each_is_right_and_safe(name, seed):
    schedule = sampled(program := small(name), seed, pieces=False)
    assert_right(program, schedule, seed=seed + len(name))
    assert not LONG or unsafe_steps(schedule) == []


@pytest.mark.parametrize("name", [name for name in COMPOSED if name.endswith("in float32")])
def test_each_is_right_in_pieces_too(name, monkeypatch):
    monkeypatch.setattr(pieces, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(pieces, "_FEWEST_TERMS", 1)
    schedule = sampled(program := small(name), len(name), pieces=True)
    assert freedoms.PIECES in schedule.freedoms
    assert_right(program, schedule, seed=len(name))
    assert not LONG or unsafe_steps(schedule) == []


@pytest.mark.parametrize("name", COMPOSED if LONG else ["gated layer", "window and first tokens"])
def test_each_compiles_and_stores_no_product(name, nvrtc):
    program = nt.parse(COMPOSED[name].text)
    schedule = partition(program, disable=["padding", "pieces"]).schedule_with(
        lambda x: x.rule.best_guesses(1)[0]
    )
    module = lower(schedule, program.args, H100).module
    assert module.workspace_bytes < max(tensor.size for tensor in program.tensors)  # a quarter of its bytes
    assert runtime.compile_source(codegen.print_module(module, "kernel", H100).text, H100).cubin


HOPPER = {"instruction": "wgmma", "block_m": 64, "warps_m": 4, "warps_n": 1, "load": "producer"}


def test_products_of_one_input_share_its_tile_and_one_pipeline():
    schedule = sampled(program := small("gated layer"), block_k=32, **HOPPER)
    (kernel,) = lower(schedule, program.args, H100).tiles
    (pipeline,) = (step for step in tile.steps(kernel.body) if isinstance(step, tile.Pipeline))
    assert (len(pipeline.copies), list(map(type, pipeline.body))) == (3, [tile.Multiply] * 2)
    assert_right(program, schedule, seed=0)


@pytest.mark.parametrize("name", ["gated layer", "gated layer in float32"])
def test_products_are_split_side_by_side(name):
    schedule = sampled(
        program := small(name, M=19, N=24, K=520), parts=2, pad=False, options={"disable": ["padding"]}
    )
    assert len(lower(schedule, program.args, H100).module.launches) == 2
    assert_right(program, schedule, seed=0)


def test_a_shared_tile_is_rounded_to_tf32():
    program = small("gated layer in float32", K=40)
    schedule = sampled(program, options={"tf32": True}, instruction="wgmma", load="threads")
    assert "reuse" in schedule.to_python()
    assert str(lower(schedule, program.args, H100).snapshots["Tile IR"]()).count("round_tf32") == 3


def test_a_row_wider_than_an_instruction_takes_two():
    schedule = sampled(program := small("head of 272"), slices=1, keep_rows=True, instruction="wgmma")
    (launch,) = lower(schedule, program.args, H100).module.launches
    assert [x.n for x in thread.statements(launch.body) if isinstance(x, Wgmma)][-2:] == [256, 32]
    assert_right(program, schedule, seed=0)


@pytest.mark.long
def test_slices_of_a_split_chain_store_its_maximum_once():
    program = small("head of 272", L=16, T=1030)
    assert_right(program, sampled(program, slices=2, parts=2), seed=0)


MEETS_ITS_MAXIMUM = attention(
    "dot[h, i, j] / 11", after="Z: bfloat16[H, T, D]\nZ[h, j, d] += exp(S[h, i, j] - top[h, i]) * Q[h, i, d]"
)


@pytest.mark.parametrize(("result", "rows"), [("bfloat16", 40), ("float32", 72)])
def test_a_value_that_meets_its_own_maximum_is_computed_twice_only_to_the_same_bits(result, rows):
    program = nt.parse(MEETS_ITS_MAXIMUM.replace("Z: bfloat16", f"Z: {result}"), H=1, L=rows, T=70)
    schedule = sampled(program)
    assert "recompute" in schedule.to_python() and unsafe_steps(schedule) == []
    queries, keys, values = emulate.draw(program, emulate.choose_samples(program)[0])
    _, huge = run(program, schedule, [(queries * 2**20).astype(queries.dtype), keys, values])
    # Each row gives all its weight to one key, so the rows of Z add up to those of Q.
    terms = queries.astype("float64") * 2**20
    assert (abs(huge.astype("float64").sum(1) - terms.sum(1)) <= abs(terms).sum(1) / 100).all()


def test_a_value_that_meets_its_own_maximum_is_stored_if_one_pass_is_off_the_tensor_cores():
    wider = nt.parse(MEETS_ITS_MAXIMUM.replace("Z: bfloat16", "Z: float32"))
    assert "recompute" not in partition(wider, disable=["pieces"]).schedule.to_python()


def test_a_copy_that_adds_in_another_order_is_unsafe():
    program = nt.parse(
        "A: float32[8, 32]\nS[i] += A[i, k]\ntop[()] = max(S[i] for i in range(8))\nY[i] = S[i] - top[()]"
    )
    schedule = nt.Schedule.from_python(program.outputs, 's.recompute("S", "Y")')
    assert unsafe_steps(schedule) == []
    schedule["S_picked"].bind("k", "threadIdx.x")
    assert "computed twice" in unsafe_steps(schedule)[0]


@pytest.mark.parametrize("kept", ["top", "total"])
def test_storing_a_row_statistic_does_not_store_the_scores(kept):
    assert partition(nt.parse(attention()), store=[kept]).stored <= {"top", "top_max", "total", "O"}


@pytest.mark.parametrize("name", ["nearest row", "nearest row in float32"])
def test_an_argmin_by_tiles_finds_the_first_of_ties_and_the_first_nan(name):
    program = small(name)
    schedule, (rows, others, sizes) = sampled(program, block_n=64), positive_inputs(program)
    rows[:], others[:] = 1, 1
    for changed, value, first in ([], 0, 0), ([299, 70, 200], -1, 70), ([290, 130], np.nan, 130):
        sizes[changed or slice(None)] = value
        assert (run(program, schedule, [rows, others, sizes])[0] == first).all()


def test_unused_pages_and_empty_sequences_do_not_reach_the_result():
    program = small("paged decoding")
    queries, keys, values, pages, lengths = inputs = positive_inputs(program)
    pages[:], lengths[:] = [0, 1, 4, 4, -7], [20, 0]
    queries[:], values[:], keys[4], values[4], values[1, 4:] = 1, 1, np.nan, np.nan, np.nan
    (found,) = run(program, sampled(program), inputs)
    np.testing.assert_allclose(found.astype(float), np.broadcast_to([[[1]], [[0]]], found.shape), rtol=0.008)


MASKS = {
    "j <= i and (i - j < 100 or j < 4)": lambda i, j: (j <= i) & ((i - j < 100) | (j < 4)),
    "j <= i or j < 300": lambda i, j: (j <= i) | (j < 300),
    "not (j > i and j >= 300)": lambda i, j: (j <= i) | (j < 300),
    "i // 200 == j // 200": lambda i, j: i // 200 == j // 200,
    "j // 96 <= i // 96": lambda i, j: j // 96 <= i // 96,
    "abs(i - j) < 70 or i < 3 or j < 3": lambda i, j: (abs(i - j) < 70) | (i < 3) | (j < 3),
}


@pytest.mark.parametrize("mask", MASKS)
def test_just_the_wholly_masked_tiles_are_skipped(mask):
    program = nt.parse(attention(f"dot[h, i, j] if {mask} else -inf"), H=1, L=1024, T=1024)
    (kernel,) = lower(sampled(program, block_m=64, block_j=64, parts=1), program.args, H100).tiles
    (loop,), (block,) = (
        (step for step in tile.steps(kernel.body) if isinstance(step, tile.Pipeline)),
        kernel.blocks,
    )
    visited = set()
    for number in range(16):
        first, last = (int(evaluate(bound, {block: number})) for bound in (loop.first, loop.last_turn))
        place = loop.at(index(loop.turn))
        visited |= {
            (15 - number, int(evaluate(place, {block: number, loop.turn: x}))) for x in range(first, last)
        }
    needed = MASKS[mask](*np.indices((1024, 1024))).reshape(16, 64, 16, 64).any(axis=(1, 3))
    assert visited == set(map(tuple, np.argwhere(needed).tolist()))


@pytest.mark.parametrize("load", ["producer", "tma", "threads"])
def test_a_pipeline_steps_over_a_gap(load):
    program = small("window and first tokens")
    assert_right(program, sampled(program, block_m=64, block_j=16, load=load), seed=0)


@pytest.mark.parametrize("term", ["A[i, k] * B[k, j] * exp(-k / 64)", "A[i, k] * (B[k, j] * exp(-k / 64))"])
def test_a_decay_keeps_the_tensor_cores_and_its_small_values(term):
    program = nt.parse(f"A: bfloat16[16, 512]\nB: bfloat16[512, 16]\nC: bfloat16[16, 16]\nC[i, j] += {term}")
    schedule = sampled(program, parts=1)
    assert ".tensorize(" in schedule.to_python()
    for left, right in (2e-38, 1e37), (1e37, 1e-30):
        inputs = positive_inputs(program)
        inputs[0][:], inputs[1][:], inputs[0][:, :500] = left, right, 0
        wanted = emulate.evaluate(program, inputs)[0].astype(float)
        np.testing.assert_allclose(run(program, schedule, inputs)[0].astype(float), wanted, rtol=0.012)
