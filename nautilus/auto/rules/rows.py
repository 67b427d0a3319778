"""The rule for reductions with no reuse, alone or in a chain over the same rows, such as a normalisation.

A row is one value of the axes that all the group's reductions keep. `lanes` threads share a row, and a block
takes several rows. Whichever of the two walks through memory gets threadIdx.x and the vector.

    total[i] += X[i, j];  Y[i, j] = X[i, j] / total[i]

    for block, row:
        X_local = ...                       if the row fits in the lanes' registers
        for j_step, j_lane, j_vector:
            total += X_local                then across the lanes
        for j_step, j_lane, j_vector:
            Y = X_local / total
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nautilus.auto.group import Group
from nautilus.auto.resources import element_bytes, streaming_guess
from nautilus.auto.rules.rule import Knobs, Rule, ceil_div, powers_of_two
from nautilus.auto.tactics.epilogue import store_companions
from nautilus.auto.tactics.functions import approximate_narrow
from nautilus.auto.tactics.loops import (
    align_row,
    arrange,
    as_stored,
    cut,
    exclusive_readers,
    gather,
    is_worth_aligning,
    pick,
)
from nautilus.auto.tactics.split import take_parts
from nautilus.errors import ScheduleError
from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.relations import are_side_by_side, own_axes
from nautilus.graph.patterns.structure import is_slow, largest_read, size
from nautilus.ir import expr
from nautilus.ir.access import Access, contiguous_axis
from nautilus.ir.expr import Load
from nautilus.ir.index import Var
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.ir.ragged import Stretch
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.loops import Loop

_MOST_KEPT = 64  # elements that a thread keeps in registers between the passes over a row
_OTHER_REGISTERS = 32


class RowRule(Rule):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.main = max(group.reductions, key=lambda member: member.formula.usual_terms)
        kept = set(self.main.to_root.values())
        self.rows = tuple(axis for axis in group.root.formula.axes if axis in kept or axis.extent == 1)
        self.length = max(
            x.formula.usual_terms if x.formula.combiner else int(size(self.columns(x))) for x in group.members
        )
        self.terms = self.main.formula.usual_terms  # which are all that a split shares out
        is_fixed = self.main.formula.usual_share == 1 and not any(
            axis.is_dynamic for x in group.members for axis in self.columns(x)
        )
        contiguous = contiguous_axis(read := largest_read(self.main.formula.term))
        self.across = self.main.to_root.get(contiguous) if contiguous else None  # a row axis, if contiguous
        self.reread = self.read_twice() if is_fixed else {}
        # Rows with bounds of their own from data cannot take their steps together, as one vector.
        is_uneven = any(
            stretch and not (stretch.start.vars | stretch.stop.vars).isdisjoint(x.own([self.across]))
            for x in (group.reductions if self.across else ())
            for stretch in (Stretch.of(axis, x.formula.where) for axis in x.formula.reduce_axes)
        )
        # Nor is a row aligned that starts where data says.
        stretches = (Stretch.of(axis, self.main.formula.where) for axis in self.main.formula.reduce_axes)
        is_uneven |= not self.across and any(stretch and stretch.starts for stretch in stretches)
        widest = 1 if is_uneven else CHUNK_BYTES // element_bytes(group)
        run = [contiguous] if contiguous and self.across else self.columns(self.main)
        along = (read and Access.of(read).widest_run(run)) or run[-1].extent
        self.aligned = max(width for width in powers_of_two(1, widest) if along % width == 0)
        self.source = group.names.get(read.source, read.source.name) if read else None
        may_align = read and self.aligned < widest and len(run) == 1 and is_worth_aligning(read, run[0])
        may_align = may_align and not self.across and all(len(self.columns(x)) < 2 for x in group.members)
        narrowest = min(
            self.aligned, max(widest // 4, 1)
        )  # less than a word a lane wastes half of each request
        can_split = (
            are_side_by_side(group.reductions, group.names)
            and group.may_reorder
            and self.main.formula.usual_share == 1
            and group.options.allows("split")
        )
        few_rows = size(self.rows) * (1 if self.across else 32) < group.target.sm_count * 2048
        most_parts = (8192 if self.reread else 1024) if can_split and few_rows else 1
        self.knobs = {
            "lanes": powers_of_two(1, 1024 if group.may_reorder else 1, self.length),
            "rows": powers_of_two(1, 256, size(self.rows)),
            "vector": powers_of_two(narrowest, widest if may_align else self.aligned),
            "unroll": powers_of_two(1, 16, self.length),
            "parts": powers_of_two(1, most_parts, max(self.terms // (64 if self.reread else 256), 1)),
        }

    def columns(self, member: Member) -> tuple[Var, ...]:
        formula = member.formula
        return formula.reduce_axes or tuple(axis for axis in formula.axes if axis not in self.rows)

    def read_twice(self) -> dict[str, list[str]]:
        """The tensors that several members read in the same way, which registers can hold between them."""
        readers: dict[Load, list[str]] = {}
        for member in self.group.members:
            main, own = self.columns(self.main), self.columns(member)
            alike = [axis.extent for axis in own] == [axis.extent for axis in main]
            common = {**member.to_root, **(dict(zip(own, main, strict=True)) if alike else {})}
            sources = Counter(load.source for load in member.formula.loads)
            for load in member.formula.loads:
                whole_row = own and alike and load.vars >= set(own)
                if whole_row and Access.of(load).is_dense_in(own) and sources[load.source] == 1:
                    read = expr.substitute(load, common)
                    assert isinstance(read, Load)
                    readers.setdefault(read, []).append(member.name)
        kept = {read: names for read, names in readers.items() if len(names) > 1}
        if (
            kept
            and are_side_by_side(self.group.reductions, self.group.names)
            and not self.columns(self.group.root)
        ):
            # A later sum's own reads would otherwise start only after the exchange that ends the first.
            whole = size(next(iter(kept)).vars)
            kept = {
                read: names for read, names in readers.items() if read in kept or size(read.vars) == whole
            }
        if len(kept) > 1:  # what the stages compute from one such read may take in the others
            kept = {read: names for read, names in kept.items() if not _wraps(read)}
        return {self.group.names[read.source]: names for read, names in kept.items()}

    @property
    def runs_backwards(self) -> bool:
        """A norm's sums then find in L2 what was written last, and leave there what is read first."""
        group = self.group
        swept = size(self.rows) * self.terms * element_bytes(group)
        are_sums = len(group.reductions) > 1 and not any(
            self.columns(x) for x in (group.root, *group.companions)
        )
        return bool(group.companions) and are_sums and swept >= group.target.l2_bytes // 4

    def aligns(self, knobs: Knobs) -> bool:
        return bool(knobs["vector"] > self.aligned)

    def steps(self, knobs: Knobs) -> int:
        length = self.terms if knobs["parts"] > 1 else self.length
        length += (knobs["vector"] - 1) * self.aligns(knobs)
        return ceil_div(length, knobs["parts"] * knobs["lanes"] * (1 if self.across else knobs["vector"]))

    def span(self, knobs: Knobs) -> int:
        """The columns of one part."""
        return int(self.steps(knobs) * knobs["lanes"] * (1 if self.across else knobs["vector"]))

    def keeps(self, knobs: Knobs) -> bool:
        room = self.target.register_budget(knobs["lanes"] * knobs["rows"]) - _OTHER_REGISTERS
        kept: int = self.steps(knobs) * knobs["vector"] * len(self.reread)
        return 0 < kept <= min(room, _MOST_KEPT)

    def accepts(self, knobs: Knobs) -> bool:
        threads, steps = knobs["lanes"] * knobs["rows"], self.steps(knobs)
        widest = int(self.knobs["lanes"][-1]) * int(self.knobs["rows"][-1])
        filled = (
            threads >= min(self.target.warp_size, widest) and threads <= self.target.max_threads_per_block
        )
        unrolled = knobs["unroll"] == 1 if self.keeps(knobs) else knobs["unroll"] <= steps
        if self.aligns(knobs) and knobs["rows"] * knobs["parts"] > 1:
            return False
        return bool(filled and unrolled and (knobs["parts"] == 1 or steps > 1))

    def features(self, knobs: Knobs) -> dict[str, float]:
        vector, item, steps = knobs["vector"], element_bytes(self.group), self.steps(knobs)
        parts = ceil_div(self.terms, self.span(knobs)) if knobs["parts"] > 1 else 1
        blocks = ceil_div(size(self.rows) * parts, knobs["rows"] * (vector if self.across else 1))
        threads, neighbours = knobs["lanes"] * knobs["rows"], knobs["rows" if self.across else "lanes"]
        at_once = steps if self.keeps(knobs) else knobs["unroll"]
        guess = streaming_guess(self.group, threads, blocks, at_once * vector * item, vector * item) - 2
        guess *= (
            steps / at_once * (1 + 16 / (neighbours * vector * item) + 0.2 / steps + at_once * vector / 800)
        )
        if self.reread and not self.keeps(knobs):  # the rows that are under way may stay in the caches
            under_way = min(blocks, self.target.sm_count * self.target.occupancy(threads).blocks_per_sm)
            held = under_way * threads * steps * vector * item * len(self.reread)
            guess *= 1.2 + held / (held + self.target.l2_bytes)
        if not self.aligns(knobs) and self.aligned * item < CHUNK_BYTES:
            guess *= (
                1 + min(steps, 1024) / 4096
            )  # warps drift apart, and each fetches the lines that they share
        return {
            "threads": threads,
            "blocks": blocks,
            "steps": steps,
            "guess": guess + 2 + 2 * (knobs["parts"] > 1),
        }

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        if knobs["parts"] == 1:
            self.spread(schedule, knobs)
            return
        span = self.span(knobs)
        partials = {member.name: self.partial_of(schedule, member, span) for member in self.group.reductions}
        rule = RowRule(_group_of_partials(schedule, self.group, list(partials.values())))
        last = [*partials.values()][-1]  # the knobs mean this direction, though the parts may suggest another
        rule.aligned = self.aligned
        rule.across = next((axis for axis, theirs in last.to_root.items() if theirs is self.across), None)
        if self.keeps(knobs):
            values = dict(zip(partials, (member.name for member in rule.group.reductions), strict=True))
            readers = {name: [values[x] for x in own if x in values] for name, own in self.reread.items()}
            rule.reread = {name: own for name, own in readers.items() if own}
        rule.spread(schedule, {**knobs, "parts": 1})
        store_companions(schedule, rule.group)
        finish_parts(schedule, self.group)

    def partial_of(self, schedule: Schedule, member: Member, span: int) -> Member:
        """The part is the one axis of it that the root lacks."""
        stage = schedule[member.name]
        partial = take_parts(
            stage, gather(stage, stage.reduce_axis), span, factor_axis=0 if self.across else -1
        )
        return Member(partial.name, partial.formula, member.to_root)

    def spread(self, schedule: Schedule, knobs: Knobs) -> None:
        root, vector = schedule[self.group.root.name], knobs["vector"]
        approximate_narrow(root, self.group)
        lane_unit, row_unit = (
            ("threadIdx.y", "threadIdx.x") if self.across else ("threadIdx.x", "threadIdx.y")
        )
        rows = [root.leaf(axis) for axis in self.rows if axis is not self.across]
        element = None
        if self.across:
            digits = cut(root, self.across, "outer", vector=vector)
            rows, element = [*rows, digits["outer"]], digits.get("vector")
        columns = [root.leaf(axis) for axis in self.columns(self.group.root)]
        arrange(root, [*rows, *columns, element])
        self.share_row(root, columns, knobs, lane_unit, element)
        if not rows:
            return
        digits = cut(root, gather(root, rows, "row"), "block", thread=knobs["rows"])
        block = root.reverse(digits["block"]) if self.runs_backwards else digits["block"]
        root.bind(block, "blockIdx.x")
        host = digits.get("thread", block)
        if "thread" in digits:
            root.bind(host, row_unit)
        for member in self.group.inside:
            stage = schedule[member.name]
            stage.compute_at(root, host)
            own = next(
                (stage.leaf(a) for a, theirs in member.to_root.items() if element and theirs is self.across),
                None,
            )
            arrange(stage, [*stage.reduce_axis, own])
            self.share_row(stage, stage.reduce_axis, knobs, lane_unit, own)
        for name, members in self.reread.items() if self.keeps(knobs) else ():
            readers = [schedule[x] for x in members]
            _kept(as_stored(schedule, name), readers, len(self.reread) == 1).compute_at(root, host)

    def share_row(
        self, stage: Stage, columns: Sequence[Loop], knobs: Knobs, unit: str, element: Loop | None
    ) -> None:
        if columns:
            if self.aligns(knobs):
                align_row(stage, columns[0], knobs["vector"], self.source)
            width, unroll = 1 if self.across else knobs["vector"], knobs["unroll"]
            digits = cut(
                stage, gather(stage, columns), "step", unrolled=unroll, lane=knobs["lanes"], vector=width
            )
            for loop in pick(digits, "lane"):
                stage.bind(loop, unit)
            for loop in pick(digits, "unrolled"):
                stage.unroll(loop)
            element = digits.get("vector", element)
        if element:
            stage.vectorize(element)


