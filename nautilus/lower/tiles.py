"""From placed stages to Tile IR: gives each stage its tile, its layout and its statements, and nests them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Index, Var, index, unfuse
from nautilus.ir.layout import Layout, Storage, ThreadDigit, ThreadVar, thread_digits
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import Allocate, AllReduce, Assign, Body, Pipeline, Serial, Tile, TileKernel
from nautilus.lower import layouts, masks
from nautilus.lower.approximation import approximate
from nautilus.lower.layouts import Traffic
from nautilus.lower.tensorize import Tensorized
from nautilus.schedule.loops import BLOCK_UNITS, Loop
from nautilus.schedule.placement import Placed, Placement, refusal
from nautilus.schedule.region import Region, cover
from nautilus.target import Target
from nautilus.target.matrix_units import has_copy_engine

DEFAULT_THREADS = 128  # for a stage that cooperates and gives no number
_VERBS = {"add": "Sum", "mul": "Multiply", "max": "Take the maximum of", "min": "Take the minimum of"}


def make_tiles(launch: Placement, stored: Mapping[Tensor, Tensor], target: Target) -> TileKernel:
    """`stored` maps each tensor in global memory to a twin that has its distinct name."""
    return _Builder(launch, stored, target).kernel()


class _Builder:
    def __init__(self, launch: Placement, stored: Mapping[Tensor, Tensor], gpu: Target) -> None:
        self.launch, self.stored, self.gpu = launch, stored, gpu
        self.approximates = any(placed.stage.approximates for placed in launch.stages)
        self.block = _block_shape(launch)
        threads = math.prod(self.block)
        self.thread = launch.thread_vars.get((0, threads)) or ThreadVar("thread", threads, None)
        self.tiles: dict[object, tuple[Tile, Region]] = {}  # by tensor
        self.bodies: dict[Placed, Body] = {}

    def kernel(self) -> TileKernel:
        for placed in self.launch.stages:
            self.bodies[placed] = (
                self.reduction(placed) if placed.formula.combiner else self.elementwise(placed)
            )
        root = self.launch.root
        blocks = {
            var: BLOCK_UNITS.index(loop.unit) for loop, var in root.vars.items() if loop.unit in BLOCK_UNITS
        }
        labels = {unfuse(at): name for placed in self.launch.stages for at, name in placed.labels.items()}
        min_blocks = max(placed.stage.resident_blocks for placed in self.launch.stages)
        output, body = self.stored[root.stage.tensor], self.bodies[root]
        for var, dimension in list(blocks.items()):
            if dimension == 0 and var.extent > (count := root.stage.persistent_blocks or var.extent):
                first = Var(f"first_{var.name}", count)
                blocks[first] = blocks.pop(var)
                body = (Serial(var, body, root.stage.origin(), start=index(first), step=count),)
        return TileKernel(
            output, blocks, self.block, self.thread, body, min_blocks, labels, root.stage.origin()
        )

    # One stage

    def elementwise(self, placed: Placed) -> Body:
        stage = placed.stage
        value, mask = self.on_tiles(masks.stored_value(self.launch, placed)), masks.store_mask(placed)
        layout = self.layout(placed, value, self.on_tiles(mask))
        target = self.target(placed, layout)
        source = (
            next((load.source.name for load in expr.loads(value)), None) if stage.formula.copied else None
        )
        purpose = f"Compute {stage.name}"
        if source:
            place = {"shared": "shared memory", "local": "registers", "global": stage.name}[stage.scope]
            purpose = f"Copy {source} to {place}"
        statement = self.assign(placed, target, value, layout, purpose, mask=mask)
        if instruction := stage.cooperation and stage.cooperation.instruction:
            if instruction != "tma":
                raise refusal(stage, f"{stage.name} cannot use {instruction}: it is not a sum of products.")
            if not has_copy_engine(self.gpu):
                raise refusal(
                    stage, f"{stage.name} cannot be a bulk copy: {self.gpu.name} is not a Hopper GPU."
                )
            statement = replace(statement, layout=layouts.undivided(placed.axes), instruction=instruction)
        return self.nest(placed, stage.tree.leaves, (statement,))

    def reduction(self, placed: Placed) -> Body:
        stage, formula, leaves = placed.stage, placed.formula, placed.stage.tree.leaves
        assert formula.combiner
        term, mask = self.on_tiles(formula.term), self.on_tiles(masks.term_mask(self.launch, placed))
        instruction = stage.cooperation and stage.cooperation.instruction
        if instruction == "tma":
            raise refusal(stage, f"{stage.name} cannot be a bulk copy: it is a reduction.")
        cores = Tensorized.match(placed, term, self.thread, self.gpu) if instruction else None
        layout = cores.layout() if cores else self.layout(placed, term, mask)
        spatial = layout.only(set(placed.axes) - placed.reduced)
        target = self.target(placed, spatial)
        start = 0
        accumulator = target
        if not placed.accumulates_in_place:
            start = next((number for number, loop in enumerate(leaves) if loop.reduces), len(leaves))
            accumulator = self.accumulator(placed, leaves[:start], spatial)
        tile = accumulator.source
        assert isinstance(tile, Tile) and isinstance(tile.arrangement, Layout)

        identity = expr.identity(formula.combiner, term.dtype)
        whole, everywhere = Load(tile, tuple(map(index, tile.axes))), replace(tile.arrangement, vector=None)
        purpose = f"{_VERBS[formula.combiner]} the terms of {stage.name}"
        update = self.assign(placed, accumulator, term, layout, purpose, formula.combiner, mask)
        body: Body = (Assign(whole, identity, everywhere, stage.origin(), f"Start {tile.name}"),)
        if instruction == "wgmma" and not any(
            loop.reduces and placed.vars[loop].hi for loop in placed.serial
        ):
            body, update = (), replace(update, combiner=None)  # its first instruction can start the sum
        body += self.nest(placed, leaves[start:], cores.steps(update) if cores else (update,))
        if across := self.partial_digits(placed, layout, spatial):
            bound = (loop for loop in leaves if loop.reduces and loop.unit)
            body += (AllReduce(tile, formula.combiner, across, stage.origin(*bound)),)
        if accumulator is target:
            return body
        result = expr.cast(accumulator, stage.tensor.dtype)
        spatial = layouts.widened(spatial, Traffic.of(target, result, masks.store_mask(placed)))
        finish: Body = (
            self.assign(
                placed, target, result, spatial, f"Store {stage.name}", mask=masks.store_mask(placed)
            ),
        )
        for loop in reversed(leaves[start:]):
            if loop in placed.serial and not loop.reduces:
                finish = (Serial(placed.vars[loop], finish, stage.origin(loop)),)
        return self.nest(placed, leaves[:start], (Allocate(tile), *body, *finish))

    def assign(
        self,
        placed: Placed,
        target: Load,
        value: Expr,
        layout: Layout,
        purpose: str,
        combiner: str | None = None,
        mask: Expr = expr.TRUE,
    ) -> Assign:
        used = {*layout.loops, *layout.thread_vars}
        loops = [loop for loop, var in placed.vars.items() if var in used or var in placed.axes]
        value = approximate(value) if self.approximates else value
        return Assign(
            target, value, layout, placed.stage.origin(*loops), purpose, combiner, self.on_tiles(mask)
        )

    def on_tiles(self, root: Expr) -> Expr:
        """With loads from tiles where the launch holds the tensor, and without `Fused` brackets."""
        done: dict[Expr, Expr] = {}

        def visit(node: Expr) -> Expr:
            if node not in done:
                new = node
                if isinstance(node, Load) and node.source in self.tiles:
                    tile, region = self.tiles[node.source]
                    new = Load(tile, region.positions[node.indices])
                elif isinstance(node, Load) and isinstance(node.source, Tensor):
                    new = Load(self.stored.get(node.source, node.source), node.indices)
                new = expr.map_children(new, visit)
                done[node] = unfuse(new) if isinstance(new, Index) else new
            return done[node]

        return visit(root)

    # Layouts and tiles

    def layout(self, placed: Placed, value: Expr, mask: Expr) -> Layout:
        stage = placed.stage
        written = None if placed.region or placed.formula.combiner else self.global_target(placed)
        if placed.layout and placed.vars:
            return placed.layout
        traffic = Traffic.of(written, value, mask)
        if layout := placed.layout or layouts.adopted(placed.axes, value):
            return layouts.widened(layout, traffic)
        regular = bool(placed.formula.combiner) or stage.scope == "local"
        width = stage.cooperation.width if stage.cooperation else None
        return layouts.coalesced(placed.axes, self.thread, traffic, width, regular)

    def global_target(self, placed: Placed) -> Load:
        return Load(self.stored[placed.stage.tensor], tuple(map(unfuse, placed.position)))

    def target(self, placed: Placed, layout: Layout) -> Load:
        """Where the stage's statement writes. This makes its tile, if it has one."""
        stage, region = placed.stage, placed.region
        if region is None:
            return self.global_target(placed)
        position = tuple(map(unfuse, placed.position))
        arrangement: Storage | Layout
        if stage.scope == "shared":
            arrangement = _storage(placed, region)
        elif region.layout:
            arrangement = region.layout
        else:
            places = dict(zip(region.axes, (at.substitute(layout.places) for at in position), strict=True))
            serial = (placed.vars[loop] for loop in placed.serial if not loop.reduces)
            arrangement = replace(layout, places=places, loops=(*serial, *layout.loops))
        stages = stage.host[1].pipeline_stages if stage.host and self.can_run_ahead(placed) else 1
        tile = Tile(stage.name, stage.tensor.dtype, region.axes, arrangement, stages, stage.origin())
        self.tiles[stage.tensor] = tile, region
        return Load(tile, position)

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

    def partial_digits(self, placed: Placed, layout: Layout, spatial: Layout) -> tuple[ThreadDigit, ...]:
        """The digits of the thread's number that share a reduction out."""
        digits: dict[ThreadDigit, None] = {}
        for digit in thread_digits(layout.only(placed.reduced).places.values()):
            dimension, step, extent = digit.var.dimension, digit.step, digit.extent
            if dimension is not None and digit.var not in spatial.thread_vars and placed.vars:
                step, extent = 1, self.block[dimension]  # idle threads hold the identity, and may join in
            step *= math.prod(self.block[: dimension or 0])
            if self.thread.extent % (step * extent) or digit in thread_digits(spatial.places.values()):
                cause = f"The threads that share the reduction of {placed.stage.name} form no regular groups."
                raise refusal(placed.stage, cause, "Bind its loops to threads yourself.")
            digits[ThreadDigit(self.thread, step, extent)] = None
        return tuple(digits)

    # Nesting

    def nest(self, placed: Placed, loops: Sequence[Loop], body: Body) -> Body:
        for loop in reversed(loops):
            guests = self.launch.guests(placed, loop)
            ahead = [guest for guest in guests if self.tile_of(guest).stages > 1]
            for guest in reversed(guests):
                if guest not in ahead:
                    body = (Allocate(self.tile_of(guest)), *self.bodies[guest], *body)
            origin = placed.stage.origin(loop)
            if loop.pipeline_stages > 1:
                if not ahead:
                    cause = f"{loop} is pipelined, but no tile is copied from global to shared memory at it."
                    remedy = f'cache_read an operand to "shared", and compute_at {loop}.'
                    raise refusal(placed.stage, cause, remedy, loop)
                copies = tuple(
                    step for guest in ahead for step in self.bodies[guest] if isinstance(step, Assign)
                )
                if loop.has_producer and not any(copy.instruction for copy in copies):
                    cause = f"{loop} has a producer warp, but no bulk copy for it to start."
                    raise refusal(placed.stage, cause, "Apply bulk_copy to a tile at this loop.", loop)
                pipeline = Pipeline(
                    placed.vars[loop],
                    body,
                    origin,
                    copies=copies,
                    stages=loop.pipeline_stages,
                    producer=loop.has_producer,
                )
                body = (*(Allocate(self.tile_of(guest)) for guest in ahead), pipeline)
            elif loop in placed.serial:
                body = (Serial(placed.vars[loop], body, origin, loop.mode == "unroll"),)
        return body

    def tile_of(self, placed: Placed) -> Tile:
        return self.tiles[placed.stage.tensor][0]

    def can_run_ahead(self, placed: Placed) -> bool:
        """Only a plain statement from global to shared memory can be issued iterations early."""
        alone = not (placed.formula.combiner or placed.serial or placed.stage.guests())
        from_global = not any(load.source in self.tiles for load in placed.formula.loads)
        return placed.stage.scope == "shared" and alone and from_global


def _block_shape(launch: Placement) -> tuple[int, int, int]:
    x, y, z = (max((n for d, n in launch.thread_vars if d == dimension), default=1) for dimension in range(3))
    asking = [placed.stage for placed in launch.stages if placed.stage.cooperation]
    for stage in asking:
        if stage.cooperation and (threads := stage.cooperation.threads):
            if x * y * z not in (1, threads):
                cause = f"{stage.name} asks for {threads} threads, but the block has {x * y * z}."
                raise refusal(stage, cause, "Leave the number out.")
            x = threads // (y * z)
    return (DEFAULT_THREADS if asking and not launch.thread_vars and x == 1 else x), y, z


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
