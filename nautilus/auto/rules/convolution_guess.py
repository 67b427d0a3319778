"""A guess at a convolution's time: a tile takes as long as an SM's busiest unit, or as its block alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nautilus.analysis.arithmetic import operator_cost
from nautilus.analysis.banks import LINE_BYTES, SECTOR_BYTES
from nautilus.analysis.constants import SM_BYTES_PER_CYCLE, norm
from nautilus.auto.group import Group
from nautilus.auto.rules.pixel_tiles import Tiling
from nautilus.auto.rules.rule import Knobs, ceil_div
from nautilus.graph.patterns.convolutions import Tail
from nautilus.graph.patterns.structure import bytes_read, size
from nautilus.ir import dtypes, expr
from nautilus.ir.index import index
from nautilus.ir.node import Expr
from nautilus.target.matrix_units import COLUMN_STEP, MATRIX_UNITS, MMA, WGMMA
from nautilus.target.model import SCHEDULERS_PER_SM


@dataclass(frozen=True)
class Weights:
    """Fitted to times on an H200. Waits are in cycles."""

    tensor: float = 1.07  # times the peak's time
    mma_on_hopper: float = 2.18
    fewest_columns: float = 28.6  # for which wgmma is as slow as for fewer
    shared: float = 1.33
    issue: float = 1.22
    fetch: float = 0.275
    box_row: float = 2.61
    store_sector: float = 2.06
    dram: float = 1.08
    torn_by_blocks: float = 3.51  # in sectors, for one that two blocks write
    torn_by_warps: float = 1.3
    drifting: float = 2.6  # times that, where persistent blocks drift apart
    own_issue: float = 1.38
    own_ending: float = 1.67
    own_store: float = 0.818
    exchange: float = 13.7  # instructions, for a value that lanes combine
    group_wait: float = 114
    turn_wait: float = 379
    load_wait: float = 2980
    part_wait: float = 862
    start_wait: float = 3420
    by_threads: float = 6.32  # instructions for each element of the image
    overlap: float = 5.85


class Guess:
    weights = Weights()

    def __init__(self, group: Group, tail: Tail) -> None:
        self.target, self.convolution = group.target, tail.convolution
        product, *after = (member.formula for member in tail.members)
        self.item = dtypes.size_of(group.result_type)
        self.result_bytes = int(size(group.root.formula.axes)) * self.item
        self.is_stored_whole, self.has_columns_last = tail.keeps_all_axes, tail.has_columns_last
        result = next(tensor for tensor, name in group.names.items() if name == group.root.name)
        self.row = index(result.shape[-1] if result.shape else 1).alignment * self.item
        work = sum(_instructions(x.term) * int(size(x.axes + x.reduce_axes)) for x in after)
        self.exchanges = sum(bool(x.combiner) * int(size(x.axes)) for x in after) / int(size(product.axes))
        self.is_parted = bool(tail.parted)
        self.operations = 2 + 2 * (product.where is not expr.TRUE) + work / int(size(product.axes))

    def time_us(self, knobs: Knobs, tiling: Tiling) -> float:
        rounds = ceil_div(tiling.blocks, self.target.sm_count)
        cycles = rounds * self._cycles(knobs, tiling, min(rounds, knobs["blocks_per_sm"]))
        return 4 + cycles / (self.target.clock_ghz * 1e3)

    def _cycles(self, knobs: Knobs, tiling: Tiling, resident: int) -> float:
        target, terms, weights = self.target, tiling.terms, self.weights
        unit, warps, steps = MATRIX_UNITS[knobs["instruction"]], knobs["warps"], knobs["steps"]
        k, teams = terms.count * terms.length, warps / SCHEDULERS_PER_SM
        columns = max(tiling.n, weights.fewest_columns) if unit is WGMMA else tiling.n
        multiplying = tiling.m * columns * k / unit.form(self.convolution.image.dtype).lanes(target)
        multiplying *= weights.tensor * (weights.mma_on_hopper if unit is MMA and WGMMA.is_on(target) else 1)

        loaded, windows = terms.count * tiling.stage_bytes(knobs["panel"]), k // tiling.window
        sectors, torn = self._stores(knobs, tiling)
        staged = (knobs["store"] == "shared") * tiling.m * tiling.n * 8
        filters = tiling.n * k * terms.item * tiling.m / (WGMMA.rows if unit is WGMMA else 16 * steps)
        reading = (filters + loaded + staged) / LINE_BYTES + warps * windows * tiling.window_registers

        summing = k / terms.depth * (steps * (5 if unit is WGMMA else 4 + tiling.n / 8) + 4)
        summing += (knobs["load"] == "threads") * weights.by_threads * loaded / terms.item / (32 * warps)
        ending = steps * tiling.n / 2 * (self.operations + 2 * bool(staged)) + 100
        ending += weights.exchange * (steps * tiling.n * 2 * self.exchanges + self.is_parted * tiling.n / 4)
        rows = (
            math.prod(tiling.halo[:-1]) + tiling.n * tiling.row(knobs["panel"]) * terms.item / knobs["panel"]
        )
        fetching = weights.fetch * loaded / SM_BYTES_PER_CYCLE + weights.box_row * terms.count * rows
        moved = (self.result_bytes + int(bytes_read(self.convolution.image))) / tiling.blocks
        moved += torn * SECTOR_BYTES * (weights.drifting if knobs["persistent"] else 1)

        groups = k / terms.depth / tiling.at_once(steps) if unit is WGMMA else windows
        waits = groups * weights.group_wait + terms.count * weights.turn_wait
        alone = max(multiplying, multiplying / teams + weights.own_issue * summing + waits)
        alone += max(teams, weights.own_ending) * ending + weights.own_store * sectors
        alone += weights.part_wait * knobs["store_parts"] * bool(staged)
        alone += weights.start_wait * (not knobs["persistent"])
        alone += weights.load_wait * (terms.count - (not knobs["persistent"])) / knobs["stages"] ** 2
        units = (
            multiplying,
            weights.shared * (reading + sectors / 2),
            weights.issue * teams * (summing + ending),
            fetching + weights.store_sector * sectors,
            weights.dram * moved * target.sm_count * target.clock_ghz / target.dram_gb_per_s,
        )
        return norm((*units, alone / resident), weights.overlap)

    def _stores(self, knobs: Knobs, tiling: Tiling) -> tuple[float, float]:
        """The sectors that a tile's stores name, and what it costs that some are written in parts."""
        stored, (last, phases) = self.result_bytes / tiling.blocks, [*tiling.columns.items()][-1]
        phases = phases if last.extent < COLUMN_STEP else 1
        length = max(knobs["width"], 2) * phases * self.item
        run, spread = min(length, 2 * LINE_BYTES if self.row % 8 == 0 else LINE_BYTES), 1.0
        if knobs["store"] == "direct":
            held = 2 * phases * self.item
            run, spread = min(length, 8 * held), held / math.gcd(self.row, held, 16)
        if not self.is_stored_whole:
            return 2 * stored / SECTOR_BYTES, 0
        if self.has_columns_last:
            run = (
                tiling.n // knobs["store_parts"] if knobs["store"] == "shared" else COLUMN_STEP
            ) * self.item
            return stored / min(run, SECTOR_BYTES), 0
        ragged = 1 - math.gcd(self.row, SECTOR_BYTES, run) / SECTOR_BYTES
        is_cut = knobs["width"] < size(self.convolution.pixels[0])
        torn = self.weights.torn_by_blocks * is_cut / length + self.weights.torn_by_warps * spread / run
        return stored * spread * (1 / SECTOR_BYTES + ragged / run), stored * ragged * torn


def _instructions(term: Expr) -> float:
    return sum(sum(operator_cost(node).values()) for node in expr.walk(term) if isinstance(node, expr.Op))
