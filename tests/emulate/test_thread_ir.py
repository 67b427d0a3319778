"""The printer and the verifier of Thread IR."""

from dataclasses import replace

import pytest

from nautilus.errors import NautilusError
from nautilus.ir.expr import TRUE, Load, Reduce, const, less, named, op
from nautilus.ir.index import Fused, Var, index
from nautilus.ir.thread import (
    Barrier,
    Buffer,
    Comment,
    Commit,
    Copy,
    Declare,
    For,
    If,
    Launch,
    Let,
    Module,
    Wait,
)
from nautilus.ir.thread_text import to_text
from nautilus.ir.thread_verify import InvalidThreadIR, verify
from tests.emulate.kernels import indices, load, product, store

X, Y, W = (Buffer(name, "float32", (64,), "global") for name in "XYW")
S = Buffer("S", "float32", (64,), "shared")
R = Buffer("R", "float32", (4,), "local")
THREADS = indices("thread", 16)
t, i, ZERO = THREADS[0], Var("i", 4), index(0)
ONE, value = const(1, "float32"), named("value", "float32")


def module(*body, **changes):
    launch = Launch("Y", indices("block", 1), THREADS, (X,), (Y,), (S,), body)
    return Module((X, Y), (W,), (replace(launch, **changes),))


def test_text():
    row = Var("row", 64)
    kernel = module(
        Comment("two\nlines"),
        Declare(R),
        Let(row, t * 4),
        Copy(S, index(row), X, index(row), 4, less(t, 9), asynchronous=True),
        Commit(),
        Wait(0),
        Barrier("S is complete"),
        For(i, (Let(value, load(S, row + i)), store(Y, row + i, value)), unroll=True),
        If(less(t, 3), (), (For(i, (), start=t % 2, step=2),)),
    )
    verify(kernel)
    assert to_text(kernel).splitlines() == [
        "argument X: float32[64]",
        "argument Y: float32[64]",
        "workspace W: float32[64] at byte 0",
        "",
        "launch Y(X) -> Y:",
        "    blocks 1",
        "    threads thread.x < 16",
        "    shared S: float32[64] at byte 0",
        "    # two lines",
        "    local R: float32[4]",
        "    row: 0..63 = thread.x * 4",
        "    async S[row :+ 4] = X[row :+ 4] if thread.x < 9 else 0",
        "    commit",
        "    wait until 0 pending",
        "    barrier  # S is complete",
        "    for i in range(4):  # unrolled",
        "        value: float32 = S[i + row]",
        "        Y[i + row] = value",
        "    if thread.x < 3:",
        "        pass",
        "    else:",
        "        for i in range(thread.x % 2, 4, 2):",
        "            pass",
    ]


def test_a_sound_kernel_passes():
    verify(product(70, 100, 52))


@pytest.mark.parametrize(
    ("check", "kernel"),
    [
        ("buffers_are_placed", module(Declare(S))),
        ("buffers_are_placed", module(shared=(replace(S, start=8),))),
        ("buffers_are_placed", module(reads=(replace(X),))),
        ("buffers_are_placed", module(reads=(X, Y))),
        ("results_precede_uses", module(reads=(W,))),
        ("expressions_are_lowered", module(store(Y, t, Reduce("sum", ONE, (i,), TRUE)))),
        ("expressions_are_lowered", module(store(Y, t, Load(X, (ZERO, ZERO))))),
        ("expressions_are_lowered", module(store(Y, Fused(t + 1), ONE))),
        ("names_are_in_scope", module(For(i, ()), store(Y, i, ONE))),
        ("names_are_in_scope", module(For(i, (For(i, ()),)))),
        ("names_are_in_scope", module(If(less(t, 2), (Let(value, ONE),)), store(Y, t, value))),
        ("names_are_in_scope", module(store(R, 0, ONE), Declare(R))),
        ("names_are_in_scope", module(store(Y, t, load(W, t)))),
        ("parameters_go_one_way", module(store(X, t, ONE))),
        ("parameters_go_one_way", module(store(Y, t, load(Y, t)))),
        ("parameters_go_one_way", module(Copy(S, ZERO, Y, ZERO, 4))),
        ("operands_are_typed", module(store(Y, t, op("add", ONE, index(t))))),
        ("operands_are_typed", module(store(Y, t, op("bitand", ONE, ONE)))),
        ("operands_are_typed", module(store(Y, t, op("where", index(t), ONE, load(X, t))))),
        ("statements_are_typed", module(store(Y, t, index(t)))),
        ("statements_are_typed", module(Let(i, ONE))),
        ("statements_are_typed", module(Let(value, TRUE))),
        ("statements_are_typed", module(If(ONE, ()))),
        ("statements_are_typed", module(For(i, (), stop=ONE))),
        ("counts_are_in_range", module(For(i, (), step=0))),
        ("counts_are_in_range", module(Wait(-1))),
        ("counts_are_in_range", module(block_index=indices("block", 0))),
        ("copies_are_single_accesses", module(Copy(S, ZERO, X, ZERO, 3))),
        ("copies_are_single_accesses", module(Copy(Y, ZERO, S, ZERO, 4, asynchronous=True))),
    ],
)
def test_each_invariant_is_checked(check, kernel):
    with pytest.raises(InvalidThreadIR, match=f"^{check} fails") as caught:
        verify(kernel)
    assert not isinstance(caught.value, NautilusError)
