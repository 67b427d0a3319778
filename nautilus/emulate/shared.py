"""Shared memory, and the races in it.

Lock step hides races: with a barrier deleted, the values here would stay right. So each cell remembers who
has written and read it since the block's last barrier, and any two accesses by different threads, one of them
a write, are a race in whichever order they came. Cells are addresses, since buffers may overlap.

An asynchronous copy counts as a write twice: when it starts, and again at the `Wait` that lands it. In
between, its cells are in flight, and nobody may touch them.
"""

from dataclasses import dataclass

import numpy as np

from nautilus.emulate.batch import Batch, Mask
from nautilus.emulate.faults import Element, Kind
from nautilus.emulate.memory import Memory
from nautilus.emulate.semantics import Value
from nautilus.ir import dtypes
from nautilus.ir.origin import Origin
from nautilus.ir.thread import Buffer

# A stamp says who made an access: the thread in its high bits, and the statement's origin in its low ones.
_ORIGIN_BITS = 20
_NOBODY = -1
_NOBODY_LOWEST = np.iinfo(np.int32).max
_MOST_RECENT_READS = 256

_DEEDS: dict[Kind, str] = {
    "read after write": "reads {element}, which {thread} has written since the last barrier",
    "write after read": "overwrites {element}, which {thread} has read since the last barrier",
    "write after write": "writes {element}, which {thread} writes too, with no barrier between them",
    "read in flight": "reads {element} while the asynchronous copy of {thread} to it is still in flight",
    "write in flight": "writes {element} while the asynchronous copy of {thread} to it is still in flight",
}


@dataclass(frozen=True)
class Access:
    """One statement's touch of shared memory, with an entry for each cell of each active lane."""

    buffer: Buffer
    origin: Origin
    cells: Value
    lanes: Value
    stamps: Value


