"""Visits and rebuilds expressions. Each distinct node is seen once, however often it is shared."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from nautilus.ir.index import Index, IndexLike, Var
from nautilus.ir.node import Expr

MAX_DEPTH = 400
# The parser, the printers and the emulator recurse, a few frames for each level of an expression or a loop
# nest. Python's default of 1,000 frames is too few for that depth. The limit is never lowered.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + 5 * MAX_DEPTH))


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every distinct node once, operands before their users."""
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        user, operands = stack[-1]
        for node in operands:
            if node not in seen:
                seen.add(node)
                if children := node.children:
                    stack.append((node, iter(children)))
                    break
                yield node
        else:
            stack.pop()
            if user is not None:
                yield user


_MEASURES: WeakKeyDictionary[Expr, tuple[int, int]] = WeakKeyDictionary()


def measure(value: Expr) -> tuple[int, int]:
    """Its depth, and its operations when written out: a shared value counts each time that it is used."""
    if value not in _MEASURES:
        parts = value.children
        if isinstance(value, Index):
            parts += tuple(operand for atom, _ in value.terms for operand in atom.operands)
        below = list(map(measure, parts))
        depth = max((depth + 1 for depth, _ in below), default=0)
        _MEASURES[value] = depth, bool(below) + sum(operations for _, operations in below)
    return _MEASURES[value]


def as_index(x: Expr) -> Index:
    assert isinstance(x, Index)
    return x


@dataclass(slots=True)
class _Rebuilder:
    """A class, since a closure that calls itself is a cycle, and holds its nodes until a collection."""

    finish: Callable[[Expr, Expr], Expr]  # of a node, and of that node with its children rebuilt
    done: dict[Expr, Expr]

    def visit(self, node: Expr) -> Expr:
        if node not in self.done:
            self.done[node] = self.finish(node, node.map_children(self.visit))
        return self.done[node]


def rewrite(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Applies `rule` once to each distinct node, from the leaves up. None keeps the node."""
    return _Rebuilder(lambda _, rebuilt: rule(rebuilt) or rebuilt, {}).visit(root)


def replace_nodes(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """From the top down: what is put in is not looked into."""
    return _Rebuilder(lambda _, rebuilt: rebuilt, dict(replacements)).visit(root)


def map_indices(root: Expr, change: Callable[[Index], Index]) -> Expr:
    """With `change` applied to each index. Indices that result from folding are not changed again."""

    def finish(node: Expr, rebuilt: Expr) -> Expr:
        return change(as_index(rebuilt)) if isinstance(node, Index) else rebuilt

    return _Rebuilder(finish, {}).visit(root)


def substitute(root: Expr, values: Mapping[Var, IndexLike]) -> Expr:
    if root.vars.isdisjoint(values):
        return root
    return map_indices(root, lambda subscript: subscript.substitute(values))
