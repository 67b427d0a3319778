"""What earlier runs offer a new one, and whoever needs a schedule without tuning."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from nautilus.auto import Options
from nautilus.errors import LimitError, ScheduleError
from nautilus.ir.tensor import Program
from nautilus.lower import lower
from nautilus.schedule import Schedule
from nautilus.target import Target
from nautilus.tuning.problem import pose, replay
from nautilus.tuning.records import Knobs, Run
from nautilus.tuning.store import Store
from nautilus.tuning.workshop import code_digest

_RELATIVES, _HINTS_EACH = 3, 2


@dataclass(frozen=True)
class Stored:
    schedule: Schedule
    run: Run
    same_code: bool  # False where the compiler has changed since, so that the run's time is of other code


def best_stored(
    program: Program, target: Target, options: Options | None = None, store: Store | None = None
) -> Stored | None:
    """The best winner for this very program, target and options, on the program's own tensors.
    A measured one beats any estimated one."""
    store, problem = store or Store(), pose(program, target, options)
    runs = [run for run in store.runs(like=problem) if run.problem.key == problem.key]
    for run in sorted(runs, key=lambda run: (run.gpu is None, run.best_us or 0)):
        if run.best_trial is not None:
            with contextlib.suppress(ScheduleError, LimitError):  # it may come from another release
                schedule = replay(problem, store.trace(run.id, run.best_trial), program)
                digest = code_digest(lower(schedule, program.args, target).module, target)
                return Stored(schedule, run, digest == store.trial(run.id, run.best_trial).digest)
    return None


def hints_for(store: Store, run: Run) -> list[Knobs]:
    """The knobs that did best on the nearest other shapes.

    Runs of the same shape give none: tuning again with the same seed then repeats the search, and with
    another seed it is independent of the first.
    """
    nearest: dict[str, Run] = {}
    older = [
        other for other in store.runs(like=run.problem) if other.id < run.id and other.best_us is not None
    ]
    for other in sorted(
        older, key=lambda other: (other.gpu != run.gpu, run.problem.distance(other.problem), other.best_us)
    ):
        if other.problem.key != run.problem.key:
            nearest.setdefault(other.problem.key, other)
    trials = [
        trial for other in [*nearest.values()][:_RELATIVES] for trial in store.fastest(other.id, _HINTS_EACH)
    ]
    return [trial.knobs for trial in trials if trial.knobs]
