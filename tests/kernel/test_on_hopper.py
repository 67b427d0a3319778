"""Calls of kernels that use tensor cores and tensor maps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nautilus import emulate, target
from tests.tensor_cores import CASES, kernel_for

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(target.cuda().arch != 90, reason="needs a Hopper GPU")]


def assert_right(kernel, inputs, output, tf32=False):
    (expected,) = emulate.expect(kernel.program, inputs, tf32=tf32)
    expected.verify(output.reshape(-1)[expected.places])


@pytest.mark.parametrize("case", CASES)
def test_each_call_uses_its_own_arrays(case):
    cupy, kernel = pytest.importorskip("cupy"), kernel_for(case)
    samples = [emulate.sample_inputs(kernel.program, seed) for seed in range(2)]
    on_gpu = [[cupy.asarray(array) for array in inputs] for inputs in samples]
    outputs = [kernel(*on_gpu[turn]) for turn in (0, 1, 0)]
    for turn, output in zip((0, 1, 0), outputs, strict=True):
        assert_right(kernel, samples[turn], output.get(), tf32=case == "tf32")


def test_a_new_thread_can_make_the_first_call():
    kernel = kernel_for("producer")
    inputs = emulate.sample_inputs(kernel.program, 0)
    with ThreadPoolExecutor() as pool:
        assert_right(kernel, inputs, pool.submit(kernel, *inputs).result())


@pytest.mark.parametrize("case", ["producer", "padded"])
def test_a_pytorch_graph_keeps_the_maps_of_each_captured_call(case):
    torch, kernel = pytest.importorskip("torch"), kernel_for(case)
    calls = [
        [torch.ones(tensor.shape, dtype=torch.bfloat16, device="cuda") for tensor in kernel.program.args]
        for _ in range(2)
    ]
    kernel(*calls[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for arrays in calls:
            kernel(*arrays)
    for a, b, _ in calls:
        a.copy_(torch.randint(0, 3, a.shape))
        b.copy_(torch.randint(-2, 3, b.shape))
    graph.replay()
    for a, b, c in calls:  # whole numbers, so that the sums are exact
        exact = (a.cpu().double() @ b.cpu().double()).bfloat16()
        np.testing.assert_array_equal(c.float().cpu().numpy(), exact.float().numpy())
