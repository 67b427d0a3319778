"""What the Bayesian optimizer makes of a list of trials, for people to look at."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nautilus.errors import ArgumentError
from nautilus.search.encoding import Encoding
from nautilus.search.pool import Candidate

if TYPE_CHECKING:
    from nautilus.search.model import Model, Scales

_SHUFFLED_TRIALS = 128


@dataclass(frozen=True)
class Prediction:
    """A time, and the times one standard deviation to either side."""

    time: float
    low: float
    high: float


class Belief:
    """From candidates and their times, with `None` for a failure. It sees the knobs alone."""

    def __init__(self, candidates: Sequence[Candidate], times: Sequence[float | None]) -> None:
        self._candidates = list(candidates)
        self._times = np.array([time if time and time > 0 else math.inf for time in times], dtype=np.float64)
        if np.isfinite(self._times).sum() < 2:
            raise ArgumentError("A belief needs at least two trials that have a time.")
        self._scales: Scales | None = None

    def predict(self, points: Sequence[Candidate]) -> list[Prediction]:
        from nautilus.search.model import one_thread

        if not points:
            return []
        first = len(self._candidates)
        model = one_thread(self._model)(points)
        speeds = one_thread(model.speeds)(np.arange(first, first + len(points)))
        best, worst = self._times.min(), self._times[np.isfinite(self._times)].max()
        # The model's speed can fall to zero. All that this says is "no better than anything seen".
        return [Prediction(*times) for times in (best / np.maximum(speeds, best / worst)).T.tolist()]

    def importance(self) -> dict[str, float]:
        """Each knob's share, largest first, of how far the predicted speed moves when one knob's values
        are shuffled among the trials."""
        random = np.random.default_rng(0)
        picks = random.permutation(len(self._candidates))[:_SHUFFLED_TRIALS]
        sample = [self._candidates[pick] for pick in picks]
        knobs = list(dict.fromkeys(knob for candidate in self._candidates for knob in candidate))
        shuffled = [
            {**point, knob: donor[knob]} if knob in point and knob in donor else point
            for knob in knobs
            for point, donor in zip(sample, [*sample[1:], sample[0]], strict=True)
        ]
        speeds = np.array([1 / prediction.time for prediction in self.predict([*sample, *shuffled])])
        before, *after = speeds.reshape(-1, len(sample))
        moves = {knob: float(((row - before) ** 2).mean()) for knob, row in zip(knobs, after, strict=True)}
        total = sum(moves.values()) or 1.0
        return {knob: moves[knob] / total for knob in sorted(knobs, key=lambda knob: -moves[knob])}

    def _model(self, points: Sequence[Candidate]) -> Model:
        from nautilus.search.model import Model

        encoding = Encoding()
        encoding.extend([*self._candidates, *points])
        no_priors = np.full(len(encoding.points), np.nan)
        model = Model(encoding.points, no_priors, np.arange(len(self._times)), self._times, self._scales)
        self._scales = model.scales
        return model
