"""The roofline's floor holds for every schedule, so no estimate may lie below it."""

import random
from contextlib import suppress

import pytest

from nautilus import analysis, frontends, target
from nautilus.analysis.constants import FITTED
from nautilus.auto import Options, Space
from nautilus.errors import LimitError
from nautilus.lower import lower
from tests.fuzz import expressions
from tests.kernels import H100
from tests.long import SCALE
from tests.writer import write_program

TARGETS = [H100, H100, *map(target.by_name, (*target.CUDA_NAMES, *target.HIP_NAMES))]
EXTENTS = (
    64,
    128,
    256,
    512,
    1000,
    1024,
    2048,
    4096,
    4097,
    16384,
)  # at which the cost of a launch hides nothing
OPERANDS = """
N = 4096
A: float32[N, N]; B: float32[N, N]; w: float32[N]
P: int8[N, N]; Q: int8[N, N]; M: bool[N, N]
G: bfloat16[N, N]; H: bfloat16[N, N]; at: int32[N]
"""
# Each does less, or does it faster, than its formula suggests.
SHORT_CUTS = {
    "int8 cast to bfloat16": "C[i, j] += bfloat16(P[i, k]) * bfloat16(Q[j, k])",
    "float32 cast to float16": "C[i, j] += float16(A[i, k]) * float16(B[k, j])",
    "cast in an earlier stage": "R[i, k] = bfloat16(A[i, k])\nC[i, j] += R[i, k] * R[j, k]",
    "widened in an earlier stage": "R[i, k] = float32(G[i, k])\nC[i, j] += R[i, k] * R[j, k]",
    "product in an earlier stage": "T[i, j, k] = G[i, k] * H[k, j]\nC[i, j] += T[i, j, k]",
    "int8 product": "C[i, j] += P[i, k] * Q[j, k]",
    "one-hot factor": "C: float32[N, N]\nC[i, j] += (at[i] == k) * H[k, j]",
    "mask as a factor": "C[i, j] += M[i, k] * H[k, j]",
    "quadratic form": "y[b] += G[b, i] * H[i, j] * G[b, j]",
    "band": "S: float32[N - 512, 512]\nS[i, j] += G[i, d] * H[i + j, d]",
    "common factors": "C[i, j] += A[i, k] * B[k, j] * w[i] * w[j] / A[i, j] * B[j, i]",
    "data in L2": "Y: float32[1024, 1024]\nX: float32[1024, 1024]\nY[i, j] = X[i, j] + 1",
    "a row of a stage": "E[i, j] = exp(A[i, j]) + B[i, j]\ny[j] = E[0, j]",
    "overlapping reads of a slice": "Y: float32[N // 2, N]\nY[i, j] = A[i, j] + A[i + 1, j] + A[i + 2, j]",
    "either of two": "Y[i, j] = A[i, j] if i < N // 2 else B[i, j]",
    "a masked product": "C[i, j] = sum(A[i, k] * B[k, j] for k in range(N)) if i < 128 else 0",
    "a mask by batch": "C: f32[2, N, N]\nC[b, i, j] = sum(max(A[i, k], B[k, j]) for k in range(N) if k < b)",
    "the diagonal of a product": "C[i, j] += A[i, k] * B[k, j]\ny[i] = C[i, i]",
    "the same stage twice": "C[i, j] += A[i, k] * B[k, j]\nD[i, j] += A[i, k] * B[k, j]",
}  # fmt: skip


def assert_floor_holds(text, gpu, tf32, seed):
    """For the schedule that the rules expect to be fastest, and for a random one."""
    program = frontends.parse(text)
    space = Space(program.outputs, gpu, Options(tf32=tf32))
    floor_us = analysis.workload(program).floor_us(gpu, tf32)
    for point in (space.starts()[0], *space.sample(1, seed)):
        estimate = analysis.estimate(lower(space.schedule(point), program.args, gpu).module, gpu)
        assert floor_us <= estimate.time_us, f"on {gpu.name}, with {point}:\n{text}"
    return floor_us


@pytest.mark.parametrize("name", SHORT_CUTS)
def test_a_short_cut_does_not_beat_the_floor(name):
    assert_floor_holds(OPERANDS + SHORT_CUTS[name], H100, tf32=False, seed=0)


def arbitrary(draws, work):
    return write_program(draws, max_work=1 << 30, extents=EXTENTS)


def familiar(draws, work):
    return expressions.familiar(draws, work, EXTENTS)


@pytest.mark.parametrize(
    "family",
    [arbitrary, familiar, expressions.contraction, expressions.for_tensor_cores, expressions.attention],
)
def test_nor_does_a_random_program(family, monkeypatch):
    monkeypatch.setattr(expressions, "AWKWARD", EXTENTS)
    floors = []
    for seed in range(4 * SCALE):
        draws = random.Random(seed)
        with suppress(LimitError):  # too large for that GPU
            text, gpu = family(draws, 10**12), draws.choice(TARGETS)
            floors.append(assert_floor_holds(text, gpu, draws.random() < 0.3, seed))
    assert len(floors) >= 3 * SCALE and max(floors) > 10 * FITTED.launch_us


def test_the_floor_of_an_int8_product_is_that_of_the_tensor_cores():
    work = analysis.workload(frontends.parse(OPERANDS + SHORT_CUTS["int8 cast to bfloat16"]))
    assert work.floor_us(H100) == pytest.approx(2e6 * 4096**3 / H100.peak_flops("int8", tensor_cores=True))


def test_a_schedule_that_rounds_by_itself_lowers_the_floor():
    program = frontends.parse(OPERANDS + "C[i, j] += A[i, k] * B[j, k]")
    space, work = Space(program.outputs, H100, Options(tf32=True)), analysis.workload(program)
    estimate = analysis.estimate(lower(space.schedule(space.starts()[0]), program.args, H100).module, H100)
    assert work.floor_us(H100, pipes=estimate.tensor_pipes) <= estimate.time_us < work.floor_us(H100)
