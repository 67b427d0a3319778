"""Tensor-core kernels of the real lowering, whole and with one safeguard taken out or weakened at a time."""

from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from nautilus import emulate
from nautilus.auto import Options, Space
from nautilus.errors import CheckError
from nautilus.frontends import parse
from nautilus.ir import dtypes, thread
from nautilus.ir import instructions as ptx
from nautilus.ir.thread import Barrier, Commit, Wait
from nautilus.lower import lower
from nautilus.target import cuda
from tests.emulate.kernels import mutants
from tests.emulate.test_lowered import lowered

SAMPLE_OPS = Path(__file__).parents[2] / "sample_ops"
PRODUCT = "A: bf16[120, 216]\nB: bf16[216, 104]\nC: bf16[120, 104]\nC[i, j] += A[i, k] * B[k, j]"
TILED = """
s.cache_operands("C", ["i", "k"], "shared", dtype="bfloat16")
s.cache_operands("C", ["j", "k"], "shared", dtype="bfloat16")
s.cache_write("C", "local")
s["C"].split("i", factor=128, names=["i_block", "i_tile"])
s["C"].split("j", factor=64, names=["j_block", "j_tile"])
s["C"].reorder("i_block", "j_block", "i_tile", "j_tile")
s["C"].fuse("i_block", "j_block", name="block")
s["C"].bind("block", "blockIdx.x")
s["C_local"].compute_at("C", "block")
s["C_local"].split("k", factor=32, names=["k_tile", "k_inner"])
s["C_local"].reorder("k_tile", "k_inner", "i", "j")
s["A_shared"].compute_at("C_local", "k_tile")
s["A_shared"].swizzle()
s["B_shared"].compute_at("C_local", "k_tile")
s["B_shared"].swizzle()
"""
BULK_LOADS = 's["A_shared"].bulk_copy()\ns["B_shared"].bulk_copy()\n'
DIRECT_STORE = 's["C"].cooperate("i_tile")\n'
BULK_STORE = """
s.cache_write("C", "shared")
s["C_shared"].compute_at("C", "block")
s["C_shared"].swizzle()
s["C"].bulk_copy("i_tile")
s["C"].persist(1)
"""


def multiply(instruction, warps, producer=False):
    return f"""
s["C_local"].tensorize("k_inner", "{instruction}", {warps})
s["C_local"].pipeline("k_tile", 3, producer={producer})
"""


KERNELS = {
    "wgmma, producer, persistent": TILED + BULK_LOADS + multiply("wgmma", [8, 1], True) + BULK_STORE,
    "wgmma, bulk loads": TILED + BULK_LOADS + multiply("wgmma", [8, 1]) + DIRECT_STORE,
    "wgmma, cp.async": TILED + multiply("wgmma", [4, 1]) + DIRECT_STORE,
    "mma, producer": TILED + BULK_LOADS + multiply("mma", [4, 2], True) + DIRECT_STORE,
    "mma, cp.async": TILED + multiply("mma", [4, 2]) + DIRECT_STORE,
}

ATTENTION = {"attention": {}, "wide attention": {"depth": 144}, "in turns": {"depth": 128, "block_m": 128}}

# For each statement, the objections that its absence may bring.
SAFEGUARDS = {
    Barrier: {
        *("read after write", "write after read", "write after write"),
        *("signal not ready", "stage in use", "store in flight", "unordered write", "read in flight"),
        "no proxy fence",
    },
    Commit: {"read in flight"},
    Wait: {"read in flight", "write in flight"},
    ptx.WgmmaFence: {"no wgmma fence"},
    ptx.WgmmaCommit: {"stage in use", "registers in flight"},
    ptx.WgmmaWait: {"stage in use", "registers in flight"},
    ptx.ProxyFence: {"no proxy fence"},
    ptx.MbarrierInit: {"signal not ready"},
    ptx.MbarrierExpect: {"wrong count"},
    ptx.MbarrierArrive: {"deadlock", "wrong count"},
    ptx.MbarrierWait: {"load not awaited", "stage in use", "wrong count", "unwritten", "wrong phase"},
    ptx.TmaLoad: {"deadlock"},
    ptx.TmaWait: {"store in flight"},
}


def attention(dtype, instruction="wgmma", depth=32, block_m=64):
    """Its blocks skip different tiles, and its second product takes A from registers."""
    text = (SAMPLE_OPS / "attention_causal.nt").read_text().replace("bfloat16", dtype)
    program, target = parse(text, B=1, H=1, T=200, D=depth, WINDOW=70), cuda("h100")
    knobs = {"instruction": instruction, "block_m": block_m, "block_j": 32, "warp_rows": 16, "stages": 2}
    knobs |= {"load": "producer", "store": "tma", "blocks_per_sm": 1}
    schedule = Space(program.outputs, target, Options()).schedule(knobs)
    return program, lower(schedule, program.args, target).module


@cache
def prepared(kernel):
    program, module = (
        attention("bfloat16", **ATTENTION[kernel])
        if kernel in ATTENTION
        else lowered(PRODUCT, KERNELS[kernel])
    )
    inputs = emulate.sample_inputs(program)
    return module, inputs, *emulate.expect(program, inputs)


def objection(kernel, module):
    _, inputs, expected = prepared(kernel)
    output = np.full(expected.shape, emulate.poison(expected.dtype))
    try:
        emulate.run(module, [*inputs, output])
        expected.verify(output.ravel()[expected.places])
    except CheckError as error:
        return error.kind if isinstance(error, emulate.KernelFault) else "wrong values"
    return None


