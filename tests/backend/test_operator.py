"""`kernel.torch_op()` under autograd, in the emulator and on a GPU."""

import pytest

import nautilus as nt
from nautilus.ir import freedoms
from nautilus.kernel import Kernel, pytorch

torch = pytest.importorskip("torch")

LAYER = """
X: float64[3, 4]
W: float64[4]
row: int64[2]
Y[r] = tanh(sum(X[row[r], k] * W[k] for k in range(4)))
best[i] = argmax(X[i, k] for k in range(4))
Z[k] = W[k] ** 3
"""


def layer(x, w, row):
    return torch.tanh(x[row] @ w), x.argmax(1), w**3


def kernel_of(text, target=None, **options):
    program = nt.parse(text)
    return nt.build(nt.default_schedule(program.outputs, target, **options), program.args, target)


@pytest.fixture
def built(monkeypatch):
    """For each gradient that is built, the names of its outputs."""
    names, gradient = [], Kernel.gradient

    def noting(kernel, wrt):
        own = gradient(kernel, wrt)
        names.append([output.name for output in own.program.outputs])
        return own

    monkeypatch.setattr(Kernel, "gradient", noting)
    return names


def operator_of(text, device):
    return kernel_of(text).torch_op(emulate=device == "cpu")


def inputs_on(device):
    torch.manual_seed(0)
    x, w = (torch.randn(shape, dtype=torch.float64, device=device) for shape in ((3, 4), (4,)))
    return x.requires_grad_(), w.requires_grad_(), torch.tensor([2, 0], device=device)


def test_first_and_second_derivatives_are_autograds(device):
    def derivatives(function):
        x, w, row = inputs_on(device)
        y, _, z = function(x, w, row)
        first = torch.autograd.grad((y * y).sum() + z.sum(), (x, w), create_graph=True)
        return first, torch.autograd.grad(sum((each**2).sum() for each in first), (x, w))

    torch.testing.assert_close(derivatives(operator_of(LAYER, device)), derivatives(layer))


def test_only_the_needed_gradients_are_built_and_only_once(device, built):
    operator = operator_of("A: float32[4]\nB: float32[4]\nproduct[i] = A[i] * B[i]", device)
    a, b = torch.arange(4.0, device=device), torch.ones(4, device=device, requires_grad=True)
    losses = [operator(a, b).sum() for _ in range(2)]
    assert built == []
    for loss in losses:
        loss.backward()
    assert built == [["d_B"]] and b.grad.tolist() == [0, 2, 4, 6]


def test_the_operator_and_its_derivative_pass_opcheck(device):
    operator, inputs = operator_of(LAYER, device), inputs_on(device)
    torch.library.opcheck(operator, inputs)
    name = next(name for name, own in pytorch._REGISTERED.items() if own is operator)
    seeds = [torch.ones(n, dtype=torch.float64, device=device, requires_grad=True) for n in (2, 4)]
    torch.library.opcheck(getattr(torch.ops.nautilus, f"{name}_derivative"), ([*inputs, *seeds], "[[0, 1]]"))


def test_one_compiled_graph_trains_at_every_size_in_16_bits(device):
    text = "T = dynamic(8, max=64)\nX: bfloat16[T]\nY: bfloat16[T]\nY[i] = X[i] * X[i]"
    operator = operator_of(text, device)
    compiled = torch.compile(lambda x: operator(x).sum(), backend="aot_eager", dynamic=True, fullgraph=True)
    for size, stance in (3, "default"), (7, "fail_on_recompile"):
        x = torch.arange(size, dtype=torch.bfloat16, device=device).requires_grad_()
        with torch.compiler.set_stance(stance):
            compiled(x).backward()
        assert torch.equal(x.grad, 2 * x)


def test_a_gradient_passes_through_float8(device):
    operator = operator_of("X: float8_e4m3fn[4]\nY: float8_e4m3fn[4]\nY[i] = X[i] * X[i]", device)
    x = torch.arange(4.0, device=device, requires_grad=True)
    operator(x.to(torch.float8_e4m3fn)).float().sum().backward()
    assert x.grad.tolist() == [0, 2, 4, 6]


def test_an_update_in_place_is_differentiated_as_one_of_pytorchs(device):
    text = "R: inout[float32[4]]\nX: float32[4]\nR[i] = R[i] ** 2 * X[i]\nY[i] = R[i] * X[i]"
    operator, x = operator_of(text, device), torch.arange(1.0, 5, device=device)
    torch.library.opcheck(operator, (torch.ones(8, device=device)[::2], x))

    def loss(update, x):
        r = x.repeat(2).sin()
        return (update(r[::2], x) * x).sum() + (r * r).sum()

    def like_pytorch(r, x):
        return r.copy_(r.clone() ** 2 * x) * x

    traced = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert torch.allclose(loss(operator, x), loss(like_pytorch, x))
    losses = loss(like_pytorch, x.requires_grad_()), loss(operator, x), traced(operator, x)
    wanted, *ours = ((each, torch.autograd.grad(each, x)) for each in losses)
    torch.testing.assert_close(ours, [wanted] * 2)


def test_kernels_that_differ_only_in_a_detach_are_two_operators():
    x = torch.arange(4.0, requires_grad=True)
    for factor, slope in ("X[i]", 2), ("detach(X[i])", 1):
        operator = operator_of(f"X: float32[4]\nD[i] = {factor}\nY[i] = D[i] * X[i]", "cpu")
        assert torch.equal(torch.autograd.grad(operator(x).sum(), x)[0], slope * x)


def test_forward_mode_is_refused_rather_than_given_zeros():
    operator = operator_of("X: float32[4]\nY[i] = X[i] ** 2", "cpu")
    with pytest.raises(nt.NautilusError, match="no forward-mode derivative"):
        torch.func.jvp(operator, (torch.ones(4),), (torch.ones(4),))


def test_only_the_emulating_operator_takes_tensors_on_the_cpu():
    with pytest.raises(nt.NautilusError, match="X is not on a GPU"):
        kernel_of("X: float32[4]\nY[i] = 2 * X[i]").torch_op()(torch.ones(4))


@pytest.mark.parametrize("tf32", [False, True])
def test_a_gradient_takes_tf32_if_its_kernel_does(tf32):
    text = "A: float32[64, 64]\nB: float32[64, 64]\nC[i, j] += A[i, k] * B[k, j]"
    gradient = kernel_of(text, target="a100", tf32=tf32).gradient(["A"])
    assert (freedoms.TF32 in gradient.lowered.module.freedoms) == tf32 and gradient.target.name == "a100"
