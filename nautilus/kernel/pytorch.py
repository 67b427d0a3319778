"""Registers a kernel as a PyTorch custom operator, and its derivatives as a second one."""

import importlib
import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol

from nautilus.errors import ArgumentError, NautilusError
from nautilus.ir import dtypes
from nautilus.ir.shapes import SizeReader, calculator
from nautilus.ir.tensor import Compute, Program, Tensor
from nautilus.kernel.arguments import check_type, unwrap
from nautilus.runtime.arrays import as_numpy

_Run = Callable[[Sequence[Any]], list[Any]]  # from the inputs to the outputs

# Registering a name again would break the operator that was handed out for it before.
_REGISTERED: dict[str, Any] = {}


class Differentiable(Protocol):
    """A kernel."""

    program: Program

    def __call__(self, *arrays: Any) -> Any: ...

    def emulate(self, *arrays: Any) -> Any: ...

    def gradient(self, wrt: Sequence[Tensor], of_updates: bool = False) -> "Differentiable": ...


def register(name: str, kernel: Differentiable, emulated: bool) -> Any:
    """`name` must differ between kernels that differ."""
    program = kernel.program
    if not program.inputs:
        raise ArgumentError("A PyTorch operator needs at least one input, to tell it the device.")
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise NautilusError("PyTorch is not installed.", "Install it with: pip install torch") from error
    if name in _REGISTERED:
        return _REGISTERED[name]

    describe, run = _describer(torch, program), _runner(torch, kernel, emulated)
    given = [tensor for tensor in program.args if tensor not in program.outputs]
    updated = [at for at, tensor in enumerate(given) if isinstance(tensor, Compute)]
    operator = differentiable = _define(torch, name, run, describe, len(given), len(program.outputs), updated)
    results, gradient = [*program.outputs, *(given[at] for at in updated)], kernel.gradient
    if updated:  # PyTorch differentiates no custom operator that changes its arguments
        twins = (partial(_on_copies, torch, function, updated) for function in (run, describe))
        differentiable = _define(
            torch, f"{name}_on_copies", next(twins), next(twins), len(given), len(results)
        )
        _update_by_copying(torch, name, operator, differentiable, updated)
        gradient = partial(kernel.gradient, of_updates=True)
    _register_derivatives(
        torch,
        name,
        differentiable,
        results,
        lambda needed: gradient([program.inputs[at] for at in needed]),
        emulated,
    )
    return _REGISTERED.setdefault(name, operator)


def _define(
    torch: Any, name: str, run: _Run, describe: _Run, inputs: int, outputs: int, updated: Sequence[int] = ()
) -> Any:
    parameters = ", ".join(f"Tensor{f'(a{at}!)' * (at in updated)} input{at}" for at in range(inputs))
    results = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"

    def forward(*inputs: Any) -> Any:
        if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would take the derivative for 0
            raise NautilusError(
                "A kernel has no forward-mode derivative.", "Use backward() or autograd.grad."
            )
        return unwrap(run(inputs))

    schema, changed = f"({parameters}) -> {results}", [f"input{at}" for at in updated]
    operator = torch.library.custom_op(f"nautilus::{name}", forward, mutates_args=changed, schema=schema)
    operator.register_fake(lambda *inputs: unwrap(describe(inputs)))
    return operator


def _on_copies(torch: Any, run: _Run, updated: Sequence[int], inputs: Sequence[Any]) -> list[Any]:
    """The outputs, and then the new values of the inputs, which are left as they are."""
    own = [
        x.clone(memory_format=torch.contiguous_format) if at in updated else x for at, x in enumerate(inputs)
    ]
    return [*run(own), *(own[at] for at in updated)]


def _update_by_copying(torch: Any, name: str, operator: Any, on_copies: Any, updated: Sequence[int]) -> None:
    """Where a gradient is needed, `operator` becomes steps that autograd can follow."""

    def in_steps(*inputs: Any) -> Any:
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
            with torch._C._AutoDispatchBelowAutograd():
                return operator(*inputs)
        results = on_copies(*(x.clone() if at in updated else x for at, x in enumerate(inputs)))
        results = list(results) if isinstance(results, tuple) else [results]
        for at in reversed(updated):
            inputs[at].copy_(results.pop())
        return unwrap(results)

    for key in "AutogradCPU", "AutogradCUDA":
        torch.library.impl(f"nautilus::{name}", key, in_steps)


