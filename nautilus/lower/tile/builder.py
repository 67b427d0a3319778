"""From placed stages to Tile IR: the statements that compute each stage, from the first to the last."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nautilus.ir import expr
from nautilus.ir.access import Access
from nautilus.ir.expr import Load
from nautilus.ir.index import Var, greatest, index, unfuse
from nautilus.ir.layout import Layout, is_thread_part
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import (
    Allocate,
    AllReduce,
    Assign,
    Body,
    Point,
    Retry,
    Serial,
    Tile,
    TileKernel,
    steps,
)
from nautilus.lower.tile import layouts, masks, order
from nautilus.lower.tile.block import ThreadBlock
from nautilus.lower.tile.cutting import piece_by_piece
from nautilus.lower.tile.layouts import LeadingAccess
from nautilus.lower.tile.nesting import Nesting, for_each_element
from nautilus.lower.tile.promotion import Promotion, read_ahead, scaled
from nautilus.lower.tile.recurrence import recurrence
from nautilus.lower.tile.register_operands import tensorized_reader
from nautilus.lower.tile.retry import sum_as_written
from nautilus.lower.tile.running import Running, fill
from nautilus.lower.tile.tensorize import Tensorized
from nautilus.lower.tile.tf32 import rounds_as_it_fills
from nautilus.lower.tile.tiles import Tiles
from nautilus.lower.weights import Slope
from nautilus.schedule.loops import BLOCK_UNITS, Loop
from nautilus.schedule.operands import in_bounds_everywhere
from nautilus.schedule.placed import Placed, Placement, refusal
from nautilus.target import Target
from nautilus.target.matrix_units import WGMMA, has_tma

_MOST_IDLE_BLOCKS = 2**16  # a grid that is given at run time may be far shorter than its limit
_VERBS = {"add": "Sum", "mul": "Multiply", "max": "Take the maximum of", "min": "Take the minimum of"}


def make_tiles(
    launch: Placement, stored: Mapping[Tensor, Tensor], slopes: Mapping[object, Slope], target: Target
) -> TileKernel:
    """`stored` maps each tensor in global memory to a twin that has its distinct name."""
    return _Builder(launch, stored, slopes, target).kernel()


class _Builder:
    def __init__(
        self, launch: Placement, stored: Mapping[Tensor, Tensor], slopes: Mapping[object, Slope], gpu: Target
    ) -> None:
        self.launch, self.stored, self.slopes, self.gpu = launch, stored, slopes, gpu
        self.block = ThreadBlock.of(launch)
        self.thread = self.block.thread
        self.tiles = Tiles(stored, self.thread)
        self.nesting = Nesting(launch, self.tiles)
        self.lasting: Body = ()  # the registers of recurrences, which outlive their hosts' loops
        self.running: dict[object, Running] = {}  # by tensor

    def kernel(self) -> TileKernel:
        for placed in self.launch.stages:
            formula = placed.formula
            kind = self.reduction if formula.combiner else self.scatter if formula.put else self.elementwise
            self.nesting.bodies[placed] = kind(placed)
        root = self.launch.root
        blocks = {
            var: BLOCK_UNITS.index(loop.unit) for loop, var in root.vars.items() if loop.unit in BLOCK_UNITS
        }
        labels = {unfuse(at): name for placed in self.launch.stages for at, name in placed.labels.items()}
        min_blocks = max(placed.stage.resident_blocks for placed in self.launch.stages)
        output, body = self.stored[root.stage.tensor], self.lasting + self.nesting.bodies[root]
        for var, dimension in list(blocks.items()):
            # Persistent blocks loop over the tiles, and so do those of a grid that is too long for the GPU.
            most = greatest(var.extent)
            count = min(root.stage.persistent_blocks or most, self.gpu.max_grid[0])
            if dimension == 0 and most > count:
                count = min(count, _MOST_IDLE_BLOCKS) if var.is_dynamic else count
                first = Var(f"first_{var.name}", count)
                blocks[first] = blocks.pop(var)
                turns = Serial(var, body, root.stage.origin(), start=index(first), step=count)
                body = (replace(turns, from_both_ends=_is_uneven(turns)),)
        stages = (placed.stage for placed in self.launch.stages)
        in_place = frozenset(self.stored[x.tensor] for x in stages if x.tensor.old or x.formula.put)
        origin = root.stage.origin()
        return TileKernel(
            output, blocks, self.block.shape, self.thread, body, min_blocks, labels, origin, in_place
        )

    def scatter(self, placed: Placed) -> Body:
        stage, put = placed.stage, placed.formula.put
        assert put
        value, mask = self.tiles.reading(put.value), expr.all_of([masks.store_mask(placed), put.where])
        if stage.cooperation and stage.cooperation.instruction:
            raise refusal(stage, f"{stage.name} cannot use {stage.cooperation.instruction}: it is a scatter.")
        layout = self.tiles.layout(placed, value, self.tiles.reading(mask))
        combiner, purpose = ("add", "Add to") if put.merge == "add" else (None, "Store into")
        target = self.tiles.global_target(placed)
        statement = self.assign(placed, target, value, layout, f"{purpose} {stage.name}", combiner, mask)
        if not stage.is_atomic:
            order.check_updates(placed, layout)
        statement = _of_formula(replace(statement, is_atomic=stage.is_atomic), placed)
        return self.nesting.nest(placed, stage.tree.leaves, (statement,))

    def elementwise(self, placed: Placed) -> Body:
        stage = placed.stage
        value, mask = self.tiles.reading(masks.stored_value(self.launch, placed)), masks.store_mask(placed)
        value = expr.op("round_tf32", value) if rounds_as_it_fills(placed) else value
        if reader := tensorized_reader(self.launch, placed):
            held, layout = self.tensorized(reader).operand_layouts(placed)
        else:
            held = layout = self.tiles.layout(placed, value, self.tiles.reading(mask))
        target = self.tiles.target(placed, held)
        purpose = f"Compute {stage.name}"
        if stage.formula.copied and (reads := expr.loads(value)):
            place = {"shared": "shared memory", "local": "registers", "global": stage.name}[stage.scope]
            purpose = f"Copy {reads[0].source.name} to {place}"
        statement = _of_formula(self.assign(placed, target, value, layout, purpose, mask=mask), placed)
        if stage.formula.carried:
            lasting, steps = recurrence(placed, statement, self.block, self.launch)
            self.lasting += lasting
            return self.nesting.nest(placed, stage.tree.leaves, steps)
        if instruction := stage.cooperation and stage.cooperation.instruction:
            if instruction != "tma":
                raise refusal(stage, f"{stage.name} cannot use {instruction}: it is not a sum of products.")
            if not has_tma(self.gpu):
                raise refusal(
                    stage, f"{stage.name} cannot be a bulk copy: {self.gpu.name} is not a Hopper GPU."
                )
            statement = replace(statement, layout=layouts.undivided(placed.axes), instruction=instruction)
            statement = replace(statement, far=_far_side(placed))
        if stage.cut and stage.scope == "local":
            return self.nesting.nest(placed, stage.tree.leaves, piece_by_piece(statement, stage.cut))
        return self.nesting.nest(placed, stage.tree.leaves, (statement,))

    def reduction(self, placed: Placed) -> Body:
        stage, formula, leaves = placed.stage, placed.formula, placed.stage.tree.leaves
        assert formula.combiner
        promotion = Promotion.of(placed)
        summed = promotion.term if promotion else formula.term
        instruction = stage.cooperation and stage.cooperation.instruction
        term, mask = map(self.tiles.reading, (summed, masks.term_mask(self.launch, placed, summed)))
        if instruction == "tma":
            raise refusal(stage, f"{stage.name} cannot be a bulk copy: it is a reduction.")
        cores = self.tensorized(placed) if instruction else None
        layout = cores.fragments.sums() if cores else self.tiles.layout(placed, term, mask)
        spatial = layout.only(set(placed.axes) - placed.reduced)
        target = self.tiles.target(placed, spatial)
        start = 0
        accumulator = target
        if not placed.accumulates_in_place:
            start = next((number for number, loop in enumerate(leaves) if loop.reduces), len(leaves))
            accumulator = self.tiles.accumulator(placed, leaves[:start], spatial)
        tile = accumulator.source
        assert isinstance(tile, Tile) and isinstance(tile.arrangement, Layout)

        purpose = f"{_VERBS[formula.combiner]} the terms of {stage.name}"
        update = self.assign(placed, accumulator, term, layout, purpose, formula.combiner, mask)
        update = _of_formula(
            replace(update, is_fma=placed.is_fma and not cores, usual_share=stage.written_out.usual_share),
            placed,
        )
        before: Body = (fill(tile, expr.identity(formula.combiner, tile.dtype), f"Start {tile.name}"),)
        may_start = instruction == "wgmma" and not (stage.rolls or placed.repair or promotion)
        if may_start and self.nesting.runs_once(placed, leaves):
            before, update = (), replace(update, combiner=None)  # its first instruction can start the sum
        if cores and promotion:
            before = () if self.is_one_stretch(promotion) else before
            step = self.promoted(promotion, cores, update, spatial)
        else:
            step = cores.steps(update, self.tiles.reading) if cores else (update,)
        after: Body = ()
        if across := self.block.sharing(placed, layout, spatial):
            bound = (loop for loop in leaves if loop.reduces and loop.unit)
            after = (AllReduce(tile, formula.combiner, across, stage.origin(*bound)),)
        scaling = self.last_scales(promotion, accumulator, spatial) if promotion else ()
        scaling += cores.rescaling(accumulator, spatial) if cores else ()
        after += for_each_element(placed, leaves[start:], scaling) if scaling else ()
        repair, ending = self.repairs(placed, accumulator, spatial)
        ending += self.retry(placed, accumulator, spatial, leaves[start:]) if stage.formula.as_written else ()
        if stage.rolls:
            return self.roll(placed, tile, before, repair + step, after + ending)

        rolled = self.nesting.rolled_in(placed)
        hosting = [leaves.index(guest.stage.host[1]) + 1 for guest in rolled if guest.stage.host]
        if len(set(hosting)) > 1:
            raise refusal(rolled[-1].stage, f"All that rolls in {stage.name} must do so at one loop.")
        inner = max(hosting, default=start)
        end = len(leaves) - len(promotion.inside if promotion else ())
        if end < inner:
            raise refusal(
                stage, f"{stage.name} must promote its sums at or inside the loop where others roll."
            )
        loops = self.nesting.nest(
            placed, leaves[start:inner], repair + self.nesting.nest(placed, leaves[inner:end], step)
        )
        for guest in reversed(rolled):
            before, after = self.nesting.rolled[guest][0] + before, self.nesting.rolled[guest][1] + after
            if running := self.running.get(guest.stage.tensor):
                self.tiles.redirect(guest.stage.tensor, running.tile)
        body = before + loops + after + ending
        if accumulator is target:
            return body
        finish = self.store_result(placed, target, accumulator, spatial, leaves[start:])
        return self.nesting.nest(placed, leaves[:start], (Allocate(tile), *body, *finish))

    def tensorized(self, placed: Placed) -> Tensorized:
        term = promotion.term if (promotion := Promotion.of(placed)) else placed.formula.term
        return Tensorized.match(self.launch, placed, term, self.thread, self.gpu)

    def is_one_stretch(self, promotion: Promotion) -> bool:
        """Whether that is all of the sum."""
        placed = promotion.placed
        outside = (loop for loop in placed.serial if loop not in promotion.inside)
        return not (placed.stage.rolls or promotion.scale) and self.nesting.runs_once(placed, outside)

    def promoted(self, promotion: Promotion, cores: Tensorized, update: Assign, layout: Layout) -> Body:
        """One stretch of the terms, with the loops inside it."""
        placed, total = promotion.placed, update.target
        m, n = cores.fragments.m, cores.fragments.n
        stretch = promotion.stretch(total, cores, update.layout.only((m, n)))
        tile = stretch.source
        assert isinstance(tile, Tile)
        start: Body = (fill(tile, expr.const(0, tile.dtype), f"Start {tile.name}"),)
        update = replace(update, target=stretch)
        if cores.unit is WGMMA and self.nesting.runs_once(placed, promotion.inside):
            start, update = (), replace(update, combiner=None)
        verb, combiner = ("Move", None) if self.is_one_stretch(promotion) else ("Add", "add")
        purpose = f"{verb} {tile.name} to {total.source.name}"
        own_column = (
            {} if n in layout.places else {n: update.layout.places[n].part(is_thread_part)}
        )  # of a vector
        value = expr.cast(expr.substitute(stretch, own_column), total.dtype)
        mask = expr.all_of([promotion.has_terms, promotion.where_scaled(promotion.scale)])
        adding = self.assign(placed, total, value, layout, purpose, combiner, mask)
        scale = promotion.scale and expr.substitute(self.tiles.reading(promotion.scale), promotion.first_term)
        loading, adding = read_ahead(scaled(adding, scale))
        return (
            *loading,
            Allocate(tile),
            *start,
            *self.nesting.nest(placed, promotion.inside, cores.steps(update, self.tiles.reading)),
            adding,
        )

    def last_scales(self, promotion: Promotion, total: Load, layout: Layout) -> Body:
        placed, purpose, body = promotion.placed, f"Scale {total.source.name}", list[Assign]()
        for scale in promotion.last_scales:
            value, mask = in_bounds_everywhere(self.tiles.reading(scale)), promotion.where_scaled(scale)
            body.append(self.assign(placed, total, value, layout, purpose, "mul", mask))
        return tuple(body)

    def store_result(
        self, placed: Placed, target: Load, accumulator: Load, layout: Layout, inside: Sequence[Loop]
    ) -> Body:
        stage, mask = placed.stage, masks.store_mask(placed)
        result = expr.cast(accumulator, stage.tensor.dtype)
        layout = layouts.widened(layout, LeadingAccess.of(target, result, mask))
        store = self.assign(placed, target, result, layout, f"Store {stage.name}", mask=mask)
        return for_each_element(placed, inside, (store,))

    def retry(self, placed: Placed, accumulator: Load, layout: Layout, inside: Sequence[Loop]) -> Body:
        here = {other.stage.tensor for other in self.launch.stages}
        readable = {tensor: twin for tensor, twin in self.stored.items() if tensor not in here}
        body = for_each_element(placed, inside, sum_as_written(placed, accumulator, layout, readable))
        assert isinstance(accumulator.source, Tile)
        return (Retry(accumulator.source, body, placed.stage.origin()),)

    def roll(self, placed: Placed, tile: Tile, before: Body, step: Body, after: Body) -> Body:
        """Returns the statements for the host's loop. If the loop reads the result, they all-reduce it."""
        tensor, combiner = placed.stage.tensor, placed.formula.combiner
        if not placed.accumulates_in_place:
            raise refusal(
                placed.stage, f"{placed.stage.name} is rounded to {tensor.dtype}, so it cannot roll."
            )
        repairs = (other.repair for other in self.launch.stages if other.repair)
        if combiner and any(repair.read.source is tensor for repair in repairs):
            self.running[tensor] = running = Running(tile, combiner, self.slopes.get(tensor))
            self.tiles.redirect(tensor, running.safe)
            step, after = running.around(step + after), running.finish()
        self.nesting.rolled[placed] = (Allocate(tile), *before), after
        return step

    def repairs(self, placed: Placed, accumulator: Load, layout: Layout) -> tuple[Body, Body]:
        """What a sum under a running maximum does before each tile's terms, and at its end."""
        if not (repair := placed.repair):
            return (), ()
        running, read, name = (
            self.running[repair.read.source],
            self.tiles.reading(repair.read),
            placed.stage.name,
        )
        assert isinstance(read, Load)
        body, change = running.factor(repair.derivation, read.indices)
        # Under a condition on data, rows past the edge take no terms. A NaN there would start a retry.
        is_masked = placed.stage.formula.as_written and expr.loads(repair.has_terms)
        has_terms = expr.all_of([*placed.in_tensor, repair.has_terms]) if is_masked else repair.has_terms
        last = running.last_factor(read.indices, self.tiles.reading(has_terms), accumulator.dtype)
        purpose, mask = f"Repair {name}", expr.all_of(placed.in_tile)
        factor = expr.cast(change, accumulator.dtype)
        each = self.assign(placed, accumulator, factor, layout, purpose, "mul", mask)
        at_end = replace(
            each, value=last, purpose=f"Finish {name}, which is undefined if all terms are masked"
        )
        return (*body, each), (at_end,)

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
        for running in self.running.values():
            value = running.with_fma_weights(value)
        return Assign(
            target, value, layout, placed.stage.origin(*loops), purpose, combiner, self.tiles.reading(mask)
        )


def _is_uneven(tiles: Serial) -> bool:
    """Whether indices make some tiles' loops longer than others', as a triangular mask does."""
    loops = (step for step in steps(tiles.body) if isinstance(step, Serial))
    return any(tiles.var in (loop.end - loop.first).vars for loop in loops)


def _of_formula(statement: Assign, placed: Placed) -> Assign:
    """With the provenance of the statement that evaluates the stage's formula."""
    formula, values = placed.stage.formula, placed.values
    matters = expr.all_of(need for need in placed.needs if not expr.loads(need))
    element, term = ({axis: values[axis] for axis in axes} for axes in (formula.axes, formula.reduce_axes))
    point = Point(element, term, matters)
    return replace(statement, origin=replace(statement.origin, inlined=placed.inlined), point=point)


def _far_side(placed: Placed) -> Access | None:
    """What a bulk copy reads or writes of global memory."""
    stage = placed.stage
    reads = [stage.element] if placed.is_stored else stage.written_out.loads
    return Access.of_tile(reads[0], placed.values, placed.axes) if len(reads) == 1 else None
