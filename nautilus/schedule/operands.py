"""Takes a reduction's term apart by which axes each part uses."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import MOST_FACTORS, TRUE, Load, Op, all_of, at_most, count_factors, less, op
from nautilus.ir.index import Computed, Index, Quotient, Var
from nautilus.ir.node import Expr
from nautilus.ir.ragged import Stretch
from nautilus.ir.tensor import Tensor
from nautilus.schedule.formula import Formula


@dataclass(frozen=True)
class Factors:
    factors: tuple[Expr, ...]
    divisors: tuple[Expr, ...] = ()

    @staticmethod
    def of(term: Expr) -> Factors:
        match term:
            case Op("mul", (left, right)) if count_factors(term) <= MOST_FACTORS:
                first, second = Factors.of(left), Factors.of(right)
                return Factors(first.factors + second.factors, first.divisors + second.divisors)
            case Op("div", (left, right)):
                first = Factors.of(left)
                return Factors(first.factors, (*first.divisors, right))
        return Factors((term,))

    def __bool__(self) -> bool:
        return bool(self.factors or self.divisors)

    def value(self, start: Expr | None = None) -> Expr:
        """The product, after `start` if that is given."""
        factors = (
            (start, *self.factors) if start else self.factors or (expr.const(1, self.divisors[0].dtype),)
        )
        total = functools.reduce(functools.partial(op, "mul"), factors)
        return functools.reduce(functools.partial(op, "div"), self.divisors, total)


def separated(term: Expr, goes: Callable[[Expr, bool], bool]) -> tuple[Expr | None, Expr | None]:
    """A product as two: of the parts that stay, and of those that go. Both keep the grouping of `term`.

    `goes` is asked of each part, with whether it divides.
    """
    match term:
        case Op("mul", operands) if count_factors(term) <= MOST_FACTORS:
            first, second = (separated(operand, goes) for operand in operands)
            staying, going = (
                op("mul", a, b) if a and b else a or b for a, b in zip(first, second, strict=True)
            )
            return staying, going
        case Op("div", (left, divisor)):
            staying, going = separated(left, goes)
            if goes(divisor, True):
                return staying, op("div", going or expr.const(1, term.dtype), divisor)
            return op("div", staying or expr.const(1, term.dtype), divisor), going
    return (None, term) if goes(term, False) else (term, None)


def by_axes(term: Expr, axes: Collection[Var]) -> tuple[Expr | None, Expr | None]:
    """A product as two: of the parts that use one of `axes`, and of the rest."""
    return separated(term, lambda part, _: part.vars.isdisjoint(axes))


def common_factor(formula: Formula) -> tuple[Expr, Factors] | None:
    """The term without the factors that all terms share, and those factors."""
    if formula.combiner == "add":
        varying, fixed = by_axes(formula.term, formula.reduce_axes)
        is_plain = has_terms(formula) is not None and not formula.as_written
        return (varying, without_ones(Factors.of(fixed))) if varying and fixed and is_plain else None
    if formula.combiner not in ("max", "min") or formula.term.dtype not in dtypes.FLOATS:
        return None
    match formula.term:  # a positive constant keeps the order, and an infinity as it is
        case Op("where", (condition, chosen, other)) if _is_infinite(other):
            found = common_factor(replace(formula, term=chosen))
            return found and (op("where", condition, found[0], other), found[1])
        case Op("where", (condition, chosen, other)) if _is_infinite(chosen):
            found = common_factor(replace(formula, term=other))
            return found and (op("where", condition, chosen, found[0]), found[1])
    return without_scale(formula.term)


def without_ones(product: Factors) -> Factors:
    """Without the numerator that a lone divisor was given."""
    needed = tuple(x for x in product.factors if not (product.divisors and expr.constant_value(x) == 1))
    return replace(product, factors=needed)


def without_scale(value: Expr) -> tuple[Expr, Factors] | None:
    """(x, c) for x times, or divided by, a positive constant."""
    if isinstance(value, Op) and value.name in ("mul", "div"):
        left, right = value.operands
        if _is_positive(right):
            return left, Factors((right,)) if value.name == "mul" else Factors((), (right,))
        if _is_positive(left) and value.name == "mul":
            return right, Factors((left,))
    return None


def _is_infinite(value: Expr) -> bool:
    return expr.constant_value(value) in (math.inf, -math.inf)


def _is_positive(value: Expr) -> bool:
    return 0 < (expr.constant_value(value) or 0) < math.inf


def masked(node: Expr, fill: float) -> tuple[list[Expr], Expr]:
    """(conditions, x) for `x if all(conditions) else fill`."""
    match node:
        case Op("where", (condition, kept, other)) if expr.constant_value(other) == fill:
            return list(expr.conjuncts(condition)), kept
        case Op("where", (condition, other, kept)) if expr.constant_value(other) == fill:
            return _all_false(condition), kept
    return [], node


def _all_false(condition: Expr) -> list[Expr]:
    if isinstance(condition, Op) and condition.name == "or":
        return [part for operand in condition.operands for part in _all_false(operand)]
    return [op("not", condition)]


def has_terms(formula: Formula) -> Expr | None:
    """The condition under which the reduction takes at least one term; None if it cannot be put simply."""
    condition = formula.where
    for axis in formula.reduce_axes:
        lower, upper, rest = expr.bounds_on(axis, condition)
        if not all(axis not in part.vars or is_length(part, axis) for part in rest):
            if not all(axis not in part.vars or Stretch.of(axis, part) for part in rest):
                return None
            stretch = Stretch.of(axis, all_of(rest))
            assert stretch
            lower, upper = [*lower, *stretch.starts], [*upper, *(stop - 1 for stop in stretch.stops)]
            rest = [part for part in rest if axis not in part.vars]
        rest = [expr.substitute(part, {axis: first}) for part in rest for first in lower]
        condition = all_of([*rest, *itertools.starmap(at_most, itertools.product(lower, upper))])
    return condition


def is_length(condition: Expr, axis: Var) -> bool:
    """As `j < n[b]` is, which holds for the first `j` if it holds for any."""
    match condition:
        case Op("lt" | "le", (Index() as place, length)):
            moving = [term for term in place.terms if axis in term[0].vars]
            rising = [x.operand.atom if isinstance(x, Quotient) else x for x, weight in moving if weight > 0]
            return rising == [axis] * max(len(moving), 1) and axis not in length.vars
    return False


def operands_within(formula: Formula, axes: Collection[Var]) -> list[Expr]:
    """The largest parts of the term that use only `axes`, read memory, and change along the reduction."""
    found: dict[Expr, None] = {}
    seen: set[tuple[Expr, bool]] = set()

    def visit(node: Expr, guarded: bool) -> None:
        if (node, guarded) in seen or node.vars.isdisjoint(formula.reduce_axes) or isinstance(node, Index):
            return
        seen.add((node, guarded))
        if node.vars <= set(axes) and expr.loads(node) and not (guarded and needs_outer_guard(node)):
            found[narrowed(node)] = None
        else:
            for child, condition in expr.guarded_children(node):
                visit(child, guarded or condition is not TRUE)

    visit(formula.term, formula.where is not TRUE)
    # A part comes before any that also stands inside it, so that they can be replaced in this order.
    return sorted(found, key=lambda part: sum(part in expr.walk(other) for other in found))


def narrowed(value: Expr) -> Expr:
    """Without the cast that only widens it for arithmetic."""
    match value:
        case Op("cast", (inner,)) if dtypes.arithmetic_type(inner.dtype) == value.dtype:
            return inner
    return value


def axes_in_memory_order(operand: Expr, axes: Iterable[Var]) -> tuple[Var, ...]:
    """The operand's axes, ordered as in the subscripts of its largest read."""
    largest = max(expr.loads(operand), key=lambda load: len(load.vars))

    def position(axis: Var) -> tuple[int, int]:
        dimension = max((number for number, at in enumerate(largest.indices) if axis in at.vars), default=-1)
        return dimension, axis.extent

    return tuple(sorted((axis for axis in axes if axis in operand.vars), key=position))


