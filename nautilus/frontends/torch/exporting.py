"""From a module or a function to a program, through torch.export."""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from nautilus.errors import ArgumentError, DefinitionError
from nautilus.frontends.torch.backwards import is_derivative
from nautilus.frontends.torch.decomposing import decompositions
from nautilus.frontends.torch.detaching import place_detaches
from nautilus.frontends.torch.graph import Importer, is_tensor, values_of
from nautilus.frontends.torch.provenance import keep_notes_in_blocks, sentence_for
from nautilus.frontends.torch.recording import Recorder, backward_of
from nautilus.frontends.torch.size_one import lowest_sizes
from nautilus.frontends.torch.sizes import Sizes
from nautilus.frontends.values import Program
from nautilus.ir.names import Namer

_SEEDS = 2**62
_ANY_INPUTS = inspect.signature(lambda *input, **keyword: None)

Source = Callable[[Sequence[Any]], Any]  # of one of a program's arrays, given the leaves of a call's inputs


@dataclass(frozen=True, eq=False)
class ImportedProgram(Program):
    sources: Sequence[Source] = ()
    signature: inspect.Signature = _ANY_INPUTS
    kinds: Mapping[str, str] = field(default_factory=dict)  # of the examples' leaves, by their paths

    def arrays(self, /, *inputs: Any, **keywords: Any) -> list[Any]:
        """The tensors to pass for these inputs of the module, with its present parameters and buffers."""
        given = _leaves(self.signature, inputs, keywords)
        for path in {**self.kinds, **given}:
            example = self.kinds.get(path, "absent")
            if example != (kind := _kind_of(given[path]) if path in given else "absent"):
                cause = f"The input {path} is {kind}, but was {example} in the example."
                raise ArgumentError(cause, "Import the module again for these inputs.")
        leaves = [given[path] for path in self.kinds]
        arrays = [source(leaves).detach() for source in self.sources]
        updated = {result.old for result in self.results}
        for tensor, array in zip(self.inputs, arrays, strict=True):
            if tensor in updated and not array.is_contiguous():
                raise ArgumentError(f"{tensor.name} is updated in place, so it must be contiguous.")
        return [array.contiguous() for array in arrays]


