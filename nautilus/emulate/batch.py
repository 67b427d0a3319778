"""The blocks that run together, in lock step.

A value is an array that broadcasts to (blocks, threads): a row if it follows from threadIdx alone, a column
if from blockIdx alone, and a plain scalar if all agree on it. A lane is one thread of one of these blocks,
numbered row by row.
"""

from collections.abc import Sequence

import numpy as np

from nautilus.emulate.faults import Coordinates, Element, KernelFault, Kind, fault
from nautilus.emulate.semantics import Value
from nautilus.ir.index import Var
from nautilus.ir.origin import Origin
from nautilus.ir.thread import Launch

Mask = Value  # the lanes that take part: None for all, else a boolean array with at least one set


def split(mask: Mask, condition: Value) -> tuple[Mask, Mask]:
    """The active lanes where `condition` holds, and those where it fails. False stands for no lane."""
    if isinstance(condition, np.ndarray) and condition.ndim:
        holds, fails = (condition, ~condition) if mask is None else (mask & condition, mask & ~condition)
        condition = holds.any()
        if condition and fails.any():
            return holds, fails
    return (mask, False) if condition else (False, mask)


def coordinates_of(number: Value, extents: Coordinates) -> tuple[Value, ...]:
    """(x, y, z) of a block or a thread, of which x counts fastest."""
    return np.unravel_index(number, extents, order="F")


def spelled(coordinates: Coordinates, extents: Coordinates) -> str:
    """`5` in a one-dimensional grid or block, else `(5, 2)` or `(5, 2, 1)`."""
    rank = 3 if extents[2] > 1 else 2 if extents[1] > 1 else 1
    return str(coordinates[:rank] if rank > 1 else coordinates[0])


class Batch:
    def __init__(self, launch: Launch, chosen: Sequence[int], part: slice) -> None:
        """`chosen` numbers all the blocks of the launch that are run, and `part` picks this batch's."""
        self.launch, self.chosen, self.first_block = launch, chosen, part.start
        self.blocks = np.array(chosen[part])
        self.shape = len(self.blocks), launch.threads
        self.lanes = np.arange(len(self.blocks) * launch.threads).reshape(self.shape)
        # Blocks that have read what a skipped block would have written. Their results mean nothing.
        self.guessing = np.zeros((len(self.blocks), 1), bool)

    def indices(self) -> dict[Var, Value]:
        """The values of blockIdx and threadIdx."""
        launch = self.launch
        blocks = coordinates_of(self.blocks[:, None], launch.grid)
        threads = coordinates_of(self.lanes[:1], launch.block)
        return {
            var: value.item(0) if value.min() == value.max() else value
            for var, value in zip(launch.block_index + launch.thread_index, blocks + threads, strict=True)
        }

    def spread(self, value: Value) -> Value:
        """With an entry for every lane."""
        return value if np.shape(value) == self.shape else np.broadcast_to(value, self.shape)

    def active(self, value: Value, mask: Mask) -> Value:
        """The entries of the active lanes, as a flat array."""
        return self.spread(value).ravel() if mask is None else self.spread(value)[self.spread(mask)]

    def first(self, condition: Value, mask: Mask) -> int | None:
        """The first active lane at which `condition` holds."""
        if mask is not None:
            condition = condition & mask
        return int(self.spread(condition).argmax()) if np.any(condition) else None

    def at(self, value: Value, lane: int) -> int:
        return int(self.spread(value).flat[lane])

    def thread_name(self, lane: int) -> str:
        return f"thread {spelled(self._thread(lane), self.launch.block)}"

    def block_name(self, lane: int) -> str:
        return f"block {spelled(self._block(lane), self.launch.grid)}"

    def fault(
        self,
        kind: Kind,
        deed: str,
        origin: Origin,
        *lanes: int,
        element: Element | None = None,
        other: Origin | None = None,
    ) -> KernelFault:
        """Blames the first of `lanes` for `deed`."""
        return fault(
            kind,
            f"In {self.block_name(lanes[0])} of {self.launch.name}, {self.thread_name(lanes[0])} {deed}.",
            origin,
            launch=self.launch.name,
            block=self._block(lanes[0]),
            threads=tuple(map(self._thread, lanes)),
            element=element,
            other=other,
        )

    def _thread(self, lane: int) -> Coordinates:
        return tuple(map(int, coordinates_of(lane % self.launch.threads, self.launch.block)))

    def _block(self, lane: int) -> Coordinates:
        """A negative lane belongs to an earlier batch."""
        number = self.chosen[self.first_block + lane // self.launch.threads]
        return tuple(map(int, coordinates_of(number, self.launch.grid)))
