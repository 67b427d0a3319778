"""The rule for a packed operand beside a plain one: Y[i, j] += X[i, k] * unpack(W[j, k // 2], scale[j]).

for block:
    for k_tile:
        X_shared, W_shared = ...                    as they are stored
        for k_step:
            weight = unpack(W_shared)               in the registers that the tensor cores read
            Y_local += X_shared @ weight

The packed side takes the instruction's rows, so a few tokens fill no more than its 8 columns. With few tokens
there are few tiles too, and so the warps of a block may share the terms.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from nautilus.auto.resources import MOST_REGISTERS, BlockNeeds, staging_bytes
from nautilus.auto.rules.quantized import QuantizedRule
from nautilus.auto.rules.rule import Knobs, ceil_div, powers_of_two
from nautilus.auto.tactics.multiply import instructions_for, may_use_tma
from nautilus.auto.tactics.operands import Tiles, spread_over_banks, swizzle
from nautilus.auto.tactics.packed import stage_read, tile_bytes, tile_shape
from nautilus.graph.patterns.products import Product, Side
from nautilus.graph.patterns.quantized import packed_read, packed_side
from nautilus.ir import dtypes, expr
from nautilus.ir.access import MAX_BOX_EXTENT
from nautilus.ir.expr import Load
from nautilus.ir.index import Quotient, Var, index
from nautilus.ir.layout import CHUNK_BYTES, SWIZZLE_SPANS
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Stage
from nautilus.schedule.loops import Loop
from nautilus.schedule.operands import has_computed_subscript
from nautilus.target.matrix_units import COLUMN_STEP, MATRIX_UNITS, MMA, WGMMA

_SPARE_REGISTERS, _MOST_FRAGMENT_REGISTERS = 36, 96
_LONGEST_SHARE = 128  # terms that a warp unpacks at once
_UNPACKING, _STEP_INSTRUCTIONS = 3, 60  # for one weight; and for a warp's signals, addresses and scales


class UnpackingRule(QuantizedRule):
    def declare_knobs(self) -> None:
        self.packed = {side: x for x in self.products if (side := packed_side(x))}
        reads = {side: packed_read(side.factor or expr.TRUE) for side in self.packed}
        self.reads = {side: read for side, read in reads.items() if read}
        super().declare_knobs()
        self.wide = next(iter(self.packed)).role  # the role of the packed side
        self.thin = "m" if self.wide == "n" else "n"
        sizes, is_bulk = {"m": self.m, "n": self.n}, may_use_tma(self.target, self.options)
        tokens, is_along = sizes[self.thin], all(x.along_depth for x in self.sides if x not in self.packed)
        thinnest = COLUMN_STEP if is_along else min(SWIZZLE_SPANS) // self.item
        units = instructions_for(self.target, self.options)
        self.knobs |= {
            "instruction": tuple(x for x in units if x == MMA.name or (tokens > 16 and not self.must_turn)),
            f"block_{self.thin}": powers_of_two(thinnest, 256, tokens),
            f"block_{self.wide}": powers_of_two(16, 256, max(sizes[self.wide], WGMMA.rows)),
            "block_k": powers_of_two(64 // self.item, 1024 // self.item, self.k),
            f"warps_{self.thin}": powers_of_two(1, 4, tokens // 32 or 1),
            f"warps_{self.wide}": (1, 2, 4, 8),
            "warps_k": (1, 2, 4, 8) if tokens <= 64 and not self.chain else (1,),
            "load": (*("producer", "tma") * is_bulk, "threads"),
            "store": self.knobs["store"][
                : 1 if tokens <= 16 else None
            ],  # so little is best stored as it lies
            "store_parts": (1,),
            "slices": (1,),
        }

    def lies_across(self, side: Side) -> bool:
        return side not in self.packed and super().lies_across(side)

    def padded(self, product: Product, side: Side) -> dict[Load, list[int]]:
        return {} if side in self.packed else super().padded(product, side)

    def scope_of(self, side: Side) -> str:
        return "local" if side in self.packed else "shared"

    def scales_of(self, product: Product) -> list[Load]:
        side = next(side for side in product.sides if side in self.packed)
        own = [x for x in expr.loads(side.factor or expr.TRUE) if x is not self.reads[side]]
        return own + super().scales_of(product)

    def scalers(self, product: Product, stage: Stage, tiles: Tiles) -> list[Stage]:
        return [stage, *(tile for side in product.sides if side in self.packed for tile in tiles[side])]

    def packed_shape(self, side: Side, knobs: Knobs) -> tuple[int, ...]:
        own = self.loop_knobs(self.packed[side], knobs)
        return tile_shape(self.reads[side], self.spans(self.packed[side], knobs, own["block_k"]))

    def is_swizzled(self, side: Side, knobs: Knobs) -> bool:
        *rows, length = self.packed_shape(side, knobs) or (1,)
        return bool(rows) and length * dtypes.size_of(self.reads[side].dtype) % min(SWIZZLE_SPANS) == 0

    @cached_property
    def boxes(self) -> set[Side]:
        """The packed sides whose tiles are plain boxes of a matrix with aligned rows."""

        def is_box(read: Load, axes: Sequence[Var]) -> bool:
            assert isinstance(read.source, Tensor)
            atoms = [at.atom for at in read.indices if not at.vars.isdisjoint(axes)]
            digits = [
                x.operand.atom if isinstance(x, Quotient) and x.divisor in (2, 4, 8) else x for x in atoms
            ]
            row_bytes = index(read.source.shape[-1]).alignment * dtypes.size_of(read.dtype)
            is_plain = len(digits) == 2 and set(digits) == set(axes) and read.indices[-1].atom in atoms
            return is_plain and row_bytes % CHUNK_BYTES == 0 and not has_computed_subscript(read)

        return {x for x, own in self.packed.items() if is_box(self.reads[x], x.axes + own.contraction.depth)}

    def is_bulk(self, side: Side, knobs: Knobs) -> bool:
        if side not in self.packed:
            has_few_rows = side.along_depth or knobs["block_k"] <= MAX_BOX_EXTENT
            return has_few_rows and super().is_bulk(side, knobs)
        if knobs["load"] == "threads" or side not in self.boxes or not self.is_swizzled(side, knobs):
            return False
        rows = math.prod(self.packed_shape(side, knobs)[:-1])
        return rows % 8 == 0 and rows <= MAX_BOX_EXTENT

    def edge(self, products: list[Product], knobs: Knobs) -> int:
        """A packed tile counts as so many rows of the operands' type as its bytes would make."""
        terms, total = self.loop_knobs(products[0], knobs)["block_k"], 0
        for side in (side for x in products for side in x.sides if side not in self.twins):
            if side in self.packed:
                spans, padded = self.spans(self.packed[side], knobs, terms), not self.is_swizzled(side, knobs)
                total += ceil_div(tile_bytes(self.reads[side], spans, padded), terms * self.item)
            else:
                total += knobs[f"block_{side.role}"]
        return total

    def warps(self, knobs: Knobs) -> list[int]:
        return [*super().warps(knobs), *[knobs["warps_k"]] * (knobs["warps_k"] > 1)]

    def share(self, knobs: Knobs) -> tuple[int, int]:
        """A warp's rows of the packed side, and of the other."""
        wide, thin = (knobs[f"block_{role}"] // knobs[f"warps_{role}"] for role in (self.wide, self.thin))
        return wide, thin

    def registers(self, knobs: Knobs, terms: int) -> tuple[int, int]:
        """For a thread's sums, and for its operands if a warp takes so many terms at once."""
        (wide, thin), count = self.share(knobs), len(self.products)
        held = count * wide + thin * (knobs["instruction"] == MMA.name)
        sums = wide * thin // 32
        return count * sums + self.promoting_registers(knobs, sums), held * terms * self.item // 128

    def step(self, knobs: Knobs) -> int:
        """A warp unpacks as many terms at once as its registers hold, since they share their scales."""
        terms = min(super().step(knobs) // knobs["warps_k"], max(_LONGEST_SHARE, self.whole_block))
        budget = self.target.register_budget(32 * (_warps_in(knobs) + 1), knobs["blocks_per_sm"])
        while terms > max(64 // self.item, self.whole_block):
            sums, operands = self.registers(knobs, terms)
            # Where the sums are many, a producer gives its registers up.
            room = min(budget + sums // 4, MOST_REGISTERS) - sums - _SPARE_REGISTERS
            if operands <= min(room, _MOST_FRAGMENT_REGISTERS):
                break
            terms //= 2
        return int(terms * knobs["warps_k"])

    def needs(self, knobs: Knobs) -> BlockNeeds:
        elements, deep = knobs["block_m"] * knobs["block_n"], knobs["warps_k"]
        shared = staging_bytes(self.group, elements, knobs["store"], knobs["parts"]) + self.strip_bytes(knobs)
        shared += 2048 + 4 * self.words * len(self.products) * elements * deep * (deep > 1)
        for products in self.loops:
            own, edge = self.loop_knobs(products[0], knobs), self.edge(products, knobs) + 32 * self.must_turn
            shared += own["stages"] * edge * own["block_k"] * self.item
        if self.chain:
            shared += 4 * len(self.chain.reductions) * 8 * max(self.share(knobs))
        registers = sum(self.registers(knobs, self.step(knobs) // deep)) + _SPARE_REGISTERS
        return BlockNeeds(32 * _warps_in(knobs), registers, shared, knobs["load"] == "producer")

    def fits_instruction(self, knobs: Knobs) -> bool:
        (wide, thin), unit = self.share(knobs), MATRIX_UNITS[knobs["instruction"]]
        steps = (self.step(self.loop_knobs(x, knobs)) for x in self.products)
        return bool(
            knobs[f"warps_{self.wide}"] % unit.warps == 0
            and wide >= 16
            and thin >= min(knobs[f"block_{self.thin}"], 64 if unit is WGMMA else 32)
            and min(steps) >= self.form.depth * knobs["warps_k"]
            and _warps_in(knobs) <= (16 if wide * thin <= 1024 else 8)
        )

    def loop_cycles(self, products: list[Product], knobs: Knobs, resident: int) -> float:
        """A term takes as long as the slowest of unpacking, tensor cores, shared memory, DRAM and latency."""
        target, (wide, thin), count = self.target, self.share(knobs), len(products)
        warps, by_warps = knobs["warps_m"] * knobs["warps_n"], knobs["instruction"] == MMA.name
        rate = self.form.lanes(target) * (0.55 if by_warps and WGMMA.is_on(target) else 0.85)
        multiplying = count * warps * wide * thin / rate
        unpacking = count * warps * wide * (_UNPACKING + 0.7 * (not by_warps) + by_warps * thin / 64) / 128
        unpacking += _warps_in(knobs) * _STEP_INSTRUCTIONS / 4 / self.step(knobs)
        plain_reads = 1 if by_warps else count * wide / WGMMA.rows
        from_shared = warps * (count * wide + plain_reads * thin * self.item) / 128
        arriving = self.edge(products, knobs) * self.item
        active = min(self.blocks(knobs), target.sm_count)
        rereads = ceil_div(self.m if self.thin == "m" else self.n, knobs[f"block_{self.thin}"])
        packed = arriving - knobs[f"block_{self.thin}"] * self.item
        from_memory = packed / rereads * active * target.clock_ghz / target.dram_gb_per_s + arriving / 200
        latency = 1500 / ((knobs["stages"] - 0.9) * knobs["block_k"] * resident)
        alone = (multiplying + unpacking) * 1.4 / min(_warps_in(knobs) * resident / 4, 2)
        costs = (multiplying, unpacking, from_shared, from_memory, latency, alone)
        waiting = 60 + 200 * (knobs["scales"] == "global" and bool(self.scales_of(products[0])))
        step = max(costs) + 0.1 * sum(costs) + waiting / self.step(knobs) / resident
        combining = count * _warps_in(knobs) * wide * thin / 32 * (knobs["warps_k"] - 1)
        return float(self.depth_tiles(knobs, products[0]) * knobs["block_k"] * step + combining)

    def place_operands(self, product: Product, tiles: Tiles, host: Stage, loop: Loop, knobs: Knobs) -> None:
        side = next(side for side in product.sides if side in self.packed)
        super().place_operands(product, {**tiles, side: []}, host, loop, knobs)
        (operand,), leaves = tiles[side], host.tree.leaves
        stored = stage_read([operand], self.group.names[self.reads[side].source], host, loop)
        if self.is_swizzled(side, knobs):
            swizzle(stored, by_tma=self.is_bulk(side, knobs))
        else:
            spread_over_banks([stored])
        steps = self.step(knobs) < knobs["block_k"]
        operand.compute_at(host, leaves[leaves.index(loop) + steps])


def _warps_in(knobs: Knobs) -> int:
    return int(knobs["warps_m"] * knobs["warps_n"] * knobs["warps_k"])
