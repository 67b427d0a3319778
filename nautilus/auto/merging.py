"""Merges launches that memory bounds, where one reads what the other reads or writes.

    a[c] += dY[n, c]                                a_value, b_value = both sums, in one pass over dY
    b[c] += dY[n, c] * X[n, c]                      a[c], b[c] = a_value[c], b_value[c]

Grouping puts a reduction into its reader's launch only if nothing else needs it. Here it may have other
readers: the merged launch computes its value on the chip, and stores a copy for them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nautilus.auto.group import Group
from nautilus.auto.rules.transposes import Crossing
from nautilus.graph.inlining import may_inline
from nautilus.graph.patterns.chains import LONGEST_KEPT_ROW
from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.relations import are_side_by_side, own_axes, teams
from nautilus.graph.patterns.structure import Contraction, Slide, size
from nautilus.graph.stages import operands_of
from nautilus.ir.expr import Load
from nautilus.ir.index import Index, Var, index
from nautilus.ir.ordering import after_their_needs
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.uses import in_place_order

Axes = Mapping[Var, Var]  # a stage's, as the root's
_MOST_MEMBERS = 12
_LITTLE_WORK = 2**20  # terms; a few blocks take them sooner than a second launch would


@dataclass(frozen=True, eq=False)
class _Plan:
    """Some groups as one launch. Nothing is rewritten until no more can join."""

    groups: tuple[Group, ...]  # the first has the root
    members: Mapping[Stage, Axes]
    root: Stage

    @staticmethod
    def of(group: Group, schedule: Schedule) -> _Plan:
        return _Plan(
            (group,), {schedule[x.name]: x.to_root for x in group.members}, schedule[group.root.name]
        )

    @cached_property
    def stored(self) -> list[Stage]:
        names = (x.name for group in self.groups for x in (group.root, *group.companions))
        return in_place_order(map(self.root.schedule.__getitem__, names))

    @cached_property
    def reductions(self) -> list[Member]:
        stages = in_place_order(stage for stage in self.members if stage.formula.combiner)
        return [Member(stage.name, stage.written_out, self.members[stage]) for stage in stages]

    def sweeps(self) -> Iterator[tuple[Load, Axes]]:
        """What it stores, and the reads that take a new element for each of a stage's terms."""
        for stage, axes in self.members.items():
            formula = stage.written_out
            if stage in self.stored:
                yield Load(stage.tensor, tuple(map(index, formula.axes))), axes
            work = size(formula.axes + formula.reduce_axes)
            for read in formula.loads:
                if size(read.vars) == work or stage.schedule.producer(read.source):
                    yield read, axes


def is_streaming(group: Group, schedule: Schedule) -> bool:
    """Whether it is maps and plain reductions, which gain nothing from tiles and change nothing in place."""
    stages = [schedule[member.name] for member in group.members]
    transposes = not group.reductions and Crossing.of(group.root.formula)
    return not transposes and all(
        (formula := stage.written_out).is_pure
        and formula.usual_share == 1
        and not (stage.tensor.old or stage.compared or Contraction.of(formula) or Slide.of(formula))
        for stage in stages
    )


def merge_launches(
    candidates: Sequence[Group], groups: Sequence[Group], schedule: Schedule
) -> dict[str, Group]:
    """For the root of each of `candidates` that was merged, the group that it is now a part of."""
    home = {x: plan for plan in (_Plan.of(group, schedule) for group in groups) for x in plan.members}
    touching: dict[Tensor, dict[Stage, None]] = defaultdict(dict)
    for root in (schedule[group.root.name] for group in candidates):
        for access, _ in home[root].sweeps():
            touching[schedule.tensor(access.source)][root] = None
    for tensor in sorted(touching, key=lambda source: -int(source.nbytes)):
        for pair in itertools.combinations(list(touching[tensor])[:_MOST_MEMBERS], 2):
            guest, host = sorted(
                (home[x] for x in pair), key=lambda x: (size(x.root.formula.axes), x.root.place)
            )
            for plan in () if guest is host else _joined(host, guest, tensor):
                if _is_one_launch(plan) and _pays(plan) and not _waits_for_itself(plan, home):
                    home |= dict.fromkeys(plan.members, plan)
                    break
    merged = {plan: _carried_out(plan) for plan in dict.fromkeys(home.values()) if len(plan.groups) > 1}
    return {part.root.name: group for plan, group in merged.items() for part in plan.groups}


