"""Proves, where algebra can, that the backward of an elementwise autograd.Function is its derivative.

Trying numbers would prove nothing, since a backward that clips agrees on most of them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nautilus.algebra import Step, are_gradients

_MOST_STEPS = 32  # expanding more may take long
_COPIES = ("alias", "clone", "detach")


class _Steps(TorchDispatchMode):  # type: ignore[misc]
    """Keeps the step that made each storage. Whatever is no plain step is a KeyError."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[Any, Step] = {}

    def unknown(self, like: Any) -> Any:
        shape = [n.node.hint if isinstance(n, torch.SymInt) else n for n in like.shape]
        tensor = torch.empty(shape, dtype=like.dtype, device="meta")
        self.made[tensor.untyped_storage()] = Step()
        return tensor.requires_grad_()

    def of(self, tensor: Any) -> Step:
        return self.made[tensor.untyped_storage()]

    def __torch_dispatch__(
        self, function: Any, _: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if kwargs or len(self.made) > _MOST_STEPS:
            raise KeyError(function)
        result, name = function(*args), function.overloadpacket.__name__
        operands = [self.of(x) if isinstance(x, torch.Tensor) else float(x) for x in args]
        self.made[result.untyped_storage()] = self.of(args[0]) if name in _COPIES else Step(name, operands)
        return result


def is_derivative(function: Any, args: Sequence[Any]) -> bool:
    """False if it is not, or if that cannot be proved. Only the shapes and types of the tensors count."""
    steps = _Steps()
    try:
        given = [steps.unknown(x) if isinstance(x, torch.Tensor) else x for x in args]
        inputs = [x for x in given if isinstance(x, torch.Tensor)]
        unknowns, seed = list(map(steps.of, inputs)), steps.unknown(inputs[0])
        with torch.inference_mode(False), torch.enable_grad(), steps:
            output = function.apply(*given)
            gradients = map(steps.of, torch.autograd.grad([output], inputs, [seed]))
        return are_gradients(steps.of(output), steps.of(seed), dict(zip(unknowns, gradients, strict=True)))
    except Exception:  # it ran the user's code, so this may be anything
        return False
