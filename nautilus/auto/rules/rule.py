"""A rule schedules one group of stages. It offers knobs, and turns their values into primitives."""

from __future__ import annotations

import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nautilus.auto.group import Group
from nautilus.schedule import Schedule

Choice = int | str | bool
Knobs = Mapping[str, Any]
_MOST_LISTED = 4000  # combinations; a larger space is only sampled
_MOST_DRAWS = 200_000


class Rule(ABC):
    def __init__(self, group: Group) -> None:
        self.group, self.target, self.options = group, group.target, group.options
        self.knobs: dict[str, tuple[Choice, ...]] = {}
        self._verdicts: dict[tuple[Choice, ...], bool] = {}

    @abstractmethod
    def accepts(self, knobs: Knobs) -> bool:
        """Whether the values fit together and fit the GPU, as far as arithmetic on them can tell."""

    @abstractmethod
    def features(self, knobs: Knobs) -> dict[str, float]:
        """Derived numbers for the optimizer. `guess`, in rough microseconds, says where to start looking."""

    @abstractmethod
    def apply(self, schedule: Schedule, knobs: Knobs) -> None: ...

    @property
    def floor_us(self) -> float:
        """No knobs are faster than this."""
        return 0

    def chosen(self, knobs: Knobs) -> Rule:
        """The rule that does the work at this point."""
        return self

    def sample(self, count: int, draws: random.Random) -> list[Knobs]:
        choices = self.knobs.values()
        candidates: Iterable[tuple[Choice, ...]]
        if math.prod(map(len, choices)) <= _MOST_LISTED:
            listed = list(itertools.product(*choices))
            candidates = draws.sample(listed, len(listed))
        else:
            candidates = (tuple(map(draws.choice, choices)) for _ in range(_MOST_DRAWS))
        found: dict[tuple[Choice, ...], Knobs] = {}
        for values in candidates:
            if self.accepts(knobs := dict(zip(self.knobs, values, strict=True))):
                found[values] = knobs
                if len(found) >= count:
                    break
        return list(found.values())

    def neighbours(self, knobs: Knobs) -> list[Knobs]:
        """One knob moved a notch; or where that alone is refused, another with it."""
        found: dict[tuple[Choice, ...], Knobs] = {}
        for name, moved in self._moves(knobs):
            mended = (near for other, near in self._moves(moved) if other != name and self._accepts(near))
            for near in [moved] if self._accepts(moved) else mended:
                found[tuple(near.values())] = near
        return list(found.values())

    def _accepts(self, knobs: Knobs) -> bool:
        """Remembers, since the neighbourhoods of a search overlap."""
        if (key := tuple(knobs.values())) not in self._verdicts:
            self._verdicts[key] = self.accepts(knobs)
        return self._verdicts[key]

    def _moves(self, knobs: Knobs) -> Iterator[tuple[str, Knobs]]:
        for name, choices in self.knobs.items():
            at = choices.index(knobs[name])
            for number, choice in enumerate(choices):
                if abs(number - at) == 1 or (isinstance(choice, str) and number != at):
                    yield name, {**knobs, name: choice}

    def best_guesses(self, count: int) -> list[Knobs]:
        """Walks downhill on the guess from random points. The ends come first, then the points passed."""
        guesses: dict[tuple[Choice, ...], float] = {}

        def guess(knobs: Knobs) -> float:
            if (key := tuple(knobs.values())) not in guesses:
                guesses[key] = self.features(knobs)["guess"]
            return guesses[key]

        passed, ends = set[tuple[Choice, ...]](), set[tuple[Choice, ...]]()
        for knobs in sorted(self.sample(4 * count + 16, random.Random(0)), key=guess)[: count // 2 + 2]:
            while (key := tuple(knobs.values())) not in passed:  # else it joins an earlier walk
                passed.add(key)
                if guess(near := min(self.neighbours(knobs), key=guess, default=knobs)) < guess(knobs):
                    knobs = near
                else:
                    ends.add(key)
        ranked = sorted(guesses, key=lambda key: (key not in ends, guesses[key]))
        return [dict(zip(self.knobs, key, strict=True)) for key in ranked[:count]]


def powers_of_two(least: int, most: int, covering: int | None = None) -> tuple[int, ...]:
    """From `least` to `most`, and no further than the first that reaches `covering`."""
    values = [least]
    while values[-1] < min(int(most), int(covering or most)):
        values.append(values[-1] * 2)
    return tuple(values)


def ceil_div(whole: int, part: int) -> int:
    """For heuristics: at the typical sizes."""
    return -(-int(whole) // int(part))
