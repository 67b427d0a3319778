"""The rule for a convolution with its channels first, on the tensor cores.

    for block:                                  a box of pixels, and some of the filters
        for k_tile:                             pipelined: some channels, at the innermost taps
            X_shared, W_shared = ...            the box with its halo, as it lies; and packed filters
            for k_window:
                X_window = X_shared[...]        what a thread's pixels need at several taps
                C_local += X_window @ W_shared
        P = max(C_local ...)                    poolings, and reductions over the filters or the pixels
        Y = f(P)

Each element of the image reaches shared memory once, and not once for each tap, and no pass turns it first.
"""

from __future__ import annotations

import itertools
import math
from functools import cache

from nautilus.auto.group import Group
from nautilus.auto.resources import MOST_REGISTERS, BlockNeeds
from nautilus.auto.rules.convolution_guess import Guess
from nautilus.auto.rules.pixel_tiles import (
    LANES_ALONG,
    Box,
    Terms,
    Tiling,
    column_box,
    pixel_box,
    pixel_digits,
    tiles_of,
)
from nautilus.auto.rules.rule import Knobs, Rule, ceil_div, powers_of_two
from nautilus.auto.tactics.epilogue import quicken
from nautilus.auto.tactics.grid import Grid, bind_blocks
from nautilus.auto.tactics.images import mask_image, order_terms, pack_filters, packed_already, store_in_rows
from nautilus.auto.tactics.loops import (
    Digit,
    accumulator_of,
    arrange,
    as_stored,
    cut,
    gather,
    in_digits,
    pick,
    write_out,
)
from nautilus.auto.tactics.multiply import instructions_for, load_ahead, may_use_tma
from nautilus.auto.tactics.split import Finisher
from nautilus.graph.patterns.convolutions import MOST_COLUMNS, Tail
from nautilus.graph.patterns.operand_types import Verdict, operand_type
from nautilus.graph.patterns.structure import Contraction, size
from nautilus.ir import dtypes
from nautilus.ir.access import Access
from nautilus.ir.expr import Load
from nautilus.ir.index import Var, index
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.schedule import Schedule, Stage
from nautilus.target.matrix_units import COLUMN_STEP, MATRIX_UNITS, WGMMA

_SPARE_REGISTERS, _WINDOW_REGISTERS = 30, 48
_LEAST_FILL = 0.7  # of the tiles' pixels; the others lie past the image's edges
_SHALLOW, _BUSY = 1024, 4096  # terms, and results an SM: a longer sum of fewer is better split among blocks
_THIN = 16  # times smaller than the image: such filters are packed in no time
_WIDEST_BAND = 8  # tiles of columns that run together, so that their filters stay in L2
_LONGEST_BOX, _LONGEST_TILE = 256, 36  # elements along an axis, and instructions along the sum


