"""The rule for a reduction over a large window that slides with the output, such as a filter of many taps.

Nearby outputs read almost the same elements. So a thread takes n outputs along the sliding axis, and goes
through the window t taps at a time, which needs n + t - 1 reads and not n × t. Where that axis runs through
memory, a thread's outputs and its taps both lie `spacing` apart, so that neighbouring lanes read neighbours:

    Y[32 * a + lane] += X[32 * (a + b) + lane + phase] * h[32 * b + phase]
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from nautilus.auto.loops import arrange, cut, pick
from nautilus.auto.maps import element_bytes, keep_in_registers, reductions_in_registers, share_outputs
from nautilus.auto.rule import Group, Knobs, Rule, ceil_div, powers_of_two
from nautilus.auto.structure import size
from nautilus.ir.expr import Load
from nautilus.ir.index import Var
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.schedule import Schedule
from nautilus.schedule.formula import Formula

_MOST_TAPS = 16  # that are unrolled
_WIDEST_STEP = 4  # between outputs, or between taps; past it a thread's reads overlap too little
_MOST_KEPT = 128  # elements that a thread holds in registers: its outputs, and its part of the window
_LINE_BYTES = 128  # what L1 serves in a cycle


@dataclass(frozen=True)
class Slide:
    """A read has the subscript `stride * axis + dilation * tap`, and overlaps from one output to the next."""

    axis: Var
    tap: Var
    stride: int
    dilation: int

    @staticmethod
    def of(formula: Formula) -> Slide | None:
        """Across the direction of memory if it can be, and else along it."""
        found = []
        for at in (at for read in _linear_reads(formula) for at in read.indices):
            weights = {atom: abs(weight) for atom, weight in at.terms if isinstance(atom, Var)}
            axes, taps = ([x for x in own if x in weights] for own in (formula.axes, formula.reduce_axes))
            if len(axes) == len(taps) == 1:
                stride, dilation = weights[axes[0]], weights[taps[0]]
                if 2 * stride <= taps[0].extent and max(stride, dilation) <= _WIDEST_STEP:
                    found.append(Slide(axes[0], taps[0], stride, dilation))
        last = [axis for axis in formula.axes if axis.extent > 1][-1:]
        return max(found, key=lambda slide: (slide.axis not in last, slide.tap.extent), default=None)

    def reads(self, outputs: int, taps: int) -> int:
        return self.stride * (outputs - 1) + self.dilation * (taps - 1) + 1


def _linear_reads(formula: Formula) -> list[Load]:
    """Those that are the one read of their tensor, and whose subscripts are plain sums of axes."""
    sources = [read.source for read in formula.loads]
    alone = (read for read in formula.loads if sources.count(read.source) == 1)
    return [read for read in alone if all(isinstance(x, Var) for at in read.indices for x, _ in at.terms)]


class FilterRule(Rule):
    def __init__(self, group: Group, slide: Slide) -> None:
        super().__init__(group)
        (self.member,), self.slide = group.reductions, slide
        self.sliding = self.member.to_root[slide.axis]
        self.last = next(axis for axis in reversed(group.root.formula.axes) if axis.extent > 1)
        along_memory, warp, length = self.sliding is self.last, group.target.warp_size, slide.tap.extent
        spacings = powers_of_two(1, warp, length // 2) if along_memory else (1,)
        # As many taps as cut the window into a few steps that are alike.
        taps = {ceil_div(length, spacing * steps) for spacing in spacings for steps in (1, 2, 3, 4)}
        self.knobs = {
            "threads": powers_of_two(warp, 512),
            "rows": powers_of_two(1, 16, self.sliding.extent),
            "vector": powers_of_two(
                1, 1 if along_memory else CHUNK_BYTES // element_bytes(group), self.last.extent
            ),
            "spacing": spacings,
            "taps": tuple(sorted({min(count, _MOST_TAPS) for count in taps})),
        }

    def kept(self, knobs: Knobs) -> int:
        return int(self.slide.reads(knobs["rows"], knobs["taps"]) * knobs["vector"])

    def accepts(self, knobs: Knobs) -> bool:
        fits = (knobs["rows"] + knobs["taps"]) * knobs["vector"] + self.kept(knobs) <= _MOST_KEPT
        return bool(fits and (knobs["taps"] - 1) * knobs["spacing"] < self.slide.tap.extent)

    def features(self, knobs: Knobs) -> dict[str, float]:
        target, warp, item = self.target, self.target.warp_size, element_bytes(self.group)
        rows, vector, spacing, taps = (knobs[name] for name in ("rows", "vector", "spacing", "taps"))
        formula, length, kept = self.member.formula, self.slide.tap.extent, self.kept(knobs)
        padded = ceil_div(self.sliding.extent, rows * spacing) * rows * spacing / self.sliding.extent
        blocks = ceil_div(int(size(formula.axes) * padded), rows * vector * knobs["threads"])
        steps = size(formula.reduce_axes) // length * ceil_div(length, taps * spacing) * spacing

        # Cycles of an SM for one step of a warp. A read takes one for each line that its lanes span.
        apart = rows if self.sliding is self.last and spacing < warp else vector
        lines = ceil_div(warp * apart * item * self.slide.stride, _LINE_BYTES) + 0.5
        is_wide = all(len(read.indices[-1].terms) < 2 for read in formula.loads if read.indices)
        reading = kept / (vector if is_wide else 1) * lines + taps
        issuing = (rows * vector * taps + kept + taps + 10) * warp / target.float32_lanes
        cycles = max(reading, issuing) + 0.2 * min(reading, issuing)
        warps = ceil_div(blocks, target.sm_count) * knobs["threads"] / warp
        habit = 1 + 0.02 * abs(math.log2(knobs["threads"] / 128))
        guess = 2 + habit * steps * cycles * (warps + 8) / (target.clock_ghz * 1e3)
        return {"blocks": blocks, "elements": rows * vector, "kept": kept, "guess": guess}

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        root, (stage,) = schedule[self.group.root.name], reductions_in_registers(schedule, self.group)
        digits = {self.sliding: cut(root, self.sliding, "outer", rows=knobs["rows"], lane=knobs["spacing"])}
        if self.last is not self.sliding:
            digits[self.last] = cut(root, self.last, "outer", vector=knobs["vector"])
        stage.compute_at(root, share_outputs(root, digits, knobs["threads"]))

        others = [loop for loop in stage.reduce_axis if loop.axis is not self.slide.tap]
        taps = cut(stage, self.slide.tap, "step", unrolled=knobs["taps"], phase=knobs["spacing"])
        serial = [*others, *pick(taps, "step", "phase")]
        arrange(stage, [*serial, *pick(taps, "unrolled"), *stage.axis])
        for loop in pick(taps, "unrolled"):
            stage.unroll(loop)
        for read in _linear_reads(stage.formula):
            if self.slide.tap in read.vars:
                keep_in_registers(schedule.tensor(read.source), stage, stage, serial[-1])