def _wraps(read: Load) -> bool:
    """Whether a row runs on through several dimensions, so that no box of the tensor holds just that row."""
    return any(x.operands for at in read.indices for x in at.atoms()) and not Access.of(read).is_plain


def _kept(source: Tensor, readers: list[Stage], is_alone: bool) -> Stage:
    """A stage that holds the row in registers; or a function of it, if sums would each compute that."""
    schedule = readers[0].schedule
    formulas = [reader.written_out for reader in readers]
    is_wrapped = any(_wraps(read) for x in formulas for read in x.loads if read.source is source)
    if is_wrapped or (is_alone and all(x.combiner == "add" and is_slow(x.term) for x in formulas)):
        with contextlib.suppress(ScheduleError):  # they may have nothing in common
            return schedule[schedule.cache_common(source, "local", readers)]
    direct = exclusive_readers(schedule, source, readers)
    is_shared = any(x.inlined and x not in direct for x in schedule.readers(source))
    return schedule[schedule.cache_read(source, "local", readers if is_shared else direct)]


def _group_of_partials(schedule: Schedule, whole: Group, partials: Sequence[Member]) -> Group:
    """One launch computes them side by side. Of several, the last is the root and stores the others."""
    last = partials[-1]
    as_last = {last.to_root.get(axis): axis for axis in last.formula.axes if axis.extent > 1}
    root = replace(last, to_root={axis: axis for axis in last.formula.axes})
    if len(partials) == 1:
        return replace(whole, root=root, inside=(), companions=())
    values, copies = [], []
    for member in partials:
        to_last = {axis: as_last[member.to_root.get(axis)] for axis in own_axes(member.formula)}
        value = schedule[schedule.cache_write(member.name, "global")]
        values.append(Member(value.name, member.formula, to_last))
        copy = replace(schedule[member.name].formula.at(to_last), axes=tuple(to_last.values()))
        copies.append(Member(member.name, copy, to_last))
    root = replace(root, formula=schedule[root.name].formula)
    return replace(whole, root=root, inside=tuple(values), companions=tuple(copies[:-1]))


def finish_parts(schedule: Schedule, group: Group) -> None:
    """Schedules what is left after `rfactor`, a short reduction over the parts, as the guess likes best."""
    formulas = schedule.expanded()

    def refreshed(member: Member) -> Member:
        return replace(member, formula=formulas[schedule[member.name]])

    options = group.options.without("split")
    rule = RowRule(
        replace(
            group, root=refreshed(group.root), inside=tuple(map(refreshed, group.inside)), options=options
        )
    )
    rule.apply(schedule, rule.best_guesses(1)[0])
