"""The search space of a program: each distinct launch's knobs side by side, and the way to a schedule."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral

from nautilus.auto.options import Options
from nautilus.auto.partition import DistinctLaunch, Partition, divide
from nautilus.auto.pricing import STARTS, Prices
from nautilus.auto.ranking import Ranking, rank, with_moved
from nautilus.auto.rules.either import PIECES
from nautilus.auto.rules.rule import Choice, Knobs, Rule
from nautilus.errors import ArgumentError, LimitError, ScheduleError
from nautilus.ir.names import Namer
from nautilus.ir.tensor import Input, Tensor, in_order
from nautilus.lower import Lowered, lower
from nautilus.schedule import Schedule
from nautilus.schedule.schedule import computed_tensors
from nautilus.target import Target, by_name

Point = dict[str, Choice]
PARTITION = "partition"  # the knob that chooses among close ones
_BEST = "as ranked"
_MOST_CLOSE = 2
_MOST_TUNED = 12  # launches; the quicker ones keep their defaults, since trials could not tell them apart


class Space:
    """A point sets each knob that has a choice. With several launches, names start with a stage."""

    def __init__(
        self, outputs: Tensor | Iterable[Tensor], target: Target | str | None, options: Options | None = None
    ) -> None:
        self.target = target if isinstance(target, Target) else by_name(target)
        self.options = options or Options()
        self.outputs = computed_tensors(outputs)
        self.options.check_names(self.outputs)
        first = self._divide(self.options)
        self.prices = Prices(first)
        self.ranking = self._within_workspace(rank(first, self.prices), first)
        self.rules = [launch.rule for launch in self.ranking.best.launches]

    @property
    def default_rules(self) -> list[Rule]:
        """Where a launch has the choice of two, the one that its default takes."""
        return [x.rule.chosen(self.prices.best(x).knobs) for x in self.ranking.best.launches]

    def begin(self) -> Schedule:
        """With only the steps that all points of the best partition share, such as inlining."""
        return self.ranking.best.begin()

    @cached_property
    def knobs(self) -> dict[str, tuple[Choice, ...]]:
        choosing = {PARTITION: tuple(self._partitions)} if len(self._partitions) > 1 else {}
        named = ((prefix + x, own) for launch, prefix in self._prefixes.items() for x, own in launch.knobs)
        return choosing | dict(named)

    def schedule(self, point: Knobs) -> Schedule:
        """Knobs that the point has no use for, as of launches that its partition lacks, may be left out."""
        point = {PARTITION: _BEST, **point}
        tuned = self._tuned(point) if point[PARTITION] in self._partitions else []
        unturned = {self._prefixes[x] + PIECES: False for x in tuned}  # stored runs may lack this knob
        point = unturned | point
        idle = self.idle_knobs(point) if tuned else set()
        named = ((self._prefixes[x] + name, choices) for x in tuned for name, choices in x.knobs)
        needed = (pair for pair in named if pair[0] not in idle)
        for name, choices in (PARTITION, tuple(self._partitions)), *needed:
            if point.get(name) not in choices:
                listed = ", ".join(map(str, choices))
                raise ScheduleError(f"The knob {name} takes {listed}, not {point.get(name)}.")
        if not self.accepts(point):
            cause = "These knob values do not fit together, or do not fit the GPU."
            raise ScheduleError(cause, "Tiles must hold whole warps, within the registers and shared memory.")
        return self._partition(point).schedule_with(lambda launch: self._own(launch, point))

    def idle_knobs(self, point: Knobs) -> set[str]:
        """Those that only the rule which the point does not choose has a use for."""
        used = {launch: launch.rule.chosen(self._own(launch, point)).knobs for launch in self._tuned(point)}
        idle = (
            (x, name)
            for x in used
            for name, _ in x.knobs
            if name != PIECES and len(used[x].get(name, ())) < 2
        )
        return {self._prefixes[launch] + name for launch, name in idle}

    def turned(self, point: Knobs, name: str, value: Choice) -> Point:
        """With one knob changed. Where that chooses another rule, its knobs start from their best guess."""
        moved = {**point, name: value}
        for launch in self._tuned(point):
            before, after = (launch.rule.chosen(self._own(launch, x)) for x in (point, moved))
            if after is not before:
                moved |= self._named(launch, {**self._own(launch, moved), **after.best_guesses(1)[0]})
        return moved

    def default_schedule(self) -> Schedule:
        """That of `default()`, without the work of listing the other partitions."""
        return self._default_of(self.ranking.best)

    def accepts(self, point: Knobs) -> bool:
        return all(launch.rule.accepts(self._own(launch, point)) for launch in self._tuned(point))

    def features(self, point: Knobs) -> dict[str, float]:
        features = {launch: launch.rule.features(self._own(launch, point)) for launch in self._tuned(point)}
        named = {
            self._prefixes[x] + name: value for x, own in features.items() for name, value in own.items()
        }
        return named | {"guess": sum(own["guess"] * len(x.groups) for x, own in features.items())}

    def default(self) -> Point:
        """For each launch, the start that the cost model likes best."""
        return self._defaults[_BEST]

    def starts(self) -> list[Point]:
        """Where the rules' rough guesses are best, the very best first."""
        launches = self._tuned({})
        guesses = self._side_by_side(_BEST, [launch.rule.best_guesses(STARTS) for launch in launches])
        is_plain = len(self._prefixes) <= 1
        return _distinct([*(() if is_plain else self._defaults.values()), *guesses])

    def sample(self, count: int, seed: int = 0) -> list[Point]:
        """Distinct points that the rules accept; fewer than `count` if there are no more."""
        draws, points = random.Random(seed), list[Point]()
        samples = [launch.rule.sample(count, draws) for launch in self._tuned({})]
        points += self._side_by_side(_BEST, samples)
        for _ in range(20 * count if len(samples) > 1 and len(points) < count else 0):
            if len(points) < count and (point := self._join(_BEST, map(draws.choice, samples))) not in points:
                points.append(point)
        return points[:count]

    def variations(self, point: Knobs, count: int, seed: int = 0) -> list[Point]:
        """The point with one launch's knobs drawn afresh. Each launch gets its share of the time."""
        launches, draws = self._tuned(point), random.Random(seed)
        times = [x.rule.features(self._own(x, point))["guess"] * len(x.groups) for x in launches]
        known = {name: point[name] for name in self.knobs}
        return [
            known | self._named(launch, knobs)
            for launch, time in zip(launches, times, strict=True)
            if (share := round(count * time / sum(times)))
            for knobs in launch.rule.sample(share, draws)
        ]

    def neighbours(self, point: Knobs) -> list[Point]:
        known = {name: point[name] for name in self.knobs}
        moves = ((x, near) for x in self._tuned(point) for near in x.rule.neighbours(self._own(x, point)))
        others = (label for label in self._partitions if label != point.get(PARTITION, _BEST))
        return [known | self._named(*move) for move in moves] + [self._moved(point, x) for x in others]

    def sample_schedules(self, count: int, seed: int = 0) -> list[Schedule]:
        """Distinct schedules that lower; fewer than `count` if there are no more."""
        found: dict[str, Schedule] = {}
        for point in self.sample(2 * count + 4, seed) if count else ():
            with contextlib.suppress(LimitError, ScheduleError):
                self._lower(schedule := self.schedule(point))
                found.setdefault(schedule.to_python(), schedule)
            if len(found) == count:
                break
        return list(found.values())

    def _within_workspace(self, ranking: Ranking, first: Partition) -> Ranking:
        """If the best needs too much, it does without scratch copies, and then fuses whatever it may."""
        if self.options.max_workspace is None:
            return ranking
        fused = replace(self.options, fuse={x.name for x in first.schedule.stages} - {*self.options.store})
        wider = ranking.best.options, self.options, fused
        fallbacks = dict.fromkeys(
            x for own in wider for x in (own, own.without("split", "padding", "pieces"))
        )
        refusals: dict[LimitError, Schedule] = {}
        for options in fallbacks:
            partition = ranking.best if options == ranking.best.options else self._divide(options)
            schedule = self._default_of(partition)
            try:
                self._lower(schedule)
            except LimitError as error:
                refusals[error] = schedule
            else:
                return ranking if partition is ranking.best else Ranking(partition, {}, [])
        raise min(refusals, key=lambda error: self._workspace_bytes(refusals[error]))

    def _workspace_bytes(self, schedule: Schedule) -> float:
        schedule.max_workspace = None
        try:
            return int(self._lower(schedule).module.workspace_bytes)
        except LimitError:
            return math.inf

    def _divide(self, options: Options) -> Partition:
        return divide(lambda: Schedule(self.outputs), self.target, options)

    def _default_of(self, partition: Partition) -> Schedule:
        return partition.schedule_with(lambda launch: self.prices.best(launch).knobs)

    def _lower(self, schedule: Schedule) -> Lowered:
        inputs = [tensor for tensor in in_order(self.outputs) if isinstance(tensor, Input)]
        return lower(schedule, [*inputs, *self.outputs], self.target)

    @cached_property
    def _partitions(self) -> dict[str, Partition]:
        best = self.ranking.best
        found = {_BEST: best}
        for names in self.ranking.close[:_MOST_CLOSE]:
            label = f"{'fuse' if names[0] in best.stored else 'store'} {names[0]}"
            found[label] = self._divide(with_moved(best, names))
        return found

    @cached_property
    def _prefixes(self) -> dict[DistinctLaunch, str]:
        """Of the launches that are tuned. One that several partitions have gets the same knobs in each."""
        found, by_key, namer = {}, dict[Hashable, str](), Namer()
        is_alone = len(self.rules) == 1
        for partition in self._partitions.values():
            launches = slowest = partition.launches
            if len(launches) > _MOST_TUNED:
                by_time = sorted(launches, key=lambda x: -self.prices.best(x).time_us * len(x.groups))
                slowest = by_time[:_MOST_TUNED]
            for launch in filter(slowest.__contains__, launches):
                if launch.key not in by_key:
                    by_key[launch.key] = "" if is_alone and not by_key else f"{namer(launch.name)}."
                found[launch] = by_key[launch.key]
        return found

    @cached_property
    def _defaults(self) -> dict[str, Point]:
        return {
            label: self._join(label, (self.prices.best(x).knobs for x in self._tuned({PARTITION: label})))
            for label in self._partitions
        }

    def _partition(self, point: Knobs) -> Partition:
        return self._partitions[str(point.get(PARTITION, _BEST))]

    def _tuned(self, point: Knobs) -> list[DistinctLaunch]:
        return [launch for launch in self._partition(point).launches if launch in self._prefixes]

    def _moved(self, point: Knobs, label: str) -> Point:
        """In another partition. The launches that both have keep their knobs."""
        ours, theirs = self._tuned(point), {launch.key for launch in self._tuned({PARTITION: label})}
        kept = (self._named(launch, self._own(launch, point)) for launch in ours if launch.key in theirs)
        return self._defaults[label] | {name: value for own in kept for name, value in own.items()}

    def _side_by_side(self, label: str, lists: Sequence[Sequence[Knobs]]) -> Iterator[Point]:
        for number in range(max(map(len, lists), default=1)):
            yield self._join(label, (own[number % len(own)] for own in lists))

    def _join(self, label: str, parts: Iterable[Knobs]) -> Point:
        """The knobs of the other partitions' launches are at rest."""
        point = {name: label if name == PARTITION else choices[0] for name, choices in self.knobs.items()}
        for launch, knobs in zip(self._tuned({PARTITION: label}), parts, strict=True):
            point |= self._named(launch, knobs)
        return point

    def _named(self, launch: DistinctLaunch, knobs: Knobs) -> Point:
        return {self._prefixes[launch] + name: knobs[name] for name, _ in launch.knobs}

    def _own(self, launch: DistinctLaunch, point: Knobs) -> Knobs:
        if (prefix := self._prefixes.get(launch)) is None:
            return self.prices.best(launch).knobs
        return {name: point.get(prefix + name, choices[0]) for name, choices in launch.rule.knobs.items()}


