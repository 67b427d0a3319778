"""Reductions, softmax and scans."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from nautilus.frontends.torch.operators.table import Call, axis_of, replaced, row
from nautilus.frontends.torch.operators.views import reshaped, with_an_axis
from nautilus.frontends.torch.terms import (
    Array,
    Part,
    Value,
    axis_names,
    cast,
    compute,
    formula,
    prefix,
    reduction,
)
from nautilus.ir.index import Index, Var, index

Dims = int | Sequence[int] | None
Terms = Callable[[Sequence[Index]], Value]


class Rows:
    """The elements of `x`, in rows along the dimensions that are reduced. With none named, all are."""

    def __init__(self, x: Array, dim: Dims) -> None:
        named = [dim] if isinstance(dim, int) else dim or range(x.rank)
        self.x, self.reduced = x, sorted({axis_of(x, n) for n in named} & set(range(x.rank)))
        self.length = math.prod(x.shape[n] for n in self.reduced)

    def row(self, at: Sequence[Any]) -> list[Any]:
        return [each for n, each in enumerate(at) if n not in self.reduced]

    def reduce(
        self, kind: str, term: Terms, dtype: str, role: str = "", then: str = "r", **more: Value
    ) -> Array:
        """One value a row: `then`, in which `r` is the reduction."""
        x = self.x

        def element(*row: Index) -> Value:
            axes, others = {n: Var(x.names[n], x.shape[n]) for n in self.reduced}, iter(row)
            at = [index(axes[n]) if n in axes else next(others) for n in range(x.rank)]
            return formula(then, r=reduction(kind, term(at), axes.values()), **more)

        return compute(self.row(x.shape), dtype, element, role, self.row(x.names))

    def each(self, dtype: str, term: Terms, role: str = "") -> Array:
        return compute(self.x.shape, dtype, lambda *at: term(at), role, self.x.names)

    def mean(self, dtype: str, role: str = "mean") -> Array:
        return self.reduce("sum", lambda at: cast(self.x[at], dtype), dtype, role, "r / n", n=self.length)

    def variance(self, mean: Array, correction: Any = 0, role: str = "variance") -> Array:
        def square(at: Sequence[Index]) -> Part:
            return formula("(x - mean) ** 2", x=self.x[at], mean=mean[self.row(at)])

        count = formula("max(n - c, 0)", n=self.length, c=correction) if correction else self.length
        if isinstance(self.length, int):
            count = max(self.length - correction, 0)
        return self.reduce("sum", square, mean.dtype, role, "r / n", n=count)

    def top(self, dtype: str) -> Array:
        return self.reduce("max", self.x.__getitem__, dtype, "top")

    def weight(self, top: Array) -> Terms:
        return lambda at: formula("exp(x - top)", x=self.x[at], top=top[self.row(at)])


@row("sum prod amax amin any all")
def _reduce(call: Call, x: Array, dim: Dims = None) -> Array:
    kind = {"amax": "max", "amin": "min", "any": "max", "all": "min"}.get(call.name, call.name)
    is_logic = call.name in ("any", "all")
    rows, dtype = Rows(x, dim), "bool" if is_logic else call.dtype
    if is_logic and dim is not None and not isinstance(dim, int) and not dim:
        rows.reduced = []
    return rows.reduce(kind, lambda at: cast(x[at], dtype), dtype)


@row("prims::sum prims::prod prims::amax prims::amin")
def _reduce_primitive(call: Call, inp: Array, dims: list[int], output_dtype: Any) -> Array:
    return _reduce(call, inp, dims) if dims else inp


@row("mean")
def _mean(call: Call, x: Array, dim: Dims = None) -> Array:
    return Rows(x, dim).mean(call.dtype, role="")


@row("var var_mean")
def _variance(call: Call, x: Array, dim: Dims, correction: Any) -> list[Array]:
    rows = Rows(x, dim)
    mean = rows.mean(call.wide)
    return [rows.variance(mean, 1 if correction is None else correction, role=""), mean]


@row("std std_mean")
def _deviation(call: Call, x: Array, dim: Dims, correction: Any) -> list[Array]:
    variance, mean = _variance(call, x, dim, correction)
    variance.role = "variance"
    return [_root(variance, 2), mean]


@row("prims::var")
def _variance_primitive(
    call: Call, inp: Array, dims: Dims, correction: Any, output_dtype: Any
) -> list[Array]:
    return _variance(call, inp, dims, correction)


@row("linalg_vector_norm")
def _norm(call: Call, x: Array, ord: float, dim: Dims) -> Array:
    kind = {math.inf: "max", -math.inf: "min"}.get(ord, "sum")
    has_root = kind == "sum" and ord not in (0, 1)
    term = {0: "x != 0", 2: "x ** 2"}.get(ord, "abs(x) ** p" if has_root else "abs(x)")  # type: ignore[call-overload]
    powers = Rows(x, dim).reduce(
        kind, lambda at: formula(term, x=cast(x[at], call.wide), p=ord), call.wide, "sum" * has_root
    )
    return _root(powers, ord) if has_root else powers


def _root(x: Array, degree: float) -> Array:
    """The case of 0 stands apart, so that the gradient there is PyTorch's 0 and not NaN."""
    template = ("sqrt(x)" if degree == 2 else "x ** (1 / p)") + " if x != 0 else 0" * (degree > 0)
    return compute(x.shape, x.dtype, lambda *at: formula(template, x=x[at], p=degree), names=x.names)


