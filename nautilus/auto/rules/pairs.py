"""The rule for a reduction over all pairs: every row takes its terms from the same elements.

a[i, c] += f(x[i], x[j]) * (x[j, c] - x[i, c])

for block, thread:
    x_local = ...                       of this thread's rows
    for j:                              all threads read the same address, which L1 serves once
        for i_rows, c:                  unrolled, so that f is computed once for all c
            a[i, c] += ...
"""

from __future__ import annotations

from dataclasses import dataclass

from nautilus.auto.group import Group
from nautilus.auto.rules.rows import finish_parts
from nautilus.auto.rules.rule import Knobs, Rule, ceil_div, powers_of_two
from nautilus.auto.tactics.loops import accumulator_of, arrange, cut, gather, pick
from nautilus.auto.tactics.split import take_parts
from nautilus.graph.patterns.structure import is_slow, size
from nautilus.ir.index import Var
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.loops import Loop
from nautilus.schedule.operands import has_computed_subscript

_LEAST_ROWS, _LEAST_TERMS = 128, 128
_MOST_COMPONENTS, _MOST_SUMS, _MOST_READS = 8, 32, 16  # of one thread


@dataclass(frozen=True)
class Pairs:
    row: Var  # what is read along the reduction ignores it
    components: tuple[Var, ...]  # short axes, which a thread takes whole

    @staticmethod
    def of(group: Group) -> Pairs | None:
        member, *others = group.reductions
        formula = member.formula
        if others or group.companions or size(formula.axes) != size(group.root.formula.axes):
            return None
        if formula.usual_share < 1 or formula.usual_terms < _LEAST_TERMS:
            return None
        walked = [x for x in formula.loads if not x.vars.isdisjoint(formula.reduce_axes)]
        shared = (axis for axis in member.to_root if all(axis not in read.vars for read in walked))
        row = max(shared, key=lambda axis: axis.extent, default=None)
        if not (row and walked) or row.extent < _LEAST_ROWS:
            return None
        short = tuple(x for x in member.to_root if x.most <= _MOST_COMPONENTS and not x.is_dynamic)
        return Pairs(row, short if size(short) <= _MOST_COMPONENTS else ())


class PairsRule(Rule):
    def __init__(self, group: Group, pairs: Pairs) -> None:
        super().__init__(group)
        self.pairs, (self.member,) = pairs, group.reductions
        formula = self.member.formula
        self.terms = formula.usual_terms
        self.batch = int(size(formula.axes)) // (int(pairs.row.extent) * size(pairs.components))
        may_split = group.may_reorder and group.options.allows("split")
        self.knobs = {
            "threads": powers_of_two(group.target.warp_size, 256, pairs.row.extent),
            "rows": powers_of_two(1, min(8, _MOST_SUMS // size(pairs.components))),
            "unroll": powers_of_two(1, 8),
            "parts": powers_of_two(1, 1024 if may_split else 1, max(self.terms // _LEAST_TERMS, 1)),
        }

    def span(self, knobs: Knobs) -> int:
        return int(ceil_div(self.terms, knobs["parts"] * knobs["unroll"]) * knobs["unroll"])

    def blocks(self, knobs: Knobs) -> int:
        tiles = ceil_div(self.pairs.row.extent, knobs["threads"] * knobs["rows"])
        return self.batch * tiles * ceil_div(self.terms, self.span(knobs))

    def accepts(self, knobs: Knobs) -> bool:
        copies: int = knobs["rows"] * knobs["unroll"]
        threads: int = self.blocks(knobs) * knobs["threads"] if knobs["parts"] > 1 else 0
        is_short = copies == 1 or copies * self.member.formula.nodes <= 2048
        return is_short and threads <= 8192 * self.target.sm_count

    def features(self, knobs: Knobs) -> dict[str, float]:
        target, blocks, formula = self.target, self.blocks(knobs), self.member.formula
        threads = ceil_div(blocks, target.sm_count) * knobs["threads"]  # of the busiest SM
        step = knobs["rows"] * formula.operations + 2 * len(formula.loads) + 4 / knobs["unroll"]
        cycles = max(threads, 512) * self.span(knobs) * step / target.float32_lanes * (1 + 128 / threads)
        merging = (knobs["parts"] > 1) * (2 + 8 * knobs["parts"] * int(size(formula.axes)) / 2e6)
        return {"blocks": blocks, "guess": 2 + cycles / (target.clock_ghz * 1e3) + merging}

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        root, total = schedule[self.group.root.name], schedule[self.member.name]
        own = [self.pairs.row, *self.pairs.components]
        if knobs["parts"] > 1:
            root = total = take_parts(total, gather(total, total.reduce_axis), self.span(knobs))
            finish_parts(schedule, self.group)
        row, *components = (root.leaf(x if root is total else self.member.to_root[x]) for x in own)
        total = accumulator_of(total, root)
        if not self.options.strict and is_slow(self.member.formula.term):
            root.approximate()
        batch = [loop for loop in root.axis if loop is not row and loop not in components]
        digits = cut(root, row, "block", rows=knobs["rows"], thread=knobs["threads"])
        inner = pick(digits, "rows") + components
        arrange(root, [*batch, digits["block"], digits["thread"], *inner])
        root.bind(gather(root, [*batch, digits["block"]], "block"), "blockIdx.x")
        root.bind(digits["thread"], "threadIdx.x")
        total.compute_at(root, digits["thread"])
        steps = cut(total, gather(total, total.reduce_axis), "step", unrolled=knobs["unroll"])
        arrange(total, [*steps.values(), *total.axis])
        for stage, loops in (root, inner), (total, [*pick(steps, "unrolled"), *total.axis]):
            for loop in loops:
                stage.unroll(loop)
        _keep_operands(total, (root, digits["thread"]), (total, steps["step"]))


def _keep_operands(total: Stage, rows: tuple[Stage, Loop], step: tuple[Stage, Loop]) -> None:
    """In registers they are zero past the tensor's edge, so a ragged block needs no test for each term."""
    formula = total.written_out
    if len(formula.loads) > _MOST_READS or any(map(has_computed_subscript, formula.loads)):
        return
    schedule = total.schedule
    for source in dict.fromkeys(schedule.tensor(read.source) for read in formula.loads):
        # The primitive counts the stage's own reads first, and then those of what is inlined into it.
        while reads := [x for x in (*total.formula.loads, *total.written_out.loads) if x.source is source]:
            copy = schedule[schedule.cache_read(source, "local", [total], access=0)]
            copy.compute_at(*(rows if reads[0].vars.isdisjoint(formula.reduce_axes) else step))
