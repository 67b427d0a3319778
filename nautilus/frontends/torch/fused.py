"""The fused operators that `torch.nn` calls in place of its own steps, and PyTorch cannot decompose."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

_PADDING_MASK = 1  # ATen's number for a mask by batch and key


def _widened(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _lstm_cell(of_input: Any, of_hidden: Any, old: Any, *biases: Any) -> tuple[Any, ...]:
    """Gives both states, and the gates for the gradient."""
    i, f, g, o = sum((x for x in (of_hidden, *biases) if x is not None), _widened(of_input)).chunk(4, 1)
    gates = i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * old + i * g
    return tuple(x.to(old.dtype) for x in (o * cell.tanh(), cell, torch.cat(gates, 1)))


def _lstm_cell_backward(
    d_hidden: Any, d_cell: Any, old: Any, cell: Any, gates: Any, has_bias: bool
) -> tuple[Any, ...]:
    (i, f, g, o), squashed = _widened(gates).chunk(4, 1), _widened(cell).tanh()
    d_hidden, d_cell = (0 if x is None else _widened(x) for x in (d_hidden, d_cell))
    d_cell = d_cell + d_hidden * o * (1 - squashed**2)
    parts = d_cell * g * i * (1 - i), d_cell * old * f * (1 - f), d_cell * i * (1 - g**2)
    d_gates = torch.cat([*parts, d_hidden * squashed * o * (1 - o)], 1).to(old.dtype)
    return d_gates, (d_cell * f).to(old.dtype), d_gates.sum(0) if has_bias else None


def _gru_cell(of_input: Any, of_hidden: Any, old: Any, *biases: Any) -> tuple[Any, ...]:
    """Gives the state, and five values an element for the gradient."""
    sides = zip((of_input, of_hidden), (*biases, None, None), strict=False)
    (r, z, n), (of_r, of_z, of_n) = ((_widened(x) + (0 if b is None else b)).chunk(3, 1) for x, b in sides)
    r, z = (r + of_r).sigmoid(), (z + of_z).sigmoid()
    n = (n + r * of_n).tanh()
    return (n + z * (old - n)).to(old.dtype), torch.cat([r, z, n, _widened(old), of_n], 1).to(old.dtype)


def _gru_cell_backward(d_state: Any, saved: Any, has_bias: bool) -> tuple[Any, ...]:
    r, z, n, old, of_n = _widened(saved).chunk(5, 1)
    d_n = d_state * (1 - z) * (1 - n**2)
    d_r, d_z = d_n * of_n * r * (1 - r), d_state * (old - n) * z * (1 - z)
    d_sides = [torch.cat([d_r, d_z, last], 1).to(saved.dtype) for last in (d_n, d_n * r)]
    return *d_sides, (d_state * z).to(saved.dtype), *(x.sum(0) if has_bias else None for x in d_sides)


def _weight_norm_backward(d_weight: Any, direction: Any, length: Any, norm: Any, dim: int) -> tuple[Any, ...]:
    others = [n for n in range(direction.dim()) if n != dim]
    along = _widened(d_weight) * direction / norm
    d_length = along.sum(others, keepdim=True) if others else along
    d_direction = length / norm * (d_weight - direction * (d_length / norm))
    return d_direction.to(direction.dtype), d_length.to(length.dtype)


def _attention(
    query: Any, key: Any, value: Any, width: int, heads: int, qkv_weight: Any, qkv_bias: Any, out_weight: Any,
    out_bias: Any, mask: Any = None, need_weights: bool = True, averages: bool = True,
    mask_type: int | None = None,
) -> Any:  # fmt: skip
    """Any value of the mask but 0 hides its key."""
    if query.is_nested:
        return NotImplemented
    projections = map(functional.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in projections)
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill(
            (mask[:, None, None] if mask_type == _PADDING_MASK else mask) != 0, -torch.inf
        )
    weights = scores.softmax(3)
    output = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, (weights.mean(1) if averages else weights) if need_weights else query.new_empty(0)


def _encoder_layer(
    x: Any, width: int, heads: int, qkv_weight: Any, qkv_bias: Any, out_weight: Any, out_bias: Any,
    is_gelu: bool, norms_first: bool, eps: float, scale_1: Any, shift_1: Any, scale_2: Any, shift_2: Any,
    up_weight: Any, up_bias: Any, down_weight: Any, down_bias: Any, mask: Any = None,
    mask_type: int | None = None,
) -> Any:  # fmt: skip
    if x.is_nested:
        return NotImplemented

    def attend(y: Any) -> Any:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return _attention(y, y, y, width, heads, *weights, mask, need_weights=False, mask_type=mask_type)[0]

    def feed(y: Any) -> Any:
        hidden = functional.linear(y, up_weight, up_bias)
        return functional.linear(
            functional.gelu(hidden) if is_gelu else hidden.relu(), down_weight, down_bias
        )

    for block, scale, shift in (attend, scale_1, shift_1), (feed, scale_2, shift_2):
        norm = partial(functional.layer_norm, normalized_shape=[width], weight=scale, bias=shift, eps=eps)
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return x


IN_STEPS: dict[str, Callable[..., Any]] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "_weight_norm_interface_backward": _weight_norm_backward,
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