def in_bounds_everywhere(operand: Expr) -> Expr:
    """With a guard on each load that could leave its tensor, once it is out from under the term's guards."""

    def guard(node: Expr) -> Expr | None:
        if not (isinstance(node, Load) and isinstance(node.source, Tensor)):
            return None
        if any(var.extent == 0 for var in node.vars):  # it is never made, and a guard would hide the read
            return None
        pairs = zip(node.indices, node.source.shape, strict=True)
        inside = all_of(bound for at, extent in pairs for bound in (at_most(0, at), less(at, extent)))
        return op("where", inside, node, expr.const(0, node.dtype))

    return expr.rewrite(operand, guard)


def is_guarded(operand: Expr, formula: Formula) -> bool:
    """Whether a condition from outside `operand` stands over one of its reads."""
    own = set(expr.guarded_loads(operand))
    reads = (pair for pair in expr.guarded_loads(formula.term) if pair[0] in dict(own))
    return formula.where is not TRUE or not own.issuperset(reads)


def needs_outer_guard(operand: Expr) -> bool:
    """Whether a computed subscript might be in range only under a condition from outside `operand`."""
    for load, guard in expr.guarded_loads(operand):
        assert isinstance(load.source, Tensor)
        for at, extent in zip(load.indices, load.source.shape, strict=True):
            for value in at.children:
                zero, end = expr.const(0, value.dtype), expr.const(extent, value.dtype)
                bounds = {op("le", zero, value), op("lt", value, end)}
                if not (isinstance(at.atom, Computed) and bounds <= set(expr.conjuncts(guard))):
                    return True
    return False


def has_computed_subscript(root: Expr) -> bool:
    indices = (node for node in expr.walk(root) if isinstance(node, Index))
    return any(isinstance(atom, Computed) for subscript in indices for atom in subscript.atoms())
