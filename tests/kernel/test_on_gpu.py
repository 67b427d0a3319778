"""Calls with NumPy and CuPy arrays."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nautilus import runtime, target
from nautilus.errors import ArgumentError, DeviceError, LimitError
from nautilus.ir import dtypes
from nautilus.runtime import graphs
from tests.kernels import PRODUCT, TILED_PRODUCT, built

pytestmark = pytest.mark.gpu

TWO_LAUNCHES = "X: float32[8, 125]\nrow[i] += X[i, j]\ntotal[()] += row[i]"
SLOW_TWO_LAUNCHES = TWO_LAUNCHES.replace("8, 125", "64, 4096")  # on one thread, so that calls overlap


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_numpy_arrays_are_staged(product):
    kernel, a, b, c = product
    kernel(np.asfortranarray(a), b, c.T)
    np.testing.assert_array_equal(c.T, a @ b)
    np.testing.assert_array_equal(kernel(a, b), a @ b)


def test_cupy_arrays_pass_directly(product, cupy):
    kernel, a, b, _ = product
    on_gpu = [cupy.asarray(array) for array in product[1:]]
    kernel(*on_gpu)
    np.testing.assert_array_equal(on_gpu[2].get(), a @ b)
    np.testing.assert_array_equal(kernel(on_gpu[0], b).get(), a @ b)


def test_transposed_and_misaligned_views(product, cupy):
    kernel, a, b, _ = product
    shifted = cupy.asarray(np.r_[b[0, :1], b.ravel()])[1:].reshape(b.shape)
    wide = cupy.asarray(np.full((64, 128), -1, "float32"))
    kernel(cupy.asarray(a.T.copy()).T, shifted, wide[:, ::2])
    np.testing.assert_array_equal(wide.get()[:, ::2], a @ b)
    assert (wide.get()[:, 1::2] == -1).all()


@pytest.mark.parametrize("dtype", dtypes.ALL)
def test_every_type_survives_staging(dtype, cupy):
    kernel = built(f"X: {dtype}[3, 5]\nY[i, j] = X[i, j]", gpu=None)
    x = np.arange(15).reshape(5, 3).astype(dtypes.to_numpy(dtype))
    assert kernel(x.T).tobytes() == x.T.tobytes()
    if dtype not in dtypes.FLOAT8:  # of which CuPy has no arrays
        assert kernel(cupy.asarray(x).T).get().tobytes() == x.T.tobytes()


def test_overlap_on_the_gpu_is_refused(product, cupy):
    kernel, a, b, c = product[0], *map(cupy.asarray, product[1:])
    for arrays, name in (((a, c[32:], c), "B"), ((c[:, ::2], b, c), "A")):
        with pytest.raises(ArgumentError, match=f"C overlaps {name}"):
            kernel(*arrays)
    with pytest.raises(ArgumentError, match=r"A .* NumPy"):
        kernel.emulate(a, b, c)


def test_results_do_not_pile_up(cupy):
    kernel, ones = built(TWO_LAUNCHES, gpu=None), np.ones((8, 125), "float32")
    total = cupy.asarray(np.zeros((), "float32"))
    for _ in range(3):
        kernel(ones, total)
        assert total.get() == 1000


def test_each_stream_and_thread_gets_its_own_result(cupy):
    kernel = built(TWO_LAUNCHES, gpu=None)

    def work(value):
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            x = cupy.asarray(np.full((8, 125), value, "float32"))
        totals = [kernel(x, stream=stream) for _ in range(20)]
        stream.synchronize()
        return {float(total.get()) for total in totals}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{0}, {1000}, {2000}, {3000}]


def test_each_thread_on_its_default_stream_gets_its_own_result(cupy):
    kernel, start = built(SLOW_TWO_LAUNCHES, gpu=None), threading.Barrier(4)

    def work(value):
        with cupy.cuda.Stream.ptds as stream:
            x = cupy.full((64, 4096), value, "float32")
            start.wait(timeout=60)
            totals = [kernel(x) for _ in range(10)]
            stream.synchronize()
            return {float(total.get()) / x.size for total in totals}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{0}, {1}, {2}, {3}]


def test_a_graphs_workspace_is_freed_after_the_graph(cupy):
    kernel, stream = built(TWO_LAUNCHES, gpu=None), cupy.cuda.Stream(non_blocking=True)
    with stream:
        x = cupy.ones((8, 125), "float32")
        total, others = kernel(x), set(graphs._graphs)
        stream.begin_capture()
        kernel(x, total)
        graph = stream.end_capture()
        graph.launch()
        stream.synchronize()
    graphs.free_ended()
    (capture,) = graphs._graphs.keys() - others
    del graph
    deadline = time.monotonic() + 30
    while capture in graphs._graphs:  # CUDA reports the end in its own time
        assert time.monotonic() < deadline
        cupy.cuda.runtime.deviceSynchronize()
        graphs.free_ended()


def test_several_launches_follow_their_arrays_however_many_there_are(cupy):
    kernel = built(TWO_LAUNCHES, gpu=None)
    inputs = [cupy.zeros((8, 125), "float32") for _ in range(40)]
    total = cupy.empty((), "float32")
    for turn in (1, 2):
        for number, x in enumerate(inputs):
            x.fill(turn * number)
            kernel(x, total)
            assert total.get() == 1000 * turn * number


def test_a_warm_kernel_can_be_captured(cupy):
    kernel, stream = built(TWO_LAUNCHES, gpu=None), cupy.cuda.Stream(non_blocking=True)
    with stream:
        x = cupy.asarray(np.ones((8, 125), "float32"))
        total = kernel(x)
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        kernel(x, total)
        graph = stream.end_capture()
        x.fill(2)
        graph.launch()
        assert total.get() == 2000


def test_over_48_kb_of_shared_memory():
    kernel = built(PRODUCT, TILED_PRODUCT.replace('"k", factor=8', '"k", factor=256'), gpu=None, K=512)
    assert kernel.launches[0].shared_bytes == 65536
    assert (kernel(np.ones((64, 512), "float32"), np.ones((512, 64), "float32")) == 512).all()


def test_offsets_past_32_bits(cupy):
    text = "Y: uint8[46341, 46341]\nY[i, j] = (i + j) % 251"
    steps = (
        's["Y"].split("j", factor=256)\ns["Y"].bind("i", "blockIdx.x")\ns["Y"].bind("j_inner", "threadIdx.x")'
    )
    assert built(text, steps, gpu=None)()[-1, -1].get() == 61


def test_an_output_larger_than_the_gpu_is_refused():
    kernel = built("Y: float32[2**19, 2**19]\nY[i, j] = 1.5", 's["Y"].bind("i", "blockIdx.x")', gpu=None)
    with pytest.raises(LimitError, match="memory"):
        kernel()


def test_an_empty_output():
    assert built("X: float32[0]\nY[i] = X[i] + 1", gpu=None)(np.zeros(0, "float32")).shape == (0,)


def test_a_kernel_for_another_gpu(product):
    _, a, b, _ = product
    np.testing.assert_array_equal(built(PRODUCT, gpu=target.cuda("t4"))(a, b), a @ b)
    with pytest.raises(DeviceError, match="built for mi250x"):
        built(PRODUCT, gpu=target.hip("mi250x"))(a, b)


def test_timing_samples_each_function_and_a_slow_one_once(product, cupy):
    kernel, *arrays = product[0], *map(cupy.asarray, product[1:])
    timings = runtime.time_us(lambda: kernel(*arrays), lambda: kernel(*arrays), rounds=5)
    assert [(timing.samples, timing.median_us > 0) for timing in timings] == [(5, True)] * 2
    assert runtime.time_us(lambda: kernel(*arrays), slow_us=0)[0].samples == 1
