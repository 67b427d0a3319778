"""Promotion: tensor cores sum a stretch of the terms from zero, and ordinary arithmetic adds those up.

    for k_tile:
        C_stretch[i, j] = A_shared[i, k] * B_shared[k, j]      by the tensor cores
        C_local[i, j] += C_stretch[i, j] * scale[i, k_tile]

Tensor cores cut their sums short, so their error grows with the length of a sum, and all in one direction.
A factor that is the same for a whole stretch is applied as that is added. Where the sum will be taken again
if it overflows, what is the same for all stretches is applied once, at the end.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Const, Load, Op, op
from nautilus.ir.index import Var, index, unfuse
from nautilus.ir.layout import Layout
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import Allocate, Assign, Body, Tile
from nautilus.lower.tile.tensorize import Tensorized
from nautilus.schedule.factors import without_rescaling
from nautilus.schedule.loops import Loop
from nautilus.schedule.operands import Factors, in_bounds_everywhere, separated
from nautilus.schedule.placed import Placed, refusal
from nautilus.schedule.scales import exact_terms

_MOST_READ_AHEAD = 8  # registers for one scale


@dataclass(frozen=True)
class Promotion:
    placed: Placed
    inside: tuple[Loop, ...]  # the stage's loops within one stretch
    term: Expr  # what the tensor cores sum, which may be an integer
    scale: Expr | None
    has_terms: Expr  # false for a stretch that lies past the end of the sum, and so has no scale
    first_term: Mapping[Var, int]  # of a stretch, at which its scale is read
    last_scales: tuple[Expr, ...]  # of the total

    @staticmethod
    def of(placed: Placed) -> Promotion | None:
        stage = placed.stage
        if not (request := stage.promotion):
            return None
        leaves = stage.tree.leaves
        if not (stage.cooperation and stage.cooperation.warps):
            raise refusal(stage, f"{stage.name} promotes its sums, but is not on the tensor cores.")
        if request.loop and request.loop not in placed.serial:
            cause = f"{stage.name} promotes its sums at {request.loop}, which is not outside the instruction."
            raise refusal(stage, cause, "Name a loop outside the one that tensorize was given.", request.loop)
        inside = tuple(leaves[leaves.index(request.loop) + 1 :] if request.loop else ())
        turning = [loop for loop in inside if loop in placed.serial and placed.vars[loop].hi]
        if kept := next((loop for loop in turning if not loop.reduces), None):
            cause = (
                f"{stage.name} promotes its sums at {request.loop}, but {kept} inside it is not summed over."
            )
            raise refusal(stage, cause, f"Move {kept} outside.", request.loop)
        moving = placed.reduced.union(placed.vars[loop] for loop in turning)
        whole, last_scales = _without_last_scales(placed)
        term, scale = separated(whole, partial(_is_still, moving))
        match term:
            case None:
                raise refusal(stage, f"{stage.name} promotes its sums, but its terms are all alike.")
            case Op("cast", (inner,)) if inner.dtype in dtypes.INTEGERS:
                term = inner
        match scale:
            case Op("mul", (Const(one), Const(other))):
                scale = expr.const(one * other, scale.dtype)
        first = expr.substitute(placed.formula.where, start := dict.fromkeys(moving, 0))
        has_terms = first if scale and expr.constant_value(scale) is None else expr.TRUE
        return Promotion(placed, inside, term, scale, has_terms, start, last_scales)

    def stretch(self, total: Load, cores: Tensorized, layout: Layout) -> Load:
        """Registers for one stretch's sum, of the elements that the statement works on."""
        dtype, axes = cores.form.accumulator, tuple(layout.places)
        if any(x in dtypes.INTEGERS for x in (dtype, total.dtype)) and dtype != total.dtype:
            self._check_exact(cores)
        name = f"{total.source.name.removesuffix('_local')}_stretch"
        return Load(
            Tile(name, dtype, axes, layout, origin=self.placed.stage.origin()), tuple(map(index, axes))
        )

    def _check_exact(self, cores: Tensorized) -> None:
        """A sum of integers must neither wrap nor be rounded, unless the formula's own does."""
        stage, dtype = self.placed.stage, cores.form.accumulator
        reads = (x for x in stage.formula.loads if x.source in (cores.a[0].source, cores.b[0].source))
        turns = (self.placed.vars[loop].most for loop in self.inside if loop in self.placed.serial)
        terms = cores.fragments.k.extent * math.prod(turns)
        if terms > (most := exact_terms([stage.schedule.ranges().of(x) for x in reads], dtype)):
            cause = f"{stage.name} promotes its sums every {terms} terms, but {dtype} may hold only {most}."
            raise refusal(stage, cause, "Name a loop further in.")

    def where_scaled(self, scale: Expr | None) -> Expr:
        """Past the tensor's edges a scale reads as 0, by which nothing must be divided."""
        divides = scale and any(isinstance(x, Op) and x.name == "div" for x in expr.walk(scale))
        return expr.all_of(self.placed.in_tensor if divides else ())


def read_ahead(adding: Assign) -> tuple[Body, Assign]:
    """Loads the scales of which a thread needs few into registers, so that the product hides the wait."""
    body: Body = ()
    held: dict[Expr, Expr] = {}
    for read, guard in dict.fromkeys(expr.guarded_loads(adding.value)):
        own = adding.layout.only(read.vars)
        if (
            isinstance(read.source, Tensor)
            and own.slots <= _MOST_READ_AHEAD
            and expr.loads(read, guard) == [read]
        ):
            tile = Tile(f"{read.source.name}_ahead", read.dtype, tuple(own.places), own, origin=adding.origin)
            held[read] = target = Load(tile, tuple(map(index, tile.axes)))
            purpose = f"Load {read.source.name} ahead of the product"
            body += Allocate(tile), Assign(target, in_bounds_everywhere(read), own, adding.origin, purpose)
    return body, replace(adding, value=expr.replace_nodes(adding.value, held))


def _is_still(moving: Collection[Var], part: Expr, _: bool) -> bool:
    return expr.map_indices(part, unfuse).vars.isdisjoint(moving)


def _without_last_scales(placed: Placed) -> tuple[Expr, tuple[Expr, ...]]:
    term, formula = placed.formula.term, placed.stage.formula
    lifted, lowering = without_rescaling(term)
    summed = frozenset().union(*(placed.values[axis].vars for axis in formula.reduce_axes))
    varying, fixed = separated(lifted, partial(_is_still, summed))
    if not (formula.as_written and varying and _has_scales(lifted)):
        return term, ()
    last = (expr.const(lowering, term.dtype),) * (lowering != 1)
    return (lifted, last) if _has_scales(varying) or not fixed else (varying, (fixed, *last))


def _has_scales(term: Expr) -> bool:
    """Whether more than its two operands vary."""
    product = Factors.of(term)
    return sum(expr.constant_value(x) is None for x in product.factors + product.divisors) > 2


def scaled(update: Assign, scale: Expr | None) -> Assign:
    """`total += stretch`, with the scale. That is read past the tensor's edges too, and so is guarded."""
    if not scale:
        return update
    return replace(update, value=op("mul", update.value, in_bounds_everywhere(scale)), is_fma=True)
