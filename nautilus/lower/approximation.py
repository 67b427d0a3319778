"""Puts the hardware's approximate instructions in the place of exact float32 functions."""

import math

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load, Op, op
from nautilus.ir.node import Expr
from nautilus.schedule.placement import Placement

_LOG2_E = math.log2(math.e)
_HUGE = 1e6


def approximate(value: Expr, moderate: bool) -> Expr:
    """Unless values are `moderate`, a shift is taken off before they are scaled, to cancel exactly."""
    return expr.rewrite(value, lambda node: _rule(node, moderate) if node.dtype == "float32" else None)


def has_moderate_values(launch: Placement) -> bool:
    """False if a mask might fill in a huge finite number, from a constant or from a tensor that is added."""
    on_chip = {placed.stage.tensor for placed in launch.stages}
    for placed in launch.stages:
        for node in expr.walk(placed.formula.term):
            if node.dtype in dtypes.FLOATS and _HUGE <= abs(expr.constant_value(node) or 0) < math.inf:
                return False
            is_read = isinstance(node, Load) and node.dtype in dtypes.FLOATS and node.source not in on_chip
            if is_read and placed.stage.scope != "shared":  # shared tiles are the operands of products
                return False
    return True


def _rule(node: Expr, moderate: bool) -> Expr | None:
    match node:
        case Op("exp", (Op("sub", (x, shift)),)) if moderate and shift.vars < x.vars:  # one FMA an element
            return op("fast_exp2", op("sub", _scaled(x, _LOG2_E), _scaled(shift, _LOG2_E)))
        case Op("exp", (x,)):
            return op("fast_exp2", _scaled(x, _LOG2_E))
        case Op("tanh", (x,)):  # 1 - 2 / (exp(2x) + 1), whose error is absolute
            one, power = expr.const(1, "float32"), op("fast_exp2", _scaled(x, 2 * _LOG2_E))
            return op("sub", one, _scaled(op("fast_reciprocal", op("add", power, one)), 2))
        case Op("exp2", (x,)):
            return op("fast_exp2", x)
        case Op("div", (x, divisor)):
            constant = expr.constant_value(divisor)
            if constant is None:
                return op("mul", x, op("fast_reciprocal", divisor))
            return _scaled(x, 1 / constant) if _is_moderate(constant) else None
    return None


def _scaled(x: Expr, factor: float) -> Expr:
    """Constant factors in a row become one, also across a mask."""
    match x:
        case Op("where", (condition, kept, other)) if factor > 0 and expr.constant_value(other) == -math.inf:
            return op("where", condition, _scaled(kept, factor), other)
        case Op("mul", operands):
            for value, constant in operands, operands[::-1]:
                if _is_moderate(both := factor * (expr.constant_value(constant) or 0)):
                    return _scaled(value, both)
    return op("mul", x, expr.const(factor, "float32"))


def _is_moderate(constant: float) -> bool:
    return 1e-30 < abs(constant) < 1e30
