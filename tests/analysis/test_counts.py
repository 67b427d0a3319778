"""The counts, against figures worked out by hand and against visiting every access."""

import itertools

import numpy as np
import pytest

from nautilus import analysis, auto, frontends, target
from nautilus.analysis import banks
from nautilus.analysis.footprint import distinct_values, footprint
from nautilus.errors import ArgumentError
from nautilus.ir.index import Var
from nautilus.lower import lower
from tests.kernels import H100, PRODUCT, TILED_PRODUCT, lowered

LANES = np.arange(32)
PIPELINED = TILED_PRODUCT + 's["C_local"].pipeline("k_outer", stages=3)'
COPY = "M, N = 4096, 4096\nX: float32[M, N]\nY[i, j] = X[i, j]"


def one_thread_an_element(across, stage="Y"):
    other = "i" if across == "j" else "j"
    return f"""
s["{stage}"].split("{across}", factor=128)
s["{stage}"].bind("{other}", "blockIdx.y")
s["{stage}"].bind("{across}_outer", "blockIdx.x")
s["{stage}"].bind("{across}_inner", "threadIdx.x")
"""


def counted(text, steps, **sizes):
    [launch] = analysis.count(lowered(text, steps, **sizes).module, H100).launches
    return launch


def estimated(text, steps, registers=None, **sizes):
    return analysis.estimate(lowered(text, steps, **sizes).module, H100, registers)


