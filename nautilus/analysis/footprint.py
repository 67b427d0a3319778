"""How many different values an index takes while some of its variables run, without visiting them.

The terms of `i * 4096 + j` are digits. Taken from the smallest weight up, a digit that steps past all that
the lower ones cover multiplies the count, and one that does not (a stencil's `y + r`) only lengthens the run.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from nautilus.ir.index import Atom, Index, Quotient, Remainder, Var

Extents = Mapping[Var, int]  # of the variables that run; the others stand still


def distinct_values(offset: Index, running: Extents, shifts: Collection[int] = (0,), run: int = 1) -> float:
    """Of `offset + shift + element`, for each of `shifts` and `run` neighbouring elements."""
    return _cover(_digits(offset, running, shifts), run, 1)[0]


def footprint(offset: Index, running: Extents, shifts: Collection[int], run: int, granule: int) -> float:
    """The same, with memory fetched `granule` elements at a time."""
    count = _cover(_digits(offset, running, shifts), run, granule)[0]
    combinations = math.prod(running.get(var, 1) for var in offset.vars) * len(shifts)
    return min(count, combinations * max(run, granule))


def _digits(offset: Index, running: Extents, shifts: Collection[int]) -> list[tuple[int, float]]:
    """(stride, count), from the largest stride down. Shifts widen the digits nearest to them."""
    digits = []
    rests = [shift - min(shifts) for shift in shifts]
    for atom, weight in offset.terms:
        count, step = _values(atom, running)
        stride, added = abs(weight) * step, 0
        if any(rests) and count > 1:
            steps = [round(rest / stride) for rest in rests]
            if max(steps) - min(steps) <= count:
                rests = [rest - taken * stride for rest, taken in zip(rests, steps, strict=True)]
                added = max(steps) - min(steps)
        if count > 1:
            digits.append((stride, count + added))
    if len(left := sorted(set(rests))) > 1:
        digits.append((max((left[-1] - left[0]) // (len(left) - 1), 1), len(left)))
    return sorted(digits, reverse=True)


def _cover(digits: list[tuple[int, float]], run: int, granule: int) -> tuple[float, float]:
    """How many elements the digits reach, and the distance from the first to past the last."""
    count = span = float(run)
    dense = True
    for stride, steps in _runs(digits):
        if dense and stride > max(span, granule):
            count, dense = math.ceil(count / granule) * granule, False
        reach = span + stride * (steps - 1)
        count = reach if dense else min(count * steps, reach if stride >= span else count * reach / span)
        span = reach
    return (math.ceil(count / granule) * granule if dense else count), span


def _runs(digits: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """From the smallest stride up. A digit that steps along the one below it only makes that one longer."""
    runs: list[tuple[int, float]] = []
    for stride, steps in reversed(digits):
        if runs and stride % runs[-1][0] == 0 and stride <= runs[-1][0] * runs[-1][1]:
            below, length = runs.pop()
            stride, steps = below, length + (steps - 1) * (stride // below)
        runs.append((stride, steps))
    return runs


def _values(atom: Atom, running: Extents) -> tuple[float, int]:
    """How many values the atom takes, and the step between them."""
    if isinstance(atom, Var):
        return running.get(atom, 1), 1
    if not any(var in running for var in atom.vars):
        return 1, 1
    if isinstance(atom, Quotient | Remainder):
        digits = _digits(atom.operand, running, (0,))
        count, span = _cover(digits, 1, 1)
        if isinstance(atom, Quotient):
            return min(count, math.ceil(span / atom.divisor)), 1
        step = math.gcd(atom.divisor, *(stride for stride, _ in digits))
        return min(count, atom.divisor // step), step
    count = math.prod(running.get(var, 1) for var in atom.vars)
    reach = atom.hi - atom.lo + 1
    return min(count, reach), max(reach // count, 1)
