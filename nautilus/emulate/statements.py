"""Turns Thread IR's statements into closures.

A step that may have to wait for other threads, or that holds further steps, is a generator. It yields what it
waits for, and `machine` resumes it once that has happened.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from nautilus.emulate.batch import Mask, split
from nautilus.emulate.expressions import Frame, Scope, Translator
from nautilus.emulate.memory import LocalMemory
from nautilus.emulate.semantics import Value
from nautilus.emulate.shared import SharedMemory
from nautilus.ir import dtypes
from nautilus.ir.expr import as_index
from nautilus.ir.index import Var, index
from nautilus.ir.origin import Origin
from nautilus.ir.thread import (
    Barrier,
    Block,
    Comment,
    Commit,
    Copy,
    Declare,
    For,
    If,
    Let,
    Statement,
    Store,
    Wait,
)


@dataclass(frozen=True)
class Arrival:
    """These lanes stand at a barrier."""

    barrier: Barrier
    mask: Mask


Step = Callable[[Frame, Mask], Iterator[Arrival] | None]
Routine = Callable[[Frame, Mask], Iterator[Arrival]]


def translate(block: Block, scope: Scope) -> Routine:
    steps: list[Step] = []
    for statement in block:
        if not isinstance(statement, Comment):
            steps.append(_step(statement, Translator(scope, statement.origin)))
        if isinstance(statement, Let) and isinstance(statement.name, Var):
            scope = _with_let(scope, statement.name, statement)

    def routine(frame: Frame, mask: Mask) -> Iterator[Arrival]:
        for step in steps:
            if (waits := step(frame, mask)) is not None:
                yield from waits

    return routine


def _involves_data(let: Let, scope: Scope) -> bool:
    return bool(as_index(let.value).children) or not let.value.vars.isdisjoint(scope.from_data)


def _with_let(scope: Scope, var: Var, let: Let) -> Scope:
    return Scope(
        scope.steady | {var} if scope.is_steady(let.value) else scope.steady,
        scope.from_data | {var} if _involves_data(let, scope) else scope.from_data,
    )


def _step(statement: Statement, translator: Translator) -> Step:
    match statement:
        case Declare(buffer):
            return lambda frame, mask: frame.memory.update({buffer: LocalMemory(buffer, frame.batch)})
        case Let():
            return _let(statement, translator)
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
            return lambda frame, mask: frame.ledger.wait(pending, mask)
        case Barrier():
            return lambda frame, mask: iter([Arrival(statement, mask)])
        case For():
            return _loop(statement, translator)
        case If():
            return _branch(statement, translator)
    raise AssertionError(f"the emulator does not know {type(statement).__name__}")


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
    ranged = name if isinstance(name, Var) and not _involves_data(let, translator.scope) else None

    def step(frame: Frame, mask: Mask) -> None:
        value = frame.values[name] = compute(frame, mask)
        if ranged is not None:
            _check_range(ranged, value, frame, mask, let.origin)

    return step


def _copy(copy: Copy, translator: Translator) -> Step:
    source_offset, target_offset = translator.index(copy.source_offset), translator.index(copy.target_offset)
    when, origin = translator.value(copy.when), copy.origin
    zero = dtypes.to_numpy(copy.target.dtype).type(0)

    def fetch(frame: Frame, mask: Mask) -> list[Value]:
        reading, zeroing = split(mask, when(frame, mask))
        if reading is False:
            return [zero] * copy.count
        source, offset = frame.memory[copy.source], source_offset(frame, reading)
        source.check_alignment("reads", offset, copy.count, reading, origin)
        values = [source.read(offset + position, reading, origin) for position in range(copy.count)]
        return values if zeroing is False else [np.where(reading, value, zero) for value in values]

    def step(frame: Frame, mask: Mask) -> None:
        target, offset = frame.memory[copy.target], target_offset(frame, mask)
        target.check_alignment("writes", offset, copy.count, mask, origin)
        for position, value in enumerate(fetch(frame, mask)):
            if copy.asynchronous and isinstance(target, SharedMemory):
                target.write(offset + position, value, mask, origin, asynchronous=True)
            else:
                target.write(offset + position, value, mask, origin)

    return step


def _loop(loop: For, translator: Translator) -> Routine:
    var, body = loop.var, translate(loop.body, translator.scope)
    start = translator.index(index(0) if loop.start is None else loop.start)
    stop = translator.index(index(var.extent) if loop.stop is None else loop.stop)

    def routine(frame: Frame, mask: Mask) -> Iterator[Arrival]:
        counter, end = start(frame, mask), stop(frame, mask)
        while (mask := split(mask, counter < end)[0]) is not False:  # lanes leave as their trips end
            _check_range(var, counter, frame, mask, loop.origin)
            frame.values[var] = counter
            yield from body(frame, mask)
            counter = counter + loop.step

    return routine


def _branch(branch: If, translator: Translator) -> Routine:
    condition = translator.value(branch.condition)
    body, otherwise = translate(branch.body, translator.scope), translate(branch.otherwise, translator.scope)

    def routine(frame: Frame, mask: Mask) -> Iterator[Arrival]:
        taken, declined = split(mask, condition(frame, mask))
        if taken is not False:
            yield from body(frame, taken)
        if declined is not False:
            yield from otherwise(frame, declined)

    return routine
