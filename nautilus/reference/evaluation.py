"""The NumPy evaluation of the Math level, which defines the right answer.

Each index variable is an array along an axis of its own, so that an expression has one entry for each
combination of the variables that it uses. A reduction puts its axes in front of those that exist. Work goes
in pieces of bounded size, and an intermediate that is too large to keep is computed again where it is read.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nautilus.errors import LimitError
from nautilus.ir import dtypes
from nautilus.ir.expr import COMBINERS, UNIFORM, Const, Load, Op, Ranked, Reduce, identity, op, walk
from nautilus.ir.index import Index, Var
from nautilus.ir.node import Expr
from nautilus.ir.ragged import Stretch
from nautilus.ir.tensor import Compute, Input, Program, Tensor, in_order
from nautilus.reference.arguments import for_arrays
from nautilus.reference.demand import Box, cost, demands, grid, shape_of, whole
from nautilus.reference.places import PIECE, Places
from nautilus.reference.ranks import by_rank
from nautilus.reference.recurrences import step_by_step
from nautilus.reference.semantics import OPERATORS, Value
from nautilus.reference.sums import (
    Freedoms,
    SumError,
    can_contract,
    contract,
    crosses_masked_rows,
    operands_of,
)
from nautilus.reference.tolerance import (
    Approximation,
    cast_error,
    distance,
    held_cast,
    held_type,
    operator_error,
)

MOST_KEPT = 1 << 25  # elements of an intermediate, unless the result has more
_SHORT = 256  # terms; a reduction of no more is not worth cutting to its bounds from data
WORK_LIMIT = 2e10  # elementwise operations for one output


def evaluate(program: Program, inputs: Sequence[Value]) -> list[Value]:
    """The updates in place and the outputs, in order. Floats come as float64, narrow ones after rounding."""
    program = for_arrays(program, inputs)
    return [estimate(program, inputs, output, whole(output)).value for output in program.results]


def estimate(
    program: Program, inputs: Sequence[Value], output: Compute, box: Box, freedoms: Freedoms | None = None
) -> Approximation:
    """`box` of `output`. With `freedoms`, also how far a kernel that takes them may be from it.

    An input that has too few elements is repeated.
    """
    if (work := cost(output, box)) > WORK_LIMIT:
        cause = f"The reference for {output.name} takes {work:.1e} operations; its limit is {WORK_LIMIT:.0e}."
        raise LimitError(cause, "Check it at smaller sizes.", output.line)
    evaluator = _Evaluator(program, freedoms)
    for given, array in zip(program.inputs, inputs, strict=True):
        evaluator.kept[given] = whole(given), Approximation(np.ravel(array))
    boxes, room = demands(output, box), max(MOST_KEPT, math.prod(shape_of(box)))
    stored = [
        tensor for tensor, needed in boxes.items() if tensor.carried or math.prod(shape_of(needed)) <= room
    ]
    last_reader = {operand: tensor for tensor in stored for operand in _stored_operands(tensor, stored)}
    with np.errstate(all="ignore"):
        for tensor in stored:
            evaluator.kept[tensor] = boxes[tensor], evaluator.fill(tensor, boxes[tensor])
            for operand, reader in last_reader.items():
                if reader is tensor:
                    del evaluator.kept[operand]
    if not output.carried:
        return evaluator.kept[output][1]
    return evaluator.load(
        output, [Approximation(at) for at in grid(box)], len(box)
    )  # it took earlier steps too


def _stored_operands(tensor: Tensor, stored: list[Compute]) -> set[Tensor]:
    """Those that it reads, by itself or through intermediates that are computed again."""
    reached, pending = set(), list(tensor.operands)
    while pending:
        if (operand := pending.pop()) not in reached:
            reached.add(operand)
            pending += () if operand in stored else operand.operands
    return reached.intersection(stored)


def _pieces(extents: Sequence[int], size: Callable[[list[int]], int]) -> Iterator[tuple[slice, ...]]:
    """Cuts a box into near-cubes of a `size` that is at most PIECE, in row-major order."""
    steps = [max(extent, 1) for extent in extents]
    while size(steps) > PIECE and max(steps, default=1) > 2:
        longest = steps.index(max(steps))
        steps[longest] = -(-steps[longest] // 2)
    while size(steps) > 4 * PIECE and 2 in steps:  # only with very many axes
        steps[steps.index(2)] = 1
    cuts = (
        [slice(at, at + step) for at in range(0, n, step)] for n, step in zip(extents, steps, strict=True)
    )
    return itertools.product(*cuts)


class _Evaluator:
    def __init__(self, program: Program, freedoms: Freedoms | None) -> None:
        self.freedoms = freedoms
        wide = in_order(output for output in program.results if output.dtype not in dtypes.HALVES)
        self.feeds_wide_output = set(walk(*(tensor.body for tensor in wide if isinstance(tensor, Compute))))
        self.kept: dict[Tensor, tuple[Box, Approximation]] = {}

    def fill(self, tensor: Compute, box: Box) -> Approximation:
        if tensor.carried:
            return step_by_step(self.at, tensor, box)
        shape = shape_of(box)
        values, errors = np.empty(shape, held_type(tensor.dtype)), np.zeros(shape if self.freedoms else ())
        for piece in _pieces(shape, math.prod):
            part = tuple(coordinates[cut] for coordinates, cut in zip(box, piece, strict=True))
            values[piece], error = self.element(tensor, grid(part), len(shape))
            if self.freedoms:
                errors[piece] = error
        return Approximation(values, errors if errors.any() else 0.0)

    def element(self, tensor: Compute, coordinates: list[Value], rank: int) -> Approximation:
        return self.at(tensor.body, Places(dict(zip(tensor.axis, coordinates, strict=True)), rank))

    def at(self, x: Expr, places: Places) -> Approximation:
        if x not in places.done:
            places.done[x] = self._compute(x, places)
        return places.done[x]

    def _compute(self, x: Expr, places: Places) -> Approximation:
        match x:
            case Const(value):
                return Approximation(np.array(value, held_type(x.dtype))[()])
            case Index():
                value, error = self._subscript(x, places)
                return Approximation(np.asarray(value).astype(x.dtype), error)
            case Load(Tensor() as tensor, subscripts):
                return self.load(tensor, [self._subscript(each, places) for each in subscripts], places.rank)
            case Op("cast", (inner,)):
                operand = self.at(inner, places)
                value = held_cast(operand.value, inner.dtype, x.dtype)
                return Approximation(
                    value, cast_error(value, operand, inner.dtype, x.dtype) if self.freedoms else 0.0
                )
            case Op(name, operands):
                return self._apply(name, x.dtype, [self.at(operand, places) for operand in operands])
            case Ranked():
                return by_rank(self.at, x, places)
            case Reduce("sum"):
                return self._sum(x, places)
            case Reduce("argmax" | "argmin"):
                return self._best_index(x, places)
            case Reduce():
                return self._combine(x, places)
        raise AssertionError(f"the Math level has no such expression as {x}")

    def _apply(self, name: str, dtype: str, operands: list[Approximation]) -> Approximation:
        value = OPERATORS[name](*(operand.value for operand in operands))
        value = value.astype(np.float64) if name == UNIFORM else value
        if self.freedoms is None:
            return Approximation(value)
        return Approximation(value, operator_error(name, dtype, value, operands, self.freedoms.strict))

    def _subscript(self, subscript: Index, places: Places) -> Approximation:
        value = subscript.evaluate(places.indices, lambda x: self.at(x, places).value.astype(np.int64))
        doubt = sum((self.at(x, places).error for x in subscript.children), 0.0)
        return Approximation(value, np.where(doubt > 0, np.inf, 0) if np.any(doubt) else 0.0)

    def load(self, tensor: Tensor, subscripts: list[Approximation], rank: int) -> Approximation:
        """Both sides of a choice are evaluated, so a subscript may lie outside; its value is then unused."""
        if not tensor.size:
            return Approximation(np.zeros((), held_type(tensor.dtype)))
        inside = [np.clip(at.value, 0, n - 1) for at, n in zip(subscripts, tensor.shape, strict=True)]
        if tensor in self.kept:
            box, (values, errors) = self.kept[tensor]
            position: Value = 0
            for coordinates, at in zip(box, inside, strict=True):
                found = (
                    at - coordinates.start if isinstance(coordinates, range) else coordinates.searchsorted(at)
                )
                position = position * len(coordinates) + found
            if isinstance(tensor, Input) and values.size < tensor.size:
                position = position % values.size
            value = values.take(position, mode="clip").astype(held_type(tensor.dtype), copy=False)
            error = errors.take(position, mode="clip") if np.ndim(errors) else errors
        else:
            assert isinstance(tensor, Compute)  # inputs are always kept
            value, error = self.element(tensor, inside, rank)
        doubt = sum(at.error for at in subscripts)
        return Approximation(value, error + doubt if np.any(doubt) else error)

    def _sweep(
        self, reduction: Reduce, parts: list[Expr], places: Places
    ) -> Iterator[tuple[Places, tuple[int, ...]]]:
        """The reduction's range in pieces over which each of `parts` is small, with each piece's lengths."""
        axes, outer_sizes = reduction.axes, [math.prod(places.shape(part)) for part in parts]

        starts, extents = zip(*(self._stretch(axis, reduction, places) for axis in axes), strict=True)
        if any(map(np.ndim, starts)):
            outer_sizes = [math.prod(places.shape(reduction))] * len(parts)

        def size(steps: list[int]) -> int:
            return max(
                outer * math.prod(step for axis, step in zip(axes, steps, strict=True) if axis in part.vars)
                for part, outer in zip(parts, outer_sizes, strict=True)
            )

        for piece in _pieces(extents, size):
            box = tuple(range(extent)[cut] for extent, cut in zip(extents, piece, strict=True))
            indices = places.indices | dict(
                zip(axes, map(np.add, starts, grid(box, places.rank)), strict=True)
            )
            yield Places(indices, places.rank + len(axes)), shape_of(box)

    def _stretch(self, axis: Var, reduction: Reduce, places: Places) -> tuple[Value, int]:
        """Where each place's terms start, and how many from there on cover all that count."""
        stretch = Stretch.of(axis, reduction.where, reduction.axes)
        if not stretch or axis.extent <= _SHORT:
            return 0, axis.extent
        (start, doubt), (stop, more) = (self._subscript(end, places) for end in (stretch.start, stretch.stop))
        if np.any(doubt) or np.any(more):
            return 0, axis.extent
        length = int(np.max(stop - start, initial=1))
        if length * math.prod(places.shape(reduction)) > WORK_LIMIT:
            raise LimitError(
                f"The data gives {reduction.kind} {length:,} terms, which is past the reference's limit."
            )
        return np.minimum(start, axis.extent - length), length

    def _sum(self, reduction: Reduce, places: Places) -> Approximation:
        operands = operands_of(reduction)
        parts = operands if len(operands) > 1 else [_masked_term(reduction)]
        total, error = self._sum_of_products(reduction, parts, places)
        if self.freedoms and np.isnan(total).any() and crosses_masked_rows(reduction):
            error = np.where(np.isnan(total), np.inf, error)
        return Approximation(total, error)

    def _sum_of_products(self, reduction: Reduce, parts: list[Expr], places: Places) -> Approximation:
        total = np.zeros((), held_type(reduction.dtype))
        feeds_only_halves = reduction not in self.feeds_wide_output
        count = math.prod(self._stretch(axis, reduction, places)[1] for axis in reduction.axes)
        error = SumError(reduction, count, self.freedoms, feeds_only_halves) if self.freedoms else None
        for inner, lengths in self._sweep(reduction, parts, places):
            operands = [self.at(part, inner) for part in parts]
            if not can_contract(operands):
                return self._sum_of_products(reduction, [_masked_term(reduction)], places)
            total = total + contract([operand.value for operand in operands], lengths, places.rank)
            if error:
                error.add(operands, lengths, places.rank)
        return Approximation(total, error.bound(total) if error else 0.0)

    def _combine(self, reduction: Reduce, places: Places) -> Approximation:
        """`max`, `min` and `prod`, whose errors do not depend on the order."""
        name, dtype, term = COMBINERS[reduction.kind], reduction.dtype, _masked_term(reduction)
        total = self.at(identity(name, dtype), places)
        for inner, lengths in self._sweep(reduction, [term], places):
            terms = self.at(term, inner)
            values, errors = _rows(terms, lengths, places.rank)
            if name != "mul" and not np.any(terms.error):  # exact, and so done in one step
                values = getattr(values, name)(axis=0, keepdims=True)
            while len(values) > 1:  # the front half with the back half; an odd row in the middle goes at once
                half, odd = divmod(len(values), 2)
                if odd:
                    total = self._apply(name, dtype, [total, Approximation(values[half], errors[half])])
                sides = [
                    Approximation(values[side], errors[side]) for side in (slice(half), slice(-half, None))
                ]
                values, errors = np.broadcast_arrays(*self._apply(name, dtype, sides))
            total = self._apply(name, dtype, [total, Approximation(values[0], errors[0])])
        return total

    def _best_index(self, reduction: Reduce, places: Places) -> Approximation:
        """The first index that has the best value. Its error reaches to every index that nearly has."""
        (axis,), term, where = reduction.axes, reduction.term, reduction.where
        best = self.at(Reduce(reduction.kind.removeprefix("arg"), term, reduction.axes, where), places)
        none = axis.extent
        first: Value = np.int64(none)
        lowest, highest = first, first * 0
        for inner, _ in self._sweep(reduction, [_masked_term(reduction)], places):
            value, error = self.at(term, inner)
            counts, doubt = self.at(where, inner)
            at = inner.indices[axis]
            wins = counts & ((value == best.value) | (value != value))
            first = np.minimum(first, np.where(wins, at, none).min(axis=0))
            if self.freedoms:
                slack = error + best.error
                close = (doubt > 0) | (counts & (slack > 0) & (distance(value, best.value) <= slack))
                lowest = np.minimum(lowest, np.where(close, at, none).min(axis=0))
                highest = np.maximum(highest, np.where(close, at, 0).max(axis=0))
        first = np.where(first == none, 0, first)
        return Approximation(
            first.astype(np.int32), np.maximum(np.maximum(first - lowest, highest - first), 0.0)
        )


def _masked_term(reduction: Reduce) -> Expr:
    combiner = COMBINERS[reduction.kind.removeprefix("arg")]
    return op("where", reduction.where, reduction.term, identity(combiner, reduction.term.dtype))


def _rows(terms: Approximation, lengths: tuple[int, ...], rank: int) -> list[Value]:
    """Values and errors, with the reduction's axes made one."""
    shape = np.broadcast_shapes(*map(np.shape, terms), lengths + (1,) * rank)
    return [np.broadcast_to(part, shape).reshape(-1, *shape[len(lengths) :]) for part in terms]
