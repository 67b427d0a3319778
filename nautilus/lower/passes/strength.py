"""Puts cheaper functions in the place of general ones, where they are at least as exact."""

from __future__ import annotations

from collections.abc import Sequence

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Op, op
from nautilus.ir.node import Expr
from nautilus.schedule.calls import PlacedCall


def reduce_strength(calls: Sequence[PlacedCall]) -> None:
    for placed in dict.fromkeys(placed for call in calls for placed in call.launch.stages):
        placed.formula = placed.formula.map(lambda part: expr.rewrite(part, _cheaper))


def _cheaper(node: Expr) -> Expr | None:
    match node:
        case Op("pow", (base, x)) if node.dtype in dtypes.FLOATS and expr.constant_value(base) == 2:
            return op("exp2", x)
    return None
