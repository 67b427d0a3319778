"""Sums of products, as matrix products where they are such, with the error of adding in any order."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nautilus.ir import dtypes
from nautilus.ir.expr import (
    MOST_FACTORS,
    Load,
    Op,
    Reduce,
    cast,
    const,
    constant_value,
    count_factors,
    loads,
    op,
    walk,
)
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Compute, in_order
from nautilus.reference.semantics import Value
from nautilus.reference.tolerance import ROUNDOFF, Approximation, magnitude, within_type

_FLOAT16_UNDERFLOW = 2.0**-25  # the error of rounding a number too small for all of its bits
_MOST_FACTORS = 16
_LEAST_SCALE = 2.0**-20  # that may leave a sum, whose partial sums then overflow so much earlier
_WORST_CASE_TERMS = 256
_FLOAT8_UNIT, _FLOAT8_STRETCH = 2.0**-13, 128  # tensor cores cut each term so, within runs of so many
_FAINT = 8  # roundoffs of the sum
_DEVIATIONS = 4  # in units that are each at least 1.7 standard deviations


@dataclass(frozen=True)
class Freedoms:
    """Which of the numeric freedoms a kernel may have taken."""

    tf32: bool = False
    strict: bool = False
    longest_chain: float = math.inf  # of additions to one running sum
    rounded_to: str | None = None  # the 16-bit type to which a schedule rounds factors, even stored ones


@dataclass(frozen=True)
class _MatrixUnits:
    """What tensor cores may do to the two sides of a product."""

    possible: bool = False
    narrowed: str | None = None  # the type to whose digits `rounded_sides` of them are rounded
    rounded_sides: int = 0
    underflows: bool = False  # they have the short range of float16 too
    rounds_again: bool = False  # a side that the formula rounds may be rounded at another scale instead

    @classmethod
    def for_product(cls, parts: list[Expr], freedoms: Freedoms, feeds_only_halves: bool) -> "_MatrixUnits":
        halves = [half for part in parts if (half := _half_type(part))]
        halves = halves or ["bfloat16" for part in parts if _byte_type(part) in dtypes.FLOAT8]
        is_pair = len(parts) == 2
        tf32_sides = (2 - len(halves) if is_pair else 2) * freedoms.tf32
        are_stored = is_pair and all(
            _half_type(part) or _is_input(part) or _byte_type(part) in dtypes.FLOAT8 for part in parts
        )
        if feeds_only_halves and (scaled := [x for x in parts if _is_rounded_product(x)]):
            narrowed = max(halves, key=ROUNDOFF.__getitem__)
            return cls(True, narrowed, len(scaled) + 1, narrowed == "float16", rounds_again=True)
        if freedoms.rounded_to and (exact := halves.count(freedoms.rounded_to)) < len(parts):
            narrowed, sides = freedoms.rounded_to, 1 if exact else 2
        elif halves and feeds_only_halves and not are_stored:
            narrowed, sides = max(halves, key=ROUNDOFF.__getitem__), 1
        else:  # TF32 has as many digits as float16
            return cls(bool(halves) or freedoms.tf32, "float16" if tf32_sides else None, tf32_sides)
        is_float16 = narrowed == "float16"
        return cls(True, narrowed, max(sides, tf32_sides * is_float16), is_float16)


def factors(term: Expr) -> list[Expr]:
    """Their product is `term`, if all are finite. A mask is a factor of 0 or 1."""
    match term:
        case _ if count_factors(term) > MOST_FACTORS:
            pass
        case Op("mul", (left, right)):
            return factors(left) + factors(right)
        case Op("div", (left, right)):
            return [*factors(left), op("div", const(1, term.dtype), right)]
        case Op("where", (condition, chosen, other)) if constant_value(other) == 0:
            return [cast(condition, term.dtype), *factors(chosen)]
    return [term]


def operands_of(reduction: Reduce) -> list[Expr]:
    """A sum's factors, with each merged into one that has all its indices. Two or more make a contraction."""
    if reduction.kind != "sum":
        return []
    parts = factors(op("where", reduction.where, reduction.term, zero := const(0, reduction.dtype)))
    merged: list[Expr] = []
    for factor in sorted(parts, key=lambda factor: (_mask_condition(factor) is not None, -len(factor.vars))):
        host = next((at for at, other in enumerate(merged) if factor.vars <= other.vars), None)
        if host is None:
            merged.append(factor)
        elif condition := _mask_condition(factor):
            merged[host] = op("where", condition, merged[host], zero)
        else:
            merged[host] = op("mul", merged[host], factor)
    return merged


