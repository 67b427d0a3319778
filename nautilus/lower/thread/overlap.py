"""Orders a pipelined loop's steps so that its wgmma products run behind its other work.

A product starts as soon as its operands are there, and is waited for only when a step needs its registers.
What still runs at the end of an iteration is waited for once the next has started its own first product.

Where that leaves most of the work with no product behind it, a long last product is put off by an iteration:

    S = Q @ K               start
    O += P @ V              start, with the P and V of the iteration before
    wait for S;  top = max(top, S);  E = exp(S - top)
    wait for O;  O *= repair;  P = E
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeGuard

from nautilus.ir import expr, tile
from nautilus.ir.tile import Allocate, AllReduce, Assign, Multiply, Pipeline, Step

# Terms of products for each score. With fewer, the products are too short to hide the work on it.
_TERMS_FOR_TURNS = 256  # of them all
_TERMS_FOR_LATE = 128  # of the last


@dataclass(frozen=True)
class Await:
    """These products end, while those that started later may run on."""

    ended: tuple[Multiply, ...]
    running: tuple[Multiply, ...]
    is_carried: bool = False  # those of the iteration before are among them


Event = Step | Await


@dataclass(frozen=True)
class Overlap:
    events: tuple[Event, ...]  # of one iteration
    carried: tuple[Multiply, ...] = ()  # still running at its end
    late: Multiply | None = None  # takes the operands of the iteration before


def is_product(step: Event) -> TypeGuard[Multiply]:
    return isinstance(step, Multiply) and step.in_background


def overlap(pipeline: Pipeline) -> Overlap:
    """For a body in which no thread waits for another."""
    steps = [step for step in pipeline.body if not isinstance(step, Allocate)]
    plain, first = _earliest(steps), next(filter(is_product, steps))
    if pipeline.copies_by_threads:  # the barrier at the top frees the stage before, so nothing may read it
        return _drained(plain)
    if plain.carried and (last := plain.carried[-1]).layout.slots > _TERMS_FOR_LATE * _sums(first):
        late = _put_off(pipeline, steps, last)
        if late and _hidden_work(late) - _hidden_work(plain) > sum(map(_work, steps)) / 2:
            return late
    return _carried(plain)


def work_in_turns(plan: Overlap) -> tuple[Step, ...]:
    """The steps between the products, if these are long enough to hide another warpgroup's."""
    first, *others = filter(is_product, plan.events)
    after = itertools.dropwhile(lambda x: not isinstance(x, Await), plan.events)
    steps = list(itertools.dropwhile(is_product, (x for x in after if not isinstance(x, Await))))
    between = tuple(itertools.takewhile(lambda x: not is_product(x), steps))
    ending = steps[len(between) :]
    is_chain = first.target.source in tile.sources(between) and ending and all(map(is_product, ending))
    terms = sum(product.layout.slots for product in (first, *others)) / _sums(first)
    return between if is_chain and terms >= _TERMS_FOR_TURNS else ()


def _sums(product: Multiply) -> int:
    """That a thread holds."""
    return math.prod(loop.extent for loop in product.layout.loops[1:])


def _earliest(steps: Sequence[Step]) -> Overlap:
    """Of the steps that may come next, takes one that waits for the fewest products, and a product first.

    Products with an operand in registers start together, once all such operands are written.
    """
    left, running, events = list(steps), list[Multiply](), list[Event]()
    operands = {x.a.source for x in steps if is_product(x) and not tile.is_shared(x.a)}
    writers = {step for step in steps if not operands.isdisjoint(touched(step)[1])}

    def awaited(step: Step) -> int:
        # ptxas takes all products one by one if an operand is written while another in registers is in use.
        held = (_awaits(step, x) or (step in writers and x.a.source in operands) for x in running)
        return max((count for count, is_held in enumerate(held, 1) if is_held), default=0)

    def urgency(step: Step) -> tuple[bool, int, bool]:
        others = (writer for writer in writers.intersection(left) if not _meet(writer, step))
        holds_up = is_product(step) and step.a.source in operands and any(others)
        return holds_up, awaited(step), not is_product(step)

    while left:
        ready = (x for at, x in enumerate(left) if not any(_meet(x, earlier) for earlier in left[:at]))
        step = min(ready, key=urgency)
        if count := awaited(step):
            events.append(Await(tuple(running[:count]), tuple(running[count:])))
            del running[:count]
        left.remove(step)
        events.append(step)
        running += [step] if is_product(step) else []
    return Overlap(tuple(events), tuple(running))


