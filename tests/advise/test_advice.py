"""What the advisor says about schedules whose faults are known, and how far its advice leads."""

from itertools import islice

import pytest

import nautilus as nt
from benchmarks.advisor import (
    MOST_MOVES,
    WANTED_SHARE,
    default_estimate,
    following,
    has_one_main_launch,
    is_plain,
)
from nautilus import frontends, target
from nautilus.advise import Advisor
from nautilus.advise.bottleneck import bottleneck
from nautilus.analysis import estimate
from nautilus.auto import Options
from nautilus.lower import lower
from nautilus.schedule.safety import unsafe_steps
from tests.kernels import H100, assert_right
from tests.long import LONG

SAMPLES = {sample.name: sample.text for sample in frontends.samples()}
PLAIN = [name for name, text in SAMPLES.items() if is_plain(nt.parse(text))]
QUICK = ("gemm", "gemm_bf16", "softmax", "stencil", "transpose")
# Ragged against every tile, yet with the aligned rows that TMA asks for.
SMALL = {
    "B": 1,
    "BATCH": 2,
    "H": 2,
    "W": 72,
    "L": 72,
    "T": 136,
    "M": 40,
    "N": 72,
    "K": 88,
    "TOKENS": 9,
    "WORDS": 7,
}
SMALL_IMAGES = {"N": 1, "C": 64, "F": 16, "H": 9, "W": 16}

PRODUCT = "M, N, K = 1024, 1024, 1024\nA: float32[M, K]\nB: float32[K, N]\nC[i, j] += A[i, k] * B[k, j]"
UNCOALESCED = """\
# My first kernel
s[C].split(i, factor=32, names=[i_block, i_thread])  # rows
s[C].split(j, factor=32, names=[j_block, j_thread]); s[C].reorder(i_block, j_block, i_thread, j_thread)

s[C].bind(i_block, blockIdx.y)
s[C].bind(j_block,
          blockIdx.x)
s[C].bind(i_thread, threadIdx.x)
# the columns
s[C].bind(j_thread, threadIdx.y)
"""
TRANSPOSE = "X: float32[4096, 4096]\nY[j, i] = X[i, j]"
CONFLICTING = """
s.cache_read(X, shared, [Y])
s[Y].tile(j, i, 32, 32)
s[Y].bind(j_outer, blockIdx.y)
s[Y].bind(i_outer, blockIdx.x)
s[Y].cooperate(j_inner, threads=256, width=1)
s[X_shared].compute_at(Y, i_outer)
"""


def advisor_for(text, steps="", gpu=H100, **options):
    return Advisor(nt.parse(text), steps, gpu, Options(**options))


def path_of(text, gpu=H100, moves=MOST_MOVES, **options):
    steps, path = "", []
    while len(path) < moves and (found := advisor_for(text, steps, gpu, **options).advice()):
        path.append(found[0])
        steps = found[0].schedule
    return path


@pytest.mark.parametrize("name", PLAIN if LONG else QUICK)
def test_the_first_advice_leads_near_the_default_and_is_right(name):
    program = nt.parse(SAMPLES[name])
    default = default_estimate(program)
    if not has_one_main_launch(default):
        pytest.skip("its default has several launches")
    for advice, _ in islice(following(program), MOST_MOVES):
        schedule = nt.Schedule.from_python(program.outputs, advice.schedule)
        if default.time_us / advice.estimated_us >= WANTED_SHARE:
            break
    assert (
        default.time_us / estimate(lower(schedule, program.args, H100).module, H100).time_us >= WANTED_SHARE
    )
    assert unsafe_steps(schedule) == []
    sizes = SMALL_IMAGES if "C" in program.sizes else SMALL
    small = nt.parse(SAMPLES[name], **{x: sizes[x] for x in program.sizes if x in sizes})
    assert_right(small, nt.Schedule.from_python(small.outputs, advice.schedule), seed=0)


