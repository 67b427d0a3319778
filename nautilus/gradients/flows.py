"""What flows back from a stage into each of its reads, by the kind of the stage."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from nautilus.gradients.arithmetic import negative, over, times, without_divisors
from nautilus.gradients.forward import reduction_of
from nautilus.gradients.partials import partials
from nautilus.gradients.stages import Stages, reads_in_range
from nautilus.gradients.transposing import Flow
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import TRUE, Load, Op, Put, Ranked, Reduce, all_of, cast, const, less, op, substitute
from nautilus.ir.index import Index, Var, flatten, index, unflatten
from nautilus.ir.node import Expr
from nautilus.ir.scatter import riding, told_apart
from nautilus.ir.tensor import Compute, Scatter, Tensor, with_own_reads
from nautilus.schedule.formula import element_of


@dataclass(frozen=True)
class Adjoint:
    """The gradient by a stage, in terms of its axes. No output depends on an element outside `support`."""

    tensor: Tensor
    support: Expr = TRUE
    has_gaps: bool = False  # inside it too, a 0 may mean that no output depends on the element


class Backward:
    def __init__(self, stage: Compute, adjoint: Adjoint, active: Container[Tensor], stages: Stages) -> None:
        self.stage, self.adjoint, self.active, self.stages = stage, adjoint, active, stages
        self.body = stage.put if isinstance(stage, Scatter) else with_own_reads(stage)
        self.dtype = "float64" if any(x.dtype == "float64" for x in expr.walk(self.body)) else "float32"
        self.seed = cast(element_of(adjoint.tensor, *stage.axis), self.dtype)
        self.result = element_of(stage)

    def flows(self) -> Iterator[Flow]:
        if isinstance(self.stage, Scatter):
            return self.of_scatter(self.stage)
        if not (reduction := reduction_of(self.body)):
            return self.of_map()
        if reduction.dtype not in dtypes.FLOATS:
            return iter(())
        by_kind = {"sum": self.of_sum, "prod": self.of_product}
        return by_kind.get(reduction.kind, self.of_extreme)(reduction)

    def through(self, formula: Expr, axes: Sequence[Var], guard: Expr, *factors: Expr) -> Iterator[Flow]:
        """The first factor is the adjoint. The others join the derivative, as a product's other side."""
        for read, partial in partials(formula, self.active, self.dtype).items():
            slope = reduce(times, factors[1:], partial.value)
            selects = isinstance(partial.value, Op) and partial.value.name == "where"
            own = all_of([guard, partial.guard])
            flow = Flow(read, tuple(axes), own, (factors[0], slope), selects or self.adjoint.has_gaps)
            is_exposed = self.adjoint.has_gaps and partial.is_singular and read.source is not self.stage
            yield _with_gaps_kept(flow) if is_exposed and formula.vars <= read.vars else flow

    def of_map(self) -> Iterator[Flow]:
        is_kept = self.stage.dtype == self.dtype and isinstance(self.body, Op)
        for flow in self.through(self.body, self.stage.axis, self.adjoint.support, self.seed):
            known = {self.body: self.result} if is_kept else {}
            yield replace(flow, factors=tuple(expr.replace_nodes(x, known) for x in flow.factors))

    def of_sum(self, total: Reduce) -> Iterator[Flow]:
        """The derivative by a divisor of all terms is -total / divisor, which takes no further sum."""
        axes, support = self.stage.axis, self.adjoint.support
        term, divisors = without_divisors(total.term, total.axes)
        if not all(map(reads_in_range, divisors)):
            term, divisors = total.term, []
        shared = reduce(over, (cast(x, self.dtype) for x in divisors), const(1, self.dtype))
        yield from self.through(term, (*axes, *total.axes), all_of([support, total.where]), self.seed, shared)
        for divisor in divisors:
            has_terms = op("ne", divisor, const(0, divisor.dtype)) if total.may_be_empty else TRUE
            slope = negative(over(cast(self.result, self.dtype), cast(divisor, self.dtype)))
            yield from self.through(divisor, axes, all_of([support, has_terms]), self.seed, slope)

    def of_product(self, product: Reduce) -> Iterator[Flow]:
        """By the terms before each and those after it, since a division would fail at a 0."""
        number, (own, other) = _numbers(product), (_flattened(product) for _ in range(2))
        place, sides = own.axes[0], []
        for side, is_there in ("before", less(other.axes[0], place)), ("after", less(place, other.axes[0])):
            part = other.over(other.axes, other.term, all_of([is_there, other.where]))
            read = self.stages.element(f"{self.stage.name}_{side}", (*self.stage.axis, place), part)
            sides.append(cast(substitute(read, {place: number}), self.dtype))
        guard = all_of([self.adjoint.support, product.where])
        return self.through(product.term, (*self.stage.axis, *product.axes), guard, self.seed, *sides)

    def of_extreme(self, extreme: Reduce) -> Iterator[Flow]:
        """The first of equal terms takes all. A position, unlike a value, cannot be lost to rounding."""
        axes, flat = self.stage.axis, _flattened(extreme)
        guards = [self.adjoint.support, extreme.where]
        search = Reduce(f"arg{extreme.kind}", flat.term, flat.axes, flat.where)
        if isinstance(extreme, Ranked):
            search = Ranked(search.kind, flat.term, flat.axes, flat.where, extreme.rank)
            if extreme.may_be_empty:
                count = Reduce("sum", index(1), flat.axes, flat.where)
                guards.append(
                    op("lt", extreme.rank, self.stages.element(f"{self.stage.name}_terms", axes, count))
                )
        guards.append(op("eq", _numbers(extreme), self.stages.element(f"{self.stage.name}_at", axes, search)))
        return self.through(extreme.term, (*axes, *extreme.axes), all_of(guards), self.seed)

    def of_scatter(self, stage: Scatter) -> Iterator[Flow]:
        put, guard = stage.put, stage.put.where
        if put.merge != "add" and not told_apart(put.at).issuperset(
            x for x in stage.updates if not x.vanishes
        ):
            along = riding(put, stage.updates)
            rivals = [axis for axis in stage.updates if axis not in along]
            dimensions = [n for n in range(len(put.at)) if n not in along.values()]
            at, number = tuple(put.at[n] for n in dimensions), flatten(rivals, (x.extent for x in rivals))
            shape = [stage.shape[n] for n in dimensions]
            last = self.stages.scatter(
                f"{stage.name}_last", shape, rivals, Put("last", at, number, put.where)
            )
            guard = all_of([guard, op("eq", Load(last, at), number)])
        seed = cast(Load(self.adjoint.tensor, put.at), self.dtype)
        has_gaps = self.adjoint.support is not TRUE
        flows = self.through(put.value, stage.updates, guard, seed)
        return (replace(flow, has_gaps=flow.has_gaps or has_gaps) for flow in flows)


def _with_gaps_kept(flow: Flow) -> Flow:
    """An adjoint of 0 times an infinite derivative is then 0. At a finite one, nothing changes."""
    seed, size = flow.factors[0], op("abs", flow.factors[1])
    counts = op("or", op("ne", seed, const(0, seed.dtype)), op("lt", size, const(math.inf, size.dtype)))
    return replace(flow, guard=all_of([flow.guard, counts]))


def _numbers(reduction: Reduce) -> Index:
    return flatten(reduction.axes, (axis.extent for axis in reduction.axes))


def _flattened(reduction: Reduce) -> Reduce:
    """Over one new axis."""
    shape = [axis.extent for axis in reduction.axes]
    flat = Var("".join(axis.name for axis in reduction.axes), math.prod(shape))
    values = dict(zip(reduction.axes, unflatten(flat, shape), strict=True))
    return reduction.over((flat,), substitute(reduction.term, values), substitute(reduction.where, values))
