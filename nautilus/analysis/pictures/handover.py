"""What each role of a block does to the rings of shared tiles, read from Thread IR.

The first thread of a role stands for all of it, in the first block, at the typical sizes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import pairwise, takewhile

from nautilus.analysis.sampling import depends_on_data, evaluate
from nautilus.ir import expr, thread, tile
from nautilus.ir import instructions as ops
from nautilus.ir.expr import Load
from nautilus.ir.index import Computed, Index, Var
from nautilus.ir.node import Expr
from nautilus.ir.specialise import at_sizes
from nautilus.ir.thread import Block, Buffer, For, Launch, Role, Roles, Statement
from nautilus.ir.tile import Pipeline, TileKernel

_MOST_EVENTS = 400
_CLOSED = -1  # as a count: the group of products takes no more
_ORDERING = thread.Barrier | thread.Commit | ops.MbarrierWait | ops.MbarrierExpect


@dataclass(frozen=True)
class Ring:
    """Shared tiles that are filled together."""

    tiles: tuple[Buffer, ...]
    stages: int
    full: Buffer | None = None  # the signals, if TMA fills it

    @property
    def names(self) -> str:
        return " and ".join(buffer.name for buffer in self.tiles)

    @property
    def stage_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.tiles) // self.stages


@dataclass(frozen=True)
class Slot:
    ring: Ring
    stage: int


class Deed(Enum):
    TURN = auto()  # an iteration of a pipeline begins
    LEAVE = auto()  # its last has ended
    AWAIT_EMPTY = auto()
    START_ENGINE = auto()
    AWAIT_FULL = auto()
    RELEASE = auto()
    START_COPY = auto()  # by cp.async
    COMMIT_COPIES = auto()
    AWAIT_COPIES = auto()
    FETCH = auto()  # from global memory into registers
    PUT = auto()  # from there into a stage
    BARRIER = auto()
    COMPUTE = auto()  # on a stage
    CALCULATE = auto()  # on anything else
    START_PRODUCT = auto()  # by wgmma
    AWAIT_PRODUCTS = auto()


_JOINED = (Deed.COMPUTE, Deed.START_PRODUCT, Deed.START_COPY, Deed.FETCH, Deed.PUT)
_ABSORBING = (Deed.COMPUTE, Deed.CALCULATE, Deed.FETCH)  # the arithmetic that follows is a part of them


@dataclass(frozen=True)
class Event:
    deed: Deed
    slots: tuple[Slot, ...] = ()
    signal: str = ""  # as the CUDA has it
    count: int = 0  # the parity that is awaited, or the groups that may still be pending


class Handover:
    def __init__(self, kernel: TileKernel, launch: Launch) -> None:
        pipelines = [step for step in tile.steps(kernel.body) if isinstance(step, Pipeline)]
        launch, self.loops = at_sizes((launch, frozenset(pipeline.turn for pipeline in pipelines)), {})
        self.launch, self._counts = launch, dict[object, int]()  # of the turns that loops have taken
        self.rings = [*_engine_rings(launch), *_thread_rings(pipelines, launch)]
        self._ring_of = {buffer: ring for ring in self.rings for buffer in ring.tiles}
        self._ring_of |= {ring.full: ring for ring in self.rings if ring.full}
        empty = {x.signal.source for x in thread.statements(launch.body) if isinstance(x, ops.MbarrierArrive)}
        for full, following in pairwise(launch.shared):
            if following in empty and any(
                full is ring.full for ring in self.rings
            ):  # a ring's two kinds of signals lie side by side
                self._ring_of[following] = self._ring_of[full]
        puts = (each for each in thread.statements(launch.body) if _written(each) in self._ring_of)
        self._on_the_way = {read.source for put in puts for read in _reads(put)}
        parted = [role for part in launch.body if isinstance(part, Roles) for role in part.roles]
        self.roles = parted or [Role("all", launch.threads, None, launch.body)]

    def events(self, role: Role) -> list[Event]:
        """Its first ones, in order, with each run of like statements as one."""
        launch, first = self.launch, sum(each.threads for each in self.roles[: self.roles.index(role)])
        values = dict.fromkeys((*launch.block_index, *launch.thread_index), 0) | {
            launch.thread_index[0]: first
        }
        shared = () if role.body is launch.body else launch.body[:-1]
        preamble = tuple(statement for statement in shared if isinstance(statement, thread.Let))
        found: list[Event] = []
        for event in self._run((*preamble, *role.body), values):
            if len(found) == _MOST_EVENTS:
                break
            if found and event.deed is Deed.CALCULATE and found[-1].deed in _ABSORBING:
                continue
            if (
                found
                and found[-1].deed is event.deed
                and event.deed in _JOINED
                and found[-1].count != _CLOSED
            ):
                event = replace(event, slots=tuple(dict.fromkeys(found.pop().slots + event.slots)))
            found.append(event)
        return found

    def _run(self, block: Block, values: dict[Var, int]) -> Iterator[Event]:
        for statement in block:
            match statement:
                case thread.Let(Var() as var, value) if _is_known(value, values):
                    values[var] = int(evaluate(value, values))
                case thread.Store(buffer, _, Index() as count) if buffer.size == 1 and _is_known(
                    count, values
                ):
                    self._counts[buffer] = int(evaluate(count, values))
                case thread.Let(Var() as var, Index(atom=Computed(value=Load(kept)))) if kept in self._counts:
                    values[var] = self._counts[kept]
                case thread.Let(Var() as var):
                    values.pop(var, None)
                case thread.If(condition, body, otherwise):
                    holds = not _is_known(condition, values) or evaluate(condition, values)
                    yield from self._run(body if holds else otherwise, values)
                case For(var, body):
                    for iteration in self._iterations(statement, values):
                        values[var] = iteration
                        yield from [Event(Deed.TURN)] * (var in self.loops)
                        yield from self._run(body, values)
                    yield from [Event(Deed.LEAVE)] * (var in self.loops)
                case _:
                    yield from self._deeds(statement, values)

    def _iterations(self, loop: For, values: dict[Var, int]) -> range:
        """One iteration stands for all, unless the loop hands something over."""
        start, stop = (
            default if bound is None else _number(bound, values, default)
            for bound, default in ((loop.start, 0), (loop.stop, loop.var.extent))
        )
        inside = thread.statements(loop.body)
        matters = any(isinstance(each, _ORDERING) or _written(each) in self._ring_of for each in inside)
        return range(start, stop, loop.step)[: None if matters else 1]

    def _deeds(self, statement: Statement, values: dict[Var, int]) -> Iterator[Event]:
        def slots(*accesses: Load) -> tuple[Slot, ...]:
            found = (self._slot(access, values) for access in accesses if access.source in self._ring_of)
            return tuple(dict.fromkeys(found))

        def signalling(deed: Deed, signal: Load, parity: int = 0) -> Event:
            (slot,) = slots(signal)
            return Event(deed, (slot,), f"{signal.source.name}[{slot.stage}]", parity)

        match statement:
            case ops.MbarrierWait(signal) | ops.MbarrierArrive(signal) if signal.source not in self._ring_of:
                pass  # between the warpgroups of one role
            case ops.MbarrierWait(signal, parity):
                is_full = any(signal.source is ring.full for ring in self.rings)
                deed = Deed.AWAIT_FULL if is_full else Deed.AWAIT_EMPTY
                yield signalling(deed, signal, _number(parity, values))
            case ops.MbarrierExpect(signal):
                yield signalling(Deed.START_ENGINE, signal)
            case ops.MbarrierArrive(signal):
                yield signalling(Deed.RELEASE, signal)
            case ops.MbarrierInit() | ops.TmaLoad():
                pass
            case ops.Wgmma():
                yield Event(Deed.START_PRODUCT, slots(statement.a, statement.b))
            case ops.WgmmaCommit():
                yield Event(Deed.START_PRODUCT, count=_CLOSED)
            case ops.WgmmaWait(pending):
                yield Event(Deed.AWAIT_PRODUCTS, count=pending)
            case thread.Commit():
                yield Event(Deed.COMMIT_COPIES)
            case thread.Wait(pending):
                yield Event(Deed.AWAIT_COPIES, count=pending)
            case thread.Barrier():
                yield Event(Deed.BARRIER)
            case thread.Copy(target, offset) | thread.Store(target, offset) if target in self._ring_of:
                in_background = isinstance(statement, thread.Copy) and statement.asynchronous
                yield Event(Deed.START_COPY if in_background else Deed.PUT, slots(Load(target, (offset,))))
            case _:
                if used := slots(*_reads(statement)):
                    yield Event(Deed.COMPUTE, used)
                elif _written(statement) in self._on_the_way:
                    yield Event(Deed.FETCH)
                elif _written(statement):
                    yield Event(Deed.CALCULATE)

    def _slot(self, access: Load, values: dict[Var, int]) -> Slot:
        assert isinstance(access.source, Buffer)
        ring = self._ring_of[access.source]
        return Slot(
            ring, _number(access.indices[0], values) * ring.stages // access.source.size % ring.stages
        )


def one_turn(events: list[Event]) -> tuple[int | None, list[Event]]:
    """The number and events of a pipeline's second iteration: the first has nothing to give back.

    Where no loop is left, since it would have one iteration, they are None and all the events.
    """
    starts = [position for position, event in enumerate(events) if event.deed is Deed.TURN]
    if not starts:
        return None, [event for event in events if event.deed is not Deed.LEAVE]
    number = int(len(starts) > 1)
    rest = events[starts[number] + 1 :]
    return number, list(takewhile(lambda event: event.deed not in (Deed.TURN, Deed.LEAVE), rest))


def _engine_rings(launch: Launch) -> Iterator[Ring]:
    filled: dict[Buffer, dict[Buffer, None]] = {}
    for load in thread.statements(launch.body):
        if isinstance(load, ops.TmaLoad):
            assert isinstance(load.signal.source, Buffer) and isinstance(load.target.source, Buffer)
            filled.setdefault(load.signal.source, {})[load.target.source] = None
    return (Ring(tuple(tiles), full.size, full) for full, tiles in filled.items())


def _thread_rings(pipelines: list[Pipeline], launch: Launch) -> Iterator[Ring]:
    buffers = {buffer.name: buffer for buffer in launch.shared}
    direct = {
        x.target for x in thread.statements(launch.body) if isinstance(x, thread.Copy) and x.asynchronous
    }
    for pipeline in pipelines:
        filled = [buffers[copy.target.source.name] for copy in pipeline.copies_by_threads]
        for in_background in True, False:
            if tiles := tuple(buffer for buffer in filled if (buffer in direct) == in_background):
                yield Ring(tiles, pipeline.stages)


def _written(statement: Statement) -> Buffer | None:
    match statement:
        case thread.Copy(target) | thread.Store(target):
            return target
    return None


def _reads(statement: Statement) -> list[Load]:
    if isinstance(statement, thread.Copy):
        return [Load(statement.source, (statement.source_offset,))]
    return expr.loads(*thread.expressions_of(statement))


def _is_known(value: Expr, values: dict[Var, int]) -> bool:
    """A name for data has no entry in `values`."""
    return not depends_on_data(value) and value.vars <= values.keys()


def _number(value: Expr, values: dict[Var, int], otherwise: int = 0) -> int:
    return int(evaluate(value, values)) if _is_known(value, values) else otherwise
