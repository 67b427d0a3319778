"""The derivative of one formula by each of its reads, with the condition under which the read happens.

    log(X[i]) if X[i] > 0 else W[i] * 2       X[i]: 1 / X[i] if X[i] > 0        W[i]: 2 if not X[i] > 0

The condition stays apart from the value. So a branch that is not taken is never evaluated, and adds no NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from nautilus.frontends import python as f
from nautilus.frontends.core.operands import convert
from nautilus.frontends.values import Value, operand_of
from nautilus.gradients.arithmetic import negative, only_if, over, plus, times
from nautilus.gradients.stages import is_gather
from nautilus.ir import dtypes
from nautilus.ir.expr import (
    ROUNDINGS,
    TRUE,
    Load,
    Op,
    all_of,
    cast,
    conjuncts,
    const,
    constant_value,
    exponent_of,
    op,
    opposite,
    walk,
)
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor

# From the result y and the operands, the derivative by each operand.
_DERIVATIVES: dict[str, Callable[..., tuple[object, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "neg": lambda y, x: (-1,),
    "mod": lambda y, a, b: (1, -(a // b)),
    "pow": lambda y, a, b: (f.where(b != 0, b * a ** (b - 1), 0), f.where(y != 0, y * f.log(a), 0)),
    "abs": lambda y, x: (f.where(x != 0, f.where(x > 0, 1, -1), 0),),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * math.log(2),),
    "expm1": lambda y, x: (f.exp(x),),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (1 / (x * math.log(2)),),
    "log1p": lambda y, x: (1 / (1 + x),),
    "sqrt": lambda y, x: (0.5 / y,),
    "rsqrt": lambda y, x: (y**3 * -0.5,),
    "sin": lambda y, x: (f.cos(x),),
    "cos": lambda y, x: (-f.sin(x),),
    "tan": lambda y, x: (1 + y**2,),
    "asin": lambda y, x: (f.rsqrt((1 - x) * (1 + x)),),
    "acos": lambda y, x: (-f.rsqrt((1 - x) * (1 + x)),),
    "atan": lambda y, x: (1 / (1 + x**2),),
    "atan2": lambda y, a, b: (b / (a**2 + b**2), -(a / (a**2 + b**2))),
    "sinh": lambda y, x: (f.cosh(x),),
    "cosh": lambda y, x: (f.sinh(x),),
    "tanh": lambda y, x: (1 - y**2,),
    "erf": lambda y, x: (f.exp(-(x**2)) * (2 / math.sqrt(math.pi)),),
    "erfc": lambda y, x: (f.exp(-(x**2)) * (-2 / math.sqrt(math.pi)),),
    "sigmoid": lambda y, x: (y * (1 - y),),
}
_FLAT = (*ROUNDINGS, "floordiv")
# Their derivatives may be infinite or NaN at finite operands.
_SINGULAR = (
    "pow", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "asin", "acos", "atan2", "sinh",
    "cosh",
)  # fmt: skip


@dataclass(frozen=True)
class Partial:
    """`value` where `guard` holds, and nothing elsewhere."""

    guard: Expr
    value: Expr
    is_singular: bool = False

    def __add__(self, other: Partial) -> Partial:
        pairs = zip(conjuncts(self.guard), conjuncts(other.guard), strict=False)
        count = next((n for n, (one, two) in enumerate(pairs) if one is not two), None)
        count = min(len(conjuncts(x.guard)) for x in (self, other)) if count is None else count
        first, second = (all_of(conjuncts(x.guard)[count:]) for x in (self, other))
        shared, is_singular = conjuncts(self.guard)[:count], self.is_singular or other.is_singular
        if first is opposite(second) or second is opposite(first):
            return Partial(all_of(shared), op("where", first, self.value, other.value), is_singular)
        value = plus(only_if(first, self.value), only_if(second, other.value))
        return Partial(all_of([*shared, op("or", first, second)]), value, is_singular)


def partials(formula: Expr, active: Container[Tensor], dtype: str) -> dict[Load, Partial]:
    """For the reads of `active` tensors, computed in `dtype`. The formula has no reduction over them."""
    varying: dict[Expr, None] = {}
    for node in walk(formula):
        follows = isinstance(node, Op) and node.name not in _FLAT and any(x in varying for x in node.operands)
        if node.dtype in dtypes.FLOATS and (follows or (isinstance(node, Load) and node.source in active)):
            varying[node] = None
    found = {formula: Partial(TRUE, const(1, dtype))}
    for node in reversed(varying):
        if isinstance(node, Op) and (outer := found.get(node)):
            for operand, inner in _by_operand(node, dtype):
                if operand in varying:
                    guard, value = all_of([outer.guard, inner.guard]), times(outer.value, inner.value)
                    chained = Partial(guard, value, outer.is_singular or inner.is_singular)
                    found[operand] = found[operand] + chained if operand in found else chained
    return {node: found[node] for node in varying if isinstance(node, Load) and node in found}


def _by_operand(node: Op, dtype: str) -> Iterator[tuple[Expr, Partial]]:
    one, last = const(1, dtype), node.operands[-1]
    match node:
        case Op("where", (_, read, _)) if is_gather(node):
            yield read, Partial(TRUE, one)  # a scatter leaves out the same subscripts
        case Op("where", (condition, chosen, other)):
            yield chosen, Partial(condition, one)
            yield other, Partial(opposite(condition), one)
        case Op("cast"):
            yield last, Partial(TRUE, one)
        case Op("max" | "min" as name, (first, _)):
            low, high = (last, first) if name == "max" else (first, last)
            wins = op("le" if constant_value(last) is None else "lt", low, high)
            yield first, Partial(TRUE, only_if(wins, one))
            yield last, Partial(TRUE, only_if(opposite(wins), one))
        case Op("mul", (first, _)) if (exponent := exponent_of(node)) > 1:
            yield last, Partial(TRUE, times(cast(first, dtype), const(exponent, dtype)))
        case Op("mul", (first, _)):
            yield first, Partial(TRUE, cast(last, dtype))
            yield last, Partial(TRUE, cast(first, dtype))
        case Op("div", (first, _)):
            yield first, Partial(TRUE, over(one, cast(last, dtype)), constant_value(last) is None)
            yield last, Partial(TRUE, negative(over(cast(node, dtype), cast(last, dtype))), True)
        case Op(name, operands):
            numbers = ((x, constant_value(x)) for x in (node, *operands))
            values = _DERIVATIVES[name](*(Value(x if number is None else number) for x, number in numbers))
            for operand, value in zip(operands, values, strict=True):
                yield operand, Partial(TRUE, convert(operand_of(value), dtype), name in _SINGULAR)
