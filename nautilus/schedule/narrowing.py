"""Solves a reduction's conditions for one of its axes, so that its loop leaves out the terms that they do.

    (y - r) % 2 == 0           r = y % 2 + 2 * r'           half as many steps
    y == 2 * i + r             r = y - 2 * i                one step
    0 <= y - 2 * i < 4         i = y // 2 - 1 + i'          two steps
    j == label[i]              j = label[i]                 one step

The conditions stay in the formula, where most of them then fold away. So a solution needs only to cover
every term that counts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Op, all_of, at_most, less, op
from nautilus.ir.index import Atom, Computed, Index, Quotient, Remainder, Var, index
from nautilus.ir.node import Expr
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import has_computed_subscript, in_bounds_everywhere
from nautilus.schedule.regrouping import derived_axis
from nautilus.schedule.repairs import needed_conditions


@dataclass(frozen=True)
class Progression:
    """The values `start`, `start + step` and so on of an axis."""

    axis: Var
    start: Index
    step: int
    count: int
    is_aligned: bool = False  # all phases of an output read the same window

    @property
    def is_fixed(self) -> bool:
        """Whether it is one phase of its axis, the same whatever the other axes are."""
        return (
            self.step > 1 and not self.start.terms and 0 <= self.start.offset < min(self.step, self.axis.most)
        )

    def applied_to(self, formula: Formula) -> Formula:
        """An axis that is left with one value goes, unless it is the last."""
        new = derived_axis(self.axis, self.axis.name, self.count)
        is_dropped = self.count == 1 and len(formula.reduce_axes) > 1
        value = self.start if self.count == 1 else self.start + new * self.step
        axes = [new if axis is self.axis else axis for axis in formula.reduce_axes]
        moved = formula.at({self.axis: value})
        where = all_of([at_most(0, value), less(value, self.axis.extent), moved.where])
        kept = tuple(axis for axis in axes if not (is_dropped and axis is new))
        return replace(moved, reduce_axes=kept, where=where).map(lambda x: expr.map_indices(x, _shortest))

    def reorders(self, formula: Formula) -> bool:
        """It does if it follows an axis whose loop is inside its own."""
        return not self.start.vars.isdisjoint(formula.reduce_axes[formula.reduce_axes.index(self.axis) :])


def progression(formula: Formula, axis: Var, aligned: bool = False) -> Progression | None:
    """The shortest that holds every term which counts; None if that is the whole axis.

    At equal length, one from `y % n` or `y // n` wins over one from `(y + 1) % n` or `(y + 1) // n`. All
    phases of y then read the same window. With `aligned` it wins at any length.
    """
    conditions = [x for x in needed_conditions(formula) if axis in x.vars and not expr.loads(x)]
    zeros = [gap for gap in map(_zero_where, conditions) if gap is not None]
    slacks = [slack for slack in map(expr.slack, conditions) if slack is not None and not slack.children]
    found = [*_congruences(axis, zeros), *_windows(axis, [*slacks, *zeros, *(-gap for gap in zeros)])]
    found += _named_by_data(formula, axis)
    shorter = (x for x in found if x.count < axis.extent and x.is_aligned >= aligned)
    return min(shorter, key=lambda x: x.count, default=None)


def _named_by_data(formula: Formula, axis: Var) -> Iterator[Progression]:
    """The one term that `j == label[i]` leaves. The condition stays, for a label outside the axis."""
    if axis not in formula.reduce_axes or axis.is_dynamic:
        return
    for condition in needed_conditions(formula):
        if isinstance(condition, Op) and condition.name == "eq":
            for place, data in itertools.permutations(condition.operands):
                is_axis = (
                    place in (index(axis), expr.cast(index(axis), place.dtype)) and axis not in data.vars
                )
                is_readable = in_bounds_everywhere(data) is data and not has_computed_subscript(data)
                if is_axis and data.dtype in dtypes.INTEGERS and expr.loads(data) and is_readable:
                    wide = expr.cast(data, "int64" if data.dtype == "int64" else "int32")
                    low, high = (expr.const(x, wide.dtype) for x in (0, axis.hi))
                    start = expr.cast(op("min", op("max", wide, low), high), "int32")
                    yield Progression(axis, index(Computed(start, 0, axis.hi)), 1, 1)


def _zero_where(condition: Expr) -> Index | None:
    """An index that is 0 wherever the condition holds."""
    match condition:
        case Op("eq", (Index() as left, Index() as right)) | Op(
            "not", (Op("ne", (Index() as left, Index() as right)),)
        ):
            gap = _shortest(left - right)
        case _ if (slack := expr.slack(condition)) is not None and slack.hi == 0:
            gap = slack
        case _:
            return None
    return None if gap.children else gap


def _congruences(axis: Var, zeros: list[Index]) -> Iterator[Progression]:
    for gap in zeros:
        match gap.terms:
            case [(Remainder(operand, divisor), 1 | -1 as sign)] if found := _linear_in(axis, operand):
                weight, rest = found[0], found[1] + gap.offset * sign  # weight * axis + rest is a multiple
                common = math.gcd(weight, divisor)
                step, turn = divisor // common, -1 if weight > 0 else 1
                start = rest * turn // common * pow(abs(weight) // common, -1, step) % step
                if abs(weight) == 1 and [abs(own) for _, own in rest.terms] == [1]:
                    ((atom, own),) = (rest * turn).terms
                    aligned = atom % step * own + rest.offset * turn
                    aligned -= aligned.hi // step * step
                    yield Progression(axis, aligned, step, -((aligned.lo - axis.extent) // step), True)
                yield Progression(axis, start, step, -(-axis.extent // step))


def _windows(axis: Var, slacks: list[Index]) -> Iterator[Progression]:
    """Between a lower and an upper bound that move together."""
    bounds = [(slack, *found) for slack in slacks if (found := _linear_in(axis, slack))]
    for (lower, weight, _), (upper, _, rest) in itertools.permutations(bounds, 2):
        if weight > 0 and not (width := lower + upper).terms and width.offset >= 0:
            first, last = -((width.offset - rest.offset) // weight), (rest.offset + weight - 1) // weight
            yield Progression(axis, (rest - rest.offset) // weight + first, 1, last - first + 1, True)
            count = width.offset // weight + 1
            yield Progression(axis, rest // weight - count + 1, 1, count)


def _linear_in(axis: Var, value: Index) -> tuple[int, Index] | None:
    """(weight, rest) with value = weight * axis + rest."""
    weight = dict(value.terms).get(axis, 0)
    rest = value - axis * weight
    return (weight, rest) if weight and axis not in rest.vars else None


def _shortest(value: Index) -> Index:
    """With `x - x % n` as `x // n * n`, and `x - x // n * n` as `x % n`."""
    value = value.replace(_with_shortest_operands)
    for atom, weight in value.terms:
        match atom:
            case Remainder(x, n):
                other = value - atom * weight + x * weight - x // n * n * weight
            case Quotient(x, n) if weight % n == 0:
                other = value - atom * weight + (x - x % n) * (weight // n)
            case _:
                continue
        if len(list(other.atoms())) < len(list(value.atoms())):
            return _shortest(other)
    return value


def _with_shortest_operands(atom: Atom) -> Index:
    return atom.rebuild(*map(_shortest, atom.operands)) if atom.operands else index(atom)
