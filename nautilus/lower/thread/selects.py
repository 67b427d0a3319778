"""Emits a masked statement on registers with selects, where the CUDA compiler would branch for each element.

P[j] = exp(S[j] - lse[i]) if j <= i else 0

lse_value = lse[i] if i < T else 0
value = exp(S[j] - lse_value)
P[j] = value if j <= i else 0
"""

from __future__ import annotations

from nautilus.ir import expr
from nautilus.ir.expr import Load, Op
from nautilus.ir.node import Expr
from nautilus.ir.thread import Block, Buffer, Let, Store
from nautilus.ir.tile import Assign, Tile
from nautilus.lower.thread.statements import Work, loops_around


def may_select(assign: Assign) -> bool:
    """Whether it calls a function, and no read needs more of a guard than its tensor's bounds."""

    def is_safe(read: Load) -> bool:
        if not isinstance(read.source, Tile):
            return not any(at.children for at in read.indices)
        return all(0 <= at.lo <= at.hi < n for at, n in zip(read.indices, read.source.shape, strict=True))

    return any(map(_is_function, expr.walk(assign.value))) and all(map(is_safe, expr.loads(assign.value)))


def emit_with_selects(work: Work) -> Block:
    """Each read of `work` has a guard of its own, if it needs any."""
    lets, new = list[Let](), dict[Expr, Expr]()
    guarded = {x.operands[1] for x in expr.walk(work.value) if isinstance(x, Op) and x.name == "where"}
    for node in expr.walk(work.value):
        new[node] = node.map_children(new.__getitem__)
        read = node.operands[1] if isinstance(node, Op) and node.name == "where" else node
        is_read = isinstance(read, Load) and isinstance(read.source, Buffer) and read.source.scope != "local"
        if _is_function(node) or (is_read and node not in guarded):
            name = expr.named(f"{read.source.name}_value" if isinstance(read, Load) else "value", node.dtype)
            lets.append(Let(name, new[node], origin=work.origin))
            new[node] = name
    assert isinstance(work.target.source, Buffer)
    store = Store(work.target.source, work.target.indices[0], new[work.value], origin=work.origin)
    return loops_around(work, (*lets, store), None)


def _is_function(node: Expr) -> bool:
    return isinstance(node, Op) and node.name in (*expr.FUNCTIONS, *expr.APPROXIMATE)
