"""The Python front end.

    A = placeholder((64, 32), name="A")
    k = reduce_axis((0, 32), name="k")
    y = compute((64,), lambda i: sum(A[i, k], axis=k), name="y")

This module hides Python's `sum`, `max`, `min`, `abs` and `round` with the notation's.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial, reduce

from nautilus.errors import DefinitionError
from nautilus.frontends.core.dynamic import dynamic_size
from nautilus.frontends.core.functions import call_function
from nautilus.frontends.core.names import checked_name, count_of, type_named
from nautilus.frontends.core.operands import common_type
from nautilus.frontends.core.reductions import ReductionRange, loop, reduction
from nautilus.frontends.values import (
    Input,
    ReduceAxis,
    Tensor,
    Value,
    call,
    define,
    define_scatter,
    operand_of,
    shape_of,
)
from nautilus.ir import dtypes
from nautilus.ir.index import Var, index, lasting_axis

Shape = int | Value | Sequence[int | Value]
Axes = ReduceAxis | Var | Sequence[ReduceAxis | Var]


def placeholder(shape: Shape, dtype: object = "float32", name: str = "input") -> Tensor:
    """An input tensor."""
    return Input(checked_name(name), shape_of(name, shape), type_named(dtype))


def compute(
    shape: Shape, fcompute: Callable[..., object], name: str = "compute", dtype: object = None
) -> Tensor:
    """The tensor whose element at `i, j, ...` is `fcompute(i, j, ...)`. The parameters name its axes."""
    axes, formula = _traced(checked_name(name), shape, fcompute)
    return define(name, axes, operand_of(formula), None if dtype is None else type_named(dtype))


def dynamic(name: str, typical: int, *, max: int | None = None, min: int = 1, multiple_of: int = 1) -> Value:
    """A size that each call reads from its arrays. Rules, estimates and tuning take the `typical` one."""
    return Value(dynamic_size(checked_name(name), typical, max=max, min=min, multiple_of=multiple_of))


def update(tensor: Tensor, fcompute: Callable[..., object]) -> Tensor:
    """The input `tensor`, once `fcompute(i, j, ...)` has overwritten it. `tensor` has the old values."""
    axes, formula = _traced(_updated(tensor).name, tensor.shape, fcompute)
    return define(tensor.name, axes, operand_of(formula), tensor.dtype, old=tensor)


def scatter(
    into: Tensor | Shape,
    updates: Shape,
    fcompute: Callable[..., object],
    *,
    add: bool = False,
    name: str = "scatter",
    dtype: object = None,
) -> Tensor:
    """For each index of the shape `updates`, `fcompute` gives (subscripts, value), and perhaps a condition.

    `into` is an input, which is updated in place, or a shape, which starts from zeros.
    """
    axes, result = _traced(checked_name(name), updates, fcompute)
    if not (isinstance(result, tuple) and len(result) in (2, 3)):
        raise DefinitionError(
            f"The function of {name} must give (subscripts, value).", "Write lambda t: (slot[t], X[t])."
        )
    place, value, condition = result[0], operand_of(result[1]), operand_of((*result, True)[2])
    subscripts = [operand_of(each) for each in (place if isinstance(place, tuple | list) else [place])]
    own_type = dtypes.arithmetic_type(common_type(value)) if add else common_type(value)
    target = _updated(into) if isinstance(into, Tensor) else placeholder(into, dtype or own_type, name)
    return define_scatter(
        target, axes, subscripts, value, adds=add, in_place=target is into, condition=condition
    )


def recurrence(
    shape: Shape, fcompute: Callable[..., object], name: str = "recurrence", dtype: object = "float32"
) -> Tensor:
    """As `compute`, but `fcompute(h, i, j, ...)` first gets the tensor itself, to read at offsets."""
    own = placeholder(shape, dtype, name)
    axes, formula = _traced(name, shape, partial(fcompute, own) if callable(fcompute) else fcompute)
    return define(name, axes, operand_of(formula), own.dtype, own=own)


def detach(tensor: Tensor, name: str = "detached", custom: str = "") -> Tensor:
    """A tensor of the same values, through which no gradient flows back.

    `custom` names a gradient that it has instead, which makes `grad` refuse it.
    """
    if not isinstance(tensor, Tensor):
        raise DefinitionError("detach takes a whole tensor.", "Write nt.detach(X)[i], not nt.detach(X[i]).")
    axes, formula = _traced(checked_name(name), tensor.shape, lambda *at: tensor[at])
    return define(name, axes, operand_of(formula), tensor.dtype, detached=True, custom=custom)


def _updated(tensor: object) -> Tensor:
    if not isinstance(tensor, Input):
        raise DefinitionError(f"Only an input can be updated in place, which {tensor!r} is not.")
    return tensor


def _traced(name: str, shape: Shape, fcompute: Callable[..., object]) -> tuple[list[Var], object]:
    """Axes for the shape, and what the function makes of them."""
    extents = shape_of(name, shape)
    axes = list(map(lasting_axis, _axis_names(name, fcompute, len(extents)), extents))
    try:
        return axes, fcompute(*(Value(index(axis)) for axis in axes))
    except TypeError as error:
        if not re.search(rf"\b{Value.__name__}\b", str(error)):
            raise
        raise DefinitionError(
            f"A value in the formula of {name} is not known yet, so Python and NumPy cannot work with it.",
            "Use nt.exp and the like in place of np.exp, and nt.reduce_axis in place of range.",
        ) from error


def reduce_axis(dom: object, name: str = "k") -> ReduceAxis:
    """An index over a stop, `(start, stop)` or `(start, stop, step)`. A bound may depend on an index."""
    if isinstance(dom, range):
        dom = dom.start, dom.stop, dom.step
    bounds = list(dom) if isinstance(dom, tuple | list) else [0, dom]
    if len(bounds) not in (2, 3):
        raise DefinitionError(
            f"The range of {name} has {count_of(len(bounds), 'bound')}.", "Give (start, stop)."
        )
    return ReduceAxis(loop(partial(lasting_axis, checked_name(name)), *map(operand_of, bounds)))


def where(condition: object, chosen: object, other: object) -> Value:
    """`chosen if condition else other`. Only the chosen side is read."""
    return call("where", condition, chosen, other)


def _axis_names(name: str, fcompute: Callable[..., object], rank: int) -> list[str]:
    if not callable(fcompute):
        raise DefinitionError(f"{name} needs a function of its indices.", "Write lambda i, j: ...")
    signature = inspect.signature(fcompute)
    try:
        given = signature.bind(*range(rank)).arguments
    except TypeError:
        raise DefinitionError(
            f"{name} has {count_of(rank, 'axis', 'axes')}, but its function takes {signature}.",
            "Give the function one parameter an axis.",
        ) from None
    names = []
    for parameter, positions in given.items():
        names += [f"i{position}" for position in positions] if isinstance(positions, tuple) else [parameter]
    return names


def _reduce(kind: str, term: object, axis: Axes | None, condition: object, rank: object = None) -> Value:
    loops = []
    for one in axis if isinstance(axis, tuple | list) and axis else [axis]:
        if not isinstance(one, ReduceAxis | Var):
            raise DefinitionError(
                f"{kind} needs an axis to run over.", "Pass axis=k, with k from nt.reduce_axis."
            )
        loops.append(one.loop if isinstance(one, ReduceAxis) else ReductionRange(one))
    if len({loop.var for loop in loops}) < len(loops):
        raise DefinitionError(f"{kind} is given the same axis twice.")
    return Value(
        reduction(
            kind, operand_of(term), loops, operand_of(condition), None if rank is None else operand_of(rank)
        )
    )


def sum(term: object, axis: Axes | None = None, where: object = True) -> Value:
    """The sum of `term` over one axis or several, at the places where `where` holds."""
    return _reduce("sum", term, axis, where)


def prod(term: object, axis: Axes | None = None, where: object = True) -> Value:
    """The product of `term`, as in `sum`."""
    return _reduce("prod", term, axis, where)


def argmax(term: object, axis: Axes | None = None, where: object = True, rank: object = None) -> Value:
    """The first value of `axis` at which `term` is greatest."""
    return _reduce("argmax", term, axis, where, rank)


def argmin(term: object, axis: Axes | None = None, where: object = True, rank: object = None) -> Value:
    """The first value of `axis` at which `term` is least."""
    return _reduce("argmin", term, axis, where, rank)


def max(*values: object, axis: Axes | None = None, where: object = True, rank: object = None) -> Value:
    """`max(a, b)` is the greater of two values, and `max(term, axis=k)` a reduction."""
    return _extreme("max", values, axis, where, rank)


def min(*values: object, axis: Axes | None = None, where: object = True, rank: object = None) -> Value:
    """`min(a, b)` is the lesser of two values, and `min(term, axis=k)` a reduction."""
    return _extreme("min", values, axis, where, rank)


def _extreme(
    kind: str, values: tuple[object, ...], axis: Axes | None, condition: object, rank: object
) -> Value:
    if len(values) == 1:
        return _reduce(kind, values[0], axis, condition, rank)
    if not values or axis is not None or rank is not None or condition is not True:
        raise DefinitionError(f"Write {kind}(a, b) for two values, or {kind}(term, axis=k) for a reduction.")
    return reduce(partial(call, kind), values[2:], call(kind, *values[:2]))


def _function(name: str) -> Callable[..., Value]:
    def function(*arguments: object) -> Value:
        return Value(call_function(name, *map(operand_of, arguments)))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The notation's `{name}`."
    return function


abs, sign, floor, ceil, round, trunc = map(_function, ("abs", "sign", "floor", "ceil", "round", "trunc"))
exp, exp2, expm1, log, log2, log1p = map(_function, ("exp", "exp2", "expm1", "log", "log2", "log1p"))
sqrt, rsqrt, erf, erfc, isnan, isinf = map(_function, ("sqrt", "rsqrt", "erf", "erfc", "isnan", "isinf"))
sin, cos, tan, sinh, cosh, tanh = map(_function, ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
asin, acos, atan, atan2 = map(_function, ("asin", "acos", "atan", "atan2"))
sigmoid, relu, gelu, silu, softplus = map(_function, ("sigmoid", "relu", "gelu", "silu", "softplus"))
clamp, uniform = map(_function, ("clamp", "uniform"))
