"""PyTorch traces a graph for inputs that share no memory, and does not check that later ones share none."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext

Function = Callable[..., Any]


def guarded(compiled: Function, captured: Function, examples: Sequence[Any]) -> Function:
    """A call goes to `captured` if a changed input has come to share its storage with another."""
    facts = getattr(getattr(TracingContext.try_get(), "fw_metadata", None), "input_info", ())
    plain = [at for at, x in enumerate(examples) if type(x) in (torch.Tensor, torch.nn.Parameter)]
    dense = [at for at in plain if examples[at].layout == torch.strided]
    # Where the counts differ, PyTorch has seen inputs that overlap, and guards them itself.
    changed = [at for at in dense if len(facts) == len(examples) and facts[at].mutates_data]
    if not changed or len(dense) < 2:
        return compiled

    def sharers(inputs: Sequence[Any]) -> int:
        storages = {at: torch._C._storage_address(inputs[at]) for at in dense}
        return sum(map({storages[at] for at in changed}.__contains__, storages.values()))

    def call(*inputs: Any) -> Any:
        if sharers(inputs) <= traced:
            return compiled(*inputs)
        warnings.warn("Inputs share memory that did not at first, so PyTorch runs the graph.", stacklevel=1)
        return captured(*inputs)

    traced = sharers(examples)
    return call
