"""What the rules for contractions share. A block takes one tile of the result, of every product in the group.

    for block:
        for k_tile:
            gate[i, j] += X_shared[i, k] * G_shared[j, k]
            up[i, j] += X_shared[i, k] * U_shared[j, k]
        Y[i, j] = f(gate[i, j], up[i, j])

If a chain reduces the result, the block reduces its own tile in the place of the last line, and a second
launch merges the tiles:

        top_part[block, i] = max(C[i, j] for j)
        total_part[block, i] += exp(C[i, j] - top_part[block, i])
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from nautilus.auto.group import Group
from nautilus.auto.rules.rows import finish_parts
from nautilus.auto.rules.rule import Choice, Knobs, Rule, ceil_div, powers_of_two
from nautilus.auto.tactics.epilogue import store_beside
from nautilus.auto.tactics.grid import Grid, Tiling, tile_grid
from nautilus.auto.tactics.loops import accumulator_of, gather
from nautilus.auto.tactics.operands import Tiles, cache_sides, repack
from nautilus.auto.tactics.split import Finisher, split_chain, take_parts, take_tiles
from nautilus.graph.patterns.chains import Chain
from nautilus.graph.patterns.products import Product, Side
from nautilus.graph.patterns.structure import bytes_read, mapped, size
from nautilus.ir.expr import Load
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.loops import Loop


class ProductRule(Rule):
    def __init__(
        self, group: Group, products: Sequence[Product], chain: Chain | None, finish: Finisher
    ) -> None:
        super().__init__(group)
        self.products, self.chain, self.finish = products, chain, finish
        self.sides = [side for product in products for side in product.sides]
        self.m, self.n, _ = map(int, products[0].contraction.shape)
        self.batch, self.k = int(size(products[0].contraction.batch)), max(int(x.depth) for x in products)
        self.declare_knobs()

    @abstractmethod
    def declare_knobs(self) -> None: ...

    @abstractmethod
    def fill(self, grid: Grid, sums: dict[Product, Stage], tiles: Tiles, knobs: Knobs) -> Loop:
        """Schedules the products, and returns the loop of the root at which their results are."""

    def padded(self, product: Product, side: Side) -> dict[Load, list[int]]:
        """What the pre-pass copies, each with the dimensions that it moves to the end."""
        return {read: [] for read in side.unaligned}

    def padding(self) -> list[tuple[Side, Load, list[int]]]:
        return [(s, *x) for p in self.products for s in p.sides for x in self.padded(p, s).items()]

    def pre_passes(self, knobs: Knobs) -> Iterator[tuple[Side, Load, list[int]]]:
        yield from self.padding() if knobs["pad"] else ()

    def depth_loop(self, product: Product, stage: Stage, knobs: Knobs) -> Loop:
        """One loop over all the terms."""
        return gather(stage, stage.reduce_axis)

    def grid_knobs(self) -> dict[str, tuple[Choice, ...]]:
        few = self.batch * self.m * self.n / 128**2 < 2 * self.target.sm_count
        alike = not self.chain and all(product.depth == self.k for product in self.products)
        may_split = few and alike and self.group.may_reorder and self.options.allows("split")
        large = self.options.allows("block_order") and min(self.m, self.n) > 1024
        return {
            "parts": powers_of_two(1, 256 if may_split else 1, max(self.k // 256, 1)),
            "block_order": (1, 4, 8, 16) if large else (1,),
            "pad": (False, True) if self.options.allows("padding") and self.padding() else (False,),
        }

    def blocks(self, knobs: Knobs) -> int:
        tiles = ceil_div(self.m, knobs["block_m"]) * ceil_div(self.n, knobs["block_n"])
        parts = ceil_div(self.k, self.depth_tiles(knobs) * knobs["block_k"]) if knobs["parts"] > 1 else 1
        return int(self.batch * tiles * parts)

    def depth_tiles(self, knobs: Knobs, product: Product | None = None) -> int:
        return ceil_div(product.depth if product else self.k, knobs["block_k"] * knobs["parts"])

    def grid_is_sensible(self, knobs: Knobs) -> bool:
        tiles = ceil_div(self.m, knobs["block_m"]), ceil_div(self.n, knobs["block_n"])
        if all(count % knobs["block_order"] for count in tiles):
            return False
        return knobs["parts"] == 1 or (
            self.blocks(knobs) <= 8 * self.target.sm_count and self.depth_tiles(knobs) > 1
        )

    def overhead_us(self, knobs: Knobs) -> float:
        """A guess at the launch itself, and at the passes before and after it."""
        moved = (knobs["parts"] > 1) * knobs["parts"] * len(self.products) * self.batch * self.m * self.n * 8
        padded = [read for _, read, _ in self.padding()] if knobs["pad"] else []
        moved += sum(2 * bytes_read(read) for read in padded)
        return float(
            2 * (1 + len(padded) + (knobs["parts"] > 1)) + int(moved) / (self.target.dram_gb_per_s * 1e3)
        )

    def cache_operands(self, schedule: Schedule, knobs: Knobs) -> Tiles:
        """The tiles of all sides, after any pre-passes."""
        passes = list(self.pre_passes(knobs))
        for _, read, moved in passes:
            readers = (
                side.member.name for side, x, own in passes if x.source is read.source and own == moved
            )
            repack(
                schedule, self.group.names[read.source], [schedule[x] for x in dict.fromkeys(readers)], moved
            )
        return {
            side: own for x in self.products for side, own in self.cache_sides(schedule[x.name], x).items()
        }

    def cache_sides(self, stage: Stage, product: Product) -> Tiles:
        return cache_sides(stage, product, self.scope_of)

    def scope_of(self, side: Side) -> str:
        """Where its operand is kept."""
        return "shared"

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        tiles = self.cache_operands(schedule, knobs)
        sums = {product: schedule[product.name] for product in self.products}
        if self.chain:
            self.reduce_result(schedule, self.chain, sums, tiles, knobs)
            return
        root, last = schedule[self.group.root.name], self.products[-1]
        tilings = self.tilings(knobs)
        if knobs["parts"] > 1:
            span = self.depth_tiles(knobs) * knobs["block_k"]
            sums = {x: take_parts(own, self.depth_loop(x, own, knobs), span) for x, own in sums.items()}
            root = sums[last]
            tilings = (last.rows.axes, knobs["block_m"]), (last.columns.axes, knobs["block_n"])
            finish_parts(schedule, self.group)
        sums = {product: accumulator_of(stage, root) for product, stage in sums.items()}
        loop = self.fill(tile_grid(root, *tilings, band=knobs["block_order"]), sums, tiles, knobs)
        to_last = {theirs: own for own, theirs in last.member.to_root.items()}
        for product in self.products[:-1] if knobs["parts"] > 1 else ():
            store_beside(
                sums[product], root, loop, {a: to_last[b] for a, b in product.member.to_root.items()}
            )

    def tilings(self, knobs: Knobs) -> tuple[Tiling, Tiling]:
        """Of the rows and the columns, in the axes of the root, or of the chain's host."""
        product = self.products[0]
        rows, columns = (mapped(side.axes, product.member.to_root) for side in product.sides)
        return (rows, knobs["block_m"]), (columns, knobs["block_n"])

    def reduce_result(
        self, schedule: Schedule, chain: Chain, sums: dict[Product, Stage], tiles: Tiles, knobs: Knobs
    ) -> None:
        rows, columns = tilings = self.tilings(knobs)
        summed = [tiling for tiling in tilings if tiling[0][0] in chain.host.formula.reduce_axes]
        if chain.rolled:
            parts = split_chain(schedule, chain, summed[0][1])
        else:
            parts = {chain.host.name: take_tiles(schedule[chain.host.name], summed)}
        self.finish(schedule, {*parts, *(member.name for member in chain.stored), self.group.root.name})
        root = parts.pop(chain.host.name)
        total, part = accumulator_of(root, root), (root.formula.axes[:1], 1)
        sums = {product: accumulator_of(stage, root) for product, stage in sums.items()}
        columns = ((), 1) if len(summed) == 2 else part if columns in summed else columns
        grid = tile_grid(root, part if rows in summed else rows, columns, knobs["block_order"])
        self.fill(grid, sums, tiles, knobs)
        between = (schedule[member.name] for member in chain.scores if not member.formula.combiner)
        for stage in (*between, *parts.values(), total):
            stage.compute_at(root, grid.block)
        for member in chain.rolled:
            store_beside(parts[member.name], root, grid.block, member.to_root)
