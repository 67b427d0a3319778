"""The rows of the speed table: an operator, its sizes, and what a user would run instead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import nautilus as nt
from benchmarks.peers import compiled_ahead
from nautilus.auto import Options, Space
from nautilus.ir.tensor import Program
from nautilus.target import Target

Function = Callable[..., Any]
FOLDERS = Path(__file__).parents[1] / "sample_ops", Path(__file__).with_name("operators")
BY_FMA = "--disable=pieces"


@dataclass(frozen=True)
class Row:
    group: str
    operator: str
    peer: str
    eager: Function | None  # in PyTorch, from the operator's inputs; None if the roofline is the peer
    must: float
    aim: float
    sizes: dict[str, int] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    timed_at: dict[str, int] = field(default_factory=dict)  # dynamic sizes; tuning takes the typical ones
    prepare: Function | None = None  # changes random inputs in place, where the operator needs more of them
    least_bytes: Function | None = None  # from the inputs, where their values decide it
    copies: int = 1  # of the inputs, taken in turn, so that L2 keeps no more than it would in a model
    is_in_pieces: bool = False  # it is a float32 row again, with the tensor cores allowed

    @property
    def path(self) -> Path:
        return next(filter(Path.exists, (folder / f"{self.operator}.nt" for folder in FOLDERS)))

    @property
    def name(self) -> str:
        sizes = [f"{name}={size}" for name, size in self.sizes.items()]
        if list(self.sizes) == ["M", "N", "K"] and len(set(self.sizes.values())) == 1:
            sizes = [f"{self.sizes['M']}³"]
        timed = (f"at {name}={size}" for name, size in self.timed_at.items())
        flags = (flag for flag in self.flags if flag != BY_FMA)
        return " ".join([self.operator, *sizes, *timed, *flags, *["in pieces"] * self.is_in_pieces])

    @property
    def is_compiled(self) -> bool:
        return self.peer in ("torch.compile", "FlexAttention")

    @property
    def options(self) -> Options:
        disabled = [flag.removeprefix("--disable=") for flag in self.flags if flag.startswith("--disable=")]
        return Options(tf32="--tf32" in self.flags, disable=disabled)

    def untuned(self, program: Program, target: Target | None = None) -> nt.Schedule:
        return Space(program.outputs, target, self.options).default_schedule()

    def timed_sizes(self, program: Program) -> list[int]:
        return [self.timed_at.get(size.name, size.typical) for size in program.dynamic]

    def peer_function(self, inputs: list[Any]) -> Function | None:
        return compiled_ahead(self.eager, inputs) if self.is_compiled else self.eager

    def peer_call(self, function: Function, inputs: list[Any]) -> Function:
        return partial(function, *inputs)


def shape(m: int, n: int | None = None, k: int | None = None) -> dict[str, int]:
    return {"M": m, "N": n or m, "K": k or m}


def product(operator: str, must: float, aim: float, sizes: dict[str, int], *flags: str) -> Row:
    plain = operator == "gemm" and not flags
    peer = "cuBLAS TF32" if "--tf32" in flags else "cuBLAS"
    group = "float32" if plain else "tensor core"
    flags += (BY_FMA,) * plain
    return Row(group, operator, peer, torch.mm, must, aim, sizes, flags)


def in_pieces(operator: str, peer: str, eager: Function, must: float, aim: float, **sizes: int) -> Row:
    return Row("vendor", operator, peer, eager, must, aim, sizes, is_in_pieces=True)


def linear_gelu(x: Any, weights: Any, bias: Any) -> Any:
    return functional.gelu(torch.addmm(bias, x, weights))


def five_point(x: Any) -> Any:
    return 0.2 * (x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])


def convolve(x: Any, filters: Any) -> Any:
    return functional.conv2d(x, filters, padding=1)


def convolve_channels_last(x: Any, filters: Any) -> Any:
    return convolve(x.permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2))


def convolve_depthwise(x: Any, filters: Any) -> Any:
    return functional.conv2d(x, filters[:, None], padding=1, groups=len(filters))


def normalise(x: Any, gamma: Any, beta: Any) -> Any:
    return functional.layer_norm(x, gamma.shape, gamma, beta)


def cudnn_attention(causal: bool) -> Function:
    def attend(*inputs: Any) -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(*inputs, is_causal=causal)

    return attend


@dataclass(frozen=True)
class Flex(Row):
    """Causal attention over 4096 tokens, by FlexAttention."""

    window: int = 4096
    score: Function | None = None

    def peer_function(self, inputs: list[Any]) -> Function:
        mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < self.window), None, None, 4096, 4096)
        return compiled_ahead(lambda *own: flex_attention(*own, self.score, mask), inputs)


def soft_cap(score: Any, *_: Any) -> Any:
    return 50 * torch.tanh(score / 50)


def alibi(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    return score + torch.exp2(-(head + 1) / 2) * (key - query)


def gated(x: Any, gate: Any, up: Any) -> Any:
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def attend_with_heads_merged(*inputs: Any) -> Any:
    return cudnn_attention(False)(*(x.unflatten(0, (4, 16)) for x in inputs)).flatten(0, 1)


def add_and_normalise(x: Any, residual: Any, gain: Any) -> Any:
    return functional.rms_norm(residual.add_(x), gain.shape, gain, 1e-6)


def fused_adamw(weights: Any, mean: Any, square: Any, gradient: Any, rate: Any, step: Any) -> None:
    settings = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    tensors = [weights], [gradient], [mean], [square], [], [step]
    torch._fused_adamw_(*tensors, lr=rate, amsgrad=False, maximize=False, **settings)


def optimizer_state(weights: Any, mean: Any, square: Any, gradient: Any, rate: Any, step: Any) -> None:
    square.square_()
    rate.fill_(1e-3)
    step.fill_(10)


@dataclass(frozen=True)
class Converted(Row):
    """The peer wants its inputs in another form. `eager` converts them, untimed, and gives what is timed."""

    def peer_call(self, function: Function, inputs: list[Any]) -> Function:
        return function(*inputs)


def index_copy(cache: Any, keys: Any, slot: Any) -> Function:
    return partial(cache.index_copy_, 0, slot.long(), keys)


def distinct_slots(cache: Any, keys: Any, slot: Any) -> None:
    slot.copy_(torch.randperm(len(cache))[: len(slot)])


def embedding_gradient(gradient: Any, token: Any) -> Function:
    return partial(torch.ops.aten.embedding_dense_backward, gradient, token.long(), WORDS, -1, False)


def sparse_product(start: Any, column: Any, value: Any, x: Any) -> Function:
    return partial(torch.mv, torch.sparse_csr_tensor(start, column, value, (len(x), len(x))), x)


def scaled_product(a: Any, b: Any, row_scale: Any, column_scale: Any) -> Any:
    return torch._scaled_mm(a, b.T, row_scale[:, None], column_scale[None], out_dtype=torch.bfloat16)


def product_with_nibbles(x: Any, weights: Any, scale: Any, zero: Any) -> Function:
    """PyTorch has the first weight in a byte's upper half, and computes (weight - 8) * scale + offset."""
    packed = torch._convert_weight_to_int4pack(weights << 4 | weights >> 4, 8)
    groups = torch.stack([scale.T, ((8 - zero.to(scale.dtype)) * scale).T], -1).contiguous()
    return partial(torch._weight_int4pack_mm, x, packed, 128, groups)


