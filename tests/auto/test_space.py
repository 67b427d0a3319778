"""The search space: its points, its options, and the samples on every target."""

import random

import pytest

import nautilus as nt
from nautilus import codegen, runtime, target
from nautilus.auto import Options, Space
from nautilus.errors import ArgumentError, ScheduleError
from nautilus.frontends.gallery import samples
from nautilus.ir import thread
from nautilus.lower import lower
from tests.kernels import H100, PRODUCT, assert_right, verified
from tests.long import LONG

TEXTS = {sample.name: sample.text for sample in samples()}


def primitives(name, sizes=None, count=10, **options):
    space = Space(nt.parse(TEXTS[name], **sizes or {}).outputs, H100, Options(**options))
    return {step.primitive for point in space.sample(count) for step in space.schedule(point).trace}


@pytest.mark.parametrize("name", TEXTS)
def test_a_sample_compiles_for_every_architecture(name, nvrtc):
    """It lowers and prints for all. Compiling is slow, so each sample takes one GPU in turn."""
    program, turn = nt.parse(TEXTS[name]), list(TEXTS).index(name) % len(target.CUDA_NAMES)
    for gpu in map(target.cuda, target.CUDA_NAMES):
        space = Space(program.outputs, gpu)
        (point,) = space.sample(1)
        module = verified(lower(space.schedule(point), program.args, gpu)).module
        source = codegen.print_module(module, name, gpu)
        if gpu.name == target.CUDA_NAMES[turn] or LONG:
            assert runtime.compile_source(source.text, gpu).resources.keys() == set(source.symbols)


def test_samples_are_distinct_and_follow_the_seed():
    outputs = nt.parse(PRODUCT).outputs

    def drawn(seed):
        return [schedule.to_python() for schedule in nt.sample_schedules(outputs, H100, 5, seed)]

    assert drawn(1) == drawn(1) != drawn(2)
    assert len(set(drawn(1))) == 5


def test_a_small_space_is_spent():
    program = nt.parse("X: float32[2]\nY[i] = X[i] + 1")
    schedules = nt.sample_schedules(program.outputs, H100, 500)
    assert 1 <= len(schedules) == len({schedule.to_python() for schedule in schedules}) < 10
    assert nt.sample_schedules(program.outputs, H100, 0) == []


@pytest.mark.parametrize("text", ["X: float32[0, 3]\nY[i, j] = X[i, j]", "X: float32[()]\nY[()] = X[()] + 1"])
def test_a_program_with_nothing_to_choose(text):
    program = nt.parse(text)
    (schedule,) = nt.sample_schedules(program.outputs, H100, 3)
    assert_right(program, schedule)
    assert_right(program, nt.default_schedule(program.outputs, H100))


@pytest.mark.parametrize("name", ["gemm", "gemm_bf16", "softmax", "cross_entropy"])
def test_starts_and_neighbours_are_points_of_the_space(name):
    space = Space(nt.parse(TEXTS[name]).outputs, H100)
    start = space.starts()[0]
    neighbours = space.neighbours(start)
    assert neighbours
    for point in random.Random(0).sample(neighbours, min(len(neighbours), 5)):
        assert point != start and point.keys() == space.knobs.keys()
        assert space.features(point)["guess"] > 0
        assert not space.schedule(point).is_plain


def test_a_point_outside_the_space_is_refused():
    space = Space(nt.parse(TEXTS["gemm"]).outputs, H100)
    (point,) = space.sample(1)
    with pytest.raises(ScheduleError, match=r"block_m takes .*, not 7"):
        space.schedule(point | {"block_m": 7})
    with pytest.raises(ScheduleError, match="do not fit"):
        space.schedule(point | {"block_m": 256, "block_n": 256, "thread_m": 4, "thread_n": 4})


@pytest.mark.parametrize(
    ("feature", "primitive", "name", "sizes"),
    [
        ("tensor_cores", "tensorize", "gemm_bf16", {}),
        ("tma", "bulk_copy", "gemm_bf16", {}),
        ("persistent", "persist", "gemm_bf16", {}),
        ("pipelining", "pipeline", "gemm", {}),
        ("split", "rfactor", "row_sum", {"M": 2, "N": 1_000_000}),
        ("padding", "pad", "gemm_bf16", {"K": 1001}),
        ("fusion", "compute_inline", "softmax", {}),
        ("reduction_fusion", "roll", "attention", {}),
    ],
)
def test_a_feature_can_be_switched_off(feature, primitive, name, sizes):
    assert primitive in primitives(name, sizes)
    assert primitive not in primitives(name, sizes, disable=feature)


def test_float32_reaches_the_tensor_cores_in_pieces_or_as_tf32():
    assert "tensorize" not in primitives("gemm", disable=["pieces"])
    assert {"tensorize", "cache_pieces"} <= set(primitives("gemm"))
    assert {"tensorize", "cache_pieces"}.intersection(primitives("gemm", tf32=True)) == {"tensorize"}


@pytest.mark.parametrize("name", ["gemm_bf16", "layernorm", "attention"])
def test_a_strict_schedule_takes_no_freedom(name):
    program = nt.parse(TEXTS[name])
    for schedule in nt.sample_schedules(program.outputs, H100, 2, strict=True):
        module = lower(schedule, program.args, H100).module
        assert module.strict and module.freedoms == ()


@pytest.mark.parametrize("name", ["softmax", "layernorm", "rms_norm"])
def test_a_row_chain_reads_its_input_once(name):
    program = nt.parse(TEXTS[name])
    (launch,) = lower(nt.default_schedule(program.outputs, H100), program.args, H100).module.launches
    copies = [x for x in thread.statements(launch.body) if isinstance(x, thread.Copy)]
    assert [copy.source.name for copy in copies].count("X") == 1


def test_a_grid_longer_than_the_gpu_allows_is_walked():
    program, gpu = nt.parse("X: uint8[100000, 1000003]\nY[i, j] = X[i, j]"), target.hip("mi300x")
    (launch,) = lower(nt.default_schedule(program.outputs, gpu), program.args, gpu).module.launches
    assert launch.grid[0] == gpu.max_grid[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"disable": ["wgma"]}, "no feature 'wgma' to disable. There are: "),
        ({"disable": 3}, "no feature 3"),
        ({"tf32": True, "strict": True}, "one of the two"),
        ({"count": -1}, "count must be"),
        ({"seed": [1]}, "seed must be"),
        ({"target": "h1000"}, "h100"),
        ({"target": 90}, "90"),
    ],
    ids=str,
)
def test_wrong_options_are_named(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        nt.sample_schedules(nt.parse(PRODUCT).outputs, **arguments)


def test_a_target_may_be_given_by_name():
    outputs = nt.parse(PRODUCT).outputs
    assert nt.default_schedule(outputs, "t4").trace == nt.default_schedule(outputs, target.cuda("t4")).trace


def test_a_product_that_is_glanced_at_in_one_element():
    program = nt.parse("""
    A: float32[8, 40]
    S[i, j] += A[i, k] * A[j, k]
    Y[()] = S[2, 3] + max(S[2, j] for j in range(8))
    """)
    assert_right(program, nt.default_schedule(program.outputs, H100))
