"""Operators that only move elements: views, copies, concatenation and padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nautilus.frontends.torch.operators.table import Call, Refusal, axis_of, replaced, row
from nautilus.frontends.torch.terms import (
    Array,
    Part,
    Put,
    Shape,
    Value,
    all_of,
    cast,
    compute,
    copy_of,
    equal,
    formula,
    new_axes,
    where,
    within,
)
from nautilus.ir.index import Index, flatten, greatest, index, unflatten

_LONGEST_CHAIN = 8  # of the pieces of a concatenation that are tried in turn; more are bisected


def conformed(x: Array, like: Array) -> Array:
    """With the shape and the type of `like`."""
    return converted(reshaped(x, like.shape), like.dtype)


def converted(x: Array, dtype: str) -> Array:
    return x if x.dtype == dtype else compute(x.shape, dtype, lambda *at: x[at], names=x.names)


def reshaped(x: Array, shape: Shape, names: Sequence[str] = ()) -> Array:
    if tuple(shape) == x.shape:
        return x

    def element(*at: Index) -> Value:
        subscripts = [index(0)] * x.rank
        for old, new in _groups(x.shape, shape):
            position = flatten([at[n] for n in new], [shape[n] for n in new])
            for n, digit in zip(old, unflatten(position, [x.shape[n] for n in old]), strict=True):
                subscripts[n] = digit
        return x[subscripts]

    return compute(shape, x.dtype, element, names=names)


def with_an_axis(x: Array) -> Array:
    return reshaped(x, x.shape or [1])


def _groups(before: Shape, after: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements. Taken apart, they need no division by a size."""
    old, new = ([n for n, extent in enumerate(shape) if extent != 1] for shape in (before, after))
    while old or new:
        cuts = itertools.product(range(1, len(old) + 1), range(1, len(new) + 1))
        a, b = next(
            (
                (a, b)
                for a, b in cuts
                if math.prod(before[n] for n in old[:a]) == math.prod(after[n] for n in new[:b])
            ),
            (len(old), len(new)),
        )
        yield old[:a], new[:b]
        old, new = old[a:], new[b:]


@row("detach")
def _detach(call: Call, x: Array) -> Array:
    return copy_of(x, True, call.node.meta.get("custom_gradient", "")) if call.stands_alone else x


@row("clone alias lift_fresh lift_fresh_copy _to_copy squeeze unsqueeze _unsafe_view")
def _same_elements(call: Call, x: Array, **_: Any) -> Array:
    return x


@row("prims::convert_element_type prims::squeeze prims::split_dim prims::collapse_view prims::view_of")
def _same_elements_of_a(call: Call, a: Array, **_: Any) -> Array:
    return a


@row("view")
def _view(call: Call, x: Array, size: Any = None) -> Array:
    if call.dtype != x.dtype:
        raise Refusal("it reads the bits of one type as another")
    return x


@row("expand")
def _expand(call: Call, x: Array, **_: Any) -> Array:
    return x if x.shape == call.shape else compute(call.shape, x.dtype, lambda *at: x.broadcast(at))


@row("copy")
def _copy(call: Call, src: Array, **_: Any) -> Array:
    return _expand(call, reshaped(src, src.shape[max(src.rank - len(call.shape), 0) :]))


@row("prims::broadcast_in_dim")
def _broadcast_in_dim(call: Call, a: Array, broadcast_dimensions: list[int], **_: Any) -> Array:
    return compute(call.shape, a.dtype, lambda *at: a.broadcast([at[n] for n in broadcast_dimensions]))


@row("permute")
def _permute(call: Call, x: Array, dims: list[int]) -> Array:
    order = [axis_of(x, dim) for dim in dims]
    if order == sorted(order):
        return x
    return compute(call.shape, x.dtype, lambda *at: x[[at[order.index(n)] for n in range(x.rank)]])


def _along(x: Array, shape: Shape, dim: int, source: Callable[[Index], Value]) -> Array:
    return compute(shape, x.dtype, lambda *at: x[replaced(at, dim, source(at[dim]))], names=x.names)


def _start(x: Array, dim: int, start: int | None) -> int:
    """As in a slice of Python's. For dynamic sizes PyTorch has guarded these comparisons."""
    extent = x.shape[dim]
    return 0 if start is None else min(max(start + extent if start < 0 else start, 0), extent)


@row("slice")
def _slice(call: Call, x: Array, dim: int, start: int | None, end: Any, step: int) -> Array:
    dim = axis_of(x, dim)
    return (
        x if call.shape == x.shape else _along(x, call.shape, dim, lambda i: i * step + _start(x, dim, start))
    )


