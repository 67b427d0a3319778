"""Runs a small module in the emulator, and keeps everything that a player needs, within a bound."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nautilus import emulate, reference
from nautilus.analysis import count
from nautilus.analysis.arithmetic import TENSOR_PIPES
from nautilus.emulate import KernelFault
from nautilus.emulate.dataflow import Dataflow
from nautilus.emulate.record import Step
from nautilus.emulate.sites import Holder, Sites
from nautilus.errors import LimitError
from nautilus.ir.tensor import Program
from nautilus.ir.thread import Buffer, Module
from nautilus.target import Target
from nautilus.watch.inputs import readable_inputs

MOST_ELEMENTS, MOST_THREADS = 40_000, 8192  # in memory, and in one launch
MOST_STEPS, MOST_VALUES, MOST_OPERANDS = 20_000, 400_000, 2_000_000
_SHARE_OF_PRODUCTS = 0.8  # of the operands; copies and addresses need the rest


@dataclass(frozen=True)
class Touch:
    """One of the accesses in a fault."""

    event: int
    lane: int
    writes: bool
    number: float


@dataclass(frozen=True)
class Collision:
    """The two accesses of a race, in the order that the emulator happened to take."""

    holder: Holder
    offset: int
    first: Touch
    second: Touch
    before: float | None  # what the element held before either


@dataclass(frozen=True, eq=False)
class Trace:
    flow: Dataflow
    is_cut: bool  # the run went on beyond the bound
    fault: KernelFault | None
    collision: Collision | None


class _TraceFullError(Exception):
    pass


class _Feed(list[Step]):
    """Stands in a record, and hands each step on once it is complete, which is when the next one starts."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow

    def append(self, step: Step) -> None:
        self.finish()
        flow = self._flow
        if len(flow.events) > MOST_STEPS or flow.count > MOST_VALUES or flow.operand_count > MOST_OPERANDS:
            raise _TraceFullError
        super().append(step)

    def finish(self) -> None:
        if self:
            self._flow.add(self.pop())


def record_trace(program: Program, module: Module) -> Trace:
    """Raises LimitError if the module is too large to show. Sizes given at run time are the typical ones."""
    program, module = program.at(), module.at()
    _check_size(module)
    sites, inputs = Sites(module), dict(zip(program.inputs, readable_inputs(program), strict=True))
    inputs |= {x: inputs[x.old] for x in program.results if x.old}
    arrays = [
        inputs[x].copy() if x in inputs else np.full(x.shape, reference.poison(x.dtype)) for x in program.args
    ]
    given = zip(module.args, program.args, strict=True)
    flow = Dataflow(sites, {buffer: inputs[tensor] for buffer, tensor in given if tensor in inputs})
    feed, fault, is_cut = _Feed(flow), None, False
    try:
        emulate.run(sites.module, arrays, record=emulate.Record(feed))
    except _TraceFullError:
        is_cut = True
    except KernelFault as error:
        fault = error.with_traceback(None)
    feed.finish()
    if not (fault or is_cut):
        flow.end_launch()
    return Trace(flow, is_cut, fault, _collision(flow, fault) if fault else None)


def is_likely_whole(module: Module, target: Target) -> bool:
    """Whether its trace should stay within the bounds. Tensor cores take two operands for each term."""
    try:
        _check_size(module := module.at())
    except LimitError:
        return False
    launches = count(module, target).launches
    terms_a_lane = sum(x.calls * x.instructions.get(pipe, 0) for x in launches for pipe in TENSOR_PIPES)
    return 2 * terms_a_lane * target.warp_size <= _SHARE_OF_PRODUCTS * MOST_OPERANDS


def _check_size(module: Module) -> None:
    shared = (buffer for launch in module.launches for buffer in launch.shared)
    elements = sum(buffer.size for buffer in (*module.args, *module.workspace, *shared))
    threads = max((math.prod(launch.grid) * launch.threads for launch in module.launches), default=0)
    for found, most, noun in (elements, MOST_ELEMENTS, "elements"), (threads, MOST_THREADS, "threads"):
        if found > most:
            cause = (
                f"Made as small as it would go, this kernel has {found:,} {noun}, and {most:,} can be shown."
            )
            raise LimitError(cause, "Give the formula small sizes yourself, and fit the schedule to them.")


def lanes_at_fault(flow: Dataflow, fault: KernelFault) -> list[int]:
    launch = flow.sites.module.launches[flow.events[-1].site.launch]
    extents = (launch.block + launch.grid)[::-1]
    return [_flat((thread + fault.block)[::-1], extents) for thread in fault.threads if fault.block]


def _collision(flow: Dataflow, fault: KernelFault) -> Collision | None:
    """The last event is the second access. The first is the latest of the other statement in the fault."""
    last, rival = flow.events[-1], flow.sites.of(fault.other)
    buffer = next((x for x in last.site.scope if isinstance(x, Buffer) and x.name == fault.buffer), None)
    if not (rival and buffer and last.step and fault.block and fault.element):
        return None
    launch, offset = last.step.launch, _flat(fault.element, buffer.shape or (1,))
    lanes = lanes_at_fault(flow, fault)
    block = lanes[0] // launch.threads
    start = buffer.start + offset * buffer.nbytes // buffer.size

    def touch(position: int, lane: int | None, writes: bool | None = None) -> Touch | None:
        """By address, since two shared buffers may overlap."""
        step = flow.events[position].step
        for access in reversed(step.accesses) if step and step.launch is launch else ():
            other, size = access.buffer, access.buffer.nbytes // max(access.buffer.size, 1)
            if other.scope == buffer.scope and writes in (None, access.writes):
                own = access.lanes // launch.threads == block if lane is None else access.lanes == lane
                for entry in np.flatnonzero(own & (access.offsets == (start - other.start) // size))[:1]:
                    return Touch(
                        position, int(access.lanes[entry]), access.writes, float(access.values[entry])
                    )
        return None

    now = len(flow.events) - 1
    earlier = (n for n in range(now, -1, -1) if flow.events[n].site is rival)
    first = next(filter(None, (touch(n, lanes[1] if len(lanes) > 1 else None) for n in earlier)), None)
    second = touch(now, lanes[0])
    if not (first and second):
        return None
    before = next(filter(None, (touch(n, None, writes=True) for n in range(first.event - 1, -1, -1))), None)
    return Collision(last.site.scope[buffer], offset, first, second, before.number if before else None)


def _flat(coordinates: Sequence[int], shape: Sequence[int]) -> int:
    return int(np.ravel_multi_index(tuple(coordinates), tuple(shape)))
