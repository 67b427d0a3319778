"""The base of all expressions. Nodes are interned, so `is` compares structure and sharing is free."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from nautilus.ir.index import Var

_LIVE: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Interned(type):
    """Classes of this kind return one object for equal arguments."""

    def __call__(cls, *arguments: Any) -> Any:
        key = (cls, *arguments)
        node = _LIVE.get(key)
        if node is None:
            node = super().__call__(*arguments)
            node.arguments = arguments
            node = _LIVE.setdefault(key, node)
        return node


class Node(metaclass=Interned):
    """Immutable by convention."""

    arguments: tuple[Any, ...]
    vars: frozenset[Var]  # the free index variables

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), self.arguments


class Expr(Node):
    """A scalar value."""

    dtype: str

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()
