"""Chooses the sets of inputs on which a wrong kernel shows. Every check in Nautilus takes its inputs here.

No one set will do. Positive numbers hide a dropped ReLU, numbers of both signs hide a zero that leaks into a
maximum, and at a fixed scale `sigmoid(A @ B)` is 1 whatever is summed. So there are several kinds. In each,
the inputs' scales are searched for, on a forecast, until the outputs neither overflow, saturate nor vanish.
Further sets go after what the first have missed, such as one side of a comparison.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from nautilus.ir import dtypes
from nautilus.ir.expr import Op, Reduce, loads, walk
from nautilus.ir.node import Expr
from nautilus.ir.samples import MOST_LANDMARKS, Recipe, SampleInputs
from nautilus.ir.sizes import Size
from nautilus.ir.tensor import Compute, Program, Scatter, Tensor
from nautilus.reference.demand import cost
from nautilus.reference.drawing import draw, first_values
from nautilus.reference.forecast import DRAWS, forecast
from nautilus.reference.landmarks import (
    compared_extents,
    endless_bounds,
    landmarks,
    offset_slopes,
    repeated_factors,
    score_factors,
    subscript_extents,
)
from nautilus.reference.semantics import Value
from nautilus.reference.tolerance import held_type


@dataclass(frozen=True)
class _Kind:
    name: str
    sign: int = 0  # 0 for both
    exponent: int = 0  # of 2, by which ordinary values are scaled unless the formula needs another
    saturation: float = 1.0  # how much it minds a function that saturates, or an output that vanishes
    has_landmarks: bool = False
    reduction: str = ""  # without one of this kind, or for "scatter" such a stage, it is of no use


_KINDS = (
    _Kind("mixed"),
    _Kind("positive", sign=1),
    _Kind("borderline", has_landmarks=True),
    _Kind("negative", sign=-1),
    _Kind("large", exponent=6, saturation=0.0),
    _SMALL := _Kind("small", exponent=-10),
    _Kind("large positive", sign=1, exponent=6, saturation=0.0, reduction="min"),
    _CROWDED := _Kind("crowded", reduction="scatter"),  # most updates go to the same few elements
)
_TARGETED, _MOST_TARGETED = _Kind("targeted", saturation=0.25), 4

# Up to where a function responds to its argument, and how many times as far it is of any use to go.
_RESPONSIVE = {"sigmoid": 4, "tanh": 2, "erf": 1.5, "exp": 8, "exp2": 12, "sin": 32, "cos": 32}
_RESPONSIVE |= {"expm1": 8, "sinh": 8, "cosh": 8, "tan": 32, "asin": 1, "acos": 1, "erfc": 3}
_TOO_FAR = 64
# A softmax hides a wrong maximum until it is this far off, so that an exponential vanishes or overflows.
_VANISHING = 120
_CAPPED = 45  # scores under a tanh may get no further, which still shows a maximum of the wrong sign
_FAINT = {"float16": 2.0**-12, "bfloat16": 2.0**-100, "float32": 2.0**-100, "float64": 2.0**-1000}
_FAINT |= {"float8_e4m3fn": 2.0**-6, "float8_e5m2": 2.0**-12}
_EXPONENTS = {"float16": (-10, 12), "bfloat16": (-100, 100), "float32": (-100, 100), "float64": (-900, 900)}
_EXPONENTS |= {"float8_e4m3fn": (-3, 7), "float8_e5m2": (-10, 12)}
_MOVES = [  # a new sign or None, and a step of the exponent
    *((None, way * step) for step in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64) for way in (1, -1)),
    *((sign, step) for sign in (1, -1) for step in (0, 8, 12)),
    (0, 0),
]
_MOST_BYTES, _MOST_WORK = 2**33, 5e8  # at the largest sizes that are tried
_LONGEST_STRAY_ROW = 4096
_ENOUGH = 1 / 8  # of a value's draws, for a goal to be met
_STRAY_SHARE, _LANDMARK_SHARE, _ZERO_SHARE = 1 / 32, 1 / 2, 7 / 8
_MOST_MOVES, _EFFORT = 12, 20_000  # the effort of one move is candidates times nodes


class _Setting(NamedTuple):
    """Of one input."""

    sign: int
    exponent: int


_Settings = tuple[_Setting, ...]


def sample_inputs(program: Program, seed: int = 0, negative: bool = False) -> list[Value]:
    """One set, as arrays. Consecutive seeds give one kind after another, each with values of its own."""
    samples = [x for x in choose_samples(program.at(), seed) if x.kind == "negative" or not negative]
    return draw(program, samples[seed % len(samples)])


@lru_cache(maxsize=16)
def choose_samples(program: Program, seed: int = 0) -> tuple[SampleInputs, ...]:
    """The most telling first. The very first has ordinary values of both signs, and serves for timing."""
    if program.dynamic:
        usual = choose_samples(program.at(), seed)
        others = (
            replace(choose_samples(program.at(sizes), seed)[0], kind=_named(program, sizes), sizes=sizes)
            for sizes in trying_sizes(program)
        )
        return usual[0], *others, *usual[1:]
    chooser = _Chooser(program, seed)
    nodes = program.nodes()
    reductions = {node.kind.removeprefix("arg") for node in nodes if isinstance(node, Reduce)}
    reductions |= {"scatter" for x in program.stages if isinstance(x, Scatter) and loads(*x.put.at)}
    with np.errstate(all="ignore"):
        for kind in _KINDS:
            if (chooser.landmarks or not kind.has_landmarks) and kind.reduction in ("", *reductions):
                chooser.add(kind)
        count = len(chooser.samples)
        for _ in range(_MOST_TARGETED):
            if not chooser.add(_TARGETED):
                break
    samples = chooser.samples
    return *samples[:2], *samples[count:], *samples[2:count]


def trying_sizes(program: Program) -> list[tuple[int, ...]]:
    """Where a kernel is likeliest to be wrong: the low end, just off the tiles' multiples, and the high end.

    The high end is halved until the arguments fit a GPU beside others, and the reference is quick.
    """

    def near(wanted: Callable[[Size], int]) -> tuple[int, ...]:
        return tuple(
            min(max(wanted(x) // x.multiple_of * x.multiple_of, x.lo), x.hi) for x in program.dynamic
        )

    usual = near(lambda size: size.typical)
    room = max(_MOST_BYTES, sum(tensor.nbytes for tensor in program.at().args))
    for halvings in itertools.count():
        twin = program.at(high := near(lambda size: max(size.hi >> halvings, size.typical)))  # noqa: B023
        work = sum(cost(x, tuple(range(min(n, 2)) for n in x.shape)) for x in twin.results)
        if high == usual or (sum(tensor.nbytes for tensor in twin.args) <= room and work <= _MOST_WORK):
            break
    odd = (
        near(lambda size: size.typical * 5 // 8 | size.multiple_of),
        near(lambda size: size.typical + size.multiple_of),
    )
    return [sizes for sizes in dict.fromkeys([near(lambda size: size.lo), *odd, high]) if sizes != usual]


def _named(program: Program, sizes: Sequence[int]) -> str:
    return " and ".join(f"{size.name} = {value}" for size, value in zip(program.dynamic, sizes, strict=True))


class _Chooser:
    def __init__(self, program: Program, seed: int) -> None:
        self.program, self.seed = program, seed
        self.landmarks = landmarks(program)
        self.subscripts = endless_bounds(program) | subscript_extents(program)
        self.compared = compared_extents(program)
        self.slopes, self.factors = offset_slopes(program), repeated_factors(program)
        self.score_factors = score_factors(program)
        nodes = sum(1 for tensor in program.tensors if isinstance(tensor, Compute) for _ in walk(tensor.body))
        self.most_candidates = max(_EFFORT // max(nodes, 1), 16)
        self.samples: list[SampleInputs] = []
        self.settings: list[_Settings] = []  # of each sample
        self.met: Value = np.False_  # for each goal, whether a sample so far meets it

    def add(self, kind: _Kind) -> bool:
        """Adds a sample, unless it is targeted and meets no new goal."""
        if kind is _TARGETED and self.met.all():
            return False
        settings, goals = self._search(kind)
        met = self.met | (goals >= 1)
        if kind is _TARGETED and np.array_equal(met, self.met):
            return False
        self.met = met
        self.settings.append(settings)
        self.samples.append(
            SampleInputs(kind.name, tuple(self._recipe(kind, *x) for x in enumerate(settings)))
        )
        return True

    def _search(self, kind: _Kind) -> tuple[_Settings, Value]:
        """Coordinate descent from the kind's own settings. Also gives how far the result meets each goal."""
        inputs, random = self.program.inputs, np.random.default_rng(0)
        start = best = tuple(_Setting(kind.sign, _usual_exponent(kind, tensor.dtype)) for tensor in inputs)

        @cache
        def draws(position: int, setting: _Setting) -> Value:
            dtype, count = inputs[position].dtype, min(max(inputs[position].size, 1), DRAWS)
            values = first_values(self._recipe(kind, position, setting), dtype, count)
            return np.resize(values.astype(held_type(dtype)), DRAWS)

        def assess(candidates: list[_Settings]) -> tuple[Value, Value]:
            rows = {x: np.array([draws(at, each[at]) for each in candidates]) for at, x in enumerate(inputs)}
            harm, goals = _assess(self.program, rows, len(candidates), kind.saturation)
            missed = (1 - goals)[~self.met].sum(axis=0) if kind is _TARGETED else 0
            return harm + missed + [_distance(each, start, inputs) for each in candidates], goals

        (cost,), goals = assess([start])
        reached, origins = goals[:, 0], self.settings[:2] if kind is _TARGETED else [start]
        for _ in range(_MOST_MOVES if cost > 0.02 and inputs else 0):
            candidates = list(dict.fromkeys(move for origin in origins for move in _moves(origin, inputs)))
            candidates = [
                candidates[at] for at in random.permutation(len(candidates))[: self.most_candidates]
            ]
            costs, goals = assess(candidates)
            if costs[winner := costs.argmin()] > cost - 0.002:
                break
            best, cost, reached = candidates[winner], costs[winner], goals[:, winner]
            origins = [best]
        return best, reached

    def _recipe(self, kind: _Kind, position: int, setting: _Setting) -> Recipe:
        tensor, (sign, exponent) = self.program.inputs[position], setting
        seed = hash((self.seed, len(self.samples), position)) % 2**32
        marks = self.landmarks.get(tensor, ()) if kind.has_landmarks else ()
        share = _LANDMARK_SHARE * bool(marks)
        if kind is _SMALL and tensor in self.score_factors:  # so that some maxima are 0, as under padding
            marks, share = (0.0,), _ZERO_SHARE
        if tensor.dtype in dtypes.FLOATS:
            top = min(3 * 2.0**exponent, 1.0625 if tensor in self.factors else math.inf)
            return Recipe(seed, -top * (sign <= 0), top * (sign >= 0), marks, share)
        if tensor.dtype == "bool":  # its scale says how rare one of the two values is
            return Recipe(seed, 0, 1, (int(exponent > 0),), 1 - 2.0 ** -abs(exponent))
        lowest, highest = map(int, dtypes.limits(tensor.dtype))
        if slope := self.slopes.get(tensor):  # rows of uneven length; where they are few, a stray offset too
            end = math.ceil(slope * tensor.size)
            stray = (-1, min(end, highest)) if end <= _LONGEST_STRAY_ROW and lowest and self.samples else ()
            return Recipe(seed, 0, min(math.ceil(slope), highest), stray, _STRAY_SHARE * bool(stray), slope)
        if tensor in self.subscripts or (tensor in self.compared and not exponent):
            extent = max(self.subscripts.get(tensor, self.compared.get(tensor, 0)), 1)
            strays = tuple(at for at in (-1, extent) if lowest <= at <= highest)
            marks, share = (
                ((strays + marks)[:MOST_LANDMARKS], share) if marks else (strays, _STRAY_SHARE * bool(strays))
            )
            return Recipe(seed, 0, min(extent - 1, 1 if kind is _CROWDED else highest), marks, share)
        if not lowest:  # unsigned, so that the upper half stands in for the negative numbers
            sign, exponent = 0, exponent + 1
        top = 2 ** min(max(7 + exponent, 1), 62)
        return Recipe(
            seed, 1 if sign > 0 else max(-top, lowest), -1 if sign < 0 else min(top, highest), marks, share
        )


