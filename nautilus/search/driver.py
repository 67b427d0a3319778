"""The strategies by name, and the plain loop that runs one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral

from nautilus.errors import ArgumentError
from nautilus.search.annealing import AnnealingSearch
from nautilus.search.bayesian import BayesianSearch
from nautilus.search.pool import Candidate, RandomSearch, Search

STRATEGIES: dict[str, type[Search]] = {
    "bayesian": BayesianSearch,
    "annealing": AnnealingSearch,
    "random": RandomSearch,
}


@dataclass(frozen=True)
class Result:
    best: Candidate | None  # None where every trial failed
    time: float | None
    history: list[tuple[Candidate, float | None]]  # in the order of measuring


def create_search(strategy: str, seed: int) -> Search:
    if strategy not in STRATEGIES:
        raise ArgumentError(f"There is no strategy {strategy!r}.", f"Choose from {', '.join(STRATEGIES)}.")
    if not isinstance(seed, Integral):
        raise ArgumentError(f"The seed is {seed!r}.", "Give a whole number.")
    return STRATEGIES[strategy](seed)


def minimize(
    measure: Callable[[Candidate], float | None],
    candidates: Iterable[Candidate],
    trials: int = 100,
    seed: int = 0,
    strategy: str = "bayesian",
) -> Result:
    """Calls `measure` on at most `trials` candidates, each once. It gives a time, or `None` for a failure."""
    candidates = list(candidates)
    if not candidates or not all(isinstance(candidate, Mapping) for candidate in candidates):
        raise ArgumentError("The candidates must be one or more dicts of knob values.")
    if not isinstance(trials, Integral) or trials < 1:
        raise ArgumentError(f"The number of trials is {trials!r}.", "Give a whole number of at least 1.")
    search = create_search(strategy, seed)
    search.add(candidates)
    history: list[tuple[Candidate, float | None]] = []
    # A round costs more as trials gather, and each teaches less, so the batches grow.
    while batch := search.ask(min(2 + len(history) // 64, 16, trials - len(history))):
        for candidate in batch:
            time = _as_time(measure(candidate))
            search.tell(candidate, time)
            history.append((candidate, time))
    successes = [(candidate, time) for candidate, time in history if time is not None]
    if not successes:
        return Result(None, None, history)
    return Result(*min(successes, key=lambda trial: trial[1]), history)


def _as_time(result: float | None) -> float | None:
    """NaN and infinity are failures too."""
    try:
        return float(result) if result is not None and math.isfinite(result) else None
    except TypeError:
        raise ArgumentError(
            f"measure returned {result!r:.60}.", "Return one time as a number, or None for a failure."
        ) from None
