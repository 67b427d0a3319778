"""Which values of its inputs a formula singles out. Random numbers would seldom or never meet them.

For `Y[i] = X[i] if abs(X[i] - 1000) < 1 else 0` they are 999, 1001, their middle and their neighbours.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from nautilus.ir import dtypes
from nautilus.ir.dtypes import Number
from nautilus.ir.expr import COMPARISONS, Load, Op, Reduce, constant_value, loads, walk
from nautilus.ir.index import Index
from nautilus.ir.node import Expr
from nautilus.ir.ragged import UNLIMITED, Stretch
from nautilus.ir.samples import MOST_LANDMARKS
from nautilus.ir.tensor import Compute, Input, Program, Scatter, Tensor

_MOST_STEPS = 200  # back from one comparison
_STEPS = (2**-16, 2**-7, 2**-2)  # from a threshold to its neighbours; even bfloat16 can take the second
_USUAL_BOUND = 100  # of a range that has no limit but its type's
_TIE = 4  # beyond ordinary inputs, so that those which tie at it are also the best


def landmarks(program: Program) -> dict[Tensor, tuple[Number, ...]]:
    """For each input, the values at which a comparison or a clamp turns, with their neighbours."""
    thresholds: dict[Tensor, list[Number]] = defaultdict(list)
    found: dict[Tensor, list[Number]] = defaultdict(list)
    for node in program.nodes():
        for side, value, is_threshold in _turning_points(node):
            for tensor, point in _solve(side, value):
                found[tensor].append(point)
                thresholds[tensor] += [point] * (is_threshold and math.isfinite(point))
    factors = repeated_factors(program)
    for stage in (x for x in program.stages if x.carried and factors.intersection(x.operands)):
        for tensor in (x for x in stage.operands if isinstance(x, Input)):
            found[tensor].append(0 if tensor in factors else 1)  # it starts afresh, from an exact state
    for tensor, points in thresholds.items():
        found[tensor] += [(low + high) / 2 for low, high in itertools.pairwise(sorted(points))]
        found[tensor] += [near for point in points for near in _beside(point, tensor.dtype)]
    return {tensor: _held(values, tensor.dtype)[:MOST_LANDMARKS] for tensor, values in found.items()}


def subscript_extents(program: Program) -> dict[Tensor, int]:
    """For each tensor whose values go into a subscript, the least extent that they index."""
    extents: dict[Tensor, int] = {}
    for tensor in reversed(program.tensors):
        written = [Load(tensor, tensor.put.at)] if isinstance(tensor, Scatter) else []
        for load in loads(tensor.body, *written) if isinstance(tensor, Compute) else ():
            assert isinstance(load.source, Tensor)
            uses = [
                (inner, n)
                for at, n in zip(load.indices, load.source.shape, strict=True)
                for inner in loads(at)
            ]
            if tensor in extents:
                uses.append((load, extents[tensor]))
            for inner, extent in uses:
                assert isinstance(inner.source, Tensor)
                extents[inner.source] = min(extent, extents.get(inner.source, extent))
    return extents


def compared_extents(program: Program) -> dict[Tensor, int]:
    """For each input that is compared with an index, as in `j < length[b]`, how far the index goes."""
    extents: dict[Tensor, int] = {}
    for node in program.nodes():
        if isinstance(node, Op) and node.name in COMPARISONS:
            for side, other in node.operands, node.operands[::-1]:
                position = other.operands[0] if isinstance(other, Op) and other.name == "cast" else other
                if isinstance(position, Index) and position.terms and not position.children:
                    for tensor, point in _solve(side, position.hi):
                        if 0 < point < math.inf:
                            extents[tensor] = max(
                                int(point) + 1 if point < UNLIMITED else _USUAL_BOUND, extents.get(tensor, 0)
                            )
    return extents


def endless_bounds(program: Program) -> dict[Tensor, int]:
    """The inputs that alone end a range, each with how far it may go. A large one would never finish."""
    reductions = (node for node in program.nodes() if isinstance(node, Reduce))
    stretches = (
        Stretch.of(axis, x.where, x.axes) for x in reductions for axis in x.axes if axis.most > UNLIMITED
    )
    reads = (load for stretch in filter(None, stretches) for load in loads(*stretch.starts, *stretch.stops))
    return {load.source: _USUAL_BOUND for load in reads if isinstance(load.source, Input)}


def offset_slopes(program: Program) -> dict[Tensor, float]:
    """For each input at which rows of a reduction both start and stop: by how much it should rise a row."""
    slopes: dict[Tensor, float] = {}
    for node in (node for node in program.nodes() if isinstance(node, Reduce)):
        for stretch in filter(None, (Stretch.of(axis, node.where, node.axes) for axis in node.axes)):
            starts, stops = (
                {load.source for load in loads(*ends)} for ends in (stretch.starts, stretch.stops)
            )
            for tensor in (x for x in starts & stops if isinstance(x, Input)):
                length = (
                    stretch.axis.extent
                    if stretch.axis.extent <= UNLIMITED
                    else stretch.usual_length * tensor.size
                )
                slopes[tensor] = length / max(tensor.size - 1, 1)
    return slopes


def repeated_factors(program: Program) -> set[Tensor]:
    """The inputs by which a recurrence multiplies its own values. Unless they are below 1, it overflows."""
    found: set[Tensor] = set()
    for stage in (stage for stage in program.stages if stage.carried):
        carrying = set[Expr](stage.carried)
        for node in (node for node in walk(stage.body) if not carrying.isdisjoint(node.children)):
            if isinstance(node, Op) and node.name == "mul":
                others = (x for x in node.operands if x not in carrying)
                found.update(load.source for load in loads(*others) if isinstance(load.source, Input))
            carrying.add(node)
    return found


def score_factors(program: Program) -> set[Tensor]:
    """The float inputs whose products are summed into a softmax's scores, as queries and keys are."""
    nodes, found = list(program.nodes()), set[Tensor]()
    has_exp = any(isinstance(node, Op) and node.name in ("exp", "exp2") for node in nodes)
    scores = [node.term for node in nodes if has_exp and isinstance(node, Reduce) and node.kind == "max"]
    for score in scores:
        if sums := [node.term for node in walk(score) if isinstance(node, Reduce)]:
            found.update(x.source for x in loads(*sums) if isinstance(x.source, Input))
        else:
            stages = (x.source for x in loads(score) if isinstance(x.source, Compute))
            scores += {stage.body for stage in stages}.difference(scores)
    return {tensor for tensor in found if tensor.dtype in dtypes.FLOATS}


