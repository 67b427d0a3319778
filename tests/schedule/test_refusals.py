"""Every illegal step is refused with its cause, a remedy where there is one, its place and its line."""

import re
import reprlib
from functools import reduce

import pytest

from nautilus import frontends
from nautilus.errors import LimitError, NautilusError, ScheduleError
from nautilus.lower import lower
from nautilus.schedule import Schedule, Stage, create_schedule, thread_axis
from nautilus.schedule.primitives.base import primitives_of
from nautilus.schedule.trace import read_steps
from tests.fuzz.schedules import state_of
from tests.kernels import H100

TEXT = """A: float32[64, 2048]
B: float32[2048, 64]
P[i, j] += A[i, k] * B[k, j]
T[i, j] = P[i, j] + 1
C[i, j] = T[i, j] * T[j, i]
"""
SHARED_A = "s.cache_read(A, shared, [P]); "

# The steps, of which the last is refused at once; and what the error says.
AT_ONCE = [
    ("s[C].split(i)", "either factor .* or nparts"),
    ("s.reshape(P)", "loops of P are its axes. Split, fuse or reorder"),
    ("s[P].split(i, 2); s[P].unroll(i_inner); s.reshape(P)", "already unrolled. Apply reshape first"),
    ("s[T].compute_inline(); s.reshape(T)", "inlined, placed or shared out already"),
    ("s.running(P)", "no reduction over j <= i"),
    ("s.split_scan(T, 8)", "no whole recurrence"),
    ("s.balance(P, 64)", "no reduction from one offset in data to another"),
    ("s.sort_updates(C)", "no scatter in which updates may still meet"),
    ("s.last_updates(C)", "no scatter in which updates may still meet"),
    ("s[C].atomic()", "no scatter in which updates may still meet"),
    ("s.narrow(P, i)", "No condition of P leaves i a shorter run"),
    ("s.pad_terms(P, i, 4)", "an axis of a fixed length that P reduces over"),
    ("s[P].widen(i, 4)", "not in shared memory, so it cannot be widened"),
    ("s.narrow(P, k)", "No condition of P leaves k a shorter run"),
    ("s.separate(C, i)", "an axis that C keeps, and no output"),
    ("s.separate(P, j)", "leave no gap or seam along j"),
    ("s.sum_first(P, [i])", "No factor of P is still summed over i"),
    ("s.sum_first(P, [k])", "leaves P nothing to sum"),
    ("s.sum_first(P, [k], float16)", "no wider type float16. .*There are: float32, float64"),
    ("s.cache_quantized(P, [j], [int8, int8])", r"int8 is not sure to hold A\[i, k\]"),
    ("s.cache_quantized(P, [j], [int8])", "one entry for each operand"),
    ("s.cache_quantized(P, [k])", "no product of two operands"),
    ("s.merge_sums(P, P)", "has the unrounded sum P once"),
    ("s.unround(P)", "No factor of P is a rounded product"),
    ("s[C].split(i, 2, 2)", "either factor .* or nparts"),
    ("s[C].split(i, 0)", "factor must be a whole number from 1 .* not 0"),
    ("s[C].split(i, 2.5)", "not 2.5"),
    ("s[C].split(i, nparts=True)", "nparts must be a whole number"),
    ("s[C].split(i, 0x" + "f" * 5000 + ")", "number is too large"),
    ("s[C].split(x, 2)", "no loop of C named x. There are: i, j"),
    ("s[C].split(i, 2); s[C].split(i, 2)", "already been split .* i_outer, i_inner, j"),
    ("s[C].split(i, 2, names=[a])", "names takes two names"),
    ("s[C].split(i, factr=2)", "unexpected keyword .* It takes parent, factor, nparts, names"),
    ("s[C].bind(i, blockIdx.x); s[C].split(i, 2)", "already bound to blockIdx.x. Split it before"),
    ("s[T].compute_at(C, i); s[C].split(i, 2)", "T is computed at i. First split, then compute_at"),
    ("s[C].tile(i, i, 2, 2)", "named twice"),
    ("s[C].tile(i, j, 2, -1)", "y_factor must be"),
    ("s[C].fuse()", "needs the loops"),
    ("s[P].fuse(i, k)", "Only neighbours .* Reorder them first"),
    ("s[P].fuse(j, k)", "reduced over and some not"),
    ("s[C].reorder(j, j)", "named twice"),
    ("s[C].unroll(i); s[C].reverse(i)", "already unrolled"),
    ("s[C].bind(i, threadidx.x)", r"Did you mean threadIdx\.x"),
    ("s[P].bind(k, blockIdx.x)", "k is reduced over, .* Use rfactor"),
    ("s[C].bind(i, threadIdx.x); s[C].bind(j, threadIdx.x)", "i is already bound .* fuse i and j"),
    ("s[C].vectorize(j); s[C].unroll(j)", "already vectorized"),
    ("s[C].unroll(j); s[C].vectorize(j)", "already unrolled"),
    ("s[P].pipeline(k, 1)", "stages must be a whole number from 2 to 16"),
    ("s[P].pipeline(k, 2, producer=false)", "producer must be True or False, not false"),
    ("s[C].cooperate(width=32)", "width must be .* to 16"),
    ("s[P].promote(i)", "does not reduce over i"),
    ("s.cache_pieces(P, local, [T])", "must be a float32 sum, with P as a factor"),
    ("s[P].tensorize(instruction=wmma)", "no matrix instruction wmma"),
    ("s[P].tensorize(warps=4)", "two numbers"),
    ("s[P].tensorize(tf32=no)", "tf32 must be True or False"),
    ("s[C].unroll(i); s[C].bulk_copy(i)", "already unrolled"),
    ("s[P].repeat(C)", "C must come before P"),
    ("s[C].repeat(P)", "C differs from P in its formulas"),
    ("s[C].split(i, 2); s[C].repeat(P)", "C has been scheduled already"),
    ("s[C].persist(0)", "blocks must be"),
    ("s[C].approximate(exp)", "It takes no arguments"),
    ("s[C].min_blocks(33)", "count must be .* to 32"),
    ("s[C].compute_at(T, i)", "C is an output, .* cache_write"),
    ("s[T].compute_at(P, i)", "T is not needed for P. .* reads it: C"),
    ("s[T].compute_at(C, k)", "no loop of C named k"),
    ("s[P].compute_inline()", "P is a reduction.* Use compute_at"),
    ("s[C].compute_inline()", "C is an output"),
    ("s[P].compute_at(T, j); s[T].compute_inline()", "P is computed inside T. Move it first"),
    ("s[T].compute_root(C)", "It takes no arguments"),
    ("s[T].set_scope(warp)", "no scope warp. There are: global, shared, local"),
    ("s[C].set_scope(shared)", "C is an output"),
    ("s[T].transpose()", "not in shared memory, .* cache_read"),
    (SHARED_A + "s[A_shared].transpose(k)", "each axis once: i, k"),
    ("s[T].pad_rows(1)", "not in shared memory"),
    (SHARED_A + "s[A_shared].pad_rows(-1)", "from 0 to 1,024"),
    (SHARED_A + "s[A_shared].swizzle(48)", "32, 64 or 128 bytes, not 48"),
    (SHARED_A + "s[A_shared].swizzle(32.0)", "span must be a whole number"),
    ("s[A].unroll(i)", r"A is an input, .* cache_read\(A"),
    ("s[c].unroll(i)", "no tensor c.* There are: A, B, P, T, C"),
    ("s.cache_read(A, shared, [C])", "It is read by: P"),
    ("s.cache_read(A, shared, [])", "Each reader must"),
    ("s.cache_read(T, shared, [C], access=2)", "access must be .* from 0 to 1"),
    ("s.cache_operands(T, [i], shared)", "T is not a reduction"),
    ("s.cache_operands(P, [i], shared)", "Name a reduction axis"),
    ("s.cache_operands(P, [i, k], shared, int8)", "no float type int8"),
    ("s.cache_common(T, local, [C])", "nothing alike"),
    ("s[P].split(k, 4); s.cache_write(P, local)", "scheduled already. Apply cache_write first"),
    ("s.rfactor(P, i)", "does not reduce over i"),
    ("s.rfactor(P, k, 3)", "factor_axis must be"),
    ("s[P].bind(k, threadIdx.x); s.rfactor(P, k)", "already bound .* Apply rfactor before"),
    ("s[P].cooperate(k); s.rfactor(P, k)", "already left to cooperate"),
    ("s.rfactor_dependent(P, 4)", "No sum reads P .* Use rfactor"),
    ("s.pad(A, [4], [P])", "one multiple for each axis"),
    ("s.pad(A, [4, 4], [P], order=[0, 0])", "each axis .* once"),
    ("s.regroup(P, k, 2)", "an axis that P keeps. It keeps i, j"),
    ("s.regroup(T, j, 2)", "T is not a reduction. Name a reduction that it reads: P"),
    ("s.regroup(P, j, 2, band=k)", "another axis that P keeps"),
    ("s.regroup(P, j, 2, band=i)", r"only as j \+ i, or only as j - i"),
    ("s.recompute(T, C)", "T is not a reduction"),
    ("s.pick(P, T, k)", "an axis that P keeps"),
    ("s.reuse(P, P)", "must come before"),
    ("s.recentre(P)", "squared"),
    ("s.expand(P, P)", "P must be linear in P"),
    ("s[C].align(i, 4)", "i of C does not walk through C"),
    ("s.factor_out(P)", "no common factor"),
    ("s[T].roll(C, i)", "must each reduce over one axis.* Use compute_at"),
    ("s[P].store_with(C, k, [i, j])", "no loop of C named k"),
    ("s[C].spilt(i, 2)", "Did you mean split"),
    ("s.split(i, 2)", r'is written s\["C"\].split'),
    ("s[C].cache_write(local)", r"is written s.cache_write"),
]

