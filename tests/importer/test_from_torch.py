"""What `nt.from_torch` promises: readable text, the arrays, mutation, dynamic sizes and clear errors."""

import copy

import numpy as np
import pytest

import nautilus as nt

torch = pytest.importorskip("torch")

from benchmarks.opinfo import assert_agree, emulated, evaluated  # noqa: E402

nn, F, randn = torch.nn, torch.nn.functional, torch.randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def formulas(program):
    return [line for line in program.text.splitlines() if "] = " in line or "] += " in line]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 16)

    def forward(self, x):
        return F.gelu(self.fc(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.position = nn.Parameter(randn(32, 16))

    def forward(self, x):
        batch, length, _ = x.shape
        parts = self.qkv(self.norm(x + self.position[:length])).split(16, 2)
        heads = (part.view(batch, length, 2, 8).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).reshape(batch, length, 16)) / length


def test_a_linear_layer_with_gelu_reads_as_a_person_would_write_it():
    layer, x = Layer(), randn(2, 3, 8)
    program = nt.from_torch(layer, x)
    assert formulas(program) == [
        "fc[b, i, j] = sum(x[b, i, k] * fc_weight[j, k] for k in range(8)) + fc_bias[j]",
        "output[b, i, j] = gelu(fc[b, i, j])",
    ]
    assert [tensor.name for tensor in program.inputs] == ["x", "fc_weight", "fc_bias"]
    assert_agree(emulated(nt.parse(program.text), program.arrays(x))[0], layer(x))


def test_meta_tensors_give_the_same_text_at_any_size():
    with torch.device("meta"):
        layer, small, huge = Layer(), randn(2, 3, 8), randn(2**20, 2**10, 8)
    assert nt.from_torch(layer, small).text == nt.from_torch(Layer(), randn(2, 3, 8)).text
    assert nt.from_torch(layer, huge).outputs[0].shape == (2**20, 2**10, 16)


def test_a_reversed_running_sum_is_a_suffix():
    program = nt.from_torch(lambda x: x.flip(0).cumsum(0).flip(0), randn(9))
    assert formulas(program) == ["output[i] = sum(x[k] for k in range(i, 9))"]


def test_dynamic_dimensions_keep_their_names_and_ranges():
    block, dims = Block(), {0: torch.export.Dim("B"), 1: torch.export.Dim("T", max=31)}
    program = nt.from_torch(block, randn(2, 5, 16), dynamic_shapes=[dims])
    assert "T = dynamic(5, max=31)" in program.text and "x: float32[B, T, 16]" in program.text
    for x, run in ((randn(3, 9, 16), emulated), (randn(1, 1, 16), evaluated), (randn(1, 31, 16), evaluated)):
        assert_agree(run(program, program.arrays(x))[0], block(x))


BATCH_AND_TOKENS = [{0: torch.export.Dim("B", max=9), 1: torch.export.Dim("T", max=31)}]


@pytest.mark.parametrize(
    ("function", "lowest"),
    [
        (lambda x: x.squeeze(1).sum(1), (1, 2)),
        (lambda x: x.squeeze().sum(2), (2, 2)),
        (lambda x: x * (2 if x.shape[0] == 1 else 3), (2, 1)),
        (lambda x: x * (2 if x.shape[0] * x.shape[1] == 1 else 3), (2, 2)),
        (lambda x: x * torch.tensor(2.0 if x.shape[1] == 1 else 3.0), (1, 2)),
        (lambda x: (y := x * 2).transpose(0, 1).reshape(-1, 4).relu_().sum() + y, (2, 2)),
        (lambda x: x[:, -1].contiguous().div_(2), (2, 2)),  # at 1 it is no copy, and so the input changes
        (torch.no_grad()(lambda x: x.sin() if x.shape[1] == 1 else x.cos()), (1, 2)),
    ],
)
def test_a_size_is_at_least_2_if_the_module_does_something_else_at_1(function, lowest, capfd):
    program = nt.from_torch(function, randn(3, 5, 4), dynamic_shapes=BATCH_AND_TOKENS)
    assert ("B = dynamic(3, min=2" in program.text, "T = dynamic(5, min=2" in program.text) == tuple(
        least == 2 for least in lowest
    )
    x = randn(*lowest, 4)
    assert_agree(evaluated(program, program.arrays(x))[0], function(x))
    assert capfd.readouterr().err == ""


def test_a_size_may_be_1_though_views_are_traced_otherwise_there():
    def function(x):
        tokens = x.shape[1]
        with torch.no_grad():
            places = torch.arange(160.0).view(40, 4)[:tokens] * tokens
        last = x[:, tokens - 1 : tokens].expand(-1, tokens, -1)
        return (x + places + last).mul_(2).transpose(0, 1).contiguous().relu_()

    program, x = nt.from_torch(function, randn(3, 5, 4), dynamic_shapes=BATCH_AND_TOKENS), randn(1, 1, 4)
    assert "min=" not in program.text
    assert_agree(evaluated(program, program.arrays(x))[0], function(x))


def test_an_image_may_have_any_size():
    model = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    auto = torch.export.Dim.AUTO
    program = nt.from_torch(model, randn(2, 2, 16, 20), dynamic_shapes=[{0: auto, 2: auto, 3: auto}])
    x = randn(3, 2, 13, 27)
    assert_agree(evaluated(program, program.arrays(x))[0], model(x))


def test_a_batch_norm_in_training_updates_its_buffers():
    model, x = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3)), randn(4, 2, 7)
    program = nt.from_torch(model, x)
    assert "layer1_running_mean: inout[float32[3]]" in program.text
    assert model[1].num_batches_tracked == 0
    results = emulated(program, program.arrays(x))
    for got, wanted in zip(results, [*model.buffers(), model(x)], strict=True):
        assert_agree(got, wanted)


