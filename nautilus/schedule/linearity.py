"""A sum that is linear in another sum's result is one sum over the axes of both, and a rest.

    P[i, j] += A[i, k] * B[j, k]                y_terms[i] += A[i, k] * B[j, k] / 2
    y[i] += (P[i, j] + bias[j]) / 2             y_rest[()] += bias[j] / 2

Over j first, the terms take n² steps for n³. Both are in float64, since each may overflow where y does not.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nautilus.ir import expr
from nautilus.ir.expr import Load, Op, op
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule.elimination import fits_in_any_order, is_plain_sum, widened
from nautilus.schedule.formula import Formula
from nautilus.schedule.ranges import Ranges
from nautilus.schedule.regrouping import derived_axis

WIDE = "float64"


@dataclass(frozen=True)
class Expansion:
    terms: Formula
    rest: Formula | None

    @staticmethod
    def of(outer: Formula, tensor: Tensor, inner: Formula, ranges: Ranges) -> Expansion | None:
        """None unless `outer` reads the unrounded sum `inner` linearly, and float64 holds any order of it."""
        reads = [(x, guard) for x, guard in expr.guarded_loads(outer.term) if x.source is tensor]
        if not (is_plain_sum(outer) and is_plain_sum(inner)) or len(reads) != 1:
            return None
        read = reads[0][0]
        if not outer.term.dtype == inner.term.dtype == tensor.dtype == "float32" or any(
            x.children for x in read.indices
        ):
            return None
        summed = {x: derived_axis(x, f"{x.name}_within", x.extent).plain for x in inner.reduce_axes}
        element = widened(inner.at({**summed, **dict(zip(inner.axes, read.indices, strict=True))}), WIDE).term
        if not (parts := _parts(outer.term, read, element)):
            return None
        terms = replace(outer, term=parts[0], reduce_axes=(*outer.reduce_axes, *summed.values()))
        rest = None
        if (term := parts[1]) is not None:
            rest = replace(outer, term=term, axes=tuple(x for x in outer.axes if x in term.vars))
        fits = fits_in_any_order(terms, WIDE, ranges)
        return Expansion(terms, rest) if fits else None


def _parts(node: Expr, read: Load, element: Expr) -> tuple[Expr, Expr | None] | None:
    """`node` as a multiple of the read, with `element` in its place, and a rest."""
    if node is read:
        return element, None
    if not isinstance(node, Op) or node.name not in ("add", "sub", "mul", "div"):
        return None
    left, right = (read in expr.loads(operand) for operand in node.operands)
    own, other = node.operands if left else node.operands[::-1]
    if left == right or (right and node.name == "div") or not (parts := _parts(own, read, element)):
        return None
    (multiple, rest), other = parts, expr.cast(other, WIDE)
    if node.name in ("mul", "div"):
        return op(node.name, multiple, other), rest and op(node.name, rest, other)
    if node.name == "add":
        return multiple, op("add", rest, other) if rest else other
    if left:
        return multiple, op("sub", rest, other) if rest else op("neg", other)
    return op("mul", multiple, expr.const(-1, WIDE)), op("sub", other, rest) if rest else other
