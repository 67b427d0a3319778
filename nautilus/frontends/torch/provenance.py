"""Where a node comes from: the module and the operator that name its arrays, and the user's own line."""

from __future__ import annotations

import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from nautilus.frontends.torch.terms import Array, reads
from nautilus.ir.ordering import after_their_needs

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])
_NOT_THE_USERS = (*(f"{folder}{os.sep}" for folder in _LIBRARIES), "<frozen", "<eval_with_key", "<string>")
_SHORTER = {"scaled_dot_product_attention": "attention", "getitem": "indexed", "setitem": "assigned"}
_LINE, _UNTRACKED, _CUSTOM = "nautilus_line", "nautilus_untracked", "nautilus_custom"


def label(array: Array, node: Node) -> None:
    """Names the arrays that the node has made on its way to `array`."""

    def unnamed(reader: Array) -> list[Array]:
        return [x.array for x in reads(reader.body or 0) if not x.array.operator and x.array.body is not None]

    step = node.target.overloadpacket.__name__
    _, function = node.meta.get("torch_fn", ("", step))
    name = _plain(function)
    for each in after_their_needs([array], unnamed) if not array.operator else ():
        each.module, each.operator, each.step = (_modules(node) or [""])[-1], name, _plain(step)


def _plain(function: str) -> str:
    name = re.sub(r"^(native|onedim)_|_forward$", "", function.rpartition(".")[2].strip("_"))
    return _SHORTER.get(name, name)


def leaf_modules(nodes: Iterable[Node]) -> set[str]:
    """Those that are a single call, as `nn.Linear` is. Their names serve for their results."""
    stacks = [_modules(node) for node in nodes]
    return {path for stack in stacks for path in stack[-1:] if path} - {
        x for stack in stacks for x in stack[:-1]
    }


def _modules(node: Node) -> list[str]:
    """From the outermost. torch.compile's paths start with the local variable, as in `L['self'].fc`."""
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return [re.sub(r"\W+", "_", re.sub(r"^[LG]\['\w+'\]|_modules", "", path)).strip("_") for path in paths]


def noting(is_untracked: bool, custom: str) -> Any:
    """A context whose nodes get these notes, and the user's present line."""
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    place = next((place for place in places if not place[0].startswith(_NOT_THE_USERS)), None)
    return torch.fx.traceback.annotate({_LINE: place, _UNTRACKED: is_untracked, _CUSTOM: custom})


def keep_notes_in_blocks(module: GraphModule) -> None:
    """The body of a `with` is a module of its own. Only an interpreter hands on its nodes' notes."""
    for block in (x for x in module.modules() if x is not module and isinstance(x, GraphModule)):
        block.forward = Interpreter(block).run


def is_untracked(node: Node) -> bool:
    return bool(node.meta.get("custom", {}).get(_UNTRACKED))


def custom_gradient_of(node: Node) -> str:
    """What gives the node another gradient than its derivative, if anything may."""
    return str(node.meta.get("custom", {}).get(_CUSTOM, ""))


def users_line(node: Node) -> str:
    """A sentence, or nothing if the graph does not say."""
    traced = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    places = [*traced, *filter(None, [node.meta.get("custom", {}).get(_LINE)])]
    return sentence_for(places)


def sentence_for(places: Sequence[tuple[str, Any]]) -> str:
    """Of the innermost of these files and lines that is the user's."""
    for file, line in reversed(places):
        if not file.startswith(_NOT_THE_USERS):
            source = linecache.getline(file, int(line)).strip()
            return f" It comes from {file}, line {line}{f': `{source}`' * bool(source)}."
    return ""