def append(cache, slot, new):
    cache[slot] = new
    return cache.sum(1)


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def old_values_are_read_last(a, b):
    old = a.flip(0)
    a.add_(b)
    return old * a


def assign_a_slice(a, b):
    a[1:5:2] = b[:2]
    return a


def overwrite_with_padding(a, b):
    a.copy_(F.pad(b, (0, 2)))


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (append, [randn(6, 4), torch.tensor([1, -2]), randn(2, 4)]),
        (swap, [randn(6), randn(6)]),
        (old_values_are_read_last, [randn(6), randn(6)]),
        (assign_a_slice, [randn(6), randn(6)]),
        (overwrite_with_padding, [randn(6), randn(4)]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_mutation_becomes_inout(function, inputs):
    program, after = nt.from_torch(function, *inputs), copy.deepcopy(inputs)
    returned = function(*after)
    changed = [new for old, new in zip(inputs, after, strict=True) if not torch.equal(old, new)]
    wanted = changed if returned is None else [*changed, returned]
    for got, expected in zip(emulated(program, program.arrays(*inputs)), wanted, strict=True):
        assert_agree(got, expected)


def test_an_update_by_index_touches_only_its_rows():
    program = nt.from_torch(append, randn(6, 4), torch.tensor([1, 2]), randn(2, 4))
    assert formulas(program)[0] == "cache[slot[i] + 6 if slot[i] < 0 else slot[i], j] = new[i, j]"


def test_arrays_follow_the_module_and_check_the_inputs():
    layer, x = Layer(), randn(8, 3).t()
    program = nt.from_torch(layer, x)
    layer.fc.weight = nn.Parameter(randn(16, 8))
    arrays = program.arrays(x)
    assert arrays[1].data_ptr() == layer.fc.weight.data_ptr()
    assert all(array.is_contiguous() and not array.requires_grad for array in arrays)
    with pytest.raises(nt.NautilusError, match="do not fit"):
        program.arrays(x, x)
    with pytest.raises(nt.NautilusError, match="n is 3, but was 2 in the example"):
        nt.from_torch(lambda x, n: x * n, x, 2).arrays(x, 3)
    with pytest.raises(nt.NautilusError, match="must be contiguous"):
        nt.from_torch(lambda x: x.mul_(2), x).arrays(x)


def test_inputs_may_be_nested_repeated_returned_or_captured():
    table, x, y = randn(4), randn(4), randn(4)

    def function(pair, more):
        return pair[0] - pair[1] * table, more["x"], more["x"].clone()

    program = nt.from_torch(function, (x, x), {"x": x})
    assert [tensor.name for tensor in program.inputs[:3]] == ["pair_0", "pair_1", "more_x"]
    inputs = (x, y), {"x": y}
    for got, wanted in zip(evaluated(program, program.arrays(*inputs)), function(*inputs), strict=True):
        assert_agree(got, wanted)


def test_inputs_may_be_keywords_in_any_order_and_outputs_have_their_keys():
    def function(batch, mask=None, *, scale, shift):
        return {"scaled": (batch["b"] - batch["a"]) * scale, "none": None, "moved": [mask - shift]}

    a, b, c, d = randn(4, 3)
    program = nt.from_torch(function, {"b": a, "a": a}, shift=a, scale=2, mask=a)
    assert [x.name for x in program.args] == ["batch_b", "batch_a", "mask", "shift", "scaled", "moved_0"]
    scaled, moved = evaluated(program, program.arrays({"a": a, "b": b}, c, scale=2, shift=d))
    assert_agree(scaled, (b - a) * 2)
    assert_agree(moved, c - d)
    with pytest.raises(nt.NautilusError, match=r"batch\.b is absent, but was a tensor"):
        program.arrays({"a": a}, c, scale=2, shift=d)


def test_a_built_in_function_is_imported():
    program = nt.from_torch(torch.add, randn(3), randn(3), alpha=2)
    assert formulas(program) == ["output[i] = input_0[i] + 2 * input_1[i]"]


def test_statistics_have_no_axis_of_1():
    program = nt.from_torch(lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt(), randn(2, 8))
    assert program.text.split("\n\n")[1].splitlines()[:2] == [
        "mean[i] = sum(x[i, j] ** 2 for j in range(8)) / 8",
        "rsqrt[i] = rsqrt(mean[i])",
    ]


def test_places_may_be_computed_from_a_dynamic_size():
    def function(x):
        at = torch.arange(n := x.shape[0])
        return x.roll(-3, 0), x.roll(2), x[at * at % n], x[(at * 5).fmod(n)]

    program = nt.from_torch(function, randn(8, 2), dynamic_shapes=[{0: torch.export.Dim("T", max=99)}])
    for x in randn(2, 2), randn(13, 2):
        for got, wanted in zip(evaluated(program, program.arrays(x)), function(x), strict=True):
            assert_agree(got, wanted)


def test_a_function_keeps_the_names_of_the_modules_that_it_calls():
    layer, x = Layer(), randn(3, 8)
    for function, name in ((lambda x: layer(x) * 2, "layer_fc_weight"), (layer.forward, "module_fc_weight")):
        program = nt.from_torch(function, x)
        assert program.inputs[1].name == name
        assert_agree(evaluated(program, program.arrays(x))[0], function(x))


def test_names_stay_text():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({"a-b #c": nn.Linear(3, 3), "a_b__c": nn.Linear(3, 3)})
            self.inf, self.i, self.outputs = (nn.Parameter(randn(())) for _ in range(3))

        def forward(self, float32):
            mixed = sum(layer(float32) for layer in self.layers.values()) * self.inf + self.i - self.outputs
            return mixed.masked_fill(float32 > 0, -torch.inf)

    model, x = Odd(), randn(2, 3)
    program = nt.from_torch(model, x)
    assert_agree(evaluated(program, program.arrays(x))[0], model(x))


def test_dropout_draws_from_a_seed():
    x = torch.ones(4000)
    program = nt.from_torch(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)), x)
    (first, second), (again, _) = (evaluated(program, program.arrays(x)) for _ in range(2))
    assert np.unique(first) == pytest.approx([0, 4 / 3]) and np.mean(first == 0) == pytest.approx(
        0.25, abs=0.03
    )
    assert (first != second).any() and (first != again).any()


