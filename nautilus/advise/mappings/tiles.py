"""A tile of the result for each block, with its operands in shared memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from nautilus.advise.mappings.threads import BLOCK, power_of_two
from nautilus.auto.tactics.grid import bind_blocks
from nautilus.auto.tactics.loops import accumulator_of, arrange, cut, gather
from nautilus.auto.tactics.multiply import tile_terms
from nautilus.auto.tactics.operands import spread_over_banks
from nautilus.auto.tactics.packed import cache_exactly, read_once, stage_read
from nautilus.auto.tactics.pieces import cut_sides, stretch_for
from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.pieces import CutProduct
from nautilus.graph.patterns.products import Product
from nautilus.graph.patterns.quantized import QuantizedProduct, for_tensor_cores, packed_read, packed_side
from nautilus.graph.patterns.relations import contractions_before, own_axes, readers_of
from nautilus.graph.patterns.structure import Contraction, largest_read, mapped
from nautilus.ir import dtypes
from nautilus.ir.access import contiguous_axis
from nautilus.ir.index import Var
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.formula import Formula
from nautilus.schedule.loops import Loop
from nautilus.schedule.safety import Safety
from nautilus.target import Target
from nautilus.target.matrix_units import MATRIX_UNITS, MMA, WGMMA

_SIDE, _DEPTH = 16, 16  # threads along each side of a block, and terms in a tile
_FEW_ROWS = 32
_ROW_BYTES = 128  # of a tile for tensor cores, which is the widest swizzle


@dataclass(frozen=True)
class TiledProduct:
    """A contraction, and the stage that stores it: itself, or an elementwise reader."""

    stage: Stage
    root: Stage
    member: Member
    contraction: Contraction

    @staticmethod
    def of(stage: Stage, formulas: Mapping[Stage, Formula]) -> TiledProduct | None:
        if not (contraction := Contraction.of(formula := formulas[stage])):
            return None
        for reader in readers_of(stage, formulas):
            before = [] if formulas[reader].combiner else contractions_before(reader, formulas)
            if before and before[-1].name == stage.name:
                return TiledProduct(stage, reader, before[-1], contraction)
        return TiledProduct(stage, stage, Member(stage.name, formula, own_axes(formula)), contraction)

    def typed(self, target: Target, tf32: bool) -> Product | None:
        """As tensor cores may take it."""
        found = for_tensor_cores([(self.member, self.contraction)], Safety(self.stage.schedule), target, tf32)
        return found[0] if found else None

    def in_pieces(self) -> CutProduct | None:
        """As tensor cores may take it, once its sides are cut."""
        return CutProduct.of(self.member, self.contraction, Safety(self.stage.schedule), {})

    def cache(self, **typed: str) -> list[Stage]:
        found, schedule = self.contraction, self.stage.schedule
        sides = (found.batch + side + found.depth for side in (found.rows, found.columns))
        tiles = [
            schedule[x]
            for axes in sides
            for x in schedule.cache_operands(self.stage, axes, "shared", **typed)
        ]
        return [tile for tile in tiles if schedule.readers(tile.tensor)]

    def grid(self, height: int, width: int, role: str) -> tuple[Loop, Loop, Loop]:
        """The root's loops: over blocks, and over the rows and columns of one."""
        root, found = self.root, self.contraction
        rows, columns = (mapped(side, self.member.to_root) for side in (found.rows, found.columns))
        batch = [loop for loop in root.axis if loop.axis not in rows + columns]
        row = cut(root, gather(root, rows), "block", **{role: height})
        column = cut(root, gather(root, columns), "block", **{role: width})
        blocks = [*batch, row["block"], column["block"]]
        return bind_blocks(root, blocks, [row[role], column[role]]).block, row[role], column[role]


