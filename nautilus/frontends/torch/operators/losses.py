"""The loss whose decomposition reads worst. The others are as PyTorch decomposes them."""

from __future__ import annotations

from collections.abc import Sequence

from nautilus.frontends.torch.operators.reductions import Rows
from nautilus.frontends.torch.operators.table import Call, row
from nautilus.frontends.torch.operators.views import reshaped
from nautilus.frontends.torch.terms import Array, Value, cast, formula
from nautilus.ir.index import Index

_NONE, _MEAN = 0, 1  # ATen's numbers for `reduction`


@row("nll_loss_forward nll_loss2d_forward")
def _nll_loss(
    call: Call, x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int
) -> list[Array]:
    """Also gives the total of the weights."""
    if x.rank == 1:
        x, target = reshaped(x, [1, x.size]), reshaped(target, [1])

    def weighted(template: str, at: Sequence[Index]) -> Value:
        label = target[at]
        own, picked = cast(weight[label], call.wide) if weight else 1, x[at[0], label, *at[1:]]
        return formula(
            f"{template} if label != ignored else 0", x=picked, w=own, label=label, ignored=ignore_index
        )

    rows = Rows(target, None)
    if reduction == _NONE:
        return [rows.each(call.dtype, lambda at: weighted("-x * w", at))]
    weights = rows.reduce("sum", lambda at: weighted("w", at), call.wide, "weight")
    then, divisor = "r / n", weights[()] if reduction == _MEAN else 1
    return [rows.reduce("sum", lambda at: weighted("-x * w", at), call.dtype, then=then, n=divisor), weights]
