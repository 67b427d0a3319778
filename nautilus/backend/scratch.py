"""Attention hands its backward pass the state of a random generator, even where it drops nothing."""

import torch
from torch.fx import Graph, Node

from nautilus.backend.nodes import example, is_item

_KERNELS = "aten._scaled_dot_product_"
_VALUES = 2  # of their results: the output, and each row's log-sum-exp


def allocate_scratch(graph: Graph) -> set[Node]:
    """Lets PyTorch allocate such results, so that they cost no launch. Gives the nodes that do."""
    for node in graph.nodes:
        if str(node.target).startswith(_KERNELS) and "backward" not in str(node.target) and not _drops(node):
            for item in [x for x in node.users if is_item(x) and x.args[1] >= _VALUES]:
                if isinstance(like := example(item), torch.Tensor) and all(
                    type(n) is int for n in like.shape
                ):
                    item.target, item.args = torch.ops.aten.empty.memory_format, (list(like.shape),)
                    item.kwargs, item.meta["is_scratch"] = {"dtype": like.dtype, "device": like.device}, True
    return {node for node in graph.nodes if node.meta.get("is_scratch")}


def _drops(node: Node) -> bool:
    names = (argument.name for argument in node.target._schema.arguments)
    return bool({**dict(zip(names, node.args, strict=False)), **node.kwargs}.get("dropout_p"))
