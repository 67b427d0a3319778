"""Divides an ATen graph into steps: pieces, each of which becomes a kernel, and nodes that PyTorch runs.

Views and arithmetic on sizes are no steps. Whoever reads one repeats it, so a view costs no memory inside a
kernel, and outside it is a true view, with the strides and the aliasing that the graph promises.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from nautilus.backend.cuts import cut
from nautilus.backend.layouts import Layout, hint, is_dense
from nautilus.backend.nodes import Family, example, family, is_item, is_view, sources, tensors_of
from nautilus.backend.scratch import allocate_scratch
from nautilus.backend.symbols import Symbols
from nautilus.frontends.torch import refusal

_CHEAP = {getattr(torch.ops.aten, name) for name in ("_to_copy", "full_like", "index", "tril", "triu")}


@dataclass(eq=False)
class Piece:
    nodes: list[Node] = field(default_factory=list)
    device: torch.device = None  # until it has a node
    tf32: bool | None = None  # None while it is all the same to its nodes


@dataclass(frozen=True)
class Partition:
    steps: list[Piece | Node]
    reasons: dict[Node, str]  # why a node stays with PyTorch
    repeated: set[
        Node
    ]  # what a piece may compute for itself: views, and cheap tensors that follow from no input


def partition(graph: Graph, symbols: Symbols, emulates: bool, tf32: Mapping[Family, bool]) -> Partition:
    """Keeps the graph's order, but that PyTorch's nodes step before or behind a piece rather than end it."""
    scratch = allocate_scratch(graph)
    steps: list[Piece | Node] = []
    reasons, repeated = dict[Node, str](), set[Node]()
    piece, behind = Piece(), list[Node]()
    awaits: dict[Node, int] = {}  # 1 for a node that needs the open piece, 2 for one that needs `behind`

    def close() -> None:
        nonlocal piece
        steps.extend(Piece(part, piece.device, piece.tf32) for part in cut(piece.nodes, repeated) if part)
        steps.extend(behind)
        piece = Piece()
        behind.clear()
        awaits.clear()

    for node in (node for node in graph.nodes if node.op == "call_function" and node not in symbols.sizes):
        operands = [x for x in node.all_input_nodes if x not in symbols.sizes]
        awaited = max((awaits.get(x, 0) for x in operands), default=0)
        if node in scratch:
            steps.append(node)
        elif is_item(node):
            awaits[node] = awaited
            if operands[0] in repeated:
                repeated.add(node)
        elif getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            close()  # so that whatever reads the old values has run
            reasons[node] = "It writes a tensor that no kernel could update in place."
            steps.append(node)
        elif reason := _why_left(node, symbols, emulates):
            reasons[node] = reason
            is_behind = bool(awaited or behind)  # PyTorch's nodes keep their order, as random ones must
            awaits[node] = 2 * is_behind
            (behind if is_behind else steps).append(node)
        elif is_view(node):
            awaits[node] = awaited
            repeated.add(node)
        else:
            device, wish = tensors_of(node)[0].device, _wish_for_tf32(node, tf32)
            if awaited == 2 or piece.device not in (None, device) or {wish, piece.tf32} == {True, False}:
                close()
            piece.nodes += [node, *filter(is_item, node.users)]
            piece.device, piece.tf32 = device, piece.tf32 if wish is None else wish
            awaits[node] = 1
            if _is_cheap(node) and repeated.issuperset([*operands, *sources(node)]):
                repeated.add(node)
    close()
    return Partition(steps, reasons, repeated)


def why_not_on(device: torch.device, emulates: bool) -> str:
    """Empty for a device that Nautilus takes."""
    if device.type == "cpu" and not emulates:
        return 'Its tensors are on the CPU. options={"emulate": True} runs them in the emulator.'
    return "" if device.type in ("cuda", "cpu", "meta") else f"Nautilus does not compile for {device.type}."


def _is_cheap(node: Node) -> bool:
    """Whether each element follows from its indices, or from one element of each operand."""
    is_factory = not any(map(tensors_of, node.all_input_nodes))
    return is_factory or torch.Tag.pointwise in node.target.tags or node.target.overloadpacket in _CHEAP


def _why_left(node: Node, symbols: Symbols, emulates: bool) -> str | None:
    results = tensors_of(node)
    operands = [tensor for operand in node.all_input_nodes for tensor in tensors_of(operand)]
    if not all(map(symbols.cover, (node, *node.all_input_nodes))):
        return "It has a size or a number that depends on data, or a negative number that may change."
    if not results:
        return "There is no formula for it."
    device = results[0].device
    if elsewhere := why_not_on(device, emulates):
        return elsewhere
    if any(x.device != device and (x.ndim or x.device.type != "cpu") for x in (*operands, *results)):
        return "It has tensors on two devices."
    if cause := refusal(node):
        return f"{cause[:1].upper()}{cause[1:]}."
    if not is_view(node) and not all(map(is_dense, results)) and _gaps_may_show(node):
        return "Its result has gaps in memory."
    return None


def _gaps_may_show(node: Node) -> bool:
    """A kernel's outputs have none. That is the same to an operator that only reads the elements."""
    by_strides = (
        x.op == "output" or is_view(x) or is_item(x) or "as_strided" in str(x.target) for x in node.users
    )
    return any(by_strides) or any(Layout.of(result).broadcast for result in tensors_of(node))


def _wish_for_tf32(node: Node, tf32: Mapping[Family, bool]) -> bool | None:
    """A kernel takes TF32 for all its sums of products or for none, so nodes that disagree share none."""
    operands = [tensor for operand in node.all_input_nodes for tensor in tensors_of(operand)]
    if not any(tensor.dtype == torch.float32 for tensor in operands):
        return None
    if kind := family(node):
        return tf32[kind]
    # Summed, an outer product is a matrix product that PyTorch would never round.
    is_product = node.target is torch.ops.aten.mul.Tensor and len(operands) == 2
    return False if is_product and _is_outer(example(node), *operands) else None


def _is_outer(result: torch.Tensor, *factors: torch.Tensor) -> bool:
    def varying(tensor: torch.Tensor) -> Iterator[int]:
        axes = (x for x in range(tensor.ndim) if x not in Layout.of(tensor).broadcast)
        return (x + result.ndim - tensor.ndim for x in axes if hint(tensor.shape[x]) > 1)

    one, other = (set(varying(factor)) for factor in factors)
    return bool(one - other and other - one and one & other)
