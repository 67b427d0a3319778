"""A window is the part of a shared tile that one thread's fragments are made of, held in its registers.

Where rows of an operand overlap, as those of a convolution do, each element is then read from shared memory
once for all the fragments that hold it, and neighbours are read together:

    X_window[c, y, x] = X_shared[c, y, x]           a thread's 2 × 6 × 4, in pairs
    for k_step:
        X_fragment[m, k] = X_window[k % 8, m // 16 + k // 24, m % 16 + k // 8 % 3]
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Index, Var, index
from nautilus.ir.layout import CHUNK_BYTES, Storage, is_thread_part
from nautilus.ir.origin import Origin
from nautilus.ir.tile import Allocate, Assign, Body, Tile, is_shared, memory_offset
from nautilus.lower.tile.fragments import Fragments
from nautilus.lower.tile.layouts import LeadingAccess, widened
from nautilus.schedule.region import Region, cover


def is_matrix(read: Load, fragments: Fragments) -> bool:
    """Whether the instruction, or ldmatrix for it, can take the rows' operand as it lies."""
    assert isinstance(read.source, Tile)
    if not isinstance(storage := read.source.arrangement, Storage):
        return True
    m, k, form = fragments.m, fragments.k, fragments.form
    moving = (read.indices[axis].part(lambda atom: atom.vars & {m, k}) for axis in storage.order)
    along = [at.atom for at in moving if at.terms]
    if form.unit.warps == 1:
        return along in ([m, k], [k, m])
    return along == [m, k] or (along == [k, m] and form.reads_across and bool(storage.swizzle))


def through_window(read: Load, places: Mapping[Var, Index], origin: Origin) -> tuple[Body, Load]:
    """The steps that fill the window, and the same read of that. No steps, if it would save no access.

    `places` says where a thread is along the read's axes.
    """
    shared = read.source
    assert isinstance(shared, Tile)
    if not is_shared(read):
        return (), read
    names, outer = [axis.name for axis in shared.axes], read.vars - places.keys()
    accesses = [read.indices]
    accesses += _whole_vectors(read, cover(accesses, outer, names, places))
    region = cover(accesses, outer, names, places)
    assert region.layout
    source = Load(shared, region.coordinates)
    layout = widened(region.layout, LeadingAccess(source, expr.TRUE))
    loops = {var for place in places.values() for var in place.part(lambda x: not is_thread_part(x)).vars}
    if layout.slots // (layout.vector.extent if layout.vector else 1) >= math.prod(x.extent for x in loops):
        return (), read
    name = f"{shared.name.removesuffix('_shared')}_window"
    window = Tile(name, read.dtype, region.axes, region.layout, origin=origin)
    held = Load(window, tuple(map(index, region.axes)))
    filling = Assign(held, source, layout, origin, f"Copy {shared.name} to registers")
    return (Allocate(window), filling), Load(window, region.positions[read.indices])


def _whole_vectors(read: Load, region: Region) -> list[tuple[Index, ...]]:
    """Further accesses, which make each of a thread's rows start and end where a wide read does."""
    assert region.layout and isinstance(read.source, Tile)
    start = memory_offset(
        Load(read.source, tuple(at.substitute(region.layout.places) for at in region.coordinates))
    )
    along = next((atom for atom, weight in start.terms if weight == 1), None) if start else None
    if not start or along not in region.layout.loops or along not in _last_place(region).vars:
        return []
    assert along
    width = math.gcd((start - along - start.offset).alignment, CHUNK_BYTES // dtypes.size_of(read.dtype))
    before = start.offset % width
    after = -(before + along.hi + 1) % width
    *rows, column = read.indices
    return [(*rows, column - before), (*rows, column + after)]


def _last_place(region: Region) -> Index:
    assert region.layout
    return region.coordinates[-1].substitute(region.layout.places)
