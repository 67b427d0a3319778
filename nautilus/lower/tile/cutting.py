"""Cuts values into pieces in registers, each piece from what the one before left over.

    A_rest[i, k] = A_shared[i, k] * 65536
    for piece < 3:
        A_pieces[piece, i, k] = bfloat16(A_rest[i, k])
        A_rest[i, k] -= A_pieces[piece, i, k]

The stage's formula gives any one piece by itself, and so would do this work again for each.
"""

from __future__ import annotations

from dataclasses import replace

from nautilus.ir import expr
from nautilus.ir.expr import Load, op
from nautilus.ir.index import Var, index
from nautilus.ir.tile import Allocate, Assign, Body, Serial, Tile
from nautilus.schedule.operands import masked
from nautilus.schedule.pieces import Cut


def piece_by_piece(statement: Assign, cut: Cut) -> Body:
    """The statement as it is, unless it cuts values whose pieces all stay with one thread."""
    target, (inside, term) = statement.target, masked(statement.value, 0)
    value, piece = cut.whole(term), target.indices[0].atom
    if not (value and isinstance(piece, Var) and piece in statement.layout.places):
        return (statement,)
    layout = statement.layout.only(set(statement.layout.places) - {piece})
    if layout.slots * cut.count != statement.layout.slots or piece in statement.mask.vars:
        return (statement,)
    name = f"{target.source.name.removesuffix('_pieces')}_rest"
    tile = Tile(name, "float32", tuple(layout.places), layout, origin=statement.origin)
    rest = Load(tile, tuple(map(index, tile.axes)))
    lifted = op("where", expr.all_of(inside), cut.lifted(value), expr.const(0, tile.dtype))
    own = replace(statement, layout=layout, point=None)
    take = replace(statement, value=expr.cast(rest, target.dtype), layout=layout, purpose="Round off a piece")
    leave = replace(
        own,
        target=rest,
        value=op("sub", rest, expr.cast(target, tile.dtype)),
        mask=expr.all_of([statement.mask, expr.less(piece, cut.count - 1)]),
        purpose="Keep what is left over",
    )
    start = replace(own, target=rest, value=lifted, purpose=f"Start {name}")
    return Allocate(tile), start, Serial(piece, (take, leave), statement.origin, unroll=True)
