"""Sorts and searches. To PyTorch a NaN is above infinity."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nautilus.frontends.core.reductions import MAX_RANK_EXTENT
from nautilus.frontends.torch.operators.reductions import Rows
from nautilus.frontends.torch.operators.table import Call, axis_of, replaced, row
from nautilus.frontends.torch.operators.views import reshaped, with_an_axis
from nautilus.frontends.torch.terms import (
    Array,
    Put,
    Read,
    Value,
    cast,
    compute,
    formula,
    new_axes,
    reduction,
    total,
)
from nautilus.ir import dtypes
from nautilus.ir.index import Index, Var, greatest, index


def _is_below(a: Value, b: Value, dtype: str) -> Value:
    return formula("a < b or isnan(b) and not isnan(a)" if dtype in dtypes.FLOATS else "a < b", a=a, b=b)


def _ranked(call: Call, x: Array, dim: int, largest: bool, count: int, first: int = 0) -> list[Array]:
    """The values and the indices of `count` ranks."""
    x = with_an_axis(x)
    dim = axis_of(x, dim)
    shape, names = replaced(x.shape, dim, count), replaced(x.names, dim, "r")

    def best(kind: str, key: Callable[[Read], Value] = lambda value: value) -> Callable[..., Value]:
        def element(*at: Index) -> Value:
            along = Var(x.names[dim], x.shape[dim])
            return reduction(kind, key(x[replaced(at, dim, along)]), [along], rank=at[dim] + first)

        return element

    if greatest(first + count) > MAX_RANK_EXTENT:
        call.takes_quadratic_work()
        whole = _order_by_counting(x, dim, largest)
        order = compute(shape, "int64", lambda *at: whole[replaced(at, dim, at[dim] + first)], "index", names)
    elif largest or x.dtype not in dtypes.FLOATS:
        kind = "max" if largest else "min"
        values = compute(shape, x.dtype, best(kind), "", names)
        return [values, compute(shape, "int64", best(f"arg{kind}"), "index", names)]
    else:  # the notation ranks a NaN first in either direction
        wide = dtypes.arithmetic_type(x.dtype)
        template, most = "inf if isnan(x) else min(x, most)", float(np.finfo(wide).max)
        key = best("argmin", lambda value: formula(template, x=cast(value, wide), most=most))
        order = compute(shape, "int64", key, "index", names)
    return [compute(shape, x.dtype, lambda *at: x[replaced(at, dim, order[at])], names=names), order]


def _order_by_counting(x: Array, dim: int, largest: bool) -> Array:
    """An element's place is the number of those that come before it."""

    def place(*at: Index) -> Value:
        k = Var("k", x.shape[dim])
        other, own = (x[replaced(at, dim, k)], x[at])[:: -1 if largest else 1]
        before, after = _is_below(other, own, x.dtype), _is_below(own, other, x.dtype)
        return total(
            formula("not after if k < i else before", after=after, before=before, k=k, i=at[dim]), [k]
        )

    places, axes = compute(x.shape, "int32", place, "place", x.names), new_axes(x.shape, x.names)
    at = [index(axis) for axis in axes]
    put = Put((at[dim], True, *replaced(at, dim, places[at])), axes, adds=True)  # no two meet
    return Array(x.shape, "int32", new_axes(x.shape, x.names), put, "order")


@row("topk")
def _topk(call: Call, x: Array, k: int, dim: int, largest: bool, sorted: bool) -> list[Array]:
    return _ranked(call, x, dim, largest, k if x.rank else 1)


@row("sort")
def _sort(call: Call, x: Array, dim: int, descending: bool, stable: bool | None = None) -> list[Array]:
    return _ranked(call, x, dim, descending, with_an_axis(x).shape[dim])


@row("kthvalue")
def _kthvalue(call: Call, x: Array, k: int, dim: int) -> list[Array]:
    return _ranked(call, x, dim, False, 1, k - 1)


@row("median")
def _median(call: Call, x: Array, dim: int | None = None) -> list[Array]:
    """The lower of two middle values, or the first NaN."""
    x, dim = (reshaped(x, [x.size]), 0) if dim is None else (with_an_axis(x), axis_of(x, dim))
    rows = Rows(x, dim)
    _, middle = _ranked(call, x, dim, False, 1, (rows.length - 1) // 2)
    top = rows.reduce("argmax", x.__getitem__, "int64", "top")

    def place(*at: Index) -> Value:
        own = [*at[:dim], index(0), *at[dim:]]
        return formula(
            "top if isnan(x) else middle", top=top[at], x=x[replaced(own, dim, top[at])], middle=middle[own]
        )

    chosen = compute(top.shape, "int64", place, "index", top.names)
    return [
        compute(top.shape, x.dtype, lambda *at: x[*at[:dim], chosen[at], *at[dim:]], names=top.names),
        chosen,
    ]


@row("searchsorted")
def _searchsorted(
    call: Call, sorted_sequence: Array, x: Any, out_int32: bool, right: bool, side: str | None, sorter: Any
) -> Array:
    """By counting, for which the order does not matter."""
    k = Var("k", sorted_sequence.shape[-1])
    if greatest(k.extent) > MAX_RANK_EXTENT:
        call.takes_quadratic_work()

    def element(*at: Index) -> Value:
        lead: Sequence[Index] = at[: sorted_sequence.rank - 1]
        template = "not edge > x" if right or side == "right" else "not edge >= x"
        return total(
            formula(template, edge=sorted_sequence[*lead, k], x=x[at] if isinstance(x, Array) else x), [k]
        )

    return compute(call.shape, call.dtype, element)


@row("bucketize")
def _bucketize(call: Call, x: Any, boundaries: Array, out_int32: bool, right: bool) -> Array:
    return _searchsorted(call, boundaries, x, out_int32, right, None, None)
