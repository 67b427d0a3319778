"""Plays a block's hand-overs against a clock, to show who waits for whom.

The order is the program's. The durations are not the GPU's: each piece of work on a stage takes one unit,
other arithmetic half of one, a load as long as the caller says, and the rest no time.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from nautilus.analysis.pictures.handover import Deed, Event, Slot

TENSOR_CORES = "tensor cores"
_CALCULATION = 0.5

State = Literal["loading", "full", "read", "working", "waiting"]
Track = str | Slot  # a role's name, the tensor cores, or a stage


@dataclass(frozen=True)
class Span:
    state: State
    start: float
    end: float
    tile: int | None = None  # counted in the order in which its ring is filled
    cause: Event | None = None  # of a wait


@dataclass
class _Runner:
    name: str
    events: deque[Event]
    now: float = 0
    fetched_at: float = 0
    phases: dict[str, int] = field(default_factory=dict)  # the last that it saw, of each signal
    landing: float = 0  # of the copies that it has started
    filling: set[Slot] = field(default_factory=set)  # by those, since the last commit
    copies: list[float] = field(default_factory=list)  # when each committed group ends
    products: list[float] = field(default_factory=list)


def timeline(roles: Mapping[str, Sequence[Event]], latency: float) -> dict[Track, list[Span]]:
    play = _Play(latency)
    runners = [_Runner(name, deque(events)) for name, events in roles.items()]
    moved = True
    while moved:
        moved = False
        for runner in runners:
            while runner.events and play.step(runner, runner.events[0]):
                runner.events.popleft()
                moved = True
    return dict(play.spans)


class _Play:
    def __init__(self, latency: float) -> None:
        self.latency = latency
        self.spans: dict[Track, list[Span]] = defaultdict(list)
        self.completions: dict[str, list[float]] = defaultdict(list)  # of each signal's phases
        self.fills: dict[object, int] = defaultdict(int)  # by ring
        self.held: dict[Slot, int] = {}

    def step(self, runner: _Runner, event: Event) -> bool:
        """False if the runner must wait for something that another has yet to do."""
        match event.deed:
            case Deed.AWAIT_FULL | Deed.AWAIT_EMPTY:
                phase = runner.phases.get(event.signal, -2) + 1  # a fresh signal has completed phase -1
                phase += (phase - event.count) % 2
                if phase >= len(self.completions[event.signal]):
                    return False
                runner.phases[event.signal] = phase
                self.wait(runner, self.completions[event.signal][phase] if phase >= 0 else 0, event)
            case Deed.START_ENGINE:
                self.completions[event.signal].append(self.fill(event, runner.now))
            case Deed.RELEASE:
                self.completions[event.signal].append(runner.now)
                self.stay_full(event.slots[0], runner.now)
            case Deed.START_COPY if runner.filling.issuperset(event.slots):  # a further tile of the stage
                runner.landing = runner.now + self.latency
                for slot in event.slots:
                    self.spans[slot][-1] = replace(self.spans[slot][-1], end=runner.landing)
            case Deed.START_COPY:
                runner.landing = self.fill(event, runner.now)
                runner.filling.update(event.slots)
            case Deed.COMMIT_COPIES:
                runner.filling.clear()
                runner.copies.append(runner.landing)
            case Deed.AWAIT_COPIES | Deed.AWAIT_PRODUCTS:
                groups = runner.copies if event.deed is Deed.AWAIT_COPIES else runner.products
                self.wait(runner, max(groups[: max(len(groups) - event.count, 0)], default=0), event)
            case Deed.FETCH:
                runner.fetched_at = runner.now
            case Deed.PUT:
                self.wait(runner, self.fill(event, runner.fetched_at), event)
            case Deed.COMPUTE:
                runner.now = self.work(runner.name, event, runner.now)
            case Deed.CALCULATE:
                self.spans[runner.name].append(Span("working", runner.now, runner.now + _CALCULATION))
                runner.now += _CALCULATION
            case Deed.START_PRODUCT if not event.slots:  # an empty group
                runner.products.append(runner.now)
            case Deed.START_PRODUCT:
                runner.products.append(self.work(TENSOR_CORES, event, max([runner.now, *runner.products])))
        return True

    def wait(self, runner: _Runner, until: float, event: Event) -> None:
        if until > runner.now:
            self.spans[runner.name].append(Span("waiting", runner.now, until, cause=event))
            runner.now = until

    def fill(self, event: Event, start: float) -> float:
        for slot in event.slots:
            self.held[slot] = self.fills[slot.ring]
            self.fills[slot.ring] += 1
            self.spans[slot].append(Span("loading", start, start + self.latency, self.held[slot]))
        return start + self.latency

    def work(self, track: Track, event: Event, start: float) -> float:
        tiles = [self.held[slot] for slot in event.slots if slot in self.held]
        self.spans[track].append(Span("working", start, start + 1, max(tiles, default=None)))
        for slot in event.slots:
            self.stay_full(slot, start)
            self.spans[slot].append(Span("read", start, start + 1, self.held.get(slot)))
        return start + 1

    def stay_full(self, slot: Slot, until: float) -> None:
        spans = self.spans[slot]
        if spans and spans[-1].end < until:
            spans.append(Span("full", spans[-1].end, until, self.held[slot]))
