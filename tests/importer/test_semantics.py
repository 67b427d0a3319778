"""PyTorch's own meaning holds: promotion, rounding, NaN and infinities, and its samples of each operator."""

import warnings

import numpy as np
import pytest

import nautilus as nt
from tests.long import LONG

torch = pytest.importorskip("torch")

from benchmarks import opinfo  # noqa: E402
from benchmarks.opinfo import assert_agree, emulated, evaluated  # noqa: E402

F, inf, nan = torch.nn.functional, torch.inf, torch.nan
SPECIAL = torch.tensor([nan, inf, -inf, 0.0, -0.0, 1.5, -2.5, 1e-30, -1e30, 2.0])
WHOLE = torch.tensor([-7, -2, -1, 1, 2, 3, 7, 100])


def assert_like_pytorch(function, *inputs, exactly=False):
    program, wanted = nt.from_torch(function, *inputs), function(*inputs)
    assert [f"torch.{x.dtype}" for x in program.outputs] == [str(x.dtype) for x in wanted]
    for position, got in enumerate(evaluated(program, program.arrays(*inputs))):
        expected = wanted[position].double() if wanted[position].is_floating_point() else wanted[position]
        where = f"output {position} of\n{program.text}"
        np.testing.assert_allclose(got, expected, rtol=0 if exactly else 1e-5, atol=0, err_msg=where)


def test_types_are_promoted():
    def mixed(small, byte, long, half, flag, scalar):
        sums = small + byte, small * small, byte - 200, long + half, half * scalar, flag + flag, flag * 3
        others = long / 2, long * 0.5, small > 2.5, torch.where(flag, small, half), torch.cat([long, half])
        return (
            *sums,
            *others,
            small.sum(),
            flag.cumsum(0),
            long * 2**40,
            half.double() / 3,
            byte**2,
            byte > -2,
        )

    small, half = WHOLE.to(torch.int8), (WHOLE / 3).half()
    inputs = (
        small,
        WHOLE.to(torch.uint8),
        WHOLE * 999,
        half,
        WHOLE > 0,
        torch.tensor(0.3, dtype=torch.float64),
    )
    assert_like_pytorch(mixed, *inputs, exactly=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_operator_rounds_to_16_bits(dtype):
    def steps(x, wide):
        quotient = (x * 15).div(x, rounding_mode="trunc")
        return quotient, (x + 2048) - 2048, x * x * x, wide.to(dtype).float() - wide, x > 0.1, x.float() > 0.1

    x = torch.tensor([0.1, 0.7, 1.3, -3.3, 17.1])
    assert_like_pytorch(steps, x.to(dtype), x, exactly=True)


def test_quantized_products():
    def scaled(a, b, rows, columns, bias):
        by_tensor = torch._scaled_mm(a, b.T, rows[0, 0], columns[0, 0], bias, out_dtype=torch.float32)
        by_row = torch._scaled_mm(a, b.T, rows, columns, out_dtype=torch.float32)
        return by_tensor, by_row, torch._int_mm(a.float().to(torch.int8), b.float().to(torch.int8).T)

    a, b = (torch.randint(-9, 9, (rows, 64)).to(torch.float8_e4m3fn) for rows in (32, 16))
    scales = 2.0 ** torch.randint(-3, 3, (32, 1)), 2.0 ** torch.randint(-3, 3, (1, 16))
    assert_like_pytorch(scaled, a, b, *scales, torch.arange(16.0), exactly=True)


def test_integers_divide_as_in_pytorch():
    def divisions(a, b):
        scaled = torch.addmm(b, a, b[None], beta=2.5, alpha=1.5)
        return (
            scaled,
            a // b,
            a % b,
            a.fmod(b),
            a.div(b, rounding_mode="trunc"),
            a.clamp(max=7) ** b.clamp(max=19),
        )

    assert_like_pytorch(divisions, WHOLE[:, None], WHOLE, exactly=True)


def test_nan_and_infinities_go_where_they_do_in_pytorch():
    def pointwise(a, b):
        names = "maximum minimum fmax fmin copysign hypot atan2 logical_xor".split()  # noqa: SIM905
        single = (
            a.relu(),
            a.sign(),
            a.clamp(-1, 1),
            a.asinh(),
            a.acosh(),
            a.atanh(),
            a**0.5,
            F.elu(a),
            a.bool(),
        )
        return *(getattr(torch, name)(a, b) for name in names), *single, a.nan_to_num(), F.hardtanh(a)

    def along_rows(x):
        extremes = *x.max(1), *x.min(1), *x.cummax(1), x.logcumsumexp(1), x.logsumexp(1), x.softmax(1)
        return (
            *extremes,
            x.sort(1)[0],
            x.topk(2)[0],
            F.max_pool1d(x, 2),
            torch.addmm(x, x[:, :0], x[:0], beta=0),
        )

    assert_like_pytorch(pointwise, SPECIAL[:, None], SPECIAL)
    rows = [[1, nan, 3, inf], [-inf] * 4, [inf, 2, inf, -inf], [2, 2, -1, -1]]
    assert_like_pytorch(along_rows, torch.tensor(rows))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_the_tails_of_the_normal_distribution_keep_their_digits(dtype, tolerance):
    def tails(x):
        return x.erfc(), torch.special.erfcx(x), torch.special.log_ndtr(-x), x.angle()

    x = torch.tensor([-inf, -5, -1, 0, 1e-9, 0.5, 3.99, 4, 5.7, 9, 30, 1e10, inf, nan], dtype=dtype)
    program = nt.from_torch(tails, x)
    for got, expected in zip(emulated(program, [x]), tails(x.double()), strict=True):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=1e-300 if x.itemsize == 8 else 1e-37)