def test_normal_numbers_are_drawn_from_the_seed_too():
    program = nt.from_torch(lambda x: (torch.randn_like(x), torch.randn(4000)), x := torch.ones(4000))
    drawn = np.array(evaluated(program, [x, torch.tensor(7)]))
    np.testing.assert_allclose(drawn @ drawn.T / 4000, np.eye(2), atol=0.08)
    assert np.mean(abs(drawn) < 1) == pytest.approx(0.683, abs=0.02) and abs(drawn.mean()) < 0.05


def test_a_module_may_have_been_compiled_or_exported():
    layer, x = nn.Linear(3, 2), randn(4, 3)
    for form in torch.compile(layer, backend="eager"), torch.export.export(layer, (x,)):
        program = nt.from_torch(form, x)
        assert [tensor.name for tensor in program.inputs] == ["input", "weight", "bias"]
        assert_agree(evaluated(program, program.arrays(x))[0], layer(x))


def helper(x):
    return torch.lgamma(x + 1)


def test_a_lacking_operator_is_named_with_the_users_line():
    class Model(nn.Module):
        def forward(self, x):
            return helper(x) * 2

    for subject in helper, Model():
        with pytest.raises(nt.NautilusError) as caught:
            nt.from_torch(subject, randn(3))
        assert "aten.lgamma" in caught.value.cause and "return torch.lgamma(x + 1)" in caught.value.cause
        assert f"{__file__}, line {helper.__code__.co_firstlineno + 1}" in caught.value.cause


@pytest.mark.parametrize(
    ("subject", "inputs", "message"),
    [
        (Layer, [randn(8)], "not a class"),
        (Layer(), [], "do not fit"),
        (Layer(), [randn(7)], r"torch.export failed .* F.gelu\(self.fc\(x\)\)"),
        (lambda x: x if x.sum() > 0 else -x, [randn(3)], "depends on data.*torch.where"),
        (lambda x: x[x > 0], [randn(3)], "depends on data"),
        (lambda x: x * x[0].item(), [randn(3)], "depends on data"),
        (lambda x: x.view(torch.int32), [randn(3)], "bits of one type"),
        (lambda x: x + 1, [randn(3, dtype=torch.complex64)], "no type complex64"),
        (lambda x: x, [randn(3, dtype=torch.complex64)], "complex64"),
        (lambda x: 3, [randn(3)], "computes nothing"),
    ],
)
def test_bad_input_gets_a_clear_error(subject, inputs, message):
    with pytest.raises(nt.NautilusError, match=message):
        nt.from_torch(subject, *inputs)
