"""The rules for a chain whose scores are contractions: a block takes a tile of rows through the whole axis.

for block:
    Q_shared = ...                          the scores' rows stay, unless they are too deep for that
    for j_tile:                             pipelined; or else each deep score's own loop is
        K_shared, V_shared = ...
        S = Q_shared @ K_shared             and likewise any other scores
        P = f(S)                            the weights
        O += P @ V_shared                   and likewise a second sum
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping

from nautilus.auto.group import Group
from nautilus.auto.resources import MOST_REGISTERS, BlockNeeds, staging_bytes
from nautilus.auto.rules.rolling import ChainRule, Pass
from nautilus.auto.rules.rule import Choice, Knobs, ceil_div
from nautilus.auto.tactics.epilogue import store_others, store_result, store_ways
from nautilus.auto.tactics.grid import rows_first
from nautilus.auto.tactics.loops import gather
from nautilus.auto.tactics.multiply import instructions_for, load_ahead, may_use_tma, tile_terms
from nautilus.auto.tactics.operands import (
    Tiles,
    cache_side,
    cache_sides,
    share_tiles,
    store_along,
    swizzle,
)
from nautilus.auto.tactics.split import Finisher
from nautilus.graph.patterns.chains import WIDEST, Chain
from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.operand_types import Verdict
from nautilus.graph.patterns.products import Product, Side, twin_sides
from nautilus.graph.patterns.structure import size
from nautilus.ir import dtypes, expr
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Stage
from nautilus.schedule.loops import Loop
from nautilus.schedule.order import is_inside
from nautilus.target.matrix_units import MMA, WGMMA

_DEEP_TILE = 64
_FEWEST_STARTS = 32  # few neighbours of a point fit the GPU, so most walks end early
_CLOSE = 1.1  # times the best guess
_L2_SHARE = 0.4  # an SM reaches only half of L2 directly


def _padded(extent: int, whole: int) -> int:
    """For tensor cores. Wide rows come in panels of 64 bytes at least, so that TMA needs fewer."""
    step = 32 if whole > WIDEST else 16
    return ceil_div(extent, step) * step


class ProductChainRule(ChainRule):
    def __init__(self, group: Group, chain: Chain, finish: Finisher, verdicts: Mapping[str, Verdict]) -> None:
        super().__init__(group, chain, chain.row(chain.products[0]), finish)
        self.scores, self.sums = (
            [self.product(x, verdicts.get(x.name)) for x in own] for own in (chain.scores, chain.sums)
        )
        self.height, self.depth = int(size(self.scores[0].rows.axes)), sum(x.depth for x in self.scores)
        self.streamed = [product.columns for product in self.scores + self.sums]
        self.sides = [product.rows for product in self.scores] + self.streamed
        self.item = max(max(side.element_bytes for side in self.sides), 1)
        # A score's keys may be a sum's values, so depths and columns count as one axis if they are as long.
        inner = {
            axis.extent: axis for axis in (*(x.contraction.depth[0] for x in self.scores), *chain.columns)
        }
        common = {x.name: {k: inner[k.extent] for k in x.contraction.depth[:1]} for x in self.scores}
        pairs = ((side, {**common.get(side.member.name, {}), **side.member.to_root}) for side in self.sides)
        self.twins = twin_sides(pairs) if max(inner) <= WIDEST else {}
        self.declare_knobs()

    def product(self, member: Member, verdict: Verdict | None) -> Product:
        return Product(member, self.chain.contraction(member), verdict)

    @abstractmethod
    def declare_knobs(self) -> None: ...

    def shared_sides(self, knobs: Knobs) -> dict[Side, Side]:
        """The twins that read one tile. In parts, the sums have another axis than the scores, and cannot."""
        sums = {x.columns for x in self.sums} if knobs["parts"] > 1 else set()
        return {side: first for side, first in self.twins.items() if (side in sums) == (first in sums)}

    def planes(self, side: Side) -> int:
        """The matrices in one tile of it."""
        return 1

    def multiplications(self, product: Product) -> int:
        """For each of its terms."""
        return 1

    def work(self, columns: int) -> int:
        """The multiply-adds for one row and one place on the axis."""
        own = [x.depth * self.multiplications(x) for x in self.scores]
        return int(sum(own) + columns * max(map(self.multiplications, self.sums), default=1))

    @property
    def terms(self) -> float:
        """All the multiply-adds, of which a mask is taken to leave half."""
        places = int(size(self.batch)) * self.height * self.length
        return places * self.work(self.width * len(self.sums)) / (2 if self.masks else 1)

    def block_order(self, root: Stage, batch: list[Loop], row_block: Loop, knobs: Knobs) -> list[Loop]:
        """Under a mask the longest rows start first, within a band whose operands stay in L2."""
        if not self.masks:
            return [*batch, row_block]
        slacks = list(map(expr.slack, self.masks))
        if not all(
            slack and any(x is self.rows and weight < 0 for x, weight in slack.terms) for slack in slacks
        ):
            row_block = root.reverse(row_block)
        row = sum(x.depth * self.planes(x.columns) for x in self.scores if x.columns not in self.twins)
        row += sum(self.width * self.planes(x.columns) for x in self.sums if x.columns not in self.twins)
        room = _L2_SHARE * self.target.l2_bytes / max(int(self.length * row * self.item), 1)
        if knobs.get("persistent") or any(axis.is_dynamic for axis in self.batch):
            return [*batch, row_block]  # a persistent block evens out its own tiles
        return rows_first(root, batch, row_block, room)

    def slice_knobs(self) -> dict[str, tuple[Choice, ...]]:
        fewest = ceil_div(self.width, WIDEST + 64)
        return {"slices": tuple(range(fewest, 2 * fewest + 1))} if self.width > WIDEST else {}

    def is_deep(self, scores: Product, knobs: Knobs) -> bool:
        return scores.depth > WIDEST and not knobs.get("keep_rows")

    def block_k(self, scores: Product, knobs: Knobs) -> int:
        return _DEEP_TILE if self.is_deep(scores, knobs) else _padded(scores.depth, scores.depth)

    def tile_bytes(self, knobs: Knobs, gap: int = 0) -> int:
        outer = 1 if any(self.is_deep(x, knobs) for x in self.scores) else knobs["stages"]
        elements = {x.columns: knobs["block_j"] * (self.padded_width(knobs) + gap) * outer for x in self.sums}
        for scores in self.scores:
            row, is_deep = self.block_k(scores, knobs) + gap, self.is_deep(scores, knobs)
            elements[scores.rows] = knobs["block_m"] * row * (knobs["stages"] if is_deep else 1)
            elements[scores.columns] = knobs["block_j"] * row * (knobs["stages"] if is_deep else outer)
        shared = self.shared_sides(knobs)
        return int(sum(n * self.planes(x) for x, n in elements.items() if x not in shared) * self.item)

    def cache_operands(self, one: Pass, weights: str) -> Tiles:
        tiles = {x.rows: cache_side(one.stages[x.name], x.rows, x.dtype, weights) for x in self.sums}
        for x in self.scores:
            tiles |= cache_sides(one.stages[x.name], x)
        return tiles | {x.columns: cache_side(one.stages[x.name], x.columns, x.dtype) for x in self.sums}

    def stage_operands(
        self, one: Pass, knobs: Knobs, weights: str
    ) -> tuple[Tiles, dict[Product, tuple[Loop, Loop]]]:
        """The tiles of every side, with the weights in that scope; and each score's loops over its depth."""
        tiles, loops = self.cache_operands(one, weights), {}
        for tile in (tile for x in self.sums for tile in tiles[x.rows]):
            tile.compute_at(one.host, one.tile)
        share_tiles(tiles, self.shared_sides(knobs))
        hosts = dict.fromkeys(self.streamed, (one.host, one.tile))
        for x in self.scores:
            stage = one.stages[x.name]
            elements = sorted(stage.axis, key=lambda loop: loop.axis in x.columns.axes)
            loops[x] = tile_terms(stage, gather(stage, stage.reduce_axis), self.block_k(x, knobs), elements)
            hosts[x.rows] = one.grid.root, one.grid.block
            hosts |= dict.fromkeys(x.sides if self.is_deep(x, knobs) else (), (stage, loops[x][0]))
        for side in self.sides:
            for tile in tiles[side]:
                tile.compute_at(*hosts[side])
        return tiles, loops

    def pipeline(self, one: Pass, loops: Mapping[Product, tuple[Loop, Loop]], knobs: Knobs) -> None:
        deep = [(one.stages[x.name], loops[x][0]) for x in self.scores if self.is_deep(x, knobs)]
        for stage, loop in deep or [(one.host, one.tile)]:
            load_ahead(stage, loop, knobs)

    def columns(self, knobs: Knobs) -> int:
        """That a block sums into, without padding."""
        return ceil_div(self.width, knobs.get("slices", 1)) * max(len(self.sums), 1)

    def guess_us(self, knobs: Knobs, cycles_a_tile: float, resident: int) -> float:
        rounds, tiles = ceil_div(self.blocks(knobs), self.target.sm_count), self.tiles(knobs)
        if knobs.get("persistent"):
            rounds = ceil_div(rounds, resident) * resident
        elif self.chain.has_length_from_data:  # the longest may start last
            rounds += resident
        tiles = (tiles + knobs["block_m"] / knobs["block_j"]) / 2 if self.masks else tiles
        cycles = rounds * (tiles * cycles_a_tile + self.ending(knobs) / resident)
        return float(cycles / (self.target.clock_ghz * 1e3) + 2 + 6 * (knobs["parts"] > 1))

    def ending(self, knobs: Knobs) -> float:
        """The cycles of a tile of rows in which its block multiplies nothing."""
        return 4000


