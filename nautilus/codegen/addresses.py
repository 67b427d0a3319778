"""Gives accesses that differ only by constants one pointer, as a person would write them:

    const float* A_ptr = &A[row * 4096 + column];
    #pragma unroll
    for (int i = 0; i < 8; ++i) ... A_ptr[i * 16384] ...

Each access is then one instruction with an immediate offset. Given the whole sum as a subscript, the CUDA
compiler often reorders it and computes every address afresh.
"""

from collections.abc import Iterator

from nautilus.codegen.dialect import TYPES
from nautilus.codegen.indices import IndexPrinter
from nautilus.codegen.names import Names
from nautilus.codegen.syntax import Code
from nautilus.ir import thread
from nautilus.ir.expr import loads
from nautilus.ir.index import Index, Var
from nautilus.ir.instructions import GroupMultiply
from nautilus.ir.thread import Buffer, Statement


def is_scalar(buffer: Buffer) -> bool:
    """Whether the buffer is printed as a plain variable."""
    return buffer.scope == "local" and buffer.size == 1


def unrolled_in(statement: Statement) -> set[Var]:
    return {x.var for x in thread.statements((statement,)) if isinstance(x, thread.For) and x.unroll}


class Addresses:
    def __init__(self, names: Names, indices: IndexPrinter) -> None:
        self._names, self._indices = names, indices

    def element(self, buffer: Buffer, offset: Index) -> Code:
        if is_scalar(buffer):
            return Code(self._names[buffer])
        base = _varying_part(offset, self._indices.constants)
        if (pointer := self._pointer(buffer, base)) in self._names:
            return Code(f"{self._names[pointer]}[{self._indices.subscript(offset - base)}]")
        return Code(f"{self._names[buffer]}[{self._indices.subscript(offset)}]")

    def declare_pointers(self, statement: Statement, read_only: tuple[Buffer, ...]) -> Iterator[str]:
        """The declarations to put before a statement, for the accesses in it and under it."""
        inside = list(thread.statements((statement,)))
        constants = self._indices.constants | unrolled_in(statement)
        groups: dict[tuple[Buffer, Index], set[Index]] = {}
        for buffer, offset in (access for each in inside for access in _accesses(each)):
            if buffer.scope != "local" and not offset.children:  # one that reads data may be guarded
                groups.setdefault((buffer, _varying_part(offset, constants)), set()).add(offset)

        for (buffer, base), offsets in groups.items():
            is_shared = len(offsets) > 1 or any(offset.terms != base.terms for offset in offsets)
            in_scope = all(var in self._names for var in base.vars)
            if (
                base.terms
                and is_shared
                and in_scope
                and (key := self._pointer(buffer, base)) not in self._names
            ):
                name = self._names.declare(key, f"{self._names[buffer]}_ptr")
                pointee = f"{'const ' if buffer in read_only else ''}{TYPES[buffer.dtype]}"
                yield f"{pointee}* {name} = &{self._names[buffer]}[{self._indices.subscript(base)}];"

    def _pointer(self, buffer: Buffer, base: Index) -> tuple[Buffer, Index, frozenset[str]]:
        """The key of a pointer. A variable that is declared again gets a new name, and so a new pointer."""
        return buffer, base, frozenset(self._names[var] for var in base.vars)


def _varying_part(offset: Index, constants: set[Var]) -> Index:
    return offset.part(lambda atom: not atom.vars <= constants)


def _accesses(statement: Statement) -> Iterator[tuple[Buffer, Index]]:
    if isinstance(statement, GroupMultiply):  # it takes descriptors, not pointers
        return
    for load in loads(*thread.expressions_of(statement)):
        if isinstance(load.source, Buffer):
            yield load.source, load.indices[0]
    match statement:
        case thread.Store():
            yield statement.buffer, statement.offset
        case thread.Copy():
            yield statement.source, statement.source_offset
            yield statement.target, statement.target_offset
