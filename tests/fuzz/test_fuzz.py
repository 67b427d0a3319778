"""Random programs under random schedules, in the emulator. `pytest -s` prints how often each feature came up.

NAUTILUS_FUZZ=N gives N times as many cases. From 20 on they are new ones each time; CI draws the same.
"""

import random
from collections import Counter
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import nautilus as nt
from nautilus import target
from nautilus.lower import lower
from nautilus.schedule.safety import unsafe_steps
from tests.fuzz import cases, expressions
from tests.kernels import verified
from tests.long import SCALE
from tests.programs import programs
from tests.writer import EXTENTS

TARGETS = [target.by_name(name) for name in (*target.CUDA_NAMES, *target.HIP_NAMES)]
WITH_TENSOR_CORES = [target.cuda(name) for name in ("h100", "h200", "h100", "a100")]
WORK = 4000
FRESH = SCALE >= 20
seeds = st.integers(0, 2**32)
any_program = st.sampled_from([EXTENTS[:-1], expressions.AWKWARD, EXTENTS]).flatmap(
    lambda extents: programs(max_work=WORK, extents=extents)
)


def fuzz(examples):
    return settings(
        max_examples=examples * SCALE,
        derandomize=not FRESH,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=list(Phase) if FRESH else [Phase.generate],
    )


def seeds_for(examples):
    first = random.randrange(2**32) if FRESH else 0
    return range(first, first + examples * SCALE)


@pytest.fixture
def drawn():
    counts = Counter()
    yield counts
    print("\n" + ", ".join(f"{name} {count}" for name, count in counts.most_common()))


@contextmanager
def noting(text):
    try:
        yield
    except Exception as error:
        error.add_note(text)
        raise


def check(case, seed, drawn):
    with noting(f"seed {seed}\n{case}"):
        lowered = verified(lower(case.schedule, case.program.args, case.target))
        cases.assert_right(case, lowered.module, seed)
        cases.assert_round_trips(case, lowered.module)
    drawn.update(cases.features_of(case, lowered))


@pytest.mark.parametrize(
    ("way", "features"),
    [
        ("sampled", {"cache_write", "vectorize", "reduction across threads", "64-lane warps"}),
        ("improvised", {"cache_read", "compute_at", "fuse", "barrier", "ragged edge"}),
    ],
)
def test_any_expression(way, features, drawn):
    @fuzz(40)
    @given(any_program, st.sampled_from(TARGETS), seeds)
    def run(text, gpu, seed):
        draws = random.Random(seed)
        check(cases.schedule_for(text, gpu, way, cases.any_options(draws), draws), seed, drawn)

    run()
    assert features <= drawn.keys()


@pytest.mark.parametrize(
    ("mode", "examples", "targets", "features"),
    [
        ("general", 40, TARGETS, {"cache_operands", "64-lane warps", "several launches"}),
        ("several_outputs", 24, TARGETS, {"store_with"}),
        ("tensor_cores", 24, WITH_TENSOR_CORES, {"mma", "pipeline", "swizzle"}),
        ("attention", 8, WITH_TENSOR_CORES, {"roll"}),
        ("attention_gradients", 4, WITH_TENSOR_CORES, {"recompute"}),
        ("composed", 5, WITH_TENSOR_CORES, {"pipeline"}),
        ("extreme", 40, WITH_TENSOR_CORES, {"factor_out", "mma", "retry"}),
        ("pieces", 10, WITH_TENSOR_CORES, {"cache_pieces", "promote", "retry"}),
        ("convolutions", 6, WITH_TENSOR_CORES, {"widen"}),
        ("quantized", 10, WITH_TENSOR_CORES, {"cache_quantized", "promote", "mma", "wgmma"}),
        ("forms", 16, TARGETS, {"dynamic", "in place", "scan across threads"}),
        ("graphs", 6, TARGETS, {"compute_root", "compute_inline"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_operators_at_awkward_sizes(mode, examples, targets, features, drawn):
    for seed in seeds_for(examples):
        check(cases.draw_case(mode, seed, targets, WORK), seed, drawn)
    assert features <= drawn.keys()


@pytest.mark.long
@pytest.mark.parametrize(
    ("mode", "seed", "work"),
    [
        ("graphs", 1189, 200_000),
        ("graphs", 1380, 200_000),
        ("graphs", 2794, 5000),
        ("graphs", 3497, 5000),
        ("forms", 1535, 200_000),
        ("forms", 3200, 200_000),
    ],
)
def test_cases_that_are_rarely_drawn(mode, seed, work, drawn):
    check(cases.draw_case(mode, seed, [target.cuda("h100")], work), seed, drawn)


def test_the_space_of_a_large_program_holds_only_schedules_that_lower():
    for seed in seeds_for(40):
        draws = random.Random(seed)
        gpu, text = draws.choice(TARGETS), expressions.large(draws, 1e13)
        case = cases.schedule_for(text, gpu, "sampled", cases.any_options(draws), draws)
        with noting(str(case)):
            verified(lower(case.schedule, case.program.args, gpu))


@pytest.mark.parametrize("mode", ["general", "several_outputs", "tensor_cores", "extreme"])
def test_every_formula_has_a_default_schedule_that_builds_and_is_safe(mode):
    for seed in seeds_for(8):
        draws = random.Random(seed)
        gpu = draws.choice(TARGETS + WITH_TENSOR_CORES)
        text = draws.choice(cases.MODES[mode][0])(draws, draws.choice([1e4, 1e6, 1e9]))
        with noting(f"# on {gpu.name}\n{text}"):
            program = nt.parse(text)
            schedule = nt.default_schedule(program.outputs, gpu, tf32=draws.random() < 0.2)
            source = nt.build(schedule, program.args, gpu).source
            assert "__global__" in source or not any(output.size for output in program.outputs)
            assert unsafe_steps(schedule) == []
