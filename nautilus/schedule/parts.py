"""The split form of reduction fusion: a maximum and the sums that read it, each taken in independent parts.

top_part[p] = max(x[p * n + j] for j)            top = max(top_part[p] for p)
sum_part[p] += g(x[p * n + j], top_part[p])      sum += sum_part[p] * repair(top_part[p], top)
"""

from __future__ import annotations

from dataclasses import replace

from nautilus.ir import expr
from nautilus.ir.expr import Load, all_of, op
from nautilus.ir.index import Var, index
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Compute, Tensor
from nautilus.schedule.formula import Formula
from nautilus.schedule.loops import below
from nautilus.schedule.regrouping import derived_axis
from nautilus.schedule.repairs import Repair
from nautilus.schedule.unnesting import is_at


def partial(formula: Formula, part: Var, span: int, run: int | None = None) -> Formula:
    """The reduction over one part of its axis, with the part as its first axis. Parts take `run` in turn."""
    (axis,) = formula.reduce_axes
    inner = derived_axis(axis, axis.name, span).plain
    place = part * run + inner + inner // run * (run * (part.extent - 1)) if run else part * span + inner
    shifted = formula.at({axis: place})
    where = all_of([below(place, axis.extent), shifted.where])
    return replace(shifted, axes=(part, *formula.axes), reduce_axes=(inner,), where=where)


def reading_part(formula: Formula, read: Load, extremes: Tensor) -> Formula:
    own = Load(extremes, (index(formula.axes[0]), *read.indices))
    return formula.map(lambda part: expr.replace_nodes(part, {read: own}))


def merged(formula: Formula, parts: Compute) -> Formula:
    part = parts.axis[0]
    return Formula(
        formula.axes, Load(parts, (index(part), *map(index, formula.axes))), formula.combiner, (part,)
    )


def repaired(merge: Formula, repair: Repair, extremes: Tensor, combiner: str) -> Formula:
    """A part whose terms were all masked counts for nothing, unless all parts are so."""
    final, own = repair.read, Load(extremes, (index(merge.reduce_axes[0]), *repair.read.indices))

    def unset(value: Expr) -> Expr:
        return op("eq", value, expr.identity(combiner, value.dtype))

    factor = expr.cast(repair.derivation.between(own, final), merge.term.dtype)
    masked = op("where", unset(final), merge.term, expr.const(0, merge.term.dtype))
    return replace(merge, term=op("where", unset(own), masked, op("mul", merge.term, factor)))


def searched(merge: Formula, final: Load, extremes: Tensor) -> Formula:
    """Only a part that holds the extreme can hold its place."""
    return replace(merge, where=is_at(Load(extremes, (index(merge.reduce_axes[0]), *final.indices)), final))
