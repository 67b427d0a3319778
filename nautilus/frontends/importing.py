"""`nt.from_torch`. PyTorch is optional, so it is imported only by the call."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from nautilus.errors import ArgumentError

if TYPE_CHECKING:
    from nautilus.frontends.torch import ImportedProgram


def from_torch(
    module_or_function: Any, /, *example_inputs: Any, dynamic_shapes: Any = None, **keyword_inputs: Any
) -> ImportedProgram:
    """The program that a PyTorch module or function computes on inputs like these.

    Its `.text` is notation, and `.arrays(*inputs)` lists the tensors to pass.
    `dynamic_shapes` is as for torch.export.
    """
    require_torch()
    from nautilus.frontends import torch

    return torch.from_torch(module_or_function, example_inputs, keyword_inputs, dynamic_shapes)


def require_torch() -> None:
    if not importlib.util.find_spec("torch"):
        raise ArgumentError("Importing a module needs PyTorch.", "Install Nautilus with the extra torch.")
