"""Puts the hardware's approximate instructions in the place of exact float32 functions.

Each has a small error relative to its result, over the whole range that its operand can have.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from nautilus.ir import expr, intervals
from nautilus.ir.expr import Op, op
from nautilus.ir.node import Expr
from nautilus.lower.passes.equal_values import value_numbers
from nautilus.lower.weights import Slope
from nautilus.schedule.calls import PlacedCall
from nautilus.schedule.factors import ORDINARY
from nautilus.schedule.operands import masked, without_scale
from nautilus.schedule.placed import Placed, Placement
from nautilus.schedule.ranges import Ranges

_LOG2_E = math.log2(math.e)
_FUNCTIONS = ("exp", "exp2", "tanh", "sigmoid", "div")
_SATURATED = 10  # from here on, tanh is 1 in float32
_EXACT, _UNFINISHED = "exact", "under an unfinished maximum"


def approximate(calls: Sequence[PlacedCall], ranges: Ranges) -> dict[object, Slope]:
    """Rewrites the launches that allow it. A value that another launch would round otherwise stays exact.

    Returns the slopes of the running maxima whose weights can take one FMA each.
    """
    numbers = value_numbers(calls, through_extremes=False)
    ways: dict[int, dict[PlacedCall, set[Hashable]]] = defaultdict(lambda: defaultdict(set))
    for call in calls:
        for node, way in _ways(call.launch, numbers[call], ranges):
            ways[numbers[call][node]][call].add(way)
    disputed = {
        number for number, own in ways.items() if len(own) > 1 and _differ(set().union(*own.values()))
    }
    exact = {node for own in numbers.values() for node, number in own.items() if number in disputed}
    approximating = dict.fromkeys(call.launch for call in calls if call.launch.approximates)
    return dict(pair for launch in approximating for pair in _approximate_launch(launch, ranges, exact))


def _ways(launch: Placement, numbers: Mapping[Expr, int], ranges: Ranges) -> Iterator[tuple[Expr, Hashable]]:
    """Each function of the launch, with what it would make of its operands' values."""

    def form(node: Expr) -> Hashable:
        if node in numbers or not isinstance(node, Op):
            return numbers.get(node, node)
        conditions, kept = masked(node, -math.inf)
        return form(kept) if conditions else (node.name, *map(form, node.operands))

    for placed, is_gap in _gap_tests(launch).items():
        shallow = _Approximator(ranges, is_gap, exact=numbers)
        for node in expr.walk(placed.formula.term):
            if isinstance(node, Op) and node.name in _FUNCTIONS and node.dtype == "float32":
                if node.name in ("exp", "exp2") and is_gap(node.operands[0]) and launch.approximates:
                    yield node, _UNFINISHED
                else:
                    quick = shallow.rule(node) if launch.approximates else None
                    yield node, form(quick) if quick else _EXACT


def _differ(ways: set[Hashable]) -> bool:
    """A weight under an unfinished maximum has other bits than the final one, however it is computed."""
    return len(ways if _EXACT in ways else ways - {_UNFINISHED}) > 1


def _gap_tests(launch: Placement) -> dict[Placed, Callable[[Expr], bool]]:
    """For each stage: whether an exponent is the gap to a running maximum, as a softmax's are."""
    running, weighing = _running_maxima(launch)

    def reads_running(exponent: Expr) -> bool:
        return any(load.source in running for load in expr.loads(exponent))

    return {placed: reads_running if placed in weighing else lambda _: False for placed in launch.stages}


def _running_maxima(launch: Placement) -> tuple[set[object], set[Placed]]:
    """And the sums that are repaired for them, with the stages that those read."""
    running: set[object] = {placed.repair.read.source for placed in launch.stages if placed.repair}
    weighing, read = set[Placed](), set[object]()
    for placed in reversed(launch.stages):
        if placed.repair or placed.stage.tensor in read:
            weighing.add(placed)
            read.update(load.source for load in placed.formula.loads)
    return running, weighing


def _approximate_launch(
    launch: Placement, ranges: Ranges, exact: Collection[Expr]
) -> Iterator[tuple[object, Slope]]:
    running, weighing = _running_maxima(launch)
    for placed, is_gap in _gap_tests(launch).items():
        placed.formula = placed.formula.map(_Approximator(ranges, is_gap, exact).visit)
        if (repair := placed.repair) and (factor := repair.derivation.factor):
            quick = _Approximator(ranges, lambda _: True, ()).visit(factor)
            placed.repair = replace(repair, derivation=replace(repair.derivation, factor=quick))
    repairs = [placed.repair for placed in launch.stages if placed.repair]
    for source in running:
        own = [repair for repair in repairs if repair.read.source is source]
        factors = [repair.derivation.factor for repair in own if repair.derivation.factor]
        if slope := Slope.common_to((each.formula.term for each in weighing), factors, own[0].read, ranges):
            yield source, slope


