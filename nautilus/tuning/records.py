"""What is kept of a run. These are plain data: they outlive the space and the compiler that made them."""

from __future__ import annotations

import hashlib
import json
import math
import re
import sys
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Annotated, Any, Literal

from msgspec import Meta

from nautilus.errors import ArgumentError
from nautilus.search import create_search

Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]  # Python reads NaN in JSON
Fact = str | int | Finite | tuple[int, ...]
Choice = int | str | bool
Knobs = dict[str, Choice]
Trace = list[dict[str, Any]]  # as `Schedule.to_json` gives it
RunStatus = Literal["queued", "running", "finished", "stopped", "interrupted", "failed"]
TrialStatus = Literal[
    "ok", "refused", "not compiled", "does not fit", "spills", "wrong", "crashed", "overran"
]
TrialSource = Literal["search", "warm start", "hand-written"]

_NUMBER = re.compile(r"(?<![\w.])\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?")
_DECLARED_TYPE = re.compile(r": (.*)")
_LARGEST = 2**63 - 1  # that SQLite holds


@dataclass(frozen=True)
class Problem:
    """What a run tunes."""

    title: str
    text: str  # as the user wrote it
    sizes: dict[str, int | float]
    notation: str  # the same in canonical form, with the sizes filled in
    target: str
    target_facts: dict[str, Fact] = field(default_factory=dict)  # only of a GPU that has no named target
    tf32: bool = False
    strict: bool = False
    disable: tuple[str, ...] = ()
    store: tuple[str, ...] = ()
    max_workspace: int | None = None
    fuse: tuple[str, ...] = ()
    atomics: bool = False

    @property
    def key(self) -> str:
        """Equal where a schedule tuned for one serves the other."""
        return self._digest(self.notation)

    @property
    def family(self) -> str:
        """Equal where only sizes and constants differ."""
        return self._digest(without_numbers(self.notation))

    @property
    def outline(self) -> str:
        """Equal where only names and the order of arguments differ, and seldom otherwise."""
        return self._digest(" ".join(sorted(_DECLARED_TYPE.findall(self.notation))))

    def distance(self, relative: Problem) -> float:
        """How many doublings lie between the numbers of two problems of one family."""
        ours, theirs = (re.findall(r"\b\d+\b", problem.notation) for problem in (self, relative))
        pairs = zip(ours, theirs, strict=False)
        return sum(abs(math.log2(int(left) + 1) - math.log2(int(right) + 1)) for left, right in pairs)

    def _digest(self, notation: str) -> str:
        parts = [notation, self.target, self.tf32, self.strict, sorted(set(self.disable))]
        if self.store or self.fuse or self.max_workspace is not None:  # so that other keys stay as stored
            parts += [self.store, self.fuse, self.max_workspace]
        parts += ["atomics"] * self.atomics
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@dataclass(frozen=True)
class Plan:
    """How a run searches. It ends at whichever of its two budgets is spent first."""

    trials: int = 256
    time_limit: float | None = None  # seconds, without those spent in the queue
    seed: int = 0
    strategy: str = "bayesian"
    hand_written: Trace | None = None  # a schedule that is to be the first trial

    def __post_init__(self) -> None:
        if not isinstance(self.trials, int | Integral) or not 1 <= self.trials <= _LARGEST:
            raise ArgumentError(
                f"The number of trials is {self.trials!r}.", "Give a whole number of at least 1."
            )
        limit = self.time_limit
        if limit is not None and not (isinstance(limit, int | float | Real) and limit > 0):
            raise ArgumentError(f"The time limit is {limit!r}.", "Give a number of seconds above 0.")
        create_search(self.strategy, self.seed)
        # NumPy's numbers and infinity have no place in JSON.
        object.__setattr__(self, "trials", int(self.trials))
        object.__setattr__(self, "seed", int(self.seed))
        object.__setattr__(self, "time_limit", None if limit is None or math.isinf(limit) else float(limit))


@dataclass(frozen=True)
class LaunchUse:
    """What one launch of a candidate takes from the GPU."""

    threads: int
    grid: tuple[int, ...]
    shared_bytes: int
    registers: int
    spilled_bytes: int
    occupancy: Finite  # from 0 to 1
    estimated_us: Finite = 0  # of all its calls; 0 where a run did not record it


@dataclass(frozen=True)
class Trial:
    """One candidate, and what came of it. Its schedule is read apart, with `Store.trace`."""

    number: int  # from 1, in the order of finishing
    knobs: Knobs
    status: TrialStatus
    reason: str = ""
    time_us: Finite | None = None  # measured or estimated, as its run says; None unless the status is "ok"
    spread_us: Finite | None = None  # between repeats; None where it was timed once or not at all
    predicted_us: Finite | None = None  # by the cost model
    launches: tuple[LaunchUse, ...] = ()
    registers_estimated: bool = False  # there was no CUDA compiler to ask
    source: TrialSource = "search"
    digest: str = ""  # of the generated code, without its comments
    seconds: Finite = 0.0  # into the run


@dataclass(frozen=True)
class Finalist:
    """A trial as it was timed again, in alternation with the other finalists."""

    number: int
    time_us: Finite
    spread_us: Finite


@dataclass(frozen=True)
class Run:
    id: int
    problem: Problem
    plan: Plan
    gpu: str | None  # the model on which it is timed; None where times are estimated
    status: RunStatus = "queued"
    message: str = ""  # why it ended, where its budget was not the reason
    created: Finite = 0.0  # seconds since 1970
    seconds: Finite = 0.0  # spent so far
    trials: int = 0
    best_trial: int | None = None  # the fastest finalist, else the fastest trial
    best_us: Finite | None = None
    finalists: tuple[Finalist, ...] = ()  # the fastest first
    refusals: dict[str, int] = field(default_factory=dict)  # candidates that never became trials, by reason
    loaded: bool = False  # it came from a run file

    @property
    def timing(self) -> Literal["measured", "estimated"]:
        return "estimated" if self.gpu is None else "measured"

    @property
    def timing_kind(self) -> Literal["measured", "recorded", "estimated"]:
        """Like `timing`, but what was measured elsewhere is recorded."""
        return "recorded" if self.loaded and self.gpu is not None else self.timing

    @property
    def timing_label(self) -> str:
        """What its times are, to stand beside any of them."""
        place = f"for {self.problem.target}" if self.gpu is None else f"on {self.gpu}"
        return f"{self.timing_kind} {place}"

    @property
    def summary(self) -> str:
        trials = f"{self.trials} trial{'s' * (self.trials != 1)}"
        best = "" if self.best_us is None else f"The best takes {self.best_us:,.1f} µs, {self.timing_label}."
        state = f"Run {self.id}: {self.status}, {trials} in {self.seconds:.1f} s."
        return " ".join(filter(None, [state, self.message, best]))

    @property
    def active(self) -> bool:
        return self.status in ("queued", "running")

    @property
    def progress(self) -> float:
        """From 0 to 1, by the budget that is nearer to its end."""
        by_time = self.seconds / self.plan.time_limit if self.plan.time_limit else 0.0
        return 1.0 if self.status == "finished" else min(1.0, max(by_time, self.trials / self.plan.trials))


def without_numbers(text: str) -> str:
    """Makes reasons that differ only in their figures count as one, and programs likewise."""
    return _NUMBER.sub("#", text)