def test_the_plain_loop_nest_first_gets_threads():
    advisor = advisor_for(PRODUCT)
    assert advisor.bottleneck.name == "One thread"
    assert [advice.title for advice in advisor.advice()] == ["Give each element of C a thread"]


@pytest.fixture(scope="module")
def uncoalesced():
    advisor = advisor_for(PRODUCT, UNCOALESCED)
    return advisor, advisor.advice()


def test_each_figure_is_the_estimate_of_its_text_and_the_best_is_first(uncoalesced):
    (advisor, found), program = uncoalesced, nt.parse(PRODUCT)
    schedules = [nt.Schedule.from_python(program.outputs, advice.schedule) for advice in found]
    times = [estimate(lower(x, program.args, H100).module, H100).time_us for x in schedules]
    assert [advice.estimated_us for advice in found] == times == sorted(times)
    assert len(times) > 1 and times[-1] < advisor.estimated_us


def test_coalescing_swaps_two_bindings_and_keeps_the_rest_as_typed(uncoalesced):
    advisor, found = uncoalesced
    assert advisor.bottleneck.name == "Uncoalesced accesses"
    assert "read of A touches 32 sectors where 4 would do" in advisor.bottleneck.sentence
    (advice,) = (advice for advice in found if advice.title == "Coalesce the reads of A")
    assert [line[0] for line in advice.changes] == list("--++")
    assert {'s["C"].bind("j_thread", "threadIdx.x")', "# the columns"} < set(advice.schedule.splitlines())
    for kept in (
        "# My first kernel\ns[C].split(i, factor=32, names=[i_block, i_thread])  # rows\n",
        "j_block,\n  ",
    ):
        assert kept in advice.schedule


def test_bank_conflicts_are_mended_by_one_step():
    advisor = advisor_for(TRANSPOSE, CONFLICTING)
    assert advisor.bottleneck.name == "Bank conflicts"
    assert advisor.advice()[0].changes == ('+ s["X_shared"].pad_rows(1)',)


def test_loops_that_were_cut_by_hand_can_be_bound_as_they_are():
    advisor = advisor_for(PRODUCT, "s[C].tile(i, j, 8, 32)\ns[C].bind(i_outer, blockIdx.x)")
    assert advisor.bottleneck.name == "Idle lanes"
    assert ('+ s["C"].bind("j_inner", "threadIdx.x")',) in [advice.changes for advice in advisor.advice()]


@pytest.mark.parametrize(
    ("gpu", "options", "absent", "present"),
    [
        ("h100", {"disable": ["wgmma", "tma"]}, ["wgmma", "bulk_copy"], '"mma"'),
        ("h100", {"strict": True}, ["tensorize"], "shared"),
        ("t4", {}, ["tensorize"], "shared"),
    ],
)
def test_it_keeps_to_the_gpu_and_the_options(gpu, options, absent, present):
    steps = path_of(SAMPLES["gemm_bf16"], target.by_name(gpu), 3, **options)[-1].schedule
    assert present in steps and not any(word in steps for word in absent)


def test_a_product_that_could_overflow_in_another_order_stays_in_order():
    text = "X: float32[64, 65536]\ny[i] = {}(X[i, j] for j in range(65536))"
    for kind, is_shared in ("sum", True), ("prod", False):
        titles = [advice.title for advice in advisor_for(text.format(kind)).advice()]
        assert titles and any(title.startswith("Share") for title in titles) == is_shared


def test_a_float32_factor_is_not_rounded_for_the_tensor_cores():
    text = "A: float32[512, 512]\nB: bfloat16[512, 512]\nC[i, j] += exp(A[i, k]) * B[k, j]"
    assert "tensorize" not in path_of(text, moves=3, disable=["pieces"])[-1].schedule


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_a_float32_product_is_cut_into_pieces_whose_sums_stay_short(gpu):
    text, gpu = PRODUCT.replace("A[i, k] *", "exp(A[i, k]) *"), target.by_name(gpu)
    path = path_of(text, gpu, moves=4)
    assert path[1].title.startswith("Multiply in pieces") and "take 6 products" in path[1].why
    small = nt.parse(text, M=40, N=72, K=88)
    schedule = nt.Schedule.from_python(small.outputs, path[-1].schedule)
    assert {"cache_pieces", "promote"} <= {x.primitive for x in schedule.trace}
    assert "approximate" not in path[-1].schedule and unsafe_steps(schedule) == []
    steps = (x for x in schedule.trace if x.primitive == "split" and x.arguments[0] == "k")
    assert max(x.options["factor"] for x in steps) <= 64
    assert_right(small, schedule, seed=0)


