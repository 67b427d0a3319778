"""Ranks partitions by the cost model: whether a stage is better stored, or computed where it is read.

The first partition fuses all that it may. A move stores one stage, or inlines one that was stored. Moves are
weighed on an excerpt of the launches that they touch, so that a long program takes linear time, and only
where a bound says that they could gain.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from nautilus.analysis.arithmetic import TENSOR_PIPES
from nautilus.analysis.constants import FITTED
from nautilus.auto.group import Group
from nautilus.auto.options import Options
from nautilus.auto.partition import Partition, divide
from nautilus.auto.pricing import Prices
from nautilus.graph.inlining import may_inline
from nautilus.graph.patterns.chains import WIDEST
from nautilus.graph.patterns.structure import Contraction, size
from nautilus.ir.ordering import after_their_needs
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.canonical import form_of
from nautilus.schedule.formula import Formula
from nautilus.target import Target

_LEAST_GAIN, _LEAST_GAIN_US = 0.03, 4.0  # less is within the cost model's error
_CLOSE = 1.15  # times the best: worth the tuner's measuring
_LEAST_WORK = 2**16  # terms; fewer take less than _LEAST_GAIN_US in any partition
_ROOM = 2**28  # bytes; no larger tensor is stored for speed alone, unless the arguments are as large
_IN_L1, _SLOTS_AN_OPERATION = 2**16, 8
_ROUNDS, _MOVES_A_LAUNCH, _MOST_HOMES = 3, 4, 12


@dataclass(frozen=True)
class Weighing:
    """The estimated time of the launches around a stage, either way."""

    stored_us: float
    fused_us: float

    @property
    def is_close(self) -> bool:
        return max(self.stored_us, self.fused_us) <= _CLOSE * min(self.stored_us, self.fused_us)


@dataclass(frozen=True)
class Ranking:
    best: Partition
    weighings: dict[str, Weighing]  # by stage; none for a fused one whose launch has changed since
    close: list[tuple[str, ...]]  # stages, with their equals in other layers, that may be as well moved


@dataclass(frozen=True)
class _Move:
    stage: Stage
    homes: list[Group]  # that compute it now
    others: list[Group]  # that may change with them
    hope_us: float  # about the most that it could gain


def rank(first: Partition, prices: Prices) -> Ranking:
    """Each round makes the gaining moves, at most one for a launch, and keeps them if the whole gains."""
    best, scales, outdated = first, _Scales(prices), set[str]()
    for _ in range(_ROUNDS):
        gains = {move.stage: (scales.gain_us(move, best), move.homes) for move in _likeliest(best, prices)}
        outdated -= {stage.name for stage in gains}
        moved, touched = [], set[str]()
        for stage, (gain_us, homes) in sorted(gains.items(), key=lambda item: -item[1][0]):
            if gain_us > 0 and touched.isdisjoint(names := {group.root.name for group in homes}):
                moved.append(stage.name)
                touched |= names
        if not moved:
            break
        trial = divide(lambda: Schedule(first.schedule.outputs), first.target, with_moved(best, moved))
        trial_us, best_us = prices.compare(trial, best)
        if trial_us >= best_us:
            break
        for stage, homes in best.homes.items():
            if stage.name not in moved and any(group.root.name in touched for group in homes):
                outdated.add(stage.name)
        best = trial
    close: dict[int, list[str]] = defaultdict(list)
    for name, weighing in scales.weighings.items():
        if weighing.is_close:
            close[id(weighing)].append(name)
    outdated -= best.stored  # their weighing is why they were stored
    current = {name: weighing for name, weighing in scales.weighings.items() if name not in outdated}
    return Ranking(best, current, list(map(tuple, close.values())))


def with_moved(partition: Partition, names: Iterable[str]) -> Options:
    """Options that store those of the stages that it fuses, and fuse those that it stores."""
    options, names = partition.options, set(names)
    stored = {name for name in names if name in partition.stored}
    return replace(options, store={*options.store, *names} - stored, fuse={*options.fuse} - names | stored)


class _Scales:
    """Weighs moves on excerpts of the plain program. Those of equal layers are weighed once."""

    def __init__(self, prices: Prices) -> None:
        self.weighings: dict[str, Weighing] = {}
        self._prices, self._known = prices, dict[Hashable, Weighing | None]()
        self._plain: dict[Tensor, list[Stage]] = defaultdict(list)  # by stem

    def gain_us(self, move: _Move, whole: Partition) -> float:
        """Less the cost model's error."""
        if not (weighing := self._weigh(move, whole)):
            return 0
        self.weighings[move.stage.name] = weighing
        now_us, then_us = weighing.fused_us, weighing.stored_us
        if move.stage.name in whole.stored:
            now_us, then_us = then_us, now_us
        error_us = _LEAST_GAIN * now_us
        # A move that stores adds a launch, whose cost to the host the model does not see.
        return now_us - then_us - max(error_us, _LEAST_GAIN_US * (move.stage.name not in whole.stored))

    def _weigh(self, move: _Move, whole: Partition) -> Weighing | None:
        """None for a move that is not legal, or of a stage that only a rewrite has made."""
        for stage in () if self._plain else Schedule(whole.schedule.outputs).stages:
            self._plain[stage.stem].append(stage)
        stems, results = _stems_of([*move.homes, *move.others], whole)
        stages = {stage for stem in stems for stage in self._plain[stem]}
        roots = [self._plain[stem][-1] for stem in results]
        form = form_of(roots, lambda _, source: source in stages)
        names, name = [stage.name for stage in form.stages], move.stage.name
        if name not in names:
            return None
        store = [stage for stage in names if whole.schedule[stage].is_rooted]
        fuse = [stage for stage in names if stage in whole.options.fused]
        key = form.key, names.index(name), tuple(map(names.index, store)), tuple(map(names.index, fuse))
        if key not in self._known:
            fresh = partial(roots[0].schedule.excerpt, form.stages, roots)
            now = divide(fresh, whole.target, replace(whole.options, store=store, fuse=fuse))
            then = divide(fresh, whole.target, with_moved(now, [name]))
            stored, fused = (now, then) if name in now.stored else (then, now)
            is_moved = name in stored.stored and name not in fused.stored
            times = self._prices.compare(stored, fused) if is_moved else [math.inf]
            self._known[key] = Weighing(*times) if max(times) < math.inf else None
        return self._known[key]