@row("select")
def _select(call: Call, x: Array, dim: int, index: int) -> Array:
    dim = axis_of(x, dim)
    return compute(call.shape, x.dtype, lambda *at: x[*at[:dim], _start(x, dim, index), *at[dim:]])


@row("split_with_sizes")
def _split(call: Call, x: Array, split_sizes: list[int], dim: int) -> list[Array]:
    def piece(like: Array, start: int) -> Array:
        return _along(x, like.shape, axis_of(x, dim), lambda i: i + start)

    return list(map(piece, call.results, itertools.accumulate(split_sizes, initial=0)))


@row("flip")
def _flip(call: Call, x: Array, dims: list[int]) -> Array:
    flipped = {axis_of(x, dim) for dim in dims}

    def element(*at: Index) -> Value:
        return x[[-i + (x.shape[n] - 1) if n in flipped else i for n, i in enumerate(at)]]

    return compute(x.shape, x.dtype, element, names=x.names)


@row("roll")
def _roll(call: Call, x: Array, shifts: list[int], dims: list[int]) -> Array:
    if not dims:
        return _roll(call, reshaped(x, [x.size]), shifts, [0])

    def element(*at: Index) -> Value:
        places = list(at)
        for shift, dim in zip(shifts, dims, strict=True):
            places[dim] = (places[dim] - shift) % x.shape[dim]
        return x[places]

    return compute(x.shape, x.dtype, element, names=x.names) if x.rank else x


@row("repeat")
def _repeat(call: Call, x: Array, repeats: list[int]) -> Array:
    new = len(repeats) - x.rank
    return compute(
        call.shape, x.dtype, lambda *at: x[[i % n for i, n in zip(at[new:], x.shape, strict=True)]]
    )


@row("diagonal")
def _diagonal(call: Call, x: Array, offset: int, dim1: int, dim2: int) -> Array:
    def element(*at: Index) -> Value:
        own = {axis_of(x, dim1): at[-1] + max(-offset, 0), axis_of(x, dim2): at[-1] + max(offset, 0)}
        others = iter(at)
        return x[[own[n] if n in own else next(others) for n in range(x.rank)]]

    return compute(call.shape, x.dtype, element)


@row("diagonal_scatter")
def _diagonal_scatter(call: Call, x: Array, src: Array, offset: int, dim1: int, dim2: int) -> Array:
    down, across = axis_of(x, dim1), axis_of(x, dim2)

    def element(*at: Index) -> Value:
        others = [i for n, i in enumerate(at) if n not in (down, across)]
        new = cast(src[*others, at[down if offset >= 0 else across]], x.dtype)
        return where(equal(at[across] - at[down], offset), new, x[at])

    return compute(x.shape, x.dtype, element, names=x.names) if src.size != 0 else x


@row("unfold")
def _unfold(call: Call, x: Array, dimension: int, size: int, step: int) -> Array:
    dim = axis_of(x, dimension)
    return compute(call.shape, x.dtype, lambda *at: x[replaced(at[:-1], dim, at[dim] * step + at[-1])])


@row("as_strided as_strided_copy")
def _as_strided(call: Call, x: Array, size: Any, stride: list[int], storage_offset: int | None) -> Array:
    """Where the input fills its storage from the start, a place in the storage names one of its elements."""
    layout = call.node.args[0].meta["val"]
    if not all(isinstance(n, int) for n in (*x.shape, *stride, *layout.stride(), layout.storage_offset())):
        raise Refusal("its strides are dynamic")
    order = sorted(range(x.rank), key=lambda n: -layout.stride(n))
    extents = [x.shape[n] for n in order]
    is_dense = all(
        x.shape[n] == 1 or layout.stride(n) == math.prod(extents[k + 1 :]) for k, n in enumerate(order)
    )

    def element(*at: Index) -> Value:
        place = sum((i * step for i, step in zip(at, stride, strict=True)), index(storage_offset or 0))
        if not is_dense or layout.storage_offset() or place.hi >= greatest(x.size):
            raise Refusal("it may read storage that is no part of its input")
        digits = unflatten(place, extents)
        return x[[digits[order.index(n)] for n in range(x.rank)]]

    return compute(call.shape, x.dtype, element)


