"""float32 in bfloat16 pieces is as accurate as ordinary arithmetic on any values, and used where it pays."""

import random

import numpy as np
import pytest

import nautilus as nt
from nautilus import auto, frontends
from nautilus.auto import Options, Space
from nautilus.auto.partition import divide
from nautilus.errors import ScheduleError
from nautilus.ir import freedoms, tile
from nautilus.lower import lower
from tests.kernels import H100, ON_WGMMA, assert_right, lowered, run

PRODUCT = "M, N, K = 64, 32, 512\nA: float32[M, K]\nB: float32[K, N]\nC[i, j] += A[i, k] * B[k, j]"
KINDS = "normal", "positive", "widely ranging", "cancelling", "tiny beside large", "tiny products"
LARGEST, TINIEST = np.finfo("float32").max, np.finfo("float32").smallest_subnormal


def in_pieces(program, store=(), **wanted):
    """Fused as far as is legal, with each launch that can be in pieces so."""

    def knobs_of(launch):
        if "pieces" not in launch.rule.knobs:
            return launch.rule.best_guesses(1)[0]
        points = launch.rule.sample(400, random.Random(0))
        fitting = (x for x in points if x["pieces"] and all(x[name] == wanted[name] for name in wanted))
        return min(fitting, key=lambda x: launch.rule.features(x)["guess"])

    schedule = divide(lambda: nt.Schedule(program.outputs), H100, Options(store=store)).schedule_with(
        knobs_of
    )
    assert freedoms.PIECES in schedule.freedoms
    return schedule


def by_fma(a, b):
    """Term by term, with one rounding for each."""
    total = np.zeros((len(a), b.shape[1]), "float32")
    with np.errstate(all="ignore"):
        for column, row in zip(a.T.astype("float64"), b.astype("float64"), strict=True):
            total = (total + np.outer(column, row)).astype("float32")
    return total


def operands(kind, m, n, k):
    draws = np.random.default_rng(1)
    a, b = draws.normal(size=(m, k)), draws.normal(size=(k, n))
    if kind == "positive":
        a, b = abs(a), abs(b)
    elif kind == "widely ranging":
        a, b = (x * 2.0 ** draws.uniform(-30, 30, x.shape) for x in (a, b))
    elif kind == "cancelling":  # the second half of the terms all but undoes the first
        a[:, k // 2 :], b[k // 2 :] = a[:, : k // 2], -b[: k // 2] * (1 + 1e-5 * b[k // 2 :])
    elif kind == "tiny beside large":
        a, b = a * 2.0**-135, b * 2.0**100
    elif kind == "tiny products":
        a, b = a * 2.0**-62, b * 2.0**-62
    elif kind == "large products":
        a, b = abs(a) * 2.0**50, abs(b) * 2.0**50
    return a.astype("float32"), b.astype("float32")


def errors(c, a, b):
    """Each relative to the sum of its terms' sizes."""
    return abs(c - a.astype("float64") @ b) / (abs(a).astype("float64") @ abs(b))


@pytest.mark.parametrize("unit", ["wgmma", "mma"])
def test_the_error_is_at_most_that_of_ordinary_arithmetic(unit):
    program = nt.parse(PRODUCT)
    schedule = in_pieces(program, instruction=unit, block_k=64, parts=1)
    for kind in KINDS:
        a, b = operands(kind, 64, 32, 512)
        ours, theirs = (errors(c, a, b) for c in (run(program, schedule, [a, b])[0], by_fma(a, b)))
        assert ours.max() <= theirs.max(), kind
        # Where one term outweighs all others, FMAs round about once, and tensor cores cut it short.
        assert ours.mean() <= theirs.mean() * (1.25 if kind == "widely ranging" else 1), kind


def test_the_pieces_hold_any_float32_exactly():
    program = nt.parse(PRODUCT, N=64, K=64)
    a = np.random.default_rng(0).integers(2**32, size=(64, 64), dtype="uint32").view("float32")
    a[~np.isfinite(a)] = TINIEST
    a = np.sort(abs(a), axis=None).reshape(a.shape) * np.sign(a)  # so that few rows take the slow path
    a[0, :2], a[-1, -2:] = (TINIEST, -3 * TINIEST), (LARGEST, -LARGEST)
    (c,) = run(program, in_pieces(program), [a, np.eye(64, dtype="float32")])
    np.testing.assert_array_equal(c, a)


def test_infinities_and_the_largest_values_give_what_the_formula_gives():
    program = nt.parse(PRODUCT, K=64)
    a, b = operands("normal", 64, 32, 64)
    a[0, 3], a[1, 5], a[2, 7], a[3, 9], a[4, :2] = np.inf, -np.inf, np.nan, LARGEST, np.inf
    b[9], b[3, 4], b[11, 6] = b[9] / 8, 0, 2.0**120
    (c,), expected = run(program, in_pieces(program), [a, b]), by_fma(a, b)
    assert np.isfinite(expected[3]).all()
    assert np.isinf(expected[0]).sum() == 31
    np.testing.assert_allclose(c, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "A: inout[float32[64, 64]]\nB: float32[64, 64]\nA[i, j] = sum(A[i, k] * B[k, j] for k in range(64))",
        "A: float32[64, 64]\nB: float32[64, 16]\nT[i, k] = max(A[i, k] - 0 * A[l, k] for l in range(64))\n"
        "U[k, j] = max(B[k, j] - 0 * B[l, j] for l in range(64))\nC[i, j] += T[i, k] * U[k, j]",
    ],
    ids=["in place", "in the workspace"],
)
def test_what_the_slow_path_reads_is_still_there(text):
    program = nt.parse(text)
    a, b = operands("normal", 64, program.inputs[1].shape[1], 64)
    a *= np.float32(2.0**115)
    schedule = in_pieces(program, [x.name for x in program.stages], block_m=32, cut="before")
    (c,) = run(program, schedule, [a, b])
    np.testing.assert_array_equal(c, by_fma(a, b))


