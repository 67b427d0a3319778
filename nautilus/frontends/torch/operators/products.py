"""Products of matrices. PyTorch's decompositions bring `linear`, `matmul` and `einsum` to these."""

from __future__ import annotations

from typing import Any

from nautilus.frontends.torch.operators.table import Call, Refusal, row
from nautilus.frontends.torch.terms import Array, Value, cast, compute, formula, product, total
from nautilus.ir.dtypes import FLOATS
from nautilus.ir.index import Index, Var, index

_SCALED_BLOCK = 128


@row("mm bmm _int_mm")
def _product(call: Call, x: Array, mat2: Array, out_dtype: Any = None) -> Array:
    return _added(call, None, x, mat2)


@row("_scaled_mm")
def _scaled_mm(
    call: Call,
    x: Array,
    mat2: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None,
    out_dtype: Any,
    use_fast_accum: bool,
) -> Array:
    k = Var("k", x.shape[-1])

    def element(i: Index, j: Index) -> Value:
        a, b = _scale_at(scale_a, x, i, index(k)), _scale_at(scale_b, mat2, index(k), j)
        if any(scale.rank == 2 and scale.shape[axis] != 1 for scale, axis in ((scale_a, 1), (scale_b, 0))):
            value = total(formula("(x * a) * (y * b)", x=x[i, k], a=a, y=mat2[k, j], b=b), [k])
        else:
            value = formula("value * a * b", value=total(x[i, k] * mat2[k, j], [k]), a=a, b=b)
        return value if bias is None else formula("value + bias", value=value, bias=bias.broadcast((i, j)))

    return compute(call.shape, call.dtype, element)


def _scale_at(scale: Array, operand: Array, *at: Index) -> Value:
    """Along each axis there is one scale in all, one for each element, or one for each block."""
    if all(extent == 1 for extent in scale.shape):
        return scale[tuple(0 for _ in scale.shape)]
    places = []
    for place, count, extent in zip(at, scale.shape, operand.shape, strict=False):
        ways = ((1, index(0)), (extent, place), (-(-extent // _SCALED_BLOCK), place // _SCALED_BLOCK))
        places += [own for expected, own in ways if count == expected][:1]
    if scale.rank != 2 or len(places) != 2 or scale.dtype != "float32":
        raise Refusal(f"its scales are not float32 by tensor, row, column or block of {_SCALED_BLOCK}")
    return scale[tuple(places)]


@row("addmm")
def _addmm(
    call: Call, x: Array, mat1: Array, mat2: Array, beta: Any, alpha: Any, out_dtype: Any = None
) -> Array:
    return _added(call, x, mat1, mat2, beta, alpha)


@row("baddbmm addbmm")
def _baddbmm(call: Call, x: Array, batch1: Array, batch2: Array, beta: Any, alpha: Any) -> Array:
    return _added(call, x, batch1, batch2, beta, alpha)


@row("mv dot vdot")
def _with_vector(call: Call, x: Array, vec: Any = None, tensor: Any = None, other: Any = None) -> Array:
    vector, k = vec or tensor or other, Var("k", x.shape[-1])
    return compute(call.shape, call.dtype, lambda *at: total(x[*at, k] * vector[k], [k]))


@row("_trilinear")
def _trilinear(
    call: Call, i1: Array, i2: Array, i3: Array, expand1: list[int], expand2: list[int], expand3: list[int],
    sumdim: list[int], unroll_dim: int,
) -> Array:  # fmt: skip
    """Of `bilinear`. Each factor lacks the dimensions that it names."""
    dims = range(i1.rank + len(expand1))
    factors = [
        (x, [n for n in dims if n not in gaps]) for x, gaps in ((i1, expand1), (i2, expand2), (i3, expand3))
    ]
    summed = {n: Var("k", x.shape[own.index(n)]) for x, own in factors for n in sumdim if n in own}

    def element(*at: Index) -> Value:
        places = dict(zip((n for n in dims if n not in sumdim), at, strict=True)) | summed
        return total(product(x[[places[n] for n in own]] for x, own in factors), summed.values())

    return compute(call.shape, call.dtype, element)


def _added(call: Call, bias: Array | None, left: Array, right: Array, beta: Any = 0, alpha: Any = 1) -> Array:
    """With `beta` 0 the bias is not read, so a NaN in it has no effect. addbmm also sums over the batch."""
    k, summed = Var("k", left.shape[-1]), [Var("b", left.shape[0])] * (left.rank > len(call.shape))

    if call.dtype not in FLOATS:  # PyTorch converts the factors too
        beta, alpha = (int(x) if isinstance(x, float) else x for x in (beta, alpha))

    def element(*at: Index) -> Value:
        *batch, i, j = [*map(index, summed), *at]
        value = total(left[*batch, i, k] * right[*batch, k, j], [*summed, k])
        if bias is None or beta == 0:
            return formula("alpha * value", alpha=alpha, value=value)
        added = cast(bias.broadcast(at), call.wide)
        return formula("alpha * value + beta * bias", alpha=alpha, value=value, beta=beta, bias=added)

    return compute(call.shape, call.dtype, element)
