"""Region inference: the tile that covers some accesses, while the loops outside it stand still.

The part of each subscript that varies inside becomes an axis of the tile. `A[i_block * 128 + i, k]` gives a
box. A stencil's several accesses give a box with a halo. Where a fused axis is cut into tiles, as in
`P[(block * 128 + m) // 784, c, (block * 128 + m) // 28 % 28 + r, ...]`, `m` is the tile's axis, and the tile
holds what an im2col buffer would.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from nautilus.ir.expr import all_of, less
from nautilus.ir.index import Atom, Computed, Fused, Index, Var, index, linear, separate, unflatten, unfuse
from nautilus.ir.layout import Layout, is_thread_part
from nautilus.ir.names import Namer
from nautilus.ir.sizes import BySize

Coordinates = tuple[Index, ...]


@dataclass(frozen=True)
class Region:
    axes: tuple[Var, ...]
    dimensions: tuple[int, ...]  # for each axis, the tensor's dimension that it counts as
    coordinates: Coordinates  # in the tensor, from the outer variables and `axes`
    positions: Mapping[Coordinates, Coordinates]  # in the tile, of each access
    layout: Layout | None = None  # if each thread keeps just what it reads itself

    @property
    def size(self) -> int:
        """Elements of the tile, or with a layout of one thread's share."""
        return self.layout.slots if self.layout else math.prod(axis.extent for axis in self.axes)

    def walks(self, dimension: int) -> list[Var]:
        """What a loop over a dimension goes through: its axes, or with a layout their register digits."""
        axes = [axis for axis, own in zip(self.axes, self.dimensions, strict=True) if own == dimension]
        return list(self.layout.only(axes).loops) if self.layout else axes

    def position(self, loops: Sequence[Index]) -> Coordinates:
        """The place in the tile that the loops over each dimension have reached."""
        digits: dict[Var, Index] = {}
        for dimension, value in enumerate(loops):
            walked = self.walks(dimension)
            digits.update(zip(walked, unflatten(value, (var.extent for var in walked)), strict=True))
        places = self.layout.places.values() if self.layout else map(index, self.axes)
        return tuple(place.substitute(digits) for place in places)