@pytest.mark.parametrize("text", ["X: float32[0, 4]\nY[i, j] = X[i, j]", "X: float32[1]\nY[i] = 2 * X[i]"])
def test_nothing_helps_where_there_is_no_work(text):
    assert advisor_for(text).advice() == []


def test_a_sum_that_is_written_twice_is_never_rounded_in_two_ways():
    text = """
    X: float32[256, 64, 1024]
    first[i, j] += X[i, j, k]
    second[i, j] += X[i, j, k]
    top[i] = max(first[i, j] for j in range(64))
    Y[i, j] = exp(second[i, j] - top[i])
    """
    steps, shared = "", 0
    for _ in range(4):
        found = advisor_for(text, steps).advice()
        for advice in (advice for advice in found if '.split("k"' in advice.schedule):
            assert "s.reuse(" in advice.schedule
            shared += 1
        steps = found[0].schedule
    assert shared


def test_spills_are_no_bottleneck_where_the_tensor_cores_set_the_time():
    program = nt.parse("A: float16[4096, 4096]\nB: float16[4096, 4096]\nC[i, j] += A[i, k] * B[k, j]")
    names = []
    for schedule in (nt.default_schedule(program.outputs, H100, disable=x) for x in ([], ["tensor_cores"])):
        module = lower(schedule, program.args, H100).module
        names.append(bottleneck(estimate(module, H100, [(128, 16)] * len(module.launches)), H100).name)
    assert names == ["Tensor cores", "Register spills"]


def test_no_move_leads_into_spills():
    program = nt.parse(PRODUCT, M=4096, N=4096)
    steps = """
    s[C].tile(i, j, 16, 8)
    s[C].reorder(k, i_inner, j_inner)
    s[C].bind(i_outer, blockIdx.x)
    s[C].split(j_outer, factor=128)
    s[C].bind(j_outer_outer, blockIdx.y)
    s[C].bind(j_outer_inner, threadIdx.x)
    """
    found = Advisor(program, steps, H100).advice()
    for advice in found:
        module = lower(nt.Schedule.from_python(program.outputs, advice.schedule), program.args, H100).module
        assert estimate(module, H100).launches[0].counts.spilled_bytes == 0
    assert found


def test_a_thread_gets_more_results_within_tiles_that_were_written_by_hand():
    steps = """
    s[C].tile(i, j, 16, 16)
    s[C].bind(i_outer, blockIdx.y)
    s[C].bind(j_outer, blockIdx.x)
    s[C].bind(i_inner, threadIdx.y)
    s[C].bind(j_inner, threadIdx.x)
    s.cache_write(C, local)
    s[C_local].compute_at(C, j_inner)
    s[C_local].split(k, factor=16)
    s.cache_read(A, shared, [C_local])
    s.cache_read(B, shared, [C_local])
    s[A_shared].compute_at(C_local, k_outer)
    s[B_shared].compute_at(C_local, k_outer)
    """
    in_pieces, best, *_ = advisor_for(PRODUCT, steps).advice()
    assert in_pieces.title.startswith("Multiply in pieces")
    assert best.title.startswith("Give each thread") and best.gain > 2
    assert "s[B_shared].compute_at(C_local, k_outer)" in best.schedule
    small = nt.parse(PRODUCT, M=40, N=72, K=24)
    assert_right(small, nt.Schedule.from_python(small.outputs, best.schedule), seed=0)
