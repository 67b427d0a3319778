"""The rule for a recurrence, with the stage that follows it element for element.

A row is one chain. `lanes` threads share its axis, `steps` each at a time. A block takes several rows.
With few rows, blocks share the axis too, in `parts`.

    for block, row:
        for t_tile, t_lane:
            x_local = ...                   this thread's operands, in wide accesses
            h = its steps                   after a scan across the lanes, if there are several
            y = g(h)
"""

import math
from collections import Counter
from collections.abc import Mapping

from nautilus.auto.group import Group
from nautilus.auto.resources import element_bytes, streaming_guess
from nautilus.auto.rules.maps import keep_in_registers
from nautilus.auto.rules.rule import Knobs, Rule, ceil_div, powers_of_two
from nautilus.auto.tactics.loops import arrange, cut, gather, pick
from nautilus.auto.tactics.split import Finisher
from nautilus.graph.patterns.structure import largest_read, size
from nautilus.ir import dtypes
from nautilus.ir.access import Access, contiguous_axis
from nautilus.ir.index import Var
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.formula import Formula
from nautilus.schedule.loops import THREAD_UNITS, Loop

_LEAST_PART = 256  # steps
_MOST_KEPT = 32  # elements of one operand, for a thread


class ScanRule(Rule):
    def __init__(self, group: Group, finish: Finisher) -> None:
        super().__init__(group)
        self.finish, self.scan = finish, next(x for x in group.members if x.formula.carried)
        formula = self.scan.formula
        position = formula.carried[0].at
        (own,) = position.vars
        self.axis = self.scan.to_root[own]
        self.span = None if position.atom is own else position.hi + 1  # where split_scan has cut it
        self.length = self.span or int(own.extent)
        self.rows = [axis for axis in group.root.formula.axes if axis is not self.axis]
        contiguous = contiguous_axis(largest_read(formula.term)) or formula.axes[-1]
        self.across = None if contiguous is own else self.scan.to_root.get(contiguous)
        is_exact = formula.term.dtype not in dtypes.FLOATS
        is_parallel = group.safety.may_scan_in_parallel(formula) and (is_exact or not group.options.strict)
        may_split = is_parallel and not self.span and group.options.allows("split")
        widest = CHUNK_BYTES // element_bytes(group)
        runs = (Access.of(x).widest_run([own]) for x in formula.loads if own in x.vars and not self.across)
        self.aligned = math.gcd(widest, *(run or 0 for run in runs))  # steps that one access can take
        self.chains = int(size(self.rows)) * ceil_div(own.extent, self.length)
        self.knobs = {
            "lanes": powers_of_two(1, 1024 if is_parallel else 1, self.length),
            "rows": powers_of_two(1, 256, self.chains),
            "vector": tuple(
                n for n in powers_of_two(1, widest) if n == 1 or (self.across and self.across.extent % n == 0)
            ),
            "steps": powers_of_two(1, 16, self.length),
            "parts": powers_of_two(1, 4096 if may_split else 1, max(self.length // _LEAST_PART, 1)),
        }

    def span_of(self, knobs: Knobs) -> int | None:
        return (
            1 << (ceil_div(self.length, knobs["parts"]) - 1).bit_length() if knobs["parts"] > 1 else self.span
        )

    def accepts(self, knobs: Knobs) -> bool:
        threads, tile = knobs["lanes"] * knobs["rows"], knobs["lanes"] * knobs["steps"]
        widest = int(self.knobs["lanes"][-1]) * int(self.knobs["rows"][-1])
        is_filled = min(self.target.warp_size, widest) <= threads <= self.target.max_threads_per_block
        return bool(
            is_filled
            and knobs["steps"] * knobs["vector"] <= _MOST_KEPT
            and (self.span_of(knobs) or 0) % tile == 0
        )

    def features(self, knobs: Knobs) -> dict[str, float]:
        lanes, steps, vector, item = (
            knobs["lanes"],
            knobs["steps"],
            knobs["vector"],
            element_bytes(self.group),
        )
        span = self.span_of(knobs) or self.length
        threads, tiles = lanes * knobs["rows"], ceil_div(span, lanes * steps)
        blocks = ceil_div(self.chains // vector * ceil_div(self.length, span), knobs["rows"])
        width = (vector if self.across else min(steps, self.aligned)) * item
        run = (
            knobs["rows"] * vector if self.across else lanes * steps
        ) * item  # bytes in a row that a block reads
        # The next tile's reads are under way while this one's results are stored.
        guess = (
            (streaming_guess(self.group, threads, blocks, 2 * steps * vector * item, width) - 2) * tiles / 2
        )
        guess *= 1 + 16 / run + (0.1 + 0.1 * math.log2(lanes) / steps) * (lanes > 1) + steps * vector / 400
        guess *= 1 if self.across else 1 + (steps * item / width - 1) / 3
        guess = 1.6 * guess + 8 if knobs["parts"] > 1 else guess
        return {"threads": threads, "blocks": blocks, "tiles": tiles, "guess": guess + 2}

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        root, scan, span = schedule[self.group.root.name], schedule[self.scan.name], self.span_of(knobs)
        before = {stage.name for stage in schedule.stages} if knobs["parts"] > 1 else None
        if before and span:
            schedule.split_scan(scan, span, reduce=True)
            self.finish(schedule, [stage.name for stage in schedule.stages if stage.name not in before])
        scan = schedule[schedule.cache_write(root, "local")] if scan is root else scan
        (read,) = (load for load in root.written_out.loads if load.source is scan.tensor)
        is_backward = any(dict(at.terms).get(self.axis, 0) < 0 for at in read.indices)
        along = root.reverse(self.axis) if is_backward else root.leaf(self.axis)
        rows = [root.leaf(axis) for axis in self.rows if axis is not self.across]
        if span:
            part, along = cut(root, along, "part", rest=span).values()
            rows.insert(0, part)
        across = cut(root, self.across, "outer", vector=knobs["vector"]) if self.across else {}
        digits = cut(root, along, "tile", lane=knobs["lanes"], step=knobs["steps"])
        rows += pick(across, "outer")
        arrange(root, [*rows, *digits.values(), across.get("vector")])
        self.bind(root, rows, digits, knobs["rows"])
        for loop in pick(digits, "step"):
            (root.unroll if self.across else root.vectorize)(loop)
        for loop in pick(across, "vector"):
            root.vectorize(loop)
        scan.compute_at(root, host := digits.get("lane", digits["tile"]))
        for source in _streamed(scan.written_out) if knobs["steps"] * knobs["vector"] > 1 else ():
            keep_in_registers(source, scan, root, host)

    def bind(self, root: Stage, rows: list[Loop], digits: Mapping[str, Loop], together: int) -> None:
        """Whichever of the lanes and the rows walks through memory gets threadIdx.x."""
        spread = cut(root, gather(root, rows, "row"), "block", thread=together) if rows else {}
        for loop in pick(spread, "block"):
            root.bind(loop, "blockIdx.x")
        threads = pick(digits, "lane") + pick(spread, "thread")
        for loop, unit in zip(threads[:: -1 if self.across else 1], THREAD_UNITS, strict=False):
            root.bind(loop, unit)


def _streamed(formula: Formula) -> list[Tensor]:
    """The tensors of which each step reads one element of its own."""
    reads = Counter(load.source for load in formula.loads)
    return [
        load.source
        for load in formula.loads
        if isinstance(load.source, Tensor)
        and reads[load.source] == 1
        and load.vars >= formula.carried[0].vars
        if all(
            len(at.vars) <= 1 and all(isinstance(x, Var) or not x.vars for x, _ in at.terms)
            for at in load.indices
        )
    ]
