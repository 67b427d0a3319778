"""The slow path of a sum whose operands were made for tensor cores.

There a term that is left out is 0 times the other side, and a factor may have been regrouped, rounded or cut
into pieces past the largest float. Either can only turn a finite sum into an infinity or a NaN. So a thread
that ends with one takes its sums again as the formula has them, term by term and from global memory:

    if C_local is not finite:
        C_local[i, j] = 0
        for k < 4096:
            C_local[i, j] += A[i, k] * B[k, j]  where k <= i
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from nautilus.ir import dtypes, expr, tile
from nautilus.ir.expr import Load, Op, all_of, at_most, less, op
from nautilus.ir.index import Var, index, unfuse
from nautilus.ir.layout import Layout
from nautilus.ir.node import Expr
from nautilus.ir.origin import Origin
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import Allocate, Assign, Body, Serial, Tile
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import masked
from nautilus.schedule.placed import Placed, refusal
from nautilus.schedule.record import AnySchedule


def sum_as_written(placed: Placed, target: Load, layout: Layout, readable: Mapping[Tensor, Tensor]) -> Body:
    """`readable` has the tensors that are whole in global memory by now, with their twins."""
    stage = placed.stage
    formula = stage.formula.at({axis: unfuse(placed.values[axis]) for axis in stage.formula.axes})
    inside = expr.map_indices(all_of(placed.in_tile + placed.in_tensor), unfuse)
    writer = _Writer(stage.schedule, readable, stage.origin())
    return writer.reduction(target, formula, replace(layout, vector=None), expr.conjuncts(inside))


@dataclass(frozen=True)
class _Writer:
    schedule: AnySchedule
    readable: Mapping[Tensor, Tensor]
    origin: Origin

    def reduction(self, target: Load, formula: Formula, layout: Layout, given: Sequence[Expr]) -> Body:
        """The reductions that it reads on the chip are taken again too, outside its loops if they can be."""
        loops = {axis: Var(axis.name, max(axis.extent, 1)) for axis in formula.reduce_axes}
        formula = formula.at(loops)
        assert formula.combiner
        masks, term = masked(formula.as_written, 0) if formula.as_written else ([], formula.term)
        conditions = [*given, *expr.conjuncts(formula.where), *masks]
        before: list[tile.Step] = []
        inside: list[tile.Step] = []
        twins = set(self.readable.values())

        @cache
        def expand(node: Expr) -> Expr | None:
            # A twin comes round again when it is a subscript, in the formula of the stage that is read.
            if not (isinstance(node, Load) and isinstance(node.source, Tensor)) or node.source in twins:
                return None
            if node.source in self.readable:
                return Load(self.readable[node.source], node.indices)
            stage = self.schedule[node.source]
            own = stage.formula.at(dict(zip(stage.formula.axes, node.indices, strict=True)))
            if own.carried:
                raise refusal(
                    stage, f"{stage.name} is a recurrence, so a sum on tensor cores cannot take it again."
                )
            if not own.combiner:
                return expr.cast(expr.rewrite(own.term, expand), node.dtype)
            part = layout.only(node.vars)
            again = Tile(f"{stage.name}_again", own.term.dtype, tuple(part.places), part, origin=self.origin)
            held = Load(again, tuple(map(index, again.axes)))
            steps = before if node.vars.isdisjoint(loops.values()) else inside
            known = [x for x in conditions if x.vars <= node.vars and not expr.loads(x)]
            steps += Allocate(again), *self.reduction(held, own, part, [*known, *_in_range(node)])
            return expr.cast(held, node.dtype)

        mask, value = (expr.rewrite(expr.map_indices(x, unfuse), expand) for x in (all_of(conditions), term))
        name, start = target.source.name, expr.identity(formula.combiner, term.dtype)
        is_fma = formula.combiner == "add" and isinstance(value, Op) and value.name == "mul"
        is_fma &= value.dtype in dtypes.FLOATS
        update = Assign(target, value, layout, self.origin, "", formula.combiner, mask, is_fma=is_fma)
        body: Body = (*inside, update)
        for loop in reversed(loops.values()):
            body = (Serial(loop, body, self.origin),)
        return (*before, Assign(target, start, layout, self.origin, f"Take {name} term by term"), *body)


def _in_range(read: Load) -> list[Expr]:
    assert isinstance(read.source, Tensor)
    conditions = []
    for at, extent in zip(read.indices, read.source.shape, strict=True):
        for value in at.children:  # a subscript from data has its range only under its guard
            conditions += [
                op("le", expr.const(0, value.dtype), value),
                op("lt", value, expr.const(extent, value.dtype)),
            ]
        conditions += [at_most(0, at), less(at, extent)]
    return conditions
