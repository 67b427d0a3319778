"""Fused attention is about as accurate as PyTorch's, and masked rows are what the formulas say."""

import numpy as np
import pytest

import nautilus as nt
from nautilus import frontends
from nautilus.ir import dtypes
from tests.kernels import H100

pytestmark = pytest.mark.gpu
SAMPLES = {sample.name: sample.text for sample in frontends.samples()}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def attend(text, inputs, disable=(), **sizes):
    program = nt.parse(text, **sizes)
    return nt.build(nt.default_schedule(program.outputs, disable=disable), program.args)(*inputs)


@pytest.mark.parametrize("level", [0, 10_000, -10_000])
@pytest.mark.parametrize(
    ("sample", "sizes", "disable"),
    [
        ("attention", {"L": 1024}, ()),
        ("attention", {"L": 1024}, ("wgmma", "tma")),
        ("attention", {"L": 1}, ()),
        ("attention_causal", {}, ()),
    ],
)
def test_error_is_at_most_twice_pytorchs(torch, sample, sizes, disable, level):
    torch.manual_seed(0)
    lengths = sizes.get("L", 2048), 2048, 2048
    q, k, v = (torch.randn(2, 8, length, 128, device="cuda", dtype=torch.bfloat16) for length in lengths)
    q[..., 0], k[..., 0] = level * 128**0.5 / 320, 320  # adds `level` to every score
    fused = torch.nn.functional.scaled_dot_product_attention
    causal = sample == "attention_causal"
    exact = fused(q.double(), k.double(), v.double(), is_causal=causal)
    ours = attend(SAMPLES[sample], (q, k, v), disable, B=2, H=8, T=2048, **sizes)
    our_error, their_error = ((x.double() - exact).norm() for x in (ours, fused(q, k, v, is_causal=causal)))
    print(f"error ratio {our_error / their_error:.2f}")
    assert our_error <= 2 * their_error


def test_masked_tile_and_masked_row(torch):
    zeros = torch.zeros(1, 1, 128, 128, device="cuda", dtype=torch.bfloat16)
    values = zeros + torch.arange(128, device="cuda", dtype=torch.bfloat16)[:, None]
    text = SAMPLES["attention_causal"]
    windowed = attend(text, (zeros, zeros, values), B=1, H=1, T=128, WINDOW=4)
    assert (windowed[0, 0, 127] == 125.5).all()
    earlier_only = attend(
        text.replace("0 <= i - j < WINDOW", "j < i"), (zeros, zeros, values), B=1, H=1, T=128
    )
    assert earlier_only[0, 0, 0].isnan().all()
    assert (earlier_only[0, 0, 3] == 1).all()


SCORES = """
s.cache_operands("S", ["i", "k"], "shared", dtype="{dtype}")
s.cache_operands("S", ["j", "k"], "shared", dtype="{dtype}")
s.cache_write("S", "local")
s["S"].split("i", factor=64, names=["i_block", "i_tile"])
s["S"].bind("i_block", "blockIdx.x")
s["S_local"].compute_at("S", "i_block")
s["S_local"].split("k", factor={depth}, names=["k_tile", "k_inner"])
s["S_local"].reorder("k_tile", "k_inner", "i", "j")
s["A_shared"].compute_at("S_local", "k_tile")
s["A_shared"].swizzle()
s["B_shared"].compute_at("S_local", "k_tile")
s["B_shared"].swizzle()
s["S_local"].tensorize("k_inner", "{instruction}", [4, 1])
s["S"].cooperate("i_tile")
"""


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_scores_have_the_same_bits_by_either_instruction_and_either_way_round(dtype):
    """One pass subtracts another's maximum from the scores that it has computed for itself."""
    if nt.target.cuda().arch != H100.arch:
        pytest.skip("needs wgmma")
    program = nt.parse(f"A: {dtype}[128, 256]\nB: {dtype}[128, 256]\nS[i, j] += A[i, k] * B[j, k]")
    random, found = np.random.default_rng(0), set()
    spread = 2.0 ** (random.uniform(-1, 1, (2, 128, 256)) * np.arange(128)[:, None] / 10)
    a, b = (random.normal(size=spread.shape) * spread).astype(dtypes.to_numpy(dtype))
    for instruction, depth in ("mma", 32), ("wgmma", 256):
        steps = SCORES.format(dtype=dtype, depth=depth, instruction=instruction)
        kernel = nt.build(nt.Schedule.from_python(program.outputs, steps), program.args)
        found |= {kernel(a, b).tobytes(), kernel(b, a).T.tobytes()}
    assert len(found) == 1
