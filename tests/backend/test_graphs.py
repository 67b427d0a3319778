"""Small functions under the backend, against eager PyTorch."""

import pytest

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from nautilus import backend  # noqa: E402
from nautilus.backend.excerpts import Excerpt, excerpts  # noqa: E402
from nautilus.backend.partition import partition  # noqa: E402
from nautilus.backend.symbols import Symbols  # noqa: E402
from nautilus.errors import ArgumentError  # noqa: E402
from tests.backend.compiling import assert_agrees, compiled, left  # noqa: E402

F = torch.nn.functional


@pytest.fixture
def randn(device):
    return lambda *shape, **more: torch.randn(shape, device=device, **more)


@torch.library.custom_op("nautilus_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor, lies: bool = False) -> torch.Tensor:
    return x[1:] * 2 if lies else x * 2


doubled.register_fake(lambda x, lies=False: torch.empty_like(x))


def test_what_has_no_formula_stays_with_pytorch_and_the_report_says_where(randn):
    def function(x, y):
        return doubled(x.sin()) + x.cos() + doubled(y)

    assert_agrees(function, randn(5), randn(5), leaves=["nautilus_tests.doubled.default"] * 2)
    (graph,) = backend.report()
    assert (graph.taken, sum(kernel.calls for kernel in graph.kernels)) == (4, 2)
    line = function.__code__.co_firstlineno + 1
    assert repr(backend.report()).splitlines()[1:] == [
        "  Left to PyTorch: There is no formula for it.",
        f"    nautilus_tests.doubled.default at {__file__}:{line}, 2 times",
    ]


def test_a_tensor_that_is_not_as_it_was_traced_reaches_no_kernel(randn):
    with pytest.raises(ArgumentError, match=r"traced as torch.float32\[5\] is torch.float32\[4\]"):
        compiled(lambda x: doubled(x, lies=True) + 1)(randn(5))


def test_the_cpu_stays_with_pytorch_unless_asked():
    function, x = compiled(lambda x: x.sin() + 1, emulate=False), torch.randn(4)
    with pytest.warns(UserWarning, match="on the CPU"):
        assert torch.equal(function(x), x.sin() + 1)
    assert left() == ["sin", "add"] and not backend.report().kernels
    assert '"emulate": True' in repr(backend.report())


def test_inputs_of_any_strides_and_outputs_of_the_promised_ones(randn):
    def function(image, turned, gaps, spread, shifted):
        return image.relu(), turned * 2, gaps + spread + shifted, (turned + 1).T[1:]

    image = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    inputs = image, randn(4, 6).T, randn(3, 8)[:, ::2], randn(4).expand(3, 4), randn(13)[1:].view(3, 4)
    assert_agrees(function, *inputs)
    (kernel,) = backend.report().kernels
    assert "float32[2, 4, 5, 3]" in kernel.text and "[2, 3, 4, 5]" not in kernel.text, "no copy comes first"


def test_outputs_alias_what_they_do_in_eager_and_nothing_else(randn):
    def function(x):
        y = x + 1
        return x[1], y, y[1], y.clone(), x.clone(), torch.zeros_like(x)

    of_x, y, of_y, *copies = assert_agrees(function, x := randn(3, 4))
    assert (of_x.data_ptr(), of_y.data_ptr()) == (x[1].data_ptr(), y[1].data_ptr())
    assert len({each.data_ptr() for each in (x, y, *copies)}) == 5


def test_an_output_may_be_changed_before_the_backward_pass(randn):
    x = randn(4, 6).T.requires_grad_()
    compiled(lambda x: x * 3)(x).mul_(2).sum().backward()
    assert (x.grad == 6).all()


@pytest.mark.parametrize("step", [1, 2])
def test_inputs_change_as_in_eager(randn, device, step):
    def function(cache, at, row, count):
        before = cache.sum()
        cache[at] = row
        count += 1
        return before, cache.sum(), cache[1]

    start = randn(6, 4 * step), torch.tensor([4], device=device), randn(1, 4), torch.tensor(0, device=device)
    outcomes = []
    for each in function, compiled(function):
        whole, *rest = (x.clone() for x in start)
        outcomes.append((each(whole[:, ::step], *rest), whole, rest, whole._version > 0))
    torch.testing.assert_close(*outcomes)
    assert left() == ["aten.copy_.default"] * (step - 1)
    assert ("inout[float32[6, 4]]" in backend.report().kernels[0].text) == (step == 1)


def test_a_row_of_a_cache_is_written_in_place_at_any_position(randn):
    def function(cache, row, position):
        cache[:, position] = row
        return cache[:, : position + 1].sum(1)

    ours, caches = compiled(function, dynamic=True), [randn(2, 8, 4)]
    caches.append(caches[0].clone())
    for position in 3, 5:
        row = randn(2, 4)
        torch.testing.assert_close(ours(caches[0], row, position), function(caches[1], row, position))
    assert torch.equal(*caches) and not left()


def test_an_input_is_not_overwritten_while_its_old_values_are_needed(randn):
    def function(a, b, c):
        old = a.clone()
        a.copy_(b + 1)
        b.copy_(old)
        c.mul_(2)
        return doubled(a) + old + doubled(c), c + 0

    start, outcomes = (randn(4), randn(4), randn(5)), []
    for each in function, compiled(function):
        a, b, c = (x.clone() for x in start)
        outcomes.append((each(a, b, c[1:]), a, b, c))
    torch.testing.assert_close(*outcomes)


def test_random_numbers_are_eagers(randn):
    def function(x):
        return F.dropout(x * torch.rand_like(x), 0.5) + torch.randn(x.shape, device=x.device)

    x, outcomes = randn(64).requires_grad_(), []
    for each in function, compiled(function):
        torch.manual_seed(1)
        results = each(x), each(x)
        outcomes.append((results, torch.autograd.grad(results[0].sum(), x)))
    torch.testing.assert_close(*outcomes)
    assert len(left()) == 3 and backend.report().kernels


def test_one_graph_serves_every_size(randn):
    def function(x, weight):
        y = (x.transpose(0, 1) @ weight).softmax(0) / x.shape[0]
        return y.flatten(0, 1), torch.arange(x.shape[1], device=x.device), x.shape[0] + 1

    ours, weight = compiled(function), randn(4, 2, requires_grad=True)
    for shape in (3, 5), (7, 2), (2, 9):
        torch._dynamo.mark_dynamic(x := randn(*shape, 4), [0, 1])
        outcomes = [each(x, weight) for each in (ours, function)]
        torch.testing.assert_close(*outcomes, check_stride=True)
        torch.testing.assert_close(*(torch.autograd.grad(own[0].square().sum(), weight) for own in outcomes))
    assert [graph.title.split()[-1] for graph in backend.report()] == ["forward", "backward"] and not left()


def test_fake_tensors_have_their_kernels_built_and_not_run():
    def function(x, ids):
        return F.scaled_dot_product_attention(*[x[ids].transpose(1, 2)] * 3).mean(2)

    with torch._subclasses.FakeTensorMode():
        y = compiled(function, dynamic=True)(torch.empty(9, 2, 8), torch.zeros(3, 5, dtype=torch.int64))
    assert y.shape == (3, 2, 8) and "dynamic" in backend.report().kernels[0].text and not left()


def test_numbers_that_change_from_call_to_call(randn):
    def function(x, scale, count):
        return x * scale + count

    ours, x = compiled(function, dynamic=True), randn(5)
    for scale, count in (0.5, 3), (1.5, 7), (2.5, 0):
        torch.testing.assert_close(ours(x, scale, count), function(x, scale, count))
    assert not left()
    torch.testing.assert_close(ours(x, 0.5, -3), function(x, 0.5, -3))
    assert "negative number" in backend.report().left[0].reason


def test_inputs_that_come_to_share_memory_change_as_in_eager(randn):
    def function(a, b):
        return a.add_(1) * b

    ours, x = compiled(function), randn(9)
    ours(randn(8), randn(8))
    y = x.clone()
    with pytest.warns(UserWarning, match="share memory"):
        torch.testing.assert_close((ours(x[:8], x[1:]), x), (function(y[:8], y[1:]), y))


@pytest.mark.parametrize(
    ("name", "middle"),
    [("flash", ()), ("efficient", (None, True)), ("cudnn", (None, True))],
)
def test_the_random_state_of_attention_without_dropout_is_in_no_kernel(name, middle):
    def function(q):
        results = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention")(q, q, q, *middle)
        return [x for x in results if isinstance(x, torch.Tensor)]

    graph = make_fx(function, tracing_mode="fake")(torch.empty(1, 2, 32, 16, dtype=torch.half, device="meta"))
    symbols = Symbols(graph.graph)
    parts = partition(graph.graph, symbols, False, {"product": False})
    (excerpt,) = (step for step in excerpts(graph.graph, symbols.sizes, parts) if isinstance(step, Excerpt))
    assert not parts.reasons and [node.args[1] for node in excerpt.outputs] == [0, 1]


def test_attention_of_dynamic_sizes_keeps_the_width_of_its_heads_fixed(randn):
    ours = compiled(F.scaled_dot_product_attention, dynamic=True)
    for batch, length in (2, 5), (4, 19):
        inputs = [randn(batch, 3, length, 8) for _ in range(3)]
        torch.testing.assert_close(ours(*inputs), F.scaled_dot_product_attention(*inputs))
    (kernel,) = backend.report().kernels
    assert kernel.text.count("dynamic(") == 3 and kernel.launches == 1


def test_a_size_past_a_kernels_range_compiles_again(randn):
    ours, x = compiled(lambda x: x + 1, dynamic=True), randn(2**18)
    ours(x[:2].clone())
    assert torch.equal(ours(x), x + 1)
    assert len(backend.report().kernels) == 2


def test_sizes_from_data_stay_with_pytorch(randn):
    def function(x):
        return (x[x.sin() > 0] * 2).sum() + x

    x = randn(9)
    torch.testing.assert_close(compiled(function)(x), function(x))
    assert "depends on data" in repr(backend.report()) and len(backend.report().kernels) == 2


def test_autocast(randn, device):
    layer, x = torch.nn.Linear(16, 8, device=device), randn(8, 16)
    with torch.autocast(device, torch.bfloat16):
        outputs = [each(x) for each in (compiled(layer), layer)]
    torch.testing.assert_close(*outputs, rtol=0.02, atol=0.01)
    gradients = (torch.autograd.grad(y.float().square().sum(), layer.weight) for y in outputs)
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0.1)
    assert outputs[0].dtype == torch.bfloat16 and not left()


