"""The statements for TMA: copies of boxes, and the mbarriers that report on them."""

from collections.abc import Callable, Iterator

import numpy as np

from nautilus.emulate.batch import Mask
from nautilus.emulate.expressions import Frame, Step, Translator, noted
from nautilus.emulate.mbarriers import Stall, Use
from nautilus.emulate.memory import GlobalMemory
from nautilus.emulate.shared import swizzled
from nautilus.emulate.timeline import CHUNK_BYTES, Agent
from nautilus.ir import dtypes
from nautilus.ir.expr import Load
from nautilus.ir.instructions import (
    MbarrierArrive,
    MbarrierExpect,
    MbarrierInit,
    MbarrierWait,
    TmaLoad,
    TmaStore,
    TmaWait,
)
from nautilus.reference.semantics import Value, round_tf32

_BOX_ALIGNMENT = 128


def _uses(signal: Load, translator: Translator) -> Callable[[Frame, Mask], Iterator[Use]]:
    address, origin = translator.address(signal), translator.origin

    def uses(frame: Frame, mask: Mask) -> Iterator[Use]:
        memory, offset = address(frame, mask)
        offsets = frame.batch.active(memory.in_bounds("uses the signal", offset, mask, origin), mask)
        threads = frame.batch.active(frame.batch.lanes, mask)
        for each in sorted(set(offsets.tolist())):
            yield Use(memory.element(each, int(threads[0])), threads[offsets == each], origin)

    return uses


def signal_step(statement: MbarrierInit | MbarrierExpect | MbarrierArrive, translator: Translator) -> Step:
    uses, origin = _uses(statement.signal, translator), statement.origin

    def step(frame: Frame, mask: Mask) -> None:
        signals, warp_size = frame.background.signals, frame.warp_size
        for use in uses(frame, mask):
            if isinstance(statement, MbarrierInit):
                signals.initialise(use, statement.arrivals)
            elif isinstance(statement, MbarrierExpect):
                for thread in use.threads[:, None]:
                    signals.find(use).arrive(Use(use.element, thread, origin), statement.nbytes)
            else:
                signal, arriving = signals.find(use), np.isin(frame.batch.lanes, use.threads)
                for first in frame.batch.teams(warp_size, arriving, f"an arrival at {use.element}", origin):
                    frame.background.timeline.synchronise(slice(first, first + warp_size), origin)
                    signal.arrive(Use(use.element, np.array([first]), origin))

    return step


def waiting_teams(statement: MbarrierWait, translator: Translator) -> Callable[[Frame, Mask], list[Value]]:
    """A mask for the threads that wait for each signal."""
    uses = _uses(statement.signal, translator)
    return lambda frame, mask: [np.isin(frame.batch.lanes, use.threads) for use in uses(frame, mask)]


def signal_wait(statement: MbarrierWait, translator: Translator) -> Step:
    uses, parity = _uses(statement.signal, translator), translator.index(statement.parity)

    def step(frame: Frame, mask: Mask) -> Iterator[Stall]:
        parities = frame.batch.spread(parity(frame, mask) % 2)[0]
        for use in uses(frame, mask):
            signal = frame.background.signals.find(use)
            own = parities[use.threads - frame.batch.threads.start]
            for each in sorted(set(own.tolist())):
                yield from signal.wait(Use(use.element, use.threads[own == each], use.origin), each)

    return step


