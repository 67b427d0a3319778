"""The rule for a chain of float32 products on the tensor cores, in bfloat16 pieces.

for block:                                  a pre-pass for each side that streams past
    K_pieces[piece, j, d] = ...
for block:
    Q_pieces_shared = ...                   cut by the block, which needs it once
    for j_tile:
        K_pieces_shared, V_pieces_shared = ...
        S = six products of pieces          promoted every 64 terms
        P_pieces = the pieces of f(S)       in registers
        O += six products of pieces         promoted
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from nautilus.auto.group import Group
from nautilus.auto.resources import BlockNeeds
from nautilus.auto.rules.pieces import cutting_us, least_us
from nautilus.auto.rules.rolling import Pass
from nautilus.auto.rules.rolling_products import MatrixChainRule
from nautilus.auto.rules.rule import Choice, Knobs, ceil_div
from nautilus.auto.tactics.loops import cut
from nautilus.auto.tactics.operands import Tiles
from nautilus.auto.tactics.pieces import LONGEST_STRETCH, cut_sides
from nautilus.auto.tactics.split import Finisher
from nautilus.graph.patterns.chains import WIDEST, Chain
from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.operand_types import Verdict
from nautilus.graph.patterns.pieces import CutProduct
from nautilus.graph.patterns.products import Product, Side
from nautilus.ir import dtypes
from nautilus.schedule import Stage
from nautilus.schedule.loops import Loop
from nautilus.schedule.pieces import PIECE_TYPE
from nautilus.target.matrix_units import MMA

_WIDEST = WIDEST // 2  # a row's sums take registers twice: for the stretch and for the total


class PiecesChainRule(MatrixChainRule):
    is_approximate = False

    def __init__(
        self, group: Group, chain: Chain, finish: Finisher, products: Mapping[str, CutProduct]
    ) -> None:
        self.cut_products = products
        self.cuts = {side: x.cuts[side.role] for x in products.values() for side in x.sides}
        super().__init__(group, chain, finish, {})

    def product(self, member: Member, verdict: Verdict | None) -> Product:
        return self.cut_products[member.name]

    def declare_knobs(self) -> None:
        self.item = dtypes.size_of(PIECE_TYPE)
        super().declare_knobs()
        if self.sums:
            self.knobs["block_j"] = tuple(x for x in self.knobs["block_j"] if int(x) <= LONGEST_STRETCH)

    def slice_knobs(self) -> dict[str, tuple[Choice, ...]]:
        """Where FMAs may not stand in, slices must make a wide row fit."""
        if not self.group.unit or self.width <= _WIDEST:
            return super().slice_knobs()
        fewest = ceil_div(self.width, _WIDEST)
        return {"slices": (fewest, 2 * fewest)}

    def planes(self, side: Side) -> int:
        return self.cuts[side].count

    def multiplications(self, product: Product) -> int:
        return self.cut_products[product.name].multiplications

    def needs(self, knobs: Knobs) -> BlockNeeds:
        use = super().needs(knobs)
        stretch = self.padded_width(knobs) if self.sums else knobs["block_j"]
        held = (stretch + knobs["block_j"] * len(self.sums)) * knobs["warp_rows"] / 32
        return replace(use, registers=use.registers + held + 30 * (knobs["instruction"] == MMA.name))

    def guess_us(self, knobs: Knobs, cycles_a_tile: float, resident: int) -> float:
        return super().guess_us(knobs, cycles_a_tile, resident) + cutting_us(self.cuts.values(), self.target)

    @property
    def floor_us(self) -> float:
        return least_us(cutting_us(self.cuts.values(), self.target), self.terms, self.target)

    def cache_operands(self, one: Pass, weights: str) -> Tiles:
        stages = {x: one.stages[name] for name, x in self.cut_products.items()}
        in_registers = {x.rows for x in self.sums}
        return cut_sides(stages, self.cuts, {}, self.group.names, in_registers)

    def tensorize(self, product: Product, stage: Stage, first: Loop | None, knobs: Knobs) -> None:
        is_cut = self.multiplications(product) > 1
        is_long = product in self.sums or self.is_deep(product, knobs)
        if first and is_cut and not is_long and (depth := self.block_k(product, knobs)) > LONGEST_STRETCH:
            stretches, first = cut(stage, first, "stretch", term=math.gcd(depth, LONGEST_STRETCH)).values()
            stage.unroll(stretches)
            is_long = True
        super().tensorize(product, stage, first, knobs)
        if is_cut and is_long:
            stage.promote()