def widened(region: Region, dimension: int, extent: int, multiple: int) -> Region | None:
    """With more of one dimension. None unless one axis of the tile runs through that alone."""
    at = region.coordinates[dimension]
    own = [axis for axis in region.axes if axis in at.vars]
    if len(own) != 1 or own[0] in (at - own[0]).vars or sum(own[0] in x.vars for x in region.coordinates) > 1:
        return None
    (old,), lead = own, at.offset % multiple
    new = Var(old.name, -(-max(extent, old.extent + lead) // multiple) * multiple)
    return replace(
        region,
        axes=tuple(new if axis is old else axis for axis in region.axes),
        coordinates=tuple(x.substitute({old: new - lead}) for x in region.coordinates),
        positions={
            access: tuple(x + lead * (axis is old) for axis, x in zip(region.axes, position, strict=True))
            for access, position in region.positions.items()
        },
    )


def cover(
    accesses: Sequence[Coordinates],
    outer: Collection[Var],
    names: Sequence[str],
    places: Mapping[Var, Index] | None = None,
) -> Region:
    """With `places`, the readers' layouts, each thread keeps in registers the elements that it reads."""
    accesses = list(dict.fromkeys(accesses))
    has_fused = any(isinstance(atom, Fused) for access in accesses for at in access for atom in at.atoms())
    regions = [_Cover(outer, whole).run(accesses, names) for whole in (False, True)[: 1 + has_fused]]
    if places is not None:
        regions = [replace(region, layout=_project(region, places)) for region in regions]
    return min(reversed(regions), key=lambda region: region.size)  # at a tie, a fused axis stays whole


class _Cover:
    def __init__(self, outer: Collection[Var], fused_as_axes: bool) -> None:
        self.outer, self.fused_as_axes = outer, fused_as_axes
        self.positions: dict[Var, Coordinates] = {}  # along each axis, of each access
        self.spans: dict[Coordinates, Index] = {}
        self.name = ""
        self.namer = Namer()

    def run(self, accesses: Sequence[Coordinates], names: Sequence[str]) -> Region:
        coordinates = []
        for name, subscripts in zip(names, zip(*accesses, strict=True), strict=True):
            self.name = name
            coordinates.append(self.span(subscripts))

        def dimension(axis: Var) -> int:
            users = [number for number, at in enumerate(coordinates) if axis in at.vars]
            alone = [number for number in users if len(coordinates[number].vars & self.positions.keys()) == 1]
            return (alone or users or [0])[-1]

        axes = tuple(sorted(self.positions, key=dimension))
        positions = {
            access: tuple(self.positions[axis][number] for axis in axes)
            for number, access in enumerate(accesses)
        }
        return Region(axes, tuple(map(dimension, axes)), tuple(coordinates), positions)

    def is_outer(self, atom: Atom) -> bool:
        from_data = any(isinstance(part, Computed) for part in index(atom).atoms())
        return not from_data and all(var in self.outer for var in atom.vars)

    def is_inner(self, atom: Atom) -> bool:
        if isinstance(atom, Computed):  # its guard stays with the reader, so all its values are covered
            return True
        if self.is_outer(atom) or (self.fused_as_axes and isinstance(atom, Fused)):
            return False
        return bool(isinstance(atom, Var) or all(self.is_inner(a) for x in atom.operands for a, _ in x.terms))

    def span(self, subscripts: Coordinates) -> Index:
        """One expression, in the outer variables and new axes, that can take every value of `subscripts`."""
        fixed = [at.part(self.is_outer) for at in subscripts]
        moving = [at.part(self.is_inner) + at.offset for at in subscripts]
        mixed = [
            [term for term in at.terms if term not in still.terms + move.terms]
            for at, still, move in zip(subscripts, fixed, moving, strict=True)
        ]
        outlines = {
            tuple(
                (
                    type(atom),
                    atom.arguments[::2] if isinstance(atom, BySize) else getattr(atom, "divisor", 0),
                    w,
                )
                for atom, w in terms
            )
            for terms in mixed
        }
        if len(set(fixed)) > 1 or len(outlines) > 1:
            return self.axis(subscripts)  # they move apart as the outer loops run
        total = fixed[0] + self.axis(tuple(moving))
        for terms in zip(*mixed, strict=True):
            atoms = tuple(atom for atom, _ in terms)
            total += self.span_atoms(atoms) * terms[0][1]
        return total

    def span_atoms(self, atoms: tuple[Atom, ...]) -> Index:
        """Digits of one index, such as `m // 8` and `m % 8`, share its axis."""
        operands = list(zip(*(atom.operands for atom in atoms), strict=True))
        for operand in operands:
            if operand not in self.spans:
                self.spans[operand] = self.span(operand)
        return atoms[0].rebuild(*map(self.spans.__getitem__, operands))

    def axis(self, values: Coordinates) -> Index:
        lowest, highest = min(value.lo for value in values), max(value.hi for value in values)
        if lowest == highest:
            return index(lowest)
        axis = Var(self.namer(self.name), highest - lowest + 1)
        self.positions[axis] = tuple(value - lowest for value in values)
        return axis + lowest


def _project(region: Region, places: Mapping[Var, Index]) -> Layout:
    """The readers' layout, seen from the tile: their thread digits, and registers for whatever else moves."""
    projected: dict[Var, Index] = {}
    loops: list[Var] = []
    for axis, positions in zip(region.axes, zip(*region.positions.values(), strict=True), strict=True):
        placed = [unfuse(position.substitute(places)) for position in positions]
        common = set.intersection(*(set(position.part(is_thread_part).terms) for position in placed))
        start = linear(term for term in common if not isinstance(term[0], Computed))
        start += min((position - start).lo for position in placed)
        digits = _digits([position - start for position in placed])
        names = [f"{axis.name}_strip"] * (len(digits) - 1) + [axis.name]
        own = [Var(name, extent) for name, (extent, _) in zip(names, digits, strict=False)]
        projected[axis] = sum((loop * stride for loop, (_, stride) in zip(own, digits, strict=True)), start)
        loops += own
    inside = all_of(less(place, axis.extent) for axis, place in projected.items())  # strips may reach further
    return Layout(projected, tuple(loops), active=inside)


def _digits(values: Sequence[Index]) -> list[tuple[int, int]]:
    """(extent, stride) pairs that reach all of `values`, leaving out the gaps between strips."""
    for stride in sorted({abs(weight) for value in values for _, weight in value.terms} - {1}, reverse=True):
        highs, lows = zip(*(separate(value, stride) for value in values), strict=True)
        if all(low.lo >= 0 and low.hi < stride - 1 for low in lows):
            return [(extent, step * stride) for extent, step in _digits(highs)] + _digits(lows)
    extent = max(value.hi for value in values) + 1
    return [(extent, 1)] if extent > 1 else []
