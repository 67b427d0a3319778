"""When a sum may share a loop with an unfinished maximum that it reads, and what then repairs it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from nautilus.algebra import Derivation, derive_repair
from nautilus.errors import ScheduleError
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load, Op, all_of, op
from nautilus.ir.index import Index
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import has_terms, masked, without_scale
from nautilus.schedule.unnesting import is_at


@dataclass(frozen=True)
class Repair:
    read: Load  # of the running maximum or minimum
    derivation: Derivation
    has_terms: Expr  # if so, and the maximum ends as -inf, the sum is NaN as in the formula


def find_repair(name: str, formula: Formula, running: Tensor, source: Formula) -> Repair:
    """For the stage `name`, which reads `running`. In both formulas, elementwise stages are written out."""

    def obstacle(cause: str, remedy: str = "") -> ScheduleError:
        return ScheduleError(f"{name} cannot be summed while {running.name} is unfinished: {cause}.", remedy)

    read, *others = [load for load in formula.loads if load.source is running]
    if formula.combiner != "add" or read.dtype not in dtypes.FLOATS:
        raise obstacle("only a sum of floats can be repaired")
    if others or read in expr.loads(formula.where) or not read.vars.isdisjoint(formula.reduce_axes):
        raise obstacle("it must read one element of it, in its term alone")
    derivation = derive_repair(formula.term, read, rising=source.combiner != "min")
    if derivation.factor is None:
        raise obstacle(derivation.obstacle, "If it is a common factor, factor_out moves it out of the sum.")
    if source.combiner not in ("max", "min") or source.term.dtype != running.dtype:
        raise obstacle("only an unrounded maximum or minimum can be read early")
    in_exponents = _varying_sources(powers_of(formula.term, read), formula)
    if not in_exponents <= _varying_sources([source.term], source):
        cause = "it is the extreme of other values than the sum's, so a term might overflow on the way"
        raise obstacle(cause)
    taken = has_terms(replace(formula, where=all_of([formula.where, *_zero_unless(formula.term, read)])))
    if taken is None:
        raise obstacle("data, not indices, decide whether it has any terms")
    return Repair(read, derivation, taken)


def is_search(formula: Formula, extreme: Tensor, source: Formula) -> bool:
    """Whether it is a minimum over just the places where the extreme stands, as in an argmax."""
    read, *others = [load for load in formula.loads if load.source is extreme]
    if (
        others
        or formula.combiner != "min"
        or source.combiner not in ("max", "min")
        or read in expr.loads(formula.term)
    ):
        return False
    own = source.at(
        dict(zip(source.axes + source.reduce_axes, read.indices + formula.reduce_axes, strict=True))
    )
    return formula.where is all_of([own.where, is_at(own.term, read)])


def powers_of(term: Expr, read: Load) -> list[Expr]:
    """The exponentials in `term` that depend on `read`."""
    powers = (
        node for node in expr.walk(term) if isinstance(node, Op) and node.name in ("exp", "exp2", "pow")
    )
    return [node for node in powers if read in expr.loads(node)]


def _varying_sources(parts: list[Expr], formula: Formula) -> set[object]:
    return {load.source for load in expr.loads(*parts) if not load.vars.isdisjoint(formula.reduce_axes)}


def needed_conditions(formula: Formula) -> list[Expr]:
    """Conditions without which a term leaves the reduction as it is, so that it may be skipped."""
    found = list(expr.conjuncts(formula.where))
    if formula.combiner == "add":
        found += _zero_unless(formula.term)
    elif formula.combiner in ("max", "min"):
        found += _fixed_unless(formula.term, -math.inf if formula.combiner == "max" else math.inf)
    return [part for condition in found for part in _as_inequalities(condition)]


def _as_inequalities(condition: Expr) -> list[Expr]:
    match condition:
        case Op("lt" | "le" as order, (Op("abs", (Index() as gap,)), Index() as bound)):
            return [op(order, gap, bound), op(order, -gap, bound)]
    return [condition]


@lru_cache(maxsize=4096)
def _zero_unless(node: Expr, despite: Load | None = None) -> list[Expr]:
    """Conditions without which `node` is 0; with `despite`, even if that read is -inf.

    That rules out exp(-inf - r), and a factor of 0 from data, as in dropout, since 0 × NaN is NaN.
    """
    match node:
        case Op("mul", operands) | Op("cast" | "neg", operands):
            return _each_once(_zero_unless(operand, despite) for operand in operands)
        case Op("div", (numerator, _)):
            return _zero_unless(numerator, despite)
        case Op("exp" | "exp2", (power,)) if not despite:
            return _fixed_unless(power, -math.inf)
    conditions, rest = masked(node, 0)
    if despite and despite not in expr.loads(rest):
        conditions = [condition for condition in conditions if not expr.loads(condition)]
    return conditions + _zero_unless(rest, despite) if conditions else []


@lru_cache(maxsize=4096)
def _fixed_unless(node: Expr, infinity: float) -> list[Expr]:
    """Conditions without which `node` is `infinity`."""
    match node:
        case Op("add" | "cast", operands) if node.dtype in dtypes.FLOATS:
            return _each_once(_fixed_unless(operand, infinity) for operand in operands)
        case Op("sub", (left, right)):
            return _each_once([_fixed_unless(left, infinity), _fixed_unless(right, -infinity)])
    if scaled := without_scale(node):
        return _fixed_unless(scaled[0], infinity)
    conditions, rest = masked(node, infinity)
    return conditions + _fixed_unless(rest, infinity) if conditions else []


def _each_once(lists: Iterable[list[Expr]]) -> list[Expr]:
    return list(dict.fromkeys(condition for conditions in lists for condition in conditions))
