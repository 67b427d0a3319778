"""How often each part of a formula must be evaluated, under the best schedule there is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from nautilus.analysis.sampling import depends_on_data, evaluate, points
from nautilus.ir import expr, ragged
from nautilus.ir.expr import Load, Op, Reduce
from nautilus.ir.expr.nodes import Ranked
from nautilus.ir.index import Var
from nautilus.ir.node import Expr
from nautilus.schedule.elimination import cheapest_order, is_plain_sum
from nautilus.schedule.formula import Formula
from nautilus.schedule.narrowing import progression
from nautilus.schedule.operands import Factors
from nautilus.schedule.prefixes import Prefix
from nautilus.schedule.repairs import needed_conditions

_MOST_POINTS = 1 << 16


def evaluations(
    root: Expr, axes: tuple[Var, ...], conditions: tuple[Expr, ...], written_out: Callable[[Expr], Expr]
) -> Iterator[tuple[Expr, float]]:
    """Each node, and how many of its values are needed; for a reduction, how many terms it takes."""
    guards = {root: set(conditions)}
    for node in reversed(list(expr.walk(root))):  # readers first
        if node not in guards:  # it is inside a reduction
            continue
        outer, own = tuple(axis for axis in axes if axis in node.vars), tuple(guards[node])
        if isinstance(node, Reduce):
            inner = outer + node.axes, within(own, node.vars.union(node.axes)) + expr.conjuncts(node.where)
            share = (
                _needed_share(Formula(outer, written_out(node.term), "add", node.axes, node.where), inner[1])
                if node.kind == "sum"
                else 1
            )
            most = _most_terms(node, outer, written_out(node.term))
            yield node, min(holding(*inner) * share, most)
            for part, times in evaluations(node.term, *inner, written_out):
                is_own = part.vars <= set(inner[0]) and not isinstance(part, Reduce)  # not of an inner one
                needed = times if isinstance(part, Load) else times * share
                yield part, min(needed, most) if is_own else needed
            for part, times in evaluations(node.where, inner[0], within(own, node.vars), written_out):
                yield part, min(times, most) if isinstance(part, Op) else times
        else:
            yield node, holding(outer, within(own, node.vars))
            for child, guard in expr.guarded_children(node):
                wanted = guards[node].union(expr.conjuncts(guard))
                guards[child] = guards.get(child, wanted) & wanted


def _most_terms(node: Reduce, outer: tuple[Var, ...], term: Expr) -> int:
    """Bounds from data leave their usual share. One pass over the terms serves all ranks, or all prefixes."""
    shared = node.rank.vars - term.vars if isinstance(node, Ranked) else frozenset()
    if node.kind in expr.COMBINERS and not shared:
        factors = Factors.of(term).factors if node.kind == "sum" else ()
        varying = [x for x in factors if not x.vars.isdisjoint(node.axes)]
        for own in [term, *varying][: 1 + (len(varying) == 1)]:  # the other factors can be applied afterwards
            if prefix := Prefix.of(Formula(outer, own, expr.COMBINERS[node.kind], node.axes, node.where)):
                shared = frozenset([prefix.axis])
    return math.prod(x.extent for x in outer if x not in shared) * ragged.usual_terms(node.axes, node.where)


def _needed_share(total: Formula, known: tuple[Expr, ...]) -> float:
    """Of a sum's terms where `known` holds: those that are left once a loop steps over zeros, or in its
    cheapest steps."""
    axes = total.axes + total.reduce_axes
    runs = [run for axis in total.reduce_axes if (run := progression(total, axis))]
    if named := [run.axis.extent for run in runs if run.start.children]:
        return 1 / math.prod(named)
    if runs:
        terms = holding(axes, known)
        return min(holding(axes, (*known, *needed_conditions(total))) / terms, 1) if terms else 1
    if is_plain_sum(total) and (order := cheapest_order(total.term, total.reduce_axes)).axes:
        return order.cost / math.prod(axis.extent for axis in axes)
    return 1


def within(conditions: tuple[Expr, ...], axes: frozenset[Var]) -> tuple[Expr, ...]:
    """What they say of `axes`. In an inequality, the other axes take the values that suit it best."""
    kept = []
    for condition in conditions:
        if condition.vars <= axes:
            kept.append(condition)
        elif (slack := expr.slack(condition)) is not None:
            others = slack.part(lambda atom: not atom.vars <= axes)
            kept.append(expr.at_most(others - others.hi, slack))
    return tuple(kept)


def holding(axes: tuple[Var, ...], conditions: tuple[Expr, ...]) -> float:
    known = expr.all_of(condition for condition in conditions if not depends_on_data(condition))
    share = float(np.mean(evaluate(known, points(known.vars, _MOST_POINTS))))
    return math.prod(axis.extent for axis in axes) * share