# The steps, the number of the one that the lowering blames, the formula's line, and what the error says.
IN_LOWERING = [
    (SHARED_A + "s[C].unroll(j)", 0, 3, r'in no launch. s\["A_shared"\].compute_at'),
    ("s[P].compute_at(C, j); s[C].unroll(j)", 0, 3, "T reads it outside that loop"),
    ("s[T].compute_at(C, j); s[T].pipeline(i, 2)", 1, 4, "i is pipelined, but no tile"),
    ("s[C].vectorize(i); s[T].unroll(j)", 0, 5, "Only the innermost .* Reorder it"),
    ("s[T].compute_at(C, i); s[T].bind(i, blockIdx.x)", 1, 4, "cannot be bound to blocks"),
    ("s[P].pipeline(k); s[T].unroll(j)", 0, 3, "no tile is copied .* cache_read an operand"),
    ("s[C].cooperate(); s[C].bind(j, threadIdx.x)", 1, 5, "Use one or the other"),
    ("s[C].bind(i, threadIdx.x); s[C].bind(j, threadIdx.y)", 1, 5, r"\(64 × 64\); h100 allows 1024"),
    ("s[C].cooperate(threads=2048); s[T].unroll(j)", 0, 5, "too many threads"),
    ("s[P].split(k, 128); s[P].bind(k_inner, threadIdx.z)", 1, 3, "128 iterations to threadIdx.z"),
    ("s[P].split(i, 64); " + SHARED_A + "s[A_shared].compute_at(P, i_outer)", 2, 3, "524,288 bytes a block"),
    (
        "s[P].split(i, 64); s.cache_read(A, local, [P]); s[A_local].compute_at(P, i_outer)",
        2, 3, "Each thread would hold 524,288 bytes of A_local",
    ),
    ("s[P].unroll(j); s[P].unroll(k); s[T].unroll(j)", 1, 3, "Unrolling P .* unroll only its inner part"),
    (
        "s[P].split(k, 3); " + SHARED_A + "s[A_shared].compute_at(P, k_outer); s[A_shared].swizzle()",
        3, 3, "have 12 bytes; a swizzle needs a multiple of 32",
    ),
    (
        "s[T].compute_at(C, i); s[T].bind(j, threadIdx.x); s[T].set_scope(local)",
        2, 4, r'another one computed. Use s\["T"\].set_scope\("shared"\)',
    ),
    (
        "s[P].compute_at(T, i); s[P].set_scope(local); s[P].split(i, 4); s[P].bind(i_inner, threadIdx.x)",
        1, 3, "some of its threads compute none",
    ),
    ("s[P].tensorize(); s[T].unroll(j)", 0, 3, "cannot use mma: it must be a sum that is kept in registers"),
    ("s[T].bulk_copy(); s[C].unroll(j)", 0, 4, "cannot be a bulk copy"),
]  # fmt: skip


