"""wgmma, with its descriptors, and the fence, commit and wait that go with it."""

from collections.abc import Callable, Iterator

import numpy as np

from nautilus.emulate.background import OperandRegisters
from nautilus.emulate.batch import Mask
from nautilus.emulate.expressions import Frame, Step, Translator
from nautilus.emulate.matrices import (
    DEPTH_BYTES,
    WARP,
    a_fragment,
    accumulator_fragment,
    assemble,
    distribute,
    multiply_add,
)
from nautilus.emulate.shared import swizzled
from nautilus.emulate.timeline import CHUNK_BYTES, Agent
from nautilus.ir import dtypes
from nautilus.ir.expr import Load
from nautilus.ir.instructions import MatrixLayout, Wgmma, WgmmaCommit, WgmmaFence, WgmmaWait
from nautilus.ir.origin import Origin
from nautilus.ir.thread import Buffer
from nautilus.reference.semantics import Value

WARPGROUP = 4 * WARP
_ROWS = 64
_PATTERN_ROWS = 8  # after which a swizzle repeats

# Gives a (warpgroup, row, k) array for the warpgroups that begin at these threads.
_Operand = Callable[[Frame, Mask, list[int]], Value]


def group_multiply(statement: Wgmma, translator: Translator) -> Step:
    n, origin, dtype = statement.n, statement.origin, dtypes.to_numpy(statement.accumulator.dtype)
    sums, keeps = accumulator_fragment(n, WARPGROUP), translator.value(statement.accumulate)
    accumulator = _lent_registers(statement.accumulator, len(sums), translator)
    b = _shared_operand(statement.b, statement.b_layout, n, translator)
    if statement.a_layout is None:
        a = _register_operand(statement.a, translator)
    else:
        a = _shared_operand(statement.a, statement.a_layout, _ROWS, translator)

    def step(frame: Frame, mask: Mask) -> None:
        batch = frame.batch
        groups = batch.teams(WARPGROUP, mask, "a wgmma", origin)
        registers, slots = accumulator(frame, mask)
        keeping, lanes = keeps(frame, mask), _lanes_of(frame, groups)
        kept = np.array([_agreed(frame, keeping, first, origin) for first in groups], bool)
        before = np.zeros((len(groups), _ROWS, n), dtype)
        if kept.any():
            readers = mask if kept.all() else keeping if mask is None else mask & keeping
            before[kept] = assemble(registers.read_lent(slots, readers, origin)[:, 0, lanes[kept]], sums, n)
        after = np.zeros((len(sums), *batch.shape), dtype)
        product = multiply_add(a(frame, mask, groups), b(frame, mask, groups), before, by_warpgroup=True)
        after[:, 0, lanes] = distribute(product, sums)
        registers.write_lent(slots, after, mask, origin)

    return step


