"""How far tensor cores may take a sum of products from the exact one, for the exported file's self-test."""

import math
from functools import cache

from nautilus.ir import dtypes, freedoms
from nautilus.ir.expr import Const, Load, Op, Reduce
from nautilus.ir.instructions import Mma, Wgmma
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Compute
from nautilus.ir.thread import Module, statements

_FLOAT32_ROUNDOFF = 2.0**-24
_ROUNDOFFS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}
_TF32_ERROR = 2.0**-11  # of an operand, which is rounded to nearest
_FLOAT8_ERROR = 2.0**-7  # of a run of 128 terms that are added with 14 bits
_MANY = 3  # factors; so many show already that one operand is computed


class Tolerance:
    def __init__(self, module: Module) -> None:
        steps = (step for launch in module.launches for step in statements(launch.body))
        self._operand_types = {step.b.dtype for step in steps if isinstance(step, Mma | Wgmma)}
        rounded = (dtype for dtype in dtypes.HALVES if freedoms.rounded_to(dtype) in module.freedoms)
        self._rounding = max((_ROUNDOFFS[dtype] for dtype in rounded), default=0.0)
        self._factors = cache(self._find_factors)

    def roundoffs(self, total: Reduce) -> int:
        """Beyond those of an ordinary sum, in float32 roundoffs of the sum of the terms' magnitudes."""
        factors = self._factors(total.term)
        if total.dtype != "float32" or len(factors) < 2:
            return 0
        roundoffs = 0.0
        if self._operand_types:  # they do not round as they add, but cut bits off, so the errors add up
            roundoffs += total.count / 3 + 16
        if self._operand_types & dtypes.FLOAT8.keys() and any(x.dtype in dtypes.FLOAT8 for x in factors):
            roundoffs += _FLOAT8_ERROR / _FLOAT32_ROUNDOFF
        if len(factors) > 2 or not all(isinstance(x, Load) and dtypes.size_of(x.dtype) <= 2 for x in factors):
            # The expression may round the factor too, but at another scale than the kernel does.
            roundings = 1 + any(x.dtype in _ROUNDOFFS and not isinstance(x, Load) for x in factors)
            tf32 = 2 * _TF32_ERROR * ("float32" in self._operand_types)
            roundoffs += (roundings * self._rounding + tf32) / _FLOAT32_ROUNDOFF
        return math.ceil(roundoffs)

    def _find_factors(self, term: Expr) -> tuple[Expr, ...]:
        """Those that a kernel may see once it has inlined their stages, constants and masks aside."""
        match term:
            case Const():
                return ()
            case Op("mul" | "div", (left, right)):
                return (self._factors(left) + self._factors(right))[:_MANY]
            case Op("where", (_, inner, Const())):
                return self._factors(inner)
            case Op("cast", (inner,)) if dtypes.size_of(inner.dtype) < dtypes.size_of(term.dtype):
                return self._factors(inner)
            case Load(Compute(body=body)) if not isinstance(body, Reduce):
                return self._factors(body)
        return (term,)
