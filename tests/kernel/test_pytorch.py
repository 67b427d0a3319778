import pytest

from nautilus.errors import ArgumentError
from tests.kernels import built

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def tensors(product, torch):
    return [torch.from_numpy(array).cuda() for array in product[1:]]


def test_tensors_and_their_views(product, tensors, torch):
    kernel, (a, b, c) = product[0], tensors
    kernel(a, b, c)
    assert torch.equal(c, a @ b)
    shifted = torch.cat([b[0, :1], b.ravel()])[1:].view(b.shape)
    kernel(a.T.contiguous().T.requires_grad_(), shifted, c.T)
    assert torch.equal(c.T, a @ b)


def test_bfloat16_in_and_several_outputs_back(torch):
    x = torch.arange(4, device="cuda", dtype=torch.bfloat16)
    text = "X: bfloat16[4]\nY: bfloat16[4]\nY[i] = X[3 - i]\nZ[i] = X[i] > 1"
    y, z = built(text, gpu=None).torch_op()(x)
    assert (y.dtype, y.tolist(), z.tolist()) == (torch.bfloat16, [3, 2, 1, 0], [False, False, True, True])


def test_a_tensor_on_the_cpu_is_named(product, tensors):
    a, b, c = tensors
    with pytest.raises(ArgumentError, match="B is not on a GPU"):
        product[0](a, b.cpu(), c)


@pytest.mark.parametrize("explicit", [False, True])
def test_a_call_waits_for_its_stream(product, tensors, torch, explicit):
    kernel, (a, b, c), stream = product[0], tensors, torch.cuda.Stream()
    kernel(a, b, c)
    expected = 2 * a @ b
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        a *= 2
        if not explicit:
            kernel(a, b, c)
    if explicit:
        kernel(a, b, c.T.contiguous().T, stream=stream)
        c = kernel(a, b, stream=stream)
    stream.synchronize()
    assert torch.equal(c, expected)


def test_capture_on_a_stream_that_has_no_workspace_yet(torch):
    kernel = built("X: float32[8, 125]\nrow[i] += X[i, j]\ntotal[()] += row[i]", gpu=None)
    x, graph = torch.ones(8, 125, device="cuda"), torch.cuda.CUDAGraph()
    kernel(x)
    with torch.cuda.graph(graph):
        total = kernel(x)
    x.fill_(2)
    graph.replay()
    assert total.item() == 2000


def test_the_operator_works_under_torch_compile(product, tensors, torch):
    operator, (a, b, _) = product[0].torch_op(), tensors
    assert operator is product[0].torch_op()
    torch.library.opcheck(operator, (a, b), test_utils=("test_schema", "test_faketensor"))
    compiled = torch.compile(lambda a, b: operator(a + 1, b) * 2, fullgraph=True)
    assert torch.equal(compiled(a, b), (a + 1) @ b * 2)