class Ledger:
    """The bytes of a batch's shared memory, and what has happened to them."""

    def __init__(self, batch: Batch) -> None:
        launch, blocks = batch.launch, batch.shape[0]
        self.batch = batch
        self.cell_bytes = min((dtypes.size_of(buffer.dtype) for buffer in launch.shared), default=1)
        self.block_bytes = -(-launch.shared_bytes // 16) * 16
        self.bytes = np.zeros(blocks * self.block_bytes, np.uint8)
        cells = self.bytes.size // self.cell_bytes
        self.holder = np.full(cells, _NOBODY, np.int16)  # the buffer through which it was last written
        self.writer = np.full(cells, _NOBODY, np.int32)
        self.copier = np.full(cells, _NOBODY, np.int32)
        # Two readers are enough: if any differs from a writer, then the lowest or the highest does.
        self.lowest_reader = np.full(cells, _NOBODY_LOWEST, np.int32)
        self.highest_reader = np.full(cells, _NOBODY, np.int32)
        self.committed = np.zeros(batch.shape, np.int64)  # how many groups each lane has closed
        self.in_flight: list[tuple[Value, Value, Value]] = []  # cells, their lanes, and those lanes' groups
        self.origins: dict[Origin, int] = {}
        # Reads that passed, until a write or a barrier. A register tile repeats each many times.
        self.recent_reads: dict[object, Value] = {}
        self.thread_stamps = (batch.lanes % launch.threads << _ORIGIN_BITS).astype(np.int32)

    def access(self, buffer: Buffer, places: Value, mask: Mask, origin: Origin) -> Access:
        """`places` count elements of the buffer's type from the start of the batch's shared memory."""
        number = self.origins.setdefault(origin, len(self.origins))
        cells, lanes, stamps = (
            self.batch.active(value, mask) for value in (places, self.batch.lanes, self.thread_stamps)
        )
        if (width := dtypes.size_of(buffer.dtype) // self.cell_bytes) > 1:
            cells = np.concatenate([cells * width + part for part in range(width)])
            lanes, stamps = np.tile(lanes, width), np.tile(stamps, width)
        return Access(buffer, origin, cells, lanes, stamps + number)

    def note_read(self, access: Access) -> None:
        if self.in_flight:
            self._refuse("read in flight", access, self.copier[access.cells], own_too=True)
        self._refuse("read after write", access, self.writer[access.cells])
        np.minimum.at(self.lowest_reader, access.cells, access.stamps)
        np.maximum.at(self.highest_reader, access.cells, access.stamps)

    def note_write(self, access: Access, asynchronous: bool) -> None:
        cells = access.cells
        self.recent_reads.clear()
        if self.in_flight:
            self._refuse("write in flight", access, self.copier[cells], own_too=True)
        if self._refuse("write after read", access, self.highest_reader[cells]):
            lowest = self.lowest_reader[cells]
            self._refuse("write after read", access, np.where(lowest == _NOBODY_LOWEST, _NOBODY, lowest))
        self._refuse("write after write", access, self.writer[cells])
        self.writer[cells] = access.stamps
        self._refuse("write after write", access, self.writer[cells])  # two lanes of this very statement
        if asynchronous:
            self.copier[cells] = access.stamps
            self.in_flight.append((cells, access.lanes, self.committed.ravel()[access.lanes]))

    def commit(self, mask: Mask) -> None:
        self.committed += 1 if mask is None else mask

    def wait(self, pending: int, mask: Mask) -> None:
        landed_groups = np.where(True if mask is None else mask, self.committed - pending, 0).ravel()
        remaining = []
        for cells, lanes, groups in self.in_flight:
            lands = groups < landed_groups[lanes]
            landed = cells[lands]
            self.writer[landed], self.copier[landed] = self.copier[landed], _NOBODY
            if not lands.all():
                remaining.append((cells[~lands], lanes[~lands], groups[~lands]))
        self.in_flight = remaining

    def barrier(self, blocks: Value) -> None:
        """Orders all earlier accesses of these blocks before all later ones."""
        self.recent_reads.clear()
        for record, nobody in (
            (self.writer, _NOBODY),
            (self.lowest_reader, _NOBODY_LOWEST),
            (self.highest_reader, _NOBODY),
        ):
            record.reshape(len(blocks), record.size // len(blocks))[blocks] = nobody

    def _refuse(self, kind: Kind, access: Access, earlier: Value, own_too: bool = False) -> bool:
        """Raises if any of the stamps `earlier` is another thread's. Else says whether there was a stamp."""
        if earlier.max() == _NOBODY:
            return False
        clashes = earlier != _NOBODY
        if not own_too:
            clashes &= (earlier ^ access.stamps) >> _ORIGIN_BITS != 0
        if not clashes.any():
            return True
        entry, buffer = clashes.argmax(), access.buffer
        thread, number = divmod(int(earlier[entry]), 1 << _ORIGIN_BITS)
        lane = int(access.lanes[entry])
        rival = lane - lane % self.batch.launch.threads + thread
        address = int(access.cells[entry]) * self.cell_bytes % self.block_bytes
        element = Element(buffer, (address - buffer.start) // dtypes.size_of(buffer.dtype))
        deed = _DEEDS[kind].format(element=element, thread=self.batch.thread_name(rival))
        other = list(self.origins)[number]
        raise self.batch.fault(kind, deed, access.origin, lane, rival, element=element, other=other)


class SharedMemory(Memory):
    def __init__(self, buffer: Buffer, ledger: Ledger) -> None:
        super().__init__(buffer, ledger.batch)
        self.ledger, self.number = ledger, ledger.batch.launch.shared.index(buffer)
        self.data = ledger.bytes.view(dtypes.to_numpy(buffer.dtype))
        blocks = np.arange(self.batch.shape[0])[:, None]
        self.starts = (blocks * ledger.block_bytes + buffer.start) // self.data.itemsize

    def read(self, offset: Value, mask: Mask, origin: Origin) -> Value:
        if mask is not None or isinstance(offset, int) or len(offset) > 1:
            return self._checked_read(offset, mask, origin)
        recent, key = self.ledger.recent_reads, (self.number, offset.tobytes())
        if key not in recent:
            if len(recent) == _MOST_RECENT_READS:
                recent.clear()
            recent[key] = self._checked_read(offset, mask, origin)
        return recent[key]

    def _checked_read(self, offset: Value, mask: Mask, origin: Origin) -> Value:
        places = self.starts + self.in_bounds("reads", offset, mask, origin)
        access = self.ledger.access(self.buffer, places, mask, origin)
        self.ledger.note_read(access)
        holders = self.ledger.holder[access.cells]
        if (strange := holders != self.number).any():
            entry = strange.argmax()
            why = "which no thread has written"
            if holders[entry] != _NOBODY:
                why = f"whose bytes now hold part of {self.batch.launch.shared[holders[entry]].name}"
            raise self.unwritten(offset, int(access.lanes[entry]), origin, why)
        return self.data[places]

    def write(
        self, offset: Value, value: Value, mask: Mask, origin: Origin, asynchronous: bool = False
    ) -> None:
        places = self.starts + self.in_bounds("writes", offset, mask, origin)
        access = self.ledger.access(self.buffer, places, mask, origin)
        self.ledger.note_write(access, asynchronous)
        self.ledger.holder[access.cells] = self.number
        self.data[self.batch.active(places, mask)] = self.batch.active(value, mask)
