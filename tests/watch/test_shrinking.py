"""A miniature fits the screen, and is still the schedule that it was made from."""

import math

import pytest

from nautilus import frontends, watch
from nautilus.auto import Options, Space
from nautilus.ir import thread
from nautilus.ir.expr import Op, walk
from nautilus.lower import lower
from nautilus.schedule import Schedule
from tests.watch.runs import H100, NAMES, Run, by_hand, miniature, original

STAGES_BY_SIZE = ("sort_updates", "balance")  # these make fewer stages for small tensors
BY_ROWS = """
s["Y"].split("i", factor=256, names=["block", "thread"])
s["Y"].bind("block", "blockIdx.x")
s["Y"].bind("thread", "threadIdx.x")
"""


def shapes(small):
    return [tensor.shape for tensor in small.program.args]


def parts_of(module):
    """For each launch, the kinds of statement that make its structure."""
    telling = thread.Barrier, thread.Roles, thread.Instruction
    return [
        {type(x) for x in thread.statements(launch.body) if isinstance(x, telling)}
        for launch in module.launches
    ]


@pytest.mark.parametrize("name", NAMES)
def test_every_step_stays_and_every_tensor_fits(name):
    (program, schedule), small = original(name), miniature(name)
    kept, launches = list(schedule.trace), len(lower(schedule, program.args, H100).module.launches)
    if name == "attention_backward":  # 16 values of lse or delta are too few for the copy engine
        kept = [x for x in kept if not (x.primitive == "bulk_copy" and x.stage.startswith(("lse", "delta")))]
    if any(step.primitive in STAGES_BY_SIZE for step in kept):
        kept = [step for step in kept if (step, None) not in small.steps]
    else:
        assert len(small.lowered.module.launches) == launches
    stems = [
        [(x.primitive, x.stage and own[x.stage].stem.name) for x in steps]
        for own, steps in ((small.schedule, small.schedule.trace), (schedule, kept))
    ]
    assert stems[0] == stems[1]
    on_tensor_cores = any(step.primitive == "tensorize" for step in schedule.trace)
    assert max(tensor.size for tensor in small.program.args) <= (4096 if on_tensor_cores else 512)


@pytest.mark.parametrize("name", ["shared-tiles", "pipelining", "tensor-cores", "tensor-cores:3"])
def test_barriers_roles_and_instructions_stay(name):
    program, schedule = original(name)
    assert parts_of(miniature(name).lowered.module) == parts_of(lower(schedule, program.args, H100).module)


def test_a_tiled_product_becomes_8_by_8_and_says_what_changed():
    small = miniature("shared-tiles")
    (launch,) = small.lowered.module.launches
    assert (shapes(small), launch.grid, launch.block) == ([(8, 8)] * 3, (2, 2, 1), (4, 4, 1))
    assert small.sizes == (("M", 4096, 8), ("N", 4096, 8), ("K", 4096, 8))
    assert [(old.options["factor"], new.options["factor"]) for old, new in small.steps] == [(32, 4)] * 3


def test_a_split_sum_on_tensor_cores_keeps_whole_tiles():
    text = "M, N, K = 16, 512, 16384\nA: bfloat16[M, K]\nB: bfloat16[N, K]\nC[i, j] += A[i, k] * B[j, k]"
    program = frontends.parse(text)
    space = Space(program.outputs, H100, Options())
    schedule = space.schedule(space.default())
    assert {"rfactor", "tensorize"} <= {step.primitive for step in schedule.trace}
    small = watch.shrink(program, schedule, H100)
    assert all(new for _, new in small.steps) and max(x.size for x in small.program.args) <= 8192
    Run(small).assert_true()