class MatrixChainRule(ProductChainRule):
    """On tensor cores. Each warp keeps whole rows, so the scores never leave its registers."""

    is_approximate = True  # it may use the hardware's quick functions

    def declare_knobs(self) -> None:
        self.vectors = self.chain.vectors
        self.boxes = {side for side in self.sides if side.is_box and not side.unaligned}
        hopper, is_deep = may_use_tma(self.target, self.options), any(x.depth > WIDEST for x in self.scores)
        may_keep_rows = is_deep and bool(self.sums)
        by_tma = hopper and self.boxes.issuperset(self.streamed) and (may_keep_rows or not is_deep)
        in_rows = bool(self.sums) and self.group.root.formula.axes[-1].extent == self.width
        whole = in_rows and self.width * dtypes.size_of(self.group.result_type) % 32 == 0
        many = size(self.batch) * ceil_div(self.height, 64) > self.target.sm_count
        self.knobs = {
            "instruction": instructions_for(self.target, self.options),
            "block_m": tuple(rows for rows in (16, 32, 64, 128, 192, 256) if rows < max(2 * self.height, 65)),
            "block_j": tuple(
                keys for keys in (16, 32, 64, 96, 128, 160, 176, 192, 256) if keys < max(2 * self.length, 17)
            ),
            "warp_rows": (16, 32),
            "stages": (2, 3, 4) if self.options.allows("pipelining") else (1,),
            "load": (*("producer", "tma") * by_tma, "threads"),
            "store": store_ways(whole, hopper),
            "blocks_per_sm": (1, 2, 3),
            "persistent": (False, True)
            if by_tma and many and self.options.allows("persistent")
            else (False,),
            **self.part_knobs(128),
            **self.slice_knobs(),
            **({"keep_rows": (False, True)} if may_keep_rows else {}),
        }

    def padded_width(self, knobs: Knobs) -> int:
        return _padded(ceil_div(self.width, knobs.get("slices", 1)), self.width) if self.sums else 1

    def needs(self, knobs: Knobs) -> BlockNeeds:
        width = self.padded_width(knobs)
        sums, by_warps = max(len(self.sums), 1), knobs["instruction"] == MMA.name
        # Weights are half as wide as the scores, and the last sum's mostly take their place.
        held = len(self.scores) + 0.3 * sums if by_warps else max(len(self.scores) + (sums - 1) / 2, 1.5)
        registers = (knobs["block_j"] * held + width * sums) * knobs["warp_rows"] / 32 + (
            60 if by_warps else 30
        )
        staged = staging_bytes(self.group, knobs["block_m"] * width * sums, knobs["store"], knobs["parts"])
        staged += sum(knobs["stages"] * knobs["block_j"] * dtypes.size_of(x.dtype) for x in self.vectors)
        threads = knobs["block_m"] // knobs["warp_rows"] * 32
        return BlockNeeds(
            threads, registers, self.tile_bytes(knobs) + staged + 512, knobs["load"] == "producer"
        )

    def accepts(self, knobs: Knobs) -> bool:
        together, use = WGMMA.warps if knobs["instruction"] == WGMMA.name else 1, self.needs(knobs)
        copied = knobs["block_j"] * (sum(self.block_k(x, knobs) for x in self.scores) + self.columns(knobs))
        is_deep = any(self.is_deep(x, knobs) for x in self.scores)
        return bool(
            knobs["block_m"] % (knobs["warp_rows"] * together) == 0
            and use.threads <= 384
            and (copied <= 256 * use.threads if knobs["load"] == "threads" else not is_deep)
            and use.registers <= MOST_REGISTERS
            and use.resident(self.target) >= knobs["blocks_per_sm"]
            and (knobs["load"] != "producer" or knobs["stages"] > 1)
            and (knobs["load"] != "tma" or knobs["stages"] != 2)  # it would fetch each tile as it is needed
            and (knobs["store"] != "tma" or knobs["parts"] == 1)
            and self.parts_are_sensible(knobs)
            and (
                not knobs["persistent"]
                or (knobs["load"] == "producer" and self.blocks(knobs) > self.slots(knobs))
            )
        )

    def slots(self, knobs: Knobs) -> int:
        return int(self.target.sm_count * knobs["blocks_per_sm"])

    def features(self, knobs: Knobs) -> dict[str, float]:
        use, area, columns = self.needs(knobs), knobs["block_m"] * knobs["block_j"], self.columns(knobs)
        resident = knobs["blocks_per_sm"] if use.has_producer else max(use.resident(self.target), 1)
        resident = min(resident, ceil_div(self.blocks(knobs), self.target.sm_count))
        slower = knobs["instruction"] == MMA.name and WGMMA.is_on(self.target)
        products = area * self.work(columns) / (self.target.tensor_lanes * (0.6 if slower else 1))
        # While some warps use the tensor cores others do the elementwise work, if there are others.
        between, teams = (area * 7 + knobs["block_m"] * (columns + 100)) / 128, use.threads * resident / 128
        cycles = max(products, (products + 1.8 * between) / teams) + 0.5 * between
        cycles += 0.8 * knobs["block_m"] * len(self.scores + self.sums)  # to start and await each product
        cycles += 0 if use.has_producer else 2 * knobs["block_j"]
        cycles *= {"producer": 1, "tma": 1.1, "threads": 1.25}[knobs["load"]]
        cycles *= 1 if knobs.get("keep_rows", True) else 1.5
        cycles *= 1 if self.length % knobs["block_j"] == 0 and self.height % knobs["block_m"] == 0 else 1.15
        return {"threads": use.threads, "resident": resident, "guess": self.guess_us(knobs, cycles, resident)}

    def best_guesses(self, count: int) -> list[Knobs]:
        """Those far behind come last: the cost model sees too little of what a narrow tile waits for."""
        found = super().best_guesses(max(count, _FEWEST_STARTS))
        guesses = [(self.features(knobs)["guess"], knobs) for knobs in found]
        close = _CLOSE * min((guess for guess, _ in guesses), default=0)
        return [knobs for _, knobs in sorted(guesses, key=lambda pair: max(pair[0], close))[:count]]

    def ending(self, knobs: Knobs) -> float:
        storing = {"direct": 0.22, "shared": 0.02, "tma": 0}[knobs["store"]]
        return float(
            (3200 if knobs["persistent"] else 4400) + storing * knobs["block_m"] * self.columns(knobs)
        )

    def fill(self, one: Pass, knobs: Knobs) -> None:
        tiles, loops = self.stage_operands(one, knobs, weights="local")
        for side in self.sides:
            for tile in tiles[side]:
                store_along(tile, side, depth_last=side.along_depth)
                swizzle(tile, by_tma=knobs["load"] != "threads" and side in self.boxes)
        for product in self.scores + self.sums:
            stage = one.stages[product.name]
            first = loops[product][1] if product in loops else one.within if stage is one.host else None
            self.tensorize(product, stage, first, knobs)
        if not self.sums:
            one.host.cooperate(one.within)
        self.stage_vectors(one, knobs)
        self.pipeline(one, loops, knobs)
        store_result(one.grid, knobs["store"])
        if len(self.sums) > 1:
            store_others(one.grid, knobs["store"])
        if knobs["persistent"]:
            one.grid.root.persist(self.slots(knobs))
        if self.is_approximate:
            one.grid.root.approximate()
        if knobs["blocks_per_sm"] > 1:
            one.grid.root.min_blocks(knobs["blocks_per_sm"])

    def tensorize(self, product: Product, stage: Stage, first: Loop | None, knobs: Knobs) -> None:
        stage.tensorize(first, knobs["instruction"], [knobs["block_m"] // knobs["warp_rows"], 1])

    def stage_vectors(self, one: Pass, knobs: Knobs) -> None:
        """What the weights read for each place on the axis alone is fetched ahead too, with the tiles."""
        schedule, by_tma = one.host.schedule, knobs["load"] != "threads"
        if any(self.is_deep(x, knobs) for x in self.scores):
            return
        for read in self.vectors:
            item = dtypes.size_of(read.dtype)
            source = schedule.tensor(self.group.names[read.source])
            is_box = source.shape[-1] * item % CHUNK_BYTES == 0 and knobs["block_j"] * item % 128 == 0
            if is_box and (found := _read_inside(source, one)):
                tile = schedule[schedule.cache_read(found[0], "shared", found[1])]
                tile.compute_at(one.host, one.tile)
                if by_tma:
                    tile.bulk_copy()


def _read_inside(source: Tensor, one: Pass) -> tuple[Tensor, list[Stage]] | None:
    """The tensor with its readers in the pass; or the copy of it that an earlier launch has stored."""
    readers = one.host.schedule.readers(source)
    if inside := [x for x in readers if is_inside(x, one.host, one.tile)]:
        return source, inside
    return next(
        filter(None, (_read_inside(x.tensor, one) for x in readers if x.formula.copied is source)), None
    )