def shared_tiles(product: TiledProduct) -> None:
    """Each thread has one result, and the block loads the operands together.

    for block in blockIdx.x:
      for k_tile in range(K // 16):
        A_shared = A[16 rows, 16 terms]; B_shared = B[16 terms, 16 columns]
        for i_thread in threadIdx.y, j_thread in threadIdx.x, k_step in range(16):
          C_local[i, j] += A_shared[i, k] * B_shared[k, j]
    """
    height, width, depth = product.contraction.shape
    tiles, root = product.cache(), product.root
    stage = accumulator_of(product.stage, root)
    across = power_of_two(width, BLOCK // power_of_two(height, _SIDE))
    _, row, column = product.grid(power_of_two(height, BLOCK // across), across, "thread")
    root.bind(row, "threadIdx.y")
    root.bind(column, "threadIdx.x")
    stage.compute_at(root, column)
    terms = cut(stage, gather(stage, stage.reduce_axis), "tile", step=power_of_two(depth, _DEPTH))
    arrange(stage, [*terms.values(), *stage.axis])
    stage.unroll(terms["step"])
    for tile in tiles:
        tile.compute_at(stage, terms["tile"])
        reads = (load for load in stage.formula.loads if load.source is tile.tensor)
        if any(read.vars.intersection(product.contraction.columns) for read in reads):
            # Neighbouring threads have neighbouring columns, which should be in neighbouring banks.
            _store(tile, _summed_axes(tile, stage, product.contraction.batch), terms_last=False)


def tensor_tiles(product: TiledProduct, typed: Product, instruction: str) -> None:
    """As `shared_tiles`, but the warps multiply each pair of tiles on tensor cores."""
    (rows, columns, depth), dtype = product.contraction.shape, typed.dtype or ""
    unit, root, item = MATRIX_UNITS[instruction], product.root, dtypes.size_of(dtype)
    quantized = typed.quantized if isinstance(typed, QuantizedProduct) else None
    height, width = power_of_two(max(rows, unit.rows), 128), power_of_two(max(columns, 16), 128)
    warps = [height // 16, 1] if unit is WGMMA else [max(height // 64, 1), max(width // 32, 1)]
    span = power_of_two(max(depth, 32 // item), _ROW_BYTES // item)
    if isinstance(typed, CutProduct):
        tiles, span = _cut_tiles(product.stage, typed), min(span, stretch_for(depth))
        if unit is not WGMMA:  # a lane has two sets of sums, and the pieces of its fragments
            height, span = min(height, 64), min(span, 32)
            warps = [max(height // 32, 1), max(width // 32, 1)]
    elif quantized:
        tiles = [x for own in cache_exactly(product.stage, typed, lambda _: "shared").values() for x in own]
        span = power_of_two(span, int(min(quantized.stretch, span)))
    else:
        tiles = product.cache(dtype=dtype)
    stage = accumulator_of(product.stage, root)
    block, row, _ = product.grid(height, width, "tile")
    stage.compute_at(root, block)
    last = typed.channel if isinstance(typed, CutProduct) else None
    terms = sorted(stage.reduce_axis, key=lambda loop: loop.axis is last)
    outer, within = tile_terms(stage, gather(stage, terms), span, stage.axis)
    for tile in tiles:
        as_matrix(tile, stage, product.contraction.batch)
        tile.compute_at(stage, outer)
    stage.tensorize(within, instruction, warps, **({"tf32": True} if item == 4 else {}))
    if isinstance(typed, CutProduct) or (quantized and quantized.is_promoted):
        stage.promote()
    root.cooperate(row)


def _cut_tiles(stage: Stage, typed: CutProduct) -> list[Stage]:
    """Tiles of pieces. The launches that cut the sides also align their rows, and put channels last."""
    cuts, schedule = {side: typed.cuts[side.role] for side in typed.sides}, stage.schedule
    padding = {side: typed.channels_last(side) or {read: [] for read in side.unaligned} for side in cuts}
    names: dict[object, str] = {x: schedule.names[schedule.tensor(x)] for x in schedule.names}
    return [tile for own in cut_sides({typed: stage}, cuts, padding, names).values() for tile in own]


def may_unpack(typed: Product, instructions: Collection[str]) -> bool:
    """Whether its columns are packed. Beside many rows, only wgmma takes them from registers fast enough."""
    is_plain = not isinstance(typed, QuantizedProduct) and packed_side(typed) is typed.columns
    return is_plain and (typed.contraction.shape[0] <= _FEW_ROWS or WGMMA.name in instructions)


def unpacking_tiles(product: TiledProduct, typed: Product) -> None:
    """Packed columns stay so in shared memory, and are unpacked in registers.

    With few rows, the warps share the terms too.
    """
    (rows, _, depth), root, schedule = product.contraction.shape, product.root, product.stage.schedule
    tiles = cache_exactly(product.stage, typed, lambda side: "local" if side is typed.columns else "shared")
    (plain,), (unpacked,) = tiles.values()
    stage = accumulator_of(product.stage, root)
    if rows <= _FEW_ROWS:
        width, span = 64, power_of_two(max(depth, 128), 512)
        instruction, warps = MMA.name, [1, 4, span // 128]
    else:
        width, span, instruction, warps = 128, 64, WGMMA.name, [1, 8]
    block, row, _ = product.grid(power_of_two(max(rows, 16), 256), width, "tile")
    stage.compute_at(root, block)
    outer, within = tile_terms(stage, gather(stage, stage.reduce_axis), span, stage.axis)
    as_matrix(plain, stage, product.contraction.batch)
    for tile in plain, unpacked:
        tile.compute_at(stage, outer)
    packed = packed_read(unpacked.formula.term)
    for read in read_once(unpacked.formula.loads):
        name = schedule.names[schedule.tensor(read.source)]
        if read is packed:
            stage_read([unpacked], name, stage, outer).swizzle()
        else:
            spread_over_banks([stage_read([unpacked], name, root, block)])
    stage.tensorize(within, instruction, warps)
    root.cooperate(row)


def as_matrix(tile: Stage, reader: Stage, batch: tuple[Var, ...]) -> None:
    """Stores a tile as tensor cores read it: swizzled, with the axes of the sum together."""
    summed, along = _summed_axes(tile, reader, batch), contiguous_axis(largest_read(tile.formula.term))
    _store(tile, summed, terms_last=next((summed[loop] for loop in summed if loop.axis is along), True))
    tile.swizzle()


def _summed_axes(tile: Stage, reader: Stage, batch: tuple[Var, ...]) -> dict[Loop, bool]:
    """For each axis along which the tile extends, whether the reader reduces over it."""
    read = next(load for load in reader.formula.loads if load.source is tile.tensor)
    subscripts = {x: at for x, at in zip(tile.axis, read.indices, strict=True) if at.vars.difference(batch)}
    return {loop: not at.vars.issubset(reader.formula.axes) for loop, at in subscripts.items()}


def _store(tile: Stage, summed: Mapping[Loop, bool], terms_last: bool) -> None:
    if (order := sorted(summed, key=lambda loop: summed[loop] == terms_last)) != list(summed):
        tile.transpose(*(loop for loop in tile.axis if loop not in summed), *order)


def turned_tile(schedule: Schedule, name: str, source: str, along: Var) -> None:
    """A block reads a square of `source` along one axis, and writes its results along the last."""
    root = schedule[name]
    tile = schedule[schedule.cache_read(source, "shared", [root])]
    last = [axis for axis in root.formula.axes if axis.extent > 1][-1]
    batch = [loop for loop in root.axis if loop.axis not in (along, last)]
    row, column = (cut(root, axis, "block", tile=power_of_two(axis.extent, 32)) for axis in (along, last))
    block = bind_blocks(root, [*batch, row["block"], column["block"]], [row["tile"], column["tile"]]).block
    root.cooperate(row["tile"], threads=BLOCK)
    tile.compute_at(root, block)