def test_the_slow_path_gathers_from_a_stage_that_is_not_stored():
    program = nt.parse("""
A: float32[64, 64]
B: float32[64, 16]
at: int32[64]
R[i, k] = -A[i, k]
C[i, j] += R[at[i], k] * B[k, j]
""")
    (a, b), at = operands("normal", 64, 16, 64), np.arange(64, dtype="int32")[::-1].copy()
    a *= np.float32(2.0**115)
    (c,) = run(program, in_pieces(program, cut="before"), [a, b, at])
    np.testing.assert_array_equal(c, by_fma(-a[at], b))


@pytest.mark.parametrize(
    ("a", "b", "products"),
    [
        ("float32", "float32", 6),
        ("float32", "bfloat16", 3),
        ("float16", "float32", 5),
        ("float32", "int8", 3),
    ],
)
def test_a_narrower_operand_needs_fewer_products(a, b, products):
    program = nt.parse(f"A: {a}[72, 104]\nB: {b}[104, 88]\nC[i, j] += A[i, k] * B[k, j]")
    schedule = in_pieces(program, instruction="wgmma")
    steps = (x for kernel in lower(schedule, program.args, H100).tiles for x in tile.steps(kernel.body))
    assert [1 + len(x.smaller) for x in steps if isinstance(x, tile.Multiply)] == [products]
    assert_right(program, schedule, seed=0)


def test_in_attention_only_the_product_with_a_float32_side_is_cut():
    text = next(x.text for x in frontends.samples() if x.name == "attention").replace(
        "O: bfloat16", "O: float32"
    )
    program = nt.parse(text.replace("bfloat16", "float16"), B=1, H=1, L=72, T=136, D=32)
    schedule = in_pieces(program, instruction="wgmma")
    steps = (x for kernel in lower(schedule, program.args, H100).tiles for x in tile.steps(kernel.body))
    assert [1 + len(x.smaller) for x in steps if isinstance(x, tile.Multiply)] == [1, 5]
    assert_right(program, schedule, seed=0)


def is_cut(sample, gpu=H100, sizes=(), **options):
    text = next(x.text for x in frontends.samples() if x.name == sample).replace("bfloat16", "float32")
    program = nt.parse(text, **dict(zip("MNK", sizes, strict=False)))
    return freedoms.PIECES in Space(program.outputs, gpu, Options(**options)).default_schedule().freedoms


@pytest.mark.parametrize("sample", ["gemm", "batched_gemm", "conv2d", "linear_gelu", "attention"])
def test_it_is_the_default_for_large_products(sample):
    assert is_cut(sample)


@pytest.mark.parametrize("sizes", [(512, 512, 512), (8, 8192, 8192), (8192, 8192, 16), (16, 16, 2**20)])
def test_small_and_thin_products_keep_ordinary_arithmetic(sizes):
    assert not is_cut("gemm", sizes=sizes)


