"""Simulated annealing: a walk between like candidates that accepts a slower one ever more rarely."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from nautilus.search.encoding import Positions
from nautilus.search.pool import Candidate, Search

_RANDOM_STARTS = 8
_REACH = 12  # a step goes to one of this many nearest untried candidates
_FIRST_TEMPERATURE = 0.15  # a candidate slower by this share is accepted with probability 1/e
_COOLING = 0.98


class AnnealingSearch(Search):
    _current: int | None = None

    def tell(self, candidate: Candidate, time: float | None) -> None:
        super().tell(candidate, time)
        position = self._retire(candidate)
        if self._accepts(self._times[position]):
            self._current = position

    def _accepts(self, time: float) -> bool:
        if self._current is None or math.isinf(time):
            return math.isfinite(time)
        current = self._times[self._current]
        temperature = _FIRST_TEMPERATURE * _COOLING ** len(self._times)
        return time - current <= abs(current) * temperature * self._random.exponential()

    def _choose(self, untried: Positions, count: int) -> Iterable[int]:
        if self._current is not None and len(self._times) >= _RANDOM_STARTS:
            points = self._encoding.points
            distances = np.abs(points[untried] - points[self._current]).sum(axis=1)
            ties = self._random.random(len(untried))
            untried = untried[np.lexsort((ties, distances))[: _REACH + count]]
        return map(int, self._random.choice(untried, count, replace=False))
