"""Bayesian optimization: measure next what the model thinks could well be the fastest."""

from __future__ import annotations

import math
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from nautilus.search.encoding import Floats, Positions, squared_distances
from nautilus.search.pool import Search

if TYPE_CHECKING:
    from nautilus.search.model import Model, Scales

_RANDOM_STARTS = 12
_GUIDED_STARTS = 6  # fewer are needed where there are priors
_REFIT_GROWTH = 1.15  # the scales are fitted again when the observations have grown by this factor
_SHORTLIST_PART = 700
_BATCH_CHOICES = 16  # candidates weighed for each place in a batch


class BayesianSearch(Search):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._scales: Scales | None = None
        self._refit_at = 0.0
        self._promise: Floats = np.empty(0)  # as last computed; infinite where it never was

    def prepare(self) -> None:
        import_module("nautilus.search.model")

    def _choose(self, untried: Positions, count: int) -> Iterable[int]:
        priors = np.array(self._priors)
        guided = not np.isnan(priors).all()
        successes = sum(map(math.isfinite, self._times.values()))
        if successes < 2 or len(self._times) < (_GUIDED_STARTS if guided else _RANDOM_STARTS):
            return self._starts(untried, priors, count)

        from nautilus.search.model import one_thread  # takes over a second, and the starts do without

        return one_thread(self._most_promising)(untried, priors, count)  # type: ignore[no-any-return]

    def _starts(self, untried: Positions, priors: Floats, count: int) -> list[int]:
        """The best guesses, blurred so that they are not all alike; at random where there are none."""
        guesses = np.nan_to_num(np.log(priors[untried]), nan=1e3)
        failures = sum(map(math.isinf, self._times.values()))
        blur = 0.05 * (1 + failures) * self._random.standard_normal(len(untried))
        if not self._times and not self._pending and not np.isnan(priors[untried]).all():
            blur[guesses.argmin()] = -np.inf  # a search of one trial tries the best guess itself
        return [int(position) for position in untried[np.argsort(guesses + blur)[:count]]]

    def _most_promising(self, untried: Positions, priors: Floats, count: int) -> list[int]:
        from nautilus.search.model import Model

        if len(self._times) >= self._refit_at:
            self._scales, self._refit_at = None, len(self._times) * _REFIT_GROWTH
        seen, times = np.array(list(self._times)), np.array(list(self._times.values()))
        model = Model(self._encoding.points, priors, seen, times, self._scales)
        self._scales = model.scales

        self._promise = np.append(self._promise, np.full(len(priors) - len(self._promise), np.inf))
        shortlist = self._shortlist(model, untried, seen[np.argsort(times, kind="stable")[:3]], count)
        self._promise[shortlist] = model.promise(shortlist)
        best = shortlist[np.argsort(-self._promise[shortlist], kind="stable")]
        choices = best[: max(count, min(count * _BATCH_CHOICES, 192))]
        return model.batch(choices, np.array(list(self._pending), dtype=np.intp), count)

    def _shortlist(self, model: Model, untried: Positions, leaders: Positions, count: int) -> Positions:
        """Keeps the cost of a round apart from the size of the pool: those near the leaders, those that
        were promising when last weighed or are new, and some at random."""
        part = max(_SHORTLIST_PART, count)
        if len(untried) <= 3 * part:
            return untried
        untried = self._random.permutation(untried)
        distances = squared_distances(model.points[untried], model.points[leaders]).min(axis=1)
        near = np.argsort(distances, kind="stable")[:part]
        promising = np.argsort(-self._promise[untried], kind="stable")[:part]
        return np.unique(np.concatenate([untried[near], untried[promising], untried[:part]]))
