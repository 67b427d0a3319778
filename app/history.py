"""A tuning run with its trials, whether it lies in the store or shipped with the app."""

from __future__ import annotations

import threading
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from app import cublas, recordings
from app.work import Design, Work, by_knobs_or_steps, design_of, work_of
from nautilus import analysis, frontends, tuning
from nautilus.auto.rules.either import PIECES
from nautilus.errors import ArgumentError
from nautilus.target import Target
from nautilus.tuning import LaunchUse, Problem, Run, Store, Trial
from nautilus.tuning.records import Trace

Floats = NDArray[np.float64]

_READING = threading.Lock()


@dataclass(frozen=True)
class Speed:
    """How a problem's times read as speeds: in operations if arithmetic is its limit, else in bytes."""

    unit: str
    work: float  # the speed of a kernel that takes a microsecond
    peak: float


@dataclass(frozen=True)
class Columns:
    """One entry a trial, with NaN where it has none. Resources are those of its main launch."""

    number: Floats
    time_us: Floats
    predicted_us: Floats
    threads: Floats
    registers: Floats
    shared_bytes: Floats
    spilled_bytes: Floats
    occupancy: Floats


@dataclass(frozen=True, eq=False)
class History:
    name: str  # in an address: a stored run's id, or a recorded run's name
    run: Run
    trials: list[Trial]
    columns: Columns
    recorded: recordings.RecordedRun | None = None

    @property
    def target(self) -> Target:
        return tuning.target_of(self.run.problem)

    @property
    def workload(self) -> analysis.Workload:
        return _workload(self.run.problem.notation)

    @cached_property
    def has_pieces(self) -> bool:
        if any(step["primitive"] == "cache_pieces" for step in self.run.plan.hand_written or ()):
            return True
        return any(value and is_pieces_knob(name) for x in self.trials for name, value in x.knobs.items())

    @property
    def roofline(self) -> analysis.Roofline:
        return self.workload.roofline(self.target, self.run.problem.tf32, pieces=self.has_pieces)

    @property
    def speed(self) -> Speed:
        roofline = self.roofline
        if roofline.limiter == "arithmetic":
            return Speed("TFLOP/s", self.workload.flops / 1e6, roofline.peak_flops / 1e12)
        return Speed("GB/s", self.workload.least_bytes / 1e3, roofline.peak_bytes / 1e9)

    @property
    def title(self) -> str:
        return "Recorded run" if self.recorded else f"Run {self.run.id}"

    @cached_property
    def speeds(self) -> Floats:
        return self.speed.work / self.columns.time_us

    @property
    def improvements(self) -> NDArray[np.intp]:
        """The positions of the trials that were the fastest when they ended."""
        best = np.maximum.accumulate(np.nan_to_num(self.speeds))
        return np.flatnonzero(np.diff(best, prepend=0) > 0)

    @property
    def library_us(self) -> float | None:
        """What cuBLAS takes on the run's GPU, where that is known."""
        if self.recorded:
            return self.recorded.library_us
        timing = cublas.timing(self.run)
        return timing.result() if timing and timing.done() and not timing.exception() else None

    def settled(self) -> History:
        """Without a long live run's last few trials, so that its plots need not be drawn at every poll."""
        count = len(self.trials)
        if self.run.active:
            count = max(count - count % 2 ** max(count.bit_length() - 6, 0), self.run.best_trial or 0)
        columns = Columns(*(column[:count] for column in vars(self.columns).values()))
        return replace(self, trials=self.trials[:count], columns=columns)

    def trial(self, number: int) -> Trial:
        if not 1 <= number <= len(self.trials):
            raise ArgumentError(f"{self.title} has no trial {number}.")
        return self.trials[number - 1]

    def time_of(self, number: int) -> float | None:
        """A finalist's second timing is the better one."""
        again = (finalist.time_us for finalist in self.run.finalists if finalist.number == number)
        return next(again, self.trial(number).time_us)

    def trace(self, number: int) -> Trace:
        self.trial(number)
        return self.recorded.traces[number - 1] if self.recorded else Store().trace(self.run.id, number)

    def work(self, number: int) -> Work:
        problem, knobs = self.run.problem, tuple(self.trial(number).knobs.items())
        steps = tuning.replay(problem, self.trace(number)).to_python()
        origin = f"{'recorded ' * bool(self.recorded)}run {self.name}, trial {number}"
        return by_knobs_or_steps(replace(work_of(problem), schedule=steps, knobs=knobs, origin=origin))

    def design(self, number: int) -> Design:
        return design_of(self.work(number))

    def is_timed_code(self, number: int, design: Design) -> bool:
        """False where the compiler has changed since, so that the trial's time is not this code's."""
        return design.digest == self.trial(number).digest

    def file(self) -> bytes:
        return self.recorded.content if self.recorded else tuning.dump_run(Store(), self.run.id)

    def csv(self) -> bytes:
        return tuning.trials_csv(self.run, self.trials).encode("utf-8-sig")  # the mark tells Excel


