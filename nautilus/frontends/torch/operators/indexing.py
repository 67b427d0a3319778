"""Gathers and scatters. At an index that is out of range, a read gives 0 and a write is dropped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nautilus.frontends.torch.operators.table import Call, Refusal, axis_of, replaced, row
from nautilus.frontends.torch.operators.views import edge_sources, reshaped, with_an_axis
from nautilus.frontends.torch.terms import (
    Array,
    Cast,
    Formula,
    Part,
    Put,
    Read,
    Reduction,
    Shape,
    Value,
    all_of,
    cast,
    compute,
    copy_of,
    formula,
    new_axes,
    part_of,
    reduction,
    total,
    where,
    within,
)
from nautilus.ir.dtypes import arithmetic_type
from nautilus.ir.index import Index, Var, index

Subscripts = Callable[[Sequence[Index]], Sequence[Value]]

_SEARCHED = {"amax": "max", "amin": "min", "prod": "prod", "multiply": "prod"}  # a scatter cannot take these
# A formula is never negative if these operands are not.
_COUNT_IF = {
    "x + other": "x other",
    "x * other": "x other",
    "max(x, low)": "low",
    "min(x, high)": "x high",
    "clamp(x, low, high)": "low high",
}
_WIDE = ("int32", "int64", "float32", "float64")  # a narrower integer might wrap
_DEEPEST = 10  # arrays


def _looked_up(call: Call, rows: Array, scale_grad_by_freq: bool) -> Array:
    return copy_of(rows, True, "scale_grad_by_freq") if scale_grad_by_freq and call.stands_alone else rows


@row("embedding")
def _embedding(
    call: Call, weight: Array, indices: Array, padding_idx: int, scale_grad_by_freq: bool, **_: Any
) -> Array:
    if padding_idx < 0 or scale_grad_by_freq or not call.stands_alone:
        rows = compute(call.shape, call.dtype, lambda *at: weight[indices[at[:-1]], at[-1]])
        return _looked_up(call, rows, scale_grad_by_freq)
    padding = compute(weight.shape[1:], weight.dtype, lambda j: weight[padding_idx, j], "padding", "j")
    padding.detached = True

    def element(*at: Index) -> Value:
        token, j = indices[at[:-1]], at[-1]
        return where(formula("a == b", a=token, b=padding_idx), padding[j], weight[token, j])

    return compute(call.shape, call.dtype, element)


@row("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    call: Call, weight: Array, indices: Array, offsets: Array, mode: int, per_sample_weights: Array | None,
    include_last_offset: bool, padding_idx: int, scale_grad_by_freq: bool, **_: Any,
) -> list[Array]:  # fmt: skip
    """`mode` counts through sum, mean and max. An empty bag gives 0."""
    if any(user.args[1] and user.users for user in call.node.users):
        raise Refusal("its gradient needs PyTorch's own records")
    bags, p = call.shape[0], Var("p", indices.shape[0])

    def end(b: Index) -> Value:
        return where(within(b + 1, offsets.shape[0]), offsets[b + 1], p.extent)

    ends = compute([bags], offsets.dtype, end, "end", "b")

    def members(b: Index) -> Part:
        is_inside = formula("start <= p < end", start=offsets[b], p=p, end=ends[b])
        return all_of([is_inside, padding_idx < 0 or formula("a != b", a=indices[p], b=padding_idx)])

    counts = compute([bags], "int32", lambda b: total(1, [p], members(b)), "count", "b")

    def element(b: Index, j: Index) -> Value:
        term = weight[indices[p], j] * (per_sample_weights[p] if per_sample_weights else 1)
        value = reduction("max" if mode == 2 else "sum", term, [p], members(b))
        return formula(("r", "r / max(n, 1)", "r if n > 0 else 0")[mode], r=value, n=counts[b])

    return [_looked_up(call, compute(call.shape, call.dtype, element, names="bj"), scale_grad_by_freq)]


@row("index_select")
def _index_select(call: Call, x: Array, dim: int, index: Array) -> Array:
    dim, places = axis_of(x, dim), reshaped(index, [index.size])
    return (
        compute(call.shape, x.dtype, lambda *at: x[replaced(at, dim, places[at[dim]])], names=x.names)
        if x.rank
        else x
    )


@row("gather")
def _gather(call: Call, x: Array, dim: int, index: Array, sparse_grad: bool) -> Array:
    x, index = with_an_axis(x), with_an_axis(index)
    return compute(index.shape, x.dtype, lambda *at: x[replaced(at, axis_of(x, dim), index[at])])


def _advanced(x: Array, indices: Sequence[Array | None], wraps: bool) -> tuple[list[int], Subscripts]:
    """The shape of `x[indices]`, and the subscripts of x for each of its elements."""
    given = {dim: each for dim, each in enumerate(indices) if each}
    if any(each.dtype in ("bool", "uint8") for each in given.values()):
        raise Refusal("the number of elements that a mask picks depends on data")
    rank = max(each.rank for each in given.values())
    columns = zip(*([1] * (rank - each.rank) + list(each.shape) for each in given.values()), strict=True)
    picked = [next((n for n in column if n != 1), 1) for column in columns]
    first = min(given) if max(given) - min(given) < len(given) else 0  # indices that stand apart go in front
    others = [extent for dim, extent in enumerate(x.shape) if dim not in given]

    def subscripts(at: Sequence[Index]) -> list[Value]:
        own, rest = at[first : first + rank], iter([*at[:first], *at[first + rank :]])
        template = "i + n if i < 0 else i" if wraps else "i"
        return [
            formula(template, i=given[dim].broadcast(own), n=extent) if dim in given else next(rest)
            for dim, extent in enumerate(x.shape)
        ]

    return [*others[:first], *picked, *others[first:]], subscripts


@row("index _unsafe_index")
def _index(call: Call, x: Array, indices: list[Array | None]) -> Array:
    _, subscripts = _advanced(x, indices, wraps=not _are_counts(indices))
    return compute(call.shape, x.dtype, lambda *at: x[subscripts(at)])


def _are_counts(indices: Sequence[Array | None]) -> bool:
    """Whether they plainly are never negative, as an `arange` is not."""
    return all(_is_count(each[new_axes(each.shape)]) for each in indices if each)


def _is_count(part: Part | None, depth: int = 0) -> bool:
    match part:
        case Read(_, array):
            return depth < _DEEPEST and array.dtype in _WIDE and _is_count(array.body, depth + 1)
        case Cast((value,), dtype):
            return dtype in _WIDE and _is_count(value, depth)
        case Formula(parts, template, names) if template in _COUNT_IF:
            return all(_is_count(parts[names.index(name)], depth) for name in _COUNT_IF[template].split())
        case Reduction(_, kind):
            return kind.startswith("arg")
    return part.lo >= 0 if isinstance(part, Index) else isinstance(part, int | float) and part >= 0


def _scattered(
    x: Array, shape: Shape, subscripts: Subscripts, value: Callable[[Sequence[Index]], Value], adds: bool
) -> Array:
    """`x`, after one update for each element of `shape`. The notation's scatters start from 0."""
    if 0 in shape:
        return x
    axes = new_axes(shape)
    at = [index(axis) for axis in axes]
    places = [each if isinstance(each, Index) else part_of(each) for each in subscripts(at)]

    def put(value: Value) -> Put:
        return Put((part_of(value), True, *places), axes, adds)

    update = put(cast(value(at), x.dtype))
    if isinstance(x.body, int | float) and x.body == 0:
        return Array(x.shape, x.dtype, new_axes(x.shape), update)
    values = Array(
        x.shape, arithmetic_type(x.dtype) if adds else x.dtype, new_axes(x.shape), update, "updates"
    )
    if adds:
        result = compute(x.shape, x.dtype, lambda *at: x[at] + values[at], names=x.names)
    else:
        written = Array(x.shape, "bool", new_axes(x.shape), put(True), "written")
        result = compute(x.shape, x.dtype, lambda *at: where(written[at], values[at], x[at]), names=x.names)
    result.as_update = x, update
    return result


