"""Which elements of the inputs some elements of a result are computed from, through any stages between."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nautilus.analysis.pictures.plane import Mark, Picture, Plane, axis_names, marked
from nautilus.analysis.pictures.reach import Reach
from nautilus.analysis.sampling import Integers
from nautilus.ir import expr
from nautilus.ir.tensor import Tensor, in_order


@dataclass(frozen=True)
class Reading:
    region: str  # the box around what the element reads; empty if it reads nothing of this input
    count: int | None  # None if there are too many to count
    from_data: bool  # the data decides which of these are read
    picture: Picture  # of the input's last two axes


@dataclass
class _Needed:
    parts: list[Integers]
    complete: bool = True
    from_data: bool = False


def inputs_read(
    tensor: Tensor, element: Sequence[int], block_elements: Integers, names: Mapping[Tensor, str]
) -> list[Reading]:
    """What `element` reads is marked CHOSEN, and what its block's other elements read BLOCK."""
    by_element, by_block = _trace(tensor, np.array([element], np.int64)), _trace(tensor, block_elements)
    readings, axes = [], axis_names(names)
    for source in in_order([tensor]):
        if source.body is None and source.size:
            plane, needed = (
                _last_two_axes(names[source], axes[names[source]], source.shape),
                by_element[source],
            )
            own, others = (_distinct(each.parts, source.shape) for each in (needed, by_block[source]))
            picture = marked(plane, {Mark.BLOCK: others, Mark.CHOSEN: own})
            region = plane.region(own) if len(own) else ""
            readings.append(Reading(region, len(own) if needed.complete else None, needed.from_data, picture))
    return readings


def _trace(result: Tensor, elements: Integers) -> dict[object, _Needed]:
    needs: dict[object, _Needed] = defaultdict(lambda: _Needed([]))
    needs[result].parts.append(elements)
    for tensor in reversed(in_order([result])):
        if tensor.body is None:
            continue
        needed = needs[tensor]
        wanted = _distinct(needed.parts, tensor.shape)
        reads = expr.guarded_loads(tensor.body) if len(wanted) else []
        for load, guard in reads:
            if guard is not expr.TRUE and (load, expr.TRUE) in reads:
                continue
            assert isinstance(load.source, Tensor)
            reach = Reach.of(load.indices, load.source.shape, guard)
            used = [number for number, axis in enumerate(tensor.axis) if axis in reach.vars]
            starts = _distinct([wanted[:, used]], [tensor.shape[number] for number in used])
            landing = reach.forward(
                {}, dict(zip((tensor.axis[number] for number in used), starts.T, strict=True))
            )
            further = needs[load.source]
            further.parts.append(landing.elements)
            further.complete &= needed.complete and landing.complete
            further.from_data |= needed.from_data or reach.from_data
    return needs


def _distinct(parts: Sequence[Integers], shape: Sequence[int]) -> Integers:
    elements = np.concatenate([np.empty((0, len(shape)), np.int64), *parts])
    if not shape or not len(elements):
        return elements[:1]
    offsets = np.sort(np.ravel_multi_index(tuple(elements.T), shape))
    return np.stack(np.unravel_index(offsets[np.diff(offsets, prepend=-1) > 0], shape), axis=1)


def _last_two_axes(name: str, axis_names: tuple[str, ...], shape: tuple[int, ...]) -> Plane:
    axes = tuple(axis for axis, extent in enumerate(shape) if extent > 1)
    return Plane(name, axis_names, shape, axes[-2:-1], axes[-1:])