def _joined(host: _Plan, guest: _Plan, tensor: Tensor) -> Iterator[_Plan]:
    """With the guest's axes paired off with the host's by the subscripts under which both see the tensor."""
    own, theirs = (list(own_axes(plan.root.formula)) for plan in (guest, host))
    seen = ([pair for pair in plan.sweeps() if pair[0].source is tensor] for plan in (guest, host))
    for (one, to_guest), (other, to_host) in itertools.product(*seen):
        subscripts = zip(one.indices, other.indices, strict=True)
        axes = ((_as_roots(a, to_guest), _as_roots(b, to_host)) for a, b in subscripts)
        pairs = {a: b for a, b in axes if a and b}
        in_order = [axis for axis in theirs if axis in pairs.values()] == list(map(pairs.get, own))
        is_whole = size(one.vars) == size(other.vars) == tensor.size
        if in_order and is_whole and all(a.extent == b.extent for a, b in pairs.items()):
            moved = {x: {a: pairs[b] for a, b in its.items()} for x, its in guest.members.items()}
            yield _Plan(host.groups + guest.groups, {**host.members, **moved}, host.root)


def _as_roots(subscript: Index, axes: Axes) -> Var | None:
    return axes.get(subscript.atom) if isinstance(subscript.atom, Var) else None


def _is_one_launch(plan: _Plan) -> bool:
    """All reductions keep the same rows, and a stage reads another only within its own row."""
    whole = frozenset(own_axes(plan.root.formula))
    rows, *others = {frozenset(x.to_root.values()) for x in plan.reductions} or {whole}
    if others or len(plan.members) > _MOST_MEMBERS or not rows:
        return False
    schedule = plan.root.schedule
    for stage, axes in plan.members.items():
        formula = stage.written_out
        if set(axes.values()) not in (rows, whole) or (formula.combiner and stage.place > plan.root.place):
            return False
        readers = {x: own for x, own in schedule.computed_readers(stage).items() if x in plan.members}
        if readers and (stage.is_rooted or not (formula.combiner or may_inline(stage, readers, stored=True))):
            return False
        for reader, own in readers.items():
            for read in (load for load in own.loads if load.source is stage.tensor):
                if formula.combiner and not read.vars.isdisjoint(own.reduce_axes):  # along an axis of one
                    return False
                at = dict(zip(formula.axes, read.indices, strict=True))
                if any(_as_roots(at[a], plan.members[reader]) is not b for a, b in axes.items() if b in rows):
                    return False
    return True


def _pays(plan: _Plan) -> bool:
    """Sums side by side can be split among blocks. Otherwise one block takes a row, so there must be many."""
    if not plan.reductions:
        return True
    first, elements = plan.reductions[0], size(plan.root.formula.axes)
    if size(first.to_root) == elements and are_side_by_side(plan.reductions, plan.root.schedule.names):
        return True
    length = max(elements // size(first.to_root), *(x.formula.usual_terms for x in plan.reductions))
    sweeping = (x for x in plan.reductions if operands_of(x.formula) and 2 * x.formula.usual_terms > length)
    if length > LONGEST_KEPT_ROW and not any(sweeping):
        return False
    target = plan.groups[0].target
    is_small = length <= LONGEST_KEPT_ROW and length * size(first.to_root) <= _LITTLE_WORK
    return bool(is_small or all(teams(x.formula, target) >= target.sm_count // 2 for x in plan.reductions))


def _waits_for_itself(plan: _Plan, home: Mapping[Stage, _Plan]) -> bool:
    """Whether it needs another launch, which in turn needs one of its results."""

    def readers(each: _Plan) -> set[_Plan]:
        stages = (x for stage in each.members for x in stage.schedule.computed_readers(stage))
        return {plan if x in plan.members else home[x] for x in stages if x in home} - {each}

    later = after_their_needs(readers(plan), lambda each: [] if each is plan else readers(each))
    return plan in later


def _carried_out(plan: _Plan) -> Group:
    """A stored stage that reduces, or that the launch reads, becomes a copy of a value on the chip."""
    schedule, axes, stored = plan.root.schedule, dict(plan.members), list[Stage]()
    for stage in reversed(plan.stored):
        readers = schedule.computed_readers(stage)
        inside = [reader for reader in readers if reader in axes]
        is_needed = stage.stays_stored or stage is plan.root or len(inside) < len(readers)
        if is_needed:
            stored.append(stage)
        if is_needed and (inside or stage.formula.combiner):
            value = schedule[schedule.cache_write(stage, "global", inside)]
            stage, axes[value] = value, axes[stage]
        if not stage.formula.combiner and stage not in stored:
            stage.compute_inline()
            del axes[stage]

    def member(stage: Stage) -> Member:
        formula, to_root = stage.written_out, axes[stage]
        if stage in stored and stage is not plan.root:
            formula = replace(formula.at(to_root), axes=tuple(to_root.values()))
        return Member(stage.name, formula, to_root)

    reductions = tuple(member(stage) for stage in in_place_order(axes) if stage not in stored)
    companions = tuple(member(stage) for stage in reversed(stored) if stage is not plan.root)
    return replace(plan.groups[0], root=member(plan.root), inside=reductions, companions=companions)