def load_history(name: str) -> History:
    """Cheap enough to poll: trials that have been read once are kept, for all visitors."""
    if recorded := recordings.runs().get(name):
        return History(name, recorded.run, recorded.trials, Columns(*_table(recorded.trials).T), recorded)
    if not (name.isascii() and name.isdigit() and len(name) < 19):
        raise ArgumentError(f"There is no run {name[:40]}.", "The Runs page lists them.")
    store = Store()
    run = store.run(int(name))
    with _READING:
        known = _known(str(store.path), run.id, run.created)
        if len(known.trials) < run.trials:
            new = store.trials(run.id, after=len(known.trials))
            known.trials, known.table = known.trials + new, np.vstack([known.table, _table(new)])
        return History(name, run, known.trials[: run.trials], Columns(*known.table[: run.trials].T))


def rivals_of(history: History) -> list[History]:
    """The latest run of each other strategy, on the same problem and GPU."""
    run, latest = history.run, {}
    for name, other in reversed(named_runs(run.problem).items()):
        if other.gpu == run.gpu and other.plan.strategy != run.plan.strategy and other.best_us is not None:
            latest[other.plan.strategy] = name
    return [load_history(name) for name in latest.values()]


def named_runs(problem: Problem | None = None) -> dict[str, Run]:
    """The stored runs, newest first, then the recorded ones. With `problem`, only its own."""
    runs = {str(run.id): run for run in Store().runs(like=problem)}
    runs |= {name: recorded.run for name, recorded in recordings.runs().items()}
    return {name: run for name, run in runs.items() if problem is None or run.problem.key == problem.key}


@lru_cache(maxsize=64)
def _workload(notation: str) -> analysis.Workload:
    return analysis.workload(frontends.parse(notation))


def is_pieces_knob(name: str) -> bool:
    return name.rpartition(".")[2] == PIECES


def main_launch(trial: Trial) -> LaunchUse | None:
    """The longest. Where that is not known, the one with most registers: to pad or combine takes few."""
    return max(trial.launches, key=lambda launch: (launch.estimated_us, launch.registers), default=None)


@dataclass
class _Known:
    trials: list[Trial]
    table: Floats


@lru_cache(maxsize=16)
def _known(store: str, run_id: int, created: float) -> _Known:
    return _Known([], _table([]))


def _table(trials: list[Trial]) -> Floats:
    def row(trial: Trial) -> list[float | None]:
        times: list[float | None] = [trial.number, trial.time_us or None, trial.predicted_us or None]
        if use := main_launch(trial):
            return [*times, use.threads, use.registers, use.shared_bytes, use.spilled_bytes, use.occupancy]
        return times + [None] * 5

    return np.array(list(map(row, trials)), dtype=np.float64).reshape(-1, 8)
