"""A float32 as three bfloat16 pieces, which tensor cores can multiply.

    X_pieces[0, i] = bfloat16(X[i] * 2¹⁶)
    X_pieces[1, i] = bfloat16(what that left over)
    X_pieces[2, i] = bfloat16(what is left over still)
    X[i] == (X_pieces[2, i] + X_pieces[1, i] + X_pieces[0, i]) * 2⁻¹⁶

Each piece is at most 2⁻⁸ of the one before. The factor lifts the tiniest float32 to the tiniest bfloat16, so
nothing vanishes. A value that it lifts too far, an infinity and a NaN all leave a piece that is not finite,
and a sum that meets one is taken again as it was written.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

from nautilus.ir import expr
from nautilus.ir.expr import Load, Op, op
from nautilus.ir.index import Index, Var, index
from nautilus.ir.node import Expr
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import masked, narrowed

PIECE_TYPE = "bfloat16"
_ORDERS = 3  # a product of later pieces is below 2⁻²⁴ of the whole


@dataclass(frozen=True)
class Cut:
    """How the values of one type are cut."""

    count: int
    lift: float

    def lifted(self, value: Expr) -> Expr:
        return _times(expr.cast(value, "float32"), self.lift)

    def piece(self, value: Expr, which: Var) -> Expr:
        rest = self.lifted(value)
        for earlier in range(self.count - 1):
            taken = expr.cast(expr.cast(rest, PIECE_TYPE), "float32")
            rest = op("sub", rest, op("where", expr.less(earlier, which), taken, expr.const(0, "float32")))
        return expr.cast(rest, PIECE_TYPE)

    def whole(self, term: Expr) -> Expr | None:
        """The value of which `piece` made this term; None for any other, such as a copy of pieces."""
        for name in ("cast", *["sub"] * (self.count - 1), *["mul"] * (self.lift != 1)):
            if not (isinstance(term, Op) and term.name == name):
                return None
            term = term.operands[0]
        return narrowed(term)

    def joined(self, pieces: expr.Source, at: tuple[Index, ...]) -> Expr:
        """In float32. From the smallest piece up, no addition rounds."""
        own = (expr.cast(Load(pieces, (index(x), *at)), "float32") for x in reversed(range(self.count)))
        return _times(reduce(partial(op, "add"), own), 1 / self.lift)


CUTS = {"float32": Cut(3, 2.0**16), "float16": Cut(2, 1)}


def rejoined(term: Expr, pieces: Formula, tensor: expr.Source, cut: Cut) -> Expr:
    """With the value itself wherever the term adds up these pieces of it."""
    if not (value := cut.whole(pieces.term)):
        return term
    places = (read.indices[1:] for read in expr.loads(term) if read.source is tensor)
    whole = {
        cut.joined(tensor, at): expr.substitute(value, dict(zip(pieces.axes[1:], at, strict=True)))
        for at in places
    }
    return expr.replace_nodes(term, {old: expr.cast(new, old.dtype) for old, new in whole.items()})


def kept_products(first: int, second: int) -> list[tuple[int, int]]:
    """Of values in so many pieces, the pairs of pieces that count, from the smallest product up."""
    pairs = ((p, q) for p in range(first) for q in range(second) if p + q < _ORDERS)
    return sorted(pairs, key=sum, reverse=True)


def summands(factor: Expr) -> list[Expr]:
    """The pieces that `Cut.joined` adds, from the largest down; or else just the factor, as it is stored."""
    match factor:
        case Op("add", (smaller, larger)):
            return [narrowed(larger), *summands(smaller)]
    return [narrowed(factor)]


def selection(value: Expr) -> tuple[list[Expr], Load] | None:
    """(conditions, x) if the value is `x if all(conditions) else 0`, for a read x that they ignore."""
    if isinstance(value, Op) and value.name == "cast":
        found = selection(value.operands[0])
        return found if found and value.dtype in ("float32", found[1].dtype) else None
    conditions, inner = masked(value, 0)
    if not conditions:
        return ([], inner) if isinstance(inner, Load) else None
    if not (found := selection(inner)) or found[1].source in (x.source for x in expr.loads(*conditions)):
        return None
    return conditions + found[0], found[1]


def _times(value: Expr, factor: float) -> Expr:
    return value if factor == 1 else op("mul", value, expr.const(factor, value.dtype))