def _usual_exponent(kind: _Kind, dtype: str) -> int:
    """Large integers have more bits than the next narrower type holds. Small ones are often 0 or equal."""
    if dtype in dtypes.FLOATS or not kind.exponent:
        return max(kind.exponent, _EXPONENTS.get(dtype, (0, 0))[0])
    return {"int16": 7, "int32": 19, "int64": 33, "bool": 5}.get(dtype, 0) if kind.exponent > 0 else -5


def _moves(settings: _Settings, inputs: tuple[Tensor, ...]) -> Iterator[_Settings]:
    """With another sign or scale for one input, for all, or for all but the scalars."""

    def moved(setting: _Setting, dtype: str, sign: int | None, step: int) -> _Setting:
        least, most = _EXPONENTS.get(dtype, (-12, 8 * dtypes.size_of(dtype)))
        return _Setting(
            setting.sign if sign is None else sign, min(max(setting.exponent + step, least), most)
        )

    positions = range(len(inputs))
    for chosen in [*([at] for at in positions), positions, [at for at in positions if inputs[at].shape]]:
        for move in _MOVES:
            yield tuple(
                moved(x, inputs[at].dtype, *move) if at in chosen else x for at, x in enumerate(settings)
            )


def _distance(settings: _Settings, start: _Settings, inputs: tuple[Tensor, ...]) -> float:
    """A slight cost, by which a kind keeps its character. Integers lose values as they shrink, so go last."""
    total = 0.0
    for now, usual, tensor in zip(settings, start, inputs, strict=True):
        weight = 0.003 if tensor.dtype in dtypes.FLOATS else 0.006
        total += 0.2 * (now.sign != usual.sign) + weight * abs(now.exponent - usual.exponent)
    return total / max(len(inputs), 1)