def objections(kernel, kind, change):
    """One for each statement of that kind, in the order of the text."""

    def mutations(statement):
        return [change(statement)] if isinstance(statement, kind) else []

    return [objection(kernel, mutant) for mutant in mutants(prepared(kernel)[0], mutations)]


@pytest.mark.parametrize("kernel", [*KERNELS, "attention"])
def test_each_fence_wait_arrival_and_barrier_is_missed(kernel):
    assert objection(kernel, prepared(kernel)[0]) is None
    harmless = []
    for kind, fitting in SAFEGUARDS.items():
        found = objections(kernel, kind, lambda statement: ())
        assert set(found) <= {None, *fitting}, kind
        harmless += [(kind, at) for at, complaint in enumerate(found) if complaint is None]
    assert not harmless


def test_only_a_stage_that_threads_read_is_fenced_before_its_release():
    def before_arrivals(kernel):
        steps = list(thread.statements(prepared(kernel)[0].launches[0].body))
        return {type(before) for before, step in pairwise(steps) if isinstance(step, ptx.MbarrierArrive)}

    assert before_arrivals("mma, producer") == {ptx.ProxyFence}
    assert ptx.ProxyFence not in before_arrivals("wgmma, producer, persistent")


def test_mma_multiplies_one_step_late_so_that_it_has_work_after_the_barrier():
    (launch,) = prepared("mma, cp.async")[0].launches
    products = [x for x in thread.statements(launch.body) if isinstance(x, ptx.Mma)]
    assert [x.a.source.name for x in products] == ["A_fragment_before", "A_fragment"]


def test_the_exponentials_of_a_tile_run_behind_the_second_product_of_the_tile_before():
    module = prepared("wide attention")[0]
    events = []
    for step in thread.statements(module.launches[0].body):
        if isinstance(step, ptx.Wgmma):
            events.append(f"start {step.accumulator.source.name}")
        elif isinstance(step, ptx.WgmmaWait):
            events.append(f"await {step.registers[0].name}")
        elif isinstance(step, thread.Comment) and step.text == "Compute E_local":
            events.append("exp")
    in_loop = ["start dot", "start O_sum", "await dot", "exp", "await O_sum"]
    assert events == [*in_loop, "start O_sum", "await O_sum"]


@pytest.mark.parametrize("kernel", ["wide attention", "in turns"])
def test_each_order_of_the_products_is_right(kernel):
    assert objection(kernel, prepared(kernel)[0]) is None


def test_a_warpgroup_that_does_not_hand_on_its_turn_stops_the_other():
    def without_handing_on(statement):
        return (
            [()]
            if isinstance(statement, ptx.MbarrierArrive) and statement.signal.source.name == "turn"
            else []
        )

    (mutant,) = mutants(prepared("in turns")[0], without_handing_on)
    assert objection("in turns", mutant) == "deadlock"


@pytest.mark.parametrize(
    ("kind", "change", "fitting"),
    [
        (ptx.MbarrierInit, lambda x: replace(x, arrivals=x.arrivals + 1), {"deadlock"}),
        (
            ptx.MbarrierInit,
            lambda x: replace(x, arrivals=max(x.arrivals - 1, 1)),
            {None, "stage in use", "wrong count"},
        ),
        (ptx.MbarrierExpect, lambda x: replace(x, nbytes=x.nbytes + 16), {"deadlock"}),
        (ptx.MbarrierExpect, lambda x: replace(x, nbytes=x.nbytes - 16), {"wrong count"}),
        (ptx.MbarrierWait, lambda x: replace(x, parity=(x.parity + 1) % 2), {"deadlock", "unwritten"}),
        (ptx.WgmmaWait, lambda x: replace(x, pending=x.pending + 1), {"stage in use", "registers in flight"}),
        (ptx.WgmmaFence, lambda x: replace(x, registers=()), {"no wgmma fence"}),
        (
            ptx.Wgmma,
            lambda x: replace(x, a_layout=replace(x.a_layout, stride_bytes=0)),
            {"wrong values"},
        ),
    ],
)
def test_a_wrong_number_is_noticed(kind, change, fitting):
    found = objections("wgmma, producer, persistent", kind, lambda statement: (change(statement),))
    assert any(found) and set(found) <= fitting


@pytest.mark.parametrize("instruction", ["mma", "wgmma"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("scale", [1 / 64, 1, 6])
def test_attention_is_within_the_tolerance_from_flat_scores_to_peaked_ones(scale, dtype, instruction):
    program, module = attention(dtype, instruction)
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=tensor.shape) for tensor in program.inputs)
    v *= random.random(v.shape) < 0.5  # so that a result may rest on the faintest weights alone
    inputs = [each.astype(dtypes.to_numpy(dtype)) for each in (q * scale, k, v)]
    output = np.full(q.shape, emulate.poison(dtype))
    emulate.run(module, [*inputs, output])
    (expected,) = emulate.expect(program, inputs)
    expected.verify(output.ravel()[expected.places])


def test_a_schedule_that_rounds_stored_factors_is_checked_as_such():
    program, module = lowered(PRODUCT.replace("bf16", "f32"), KERNELS["mma, cp.async"])
    assert "12,480 elements agree" in emulate.check(program, module)
    with pytest.raises(CheckError, match="should be"):
        emulate.check(program, replace(module, freedoms=()))


def test_the_longest_chain_counts_what_tensor_cores_add():
    assert emulate.longest_chain(prepared("wgmma, bulk loads")[0]) == 7 * 32
