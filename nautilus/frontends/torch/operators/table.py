"""What a row of the table is: a function from an operator's arguments, by name, to its results.

    @row("mm")
    def _mm(call, x, mat2): ...

`self` and `input` are called `x`. A result needs the right elements in the right order, and is then given
the shape and the type that PyTorch says it has.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

from nautilus.frontends.torch.terms import Array, Part, formula
from nautilus.ir import dtypes
from nautilus.ir.index import Index, flatten

Row = TypeVar("Row", bound=Callable[..., Any])

_ROWS: dict[str, Callable[..., Any]] = {}
_RENAMED = {"self": "x", "input": "x"}
# These have no bearing on the values, or none beyond the results' shapes and types.
_IGNORED = {
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "keepdim",
    "requires_grad",
}


class Refusal(Exception):
    """Why a node has no formula."""


@dataclass(frozen=True)
class Call:
    node: Any
    results: Sequence[Any]  # the shapes and types that PyTorch gives them
    seed: Array | None
    streams: Iterator[int]

    @property
    def stands_alone(self) -> bool:
        """Whether the program is to do without PyTorch, its random generator and its autograd."""
        return self.seed is not None

    @property
    def name(self) -> str:
        return str(self.node.target.overloadpacket.__name__)

    def takes_quadratic_work(self) -> None:
        """Such a formula is better than none, but not than PyTorch's own kernel."""
        if not self.stands_alone:
            raise Refusal("its formula would take quadratic work")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.results[0].shape)

    @property
    def dtype(self) -> str:
        return str(self.results[0].dtype)

    @property
    def wide(self) -> str:
        """The type of what is computed on the way: PyTorch keeps 16-bit operators' statistics in float32."""
        return dtypes.arithmetic_type(self.dtype)

    def uniform(self, at: Sequence[Index], shape: Sequence[int]) -> Part:
        """Each use gives other numbers."""
        if self.seed is None:
            raise Refusal("it draws from PyTorch's random generator")
        stream = next(self.streams)
        return formula(
            "uniform(s, n)", s=self.seed[()] + stream if stream else self.seed[()], n=flatten(at, shape)
        )


def row(names: str) -> Callable[[Row], Row]:
    """A name stands for all of an operator's overloads. It is in `aten`, unless it says otherwise."""

    def register(function: Row) -> Row:
        _ROWS.update({name if "::" in name else f"aten::{name}": function for name in names.split()})
        return function

    return register


def has_row(target: Any) -> bool:
    return hasattr(target, "_schema") and target._schema.name in _ROWS and not target._schema.is_mutable


def row_for(target: Any) -> Callable[[Call, Sequence[Any], Mapping[str, Any]], Any]:
    if not has_row(target):
        raise Refusal("there is no formula for it")
    return partial(_apply, _ROWS[target._schema.name], target._schema)


def type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _apply(
    function: Callable[..., Any], schema: Any, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """An argument that the row does not take must have its default, unless the row ends in `**_`."""
    parameters, arguments = _parameters(function), {}
    for position, argument in enumerate(schema.arguments):
        name = _RENAMED.get(argument.name, argument.name)
        value = args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)
        if name in parameters or ("operands" in parameters and name not in _IGNORED):
            arguments[name] = _checked(value)
        elif name not in _IGNORED and "_" not in parameters and value != argument.default_value:
            raise Refusal(f"there is no formula for its argument {argument.name}")
    if missing := [x for x, required in parameters.items() if required and x not in arguments]:
        raise Refusal(f"there is no formula for it without {missing[0]}")
    return function(call, **arguments)


@cache
def _parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """Whether each is required."""
    _, *rest = inspect.signature(function).parameters.values()
    return {x.name: x.default is x.empty and x.kind is not x.VAR_KEYWORD for x in rest}


def _checked(value: Any) -> Any:
    for each in value if isinstance(value, list | tuple) else [value]:
        if isinstance(each, complex):
            raise Refusal("there are no complex numbers")
        if isinstance(each, Array) and each.dtype not in dtypes.ALL:
            raise Refusal(f"there is no type {each.dtype}")
    return value


def axis_of(x: Array, dim: int) -> int:
    """PyTorch counts a negative one from the end, and lets a scalar have the dimension 0."""
    return dim % max(x.rank, 1)


def replaced(at: Sequence[Any], position: int, value: Any) -> list[Any]:
    return [value if n == position else each for n, each in enumerate(at)]