def crosses_masked_rows(reduction: Reduce) -> bool:
    """Whether it sums the weights of several rows of a softmax with scores of -inf, as a gradient does.

    Those scores may be skipped, so a row that is NaN need not reach the sum.
    """
    parts = [(reduction.term, frozenset(reduction.axes))]
    for part, summed in parts:
        for node in walk(part):
            match node:
                case Op("exp" | "exp2", (Op("sub", (score, top)),)) if top.vars & summed and _has_mask(score):
                    return True
                case Load(Compute() as stage, indices) if not isinstance(stage.body, Reduce):
                    own = frozenset(x for x, at in zip(stage.axis, indices, strict=True) if at.vars & summed)
                    parts += [(stage.body, own)] * bool(own and (stage.body, own) not in parts)
    return False


def _has_mask(score: Expr) -> bool:
    stages = in_order(x.source for x in loads(score) if isinstance(x.source, Compute))
    nodes = walk(score, *(stage.body for stage in stages if isinstance(stage, Compute)))
    return any(constant_value(node) == -math.inf for node in nodes)


def can_contract(operands: list[Approximation]) -> bool:
    """Not with an infinity, whose terms may differ in sign; nor with a NaN that a zero of a mask may hide."""
    return all(
        np.isfinite(one.value).all() or (not np.isinf(one.value).any() and np.all(other.value))
        for one, other in itertools.permutations(operands, 2)
    )


def contract(arrays: list[Value], lengths: tuple[int, ...], rank: int) -> Value:
    """The broadcast product of `arrays`, summed over leading axes of `lengths`. `rank` axes follow those."""
    summed, arrays = len(lengths), [_with_rank(array, len(lengths) + rank) for array in arrays]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    arguments: list[Value] = []
    for array in arrays:
        arguments += [array.squeeze(), [axis for axis, extent in enumerate(array.shape) if extent != 1]]
    kept = [axis for axis in range(summed, len(shape)) if shape[axis] != 1]
    total = np.einsum(*arguments, kept, optimize=len(arrays) > 1).astype(arrays[0].dtype, copy=False)
    repeats = math.prod(lengths) // math.prod(shape[:summed])  # along axes that no array depends on
    return total.reshape(shape[summed:]) * np.int64(repeats).astype(total.dtype)


def _with_rank(array: Value, rank: int) -> Value:
    return np.reshape(array, (1,) * (rank - np.ndim(array)) + np.shape(array))