@pytest.fixture(scope="module")
def program():
    return frontends.parse(TEXT)


def as_typed(steps):
    """With a comment and a blank line first, so that step n is on line n + 3."""
    return "# mine\n\n" + steps.replace("; ", "\n")


@pytest.mark.parametrize(("steps", "message"), AT_ONCE, ids=lambda text: text[:60])
def test_a_step_is_refused_at_once(program, steps, message):
    with pytest.raises(ScheduleError, match=message) as caught:
        Schedule.from_python(program.outputs, as_typed(steps))
    assert caught.value.line == steps.count("; ") + 3
    assert caught.value.step in (steps.count("; "), None)


@pytest.mark.parametrize("steps", [steps for steps, _ in AT_ONCE if len(steps) < 200])
def test_a_refusal_changes_nothing(program, steps):
    *good, bad = (step for _, step in read_steps(as_typed(steps)))
    schedule = Schedule.from_json(program.outputs, [step.to_json() for step in good])
    before = state_of(schedule)
    with pytest.raises(ScheduleError):
        schedule.apply(bad)
    assert state_of(schedule) == before


def test_every_primitive_has_a_case():
    refused = {re.findall(r"\.(\w+)\(", steps)[-1] for steps, _ in AT_ONCE}
    assert refused >= {*primitives_of(Stage), *primitives_of(Schedule)}