@pytest.mark.parametrize(("dtype", "stride"), [("bfloat16", 1), ("float32", 2)])
def test_a_convolution_with_halos_keeps_every_step(dtype, stride):
    program = frontends.parse(f"""
N, C, F, H = 32, 64, 128, 128
X: {dtype}[N, C, H, H]
G: {dtype}[F, C, 3, 3]
P: {dtype}[N, C, H + 2, H + 2]
Y: {dtype}[N, F, H // {stride}, H // {stride}]
P[n, c, y, x] = X[n, c, y - 1, x - 1] if 1 <= y <= H and 1 <= x <= H else 0
Y[n, f, y, x] += P[n, c, {stride} * y + r, {stride} * x + s] * G[f, c, r, s]
""")
    schedule = Space(program.outputs, H100, Options(tf32=True)).default_schedule()
    assert {"widen", "tensorize"} <= {step.primitive for step in schedule.trace}
    small = watch.shrink(program, schedule, H100)
    assert all(new for _, new in small.steps) and shapes(small)[1:] == [(16, 16, 3, 3), (1, 16, 8, 8)]
    Run(small).assert_true()


def test_a_ragged_edge_stays_ragged():
    assert shapes(miniature("ragged-edges")) == [(7, 7)] * 3


def test_a_sum_by_shuffles_keeps_a_whole_warp():
    (launch,) = miniature("softmax").lowered.module.launches
    parts = walk(*(x for each in thread.statements(launch.body) for x in thread.expressions_of(each)))
    assert launch.threads == 32 and any(isinstance(x, Op) and x.name == "shuffle_xor" for x in parts)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("X: float32[65536]\nY[i] = X[i] * 2", [(16,), (16,)]),
        ("N = 2 ** 20\nX: float32[N]\nY[i] = X[i] + 1000", [(16,), (16,)]),
        ("N = 4096\nM = N + 2\nX: float32[M]\nY: float32[N]\nY[i] = X[i] + X[i + 2]", [(18,), (16,)]),
        ("X: float32[4098]\nY: float32[4096]\nY[i] = X[i] + X[i + 2]", [(18,), (16,)]),
        ("P, Q = 4096, 4096\nX: float32[P]\nZ: float32[Q]\nY[i] = X[i] + Z[i]", [(16,)] * 3),
        ("N, W = 4096, 50000\nT: float32[W]\nat: int32[N]\nY[i] = T[at[i]]", [(16,)] * 3),
    ],
)
def test_sizes_shrink_however_they_are_written(text, expected):
    small = watch.shrink(*by_hand(text, BY_ROWS), H100)
    assert shapes(small) == expected
    assert ("+ 1000" in small.program.text) == ("+ 1000" in text)  # a number that is no size stays
    Run(small).assert_true()


def test_sizes_that_override_the_text_count():
    program = frontends.parse("N = 4\nX: float32[N]\nY[i] = X[i] * 2", N=5000)
    small = watch.shrink(program, Schedule.from_python(program.outputs, BY_ROWS), H100)
    assert small.sizes == (("N", 5000, 15),)


def test_a_kernel_that_is_small_already_is_left_alone():
    small = watch.shrink(*by_hand("X: float32[40]\nY[i] = X[i] * 2", BY_ROWS.replace("256", "10")), H100)
    assert (small.sizes, small.steps, small.lowered.module.launches[0].threads) == ((), (), 10)


def test_stages_that_bind_their_own_threads_still_agree_on_the_block():
    steps = """
        s.cache_read("X", "shared", ["Y"])
        s["Y"].split("i", factor=512, names=["block", "tile"])
        s["Y"].split("tile", nparts=128, names=["thread", "own"])
        s["Y"].bind("block", "blockIdx.x")
        s["Y"].bind("thread", "threadIdx.x")
        s["X_shared"].compute_at("Y", "block")
        s["X_shared"].split("i", factor=128, names=["turn", "thread"])
        s["X_shared"].bind("thread", "threadIdx.x")
    """
    small = watch.shrink(*by_hand("N = 8192\nX: float32[N]\nY[i] = X[i] * 2", steps), H100)
    (launch,) = small.lowered.module.launches
    assert (math.prod(launch.grid), launch.threads, small.steps[-1][1].options["factor"]) == (2, 4, 4)


def test_a_step_that_needs_the_real_size_is_left_out_and_named():
    program, schedule = original("shared-tiles")
    swizzled = Schedule.from_python(program.outputs, schedule.to_python() + 's["A_shared"].swizzle()')
    small = watch.shrink(program, swizzled, H100)
    assert [old.primitive for old, new in small.steps if new is None] == ["swizzle"]
    assert shapes(small) == [(8, 8)] * 3
