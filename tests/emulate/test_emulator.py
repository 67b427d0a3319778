"""The emulator on small kernels written by hand: each check fires on its fault, and only then."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from nautilus import emulate
from nautilus.errors import ArgumentError, CheckError, LimitError
from nautilus.ir.expr import TRUE, Op, cast, const, equal, less, named, op
from nautilus.ir.index import Computed, Var, index
from nautilus.ir.origin import Origin
from nautilus.ir.thread import (
    Barrier,
    Buffer,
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
from tests.emulate.kernels import blank_arrays, indices, load, mutants, product, store

X, Y = (Buffer(name, "float32", (64,), "global") for name in "XY")
S = Buffer("S", "float32", (64,), "shared")
R = Buffer("R", "float32", (4,), "local")
THREADS = indices("threadIdx", 64)
t = THREADS[0]
BARRIER = Barrier("")
ONE = const(1, "float32")
FILL = store(S, t, load(X, t))
FETCH = Copy(S, index(t), X, index(t), 1, asynchronous=True)


def one_block(*body, shared=(S,), threads=THREADS):
    return Module((X, Y), (), (Launch("Y", indices("blockIdx", 1), threads, (X,), (Y,), shared, body),))


def result(*body, **options):
    y = np.zeros(64, np.float32)
    emulate.run(one_block(*body, **options), [np.arange(64, dtype=np.float32), y])
    return y.tolist()


def fault(*body, **options):
    with pytest.raises(emulate.KernelFault) as caught:
        result(*body, **options)
    return caught.value


@pytest.mark.parametrize("sizes", [(64, 64, 16), (70, 100, 52), (1, 4, 4), (130, 132, 36, 128, 8)])
def test_product_is_right(sizes):
    module = product(*sizes)
    a, b, c = blank_arrays(module)
    coverage = emulate.run(module, [a, b, c])
    np.testing.assert_array_equal(c, a @ b)
    assert coverage.blocks_run == coverage.blocks and coverage.computed[0].all()


def test_product_needs_each_barrier_wait_commit_and_mask():
    def weakened(statement):
        match statement:
            case Barrier() | Wait() | Commit():
                yield ()
            case If(Op("and"), body):
                yield body
            case Copy():
                yield (replace(statement, when=TRUE),)

    module, kinds = product(70, 100, 52), []
    for mutant in mutants(module, weakened):
        a, b, c = blank_arrays(module)
        try:
            emulate.run(mutant, [a, b, c])
        except emulate.KernelFault as error:
            kinds.append(error.kind)
        else:
            np.testing.assert_array_equal(c, a @ b)
            kinds.append("harmless")
    assert kinds == [
        "out of bounds",
        "harmless",  # B's first tile hangs over into B's next row, and feeds only columns that are not stored
        "read in flight",
        "out of bounds",
        "out of bounds",
        "read in flight",
        "read in flight",
        "read after write",
        "write after read",
        "out of bounds",
    ]


def test_a_race_says_who_where_and_what():
    writing, reading = Origin("S", 2), Origin("Y", 3)
    error = fault(replace(FILL, origin=writing), store(Y, t, load(S, 63 - t), origin=reading))
    error = pickle.loads(pickle.dumps(error))
    assert isinstance(error, CheckError)
    assert (error.kind, error.origin, error.other, error.launch) == (
        "read after write",
        reading,
        writing,
        "Y",
    )
    assert (error.block, error.threads) == ((0, 0, 0), ((0, 0, 0), (63, 0, 0)))
    assert (error.buffer, error.element) == ("S", (63,))
    assert str(error).startswith("line 3: In block 0 of Y, thread 0 reads S[63], which thread 63 has written")


def test_a_barrier_orders_accesses_and_a_thread_never_races_itself():
    assert result(FILL, BARRIER, store(Y, t, load(S, 63 - t))) == list(range(63, -1, -1))
    assert result(FILL, store(S, t, op("add", load(S, t), ONE)), store(Y, t, load(S, t))) == list(
        range(1, 65)
    )


@pytest.mark.parametrize("writer", [0, 31, 63])
def test_a_writer_that_is_one_of_many_readers_races(writer):
    error = fault(FILL, BARRIER, store(Y, t, load(S, 5)), If(equal(t, writer), (store(S, 5, ONE),)))
    assert error.kind == "write after read"


def test_a_read_that_is_repeated_after_a_barrier_counts_again():
    mirror = (Declare(R), store(R, 0, load(S, 63 - t)))
    assert (
        fault(FILL, BARRIER, *mirror, BARRIER, store(Y, t, load(S, 63 - t)), FILL).kind == "write after read"
    )


def test_writes_race_within_a_statement_and_across_two():
    assert fault(store(S, t // 2, ONE)).kind == "write after write"
    assert fault(FILL, store(S, 63 - t, ONE)).kind == "write after write"


def test_overlapping_buffers_race_by_address():
    halves = Buffer("H", "float16", (64,), "shared", start=128)
    overwrite = store(halves, t, const(1, "float16"))
    error = fault(FILL, BARRIER, store(Y, t, load(S, t)), overwrite, shared=(S, halves))
    assert (error.kind, error.buffer) == ("write after read", "H")
    assert result(FILL, store(Y, t, load(S, t)), BARRIER, overwrite, shared=(S, halves)) == list(range(64))
    error = fault(FILL, BARRIER, overwrite, BARRIER, store(Y, t, load(S, t)), shared=(S, halves))
    assert (error.kind, error.element) == ("unwritten", (32,))
    assert "now hold part of H" in str(error)


@pytest.mark.parametrize(
    ("body", "buffer", "element"),
    [
        ((store(Y, t, load(X, t + 1)),), "X", 64),
        ((store(Y, t - 1, ONE),), "Y", -1),
        ((store(S, t * 2, ONE),), "S", 64),
        ((Declare(R), store(R, 4, ONE)), "R", 4),
        ((Declare(R), store(R, t % 8, ONE)), "R", 4),
        ((Declare(R), Copy(R, index(0), X, t * 4, 4)), "X", 64),
    ],
)
def test_bounds_of_every_scope(body, buffer, element):
    error = fault(*body)
    assert (error.kind, error.buffer, error.element) == ("out of bounds", buffer, (element,))


def test_choices_read_only_what_they_need():
    inside, beyond = less(t, 63), load(X, t + 1)
    assert result(store(Y, t, op("where", inside, beyond, ONE))) == [*range(1, 64), 1]
    both, either = (
        op("and", inside, op("lt", ONE, beyond)),
        op("or", op("not", inside), op("lt", ONE, beyond)),
    )
    assert result(store(Y, t, cast(both, "float32"))) == [0, *[1] * 62, 0]
    assert result(store(Y, t, cast(either, "float32"))) == [0, *[1] * 63]


def test_copies_are_aligned_and_fill_with_zeros():
    assert fault(Declare(R), Copy(R, index(0), X, t % 8 * 2, 4)).kind == "misaligned"
    assert fault(Declare(R), Copy(R, index(1), X, index(0), 2)).buffer == "R"
    masked = Copy(R, index(0), X, t * 4, 4, less(t, 16))
    assert result(Declare(R), masked, store(Y, t, load(R, 3))) == [*range(3, 64, 4), *[0] * 48]


def test_unwritten_reads():
    assert fault(If(less(t, 63), (FILL,)), BARRIER, store(Y, t, load(S, t))).element == (63,)
    error = fault(Declare(R), If(less(t, 9), (store(R, 0, ONE),)), store(Y, t, load(R, 0)))
    assert (error.kind, error.threads) == ("unwritten", ((9, 0, 0),))
    i = Var("i", 2)
    forgets = (Declare(R), If(equal(i, 0), (store(R, 0, ONE),), (store(Y, t, load(R, 0)),)))
    assert fault(For(i, forgets)).kind == "unwritten"


def test_a_local_array_takes_a_subscript_that_differs_by_thread():
    i = Var("i", 4)
    fill = For(i, (store(R, (i + t) % 4, cast(index(i), "float32")),))
    assert result(Declare(R), fill, store(Y, t, load(R, t // 16))) == [(n // 16 - n) % 4 for n in range(64)]


def test_a_named_value_keeps_what_it_read():
    old = named("old", "float32")
    body = (Declare(R), store(R, 0, load(X, t)), Let(old, load(R, 0)), store(R, 0, ONE), store(Y, t, old))
    assert result(*body) == list(range(64))


def test_outputs_are_written_exactly_once():
    error = fault(If(less(t, 60), (store(Y, t, ONE, origin=Origin("Y", 7)),)))
    assert (error.kind, error.element, error.line) == ("never written", (60,), 7)
    assert fault(store(Y, t // 2, ONE)).threads == ((1, 0, 0), (0, 0, 0))
    assert fault(store(Y, t, ONE), store(Y, t, ONE)).kind == "written twice"


def test_blocks_of_different_batches_may_not_write_one_element():
    blocks, wide = indices("blockIdx", 600), Buffer("Y", "float32", (599, 64), "global")
    launch = Launch("Y", blocks, THREADS, (), (wide,), (), (store(wide, blocks[0] % 599 * 64 + t, ONE),))
    with pytest.raises(
        emulate.KernelFault, match=r"block 599 .* Y\[0, 0\], which thread 0 of block 0 writes"
    ):
        emulate.run(Module((wide,), (), (launch,)), [np.zeros((599, 64), np.float32)])


def test_barriers_under_divergence():
    error = fault(If(less(t, 48), (BARRIER,)))
    assert (error.kind, error.threads) == ("divergent barrier", ((0, 0, 0), (48, 0, 0)))
    assert fault(For(Var("i", 100), (BARRIER,), start=index(t), step=64)).kind == "divergent barrier"


def test_a_barrier_that_one_block_skips_orders_only_the_others():
    blocks, wide = indices("blockIdx", 2), Buffer("Y", "float32", (2, 64), "global")
    body = (
        store(S, t, ONE),
        If(equal(blocks[0], 0), (BARRIER,)),
        store(wide, blocks[0] * 64 + t, load(S, 0)),
    )
    module = Module((wide,), (), (Launch("Y", blocks, THREADS, (), (wide,), (S,), body),))
    with pytest.raises(emulate.KernelFault) as caught:
        emulate.run(module, blank_arrays(module))
    assert (caught.value.kind, caught.value.block) == ("read after write", (1, 0, 0))


def test_shuffles_need_whole_warps():
    swap = store(Y, t, op("shuffle_xor", load(X, t), index(16)))
    assert result(If(less(t, 32), (swap,), (swap,))) == [n ^ 16 for n in range(64)]
    assert fault(If(less(t, 40), (swap,))).threads == ((40, 0, 0),)
    few = indices("threadIdx", 24)
    lonely = store(Y, few[0], op("shuffle_xor", ONE, index(16)))
    assert fault(lonely, threads=few).threads == ((8, 0, 0),)


def test_shuffles_follow_the_warp_size():
    module = one_block(store(Y, t, op("shuffle_xor", load(X, t), index(32))))
    x, y = blank_arrays(module)
    emulate.run(replace(module, warp_size=64), [x, y])
    np.testing.assert_array_equal(y, np.roll(x, 32))
    with pytest.raises(emulate.KernelFault, match="lane that its warp lacks"):
        emulate.run(module, [x, y])


@pytest.mark.parametrize(
    ("between", "subscript", "kind"),
    [
        ((Commit(), Wait(0)), t, None),
        ((Commit(), Commit(), Wait(1), BARRIER), 63 - t, None),
        ((Commit(), BARRIER), t, "read in flight"),
        ((Wait(0), BARRIER), t, "read in flight"),
        ((Commit(), Wait(1), BARRIER), t, "read in flight"),
        ((Commit(), If(less(t, 32), (Wait(0),)), BARRIER), t, "read in flight"),
        ((Commit(), BARRIER, Wait(0)), 63 - t, "read after write"),
        ((Commit(), BARRIER, FILL), t, "write in flight"),
        ((Commit(), FETCH), t, "write in flight"),
    ],
)
def test_asynchronous_copies(between, subscript, kind):
    body = (FETCH, *between, store(Y, t, load(S, subscript)))
    if kind is None:
        assert sorted(result(*body)) == list(range(64))
    else:
        assert fault(*body).kind == kind


def test_variables_stay_in_their_range():
    row = Var("row", 60)
    assert fault(Let(row, index(t))).kind == "out of range"
    assert fault(For(row, (), stop=index(t))).kind == "out of range"
    assert result(If(less(t, 60), (Let(row, index(t)),)), store(Y, t, ONE)) == [1] * 64
    label, next_label = Var("label", 8), Var("next_label", 8, lo=1)
    from_data = index(Computed(cast(load(X, t), "int32"), 0, 7))
    assert result(Let(label, from_data), Let(next_label, label + 1), store(Y, t, ONE)) == [1] * 64


def test_loops_whose_trips_differ_by_thread():
    i = Var("i", 64)
    add = store(R, 0, op("add", load(R, 0), load(X, i)))
    body = (Declare(R), store(R, 0, ONE), For(i, (add,), start=t % 3, stop=index(t), step=2))
    assert result(*body, store(Y, t, load(R, 0))) == [1 + sum(range(n % 3, n, 2)) for n in range(64)]


def two_launches(rows, passes=1, written=64):
    """Y is X upside down, by way of the workspace. `passes` makes the first launch costly."""
    x, middle, y = (Buffer(name, "float32", (rows, 64), "global") for name in ("X", "middle", "Y"))
    blocks, turn = indices("blockIdx", rows), Var("turn", passes)
    at, mirrored = blocks[0] * 64 + t, (rows - 1 - blocks[0]) * 64 + t
    copy = If(less(t, written), (store(middle, at, load(x, at)),))
    first = Launch("middle", blocks, THREADS, (x,), (middle,), (), (For(turn, ()), copy))
    second = Launch("Y", blocks, THREADS, (middle,), (y,), (), (store(y, at, load(middle, mirrored)),))
    return Module((x, y), (middle,), (first, second))


def test_launches_pass_results_through_the_workspace():
    x, y = blank_arrays(two_launches(5))
    emulate.run(two_launches(5), [x, y])
    np.testing.assert_array_equal(y, x[::-1])
    with pytest.raises(emulate.KernelFault, match=r"reads middle\[4, 60\], which holds no result"):
        emulate.run(two_launches(5, written=60), [x, y])


def test_a_workspace_buffer_is_lost_when_its_bytes_are_reused():
    module = two_launches(5)
    squatter = Buffer("squatter", "float32", (64,), "global", start=256)
    between = Launch("squatter", indices("b", 1), THREADS, (), (squatter,), (), (store(squatter, t, ONE),))
    launches = (module.launches[0], between, module.launches[1])
    with pytest.raises(emulate.KernelFault, match=r"reads middle\[1, 0\]"):
        emulate.run(Module(module.args, (*module.workspace, squatter), launches), blank_arrays(module))


@pytest.mark.parametrize(("blocks", "count"), [("first", 1), ("last", 1), ("edges", 5), ([(1, 2), (0,)], 2)])
def test_chosen_blocks(blocks, count):
    module = product(300, 260, 20)
    a, b, c = blank_arrays(module)
    c[...] = -1
    coverage = emulate.run(module, [a, b, c], blocks)
    assert (coverage.blocks_run, coverage.blocks) == (count, 25)
    assert coverage.computed[0].any()
    np.testing.assert_array_equal(c, np.where(coverage.computed[0], a @ b, -1))


def test_chosen_blocks_store_only_what_follows_from_true_inputs():
    x, y = blank_arrays(two_launches(5000))
    coverage = emulate.run(two_launches(5000), [x, y], "first")  # the cheap first launch runs whole
    assert coverage.blocks_run == 5001 and coverage.computed[0][0].all()
    y[...] = -1
    coverage = emulate.run(two_launches(5000, passes=10_000), [x, y], [(0,), (7,), (4999,)])
    assert coverage.computed[0].any(axis=1).nonzero()[0].tolist() == [0, 4999]
    np.testing.assert_array_equal(y, np.where(coverage.computed[0], x[::-1], -1))


def test_too_much_work_is_refused_before_any_is_done():
    module = product(4096, 4096, 4096)
    arrays = [np.zeros(buffer.shape, np.float32) for buffer in module.args]
    with pytest.raises(LimitError, match=r"limit on emulated work.*nt\.check"):
        emulate.run(module, arrays)


def test_outputs_may_be_views():
    module = product(8, 12, 4)
    a, b, _ = blank_arrays(module)
    c = np.zeros((12, 8), np.float32).T
    emulate.run(module, [np.asfortranarray(a), b, c])
    np.testing.assert_array_equal(c, a @ b)


def test_wrong_arguments_are_named():
    module, x = one_block(store(Y, t, ONE)), np.zeros(64, np.float32)
    for arrays, blocks, message in [
        ([x], None, "2 arrays"),
        ([x, [0.0] * 64], None, "Y must be a NumPy array"),
        ([x.astype(np.float64), x], None, "X must be float32"),
        ([x, x[:5].copy()], None, "Y must be"),
        ([x, x], None, "Y overlaps X"),
        ([x, np.broadcast_to(np.float32(0), 64)], None, "read-only"),
        ([x, x.copy()], "middle", "names no blocks"),
        ([x, x.copy()], [3], "names no blocks"),
        ([x, x.copy()], [(3, 0)], "is in the grid"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            emulate.run(module, arrays, blocks)