@pytest.mark.parametrize(("steps", "step", "formula", "message"), IN_LOWERING, ids=str)
def test_the_lowering_names_the_step_its_line_and_the_formula(program, steps, step, formula, message):
    schedule = Schedule.from_python(program.outputs, as_typed(steps))
    with pytest.raises((ScheduleError, LimitError), match=message) as caught:
        lower(schedule, program.args, H100)
    assert (caught.value.step, caught.value.line) == (step, step + 3)
    assert str(caught.value).endswith(f"{schedule.trace[step]}, for the formula on line {formula}.")


def test_a_strict_schedule_may_not_reorder_a_sum(program):
    schedule = Schedule.from_python(program.outputs, "s[P].split(k, 4)\ns[P].reorder(k_inner, k_outer)")
    schedule.strict = True
    with pytest.raises(ScheduleError, match="strict, but sums and products are taken in another order"):
        lower(schedule, program.args, H100)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s[C].split(i, 2", "was never closed"),
        ("a, b = s[C].split(i, 2)", "New loops are named for you"),
        ("import os", "not a schedule step"),
        ("s[C].split(i, 2 * 8)", "numbers, names and lists"),
        ("s[C].split(i, print(1))", "numbers, names and lists"),
        ("s[C].__init__()", "no primitive __init__"),
        ("s[C].split(**i)", "unexpected keyword|missing"),
        ("s[C].unroll(i)\0", "null bytes|cannot be read"),
        ("s[C].unroll(" + "[" * 5000, "nested|cannot be read"),
        ("#" * 4_000_001, "the limit is 4,000,000"),
        (None, "is text"),
    ],
    ids=lambda text: str(text)[:30].replace("\0", ""),
)
def test_text_that_is_no_schedule(program, text, message):
    with pytest.raises(NautilusError, match=message):
        Schedule.from_python(program.outputs, text)


@pytest.mark.parametrize(
    "steps",
    [None, "split", {"primitive": "split"}, [3], [{}], [{"primitive": "split", "arguments": "i"}],
     [{"primitive": "split", "stage": "C", "arguments": [{"i": 1}, 2]}],
     [{"primitive": "split", "stage": "C", "options": {1: 2}}],
     [{"primitive": "unroll", "stage": "C", "arguments": reduce(lambda inner, _: [inner], range(3000), [])}]],
    ids=reprlib.repr,
)  # fmt: skip
def test_json_that_is_no_schedule(program, steps):
    with pytest.raises(ScheduleError):
        Schedule.from_json(program.outputs, steps)


def test_a_stage_is_not_stored_in_tiles_that_overlap():
    program = frontends.parse("X: float32[64]\nY[i] = X[i] + 1\nZ[i] = 2 * X[i]\noutputs = Y, Z")
    steps = """s["Z"].split("i", factor=4, names=["thread", "block"])
s["Z"].bind("thread", "threadIdx.x")
s["Z"].bind("block", "blockIdx.x")
s["Y"].store_with("Z", "thread", ["i"])
s["Y"].bind("i", "threadIdx.x")
"""
    with pytest.raises(ScheduleError, match=r"Y would be stored more than once.*overlap"):
        lower(Schedule.from_python(program.outputs, steps), program.args, H100)


def test_objects_from_elsewhere(program):
    schedule, other = create_schedule(program.outputs), frontends.parse(TEXT)
    for mistake, message in [
        (lambda: create_schedule(program.inputs), "Only computed tensors"),
        (lambda: create_schedule([]), "Only computed tensors"),
        (lambda: schedule[other.outputs[0]], "not part of this schedule"),
        (lambda: schedule["C"].unroll(schedule["T"].axis[0]), "belongs to another stage than C"),
        (lambda: thread_axis("warpIdx.x"), "no thread axis"),
        (lambda: schedule["T"].double_buffer(), "not in shared memory"),
        (lambda: schedule["P"].set_store_predicate(thread_axis("threadIdx.x").var.equal(0)), "Leave it out"),
    ]:
        with pytest.raises(ScheduleError, match=message):
            mistake()