def test_indices_that_are_never_negative_do_not_count_from_the_end():
    def picks(x):
        return F.interpolate(x[None], size=7, mode="linear"), x[x.argmax(1)], x[torch.arange(3) * 2 + -3]

    assert_like_pytorch(picks, x := torch.rand(3, 3))
    assert nt.from_torch(picks, x).text.count("< 0") == 1


def test_negative_indices_count_from_the_end():
    def picks(x, at):
        return x[at], x[:, at], x[at, at], x[-2:, -1], x.index_put([at], x[:3], accumulate=True)

    assert_like_pytorch(picks, torch.arange(20.0).view(4, 5), torch.tensor([-1, 3, -4]), exactly=True)


def test_long_rows_are_ranked_and_searched():
    def ranks(x, whole):
        ordered = *x.sort(stable=True), *whole.sort(stable=True, descending=True), x.topk(70)[0]
        middles = x.median(1)[0], *x[:, 1:8].median(0), x[1].median(), x.kthvalue(130)[0]
        edges = x[1].sort()[0]
        return *ordered, *middles, torch.bucketize(x, edges), torch.searchsorted(edges, x, right=True)

    x = (torch.arange(420.0).view(3, 140) * 7).sin().round(decimals=2)
    x[0, [3, 9, 50, 60]] = torch.tensor([nan, inf, -inf, nan])
    assert_like_pytorch(ranks, x, torch.arange(70) % 9, exactly=True)


def test_a_fully_masked_row_of_attention_is_zero():
    q, mask = torch.randn(1, 2, 4, 8), torch.ones(4, 4).tril(-1).bool()

    def attention(q, mask):
        return F.scaled_dot_product_attention(q, q[:, :1], q[:, 1:], mask, enable_gqa=True)

    program = nt.from_torch(attention, q, mask)
    assert_agree(emulated(program, program.arrays(q, mask))[0], attention(q, mask))


def test_norms_keep_their_statistics_in_float32():
    def norms(x):
        return F.layer_norm(x, [64]), F.group_norm(x, 2), F.batch_norm(x, None, None, training=True)

    x = (torch.randn(2, 4, 64) + 100).bfloat16()  # where a bfloat16 mean is off by up to 0.25
    program = nt.from_torch(norms, x)
    for got, wanted in zip(evaluated(program, program.arrays(x)), norms(x.double()), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2**-7, atol=1e-4)


def named(text):
    return [name.replace("F.", "nn.functional.") for name in text.split()]


FORWARD = named("""
    add div.floor_rounding einsum var_mean cumprod topk gather scatter_add __getitem__ cat unfold
    diagonal_scatter F.conv2d F.conv_transpose2d F.avg_pool2d F.adaptive_max_pool2d F.group_norm
    F.cross_entropy F.pad.reflect F.pad.circular F.interpolate.bilinear scatter_reduce.amax
    index_reduce.prod F.embedding_bag F.bilinear
""")
BACKWARD = named("""
    log_softmax cumsum F.conv1d F.conv_transpose1d F.avg_pool1d F.max_pool2d F.adaptive_avg_pool2d
    F.layer_norm F.embedding F.nll_loss F.pad.replicate
""")


@pytest.fixture(scope="module")
def operators():
    pytest.importorskip("expecttest")
    return opinfo.operators()


@pytest.mark.parametrize(
    ("name", "gradients"), [*((x, False) for x in FORWARD), *((x, True) for x in BACKWARD)]
)
def test_pytorchs_own_samples(operators, name, gradients):
    info, run = operators[name], evaluated if gradients else emulated
    with warnings.catch_warnings(action="ignore"):
        for sample in opinfo.samples_of(info, 2 if LONG else 1, 1, torch.float32, gradients):
            assert opinfo.judge(info, sample, run, gradients) == ("passed", "")


def test_a_wrong_result_would_be_seen(operators):
    (sample,) = opinfo.samples_of(operators["exp"], 1, 0, torch.float32)
    verdict, _ = opinfo.judge(
        operators["exp"], sample, lambda *given: [x * 1.001 + 1e-4 for x in evaluated(*given)]
    )
    assert verdict == "wrong"
