"""The rule for weights of fewer than 8 bits times one vector: y[j] += unpack(W[j, k // 2]) * x[k].

for block:
    x_shared = x
    for k_tile:
        W_shared = ...
        weight = unpack(W_shared)
        y_stretch = weight @ x_shared           in all 8 columns of the instruction alike
        y_local += y_stretch

Seven of eight products are wasted. Yet ordinary arithmetic would take longer over the one than memory does.
"""

from __future__ import annotations

from dataclasses import replace

from nautilus.auto.resources import BlockNeeds
from nautilus.auto.rules.rule import Knobs
from nautilus.auto.rules.unpacking import UnpackingRule
from nautilus.auto.tactics.operands import Tiles
from nautilus.graph.patterns.products import Product, Side
from nautilus.ir.expr import Load
from nautilus.schedule import Stage
from nautilus.schedule.loops import Loop
from nautilus.target.matrix_units import COLUMN_STEP

LONGEST_VECTORS = 2**15  # terms in all, since a block keeps them in shared memory


class PackedVectorRule(UnpackingRule):
    def declare_knobs(self) -> None:
        super().declare_knobs()
        self.knobs |= {"block_m": (COLUMN_STEP,), "persistent": (False,)}
        self.vectors = [x.rows for x in self.products if x.rows not in self.twins]

    def is_one_stretch(self, product: Product, own: object) -> bool:
        return False

    def lies_across(self, side: Side) -> bool:
        return False

    def padded(self, product: Product, side: Side) -> dict[Load, list[int]]:
        return {}

    def is_bulk(self, side: Side, knobs: Knobs) -> bool:
        """The vector is no part of the pipeline, so it goes along with the weights."""
        own = side if side in self.packed else next(iter(self.packed))
        return super().is_bulk(own, knobs)

    def edge(self, products: list[Product], knobs: Knobs) -> int:
        return super().edge(products, knobs) - sum(COLUMN_STEP for x in products if x.rows in self.vectors)

    def needs(self, knobs: Knobs) -> BlockNeeds:
        use, terms = super().needs(knobs), self.depth_tiles(knobs) * knobs["block_k"]
        return replace(use, shared_bytes=use.shared_bytes + len(self.vectors) * terms * self.item)

    def tensorize(self, sums: dict[Product, Stage], loop: Loop, within: Loop, knobs: Knobs) -> None:
        super().tensorize(sums, loop, within, knobs)
        for product, stage in sums.items():
            if not (product in self.quantized and self.quantized[product].is_promoted):
                stage.promote()

    def place_operands(self, product: Product, tiles: Tiles, host: Stage, loop: Loop, knobs: Knobs) -> None:
        super().place_operands(product, {**tiles, product.rows: []}, host, loop, knobs)
        assert host.host
        for tile in tiles[product.rows]:
            tile.compute_at(*host.host)
