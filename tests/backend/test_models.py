"""Whole networks under the backend, against eager PyTorch."""

import copy

import pytest

torch = pytest.importorskip("torch")

from nautilus import backend  # noqa: E402
from tests.backend.compiling import compiled, left  # noqa: E402

nn, F = torch.nn, torch.nn.functional


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        first, second = (nn.Conv2d(width, width, size, padding="same", bias=False) for size in (3, 1))
        self.path = nn.Sequential(first, nn.BatchNorm2d(width), nn.ReLU(inplace=True), second)

    def forward(self, x):
        return F.relu(self.path(x) + x)


def residual(device):
    stem = nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*stem, Block(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))
    images = torch.randn(3, 3, 12, 12).to(device, memory_format=torch.channels_last)
    model = model.to(device, memory_format=torch.channels_last)
    return model, lambda model: model(images), torch.tensor([1, 4, 0], device=device)


def transformer(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 6, "vocab_size": 11}
    rest = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(**sizes, **rest, initializer_range=0.3)
    tokens, labels = torch.randint(11, (2, 2, 6), device=device)
    model = transformers.GPT2LMHeadModel(config).to(device)
    return model, lambda model: model(tokens).logits.flatten(0, 1), labels.flatten()


@pytest.fixture(autouse=True)
def no_tf32(fresh_start):
    torch.backends.cudnn.conv.fp32_precision = "ieee"


@pytest.mark.parametrize("make", [residual, pytest.param(transformer, marks=pytest.mark.long)])
def test_inference(make, device):
    model, logits, _ = make(device)
    with torch.no_grad():
        logits(model)  # so that a batch norm has statistics
        torch.testing.assert_close(compiled(logits)(model.eval()), logits(model), rtol=1e-4, atol=1e-5)
    assert not left() and backend.report().kernels


def test_a_channels_last_model_is_so_within_its_kernel():
    with torch._subclasses.FakeTensorMode():
        image, taps = (torch.empty(shape).permute(0, 3, 1, 2) for shape in ((2, 5, 5, 3), (3, 1, 1, 3)))
        compiled(lambda x, w: F.conv2d(F.conv2d(x, w).relu(), w, padding=1))(image, taps)
    text = backend.report().kernels[0].text
    assert "[2, 7, 7, 3]" in text and "[2, 3, " not in text


@pytest.mark.long
@pytest.mark.parametrize("make", [residual, transformer])
def test_training(make, device):
    model, logits, labels = make(device)

    def loss_of(model):
        return F.cross_entropy(logits(model), labels)

    def train(model, loss_of):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(loss_of(model))
            losses[-1].backward()
            optimizer.step()
        return losses, model.state_dict(), [x.grad for x in model.parameters()]

    ours, eager = train(copy.deepcopy(model), compiled(loss_of)), train(model, loss_of)
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-5, check_stride=True)
    assert not left() and len(backend.report()) == 2 and ours[0][-1] < ours[0][0]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 16), nn.Linear(16, 4)

    def forward(self, x):
        return x + self.down(F.relu(self.up(x)))


def test_a_deep_network_is_cut_between_its_layers_which_share_one_kernel(device):
    model, x = nn.Sequential(*(Layer() for _ in range(5))).to(device), torch.randn(3, 4, device=device)
    with torch.no_grad():
        torch.testing.assert_close(compiled(model)(x), model(x))
    (kernel,) = backend.report().kernels
    assert kernel.calls == 5


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_recurrent_cell_trains_with_nothing_left(kind):
    cell, x = kind(5, 6).cuda(), torch.randn(3, 5, device="cuda")

    def loss(x):
        return cell(x, cell(x))[0].sum()

    ours, eager = (torch.autograd.grad(each(x), list(cell.parameters())) for each in (compiled(loss), loss))
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-5)
    assert not left()