class SumError:
    """Gathers, piece by piece, what the error of a sum depends on."""

    def __init__(self, reduction: Reduce, count: int, freedoms: Freedoms, feeds_only_halves: bool) -> None:
        """A computed factor may be rounded to 16 bits only if every output that the sum feeds has 16 bits."""
        self.dtype, self.freedoms = reduction.dtype, freedoms
        self.count = count
        self.chain = min(self.count, freedoms.longest_chain)
        parts = _fused_factors(reduction.term)
        self.factor_count = max(len(parts), 1)
        self.scale = 1.0 if freedoms.strict else max(math.prod(map(_shrinking, parts)), _LEAST_SCALE)
        self.units = _MatrixUnits()
        if self.dtype == "float32" and len(parts) > 1 and not freedoms.strict:
            self.units = _MatrixUnits.for_product(parts, freedoms, feeds_only_halves)
        kinds = (
            [_byte_type(part) for part in parts] if self.dtype == "float32" and not freedoms.strict else []
        )
        self.on_float8 = sum(kind in dtypes.FLOAT8 for kind in kinds) > 1
        self.is_cut_short = self.units.possible or sum(map(bool, kinds)) > 1
        self.sides: dict[int, tuple[Value, Value]] = {}  # an operand's peak, and the sum without that operand
        self.alike_factors = 0.0  # like `repeats`, for the rounded operand that repeats most
        self.inherited: Value = 0.0
        self.magnitudes: Value = 0.0
        self.squares: Value = 0.0
        self.faint: Value = 0.0  # the share of terms that barely register in the sum
        self.repeats = 0.0  # the chance that two terms are equal, times their number

    def add(self, operands: list[Approximation], lengths: tuple[int, ...], rank: int) -> None:
        sizes = [magnitude(operand.value) for operand in operands]
        for position, operand in enumerate(operands):
            if np.any(operand.error):
                before = [size + other.error for size, other in zip(sizes[:position], operands, strict=False)]
                error = np.asarray(operand.error, np.float64)
                part = contract([*before, error, *sizes[position + 1 :]], lengths, rank)
                self.inherited = self.inherited + np.where(np.isnan(part), np.inf, part)
        if self.dtype in dtypes.FLOATS:
            self.magnitudes = self.magnitudes + contract(sizes, lengths, rank)
            sizes = [_with_rank(size, len(lengths) + rank) for size in sizes]
            self._count_faint_terms(sizes, lengths)
            if self.units.narrowed or self.on_float8:
                self.squares = self.squares + contract([size * size for size in sizes], lengths, rank)
            if self.units.narrowed:
                self._note_rounded_operands(sizes, lengths, rank)
            shares = [_repeated_share(size, lengths) for size in sizes]
            self.repeats += math.prod(shares) * math.prod(lengths)

    def _note_rounded_operands(self, sizes: list[Value], lengths: tuple[int, ...], rank: int) -> None:
        assert self.units.narrowed
        narrow = dtypes.to_numpy(self.units.narrowed)
        # A kernel may round a side before it scales it, so take each at the scale of its largest value.
        peaks = [size.max(axis=tuple(range(len(lengths)))) for size in sizes]
        rounded = [
            (size / np.where(peak > 0, peak, 1)).astype(narrow)
            for size, peak in zip(sizes, peaks, strict=True)
        ]
        self.alike_factors += max(_repeated_share(side, lengths) for side in rounded) * math.prod(lengths)
        if self.units.underflows:
            for at, peak in enumerate(peaks):
                others = contract([np.ones(()), *sizes[:at], *sizes[at + 1 :]], lengths, rank)
                highest, total = self.sides.get(at, (0, 0))
                self.sides[at] = np.maximum(highest, peak), total + others

    def _count_faint_terms(self, sizes: list[Value], lengths: tuple[int, ...]) -> None:
        summed = tuple(range(len(lengths)))
        for size in sizes:
            likely_sum = self.chain * size.mean(axis=summed)
            if len(sizes) == 1:
                likely_sum = np.maximum(likely_sum, self.magnitudes * self.chain / self.count)
            faint = (size > 0) & (size < _FAINT * ROUNDOFF[self.dtype] * likely_sum)
            self.faint = self.faint + faint.mean(axis=summed) * math.prod(lengths) / self.count

    def bound(self, total: Value) -> Value:
        if self.dtype not in dtypes.FLOATS:
            return within_type(total, self.inherited, self.dtype)
        n, roundoff = self.chain, ROUNDOFF[self.dtype]
        # The worst case of n roundings would hide a dropped tile in a long sum. Roundings mostly cancel, and
        # grow as √n. They go one way when terms repeat or are faint, and as the sum outgrows them all.
        alike = math.sqrt(self.repeats / max(self.count, 1))
        one_way = alike + self.faint + n * roundoff
        roundings = np.minimum(n, _WORST_CASE_TERMS + _DEVIATIONS * math.sqrt(n) + one_way * n)
        relative = (roundings + 4 * (self.factor_count - 1)) * roundoff
        if self.is_cut_short:  # tensor cores do not round as they add, but cut bits off
            relative += (n / 3 + 16) * roundoff
        error = self.inherited + relative * self.magnitudes
        if self.on_float8:
            # A term loses up to a unit of its run's largest term or sum so far. Their signs mostly differ.
            runs = max(self.count / _FLOAT8_STRETCH, 4)
            largest = np.minimum(self.magnitudes, (magnitude(total) + np.sqrt(runs * self.squares)) / 2)
            error = error + (min(self.count, _FLOAT8_STRETCH) + 8) * _FLOAT8_UNIT * largest
        if self.units.narrowed:
            bias = math.sqrt(self.alike_factors / max(self.count, 1)) * self.magnitudes
            likely = np.minimum(self.magnitudes, _DEVIATIONS * np.sqrt(self.squares) + _DEVIATIONS * bias)
            error = error + self.units.rounded_sides * ROUNDOFF[self.units.narrowed] * likely
            peaks = ((peak + self.units.rounds_again, rest) for peak, rest in self.sides.values())
            error = error + _FLOAT16_UNDERFLOW * sum(peak * rest for peak, rest in peaks)
        room = float(np.finfo(self.dtype).max) * self.scale
        is_unknown = np.isnan(error) | (self.magnitudes + error > room)
        return within_type(self.magnitudes, np.where(is_unknown, np.inf, error), self.dtype)


