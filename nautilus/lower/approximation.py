"""Puts the hardware's approximate instructions in the place of exact float32 functions."""

import math

from nautilus.ir import expr
from nautilus.ir.expr import Op, op
from nautilus.ir.node import Expr

FREEDOM = "exp, exp2, tanh and division use the hardware's approximations"
_LOG2_E = expr.const(math.log2(math.e), "float32")


def approximate(value: Expr) -> Expr:
    return expr.rewrite(value, lambda node: _rule(node) if node.dtype == "float32" else None)


def _rule(node: Expr) -> Expr | None:
    match node:
        case Op("exp", (Op("sub", (x, shift)),)) if shift.vars < x.vars:  # one FMA, as the shift is shared
            return op("fast_exp2", op("sub", op("mul", x, _LOG2_E), op("mul", shift, _LOG2_E)))
        case Op("exp", (x,)):
            return op("fast_exp2", op("mul", x, _LOG2_E))
        case Op("tanh", (x,)):  # 1 - 2 / (exp(2x) + 1), whose error is absolute
            one, power = expr.const(1, "float32"), op("fast_exp2", _scaled(x, 2 * math.log2(math.e)))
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
    """Constant factors in a row become one."""
    if (
        isinstance(x, Op)
        and x.name == "mul"
        and _is_moderate(both := factor * (expr.constant_value(x.operands[1]) or 0))
    ):
        x, factor = x.operands[0], both
    return op("mul", x, expr.const(factor, "float32"))


def _is_moderate(constant: float) -> bool:
    return 1e-30 < abs(constant) < 1e30
