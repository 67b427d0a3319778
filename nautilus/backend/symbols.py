"""The symbols of a graph with dynamic shapes, and the nodes that only compute with them."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from nautilus.backend.nodes import example, tensors_of

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


class Symbols:
    def __init__(self, graph: Graph) -> None:
        self.homes: dict[Any, tuple[int, int | None]] = {}  # an input's position, and its axis if a tensor's
        self._examples: dict[Any, torch.SymInt] = {}
        self.sizes: set[Node] = set()  # numbers that follow from the symbols, with no tensor's help
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            value = example(node)
            for axis, x in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
                if isinstance(x, torch.SymInt) and x.node.expr.is_Symbol and _could_be_a_size(x.node.hint):
                    self.homes.setdefault(x.node.expr, (position, axis))
                    self._examples[x.node.expr] = x
        for node in graph.nodes:
            is_number = isinstance(example(node), _NUMBERS) and self.cover(node)
            if is_number and all(x in self.sizes or _is_measured(x, node) for x in node.all_input_nodes):
                self.sizes.add(node)

    def cover(self, node: Node) -> bool:
        """Whether its shapes, or its value if it is a number, follow from them."""
        return _symbols_of(node) <= self.homes.keys()

    def used_by(self, graph: Graph) -> list[torch.SymInt]:
        used = set().union(*map(_symbols_of, graph.nodes))
        return [self._examples[symbol] for symbol in sorted(used, key=str)]


def fix_head_widths(graph: Graph) -> None:
    """Attention shares a launch only if a row of a head fits a tile. Another width then compiles again."""
    for node in (node for node in graph.nodes if "_scaled_dot_product_" in str(node.target)):
        for query_key_or_value in node.args[:3]:
            int(example(query_key_or_value).shape[-1])  # which adds the guard


def _could_be_a_size(hint: int | None) -> bool:
    """A symbol without a hint came from data, so nobody knows a typical value to schedule for."""
    return hint is not None and hint >= 0


def _symbols_of(node: Node) -> set[Any]:
    value = example(node)
    return set(free_symbols(value if isinstance(value, _NUMBERS) else [x.shape for x in tensors_of(node)]))


def _is_measured(tensor: Node, reader: Node) -> bool:
    return str(reader.target).startswith("aten.sym_") and not tensor.meta.get("unbacked_bindings")
