"""From a functional graph of ATen operators to a program."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from nautilus.errors import DefinitionError, NautilusError
from nautilus.frontends.notation.parser import parse
from nautilus.frontends.torch.operators import row_for
from nautilus.frontends.torch.operators.table import Call, Refusal, type_name
from nautilus.frontends.torch.operators.views import conformed
from nautilus.frontends.torch.provenance import label, leaf_modules, users_line
from nautilus.frontends.torch.sizes import SYMBOLIC, Sizes
from nautilus.frontends.torch.terms import Array, compute, copy_of, reads
from nautilus.frontends.torch.writing import Writer, original_of
from nautilus.frontends.values import Program
from nautilus.ir import dtypes
from nautilus.ir.ordering import after_their_needs
from nautilus.ir.sizes import sizes_in


def refusal(node: Node) -> str | None:
    """Why the node cannot be part of a program that runs beside PyTorch, if it cannot."""
    if node.op != "call_function":
        return None
    if node.target is operator.getitem and isinstance(node.args[0], Node):
        return refusal(node.args[0])
    importer = Importer([node, *node.all_input_nodes])
    try:
        for operand in node.all_input_nodes:
            importer.values[operand] = importer.given(operand)
        importer.evaluate(node)
    except Refusal as cause:
        return str(cause)
    return None


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def _title(node: Node) -> str:
    return str(
        node.target if hasattr(node.target, "_schema") else getattr(node.target, "__name__", node.name)
    )


class Importer:
    """A program that stands `alone` draws random numbers from one more input, and says where gradients stop.

    Any other runs beside PyTorch, and refuses what PyTorch does better.
    """

    def __init__(self, nodes: Sequence[Node], sizes: Sizes | None = None, alone: bool = False) -> None:
        self.nodes, self.sizes = nodes, sizes or Sizes(values_of(nodes))
        self.values: dict[Node, Any] = {}  # an array, a list of them, or a number
        self.seed = Array((), "int64") if alone else None
        self._streams = itertools.count()

    def take_constant(self, node: Node, value: Any) -> None:
        """A lone number is written into the text."""
        if type(value) is torch.Tensor and not value.dim() and not value.is_meta and not value.is_complex():
            self.values[node] = compute((), type_name(value.dtype), value.item)

    def program(
        self,
        inputs: Mapping[Node, str],
        outputs: Sequence[Node],
        updates: Mapping[Node, Node],
        kept: Iterable[Node] = (),
        titles: Sequence[str] = (),
    ) -> tuple[Program, list[Node | None]]:
        """Also gives the nodes of its inputs, with None for the seed. Those `kept` need no reader.

        `titles` name the outputs.
        """
        self._evaluate_all([*outputs, *updates.values(), *updates, *kept])
        changes = {self.values[old]: self.values[new] for old, new in updates.items()}
        results: dict[Array, str] = {}
        for node, title in itertools.zip_longest(outputs, titles):
            array = original_of(self.values[node])
            is_free = array.body is not None and array not in (*results, *changes.values())
            results[array if is_free else copy_of(array)] = title or "output"
        writer = partial(Writer, results, {old: new for old, new in changes.items() if new is not old})
        try:
            return self._parsed(writer(()), inputs, kept)
        except DefinitionError:
            # A subscript that is read from a tensor needs no proof that it stays in range.
            if not (places := _places(tree_leaves(list(self.values.values())))):
                raise
            return self._parsed(writer(places), inputs, kept)

    def _parsed(
        self, writer: Writer, inputs: Mapping[Node, str], kept: Iterable[Node]
    ) -> tuple[Program, list[Node | None]]:
        if not writer.lines:
            raise DefinitionError("The graph returns no tensor and changes none, so it computes nothing.")

        arrays = {node: self.values.get(node) or self.given(node) for node in inputs}
        used = {x for x in inputs if arrays[x] in writer.read}.union(kept)
        sizes = set(sizes_in(n for node in used for n in arrays[node].shape))
        for node, array in arrays.items():  # one that is not read may still be the only one to give a size
            if not sizes.issuperset(own := sizes_in(array.shape)) and array.dtype in dtypes.ALL:
                used.add(node)
                sizes.update(own)
        order: list[Node | None] = [node for node in inputs if node in used]
        names = {arrays[node]: inputs[node] for node in inputs if node in used}
        if self.seed in writer.read:
            names[self.seed] = "seed"
            order.append(None)
        text = writer.text(names, list(self.sizes.by_symbol.values()), leaf_modules(self.nodes))
        try:
            return parse(text), order
        except NautilusError as error:
            line = f" The formula is {text.splitlines()[error.line - 1]}" if error.line else ""
            raise type(error)(f"The graph cannot be imported. {error.cause}{line}") from None

    def _evaluate_all(self, roots: Iterable[Node]) -> None:
        """Only what is needed, which leaves out the graph's assertions. The order is the graph's own."""

        def operands(node: Node) -> list[Node]:
            return [] if isinstance(node.meta.get("val"), SYMBOLIC) else list(node.all_input_nodes)

        needed = set(after_their_needs(roots, operands, self.values))
        for node in (node for node in self.nodes if node in needed):
            try:
                self.values[node] = self.evaluate(node)
            except Refusal as cause:
                remedy = 'torch.compile(model, backend="nautilus") leaves such an operator to PyTorch.'
                text = f"Nautilus cannot import {_title(node)}: {cause}.{users_line(node)}"
                raise DefinitionError(text, remedy) from None

    def given(self, node: Node) -> Any:
        """What stands for a node whose values come from outside."""
        return self._like(node.meta.get("val"))

    def _like(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._like(each) for each in value]
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_nested:
                raise Refusal("a tensor is sparse or nested")
            return Array(tuple(map(self.sizes.extent, value.shape)), type_name(value.dtype))
        return self.sizes.number(value) if isinstance(value, SYMBOLIC) else value

    def evaluate(self, node: Node) -> Any:
        if node.op != "call_function" or isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)):
            return self.given(node)
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]]
        row, wanted = row_for(node.target), self.given(node)
        is_several = isinstance(wanted, list)
        wanted = wanted if is_several else [wanted]
        made = row(Call(node, wanted, self.seed, self._streams), args, kwargs)
        made = list(made) if isinstance(made, list | tuple) else [made]

        results = []
        picked = {user.args[1] for user in node.users if user.target is operator.getitem and user.users}
        for position, (array, like) in enumerate(itertools.zip_longest(made[: len(wanted)], wanted)):
            if isinstance(like, Array) and (not is_several or position in picked):
                if like.dtype not in dtypes.ALL:
                    raise Refusal(f"there is no type {like.dtype}")
                # What a row leaves out is scratch, which only another of PyTorch's kernels would read.
                like = conformed(array, like) if array else compute(like.shape, like.dtype, lambda *_: 0)
                label(like, node)
            results.append(like)
        return results if is_several else results[0]


def _places(values: Iterable[Any]) -> set[Array]:
    """The arrays that these use as subscripts."""
    gathers = (read for x in values if isinstance(x, Array) for read in reads(x.body or 0))
    return {place.array for read in gathers for at in read.parts for place in reads(at)}


def values_of(nodes: Iterable[Node]) -> list[Any]:
    return [value for node in nodes for value in tree_leaves([node.meta.get("val"), _scores_of(node)])]


def _scores_of(node: Node) -> Any:
    """Attention's largest tensor is no node's value, and yet bounds the dynamic sizes."""
    names = [x.name for x in node.target._schema.arguments] if hasattr(node.target, "_schema") else []
    if not {"query", "key"} <= (given := dict(zip(names, node.args, strict=False))).keys():
        return None
    query, key = (given[name].meta["val"] for name in ("query", "key"))
    return query.new_empty([*query.shape[:-1], key.shape[-2]]) if key.dim() > 1 else None
