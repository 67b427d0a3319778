"""Chooses small extents for a schedule's loops, so that each kind of loop that an axis has still turns.

    i = 32 blocks × 16 threads × 8 in registers       becomes       2 × 2 × 2
    k = 256 tiles × 16 steps                                        2 × 4

Of an axis's pieces with the same job, the innermost gets 2 and the others 1. An axis that is then still short
grows, its threads first. Factors and sizes follow as products of pieces.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from nautilus.schedule.loops import BLOCK_UNITS, THREAD_UNITS, Fuse, Loop, Split
from nautilus.schedule.placed import Placement
from nautilus.schedule.record import StageRecord
from nautilus.target.matrix_units import MATRIX_UNITS
from nautilus.watch.forest import Forest

MATRIX_SIDE, WARPGROUP_ROWS = 16, 64  # of the least tile that tensor cores take
_LONGEST_AXIS, _LONGEST_FUSED = 64, 32
_BOX_SIDES = 4, 8, 16, 32, 64
_SPARE_RUN = 4  # the last of a sum's fused axes, such as a convolution's channels
_SHARED_OUT, _FUSED, _HOSTING, _WALKED = "shared out", "fused", "hosting", "walked"


@dataclass(frozen=True)
class Scale:
    side: int  # of a tensor that fits the screen
    warp_size: int | None  # None lets sums go without their shuffles
    tall: frozenset[Loop]  # the loops that get a warpgroup's rows
    turns: int  # of a pipeline on tensor cores
    depth: int = MATRIX_SIDE  # of its tiles
    is_spare: bool = False  # on tensor cores, one block and short fused axes must do


class Extents:
    def __init__(self, forest: Forest, scale: Scale) -> None:
        self._forest, self.scale = forest, scale
        self._chosen: dict[Loop, int] = {}
        self.keeps_shuffles = False
        for launch in forest.launches:
            for placed in launch.stages:
                self._choose(placed.stage, on_tensor_cores(launch))
            if has_halo(launch):
                self._choose_box(launch)
            if scale.warp_size:
                self._keep_shuffles(launch, scale.warp_size)
            self._match_threads(launch)

    def __getitem__(self, loop: Loop) -> int:
        chosen = (self._chosen.get(piece, 1) for piece in self._forest.pieces(loop))
        return math.prod(chosen)

    def covers(self, loop: Loop) -> bool:
        """Whether it is in a launch, rather than inlined or rewritten."""
        return any(piece in self._chosen for piece in self._forest.pieces(loop))

    def of_leaf(self, leaf: Loop) -> int:
        return math.prod(self[piece] for piece in self._pieces_in(leaf))

    def _choose(self, stage: StageRecord, tensor_cores: bool) -> None:
        forest, side = self._forest, self.scale.side
        for root in stage.tree.roots:
            is_batch = not root.reduces and root not in stage.axis[-2:]
            self._choose_axis(root, 1 if tensor_cores else 2 if is_batch else side, tensor_cores)
        for fuse in stage.tree.relations:
            if isinstance(fuse, Fuse) and isinstance(forest.fate.get(fuse.fused), Split):
                self._choose_axis(fuse.fused, min(self._product(fuse.parts), _LONGEST_FUSED), tensor_cores)
                self._grow(list(reversed(fuse.parts)), self[fuse.fused])

    def _choose_axis(self, axis: Loop, side: int, tensor_cores: bool) -> None:
        forest, pieces = self._forest, self._forest.pieces(axis)
        turning = [piece for piece in reversed(pieces) if forest.full[piece] > 1]
        jobs = {self._job(piece): piece for piece in reversed(turning)}
        self._chosen |= dict.fromkeys(pieces, 1)
        for job, piece in jobs.items():
            least = self._least_on_tensor_cores(job, piece, pieces) if tensor_cores else 2
            self._chosen[piece] = min(least, forest.full[piece])
        if tensor_cores:
            return
        idle = [piece for piece in turning if piece not in jobs.values()]
        eager = [piece for job, piece in jobs.items() if job in (*THREAD_UNITS, _SHARED_OUT)]
        for piece in [*(p for p in turning if p.pipeline_stages > 1), *eager, *idle]:
            if self[axis] < side:
                self._double(piece)
        for piece in eager + turning:
            while self[axis] < side and self._double(piece):
                pass

    def _choose_box(self, launch: Placement) -> None:
        """One square box of pixels, which gives a warpgroup its rows. Each axis keeps its finest pieces."""
        forest, full = self._forest, self._forest.full
        product, tile = next((x.stage, x.region) for x in launch.stages if _multiplies(x.stage))
        last = product.tree.leaves[-1]
        columns = {x.name for x in product.axis if forest.leaf(forest.pieces(x)[-1]) is last}
        spanned = (
            x for n, x in enumerate(product.axis) if not tile or any(v.extent > 1 for v in tile.walks(n))
        )
        box = [full[x] for x in spanned if x.name not in columns]
        filling = (side for side in _BOX_SIDES if math.prod(min(n, side) for n in box) >= WARPGROUP_ROWS)
        side = next(filling, MATRIX_SIDE)
        for axis in (axis for x in launch.stages if x.stage.scope != "shared" for axis in x.stage.axis):
            room, pieces = min(MATRIX_SIDE if axis.name in columns else side, full[axis]), forest.pieces(axis)
            inside = [x for x in pieces if full[x] > 1 and self._job(x) not in (*BLOCK_UNITS, _FUSED)]
            self._chosen |= dict.fromkeys(pieces, 1)
            for piece in reversed(inside):
                self._chosen[piece] = room if piece is inside[0] else min(full[piece], room)
                room //= self._chosen[piece]

    def _least_on_tensor_cores(self, job: str, piece: Loop, pieces: list[Loop]) -> int:
        tall, is_spare = self.scale.tall, self.scale.is_spare
        if piece in tall:
            return WARPGROUP_ROWS
        if job == _HOSTING:
            return self.scale.turns if piece.pipeline_stages > 1 else 2
        if job in BLOCK_UNITS:
            is_cut = len(pieces) > 1 or piece in self._forest.fate.values()  # as the parts of a sum are
            return 2 if is_cut and tall.isdisjoint(pieces) and not is_spare else 1
        if job == _FUSED:
            fuse = self._forest.fate[piece]
            if piece.reduces and isinstance(fuse, Fuse) and piece is fuse.parts[-1]:
                return _SPARE_RUN if is_spare else self.scale.depth
            return 2 if is_spare and not piece.reduces else 3
        return 1 if piece is not pieces[-1] else self.scale.depth if piece.reduces else MATRIX_SIDE

    def _job(self, piece: Loop) -> str:
        if (leaf := self._forest.leaf(piece)) is None:
            return _FUSED
        if not leaf.is_walked:
            return str(leaf.unit)
        stage = self._forest.owner[leaf]
        if leaf.reduces and any(guest.scope == "shared" or guest.rolls for guest in stage.guests(leaf)):
            return _HOSTING
        leaves, team = stage.tree.leaves, stage.cooperation
        if team and leaf in leaves[leaves.index(team.first) if team.first else 0 :]:
            return _SHARED_OUT
        return _WALKED

    def _keep_shuffles(self, launch: Placement, warp: int) -> None:
        """Threads share a sum by shuffles only in a block of whole warps. Other loops make room for that."""
        forest, stages = self._forest, [placed.stage for placed in launch.stages]
        for stage in stages:
            bound = [leaf for leaf in stage.tree.leaves if leaf.unit in THREAD_UNITS]
            if any(leaf.reduces for leaf in bound) and not math.prod(forest.full[x] for x in bound) % warp:
                break
        else:
            return
        bound.sort(key=lambda leaf: not leaf.reduces)
        threads = [piece for leaf in bound for piece in reversed(self._pieces_in(leaf))]
        self._grow(threads, warp)
        self._halve_down(threads, warp)
        self._match_threads(launch, stage)
        for root in (root for stage in stages for root in stage.tree.roots):
            pieces = forest.pieces(root)
            self._halve_down([piece for piece in pieces if piece.unit in BLOCK_UNITS], 2)
            walked = [piece for piece in pieces if piece.is_walked]
            self._halve_down(walked, _LONGEST_AXIS * self._product(walked) // self[root])
        self.keeps_shuffles = True

    def _match_threads(self, launch: Placement, model: StageRecord | None = None) -> None:
        """Stages that bound as many threads still do."""
        stages = [*([model] if model else []), *(placed.stage for placed in reversed(launch.stages))]
        counts: dict[tuple[str | None, int], int] = {}
        for leaf in (leaf for stage in stages for leaf in stage.tree.leaves if leaf.unit in THREAD_UNITS):
            count = counts.setdefault((leaf.unit, self._forest.full[leaf]), self.of_leaf(leaf))
            if self._pieces_in(leaf) == [leaf]:
                self._chosen[leaf] = count

    def _pieces_in(self, leaf: Loop) -> list[Loop]:
        return [piece for piece in self._chosen if self._forest.leaf(piece) is leaf]

    def _product(self, loops: Iterable[Loop]) -> int:
        return math.prod(self[loop] for loop in loops)

    def _double(self, piece: Loop) -> bool:
        before = self[piece]
        self._chosen[piece] = min(2 * before, self._forest.full[piece])
        return self[piece] > before

    def _grow(self, pieces: list[Loop], total: int) -> None:
        """In turn, until their product is at least `total`."""
        growing = list(pieces)
        while growing and self._product(pieces) < total:
            if self._double(piece := growing.pop(0)):
                growing.append(piece)

    def _halve_down(self, pieces: list[Loop], total: int) -> None:
        while self._product(pieces) > max(total, 1):
            self._chosen[max(pieces, key=self.__getitem__)] //= 2


def has_halo(launch: Placement) -> bool:
    return on_tensor_cores(launch) and any(placed.stage.widths for placed in launch.stages)


def on_tensor_cores(launch: Placement) -> bool:
    return any(_multiplies(placed.stage) for placed in launch.stages)


def _multiplies(stage: StageRecord) -> bool:
    return bool(stage.cooperation and stage.cooperation.instruction in MATRIX_UNITS)
