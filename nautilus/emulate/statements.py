"""Turns Thread IR's statements into closures.

A step that may have to wait for a signal, or that holds further steps, is a generator. It yields for as long
as it cannot go on, and meanwhile the other roles take their turns.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nautilus.emulate import matrices, tma, wgmma
from nautilus.emulate.batch import Mask, split
from nautilus.emulate.expressions import Frame, Scope, Step, Translator, noted
from nautilus.emulate.mbarriers import Stall, deadlock
from nautilus.emulate.memory import GlobalMemory
from nautilus.emulate.shared import SharedMemory
from nautilus.ir import dtypes, instructions
from nautilus.ir.expr import as_index
from nautilus.ir.index import Var, index
from nautilus.ir.origin import Origin
from nautilus.ir.thread import (
    AtomicAdd,
    Barrier,
    Block,
    Comment,
    Commit,
    Copy,
    Declare,
    For,
    If,
    Let,
    Roles,
    Statement,
    Store,
    Wait,
    statements,
)
from nautilus.reference.semantics import Value

Routine = Callable[[Frame, Mask], Iterator[Stall]]


def translate(block: Block, scope: Scope) -> Routine:
    steps: list[tuple[Step, Statement, Scope]] = []
    partings: dict[int, Callable[[Frame, Mask], list[Value]]] = {}
    for at, statement in enumerate(block):
        if isinstance(statement, instructions.MbarrierWait) and not _has_barrier(block[at:]):
            partings[len(steps)] = tma.waiting_teams(statement, Translator(scope, statement.origin))
        if not isinstance(statement, Comment):
            steps.append((_step(statement, Translator(scope, statement.origin)), statement, scope))
        if isinstance(statement, Let):
            scope = replace(scope, names=(*scope.names, statement.name))
        if isinstance(statement, Let) and isinstance(statement.name, Var):
            scope = _with_let(scope, statement.name, statement)

    def routine(frame: Frame, mask: Mask, first: int = 0) -> Iterator[Stall]:
        for at, (step, statement, known) in enumerate(steps[first:], first):
            if at in partings and len(teams := partings[at](frame, mask)) > 1:
                for team in teams:  # they may wait for one another, so each takes the rest by itself
                    yield from routine(frame, team, at)
                return
            if frame.batch.record:
                frame.batch.record_step(statement, {name: frame.values[name] for name in known.names}, mask)
            if (waits := step(frame, mask)) is not None:
                yield from waits

    return routine


def _has_barrier(block: Block) -> bool:
    return any(isinstance(statement, Barrier) for statement in statements(block))


def _involves_data(let: Let, scope: Scope) -> bool:
    return bool(as_index(let.value).children) or not let.value.vars.isdisjoint(scope.from_data)


def _with_let(scope: Scope, var: Var, let: Let) -> Scope:
    return Scope(
        scope.steady | {var} if scope.is_steady(let.value) else scope.steady,
        scope.from_data | {var} if _involves_data(let, scope) else scope.from_data,
        scope.names,
    )


def _step(statement: Statement, translator: Translator) -> Step:
    match statement:
        case Declare():
            return _declare(statement)
        case Let():
            return _let(statement, translator)
        case AtomicAdd():
            return _atomic_add(statement, translator)
        case Store(buffer):
            offset, value = translator.index(statement.offset), translator.value(statement.value)
            return lambda frame, mask: frame.memory[buffer].write(
                offset(frame, mask), value(frame, mask), mask, statement.origin
            )
        case Copy():
            return _copy(statement, translator)
        case Commit():
            return lambda frame, mask: frame.ledger.commit(mask)
        case Wait(pending):
            return lambda frame, mask: frame.ledger.wait(pending, mask, statement.origin)
        case Barrier():
            return lambda frame, mask: _pass_barrier(statement, frame, mask)
        case For():
            return _loop(statement, translator)
        case If():
            return _branch(statement, translator)
        case Roles():
            return _roles(statement, translator)
    return _instruction(statement, translator)


def _instruction(statement: Statement, translator: Translator) -> Step:
    match statement:
        case instructions.LoadMatrices() | instructions.StoreMatrices():
            return matrices.move_matrices(statement, translator)
        case instructions.Mma():
            return matrices.warp_multiply(statement, translator)
        case instructions.Wgmma():
            return wgmma.group_multiply(statement, translator)
        case instructions.WgmmaFence() | instructions.WgmmaCommit() | instructions.WgmmaWait():
            return wgmma.group_order(statement)
        case instructions.ProxyFence():
            return lambda frame, mask: frame.ledger.proxy_fence(mask, statement.origin)
        case instructions.MbarrierInit() | instructions.MbarrierExpect() | instructions.MbarrierArrive():
            return tma.signal_step(statement, translator)
        case instructions.MbarrierWait():
            return tma.signal_wait(statement, translator)
        case instructions.TmaLoad():
            return tma.bulk_load(statement, translator)
        case instructions.TmaStore():
            return tma.bulk_store(statement, translator)
        case instructions.TmaWait():
            return tma.bulk_wait(statement)
    raise AssertionError(f"the emulator does not know {type(statement).__name__}")


def _atomic_add(add: AtomicAdd, translator: Translator) -> Step:
    offset, value = translator.index(add.offset), translator.value(add.value)

    def step(frame: Frame, mask: Mask) -> None:
        memory = frame.memory[add.buffer]
        assert isinstance(memory, GlobalMemory)
        memory.add(offset(frame, mask), value(frame, mask), mask, add.origin)

    return step


def _declare(declare: Declare) -> Step:
    def step(frame: Frame, mask: Mask) -> None:
        frame.declare(declare.buffer)

    return step


def _pass_barrier(barrier: Barrier, frame: Frame, mask: Mask) -> None:
    batch, origin = frame.batch, barrier.origin
    present = batch.spread(True if mask is None else mask)
    blocks = present.any(axis=1)
    if (absent := batch.first(blocks[:, None], ~present)) is not None:
        block = absent // batch.launch.threads
        waiting = int(batch.lanes[block, present[block].argmax()])
        deed = f"waits at a barrier that {batch.thread_name(absent)} does not reach"
        raise batch.fault("divergent barrier", deed, origin, waiting, absent)
    if (awaited := barrier.threads or batch.launch.threads) != batch.shape[1]:
        deed = f"waits at a barrier for {awaited} threads, which {batch.shape[1]} reach"
        raise batch.fault("divergent barrier", deed, origin, batch.threads.start)
    frame.ledger.barrier(blocks)
    batch.barriers_passed += 1
    if frame.in_background:
        frame.background.timeline.synchronise(batch.threads, origin)


def _check_range(var: Var, value: Value, frame: Frame, mask: Mask, origin: Origin) -> None:
    lowest, highest = (value, value) if isinstance(value, int) else (value.min(), value.max())
    if lowest >= var.lo and highest <= var.hi:
        return
    if (lane := frame.batch.first((value < var.lo) | (value > var.hi), mask)) is not None:
        deed = f"finds {var} = {frame.batch.at(value, lane)}, outside its range {var.lo}..{var.hi}"
        raise frame.batch.fault("out of range", deed, origin, lane)


def _let(let: Let, translator: Translator) -> Step:
    name = let.name
    compute = translator.index(let.value) if isinstance(name, Var) else translator.value(let.value)
    compute = noted(name, compute)
    ranged = name if isinstance(name, Var) and not _involves_data(let, translator.scope) else None

    def step(frame: Frame, mask: Mask) -> None:
        value = frame.values[name] = compute(frame, mask)
        if ranged is not None:
            _check_range(ranged, value, frame, mask, let.origin)

    return step


def _copy(copy: Copy, translator: Translator) -> Step:
    source_offset = noted(copy.source, translator.index(copy.source_offset))
    target_offset = translator.index(copy.target_offset)
    when, origin = translator.value(copy.when), copy.origin
    zero = dtypes.to_numpy(copy.target.dtype).type(0)

    def fetch(frame: Frame, mask: Mask) -> Sequence[Value]:
        reading, zeroing = split(mask, when(frame, mask))
        if reading is False:
            return [zero] * copy.count
        source, offset = frame.memory[copy.source], source_offset(frame, reading)
        source.check_alignment("reads", offset, copy.count, reading, origin)
        values = source.read_run(offset, copy.count, reading, origin)
        return values if zeroing is False else [np.where(reading, value, zero) for value in values]

    def step(frame: Frame, mask: Mask) -> None:
        target, offset = frame.memory[copy.target], target_offset(frame, mask)
        target.check_alignment("writes", offset, copy.count, mask, origin)
        if copy.asynchronous and isinstance(target, SharedMemory):
            target.write_run(offset, fetch(frame, mask), mask, origin, asynchronous=True)
        else:
            target.write_run(offset, fetch(frame, mask), mask, origin)

    return step


def _loop(loop: For, translator: Translator) -> Routine:
    var, scope = loop.var, translator.scope
    body = translate(loop.body, replace(scope, names=(*scope.names, var)))
    start = translator.index(index(0) if loop.start is None else loop.start)
    stop = translator.index(index(var.extent) if loop.stop is None else loop.stop)

    def routine(frame: Frame, mask: Mask) -> Iterator[Stall]:
        counter, end = start(frame, mask), stop(frame, mask)
        while (mask := split(mask, counter < end)[0]) is not False:  # lanes leave as their trips end
            _check_range(var, counter, frame, mask, loop.origin)
            frame.values[var] = counter
            yield from body(frame, mask)
            counter = counter + loop.step

    return routine


def _branch(branch: If, translator: Translator) -> Routine:
    condition = noted(If, translator.value(branch.condition))
    body, otherwise = translate(branch.body, translator.scope), translate(branch.otherwise, translator.scope)

    def routine(frame: Frame, mask: Mask) -> Iterator[Stall]:
        taken, declined = split(mask, condition(frame, mask))
        if taken is not False:
            yield from body(frame, taken)
        if declined is not False:
            yield from otherwise(frame, declined)

    return routine


def _roles(statement: Roles, translator: Translator) -> Step:
    bodies = [translate(role.body, translator.scope) for role in statement.roles]
    ends = list(itertools.accumulate((role.threads for role in statement.roles), initial=0))

    def step(frame: Frame, mask: Mask) -> None:
        roles = (frame.role(slice(*threads)) for threads in itertools.pairwise(ends))
        take_turns([body(role, None) for body, role in zip(bodies, roles, strict=True)], frame)

    return step


def take_turns(running: list[Iterator[Stall]], frame: Frame) -> None:
    """Runs each until it must wait, round and round. A round in which nothing happens is a deadlock."""
    history = frame.background.timeline.origins if frame.in_background else []
    while running:
        events = len(history)
        stalls = {each: stall for each in running if (stall := next(each, None))}
        if stalls and len(history) == events:
            raise deadlock(*stalls.values())
        running = list(stalls)
