"""The rule for sums of products on the tensor cores: C[i, j] += A[i, k] * B[k, j].

for block:                                  perhaps in turns, by persistent blocks
    for k_tile:                             pipelined; products that are as deep share this loop
        A_shared, B_shared = ...            by TMA, or by the threads
        C_local += A_shared @ B_shared      wgmma or mma
    C = C_local                             directly, or through shared memory
"""

from __future__ import annotations

from collections.abc import Sequence

from nautilus.auto.resources import MOST_REGISTERS, BlockNeeds, staging_bytes
from nautilus.auto.rules.products import ProductRule
from nautilus.auto.rules.rule import Knobs, ceil_div, powers_of_two
from nautilus.auto.tactics.epilogue import ends_in_rows, quicken, store_result, store_ways
from nautilus.auto.tactics.grid import Grid
from nautilus.auto.tactics.loops import gather
from nautilus.auto.tactics.multiply import instructions_for, load_ahead, may_use_tma, tile_terms
from nautilus.auto.tactics.operands import Tiles, share_tiles, store_along, swizzle
from nautilus.graph.patterns.products import Product, Side, twin_sides
from nautilus.graph.patterns.structure import mapped
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Var
from nautilus.schedule import Stage
from nautilus.schedule.loops import Loop
from nautilus.target.matrix_units import DEPTH_BYTES, MATRIX_UNITS, MMA, WGMMA

_SPARE_REGISTERS = 40
_ACROSS_PADDING = 32  # bytes
_L2_BYTES_A_CYCLE = 80  # an SM, when neighbouring blocks ask for the same tiles


