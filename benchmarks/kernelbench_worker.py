"""The work on one module of KernelBench. Several processes build at once, and take turns on the GPU."""

from __future__ import annotations

import ast
import copy
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import nautilus as nt
from benchmarks.opinfo import TOLERANCES, emulated, error_of, evaluated
from benchmarks.peers import compiled_ahead, release_memory, work_in_one_thread
from benchmarks.shared_gpu import turn_on_gpu
from nautilus import analysis

Result = dict[str, Any]
CONVOLUTIONS = torch.nn.modules.conv._ConvNd
TF32_TOLERANCE = 2e-3
ROUNDS, PAUSE_CYCLES = 5, 2_000_000
SMALL_ENOUGH = 400_000  # elements of the inputs and parameters together


def namespace_of(path: Path, size: Callable[[str, int], int] = lambda _, n: n) -> dict[str, Any]:
    """Runs the file. `size` may change each whole number that it assigns outside its functions."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for statement in (x for x in tree.body if isinstance(x, ast.Assign)):
        for node in ast.walk(statement.value):
            if isinstance(node, ast.Constant) and type(node.value) is int:
                node.value = size(ast.unparse(statement.targets[0]), node.value)
    namespace: dict[str, Any] = {"__name__": "module"}
    exec(compile(tree, str(path), "exec"), namespace)
    return namespace


def instance(namespace: dict[str, Any], device: str, dtype: torch.dtype) -> tuple[Any, list[Any]]:
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = namespace["Model"](*namespace["get_init_inputs"]()), namespace["get_inputs"]()
    return model.to(dtype).requires_grad_(False), [retyped(x, dtype) for x in inputs]


def is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def retyped(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if is_float(value) else value


def takes_tf32(model: Any) -> bool:
    """A kernel has one setting, so a module with both kinds of layer gets the stricter."""
    layers = list(model.modules())
    is_linear = any(isinstance(layer, torch.nn.Linear) for layer in layers)
    return any(isinstance(layer, CONVOLUTIONS) for layer in layers) and not is_linear


def without_dropout(model: Any) -> Any:
    """Ours draws other random numbers than PyTorch, so results are compared without."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.eval()
    return model


def build(program: Any, tf32: bool, target: Any) -> nt.Kernel:
    return nt.build(nt.default_schedule(program.outputs, target, tf32=tf32), program.args, target)


def with_tf32(model: Any) -> Any:
    """A copy whose convolutions round their operands, which cuDNN may do but does not always."""

    def rounded(x: torch.Tensor) -> torch.Tensor:
        return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    model = copy.deepcopy(model)
    for layer in (x for x in model.modules() if isinstance(x, CONVOLUTIONS)):
        layer.weight.data = rounded(layer.weight.data)
        layer.register_forward_pre_hook(lambda _, given: (rounded(given[0]), *given[1:]))
    return model


def check(model: Any, inputs: list[Any], run: Callable[[list[Any]], Any], tf32: bool = False) -> None:
    """On the suite's inputs and on normal ones. A result that differs from PyTorch's is judged by float64."""
    for given in inputs, [torch.randn_like(x) if is_float(x) else x for x in inputs]:
        wanted = copy.deepcopy(model)(*copy.deepcopy(given))
        got = torch.as_tensor(run(copy.deepcopy(given)), device=wanted.device)
        if got.shape != wanted.shape:
            raise nt.NautilusError(f"The shape is {tuple(got.shape)}, not {tuple(wanted.shape)}.")
        if error_of(got, wanted) <= max(TOLERANCES.get(wanted.dtype, 0), TF32_TOLERANCE * tf32):
            continue
        if tf32:
            wanted = with_tf32(model)(*copy.deepcopy(given))
        exact = copy.deepcopy(model).double()(*(retyped(x, torch.float64) for x in given))
        if not (ours := error_of(got, exact)) <= 4 * (theirs := error_of(wanted, exact)):
            raise nt.NautilusError(f"The error is {ours:.2g}, where PyTorch's is {theirs:.2g}.")


def estimate(path: Path, dtype: torch.dtype) -> Result:
    model, inputs = instance(namespace_of(path), "meta", dtype)
    program, target = nt.from_torch(model, *inputs), nt.target.cuda("h100")
    module = build(program, takes_tf32(model), target).lowered.module
    floor_us = analysis.workload(program).roofline(target, takes_tf32(model)).floor_us
    time_us = analysis.estimate(module, target).time_us
    return {"launches": len(module.calls), "us": time_us, "peer_us": floor_us, "ratio": floor_us / time_us}


