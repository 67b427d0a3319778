"""The rule for a chain of products on the ordinary arithmetic units. `rolling_products` has its loop nest."""

from __future__ import annotations

from nautilus.auto.resources import BlockNeeds
from nautilus.auto.rules.rolling import Pass
from nautilus.auto.rules.rolling_products import ProductChainRule
from nautilus.auto.rules.rule import Knobs, ceil_div, powers_of_two
from nautilus.auto.tactics.loops import arrange, cut, pick
from nautilus.auto.tactics.operands import (
    Tiles,
    spread_over_banks,
)
from nautilus.graph.patterns.products import Product
from nautilus.ir import dtypes
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.schedule import Stage
from nautilus.schedule.loops import Loop


class RegisterChainRule(ProductChainRule):
    """On the ordinary arithmetic units. The lanes that share rows pass their scores through shared memory."""

    def declare_knobs(self) -> None:
        may_pipeline = all(x.columns.operands for x in self.scores) and self.options.allows("pipelining")
        self.knobs = {
            "block_m": powers_of_two(16, 128, self.height),
            "block_j": powers_of_two(16, 128, self.length),
            "thread_m": (1, 2, 4, 8),
            "lanes": (4, 8, 16),
            "stages": (1, 2) if may_pipeline else (1,),
            **self.part_knobs(64),
            **self.slice_knobs(),
        }

    @property
    def floor_us(self) -> float:
        return 2e6 * self.terms / self.target.peak_flops()

    def vector(self, knobs: Knobs) -> int:
        return next(width for width in (4, 2, 1) if self.width >= width * knobs["lanes"] or width == 1)

    def padded_width(self, knobs: Knobs) -> int:
        step = knobs["lanes"] * self.vector(knobs)
        return int(ceil_div(self.width, step * knobs.get("slices", 1)) * step) if self.sums else 1

    def needs(self, knobs: Knobs) -> BlockNeeds:
        words, sums = dtypes.size_of(self.chain.host.formula.term.dtype) // 4, max(len(self.sums), 1)
        each = (len(self.scores) * knobs["block_j"] + sums * self.padded_width(knobs)) / knobs["lanes"]
        registers = int((knobs["thread_m"] * (each + 6) + 2 * each) * words + 48)
        weights = sums * knobs["block_m"] * (knobs["block_j"] + 4) * 4 * words
        threads = knobs["block_m"] // knobs["thread_m"] * knobs["lanes"]
        return BlockNeeds(threads, registers, self.tile_bytes(knobs, gap=CHUNK_BYTES) + weights + 2048)

    def accepts(self, knobs: Knobs) -> bool:
        use = self.needs(knobs)
        fits = use.threads % self.target.warp_size == 0 and use.resident(self.target) > 0
        return fits and self.parts_are_sensible(knobs)

    def features(self, knobs: Knobs) -> dict[str, float]:
        use, area = self.needs(knobs), knobs["block_m"] * knobs["block_j"]
        resident = max(use.resident(self.target), 1)
        cycles = area * (self.depth + self.columns(knobs) + 20) / self.target.float32_lanes
        cycles *= 1 + 1.5 / knobs["thread_m"] + knobs["lanes"] / knobs["block_j"]
        cycles = cycles * (1 + 128 / (use.threads * resident)) + 1500 / (knobs["stages"] * resident)
        return {"threads": use.threads, "resident": resident, "guess": self.guess_us(knobs, cycles, resident)}

    def fill(self, one: Pass, knobs: Knobs) -> None:
        tiles, loops = self.stage_operands(one, knobs, weights="shared")
        values = [product.columns for product in self.sums]
        spread_over_banks(tile for side, own in tiles.items() if side not in values for tile in own)
        for product in self.scores:
            self.register_tiles(one.stages[product.name], product, loops[product][1], tiles, knobs, 1)
        if self.sums:
            one.host.set_scope("local")  # a stage that binds threads would else be put in shared memory
            self.register_tiles(one.host, self.sums[-1], one.within, tiles, knobs, self.vector(knobs))
        else:
            one.host.cooperate(one.within)
        self.pipeline(one, loops, knobs)
        one.grid.root.cooperate()

    def register_tiles(
        self, stage: Stage, product: Product, within: Loop, tiles: Tiles, knobs: Knobs, vector: int
    ) -> None:
        """All products give a thread the same rows, so that it holds their maximum and repair."""
        row = cut(stage, product.rows.axes[0], "thread", own=knobs["thread_m"])
        column = cut(stage, product.columns.axes[0], "strip", lane=knobs["lanes"], element=vector)
        depth = cut(stage, within, "step", vector=4)
        own = [*pick(row, "own"), *pick(column, "strip", "element")]
        arrange(stage, [row["thread"], column["lane"], *depth.values(), *own])
        stage.bind(row["thread"], "threadIdx.y")
        stage.bind(column["lane"], "threadIdx.x")
        for tile in (tile for side in product.sides for tile in tiles[side]):
            if stage in (schedule := stage.schedule).readers(tile.tensor):  # or else another tile took it in
                schedule[schedule.cache_read(tile, "local", [stage])].compute_at(stage, depth["step"])
