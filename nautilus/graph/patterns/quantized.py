"""Products whose operands the tensor cores take exactly, once their scales are set aside.

C[i, j] += A[i, k] * s[i, k // 128] * B[j, k]        operands: A and B        scales: s, in blocks of 128
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.operand_types import Verdict, against_masks, operand_type
from nautilus.graph.patterns.products import Product, Side
from nautilus.graph.patterns.structure import Contraction, size
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load, Op, op
from nautilus.ir.index import Var, index
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule import scales
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import by_axes, has_computed_subscript, needs_outer_guard
from nautilus.schedule.ranges import Ranges
from nautilus.schedule.safety import Safety
from nautilus.target import Target
from nautilus.target.matrix_units import MATRIX_FORMS, MMA, MatrixForm

_BLOCKS = (512, 256, 128, 64, 32, 16)  # terms that may share a scale
_LONGEST_TILE = 256
_LONG = 256  # columns and terms
_SHORT_SUM = 128  # terms that are left to tensor cores which keep few bits


@dataclass(frozen=True)
class Quantized:
    form: MatrixForm
    types: tuple[str, str]  # of the rows' operand and of the columns'
    operands: tuple[Expr, Expr]  # in those types
    scales: Expr | None
    along: Var  # the summed axis on which the blocks lie
    block: int  # terms that share their scales; 0 if all do
    block_scales: tuple[Load, ...]  # the reads of those that change along the sum
    is_promoted: bool
    stretch: float  # the most terms that the tensor cores may sum before their sum is promoted

    @staticmethod
    def forms_of(
        formula: Formula, contraction: Contraction, ranges: Ranges, sizes: Container[int] = (1, 2)
    ) -> Iterator[Quantized]:
        """With operands of these sizes in bytes, the fastest first."""
        casts = (
            x.operands[0].dtype for x in expr.walk(formula.term) if isinstance(x, Op) and x.name == "cast"
        )
        types = {formula.term.dtype, *casts} - {"float32"}
        if formula.combiner != "add" or "float64" in types or against_masks(formula, contraction):
            return
        for form in sorted((x for x in MATRIX_FORMS if x.unit is MMA), key=lambda x: -x.rate):
            if form.size in sizes and types.difference(dtypes.HALVES if form.size == 1 else ()):
                axes = contraction.depth[::-1]
                found = (_in_form(formula, contraction, ranges, form, axis) for axis in axes)
                yield from itertools.islice(filter(None, found), 1)

    @property
    def varies(self) -> bool:
        """Whether its scales change along the sum."""
        return self.block > 0

    @property
    def keeps_blocks(self) -> bool:
        """Whether a stretch is to be one whole block, an axis long, so that its integer sum is exact."""
        is_whole = (
            self.form.accumulator in dtypes.INTEGERS and self.along.extent == self.block == self.stretch
        )
        return is_whole and self.block <= _LONGEST_TILE


def _in_form(
    formula: Formula, contraction: Contraction, ranges: Ranges, form: MatrixForm, along: Var
) -> Quantized | None:
    product, factor = split = scales.without_scales(formula, along, form.depth)
    columns, rows = by_axes(product, contraction.columns) if product else (None, None)
    if not (rows and columns and expr.loads(rows) and expr.loads(columns)):
        return None
    if not columns.vars.isdisjoint(contraction.rows) or (factor and formula.term.dtype != "float32"):
        return None
    known = [ranges.of(side, formula.where) for side in (rows, columns)]
    a, b = (
        next(filter(None, (scales.as_stored(side, dtype, own) for dtype in form.operands)), None)
        for side, own in zip((rows, columns), known, strict=True)
    )
    if not (a and b) or scales.may_vanish(known, factor) or (factor and needs_outer_guard(factor)):
        return None
    stretch, block = _SHORT_SUM if form.sum_bits < 24 else math.inf, 0
    if formula.term.dtype != form.accumulator:
        stretch = min(stretch, scales.exact_terms(known, form.accumulator))
    if factor and not factor.vars.isdisjoint(contraction.depth):
        even = (x for x in _BLOCKS if len(contraction.depth) == 1 or index(along.extent).alignment % x == 0)
        block = next((x for x in even if scales.without_scales(formula, along, x) == split), 1)
        stretch = min(stretch, block)
    varying = tuple(x for x in expr.loads(factor or expr.TRUE) if not x.vars.isdisjoint(contraction.depth))
    is_promoted = bool(factor) or stretch < math.inf
    found = Quantized(form, (a.dtype, b.dtype), (a, b), factor, along, block, varying, is_promoted, stretch)
    return found if stretch >= form.depth else None


class QuantizedProduct(Product):
    """Its sides are its operands, as if it had no scales."""

    def __init__(self, member: Member, contraction: Contraction, quantized: Quantized) -> None:
        self.quantized = quantized
        widened = (expr.cast(x, quantized.form.accumulator) for x in quantized.operands)
        bare = replace(member, formula=replace(member.formula, term=op("mul", *widened)))
        super().__init__(bare, contraction, Verdict(quantized.types[0]))
        self.columns = Product(bare, contraction, Verdict(quantized.types[1])).columns
        self.sides = self.in_order = (self.rows, self.columns)

    @property
    def channel(self) -> Var | None:
        return None if self.quantized.varies else super().channel


def for_tensor_cores(
    found: Sequence[tuple[Member, Contraction]], safety: Safety, target: Target, tf32: bool
) -> list[Product]:
    """All the products in one form, or none. Unless that has 8 bits, scales rather join their operands."""

    def exactly(size: int) -> list[Product]:
        each = [
            {x.form: x for x in Quantized.forms_of(m.formula, c, safety.ranges, [size])} for m, c in found
        ]
        form = next((x for x in each[0] if x.is_on(target) and all(x in own for own in each)), None)
        return [QuantizedProduct(*pair, own[form]) for pair, own in zip(found, each, strict=True) if form]

    def joined() -> list[Product]:
        if not all(own.rows for _, own in found):  # the columns' operand would take the vector in
            return []
        typed = [Product(x, own, operand_type(x, own, safety, tf32)) for x, own in found]
        return typed if typed[0].dtype and all(x.dtype == typed[0].dtype for x in typed) else []

    return exactly(1) or joined() or exactly(2)


def packed_side(product: Product) -> Side | None:
    """A side that is stored in fewer bits than the tensor cores take. Of two, the narrower or the larger."""
    if product.has_window or any(x.is_dynamic for x in product.contraction.depth[1:]):
        return None
    reads = {x: read for x in product.sides[::-1] if (read := packed_read(x.factor or expr.TRUE))}
    found = [side for side, read in reads.items() if len(side.axes) == 1 and _is_packed(product, side, read)]
    return min(found, key=lambda side: (_bits_a_term(reads[side]), -int(size(side.axes))), default=None)


def packed_times_vector(formula: Formula) -> Contraction | None:
    """A contraction without rows, if it is large and its columns are stored in fewer than 8 bits."""
    read, depth = packed_read(formula.term), formula.reduce_axes
    if not read or _bits_a_term(read) >= 8 or any(axis.is_dynamic for axis in depth):
        return None
    kept = [axis for axis in formula.axes if axis.extent > 1]
    if not (kept and read.vars.issuperset((*kept, *(axis for axis in depth if axis.hi)))):
        return None
    found = Contraction.between(formula, (), (max(kept, key=lambda axis: int(axis.extent)),))
    return found if min(found.shape[1:]) >= _LONG else None


def _is_packed(product: Product, side: Side, read: Load) -> bool:
    if not read.vars.issuperset(x for x in side.axes if x.hi):
        return False
    if any(has_computed_subscript(at) and at.vars - {*product.contraction.batch} for at in read.indices):
        return False  # data may choose a whole matrix, as an expert's, but nothing within a tile
    is_read_once = sum(x.source is read.source for x in product.member.formula.loads) == 1
    reach = math.prod(at.hi - at.lo + 1 for at in read.indices if not has_computed_subscript(at))
    is_dense = reach <= 2 * math.prod(x.most for x in read.vars)
    return is_read_once and is_dense and _bits_a_term(read) < 8 * dtypes.size_of(product.dtype or "") <= 16


def packed_read(operand: Expr) -> Load | None:
    """Its read that takes the most bytes."""
    return max(expr.loads(operand), key=lambda x: _bits_a_term(x) * int(size(x.vars)), default=None)


def _bits_a_term(read: Load) -> float:
    assert isinstance(read.source, Tensor)
    stored = int(read.source.size)
    return 8 * dtypes.size_of(read.dtype) * min(stored / int(size(read.vars)), 1)
