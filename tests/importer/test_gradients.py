"""`nt.grad` of an imported module is autograd's gradient, also where that stops."""

import pytest

import nautilus as nt
from nautilus.frontends import to_notation

torch = pytest.importorskip("torch")

from benchmarks.opinfo import assert_agree, emulated, evaluated  # noqa: E402

nn, F = torch.nn, torch.nn.functional
ZEROS_AND_TIES = torch.tensor([[0.0, 0, 0], [1.25, 1.25, -2]])


def assert_like_autograd(function, x, times=1):
    program, arrays = nt.from_torch(function, x), [x]
    result = function(x := x.clone().requires_grad_())
    for _ in range(times):
        seed = torch.arange(1.0, result.numel() + 1).cos().view(result.shape)
        program, arrays = nt.grad(program, "x"), [*arrays, seed]
        (result,) = torch.autograd.grad(result, x, seed, create_graph=True)
        assert_agree(evaluated(program, arrays)[0], result)
    return program


def straight_through(x):
    return (x + (x.round() - x).detach()) ** 3 * x.data[0]


def distilled(x):
    with torch.no_grad():
        target = (x @ x.t() @ x).softmax(1)
        with torch.enable_grad():
            tracked = x.sin()
    return tracked * target * x


def half_a_softmax(x):
    weights = (x - x.max(1, keepdim=True).values).exp()
    return weights / weights.sum(1, keepdim=True).detach()


def written_through_a_view(x):
    y = x * x
    y[0] += x[1]
    with torch.no_grad():
        scale = y.sum()
    return y * scale


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, d_y):
        return d_y * 3 * context.saved_tensors[0] ** 2


def custom(x):
    return Cube.apply(x)


def detached_in_place(x):
    y = x * x
    y.detach_()
    return y.clone().mul_(2) * x**2


@pytest.mark.parametrize(
    "function",
    [straight_through, distilled, half_a_softmax, written_through_a_view, custom, detached_in_place],
)
def test_gradients_stop_where_autograd_stops(function):
    assert_like_autograd(function, torch.tensor([[0.3, -0.8, 0.1], [1.2, 0.4, -0.6]]), times=2)


def applying(name, forward, backward):
    members = {"forward": lambda _, *x: forward(*x), "backward": lambda _, d_y: backward(d_y)}
    return type(name, (torch.autograd.Function,), {k: staticmethod(f) for k, f in members.items()}).apply


spike = applying("Spike", lambda x: (x > 0).float(), lambda d_y: d_y)
reverse = applying("Reverse", lambda x: x, lambda d_y: -d_y)
clip = applying("Clip", lambda x: x * 1, lambda d_y: d_y.clamp(-1e6, 1e6))
attach = applying("Attach", lambda y, loss: y.clone(), lambda d_y: (d_y, torch.ones_like(d_y)))


def clamped_unseen(x):
    y = x * 2
    with torch.no_grad():
        y.clamp_(-1, 1)
    return y * x


def zeroed_unseen(x):
    y = x * 2
    y.data[0].zero_()
    return y


def hooked(x):
    y = x * 2
    y.requires_grad_().register_hook(torch.neg)
    return y.sin()


hooked_layer = nn.Tanh()
hooked_layer.register_full_backward_hook(lambda _, d_x, d_y: d_y)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: spike(x * 2) * x, "Spike.backward"),
        (lambda x: reverse(x), "Reverse.backward"),
        (lambda x: clip(x).sin(), "Clip.backward"),
        (lambda x: attach(torch.ones(2, 3), x), "Attach.backward"),
        (clamped_unseen, "a write that autograd does not see"),
        (zeroed_unseen, "a write that autograd does not see"),
        (hooked, "a hook"),
        (lambda x: hooked_layer(x), "a hook"),
        (lambda x: F.embedding(torch.arange(4) % 2, x, scale_grad_by_freq=True), "scale_grad_by_freq"),
    ],
)
def test_a_gradient_that_is_no_derivative_is_refused_by_name_also_from_the_text(function, cause):
    program = nt.parse(to_notation(nt.parse(nt.from_torch(function, ZEROS_AND_TIES).text)))
    assert_agree(evaluated(program, [ZEROS_AND_TIES])[0], function(ZEROS_AND_TIES))
    with pytest.raises(nt.NautilusError, match=cause):
        nt.grad(program, "x")


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda model: model,
        lambda model: torch.export.export(model, (ZEROS_AND_TIES,)),
        lambda model: lambda input, layers=(model,): layers[0](input),  # no module of the function's
    ],
)
def test_a_hook_on_a_parameter_is_refused_until_it_is_removed(wrapped):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    with model[0].weight.register_hook(torch.neg), pytest.raises(nt.NautilusError, match="a hook"):
        nt.grad(nt.from_torch(wrapped(model), ZEROS_AND_TIES), "input")
    assert "custom_gradient" not in nt.from_torch(wrapped(model), ZEROS_AND_TIES).text