def test_cross_entropy_saves_the_narrow_logits_and_no_probabilities(randn, device):
    def loss(logits):
        return torch.nn.functional.cross_entropy(logits.float(), labels)

    logits, labels = randn(6, 37).bfloat16().requires_grad_(), torch.arange(6, device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours = compiled(loss)(logits)
    torch.testing.assert_close(*(torch.autograd.grad(y, logits) for y in (ours, loss(logits))))
    assert {x.dtype for x in saved if x.shape == logits.shape} == {torch.bfloat16} and not left()


def test_attention_under_autocast_takes_the_tensor_cores_both_ways(randn, device):
    def function(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            return q + F.scaled_dot_product_attention(q, k, v, is_causal=True)

    q, k, v = (randn(1, 1, 32, 16).bfloat16() for _ in range(3))
    q, v = q.float(), v.requires_grad_()
    outputs = [each(q, k, v) for each in (compiled(function), function)]
    torch.testing.assert_close(*outputs, rtol=0.02, atol=0.02)
    torch.testing.assert_close(*(torch.autograd.grad(y, v, q) for y in outputs), rtol=0.02, atol=0.02)
    forward, backward = backend.report().kernels
    assert (forward.schedule.count("tensorize"), backward.schedule.count("tensorize")) == (2, 2)


def test_each_tf32_flag_holds_for_its_own_operators_whenever_it_is_set():
    def function(image, taps, weight):
        return F.conv2d(image, taps).flatten(1) @ weight

    ours = compiled(function)
    inputs = [torch.empty(shape, device="meta") for shape in ((2, 4, 1, 1), (3, 4, 1, 1), (3, 2))]
    for convolutions, products, kernels in ("tf32", "ieee", [True, False]), ("ieee", "ieee", [False]):
        torch.backends.cudnn.conv.fp32_precision = convolutions
        torch.backends.cuda.matmul.fp32_precision = products
        ours(*inputs)
        assert [kernel.tf32 for kernel in backend.report(clear=True).kernels] == kernels


def test_tf32_rounds_a_product_only_if_pytorch_would(randn):
    def function(a, b):
        return a @ b, (a[:, :, None] * (b + 1)).sum(1)

    torch.backends.cuda.matmul.allow_tf32 = True
    inputs = randn(32, 32), randn(32, 32)
    pairs = zip(compiled(function)(*inputs), function(*(x.double() for x in inputs)), strict=True)
    product, spelled_out = ((ours - exact).abs().max() for ours, exact in pairs)
    assert spelled_out < 1e-4 < product < 0.1


def test_a_kernel_that_cannot_be_built_costs_only_its_own_operators(randn, monkeypatch):
    from nautilus.backend import building

    schedule = building._schedule
    monkeypatch.setattr(
        building, "_schedule", lambda order: 1 / 0 if "cos" in order.text else schedule(order)
    )
    with pytest.warns(UserWarning, match="a fault in Nautilus: ZeroDivisionError"):
        leaves = ["nautilus_tests.doubled.default", "aten.cos.default"]
        assert_agrees(lambda x: doubled(x.sin()).T.cos(), randn(2, 3), leaves=leaves)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"options": {"trails": 3}}, "no option 'trails'"),
        ({"options": {"trials": -1}}, "whole number"),
        ({"options": {"trials": True}}, "whole number"),
        ({"options": {"emulate": "no"}}, "True or False"),
        ({"options": {"target": "h1000"}}, "h1000"),
        ({"options": {"target": 5}}, "5"),
        ({"mode": "fast"}, "no mode 'fast'"),
    ],
)
def test_a_bad_option_is_named(given, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        backend.compile_graph(None, [], **given)