def _assess(
    program: Program, inputs: dict[Tensor, Value], count: int, saturation: float
) -> tuple[Value, Value]:
    """For each of `count` candidates: what is amiss with it, and how far, from 0 to 1, it meets each goal."""
    outputs = {tensor.body for tensor in program.results}
    functions = {node.name for node in program.nodes() if isinstance(node, Op)}
    harm, goals = np.zeros(count), []
    for node, value, operands in forecast(program, inputs):
        if isinstance(node, Op) and node.name in _RESPONSIVE:
            size = np.where(np.isinf(operands[0]), 0, np.abs(operands[0])) / _RESPONSIVE[node.name]
            doublings = np.fmin(np.log2(np.maximum(size / _TOO_FAR, 1)), 16)
            harm += saturation * _share(~(size <= 1)) + doublings.mean(axis=-1) / 16
        if node in outputs and node.dtype in dtypes.FLOATS:
            harm += 4 * _share(np.isnan(value)) + _share(np.isinf(value))
            harm += 2 * saturation * np.maximum(_share(np.abs(value) < _FAINT[node.dtype]) - 0.6, 0)
        goals += [np.broadcast_to(share, count) for share in _goals(node, value, operands, functions)]
    return harm, np.minimum(np.reshape(goals, (-1, count)) / _ENOUGH, 1)