def _turning_points(node: Expr) -> Iterator[tuple[Expr, Number, bool]]:
    """An expression, a value of it that matters, and whether the values beside that one matter too."""
    match node:
        case Op("eq" | "ne", (left, right)) if left is right:
            yield left, math.nan, False
        case Op(name, (left, right)) if name in (*COMPARISONS, "max", "min"):
            for side, other in (left, right), (right, left):
                if (threshold := constant_value(other)) is not None:
                    yield side, threshold, True
                elif name in COMPARISONS and loads(other):
                    yield side, _TIE, False
        case Reduce("argmax" | "argmin" as kind, term):
            yield term, _TIE if kind == "argmax" else -_TIE, False


def _solve(root: Expr, value: Number) -> Iterator[tuple[Tensor, Number]]:
    """Values of inputs that give `root` this value, where only selections and constants lie between."""
    pending = [(root, value)]
    for _ in range(_MOST_STEPS):
        match pending.pop() if pending else None:
            case None:
                return
            case Load(Input() as tensor), goal:
                yield tensor, goal
            case node, goal:
                pending += _one_step_back(node, goal)


def _one_step_back(node: Expr, goal: Number) -> list[tuple[Expr, Number]]:
    match node:
        case Load(Compute(body=inner)) | Op("cast", (inner,)) | Reduce("max" | "min", inner):
            return [(inner, goal)]
        case Op("where", (_, *choices)) | Op("max" | "min", (*choices,)):
            return [(choice, goal) for choice in choices]
        case Op("neg", (inner,)):
            return [(inner, -goal)]
        case Op("abs", (inner,)):
            return [(inner, goal), (inner, -goal)]
        case Op("add" | "sub" | "mul" | "div" as name, (left, right)):
            if c := constant_value(right):
                return [(left, {"add": goal - c, "sub": goal + c, "mul": goal / c, "div": goal * c}[name])]
            if (c := constant_value(left)) and name != "div":
                return [(right, {"add": goal - c, "sub": c - goal, "mul": goal / c}[name])]
    return []


def _beside(point: Number, dtype: str) -> list[Number]:
    if dtype not in dtypes.FLOATS:
        return [point + 1, point - 1]
    return [point + sign * step * (abs(point) or 1) for step in _STEPS for sign in (1, -1)]


def _held(values: list[Number], dtype: str) -> tuple[Number, ...]:
    """As the type holds them, without repeats and without those that are beyond it."""
    lowest, highest = dtypes.limits(dtype)
    if dtype not in dtypes.FLOATS:
        return tuple(dict.fromkeys(int(value) for value in values if lowest <= value <= highest))
    pairs = [(value, dtypes.represent(value, dtype)) for value in values]
    kept = (held for value, held in pairs if math.isfinite(held) or not math.isfinite(value))
    return tuple(dict.fromkeys(math.nan if math.isnan(held) else held for held in kept))