def _register_derivatives(
    torch: Any,
    name: str,
    operator: Any,
    results: Sequence[Tensor],
    gradient: Callable[[Sequence[int]], Differentiable],
    emulated: bool,
) -> None:
    """One operator gives them all, and builds each kernel when it first runs.

    Its `path` lists, for each differentiation in turn, the positions of the inputs whose gradients are
    needed. It exists from the start because a backward graph from PyTorch's own cache may call it.
    """

    @cache
    def kernel_at(path: str) -> Differentiable:
        *earlier, needed = json.loads(path)
        if not earlier:
            return gradient(needed)
        before = kernel_at(json.dumps(earlier))
        return before.gradient([before.program.inputs[at] for at in needed])

    @cache
    def runner_at(path: str) -> _Run:
        return _runner(torch, kernel_at(path), emulated)

    def derive(inputs: Sequence[Any], path: str) -> list[Any]:
        return runner_at(path)(inputs)

    def describe(inputs: Sequence[Any], path: str) -> list[Any]:
        return [widened(inputs[at].new_empty(inputs[at].shape)) for at in json.loads(path)[-1]]

    def widened(gradient: Any) -> Any:
        return gradient.float() if gradient.element_size() == 1 else gradient  # as `grad` types float8's

    def gradients(context: Any, needs: Sequence[bool], of_outputs: Sequence[Any]) -> list[Any]:
        needed = [at for at, need in enumerate(needs) if need]
        inputs = [*context.saved_tensors, *map(widened, of_outputs)]
        found = derivative(inputs, json.dumps([*context.steps, needed]))
        return list(map(dict(zip(needed, found, strict=True)).get, range(len(needs))))

    def save_first(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.steps = []
        ctx.save_for_backward(*inputs)

    def save_further(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.steps = json.loads(inputs[1])
        ctx.save_for_backward(*inputs[0])

    def first(context: Any, *of_outputs: Any) -> tuple[Any, ...]:
        pairs = zip(of_outputs, results, strict=True)
        of_floats = [gradient for gradient, output in pairs if output.dtype in dtypes.FLOATS]
        return tuple(gradients(context, context.needs_input_grad, of_floats))

    def further(context: Any, of_outputs: Sequence[Any]) -> tuple[Any, ...]:
        return gradients(context, context.needs_input_grad[0], of_outputs), None

    schema = "(Tensor[] inputs, str path) -> Tensor[]"
    derivative = torch.library.custom_op(
        f"nautilus::{name}_derivative", derive, mutates_args=(), schema=schema
    )
    derivative.register_fake(describe)
    derivative.register_autograd(further, setup_context=save_further)
    operator.register_autograd(first, setup_context=save_first)


def _runner(torch: Any, kernel: Differentiable, emulated: bool) -> _Run:
    program = kernel.program
    describe_outputs = _describer(torch, program)

    def on_gpu(inputs: Sequence[Any]) -> list[Any]:
        outputs = kernel(*inputs)
        return [outputs] if len(program.outputs) == 1 else list(outputs or ())

    def in_emulator(inputs: Sequence[Any]) -> list[Any]:
        if not inputs[0].is_cpu:
            raise ArgumentError(f"The emulator takes tensors on the CPU, not on {inputs[0].device}.")
        given, made = iter(inputs), iter(outputs := describe_outputs(inputs))
        kernel.emulate(*(as_numpy(next(made if x in program.outputs else given)) for x in program.args))
        return outputs

    return in_emulator if emulated else on_gpu


def _describer(torch: Any, program: Program) -> _Run:
    """It checks the inputs as a call would, and makes empty outputs. The tensors may be fake."""
    given = [tensor for tensor in program.args if tensor not in program.outputs]
    reader = SizeReader(given, program.dynamic)
    if reader.unknown:
        raise ArgumentError(
            f"No input gives the size {reader.unknown[0]}, so an operator could not make its outputs."
        )
    output_shapes = calculator(tuple(output.shape for output in program.outputs), program.dynamic)
    input_shapes = calculator(tuple(tensor.shape for tensor in given), program.dynamic)

    def describe_outputs(inputs: Sequence[Any]) -> list[Any]:
        sizes = reader.solve([each.shape for each in inputs])  # symbolic under torch.compile
        for size, value in zip(program.dynamic, sizes, strict=True):
            if not isinstance(value, torch.SymInt):  # a guard on a symbolic one would only compile again
                reader.check(size, value)
        for tensor, each, shape in zip(given, inputs, input_shapes(*sizes), strict=True):
            if not _settled(torch, each.shape, shape):
                raise ArgumentError(f"{tensor.name} must have shape {tensor.shape}, not {tuple(each.shape)}.")
            check_type(tensor, tensor.shape, each.dtype)
            if each.device != inputs[0].device:
                raise ArgumentError(f"{tensor.name} is on {each.device}, and others on {inputs[0].device}.")
        shapes = zip(output_shapes(*sizes), program.outputs, strict=True)
        return [inputs[0].new_empty(shape, dtype=getattr(torch, output.dtype)) for shape, output in shapes]

    return describe_outputs


def _settled(torch: Any, shape: Sequence[Any], wanted: Sequence[Any]) -> bool:
    """Whether the shapes agree. A size that torch.compile holds symbolic is bound to the kernel's."""
    for size, extent in zip(shape, wanted, strict=False):
        if isinstance(size, torch.SymInt) or isinstance(extent, torch.SymInt):
            torch._check(size == extent, lambda: f"The kernel takes the shape {wanted}, not {tuple(shape)}.")
        elif size != extent:
            return False
    return len(shape) == len(wanted)
