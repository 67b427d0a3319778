"""Any contraction reaches the tensor cores through one lowering, and each feature can be switched off."""

import numpy as np
import pytest

import nautilus as nt
from nautilus import auto
from nautilus.errors import ScheduleError
from nautilus.ir import instructions, thread
from nautilus.lower import lower
from tests.kernels import H100, ON_WGMMA, assert_right, assert_steps_right, lowered, run

PRODUCT = "M, N, K = 72, 88, 104\nA: bfloat16[M, K]\nB: bfloat16[K, N]\nC[i, j] += A[i, k] * B[k, j]"
CONTRACTIONS = {
    "plain": PRODUCT,
    "both transposed": "A: float16[104, 72]\nB: float16[88, 104]\nC[i, j] += A[k, i] * B[j, k]",
    "unaligned": PRODUCT.replace("72, 88, 104", "67, 45, 101"),
    "skinny": PRODUCT.replace("72, 88, 104", "5, 72, 1100"),
    "grouped axes": "A: bfloat16[2, 5, 13, 3, 24]\nB: bfloat16[2, 3, 24, 40]\n"
    "C[b, x, y, j] += A[b, x, y, p, q] * B[b, p, q, j]",
    "convolution": "X: bfloat16[2, 9, 9, 16]\nG: bfloat16[24, 3, 3, 16]\nY: bfloat16[2, 7, 7, 24]\n"
    "Y[n, y, x, f] += X[n, y + r, x + s, c] * G[f, r, s, c]",
    "int8 weights": "X: float16[70, 64]\nW: int8[64, 48]\ns: float16[48]\n"
    "Y[i, j] += X[i, k] * (W[k, j] * s[j])",
    "scales by group": "X: bfloat16[70, 64]\nW: int8[64, 48]\ns: float32[2, 48]\nY: bfloat16[70, 48]\n"
    "Y[i, j] += X[i, k] * W[k, j] * s[k // 32, j]",
    "epilogue": PRODUCT + "\nbias: float32[N]\nY: bfloat16[M, N]\nY[i, j] = tanh(C[i, j] / 100 + bias[j])",
}  # fmt: skip


def statements(program, schedule, gpu=H100):
    launches = lower(schedule, program.args, gpu).module.launches
    return {type(statement) for launch in launches for statement in thread.statements(launch.body)}


@pytest.mark.parametrize("name", CONTRACTIONS)
@pytest.mark.parametrize(("unit", "product"), [("mma", instructions.Mma), ("wgmma", instructions.Wgmma)])
def test_contractions(name, unit, product):
    program = nt.parse(CONTRACTIONS[name])
    space = auto.Space(program.outputs, H100)
    for point in [point for point in space.sample(40) if point["instruction"] == unit][:2] or [None]:
        schedule = space.schedule(point)
        assert product in statements(program, schedule)
        assert_right(program, schedule)


def test_float32_is_rounded_to_tf32_only_on_request():
    program = nt.parse(PRODUCT.replace("bfloat16", "float32"))
    assert not any("tf32" in x.to_python() for x in nt.sample_schedules(program.outputs, H100, count=4))
    for schedule in nt.sample_schedules(program.outputs, H100, count=4, tf32=True):
        assert any("TF32" in freedom for freedom in lower(schedule, program.args, H100).module.freedoms)
        assert_right(program, schedule, tf32=True)


@pytest.mark.parametrize(
    ("feature", "gone"),
    [("wgmma", instructions.Wgmma), ("tma", instructions.TmaLoad), ("tma", thread.Roles)],
)
def test_a_disabled_feature_is_not_used(feature, gone):
    program = nt.parse(PRODUCT, M=2048, N=2048, K=2048)
    assert gone in statements(program, nt.default_schedule(program.outputs, H100))
    for schedule in nt.sample_schedules(program.outputs, H100, count=4, disable=[feature]):
        assert gone not in statements(program, schedule)


@pytest.mark.parametrize("name", ["a100", "rtx4090", "b200"])
def test_other_gpus_get_mma_with_ldmatrix_and_cp_async(name):
    program, gpu = nt.parse(PRODUCT, K=512), nt.target.cuda(name)
    schedule = nt.default_schedule(program.outputs, gpu)
    assert statements(program, schedule, gpu) >= {
        instructions.Mma,
        instructions.LoadMatrices,
        thread.Commit,
    }
    assert_right(program, schedule, gpu)


