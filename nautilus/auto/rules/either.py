"""A float32 product has two rules, for ordinary arithmetic and for pieces. The knob `pieces` picks one.

Knobs of one name are shared. Those that the chosen rule has no use for rest at their first value.
"""

from __future__ import annotations

import itertools
import random

from nautilus.auto.rules.rule import Knobs, Rule
from nautilus.schedule import Schedule

PIECES = "pieces"
_CLOSE = 1.4  # guesses further apart than this are not worth asking the cost model about


class EitherRule(Rule):
    def __init__(self, ordinary: Rule, in_pieces: Rule) -> None:
        super().__init__(ordinary.group)
        self.rules = (ordinary, in_pieces)
        self.knobs = {PIECES: (False, True)}
        for name in ordinary.knobs | in_pieces.knobs:
            choices = dict.fromkeys(x for rule in self.rules for x in rule.knobs.get(name, ()))
            is_ordered = not any(isinstance(x, str) for x in choices)
            self.knobs[name] = tuple(sorted(choices) if is_ordered else choices)

    def chosen(self, knobs: Knobs) -> Rule:
        return self.rules[bool(knobs.get(PIECES))]

    def accepts(self, knobs: Knobs) -> bool:
        rule, own = self._narrowed(knobs)
        return all(own[name] in choices for name, choices in rule.knobs.items()) and rule.accepts(own)

    def features(self, knobs: Knobs) -> dict[str, float]:
        rule, own = self._narrowed(knobs)
        return rule.features(own)

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        rule, own = self._narrowed(knobs)
        rule.apply(schedule, own)

    def sample(self, count: int, draws: random.Random) -> list[Knobs]:
        """From both in turn, beginning with the more promising."""
        drawn = ([self._widened(x, own) for own in x.sample(count, draws)] for x in self._by_floor())
        return [x for pair in itertools.zip_longest(*drawn) for x in pair if x][:count]

    def neighbours(self, knobs: Knobs) -> list[Knobs]:
        rule, own = self._narrowed(knobs)
        return [self._widened(rule, near) for near in rule.neighbours(own)]

    def best_guesses(self, count: int) -> list[Knobs]:
        """A rule is not even asked if its floor is above the other's guess."""
        found: list[tuple[float, list[Knobs]]] = []
        for rule in self._by_floor():
            if not (found and found[0][0] < rule.floor_us) and (own := rule.best_guesses(count)):
                found.append((rule.features(own[0])["guess"], [self._widened(rule, x) for x in own]))
        found.sort(key=lambda pair: pair[0])
        close = (points for guess, points in found if guess <= _CLOSE * found[0][0])
        return [x for pair in itertools.zip_longest(*close) for x in pair if x][:count]

    def _by_floor(self) -> list[Rule]:
        return sorted(self.rules, key=lambda rule: rule.floor_us)

    def _narrowed(self, knobs: Knobs) -> tuple[Rule, Knobs]:
        rule = self.chosen(knobs)
        return rule, {name: knobs[name] if len(own) > 1 else own[0] for name, own in rule.knobs.items()}

    def _widened(self, rule: Rule, own: Knobs) -> Knobs:
        at_rest = {name: choices[0] for name, choices in self.knobs.items()}
        return {**at_rest, **own, PIECES: rule is self.rules[True]}
