"""Watches the module while torch.export traces it, for what the graph would not say about its gradients."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.func import debug_unwrap
from torch.nn.modules._functions import BackwardHookFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointFunction

from nautilus.errors import DefinitionError
from nautilus.frontends.torch.provenance import noting

_DETACHES = (torch.Tensor.detach, torch.detach)


class Recorder(TorchFunctionMode):  # type: ignore[misc]
    """Notes on each node the user's line, whether autograd was off, and what replaces its derivative.

    Any float input or parameter may be asked for its gradient later, so `requires_grad` does not tell what
    autograd would follow. Here it follows all but the buffers, and what is made without a gradient.
    """

    def __init__(self) -> None:
        super().__init__()
        self.applied: list[tuple[Any, Sequence[Any]]] = []  # the custom Functions, with their arguments
        self._unfollowed: set[Any] = set()  # tensors, which hash by identity, and storages
        self._altered: dict[Any, str] = {}  # by storage, why its gradient is no longer its formula's
        self._detached: dict[Any, Any] = {}  # what stands for a tensor after `detach_`
        self._hooked: list[Callable[[], Any]] = []  # each gives what now stands for a parameter with a hook
        self._function: tuple[bool, str] | None = None  # the notes within a Function's forward

    @contextmanager
    def watching(self, module: torch.nn.Module) -> Iterator[None]:
        # While it traces, the export puts fake parameters in their place, which have no hooks.
        names = (name for name, x in module.named_parameters() if x._backward_hooks)
        self._hooked = [partial(module.get_parameter, name) for name in names]

        def start(*_: object) -> None:
            self._unfollowed = _memory(_floats(list(module.buffers())))  # and not what the export has made
            # A frozen parameter may be written freely, as a teacher's moving average is.
            frozen = _floats([x for x in module.parameters() if not x.requires_grad])
            self._unfollowed |= {x.untyped_storage() for x in frozen}

        def finish(_: object, __: object, outputs: Any) -> Any:
            """A note stands on the node that reads a tensor, so an output needs a reader."""
            is_plain = not self._altered and not self._detached
            return outputs if is_plain else tree_map_only(torch.Tensor, torch.clone, outputs)

        def hooked(_: object, __: object, outputs: Any) -> None:
            self._alter(outputs, "a hook")

        with ExitStack() as hooks, _functions_seen(), self:
            for each in (x for x in module.modules() if x._backward_hooks or x._backward_pre_hooks):
                hooks.enter_context(each.register_forward_hook(hooked))
            hooks.enter_context(module.register_forward_pre_hook(start, prepend=True))
            hooks.enter_context(module.register_forward_hook(finish))
            yield

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as for torch.cond, and it could not trace what follows
            return function(*args, **(kwargs or {}))
        if self._detached:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: self._detached.get(x, x), (args, kwargs))
        if function == torch.Tensor.data.__set__ and not _is_same_view(*args):
            cause = "torch.export would leave out an assignment to .data."
            raise DefinitionError(cause, "Use a new variable, or write x.copy_(new) under torch.no_grad().")
        if function in (torch.Tensor.detach_, torch.detach_):  # which torch.export would leave out
            self._detached[args[0]] = self.__torch_function__(torch.Tensor.detach, (), args)
            return args[0]
        if function is torch.Tensor.register_hook:
            self._alter(args[0], "a hook")
            return torch.utils.hooks.RemovableHandle(OrderedDict())
        if function == torch.Tensor.data.__get__:  # which torch.export cannot follow
            function = torch.Tensor.detach

        operands = _floats((args, kwargs))
        self._alter([*(x for x in operands if x._backward_hooks), *(get() for get in self._hooked)], "a hook")
        versions = [_version(x) for x in operands]
        is_on = (
            torch.is_grad_enabled() and function not in _DETACHES and any(map(self._is_followed, operands))
        )
        with noting(*(self._function or (not torch.is_grad_enabled(), self._cause(operands) * is_on))):
            result = function(*args, **(kwargs or {}))
        if self._function:
            return result

        for tensor in (x for x, version in zip(operands, versions, strict=True) if _version(x) != version):
            if is_on and tensor.untyped_storage() in self._unfollowed:
                self._unfollowed -= _memory([tensor])
            elif tensor.untyped_storage() not in self._unfollowed and not (
                is_on and self._is_followed(tensor)
            ):
                self._alter(tensor, "a write that autograd does not see")
        if not is_on:
            self._unfollowed |= _memory(_floats(result)) - _memory(operands)
        return result

    def apply(self, function: Any, args: Sequence[Any], run: Callable[[], Any]) -> Any:
        """Of a custom autograd.Function, whose forward runs with autograd off."""
        if function is CheckpointFunction:  # it only saves memory
            return args[0](*args[2:])
        if self._function or function is BackwardHookFunction:  # PyTorch looks for that one's very results
            return run()
        operands = _floats(args)
        is_on = torch.is_grad_enabled() and any(map(self._is_followed, operands))
        self._function = not is_on, (self._cause(operands) or backward_of(function)) * is_on
        self.applied += [(function, args)] * is_on
        try:
            # A forward that returns its input makes no node to bear the note.
            return tree_map_only(torch.Tensor, torch.ops.aten.alias, run())
        finally:
            self._function = None

    def _alter(self, values: Any, cause: str) -> None:
        self._altered |= {x.untyped_storage(): cause for x in _floats(values)}

    def _cause(self, operands: Sequence[Any]) -> str:
        causes = (self._altered.get(x.untyped_storage()) for x in operands if self._is_followed(x))
        return next(filter(None, causes), "")

    def _is_followed(self, tensor: Any) -> bool:
        return _base(tensor) not in self._unfollowed


def backward_of(function: Any) -> str:
    return f"{function.__name__}.backward"


@contextmanager
def _functions_seen() -> Iterator[None]:
    """No mode sees `Function.apply`. It is caught in the base class, since users keep `F.apply` by name."""

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return super(_SingleLevelFunction, function).apply(*args, **kwargs)

        recorder = next((x for x in _get_current_function_mode_stack() if isinstance(x, Recorder)), None)
        return recorder.apply(function, [*args, *kwargs.values()], run) if recorder else run()

    _SingleLevelFunction.apply = classmethod(apply)
    try:
        yield
    finally:
        del _SingleLevelFunction.apply


def _floats(values: Any) -> list[Any]:
    """Without the wrappers of `torch.vmap`, which have no storage."""
    tensors = (debug_unwrap(x) for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return [x for x in tensors if x.is_floating_point() and x.layout == torch.strided]


def _base(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _memory(tensors: Sequence[Any]) -> set[Any]:
    return {each for x in tensors for each in (_base(x), x.untyped_storage())}


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _is_same_view(old: Any, new: Any) -> bool:
    """As after `x.data *= 2`, which ends in an assignment."""
    places = [(x.untyped_storage(), x.storage_offset(), x.shape, x.stride()) for x in (old, new)]
    return places[0] == places[1]
