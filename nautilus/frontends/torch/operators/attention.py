"""Scaled dot-product attention and its gradient, under each name that PyTorch's kernels give them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nautilus.frontends.torch.operators.reductions import softmax
from nautilus.frontends.torch.operators.table import Call, Refusal, row
from nautilus.frontends.torch.operators.views import padded, reshaped
from nautilus.frontends.torch.terms import (
    Array,
    Part,
    Read,
    Value,
    axis_names,
    cast,
    compute,
    formula,
    total,
    where,
)
from nautilus.ir.index import Index, Var, index

_KERNELS = """
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
""".split()  # noqa: SIM905


@dataclass
class _Scores:
    call: Call
    query: Array
    key: Array
    mask: Array | None
    is_causal: bool
    scale: Any
    batch: Sequence[int]

    def __post_init__(self) -> None:
        self.shape = (*self.batch, self.query.shape[-2], self.key.shape[-2])
        is_flash = self.call.name.removesuffix("_backward") == _KERNELS[1]
        if is_flash and self.is_causal and self.shape[-2] != self.shape[-1]:
            raise Refusal("its causal mask is aligned to the last key")

    def read(self, x: Array, batch: Sequence[Index], *at: Any) -> Read:
        """Heads may be broadcast, or shared by groups."""
        own = zip(x.shape[-3::-1], self.batch[::-1], batch[::-1], strict=False)
        return x[*[0 if n == 1 else b if n == whole else b // (whole // n) for n, whole, b in own][::-1], *at]

    def scaled(self, value: Value) -> Part:
        if self.scale is None:
            return formula("x / sqrt(d)", x=value, d=max(self.query.shape[-1], 1))
        return formula("x * scale", x=value, scale=self.scale)

    def products(self, left: Array, right: Array, role: str) -> Array:
        def element(*at: Index) -> Value:
            (*batch, i, j), d = at, Var("d", left.shape[-1])
            return total(self.read(left, batch, i, d) * self.read(right, batch, j, d), [d])

        return compute(self.shape, self.call.wide, element, role)

    def visible(self, at: Sequence[Index], value: Value, otherwise: float) -> Value:
        if self.mask and self.mask.dtype == "bool":
            value = where(self.mask.broadcast(at), value, otherwise)
        return where(formula("j <= i", i=at[-2], j=at[-1]), value, otherwise) if self.is_causal else value

    def score(self, dots: Array, at: Sequence[Index]) -> Part:
        if self.mask and self.mask.dtype != "bool":
            return formula("x + mask", x=self.scaled(dots[at]), mask=self.mask.broadcast(at))
        return self.scaled(dots[at])


@row(" ".join(["scaled_dot_product_attention", *_KERNELS]))
def _attention(
    call: Call,
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
    attn_mask: Array | None = None,
    attn_bias: Array | None = None,
    enable_gqa: bool = False,
    compute_log_sumexp: bool = False,
) -> list[Array]:
    """As in PyTorch, a row whose mask hides every key gives 0."""
    own = _Scores(call, query, key, attn_mask or attn_bias, is_causal, scale, call.shape[:-2])
    dots, names = own.products(query, key, "dot"), [*axis_names(len(call.shape))[:-1], "d"]
    scores = compute(
        own.shape, call.wide, lambda *at: own.visible(at, own.score(dots, at), -math.inf), "score"
    )
    weights, top, totals = softmax(scores, -1, call.wide, call.wide, "weight")

    def unless_hidden(at: Sequence[Index], value: Value) -> Value:
        return formula("0 if top == -inf else x", top=top[at], x=value) if own.mask else value

    def weighted(*at: Index) -> Value:
        (*batch, i, d), j = at, Var("j", key.shape[-2])
        weight: Value = weights[*batch, i, j]
        if is_narrow := call.dtype != call.wide:
            weight = formula("exp(s - top)", s=scores[*batch, i, j], top=top[*batch, i])
        if dropout_p:
            drawn, kept = call.uniform([*batch, i, index(j)], own.shape), 1 - dropout_p
            weight = formula("w / kept if u < kept else 0", w=weight, u=drawn, kept=kept)
        if is_narrow:  # PyTorch's kernels round the weights for the tensor cores, and divide last
            summed = total(cast(weight, call.dtype) * own.read(value, batch, j, d), [j])
            return formula("x / total", x=summed, total=totals[*batch, i])
        return total(formula("w * v", w=weight, v=own.read(value, batch, j, d)), [j])

    def log_total(*at: Index) -> Value:
        return unless_hidden(at, formula("top + log(total)", top=top[at], total=totals[at]))

    result = sums = compute(call.shape, call.dtype, weighted, "sum" if own.mask else "", names)
    if own.mask:
        result = compute(call.shape, call.dtype, lambda *at: unless_hidden(at[:-1], sums[at]), names=names)
    if len(call.results) == 1 or not call.results[1]:
        return [result]
    if dropout_p:
        raise Refusal("its gradient would draw PyTorch's random numbers")
    logs, wanted = compute(top.shape, call.wide, log_total, "lse", top.names), call.results[1].shape
    return [result, padded(logs, [0] * logs.rank, wanted[: logs.rank])]  # some kernels round its length up


@row(" ".join(f"{name}_backward" for name in _KERNELS))
def _attention_backward(
    call: Call,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
    grad_out: Any = None,
    grad_out_: Any = None,
    attn_mask: Array | None = None,
    attn_bias: Array | None = None,
    **_: Any,
) -> list[Array]:
    """The weights are computed again, from each row's log-sum-exp."""
    if dropout_p:
        raise Refusal("it draws from PyTorch's random generator")
    own = _Scores(call, query, key, attn_mask or attn_bias, is_causal, scale, out.shape[:-2])
    d_out, dots, d = grad_out or grad_out_, own.products(query, key, "dot"), Var("d", out.shape[-1])
    logs = reshaped(logsumexp, logsumexp.shape[: out.rank - 1])

    def weight(*at: Index) -> Value:
        return own.visible(at, formula("exp(s - lse)", s=own.score(dots, at), lse=logs[at[:-1]]), 0)

    weights, d_weights = (
        compute(own.shape, call.wide, weight, "weight"),
        own.products(d_out, value, "d_weight"),
    )
    delta = compute(out.shape[:-1], call.wide, lambda *at: total(d_out[*at, d] * out[*at, d], [d]), "delta")
    d_scores = compute(
        own.shape, call.wide, lambda *at: weights[at] * (d_weights[at] - delta[at[:-1]]), "d_score"
    )
    d_dots = compute(own.shape, query.dtype, lambda *at: own.scaled(d_scores[at]), "d_dot")

    def by_query(*at: Index) -> Value:
        (*batch, i, d), j = at, Var("j", key.shape[-2])
        return total(d_dots[*batch, i, j] * own.read(key, batch, j, d), [j])

    def by_key(like: Array, factors: Array, rows: Array, role: str) -> Array:
        def element(*at: Index) -> Value:
            (*batch, head, j, d), i = at, Var("i", query.shape[-2])
            member = Var("g", query.shape[-3] // like.shape[-3])
            heads = (*batch, head * member.extent + member)
            return total(cast(factors[*heads, i, j], rows.dtype) * rows[*heads, i, d], [member, i])

        return compute(like.shape, like.dtype, element, role, [*like.names[:-2], "j", "d"])

    d_query = compute(query.shape, query.dtype, by_query, "d_query", [*query.names[:-2], "i", "d"])
    return [d_query, by_key(key, d_dots, query, "d_key"), by_key(value, weights, d_out, "d_value"), d_scores]