def test_a_custom_function_that_no_gradient_passes_is_no_obstacle():
    def masked(x):
        with torch.no_grad():
            scale = Cube.apply(x)
        return (spike(x.detach()) + reverse(x).detach() + scale) * x

    assert_like_autograd(masked, ZEROS_AND_TIES)


def test_a_frozen_parameter_may_be_updated_without_gradients():
    teacher = nn.Linear(3, 3).requires_grad_(False)

    def averaged(x):
        teacher.weight.data.mul_(1)
        return teacher(x)

    assert "custom_gradient" not in nt.from_torch(averaged, ZEROS_AND_TIES).text


def test_an_assignment_to_data_is_refused_unless_it_changes_nothing():
    def assigned(x):
        y = x * 2
        y.data = y.data.sign()
        return y

    def scaled(x):
        x.data *= 2

    with pytest.raises(nt.NautilusError, match=r"assignment to \.data.*y\.data = y\.data\.sign"):
        nt.from_torch(assigned, ZEROS_AND_TIES)
    assert "x: inout" in nt.from_torch(scaled, ZEROS_AND_TIES).text


def test_a_stretch_without_gradients_is_detached_once_even_if_imported_without_them():
    with torch.no_grad():
        program = nt.from_torch(distilled, ZEROS_AND_TIES)
    assert program.text.count("detach(") == 1 and "wrap_with" not in program.text


def test_a_cache_that_is_written_without_gradients_is_still_written_in_place():
    @torch.no_grad()
    def append(cache, slot, new):
        cache[slot] = new

    program = nt.from_torch(append, torch.zeros(6, 3), torch.tensor([1, 2]), ZEROS_AND_TIES)
    assert len(program.stages) == 1 and "detach" not in program.text


def test_a_padding_row_is_read_but_gets_no_gradient():
    table, ids = (
        nn.Embedding.from_pretrained(torch.randn(4, 3), False, padding_idx=2),
        torch.tensor([2, 1, 2, 3]),
    )
    program = nt.from_torch(table, ids)
    assert_agree(evaluated(program, program.arrays(ids))[0], table(ids))
    table(ids).sum().backward()
    assert_agree(evaluated(nt.grad(program), [*program.arrays(ids), torch.ones(4, 3)])[0], table.weight.grad)


def test_the_kernel_of_a_bags_gradient_finds_the_winners_that_only_its_mask_reads():
    bag = nn.EmbeddingBag(5, 2, mode="max", padding_idx=1)
    inputs = torch.tensor([1, 2, 3, 4]), torch.tensor([0, 1, 1])
    program, seed = nt.from_torch(bag, *inputs), torch.rand(3, 2)
    bag(*inputs).backward(seed)
    assert_agree(emulated(nt.grad(program), [*program.arrays(*inputs), seed])[0], bag.weight.grad)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.logsigmoid(x) + x.asinh() + x.logcumsumexp(1) + torch.special.log_ndtr(4 * x) + x.erfc(),
        lambda x: F.binary_cross_entropy_with_logits(x, torch.full_like(x, 0.3)),
        lambda x: x.norm(dim=1) + x.norm(3, dim=1) + x.std(1) + torch.cdist(x, x).sum(0),
    ],
    ids=["smooth", "logits", "roots"],
)
def test_zeros_and_ties_are_no_special_places(function):
    assert_like_autograd(function, ZEROS_AND_TIES)