class _Function(torch.nn.Module):  # type: ignore[misc]
    """It holds the modules that the function refers to, so that their parameters keep their names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward, known = function, {"module": getattr(function, "__self__", None)}
        try:
            inspect.signature(function)
        except ValueError:  # it is built in, and torch.export too would ask
            self.forward = lambda *input, **keywords: function(*input, **keywords)
        if inspect.isfunction(function):
            found = inspect.getclosurevars(function)
            known = {**found.globals, **found.nonlocals}
        for name, value in known.items():
            if isinstance(value, torch.nn.Module) and not hasattr(self, name):
                self.add_module(name, value)


def from_torch(
    module_or_function: Any, inputs: tuple[Any, ...], keywords: Mapping[str, Any], dynamic_shapes: Any
) -> ImportedProgram:
    if isinstance(module_or_function, torch.export.ExportedProgram):
        module_or_function = module_or_function.module()
    if isinstance(module_or_function, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise ArgumentError("torch.export cannot trace TorchScript.", "Pass what it was made from.")
    module_or_function = getattr(module_or_function, "_orig_mod", module_or_function)  # of torch.compile
    if not callable(module_or_function) or isinstance(module_or_function, type):
        kind = "class" if isinstance(module_or_function, type) else type(module_or_function).__name__
        raise ArgumentError(f"from_torch takes a module or a function first, not a {kind}.")
    is_module = isinstance(module_or_function, torch.nn.Module)
    module = module_or_function if is_module else _Function(module_or_function)
    parameters = inspect.signature(module.forward)
    leaves, bound = _leaves(parameters, inputs, keywords), parameters.bind(*inputs, **keywords)
    recorder = Recorder()
    examples, structure = pytree.tree_flatten((bound.args, bound.kwargs))  # in the order of `leaves`
    trace = partial(_trace, module, structure)
    traced = trace(examples, dynamic_shapes, recorder)
    lowest = lowest_sizes(traced, examples, lambda others: trace(others, None, Recorder()))
    exported = _decomposed(traced)
    signature = exported.graph_signature
    returned = list(zip(exported.graph.output_node().args[0], signature.output_specs, strict=True))
    results = [node for node, spec in returned if spec.kind == OutputKind.USER_OUTPUT]
    titles = [
        x for x, node in zip(_keys(exported.call_spec.out_spec), results, strict=True) if is_tensor(node)
    ]
    outputs = place_detaches(exported.graph, list(filter(is_tensor, results)), _derivatives(recorder))

    nodes = list(exported.graph.nodes)
    placeholders = list(zip(nodes, signature.input_specs, strict=False))
    given = [node for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    importer = Importer(nodes, Sizes(values_of(nodes), _size_names(given), lowest), alone=True)
    names = {node: path for node, path in zip(given, leaves, strict=True) if is_tensor(node)}
    sources: dict[Node | None, Source] = {None: _new_seed}
    sources |= {node: partial(_leaf, position) for position, node in enumerate(given)}
    targets, kept = {node.name: node for node in given}, list(names)
    for node, spec in placeholders:
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            names[node], targets[spec.target] = spec.target, node
            sources[node] = partial(_state, module, spec.target)
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            names[node] = "constant" if "lifted_tensor" in spec.target else spec.target
            sources[node] = partial(_constant, exported.constants[spec.target])
            importer.take_constant(node, exported.constants[spec.target])

    updates = {targets[spec.target]: node for node, spec in returned if spec.kind.name.endswith("MUTATION")}
    program, order = importer.program(names, outputs, updates, kept, titles)
    kinds = {path: _kind_of(leaf) for path, leaf in leaves.items()}
    return ImportedProgram(
        program.args, program.text, program.sizes, [sources[x] for x in order], parameters, kinds
    )


def _trace(
    module: Any, structure: Any, leaves: Sequence[Any], dynamic_shapes: Any, recorder: Recorder
) -> Any:
    # Given one tensor twice, torch.export would take two inputs for one.
    distinct = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, structure.unflatten(leaves))
    with (
        _explained(),
        torch.fx.traceback.preserve_node_meta(),
        torch.enable_grad(),
        recorder.watching(module),
    ):
        return torch.export.export(module, *distinct, dynamic_shapes=dynamic_shapes, strict=False)


def _decomposed(exported: Any) -> Any:
    with _explained(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # about PyTorch's own code
        keep_notes_in_blocks(exported.graph_module)
        return exported.run_decompositions(decompositions())


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it ran the user's code, so this may be anything
        frames = traceback.extract_tb(error.__traceback__)
        place = sentence_for([(frame.filename, frame.lineno) for frame in frames])
        if isinstance(error, DefinitionError):
            raise DefinitionError(error.cause + place, error.remedy) from None
        if isinstance(error, GuardOnDataDependentSymNode):
            cause = f"torch.export failed, since Python asks for a value that depends on data.{place}"
            raise DefinitionError(cause, "Write torch.where in place of an if.") from error
        said = " ".join(str(error).strip().split("\n\n")[0].split())
        raise DefinitionError(
            f"torch.export failed with {type(error).__name__}: {said.rstrip('.')}.{place}"
        ) from error


def _derivatives(recorder: Recorder) -> set[str]:
    """The backwards that gave the derivative at each of their calls."""
    others: set[str] = set()
    for function, args in recorder.applied:
        if backward_of(function) not in others and not is_derivative(function, args):
            others.add(backward_of(function))
    return {backward_of(function) for function, _ in recorder.applied} - others


def _leaves(
    signature: inspect.Signature, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """By paths such as `batch.mask`, in the order of the parameters."""
    try:
        arguments = signature.bind(*inputs, **keywords).arguments
    except TypeError as error:
        raise ArgumentError(f"The inputs do not fit: {error}.", "Pass them as in a call.") from None
    name = Namer()  # the keys 0 and "0" must not meet
    return {name(_dotted(path)): leaf for path, leaf in pytree.tree_flatten_with_path(dict(arguments))[0]}


def _keys(structure: Any) -> list[str]:
    """For each leaf its path, if it has a name in it."""
    skeleton = pytree.tree_unflatten([0] * structure.num_leaves, structure)
    try:
        paths = [_dotted(path) for path, _ in pytree.tree_flatten_with_path(skeleton)[0]]
    except ValueError:  # a class of the user's that has no keys
        return [""] * structure.num_leaves
    return [path if path[:1].isalpha() else "" for path in paths]


def _dotted(path: Sequence[Any]) -> str:
    return ".".join(str(step).strip(".[]'") for step in path)


def _size_names(inputs: Sequence[Node]) -> dict[Any, str]:
    """The names that the user gave to `torch.export.Dim`."""
    shapes = (node.meta["val"].shape for node in inputs if is_tensor(node))
    names = {}
    for size in (size.node for shape in shapes for size in shape if isinstance(size, torch.SymInt)):
        for symbol in size.expr.free_symbols:
            sources = (source.name for source in size.shape_env.var_to_sources[symbol])
            wishes = (size.shape_env.source_name_to_debug_name.get(x, x) for x in sources)
            names[symbol] = next(filter(str.isidentifier, wishes), "N")
    return names


def _kind_of(leaf: object) -> str:
    """An input that is no tensor is part of the formulas, so it must stay what it was."""
    return "a tensor" if isinstance(leaf, torch.Tensor) else repr(leaf)


def _leaf(position: int, leaves: Sequence[Any]) -> Any:
    return leaves[position]


def _state(module: Any, path: str, _: Sequence[Any]) -> Any:
    owner, _dot, name = path.rpartition(".")
    return getattr(module.get_submodule(owner), name)


def _constant(tensor: Any, leaves: Sequence[Any]) -> Any:
    """On the inputs' device."""
    return tensor.to(next((leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)), tensor.device))


def _new_seed(leaves: Sequence[Any]) -> Any:
    return _constant(torch.randint(_SEEDS, ()), leaves)
