"""Cut operands into pieces: in a pre-pass, whose pieces the tiles then copy, or in the tiles themselves.

for block:                                      the pre-pass, which also pads and transposes
    A_pieces[piece, i, k] = ...
for block, k_tile:
    A_pieces_shared[piece, i, k] = A_pieces[piece, ...]
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from nautilus.auto.tactics.loops import as_stored
from nautilus.auto.tactics.operands import Tiles, cache_side, launch_copy, padded_copy, side_axes
from nautilus.graph.patterns.pieces import CutProduct, SideCut
from nautilus.graph.patterns.products import Side
from nautilus.ir.expr import Load
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.pieces import PIECE_TYPE, selection

LONGEST_STRETCH = 64  # terms; the tensor cores' own error then stays below that of FMAs
_LONG_SUM = 512  # terms; FMAs err less on a shorter one, which therefore gets stretches half as long

Padding = Mapping[Side, Mapping[Load, Sequence[int]]]  # the reads, each with the dimensions that go last


def stretch_for(terms: int) -> int:
    """The most that the tensor cores should add up by themselves, in a sum of so many terms."""
    return LONGEST_STRETCH // (1 if terms >= _LONG_SUM else 2)


def cut_sides(
    sums: Mapping[CutProduct, Stage],
    cuts: Mapping[Side, SideCut],
    padding: Padding,
    names: Mapping[object, str],
    weights: Collection[Side] = (),
) -> Tiles:
    """The tile of each side, in pieces where it needs them. `weights` stay in registers."""
    schedule = next(iter(sums.values())).schedule
    readers = {side: stage for product, stage in sums.items() for side in product.in_order}
    scopes = {side: "local" if side in weights else "shared" for side in readers}
    passes, tiles = _PrePasses(schedule), Tiles()

    stored = [(x, *own) for x in readers if cuts[x].way != "computed" for own in padding.get(x, {}).items()]
    for side, read, last in stored:
        alike = (readers[x] for x, other, own in stored if other.source is read.source and own == last)
        passes.pad(names[cuts[side].source or read.source], alike, last, cuts[side])
    for side, reader in readers.items():
        if cuts[side].way == "computed":
            values = passes.compute(reader, side)
            for last in padding.get(side, {}).values():
                passes.pad(values.name, [reader], last, cuts[side])
        tiles[side] = cache_side(reader, side, cuts[side].dtype, scopes[side])
    # Only now, since caching a side would take the other's pieces for factors to regroup.
    for side in (x for x in readers if cuts[x].way not in ("whole", "registers")):
        (values,) = tiles[side]
        tiles[side] = [schedule[schedule.cache_pieces(values, scopes[side], [readers[side]])]]
        if cuts[side].stand_in and (found := selection(values.written_out.term)):
            passes.takers.setdefault(schedule.tensor(found[1].source), []).extend(tiles[side])
        values.compute_inline()
    passes.launch()
    return tiles


class _PrePasses:
    """One launch for each operand, which computes, pads and cuts it."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.takers: dict[Tensor, list[Stage]] = {}  # the tiles that copy the pieces of each tensor
        self._copies: dict[Stage, tuple[Tensor, Sequence[int]]] = {}  # each with its source and what it moves
        self._computed: list[Stage] = []

    def compute(self, reader: Stage, side: Side) -> Stage:
        (values,) = self.schedule.cache_operands(reader, side_axes(reader, side), "global", dtype="float32")
        self._computed.append(self.schedule[values])
        return self._computed[-1]

    def pad(self, name: str, readers: Iterable[Stage], last: Sequence[int], cut: SideCut) -> None:
        dtype = PIECE_TYPE if cut.way in ("read", "computed") else None
        if copy := padded_copy(self.schedule, name, list(dict.fromkeys(readers)), last, dtype):
            self._copies[copy] = as_stored(self.schedule, name), last

    def launch(self) -> None:
        for source, tiles in self.takers.items():
            pieces = self.schedule[self.schedule.cache_pieces(source, "global", tiles)]
            if (padded := self.schedule.producer(source)) and padded in self._copies:
                padded.compute_inline()
                self._copies[pieces] = self._copies.pop(padded)
            else:
                self._copies[pieces] = source, ()
        for copy, (source, last) in self._copies.items():
            launch_copy(copy, source, last)
        for stage in self._computed:
            stage.compute_inline()
