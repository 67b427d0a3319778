"""Realises a pipeline as a ring of shared tiles, with one barrier an iteration.

    fetch the first `stages - 1` tiles
    for each tile:
        wait for this tile; barrier     which also says that all have finished with the previous one
        start to fetch the tile `stages - 1` ahead, into the previous one's place
        work on this tile
        finish that fetch

A plain copy is fetched by cp.async and needs no finishing. Any other, such as a transposing one, or any copy on
a GPU without cp.async, is started into registers and finished from there.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nautilus.ir import expr
from nautilus.ir.index import Index, Var, index
from nautilus.ir.thread import Barrier, Block, Comment, Commit, Declare, For, Wait
from nautilus.ir.tile import Pipeline, Tile
from nautilus.lower.statements import emit, emit_asynchronous, guarded

if TYPE_CHECKING:
    from nautilus.lower.threads import ThreadBuilder


@dataclass
class _Fetch:
    registers: Block = ()
    start: Block = ()
    finish: Block = ()
    asynchronous: bool = False


def emit_pipeline(builder: ThreadBuilder, pipeline: Pipeline) -> Block:
    var, origin, lead = pipeline.var, pipeline.origin, pipeline.stages - 1
    early = Var(var.name, lead)
    first, ahead = _fetch(builder, pipeline, index(early)), _fetch(builder, pipeline, var + lead)
    commit: Block = (Commit(origin=origin),) if first.asynchronous or ahead.asynchronous else ()
    prologue = (
        guarded(expr.less(early, var.extent), first.registers + first.start + first.finish, origin) + commit
    )

    _select(builder, pipeline, index(var))
    more = expr.less(var + lead, var.extent)
    names = " and ".join(copy.target.source.name for copy in pipeline.copies)
    iteration: Block = (
        *((Wait(lead - 1, origin=origin),) if commit else ()),
        Barrier(f"Wait until this stage of {names} is filled, and the one before is free", origin=origin),
        *(ahead.registers if more is not expr.FALSE else ()),
        *guarded(more, ahead.start, origin),
        *commit,
        *builder.body(pipeline.body),
        *guarded(more, ahead.finish, origin),
    )
    return (
        Comment(f"Fill {lead} of the pipeline's {pipeline.stages} stages", origin=origin),
        *((For(early, prologue, unroll=True, origin=origin),) if lead > 1 else prologue),
        *((For(var, iteration, unroll=False, origin=origin),) if var.extent > 1 else iteration),
    )


def _select(builder: ThreadBuilder, pipeline: Pipeline, iteration: Index) -> None:
    for copy in pipeline.copies:
        assert isinstance(copy.target.source, Tile)
        builder.memory.ring_slots[copy.target.source] = iteration % pipeline.stages


def _fetch(builder: ThreadBuilder, pipeline: Pipeline, iteration: Index) -> _Fetch:
    _select(builder, pipeline, iteration)
    fetch = _Fetch()
    for copy in pipeline.copies:
        work, name = builder.work(copy, {pipeline.var: iteration}), copy.target.source.name
        if builder.target.has_async_copy and (direct := emit_asynchronous(work)):
            fetch.start += (Comment(f"{copy.purpose}, in the background", origin=copy.origin), *direct)
            fetch.asynchronous = True
        else:
            held, load, store = work.through(f"{name}_next")
            fetch.registers += (Declare(held, origin=copy.origin),)
            fetch.start += (Comment(f"Load the next {name} into registers", origin=copy.origin), *emit(load))
            fetch.finish += (Comment(f"Store the next {name}", origin=copy.origin), *emit(store))
    return fetch
