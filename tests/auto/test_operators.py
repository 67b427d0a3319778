"""The auto-scheduler on operators that its rules were not written for."""

import random

import numpy as np
import pytest

import nautilus as nt
from nautilus import emulate
from nautilus.auto import Space
from nautilus.ir import dtypes
from nautilus.lower import lower
from tests.fuzz.expressions import resized
from tests.kernels import H100, assert_right, verified
from tests.operators import OPERATORS


def default_module(program, gpu=H100, **options):
    return verified(lower(nt.default_schedule(program.outputs, gpu, **options), program.args, gpu)).module


@pytest.mark.parametrize("name", OPERATORS)
def test_the_default_is_right(name):
    program = nt.parse(resized(OPERATORS[name][1], random.Random(name), 100_000, (5, 8, 17, 33, 40)))
    assert_right(program, nt.default_schedule(program.outputs, H100))


@pytest.mark.parametrize("name", OPERATORS)
def test_the_default_has_sensible_launches(name):
    most_launches, text = OPERATORS[name]
    program = nt.parse(text)
    # Where one launch can do it all, cost may still choose several.
    module = default_module(
        program, disable=("split", "padding", "pieces"), max_workspace=None if most_launches > 1 else 0
    )
    assert len(module.launches) <= most_launches
    assert module.workspace_bytes <= 2 * sum(tensor.nbytes for tensor in program.args)
    assert max(launch.threads for launch in module.launches) >= H100.warp_size


def test_groups_that_a_quotient_hides_reach_the_tensor_cores():
    program = nt.parse(OPERATORS["block_diagonal_product"][1])
    steps = nt.default_schedule(program.outputs, H100).to_python()
    assert '.tensorize("c_inner"' in steps and steps.count("blockIdx.x") == 1


@pytest.mark.parametrize(
    ("weight", "fits"),
    [
        ("(W[j, k] - 128)", True),
        ("((W[j, k // 2] >> k % 2 * 4 & 15) - 8)", True),
        ("(W[j, k] * 300)", True),
        ("(W[j, k] * 300 + k)", False),
    ],
)
def test_small_integers_reach_the_tensor_cores_as_float16(weight, fits):
    program = nt.parse(f"A: float16[64, 64]\nW: uint8[64, 64]\nY[i, j] += A[i, k] * {weight}")
    schedule = nt.default_schedule(program.outputs, H100)
    assert (".tensorize(" in schedule.to_python()) == fits
    assert_right(program, schedule)


def test_an_unaligned_operand_with_an_axis_of_one_is_not_given_to_the_copy_engine():
    program = nt.parse("A: bfloat16[13, 7]\nB: bfloat16[7, 1, 13]\nY[i, j, m] += A[k, i] * B[j, m, k]")
    space = Space(program.outputs, H100)
    for point in space.sample(12):
        assert_right(program, space.schedule(point))


def test_sums_of_rows_and_of_columns_are_not_forced_into_one_launch():
    program = nt.parse("X: float32[4096, 4096]\nrows[i] += X[i, j]\ncolumns[j] += X[i, j]")
    assert len(default_module(program, disable=("split",)).launches) == 2


@pytest.mark.parametrize(
    ("length", "formula", "most_launches"),
    [
        (120, "{0}[i, j] + 1", 2),
        (3, "{0}[i, j]" + " + 1" * 210, 3),
        (50, "{0}[i, (3 * j + i) % 40]", 1),
        (7, "{0}[i, (3 * j + 1) % 40] + {0}[(i + j) % 6, j]", 2),
        (10, "S0[i, {0}[i, j]]", 3),
        (6, "{0}[i, j] - max({0}[i, k] for k in range(40))", 1),
    ],
    ids=["long", "deep", "permuting", "branching", "gathering", "normalising"],
)
def test_a_chain_of_stages(length, formula, most_launches):
    lines = [f"S{n}: int32[6, 40]" for n in range(length + 1)]
    lines += [f"S{n + 1}[i, j] = {formula.format(f'S{n}')}" for n in range(length)]
    program = nt.parse("\n".join(lines))
    schedule = nt.default_schedule(program.outputs, H100)
    assert_right(program, schedule)
    assert nt.build(schedule, program.args, H100).source.count("__global__") <= most_launches


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("Y[i, j] = uint8(X[i, j] + 1)", 8),
        ("Y[j, i] = X[i, j]", 7),
        ("Y[i] += X[i, j]", 7),
        ("Y[i, j] = uint8(X[i, j] * 2 - max(X[i, k] for k in range(N)))", 7),
        ("W: uint8[N, 8]\nY[i, f] += X[i, j] * (W[j, f] + 2)", 14),
    ],
    ids=["map", "transpose", "rows", "chain", "product"],
)
def test_offsets_past_32_bits(formula, expected):
    """All is zero but the last element of X, which lies past 2**32. Untouched pages take no memory."""
    program = nt.parse(f"M, N = 16800001, 257\nX: uint8[M, N]\n{formula}")
    module = default_module(program)
    arrays = [np.zeros(tensor.shape, dtypes.to_numpy(tensor.dtype)) for tensor in program.args]
    arrays[0][-1, -1] = 7
    emulate.run(module, arrays, "last")
    assert arrays[-1].ravel()[-1] == expected