def _likeliest(partition: Partition, prices: Prices) -> Iterator[_Move]:
    counts = Counter[str]()
    for move in sorted(_moves(partition, prices), key=lambda move: -move.hope_us):
        counts[home := move.homes[0].root.name] += 1
        if counts[home] <= _MOVES_A_LAUNCH:
            yield move


def _stems_of(window: list[Group], partition: Partition) -> tuple[list[Tensor], list[Tensor]]:
    """The program's tensors that the launches compute, and those of them that are needed outside."""
    schedule = partition.schedule
    stages = dict.fromkeys(stage for group in window for stage in partition.computed_in(group))
    needed = (
        stage
        for stage in stages
        if not stage.inlined and (stage.is_output or schedule.computed_readers(stage).keys() - stages.keys())
    )
    return [stage.stem for stage in stages], list(dict.fromkeys(stage.stem for stage in needed))


def _moves(partition: Partition, prices: Prices) -> Iterator[_Move]:
    """Those that could gain. What the options have decided stays so."""
    if not partition.options.allows("fusion"):
        return
    schedule, decided = partition.schedule, {*partition.options.store, *partition.options.fuse}

    room = partition.options.max_workspace or max(_ROOM, prices.args_bytes)

    def time_us(groups: Iterable[Group]) -> float:
        return sum(prices.rough(partition.launch_of[group.root.name]).time_us for group in groups)

    for stage, homes in partition.homes.items():
        is_decided = stage.name in decided or schedule.names[stage.stem] in partition.options.fused
        if stage.stays_stored or is_decided or len(homes) > _MOST_HOMES:
            continue
        if sum(_terms(x.formula) for group in homes for x in group.members) < _LEAST_WORK:
            continue
        if stage.name in partition.stored:
            readers = schedule.computed_readers(stage)
            after = [group for reader in readers for group in partition.homes.get(reader, ())]
            # Where it ends a reduction's launch, inlining it helps only if the reduction then follows it.
            saved_us = _moving_us(2 * stage.tensor.nbytes, partition.target)
            hope_us = time_us(homes) if not homes[0].inside else saved_us * _is_shallow(homes[0])
            is_hopeful = hope_us > max(_LEAST_GAIN_US, _LEAST_GAIN * time_us([*homes, *after]))
            if is_hopeful and len(after) <= _MOST_HOMES and may_inline(stage, readers):
                yield _Move(stage, homes, after, hope_us)
        elif _costs_work(stage, homes, partition):
            now_us = time_us(homes)
            least_us = sum(_floor_us(group, partition, prices) for group in homes)
            spent_us = min(now_us - least_us, _inlined_us(stage, homes, partition))
            hope_us = spent_us - _cut_us(stage, homes, partition, room)
            if hope_us > max(_LEAST_GAIN_US, _LEAST_GAIN * now_us):
                # Stored, it may become the epilogue of what it reads.
                sources = schedule.uses.sources(stage.written_out)
                alike = (x for x in sources if x.tensor.size == stage.tensor.size)
                before = [group for source in alike for group in partition.homes.get(source, ())]
                yield _Move(stage, homes, before, hope_us)