def small(path: Path, dtype: torch.dtype, emulate: bool) -> Result:
    """Each size is cut to a limit, at the lowest limit that PyTorch accepts."""

    def size(limit: int, name: str, n: int) -> int:
        is_kept = any(word in name for word in ("kernel", "stride", "pad", "dilation"))
        return n if is_kept else min(n, 3 if name.startswith("batch") else 2 if "groups" in name else limit)

    for limit in (12, 16, 24, 32, 64):
        try:
            namespace = namespace_of(path, partial(size, limit))
            model, inputs = instance(namespace, "meta", dtype)
            tensors = [x for x in (*inputs, *model.parameters()) if isinstance(x, torch.Tensor)]
            if sum(x.numel() for x in tensors) <= SMALL_ENOUGH and model(*inputs).numel():
                break
        except (RuntimeError, ValueError, AssertionError):
            continue
    else:
        return {"skipped": "its sizes cannot be made small"}
    model, inputs = instance(namespace, "cpu", dtype)
    program = nt.from_torch(without_dropout(model), *inputs)

    def run(given: list[Any]) -> Any:
        return np.array((emulated if emulate else evaluated)(program, program.arrays(*given))[-1], float)

    check(model, inputs, run)
    return {"limit": limit}


class Worker:
    def __init__(self, lock: Path) -> None:
        self.turn = turn_on_gpu(lock)
        work_in_one_thread()

    estimate, small = staticmethod(estimate), staticmethod(small)

    def measure(self, path: Path, dtype: torch.dtype, with_compile: bool) -> Result:
        namespace, target = namespace_of(path), nt.target.cuda()
        model, inputs = instance(namespace, "meta", dtype)
        has_dropout = any(isinstance(layer, torch.nn.Dropout) for layer in model.modules())
        with self.turn, torch.device("cuda"):
            model = namespace["Model"](*namespace["get_init_inputs"]()).to(dtype).requires_grad_(False)
            torch.cuda.synchronize()
        inputs = [torch.empty_like(x, device="cuda") if torch.is_tensor(x) else x for x in inputs]
        steady = without_dropout(copy.deepcopy(model)) if has_dropout else model
        peers = [model, compiled_ahead(model, inputs)] if with_compile else [model]
        programs = {each: nt.from_torch(each, *inputs) for each in {steady, model}}
        del inputs
        release_memory()
        kernels = {each: build(program, takes_tf32(model), target) for each, program in programs.items()}
        launches = {each: len(kernel.launches) for each, kernel in kernels.items()}  # which compiles them
        ours = {each: partial(call, programs[each], kernels[each]) for each in programs}
        with self.turn:
            try:
                with torch.device("cuda"):
                    inputs = [retyped(x, dtype) for x in namespace["get_inputs"]()]
                check(steady, inputs, ours[steady], takes_tf32(model) and dtype == torch.float32)
                times = timed(kernels[model], programs[model].arrays(*inputs), peers, inputs)
            finally:
                inputs = kernels = ours = None
                release_memory()
        return {"gpu": torch.cuda.get_device_name(), "launches": launches[model], **times}


def timed(kernel: nt.Kernel, arrays: list[Any], peers: list[Any], inputs: list[Any]) -> Result:
    """Some modules copy from the host, so no CUDA graph can hold them. A pause lets the host run ahead."""
    calls = [partial(kernel, *arrays, kernel(*arrays)), *(partial(peer, *inputs) for peer in peers)]
    samples: list[list[float]] = [[] for _ in calls]
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(1 + ROUNDS):
        for each, own in zip(calls, samples, strict=True):
            torch.cuda._sleep(PAUSE_CYCLES)
            start.record()
            each()
            end.record()
            end.synchronize()
            own.append(start.elapsed_time(end) * 1e3)
    ours, eager, *compiled = (statistics.median(own[1:]) for own in samples)
    return {"us": ours, "eager_us": eager} | ({"compile_gain": eager / compiled[0]} if compiled else {})


def call(program: Any, kernel: nt.Kernel, inputs: list[Any]) -> Any:
    return kernel(*program.arrays(*inputs))
