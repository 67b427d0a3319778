"""The shapes within a convolution's block: its box of pixels and columns, and the image that those read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from nautilus.auto.rules.rule import ceil_div
from nautilus.auto.tactics.loops import Digit
from nautilus.graph.patterns.convolutions import Convolution, Tail
from nautilus.graph.patterns.structure import size
from nautilus.ir import dtypes
from nautilus.ir.index import Var
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.lower.tile.fragments import MOST_FRAGMENTS
from nautilus.target.matrix_units import COLUMN_STEP, DEPTH_BYTES, MatrixUnit

Box = dict[Var, int]  # how much of each axis; 1 of those that it lacks
LANES_ALONG = 4  # of a warp, that lie side by side along the sum, and along the columns of the result
_HALO_COST, _PART_COST = 0.2, 1.0  # of an element loaded, and of a partial result stored, in pixels


def pixel_box(tail: Tail, pixels: int, width: int) -> Box | None:
    """So many `pixels`, in rows of `width`: the box that wastes the least on edges and on its halo."""
    dimensions, boxes = tail.convolution.pixels, []
    for powers in itertools.product(range((pixels // width).bit_length()), repeat=len(dimensions) - 1):
        if width << sum(powers) == pixels:
            spans = map(_spanning, dimensions, (width, *(1 << power for power in powers)))
            boxes.append({axis: extent for span in spans for axis, extent in span.items()})
    whole = {tap: tap.extent for tap in tail.convolution.taps}

    def cost(box: Box) -> float:
        loaded = math.prod(reach(tail.convolution, box | whole))
        parts = pixels / math.prod(box.get(x, 1) for x in tail.parted | tail.held) if tail.parted else 0
        return tiles_of(tail, box) * (pixels + _HALO_COST * loaded + _PART_COST * parts)

    holding = (box for box in boxes if all(box[x] == x.extent for x in tail.held if x in box))
    return min(holding, key=cost, default=None)


def _spanning(axes: Sequence[Var], span: int) -> Box:
    box = {}
    for axis in axes[:-1]:
        box[axis] = min(span, 1 << (int(axis.extent) - 1).bit_length())
        span //= box[axis]
    return {**box, axes[-1]: span}


def column_box(tail: Tail, most: int) -> Box | None:
    """Up to `most` columns, in the order of the product's. Axes that are held come whole, and then phases.

    Lanes differ in the longest axis alone, so that a thread has all phases of its pixels.
    """
    columns = tail.convolution.columns
    longest = max(columns, key=lambda axis: axis.extent)
    pair = [axis for axis in columns[-1:] if axis is not longest and axis.extent == 2]
    step, others = COLUMN_STEP // size(pair), [axis for axis in columns if axis not in (longest, *pair)]
    box = {**dict.fromkeys(others, 1), longest: step, **dict.fromkeys(pair, 2)}
    box |= {axis: axis.extent for axis in columns if axis in tail.held}
    for axis in (*reversed(others), longest):
        unit = box[axis]
        if axis not in tail.held and (room := most // math.prod(box.values())) > 1:
            units = ceil_div(axis.extent, unit)
            box[axis] = ceil_div(units, ceil_div(units, room)) * unit
    return box if math.prod(box.values()) <= most else None


def tiles_of(tail: Tail, box: Mapping[Var, int]) -> int:
    """Along the axes of the box. The last member may need less of them than the product has."""
    needed = {theirs: own.extent for x in tail.members for own, theirs in x.to_root.items()}
    return math.prod(ceil_div(needed.get(axis, 1), extent) for axis, extent in box.items())


def reach(convolution: Convolution, box: Mapping[Var, int]) -> list[int]:
    """How far the axes of the box move each of the image's subscripts."""
    return [
        1 + sum(abs(weight) * (box.get(atom, 1) - 1) for atom, weight in at.terms if isinstance(atom, Var))
        for at in convolution.image.indices
    ]


def pixel_digits(tail: Tail, box: Box, unit: MatrixUnit, steps: int) -> tuple[list[Digit], Box]:
    """The order of pixels in the rows of the product, and the box of those that one thread holds.

    A thread holds pairs along memory, and `steps` of those below one another. So its windows overlap, its
    stores are wide, and it can pool by itself.
    """
    along = tail.convolution.pixels[0]
    reduced = tail.held or tail.parted.difference(along)
    bits = [(x, bit) for x in tail.convolution.rows for bit in range(box[x].bit_length() - 1)]
    pair, lanes, rest = bits[:1], bits[1:4], bits[4:]
    own = sorted(rest, key=lambda bit: (bit[0] not in reduced, bit[0] in along))[: steps.bit_length() - 1]
    warps, together = [bit for bit in rest if bit not in own], unit.warps.bit_length() - 1
    digits: list[Digit] = []
    for axis, bit in (*lanes, *pair, *warps[:together], *own, *warps[together:]):
        if digits and digits[0].axis is axis and digits[0].stride * digits[0].extent == 1 << bit:
            digits[0] = digits[0]._replace(extent=2 * digits[0].extent)
        else:
            digits.insert(0, Digit(axis, 1 << bit, 2))
    return digits, {axis: 2 ** sum(x is axis for x, _ in pair + own) for axis in box}