def _is_shallow(group: Group) -> bool:
    return all(member.formula.terms <= WIDEST for member in group.inside)


def _costs_work(stage: Stage, homes: list[Group], partition: Partition) -> bool:
    """Whether fusing it computes elements twice, or ties a reduction to the threads of another stage."""
    if stage.formula.carried:
        return False
    if stage.inlined:
        return _evaluations(stage, homes, partition) > stage.tensor.size
    root = homes[0].root.formula
    is_epilogue = not root.combiner and size(root.axes) == stage.tensor.size
    return not (is_epilogue and len(homes[0].inside) == 1 and Contraction.of(stage.written_out))


def _evaluations(inlined: Stage, homes: list[Group], partition: Partition) -> int:
    hosts = (x for group in homes for x in group.members if inlined in partition.inlined_into(x.name))
    return sum(_terms(host.formula) for host in hosts)


def _inlined_us(stage: Stage, homes: list[Group], partition: Partition) -> float:
    """The most that its arithmetic takes. There is no such bound unless what it reads stays in L1."""
    target, formula = partition.target, stage.written_out
    if not stage.inlined or formula.combiner or sum(x.nbytes for x in _read_by([stage])) > _IN_L1:
        return math.inf
    if any(Contraction.of(x.written_out) for x in partition.schedule.uses.sources(formula)):
        return math.inf  # stored as a product's epilogue, it also parts that product from the next
    slots = _evaluations(stage, homes, partition) * formula.operations * _SLOTS_AN_OPERATION
    return slots / (target.sm_count * target.float32_lanes * target.clock_ghz * 1e3)


def _floor_us(group: Group, partition: Partition, prices: Prices) -> float:
    """What no other partition saves: its products at the peak rate, or moving what it reads and writes."""
    target, launch = partition.target, partition.launch_of[group.root.name]
    estimate = prices.rough(launch).estimate
    bounds = [
        x.bounds_us.get(pipe, 0) for x in (estimate.launches if estimate else ()) for pipe in TENSOR_PIPES
    ]
    terms = sum(_terms(member.formula) for member in group.reductions)
    computing = sum(bounds) or terms / (target.sm_count * target.float32_lanes * target.clock_ghz * 1e3)
    own = [partition.schedule[member.name] for member in group.members]
    moved = _read_by(own).difference(stage.tensor for stage in own) | {own[-1].tensor}
    return FITTED.launch_us + max(computing, _moving_us(sum(tensor.nbytes for tensor in moved), target))


def _cut_us(stage: Stage, homes: list[Group], partition: Partition, room: int) -> float:
    """Of a further launch that stores it, and whatever both sides of the cut read, if each fits `room`."""
    schedule = partition.schedule
    members = {schedule[member.name] for group in homes for member in group.members}

    def sources(each: Stage) -> list[Stage]:
        return [source for source in schedule.uses.sources(each.written_out) if source in members]

    before = set(after_their_needs([stage], sources))
    both = _read_by(x for x in before if not x.inlined) & _read_by(members - before)
    if any(x.nbytes > room for x in both | {stage.tensor} if schedule.producer(x) in {*members, stage}):
        return math.inf
    crossing = sum(x.nbytes * (1 + (schedule.producer(x) in members)) for x in both | {stage.tensor})
    return FITTED.launch_us + _moving_us(crossing + stage.tensor.nbytes * stage.inlined, partition.target)


def _read_by(stages: Iterable[Stage]) -> set[Tensor]:
    return {stage.schedule.tensor(load.source) for stage in stages for load in stage.written_out.loads}


def _moving_us(nbytes: int, target: Target) -> float:
    return int(nbytes) / (1e3 * (target.l2_gb_per_s if nbytes <= target.l2_bytes else target.dram_gb_per_s))


def _terms(formula: Formula) -> int:
    return int(size(formula.axes)) * formula.usual_terms
