"""Packed operands and scales: tensors that reach shared memory as they are stored, and are used from there.

for block:
    scale_shared[j, g] = scale[j, g]            all that the block needs
    for k_tile:
        W_shared[j, k] = W[j, k]                two weights a byte
        weight[j, k] = f(W_shared, scale_shared)       in registers
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from nautilus.auto.tactics.grid import Grid
from nautilus.auto.tactics.loops import as_stored
from nautilus.auto.tactics.operands import Tiles, cache_sides, spread_over_banks
from nautilus.graph.patterns.products import Product, Side
from nautilus.graph.patterns.quantized import QuantizedProduct
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Fused, IndexLike, Var, unflatten
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.schedule import Stage
from nautilus.schedule.loops import Loop
from nautilus.schedule.region import cover

Spans = tuple[tuple[tuple[Var, ...], int], ...]  # groups of axes, and how much of each a tile takes


@lru_cache(maxsize=1024)
def tile_shape(read: Load, spans: Spans) -> tuple[int, ...]:
    """Of the tile that a read needs."""
    values: dict[Var, IndexLike] = {}
    outer = set(read.vars)
    for axes, span in spans:
        outer.add(tile := Var("tile", -(-math.prod(axis.most for axis in axes) // span)))
        place = tile * span + Var("within", span)
        whole = Fused(place).rebuild(place) if len(axes) > 1 else place
        values |= zip(axes, unflatten(whole, (axis.most for axis in axes)), strict=True)
    subscripts = tuple(at.substitute(values) for at in read.indices)
    return tuple(axis.extent for axis in cover([subscripts], outer, ["axis"] * len(subscripts)).axes)


def tile_bytes(read: Load, spans: Spans, padded: bool = False) -> int:
    *rows, length = tile_shape(read, spans) or (1,)
    return math.prod(rows) * (length * dtypes.size_of(read.dtype) + CHUNK_BYTES * padded)


def cache_exactly(stage: Stage, product: Product, scope_of: Callable[[Side], str]) -> Tiles:
    """As `cache_sides`, but a quantized product's scales stay in its term."""
    if not isinstance(product, QuantizedProduct):
        return cache_sides(stage, product, scope_of)
    schedule, own, scopes = stage.schedule, product.quantized, list(map(scope_of, product.sides))
    is_plain = not own.scales and own.along is product.contraction.depth[-1]
    blocks = {} if is_plain else {"along": own.along, "block": own.block or own.form.depth}
    options: dict[str, Any] = blocks | ({"scopes": scopes} if "local" in scopes else {})
    made = schedule.cache_quantized(stage, product.columns.axes, own.types, **options)
    return {side: [schedule[tile]] for side, tile in zip(product.sides, made, strict=True)}


def stage_read(readers: Sequence[Stage], name: str, host: Stage, loop: Loop) -> Stage:
    """A shared copy of what these stages read of a tensor in one turn of the loop."""
    tile = host.schedule[host.schedule.cache_read(as_stored(host.schedule, name), "shared", readers)]
    tile.compute_at(host, loop)
    return tile


def stage_scales(stages: Sequence[Stage], name: str, grid: Grid) -> None:
    """Once for the block, for those of the stages that read them. Neighbouring lanes read down a column."""
    source = as_stored(grid.root.schedule, name)
    readers = [x for x in stages if any(read.source is source for read in x.written_out.loads)]
    spread_over_banks([stage_read(readers, name, grid.root, grid.block)])


def read_once(reads: Sequence[Load]) -> list[Load]:
    """Those whose tensor no other reads, at places that data does not choose."""
    sources = [read.source for read in reads]
    return [x for x in reads if sources.count(x.source) == 1 and expr.loads(x) == [x]]
