"""Imports PyTorch's own samples of each operator, and compares the emulator's results with PyTorch's.

    python benchmarks/opinfo.py                       every operator; needs PyTorch and expecttest, and no GPU
    python benchmarks/opinfo.py gather nn.functional  those whose names start so
    python benchmarks/opinfo.py --gradients           the graphs that autograd makes of them

An operator passes if all its samples do. They are drawn at random from those that PyTorch's tests use.
"""

from __future__ import annotations

import argparse
import gc
import logging
import math
import random
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
from functorch.compile import aot_function, make_boxed_func
from torch.utils import _pytree as pytree

import nautilus as nt
from nautilus import reference
from nautilus.frontends.torch import decompositions
from nautilus.frontends.torch.graph import Importer, is_tensor
from nautilus.ir import dtypes
from nautilus.ir.tensor import Program

MOST_ELEMENTS = 20_000  # of a sample's inputs, which keeps the emulator quick
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
OUTCOMES = ("passed", "refused", "not traced", "wrong", "crashed")  # from the best to the worst
# Their results are random or unset, so there is nothing to compare.
UNREPEATABLE = """
    bernoulli cauchy dropout empty exponential fractional_max_pool geometric log_normal multinomial normal
    rand rrelu uniform pca_lowrank svd_lowrank resize_ multi_head_attention
""".split()  # noqa: SIM905


def to_numpy(tensor: torch.Tensor) -> Any:
    dtype = dtypes.to_numpy(str(tensor.dtype).removeprefix("torch."))
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def evaluated(program: Program, tensors: Sequence[torch.Tensor]) -> list[Any]:
    """The program's results, by its NumPy reference."""
    return reference.evaluate(program, [to_numpy(tensor) for tensor in tensors])


def emulated(program: Program, tensors: Sequence[torch.Tensor]) -> list[Any]:
    """The same, by its default kernel."""
    target, arrays = nt.target.cuda("h100"), [to_numpy(tensor) for tensor in tensors]
    returned = nt.build(nt.default_schedule(program.outputs, target), program.args, target).emulate(*arrays)
    updated = [x for x, tensor in zip(arrays, program.args, strict=False) if tensor in program.results]
    return [*updated, *pytree.tree_leaves(returned)] if program.outputs else updated


def assert_agree(got: Any, wanted: torch.Tensor) -> None:
    """Within the type's tolerance, relative to each element or to the largest."""
    assert np.shape(got) == tuple(wanted.shape), f"the shape is {np.shape(got)}, not {tuple(wanted.shape)}"
    if not wanted.is_floating_point():
        np.testing.assert_array_equal(got, wanted.numpy())
        return
    exact, tolerance = wanted.detach().double().numpy(), TOLERANCES[wanted.dtype]
    largest = np.abs(exact[np.isfinite(exact)]).max(initial=0)
    np.testing.assert_allclose(np.asarray(got, float), exact, tolerance, tolerance * min(largest + 0.01, 1))