class TensorCoreRule(ProductRule):
    is_approximate = True  # its epilogue may use the hardware's quick functions

    def declare_knobs(self) -> None:
        self.form = MMA.form(self.products[0].dtype or "")
        self.item = self.form.size
        self.channels = {product: product.channel for product in self.products}
        self.loops, self.twins = self.shared_loops(), dict[Side, Side]()
        for own in self.loops:
            k = own[0].contraction.depth[0]
            common = {x: {**x.member.to_root, x.contraction.depth[0]: k} for x in own}
            self.twins |= twin_sides((side, common[x]) for x in own for side in x.sides)
        instructions = instructions_for(self.target, self.options)
        across = [(x, side) for x in self.products for side in x.sides if self.lies_across(side)]
        self.must_turn = bool(across)
        self.is_scattered = any(self.channels.values()) or any(side.unaligned for side in self.sides)
        first, hopper = self.products[0], may_use_tma(self.target, self.options)
        sides = [mapped(side.axes, first.member.to_root) for side in first.sides]
        is_box = not self.chain and all(sides) and ends_in_rows(self.group.root.formula.axes, *sides)
        is_box &= sum(map(len, sides)) == 2 or not first.has_window
        aligned = self.n * dtypes.size_of(self.group.result_type) % 16 == 0
        many = self.batch * self.m * self.n > 64 * 64 * self.target.sm_count
        thinnest = DEPTH_BYTES // self.item * (1 if self.k < 64 else 2)
        narrowest = 32 if self.item == 1 and across else 16  # a swizzled row has 32 bytes or more
        self.knobs = {
            "instruction": instructions if all(self.needs_turning(*x) for x in across) else (MMA.name,),
            "block_m": powers_of_two(narrowest, 256, max(self.m, WGMMA.rows)),
            "block_n": powers_of_two(max(narrowest, 16 if self.n < 64 else 32), 256, self.n),
            "block_k": powers_of_two(thinnest, 256 // self.item, self.k),
            "warps_m": (1, 2, 4, 8),
            "warps_n": (1, 2, 4),
            "stages": (2, 3, 4, 5, 6, 8) if self.options.allows("pipelining") else (1,),
            "load": (*("producer", "tma") * (hopper and any(side.is_box for side in self.sides)), "threads"),
            "store": store_ways(not self.chain, hopper and is_box and aligned),
            "store_parts": (1,) if self.chain else (1, 2, 4),
            "blocks_per_sm": (1, 2, 3),
            "persistent": (False, True) if many and self.options.allows("persistent") else (False,),
            **self.grid_knobs(),
        }

    def shared_loops(self) -> list[list[Product]]:
        """Products that sum over one axis of one length go through it together."""
        loops: dict[object, list[Product]] = {}
        for product in self.products:
            loops.setdefault(product.depth if len(product.contraction.depth) == 1 else product, []).append(
                product
            )
        return list(loops.values())

    def loop_knobs(self, product: Product, knobs: Knobs) -> Knobs:
        """A shallow product beside a deep one, as in a low-rank update, gets only the tiles that it fills."""
        if product.depth == self.k:
            return knobs
        block_k = powers_of_two(DEPTH_BYTES // self.item, knobs["block_k"], product.depth)[-1]
        return {**knobs, "block_k": block_k, "stages": min(knobs["stages"], self.depth_tiles(knobs, product))}

    def lies_across(self, side: Side) -> bool:
        """Whether its rows run across the sum, which only 16-bit operands may at no cost."""
        return not (self.form.reads_across or side.along_depth)

    def needs_turning(self, product: Product, side: Side) -> bool:
        """By the pre-pass. mma can do without, as it reads such an operand element by element."""
        read = side.operands[0] if side.is_box and not (side.along_depth or side.is_view) else None
        across = isinstance(read, Load) and read.indices[-2].atom in product.contraction.depth
        return across and self.lies_across(side) and (WGMMA.is_on(self.target) or self.item == 1)

    def padded(self, product: Product, side: Side) -> dict[Load, list[int]]:
        if self.channels[product]:
            return product.channels_last(side)
        if self.needs_turning(product, side):
            return {read: [len(read.indices) - 2] for read in expr.loads(*side.operands)}
        return super().padded(product, side)

    def last_axis(self, product: Product, knobs: Knobs) -> Var | None:
        """The summed axis that goes last: the one along memory, so that copies are wide."""
        if channel := self.channels[product]:
            return channel if knobs["pad"] else None
        return product.along_memory

    def depth_loop(self, product: Product, stage: Stage, knobs: Knobs) -> Loop:
        last = self.last_axis(product, knobs)
        return gather(stage, sorted(stage.reduce_axis, key=lambda loop: loop.axis is last))

    def is_bulk(self, side: Side, knobs: Knobs) -> bool:
        """A side is a box only while the summed axes keep their order."""
        if knobs["load"] == "threads" or not side.is_box or (side.unaligned and not knobs["pad"]):
            return False
        product = next(x for x in self.products if side in x.sides)
        depth = [axis for axis in product.contraction.depth if axis.hi]
        is_turned = knobs["pad"] and self.channels[product] and product.channels_last(side)
        return self.last_axis(product, knobs) not in depth[:-1] and not is_turned

    def multiplications(self, products: Sequence[Product]) -> int:
        """That the tensor cores make for one term of each."""
        return len(products)

    def edge(self, products: list[Product], knobs: Knobs) -> int:
        """The rows and columns of all the tiles that one loop loads."""
        sides = (side for x in products for side in x.sides if side not in self.twins)
        return sum(knobs[f"block_{side.role}"] for side in sides)

    def needs(self, knobs: Knobs) -> BlockNeeds:
        rows, columns = knobs["block_m"] // knobs["warps_m"], knobs["block_n"] // knobs["warps_n"]
        fragments = (rows + columns) // 2 if knobs["instruction"] == MMA.name else 0
        registers = len(self.products) * rows * columns // 32 + fragments + _SPARE_REGISTERS
        staged = knobs["block_m"] * knobs["block_n"] // knobs["store_parts"]
        shared = staging_bytes(self.group, staged, knobs["store"], knobs["parts"]) + 2048
        for products in self.loops:
            own = self.loop_knobs(products[0], knobs)
            edge = self.edge(products, knobs) + _ACROSS_PADDING // self.item * self.must_turn * len(products)
            shared += own["stages"] * edge * own["block_k"] * self.item
        if self.chain:  # warps exchange what they found, a value for each of their rows or columns
            shared += 4 * len(self.chain.reductions) * 8 * max(rows, columns)
        return BlockNeeds(
            32 * knobs["warps_m"] * knobs["warps_n"], registers, shared, knobs["load"] == "producer"
        )

    def fits_instruction(self, knobs: Knobs) -> bool:
        unit, columns = MATRIX_UNITS[knobs["instruction"]], knobs["block_n"] // knobs["warps_n"]
        if knobs["warps_m"] % unit.warps or knobs["block_m"] < 16 * knobs["warps_m"] or columns < 16:
            return False
        if unit is WGMMA and ((self.must_turn and not knobs["pad"]) or columns < min(knobs["block_n"], 64)):
            return False
        return bool(knobs["warps_m"] * knobs["warps_n"] <= 8)

    def accepts(self, knobs: Knobs) -> bool:
        """The cheapest tests come first, since a search asks about thousands of points."""
        return self.fits_instruction(knobs) and self.can_store(knobs) and self.fits_gpu(knobs)

    def can_store(self, knobs: Knobs) -> bool:
        store, parts = knobs["store"], knobs["store_parts"]
        if store == "direct":
            return bool(parts == 1)
        return bool(
            (parts == 1 or (knobs["warps_n"] == 1 and knobs["block_n"] >= 64 * parts))
            and (store != "tma" or knobs["parts"] == 1)
            and staging_bytes(self.group, knobs["block_n"], "shared", knobs["parts"]) >= 32
        )

    def fits_gpu(self, knobs: Knobs) -> bool:
        bulk = [self.is_bulk(side, knobs) for side in self.sides]
        if not (
            (knobs["load"] == "threads" or any(bulk))
            and (knobs["load"] != "producer" or (all(bulk) and knobs["stages"] > 1))
            and knobs["stages"] <= max(self.depth_tiles(knobs), 2)
        ):
            return False
        use = self.needs(knobs)
        copied = max(self.edge(products, knobs) for products in self.loops) * knobs["block_k"]
        return bool(
            use.registers <= MOST_REGISTERS
            and copied <= (384 if all(bulk) else 192) * use.threads
            and use.resident(self.target) >= knobs["blocks_per_sm"]
            and (
                not knobs["persistent"] or self.blocks(knobs) > self.target.sm_count * knobs["blocks_per_sm"]
            )
            and self.grid_is_sensible(knobs)
        )

    def features(self, knobs: Knobs) -> dict[str, float]:
        target, blocks, use = self.target, self.blocks(knobs), self.needs(knobs)
        rounds = ceil_div(blocks, target.sm_count)
        resident = min(
            rounds, knobs["blocks_per_sm"] if knobs["persistent"] else max(use.resident(target), 1)
        )
        summing = sum(self.loop_cycles(products, knobs, resident) for products in self.loops)
        summing *= {"producer": 1, "tma": 1.05, "threads": 1.15}[knobs["load"]]
        summing *= 1 + 0.3 / (use.threads * resident / 128) ** 2
        summing *= 3 if self.item == 1 and self.must_turn and not knobs["pad"] else 1
        summing *= 3 if self.is_scattered and not knobs["pad"] else 1
        ending = (
            {"direct": 0.2, "shared": 0.12, "tma": 0.05}[knobs["store"]] * knobs["block_m"] * knobs["block_n"]
        )
        ending += 100 * knobs["store_parts"]
        ending += 0 if knobs["persistent"] and use.has_producer else 2000 + 1000 * knobs["persistent"]
        cycles = rounds * (summing + ending / resident) * (1 + 0.002 * abs(knobs["block_order"] - 8))
        return {
            "threads": use.threads,
            "registers": use.registers,
            "shared": use.shared_bytes,
            "balance": blocks / (rounds * target.sm_count),
            "guess": cycles / (target.clock_ghz * 1e3) + self.overhead_us(knobs),
        }

    def loop_cycles(self, products: list[Product], knobs: Knobs, resident: int) -> float:
        """A step along k takes as long as the slowest of tensor cores, shared memory, L2 and its latency."""
        rate = self.form.lanes(self.target) * 0.85
        wgmma = knobs["instruction"] == WGMMA.name
        rate *= 0.62 if not wgmma and WGMMA.is_on(self.target) else 1
        teams = knobs["block_m"] // WGMMA.rows if wgmma else knobs["warps_m"]
        count = self.multiplications(products)
        multiplying = count * knobs["block_m"] * knobs["block_n"] / rate
        from_shared = (
            count * (knobs["block_m"] * knobs["warps_n"] + knobs["block_n"] * teams) * self.item / 128
        )
        from_l2 = self.edge(products, knobs) * self.item / _L2_BYTES_A_CYCLE
        latency = 1200 / ((knobs["stages"] - 0.9) * knobs["block_k"] * resident)
        step = max(multiplying, from_shared, from_l2, latency) + 0.1 * (from_l2 + from_shared) + 0.2 * latency
        step += 20 / knobs["block_k"] / resident
        return float(self.depth_tiles(knobs, products[0]) * knobs["block_k"] * step)

    def fill(self, grid: Grid, sums: dict[Product, Stage], tiles: Tiles, knobs: Knobs) -> Loop:
        root = grid.root
        share_tiles(tiles, self.twins)
        for products in self.loops:
            last = products[-1]
            host, own = sums[last], self.loop_knobs(last, knobs)
            host.compute_at(root, grid.block)
            loops = tile_terms(host, self.depth_loop(last, host, knobs), own["block_k"], host.axis)
            load_ahead(host, self.multiply(grid, {x: sums[x] for x in products}, tiles, loops, own), own)
        columns = knobs["block_n"] // knobs["store_parts"] if knobs["store_parts"] > 1 else None
        store_result(grid, knobs["store"], columns)
        names = [product.name for product in self.products]
        after = self.chain.members if self.chain else [self.group.root]
        if self.is_approximate:
            quicken(root, (member for member in after if member.name not in names))
        if knobs["blocks_per_sm"] > 1:
            root.min_blocks(knobs["blocks_per_sm"])
        if knobs["persistent"]:
            root.persist(self.target.sm_count * knobs["blocks_per_sm"])
        return grid.block

    def multiply(
        self, grid: Grid, sums: dict[Product, Stage], tiles: Tiles, loops: Sequence[Loop], knobs: Knobs
    ) -> Loop:
        """For the products of one loop, of which the last is the host. Returns the loop over their tiles."""
        (tile, within), (*_, host) = loops, sums.values()
        for product in sums:
            self.place_operands(product, tiles, host, tile, knobs)
        self.tensorize(sums, tile, within, knobs)
        return tile

    def warps(self, knobs: Knobs) -> list[int]:
        return [knobs["warps_m"], knobs["warps_n"]]

    def tensorize(self, sums: dict[Product, Stage], loop: Loop, within: Loop, knobs: Knobs) -> None:
        *others, host = sums.values()
        tf32 = {"tf32": True} if self.item == 4 else {}
        for stage in others:
            stage.roll(host, loop)
            stage.tensorize(None, knobs["instruction"], self.warps(knobs), **tf32)
        host.tensorize(within, knobs["instruction"], self.warps(knobs), **tf32)

    def place_operands(self, product: Product, tiles: Tiles, host: Stage, loop: Loop, knobs: Knobs) -> None:
        for side, tile in ((x, tile) for x in product.sides for tile in tiles[x]):
            is_turned = knobs["pad"] and bool(self.channels[product] or self.needs_turning(product, side))
            store_along(tile, side, depth_last=side.along_depth or is_turned)
            tile.compute_at(host, loop)
            if self.lies_across(side) and not (is_turned or self.is_bulk(side, knobs)):
                tile.pad_rows(_ACROSS_PADDING // self.item)  # a lane reads its fragments element by element
            else:
                swizzle(tile, by_tma=self.is_bulk(side, knobs))
