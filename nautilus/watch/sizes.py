"""Makes a formula's sizes as small as its loops allow, by changing whole numbers in its text.

Sizes may be named, derived or written out, and may depend on each other in any way. So nothing here reasons
about them: a number is lowered as far as the text still parses and every axis keeps what it needs.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import lru_cache

from nautilus import frontends
from nautilus.errors import NautilusError
from nautilus.frontends.notation.editing import whole_numbers, with_whole_numbers
from nautilus.ir.expr import Load, loads
from nautilus.ir.tensor import Compute, Program, Scatter, Tensor

Axis = tuple[str, str | int]  # a tensor, and the name of one of its loops or the position of a dimension
Numbers = dict[str | int, int]

_CANDIDATES = (*range(1, 35), 36, 40, 48, 63, 64, 66, 72, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)
_LARGEST_STRUCTURAL = 4  # a number up to this that has no name is a stride, a halo or a power


def smaller_numbers(text: str, needs: Mapping[Axis, int], side: int) -> Numbers:
    """The changes to `whole_numbers(text)`. A table that is indexed by data keeps `side` rows."""
    program, written = frontends.parse(text), whole_numbers(text)
    full = extents_of(program)
    needs = dict.fromkeys(_looked_up(program), side) | dict(needs)
    least = {axis: min(needs.get(axis, 1), extent) for axis, extent in full.items()}

    chosen: Numbers = {}
    extents = full

    def extents_with(numbers: Numbers) -> dict[Axis, int] | None:
        found = _extents_if_valid(text, frozenset(numbers.items()))
        return (
            found
            if found is not None and all(found.get(axis, 1) >= extent for axis, extent in least.items())
            else None
        )

    def lower_together(keys: list[str | int], candidates: Sequence[int] = _CANDIDATES) -> None:
        nonlocal chosen, extents
        values = [value for value in candidates if value < min((written | chosen)[key] for key in keys)]
        options = [chosen | dict.fromkeys(keys, value) for value in values]
        first = bisect_left(options, True, key=lambda numbers: extents_with(numbers) is not None)
        found = extents_with(options[first]) if first < len(options) else None
        if found and sum(found.values()) < sum(extents.values()):
            chosen, extents = options[first], found

    free = [key for key, value in written.items() if isinstance(key, str) or value > _LARGEST_STRUCTURAL]
    for key in free:
        lower_together([key])
    # Some can only go once others have gone, and some only together with their equals.
    for value in sorted({written[key] for key in free if key not in chosen}):
        lower_together([key for key in free if written[key] == value and key not in chosen])
    longest = max(least.values(), default=1)
    for key in free:
        if (written | chosen)[key] > longest:
            lower_together([key])
        if (
            key not in chosen and written[key] > longest
        ):  # it may have to divide another, as a page's size does
            lower_together([key], [value for value in _CANDIDATES[1:] if written[key] % value == 0])
    return chosen


@lru_cache(maxsize=1024)  # each scale that is tried asks about mostly the same numbers
def _extents_if_valid(text: str, numbers: frozenset[tuple[str | int, int]]) -> dict[Axis, int] | None:
    try:
        return extents_of(frontends.parse(with_whole_numbers(text, dict(numbers))))
    except NautilusError:
        return None


def extents_of(program: Program) -> dict[Axis, int]:
    found: dict[Axis, int] = {}
    for tensor, name in program.at().names.items():
        found |= {(name, position): extent for position, extent in enumerate(tensor.shape)}
        if isinstance(tensor, Compute):
            found |= {(name, label): axis.extent for axis, label in tensor.as_written.axis_names.items()}
    return found


def _looked_up(program: Program) -> list[Axis]:
    written = (Load(x, x.put.at) for x in program.stages if isinstance(x, Scatter))
    return [
        (program.names[load.source], position)
        for load in (*loads(*(stage.body for stage in program.stages)), *written)
        for position, subscript in enumerate(load.indices)
        if isinstance(load.source, Tensor) and loads(subscript)
    ]