def _distinct(points: Iterable[Mapping[str, Choice]]) -> list[Point]:
    return list({tuple(point.values()): dict(point) for point in points}.values())


def default_schedule(
    outputs: Tensor | Iterable[Tensor],
    target: Target | str | None = None,
    *,
    tf32: bool = False,
    strict: bool = False,
    disable: Iterable[str] = (),
    store: Iterable[str] = (),
    max_workspace: int | None = None,
    atomics: bool = False,
) -> Schedule:
    """A good schedule at once, with no measuring."""
    return Space(
        outputs, target, Options(tf32, strict, disable, store, max_workspace, atomics=atomics)
    ).default_schedule()


def sample_schedules(
    outputs: Tensor | Iterable[Tensor],
    target: Target | str | None = None,
    count: int = 8,
    seed: int = 0,
    *,
    tf32: bool = False,
    strict: bool = False,
    disable: Iterable[str] = (),
    store: Iterable[str] = (),
    max_workspace: int | None = None,
    atomics: bool = False,
) -> list[Schedule]:
    """Distinct legal schedules from the search space; fewer than `count` if it has no more."""
    if not isinstance(count, Integral | int) or count < 0:
        raise ArgumentError(f"count must be a whole number, at least 0, not {count!r}.")
    if not isinstance(seed, Integral | int):
        raise ArgumentError(f"seed must be a whole number, not {seed!r}.")
    space = Space(outputs, target, Options(tf32, strict, disable, store, max_workspace, atomics=atomics))
    return space.sample_schedules(int(count), int(seed))
