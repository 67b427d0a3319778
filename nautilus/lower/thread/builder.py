"""From Tile IR to Thread IR: a launch, with its mbarriers set up and its warps given their roles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.ir import expr, thread, tile
from nautilus.ir.index import Index, index
from nautilus.ir.instructions import TmaLoad, TmaStore, TmaWait
from nautilus.ir.tensor import Tensor
from nautilus.ir.thread import Barrier, Block, Buffer, Comment, Launch
from nautilus.ir.tile import (
    Body,
    Serial,
    TileKernel,
)
from nautilus.lower.thread.emitter import Barriers, Emitter, Pipelining
from nautilus.lower.thread.roles import split_roles
from nautilus.lower.thread.statements import guarded
from nautilus.target import Target


def make_threads(
    kernel: TileKernel,
    tensors: Mapping[Tensor, Buffer],
    target: Target,
    barriers: Barriers,
    pipelining: Pipelining,
) -> Launch:
    emitter = Emitter(kernel, tensors, target, barriers, pipelining)
    body = emitter.with_counts(emitter.body(kernel.body, index(0)))
    if emitter.stored_in_background:
        body += (Comment("Shared memory must outlive its copies"), *emitter.by_one_thread((TmaWait(),)))
    setup = _initialise_rings(emitter)
    if emitter.has_producer:
        setup, body = emitter.assigns.with_roles(setup, _roles(emitter, body))
    else:
        setup = emitter.assigns.definitions((*setup, *body)) + setup
    buffers = emitter.memory.buffers
    bulk = (x for x in thread.statements(body) if isinstance(x, TmaLoad | TmaStore))
    writes = tuple(dict.fromkeys(buffers[tensor] for tensor in kernel.outputs))
    reads = dict.fromkeys(
        buffers[source] for source in tile.sources(kernel.body) if isinstance(source, Tensor)
    )
    return Launch(
        kernel.output.name,
        emitter.assigns.block_index,
        emitter.assigns.thread_index,
        tuple(buffer for buffer in reads if buffer not in writes),
        writes,
        tuple(emitter.memory.shared),
        (*setup, *body),
        kernel.min_blocks,
        tuple(dict.fromkeys(x.tensor_map for x in bulk)),
        frozenset(buffers[tensor] for tensor in kernel.in_place),
    )


def _producer(emitter: Emitter, body: Body, use: Index) -> Block:
    """The producer warp runs the same loops, with only their TMA loads."""
    block: Block = ()
    for step in body:
        inner = emitter.uses(step, use) if isinstance(step, Serial) else use
        fills = tuple(x for ring in emitter.rings.get(step, ()) for x in ring.fill(emitter.memory, inner, {}))
        if isinstance(step, Serial):
            loop = emitter.loop(step, fills + _producer(emitter, step.body, inner))
            block += emitter.given(step) + emitter.counted(step, use, loop) if loop else ()
        else:
            block += fills
    return block


def _initialise_rings(emitter: Emitter) -> Block:
    warps, origin = emitter.kernel.threads // emitter.target.warp_size, emitter.kernel.origin
    inits = tuple(x for rings in emitter.rings.values() for ring in rings for x in ring.initialise(warps))
    inits += tuple(x for baton in emitter.batons for x in baton.initialise(warps))
    if not inits:
        return ()
    if emitter.kernel.threads % emitter.target.warp_size or emitter.kernel.block[0] != emitter.kernel.threads:
        cause = (
            f"Bulk copies need whole warps along threadIdx.x alone, and the block is {emitter.kernel.block}."
        )
        raise ScheduleError.at(origin.steps, cause, "Fuse the loops that are bound to threads.")
    first = expr.equal(emitter.assigns.thread_index[0], 0)
    opening = Comment("Set up the signals between the copy engine and the threads", origin=origin)
    return (opening, *guarded(first, inits, origin), Barrier("Wait until they are ready", origin=origin))


def _roles(emitter: Emitter, consumer: Block) -> thread.Roles:
    def among_consumers(block: Block) -> Block:
        own = (replace(x, threads=emitter.kernel.threads) if isinstance(x, Barrier) else x for x in block)
        return tuple(thread.map_blocks(statement, among_consumers) for statement in own)

    producer = emitter.with_counts(_producer(emitter, emitter.kernel.body, index(0)))
    return split_roles(
        among_consumers(consumer), producer, emitter.kernel.threads, emitter.kernel.min_blocks, emitter.target
    )
