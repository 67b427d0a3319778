"""Quantized sums: narrow operands, times scales that stay the same for a block of terms in a row.

    C[i, j] += (A[i, k] * s[i, k // 128]) * (B[j, k] * t[j])

The operands leave the term for tiles of their own type. Each leaves behind a power of two that is about as
large as it can be, and which the sum takes back at its end:

    C[i, j] += A_shared[i, k] * B_shared[j, k] * ((512 * s[i, k // 128]) * (512 * t[j])) * 2⁻¹⁸

So the scales meet as the formula has them meet, and no product of them vanishes where the formula's does not.
One may newly overflow, and then the sum is taken again as it was written.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from nautilus.ir import dtypes, expr, intervals
from nautilus.ir.expr import Op, op
from nautilus.ir.index import Var
from nautilus.ir.intervals import Range
from nautilus.ir.node import Expr
from nautilus.ir.spans import fits, span
from nautilus.ir.tensor import Tensor
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import Factors, separated

_LARGEST_STAND_IN = 2.0**10  # two of them are still of ordinary size


def without_scales(formula: Formula, along: Var, block: int) -> tuple[Expr | None, Expr | None]:
    """The term as two products: of its operands, and of what stays the same within each block of `along`."""
    within = Var("within", block)
    place = {along: Var("block", along.most) * block + within}
    return separated(spread(formula.term), lambda part, _: within not in expr.substitute(part, place).vars)


def spread(term: Expr) -> Expr:
    """With each conversion of an integer product applied to its factors, where that changes nothing."""
    match term:
        case Op("mul" | "div" as name, operands) if expr.count_factors(term) <= expr.MOST_FACTORS:
            return op(name, *map(spread, operands))
        case Op("cast", (Op("mul", operands) as product,)) if product.dtype == "int32":
            if max(map(abs, span(product))) <= 2**24 and term.dtype in ("float32", "int64"):
                return op("mul", *(spread(expr.cast(x, term.dtype)) for x in operands))
    return term


def with_stand_in(term: Expr, operand: Expr, own: Range) -> tuple[Expr, float]:
    """The term with a power of two in the place of the factors that make up `operand`, and that number."""
    power = 2.0 ** math.ceil(math.log2(min(max(own.most, 1), _LARGEST_STAND_IN)))
    product = Factors.of(operand)
    first, *others = product.factors + product.divisors
    stand_ins = dict.fromkeys(others, 1.0) | {first: power}

    def replaced(node: Expr) -> Expr:
        if node in stand_ins:
            number, stand_ins[node] = stand_ins[node], 1
            return expr.const(number, node.dtype)
        is_product = isinstance(node, Op) and node.name in ("mul", "div")
        return node.map_children(replaced) if is_product else node

    return replaced(term), power


def may_vanish(operands: Sequence[Range], scales: Expr | None) -> bool:
    """An operand of any size has no stand-in that is as large, so it may have just one scale beside it."""
    if not scales:
        return False
    product = Factors.of(scales)
    are_bounded = all(own.most <= intervals.of_type("float16").most for own in operands)
    is_lone = len(product.factors) <= 1 and not product.divisors
    return not (are_bounded or (is_lone and any(own.least >= 2**-16 for own in operands)))


def exact_terms(operands: Collection[Range], accumulator: str) -> int:
    """How many products of such integers the tensor cores are sure to sum exactly."""
    room = 2**31 - 1 if accumulator == "int32" else 2**24
    are_whole = all(own.whole for own in operands)
    return int(room // max(math.prod(own.most for own in operands), 1)) if are_whole else 0


def as_stored(value: Expr, dtype: str, own: Range) -> Expr | None:
    """In a type that is sure to hold it. An integer type has no NaN, and a cast to FP8 stops an infinity."""
    if dtype in dtypes.HALVES:
        is_single = Factors.of(value) == Factors((value,))  # or its factors might vanish as they meet
        return expr.cast(value, dtype) if own.fits(dtype) and (own.whole or is_single) else None
    if (constant := expr.constant_value(value)) is not None:
        return expr.const(constant, dtype) if dtypes.represent(constant, dtype) == constant else None
    match value:
        case _ if value.dtype == dtype:
            return value
        case Op("where", (condition, *choices)) if value.dtype == "float32":
            chosen, other = (as_stored(choice, dtype, own) for choice in choices)
            return op("where", condition, chosen, other) if chosen and other else None
        case Op("cast", (inner,)) if value.dtype in ("float32", "int32", "int64", *dtypes.HALVES):
            is_exact = (value.dtype in dtypes.FLOATS) >= (inner.dtype in dtypes.FLOATS)
            if is_exact and (stored := as_stored(inner, dtype, own)):
                return stored
    is_small = value.dtype not in dtypes.FLOATS and dtype in dtypes.INTEGERS and fits(span(value), dtype)
    return expr.cast(value, dtype) if is_small else None


def merged(outer: Formula, tensor: Tensor, inner: Formula) -> Formula | None:
    """One sum for two, if the result `tensor` of the inner one is a factor of the outer one's term."""
    reads = [load for load in outer.loads if load.source is tensor]
    are_sums = outer.combiner == inner.combiner == "add" and not (outer.as_written or inner.as_written)
    if not are_sums or len(reads) != 1 or tensor.dtype != inner.term.dtype:
        return None
    factor, product = expr.cast(reads[0], outer.term.dtype), Factors.of(outer.term)
    others = [x for x in product.factors + product.divisors if x is not factor]
    if (
        product.factors.count(factor) != 1
        or factor in product.divisors
        or reads[0] in expr.loads(*others, outer.where)
    ):
        return None
    if factor is not reads[0] and not _cannot_wrap(inner):
        return None
    if not {*inner.reduce_axes}.isdisjoint(outer.axes + outer.reduce_axes):
        return None
    own = inner.at(dict(zip(inner.axes, reads[0].indices, strict=True)))
    term = expr.replace_nodes(outer.term, {factor: expr.cast(own.term, factor.dtype)})
    where = expr.all_of([outer.where, own.where])
    return replace(outer, term=term, reduce_axes=outer.reduce_axes + inner.reduce_axes, where=where)


def _cannot_wrap(total: Formula) -> bool:
    if total.term.dtype not in dtypes.INTEGERS:
        return False
    low, high = span(total.term)
    return fits((low * total.most_terms, high * total.most_terms), total.term.dtype)