def test_the_t4_gets_the_ordinary_path_and_a_note():
    program, gpu = nt.parse(PRODUCT), nt.target.cuda("t4")
    assert_right(program, nt.default_schedule(program.outputs, gpu), gpu)
    assert "sm_80 or newer" in auto.notes(program.outputs, gpu)[0]


@pytest.mark.parametrize("producer", [True, False])
def test_a_ring_runs_on_from_one_tile_of_a_persistent_block_to_the_next(producer):
    assert_steps_right(PRODUCT, ON_WGMMA.replace("producer=True", f"producer={producer}"))


@pytest.mark.parametrize(
    ("old", "new", "precondition"),
    [
        ("[4, 1]", "[2, 1]", "columns of 4"),
        ("[4, 1]", "[8, 1]", "multiple of 128"),
        ('s["A_shared"].swizzle()', "", "swizzled matrix"),
        ('s["A_shared"].swizzle()', 's["A_shared"].pad_rows(8)', "unpadded"),
        ("bfloat16", "float32", "tf32=True"),
        ("B: bfloat16", "B: float16", "not both"),
        ("A[i, k] * B", "A[i, k] + B", "product of two tiles"),
        ("72, 88, 104", "72, 88, 101", "16-byte boundaries"),
        (".bulk_copy()", ".cooperate()", "no bulk copy"),
    ],
)
def test_a_request_that_cannot_be_met_names_the_precondition(old, new, precondition):
    with pytest.raises(ScheduleError, match=precondition):
        lowered(PRODUCT.replace(old, new), ON_WGMMA.replace(old, new))


def test_hopper_instructions_are_refused_elsewhere():
    with pytest.raises(ScheduleError, match="Hopper"):
        lowered(PRODUCT, ON_WGMMA, nt.target.cuda("a100"))


@pytest.mark.parametrize(
    "text",
    [
        "A: float16[64, 8, 16]\nB: float16[128, 16, 8]\nC[i, j] += A[i, a, b] * B[j, b, a]",
        "A: float16[128, 8, 16]\nB: float16[16, 8, 64]\nC[i, j] += A[i, b, a] * B[a, b, j]",
        "A: float16[64, 128]\nB: float16[64, 64, 2]\nC[i, j] += A[i, 2 * k + h] * B[j, k, h]",
        "A: int8[64, 128, 1]\nB: int8[64, 128, 1]\nC[i, j] += A[i, a, b] * B[j, a, b]",
        "A: int8[64, 32, 16]\nB: int8[64, 32, 16]\ns: float32[64, 16]\n"
        "C[i, j] += A[i, a, b] * B[j, a, b] * s[j, b]",
    ],
)
def test_summed_axes_in_any_order_lower_with_every_way_of_loading(text):
    program = nt.parse(text)
    space = auto.Space(program.outputs, H100)
    for knobs in {x.get("load"): x for x in space.sample(20)}.values():
        assert_right(program, space.schedule(knobs), seed=0)


@pytest.mark.parametrize("promoted_at", [None, "k_outer", "k_tile"])
@pytest.mark.parametrize("instruction", ["mma", "wgmma"])
def test_a_sum_whose_only_tile_is_left_out_is_zero(instruction, promoted_at):
    program = nt.parse(
        "A: float16[64, 32]\nB: float16[64, 32]\nn: int32[1]\nC: float32[64, 64]\n"
        "C[i, j] = sum(A[i, k] * B[j, k] for k in range(32) if k < n[0] and (k <= i or k < 8))"
    )
    s = nt.create_schedule(program.outputs)
    tiles = [s.cache_operands("C", [side, "k"], "shared", dtype="float16")[0] for side in "ij"]
    total = s[s.cache_write("C", "local")]
    block, rows = s["C"].split("i", factor=64)
    s["C"].bind(block, "blockIdx.x")
    s["C"].cooperate(rows)
    total.compute_at("C", block)
    outer, rest = total.split("k", factor=32, names=["k_outer", "k_rest"])
    k_tile, k_inner = total.split(rest, factor=32, names=["k_tile", "k_inner"])
    total.reorder(outer, k_tile, k_inner, "i", "j")
    for tile in tiles:
        s[tile].compute_at(total, k_tile)
        s[tile].swizzle()
    total.tensorize(k_inner, instruction, warps=(4, 1))
    if promoted_at:
        total.promote(promoted_at)
    ones = np.ones((64, 32), "float16")
    for length in 0, 5:
        (found,) = run(program, s, [ones, ones, np.array([length], "int32")])
        assert (found == length).all()
