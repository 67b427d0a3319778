"""Sums of squared deviations, which can be taken about their own mean and moved to any centre afterwards.

Σ (x - centre)²  =  Σ (x - mean)²  +  n * (mean - centre)²
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial, reduce

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Op, all_of, op
from nautilus.ir.index import index
from nautilus.ir.node import Expr
from nautilus.schedule.formula import Formula, NewStage, element_of
from nautilus.schedule.operands import Factors


@dataclass(frozen=True)
class Deviation:
    """A sum's term is this difference twice, and perhaps constants."""

    difference: Expr
    value: Expr
    centre: Expr  # the same for all terms
    count: Expr  # of the terms

    @staticmethod
    def of(formula: Formula) -> Deviation | None:
        if formula.combiner != "add" or formula.as_written or not (count := _count(formula)):
            return None
        product, summed = Factors.of(formula.term), formula.reduce_axes
        if any(expr.constant_value(divisor) is None and divisor.vars for divisor in product.divisors):
            return None
        match [factor for factor in product.factors if factor.vars or expr.loads(factor)]:
            case [Op("sub", sides) as difference, again] if again is difference:
                value, centre = sorted(sides, key=lambda side: side.vars.isdisjoint(summed))
                is_wide = difference.dtype in dtypes.FLOATS and difference.dtype not in dtypes.NARROW_FLOATS
                if is_wide and centre.vars.isdisjoint(summed):
                    return Deviation(difference, value, centre, expr.cast(count, difference.dtype))
        return None

    def about_the_mean(self, formula: Formula, new_stage: NewStage) -> Formula:
        """An elementwise formula for the sum, over two new stages that do not read the centre."""

        def term(difference: Expr) -> Expr:
            return expr.replace_nodes(formula.term, {self.difference: difference})

        mean = op("div", element_of(new_stage("total", replace(formula, term=self.value))), self.count)
        spread = new_stage("spread", replace(formula, term=term(op("sub", self.value, mean))))
        moved = op("add", element_of(spread), op("mul", term(op("sub", mean, self.centre)), self.count))
        nothing = expr.const(0, moved.dtype)
        return Formula(formula.axes, op("where", op("lt", nothing, self.count), moved, nothing))


def _count(formula: Formula) -> Expr | None:
    """None unless the conditions on the terms only end each axis early."""
    counts, condition = list[Expr](), formula.where
    for axis in formula.reduce_axes:
        lower, upper, rest = expr.bounds_on(axis, condition)
        if len(lower) > 1 or any(at.children or at.vars.intersection(formula.reduce_axes) for at in upper):
            return None
        ends: list[Expr] = [at + 1 for at in upper]
        length = op("max", reduce(partial(op, "min"), ends), index(0))
        counts.append(expr.cast(length, "float64" if formula.term.dtype == "float64" else "float32"))
        condition = all_of(rest)
    return reduce(partial(op, "mul"), counts) if counts and condition is expr.TRUE else None
