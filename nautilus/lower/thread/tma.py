"""Turns a copy between a tensor and a shared tile into boxes for TMA."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from nautilus.errors import ScheduleError
from nautilus.ir import dtypes, expr
from nautilus.ir.access import MAX_BOX_EXTENT, MAX_BOX_RANK, Access
from nautilus.ir.expr import Load
from nautilus.ir.index import INT32_MAX, Index, IndexLike, Var, greatest, index, unfuse
from nautilus.ir.layout import BANK_ROW_BYTES, CHUNK_BYTES, Storage
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.ir.thread import TensorMap
from nautilus.ir.tile import Assign, Tile, is_shared
from nautilus.lower.thread.memory import Buffers
from nautilus.lower.thread.statements import unrounded, zero_filled
from nautilus.schedule.loops import below


@dataclass(frozen=True)
class Boxes:
    """One box for each panel of the tile."""

    tile: Tile
    tensor_map: TensorMap
    corner: tuple[Index, ...]

    @staticmethod
    def of(copy: Assign, memory: Buffers) -> Boxes:
        def unmet(cause: str, remedy: str = "") -> ScheduleError:
            return ScheduleError.at(
                copy.origin.steps, f"{copy.origin.stage} cannot be a bulk copy: {cause}.", remedy
            )

        value, rounds = unrounded(copy.value)
        source, when = zero_filled(value)
        near, far = (copy.target, source) if is_shared(copy.target) else (source, copy.target)
        tensor = far.source if isinstance(far, Load) else None
        if not (isinstance(near, Load) and is_shared(near) and isinstance(tensor, Tensor) and copy.far):
            raise unmet("it must do nothing but copy between global and shared memory")
        tile, size = near.source, dtypes.size_of(far.dtype)
        assert isinstance(tile, Tile) and isinstance(tile.arrangement, Storage)
        storage, mask = tile.arrangement, expr.all_of([when, copy.mask])
        view = _within_rank(copy.far, {axis for at in near.indices for axis in at.vars}, mask)
        axes = [near.indices[position].atom for position in storage.order]
        corner = tuple(at.part(lambda atom: atom not in axes) + at.offset for at in view.subscripts)
        along = [(at - start).atom for at, start in zip(view.subscripts, corner, strict=True)]
        is_box = all(isinstance(axis, Var) and not any(axis in at.vars for at in corner) for axis in axes)
        if not (axes and is_box and [axis for axis in along if axis] == axes and along[-1]):
            raise unmet(f"{tile.name} must be a box of {tensor.name}, with its axes in the same order")
        if not _holds_inside(mask, view) or any(at.children for at in corner):
            raise unmet(f"it is masked by more than the edges of {tensor.name}")
        if view.shape[-1] * size % CHUNK_BYTES or corner[-1].alignment * size % CHUNK_BYTES:
            cause = f"the rows of {tensor.name} do not start on 16-byte boundaries"
            raise unmet(cause, "s.pad makes a copy whose do.")
        box = [axis.hi + 1 if axis else 1 for axis in along]
        box[-1] = storage.swizzle // size or box[-1]
        if (
            len(box) > MAX_BOX_RANK
            or max(box) > MAX_BOX_EXTENT
            or not 0 < max(map(greatest, view.shape)) <= INT32_MAX
        ):
            limit = f"a box has at most {MAX_BOX_RANK} axes of at most {MAX_BOX_EXTENT} elements"
            raise unmet(f"{limit}, and it is {box}")
        group_bytes = 8 * storage.swizzle or BANK_ROW_BYTES
        if storage.padding or box[-1] * size % CHUNK_BYTES or math.prod(box) * size % group_bytes:
            cause = f"{tile.name} must be unpadded, and whole groups of 8 rows or of 128 bytes"
            raise unmet(cause, "Use swizzle.")
        tensor_map = TensorMap(memory.buffers[tensor], view.shape, tuple(box), storage.swizzle, rounds)
        return Boxes(tile, tensor_map, corner)

    @property
    def nbytes(self) -> int:
        return math.prod(self.tile.shape) * dtypes.size_of(self.tile.dtype)

    def panels(
        self, memory: Buffers, values: Mapping[Var, IndexLike]
    ) -> Iterator[tuple[Load, tuple[Index, ...]]]:
        """Each box's place in shared memory, and its corner in the tensor."""
        *outer, column = (at.substitute(values) for at in self.corner)
        start = memory.locate(Load(self.tile, (index(0),) * len(self.tile.axes)))
        box = self.tensor_map.box
        for panel in range(math.prod(self.tile.shape) // math.prod(box)):
            place = Load(start.source, (start.indices[0] + panel * math.prod(box),))
            yield place, (*outer, column + panel * box[-1])


def _within_rank(view: Access, moving: Collection[Var], mask: Expr) -> Access:
    """With too many dimensions, neighbours that the box does not move along become one."""
    for inner in reversed(range(1, len(view.shape))):
        pair = view.subscripts[inner - 1 : inner + 1]
        if len(view.shape) > MAX_BOX_RANK and all(at.vars.isdisjoint(moving) for at in pair):
            joined = view.joined(inner)
            view = joined if _holds_inside(mask, joined) else view
    return view


def _holds_inside(mask: Expr, view: Access) -> bool:
    """Whether it leaves out nothing but what lies past the tensor's edges, which TMA clips by itself."""
    pairs = zip(view.subscripts, view.shape, strict=True)
    edges = {bound for at, extent in pairs for bound in (expr.at_most(0, at), below(at, extent))}
    slacks = [unfuse(gap) for edge in edges if (gap := expr.slack(edge)) is not None]
    return all(x in edges or any(expr.holds_within(x, gap) for gap in slacks) for x in expr.conjuncts(mask))
