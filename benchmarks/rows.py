"""The rows of the speed table: an operator from sample_ops, its sizes, and what a user would run instead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Function = Callable[..., Any]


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
    numpy: Function | None = None

    @property
    def name(self) -> str:
        sizes = [f"{name}={size}" for name, size in self.sizes.items()]
        if list(self.sizes) == ["M", "N", "K"] and len(set(self.sizes.values())) == 1:
            sizes = [f"{self.sizes['M']}³"]
        return " ".join([self.operator, *sizes, *self.flags])

    def peer_function(self) -> Function | None:
        compiled = self.peer in ("torch.compile", "FlexAttention")
        return torch.compile(self.eager, dynamic=False) if compiled and self.eager else self.eager


def shape(m: int, n: int | None = None, k: int | None = None) -> dict[str, int]:
    return {"M": m, "N": n or m, "K": k or m}


def product(operator: str, must: float, aim: float, sizes: dict[str, int], *flags: str) -> Row:
    plain = operator == "gemm" and not flags
    peer = "cuBLAS TF32" if "--tf32" in flags else "cuBLAS"
    group = "float32" if plain else "tensor core"
    return Row(group, operator, peer, torch.mm, must, aim, sizes, flags, np.matmul if plain else None)


def turned(x: Any) -> Any:
    return x.T.copy()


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


def numpy_softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def numpy_normalise(x: Any, gamma: Any, beta: Any) -> Any:
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gamma + beta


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

    def peer_function(self) -> Function:
        mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < self.window), None, None, 4096, 4096)
        attend = torch.compile(flex_attention, dynamic=False)
        return lambda *inputs: attend(*inputs, score_mod=self.score, block_mask=mask)


def soft_cap(score: Any, *_: Any) -> Any:
    return 50 * torch.tanh(score / 50)


def alibi(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    return score + torch.exp2(-(head + 1) / 2) * (key - query)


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
    Row("float32", "batched_gemm", "cuBLAS", torch.bmm, 0.9, 1.0, numpy=np.matmul),
    Row("float32", "conv2d", "cuDNN", convolve, 0.65, 0.8),
    Row("no library", "min_plus", COMPILED, lambda a, b: (a[:, :, None] + b[None]).amin(1), 4, 7),
    Row("no library", "l1_distance", COMPILED, lambda x, y: (x[:, None] - y[None]).abs().sum(2), 4, 7),
    Row("memory", "gemv", "cuBLAS", torch.mv, 0.95, 1.03, numpy=np.matmul),
    Row("memory", "softmax", COMPILED, lambda x: x.softmax(1), 0.95, 1.0, numpy=numpy_softmax),
    Row("memory", "layernorm", COMPILED, normalise, 0.95, 1.0, numpy=numpy_normalise),
    Row("memory", "row_sum", COMPILED, lambda x: x.sum(1), 0.95, 1.0, numpy=lambda x: x.sum(1)),
    Row("memory", "column_sum", COMPILED, lambda x: x.sum(0), 0.95, 1.0, numpy=lambda x: x.sum(0)),
    Row("memory", "transpose", COMPILED, lambda x: x.t().contiguous(), 0.95, 1.05, numpy=turned),
    Row("memory", "stencil", COMPILED, five_point, 0.95, 1.05, numpy=five_point),
    Row("memory", "depthwise", "PyTorch", convolve_depthwise, 2, 3.3),
    *(
        Row("others", operator, "roofline", None, 0.6, 0.9)
        for operator in ("rms_norm", "cross_entropy", "embedding", "max_pool", "edge_blur", "gram")
    ),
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
]
