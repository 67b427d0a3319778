"""The rule for a contraction on the ordinary arithmetic units: tiles in shared memory, then in registers.

    for block, thread:
        for k_tile:                         pipelined; each product of the group has such a loop
            A_shared, B_shared = ...        by all threads
            for k_step:
                A_local, B_local = ...      what this thread needs of them
                C_local[i, j] += A_local[i] * B_local[j]
        C = C_local

A thread's outputs lie in strips as wide as one 16-byte read, and a warp's lanes take neighbouring strips,
so that reads from shared memory are wide and free of conflicts. An operand whose memory runs along the
reduction can reach shared memory in four ways, and a knob chooses:

    kept        as it lies, by wide asynchronous copies; threads then read several steps of k at once
    scattered   transposed, by asynchronous copies of single elements
    staged      transposed, by wide loads into registers
    turned      transposed once by a pre-pass, after which wide asynchronous copies do
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from nautilus.auto.resources import BlockNeeds
from nautilus.auto.rules.products import ProductRule
from nautilus.auto.rules.rule import Knobs, ceil_div, powers_of_two
from nautilus.auto.tactics.grid import Grid
from nautilus.auto.tactics.loops import arrange, cut, gather, pick
from nautilus.auto.tactics.operands import Tiles, spread_over_banks, store_along
from nautilus.graph.patterns.products import Product, Side
from nautilus.graph.patterns.structure import bytes_read, size
from nautilus.ir import dtypes
from nautilus.ir.access import Access
from nautilus.ir.expr import Load, Op, loads, replace_nodes, walk
from nautilus.ir.expr.sharing import named
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Stage
from nautilus.schedule.loops import Loop

_SPARE_REGISTERS = 32  # for addresses and loop counters
_LONGEST_LOOP = 4608  # instructions of arithmetic; about twice what the instruction cache holds
_SCHEDULERS = 4  # of an SM, each with its own warps

# The guess counts a thread's work in issued instructions. These are fitted to timings on an H100.
_ARITHMETIC, _MORE_WHEN_KEPT, _MORE_WHEN_LONGEST = 1.05, 0.09, 0.05  # for each instruction
_SHARED_READ, _TILE_OVERHEAD, _MEMORY_LATENCY = 2.7, 55, 400
_RESULT, _PARTIAL_RESULT = 2.0, 2.6  # to store one, and to add another group's
_COPY = {"wide": 2.0, "kept": 6.0, "scattered": 9.0, "staged": 6.5}  # for each element
_CONFLICTS, _DIVISIONS = 0.016, 2.0  # more for a transposing copy, by block_k; times more for a broken window


def _path(side: Side, knobs: Knobs) -> str | None:
    return knobs[f"path_{side.role}"] if side.along_depth else None


def _absorbed(product: Product) -> set[Expr]:
    """Operands along the reduction alone that stand only inside other operands, and so need no tile."""
    wide = {x for side in product.sides for x in side.operands if not x.vars.isdisjoint(side.axes)}
    around = replace_nodes(product.member.formula.term, {x: named("tile", x.dtype) for x in wide})
    return {x for side in product.sides for x in side.operands} - wide - set(walk(around))


class RegisterTileRule(ProductRule):
    def declare_knobs(self) -> None:
        formula = self.products[0].member.formula
        self.words = dtypes.size_of(formula.term.dtype) // 4
        self.strip = 4 // self.words
        # A tile of whole windows needs no division to find its place.
        self.window = window = int(size(formula.reduce_axes[1:]))
        depths = {*powers_of_two(4 if self.k < 32 else 8, 64, self.k)}
        depths |= {window * count for count in (1, 2, 4, 8) if 8 <= window * count <= 72 and window > 1}
        small = self.batch * self.m * self.n <= 64 * 64 * 2 * self.target.sm_count
        is_fma = formula.combiner == "add" and isinstance(formula.term, Op) and formula.term.name == "mul"
        self.instructions_a_term = 1 if is_fma else 2
        self.turnable = {side: self.read_to_turn(side) for side in self.sides if side.along_depth}
        self.absorbed = {operand for product in self.products for operand in _absorbed(product)}
        turns = {role: [x for side, x in self.turnable.items() if side.role == role] for role in "mn"}
        may_pipeline = self.options.allows("pipelining") and all(side.operands for side in self.sides)
        is_alone = len(self.products) == 1 and not self.chain
        grid = self.grid_knobs()
        self.knobs = {
            "block_m": powers_of_two(4 if self.m < 32 else 16, 256, self.m),
            "block_n": powers_of_two(4 if self.n < 32 else 16, 256, self.n),
            "block_k": tuple(sorted(depths)),
            "thread_m": powers_of_two(1 if small or self.m < 32 else 4, 16, self.m),
            "thread_n": powers_of_two(1 if small or self.n < 32 else 4, 16, self.n),
            "lanes_m": (4, 8) if min(self.m, self.n) >= 32 else powers_of_two(1, self.target.warp_size),
            "stages": (1, 2, 3, 4) if may_pipeline else (1,),
            "k_groups": (1, 2, 4, 8) if small and is_alone and self.group.may_reorder else (1,),
            "min_blocks": (1, 2, 3, 4),
            **{
                f"path_{x}": ("kept", "scattered", "staged", *["turned"] * all(own))
                for x, own in turns.items()
                if own
            },
            **grid,
            # The FMA pipes are slow enough that L2 keeps up in almost any order.
            "block_order": tuple(order for order in grid["block_order"] if order in (1, 8)),
        }

    def read_to_turn(self, side: Side) -> Load | None:
        """The side's one operand, if a transposed copy of its tensor would run along the side's axes."""
        read = side.operands[0] if len(side.operands) == 1 else None
        if not (isinstance(read, Load) and self.options.allows("padding")):
            return None
        whole = (
            isinstance(read.source, Tensor)
            and Access.of(read).is_plain
            and size(read.vars) == read.source.size
        )
        return read if whole and read.vars >= set(side.axes) else None

    def threads(self, knobs: Knobs) -> int:
        return int(
            knobs["block_m"] * knobs["block_n"] // (knobs["thread_m"] * knobs["thread_n"]) * knobs["k_groups"]
        )

    def needs(self, knobs: Knobs) -> BlockNeeds:
        threads, depth, loading, tiles = self.threads(knobs), knobs["block_k"], 0, 0
        for side in self.sides:
            path, edge = _path(side, knobs), knobs[f"block_{side.role}"]
            loading += {"kept": 2 * knobs[f"thread_{side.role}"], "staged": edge * depth // threads}.get(
                path or "", 0
            )
            for operand in (x for x in side.operands if x not in self.absorbed):
                across = 1 if operand.vars.isdisjoint(side.axes) else edge
                rows = across if path == "kept" or across == 1 else depth
                padding = 0 if path in (None, "turned") else rows * CHUNK_BYTES
                tiles += across * depth * dtypes.size_of(operand.dtype) + padding
        count, rows, columns = len(self.products), knobs["thread_m"], knobs["thread_n"]
        registers = (count * rows * columns + 2 * (rows + columns) + loading // count) * self.words
        exchanged = (
            (knobs["k_groups"] > 1) * knobs["k_groups"] * knobs["block_m"] * knobs["block_n"] * 4 * self.words
        )
        return BlockNeeds(
            threads, min(registers + _SPARE_REGISTERS, 256), tiles * knobs["stages"] + exchanged
        )

    def accepts(self, knobs: Knobs) -> bool:
        warp, paths = self.target.warp_size, (knobs.get("path_m"), knobs.get("path_n"))
        across, down = knobs["block_n"] // knobs["thread_n"], knobs["block_m"] // knobs["thread_m"]
        whole_warps = across * down >= warp and across >= warp // knobs["lanes_m"]
        if not (across and down >= knobs["lanes_m"] and (whole_warps or self.m * self.n < warp)):
            return False
        threads = self.threads(knobs)
        return bool(
            threads <= 512
            and knobs["block_k"] % (knobs["k_groups"] * (self.strip if "kept" in paths else 1)) == 0
            and self.arithmetic(knobs) <= _LONGEST_LOOP
            and (knobs["block_m"] + knobs["block_n"]) * knobs["block_k"] <= 96 * threads
            and knobs["stages"] <= min(self.depth_tiles(knobs), 2 if "staged" in paths else 4)
            and (knobs["stages"] > 1 or self.depth_tiles(knobs) < 4 or len(self.knobs["stages"]) == 1)
            and self.grid_is_sensible(knobs)
            and self.passes_agree(knobs)
            and self.fits(knobs)
        )

    def passes_agree(self, knobs: Knobs) -> bool:
        """A turned tensor is turned for both sides, and needs no padding besides."""
        turned = {read.source for read in self.turned(knobs).values()}
        others = [side for side in self.sides if _path(side, knobs) != "turned"]
        if turned and any(load.source in turned for side in others for load in loads(*side.operands)):
            return False
        return not knobs["pad"] or any(side.unaligned for side in others)

    def turned(self, knobs: Knobs) -> dict[Side, Load]:
        return {side: read for side, read in self.turnable.items() if read and _path(side, knobs) == "turned"}

    def fits(self, knobs: Knobs) -> bool:
        """Asking for several blocks on an SM is a choice only where it takes registers away."""
        use = self.needs(knobs)
        allowed = self.target.registers_per_sm // (use.threads * knobs["min_blocks"])
        caps = allowed < min(1.5 * use.registers, self.target.max_registers_per_thread)
        return bool((knobs["min_blocks"] == 1 or caps) and use.resident(self.target) >= knobs["min_blocks"])

    def features(self, knobs: Knobs) -> dict[str, float]:
        use, blocks, target = self.needs(knobs), self.blocks(knobs), self.target
        rounds = ceil_div(blocks, target.sm_count)
        together = max(min(rounds, use.resident(target)), 1)
        warps, outputs = (
            together * ceil_div(use.threads, target.warp_size),
            knobs["thread_m"] * knobs["thread_n"],
        )
        busiest = ceil_div(warps, _SCHEDULERS)  # the warps of the scheduler that has most
        cycles_each = _SCHEDULERS * target.warp_size / target.float32_lanes * (1 + 0.17 / busiest**2)
        summing = sum(
            self.depth_tiles(knobs, x)
            * math.hypot(self.tile_cost(x, knobs) * busiest * cycles_each, _MEMORY_LATENCY / knobs["stages"])
            for x in self.products
        )
        results = outputs * busiest * (_RESULT + _PARTIAL_RESULT * (knobs["k_groups"] - 1)) / together
        cycles = (summing + results) * rounds / together
        guess = cycles / (target.clock_ghz * 1e3) + self.overhead_us(knobs) + self.turning_us(knobs)
        return {
            "threads": use.threads,
            "outputs": outputs,
            "warps": warps,
            "shared": use.shared_bytes,
            "balance": blocks / (rounds * target.sm_count),
            "guess": guess * (1 + 0.002 * (knobs["block_order"] == 1)),
        }

    @property
    def floor_us(self) -> float:
        terms = sum(self.batch * self.m * self.n * int(x.depth) for x in self.products)
        return 2e6 * terms / self.target.peak_flops()

    def arithmetic(self, knobs: Knobs) -> int:
        """A thread's instructions for one tile's terms."""
        steps = knobs["block_k"] // knobs["k_groups"]
        return int(steps * knobs["thread_m"] * knobs["thread_n"] * self.instructions_a_term)

    def tile_cost(self, product: Product, knobs: Knobs) -> float:
        arithmetic = self.arithmetic(knobs)
        cost = _TILE_OVERHEAD + arithmetic * (_ARITHMETIC + _MORE_WHEN_LONGEST * arithmetic / _LONGEST_LOOP)
        for side in product.sides:
            reads = knobs["block_k"] / knobs["k_groups"] * knobs[f"thread_{side.role}"] / self.strip
            copies = knobs["block_k"] * knobs[f"block_{side.role}"] / self.threads(knobs)
            cost += _SHARED_READ * reads + self.copy_cost(side, knobs) * copies
            cost += _MORE_WHEN_KEPT * arithmetic * (_path(side, knobs) == "kept")
        return float(cost)

    def copy_cost(self, side: Side, knobs: Knobs) -> float:
        """Of one element on its way to shared memory."""
        path = _path(side, knobs) or "wide"
        if path == "turned":
            return _COPY["wide"]
        if not all(Access.of(read).is_plain for read in loads(*side.operands)):
            return _COPY["scattered"] * (_DIVISIONS if knobs["block_k"] % self.window else 1)
        if side.unaligned and not knobs["pad"] and self.window == 1:
            return _COPY["scattered"]
        return float(_COPY[path] * (1 + _CONFLICTS * knobs["block_k"] * (path in ("scattered", "staged"))))

    def turning_us(self, knobs: Knobs) -> float:
        """For the pre-passes that do not take the place of a padding one."""
        padded = [read for side in self.sides for read in side.unaligned] if knobs["pad"] else []
        reads = {read.source: read for read in self.turned(knobs).values() if read not in padded}.values()
        moved = sum(2 * bytes_read(read) for read in reads)
        return 2 * len(reads) + int(moved) / (0.85 * self.target.dram_gb_per_s * 1e3)

    def pre_passes(self, knobs: Knobs) -> Iterator[tuple[Side, Load, list[int]]]:
        for side, read in self.turned(knobs).items():
            yield (
                side,
                read,
                [number for axis in side.axes for number, at in enumerate(read.indices) if axis in at.vars],
            )
        yield from super().pre_passes(knobs)

    def fill(self, grid: Grid, sums: dict[Product, Stage], tiles: Tiles, knobs: Knobs) -> Loop:
        """Threads share out the root's tile; or each product's, where a chain leaves the root none."""
        root = grid.root
        loop = grid.block if self.chain else self.share_outputs(root, grid.inner, knobs)
        for stage in sums.values():
            stage.compute_at(root, loop)
        if knobs["min_blocks"] > 1:
            root.min_blocks(knobs["min_blocks"])
        for product, stage in sums.items():
            if self.chain:
                stage.set_scope("local")  # a stage that binds threads would else be put in shared memory
                self.share_outputs(stage, [gather(stage, side.axes) for side in product.sides], knobs)
            self.multiply(product, stage, tiles, knobs)
        if self.chain:
            root.cooperate()
        return loop

    def share_outputs(self, stage: Stage, tile: list[Loop], knobs: Knobs) -> Loop:
        """Cuts the block's tile into warps, strips, lanes and elements; returns the loop over threads."""
        lanes_m = knobs["lanes_m"]
        lanes_n = min(self.target.warp_size // lanes_m, knobs["block_n"] // knobs["thread_n"])

        def digits(loop: Loop, role: str, **lanes: int) -> dict[str, Loop]:
            count = knobs[f"thread_{role}"]
            width = 1 if knobs.get(f"path_{role}") == "kept" else min(count, self.strip)
            return cut(stage, loop, "warp", strip=count // width, **lanes, element=width)

        # Pairs of lanes read the same columns: shared memory then serves a 16-byte read in half the turns.
        pair = min(lanes_m, 2)
        row = digits(tile[0], "m", lane=lanes_m // pair, pair=pair)
        column = digits(tile[1], "n", lane=lanes_n)
        threads = [row["warp"], column["warp"], *pick(row, "lane"), *pick(column, "lane"), *pick(row, "pair")]
        arrange(stage, [*threads, *pick(row, "strip", "element"), *pick(column, "strip", "element")])
        stage.bind(thread := gather(stage, threads, "thread"), "threadIdx.x")
        for loop in () if self.chain else pick(column, "element"):
            stage.vectorize(loop)
        return thread

    def multiply(self, product: Product, stage: Stage, tiles: Tiles, knobs: Knobs) -> None:
        schedule, groups = stage.schedule, knobs["k_groups"]
        vector = self.strip if any(_path(side, knobs) == "kept" for side in product.sides) else 1
        steps = knobs["block_k"] // (groups * vector)
        depth = cut(stage, gather(stage, stage.reduce_axis), "tile", group=groups, step=steps, vector=vector)
        elements = sorted((loop for loop in stage.tree.leaves if not loop.reduces), key=lambda x: x.is_walked)
        threads = sum(not loop.is_walked for loop in elements)
        arrange(stage, [*elements[:threads], *depth.values(), *elements[threads:]])
        for loop in pick(depth, "group"):
            stage.bind(loop, "threadIdx.y")
        for loop in pick(depth, "step", "vector"):
            stage.unroll(loop)
        for side, tile in ((x, tile) for x in product.sides for tile in tiles[x]):
            path = _path(side, knobs)
            store_along(tile, side, depth_last=path == "kept")
            tile.compute_at(stage, depth["tile"])
            spread_over_banks([tile] if path not in (None, "turned") else [])
            if path == "scattered":
                tile.cooperate(width=1)
            reload_at = pick(depth, "tile", "group", "step", *(() if path == "kept" else ("vector",)))[-1]
            schedule[schedule.cache_read(tile, "local", [stage])].compute_at(stage, reload_at)
        if knobs["stages"] > 1:
            stage.pipeline(depth["tile"], stages=knobs["stages"])