@pytest.mark.parametrize(
    "options",
    [{"disable": ["pieces"]}, {"disable": ["tensor_cores"]}, {"strict": True}, {"max_workspace": 0}],
    ids=str,
)
def test_it_can_be_switched_off(options):
    assert not is_cut("gemm", sizes=(2048, 2048, 2048), **options)


@pytest.mark.parametrize(("channels", "window", "stride"), [(3, 7, 2), (3, 11, 4), (6, 5, 1), (1, 15, 4)])
def test_a_window_over_few_channels_fits_its_registers(nvrtc, channels, window, stride):
    program = nt.parse(f"""
        X: float32[32, {channels}, 230, 230]
        W: float32[128, {channels}, {window}, {window}]
        Y: float32[32, 128, 48, 48]
        Y[n, f, y, x] += X[n, c, {stride} * y + r, {stride} * x + s] * W[f, c, r, s]
    """)
    kernel = nt.build(nt.default_schedule(program.outputs, H100), program.args, H100)
    assert max(launch.spilled_bytes for launch in kernel.launches) < 128


def test_the_note_says_where_pieces_lost_by_their_estimate():
    thin = nt.parse("X: float32[16, 256]\nW: int8[256, 256]\nY[i, j] += X[i, k] * W[j, k]")
    assert "in pieces" in auto.notes(thin.outputs, H100)[0]
    assert "in pieces" not in auto.notes(thin.outputs, H100, Options(disable=["pieces"]))[0]


def test_a_side_that_is_far_larger_than_what_it_reads_is_not_stored():
    text = "N = 100_000\nx: float32[2 * N]\nV: float32[N, 128]\nY: float32[N, 128]\n"
    text += "Y[i, j] += relu(x[i + k]) * V[k, j]"
    program = nt.parse(text)
    assert lower(in_pieces(program), program.args, H100).module.workspace_bytes < 2 * program.inputs[1].nbytes
    assert_right(small := nt.parse(text, N=72), in_pieces(small), seed=0)


@pytest.mark.gpu
@pytest.mark.parametrize("cut", ["before", "rows"])
def test_the_gpu_is_as_accurate_and_overflows_to_infinity(cut):
    program, gpu = nt.parse(PRODUCT, M=128, N=128), nt.target.cuda()
    if gpu.arch != H100.arch:
        pytest.skip("the schedule is for Hopper")
    kernel = nt.build(in_pieces(program, cut=cut, parts=1), program.args, gpu)
    for kind in (*KINDS, "large products"):
        a, b = operands(kind, 128, 128, 512)
        assert errors(kernel(a, b), a, b).max() <= errors(by_fma(a, b), a, b).max(), kind


def test_a_gpu_whose_tensor_cores_are_too_slow_for_it_does_without():
    assert not is_cut("gemm", nt.target.cuda("rtx4090"))


def test_the_knobs_of_ordinary_arithmetic_alone_still_give_their_schedule():
    program = nt.parse(PRODUCT)
    ordinary = Space(program.outputs, H100, Options(disable=["pieces"]))
    point = ordinary.default()
    assert Space(program.outputs, H100).schedule(point).to_python() == ordinary.schedule(point).to_python()


def test_turning_the_knob_gives_a_schedule_of_the_other_rule():
    space = Space(nt.parse(PRODUCT).outputs, H100)
    cut = space.turned(ordinary := space.default(), "pieces", True)
    assert freedoms.PIECES in space.schedule(cut).freedoms
    assert freedoms.PIECES not in space.schedule(space.turned(cut, "pieces", False)).freedoms
    assert "thread_m" in space.idle_knobs(cut) - space.idle_knobs(ordinary)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("A: float32", "A: bfloat16", "Only float32 and float16"),
        ("A[i, k] * B", "abs(A[i, k]) * B", "with A as a factor"),
        ("+= A[i, k] * B[k, j]", "= max(A[i, k] * B[k, j] for k in range(K))", "must be a float32 sum"),
    ],
)
def test_only_a_factor_of_a_sum_can_be_cut(old, new, cause):
    with pytest.raises(ScheduleError, match=cause):
        lowered(PRODUCT.replace(old, new), 's.cache_pieces("A", "global", ["C"])')


def test_a_sum_that_the_user_wrote_is_not_taken_for_pieces():
    text = "A: bfloat16[2, 64, 64]\nB: bfloat16[64, 32]\nC[i, j] += (A[1, i, k] + A[0, i, k]) * B[k, j]"
    with pytest.raises(ScheduleError, match="product of two tiles"):
        lowered(text, ON_WGMMA)
