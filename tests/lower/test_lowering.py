"""Schedules at the corners of the lowering, most of them found by the fuzzer."""

import numpy as np
import pytest

import nautilus as nt
from nautilus.auto import Space
from nautilus.errors import ArgumentError, LimitError
from nautilus.ir import thread
from nautilus.lower import lower
from nautilus.schedule import Schedule
from tests.kernels import H100, PRODUCT, TILED_PRODUCT, assert_right, assert_steps_right, built, lowered

CORNERS = {
    "a running maximum is taken by fewer threads than read it": (
        """X: float32[2, 8]\nV: float32[8, 4]\nS[i, j] = 2 * X[i, j]\ntop[i] = max(S[i, j] for j in range(8))
O[i, d] += exp(S[i, j] - top[i]) * V[j, d]""",
        """s.cache_write(O, local); s[O].bind(i, blockIdx.x); s[O].bind(d, threadIdx.x)
        s[O_local].compute_at(O, i); s[O_local].split(j, 4); s[O_local].reorder(j_outer, j_inner, i, d)
        s[top].roll(O_local, j_outer); s[S].set_scope(local); s[S].compute_at(O_local, j_outer)
        s[S].split(j, 2); s[S].bind(j_inner, threadIdx.x)
        s.cache_operands(O_local, [i, j], shared); s[S_shared].compute_at(O_local, j_outer)""",
    ),
    "an overshooting register tile hands its layout on": (
        "X: float32[3, 17]\nY[i] += X[i, k]",
        """s.cache_read(X, local, [Y]); s.cache_read(X_local, shared, [Y])
        s[X_local].compute_at(Y, i); s[X_local_shared].compute_at(Y, i)
        s[X_local].split(k, 2); s[X_local].cooperate(k_inner, threads=1)""",
    ),
    "a register tile is split along an axis that it does not have": (
        "X: float32[7, 17]\nY[i] += X[i, k]",
        """s.cache_write(Y, local); s[Y_local].compute_at(Y, i)
        s[Y_local].split(i, 16); s[Y_local].bind(i_outer, threadIdx.y)""",
    ),
    "a slice of a tile is not zero past its own end": (
        "X: float32[2, 8]\nT: float32[2, 5]\nT[i, k] = X[i, k]\nY[i] += T[i, k]",
        """s[Y].split(k, 4); s.cache_read(X, shared, [T])
        s[T].set_scope(shared); s[T].compute_at(Y, k_outer); s[X_shared].compute_at(Y, k_outer)""",
    ),
    "a gather from a tensor of one element": (
        "X: float32[1, 4]\nat: int32[4]\nY[i] = X[at[i], i] + X[abs(i - i), i]",
        "s[Y].bind(i, threadIdx.x)",
    ),
    "strips that reach past the tile": (
        "X: float32[20]\nY: float32[2, 4]\nY[i, j] = X[16 * i + j] + X[5]",
        "s[Y].split(i, 2); s.cache_read(X, local, [Y]); s[X_local].compute_at(Y, i_outer)",
    ),
    "an empty sum is taken in parts": (
        "X: float32[3, 0]\nY[i] += X[i, k]",
        "s.rfactor(Y, k); s[Y].bind(i, threadIdx.x)",
    ),
    "a short reduction is inlined": (
        "X: f32[5, 3]\nD[i, j] = sum(X[i, d] * X[j, d] for d in range(3) if d <= i)\nY[i] += exp(-D[i, j])",
        "s[D].compute_inline(); s[Y].bind(i, threadIdx.x)",
    ),
    "more blocks of one thread than the emulator takes at once": (
        "X: float32[20000]\nY[i] = X[i] + 1",
        "s[Y].bind(i, blockIdx.x)",
    ),
}  # fmt: skip

ON_TENSOR_CORES = {
    "a window of one": "X: f16[20, 1, 24]\nG: f16[1, 24, 20]\nY[i, j] += X[i, r, c] * G[r, c, j]",
    "a slice": "A: f16[20, 32]\nB: f16[32, 24]\nY[i, j] = sum(A[i, k] * B[k, j] for k in range(31))",
    "an axis that one operand lacks": "A: f16[20, 8]\nB: f16[3, 8, 24]\nY[i, j] += A[i, k] * B[l, k, j]",
    "fused columns in one tile": "A: bf16[40, 32]\nW: bf16[3, 32, 32]\nY[b, i, j] += A[i, k] * W[b, k, j]",
}  # fmt: skip


@pytest.mark.parametrize(("text", "steps"), CORNERS.values(), ids=CORNERS)
def test_a_corner(text, steps):
    assert_steps_right(text, steps)


@pytest.mark.parametrize("text", ON_TENSOR_CORES.values(), ids=ON_TENSOR_CORES)
def test_every_point_of_a_ragged_product_reaches_the_tensor_cores(text):
    program = nt.parse(text)
    space = Space(program.outputs, H100)
    for point in space.sample(6):
        schedule = space.schedule(point)
        assert "tensorize" in schedule.to_python()
        assert_right(program, schedule)


def test_at_most_one_operand_is_rounded_for_the_tensor_cores():
    declarations = "A: bf16[16, 32]\nB: bf16[32, 16]\nw: bf16[32]\nY: bf16[16, 16]\n"
    for term, on_tensor_cores in ("A[i, k] * w[k] * B[k, j]", True), ("A[i, k] * w[k] * B[k, j] ** 2", False):
        program = nt.parse(f"{declarations}Y[i, j] += {term}")
        schedule = nt.default_schedule(program.outputs, H100)
        assert ("tensorize" in schedule.to_python()) == on_tensor_cores
        assert_right(program, schedule)