@row("as_strided_scatter")
def _as_strided_scatter(
    call: Call, x: Array, src: Array, size: Any, stride: list[int], storage_offset: int | None
) -> Array:
    """Where the source covers the whole input, as in the gradient of a change of strides alone."""
    layout, order = call.node.args[0].meta["val"], sorted(range(src.rank), key=lambda n: -int(stride[n]))
    extents = [src.shape[n] for n in order]
    is_dense = all(extents[k] == 1 or stride[n] == math.prod(extents[k + 1 :]) for k, n in enumerate(order))
    is_flat = layout.stride() == (1,) and not (storage_offset or layout.storage_offset())
    if not (is_dense and is_flat and src.size == x.size):
        raise Refusal("it writes only a part of its input's storage")
    in_memory = compute(extents, src.dtype, lambda *at: src[[at[order.index(n)] for n in range(src.rank)]])
    return reshaped(in_memory, x.shape)


@row("cat")
def _cat(call: Call, tensors: list[Array], dim: int) -> Array:
    dim, pieces = axis_of(call.results[0], dim), [x for x in tensors if 0 not in x.shape]

    def element(at: Sequence[Index], among: list[Array], start: int) -> Part:
        if len(among) == 1:
            return cast(among[0][replaced(at, dim, at[dim] - start)], call.dtype)
        cut = 1 if len(among) <= _LONGEST_CHAIN else len(among) // 2
        middle = start + sum(x.shape[dim] for x in among[:cut])
        return where(
            within(at[dim], middle), element(at, among[:cut], start), element(at, among[cut:], middle)
        )

    return compute(
        call.shape, call.dtype, lambda *at: element(at, pieces, 0), names=pieces[0].names if pieces else ()
    )


@row("slice_scatter")
def _slice_scatter(
    call: Call, x: Array, src: Array, dim: int, start: int | None, end: Any, step: int
) -> Array:
    dim = axis_of(x, dim)
    if src.shape == x.shape or 0 in src.shape:
        return src if src.shape == x.shape else x
    first, count = _start(x, dim, start), src.shape[dim]

    def element(*at: Index) -> Value:
        inside = all_of(
            [within(at[dim], first + (count - 1) * step + 1, first), equal((at[dim] - first) % step, 0)]
        )
        return where(inside, cast(src[replaced(at, dim, (at[dim] - first) // step)], x.dtype), x[at])

    result, axes = compute(x.shape, x.dtype, element, names=x.names), new_axes(src.shape, x.names)
    places = replaced([index(axis) for axis in axes], dim, axes[dim] * step + first)
    result.as_update = x, Put((src[axes], True, *places), axes, adds=False)
    return result


@row("select_scatter")
def _select_scatter(call: Call, x: Array, src: Array, dim: int, index: int) -> Array:
    return _slice_scatter(call, x, reshaped(src, replaced(x.shape, axis_of(x, dim), 1)), dim, index, None, 1)


def padded(x: Array, before: Shape, shape: Shape, value: Any = 0, role: str = "") -> Array:
    """`before` is what each axis gains at its start, or loses if it is negative."""
    if tuple(shape) == x.shape and not any(n != 0 for n in before):
        return x

    def element(*at: Index) -> Value:
        inside = all_of(within(i, n + extent, n) for i, n, extent in zip(at, before, x.shape, strict=True))
        return where(inside, x[[i - n for i, n in zip(at, before, strict=True)]], value)

    return compute(shape, x.dtype, element, role, x.names)


def _gains(x: Array, pad: list[int]) -> list[int]:
    """PyTorch lists both ends of each axis, from the last axis back."""
    return [*[0] * (x.rank - len(pad) // 2), *pad[::2][::-1]]


@row("constant_pad_nd")
def _constant_pad(call: Call, x: Array, pad: list[int], value: Any) -> Array:
    return padded(x, _gains(x, pad), call.shape, cast(value, x.dtype))


@row(
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d"
)
def _edge_pad(call: Call, x: Array, padding: list[int]) -> Array:
    reflects = "reflection" in call.name
    return compute(call.shape, x.dtype, lambda *at: x[edge_sources(x, padding, reflects, at)], names=x.names)


def edge_sources(x: Array, padding: list[int], reflects: bool, at: Sequence[Index]) -> list[Value]:
    """Which element of x stands at `at`, once its edges are reflected or repeated."""
    template = "last - abs(last - abs(i))" if reflects else "clamp(i, 0, last)"
    shifted = zip((i - n for i, n in zip(at, _gains(x, padding), strict=True)), x.shape, strict=True)
    return [i if within(i, n) is True else formula(template, i=i, last=n - 1) for i, n in shifted]
