"""Finds the maxima that only keep exponentials in range, as a softmax's does.

No output changes if such a maximum is off by some c, so its share of the gradient is exactly 0. To see
that, c is followed through the graph:

    S - top       gains -c                  total = sum(E)     is multiplied by exp(-c)
    E = exp(...)  is multiplied by exp(-c)  E / total          stays as it is
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from nautilus.frontends.values import Detached
from nautilus.gradients.forward import reduction_of
from nautilus.ir import dtypes
from nautilus.ir.expr import Load, Op, Reduce, constant_value, substitute, walk
from nautilus.ir.index import index
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Compute, Scatter

_LOGARITHMS = {"exp": 1, "exp2": math.log(2), "log": 1, "log2": 1 / math.log(2)}


@dataclass(frozen=True)
class _Shift:
    """A value gains `weight * c[at]`, or with `scales` is multiplied by the exponential of that."""

    at: tuple[Expr, ...]
    weight: float = 1
    scales: bool = False

    def __mul__(self, factor: float) -> _Shift:
        return replace(self, weight=self.weight * factor)


class _Matters(Exception):
    """A value depends on c in some other way."""


def idle_maxima(stages: Sequence[Compute], outputs: Collection[Compute]) -> set[Compute]:
    last_reader = {operand: position for position, stage in enumerate(stages) for operand in stage.operands}
    idle: set[Compute] = set()
    for position, top in reversed(list(enumerate(stages))):
        if not ((reduction := reduction_of(top.body)) and reduction.kind in ("max", "min")):
            continue
        shifts: dict[object, _Shift] = {top: _Shift(tuple(map(index, top.axis)))}
        end = last_reader.get(top, position)
        try:
            while (position := position + 1) <= end:
                stage = stages[position]
                is_constant = stage in idle or isinstance(stage, Detached)
                is_reached = not is_constant and any(operand in shifts for operand in stage.operands)
                if is_reached and (shift := _of_stage(stage, shifts)):
                    shifts[stage], end = shift, max(end, last_reader.get(stage, end))
        except _Matters:
            continue
        if shifts.keys().isdisjoint(outputs):
            idle.add(top)
    return idle


def _of_stage(stage: Compute, shifts: Mapping[object, _Shift]) -> _Shift | None:
    found: dict[Expr, _Shift | None] = {}
    for node in walk(stage.put if isinstance(stage, Scatter) else stage.body):
        parts = [found[child] for child in node.children]
        if any(parts):
            found[node] = _of_node(node, parts)
        elif isinstance(node, Load) and isinstance(node.source, Compute) and node.source in shifts:
            own, place = shifts[node.source], dict(zip(node.source.axis, node.indices, strict=True))
            found[node] = replace(own, at=tuple(substitute(at, place) for at in own.at))
        else:
            found[node] = None
    if found[node] and stage.carried:
        raise _Matters
    return found[node]


def _of_node(node: Expr, parts: list[_Shift | None]) -> _Shift | None:
    own = next(filter(None, parts))
    numbers = [constant_value(child) for child in node.children]
    match node, own.scales:
        case Op("cast"), _ if node.dtype in dtypes.FLOATS:
            return own
        case Op("neg"), _:
            return own if own.scales else own * -1
        case (Op("add" | "sub" as name), False) | (Op("mul" | "div" as name), True):
            left, right = parts
            return _combined(left, right and right * (1 if name in ("add", "mul") else -1))
        case Op("add" | "sub" | "max" | "min"), _ if parts[0] == parts[1]:
            return own
        case Op("mul"), False if factor := numbers[0] or numbers[1]:
            return own * factor
        case Op("div"), False if divisor := numbers[1]:
            return own * (1 / divisor)
        case (Op("exp" | "exp2" as name), False) | (Op("log" | "log2" as name), True):
            return replace(own * _LOGARITHMS[name], scales=not own.scales)
        case Op("where"), _ if all(
            part == own or number in ((0,) if own.scales else (math.inf, -math.inf))
            for part, number in zip(parts[1:], numbers[1:], strict=True)
        ):
            return own
        case Reduce(kind, _, axes), _ if kind in ("max", "min") or (kind == "sum" and own.scales):
            if all(at.vars.isdisjoint(axes) for at in own.at):
                return own
    raise _Matters


def _combined(left: _Shift | None, right: _Shift | None) -> _Shift | None:
    if not (left and right):
        return left or right
    if (left.at, left.scales) != (right.at, right.scales):
        raise _Matters
    cancels = math.isclose(left.weight, -right.weight, rel_tol=1e-15)
    return None if cancels else replace(left, weight=left.weight + right.weight)