def group_order(statement: WgmmaFence | WgmmaCommit | WgmmaWait) -> Step:
    origin = statement.origin

    def step(frame: Frame, mask: Mask) -> None:
        groups = frame.batch.teams(WARPGROUP, mask, "a wgmma fence, commit or wait", origin)
        timeline, commits = frame.background.timeline, frame.background.commits
        warps = [first // WARP + warp for first in groups for warp in range(WARPGROUP // WARP)]
        match statement:
            case WgmmaFence(buffers):
                for registers in _operands_among(frame, buffers):
                    registers.fence(mask)
            case WgmmaCommit():
                for warp in warps:
                    commits[warp].append(timeline.tick(origin))
            case WgmmaWait(pending, buffers):
                for warp in warps:
                    if len(commits[warp]) > pending:
                        known = timeline.known[warp * WARP : (warp + 1) * WARP]
                        column = timeline.column(Agent.MULTIPLIES, warp)
                        known[:, column] = np.maximum(known[:, column], commits[warp][-1 - pending])
                threads = frame.batch.lanes
                finished = timeline.known[threads, timeline.column(Agent.MULTIPLIES, threads // WARP)]
                for registers in _operands_among(frame, buffers):
                    registers.take_back(finished if mask is None else finished * mask)

    return step


def _operands_among(frame: Frame, buffers: tuple[Buffer, ...]) -> Iterator[OperandRegisters]:
    return (memory for buffer in buffers if isinstance(memory := frame.memory[buffer], OperandRegisters))


def _lanes_of(frame: Frame, groups: list[int]) -> Value:
    """Counted from the first thread of the role."""
    return np.array(groups)[:, None] - frame.batch.threads.start + np.arange(WARPGROUP)


def _agreed(frame: Frame, value: Value, first: int, origin: Origin) -> int:
    """The value that the warpgroup from thread `first` must share."""
    if not np.ndim(value):
        return int(value)
    values = frame.batch.spread(value)[0, _lanes_of(frame, [first])[0]]
    if (differs := values != values[0]).any():
        deed = f"gives a wgmma another operand than {frame.batch.thread_name(first)} does"
        raise frame.batch.fault("divergent instruction", deed, origin, first + int(differs.argmax()), first)
    return int(values[0])


def _lent_registers(
    operand: Load, count: int, translator: Translator
) -> Callable[[Frame, Mask], tuple[OperandRegisters, range]]:
    address, origin = translator.address(operand), translator.origin

    def lend(frame: Frame, mask: Mask) -> tuple[OperandRegisters, range]:
        registers, offset = address(frame, mask)
        assert isinstance(registers, OperandRegisters) and isinstance(offset, int), (
            "no thread picks registers"
        )
        slots = range(offset, offset + count)
        registers.lend(slots, mask, frame.background.timeline.tick(origin), origin)
        return registers, slots

    return lend


def _register_operand(operand: Load, translator: Translator) -> _Operand:
    size = dtypes.size_of(operand.dtype)
    fragment = a_fragment(size, WARPGROUP)
    lend = _lent_registers(operand, len(fragment), translator)

    def matrices(frame: Frame, mask: Mask, groups: list[int]) -> Value:
        registers, slots = lend(frame, mask)
        values = registers.read_lent(slots, mask, translator.origin)
        return assemble(values[:, 0, _lanes_of(frame, groups)], fragment, DEPTH_BYTES // size)

    return matrices


def _chunk_offsets(layout: MatrixLayout, rows: int, size: int) -> Value:
    """The bytes from a descriptor's address to each 16-byte chunk of its matrix, before the swizzle.

    These are the PTX manual's canonical layouts. A line has `swizzle` bytes, and eight lines make a group.
    """
    lines, line_bytes = (DEPTH_BYTES // size, rows * size) if layout.transposed else (rows, DEPTH_BYTES)
    line, along = np.ogrid[:lines, :line_bytes:CHUNK_BYTES]
    start = line // _PATTERN_ROWS * layout.stride_bytes + line % _PATTERN_ROWS * layout.swizzle
    return start + along // layout.swizzle * layout.leading_bytes + along % layout.swizzle


def _shared_operand(operand: Load, layout: MatrixLayout, rows: int, translator: Translator) -> _Operand:
    size, origin, address = dtypes.size_of(operand.dtype), translator.origin, translator.address(operand)
    offsets = _chunk_offsets(layout, rows, size)
    width = min(offsets.shape[1] * CHUNK_BYTES, layout.swizzle)

    def matrix(frame: Frame, offset: int, first: int) -> Value:
        shared, timeline = frame.shared(operand), frame.background.timeline
        start = shared.buffer.start + offset * size
        past = start % (_PATTERN_ROWS * layout.swizzle)
        if past % CHUNK_BYTES or past + width > layout.swizzle:
            element = shared.element(offset, first)
            deed = (
                f"points a wgmma at {element}, {past} bytes into a swizzle pattern; its {width} bytes must "
                f"start at a multiple of {CHUNK_BYTES}, and lie in its first row of {layout.swizzle}"
            )
            raise frame.batch.fault("misaligned tile", deed, origin, first, element=element)
        issuers = slice(first, first + WARPGROUP)
        agents = timeline.column(Agent.MULTIPLIES, np.arange(first, issuers.stop, WARP) // WARP)
        addresses = swizzled(start + offsets.ravel(), layout.swizzle)
        values = shared.read_chunks("starts a wgmma that reads", addresses, issuers, agents, origin)
        values = values.reshape(len(offsets), -1)
        return values.T if layout.transposed else values

    def matrices(frame: Frame, mask: Mask, groups: list[int]) -> Value:
        offset = address(frame, mask)[1]
        return np.stack([matrix(frame, _agreed(frame, offset, first, origin), first) for first in groups])

    return matrices
