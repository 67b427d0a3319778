"""Schedules in the manner that tutorials on TVM's te teach, typed against Nautilus."""

import numpy as np
import pytest

import nautilus as nt
from nautilus.ir import thread

H100 = nt.target.cuda("h100")


def emulated(s, args):
    """The inputs, the output, and the last launch."""
    kernel, random = nt.build(s, args, target=H100), np.random.default_rng(0)
    inputs = [random.integers(1, 9, tensor.shape).astype(tensor.dtype) for tensor in args[:-1]]
    return *inputs, kernel.emulate(*inputs), kernel.lowered.module.launches[-1]


def row_sum(rows, length):
    A = nt.placeholder((rows, length), name="A")
    k = nt.reduce_axis((0, length), "k")
    return A, nt.compute((rows,), lambda i: nt.sum(A[i, k], axis=k), name="B")


def test_vector_add():
    A, B = nt.placeholder((1000,), name="A"), nt.placeholder((1000,), name="B")
    C = nt.compute(A.shape, lambda i: A[i] + B[i], name="C")
    s = nt.create_schedule(C.op)
    bx, tx = s[C].split(C.op.axis[0], factor=64)
    s[C].bind(bx, nt.thread_axis("blockIdx.x"))
    s[C].bind(tx, nt.thread_axis("threadIdx.x"))
    a, b, c, launch = emulated(s, [A, B, C])
    np.testing.assert_array_equal(c, a + b)
    assert (launch.grid, launch.block) == ((16, 1, 1), (64, 1, 1))


@pytest.mark.parametrize("shape", [(128, 128), (70, 37)])
def test_row_sum_across_threads(shape):
    A, B = row_sum(*shape)
    s = nt.create_schedule(B.op)
    _, ki = s[B].split(B.op.reduce_axis[0], factor=16)
    BF = s.rfactor(B, ki)
    xo, xi = s[B].split(s[B].op.axis[0], factor=32)
    s[B].bind(xo, nt.thread_axis("blockIdx.x"))
    s[B].bind(xi, nt.thread_axis("threadIdx.y"))
    tx = nt.thread_axis("threadIdx.x")
    s[B].bind(s[B].op.reduce_axis[0], tx)
    s[BF].compute_at(s[B], s[B].op.reduce_axis[0])
    s[B].set_store_predicate(tx.var.equal(0))
    a, b, launch = emulated(s, [A, B])
    np.testing.assert_array_equal(b, a.sum(axis=1))
    assert launch.block == (16, 32, 1)


def test_a_reduction_bound_with_no_rfactor():
    A, B = row_sum(5, 100)
    s = nt.create_schedule(B.op)
    _, ki = s[B].split(B.op.reduce_axis[0], factor=32)
    s[B].bind(B.op.axis[0], nt.thread_axis("blockIdx.x"))
    s[B].bind(ki, nt.thread_axis("threadIdx.x"))
    a, b, _ = emulated(s, [A, B])
    np.testing.assert_array_equal(b, a.sum(axis=1))


def test_scheduling_primitives_on_two_stages():
    A = nt.placeholder((30, 20), name="A")
    B = nt.compute((30, 20), lambda i, j: A[i, j] + 1, name="B")
    C = nt.compute((30, 20), lambda i, j: B[i, j] * 2, name="C")
    s = nt.create_schedule(C.op)
    xo, yo, xi, yi = s[C].tile(C.op.axis[0], C.op.axis[1], x_factor=10, y_factor=5)
    s[C].reorder(xi, yo, xo, yi)
    s[B].compute_at(s[C], s[C].fuse(yo, xo))
    a, c, _ = emulated(s, [A, C])
    np.testing.assert_array_equal(c, (a + 1) * 2)


