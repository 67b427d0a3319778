"""The rule for a contraction on the ordinary arithmetic units: tiles in shared memory, then in registers.

A thread's outputs lie in strips as wide as one 16-byte read, and the lanes of a warp take neighbouring strips,
so that reads from shared memory are wide and free of conflicts. An operand whose memory runs along the
reduction can reach shared memory in three ways, and a knob chooses:

    kept        as it lies, by wide asynchronous copies; threads then read several steps of k at once
    scattered   transposed, by asynchronous copies of single elements
    staged      transposed, by wide loads into registers
"""

from __future__ import annotations

from nautilus.auto.contraction import ContractionRule, Frame, Side
from nautilus.auto.rule import Group, Knobs, arrange, ceil_div, cut, gather, pick, powers_of_two
from nautilus.auto.structure import Contraction, size
from nautilus.ir import dtypes
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.schedule import Schedule
from nautilus.schedule.loops import Loop

_SPARE_REGISTERS = 32  # for addresses and loop counters


class RegisterTileRule(ContractionRule):
    def __init__(self, group: Group, contraction: Contraction) -> None:
        super().__init__(group, contraction)
        self.words = dtypes.size_of(self.member.formula.term.dtype) // 4
        self.strip = 4 // self.words
        window = size(contraction.depth[1:])  # a tile of whole windows needs no division to find its place
        depths = {*powers_of_two(4 if self.k < 32 else 8, 64, self.k)}
        depths |= {window * count for count in (1, 2, 4, 8) if 8 <= window * count <= 72 and window > 1}
        small = size(contraction.batch) * self.m * self.n <= 64 * 64 * 2 * self.target.sm_count
        self.knobs = {
            "block_m": powers_of_two(4 if self.m < 32 else 16, 256, self.m),
            "block_n": powers_of_two(4 if self.n < 32 else 16, 256, self.n),
            "block_k": tuple(sorted(depths)),
            "thread_m": powers_of_two(1 if small or self.m < 32 else 4, 16, self.m),
            "thread_n": powers_of_two(1 if small or self.n < 32 else 4, 16, self.n),
            "lanes_m": (4, 8) if min(self.m, self.n) >= 32 else powers_of_two(1, self.target.warp_size),
            "stages": (1, 2, 3, 4)
            if self.options.allows("pipelining") and all(s.operands for s in self.sides)
            else (1,),
            "k_groups": (1, 2, 4, 8) if small and group.may_reorder else (1,),
            "min_blocks": (1, 2, 3, 4),
            **{f"path_{s.role}": ("kept", "scattered", "staged") for s in self.sides if s.along_depth},
            **self.grid_knobs(128 * 128),
        }

    def threads(self, knobs: Knobs) -> int:
        return int(
            knobs["block_m"] * knobs["block_n"] // (knobs["thread_m"] * knobs["thread_n"]) * knobs["k_groups"]
        )

    def registers(self, knobs: Knobs) -> int:
        count = knobs["thread_m"] * knobs["thread_n"] + 2 * (knobs["thread_m"] + knobs["thread_n"])
        for side in self.sides:
            path, tile = knobs.get(f"path_{side.role}"), knobs[f"block_{side.role}"] * knobs["block_k"]
            count += {"kept": 2 * knobs[f"thread_{side.role}"], "staged": tile // self.threads(knobs)}.get(
                str(path), 0
            )
        return int(count * self.words + _SPARE_REGISTERS)

    def shared_bytes(self, knobs: Knobs) -> int:
        tiles = sum(
            (knobs[f"block_{s.role}"] + 4) * (knobs["block_k"] + 4) * s.element_bytes for s in self.sides
        )
        parts = (
            (knobs["k_groups"] > 1) * knobs["k_groups"] * knobs["block_m"] * knobs["block_n"] * 4 * self.words
        )
        return int(tiles * knobs["stages"] + parts)

    def accepts(self, knobs: Knobs) -> bool:
        warp, paths = self.target.warp_size, [knobs.get(f"path_{side.role}") for side in self.sides]
        across, down = knobs["block_n"] // knobs["thread_n"], knobs["block_m"] // knobs["thread_m"]
        whole_warps = across * down >= warp and across >= warp // knobs["lanes_m"]
        if not (across and down >= knobs["lanes_m"] and (whole_warps or self.m * self.n < warp)):
            return False
        threads, registers = self.threads(knobs), self.registers(knobs)
        resident = self.target.occupancy(threads, min(registers, 256), self.shared_bytes(knobs)).blocks_per_sm
        caps_registers = self.target.registers_per_sm // (threads * knobs["min_blocks"]) < 1.5 * registers
        return bool(
            threads <= 512
            and resident >= knobs["min_blocks"]
            and (knobs["min_blocks"] == 1 or caps_registers)
            and knobs["block_k"] % (knobs["k_groups"] * (self.strip if "kept" in paths else 1)) == 0
            and knobs["block_k"] * knobs["thread_m"] * knobs["thread_n"] <= 4608
            and (knobs["block_m"] + knobs["block_n"]) * knobs["block_k"] <= 96 * threads
            and knobs["stages"] <= min(self.depth_tiles(knobs), 2 if "staged" in paths else 4)
            and (knobs["stages"] > 1 or self.depth_tiles(knobs) < 4 or len(self.knobs["stages"]) == 1)
            and self.grid_is_sensible(knobs)
        )

    def features(self, knobs: Knobs) -> dict[str, float]:
        threads, blocks, target = self.threads(knobs), self.blocks(knobs), self.target
        registers, shared = self.registers(knobs), self.shared_bytes(knobs)
        rounds = ceil_div(blocks, target.sm_count)
        warps = (
            min(rounds, target.occupancy(threads, min(registers, 255), shared).blocks_per_sm) * threads / 32
        )
        outputs = knobs["thread_m"] * knobs["thread_n"]
        reads = sum(ceil_div(knobs[f"thread_{side.role}"], 4) for side in self.sides)
        copies = 0.0
        for side in self.sides:
            path = (
                knobs.get(f"path_{side.role}", "kept") if knobs["pad"] or not side.unaligned else "scattered"
            )
            each = knobs[f"block_{side.role}"] * knobs["k_groups"] / threads
            copies += each * {"kept": 0.5, "scattered": 2.0, "staged": 1.5}[path]
            copies += 0.05 * outputs * (knobs.get(f"path_{side.role}") == "kept")
        step = max(outputs + reads + copies + 24 / knobs["block_k"], 8 * reads) * threads / knobs["k_groups"]
        cycles = rounds * self.depth_tiles(knobs) * knobs["block_k"] * step / target.float32_lanes
        waiting = self.depth_tiles(knobs) * 600 / knobs["stages"] * rounds * threads / 32 / max(warps, 1)
        cycles = max(cycles * (1 + 4 / max(warps, 1) ** 2), waiting) + 100 * knobs["k_groups"]
        guess = cycles / (target.clock_ghz * 1e3) * (1 + 0.002 * abs(knobs["block_order"] - 8) / 8)
        return {
            "threads": threads,
            "outputs": outputs,
            "warps": warps,
            "shared": shared,
            "balance": blocks / (rounds * target.sm_count),
            "guess": guess + self.overhead_us(knobs),
        }

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        frame = self.frame(schedule, knobs)
        frame.root.bind(frame.block, "blockIdx.x")
        frame.accumulator.compute_at(frame.root, self.share_outputs(frame, knobs))
        if knobs["min_blocks"] > 1:
            frame.root.min_blocks(knobs["min_blocks"])

        stage, kept = frame.accumulator, {s.role for s in self.sides if knobs.get(f"path_{s.role}") == "kept"}
        vector = self.strip if kept else 1
        steps = knobs["block_k"] // (knobs["k_groups"] * vector)
        depth = cut(
            stage,
            gather(stage, stage.reduce_axis),
            "tile",
            group=knobs["k_groups"],
            step=steps,
            vector=vector,
        )
        arrange(stage, [*depth.values(), *stage.axis])
        for loop in pick(depth, "group"):
            stage.bind(loop, "threadIdx.y")
        for loop in pick(depth, "step", "vector"):
            stage.unroll(loop)
        for side in self.sides:
            reload_at = pick(depth, "tile", "group", "step", *(() if side.role in kept else ("vector",)))[-1]
            self.stage_operands(schedule, frame, side, knobs, depth["tile"], reload_at)
        if knobs["stages"] > 1:
            stage.pipeline(depth["tile"], stages=knobs["stages"])

    def share_outputs(self, frame: Frame, knobs: Knobs) -> Loop:
        """Cuts the block's tile into warps, strips, lanes and elements; returns the loop over threads."""
        root, lanes_m = frame.root, knobs["lanes_m"]
        lanes_n = min(self.target.warp_size // lanes_m, knobs["block_n"] // knobs["thread_n"])

        def digits(loop: Loop, role: str, **lanes: int) -> dict[str, Loop]:
            count = knobs[f"thread_{role}"]
            width = 1 if knobs.get(f"path_{role}") == "kept" else min(count, self.strip)
            return cut(root, loop, "warp", strip=count // width, **lanes, element=width)

        # Neighbouring lanes read the same columns: shared memory then serves a 16-byte read in half the turns.
        pair = min(lanes_m, 2)
        row = digits(frame.rows, "m", lane=lanes_m // pair, pair=pair)
        column = digits(frame.columns, "n", lane=lanes_n)
        threads = [row["warp"], column["warp"], *pick(row, "lane"), *pick(column, "lane"), *pick(row, "pair")]
        own = [*pick(row, "strip", "element"), *pick(column, "strip", "element")]
        arrange(root, [*threads, *own])
        thread = gather(root, threads, "thread")
        root.bind(thread, "threadIdx.x")
        for loop in pick(column, "element"):
            root.vectorize(loop)
        return thread

    def stage_operands(
        self, schedule: Schedule, frame: Frame, side: Side, knobs: Knobs, tile_loop: Loop, reload_at: Loop
    ) -> None:
        path = knobs.get(f"path_{side.role}")
        for tile in frame.tiles[side.role]:
            self.store_along(tile, side, depth_last=path == "kept")
            tile.compute_at(frame.accumulator, tile_loop)
            if path:
                tile.pad_rows(CHUNK_BYTES // dtypes.size_of(tile.tensor.dtype))
            if path == "scattered":
                tile.cooperate(width=1)
            registers = schedule[schedule.cache_read(tile, "local", [frame.accumulator])]
            registers.compute_at(frame.accumulator, reload_at)
