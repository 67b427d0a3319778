"""The Math level: a pure graph of tensors. An extent is a number, or follows from a `Size`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Self

from nautilus.errors import LimitError
from nautilus.ir import dtypes
from nautilus.ir.expr import Carried, Load, Put, Reduce, loads, rewrite, walk
from nautilus.ir.index import Index, Var
from nautilus.ir.names import Namer, identifier
from nautilus.ir.node import Expr
from nautilus.ir.ordering import after_their_needs
from nautilus.ir.sizes import Extent, Size, sizes_in
from nautilus.ir.specialise import at_sizes

MAX_TENSORS = 32_768


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An array. In a program each is of a kind, `Input`, `Compute` or `Scatter`, that defines it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    line: int | None = field(default=None, kw_only=True)  # where the notation defines it
    unpadded: tuple[int, ...] | None = field(
        default=None, kw_only=True
    )  # of a padded copy, its source's shape

    @property
    def operands(self) -> tuple[Tensor, ...]:
        """The tensors that it reads."""
        return ()

    @property
    def op(self) -> Self:
        """TVM tells a tensor from the operation that makes it. Here they are one."""
        return self

    @cached_property
    def memo(self) -> dict[Hashable, Any]:
        """What analyses have worked out about it, which the next schedule of its program need not repeat."""
        return {}

    @property
    def data_shape(self) -> tuple[int, ...]:
        """Past this it holds zeros."""
        return self.unpadded or self.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * dtypes.size_of(self.dtype)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape)) or '()'}]"


class Input(Tensor):
    """The caller gives its values."""


@dataclass(frozen=True, eq=False, repr=False)
class Compute(Tensor):
    """`body` at every value of `axis`. The body has the tensor's type.

    If the body has a `Carried`, the stage is a recurrence.
    """

    axis: tuple[Var, ...]
    body: Expr
    unfolded: Compute | None = None  # its twin with `UnitAxis`es, if those have vanished from `body`
    any_order: bool = False  # the formula leaves open how its sums' factors are grouped, as einsum does
    old: Tensor | None = None  # the input that it overwrites, which is then `inout`

    @cached_property
    def carried(self) -> tuple[Carried, ...]:
        return tuple(node for node in walk(self.body) if isinstance(node, Carried))

    @property
    def as_written(self) -> Compute:
        return self.unfolded or self

    @property
    def reduce_axis(self) -> tuple[Var, ...]:
        nodes = walk(self.body)
        return tuple(dict.fromkeys(axis for node in nodes if isinstance(node, Reduce) for axis in node.axes))

    @cached_property
    def axis_names(self) -> dict[Var, str]:
        """The identifier under which each axis appears in the notation, in schedules and in traces."""
        namer = Namer()
        return {axis: namer(identifier(axis.name)) for axis in (*self.axis, *self.reduce_axis)}

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        sources = dict.fromkeys(load.source for load in loads(self.body))
        return tuple(source for source in sources if isinstance(source, Tensor))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scatter(Compute):
    """`put` at every value of `updates`, into `old` or into zeros. `body` says the same by element."""

    updates: tuple[Var, ...]
    put: Put

    @cached_property
    def axis_names(self) -> dict[Var, str]:
        namer, inner = Namer(), (axis for x in walk(self.put) if isinstance(x, Reduce) for axis in x.axes)
        axes = dict.fromkeys((*self.updates, *inner, *self.axis))
        return {axis: namer(identifier(axis.name)) for axis in axes}

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        sources = dict.fromkeys(load.source for load in loads(self.put, self.body))
        return tuple(source for source in sources if isinstance(source, Tensor))


def with_own_reads(stage: Compute) -> Expr:
    """Its formula as it was written, in which a recurrence reads the stage itself."""
    axes = stage.as_written.axis

    def own_read(node: Expr) -> Expr | None:
        if not isinstance(node, Carried):
            return None
        return Load(stage, tuple(axis + node.offset * (axis in node.vars) for axis in axes))

    return rewrite(stage.as_written.body, own_read) if stage.as_written.carried else stage.as_written.body


def in_order(outputs: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """The tensors that `outputs` need, themselves included, each after its operands.

    Updates in place come as late as they can, so that the old values are still there for their other readers.
    """
    tensors = tuple(after_their_needs(outputs, lambda tensor: tensor.operands))
    late: set[Tensor] = set()
    for tensor in tensors:
        if isinstance(tensor, Compute) and (tensor.old or not late.isdisjoint(tensor.operands)):
            late.add(tensor)
    return tuple(sorted(tensors, key=lambda tensor: (tensor in late) and (tensor.line or math.inf)))


def check_tensor_count(count: int) -> None:
    if count > MAX_TENSORS:
        cause = f"The program is past the limit of {MAX_TENSORS:,} tensors, inputs and stages together."
        raise LimitError(cause, "Split it into several kernels.")


def distinct_names(tensors: Iterable[Tensor]) -> dict[Tensor, str]:
    """The identifier under which each tensor appears in the notation, in schedules and in traces."""
    namer, tensors = Namer(), list(tensors)
    old = {tensor.old for tensor in tensors if isinstance(tensor, Compute)}
    return {tensor: namer(identifier(tensor.name) + "_old" * (tensor in old)) for tensor in tensors}


class Outputs(tuple[Compute, ...]):
    """A program's outputs. Its updates in place travel with them, so that a schedule has those too."""

    results: tuple[Compute, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """What a kernel computes. `args` are its parameters in order; an input need not be read."""

    args: tuple[Tensor, ...]
    text: str | None = None  # the notation that it was parsed from
    sizes: Mapping[str, int | float] = field(default_factory=dict)  # the text's constants, as overridden

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """An update in place stands among `args` for its input too."""
        given = (tensor.old if isinstance(tensor, Compute) else tensor for tensor in self.args)
        return tuple(filter(None, given))

    @cached_property
    def results(self) -> tuple[Compute, ...]:
        """The outputs and the updates in place, in the order of `args`."""
        return tuple(tensor for tensor in self.args if isinstance(tensor, Compute))

    @cached_property
    def outputs(self) -> Outputs:
        outputs = Outputs(tensor for tensor in self.results if not tensor.old)
        outputs.results = self.results
        return outputs

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return in_order((*self.results, *self.inputs))

    @cached_property
    def stages(self) -> tuple[Compute, ...]:
        """The computed tensors, each after its operands."""
        return tuple(tensor for tensor in self.tensors if isinstance(tensor, Compute))

    def nodes(self) -> Iterator[Expr]:
        """Those of all its formulas, each once."""
        return walk(*(stage.body for stage in self.stages))

    @cached_property
    def names(self) -> dict[Tensor, str]:
        return distinct_names(self.tensors)

    @cached_property
    def dynamic(self) -> tuple[Size, ...]:
        """The sizes that are given at run time, in order of definition."""
        extents = [extent for tensor in self.tensors for extent in tensor.shape]
        nodes = list(self.nodes())
        extents += [axis.extent for node in nodes if isinstance(node, Reduce) for axis in node.axes]
        indices = (node for node in nodes if isinstance(node, Index) and node.is_dynamic)
        return tuple(sizes_in([*(x for x in extents if isinstance(x, Extent)), *indices]))

    def at(self, values: Sequence[int] = ()) -> Self:
        """The static program for these values of `dynamic`, by default the typical ones."""
        if not self.dynamic:
            return self
        values = tuple(values or (size.typical for size in self.dynamic))
        twin: Self = _static_twin(self, values)
        return twin


@lru_cache(maxsize=64)
def _static_twin(program: Any, values: tuple[int, ...]) -> Any:
    return at_sizes(program, dict(zip(program.dynamic, values, strict=True)), first=program.tensors)