def _drained(plan: Overlap) -> Overlap:
    return Overlap((*plan.events, Await(plan.carried, ()))) if plan.carried else plan


def _carried(plan: Overlap) -> Overlap:
    """With a wait for the products of the iteration before, once this one's first has started."""
    steps = [x for x in plan.events if not isinstance(x, Await)]
    at = next(at for at, x in enumerate(plan.events, 1) if is_product(x))
    next_wait = next((at for at, x in enumerate(plan.events) if isinstance(x, Await)), None)
    # Across the back edge, ptxas trusts a wait for only some products if nothing else touches their sums.
    sums = {product.target.source for product in plan.carried}
    are_private = all(is_product(step) or sums.isdisjoint(touched(step)[0]) for step in steps)
    is_partial = next_wait is None or (are_private and any(map(is_product, plan.events[at:next_wait])))
    opening = steps[: at if is_partial else next_wait]
    if not plan.carried or any(_awaits(step, product) for step in opening for product in plan.carried):
        return _drained(plan)
    started, rest = tuple(filter(is_product, opening)), plan.events[len(opening) :]
    if is_partial:
        return Overlap((*opening, Await(plan.carried, started, is_carried=True), *rest), plan.carried)
    if not set(started).isdisjoint(plan.carried):
        return _drained(plan)
    later = (_without(x, started) if isinstance(x, Await) else x for x in rest)
    ending = Await(plan.carried + started, (), is_carried=True)
    return Overlap((*opening, ending, *filter(None, later)), plan.carried)


def _without(wait: Await, products: Sequence[Multiply]) -> Await | None:
    ended, running = (tuple(x for x in own if x not in products) for own in (wait.ended, wait.running))
    return Await(ended, running) if ended else None


def _put_off(pipeline: Pipeline, steps: Sequence[Step], last: Multiply) -> Overlap | None:
    """The iteration with `last` behind the products that need no other step."""
    others = [step for step in steps if step is not last]
    leading = [
        x for at, x in enumerate(others) if is_product(x) and not any(_meet(x, y) for y in others[:at])
    ]
    if not leading or any(_meet(last, x) for x in leading) or pipeline.var in last.value.vars:
        return None
    # A stage that both ends read is held for most of two iterations, and a third must be on its way.
    staged = {copy.target.source for copy in pipeline.copies}.intersection(tile.sources((last,)))
    if pipeline.stages < 3 and not staged.isdisjoint(tile.sources(tuple(others))):
        return None
    plan = _drained(_earliest([*leading, last, *(step for step in others if step not in leading)]))
    return Overlap(plan.events, late=last)


def _hidden_work(plan: Overlap) -> int:
    """That is done while a product of the same iteration runs."""
    total, is_running = 0, False
    for event in plan.events:
        if isinstance(event, Await):
            is_running = bool(event.running)
        else:
            is_running |= is_product(event)
            total += _work(event) * is_running
    return total


def _work(step: Step) -> int:
    """One thread's operations, roughly."""
    own = (x for x in tile.steps((step,)) if isinstance(x, Assign) and not is_product(x))
    return sum(x.layout.slots * max(expr.count_operations(x.value), 1) for x in own)


def _awaits(step: Step, product: Multiply) -> bool:
    """The hardware keeps products into the same sums in order."""
    return _meet(step, product) and not (is_product(step) and step.target is product.target)


def _meet(one: Step, other: Step) -> bool:
    """Whether either writes what the other touches."""
    (used, written), (their_used, their_written) = touched(one), touched(other)
    return not (written.isdisjoint(their_used) and their_written.isdisjoint(used))


@lru_cache(maxsize=64)
def touched(step: Step) -> tuple[frozenset[object], frozenset[object]]:
    """The tensors and tiles that it reads or writes, and those that it writes."""
    written: set[object] = set()
    for inner in tile.steps((step,), retries=True):
        if isinstance(inner, Assign):
            written.add(inner.target.source)
        elif isinstance(inner, AllReduce):
            written.update(x for x in vars(inner).values() if isinstance(x, tile.Tile))
    return frozenset((*tile.sources((step,)), *written)), frozenset(written)
