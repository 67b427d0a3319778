"""Which of a program's sums are only added up later, so that a schedule may add their operands first."""

from __future__ import annotations

import math
from collections.abc import Callable

from nautilus.analysis.masking import is_pure
from nautilus.ir import expr
from nautilus.ir.expr import Load, Op, Reduce
from nautilus.ir.index import Var
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Compute, Program
from nautilus.schedule.elimination import cheapest_order

Axes = frozenset[Var]


def summed_early(program: Program, written_out: Callable[[Expr], Expr]) -> dict[tuple[Compute, Expr], float]:
    """For such a sum and what is inside it, the share of its terms that the cheapest order takes."""
    summed: dict[object, Axes] = dict.fromkeys(program.results, frozenset())
    shares: dict[tuple[Compute, Expr], float] = {}
    for tensor in reversed(program.stages):
        along = {tensor.body: summed.get(tensor, frozenset()) if is_pure(tensor) else frozenset()}
        for node in reversed(list(expr.walk(tensor.body))):
            axes = along[node]
            for child in node.children:
                along[child] = along.get(child, passed := _passed(node, child, axes)) & passed
            if isinstance(node, Load) and isinstance(node.source, Compute):
                pairs = zip(node.source.axis, node.indices, strict=True)
                own = frozenset(axis for axis, at in pairs if at.vars and at.vars <= axes)
                summed[node.source] = summed.get(node.source, own) & own
            elif isinstance(node, Reduce) and _is_plain_sum(node) and (later := axes & node.vars):
                term = written_out(node.term)
                order = cheapest_order(term, [*node.axes, *sorted(later, key=lambda axis: axis.serial)])
                share = order.cost / max(math.prod(axis.extent for axis in term.vars), 1)
                inside = (x for x in expr.walk(node) if x is node or x.vars == node.term.vars)
                shares |= {(tensor, x): share for x in inside}
    return shares


def _passed(node: Expr, child: Expr, axes: Axes) -> Axes:
    """The axes over which the child is only summed, if the node is so over `axes`."""
    match node:
        case Reduce(_, term) if _is_plain_sum(node) and child is term:
            return axes.union(node.axes)
        case Op("add" | "sub"):
            return axes
        case Op("mul" | "div" as name, (left, right)) if left is not right:
            other = right if child is left else left
            if other.vars <= child.vars and (name == "mul" or child is left):
                return axes
    return frozenset()


def _is_plain_sum(node: Reduce) -> bool:
    return node.kind == "sum" and node.where is expr.TRUE and node.dtype == "float32"
