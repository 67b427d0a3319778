"""Where each stage of a launch keeps its values, and the layout in which it computes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Index, Var, unfuse
from nautilus.ir.layout import Layout, Storage, ThreadVar, is_thread_part, thread_digits
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import (
    Tile,
)
from nautilus.lower.tile import layouts
from nautilus.lower.tile.layouts import LeadingAccess
from nautilus.schedule.loops import Loop
from nautilus.schedule.placed import Placed, refusal
from nautilus.schedule.region import Region, cover


class Tiles:
    """`stored` maps each tensor in global memory to a twin that has its distinct name."""

    def __init__(self, stored: Mapping[Tensor, Tensor], thread: ThreadVar) -> None:
        self.stored, self.thread = stored, thread
        self.by_tensor: dict[object, tuple[Tile, Region]] = {}  # by tensor

    def reading(self, root: Expr) -> Expr:
        """With loads from tiles where the launch holds the tensor, and without `Fused` brackets."""
        done: dict[Expr, Expr] = {}

        def visit(node: Expr) -> Expr:
            if node not in done:
                new = node
                if isinstance(node, Load) and node.source in self.by_tensor:
                    tile, region = self.by_tensor[node.source]
                    new = Load(tile, region.positions[node.indices])
                elif isinstance(node, Load) and isinstance(node.source, Tensor):
                    new = Load(self.stored.get(node.source, node.source), node.indices)
                new = new.map_children(visit)
                done[node] = unfuse(new) if isinstance(new, Index) else new
            return done[node]

        return visit(root)

    def layout(self, placed: Placed, value: Expr, mask: Expr) -> Layout:
        stage = placed.stage
        written = self.global_target(placed) if placed.is_stored and not placed.formula.combiner else None
        if placed.layout and placed.vars:
            return placed.layout
        traffic = LeadingAccess.of(written, value, mask)
        held = placed.layout or layouts.adopted(placed.axes, value) or layouts.adopted(placed.axes, mask)
        if held and (
            placed.layout or not traffic or all(at.part(is_thread_part).terms for at in held.places.values())
        ):
            return layouts.widened(held, traffic)
        regular = bool(placed.formula.combiner or held) or stage.scope == "local"
        width = stage.cooperation.width if stage.cooperation else None
        own = layouts.coalesced(placed.axes, self.thread, traffic, width, regular)
        if held and not all(layouts.finds_registers(own, x) for x in (value, mask)):
            return layouts.widened(held, traffic)
        return own

    def global_target(self, placed: Placed) -> Load:
        if put := placed.formula.put:
            return Load(
                self.stored[placed.stage.tensor], tuple(expr.as_index(self.reading(at)) for at in put.at)
            )
        coordinates = (unfuse(at.substitute(placed.values)) for at in placed.stage.element.indices)
        return Load(self.stored[placed.stage.tensor], tuple(coordinates))

    def target(self, placed: Placed, layout: Layout) -> Load:
        """Where the stage's statement writes. This makes its tile, if it has one."""
        stage, region = placed.stage, placed.region
        if region is None or placed.is_stored:
            return self.global_target(placed)
        position = tuple(map(unfuse, placed.position))
        arrangement: Storage | Layout
        if stage.scope == "shared":
            arrangement = _storage(placed, region)
        elif region.layout:
            arrangement = region.layout
        else:
            arrangement = self.where_computed(placed, dict(zip(region.axes, position, strict=True)), layout)
        stages = stage.host[1].pipeline_stages if stage.host and self.can_run_ahead(placed) else 1
        tile = Tile(stage.name, stage.tensor.dtype, region.axes, arrangement, stages, stage.origin())
        self.by_tensor[stage.tensor] = tile, region
        return Load(tile, position)

    def where_computed(self, placed: Placed, position: Mapping[Var, Index], layout: Layout) -> Layout:
        """The layout of a tile whose elements stay in the registers of the threads that compute them."""
        places = {axis: at.substitute(layout.places) for axis, at in position.items()}
        digits = (thread_digits(own.values()) for own in (layout.places, places))
        computing, holding = ({bit for digit in own for bit in digit.bits} for own in digits)
        if not computing <= holding:
            name = placed.stage.name
            cause = f"{name} is in registers, but some of its threads compute none of the elements they read."
            raise refusal(placed.stage, cause, f'Use s["{name}"].set_scope("shared").')
        serial = (placed.vars[loop] for loop in placed.serial if not loop.reduces)
        inside = expr.substitute(self.reading(expr.all_of(placed.in_tile)), layout.places)
        loops, active = (*serial, *layout.loops), expr.all_of([layout.active, inside])
        held = replace(layout, places=places, loops=loops, active=active).only(places)
        return held.in_digits() if placed.stage.cooperation and placed.stage.cooperation.warps else held

    def accumulator(self, placed: Placed, outside: Sequence[Loop], layout: Layout) -> Load:
        """Registers for the elements whose reductions are under way at the same time."""
        stage = placed.stage
        still = placed.around(outside[-1]) if outside else placed.enclosing
        axes = placed.region.axes if placed.region else stage.formula.axes
        region = cover([placed.position], still, [axis.name for axis in axes], layout.places)
        assert region.layout
        tile = Tile(
            f"{stage.name}_acc", placed.formula.term.dtype, region.axes, region.layout, 1, stage.origin()
        )
        return Load(tile, tuple(map(unfuse, region.positions[placed.position])))

    def tile_of(self, placed: Placed) -> Tile:
        return self.by_tensor[placed.stage.tensor][0]

    def can_run_ahead(self, placed: Placed) -> bool:
        """Only a plain statement from global to shared memory can be issued iterations early."""
        alone = not (
            placed.formula.combiner or placed.formula.carried or placed.serial or placed.stage.guests()
        )
        from_global = not any(load.source in self.by_tensor for load in placed.formula.loads)
        return placed.stage.scope == "shared" and alone and from_global

    def redirect(self, tensor: Tensor, tile: Tile) -> None:
        """From now on, reads of `tensor` go to `tile`, which covers the same region."""
        self.by_tensor[tensor] = tile, self.by_tensor[tensor][1]


def _storage(placed: Placed, region: Region) -> Storage:
    stage = placed.stage
    rank = (stage.storage_order or tuple(range(len(stage.axis)))).index
    order = tuple(sorted(range(len(region.axes)), key=lambda axis: rank(region.dimensions[axis])))
    if stage.swizzle_bytes == 0:
        return Storage(order, stage.row_padding)
    row_bytes = (region.axes[order[-1]].extent if order else 1) * dtypes.size_of(stage.tensor.dtype)
    spans = [stage.swizzle_bytes] if stage.swizzle_bytes else [128, 64, 32]
    if not (span := next((span for span in spans if row_bytes % span == 0), 0)):
        cause = f"The rows of {stage.name} have {row_bytes} bytes; a swizzle needs a multiple of {spans[-1]}."
        raise refusal(stage, cause, "Use pad_rows, or another tile size.")
    return Storage(order, swizzle=span)
