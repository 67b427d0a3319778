"""A product of wider floats, as tensor cores see it once its sides are cut into bfloat16 pieces.

    C[i, j] += relu(A[i, k]) * B[k, j]      is seen as      C[i, j] += A_pieces[i, k] * B_pieces[k, j]

The tensors on the right are stand-ins, without the axis that counts the pieces. So all that a rule asks of a
16-bit side, such as whether its rows are aligned or its tiles are boxes, has its answer here too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from nautilus.graph.patterns.chains import WIDEST, Chain
from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.operand_types import Verdict, operand_type
from nautilus.graph.patterns.products import Product, Side
from nautilus.graph.patterns.structure import Contraction, size
from nautilus.ir import dtypes, expr
from nautilus.ir.access import MAX_BOX_RANK, Access
from nautilus.ir.expr import Load
from nautilus.ir.index import Var, index
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule import factors
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import axes_in_memory_order
from nautilus.schedule.pieces import CUTS, PIECE_TYPE, kept_products, selection
from nautilus.schedule.safety import Safety

_FEWEST_ROWS, _FEWEST_TERMS = 16, 64  # below these, FMAs are both faster and more accurate


@dataclass(frozen=True)
class SideCut:
    """How a side comes to be in pieces.

    whole       the tensor cores take it as it stands
    read        it is elements of one tensor, and a pre-pass cuts that tensor
    computed    a pre-pass computes it, and cuts the result
    on chip     each block computes and cuts its own tiles, where a pre-pass would store far too much
    registers   its tiles hold it uncut, and the lanes cut what they hand to the tensor cores
    """

    way: Literal["whole", "read", "computed", "on chip", "registers"]
    dtype: str  # that holds its values
    stand_in: Tensor | None = None  # for what the pre-pass writes
    source: Tensor | None = None  # that is read

    @property
    def count(self) -> int:
        return 1 if self.way == "whole" else CUTS[self.dtype].count

    @property
    def width(self) -> int:
        """The room that one value takes in a shared tile, in pieces."""
        return (
            dtypes.size_of(self.dtype) // dtypes.size_of(PIECE_TYPE)
            if self.way == "registers"
            else self.count
        )


StandIns = dict[Tensor, Tensor]  # by the tensor that is cut


class CutProduct(Product):
    def __init__(
        self, member: Member, contraction: Contraction, verdict: Verdict, cuts: dict[str, SideCut]
    ) -> None:
        self.cuts = cuts  # by role
        super().__init__(member, contraction, verdict)

    @staticmethod
    def of(
        member: Member, contraction: Contraction, safety: Safety, stand_ins: StandIns, on_chip: bool = False
    ) -> CutProduct | None:
        """None unless tensor cores could take it if they took float32. With `on_chip`, the rows are there."""
        verdict = operand_type(member, contraction, safety, tf32=True, on_chip=on_chip)
        if not verdict.dtype:
            return None
        if verdict.dtype in dtypes.HALVES:  # it is only in a launch with others that need pieces
            return CutProduct(
                member, contraction, verdict, dict.fromkeys("mn", SideCut("whole", verdict.dtype))
            )
        formula, cuts = member.formula, {}
        sides = [("m", contraction.rows), ("n", contraction.columns)]
        for role, own in reversed(sides) if verdict.columns_first else sides:
            axes = (*contraction.batch, *own, *contraction.depth)
            operand = factors.operand_within(formula, axes, "float32", safety.ranges)
            if not operand or safety.against_operand(member.name, operand):
                return None
            is_whole = safety.ranges.of(operand.value, formula.where).fits(PIECE_TYPE)
            formula, value = factors.joined(formula, axes, operand)
            if is_whole:
                cuts[role], seen = SideCut("whole", PIECE_TYPE), value
            elif on_chip and role == "m":
                cuts[role], seen = SideCut("on chip", "float32"), value
            else:
                cuts[role], seen = _cut(value, formula, stand_ins)
            formula = replace(formula, term=expr.replace_nodes(formula.term, {value: seen}))
        verdict = replace(verdict, dtype=PIECE_TYPE)
        return CutProduct(replace(member, formula=formula), contraction, verdict, cuts)

    @property
    def multiplications(self) -> int:
        """For each term."""
        return len(kept_products(*(cut.count for cut in self.cuts.values())))

    def _side(self, role: str, axes: tuple[Var, ...], others: tuple[Var, ...]) -> Side:
        side = super()._side(role, axes, others)
        match side.operands:
            case [Load() as read] if side.is_box and self.cuts[role].count > 1:  # a box has the pieces too
                access, _ = Access.along(read, (axes, self.contraction.depth))
                return replace(side, is_box=len(access.shape) < MAX_BOX_RANK)
        return side


def are_worth_cutting(contractions: Sequence[Contraction]) -> bool:
    """For the products of one launch, of which the first has its rows and columns."""
    shapes = [contraction.shape for contraction in contractions]
    return min(shapes[0][:2]) >= _FEWEST_ROWS and max(shape[2] for shape in shapes) >= _FEWEST_TERMS


def in_pieces(
    found: Sequence[tuple[Member, Contraction]], safety: Safety, on_chip: Sequence[Member] = ()
) -> list[CutProduct]:
    """All the products of a launch, or none."""
    if not are_worth_cutting([own for _, own in found]):
        return []
    stand_ins: StandIns = {}
    cut = [x for own in found if (x := CutProduct.of(*own, safety, stand_ins, own[0] in on_chip))]
    return cut if len(cut) == len(found) else []


def chain_in_pieces(chain: Chain, safety: Safety) -> dict[str, CutProduct]:
    """A block cuts the weights, and the rows of the scores if it keeps them."""
    found = [(x, chain.contraction(x)) for x in (*chain.products, *chain.sums)]
    on_chip = [x for x, own in found if x in chain.sums or size(own.depth) <= WIDEST]
    return {x.name: x for x in in_pieces(found, safety, on_chip)}


def _cut(value: Expr, formula: Formula, stand_ins: StandIns) -> tuple[SideCut, Expr]:
    """The way of a side with this value, and the value that stands in for it."""
    found = selection(value)
    if found and isinstance(source := (read := found[1]).source, Tensor) and read.dtype in CUTS:
        is_plain = all(isinstance(at.atom, Var) or not at.terms for at in read.indices)
        if is_plain or source.size <= 2 * size(read.vars):  # and no small part of a large table
            if source not in stand_ins:
                stand_ins[source] = Tensor(source.name, source.shape, PIECE_TYPE)
            seen = expr.cast(Load(stand_ins[source], read.indices), "float32")
            changes = {expr.cast(read, "float32"): seen, read: expr.cast(seen, read.dtype)}
            return SideCut("read", read.dtype, stand_ins[source], source), expr.replace_nodes(value, changes)
    reads = expr.loads(value)
    axes = [axis for axis in formula.reduce_axes if axis not in value.vars and not axis.vanishes]
    axes += axes_in_memory_order(value, formula.axes + formula.reduce_axes)
    if size(axes) > 2 * sum(x.source.size for x in reads if isinstance(x.source, Tensor)):
        return SideCut("on chip", "float32"), value
    stand_in = Tensor(reads[0].source.name, tuple(axis.extent for axis in axes), PIECE_TYPE)
    seen = expr.cast(Load(stand_in, tuple(map(index, axes))), "float32")
    return SideCut("computed", "float32", stand_in), seen