@row("_cdist_forward")
def _distances(call: Call, x1: Array, x2: Array, p: float, compute_mode: Any) -> Array:
    def gap(*at: Index) -> Value:
        *batch, i, j, k = at
        return x1.broadcast([*batch, i, k]) - x2.broadcast([*batch, j, k])

    names = [*axis_names(len(call.shape)), "k"]
    return _norm(call, compute([*call.shape, x1.shape[-1]], call.wide, gap, "gap", names), p, -1)


@row("argmax argmin")
def _best_place(call: Call, x: Array, dim: int | None = None) -> Array:
    x = reshaped(x, [x.size]) if dim is None else x
    return Rows(x, dim).reduce(f"arg{call.name.removeprefix('arg')}", x.__getitem__, "int64")


@row("max min")
def _best(call: Call, x: Array, dim: int | None = None) -> list[Array]:
    return [Rows(x, dim).reduce(call.name, x.__getitem__, x.dtype), _best_place(call, x, dim)]


def softmax(x: Array, dim: int, wide: str, dtype: str, role: str = "") -> tuple[Array, Array, Array]:
    """Also gives each row's maximum and total."""
    rows = Rows(x, dim)
    top = rows.top(wide)
    weights = rows.each(wide, rows.weight(top), "exp")
    total = rows.reduce("sum", weights.__getitem__, wide, "total")
    return rows.each(dtype, lambda at: weights[at] / total[rows.row(at)], role), top, total


@row("_softmax")
def _softmax(call: Call, x: Array, dim: int, half_to_float: bool) -> Array:
    return softmax(x, dim, call.wide, call.dtype)[0]


@row("_log_softmax")
def _log_softmax(call: Call, x: Array, dim: int, half_to_float: bool) -> Array:
    rows = Rows(x, dim)
    top = rows.top(call.wide)
    total = rows.reduce("sum", rows.weight(top), call.wide, "total")
    template = "x - top - log(total)"
    return rows.each(
        call.dtype, lambda at: formula(template, x=x[at], top=top[rows.row(at)], total=total[rows.row(at)])
    )


@row("logsumexp")
def _logsumexp(call: Call, x: Array, dim: Dims) -> Array:
    rows = Rows(x, dim)
    top = rows.top(call.wide)
    total = rows.reduce("sum", rows.weight(top), call.wide, "total")
    template = "top if isinf(top) else top + log(total)"
    return compute(
        top.shape, call.dtype, lambda *at: formula(template, top=top[at], total=total[at]), names=top.names
    )


def _scan(
    kind: str, x: Array, dim: int, dtype: str, term: Callable[[list[Index]], tuple[Value, Part]]
) -> Array:
    """`term` also gives the condition under which it counts."""
    dim, step = axis_of(x, dim), Var("k", x.shape[axis_of(x, dim)])

    def element(*at: Index) -> Value:
        value, counts = term(replaced(at, dim, index(step)))
        return prefix(kind, value, step, at[dim], counts)

    return compute(x.shape, dtype, element, names=x.names)


@row("cumsum cumprod")
def _running(call: Call, x: Array, dim: int) -> Array:
    x = with_an_axis(x)
    return _scan(
        call.name.removeprefix("cum"), x, dim, call.dtype, lambda at: (cast(x[at], call.dtype), True)
    )


@row("cummax cummin")
def _running_best(call: Call, x: Array, dim: int) -> list[Array]:
    """The index is the last at which the best so far was met."""
    x = with_an_axis(x)
    best = _scan(call.name.removeprefix("cum"), x, dim, x.dtype, lambda at: (x[at], True))

    def place(at: list[Index]) -> tuple[Value, Part]:
        return at[dim], formula("x == best or isnan(x)", x=x[at], best=best[at])

    return [best, _scan("max", x, dim, "int64", place)]


@row("logcumsumexp")
def _logcumsumexp(call: Call, x: Array, dim: int) -> Array:
    x = with_an_axis(x)
    dim, result = axis_of(x, dim), compute(x.shape, call.wide, lambda *at: x[at], names=x.names)
    if x.shape[dim] != 1 and 0 not in x.shape:
        at = [index(axis) for axis in result.axes]
        # At a tie `max` takes x and `min` takes h, so that each gets half of the gradient.
        template = "x if i == 0 or x == h and isinf(x) else max(x, h) + log1p(exp(min(h, x) - max(x, h)))"
        result.body = formula(template, x=x[at], i=at[dim], h=result[replaced(at, dim, at[dim] - 1)])
    return result