@pytest.mark.parametrize("n", [128, 100])
def test_product_with_virtual_threads_and_cooperative_fetching(n):
    A, B = nt.placeholder((n, n), name="A"), nt.placeholder((n, n), name="B")
    k = nt.reduce_axis((0, n), name="k")
    C = nt.compute((n, n), lambda ii, jj: nt.sum(A[k, jj] * B[k, ii], axis=k), name="C")
    s = nt.create_schedule(C.op)
    AA, BB = s.cache_read(A, "shared", [C]), s.cache_read(B, "shared", [C])
    AL, BL = s.cache_read(AA, "local", [C]), s.cache_read(BB, "local", [C])
    CC = s.cache_write(C, "local")

    threads = 8
    thread_x, thread_y = (nt.thread_axis((0, threads), f"threadIdx.{d}") for d in "xy")
    by, yi = s[C].split(C.op.axis[0], factor=64)
    bx, xi = s[C].split(C.op.axis[1], factor=64)
    s[C].bind(by, nt.thread_axis("blockIdx.y"))
    s[C].bind(bx, nt.thread_axis("blockIdx.x"))
    s[C].reorder(by, bx, yi, xi)
    tyz, yi = s[C].split(yi, nparts=2)
    ty, yi = s[C].split(yi, nparts=threads)
    txz, xi = s[C].split(xi, nparts=2)
    tx, xi = s[C].split(xi, nparts=threads)
    s[C].bind(tyz, nt.thread_axis((0, 2), "vthread", name="vy"))
    s[C].bind(txz, nt.thread_axis((0, 2), "vthread", name="vx"))
    s[C].bind(ty, thread_y)
    s[C].bind(tx, thread_x)
    s[C].reorder(tyz, txz, ty, tx, yi, xi)
    s[CC].compute_at(s[C], tx)

    yo, xo = CC.op.axis
    ko, ki = s[CC].split(k, factor=8)
    kt, ki = s[CC].split(ki, factor=1)
    s[CC].reorder(ko, kt, ki, yo, xo)
    s[CC].unroll(kt)
    for shared, local in (AA, AL), (BB, BL):
        s[shared].compute_at(s[CC], ko)
        s[local].compute_at(s[CC], kt)
        ty, _ = s[shared].split(s[shared].op.axis[0], nparts=threads)
        _, xi = s[shared].split(s[shared].op.axis[1], factor=threads * 4)
        tx, xi = s[shared].split(xi, nparts=threads)
        s[shared].bind(ty, thread_y)
        s[shared].bind(tx, thread_x)
        s[shared].vectorize(xi)
        s[shared].double_buffer()
    a, b, c, launch = emulated(s, [A, B, C])
    np.testing.assert_array_equal(c, b.T @ a)
    assert [buffer.shape for buffer in launch.shared] == [(2, 8, 64)] * 2
    assert {x.count for x in thread.statements(launch.body) if isinstance(x, thread.Copy)} == {4}


def test_convolution_with_the_batch_innermost():
    batch, channels, filters, size, threads = 64, 16, 64, 3, 8
    A = nt.placeholder((size, size, channels, batch), name="A")
    W = nt.placeholder((3, 3, channels, filters), name="W")
    Apad = nt.compute(
        (size + 2, size + 2, channels, batch),
        lambda yy, xx, cc, nn: nt.where(
            (yy >= 1) & (yy - 1 < size) & (xx >= 1) & (xx - 1 < size), A[yy - 1, xx - 1, cc, nn], 0.0
        ),
        name="Apad",
    )
    rc, ry, rx = (nt.reduce_axis((0, n), name) for n, name in [(channels, "rc"), (3, "ry"), (3, "rx")])
    B = nt.compute(
        (size, size, filters, batch),
        lambda yy, xx, ff, nn: nt.sum(Apad[yy + ry, xx + rx, rc, nn] * W[ry, rx, rc, ff], axis=[ry, rx, rc]),
        name="B",
    )
    s = nt.create_schedule(B.op)
    s[Apad].compute_inline()
    AA, WW = s.cache_read(Apad, "shared", [B]), s.cache_read(W, "shared", [B])
    AL, WL = s.cache_read(AA, "local", [B]), s.cache_read(WW, "local", [B])
    BL = s.cache_write(B, "local")

    thread_x, thread_y = (nt.thread_axis((0, threads), f"threadIdx.{d}") for d in "xy")
    hi, wi, fi, ni = s[B].op.axis
    bz = s[B].fuse(hi, wi)
    by, fi = s[B].split(fi, factor=64)
    bx, ni = s[B].split(ni, factor=64)
    for loop, dimension in (bz, "z"), (by, "y"), (bx, "x"):
        s[B].bind(loop, nt.thread_axis(f"blockIdx.{dimension}"))
    tyz, fi = s[B].split(fi, nparts=2)
    txz, ni = s[B].split(ni, nparts=2)
    ty, fi = s[B].split(fi, nparts=threads)
    tx, ni = s[B].split(ni, nparts=threads)
    s[B].reorder(bz, by, bx, tyz, txz, ty, tx, fi, ni)
    s[B].bind(tyz, nt.thread_axis((0, 2), "vthread", name="vy"))
    s[B].bind(txz, nt.thread_axis((0, 2), "vthread", name="vx"))
    s[B].bind(ty, thread_y)
    s[B].bind(tx, thread_x)

    s[BL].compute_at(s[B], tx)
    _, _, fi, ni = s[BL].op.axis
    ry, rx, rc = s[BL].op.reduce_axis
    rco, rci = s[BL].split(rc, factor=8)
    s[BL].reorder(rco, ry, rx, rci, fi, ni)
    for shared, local in (AA, AL), (WW, WL):
        s[shared].compute_at(s[BL], rx)
        s[local].compute_at(s[BL], rci)
        yi, xi, ci, ni = s[shared].op.axis
        ty, ci = s[shared].split(ci, nparts=threads)
        tx, ni = s[shared].split(ni, nparts=threads)
        _, ni = s[shared].split(ni, factor=4)
        s[shared].reorder(ty, tx, yi, xi, ci, ni)
        s[shared].bind(ty, thread_y)
        s[shared].bind(tx, thread_x)
        s[shared].vectorize(ni)
    a, w, b, launch = emulated(s, [A, W, B])
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(a, [(1, 1), (1, 1), (0, 0), (0, 0)]), (3, 3), (0, 1)
    )
    np.testing.assert_array_equal(b, np.einsum("yxcnrs,rscf->yxfn", windows, w))
    assert launch.shared_bytes == 2 * 8 * 64 * 4


