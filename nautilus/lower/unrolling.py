"""Unrolls the loops that index register arrays: an index known only at run time would put one in memory."""

from collections.abc import Iterator
from dataclasses import replace

from nautilus.ir import expr, thread
from nautilus.ir.index import Index, Var
from nautilus.ir.thread import Block, Buffer, Copy, For, Launch, Statement, Store

MOST_ELEMENTS_IN_REGISTERS = 512  # a larger array lives in memory whatever is done


def unroll_register_loops(launch: Launch) -> Launch:
    accesses = (access for statement in thread.statements(launch.body) for access in _accesses(statement))
    smallest: dict[Var, int] = {}  # of the local arrays that a variable indexes
    for buffer, offset in accesses:
        if isinstance(buffer, Buffer) and buffer.scope == "local":
            smallest |= {var: min(buffer.size, smallest.get(var, buffer.size)) for var in offset.vars}

    def mark(statement: Statement) -> Statement:
        if isinstance(statement, For) and statement.var in smallest and statement.unroll is None:
            # Left to itself, the CUDA compiler spends minutes unrolling for an array that cannot fit.
            fits = max(smallest[statement.var], statement.var.extent) <= MOST_ELEMENTS_IN_REGISTERS
            statement = replace(statement, unroll=fits)
        return thread.map_blocks(statement, block)

    def block(statements: Block) -> Block:
        return tuple(map(mark, statements))

    return replace(launch, body=block(launch.body))


def _accesses(statement: Statement) -> Iterator[tuple[object, Index]]:
    match statement:
        case Store(buffer, offset):
            yield buffer, offset
        case Copy(target, to, source, start):
            yield from ((target, to), (source, start))
    yield from ((load.source, load.indices[0]) for load in expr.loads(*thread.expressions_of(statement)))
