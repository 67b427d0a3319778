"""Pictures of a lowered program as plain data, at a cost that does not grow with the tensors.

mapping = output_mapping(kernel, output, axes)   # or layout_mapping, for any statement of Tile IR
zoom(mapping, (5, 7), warp_size)                 # who holds the element: grid, block, warp and thread
inputs_read(tensor, element, block's elements)   # what it is computed from
snapshot(scenes(kernel)[0], owner, [3, 0], …)    # where the data is in one iteration of the loops
"""

from nautilus.analysis.pictures.inputs import Reading, inputs_read
from nautilus.analysis.pictures.mapping import (
    Mapping,
    Owner,
    Statement,
    layout_mapping,
    output_mapping,
    statements,
)
from nautilus.analysis.pictures.movement import Holding, Scene, is_skipped, scenes, snapshot
from nautilus.analysis.pictures.plane import NOBODY, Mark, Picture, Plane, axis_names
from nautilus.analysis.pictures.zoom import Zoom, zoom

__all__ = [
    "NOBODY", "Holding", "Mapping", "Mark", "Owner", "Picture", "Plane", "Reading", "Scene", "Statement",
    "Zoom", "axis_names", "inputs_read", "is_skipped", "layout_mapping", "output_mapping", "scenes",
    "snapshot", "statements", "zoom",
]  # fmt: skip
