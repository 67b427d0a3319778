"""Names what is computed once: each thread's place and starting addresses, and repeated values."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from nautilus.ir import expr, thread
from nautilus.ir.expr import TRUE, Load, Op
from nautilus.ir.index import Atom, Computed, Index, IndexLike, Var, index
from nautilus.ir.node import Expr
from nautilus.ir.origin import Origin
from nautilus.ir.thread import Block, Buffer, Comment, Copy, For, Launch, Let, Roles, Statement, Store

_NO_AXIS = ("block", "thread", "step", "element", "half", "blockIdx.x", "threadIdx.x")


def name_addresses(launch: Launch, labels: Mapping[Index, str]) -> Launch:
    """The part of each index that never changes for a thread moves to the top; loops then add constants."""
    return replace(
        launch, body=_with_addresses(launch.body, {*launch.block_index, *launch.thread_index}, labels)
    )


def _with_addresses(block: Block, fixed: set[Var], labels: Mapping[Index, str]) -> Block:
    """A role, and each turn of a persistent block, is a program of its own in this respect."""
    head = tuple(itertools.takewhile(lambda statement: isinstance(statement, Let), block))
    fixed = fixed | {let.name for let in head if isinstance(let, Let) and isinstance(let.name, Var)}
    namer = _Addresses(frozenset(fixed), labels)
    body = namer.block(block[len(head) :])
    places = (*head, *namer.places)
    opening = (Comment("Where this thread works"), *places) if places else ()
    starts = (Comment("Where its accesses start"), *namer.starts) if namer.starts else ()
    return (*opening, *starts, *body)


class _Addresses:
    def __init__(self, fixed: frozenset[Var], labels: Mapping[Index, str]) -> None:
        self.fixed, self.labels = fixed, labels
        self.vars: dict[Index, Var] = {}
        self.places: list[Let] = []
        self.starts: list[Let] = []
        self.origin = Origin()

    def block(self, block: Block) -> Block:
        return tuple(
            thread.map_blocks(self.statement(statement), self.inside(statement)) for statement in block
        )

    def inside(self, statement: Statement) -> Callable[[Block], Block]:
        match statement:
            case Roles():
                return partial(_with_addresses, fixed=set(self.fixed), labels=self.labels)
            case For(var, step=step) if step > 1:
                return partial(_with_addresses, fixed={*self.fixed, var}, labels=self.labels)
        return self.block

    def statement(self, statement: Statement) -> Statement:
        self.origin = statement.origin
        match statement:
            case Store(buffer, offset, value):
                return replace(statement, offset=self.offset(buffer, offset, "to"), value=self.value(value))
            case Copy(target, to, source, start, _, when):
                to, start = self.offset(target, to, "to"), self.offset(source, start, "from")
                return replace(statement, target_offset=to, source_offset=start, when=self.value(when))
        return thread.map_expressions(statement, self.value)

    def offset(self, buffer: Buffer, offset: Index, role: str) -> Index:
        return self.index(offset, f"{buffer.name}_{role}")

    def value(self, root: Expr) -> Expr:
        done: dict[Expr, Expr] = {}

        def visit(node: Expr) -> Expr:
            if node not in done:
                if isinstance(node, Load) and isinstance(node.source, Buffer):
                    done[node] = Load(node.source, (self.offset(node.source, node.indices[0], "from"),))
                else:
                    done[node] = (
                        self.index(node, "") if isinstance(node, Index) else expr.map_children(node, visit)
                    )
            return done[node]

        return visit(root)

    def is_fixed(self, atom: Atom) -> bool:
        return atom.vars <= self.fixed and not any(isinstance(x, Computed) for x in index(atom).atoms())

    def index(self, value: Index, name: str, whole: str = "") -> Index:
        """With no `name`, the start is called after an axis in it, or after the `whole` that holds it."""

        def moving(atom: Atom) -> IndexLike:
            if isinstance(atom, Computed):
                return Computed(self.value(atom.value), atom.lo, atom.hi)
            return atom.rebuild(*(self.index(operand, "", name or whole) for operand in atom.operands))

        still = value.part(self.is_fixed)
        start = still.replace(self.label)
        if len(start.terms) > 1 or any(atom.operands for atom, _ in start.terms):
            start = index(self.define(name or _start_name(start + value - still, whole), start, self.starts))
        return start + (value - still).replace(moving)

    def label(self, atom: Atom) -> Var | None:
        name = self.labels.get(index(atom))
        return self.define(name, index(atom), self.places) if name else None

    def define(self, name: str, value: Index, section: list[Let]) -> Var:
        if value not in self.vars:
            self.vars[value] = Var(name, value.hi - value.lo + 1, value.lo)
            section.append(Let(self.vars[value], value, origin=self.origin))
        return self.vars[value]


def _start_name(value: Index, whole: str) -> str:
    if whole:
        return f"{whole}_part"
    stems = (name.split("_")[0] for atom, _ in value.terms for name in sorted(var.name for var in atom.vars))
    return f"{next((stem for stem in stems if stem not in _NO_AXIS), 'place')}_first"


def name_values(launch: Launch) -> Launch:
    """A value that a store uses twice is computed before it, unless only a condition makes that safe."""

    def block(statements: Block) -> Block:
        return tuple(new for old in statements for new in _with_names(thread.map_blocks(old, block)))

    return replace(launch, body=block(launch.body))


def _with_names(statement: Statement) -> Iterator[Statement]:
    if not isinstance(statement, Store):
        yield statement
        return
    nodes = list(expr.walk(statement.value))
    uses = Counter(child for node in nodes for child in node.children)
    certain = {statement.value}
    for node in reversed(nodes):
        if node in certain:
            certain.update(child for child, guard in expr.guarded_children(node) if guard is TRUE)
    new: dict[Expr, Expr] = {}
    for node in nodes:
        new[node] = expr.map_children(node, new.__getitem__)
        from_memory = (
            isinstance(node, Load) and isinstance(node.source, Buffer) and node.source.scope != "local"
        )
        if uses[node] > 1 and node in certain and (isinstance(node, Op) or from_memory):
            name = expr.named(f"{node.source.name}_value" if isinstance(node, Load) else "value", node.dtype)
            yield Let(name, new[node], origin=statement.origin)
            new[node] = name
    yield replace(statement, value=new[statement.value])
