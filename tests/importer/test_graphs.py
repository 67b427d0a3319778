"""The graphs that torch.compile hands over."""

import math

import pytest

import nautilus as nt

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from benchmarks.opinfo import assert_agree, evaluated, gradient_of, translated  # noqa: E402
from nautilus.frontends.torch import decompositions, refusal  # noqa: E402
from nautilus.frontends.torch.fused import IN_STEPS  # noqa: E402

F, randn = torch.nn.functional, torch.randn


class InSteps(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        steps = IN_STEPS.get(function.overloadpacket.__name__)
        self.count += bool(steps)
        return (steps or function)(*args, **(kwargs or {}))


def graph_of(function, *inputs):
    return make_fx(function, decompositions(), tracing_mode="fake")(*inputs)


def attention(q, k, v):
    return [F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)]


def convolution(x, weight, bias):
    y = F.batch_norm(F.conv2d(x, weight, None, 2, 1, groups=2), None, None, bias, bias, training=True)
    return [F.avg_pool2d(F.max_pool2d(y, 3, 2, 1), 3, 1, 1) + F.conv2d(x, weight, bias, 4, 1, groups=2)]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (attention, [(2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8)]),
        (convolution, [(2, 4, 9, 9), (6, 2, 3, 3), (6,)]),
        (lambda v, g: [torch._weight_norm(v, g, 0)], [(3, 2, 4), (3, 1, 1)]),
    ],
)
def test_gradients_agree_with_autograd(function, shapes):
    torch.manual_seed(0)
    inputs = [randn(shape, requires_grad=True) for shape in shapes]
    ours = gradient_of(translated(function, evaluated))(*inputs)
    for got, wanted in zip(ours, gradient_of(function)(*inputs), strict=True):
        assert_agree(got.numpy(), wanted)


def test_only_what_has_no_formula_is_refused():
    graph = graph_of(lambda x: (x.lgamma().relu(), torch.rand_like(x), x.sort()[1]), randn(100))
    causes = {str(node.target): refusal(node) for node in graph.graph.nodes}
    assert causes["aten.relu.default"] is None
    assert "no formula" in causes["aten.lgamma.default"] and "random" in causes["aten.rand_like.default"]
    assert "quadratic work" in causes["aten.sort.default"]


def test_the_lstm_cell_of_a_gpu_is_decomposed_into_the_same_function():
    aten, cell = torch.ops.aten, torch.nn.LSTMCell(3, 4)
    forward, backward = (
        decompositions()[x.default]
        for x in (aten._thnn_fused_lstm_cell, aten._thnn_fused_lstm_cell_backward_impl)
    )
    x, (h, c, d_h, d_c) = randn(2, 3), randn(4, 2, 4)
    wanted = cell(x, (h, c.requires_grad_()))
    *states, gates = forward(x @ cell.weight_ih.t(), h @ cell.weight_hh.t(), c, cell.bias_ih, cell.bias_hh)
    torch.testing.assert_close(states, wanted)
    d_gates, *others = backward(d_h, d_c, c, states[1], gates, True)
    by_autograd = torch.autograd.grad(wanted, (cell.weight_ih, c, cell.bias_hh), (d_h, d_c))
    torch.testing.assert_close((d_gates.t() @ x, *others), by_autograd)


def test_the_gru_cell_of_a_gpu_is_decomposed_into_the_same_function():
    aten, cell = torch.ops.aten, torch.nn.GRUCell(3, 4)
    forward, backward = (
        decompositions()[x.default] for x in (aten._thnn_fused_gru_cell, aten._thnn_fused_gru_cell_backward)
    )
    x, (h, d_h) = randn(2, 3), randn(2, 2, 4)
    wanted = cell(x, h.requires_grad_())
    state, saved = forward(x @ cell.weight_ih.t(), h @ cell.weight_hh.t(), h, cell.bias_ih, cell.bias_hh)
    torch.testing.assert_close(state, wanted)
    of_input, of_hidden, direct, *of_biases = backward(d_h, saved, True)
    by_autograd = torch.autograd.grad(wanted, (cell.weight_ih, h, cell.bias_ih, cell.bias_hh), d_h)
    torch.testing.assert_close(
        (of_input.t() @ x, direct + of_hidden @ cell.weight_hh, *of_biases), by_autograd
    )


@pytest.mark.parametrize("norms_first", [False, True])
@torch.no_grad()
def test_the_fast_paths_of_a_transformer_are_decomposed(norms_first):
    activation = "gelu" if norms_first else "relu"
    layer = torch.nn.TransformerEncoderLayer(
        8, 2, 12, 0.0, activation, batch_first=True, norm_first=norms_first
    )
    for parameter in layer.eval().parameters():
        parameter.uniform_(-1, 1)
    x, padding, future = randn(3, 3, 8), torch.eye(3).bool(), torch.ones(3, 3).triu(1).bool()

    def function():
        attended = layer.self_attn(x, x, x, padding, average_attn_weights=norms_first)
        return layer(x), layer(x, future), layer(x, src_key_padding_mask=padding), attended

    with InSteps() as mode:
        ours = function()
    assert mode.count == 4
    torch.testing.assert_close(ours, function())


def test_a_size_may_be_rounded_up():
    def function(x):
        return F.pad(x, (0, math.ceil(x.shape[0] / 4) * 4 - x.shape[0]), value=7)

    program, x = nt.from_torch(function, randn(6), dynamic_shapes=[[torch.export.Dim.AUTO]]), randn(9)
    assert_agree(evaluated(program, [x])[0], function(x))