class _Box:
    """Finds both ends of a bulk copy."""

    def __init__(self, statement: TmaLoad | TmaStore, tile: Load, translator: Translator) -> None:
        self.statement, self.tile, self.address = statement, tile, translator.address(tile)
        self.corner = [noted(axis, translator.index(at)) for axis, at in enumerate(statement.corner)]
        self.size = dtypes.size_of(tile.dtype)
        self.nbytes = int(np.prod(statement.tensor_map.box)) * self.size

    def in_shared(self, frame: Frame, mask: Mask, thread: int) -> Value:
        """The address of each chunk."""
        shared, offset = self.address(frame, mask)
        start = shared.buffer.start + frame.batch.at(offset, thread) * self.size
        if start % _BOX_ALIGNMENT:
            element = shared.element(offset, thread)
            deed = (
                f"starts a bulk copy at {element}, "
                f"which lies {start % _BOX_ALIGNMENT} bytes past a multiple of {_BOX_ALIGNMENT}"
            )
            raise frame.batch.fault("misaligned tile", deed, self.statement.origin, thread, element=element)
        return swizzled(np.arange(start, start + self.nbytes, CHUNK_BYTES), self.statement.tensor_map.swizzle)

    def in_global(self, frame: Frame, mask: Mask, thread: int) -> tuple[GlobalMemory, Value, Value]:
        """Which of the box's elements are inside the tensor, and the offsets of those."""
        tensor_map, origin = self.statement.tensor_map, self.statement.origin
        corner = [frame.batch.at(coordinate(frame, mask), thread) for coordinate in self.corner]
        box = f"the box at {tensor_map.buffer.name}{corner}"
        if corner[-1] * self.size % CHUNK_BYTES:
            deed = f"copies {box}, whose rows do not start at a multiple of {CHUNK_BYTES} bytes"
            raise frame.batch.fault("misaligned tile", deed, origin, thread)
        if isinstance(self.statement, TmaStore) and min(corner) < 0:
            deed = f"stores {box}; only a load may start before its tensor"
            raise frame.batch.fault("out of bounds", deed, origin, thread)
        axes = np.ix_(*(np.arange(at, at + n) for at, n in zip(corner, tensor_map.box, strict=True)))
        offsets: Value = 0
        inside: Value = True
        for axis, extent in zip(axes, tensor_map.shape, strict=True):
            offsets, inside = offsets * extent + axis, inside & ((axis >= 0) & (axis < extent))
        memory = frame.memory[tensor_map.buffer]
        assert isinstance(memory, GlobalMemory)
        return memory, inside.ravel(), offsets[inside]


def bulk_load(statement: TmaLoad, translator: Translator) -> Step:
    box, uses = _Box(statement, statement.target, translator), _uses(statement.signal, translator)
    origin = statement.origin

    def step(frame: Frame, mask: Mask) -> None:
        for use in uses(frame, mask):
            signal = frame.background.signals.find(use)
            for thread in use.threads.tolist():
                tensor, inside, offsets = box.in_global(frame, mask, thread)
                values = np.zeros(inside.size, tensor.array.data.dtype)
                values[inside] = tensor.read_box(offsets, thread, origin)
                if statement.tensor_map.rounds_to_tf32:
                    values = round_tf32(values, ties_to_even=True)
                addresses = box.in_shared(frame, mask, thread)
                frame.shared(box.tile).write_chunks(addresses, values, thread, signal.column, origin)
                signal.deliver(use, box.nbytes)

    return step


def bulk_store(statement: TmaStore, translator: Translator) -> Step:
    box, origin = _Box(statement, statement.source, translator), statement.origin

    def step(frame: Frame, mask: Mask) -> None:
        background, shared = frame.background, frame.shared(box.tile)
        for thread in frame.batch.active(frame.batch.lanes, mask).tolist():
            background.storing.setdefault(thread, background.timeline.tick(origin))
            tensor, inside, offsets = box.in_global(frame, mask, thread)
            wanted = inside.reshape(-1, CHUNK_BYTES // box.size)
            used = wanted.any(axis=1)
            addresses, issuer = box.in_shared(frame, mask, thread)[used], slice(thread, thread + 1)
            agent = background.timeline.column(Agent.STORES, thread // frame.warp_size)
            if used.any():
                values = shared.read_chunks(
                    "starts a bulk store that reads", addresses, issuer, agent, origin
                )
                tensor.write_box(offsets, values[wanted[used]], thread, origin)

    return step


def bulk_wait(statement: TmaWait) -> Step:
    def step(frame: Frame, mask: Mask) -> None:
        for thread in frame.background.storing.keys() & frame.batch.active(frame.batch.lanes, mask).tolist():
            frame.background.wait_for_stores(thread, statement.origin)

    return step
