"""PyTorch's symbolic sizes, as sizes that are given at run time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import torch

from nautilus.frontends.torch.operators.table import Refusal
from nautilus.frontends.torch.terms import Value, formula
from nautilus.frontends.torch.writing import RESERVED
from nautilus.ir.index import greatest, least
from nautilus.ir.names import Namer, identifier
from nautilus.ir.sizes import Size

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MOST_ELEMENTS = 2**40  # of any tensor, once all sizes that PyTorch leaves unbounded are at their max
_GROWTHS = [2**power for power in range(16, -1, -1)]
_AS_VALUES = {
    "Add": "a + b", "Mul": "a * b", "Pow": "a ** b", "PowByNatural": "a ** b", "FloatPow": "a ** b",
    "IntTrueDiv": "a / b", "FloatTrueDiv": "a / b", "Max": "max(a, b)", "Min": "min(a, b)",
    "ToFloat": "a * 1.0", "OpaqueUnaryFn_sqrt": "sqrt(a)",
}  # fmt: skip


class Sizes:
    """Of a graph whose nodes have `values`. `names` and `lowest` are by symbol, and replace the defaults."""

    def __init__(
        self,
        values: Iterable[Any],
        names: Mapping[Any, str] | None = None,
        lowest: Mapping[Any, int] | None = None,
    ) -> None:
        shapes = [x.shape if isinstance(x, torch.Tensor) else [x] for x in values]
        shapes = [shape for shape in shapes if any(isinstance(n, SYMBOLIC) for n in shape)]
        numbers = [n.node for shape in shapes for n in shape if isinstance(n, SYMBOLIC)]
        known = {
            symbol: (int(n.shape_env.backed_var_to_val[symbol]), n.shape_env.var_to_range[symbol])
            for n in numbers
            for symbol in sorted(n.expr.free_symbols, key=str)
            if symbol.is_integer and symbol in n.shape_env.backed_var_to_val
        }
        for growth in _GROWTHS:
            namer, self.by_symbol = Namer(RESERVED), {}
            for symbol, (typical, span) in known.items():
                name = namer(identifier((names or {}).get(symbol, "N")))
                low = (lowest or {}).get(symbol, int(max(span.lower, 0)))
                self.by_symbol[symbol] = Size(
                    name, typical, int(min(span.upper, _roomy(typical, growth, span))), low
                )
            if all(self._most_elements(shape) <= _MOST_ELEMENTS for shape in shapes):
                break

    def _most_elements(self, shape: Iterable[Any]) -> int:
        try:
            return math.prod(greatest(self.extent(n)) for n in shape if isinstance(n, int | torch.SymInt))
        except Refusal:  # which is reported if the tensor is needed
            return 0

    def extent(self, size: Any) -> int:
        return self._whole(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    def number(self, value: Any) -> Value:
        return self._value(value.node.expr)

    def _whole(self, expression: Any) -> int:
        if expression.is_Integer:
            return int(expression)
        if expression in self.by_symbol:
            return self.by_symbol[expression].extent
        if expression.is_Symbol:
            raise Refusal("a size or a number in it depends on data")
        name, inner = type(expression).__name__, expression.args[0] if expression.args else None
        if name in ("FloorToInt", "CeilToInt") and type(inner).__name__ == "IntTrueDiv":
            a, b = map(self._whole, expression.args[0].args)
            return (a + (b - 1) * (name == "CeilToInt")) // b
        match name, [self._whole(x) for x in expression.args]:
            case "Add", terms:
                return sum(terms)
            case "Mul", factors:
                return math.prod(factors)
            case "Pow", [base, int(exponent)] if exponent > 0:
                return math.prod([base] * exponent)
            case "FloorDiv" | "CleanDiv", [a, b]:
                return a // b
            case "Mod" | "PythonMod", [a, b]:
                return a % b
            case "Max" | "Min", [a, b] if least(a - b) >= 0 or least(b - a) >= 0:
                return a if (least(a - b) >= 0) == (name == "Max") else b
        raise Refusal(f"the size {expression} is more than whole arithmetic on the dynamic sizes")

    def _value(self, expression: Any) -> Value:
        try:
            return self._whole(expression)
        except Refusal:
            if expression.is_Number:
                return float(expression)
            if not (template := _AS_VALUES.get(type(expression).__name__)):
                raise
        first, *rest = map(self._value, expression.args)
        return (
            reduce(lambda a, b: formula(template, a=a, b=b), rest, first)
            if rest
            else formula(template, a=first)
        )


def _roomy(typical: int, growth: int, span: Any) -> int:
    """A bound of PyTorch's own holds, unless it only stands for the largest int."""
    return int(span.upper) if span.upper < 2**31 - 1 else max(typical, 1) * growth
