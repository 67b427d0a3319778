"""The table from ATen operators to formulas. Other operators reach it through PyTorch's decompositions."""

from nautilus.frontends.torch.operators import (  # noqa: F401  (each adds its rows)
    attention,
    indexing,
    losses,
    norms,
    pointwise,
    products,
    ranks,
    reductions,
    views,
    windows,
)
from nautilus.frontends.torch.operators.table import has_row, row_for

__all__ = ["has_row", "row_for"]
