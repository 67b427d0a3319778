"""Proves that one list of scalar steps computes the derivatives of another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Step:
    """One with no operands is an unknown."""

    name: str = ""
    operands: Sequence[Step | float] = ()


def are_gradients(output: Step, seed: Step, gradients: Mapping[Step, Step]) -> bool:
    """Whether each is `seed` times the derivative of `output` by its unknown. False if that is not proved."""
    import sympy

    class Sigmoid(sympy.Function):  # type: ignore[misc]
        """Kept whole, so that its derivative is a polynomial in it."""

        def fdiff(self, argindex: int = 1) -> Any:
            return self * (1 - self)

    rules: dict[str, Callable[..., Any]] = {
        "": sympy.Dummy,
        "add": lambda x, y: x + y,
        "sub": lambda x, y: x - y,
        "rsub": lambda x, y: y - x,
        "mul": lambda x, y: x * y,
        "div": lambda x, y: x / y,
        "pow": lambda x, y: x**y,
        "neg": lambda x: -x,
        "reciprocal": lambda x: 1 / x,
        "sigmoid": Sigmoid,
        **{name: getattr(sympy, name) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh")},
    }
    known: dict[Step, Any] = {}

    def formula(step: Step | float) -> Any:
        if not isinstance(step, Step):
            return sympy.Rational(step)
        if step not in known:
            known[step] = rules[step.name](*map(formula, step.operands))
        return known[step]

    try:
        weighted = formula(output) * formula(seed)
        gaps = [weighted.diff(formula(x)) - formula(gradient) for x, gradient in gradients.items()]
    except KeyError:
        return False
    return all(sympy.expand(gap) == 0 for gap in gaps)