def _goals(node: Expr, value: Value, operands: list[Value], functions: set[str]) -> list[Value]:
    """For each thing that should happen at `node` in some sample, the share of draws in which it does."""
    match node:
        case Op("lt" | "le" | "max" | "min"):
            return _sides(operands[0] < operands[1], operands[0] > operands[1])
        case Op("abs"):
            return _sides(operands[0] < 0, operands[0] > 0)
        case Op("add" | "sub") if node.dtype in dtypes.FLOATS:  # neither is drowned, not even an epsilon
            left, right = map(np.abs, operands)
            return [_share((8 * one > other) & (other > 0)) for one, other in ((left, right), (right, left))]
        case Op(name) if name in _RESPONSIVE:  # where it bends
            size = np.abs(operands[0])
            return [_share((size > 0.5) & (size < _RESPONSIVE[name]))]
        case Reduce("max" | "min") if node.dtype in dtypes.FLOATS:  # a zero that leaks in must be able to win
            best = value if node.kind == "max" else -value
            far = [best < -_VANISHING, best > 16 * _VANISHING, *[best < -_CAPPED] * ("tanh" in functions)]
            return [_share(x) for x in (best < 0, *far * bool(functions & {"exp", "exp2"}))]
    return _sides(value, ~value) if node.dtype == "bool" else []


def _sides(one: Value, other: Value) -> list[Value]:
    """Each side, and both in one sample, which then has values near the border."""
    shares = [_share(one), _share(other)]
    return [*shares, np.minimum(*shares)]


def _share(holds: Value) -> Value:
    return np.count_nonzero(holds, axis=-1) / DRAWS
