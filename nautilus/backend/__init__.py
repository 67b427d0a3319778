"""The `nautilus` backend of `torch.compile`. PyTorch is imported when it first calls.

compiler      AOTAutograd turns Dynamo's graph into ATen graphs, and `linking` takes each through the rest
partition     pieces that Nautilus can express, among nodes that stay with PyTorch; `cuts` part long ones
scratch       results that nobody reads, which PyTorch only allocates
excerpts      what each piece must read, give and overwrite
translation   its program, on tensors in their `layouts`
ordering      its kernel: from `tuning`, from the `cache`, or from `building`
assembly      the function that takes the graph's place, whose `calls` launch the kernels
aliasing      calls on inputs that have come to overlap, which go back to PyTorch
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nautilus.backend.reports import Report, report
from nautilus.backend.settings import read_settings

__all__ = ["Report", "compile_graph", "report"]


def compile_graph(
    graph: Any, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What `backend="nautilus"` names."""
    from nautilus.backend.compiler import compile_captured

    return compile_captured(graph, inputs, read_settings(mode, options or {}))
