"""From the graph that Dynamo has captured to ATen graphs, each compiled for the flags in force."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule

from nautilus.backend.aliasing import guarded
from nautilus.backend.linking import Compiled, compile_aten
from nautilus.backend.nodes import Family, example, family, place, tensors_of, title
from nautilus.backend.partition import why_not_on
from nautilus.backend.reports import GraphReport, Left, record
from nautilus.backend.settings import Settings
from nautilus.backend.symbols import fix_head_widths
from nautilus.frontends.torch import decompositions

_NUMBERS = itertools.count()
# PyTorch recomputes nothing across these, and would save every log-probability for the backward pass.
# In steps, the logits and two numbers a row are enough.
_RECOMPUTED = [
    getattr(torch.ops.aten, name)
    for name in ("_log_softmax", "nll_loss_forward", "nll_loss2d_forward", "detach")
]
_TF32_FLAGS: dict[Family, Any] = {
    "product": torch.backends.cuda.matmul,
    "convolution": torch.backends.cudnn.conv,
}


def compile_captured(module: GraphModule, inputs: Sequence[Any], settings: Settings) -> Callable[..., Any]:
    name, nodes = f"graph {next(_NUMBERS)}", module.graph.nodes
    devices = {tensor.device for node in nodes for tensor in tensors_of(node)}
    reasons = sorted(why_not_on(device, settings.emulate) for device in devices)
    if all(reasons):
        return _as_captured(module, name, " ".join(reasons))
    settings = replace(settings, is_fake=any(map(is_fake, inputs)))

    def compiler(kind: str, aten: GraphModule, _: Sequence[Any]) -> _AtenGraph:
        if kind != "backward":
            fix_head_widths(aten.graph)
        graph = _AtenGraph(aten, f"{name}, {kind}", settings)
        compiled = graph.current()
        if kind != "backward":  # asked of symbols, this adds guards, so that a larger size compiles again
            compiled.takes([example(node) for node in aten.graph.find_nodes(op="placeholder")])
        return graph

    compiled: Callable[..., Any] = aot_autograd(
        inference_compiler=partial(compiler, "inference"),
        fw_compiler=partial(compiler, "forward"),
        bw_compiler=partial(compiler, "backward"),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions() | get_decompositions(_RECOMPUTED),
        keep_inference_input_mutations=True,
    )(module, inputs)
    return guarded(compiled, module.forward, inputs)


def _as_captured(module: GraphModule, name: str, reason: str) -> Callable[..., Any]:
    """Not decomposed, since PyTorch is faster on whole operators."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call") and tensors_of(node)]
    record(GraphReport(name, 0, tuple(Left(title(node), reason, place(node)) for node in calls)))
    if calls:
        warnings.warn(f"Nautilus leaves a graph to PyTorch. {reason}", stacklevel=1)
    captured: Callable[..., Any] = module.forward
    return captured


class _AtenGraph:
    """It reads the TF32 flags at each call, as eager operators do. Dynamo watches only one of them."""

    def __init__(self, module: GraphModule, name: str, settings: Settings) -> None:
        self._boxed_call = True  # on the instance, where AOTAutograd's wrappers copy it from
        self._compile = partial(compile_aten, module, name, settings)
        self._families = sorted(filter(None, set(map(family, module.graph.nodes))))
        self._variants: dict[tuple[bool, ...], Compiled] = {}

    def __call__(self, arguments: list[Any]) -> Any:
        return self.current()(arguments)

    def current(self) -> Compiled:
        flags = tuple([_TF32_FLAGS[kind].fp32_precision == "tf32" for kind in self._families])
        if flags not in self._variants:
            self._variants[flags] = self._compile(dict(zip(self._families, flags, strict=True)))
        return self._variants[flags]
