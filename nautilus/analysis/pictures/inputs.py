"""Which elements of global memory a launch reads for one element of its result, and for its whole tile."""

from __future__ import annotations

from collections import abc
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nautilus.analysis.pictures.flow import Demand, flow_of
from nautilus.analysis.pictures.mapping import Mapping
from nautilus.analysis.pictures.plane import Mark, Picture, Plane, marked, named_axes, region
from nautilus.analysis.pictures.zoom import Zoom, trace
from nautilus.ir.expr import loads
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import Serial, sources, steps


@dataclass(frozen=True)
class Reading:
    region: str  # the box around what the element needs; empty if it needs nothing of this tensor
    count: int | None  # None if there are too many to count
    from_data: bool  # the data decides which of these are read
    picture: Picture  # of the tensor's last two axes
    is_spare: bool  # it is read only to take again a sum that is not finite


def inputs_read(mapping: Mapping, view: Zoom, axis_names: abc.Mapping[str, Sequence[str]]) -> list[Reading]:
    """What the element needs is marked CHOSEN, and all else that its block reads for that tile BLOCK."""
    kernel, readings = mapping.kernel, []
    flow, demands = flow_of(kernel), trace(mapping, view).demands
    loops = (step for step in steps(kernel.body) if isinstance(step, Serial))
    bounds = {load.source for loop in loops for _, value in loop.given for load in loads(value)}
    for tensor in (source for source in sources(kernel.body) if isinstance(source, Tensor) and source.size):
        axes = tuple(axis for axis, extent in enumerate(tensor.shape) if extent > 1)
        names = named_axes(axis_names[tensor.name], len(tensor.shape))
        plane = Plane(tensor.name, names, tensor.shape, axes[-2:-1], axes[-1:])
        nothing = np.empty((0, len(tensor.shape)), np.int64)
        by_block = [
            flow.reach(statement, load, guard, by_threads=False).given(view.tile).cells(plane.cell_shape)
            for statement in flow.statements
            for load, guard in statement.reads
            if load.source is tensor
        ]
        demand = demands.get(tensor, Demand(nothing))
        own = demand.elements
        picture = marked(plane, {Mark.BLOCK: np.concatenate([nothing, *by_block]), Mark.CHOSEN: own})
        count = len(own) if demand.complete else None
        is_spare = not by_block and tensor not in bounds
        readings.append(Reading(region(tensor.name, own), count, demand.from_data, picture, is_spare))
    return readings
