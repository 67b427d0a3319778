"""Whether tensor cores may take a sum of products, in which type, and if not, what to write instead."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.structure import Contraction, size
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load, Op
from nautilus.ir.index import Quotient
from nautilus.ir.node import Expr
from nautilus.schedule.factors import Operand, is_mask
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import by_axes, has_computed_subscript, needs_outer_guard
from nautilus.schedule.safety import Safety

_WORTH_A_NOTE = 16  # rows, columns and terms: one step of a tensor core


@dataclass(frozen=True)
class Verdict:
    dtype: str | None
    obstacle: str = ""
    remedy: str = ""
    columns_first: bool = False  # they, and not the rows, take the factors that use neither's axes


UNREAD_SIDE = Verdict(
    None,
    "one side of its product is made from indices, as a one-hot factor is, and is not read from memory",
    "Write a one-hot product as a subscript, as in W[label[i], j], or pass that side as a 16-bit input.",
)
_NO_PRODUCT = Verdict(
    None,
    "its term is no product of factors that each go with the rows or with the columns",
    "If it adds products, give each a sum of its own.",
)
_ON_INTEGERS = Verdict(
    None,
    "it multiplies integers that are not sure to fit 8 bits, with or without a zero point",
    "Declare both sides, and any zero point, as int8 or uint8.",
)
_MIXED_MASK = Verdict(
    None,
    "a condition on its terms goes with neither the rows alone nor the columns alone",
    "Put it into the factors, as in (A[i, k] if k < n else 0) * (B[k, j] if k < n else 0).",
)
_MASKED_GATHER = Verdict(None, "it gathers under a condition", "Gather in a formula of its own.")
_TOO_WIDE = Verdict(None, "neither side of its product is 16-bit", "Cast both sides to one 16-bit type.")


def operand_type(
    member: Member, contraction: Contraction, safety: Safety, tf32: bool = False, on_chip: bool = False
) -> Verdict:
    """One side must fit a 16-bit type as it is. The other is rounded to it where that is safe.

    A wider tensor is never rounded as it is read, unless it is the rows' side and is computed `on_chip`.
    """
    verdict = _with_rows_first(member, contraction, safety, tf32, on_chip)
    if verdict.dtype or on_chip:
        return verdict
    turned = replace(contraction, rows=contraction.columns, columns=contraction.rows)
    dtype = _with_rows_first(member, turned, safety, tf32, on_chip).dtype
    return Verdict(dtype, columns_first=True) if dtype else verdict


def _with_rows_first(
    member: Member, contraction: Contraction, safety: Safety, tf32: bool, on_chip: bool
) -> Verdict:
    formula = member.formula
    columns, rows = by_axes(_before_widening(formula.term), contraction.columns)
    if formula.combiner != "add" or not (rows and columns and columns.vars.isdisjoint(contraction.rows)):
        return _NO_PRODUCT
    if formula.term.dtype != "float32":
        return _TOO_WIDE if formula.term.dtype in dtypes.FLOATS else _ON_INTEGERS
    if not (expr.loads(rows) and expr.loads(columns)):
        return UNREAD_SIDE
    if obstacle := against_masks(formula, contraction):
        return obstacle
    verdict = _TOO_WIDE
    present = {node.dtype for node in expr.walk(formula.term)}
    halves = [half for half in dtypes.HALVES if half in present]
    for dtype in [*(halves or ["bfloat16"] * bool(present & dtypes.FLOAT8.keys())), *["float32"] * tf32]:
        sides = [Operand.of(side, None, dtype, formula, safety.ranges) for side in (rows, columns)]
        if not any(side.is_exact for side in sides):
            continue
        stored = (side for side in sides[on_chip:] if not side.is_exact and _is_read(side.value))
        obstacles = [f"{expr.loads(side.value)[0].source.name} is wider than {dtype}" for side in stored]
        obstacles += filter(None, (safety.against_operand(member.name, side) for side in sides))
        if not obstacles:
            return Verdict(dtype)
        remedy = f"To allow it, give that side a cast of its own, as in {dtype}(...) * B[k, j]."
        if dtype == "float32":
            remedy = "To allow it, bracket each side's factors, as in (A[i, k] * s[k]) * B[k, j]."
        if by_axes(formula.term, formula.reduce_axes)[1]:
            remedy += " Or apply the factor that all terms share after the sum."
        if _has_odd_blocks(formula):
            remedy += " Or give the scales blocks of a multiple of 32 terms."
        verdict = Verdict(None, obstacles[0], remedy)
    return verdict


def _has_odd_blocks(formula: Formula) -> bool:
    """Whether 8-bit operands have scales that change within a step of the tensor cores."""
    reads = expr.loads(formula.term)
    atoms = (x for read in reads if read.dtype in dtypes.FLOATS for at in read.indices for x in at.atoms())
    blocks = (
        x.divisor for x in atoms if isinstance(x, Quotient) and x.vars.intersection(formula.reduce_axes)
    )
    return any(dtypes.size_of(read.dtype) == 1 for read in reads) and any(block % 16 for block in blocks)


def _before_widening(term: Expr) -> Expr:
    """A product of integers, as it is before its sum widens it."""
    match term:
        case Op("cast", (product,)) if term.dtype in dtypes.INTEGERS:
            return product
    return term


def against_masks(formula: Formula, contraction: Contraction) -> Verdict | None:
    """Each condition on the terms must fit into one of the operands."""
    sides = filter(None, by_axes(formula.term, contraction.columns))
    if formula.where is not expr.TRUE and (
        has_computed_subscript(formula.where) or any(map(needs_outer_guard, sides))
    ):
        return _MASKED_GATHER
    for mask in expr.conjuncts(formula.where):
        is_mixed = not any(mask.vars.isdisjoint(side) for side in (contraction.rows, contraction.columns))
        if is_mixed or not is_mask(mask, formula):
            return _MIXED_MASK
    return None


def _is_read(value: Expr) -> bool:
    while isinstance(value, Op) and value.name == "cast":
        (value,) = value.operands
    return isinstance(value, Load)


def has_unread_side(formula: Formula) -> bool:
    """Whether it has the shape of a matrix product, though just one side is read along the sum."""
    along = [load for load in formula.loads if not load.vars.isdisjoint(formula.reduce_axes)]
    columns = {axis for axis in formula.axes if any(axis in load.vars for load in along)}
    read, made = by_axes(formula.term, columns)
    if formula.combiner != "add" or not (read and made) or made.vars.isdisjoint(formula.reduce_axes):
        return False
    rows = made.vars.intersection(formula.axes) - read.vars
    return min(size(rows), size(columns), formula.terms) >= _WORTH_A_NOTE
