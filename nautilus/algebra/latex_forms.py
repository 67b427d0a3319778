"""How each operator, name and number is written in LaTeX, and when an operand needs brackets."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

from nautilus.ir import dtypes
from nautilus.ir.dtypes import Number
from nautilus.ir.names import identifier


class Binding(IntEnum):
    """How firmly a piece holds together, loosest first."""

    CASES, OR, AND, RELATION, BITS, SUM, REDUCTION, PRODUCT, POWER, ATOM = range(10)


@dataclass(frozen=True)
class Latex:
    text: str
    binding: Binding = Binding.ATOM

    def within(self, needed: Binding) -> str:
        return self.text if self.binding >= needed else rf"\left({self.text}\right)"


@dataclass(frozen=True)
class _Form:
    """`make` gives a SymPy expression of blank symbols, or LaTeX where SymPy has no such operator."""

    make: Callable[..., Any]
    binding: Binding = Binding.ATOM
    needs: tuple[Binding, ...] = (Binding.CASES,) * 3  # of each operand, to go without brackets


def _infix(symbol: str, binding: Binding, needs: Binding) -> _Form:
    return _Form(lambda a, b: f"{a.name} {symbol} {b.name}", binding, (needs, needs))


@cache
def _forms() -> dict[str, _Form]:
    import sympy

    def as_written(kind: Callable[..., Any], binding: Binding, *needs: Binding) -> _Form:
        return _Form(lambda *operands: kind(*operands, evaluate=False), binding, needs)

    relations = {"lt": sympy.Lt, "le": sympy.Le, "eq": sympy.Eq, "ne": sympy.Ne}
    bits = {
        "bitand": r"\mathbin{\&}",
        "bitor": r"\mathbin{|}",
        "bitxor": r"\oplus",
        "shl": r"\ll",
        "shr": r"\gg",
    }
    functions = {"abs": sympy.Abs, "ceil": sympy.ceiling, "max": sympy.Max, "min": sympy.Min}
    functions |= {
        name: getattr(sympy, name) for name in ("log", "sin", "cos", "tanh", "erf", "erfc", "floor")
    }
    functions |= {name: getattr(sympy, name) for name in ("tan", "asin", "acos", "atan", "sinh", "cosh")}
    named = ("expm1", "log1p", "atan2", "round", "trunc", "uniform")
    functions |= {name: sympy.Function(name) for name in named}
    return {
        **{name: _Form(function) for name, function in functions.items()},
        **{
            name: as_written(kind, Binding.RELATION, Binding.BITS, Binding.BITS)
            for name, kind in relations.items()
        },
        **{name: _infix(symbol, Binding.BITS, Binding.POWER) for name, symbol in bits.items()},
        "add": as_written(sympy.Add, Binding.SUM, Binding.SUM, Binding.REDUCTION),
        "sub": _Form(
            lambda a, b: sympy.Add(a, -b, evaluate=False), Binding.SUM, (Binding.SUM, Binding.REDUCTION)
        ),
        "mul": as_written(sympy.Mul, Binding.PRODUCT, Binding.PRODUCT, Binding.PRODUCT),
        "neg": _Form(lambda a: -a, Binding.SUM, (Binding.REDUCTION,)),
        "div": _Form(lambda a, b: a / b, Binding.POWER),
        "floordiv": _Form(lambda a, b: sympy.floor(a / b)),
        "mod": _infix(r"\bmod", Binding.BITS, Binding.POWER),
        "pow": _Form(lambda a, b: a**b, Binding.POWER, (Binding.ATOM, Binding.CASES)),
        "exp": _Form(sympy.exp, Binding.POWER),
        "exp2": _Form(lambda a: 2**a, Binding.POWER),
        "log2": _Form(lambda a: rf"\log_2\left({a.name}\right)"),
        "sqrt": _Form(sympy.sqrt, Binding.POWER),
        "rsqrt": _Form(lambda a: 1 / sympy.sqrt(a), Binding.POWER),
        "sigmoid": _Form(sympy.Function("sigma")),
        "and": _infix(r"\wedge", Binding.AND, Binding.AND),
        "or": _infix(r"\vee", Binding.OR, Binding.OR),
        "not": _Form(sympy.Not, Binding.RELATION, (Binding.ATOM,)),
        "where": _Form(lambda test, a, b: sympy.Piecewise((a, test), (b, True)), Binding.CASES),
    }


@cache
def _template(name: str, count: int) -> str:
    """The operator with `#0`, `#1` and `#2` for its operands."""
    import sympy

    blanks = [sympy.Symbol(f"#{position}") for position in range(count)]
    made = _forms()[name].make(*blanks)
    if isinstance(made, str):
        return made
    return str(sympy.latex(made, symbol_names={x: x.name for x in blanks}, order="none", mul_symbol="dot"))


def operator_latex(name: str, *operands: Latex) -> Latex:
    form = _forms()[name]
    texts = [operand.within(needed) for operand, needed in zip(operands, form.needs, strict=False)]
    return Latex(
        re.sub(r"#(\d)", lambda blank: texts[int(blank[1])], _template(name, len(texts))), form.binding
    )


def name_latex(name: str) -> str:
    """Only the letters of an identifier get through, and KaTeX gives none of them a meaning but `_`."""
    letters = re.sub("[\u0300-\u036f]", "", identifier(name)).replace("_", r"\_")  # it refuses stray accents
    return letters if re.fullmatch("[a-zA-Zα-ω]", letters) else rf"\text{{{letters}}}"


def subscripted(name: str, subscripts: list[str]) -> str:
    return f"{name_latex(name)}_{{{','.join(subscripts)}}}" if subscripts else name_latex(name)


def number_latex(value: Number, dtype: str) -> Latex:
    if value < 0:
        return operator_latex("neg", number_latex(-value, dtype))
    if isinstance(value, bool) or math.isnan(value):
        return Latex(rf"\text{{{str(value).lower()}}}")
    if value == math.inf:
        return Latex(r"\infty")
    if isinstance(value, int) or (value.is_integer() and value < 1e6):
        return Latex(str(int(value)))
    digits, _, exponent = str(dtypes.to_numpy(dtype).type(value)).partition("e")
    if exponent:
        power = f"10^{{{int(exponent)}}}"
        return Latex(power if digits == "1" else rf"{digits} \cdot {power}", Binding.PRODUCT)
    if len(digits) > 7:  # constants are folded by now, but the commonest can be told from their digits
        if dtypes.represent(math.pi, dtype) == value:
            return Latex(r"\pi")
        if value < 256 and dtypes.represent(math.sqrt(square := round(value**2)), dtype) == value:
            return operator_latex("sqrt", Latex(str(square)))
    return Latex(digits)