@dataclass(frozen=True)
class Terms:
    """One tile of the sum: some channels at each of the innermost taps."""

    convolution: Convolution
    channels: int
    taps: tuple[Var, ...]

    @property
    def item(self) -> int:
        return dtypes.size_of(self.convolution.image.dtype)

    @property
    def depth(self) -> int:
        """Of one instruction."""
        return DEPTH_BYTES // self.item

    @cached_property
    def length(self) -> int:
        """With the zeros that fill its last instruction."""
        return ceil_div(self.channels * size(self.taps), self.depth) * self.depth

    @cached_property
    def count(self) -> int:
        outer = size(tap for tap in self.convolution.taps if tap not in self.taps)
        return ceil_div(self.convolution.channel.extent, self.channels) * outer

    @cached_property
    def order(self) -> list[Digit]:
        """Lanes take neighbouring channels, so all else about a thread's reads is known as it is compiled."""
        channel, run = self.convolution.channel, self.depth // (2 * LANES_ALONG)
        taps = [Digit(tap, 1, tap.extent) for tap in self.taps]
        if self.length > self.channels * size(self.taps) and len(taps) > 2:
            taps.insert(0, taps.pop(-2))  # the zeros count on in the first, and a further row costs the least
        digits = (
            Digit(channel, self.depth, self.channels // self.depth),
            *taps,
            Digit(channel, LANES_ALONG * run, min(self.channels // (LANES_ALONG * run), 2)),
            Digit(channel, 1, LANES_ALONG),
            Digit(channel, LANES_ALONG, run),
        )
        return [digit for digit in digits if digit.extent > 1]

    def box(self, first: int = 0) -> Box:
        """Of the digits of its order from `first` on."""
        box: Box = {}
        for axis, _, extent in self.order[first:]:
            box[axis] = box.get(axis, 1) * extent
        if not first and self.length > self.channels * size(self.taps):
            box[self.order[0].axis] += 1
        return box

    def window(self, own: Box, most: int) -> tuple[int, int]:
        """The terms that a thread takes from one window, and its registers: up to `most`, if it can be."""
        rows, length = self.convolution.image.indices[-1], self.length
        for first, digit in enumerate(self.order):
            *outer, last = reach(self.convolution, box := own | self.box(first))
            shared = math.prod(outer) // LANES_ALONG
            dense = math.prod(n for axis, n in box.items() if axis not in rows.vars) // LANES_ALONG
            registers = min(shared, dense) * (last + 1) // 2 * 2 * self.item // 4
            rest = math.prod(x.extent for x in self.order[first + 1 :])
            if registers <= most or rest % self.depth or digit.axis in rows.vars:
                break
            length = rest
        return length, registers

    def halo(self, pixels: Box) -> list[int]:
        """The extents of the image's tile: in whole chunks, and with its channels in different banks."""
        image, chunk = self.convolution.image, CHUNK_BYTES // self.item
        *outer, width = reach(self.convolution, pixels | self.box())
        extents = [*outer, ceil_div(image.indices[-1].lo % chunk + width, chunk)]
        first = 1 + next(n for n, at in enumerate(image.indices) if self.convolution.channel in at.vars)
        planes = itertools.product(*(range(n, n + 4) if n > 1 else [n] for n in extents[first:]))
        *rows, chunks = min(planes, key=lambda x: (math.prod(x) % 4 != 2, math.prod(x)))
        return [*outer[:first], *rows, chunks * chunk]


@dataclass(frozen=True)
class Tiling:
    """What follows from the knobs that say what a block and a thread take."""

    pixels: Box
    columns: Box
    rows: list[Digit]
    terms: Terms
    halo: list[int]
    window: int  # terms that are taken from one
    window_registers: int
    blocks: int

    @property
    def m(self) -> int:
        return math.prod(self.pixels.values())

    @property
    def n(self) -> int:
        return math.prod(self.columns.values())

    def row(self, panel: int) -> int:
        """Of the filters' tile, in elements."""
        return ceil_div(self.terms.length * self.terms.item, panel) * panel // self.terms.item

    def stage_bytes(self, panel: int) -> int:
        return (math.prod(self.halo) + self.n * self.row(panel)) * self.terms.item

    def at_once(self, steps: int) -> int:
        """The instructions along the sum that wgmma is given between two waits."""
        depths = self.window // self.terms.depth
        return max(n for n in range(1, max(MOST_FRAGMENTS // steps, 1) + 1) if depths % n == 0)
