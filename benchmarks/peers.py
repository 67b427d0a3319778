"""PyTorch in one of several processes that take turns on a GPU."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.compile_fx import compile_fx

from nautilus import runtime


def work_in_one_thread() -> None:
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    gc.freeze()  # or the collector would keep looking through PyTorch


def compiled_ahead(model: Any, inputs: list[Any]) -> Callable[..., Any]:
    """torch.compile, with Inductor's work done but nothing run, since it may be another's turn on the GPU."""
    is_ready = False

    def inductor(graph: Any, examples: list[Any]) -> Callable[..., Any]:
        run = compile_fx(graph, examples)

        def when_ready(*arguments: Any) -> Any:
            if not is_ready:
                raise InterruptedError
            return run(*arguments)

        return when_ready

    torch.compiler.reset()
    compiled = torch.compile(model, backend=inductor)
    with contextlib.suppress(InterruptedError):
        compiled(*inputs)
    is_ready = True
    return compiled


def release_memory() -> None:
    """For the other processes."""
    gc.collect()
    torch.cuda.empty_cache()
    runtime.device.load_cupy().get_default_memory_pool().free_all_blocks()