def error_of(got: torch.Tensor, wanted: torch.Tensor) -> float:
    """The largest, relative to the largest finite result. By pieces, since some results fill the GPU."""
    error = scale = 0.0
    for a, b in zip(got.flatten().split(1 << 26), wanted.flatten().split(1 << 26), strict=True):
        a, b = a.double(), b.double()
        gaps = (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
        error, scale = max(error, gaps.max().item()), max(scale, b.abs().nan_to_num(0, 0).max().item())
    return error / max(scale, 1e-30)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def as_function(info: Any, sample: Any) -> tuple[Callable[..., Any], list[torch.Tensor]]:
    """Of the sample's tensors alone."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, structure)
        return tensors_in(info.op(first, *args, **kwargs))

    return function, tensors_in(leaves)


def gradient_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """Of a weighted sum of its results."""

    def gradient(*tensors: torch.Tensor) -> list[torch.Tensor]:
        outputs = [x for x in function(*tensors) if x.requires_grad]
        wanted = [x for x in tensors if x.requires_grad]
        weights = [torch.arange(x.numel()).cos().view(x.shape).to(x.dtype) for x in outputs]
        return tensors_in(torch.autograd.grad(outputs, wanted, weights, allow_unused=True))

    return gradient


def translated(function: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    """As under torch.compile: AOTAutograd's forward and backward graphs each become a program."""

    def compiler(graph: Any, _: object) -> Callable[..., Any]:
        returned = graph.graph.output_node().args[0]
        if not any(returned):
            return make_boxed_func(graph)
        placeholders, outputs = graph.graph.find_nodes(op="placeholder"), list(filter(None, returned))
        constants = {node: getattr(graph, node.target) for node in graph.graph.nodes if node.op == "get_attr"}
        names = {node: node.name for node in (*placeholders, *constants) if is_tensor(node)}
        program, inputs = Importer(list(graph.graph.nodes)).program(names, outputs, {})

        def call(*given: Any) -> list[Any]:
            values = constants | dict(zip(placeholders, given, strict=True))
            results = (torch.tensor(np.asarray(x, float)) for x in run(program, [values[x] for x in inputs]))
            return [node and next(results).to(node.meta["val"].dtype) for node in returned]

        return make_boxed_func(call)

    return aot_function(function, compiler, decompositions=decompositions())


def judge(info: Any, sample: Any, run: Callable[..., Any], gradients: bool = False) -> tuple[str, str] | None:
    """One of `OUTCOMES`, and why. Nothing if PyTorch itself gives no tensor for the sample."""
    function, tensors = as_function(info, sample)
    judged = gradient_of(function) if gradients else function
    try:
        wanted = judged(*(tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors))
    except (RuntimeError, AssertionError):  # some need a GPU
        return None
    if not wanted:
        return None
    try:
        if gradients:
            results = [x.double().numpy() for x in gradient_of(translated(function, run))(*tensors)]
        else:
            program = nt.from_torch(function, *tensors)
            results = run(program, program.arrays(*tensors))[-len(wanted) :]
        for position, (got, expected) in enumerate(zip(results, wanted, strict=True)):
            try:
                assert_agree(got, expected)
            except AssertionError:  # where terms cancel, PyTorch's own error is the measure
                exact = judged(*(x.double() if x.is_floating_point() else x for x in tensors))[position]
                ours = error_of(torch.tensor(np.asarray(got, float)), exact)
                is_exact = np.allclose(got, exact.detach(), rtol=0, atol=1e-9)  # as where all cancels to 0
                if not is_exact and not ours <= 4 * error_of(expected, exact) < 1:
                    raise
    except Exception as error:
        text = " ".join(str(error).split())[:300]
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        is_traced = not gradients or any(Path(nt.__file__).parent in Path(file).parents for file in files)
        if text.startswith("Nautilus cannot import"):
            return "refused", text
        is_wrong = isinstance(error, AssertionError) and ("ot equal" in text or "the shape is" in text)
        if text.startswith("torch.export failed") or not (is_traced or is_wrong):
            return "not traced", text
        return "wrong" if is_wrong else "crashed", f"{type(error).__name__}: {text}"
    return "passed", ""


def operators() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return {
        info.full_name: info
        for info in op_db
        if info.supported_dtypes("cpu") and not any(word in info.name for word in UNREPEATABLE)
    }


def _is_of_use(sample: Any) -> bool:
    """An empty one would pass too easily, and dropout cannot be compared."""
    sizes = [x.numel() for x in tensors_in((sample.input, sample.args, sample.kwargs))]
    return all(sizes) and sum(sizes) <= MOST_ELEMENTS and not sample.kwargs.get("dropout_p")


def samples_of(info: Any, count: int, seed: int, dtype: torch.dtype, gradients: bool = False) -> list[Any]:
    """In int64 for an operator that takes no float32."""
    supported = info.supported_backward_dtypes("cpu") if gradients else info.supported_dtypes("cpu")
    dtype = torch.int64 if dtype == torch.float32 and dtype not in supported and not gradients else dtype
    if dtype not in supported or (gradients and not info.supports_autograd):
        return []
    torch.manual_seed(seed)
    samples = [
        sample for sample in info.sample_inputs("cpu", dtype, requires_grad=gradients) if _is_of_use(sample)
    ]
    return random.Random(f"{seed} {info.full_name}").sample(samples, min(count, len(samples)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=1, help="of each operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--reference", action="store_true", help="evaluate the formulas, and build no kernel")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()  # PyTorch logs a traceback for each graph that it cannot trace
    run, by_outcome = evaluated if options.reference else emulated, defaultdict(list)
    chosen = operators()
    gc.freeze()  # or the collector would keep looking through PyTorch
    gc.set_threshold(50_000)
    for name, info in chosen.items():
        if not name.startswith(tuple(options.names or [""])):
            continue
        verdicts = []
        for sample in samples_of(
            info, options.samples, options.seed, getattr(torch, options.dtype), options.gradients
        ):
            verdicts += filter(None, [judge(info, sample, run, options.gradients)])
            if verdicts and verdicts[-1][0] != "passed":
                break
        if verdicts:
            print(": ".join(filter(None, [name, *verdicts[-1]])), flush=True)
            by_outcome[verdicts[-1][0]].append(name)
    total = sum(map(len, by_outcome.values()))
    for outcome in OUTCOMES:
        count = len(by_outcome[outcome])
        print(f"{outcome}: {count} of {total} operators, {count / total:.1%}")
    sys.exit(bool(by_outcome["wrong"] or by_outcome["crashed"]))


if __name__ == "__main__":
    main()
