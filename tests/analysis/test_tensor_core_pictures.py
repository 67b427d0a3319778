"""Fragments are those of the PTX manual, and the timeline follows the program's hand-overs."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from app.lessons import lessons
from nautilus import analysis, auto, frontends
from nautilus.analysis import pictures
from nautilus.analysis.pictures.fragments import InShared, products
from nautilus.analysis.pictures.handover import Deed, Handover, Slot, one_turn
from nautilus.analysis.pictures.timeline import TENSOR_CORES, timeline
from nautilus.lower import lower
from nautilus.schedule import Schedule
from tests import kernels
from tests.kernels import H100, best_guess
from tests.tensor_cores import SAMPLES

PRODUCER, NO_PRODUCER, BY_THREADS, MMA = lessons()["tensor-cores"].experiments
ATTENTION = lessons()["reduction-fusion"].variants[1]
THROUGH_REGISTERS = lessons()["pipelining"].experiment
ROWS, COLUMNS = np.indices((16, 16))


@cache
def lowered(experiment):
    program = experiment.program()
    return lower(Schedule.from_python(program.outputs, experiment.schedule), program.args, H100)


def played(experiment, latency):
    handover = Handover(lowered(experiment).tiles[0], lowered(experiment).module.launches[0])
    events = {role.name: handover.events(role) for role in handover.roles}
    return handover, events, timeline(events, latency)


def test_the_fragments_of_mma_are_those_of_the_manual():
    (product,) = products(lowered(MMA).tiles[0])
    assert (product.shape, product.instructions) == ((16, 8, 16), 32)
    a, b, total = product.fragments(warp=5)
    lanes = ROWS % 8 * 4 + COLUMNS % 8 // 2
    assert (a.lanes.cells == lanes).all() and (a.registers.cells == ROWS // 8 + COLUMNS // 8 * 2).all()
    assert (b.lanes.cells == lanes.T[:, :8]).all() and (b.registers.cells == ROWS[:, :8] // 8).all()
    assert (total.lanes.cells == lanes[:, :8]).all()
    assert (total.registers.cells == (ROWS // 8 * 2 + COLUMNS % 2)[:, :8]).all()
    assert (total.lanes.rows[0], total.lanes.columns[0]) == (64, 64)


def test_a_register_holds_four_bytes():
    program = frontends.parse("A: int8[64, 64]\nB: uint8[64, 64]\nC[i, j] += A[i, k] * B[j, k]")
    (product,) = products(lower(best_guess(program, disable=["wgmma"]), program.args, H100).tiles[0])
    (a, b, _), (rows, terms) = product.fragments(warp=0), np.indices((16, 32))
    assert product.shape == (16, 8, 32)
    assert (a.lanes.cells == rows % 8 * 4 + terms % 16 // 4).all() and (
        b.lanes.cells == a.lanes.cells[:8].T
    ).all()
    assert (a.registers.cells == rows // 8 + terms // 16 * 2).all()


def test_interleaved_instructions_show_the_terms_that_the_first_one_takes():
    (product,) = products(kernels.lowered(kernels.NIBBLES, kernels.UNPACKED).tiles[0])
    weights, tokens, _ = product.fragments(warp=2)
    assert list(weights.lanes.columns) == [64 + 16 * lane + term for lane in range(4) for term in range(4)]
    assert (weights.lanes.cells == ROWS % 8 * 4 + COLUMNS // 4).all() and product.sums == 16
    assert (tokens.lanes.cells == weights.lanes.cells[:8].T).all()


def test_wgmma_reads_swizzled_tiles_and_may_take_one_operand_from_registers():
    scores, weighing = products(lowered(ATTENTION).tiles[0])
    queries, keys, _ = scores.fragments(warp=1)
    assert (queries.chunks.cells == COLUMNS // 8 ^ ROWS % 8).all() and isinstance(keys, InShared)
    assert weighing.shape == (64, 128, 16)
    assert (weighing.fragments(warp=1)[0].lanes.cells == ROWS % 8 * 4 + COLUMNS % 8 // 2).all()


@pytest.mark.parametrize("latency", [0.5, 5])
@pytest.mark.parametrize("experiment", [PRODUCER, NO_PRODUCER, BY_THREADS, MMA, ATTENTION, THROUGH_REGISTERS])
def test_a_stage_is_read_only_while_it_holds_its_tile(experiment, latency):
    handover, _, spans = played(experiment, latency)
    for ring in handover.rings:
        for stage in range(ring.stages):
            own = spans[Slot(ring, stage)]
            assert own[0].state == "loading" and any(span.state == "read" for span in own)
            assert all(span.tile % ring.stages == stage for span in own)
            assert all(before.end <= after.start for before, after in pairwise(own))


@pytest.mark.parametrize(("latency", "starved"), [(2, False), (6, True)])
def test_four_stages_hide_a_short_load_and_not_a_long_one(latency, starved):
    work = played(PRODUCER, latency)[2][TENSOR_CORES]
    assert any(before.end < after.start for before, after in pairwise(work)) == starved


def test_a_turn_gives_back_the_stage_of_the_turn_before():
    _, events, _ = played(PRODUCER, 1)
    signals = {
        name: [(x.deed, x.signal) for x in one_turn(own)[1] if x.signal] for name, own in events.items()
    }
    assert signals == {
        "producer": [(Deed.AWAIT_EMPTY, "A_B_empty[1]"), (Deed.START_ENGINE, "A_B_full[1]")],
        "consumer": [(Deed.AWAIT_FULL, "A_B_full[1]"), (Deed.RELEASE, "A_B_empty[0]")],
    }


def test_every_byte_of_a_tile_of_several_panels_comes_from_dram():
    (launch,) = analysis.estimate(lowered(ATTENTION).module, H100).launches
    assert launch.counts.dram_bytes == analysis.workload(ATTENTION.program()).least_bytes


def causal(**sizes):
    return frontends.read_program(SAMPLES / "attention_causal.nt", sizes)


@pytest.mark.parametrize(("window", "share"), [(4096, 1 / 2), (1024, 7 / 32)])
def test_masked_terms_are_no_part_of_the_work(window, share):
    masked, whole = (
        analysis.workload(x)
        for x in (causal(WINDOW=window), frontends.read_program(SAMPLES / "attention.nt", {}))
    )
    assert masked.operations["tensor"] == pytest.approx(whole.operations["tensor"] * share, rel=0.03)
    assert masked.least_bytes == whole.least_bytes


def test_stepping_knows_which_tiles_a_block_skips():
    program = causal(B=1, H=2, T=1024)
    (kernel,) = lower(auto.default_schedule(program.outputs, H100), program.args, H100).tiles
    mapping = pictures.output_mapping(kernel, kernel.output, "bhid")
    owner, scene = pictures.zoom(mapping, (0, 1, 0, 0), 32).owner, pictures.scenes(kernel)[0]
    assert mapping.plane.extents == (2 * 1024, 128)
    first = [0] * len(scene.loops)
    last = [scene.loops[0].extent - 1, *first[1:]]
    assert [pictures.is_skipped(scene, owner, at) for at in (first, last)] == [False, True]
