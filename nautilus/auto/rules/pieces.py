"""The rule for a float32 product on the tensor cores, in bfloat16 pieces.

    for block:                                      a pre-pass for each side
        A_pieces[piece, i, k] = ...
    for block:
        for k_tile:
            A_pieces_shared, B_pieces_shared = ...
            C_stretch = six products of pieces      the smallest first
            C_local += C_stretch                    by ordinary arithmetic
        C = C_local                                 taken again term by term, if it is not finite

With wgmma one side can do without its pre-pass: its tiles hold float32, and the lanes cut them in registers.
The knob `cut` says which.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from nautilus.auto.group import Group
from nautilus.auto.resources import BlockNeeds
from nautilus.auto.rules.rule import Choice, Knobs
from nautilus.auto.rules.tensor_cores import TensorCoreRule
from nautilus.auto.tactics.grid import Grid
from nautilus.auto.tactics.operands import Tiles
from nautilus.auto.tactics.pieces import cut_sides, stretch_for
from nautilus.auto.tactics.split import Finisher
from nautilus.graph.patterns.chains import Chain
from nautilus.graph.patterns.pieces import CutProduct, SideCut
from nautilus.graph.patterns.products import Product
from nautilus.graph.patterns.structure import bytes_read
from nautilus.ir import dtypes
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.loops import Loop
from nautilus.schedule.pieces import PIECE_TYPE
from nautilus.target import Target
from nautilus.target.matrix_units import MMA, WGMMA

_MOST_STARTS, _NEAR = 6, 1.05  # of the best guess
_PASS_US, _HOST_US = 1.2, 14
_ROLES = {"before": None, "rows": "m", "columns": "n"}  # that the knob `cut` leaves to the registers
_MIRROR = {"block_m": "block_n", "block_n": "block_m", "warps_m": "warps_n", "warps_n": "warps_m"}


def cutting_us(cuts: Iterable[SideCut], target: Target) -> float:
    """A guess at the pre-passes."""
    passes = {cut.stand_in: cut for cut in cuts if cut.stand_in and cut.way != "registers"}
    moved = [x.size * dtypes.size_of(cut.dtype) + cut.count * x.nbytes for x, cut in passes.items()]
    return _passes_us(moved, target)


def least_us(passes_us: float, multiplications: float, target: Target) -> float:
    """For a call in pieces. Its further launches keep the host busy, however soon the GPU is done."""
    return max(passes_us + 2e6 * multiplications / target.peak_flops(PIECE_TYPE, tensor_cores=True), _HOST_US)


def _passes_us(moved: Sequence[int], target: Target) -> float:
    return sum(_PASS_US + int(nbytes) / (0.85 * target.dram_gb_per_s * 1e3) for nbytes in moved)


class PiecesRule(TensorCoreRule):
    is_approximate = False

    def __init__(
        self, group: Group, products: Sequence[CutProduct], chain: Chain | None, finish: Finisher
    ) -> None:
        self.cut_products = products
        own = {side: x.cuts[side.role] for x in products for side in x.sides}
        self.cuts = {
            choice: {x: replace(cut, way="registers") if x.role == role else cut for x, cut in own.items()}
            for choice, role in _ROLES.items()
        }
        super().__init__(group, products, chain, finish)

    def declare_knobs(self) -> None:
        super().declare_knobs()
        choices = tuple(choice for choice, role in _ROLES.items() if not role or self.may_stay_uncut(role))
        self.knobs |= {
            "block_k": tuple(x for x in self.knobs["block_k"] if int(x) <= stretch_for(self.k)),
            "warps_n": (1, 2, 4, *[8] * ("columns" in choices)),
            "pad": self.knobs["pad"][-1:],  # it is free in a pass that is made anyway
            "cut": choices,
        }
        if self.options.allows("block_order") and min(self.m, self.n) >= 512 and self.m * self.n > 1024**2:
            self.knobs["block_order"] = (1, 4, 8, 16)  # wide operands outgrow L2 sooner
        self.gathered = [x for x in self.products if x.has_window and not self.channels[x]]
        self.passes_us = {choice: self.pre_passes_us(choice) for choice in choices}

    def may_stay_uncut(self, role: str) -> bool:
        cuts = self.cuts["before"]
        others = {cut.source for side, cut in cuts.items() if side.role != role}
        return WGMMA.name in self.knobs["instruction"] and all(
            (cut.way, cut.dtype) == ("read", "float32")
            and cut.source not in others
            and side not in self.twins
            for side, cut in cuts.items()
            if side.role == role
        )

    def pre_passes_us(self, choice: str) -> float:
        """A side that they do not cut may still be padded."""
        cuts, padded = self.cuts[choice], self.padding() if self.knobs["pad"][0] else []
        uncut = (x for x in padded if cuts[x[0]].way in ("whole", "registers"))
        copied = [2 * bytes_read(read) * cuts[side].width for side, read, _ in uncut]
        return cutting_us(cuts.values(), self.target) + _passes_us(copied, self.target)

    def as_multiplied(self, knobs: Knobs) -> Knobs:
        """The side in registers is the instruction's rows."""
        return (
            {_MIRROR.get(x, x): value for x, value in knobs.items()} if knobs["cut"] == "columns" else knobs
        )

    def fits_instruction(self, knobs: Knobs) -> bool:
        own = self.as_multiplied(knobs)
        if knobs["cut"] != "before" and (own["instruction"] != WGMMA.name or own["warps_n"] > 1):
            return False
        return super().fits_instruction(own)

    def edge(self, products: list[Product], knobs: Knobs) -> int:
        cuts = self.cuts[knobs["cut"]]
        sides = (side for x in products for side in x.sides if side not in self.twins)
        return sum(knobs[f"block_{side.role}"] * cuts[side].width for side in sides)

    def multiplications(self, products: Sequence[Product]) -> int:
        return sum(x.multiplications for x in self.cut_products if x in products)

    def needs(self, knobs: Knobs) -> BlockNeeds:
        use, own = super().needs(knobs), self.as_multiplied(knobs)
        rows, columns = own["block_m"] // own["warps_m"], own["block_n"] // own["warps_n"]
        fragments = (rows + columns) // 4 if knobs["instruction"] == MMA.name else 0
        pieces = 3 * rows * knobs["block_k"] // 64 * len(self.products) * (knobs["cut"] != "before")
        # A window with no channel to go last is read element by element, each piece into its own register.
        awaited = self.edge(self.gathered, knobs) * knobs["block_k"] // use.threads
        return replace(use, registers=use.registers + rows * columns // 32 + fragments + pieces + awaited)

    def loop_cycles(self, products: list[Product], knobs: Knobs, resident: int) -> float:
        """A warpgroup adds and cuts while another multiplies, which hides less of it on a small tile."""
        short, narrow = 64 / int(knobs["block_k"]), 128 / int(self.as_multiplied(knobs)["block_n"])
        if knobs["cut"] == "before":
            is_narrow = knobs["instruction"] == WGMMA.name and knobs["block_n"] < 128 * knobs["warps_n"]
            slowdown = (1 + (0.105 if is_narrow else 0.025) * (short - 1)) * (3 if self.gathered else 1)
            return super().loop_cycles(products, knobs, resident) * slowdown
        meets_in_banks = any(x.along_depth for x in self.sides if x.role == _ROLES[knobs["cut"]])
        is_alone = knobs["warps_m"] * knobs["warps_n"] * resident == WGMMA.warps
        slower = min(0.016 * short**2 * narrow**4 * (1 + 0.5 * meets_in_banks), 0.6)
        slower += 0.1 * is_alone + 0.4 * (knobs["load"] != "producer") + 0.6 * bool(self.gathered)
        return super().loop_cycles(products, {**knobs, "warps_n": 1}, resident) * (1 + float(slower))

    def overhead_us(self, knobs: Knobs) -> float:
        return super().overhead_us({**knobs, "pad": False}) + self.passes_us[knobs["cut"]]

    @property
    def floor_us(self) -> float:
        terms = (
            self.batch * self.m * self.n * sum(int(x.depth) * x.multiplications for x in self.cut_products)
        )
        return least_us(min(self.passes_us.values()), terms, self.target)

    def best_guesses(self, count: int) -> list[Knobs]:
        """A descent cannot pass between the few points that fit. So each tile gets its knobs in turn."""
        rough = sorted((self.improved(x, ["parts"], ["stages"]) for x in self.tiles()), key=self.guess)
        by_tile: dict[tuple[Choice, ...], Knobs] = {}
        for knobs in rough:
            by_tile.setdefault((*map(knobs.__getitem__, _MIRROR), knobs["cut"]), knobs)
        rest = ["persistent", "block_order"], ["store", "store_parts", "stages"]
        found = sorted((self.improved(x, *rest) for x in [*by_tile.values()][:_MOST_STARTS]), key=self.guess)
        # The cost model charges too much for cutting in registers, so it is left only the tile to choose.
        near: dict[tuple[int, int], Knobs] = {}
        for knobs in (x for x in found if self.guess(x) <= _NEAR * self.guess(found[0])):
            near.setdefault((knobs["block_m"], knobs["block_n"]), knobs)
        return [*near.values()][:count] or super().best_guesses(count)

    def tiles(self) -> Iterator[Knobs]:
        """Those that give a thread enough sums, with the best instruction and loads that they can have."""
        least = {name: choices[0] for name, choices in self.knobs.items()} | {"store": "direct"}
        shapes = [x for x in self.varied(least, [*_MIRROR, "cut"]) if self.fits_instruction(x)]
        sums = [x["block_m"] * x["block_n"] // (32 * x["warps_m"] * x["warps_n"]) for x in shapes]
        for shape, held in zip(shapes, sums, strict=True):
            is_full = shape["warps_m"] * shape["warps_n"] >= 4 and min(32, max(sums) // 2) <= held <= 64
            for knobs in self.varied(shape, ["block_k", "blocks_per_sm"]) if is_full else ():
                yield from itertools.islice(filter(self.accepts, self.varied(knobs, ["load"])), 1)

    def varied(self, knobs: Knobs, names: Sequence[str]) -> Iterator[Knobs]:
        for values in itertools.product(*map(self.knobs.__getitem__, names)):
            yield {**knobs, **dict(zip(names, values, strict=True))}

    def improved(self, knobs: Knobs, *groups: Sequence[str]) -> Knobs:
        """With the best values for one group of knobs after another."""
        for names in groups:
            knobs = min(filter(self.accepts, self.varied(knobs, names)), key=self.guess)
        return knobs

    def guess(self, knobs: Knobs) -> float:
        return self.features(knobs)["guess"] * (1 - 1e-4 * int(knobs["blocks_per_sm"]))  # which breaks a tie

    def cache_operands(self, schedule: Schedule, knobs: Knobs) -> Tiles:
        sums = {x: schedule[x.name] for x in self.cut_products}
        padding = {side: self.padded(x, side) for x in sums for side in x.sides} if knobs["pad"] else {}
        return cut_sides(sums, self.cuts[knobs["cut"]], padding, self.group.names)

    def place_operands(self, product: Product, tiles: Tiles, host: Stage, loop: Loop, knobs: Knobs) -> None:
        super().place_operands(product, tiles, host, loop, knobs)
        schedule = host.schedule
        for tile in (x for side in product.sides if side.role == _ROLES[knobs["cut"]] for x in tiles[side]):
            readers = list(schedule.computed_readers(tile))
            schedule[schedule.cache_pieces(tile, "local", readers)].compute_at(host, loop)

    def fill(self, grid: Grid, sums: dict[Product, Stage], tiles: Tiles, knobs: Knobs) -> Loop:
        loop = super().fill(grid, sums, tiles, knobs)
        for stage in sums.values():
            stage.promote()
        return loop