def _fused_factors(term: Expr) -> list[Expr]:
    """The factors that a kernel may see once it has inlined their stages, masks aside."""
    parts: list[Expr] = []
    inlined = [term]
    while inlined != parts and len(parts) <= _MOST_FACTORS:
        parts = [factor for part in inlined for factor in factors(part) if not _mask_condition(factor)]
        inlined = [_formula(part) or part for part in parts]
    return parts


def _shrinking(factor: Expr) -> float:
    """Its size if it is a constant below 1, and else 1."""
    match factor:
        case Op("div", (one, divisor)) if constant_value(one) == 1:
            return 1 / max(abs(constant_value(divisor) or 1), 1)
    return min(abs(constant_value(factor) or 1), 1)


def _formula(factor: Expr) -> Expr | None:
    return factor.source.body if isinstance(factor, Load) and isinstance(factor.source, Compute) else None


def _mask_condition(factor: Expr) -> Expr | None:
    match factor:
        case Op("cast", (condition,)) if condition.dtype == "bool":
            return condition
    return None


@lru_cache(maxsize=1024)
def _half_type(factor: Expr) -> str | None:
    """The 16-bit type that is sure to hold it, as it holds relu(A) or a choice between A and B."""
    match factor:
        case Op("cast", (operand,)) if operand.dtype in dtypes.HALVES:
            return operand.dtype
        case Op("where", (_, *choices)) | Op("max" | "min" | "neg" | "abs", (*choices,)):
            types = {_half_type(choice) for choice in choices if constant_value(choice) != 0}
            return types.pop() if len(types) == 1 else None
    return None


@lru_cache(maxsize=1024)
def _byte_type(factor: Expr) -> str | None:
    """The 8-bit type from which it is converted, or from which the values that it chooses among are."""
    if dtypes.size_of(factor.dtype) == 1 or factor.dtype in dtypes.INTEGERS:
        return factor.dtype
    match factor:
        case Op("where", (_, *choices)):
            return next(filter(None, map(_byte_type, choices)), None)
    return _byte_type(inner) if (inner := _viewed(factor)) else None


def _is_rounded_product(factor: Expr) -> bool:
    """Whether it is a product of computed values, as a softmax's weights are, rounded to 16 bits."""
    value = factor
    while inner := _viewed(value):
        value = inner
    parts = factors(value) if _half_type(factor) and value.dtype == "float32" else []
    return len(parts) > 1 and not all(map(_is_input, loads(*parts)))


def _viewed(value: Expr) -> Expr | None:
    """What stands behind a cast, a padding with zeros or a read of a stage."""
    match value:
        case Op("cast", (inner,)):
            return inner
        case Op("where", (_, inner, fill)) if constant_value(fill) == 0:
            return inner
    return _formula(value)


def _is_input(factor: Expr) -> bool:
    return isinstance(factor, Load) and _formula(factor) is None


def _repeated_share(sizes: Value, lengths: tuple[int, ...]) -> float:
    """The chance that two entries are equal and not zero, along the summed axis where that is highest."""
    shares = []
    for axis, length in enumerate(lengths):
        along = np.moveaxis(sizes, axis, 0)
        if len(along) > 1:
            along = along[np.random.default_rng(0).permutation(len(along))]
            shares.append(np.mean((along[1:] == along[:-1]) & (along[1:] != 0)))
        elif length > 1:
            shares.append(1.0)
    return float(max(shares, default=0))
