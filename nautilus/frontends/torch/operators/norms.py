"""Norms. Their statistics stay in float32 for 16-bit inputs, as PyTorch's do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nautilus.frontends.torch.operators.reductions import Rows
from nautilus.frontends.torch.operators.table import Call, row
from nautilus.frontends.torch.terms import Array, Part, Value, cast, compute, formula
from nautilus.ir.index import Index

_NORMAL = "(x - mean) * rsqrt(variance + eps)"


class _Statistics:
    def __init__(self, call: Call, mean: Array, variance: Array, eps: float) -> None:
        self.wide, self.mean, self.variance, self.eps = call.wide, mean, variance, eps

    @classmethod
    def of(cls, call: Call, rows: Rows, eps: float) -> _Statistics:
        mean = rows.mean(call.wide)
        return cls(call, mean, rows.variance(mean), eps)

    def normalised(
        self, x: Value, row: Sequence[Index], weight: Array | None, bias: Array | None, at: Sequence[Index]
    ) -> Part:
        """`row` picks the statistics, and `at` the weight and the bias."""
        given = {"mean": self.mean[row], "variance": self.variance[row]}
        given |= {name: array[at] for name, array in (("weight", weight), ("bias", bias)) if array}
        template = _NORMAL + " * weight" * bool(weight) + " + bias" * bool(bias)
        return formula(template, x=x, eps=self.eps, **{name: cast(x, self.wide) for name, x in given.items()})

    def saved(self) -> list[Array]:
        """What the gradient takes."""
        variance = self.variance

        def scale(*at: Index) -> Part:
            return formula("rsqrt(variance + eps)", variance=variance[at], eps=self.eps)

        return [self.mean, compute(variance.shape, self.wide, scale, "rstd", variance.names)]


@row("native_layer_norm")
def _layer_norm(
    call: Call, x: Array, normalized_shape: list[int], weight: Array | None, bias: Array | None, eps: float
) -> list[Array]:
    split = x.rank - len(normalized_shape)
    rows = Rows(x, range(split, x.rank))
    own = _Statistics.of(call, rows, eps)
    return [
        rows.each(call.dtype, lambda at: own.normalised(x[at], at[:split], weight, bias, at[split:])),
        *own.saved(),
    ]


@row("native_group_norm")
def _group_norm(
    call: Call, x: Array, weight: Array | None, bias: Array | None, group: int, eps: float, **_: Any
) -> list[Array]:
    batch, channels, *pixels = x.shape
    width, names = channels // group, [x.names[0], "g", *x.names[1:]]
    grouped = compute(
        [batch, group, width, *pixels], x.dtype, lambda n, g, c, *at: x[n, g * width + c, *at], "", names
    )
    own = _Statistics.of(call, Rows(grouped, range(2, grouped.rank)), eps)

    def element(n: Index, c: Index, *at: Index) -> Part:
        return own.normalised(x[n, c, *at], [n, c // width], weight, bias, [c])

    return [compute(x.shape, call.dtype, element, names=x.names), *own.saved()]


@row("""
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _batch_norm_no_update _batch_norm_with_update_functional
""")
def _batch_norm(
    call: Call,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    momentum: float,
    eps: float,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool | None = None,
) -> list[Array | None]:
    """The functional forms give the new running statistics last."""
    name, rows = call.name, Rows(x, [0, *range(2, x.rank)])
    running = [running_mean, running_var]
    if training or "with_update" in name or not (running_mean and running_var):
        own = _Statistics.of(call, rows, eps)
        template = "(1 - momentum) * old + momentum * new"

        def moved(old: Array, new: Array, template: str, role: str) -> Array:
            def element(c: Index) -> Part:
                return formula(template, momentum=momentum, old=old[c], new=new[c], n=rows.length)

            return compute(old.shape, old.dtype, element, role, new.names)

        if running_mean and running_var:
            running[0] = moved(running_mean, own.mean, template, "new_mean")
            running[1] = moved(running_var, own.variance, f"{template} * (n / (n - 1))", "new_variance")
    else:
        own = _Statistics(call, running_mean, running_var, eps)
    result = rows.each(call.dtype, lambda at: own.normalised(x[at], at[1:2], weight, bias, at[1:2]))
    return [result, *own.saved(), *[None] * ("update" in name), *running]
