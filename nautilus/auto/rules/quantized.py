"""The rule for narrow operands and their scales: C[i, j] += A[i, k] * s[i, k // 128] * B[j, k].

for block:
    for k_tile:
        A_shared, B_shared = ...                    in their own types
        for j_slice:                                so that a large tile's sums fit the registers
            for k_step:                             if a tile has several stretches
                C_stretch = A_shared @ B_shared
                C_local += C_stretch * s[i, k_tile]

int8 has no such stretches unless it has scales in blocks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from nautilus.auto.resources import BlockNeeds
from nautilus.auto.rules.rule import Knobs
from nautilus.auto.rules.tensor_cores import TensorCoreRule
from nautilus.auto.tactics.grid import Grid
from nautilus.auto.tactics.loops import arrange, cut, pick
from nautilus.auto.tactics.operands import Tiles
from nautilus.auto.tactics.packed import Spans, cache_exactly, read_once, stage_scales, tile_bytes
from nautilus.graph.patterns.products import Product
from nautilus.graph.patterns.quantized import Quantized, QuantizedProduct
from nautilus.ir import dtypes
from nautilus.ir.expr import Load
from nautilus.ir.index import Var
from nautilus.schedule import Stage
from nautilus.schedule.loops import Loop
from nautilus.target.matrix_units import WGMMA

_ANY_TILE = 1024  # terms; no tile has more
_PROMOTING_CYCLES = 150  # from the end of a warpgroup's wgmma to the start of its next, beside the additions


class QuantizedRule(TensorCoreRule):
    def declare_knobs(self) -> None:
        super().declare_knobs()
        self.quantized: dict[Product, Quantized] = {
            x: x.quantized for x in self.products if isinstance(x, QuantizedProduct)
        }
        limits = [own.stretch for x, own in self.quantized.items() if not self.is_one_stretch(x, own)]
        self.stretch = 2 ** int(math.log2(min([*limits, _ANY_TILE]))) if limits else None
        self.whole_block = max((own.block for own in self.quantized.values() if own.keeps_blocks), default=0)
        self.words = max(dtypes.size_of(x.formula.term.dtype) for x in self.group.reductions) // 4  # a sum
        is_plain = len(self.products) == len(self.products[0].columns.axes) == 1 and not self.chain
        self.knobs["slices"] = (1, 2) if self.stretch and is_plain else (1,)
        self.knobs["scales"] = ("global", "shared") if any(self.strips.values()) else ("global",)
        if self.words > 1:
            self.knobs["parts"] = (1,)

    def is_one_stretch(self, product: Product, own: Quantized) -> bool:
        """Whether the tensor cores can keep its sum to the end. A ragged last tile counts in full."""
        is_static = not any(axis.is_dynamic for axis in product.contraction.depth)
        is_short = is_static and product.depth + _ANY_TILE <= own.stretch
        return not own.is_promoted or (is_short and len(self.products) == 1)

    @cached_property
    def strips(self) -> dict[Product, list[Load]]:
        """The reads of scales that a block could copy to shared memory before it starts."""
        fixed = (x for x in self.products if not any(axis.is_dynamic for axis in x.contraction.depth))
        return {x: read_once(self.scales_of(x)) for x in fixed}

    def scales_of(self, product: Product) -> list[Load]:
        return list(own.block_scales) if (own := self.quantized.get(product)) else []

    def spans(self, product: Product, knobs: Knobs, terms: int) -> Spans:
        depth, own = product.contraction.depth, self.quantized.get(product)
        depth = tuple(sorted(depth, key=lambda axis: bool(own and axis is own.along)))
        return (*((side.axes, knobs[f"block_{side.role}"]) for side in product.sides), (depth, terms))

    def strip_bytes(self, knobs: Knobs) -> int:
        total = 0
        for product, reads in self.strips.items() if knobs["scales"] == "shared" else ():
            own = self.loop_knobs(product, knobs)
            spans = self.spans(product, knobs, self.depth_tiles(own, product) * own["block_k"])
            total += sum(tile_bytes(read, spans, padded=True) + 128 for read in reads)
        return total

    def step(self, knobs: Knobs) -> int:
        """The terms that the tensor cores are given at once."""
        return int(min(knobs["block_k"], self.stretch or knobs["block_k"]))

    def promoting_registers(self, knobs: Knobs, sums: int) -> int:
        """Beyond one for each of a thread's `sums` of each product."""
        return sums * len(self.products) * (self.words - 1) + (sums // knobs["slices"] if self.stretch else 0)

    def needs(self, knobs: Knobs) -> BlockNeeds:
        use = super().needs(knobs)
        registers = self.promoting_registers(knobs, knobs["block_m"] * knobs["block_n"] // use.threads)
        return replace(
            use, registers=use.registers + registers, shared_bytes=use.shared_bytes + self.strip_bytes(knobs)
        )

    def accepts(self, knobs: Knobs) -> bool:
        slices, columns = knobs["slices"], knobs["block_n"] // knobs["warps_n"]
        cuts_blocks = self.step(knobs) // knobs.get("warps_k", 1) < min(self.whole_block, self.stretch or 0)
        are_slices_even = slices == 1 or (columns >= 64 * slices and knobs["store_parts"] <= slices)
        return are_slices_even and not cuts_blocks and super().accepts(knobs)

    def loop_cycles(self, products: list[Product], knobs: Knobs, resident: int) -> float:
        """While one warp promotes its sums, only another can keep the tensor core busy."""
        cycles = super().loop_cycles(products, knobs, resident)
        if not self.stretch:
            return cycles
        warps = knobs["warps_m"] * knobs["warps_n"]
        terms = self.depth_tiles(knobs, products[0]) * knobs["block_k"]
        stretches = terms // self.step(knobs) * len(products)
        adding = knobs["block_m"] * knobs["block_n"] / (32 * warps)
        waiting = knobs["slices"] * _PROMOTING_CYCLES * (knobs["instruction"] == WGMMA.name)
        waiting += 40 * (knobs["scales"] == "global") * len(self.scales_of(products[0]))
        return float(cycles + stretches * (adding + waiting) / max(warps * resident / 4, 1) ** 2)

    def last_axis(self, product: Product, knobs: Knobs) -> Var | None:
        own = self.quantized.get(product)
        return own.along if own and own.varies else super().last_axis(product, knobs)

    def cache_sides(self, stage: Stage, product: Product) -> Tiles:
        return cache_exactly(stage, product, self.scope_of)

    def multiply(
        self, grid: Grid, sums: dict[Product, Stage], tiles: Tiles, loops: Sequence[Loop], knobs: Knobs
    ) -> Loop:
        (tile, within), (*_, (last, host)) = loops, sums.items()
        slices, steps, whole = list[Loop](), list[Loop](), list[Loop]()
        if knobs["slices"] > 1:
            span = knobs["block_n"] // knobs["slices"]
            slices = pick(cut(host, last.columns.axes[0], "slice", part=span), "slice")
        if (terms := self.step(knobs)) < knobs["block_k"]:
            *steps, within = cut(host, within, "step", term=terms).values()
        if not self.stretch and any(own.is_promoted for own in self.quantized.values()):
            *whole, tile = host.split(tile, nparts=1, names=[f"{tile.name}s", f"{tile.name}_each"])
        outside = [*whole, tile, *slices, *steps]
        arrange(host, [*outside, *(loop for loop in host.tree.leaves if loop not in outside)])
        for loop in slices + steps:
            host.unroll(loop)
        for product in sums:
            self.place_operands(product, tiles, host, tile, knobs)
        self.tensorize(sums, outside[-1], within, knobs)
        for product, stage in sums.items():
            if product in self.quantized and self.quantized[product].is_promoted:
                stage.promote(*whole)
            for read in self.strips.get(product, ()) if knobs["scales"] == "shared" else ():
                stage_scales(self.scalers(product, stage, tiles), self.group.names[read.source], grid)
        return tile

    def scalers(self, product: Product, stage: Stage, tiles: Tiles) -> list[Stage]:
        """The stages that may read the product's scales."""
        return [stage]
