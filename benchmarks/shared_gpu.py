"""Lets several tuning runs share a GPU. They mostly compile, so they take turns on it by the trial."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock

from nautilus import reference, tuning
from nautilus.errors import DeviceError
from nautilus.processes.lock import Lock
from nautilus.runtime import Timing
from nautilus.tuning.compile_worker import Binary
from nautilus.tuning.measure_worker import MeasureWorker
from nautilus.tuning.trial_pipeline import Limits

CORES_A_RUN = 4
LIMITS = Limits(measuring=120)  # it includes the wait for a turn


def turn_on_gpu(lock: Path) -> FileLock:
    return FileLock(lock, poll_interval=0.003)


class TurnTaker(MeasureWorker):
    def __init__(self, lock: Path, problem: tuning.Problem) -> None:
        super().__init__(problem)
        self.turn = turn_on_gpu(lock)

    def check(self, binary: Binary, answers: Sequence[reference.Answers]) -> None:
        with self.turn:
            super().check(binary, answers)

    def measure(self, binary: Binary, answers: reference.Answers, slow_us: float) -> Timing:
        with self.turn:
            return super().measure(binary, answers, slow_us)

    def compare(self, binaries: list[Binary]) -> list[Timing]:
        with self.turn:
            return super().compare(binaries)


@dataclass(frozen=True, kw_only=True)
class Unqueued(tuning.LocalBackend):
    """Its run does not wait for the others to end."""

    home: Path

    def gpu_turn(self) -> Lock:
        return Lock(self.home / "turn.lock")


def tune(problem: tuning.Problem, trials: int, lock: Path) -> bytes:
    """The run file of a search from an empty store."""
    with tempfile.TemporaryDirectory() as home:
        store = tuning.Store(home)
        backend = Unqueued(CORES_A_RUN, create_measure_worker=partial(TurnTaker, lock), home=Path(home))
        run = tuning.create(store, problem, tuning.Plan(trials), backend)
        run = tuning.execute(store, run.id, backend, limits=LIMITS)
        if run.status != "finished":
            raise DeviceError(f"Tuning failed: {run.summary}")
        return tuning.dump_run(store, run.id)