class ConvolutionRule(Rule):
    def __init__(self, group: Group, tail: Tail, finish: Finisher) -> None:
        super().__init__(group)
        self.tail, self.convolution, self.finish = tail, tail.convolution, finish
        convolution, image = self.convolution, self.convolution.image
        self.guess = Guess(group, tail)
        self.dtype, self.item = image.dtype, dtypes.size_of(image.dtype)
        self.tiling_of, self.pixel_box = cache(self._tiling_of), cache(lambda *sizes: pixel_box(tail, *sizes))
        innermost = sum(tap in image.indices[-1].vars for tap in convolution.sliding)
        columns, length = size(convolution.columns), size(convolution.pixels[0])
        is_aligned = index(Access.of(image).shape[-1]).alignment * self.item % CHUNK_BYTES == 0
        by_tma = may_use_tma(self.target, self.options) and is_aligned
        is_elementwise = tail.keeps_all_axes and not group.companions
        fewest = CHUNK_BYTES // self.item
        self.knobs = {
            "instruction": instructions_for(self.target, self.options),
            "warps": (4, 8),
            "steps": (1, 2, 4),
            "width": powers_of_two(8, 128, length) if convolution.pixels[1:] else (64, 128),
            "block_n": powers_of_two(8 if columns <= 8 else 16, MOST_COLUMNS, columns),
            "channels": powers_of_two(
                fewest, 64, max(convolution.channel.extent, 2 * fewest * (not convolution.sliding))
            ),
            "taps": tuple(range(innermost, len(convolution.sliding) + 1)),
            "panel": (64, 128),
            "stages": (1, 2, 3, 4, 6) if self.options.allows("pipelining") else (1,),
            "load": ("producer", "tma") if by_tma else ("threads",),
            "store": ("direct", "shared") if is_elementwise else ("direct",),
            "store_parts": (1, 2, 4, 8) if is_elementwise else (1,),
            "blocks_per_sm": (1, 2, 3, 4),
            "persistent": (False, True) if by_tma and self.options.allows("persistent") else (False,),
        }

    @property
    def is_worthwhile(self) -> bool:
        """Whether some tile fits the GPU, wastes little on edges, and leaves enough blocks for a long sum."""
        product, plainest = self.tail.members[0].formula, {name: own[0] for name, own in self.knobs.items()}
        plainest |= {"load": self.knobs["load"][-1]}
        names = "steps", "width", "block_n", "channels"
        for values in itertools.product(*(self.knobs[name] for name in names)):
            knobs = plainest | dict(zip(names, values, strict=True))
            if (tiling := self.tiling(knobs)) and self.accepts(knobs):
                pixels = tiles_of(self.tail, tiling.pixels) * tiling.m
                if size(self.convolution.rows) >= _LEAST_FILL * pixels:
                    return product.terms <= _SHALLOW or size(product.axes) >= _BUSY * self.target.sm_count
        return False

    def tiling(self, knobs: Knobs) -> Tiling | None:
        names = "instruction", "warps", "steps", "width", "block_n", "channels", "taps"
        return self.tiling_of(*(knobs[name] for name in names))

    def _tiling_of(
        self, instruction: str, warps: int, steps: int, width: int, block_n: int, channels: int, taps: int
    ) -> Tiling | None:
        tail, count = self.tail, 16 * warps * steps
        if width > count or steps * block_n > MOST_COLUMNS:
            return None
        pixels, columns = self.pixel_box(count, width), column_box(tail, block_n)
        terms = Terms(self.convolution, channels, self.convolution.sliding[-taps:] if taps else ())
        if not (pixels and columns) or terms.length > _LONGEST_TILE * terms.depth:
            return None
        if not terms.taps and channels < terms.depth:
            return None
        rows, own = pixel_digits(tail, pixels, MATRIX_UNITS[instruction], steps)
        blocks = tiles_of(tail, dict.fromkeys(tail.members[0].formula.axes, 1) | pixels | columns)
        return Tiling(
            pixels, columns, rows, terms, terms.halo(pixels), *terms.window(own, _WINDOW_REGISTERS), blocks
        )

    def staged(self, tiling: Tiling, parts: int) -> tuple[Var, int] | None:
        """The result passes through shared memory so much of this axis at a time, if lanes allow that."""
        axis = max(tiling.columns, key=lambda x: x.extent)
        lanes = COLUMN_STEP if axis is [*tiling.columns][-1] else LANES_ALONG
        return None if tiling.columns[axis] % (parts * lanes) else (axis, tiling.columns[axis] // parts)

    def needs(self, knobs: Knobs, tiling: Tiling) -> BlockNeeds:
        quads = knobs["steps"] * tiling.at_once(knobs["steps"])
        fragments = 4 * quads if knobs["instruction"] == WGMMA.name else 4 * knobs["steps"] + tiling.n // 4
        registers = knobs["steps"] * tiling.n // 2 + tiling.window_registers + fragments + _SPARE_REGISTERS
        shared = knobs["stages"] * tiling.stage_bytes(knobs["panel"]) + 2048
        if knobs["store"] == "shared":
            rows = tiling.m * tiling.n // knobs["store_parts"] // knobs["width"]
            shared += 4 * rows * (knobs["width"] + LANES_ALONG)
        if self.tail.held or self.tail.parted:
            shared += 4 * knobs["warps"] * tiling.n
        return BlockNeeds(32 * knobs["warps"], registers, shared, knobs["load"] == "producer")

    def accepts(self, knobs: Knobs) -> bool:
        if not (tiling := self.tiling(knobs)) or max(tiling.halo) > _LONGEST_BOX:
            return False
        use, turns = self.needs(knobs, tiling), tiling.terms.count
        runs_ahead = knobs["load"] == "producer" and knobs["persistent"]
        return bool(
            use.registers <= MOST_REGISTERS
            and use.resident(self.target) >= knobs["blocks_per_sm"]
            and (
                knobs["store_parts"] == 1
                or (knobs["store"] == "shared" and self.staged(tiling, knobs["store_parts"]))
            )
            and (knobs["stages"] > 1 or knobs["load"] != "producer")
            and (knobs["stages"] <= turns or runs_ahead)
            and (knobs["load"] != "threads" or math.prod(tiling.halo) <= 64 * use.threads)
            and (
                not knobs["persistent"]
                or (runs_ahead and tiling.blocks > self.target.sm_count * knobs["blocks_per_sm"])
            )
        )

    def features(self, knobs: Knobs) -> dict[str, float]:
        target, tiling = self.target, self.tiling(knobs)
        assert tiling
        use, rounds = self.needs(knobs, tiling), ceil_div(tiling.blocks, target.sm_count)
        return {
            "threads": use.threads,
            "registers": use.registers,
            "shared": use.shared_bytes,
            "balance": tiling.blocks / (rounds * target.sm_count),
            "guess": self.guess.time_us(knobs, tiling),
        }

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        tiling, followers = self.tiling(knobs), self.tail.members[1:]
        assert tiling
        grid = self.tile_root(schedule, tiling.pixels | tiling.columns)
        root, last = grid.root, self.group.root.name
        stages = [*(schedule[member.name] for member in self.tail.members[:-1]), root]
        total, *others = (accumulator_of(x, root) if x.formula.combiner else x for x in stages)
        self.multiply(total, grid, knobs, tiling)
        for stage in (x for x in others if x is not root):
            stage.compute_at(root, grid.block)
        if knobs["store"] == "shared" and (staged := self.staged(tiling, knobs["store_parts"])):
            store_in_rows(total, grid, self.tail, *staged, 32 * knobs["warps"])
        else:
            root.cooperate(grid.inner[0] if grid.inner else None)
        quicken(root, followers)
        if knobs["blocks_per_sm"] > 1:
            root.min_blocks(knobs["blocks_per_sm"])
        if knobs["persistent"]:
            root.persist(self.target.sm_count * knobs["blocks_per_sm"])
        if self.tail.parted:
            self.finish(schedule, {last})

    def tile_root(self, schedule: Schedule, box: Box) -> Grid:
        """Blocks that read the same pixels run together. A reduction across tiles gets a part from each."""
        last = self.tail.members[-1]
        root, spans = schedule[last.name], {own: box.get(theirs, 1) for own, theirs in last.to_root.items()}
        if self.tail.parted:
            write_out(root, self.tail.members[-2].name)
            across = (own for own in last.formula.reduce_axes if last.to_root.get(own) in self.tail.parted)
            parts = [cut(root, axis, "part", rest=spans[axis])["part"] for axis in across]
            root = schedule[schedule.rfactor(root, gather(root, parts, "part"))]
        loops = {x: cut(root, x, "block", tile=spans.get(x, 1)) for x in root.formula.axes}
        later = set(self.convolution.columns)
        blocks = sorted(loops, key=lambda axis: last.to_root.get(axis) in later)
        inner = [loop for digits in loops.values() for loop in pick(digits, "tile")]
        *outer, finest = (loops[axis]["block"] for axis in blocks)
        count = ceil_div(blocks[-1].extent, spans.get(blocks[-1], 1))
        band = max(x for x in range(1, _WIDEST_BAND + 1) if count % x == 0)
        if last.to_root.get(blocks[-1]) in later and _WIDEST_BAND // 2 <= band < count:
            bands, finest = cut(root, finest, "band", within=band).values()
            outer.insert(0, bands)
        return bind_blocks(root, [*outer, finest], inner)

    def multiply(self, stage: Stage, grid: Grid, knobs: Knobs, tiling: Tiling) -> None:
        convolution, terms = self.convolution, tiling.terms
        order = [Digit(x, 1, n) for x, n in tiling.columns.items() if n > 1]
        mask_image(stage, convolution, self.dtype)
        image = self.shared_tile(stage, convolution.image)
        order_terms(stage, terms.order, terms.depth)
        if read := packed_already(convolution):
            filters = self.shared_tile(stage, read)
        else:
            filters = pack_filters(stage, convolution, order, tiling.row(knobs["panel"]), self.dtype)
        stage.compute_at(grid.root, grid.block)
        tile, within = stage.reduce_axis
        steps = (
            cut(stage, within, "window", inner=tiling.window)
            if tiling.window < terms.length
            else {"inner": within}
        )
        outside, digits = in_digits(stage, stage.formula.axes, [*tiling.rows, *order])
        arrange(stage, [*outside, tile, *steps.values(), *digits])
        gather(stage, digits[: len(tiling.rows)], "pixel")
        gather(stage, digits[len(tiling.rows) :], "column")
        for loop in pick(steps, "window"):
            stage.unroll(loop)
        for number, (axis, extent) in enumerate(zip(image.axis, tiling.halo, strict=True)):
            if axis is image.axis[-1]:
                image.widen(axis, extent, CHUNK_BYTES // self.item)
            elif extent > 1 and convolution.channel not in convolution.image.indices[number].vars:
                image.widen(axis, extent)
        filters.swizzle(knobs["panel"])
        for operand in image, filters:
            operand.compute_at(stage, tile)
        if tiling.row(knobs["panel"]) > terms.length:
            filters.widen(filters.axis[-1], tiling.row(knobs["panel"]))
        for operand in (image, filters) if knobs["load"] != "threads" else ():
            operand.bulk_copy()
        tf32 = {"tf32": True} if self.item == 4 else {}
        stage.tensorize(steps["inner"], knobs["instruction"], [knobs["warps"], 1], **tf32)
        load_ahead(stage, tile, knobs)

    def shared_tile(self, stage: Stage, read: Load) -> Stage:
        source = as_stored(stage.schedule, self.group.names[read.source])
        return stage.schedule[stage.schedule.cache_read(source, "shared", [stage])]


def convolution_rule(group: Group, finish: Finisher) -> ConvolutionRule | None:
    """None if the group is no convolution, or if another rule suits it better."""
    target, options = group.target, group.options
    tail = Tail.of((*group.inside, group.root), group.names)
    if not (tail and instructions_for(target, options) and options.allows("halos")):
        return None
    convolution, dtype = tail.convolution, tail.convolution.image.dtype
    if dtype not in (*dtypes.HALVES, *["float32"] * options.tf32):
        return None
    product = tail.members[0]
    sides = Contraction.between(product.formula, convolution.rows, convolution.columns)
    if operand_type(product, sides, group.safety, options.tf32) != Verdict(dtype):
        return None
    if not convolution.sliding:  # other rules take a matrix as it lies, unless wgmma cannot read it across
        is_thin = _THIN * size(convolution.filters.vars) <= size(convolution.image.vars)
        if (
            dtype != "float32"
            or not may_use_tma(target, options)
            or not (is_thin or packed_already(convolution))
        ):
            return None
    rule = ConvolutionRule(group, tail, finish)
    return rule if rule.is_worthwhile else None
