"""Convolutions with their channels first read a box with its halo, and keep what follows on the chip."""

import math

import numpy as np
import pytest

import nautilus as nt
from nautilus.auto import Options, Space
from nautilus.auto.rules.convolutions import ConvolutionRule
from nautilus.errors import ScheduleError
from nautilus.graph import images
from nautilus.ir import instructions, thread
from tests.long import LONG, SCALE

H100, A100 = nt.target.cuda("h100"), nt.target.cuda("a100")
BIAS = "Y[n, f, y, x] = C[n, f, y, x] + b[f]"
MISH = "Y[n, f, y, x] = C[n, f, y, x] * tanh(softplus(C[n, f, y, x]))"
POOL = """Q: float32[N, F, H // 2, W // 2]
Q[n, f, y, x] = max(C[n, f, 2 * y + i, 2 * x + j] + b[f] for i in range(2) for j in range(2))"""
SOFTMAX = """top[n, y, x] = max(C[n, f, y, x] for f in range(F))
total[n, y, x] += exp(C[n, f, y, x] - top[n, y, x])
Y[n, f, y, x] = exp(C[n, f, y, x] - top[n, y, x]) / total[n, y, x]"""


def convolution(dtype, c, f, h, w, after=BIAS, k=3, pad=0, stride=1, n="2"):
    height, width = ((extent + 2 * pad - k) // stride + 1 for extent in (h, w))
    return f"""N = {n}
F, H, W = {f}, {height}, {width}
X: {dtype}[N, {c}, {h}, {w}]
G: {dtype}[F, {c}, {k}, {k}]
b: {dtype}[F]
P: {dtype}[N, {c}, {h + 2 * pad}, {w + 2 * pad}]
C: {dtype}[N, F, H, W]
P[n, c, y, x] = X[n, c, y - {pad}, x - {pad}] if {pad} <= y < {h + pad} and {pad} <= x < {w + pad} else 0
C[n, f, y, x] += P[n, c, y * {stride} + r, x * {stride} + s] * G[f, c, r, s]
{after}"""


def transposed(dtype, c, f, h, w, after=BIAS, k=3, stride=2, dilation=1):
    height, width = ((extent - 1) * stride - 1 + dilation * (k - 1) for extent in (h, w))
    down, across = f"y + 1 - {dilation} * r", f"x + 1 - {dilation} * s"
    taken = [f"0 <= {at} < {n * stride} and ({at}) % {stride} == 0" for at, n in ((down, h), (across, w))]
    term = f"X[n, c, ({down}) // {stride}, ({across}) // {stride}] * G[c, f, r, s]"
    terms = f"for c in range({c}) for r in range({k}) for s in range({k}) if {' and '.join(taken)}"
    return f"""N, F, H, W = 2, {f}, {height}, {width}
X: {dtype}[N, {c}, {h}, {w}]
G: {dtype}[{c}, F, {k}, {k}]
b: {dtype}[F]
C: {dtype}[N, F, H, W]
C[n, f, y, x] = sum({term} {terms})
{after}"""


CASES = {
    "padded": convolution("float32", 12, 20, 7, 16, pad=1),
    "three_channels": convolution("bfloat16", 3, 16, 10, 16),
    "unaligned_rows": convolution("float32", 3, 8, 10, 15),
    "strided": convolution("float16", 8, 8, 15, 32, pad=1, stride=2),
    "pointwise": convolution("float32", 16, 8, 8, 16, k=1),
    "any_batch": convolution("bfloat16", 8, 8, 10, 16, n="dynamic(2, max=64)"),
    "mish": convolution("float32", 4, 8, 10, 16, MISH),
    "sigmoid": convolution("float32", 4, 8, 10, 16, "Y[n, f, y, x] = sigmoid(30 * C[n, f, y, x])"),
    "pooled": convolution("float32", 8, 16, 11, 16, POOL),
    "pooled_and_summed": convolution("bfloat16", 8, 16, 11, 16, POOL + "\nM[n, f] += Q[n, f, y, x]"),
    "softmax": convolution("float32", 4, 16, 10, 16, SOFTMAX),
    "least_of_20": convolution("float32", 4, 20, 10, 16, "M[n, y, x] = min(C[n, f, y, x] for f in range(F))"),
    "transposed": transposed("float32", 8, 8, 8, 8),
    "transposed_and_pooled": transposed("bfloat16", 3, 8, 8, 8, POOL),
    "even_filter": transposed("float32", 4, 8, 8, 16, k=4),
    "three_phases": transposed("bfloat16", 8, 12, 8, 8, k=4, stride=3),
    "one_phase": transposed("float32", 4, 8, 8, 16, dilation=2),
    "matrix": "A: float32[40, 72]\nB: float32[72, 200]\nC[i, j] += A[i, k] * B[k, j]",
    "grouped_in_three_dimensions": """X: bfloat16[1, 2 * 5, 4, 9, 16]
G: bfloat16[2, 8, 5, 2, 2, 3]
Y: float32[1, 2, 8, 3, 8, 12]
Y[n, g, f, z, y, x] += X[n, 5 * g + c, z + q, y + r, x + 2 * s] * G[g, f, c, q, r, s]""",
}


def space_of(text, target=H100):
    program = nt.parse(text)
    return program, Space(program.outputs, target, Options(tf32=True))


@pytest.mark.parametrize("name", CASES)
def test_the_default_and_other_knobs_are_right(name):
    program, space = space_of(CASES[name])
    assert isinstance(space.default_rules[0], ConvolutionRule)
    for point in [space.default(), *space.sample(4 * SCALE if LONG else 1, seed=len(name))]:
        nt.check(nt.build(space.schedule(point), program.args, H100))


@pytest.mark.parametrize("name", ["padded", "transposed_and_pooled"])
def test_a_gpu_with_mma_alone_takes_them_too(name):
    program, space = space_of(CASES[name], A100)
    assert isinstance(space.default_rules[0], ConvolutionRule)
    nt.check(nt.build(space.default_schedule(), program.args, A100))


@pytest.mark.parametrize("after", [POOL, SOFTMAX])
def test_only_the_filters_are_stored_on_the_way(after):
    program, space = space_of(convolution("bfloat16", 32, 64, 130, 128, after, n="16"))
    assert nt.build(space.default_schedule(), program.args, H100).workspace_bytes < 2 * 64 * 32 * 9 * 2


def test_the_image_reaches_shared_memory_about_once_for_nine_taps():
    program, space = space_of(convolution("float32", 64, 64, 128, 128, pad=1, n="16"))
    launch = nt.build(space.default_schedule(), program.args, H100).lowered.module.launches[-1]
    boxes = {x.tensor_map.box for x in thread.statements(launch.body) if isinstance(x, instructions.TmaLoad)}
    (image,) = (box for box in boxes if len(box) == 4)
    point = space.default()
    assert math.prod(image) < 3.5 * point["channels"] * 16 * point["warps"] * point["steps"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "image", ["X[n, 2 * y + r, 2 * x + s, c]", "P[n, 2 * y + r, 2 * x + s, c]"], ids=["plain", "padded"]
)
def test_an_image_whose_few_channels_come_last_is_turned(dtype, image, monkeypatch):
    monkeypatch.setattr(images, "_LEAST_WORK", 0)
    padding = """P: {0}[2, 21, 37, 3]
P[n, y, x, c] = X[n, y - 1, x - 1, c] if 1 <= y < 20 and 1 <= x < 36 else 0\n"""
    program, space = space_of(f"""X: {dtype}[2, 19, 35, 3]
G: {dtype}[16, 5, 5, 3]
{padding.format(dtype) * image.startswith("P")}Y: {dtype}[2, 8, 16, 16]
Y[n, y, x, f] += {image} * G[f, r, s, c]""")
    assert isinstance(space.default_rules[-1], ConvolutionRule)
    nt.check(nt.build(space.default_schedule(), program.args, H100))


def test_a_filter_that_is_infinite_reaches_only_the_pixels_whose_terms_have_it():
    program, space = space_of(transposed("float32", 4, 8, 8, 16, stride=1))
    x, g, b = (np.ones(tensor.shape, "float32") for tensor in program.inputs)
    g[0, 0, 0, 0] = np.inf
    result = nt.build(space.default_schedule(), program.args, H100).emulate(x, g, b)
    assert np.isposinf(result[:, 0, :-1, :-1]).all()
    assert (result[:, 0, -1, 1:-1] == 25).all() and (result[:, 1, 1:-1, 1:-1] == 37).all()


def test_terms_are_padded_only_where_every_factor_can_be_zero():
    scaled = nt.parse("A: float32[3]\nc: float32[2]\nY[i] += A[k] * c[i]")
    with pytest.raises(ScheduleError, match="factors all use k"):
        nt.create_schedule(scaled.outputs).pad_terms("Y", "k", 4)
    nested = nt.parse("A: float32[3]\nY[()] += A[k] * log(A[k])")
    (schedule := nt.create_schedule(nested.outputs)).pad_terms("Y", "k", 4)
    assert nt.build(schedule, nested.args).emulate(np.ones(3, "float32")) == 0
