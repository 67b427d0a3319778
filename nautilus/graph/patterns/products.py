"""Contractions as a launch takes them: each with its two sides, and several with sides in common.

gate[i, j] += X[i, k] * G[j, k]        rows: X        columns: G
up[i, j] += X[i, k] * U[j, k]          rows: X again  columns: U
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.operand_types import Verdict
from nautilus.graph.patterns.structure import Contraction, largest_read, size
from nautilus.ir import dtypes, expr
from nautilus.ir.access import MAX_BOX_RANK, Access, contiguous_axis, slides
from nautilus.ir.expr import Load
from nautilus.ir.index import Var, index
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule.factors import is_mask, without_rescaling
from nautilus.schedule.operands import by_axes, narrowed, operands_within


@dataclass(frozen=True, eq=False)
class Side:
    """The operands that go with the rows, or with the columns."""

    member: Member
    role: str  # "m" or "n", in the names of knobs
    axes: tuple[Var, ...]
    others: tuple[Var, ...]  # the other side's
    operands: list[Expr]
    factor: Expr | None  # for tensor cores, all of the side's factors, also those that read nothing
    along_depth: bool  # whether memory is contiguous along the reduction
    is_box: bool  # whether a tile of it is a plain box of one tensor
    is_view: bool  # whether the tensor is read in another shape than its own

    @property
    def element_bytes(self) -> int:
        return sum(dtypes.size_of(operand.dtype) for operand in self.operands)

    @cached_property
    def unaligned(self) -> list[Load]:
        """Plain reads whose rows do not start on 16-byte boundaries."""
        reads = (x for x in self.operands if isinstance(x, Load))
        plain = (x for x in reads if self.is_box or all(at.atom for at in x.indices[-2:]))
        return [
            x for x in plain if Access.of(x).row_length(self.axes) * dtypes.size_of(x.dtype) % CHUNK_BYTES
        ]


class Product:
    def __init__(self, member: Member, contraction: Contraction, verdict: Verdict | None = None) -> None:
        """With a verdict, each side becomes one operand of its type."""
        self.member, self.name, self.contraction = member, member.name, contraction
        self.dtype, self.depth = verdict.dtype if verdict else None, size(contraction.depth)
        self.first = "n" if verdict and verdict.columns_first else "m"  # it takes the factors of neither side
        self.rows = self._side("m", contraction.rows, contraction.columns)
        self.columns = self._side("n", contraction.columns, contraction.rows)
        self.sides = (self.rows, self.columns)
        self.in_order = self.sides if self.first == "m" else self.sides[::-1]  # in which they are cached

    def _side(self, role: str, axes: tuple[Var, ...], others: tuple[Var, ...]) -> Side:
        formula, depth, is_first = self.member.formula, self.contraction.depth, role == self.first
        moving = axes + depth
        within = operands_within(formula, self.contraction.batch + moving)
        operands = [x for x in within if is_first or x.vars & set(axes)]
        factors = by_axes(without_rescaling(formula.term)[0], others if is_first else axes)
        factor = factors[is_first] if self.dtype else None
        along = contiguous_axis(largest_read(*operands))
        is_box = is_view = False
        match operands:
            case [Load(Tensor(shape=shape) as source) as only] if only.dtype == (self.dtype or only.dtype):
                access, tile = Access.along(only, (axes, depth))
                is_box = access.is_box(tile) and (len(moving) == 2 or not self.has_window)
                masks = (
                    x
                    for x in expr.conjuncts(formula.where)
                    if self.dtype and is_first and is_mask(x, formula)
                )
                is_box &= formula.where.vars.isdisjoint(axes) and not any(
                    x.vars.isdisjoint(others) for x in masks
                )
                is_box &= len(access.shape) <= MAX_BOX_RANK and access.unpadded(source).spans(tile[1:])
                if is_view := access.shape != shape or len(moving) > 2:  # padding would not align its rows
                    row_bytes = math.gcd(
                        index(access.shape[-1]).alignment, index(shape[-1]).alignment
                    ) * dtypes.size_of(only.dtype)
                    is_box &= access.unpadded(source).spans(tile) and row_bytes % CHUNK_BYTES == 0
                is_box &= not self.dtype or (factor is not None and narrowed(factor) is only)
        return Side(self.member, role, axes, others, operands, factor, along in depth, is_box, is_view)

    @property
    def has_window(self) -> bool:
        """As a convolution has. Threads gather its tiles, and then move the other side and the result too."""
        return any(slides(read, self.contraction.depth) for read in self.member.formula.loads)

    @cached_property
    def along_memory(self) -> Var | None:
        """The summed axis along which the largest read runs, unless a box runs along all of them already."""
        along = contiguous_axis(largest_read(*(x for side in self.sides for x in side.operands)))
        is_in_order = any(side.is_box and side.along_depth for side in self.sides)
        return along if along in self.contraction.depth and not is_in_order else None

    @property
    def channel(self) -> Var | None:
        """A summed axis that a pre-pass could put last in all reads, where otherwise no copy can be wide.

        That is so where a window slides through memory, or the reads run along different summed axes.
        """
        reads, depth = [x for side in self.sides for x in expr.loads(*side.operands)], self.contraction.depth
        is_narrow = any(len(Access.of(read).along_memory) > 1 for read in reads)
        is_narrow |= not self.has_window and len({contiguous_axis(x) for x in reads}.intersection(depth)) > 1
        if (
            not (is_narrow and self.dtype)
            or len(depth) < 2
            or len({read.source for read in reads}) < len(reads)
        ):
            return None
        whole = (axis for axis in depth if axis.extent * dtypes.size_of(self.dtype) % CHUNK_BYTES == 0)
        shared = (axis for axis in whole if all(index(axis) in read.indices for read in reads))
        return max(shared, key=lambda axis: axis.extent, default=None)

    def channels_last(self, side: Side) -> dict[Load, list[int]]:
        """The reads that a pre-pass must turn for `channel`, each with the dimension that goes last."""
        reads, channel = expr.loads(*side.operands), self.channel
        places = {read: read.indices.index(index(channel)) for read in reads} if channel else {}
        return {read: [place] for read, place in places.items() if place < len(read.indices) - 1}


def twin_sides(sides: Iterable[tuple[Side, Mapping[Var, Var]]]) -> dict[Side, Side]:
    """For each side that is an earlier one again, that one. Each comes with its axes in common terms."""
    seen: dict[Expr, Side] = {}
    twins = {}
    for side, common in sides:
        if side.factor and (side.is_box or side.member.formula.where is expr.TRUE):
            twins[side] = seen.setdefault(expr.substitute(side.factor, common), side)
    return {side: first for side, first in twins.items() if side is not first}
