"""torch.export traces as if a dynamic size were at least 2. At 1, a module may well do something else.

It may squeeze that axis, cut a slice short, or take another branch. So it is traced there too.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import fake_tensor
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from nautilus.errors import DefinitionError
from nautilus.frontends.torch.sizes import SYMBOLIC

Point = Mapping[Any, int]  # a value for each symbol
Trace = Callable[[Sequence[Any]], Any]  # gives the exported program for these leaves of the inputs

# Where one of these keeps the shape, a trace may have it or not.
_OPTIONAL = {"aten::alias", "aten::contiguous", "aten::expand", "aten::slice"}


def lowest_sizes(exported: Any, leaves: Sequence[Any], trace: Trace) -> dict[Any, int]:
    """By symbol. It is 1 only if the module takes the same steps there, alone and with the others at 1."""
    inputs = zip(exported.graph.nodes, exported.graph_signature.input_specs, strict=False)
    shapes = [
        getattr(x.meta["val"], "shape", None) for x, spec in inputs if spec.kind == InputKind.USER_INPUT
    ]
    sizes = [n.node for shape in shapes for n in shape or () if isinstance(n, torch.SymInt)]
    typical = {x: int(n.shape_env.backed_var_to_val[x]) for n in sizes for x in n.expr.free_symbols}

    def is_alike(ones: Sequence[Any]) -> bool:
        point = typical | dict.fromkeys(ones, 1)
        small = [
            leaf if shape is None else leaf[tuple(slice(_at(n, point)) for n in shape)].clone()
            for leaf, shape in zip(leaves, shapes, strict=True)
        ]
        try:
            # The user has not asked for this trace, and so does not hear of its troubles.
            with patch.object(fake_tensor.log, "disabled", True), warnings.catch_warnings(action="ignore"):
                other = trace(small)
        except DefinitionError:  # as when a batch norm has one value to train on
            return False
        constants = exported.constants.values(), other.constants.values()
        return _Steps(other, point).all == _Steps(exported, point).all and all(map(_is_equal, *constants))

    lowest = {symbol: int(max(span.lower, 1)) for symbol, span in exported.range_constraints.items()}
    claimed = [symbol for symbol in typical if lowest.get(symbol) == 1]
    alike = [symbol for symbol in claimed if is_alike([symbol])]
    if len(alike) > 1 and not is_alike(alike):
        alike = []
    return lowest | {symbol: 2 for symbol in claimed if symbol not in alike}


class _Steps:
    """Each operator with its arguments and its results' types. As text, in which NaN equals NaN."""

    def __init__(self, exported: Any, point: Point) -> None:
        self.all: list[str] = []
        self._point, self._names = point, dict[Node, object]()
        # A copy of a view may be that view itself at size 1. It shows in the writes that a tensor has seen.
        self._writes, self._writes_at_first = Counter[Any](), dict[Node, int]()
        for block in (x for x in exported.graph_module.modules() if isinstance(x, GraphModule)):
            for node in block.graph.nodes:
                self._add(node)
        self.all.append(repr([self._read(x) for x in exported.graph.find_nodes(op="placeholder")]))

    def _add(self, node: Node) -> None:
        schema, types = getattr(node.target, "_schema", None), self._types(node)
        operator = schema.name if schema else ""
        if operator in _OPTIONAL and types == self._types(node.args[0]):
            self._names[node] = self._names[node.args[0]]
        elif types or node.op == "output":
            target = node.op != "placeholder" and node.target
            self.all.append(repr((target, self._arguments(node, operator), types)))
            self._names[node] = f"step {len(self.all)}"
        else:
            self._names[node] = _at(node.meta.get("val"), self._point)
        if schema and schema.is_mutable:
            self._writes.update(x.untyped_storage() for x in _tensors(node))
        self._writes_at_first[node] = self._writes_to(node)

    def _arguments(self, node: Node, operator: str) -> object:
        given = list(node.args)
        if not operator:  # the body of a `with` is passed the dynamic sizes that it uses
            given = [x for x in given if not isinstance(x, Node) or _tensors(x)]
        elif operator == "aten::slice" and given[2:3] == [None]:
            given[2] = 0
        return map_arg((given, node.kwargs), self._read)

    def _read(self, node: Node) -> Any:
        writes = self._writes_to(node) - self._writes_at_first[node]
        return (self._names[node], writes) if writes else self._names[node]

    def _writes_to(self, node: Node) -> int:
        return sum(self._writes[x.untyped_storage()] for x in _tensors(node) if x.layout == torch.strided)

    def _types(self, node: Node) -> list[object]:
        return [(x.dtype, [_at(n, self._point) for n in x.shape]) for x in _tensors(node)]


def _tensors(node: Node) -> list[Any]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def _is_equal(one: Any, other: Any) -> bool:
    return one is other or bool(((one == other) | (one.isnan() & other.isnan())).all())


def _at(value: Any, point: Point) -> Any:
    if not isinstance(value, SYMBOLIC):
        return value
    number = value.node.expr.subs(point)
    return number if number.free_symbols else value.node.pytype(number)
