"""Puts serial and pipelined loops around a stage's statements, with the stages that are computed there."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nautilus.ir import expr
from nautilus.ir.index import Computed, Var, index
from nautilus.ir.node import Expr
from nautilus.ir.tile import (
    Allocate,
    Assign,
    Body,
    Pipeline,
    Serial,
)
from nautilus.lower.tile.tiles import Tiles
from nautilus.lower.visibility import Ways, from_data, visible_range, ways_to_hold
from nautilus.schedule.loops import Loop
from nautilus.schedule.operands import in_bounds_everywhere
from nautilus.schedule.placed import Placed, Placement, refusal


class Nesting:
    def __init__(self, launch: Placement, tiles: Tiles) -> None:
        self.launch, self.tiles = launch, tiles
        self.bodies: dict[Placed, Body] = {}  # of the stages that are built so far
        self.rolled: dict[Placed, tuple[Body, Body]] = {}  # what goes before and after the host's loop

    def nest(self, placed: Placed, loops: Sequence[Loop], body: Body) -> Body:
        for loop in reversed(loops):
            guests = self.launch.guests(placed, loop)
            ahead = [
                guest for guest in guests if not guest.is_stored and self.tiles.tile_of(guest).stages > 1
            ]
            for guest in reversed([guest for guest in guests if guest not in ahead]):
                lives_here = not (guest.is_stored or guest.stage.rolls)
                body = (
                    *([Allocate(self.tiles.tile_of(guest))] if lives_here else []),
                    *self.bodies[guest],
                    *body,
                )
            if loop.pipeline_stages == 1 and loop not in placed.serial:
                continue
            copies = self.copies(placed, loop, ahead) if loop.pipeline_stages > 1 else ()
            bounds = self.needed_range(placed, loop)
            if loop.pipeline_stages > 1:
                pipeline = Pipeline(
                    **vars(replace(bounds, body=body)),
                    copies=copies,
                    stages=loop.pipeline_stages,
                    producer=loop.has_producer,
                )
                body = (*(Allocate(self.tiles.tile_of(guest)) for guest in ahead), pipeline)
            elif bounds.var.hi or not bounds.is_static:
                body = (replace(bounds, body=body, unroll=loop.mode == "unroll"),)
        return body

    def copies(self, placed: Placed, loop: Loop, ahead: Sequence[Placed]) -> tuple[Assign, ...]:
        """The statements that a pipelined loop runs ahead."""
        if not ahead:
            cause = f"{loop} is pipelined, but no tile is copied from global to shared memory at it."
            remedy = f'cache_read an operand to "shared", and compute_at {loop}.'
            raise refusal(placed.stage, cause, remedy, loop)
        copies = tuple(step for guest in ahead for step in self.bodies[guest] if isinstance(step, Assign))
        if loop.has_producer and not any(copy.instruction for copy in copies):
            cause = f"{loop} has a producer warp, but no bulk copy for it to start."
            raise refusal(placed.stage, cause, "Apply bulk_copy to a tile at this loop.", loop)
        return copies

    def needed_range(self, placed: Placed, loop: Loop) -> Serial:
        """A reduction's loop leaves out the tiles in which every term, of all that it reduces, is masked."""
        var, origin = placed.vars[loop], placed.stage.origin(loop)
        if not (loop.reduces and loop in placed.serial and loop.mode == "serial"):
            return Serial(var, (), origin)
        still, named = [x for x in placed.around(loop) if x is not var], dict[Computed, Var]()
        here = {other.stage.tensor for other in self.launch.stages}

        def ways(need: Expr) -> Ways:
            if here.isdisjoint(load.source for load in expr.loads(need)):
                need = from_data(need, still, named)
            return ways_to_hold(need, var, (*still, var, *named.values()))

        first, *others = (list(map(ways, each.needs)) for each in (placed, *self.rolled_in(placed)))
        start, stop, gap = visible_range(var, (own for own in first if all(own in other for other in others)))
        used = {x for bound in (start, stop, *(gap or ())) if bound for x in bound.vars}
        # A block past the tensor's edge reads them too.
        given = tuple(
            (name, index(Computed(self.tiles.reading(in_bounds_everywhere(atom.value)), atom.lo, atom.hi)))
            for atom, name in named.items()
            if name in used
        )
        trips = math.ceil(int(var.extent) * placed.stage.written_out.usual_share) if given else None
        return Serial(var, (), origin, start=start, stop=stop, gap=gap, given=given, usual_trips=trips)

    def runs_once(self, placed: Placed, loops: Iterable[Loop]) -> bool:
        """Whether each of these that sums takes exactly one turn. A mask or a size of 0 may leave it none."""
        summing = (loop for loop in loops if loop.reduces and loop in placed.serial)
        return all(not placed.vars[x].hi and self.needed_range(placed, x).is_static for x in summing)

    def rolled_in(self, placed: Placed) -> list[Placed]:
        return [guest for guest in self.rolled if guest.stage.host and guest.stage.host[0] is placed.stage]


def for_each_element(placed: Placed, inside: Sequence[Loop], body: Body) -> Body:
    """Runs `body` for each element of an accumulator: in the serial loops `inside` that do not reduce."""
    for loop in reversed(inside):
        if loop in placed.serial and not loop.reduces:
            body = (Serial(placed.vars[loop], body, placed.stage.origin(loop), unroll=loop.mode == "unroll"),)
    return body
