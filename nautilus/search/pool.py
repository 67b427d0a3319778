"""What every strategy shares: the candidates, which of them are out, and what was heard of them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nautilus.search.encoding import Encoding, Positions

Candidate = Mapping[str, Any]


def key_of(candidate: Candidate) -> str:
    """The same for two candidates with the same knobs, in whatever order."""
    return repr(sorted(candidate.items()))


class Search(ABC):
    """Proposes each candidate of a pool at most once. The same seed and calls give the same proposals."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(abs(seed))
        self._candidates: list[Candidate] = []
        self._positions: dict[str, int] = {}
        self._encoding = Encoding()
        self._priors: list[float] = []  # NaN where there is none
        self._untried: list[bool] = []
        self._pending: dict[int, None] = {}
        self._times: dict[int, float] = {}  # infinite for a failure

    def __contains__(self, candidate: Candidate) -> bool:
        return key_of(candidate) in self._positions

    @property
    def untried(self) -> int:
        return sum(self._untried)

    def add(
        self,
        candidates: Iterable[Candidate],
        features: Iterable[Mapping[str, float]] | None = None,
        priors: Iterable[float | None] | None = None,
    ) -> None:
        """Grows the pool, at any time. `features` are numbers derived from the knobs; `priors` are guesses
        at the times. Candidates that it already holds are passed over."""
        each_features, each_prior = iter(features or ()), iter(priors or ())
        rows = []
        for candidate in candidates:
            derived, prior = next(each_features, {}), next(each_prior, None)
            if self._positions.setdefault(key_of(candidate), len(self._candidates)) == len(self._candidates):
                self._candidates.append(candidate)
                self._priors.append(prior if prior and 0 < prior < math.inf else math.nan)
                self._untried.append(True)
                rows.append({**{f"derived {name}": value for name, value in derived.items()}, **candidate})
        self._encoding.extend(rows)

    def ask(self, count: int = 1) -> list[Candidate]:
        """The candidates to measure next; fewer than `count` when the pool is spent."""
        untried = np.flatnonzero(self._untried)
        count = min(count, len(untried))
        chosen = [int(position) for position in self._choose(untried, count)] if count > 0 else []
        for position in chosen:
            self._untried[position] = False
            self._pending[position] = None
        return [self._candidates[position] for position in chosen]

    def tell(self, candidate: Candidate, time: float | None) -> None:
        """Reports a time, or `None` for a failure. The candidate need not have been asked for."""
        position = self._retire(candidate)
        self._times[position] = time if time is not None and math.isfinite(time) else math.inf

    def withdraw(self, candidate: Candidate) -> None:
        """Neither proposes the candidate nor waits for it. Its time may still be told later."""
        self._retire(candidate)

    def prepare(self) -> None:  # noqa: B027
        """Does now, while the caller has time to spare, the slow imports that a later `ask` would do."""

    def _retire(self, candidate: Candidate) -> int:
        self.add([candidate])
        position = self._positions[key_of(candidate)]
        self._untried[position] = False
        self._pending.pop(position, None)
        return position

    @abstractmethod
    def _choose(self, untried: Positions, count: int) -> Iterable[int]:
        """`count` different members of `untried`."""


class RandomSearch(Search):
    def _choose(self, untried: Positions, count: int) -> Iterable[int]:
        return map(int, self._random.choice(untried, count, replace=False))
