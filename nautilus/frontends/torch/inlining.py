"""Chooses the arrays that get a line of their own. The rest are written into their readers.

    flat[m, k] = x[m // 8, m % 8, k]
    turned[k, j] = weight[j, k]
    fc[m, j] += flat[m, k] * turned[k, j]       fc[b, i, j] += x[b, i, k] * weight[j, k]
    shaped[b, i, j] = fc[b * 8 + i, j]
    scaled[b, i, j] = shaped[b, i, j] * 2
    output[b, i, j] = relu(scaled[b, i, j])     output[b, i, j] = relu(fc[b, i, j] * 2)

This is for the reader's sake. Nothing is computed twice for it, so what to fuse stays the compiler's choice.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from nautilus.frontends.torch.terms import (
    Array,
    Cast,
    Formula,
    Part,
    Put,
    Read,
    Reduction,
    Term,
    cast,
    reads,
    substitute,
    walk,
)
from nautilus.ir import dtypes
from nautilus.ir.index import Index, Quotient, Remainder, Var
from nautilus.ir.ordering import after_their_needs
from nautilus.ir.sizes import BySize

_LONGEST = 8  # operations and reads, of a value that is written into another


@dataclass
class Line:
    array: Array
    body: Part
    named_after: Array


def lines_for(
    results: Collection[Array], bodies: Mapping[Array, Part], kept: Collection[Array]
) -> list[Line]:
    """Each after those that it reads. `bodies` replace the arrays' own. Those `kept` are never inlined."""
    lines: dict[Array, Line] = {}

    def operands(array: Array) -> list[Array]:
        assert array.body is not None
        line = lines.setdefault(array, Line(array, bodies.get(array, array.body), array))
        return [read.array for read in reads(line.body) if read.array.body is not None]

    def needed() -> list[Line]:
        return [lines[x] for x in sorted(after_their_needs(results, operands), key=lambda x: x.serial)]

    for inline in (_inline_views, _inline_values):
        live = needed()
        counts = Counter(read.array for line in live for read in reads(line.body))
        read_once = {array for array, count in counts.items() if count == 1 and array not in results}
        sources = {line.array: line for line in live if line.array not in kept and not line.array.detached}
        for line in live:
            inline(line, sources, read_once)
    return needed()


def _inline_views(line: Line, lines: Mapping[Array, Line], read_once: set[Array]) -> None:
    """A reshape that undoes a flattening, as the one after a product does, takes the product's place."""
    read = line.body
    if isinstance(read, Read) and read.array in read_once and (source := lines.get(read.array)):
        is_reshape = read.array.size == line.array.size and _can_inline(source, read)
        if is_reshape and _divisions(body := _written_out(source, read)) < _divisions(source.body):
            line.body, line.named_after = body, source.named_after
            return
    line.body = _rewrite(line, lines, lambda source, read, _: _is_view(source.body, source.array.dtype))


def _inline_values(line: Line, lines: Mapping[Array, Line], read_once: set[Array]) -> None:
    copied = _without_casts(line.body)

    def is_wanted(source: Line, read: Read, evaluations: int) -> bool:
        if read.array not in read_once or evaluations > int(read.array.size):
            return False
        if not all(isinstance(at, Index) and not _divisions(at) for at in read.parts):
            return False
        if read is copied and read.array.size == line.array.size:
            line.named_after = source.named_after
            return True
        return _is_short(source.body)

    line.body = _rewrite(line, lines, is_wanted)


def _rewrite(line: Line, lines: Mapping[Array, Line], is_wanted: Callable[[Line, Read, int], bool]) -> Part:
    """`is_wanted` is also told how often the read is evaluated."""

    def visit(part: Part, evaluations: int) -> Part:
        if not isinstance(part, Term):
            return part
        if isinstance(part, Reduction | Put):
            evaluations *= int(math.prod(axis.extent for axis in part.axes))
        inner = tuple(visit(each, evaluations) for each in part.parts)
        new = (
            part
            if all(a is b for a, b in zip(inner, part.parts, strict=True))
            else replace(part, parts=inner)
        )
        if isinstance(new, Read) and (source := lines.get(new.array)):
            is_inlined = _can_inline(source, new) and is_wanted(source, new, evaluations)
            return _written_out(source, new) if is_inlined else new
        return new

    return visit(line.body, 1 if isinstance(line.body, Put) else int(line.array.size))


def _can_inline(source: Line, read: Read) -> bool:
    if isinstance(source.body, Put) or any(own.array is source.array for own in reads(source.body)):
        return False
    computed = {axis for axis, at in zip(source.array.axes, read.parts, strict=True) if isinstance(at, Term)}
    indices = (x for x in walk(source.body) if isinstance(x, Index) and x.vars & computed)
    return all(isinstance(x.atom, Var) for x in indices)


def _written_out(source: Line, read: Read) -> Part:
    value = substitute(source.body, dict(zip(source.array.axes, read.parts, strict=True)))
    is_typed = isinstance(value, Read) and value.array.dtype == source.array.dtype
    return value if is_typed else cast(value, source.array.dtype)


def _is_view(body: Part, dtype: str) -> bool:
    """Whether it costs nothing to repeat: a read that loses no bits, or a few operations on indices."""
    if not reads(body):
        return _is_short(body)
    if isinstance(body, Cast):
        is_exact = dtype in (body.dtype, dtypes.arithmetic_type(body.dtype))
        return is_exact and _is_view(body.parts[0], body.dtype)
    if isinstance(body, Read):
        is_exact = dtype in (body.array.dtype, dtypes.arithmetic_type(body.array.dtype))
        return is_exact and all(isinstance(at, Index) for at in body.parts)
    return False


def _is_short(body: Part) -> bool:
    nodes = list(walk(body))
    length = sum(isinstance(node, Formula | Read) for node in nodes)
    return length <= _LONGEST and not any(isinstance(node, Reduction) for node in nodes)


def _without_casts(part: Part) -> Part:
    return _without_casts(*part.parts) if isinstance(part, Cast) else part


def _divisions(part: Part) -> int:
    atoms = (atom for node in walk(part) if isinstance(node, Index) for atom in node.atoms())
    return sum(
        isinstance(x, Quotient | Remainder) or (isinstance(x, BySize) and x.name != "mul") for x in atoms
    )