def test_fetching_through_fused_axes():
    A, B = nt.placeholder((50, 37), name="A"), nt.placeholder((37, 45), name="B")
    k = nt.reduce_axis((0, 37), name="k")
    C = nt.compute((50, 45), lambda x, y: nt.sum(A[x, k] * B[k, y], axis=k), name="C")
    s = nt.create_schedule(C.op)
    copies = [s.cache_read(operand, "shared", [C]) for operand in (A, B)]
    bx, by, tx, ty = s[C].tile(*C.op.axis, 16, 16)
    for loop, unit in zip(
        (bx, by, tx, ty), ("blockIdx.x", "blockIdx.y", "threadIdx.y", "threadIdx.x"), strict=True
    ):
        s[C].bind(loop, nt.thread_axis(unit))
    ko, _ = s[C].split(k, 12)
    for copy in copies:
        s[copy].compute_at(s[C], ko)
        rest, tx = s[copy].split(s[copy].fuse(*s[copy].op.axis), factor=16)
        _, ty = s[copy].split(rest, factor=16)
        s[copy].bind(tx, nt.thread_axis("threadIdx.x"))
        s[copy].bind(ty, nt.thread_axis("threadIdx.y"))
    a, b, c, _ = emulated(s, [A, B, C])
    np.testing.assert_array_equal(c, a @ b)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("storage_align", "pad_rows"), ("pragma", "unroll"), ("parallel", "bind"), ("rfactor", "s.rfactor")],
)
def test_a_primitive_that_a_stage_lacks_says_what_to_write(name, remedy):
    _, B = row_sum(8, 8)
    stage = nt.create_schedule(B.op)[B]
    with pytest.raises(nt.NautilusError, match=remedy):
        getattr(stage, name)
    with pytest.raises(nt.NautilusError, match=f"line 1: .*{remedy}"):
        nt.Schedule.from_python(B, f"s[B].{name}(i)")
    assert not hasattr(stage, name)


def test_other_names_of_tvm_say_what_to_write():
    s = nt.create_schedule(row_sum(8, 8)[1])
    with pytest.raises(nt.NautilusError, match="Leave it out"):
        s.normalize()
    with pytest.raises(nt.NautilusError, match=r's\["C"\].split'):
        s.split("i", 2)
    with pytest.raises(AttributeError, match=r"nt\.where"):
        nt.if_then_else(True, 1, 2)


def test_double_buffer_can_be_written_as_text():
    steps = "s.cache_read(A, shared, [B])\ns[A_shared].compute_at(B, k)\ns[A_shared].double_buffer()"
    s = nt.Schedule.from_python(row_sum(8, 8)[1], steps)
    assert str(s.trace[-1]) == 's["B"].pipeline("k", stages=2)'


@pytest.mark.parametrize(
    "step",
    [
        lambda s, B, C, k: s[B].compute_at(s[C], k),
        lambda s, B, C, k: s.rfactor(C, k),
        lambda s, B, C, k: s.cache_operands(C, [k], "global"),
    ],
    ids=["compute_at", "rfactor", "cache_operands"],
)
def test_the_trace_names_a_shared_axis_as_the_stage_in_question_does(step):
    """`k` is the loop i of B; but C has an i of its own, so there it is i_2."""
    A, k = nt.placeholder((8, 8), name="A"), nt.reduce_axis((0, 8), "i")
    B = nt.compute((8,), lambda row: nt.sum(A[row, k], axis=k), name="B")
    C = nt.compute((8,), lambda i: nt.sum(A[i, k] * B[k], axis=k), name="C")
    s = nt.create_schedule(C.op)
    step(s, B, C, k)
    assert '"i_2"' in s.to_python()
    assert nt.Schedule.from_json(C, s.to_json()).loop_nest() == s.loop_nest()
