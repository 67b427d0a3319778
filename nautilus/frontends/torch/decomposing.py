"""The operators that are written in others, before any gets a formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._export.utils import _is_cia_op

from nautilus.frontends.torch.fused import IN_STEPS
from nautilus.frontends.torch.operators import has_row

# Decompositions that PyTorch has, but does not apply unless asked.
_BEYOND_CORE = """
    _addmm_activation _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d addmv
    batch_norm_backward dist grid_sampler_2d narrow_copy permute_copy tril_indices triu_indices unbind_copy
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d view_copy
"""


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table for torch.export or AOTAutograd. It leaves whole the operators that have a formula here."""
    return dict(_decompositions())


@cache
def _decompositions() -> Mapping[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    table = torch.export.default_decompositions().materialize()
    table |= get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()])
    table |= {getattr(aten, name).default: steps for name, steps in IN_STEPS.items()}
    del table[aten.scaled_dot_product_attention.default]
    return {op: rule for op, rule in table.items() if _is_cia_op(op) or not has_row(op)}