@row("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _replication_pad_backward(call: Call, grad_output: Array, x: Array, padding: list[int]) -> Array:
    zeros, sources = compute(x.shape, x.dtype, lambda *_: 0), partial(edge_sources, x, padding, False)
    return _scattered(zeros, grad_output.shape, sources, grad_output.__getitem__, adds=True)


@row("index_put _unsafe_index_put")
def _index_put(call: Call, x: Array, indices: list[Array | None], values: Array, accumulate: bool) -> Array:
    match [(dim, each) for dim, each in enumerate(indices) if each]:
        case [(dim, mask)] if mask.dtype in ("bool", "uint8") and values.size == 1:
            value = values[[0] * values.rank]

            def element(*at: Index) -> Value:
                return where(mask[at[dim : dim + mask.rank]], x[at] + value if accumulate else value, x[at])

            return compute(x.shape, x.dtype, element, names=x.names)
    shape, subscripts = _advanced(x, indices, wraps=not _are_counts(indices))
    values = reshaped(values, values.shape[max(values.rank - len(shape), 0) :])
    return _scattered(x, shape, subscripts, values.broadcast, accumulate)


@row("scatter scatter_add scatter_reduce")
def _scatter(
    call: Call, x: Array, dim: int, index: Array, src: Any = None, value: Any = None,
    reduce: str | None = None, include_self: bool = True,
) -> Array:  # fmt: skip
    x, index, src = with_an_axis(x), with_an_axis(index), src and with_an_axis(src)
    dim, adds = axis_of(x, dim), bool(reduce) or call.name == "scatter_add"

    def source(at: Sequence[Index]) -> Value:
        return src[at] if src else value  # type: ignore[no-any-return]

    if reduce in _SEARCHED:
        call.takes_quadratic_work()
        return _searched(x, dim, index, source, _SEARCHED[reduce], include_self)

    def scattered(into: Array, term: Callable[[Sequence[Index]], Value], adds: bool = adds) -> Array:
        if index.shape[dim] != 1 or 0 in index.shape:
            return _scattered(into, index.shape, lambda at: replaced(at, dim, index[at]), term, adds)

        def element(*at: Index) -> Value:
            """With one update a row, each element can look for its own."""
            new = cast(term(replaced(at, dim, 0)), into.dtype)
            return where(_hits(index, dim, 0, at), into[at] + new if adds else new, into[at])

        return compute(into.shape, into.dtype, element, names=into.names)

    start = x if include_self else scattered(x, lambda _: 0, adds=False)
    result = scattered(start, source)
    if reduce != "mean":
        return result
    counts = scattered(compute(x.shape, "int32", lambda *_: 0), lambda _: 1)
    template = f"x {'/' if 'float' in x.dtype else '//'} {'(n + 1)' if include_self else 'max(n, 1)'}"
    return compute(x.shape, x.dtype, lambda *at: formula(template, x=result[at], n=counts[at]), names=x.names)


@row("index_reduce")
def _index_reduce(
    call: Call, x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool
) -> Array:
    source, places = with_an_axis(source), with_an_axis(index)
    spread = compute(source.shape, places.dtype, lambda *at: places[at[axis_of(x, dim)]])
    return _scatter(call, x, dim, spread, source, None, reduce, include_self)


def _hits(places: Array, dim: int, update: Value, at: Sequence[Index]) -> Part:
    """Whether that update of its row goes to the element `at`."""
    inside = (within(i, n) for k, (i, n) in enumerate(zip(at, places.shape, strict=True)) if k != dim)
    return all_of([*inside, formula("a == b", a=places[replaced(at, dim, update)], b=at[dim])])


def _searched(
    x: Array,
    dim: int,
    places: Array,
    source: Callable[[Sequence[Index]], Value],
    kind: str,
    include_self: bool,
) -> Array:
    """Each element looks through all the updates of its row for its own."""
    if 0 in places.shape:
        return x
    k = Var("k", places.shape[dim])

    def element(*at: Index) -> Value:
        is_own = _hits(places, dim, k, at)
        found = reduction(kind, cast(source(replaced(at, dim, k)), x.dtype), [k], is_own)
        if include_self:
            return formula("x * r" if kind == "prod" else f"{kind}(x, r)", x=x[at], r=found)
        return formula("r if count > 0 else x", r=found, count=total(1, [k], is_own), x=x[at])

    return compute(x.shape, x.dtype, element, names=x.names)
