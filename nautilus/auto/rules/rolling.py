"""The rules for a chain of reductions in one pass (see `chains`): what they share, and the plainest.

for block:                                  some rows; perhaps a part of the axis, or a slice of the columns
    for j_tile:
        S = ...                             the scores of this tile
        top = max(top, S)                   what rolls; sums are repaired when it changes
        O += exp(S - top) * V               the host
    root = f(O, top)
"""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from dataclasses import dataclass

from nautilus.auto.group import Group
from nautilus.auto.resources import element_bytes, streaming_guess
from nautilus.auto.rules.rule import Choice, Knobs, Rule, ceil_div, powers_of_two
from nautilus.auto.tactics.epilogue import store_beside
from nautilus.auto.tactics.grid import Grid, bind_blocks
from nautilus.auto.tactics.loops import accumulator_of, align_row, as_stored, cut
from nautilus.auto.tactics.multiply import tile_terms
from nautilus.auto.tactics.split import Finisher, merge_by_rows, split_chain
from nautilus.errors import ScheduleError
from nautilus.graph.patterns.chains import Chain
from nautilus.graph.patterns.relations import may_join
from nautilus.graph.patterns.structure import SHORTEST_PART, largest_read, size
from nautilus.ir import expr
from nautilus.ir.access import Access
from nautilus.ir.index import Var
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.loops import Loop
from nautilus.schedule.repairs import needed_conditions

_MOST_MERGED_ROWS = 16  # for each SM


@dataclass
class Pass:
    """The launch, once its grid and the host's loop over tiles are in place."""

    grid: Grid
    stages: dict[str, Stage]  # that compute the scores and the reductions, by the member's name
    host: Stage
    tile: Loop  # of the host
    within: Loop


