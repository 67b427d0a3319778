"""Turns a read around: what a formula took from `X[subscripts]` is added to the gradient of X there.

That is a gather, with a sum over the indices that remain, wherever the subscripts can be solved. Otherwise
it is a scatter.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from nautilus.gradients.arithmetic import factored, only_if, times
from nautilus.gradients.cases import MOST_CASES, linear_cases
from nautilus.gradients.ragged import RowFinder
from nautilus.gradients.stages import Stages, reads_in_range
from nautilus.ir import expr
from nautilus.ir.dtypes import HALVES
from nautilus.ir.expr import TRUE, Load, Op, Put, Reduce, all_of, at_most, cast, conjuncts, const, substitute
from nautilus.ir.index import Var
from nautilus.ir.inversion import inverse
from nautilus.ir.node import Expr
from nautilus.schedule.formula import element_of


@dataclass(frozen=True)
class Flow:
    """At each value of `axes` at which `guard` holds, the product of `factors` flows back into `read`."""

    read: Load
    axes: tuple[Var, ...]
    guard: Expr
    factors: tuple[Expr, ...]
    has_gaps: bool = False  # it may be a 0 that stands for no flow, also where the guard holds

    def pieces(self) -> list[Flow]:
        """One for each case of its subscripts, if all are linear, as those of `X[min(i + 1, N - 1)]` are."""
        cases = [linear_cases(at) for at in self.read.indices]
        if math.prod(map(len, cases)) > MOST_CASES:
            return [self]
        pieces = []
        for choice in itertools.product(*cases):
            guard = all_of([*(condition for condition, _ in choice), self.guard])
            pieces.append(
                replace(self, read=Load(self.read.source, tuple(at for _, at in choice)), guard=guard)
            )
        return pieces


@dataclass(frozen=True)
class Share:
    """What one flow adds to an element: `value` if `guard` holds."""

    guard: Expr
    value: Expr
    has_gaps: bool


class Transposer:
    def __init__(self, stages: Stages) -> None:
        self.stages, self.rows = stages, RowFinder(stages)

    def share(self, flow: Flow, element: Sequence[Var]) -> Share:
        if solved := inverse(flow.read.indices, element, flow.axes):
            guard = all_of([solved.condition, substitute(flow.guard, solved.values)])
            factors = [substitute(factor, solved.values) for factor in flow.factors]
            share = self.summed(solved.free, guard, factors, flow.read.dtype)
            if reads_in_range(only_if(share.guard, share.value)):
                has_gaps = share.has_gaps or (flow.has_gaps and not solved.free)
                return Share(share.guard, share.value, has_gaps)
        updates = [axis for axis in flow.axes if axis in flow.read.vars]
        inner = [axis for axis in flow.axes if axis not in updates and not axis.vanishes]
        update = self.summed(inner, flow.guard, flow.factors, flow.read.dtype)
        put, shape = Put("add", flow.read.indices, update.value, update.guard), [x.extent for x in element]
        scatter = self.stages.scatter(f"d_{flow.read.source.name}_scattered", shape, updates, put)
        return Share(TRUE, element_of(scatter, *element), True)

    def summed(self, axes: Sequence[Var], guard: Expr, factors: Sequence[Expr], dtype: str) -> Share:
        """Factors that all terms share stand outside the sum, if it is known that there is a term."""
        if not axes:
            return Share(guard, reduce(times, factors), False)
        outer, inner, is_exact = _projected(guard, axes)
        steady, moving = zip(*(factored(factor, axes) for factor in factors), strict=True)
        common = reduce(times, steady)
        if not (is_exact and reads_in_range(only_if(outer, common))) and expr.loads(common):
            common, moving = const(1, common.dtype), tuple(factors)
        term = reduce(times, _for_tensor_cores(moving, dtype))
        inner = all_of([self.rows.bounds(axes, inner), inner])
        used = tuple(axis for axis in axes if axis in term.vars | inner.vars)
        total = Reduce("sum", term, used, inner) if used else term
        counts = (const(axis.extent, term.dtype) for axis in axes if axis not in used)
        return Share(outer, reduce(times, counts, times(total, common)), not is_exact)


def _for_tensor_cores(sides: Sequence[Expr], dtype: str) -> Sequence[Expr]:
    """In a matrix product for a 16-bit gradient, a side is rounded as the other one is, as in PyTorch."""
    is_narrow = [isinstance(x, Op) and x.name == "cast" and x.operands[0].dtype == dtype for x in sides]
    if (
        dtype not in HALVES
        or sum(is_narrow) != 1
        or any(a.vars <= b.vars for a, b in itertools.permutations(sides))
    ):
        return sides
    return [cast(cast(side, dtype), side.dtype) for side in sides]


def _projected(guard: Expr, axes: Sequence[Var]) -> tuple[Expr, Expr, bool]:
    """The parts of `guard` outside and inside a sum, and whether the outer one ensures that it has a term."""
    inside = [part for part in conjuncts(guard) if not part.vars.isdisjoint(axes)]
    is_exact = all(len(part.vars.intersection(axes)) == 1 for part in inside)
    outside = [part for part in conjuncts(guard) if part not in inside and not expr.loads(part)]
    for axis in axes:
        own = all_of(part for part in inside if part.vars.intersection(axes) == {axis})
        lower, upper, rest = expr.bounds_on(axis, own)
        outside += [at_most(low, high) for low in lower for high in upper if axis.extent != 0]
        outside += [expr.FALSE] * (axis.extent == 0)
        is_exact = is_exact and not rest
    for part in conjuncts(guard):
        if part.vars.isdisjoint(axes) and expr.loads(part):
            is_free = reads_in_range(all_of([*outside, part]))
            outside += [part] * is_free
            is_exact = is_exact and is_free
    return all_of(outside), all_of(part for part in conjuncts(guard) if part not in outside), is_exact