@pytest.mark.parametrize(
    ("weight", "is_rounded"),
    [
        ("W[k, j] - 128", False),
        ("W[k, j] - Z[k]", False),
        ("(W[k, j] >> 4) * 16", False),
        ("W[k, j] * 3", True),
    ],
)
def test_an_integer_operand_counts_as_rounded_only_past_what_bfloat16_holds(weight, is_rounded):
    text = f"A: bf16[16, 32]\nW: uint8[32, 16]\nZ: uint8[32]\nY[i, j] += A[i, k] * ({weight})"
    schedule = nt.Schedule.from_python(
        nt.parse(text).outputs, "s.cache_operands(Y, [k, j], shared, bfloat16)"
    )
    assert bool(schedule.freedoms) == is_rounded


@pytest.mark.parametrize("gpu", ["h100", "t4", "mi300x"])
@pytest.mark.parametrize("stages", [2, 3, 5])
@pytest.mark.parametrize("depth", [5, 16, 33])
def test_a_pipeline_of_any_length(gpu, stages, depth):
    steps = f"{TILED_PRODUCT}s[C_local].pipeline(k_outer, {stages})"
    assert_steps_right(PRODUCT, steps, nt.target.by_name(gpu), M=33, N=20, K=depth)


@pytest.mark.parametrize("gpu", ["h100", "mi300x"])
@pytest.mark.parametrize(("lanes", "rows"), [(3, 5), (8, 4), (32, 2), (48, 2), (96, 1), (256, 1)])
@pytest.mark.parametrize("units", ["xy", "yx"])
def test_a_reduction_across_any_threads(gpu, lanes, rows, units):
    steps = f"""
    s[Y].split(i, {rows}); s[Y].bind(i_outer, blockIdx.x); s[Y].bind(i_inner, threadIdx.{units[1]})
    s[Y].split(j, {lanes}); s[Y].bind(j_inner, threadIdx.{units[0]})
    """
    assert_steps_right("X: float32[7, 100]\nY[i] += X[i, j]", steps, nt.target.by_name(gpu))


def test_only_ragged_sizes_get_masks():
    def branches(**sizes):
        (launch,) = lowered(PRODUCT, TILED_PRODUCT, **sizes).module.launches
        return sum(isinstance(statement, thread.If) for statement in thread.statements(launch.body))

    assert branches() == 0 < branches(M=65)


def test_the_program_does_not_grow_with_the_tensors():
    small, large = (built(PRODUCT, TILED_PRODUCT, M=n, N=n, K=n).source for n in (128, 32768))
    assert small.count("\n") == large.count("\n")


def test_a_declared_stage_is_rounded_even_when_inlined():
    text = "X: float32[1]\nT: float16[1]\nT[i] = X[i] / 3\nY[i] = T[i] * 3"
    assert built(text, "s[T].compute_inline()").emulate(np.ones(1, np.float32)) == 3 * float(
        np.float16(1 / 3)
    )


def test_inlining_has_a_limit():
    text = "S0: float32[4]\n" + "".join(f"S{n + 1}[i] = S{n}[i]{' + 1' * 150}\n" for n in range(4))
    with pytest.raises(LimitError, match="line 2: Inlining makes S3 deeper than 400"):
        lowered(text, "\n".join(f"s[S{n}].compute_inline()" for n in (1, 2, 3)))


def test_the_arguments_must_be_the_schedules():
    program, other = nt.parse(PRODUCT), nt.parse(PRODUCT)
    (a, b, c), schedule = program.args, Schedule(program.outputs)
    for args, message in [
        ([a, c], "B is an input, but is missing"),
        ([a, b], "C is an output, but is missing"),
        ([a, b, b, c], "B is listed twice"),
        ([a, b, c, other.outputs[0]], "no output of the schedule"),
        ([a, b, "C"], "arguments are tensors"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            lower(schedule, args, H100)


@pytest.mark.parametrize(("length", "unrolled"), [(16, True), (400, False)])
def test_loops_over_a_local_array_are_unrolled_only_if_it_fits_in_registers(length, unrolled):
    text = f"X: float32[4, 8, {length}]\nY[i] += X[i, j, k]"
    steps = "s.cache_read(X, local, [Y]); s[X_local].compute_at(Y, i)"
    (launch,) = lowered(text, steps).module.launches
    loops = [x for x in thread.statements(launch.body) if isinstance(x, thread.For) and x.var.extent == 8]
    assert [loop.unroll for loop in loops] == [unrolled] * 2


@pytest.mark.parametrize(
    ("formula", "has_pow"),
    [
        ("Y[i, j] = 2 ** X[i, j]", False),
        ("Y[i, j] = X[i, j] * 2.0 ** (E[i] - 127)", False),
        ("top[i] = max(X[i, j] for j in range(64))\nY[i] += 2 ** (X[i, j] - top[i])", False),
        ("Y[i, j] = 3 ** X[i, j]", True),
    ],
)
def test_a_power_of_two_needs_no_general_power(formula, has_pow):
    program = nt.parse(f"X: float32[8, 64]\n{'E: uint8[8]' * ('E[' in formula)}\n{formula}")
    schedule = nt.default_schedule(program.outputs, H100)
    assert ("powf(" in nt.build(schedule, program.args, H100).source) == has_pow
    assert_right(program, schedule)
