"""Realises a pipeline as a ring of shared tiles.

    fetch the first `stages - 1` tiles
    for each tile:
        wait for this tile; barrier     which also says that all have finished with the previous one
        start to fetch the tile `stages - 1` ahead, into the previous one's place
        work on this tile
        finish that fetch

A plain copy is fetched by cp.async and needs no finishing. Any other, such as a transposing one, or any copy
on a GPU without cp.async, is started into registers and finished from there. Bulk copies need no barrier,
since they have signals of their own (see `rings`); with a producer warp they are not fetched here at all.
Tensor cores are kept busy across the loop's back edge: wgmma by `overlap`, and mma by `staggering`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nautilus.ir import expr, tile
from nautilus.ir.expr import TRUE
from nautilus.ir.index import Index, Var, index
from nautilus.ir.node import Expr
from nautilus.ir.thread import Barrier, Block, Comment, Commit, Declare, Wait
from nautilus.ir.tile import Pipeline, Tile
from nautilus.lower.thread.emitter import Emitter
from nautilus.lower.thread.overlap import is_product
from nautilus.lower.thread.overlapped_loop import OverlappedLoop
from nautilus.lower.thread.staggering import ProductSteps
from nautilus.lower.thread.statements import emit, emit_asynchronous, guarded, unrolled


@dataclass
class _Fetch:
    registers: Block = ()
    starts: tuple[Block, ...] = ()  # one for each tile
    finish: Block = ()
    asynchronous: bool = False

    @property
    def start(self) -> Block:
        return sum(self.starts, ())


def emit_pipeline(emitter: Emitter, pipeline: Pipeline, outer: Index) -> Block:
    var, origin, lead = pipeline.turn, pipeline.origin, pipeline.stages - 1
    early = Var(var.name, lead)
    first = _fetch(emitter, pipeline, outer, pipeline.first + early)
    ahead = _fetch(emitter, pipeline, outer, var + lead)
    commit: Block = (Commit(origin=origin),) if first.asynchronous or ahead.asynchronous else ()
    exists = expr.less(pipeline.first + early, pipeline.last_turn)
    prologue = guarded(exists, first.registers + first.start + first.finish, origin) + commit

    _select(emitter, pipeline, index(var))
    more = expr.less(var + lead, pipeline.last_turn)
    arrival: Block = ()
    if copies := pipeline.copies_by_threads:
        names = " and ".join(copy.target.source.name for copy in copies)
        barrier = Barrier(
            f"Wait until this stage of {names} is filled, and the one before is free", origin=origin
        )
        arrival = (*[Wait(lead - 1, origin=origin)] * len(commit), *emitter.fence(copies), barrier)
    only_cp_async = not (ahead.finish or emitter.rings[pipeline])
    if only_cp_async and more is not expr.FALSE and (steps := ProductSteps.filling(pipeline)):
        # Past the end it fetches zeros, since ptxas would not mix copies under a branch with the products.
        *earlier, last = _fetch(emitter, pipeline, outer, var + lead, more).starts
        _select(emitter, pipeline, index(var))
        held, work, drain = steps.staggered(emitter, (*earlier, last + commit), emitter.uses(pipeline, outer))
        drain += (Wait(0, origin=origin),)
    else:
        held, work, drain = _work(emitter, pipeline, outer)
        work = (
            *(ahead.registers if more is not expr.FALSE else ()),
            *guarded(more, ahead.start, origin),
            *commit,
            *work,
            *guarded(more, ahead.finish, origin),
        )
    opening = Comment(f"Fill {lead} of the pipeline's {pipeline.stages} stages", origin=origin)
    filling = (opening, *unrolled((early,), prologue, origin)) if prologue else ()
    return (*filling, *held, *emitter.loop(pipeline, arrival + work), *drain)


def _work(emitter: Emitter, pipeline: Pipeline, outer: Index) -> tuple[Block, Block, Block]:
    """Registers that outlive an iteration, an iteration's work, and what is left to do after the last."""
    body = pipeline.body
    waits_inside = any(step in emitter.barriers or tile.is_bulk_load(step) for step in tile.steps(body))
    if waits_inside or not any(map(is_product, body)):
        return (), emitter.body(body, emitter.uses(pipeline, outer), emitter.rings[pipeline]), ()
    loop = OverlappedLoop(emitter, pipeline, outer)
    return loop.before(), loop.iteration(), loop.after()


def _select(emitter: Emitter, pipeline: Pipeline, iteration: Index) -> None:
    for copy in pipeline.copies_by_threads:
        assert isinstance(copy.target.source, Tile)
        emitter.memory.ring_slots[copy.target.source] = iteration % pipeline.stages


def _fetch(
    emitter: Emitter, pipeline: Pipeline, outer: Index, iteration: Index, exists: Expr = TRUE
) -> _Fetch:
    _select(emitter, pipeline, iteration)
    values, use = {pipeline.var: pipeline.at(iteration)}, emitter.uses(pipeline, outer, iteration)
    fetch = _Fetch(finish=emitter.fill_unless_producer(emitter.rings[pipeline], use, values))
    for copy in pipeline.copies_by_threads:
        work, name = emitter.assigns.work(copy, values), copy.target.source.name
        work = replace(work, value=expr.op("where", exists, work.value, expr.const(0, work.value.dtype)))
        if emitter.target.has_async_copy and (direct := emit_asynchronous(work)):
            fetch.starts += ((Comment(f"{copy.purpose}, in the background", origin=copy.origin), *direct),)
            fetch.asynchronous = True
        else:
            held, load, store = work.through(f"{name}_next")
            fetch.registers += (Declare(held, origin=copy.origin),)
            loading = Comment(f"Load the next {name} into registers", origin=copy.origin)
            fetch.starts += ((loading, *emit(load)),)
            fetch.finish += (Comment(f"Store the next {name}", origin=copy.origin), *emit(store))
    return fetch
