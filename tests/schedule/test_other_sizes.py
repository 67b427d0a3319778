"""A trace that was made for large sizes, replayed where axes have one element or none."""

import pytest

import nautilus as nt
from nautilus import frontends
from nautilus.errors import DefinitionError, ScheduleError
from nautilus.schedule import Schedule
from tests.kernels import H100, PRODUCT, assert_right

SAMPLES = {sample.name: sample.text for sample in frontends.samples()}


@pytest.mark.parametrize(
    ("name", "small"),
    [
        ("gemm", {"M": 3, "N": 5, "K": 7}),  # a padded copy
        ("conv2d", {"N": 2, "C": 3, "F": 2, "H": 3, "W": 4}),  # fused axes of a tile
        ("attention", {"B": 2, "H": 2, "L": 3, "T": 5}),  # a nested reduction, and a common factor
        ("attention_alibi", {"B": 1, "H": 2, "T": 5}),  # guarded reads
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_automatic_schedule_is_right_at_extents_1_and_0(name, small):
    disable = ["pieces"] * (name == "gemm")  # their bulk copies are refused where rows are not aligned
    trace = nt.default_schedule(nt.parse(SAMPLES[name]).outputs, H100, disable=disable).to_json()
    first, *_, last = small
    for sizes in dict.fromkeys(small, 1), *(small | {x: n} for x in (first, last) for n in (1, 0)):
        program = nt.parse(SAMPLES[name], **sizes)
        program = nt.parse(frontends.to_notation(program))  # as a stored run has it
        schedule = Schedule.from_json(program.outputs, trace)
        assert schedule.to_json() == trace
        assert_right(program, schedule)


def product_in_python():
    A, B = nt.placeholder((1, 1), name="A"), nt.placeholder((1, 5), name="B")
    k = nt.reduce_axis((0, 1), name="k")
    return A, B, nt.compute((1, 5), lambda i, j: nt.sum(A[i, k] * B[k, j], axis=k), name="C")


def product_by_einsum():
    A, B = nt.placeholder((1, 1), name="A"), nt.placeholder((1, 5), name="B")
    return A, B, nt.einsum("ik,kj->ij", A, B, name="C")


STAGED = """
s.cache_read("A", "shared", ["C"])
s["A_shared"].compute_at("C", "i")
s["A_shared"].transpose("k", "i")
"""


@pytest.mark.parametrize("define", [product_in_python, product_by_einsum])
def test_the_python_front_end_keeps_its_axes_too(define):
    *_, C = args = define()
    schedule = Schedule.from_python(C, STAGED)
    schedule[C].split(C.op.reduce_axis[0], factor=2)
    assert schedule.to_python().endswith('s["C"].split("k", factor=2)\n')
    assert_right(frontends.values.Program(args), schedule)


def test_the_refusal_is_of_the_step_that_no_size_would_allow():
    program = nt.parse(PRODUCT, M=1, K=1)
    with pytest.raises(ScheduleError, match="line 5: There is no loop of C named q"):
        Schedule.from_python(program.outputs, STAGED + 's["C"].unroll("q")')


def test_an_axis_of_extent_1_is_printed_as_written_but_scheduled_as_absent():
    program = nt.parse(PRODUCT, M=1)
    assert "A[i, k]" in frontends.to_notation(program)
    assert "A[0, k]" in Schedule(program.outputs).loop_nest()


def test_a_subscript_is_proved_before_its_axis_vanishes():
    with pytest.raises(DefinitionError, match="out of range"):
        nt.parse("X: float32[1]\nY: float32[1]\nY[i] = X[i ^ 1]")