@pytest.mark.parametrize(
    ("addresses", "width", "reading", "taken", "least"),
    [
        (LANES * 4, 4, True, 1, 1),
        (LANES * 0, 4, True, 1, 1),  # a broadcast
        (LANES * 8, 4, True, 2, 1),
        (LANES * 128, 4, True, 32, 1),  # a column
        (LANES * 132, 4, True, 1, 1),  # a padded one
        (LANES * 2, 2, True, 1, 1),  # two lanes a word
        (LANES * 8, 8, True, 2, 2),
        (LANES // 2 * 8, 8, True, 1, 1),  # in pairs
        (LANES % 16 * 8, 8, True, 2, 2),  # equal, but in different halves
        (LANES * 16, 16, True, 4, 4),
        (LANES // 2 * 16, 16, True, 2, 2),
        (LANES // 2 * 16, 16, False, 4, 4),
        (LANES * 32, 16, True, 8, 4),
        (LANES % 8 * 16 + LANES // 8 * 1024, 16, True, 4, 4),  # the same banks, but in other phases
    ],
)
def test_wavefronts(addresses, width, reading, taken, least):
    assert banks.wavefronts(addresses[None], np.ones((1, 32), bool), width, reading) == (taken, least)


def test_idle_lanes_cost_nothing():
    assert banks.wavefronts(LANES[None] * 128, LANES[None] < 3, 4, True) == (3, 1)
    assert banks.distinct_units(LANES[None] * 32, LANES[None] < 3, 32).tolist() == [3]


@pytest.mark.parametrize(
    ("make", "shifts"),
    [
        (lambda y, x, r: y * 1024 + x, [0]),
        (lambda y, x, r: (y + r) * 1024 + x, [0]),
        (lambda y, x, r: y * 1024 + x * 2 + r, [0]),
        (lambda y, x, r: y * 1024 + x * 64, [0]),
        (lambda y, x, r: y * 1024 + x, [0, 1, 2, 1024, 1025, 1026, 2048, 2049, 2050]),
        (lambda y, x, r: (y * 32 + x) // 48 * 4096 + (y * 32 + x) % 48, [0]),
    ],
)
def test_a_footprint_is_that_of_visiting_every_point(make, shifts):
    variables = Var("y", 12), Var("x", 32), Var("r", 3)
    offset, running = make(*variables), {var: var.extent for var in variables}
    points = itertools.product(*(range(var.extent) for var in variables))
    visited = {make(*point) + shift for point in points for shift in shifts}
    assert distinct_values(offset, running, shifts) == len(visited)
    assert footprint(offset, running, shifts, 1, 8) == 8 * len({element // 8 for element in visited})


@pytest.mark.parametrize(("across", "sectors"), [("j", 4), ("i", 32)])
def test_coalescing(across, sectors):
    launch = counted(COPY, one_thread_an_element(across))
    assert [(x.requests, x.sectors / x.requests) for x in launch.accesses] == [(4096**2 / 32, sectors)] * 2
    assert launch.l2_bytes == 2 * 4096**2 * sectors


@pytest.mark.parametrize("steps", [TILED_PRODUCT, PIPELINED], ids=["plain", "pipelined"])
def test_a_tiled_product(steps):
    m, n, k = 512, 256, 1024
    launch = counted(PRODUCT, steps, M=m, N=n, K=k)
    assert launch.instructions["float32"] * 32 == m * n * k
    assert launch.total("bytes", "global", writes=False) == pytest.approx(4 * m * n * k * 2 / 32)
    assert launch.total("bytes", "shared", writes=False) == 4 * m * n * k * 2 / 4
    assert launch.dram_bytes == pytest.approx(4 * (m * k + k * n + m * n), rel=0.01)
    assert launch.waits.barriers == k / 8 * (1 if steps is PIPELINED else 2)
    assert bool(launch.waits.prefetched_trips) == (steps is PIPELINED)


def test_masked_threads_move_nothing():
    launch = counted(COPY, one_thread_an_element("j"), M=7, N=129)
    assert launch.total("bytes", writes=True) == pytest.approx(7 * 129 * 4)
    assert launch.total("requests", writes=True) == 7 * 5


def test_l1_serves_a_blocks_repeated_reads():
    a, b, _ = counted(PRODUCT, one_thread_an_element("j", "C"), M=256, N=256, K=256).flows
    assert (a.requested, b.requested) == (4 * 256**3,) * 2
    assert (a.l2, b.l2) == (4 * 256**3 / 128, 4 * 256**3)


def test_what_l2_cannot_hold_is_fetched_again():
    small, large = (counted(PRODUCT, TILED_PRODUCT, M=n, N=n, K=n).dram_bytes / n**2 for n in (1024, 8192))
    assert small == 12
    assert large > 3 * small


def test_a_clamped_stencil_reads_its_input_once():
    text = "X: float32[2048, 2048]\nY: float32[2048, 2048]\n"
    text += "Y[i, j] = X[i, max(j - 1, 0)] + X[i, j] + X[i, min(j + 1, 2047)]"
    read = counted(text, one_thread_an_element("j")).flows[0]
    assert read.requested == 3 * 4 * 2048**2
    assert read.l2 < 1.1 * 4 * 2048**2


def test_a_subscript_from_data_is_scattered_only_where_lanes_differ():
    tables = "at: int32[4096]\nX: float32[4096, 4096]\n"
    by_row, by_column = (
        next(x for x in counted(tables + formula, one_thread_an_element("j")).accesses if x.buffer == "X")
        for formula in ("Y[i, j] = X[at[i], j]", "Y[i, j] = X[i, at[j]]")
    )
    assert by_row.sectors / by_row.requests == 4
    assert by_column.sectors / by_column.requests > 24


def test_the_limiter_is_named():
    assert (
        estimated(COPY, one_thread_an_element("j").replace("128", "512")).limiter == "the bandwidth of DRAM"
    )
    assert estimated(COPY, one_thread_an_element("j"), M=1, N=128).limiter == "the cost of a launch"
    assert "latency" in estimated(COPY, "").limiter
    assert estimated(COPY, "", M=0).time_us == 0


def test_one_block_more_than_a_wave_leaves_sms_idle():
    whole, over = (estimated(PRODUCT, TILED_PRODUCT, M=32, N=32 * n, K=4096) for n in (132, 133))
    assert (whole.launches[0].idle_share, round(over.launches[0].idle_share, 2)) == (0, 0.5)
    assert over.time_us > whole.time_us


def test_true_registers_set_the_occupancy_and_spills_cost_time():
    lean, heavy, spilling = (
        estimated(PRODUCT, TILED_PRODUCT, [use], M=2048, N=2048, K=2048)
        for use in ((32, 0), (255, 0), (255, 400))
    )
    assert (lean.launches[0].occupancy, heavy.launches[0].occupancy) == (1, 0.125)
    assert lean.time_us < heavy.time_us < spilling.time_us
    with pytest.raises(ArgumentError, match="register counts"):
        estimated(PRODUCT, TILED_PRODUCT, [])


@pytest.mark.parametrize("name", ["gemm", "conv2d", "softmax", "stencil", "transpose", "embedding", "gemv"])
def test_a_good_schedule_is_estimated_a_little_above_the_roofline(name):
    sample = next(sample for sample in frontends.samples() if sample.name == name)
    program, gpu = frontends.parse(sample.text), target.cuda("t4")  # whose L2 holds none of the samples
    space = auto.Space(program.outputs, gpu)
    module = lower(space.schedule(space.default()), program.args, gpu).module
    assert 1 < analysis.estimate(module, gpu).time_us / analysis.workload(program).floor_us(gpu) < 2.5


@pytest.mark.parametrize(
    ("formula", "flops", "elements"),
    [
        ("Y[i, j] += X[i, k] * X[j, k]", 2 * 64**3, 2 * 64**2),
        ("Y[i, j] = X[j, i]", 0, 2 * 64**2),
        ("Y[i] = X[i, i]", 0, 2 * 64),
        ("Y[i] = sum(X[i, j] for j in range(i + 1))", 64 * 65 // 2, 64 * 65 // 2 + 64),
        ("Y[i, j] = X[i, j] * exp(X[i, 0])", 64**2 + 64, 2 * 64**2),
    ],
)
def test_workload(formula, flops, elements):
    work = analysis.workload(frontends.parse(f"X: float32[64, 64]\n{formula}"))
    assert (work.flops, work.least_bytes) == (flops, 4 * elements)


@pytest.mark.parametrize(
    ("lines", "flops", "elements"),
    [
        ("Y: float32[T, 8]\nY[i, d] = sum(X[j, d] for j in range(i + 1))", 512, 2 * 512),
        ("Y: float32[T, 8]\nY[i, d] = X[i, d] + (Y[i - 1, d] if i > 0 else 0)", 512, 2 * 512),
        ("R: inout[float32[T, 8]]\nR[i, d] += X[i, d]", 512, 3 * 512),
        ("R: inout[float32[9999, 8]]\nR[at[t], d] = X[t, d]", 0, 2 * 512 + 64),
        ("R: inout[float32[9999, 8]]\nR[at[t], d] += X[t, d]", 512, 3 * 512 + 64),
        ("Y: float32[100, 8]\nY[at[t], d] += X[t, d]", 512, 800 + 512 + 64),
        ("Y: float32[T, 3]\nY[i, r] = max((X[i, d] for d in range(8)), rank=r)", 512, 512 + 192),
        ("s: int32[5]\ny: float32[4]\ny[i] = sum(X[p, 0] for p in range(s[i], s[i + 1]))", 64, 64 + 5 + 4),
    ],
)
def test_the_workload_is_linear_at_the_typical_sizes(lines, flops, elements):
    work = analysis.workload(
        frontends.parse(f"T = dynamic(64, max=999)\nX: float32[T, 8]\nat: int32[T]\n{lines}")
    )
    assert (work.flops, work.least_bytes) == (flops, 4 * elements)


def test_the_roofline_takes_the_peak_that_the_types_allow():
    single, half = (
        analysis.workload(frontends.parse(PRODUCT.replace("float32", dtype), M=4096, N=4096, K=4096))
        for dtype in ("float32", "bfloat16")
    )
    assert single.floor_us(H100, pieces=False) == pytest.approx(2 * 4096**3 / H100.peak_flops() * 1e6)
    assert single.floor_us(H100) / half.floor_us(H100) == pytest.approx(6)
    assert single.floor_us(H100) / single.floor_us(H100, tf32=True) == pytest.approx(3)
    assert analysis.workload(frontends.parse(COPY)).roofline(H100).limiter == "memory"


def test_a_main_loop_that_outgrows_the_instruction_cache_costs_more_than_it_saves():
    program = frontends.parse(PRODUCT, M=4096, N=4096, K=4096)
    space = auto.Space(program.outputs, H100, auto.Options(disable=["pieces"]))
    tiles = {"block_m": 128, "block_n": 128, "thread_m": 16, "thread_n": 8, "stages": 2, "min_blocks": 1}

    def time_us(block_k):
        schedule = space.schedule(space.default() | tiles | {"block_k": block_k})
        return analysis.estimate(lower(schedule, program.args, H100).module, H100).time_us

    assert time_us(32) > time_us(16) < time_us(8)