class _Approximator:
    def __init__(self, ranges: Ranges, is_gap: Callable[[Expr], bool], exact: Collection[Expr]) -> None:
        self.ranges, self.is_gap, self.exact = ranges, is_gap, exact
        self.done: dict[Expr, Expr] = {}

    def visit(self, node: Expr) -> Expr:
        if node not in self.done:
            quick = self.rule(node) if node.dtype == "float32" and node not in self.exact else None
            self.done[node] = quick or node.map_children(self.visit)
        return self.done[node]

    def rule(self, node: Expr) -> Expr | None:
        match node:
            case Op("exp" | "exp2" as name, (x,)):
                return self.power(x, _LOG2_E if name == "exp" else 1)
            case Op("tanh", (x,)) if exponent := _under_softplus(x):
                # With u = e^x, that is n / (n + 2) for n = (1 + u)² - 1.
                u, two = op("min", self.power(exponent, _LOG2_E), _number(math.exp(_SATURATED))), _number(2)
                n = op("mul", u, op("add", u, two))
                return op("mul", n, op("fast_reciprocal", op("add", n, two)))
            case Op("tanh", (x,)):
                return op("fast_tanh2", self.scaled(x, 2 * _LOG2_E))
            case Op("sigmoid", (x,)):  # in quarters, as `reciprocal` has it
                power = op("fast_exp2", op("sub", _number(-2), self.scaled(x, _LOG2_E)))
                return _times(op("fast_reciprocal", op("add", power, _number(0.25))), 0.25)
            case Op("rsqrt", (x,)) if self.ranges.of(x).least >= intervals.least_normal("float32"):
                return op("fast_rsqrt", self.visit(x))
            case Op("div", (x, divisor)):
                if (constant := expr.constant_value(divisor)) is not None:
                    return _times(self.visit(x), 1 / constant) if _is_ordinary(constant) else None
                if reciprocal := self.reciprocal(divisor):
                    return op("mul", self.visit(x), reciprocal)
        return None

    def reciprocal(self, x: Expr) -> Expr | None:
        """The hardware takes and gives no value below 2⁻¹²⁶, so a huge `x` is scaled down first."""
        known, least = self.ranges.of(x), intervals.least_normal("float32")
        scale = 1 if known.most <= 1 / least else 0.25
        if known.least * scale < least:
            return None
        return _times(op("fast_reciprocal", _times(self.visit(x), scale)), scale)

    def power(self, x: Expr, factor: float) -> Expr:
        """2 to the `x * factor`. The hardware gives 0 below 2⁻¹²⁶, which is harmless beside a weight of 1."""
        if self.is_gap(x) or self.ranges.of(x).lo * factor > -126:
            return op("fast_exp2", self.scaled(x, factor))
        root = op("fast_exp2", self.scaled(x, factor / 2))  # its square keeps the smaller results
        return op("mul", root, root)

    def scaled(self, x: Expr, factor: float) -> Expr:
        inner, factor = _folded(x, factor)
        return _times(self.visit(inner), factor)


def _under_softplus(value: Expr) -> Expr | None:
    """x for `log1p(exp(x))`, which may be x itself where that is large."""
    match value:
        case Op("log1p", (Op("exp", (x,)),)):
            return x
        case Op("where", (Op("lt", (limit, x)), large, rest)) if x is large is _under_softplus(rest):
            return x if (expr.constant_value(limit) or 0) >= _SATURATED else None
    return None


def _folded(x: Expr, factor: float) -> tuple[Expr, float]:
    """`x * factor`, with the constant factors of x moved into `factor`.

    A difference is taken first and scaled after, so that the gap to a maximum is exactly 0 there.
    """
    inner, scale = _unscaled(x)
    match x:
        case Op("sub", operands):
            (left, left_scale), (right, right_scale) = map(_unscaled, operands)
            if left_scale == right_scale:
                inner, scale = op("sub", left, right), left_scale
    if scale == 1 or not _is_ordinary(scale * factor):
        return x, factor
    return _folded(inner, scale * factor)


def _unscaled(value: Expr) -> tuple[Expr, float]:
    """(x, c) for x times a positive constant c, also under a mask of an infinity."""
    for fill in (-math.inf, math.inf):
        conditions, kept = masked(value, fill)
        if conditions:
            inner, scale = _unscaled(kept)
            condition, *sides = value.children
            return op("where", condition, *(inner if side is kept else side for side in sides)), scale
    if not (found := without_scale(value)):
        return value, 1
    inner, (constant,) = found[0], found[1].factors + found[1].divisors
    scale = float(expr.constant_value(constant) or 1)
    return inner, scale if found[1].factors else 1 / scale


def _times(x: Expr, factor: float) -> Expr:
    return x if factor == 1 else op("mul", x, _number(factor))


def _number(value: float) -> Expr:
    return expr.const(value, "float32")


def _is_ordinary(constant: float) -> bool:
    return 1 / ORDINARY <= abs(constant) <= ORDINARY