def even_rows(start: Any, column: Any, value: Any, x: Any) -> None:
    start.copy_(torch.arange(len(start)) * (len(column) // len(x)))
    column.copy_(column.random_(len(x)).view(len(x), -1).sort().values.ravel())


def own_pages(queries: Any, keys: Any, values: Any, page: Any, length: Any) -> None:
    length.random_(1, 8192 + 1)
    most = 8192 // keys.shape[1]
    page.zero_()[:, :most] = torch.randperm(len(keys))[: len(page) * most].view(len(page), most)


def bytes_of_pages_in_use(queries: Any, keys: Any, values: Any, page: Any, length: Any) -> int:
    pages = int((-(-length // keys.shape[1])).sum())
    return 2 * (pages * keys[0].nbytes + queries.nbytes)


def cudnn_forward(queries: Any, keys: Any, values: Any) -> Any:
    heads = (x[None] for x in (queries, keys, values))
    return torch.ops.aten._scaled_dot_product_cudnn_attention(*heads, None, True, 0.0, True)


def after_a_forward_pass(queries: Any, keys: Any, values: Any, result: Any, log_total: Any, _: Any) -> None:
    for saved, found in zip((result, log_total), cudnn_forward(queries, keys, values), strict=False):
        saved.copy_(found.view_as(saved))


def cudnn_backward(queries: Any, keys: Any, values: Any, _: Any, __: Any, gradient: Any) -> Function:
    result, log_total, *lengths, seed, offset, _ = cudnn_forward(queries, keys, values)
    heads = (x[None] for x in (gradient, queries, keys, values))
    backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
    return partial(backward, *heads, result, log_total, seed, offset, None, *lengths, 0.0, True)


WORDS = 128256
COMPILED = "torch.compile"
LONG_SEQUENCE = {"B": 1, "T": 16384, "WINDOW": 16384}
DECODING = {"B": 1, "H": 32, "L": 1, "T": 32768}
ROWS = [
    product("gemm", 1.0, 1.5, shape(128)),
    product("gemm", 1.0, 1.5, shape(256)),
    product("gemm", 1.15, 1.4, shape(512)),
    product("gemm", 1.0, 1.1, shape(1024)),
    product("gemm", 0.93, 1.02, shape(2048)),
    product("gemm", 0.95, 1.02, shape(4096)),
    product("gemm", 0.95, 1.02, shape(8192)),
    product("gemm", 0.9, 1.02, shape(4093, 4091, 4099)),
    product("gemm", 0.9, 1.3, shape(64, 64, 65536)),
    Row("float32", "batched_gemm", "cuBLAS", torch.bmm, 0.9, 1.0, flags=(BY_FMA,)),
    Row("float32", "conv2d", "cuDNN", convolve, 0.65, 0.8, flags=(BY_FMA,)),
    Row("no library", "min_plus", COMPILED, lambda a, b: (a[:, :, None] + b[None]).amin(1), 4, 7),
    Row("no library", "l1_distance", COMPILED, lambda x, y: (x[:, None] - y[None]).abs().sum(2), 4, 7),
    Row("memory", "gemv", "cuBLAS", torch.mv, 0.95, 1.03),
    Row("memory", "softmax", COMPILED, lambda x: x.softmax(1), 0.95, 1.0),
    Row("memory", "layernorm", COMPILED, normalise, 0.95, 1.0),
    Row("memory", "row_sum", COMPILED, lambda x: x.sum(1), 0.95, 1.0),
    Row("memory", "column_sum", COMPILED, lambda x: x.sum(0), 0.95, 1.0),
    Row("memory", "transpose", COMPILED, lambda x: x.t().contiguous(), 0.95, 1.05),
    Row("memory", "stencil", COMPILED, five_point, 0.95, 1.05),
    Row("memory", "depthwise", "PyTorch", convolve_depthwise, 2, 3.3),
    *(
        Row("others", operator, "roofline", None, 0.6, 0.9)
        for operator in ("rms_norm", "cross_entropy", "embedding", "max_pool", "edge_blur")
    ),
    Row("others", "gram", "roofline", None, 0.6, 0.9, flags=(BY_FMA,)),
    product("gemm_bf16", 0.95, 1.08, shape(1024)),
    product("gemm_bf16", 0.95, 1.08, shape(2048)),
    product("gemm_bf16", 0.95, 1.05, shape(4096)),
    product("gemm_bf16", 0.95, 1.05, shape(8192)),
    product("gemm_bf16", 0.5, 0.65, shape(4096), "--disable=wgmma", "--disable=tma"),
    product("gemm_bf16", 1.0, 3, shape(4093, 4091, 4099)),
    product("gemm_bf16", 0.85, 1.0, shape(16, 8192, 8192)),
    Row("tensor core", "linear_gelu", COMPILED, linear_gelu, 0.95, 1.08),
    Row("tensor core", "conv2d_bf16", "cuDNN", convolve_channels_last, 0.5, 1.0),
    product("gemm", 0.45, 1.0, shape(4096), "--tf32"),
    Row("attention", "attention", "cuDNN", cudnn_attention(False), 0.9, 1.05),
    Row("attention", "attention_causal", "cuDNN", cudnn_attention(True), 0.9, 1.1),
    Row("attention", "attention_causal", "cuDNN", cudnn_attention(True), 0.95, 1.15, LONG_SEQUENCE),
    Flex("attention", "attention_causal", "FlexAttention", None, 1.1, 1.5, {"WINDOW": 1024}, window=1024),
    Flex("attention", "attention_softcap", "FlexAttention", None, 1.1, 2, score=soft_cap),
    Flex("attention", "attention_alibi", "FlexAttention", None, 1.1, 1.5, score=alibi),
    Row("attention", "attention", "cuDNN", cudnn_attention(False), 0.85, 1.0, DECODING),
    in_pieces("gemm", "cuBLAS", torch.mm, 1.3, 1.6, **shape(1024)),
    in_pieces("gemm", "cuBLAS", torch.mm, 1.9, 2.4, **shape(2048)),
    *(
        in_pieces("gemm", "cuBLAS", torch.mm, 2.1, 2.7, **sizes)
        for sizes in (shape(4096), shape(8192), shape(4093, 4091, 4099))
    ),
    in_pieces("batched_gemm", "cuBLAS", torch.bmm, 1.2, 1.8),
    in_pieces("conv2d", "cuDNN", convolve, 0.95, 1.3),
    Row("vendor", "n_body", "roofline", None, 0.49, 0.74, flags=(BY_FMA,)),  # 30 and 45 TFLOP/s, at 20 a pair
    Row("vendor", "gemm_fp8", "_scaled_mm", scaled_product, 0.9, 1.1),
    Row("vendor", "gemm_int8", "_int_mm", lambda a, b, *_: torch._int_mm(a, b.T), 1.05, 1.5),
    Converted("vendor", "gemm_int4_weights", "_weight_int4pack_mm", product_with_nibbles, 2, 4, copies=5),
    Row("graph", "swiglu", COMPILED, gated, 0.98, 1.08),
    Row("graph", "attention_viewed", "cuDNN", attend_with_heads_merged, 0.95, 1.05),
    *(
        Row("notation", "gemm_dynamic", "cuBLAS", torch.mm, 0.9, 1.0, timed_at={"M": rows})
        for rows in (1000, 4096, 12345)
    ),
    *(
        Row(
            "notation",
            "attention_dynamic",
            "cuDNN",
            cudnn_attention(True),
            0.85,
            1.05,
            timed_at={"T": tokens},
        )
        for tokens in (1000, 8192)
    ),
    Row("notation", "add_rms_norm", COMPILED, add_and_normalise, 0.95, 1.0),
    Row("notation", "adamw", "fused AdamW", fused_adamw, 1.1, 1.25, prepare=optimizer_state),
    Converted("notation", "cache_append", "index_copy_", index_copy, 0.9, 1.1, prepare=distinct_slots),
    Converted(
        "notation",
        "embedding_backward",
        "PyTorch",
        embedding_gradient,
        1.3,
        2.4,
        prepare=lambda _, token: token.random_(WORDS),
    ),
    Row("notation", "cumulative_sum", "cumsum", lambda x: x.cumsum(1), 2, 3, {"M": 8192, "N": 8192}),
    Row("notation", "cumulative_sum", "cumsum", lambda x: x.cumsum(1), 0.9, 1.3, {"M": 1, "N": 2**26}),
    Row("notation", "linear_recurrence", "roofline", None, 0.7, 0.9, prepare=lambda a, _: a.sigmoid_()),
    Row("notation", "top_k", "topk", lambda score: score.topk(8), 4, 12),
    Converted("notation", "sparse_matvec", "cuSPARSE", sparse_product, 0.8, 1.2, prepare=even_rows),
    Row(
        "notation",
        "paged_decoding",
        "roofline",
        None,
        0.5,
        0.85,
        prepare=own_pages,
        least_bytes=bytes_of_pages_in_use,
    ),
    Converted(
        "vendor", "attention_backward", "cuDNN", cudnn_backward, 0.65, 0.9, prepare=after_a_forward_pass
    ),
]
