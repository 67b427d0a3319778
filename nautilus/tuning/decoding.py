"""Records from JSON, checked against their annotations, since a file may hold anything."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from functools import cache
from inspect import signature
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from nautilus.errors import ArgumentError

Record = TypeVar("Record")
Decoder = Callable[[Any], Any]


def decode(kind: type[Record], value: Any) -> Record:
    """Raises ValueError for a value that is no `kind`. Fields that it does not know are passed over."""
    try:
        return cast(Record, _decoder(cast(Any, kind))(value))
    except (TypeError, ArgumentError, OverflowError) as error:
        raise ValueError(str(error)) from error


@cache
def _decoder(kind: Any) -> Decoder:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin is Literal:
        return lambda value: _require(value, value in arguments)
    if origin in (UnionType, Union):
        return _any_of(arguments)
    if origin in (list, tuple):
        item = _decoder(arguments[0])
        return lambda value: origin(map(item, _require(value, type(value) in (list, tuple))))
    if origin is dict:
        entry = _decoder(arguments[1])
        return lambda value: {key: entry(item) for key, item in _require(value, type(value) is dict).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _record(kind)
    if kind is float:
        return lambda value: float(_require(value, type(value) in (int, float) and math.isfinite(value)))
    if kind is int:  # some tools write 3 back as 3.0
        return lambda value: int(_require(value, type(value) in (int, float) and value % 1 == 0))
    return lambda value: _require(value, type(value) is kind)


def _record(kind: type) -> Decoder:
    fields = {name: _decoder(hint) for name, hint in get_type_hints(kind).items()}
    required = [name for name, part in signature(kind).parameters.items() if part.default is part.empty]

    def build(value: Any) -> Any:
        _require(value, type(value) is dict)
        if missing := [name for name in required if name not in value]:
            raise ValueError(f"it lacks {missing[0]!r}")
        return kind(**{name: read(name, value[name]) for name in fields if name in value})

    def read(name: str, value: Any) -> Any:
        try:
            return fields[name](value)
        except ValueError as error:
            raise ValueError(f"in {name!r}, {error}") from error

    return build


def _any_of(kinds: tuple[Any, ...]) -> Decoder:
    """A union is one of plain types, or one other type with None."""
    if len(kinds) == 2 and kinds[1] is NoneType:
        present = _decoder(kinds[0])
        return lambda value: None if value is None else present(value)
    return lambda value: _require(value, type(value) in kinds)


def _require(value: Any, holds: bool) -> Any:
    if not holds:
        raise ValueError(f"{value!r:.60} is out of place")
    return value
