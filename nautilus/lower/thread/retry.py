"""Emits a `Retry`: a thread whose sums are not all finite takes them again. `tile/retry.py` says why."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce

from nautilus.ir import expr
from nautilus.ir.expr import Load, op
from nautilus.ir.index import Var, index
from nautilus.ir.node import Expr
from nautilus.ir.thread import Block, Buffer, Comment, Declare, For, If, Statement, Store, map_blocks
from nautilus.ir.tile import Allocate, Assign, Body, Retry, Serial
from nautilus.lower.thread.assigns import Assigns
from nautilus.lower.thread.statements import emit, unrolled

_CHAINS = 4  # of additions, so that none waits for the one before


def emit_retry(retry: Retry, assigns: Assigns) -> Block:
    sums, origin = assigns.memory.buffers[retry.tile], retry.origin
    sizes = Buffer(f"{sums.name}_sizes", sums.dtype, (min(sums.size, _CHAINS),), "local")
    chain, slot, zero = Var("chain", sizes.size), Var("slot", sums.size), expr.const(0, sums.dtype)
    own, size = slot % sizes.size, op("abs", Load(sums, (index(slot),)))
    adding = Store(sizes, own, op("add", Load(sizes, (own,)), size), origin=origin)
    chains: list[Expr] = [Load(sizes, (index(x),)) for x in range(sizes.size)]
    total = reduce(partial(op, "add"), chains)
    is_finite = op("lt", total, expr.const(math.inf, sums.dtype))
    return (
        Comment(
            "A term that is left out, or a regrouped factor, may have caused an infinity or a NaN",
            origin=origin,
        ),
        Declare(sizes, origin=origin),
        *unrolled((chain,), (Store(sizes, index(chain), zero, origin=origin),), origin),
        *unrolled((slot,), (adding,), origin),
        If(op("not", is_finite), _in_memory(retry, assigns), is_rare=True, origin=origin),
    )


def _in_memory(retry: Retry, assigns: Assigns) -> Block:
    """In loops that stay rolled, over a copy. Unrolled, the slow path would take the fast one's registers."""
    buffers, origin = assigns.memory.buffers, retry.origin
    sums = buffers[retry.tile]
    buffers[retry.tile] = again = replace(sums, name=f"{sums.name}_again")
    body, slot = _rolled(_alone(retry.body, assigns)), Var("slot", sums.size)
    buffers[retry.tile] = sums
    back = Store(sums, index(slot), Load(again, (index(slot),)), origin=origin)
    return (Declare(again, origin=origin), *body, *unrolled((slot,), (back,), origin))


def _rolled(block: Block) -> Block:
    own = (
        replace(statement, unroll=False) if isinstance(statement, For) else statement for statement in block
    )
    return tuple(map_blocks(statement, _rolled) for statement in own)


def _alone(body: Body, assigns: Assigns) -> Block:
    """Steps that need no other thread."""
    block: list[Statement] = []
    for step in body:
        match step:
            case Allocate(held):
                block.append(Declare(assigns.memory.allocate(held), origin=held.origin))
            case Assign():
                block += [Comment(step.purpose, origin=step.origin)] * bool(step.purpose)
                block += emit(assigns.work(step))
            case Serial():
                block.append(
                    For(step.var, _alone(step.body, assigns), unroll=step.unroll, origin=step.origin)
                )
    return tuple(block)
