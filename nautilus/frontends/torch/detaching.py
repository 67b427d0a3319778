"""Finds where PyTorch's gradients stop, which is at `.detach()` and at the end of a `no_grad` block.

A whole stretch of values that get no gradient needs one `detach`, where it meets values that do:

    with torch.no_grad():
        target = teacher(x).softmax(-1)         target[i, j] = detach(exp[i, j] / total[i])
    return student(x) * target

A stretch whose gradient is not its derivative ends in one `custom_gradient` in the same way.
"""

from __future__ import annotations

import operator
from collections.abc import Collection

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from nautilus.frontends.torch.provenance import custom_gradient_of, is_untracked

_DETACH, _ALIAS = torch.ops.aten.detach.default, torch.ops.aten.alias.default
_VIEW_UPDATES = ("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter")


def place_detaches(graph: Graph, outputs: list[Node], derivatives: Collection[str]) -> list[Node]:
    """Leaves `aten.detach` at just those places. Gives what the `outputs` have become.

    `derivatives` are the custom gradients that are known to make no difference.
    """
    tracked, stopped = set[Node](), set[Node]()  # the other nodes follow from no float input
    customs: dict[Node, str] = {}
    twins: dict[Node, Node] = {}

    def detached(node: Node) -> Node:
        if (node in stopped or node in customs) and node not in twins:
            with graph.inserting_after(node):
                twins[node] = graph.call_function(_DETACH, (node,))
            twins[node].meta = {**node.meta, "custom_gradient": customs.get(node, "")}
        return twins.get(node, node)

    for node in list(graph.nodes):
        custom = custom_gradient_of(node.args[0] if node.target is operator.getitem else node)
        operands, stops = set(node.all_input_nodes), _stops(node) and not custom
        if node.target is _DETACH:
            node.target = _ALIAS
        if not any(
            torch.is_floating_point(x) for x in tree_leaves(node.meta.get("val")) if torch.is_tensor(x)
        ):
            continue
        if custom and custom not in derivatives:
            tracked.add(node)
            customs[node] = custom
        elif node.op == "placeholder" or (node.op == "call_function" and operands & tracked and not stops):
            tracked.add(node)
            for operand in node.all_input_nodes:
                node.replace_input_with(operand, detached(operand))
        elif operands & tracked or operands & stopped:
            stopped.add(node)
    return list(map(detached, outputs))


def _stops(node: Node) -> bool:
    """Views do not count, since PyTorch makes them anew, in whatever mode it is in, after a mutation."""
    if node.target is _DETACH:
        return True
    is_view = getattr(node.target, "is_view", True) or node.target.overloadpacket.__name__ in _VIEW_UPDATES
    return is_untracked(node) and not is_view
