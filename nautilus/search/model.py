"""A Gaussian process over the speeds seen so far.

A speed is the best time divided by a candidate's, and the process models a power of it, the merit. Slow
candidates then lie close together near 0, where failures join them, and the fit is spent on telling the fast
ones apart. The power rises as the search closes in and the differences shrink.

The process and its acquisition function are bayesian-optimization's. Its own fit of one length scale takes
seconds, so a scale for each column is fitted here, and the process sees points already divided by them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from bayes_opt import BayesianOptimization
from bayes_opt.acquisition import UpperConfidenceBound
from bayes_opt.parameter import FloatParameter
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from sklearn.gaussian_process.kernels import Matern
from threadpoolctl import ThreadpoolController

from nautilus.search.encoding import Floats, Positions, squared_distances

_MOST_OBSERVATIONS = 256  # a fit costs their cube
_MEDIAN_MERIT, _HIGHEST_POWER = 0.15, 6.0
_OPTIMISM = 2.0  # standard deviations added to the mean
_SCALE_SPREAD, _NOISE_SPREAD = 0.8, 1.5  # of the normal priors on their logarithms
_TYPICAL_NOISE = 0.01

# On matrices this small, BLAS threads only wait for each other, and take cores from the compilers.
_threads = ThreadpoolController()
one_thread = _threads.wrap(limits=1)


@dataclass(frozen=True)
class Scales:
    lengths: Floats  # how far one must go along each column before speeds stop being alike
    noise: float  # the share of the variance that no neighbour explains


class _Row(FloatParameter):
    """A whole point as one parameter, which spares the package a dict entry for every column."""

    def __init__(self, width: int) -> None:
        super().__init__("row", (-math.inf, math.inf))
        self._width = width

    @property
    def dim(self) -> int:
        return self._width


class Model:
    """Fitted to `times` at the rows `seen` of `points`. At least one time is finite."""

    def __init__(
        self, points: Floats, priors: Floats, seen: Positions, times: Floats, scales: Scales | None = None
    ) -> None:
        kept = _most_telling(times)
        seen, speeds = seen[kept], _speeds(times[kept])
        self._power = _power(speeds)
        merits, guesses = speeds**self._power, _guessed_speeds(priors) ** self._power
        if guesses.any():
            points = np.column_stack([guesses, points])
        self._trend = guesses * _trust(guesses[seen], merits)
        residuals = merits - self._trend[seen]
        if scales is None or len(scales.lengths) != points.shape[1]:
            scales = _fit_scales(points[seen], residuals)
        self.scales = scales
        self.points = points / scales.lengths
        self._noise = scales.noise * float(residuals.var()) + 1e-12

        self._optimizer = BayesianOptimization(
            f=None,
            pbounds={"row": _Row(points.shape[1])},  # type: ignore[dict-item]
            acquisition_function=UpperConfidenceBound(kappa=_OPTIMISM),
            verbose=0,
        )
        self._optimizer.set_gp_params(kernel=Matern(nu=2.5), alpha=scales.noise, optimizer=None)
        for number, (row, residual) in enumerate(zip(self.points[seen], residuals, strict=True)):
            # The package refuses a point twice, and two candidates may be encoded alike.
            self._optimizer.space.register(row + number * 1e-9, residual)
        self._fitted = False

    def speeds(self, rows: Positions) -> Floats:
        """Three rows: the expected speeds, and those one standard deviation above and below."""
        mean, deviation = self._merit(rows)
        return np.asarray(np.maximum([mean, mean + deviation, mean - deviation], 0) ** (1 / self._power))

    def promise(self, rows: Positions) -> Floats:
        return self._acquisition(*self._merit(rows))

    def batch(self, rows: Positions, pending: Positions, count: int) -> list[int]:
        """The most promising of `rows`, one after another. Each pending or chosen point counts as seen
        at its mean, which takes the uncertainty from its neighbours and so spreads the batch out."""
        rows = np.concatenate([pending, rows])
        mean, covariance = self._predict(rows, return_cov=True)
        mean = mean + self._trend[rows]
        taken: list[int] = []
        for turn in range(len(pending) + count):
            promise = self._acquisition(mean, np.sqrt(np.maximum(covariance.diagonal(), 0)))
            promise[taken] = -np.inf
            pick = turn if turn < len(pending) else int(promise.argmax())
            column = covariance[:, pick]
            covariance = covariance - np.outer(column, column / (max(column[pick], 0) + self._noise))
            taken.append(pick)
        return [int(rows[pick]) for pick in taken[len(pending) :]]

    def _merit(self, rows: Positions) -> tuple[Floats, Floats]:
        mean, deviation = self._predict(rows, return_std=True)
        return mean + self._trend[rows], deviation

    def _predict(self, rows: Positions, **wanted: bool) -> Any:
        points = [{"row": row} for row in self.points[rows]]
        fit, self._fitted = not self._fitted, True
        return self._optimizer.predict(points, fit_gp=fit, **wanted)

    def _acquisition(self, mean: Floats, deviation: Floats) -> Floats:
        return np.asarray(self._optimizer.acquisition_function.base_acq(mean, deviation), dtype=np.float64)


def _speeds(times: Floats) -> Floats:
    best = times.min()
    if best <= 0:  # not times at all, but they can be minimized all the same
        excess = times - best
        times = excess + (np.median(excess[np.isfinite(excess)]) or 1.0)
    speeds = times.min() / times
    # A failure at 0 would be a cliff so deep that everything else looks flat beside it.
    return np.asarray(np.maximum(speeds, 0.8 * speeds[speeds > 0].min()))


def _power(speeds: Floats) -> float:
    median = min(float(np.median(speeds)), 0.999)
    return float(np.clip(math.log(_MEDIAN_MERIT) / math.log(median), 1, _HIGHEST_POWER))


def _most_telling(times: Floats) -> Positions:
    """The fastest, and an even share of the rest, so that bad regions are not forgotten."""
    order = np.argsort(times, kind="stable")
    if len(order) <= _MOST_OBSERVATIONS:
        return order
    half = _MOST_OBSERVATIONS // 2
    return np.concatenate([order[:half], order[np.linspace(half, len(order) - 1, half).astype(int)]])


def _guessed_speeds(priors: Floats) -> Floats:
    if np.isnan(priors).all():
        return np.zeros(len(priors))
    guesses = np.nanmin(priors) / priors
    return np.asarray(np.nan_to_num(guesses, nan=float(np.nanmedian(guesses))))


def _trust(guesses: Floats, merits: Floats) -> float:
    """The slope of merit over guess: 1 before there is evidence, and 0 for guesses that mislead."""
    stiffness = 0.05
    guesses, merits = guesses - guesses.mean(), merits - merits.mean()
    return max(0.0, float((guesses @ merits + stiffness) / (guesses @ guesses + stiffness)))


def _fit_scales(points: Floats, values: Floats) -> Scales:
    """The most probable scales of a Matérn 5/2 kernel, given the values and a log-normal prior."""
    count, width = points.shape
    values = (values - values.mean()) / (values.std() or 1.0)
    typical = np.append(np.full(width, math.log(0.6 * math.sqrt(width))), math.log(_TYPICAL_NOISE))
    spread = np.append(np.full(width, _SCALE_SPREAD), _NOISE_SPREAD)
    identity = np.eye(count)

    def surprise(logarithms: Floats) -> tuple[float, Floats]:
        scaled, noise = points / np.exp(logarithms[:-1]), math.exp(logarithms[-1])
        distance = np.sqrt(5 * squared_distances(scaled, scaled))
        decay = np.exp(-distance)
        factor = cho_factor((1 + distance + distance**2 / 3) * decay + noise * identity, check_finite=False)
        inverse = cho_solve(factor, identity, check_finite=False)
        weights = inverse @ values
        by_entry = (inverse - np.outer(weights, weights)) / 2  # the derivative by each entry of the kernel
        by_pair = by_entry * (5 / 3) * (1 + distance) * decay
        by_length = 2 * (by_pair.sum(axis=1) @ scaled**2 - (scaled * (by_pair @ scaled)).sum(axis=0))
        offset = (logarithms - typical) / spread
        value = values @ weights / 2 + np.log(factor[0].diagonal()).sum() + offset @ offset / 2
        return float(value), np.append(by_length, noise * by_entry.trace()) + offset / spread

    bounds = [(-2.5, 5.0)] * width + [(math.log(1e-4), 0.0)]
    found = minimize(surprise, typical, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 25}).x
    return Scales(np.exp(found[:-1]), math.exp(found[-1]))
