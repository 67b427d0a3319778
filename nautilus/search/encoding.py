"""Candidates as points of the unit cube, where distance means likeness.

A number gets one column, by its logarithm, since 16 is to 32 as 128 is to 256. Any other value gets a column
of its own that is 1 where the knob has that value.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Positions = NDArray[np.intp]
Column = tuple[str, str | None]  # a knob, and the value that the column stands for unless it is a number

# Two different choices then lie as far apart as the ends of a numeric range.
_CHOICE_WEIGHT = math.sqrt(0.5)


class Encoding:
    """A table that may grow by rows and by columns. Columns keep their order."""

    def __init__(self) -> None:
        self._positions: dict[Column, int] = {}
        self._raw: Floats = np.empty((0, 0))
        self._points: Floats | None = None

    def extend(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if not rows:
            return
        cells = [
            (row, *self._cell(name, value))
            for row, values in enumerate(rows, start=len(self._raw))
            for name, value in values.items()
        ]
        grown = np.full((len(self._raw) + len(rows), len(self._positions)), np.nan)
        grown[: len(self._raw), : self._raw.shape[1]] = self._raw
        for row, column, number in cells:
            grown[row, column] = number
        self._raw, self._points = grown, None

    @property
    def points(self) -> Floats:
        if self._points is None:
            self._points = np.zeros((len(self._raw), max(1, len(self._positions))))
            for (_, choice), position in self._positions.items():
                values = self._raw[:, position]
                if choice is None:
                    self._points[:, position] = _spread_over_unit(values)
                else:
                    self._points[:, position] = np.nan_to_num(values) * _CHOICE_WEIGHT
        return self._points

    def _cell(self, name: str, value: Any) -> tuple[int, float]:
        number = _as_number(value)
        column = (name, repr(value) if number is None else None)
        return self._positions.setdefault(column, len(self._positions)), 1.0 if number is None else number


def _as_number(value: Any) -> float | None:
    """Text counts too, since a table read from a file holds its numbers as text."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        return number if math.isfinite(number) else None
    return None


def _spread_over_unit(values: Floats) -> Floats:
    """A candidate that lacks the knob lies in the middle."""
    lowest = np.nanmin(values)
    if lowest >= 0:
        values = np.log(values) if lowest > 0 else np.log1p(values)
    lowest, highest = np.nanmin(values), np.nanmax(values)
    return np.asarray(np.nan_to_num((values - lowest) / (highest - lowest or 1.0), nan=0.5))


def squared_distances(left: Floats, right: Floats) -> Floats:
    squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
    return np.asarray(np.maximum(squares, 0))
