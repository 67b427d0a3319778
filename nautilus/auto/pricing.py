"""Chooses a launch's default knobs, and says what it then costs. Each launch is lowered by itself."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

from nautilus.analysis import Estimate, count
from nautilus.analysis.cost import time_counts
from nautilus.auto.partition import DistinctLaunch, Partition
from nautilus.auto.rules.rule import Knobs
from nautilus.errors import LimitError, ScheduleError
from nautilus.lower import lower_excerpt

STARTS = 32
_MOST_WEIGHED = 8  # starts of one launch
_NODES_LOWERED, _LEAST_NODES = 1600, 25  # of all weighed starts' formulas, which bounds the time; and of one
_ALLOWANCE = 32  # starts that are lowered to compare partitions
_FEW = 4  # distinct launches, past which partitions are compared by rough prices


@dataclass(frozen=True)
class Price:
    knobs: Knobs
    estimate: Estimate | None  # None where no start lowers

    @property
    def time_us(self) -> float:
        return self.estimate.time_us if self.estimate else math.inf


class Prices:
    """Remembers them by canonical form, so that equal launches are priced once, in whichever partition."""

    def __init__(self, first: Partition) -> None:
        schedule = first.schedule
        self._args = {tensor for tensor in schedule.names if not schedule.producer(tensor)}
        self._args.update(schedule.outputs)
        self.args_bytes = sum(int(tensor.nbytes) for tensor in self._args)
        nodes = (sum(x.formula.nodes for x in launch.rule.group.members) for launch in first.launches)
        affordable = _NODES_LOWERED // max(sum(max(each, _LEAST_NODES) for each in nodes), 1)
        self._weighed = min(max(affordable, 1), _MOST_WEIGHED)
        self._compared = self._weighed if len(first.launches) <= _FEW else 1
        self._known: dict[tuple[Hashable, int], Price] = {}

    def best(self, launch: DistinctLaunch) -> Price:
        """Of the rule's best guesses, the one that the cost model likes best."""
        return self._price(launch, self._weighed)

    def rough(self, launch: DistinctLaunch) -> Price:
        """Of the rule's very best guess, which takes a fraction of the time."""
        return self._price(launch, 1)

    def compare(self, *partitions: Partition) -> list[float]:
        """Their times. Once the first comparisons have used up the allowance, the others are rough."""
        weighed = self._compared if sum(spent for _, spent in self._known if spent > 1) < _ALLOWANCE else 1
        return [
            sum(self._price(x, weighed).time_us * len(x.groups) for x in each.launches) for each in partitions
        ]

    def _price(self, launch: DistinctLaunch, weighed: int) -> Price:
        if (key := (launch.key, weighed)) not in self._known:
            record = _record(self._identity(launch))
            if weighed not in record.best:
                prices = itertools.islice(self._starts(launch, weighed, record), weighed)
                best = min(prices, key=lambda price: price.time_us, default=None)
                record.best[weighed] = best or Price(launch.rule.best_guesses(1)[0], None)
            self._known[key] = record.best[weighed]
        return self._known[key]

    def _identity(self, launch: DistinctLaunch) -> Hashable:
        """With the names, which may break a tie, so that no answer depends on what was asked before."""
        rule = launch.rule
        formulas = [member.formula for member in rule.group.members]
        axes = tuple(axis.name for own in formulas for axis in own.axes + own.reduce_axes)
        names = axes, tuple(load.source.name for own in formulas for load in own.loads)
        options = rule.options.tf32, rule.options.strict, *rule.options.disable, rule.options.max_workspace
        return launch.key, names, rule.target, options, self.args_bytes

    def _starts(self, launch: DistinctLaunch, weighed: int, record: _Record) -> Iterator[Price]:
        """Leaves out those that do not lower."""
        for wanted in (1, STARTS) if weighed == 1 else (STARTS,):
            for knobs in launch.rule.best_guesses(wanted):
                if (point := tuple(knobs.items())) not in record.estimates:
                    record.estimates[point] = self._estimate(launch, knobs)
                if estimate := record.estimates[point]:
                    yield Price(knobs, estimate)

    def _estimate(self, launch: DistinctLaunch, knobs: Knobs) -> Estimate | None:
        target = launch.rule.target
        try:
            launch.apply(part := launch.excerpt(), knobs)
            counts = count(lower_excerpt(part, target).module, target)
            # What stays in L2 from call to call depends on the whole program.
            own = sum(int(tensor.nbytes) for tensor in part.names if tensor in self._args)
            return time_counts(
                replace(counts, memory_bytes=counts.memory_bytes - own + self.args_bytes), target
            )
        except (LimitError, ScheduleError):
            return None


@dataclass
class _Record:
    """What is known of one launch."""

    estimates: dict[Hashable, Estimate | None] = field(default_factory=dict)  # by the knobs' values
    best: dict[int, Price] = field(default_factory=dict)  # by how many starts were weighed


@lru_cache(maxsize=256)
def _record(identity: Hashable) -> _Record:
    """It is kept for the next space, such as that of the same formula with another comment."""
    return _Record()