class ChainRule(Rule):
    def __init__(self, group: Group, chain: Chain, rows: Var | None, finish: Finisher) -> None:
        """A block takes several values of the axis `rows`, and one of each other kept axis."""
        super().__init__(group)
        self.chain, self.rows, self.finish = chain, rows, finish
        self.batch = tuple(axis for axis in chain.kept if axis is not rows)
        self.length, self.width = int(chain.axis.extent), size(chain.columns)
        conditions = needed_conditions(chain.host.formula)
        self.masks = [need for need in conditions if {rows, chain.axis} <= need.vars and not expr.loads(need)]

    def part_knobs(self, most_rows: int) -> dict[str, tuple[Choice, ...]]:
        few = (
            int(size(self.batch)) * ceil_div(size([self.rows] if self.rows else []), most_rows)
            < 2 * self.target.sm_count
        )
        may_split = few and self.chain.may_split and self.options.allows("split")
        return {"parts": powers_of_two(1, 1024 if may_split else 1, max(self.length // SHORTEST_PART, 1))}

    def blocks(self, knobs: Knobs) -> int:
        parts = ceil_div(self.length, self.tiles(knobs) * knobs["block_j"]) if knobs["parts"] > 1 else 1
        row_tiles = ceil_div(self.rows.extent, knobs["block_m"]) if self.rows else 1
        return int(size(self.batch) * row_tiles * ceil_div(self.width, self.padded_width(knobs)) * parts)

    def tiles(self, knobs: Knobs) -> int:
        return ceil_div(self.length, knobs["block_j"] * knobs["parts"])

    def parts_are_sensible(self, knobs: Knobs) -> bool:
        return bool(
            knobs["parts"] == 1 or (self.tiles(knobs) > 1 and self.blocks(knobs) <= 32 * self.target.sm_count)
        )

    @abstractmethod
    def fill(self, one: Pass, knobs: Knobs) -> None:
        """Schedules all that is inside the block."""

    def padded_width(self, knobs: Knobs) -> int:
        """The columns of a block."""
        return self.width

    def merges_by_rows(self, root: Stage) -> bool:
        """Few rows are merged in one launch, if nothing else reads their maximum or total."""
        chain, schedule = self.chain, root.schedule
        inside = {root, *(schedule[member.name] for member in chain.members)}
        rolled = [schedule[member.name] for member in chain.rolled]
        is_private = all(may_join(x) and inside.issuperset(schedule.computed_readers(x)) for x in rolled)
        is_few = 1 < size(chain.kept) <= _MOST_MERGED_ROWS * self.target.sm_count
        return bool(chain.repairs) and len(chain.sums) == 1 and is_private and is_few

    def block_order(self, root: Stage, batch: list[Loop], row_block: Loop, knobs: Knobs) -> list[Loop]:
        return [*batch, row_block]

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        chain, root = self.chain, schedule[self.group.root.name]
        stages = {member.name: schedule[member.name] for member in (*chain.reductions, *chain.stored)}
        to_root = next(member.to_root for member in self.group.members if member.name == chain.host.name)
        if knobs["parts"] > 1:
            span, by_rows = self.tiles(knobs) * knobs["block_j"], self.merges_by_rows(root)
            merging, stages = stages, split_chain(schedule, chain, span, knobs["block_j"])
            if by_rows:
                merge_by_rows(root, chain, to_root)
            else:
                self.finish(schedule, {*merging, root.name})
            root = stages[chain.host.name]
            to_root = {axis: axis for axis in root.formula.axes}
        results = [(member, stages[member.name]) for member in chain.members[:-1] if member.name in stages]
        host = accumulator_of(stages[chain.host.name], root)
        stages |= {x.name: accumulator_of(schedule[x.name], root) for x in chain.scores} | {
            chain.host.name: host
        }
        grid = self.make_grid(
            root,
            {own: root.find(theirs) for own, theirs in to_root.items() if own in host.formula.axes},
            knobs,
        )
        host.compute_at(root, grid.block)
        elements = sorted(host.axis, key=lambda loop: loop.axis in chain.columns)
        tile, within = tile_terms(host, host.reduce_axis[0], knobs["block_j"], elements)
        for member in chain.rolled:
            stage = stages[member.name]
            if stage.is_output or stage.tensor.dtype != stage.formula.term.dtype:
                inside = [x for x in schedule.computed_readers(stage) if x in (root, *stages.values())]
                stages[member.name] = schedule[schedule.cache_write(stage, "local", inside)]
            stages[member.name].roll(host, tile)
        for member, stage in sorted(results, key=lambda pair: bool(pair[1].formula.combiner)):
            store_beside(stage, root, grid.block, {a: to_root.get(b, b) for a, b in member.to_root.items()})
        one = Pass(grid, stages, host, tile, within)
        self.keep_shared_work(schedule, one)
        self.fill(one, knobs)

    def make_grid(self, root: Stage, loops: dict[Var, Loop], knobs: Knobs) -> Grid:
        inside = [loops[axis] for axis in (*([self.rows] if self.rows else []), *self.chain.columns)]
        blocks = [loop for loop in root.axis if loop not in inside]
        if self.rows:
            row_block, inside[0] = cut(root, inside[0], "block", tile=knobs["block_m"]).values()
            blocks = self.block_order(root, blocks, row_block, knobs)
        if self.padded_width(knobs) != self.width or not blocks:  # stages need a loop to be computed at
            whole, inside[-1] = cut(root, inside[-1], "whole", padded=self.padded_width(knobs)).values()
            blocks.append(whole)
        return bind_blocks(root, blocks, inside)

    def keep_shared_work(self, schedule: Schedule, one: Pass) -> None:
        """The scores, and whatever several of the reductions make of them alike, are computed once a tile."""
        scores = [one.stages[member.name] for member in self.chain.scores]
        for stage in scores:
            stage.set_scope("local")
            stage.compute_at(one.host, one.tile)
        source: Tensor
        if scores:
            source = max(scores, key=lambda stage: len(schedule.computed_readers(stage))).tensor
        elif read := largest_read(self.chain.rolled[0].formula.term):
            source = as_stored(schedule, self.group.names[read.source])
        else:
            return
        reductions = [one.stages[member.name] for member in self.chain.reductions]
        readers = [stage for stage in reductions if stage.formula.combiner == "add"]
        for others in ([], [stage for stage in reductions[:-1] if stage.formula.combiner != "add"]):
            if len(readers := [*others, *readers]) > 1:
                with contextlib.suppress(ScheduleError):  # they may have nothing in common
                    readers = [schedule[schedule.cache_common(source, "local", readers)]]
                    readers[0].compute_at(one.host, one.tile)


class StreamRule(ChainRule):
    """For a chain with no reuse: a block reads its row straight from global memory, a tile at a time."""

    def __init__(self, group: Group, chain: Chain, finish: Finisher) -> None:
        super().__init__(group, chain, None, finish)
        self.each = max(self.width, sum(member.formula.terms for member in chain.scores))
        self.knobs = {
            "threads": powers_of_two(group.target.warp_size, 1024),
            "block_j": powers_of_two(2, 32768, self.length),
            **self.part_knobs(1),
        }

    def accepts(self, knobs: Knobs) -> bool:
        share = knobs["block_j"] * self.each / knobs["threads"]
        smallest = knobs["threads"] == self.target.warp_size
        too_little = share < 4 and not (smallest and knobs["block_j"] == self.knobs["block_j"][-1])
        too_much = share > 64 and not (smallest and knobs["block_j"] == 2)
        return not (too_little or too_much) and self.parts_are_sensible(knobs)

    def features(self, knobs: Knobs) -> dict[str, float]:
        item, blocks = element_bytes(self.group), self.blocks(knobs)
        share = ceil_div(knobs["block_j"] * self.each, knobs["threads"])
        guess = (streaming_guess(self.group, knobs["threads"], blocks, share * item, 16) - 2) * self.tiles(
            knobs
        )
        guess *= 1 + 4 / share + 0.5 / self.tiles(knobs) + 0.3 * self.target.sm_count / blocks
        return {"blocks": blocks, "share": share, "guess": guess + 2 + 4 * (knobs["parts"] > 1)}

    def keep_shared_work(self, schedule: Schedule, one: Pass) -> None:
        """Rows of an odd length are aligned first, while the host still reads them itself."""
        chain, width = self.chain, CHUNK_BYTES // element_bytes(self.group)
        read = None if chain.scores or chain.columns else largest_read(chain.host.formula.term)
        if read and (Access.of(read).widest_run([chain.axis]) or 1) % width:
            align_row(one.host, one.host.reduce_axis[0], width, self.group.names[read.source])
        super().keep_shared_work(schedule, one)

    def fill(self, one: Pass, knobs: Knobs) -> None:
        one.host.cooperate(one.within, threads=knobs["threads"])
        one.grid.root.cooperate()
