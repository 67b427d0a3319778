"""Decides which stages share a launch, and gives each group its rule."""

from __future__ import annotations

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from nautilus.auto.group import Group
from nautilus.auto.merging import is_streaming, merge_launches
from nautilus.auto.options import Options
from nautilus.auto.rules.choice import rule_for
from nautilus.auto.rules.convolutions import convolution_rule
from nautilus.auto.rules.rule import Choice, Knobs, Rule
from nautilus.auto.rules.transposes import Crossing
from nautilus.auto.tactics.epilogue import store_companions
from nautilus.auto.tactics.multiply import instructions_for
from nautilus.graph.fusion import members_with, recurrence_before
from nautilus.graph.images import turn_images
from nautilus.graph.linear_work import linearize
from nautilus.graph.multi_output import detach_outputs, is_loose, neighbours
from nautilus.graph.padding import pad_stored_operands, unpadded
from nautilus.graph.patterns.chain_finder import find_endings
from nautilus.graph.patterns.chains import Chain, Ending
from nautilus.graph.patterns.convolutions import longest_tail
from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.passes import Passes
from nautilus.graph.patterns.relations import own_axes, readers_of
from nautilus.graph.patterns.structure import Contraction
from nautilus.graph.simplify import simplify
from nautilus.ir.expr import FALSE
from nautilus.ir.ordering import after_their_needs
from nautilus.ir.tensor import Scatter
from nautilus.schedule import Schedule, Stage, provenance
from nautilus.schedule.canonical import form_of
from nautilus.schedule.formula import Formula
from nautilus.schedule.safety import Safety
from nautilus.schedule.uses import in_place_order
from nautilus.target import Target

_MOST_MERGED, _MOST_UNREPEATED = 128, 4  # launches of a program, and equal ones among them


@dataclass(frozen=True, eq=False)
class DistinctLaunch:
    """Groups of one canonical form. The rule schedules the first, and the others repeat it."""

    rule: Rule
    key: Hashable  # equal where knobs mean the same, and give the same code
    groups: list[Group]
    schedule: Schedule

    @property
    def name(self) -> str:
        return self.rule.group.root.name

    @cached_property
    def knobs(self) -> list[tuple[str, tuple[Choice, ...]]]:
        """Those that have a choice."""
        return [(name, choices) for name, choices in self.rule.knobs.items() if len(choices) > 1]

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        self.rule.apply(schedule, knobs)
        store_companions(schedule, self.rule.group)

    def excerpt(self) -> Schedule:
        """A schedule of the first group alone."""
        schedule = self.schedule
        members = [schedule[member.name] for member in self.rule.group.members]
        stages = after_their_needs(
            members, lambda x: [y for y in schedule.uses.sources(x.formula) if y.inlined]
        )
        return schedule.excerpt(list(stages), _results(self.rule.group, schedule))


@dataclass(frozen=True, eq=False)
class Partition:
    schedule: Schedule  # with the steps that come before any rule's, such as inlining
    launches: list[DistinctLaunch]  # in order
    target: Target
    options: Options

    def begin(self) -> Schedule:
        schedule = Schedule(self.schedule.outputs)
        schedule.strict, schedule.max_workspace = self.options.strict, self.options.max_workspace
        for step in self.schedule.trace:
            schedule.apply(step)
        return schedule

    def schedule_with(self, knobs_of: Callable[[DistinctLaunch], Knobs]) -> Schedule:
        schedule = self.begin()
        for launch in self.launches:
            for group in launch.groups[1:]:
                inside = [member.name for member in group.inside]
                schedule[group.root.name].repeat(launch.name, *[inside] * bool(inside))
        for launch in self.launches:
            launch.apply(schedule, knobs_of(launch))
        return schedule

    @cached_property
    def launch_of(self) -> dict[str, DistinctLaunch]:
        """By the name of each group's root."""
        return {group.root.name: launch for launch in self.launches for group in launch.groups}

    @cached_property
    def stored(self) -> set[str]:
        groups = (group for launch in self.launches for group in launch.groups)
        members = (member for group in groups for member in (group.root, *group.companions))
        return {unpadded(self.schedule[member.name]).name for member in members}

    @cached_property
    def homes(self) -> dict[Stage, list[Group]]:
        """The groups that compute each stage, in the order of the stages. An inlined one may have several."""
        found: dict[Stage, list[Group]] = {stage: [] for stage in self.schedule.stages}
        for group in (group for launch in self.launches for group in launch.groups):
            for stage in self.computed_in(group):
                found[stage].append(group)
        return {stage: groups for stage, groups in found.items() if groups}

    def computed_in(self, group: Group) -> list[Stage]:
        own = ([self.schedule[member.name], *self.inlined_into(member.name)] for member in group.members)
        return list(dict.fromkeys(stage for stages in own for stage in stages))

    def inlined_into(self, name: str) -> list[Stage]:
        return self._inlined.get(self.schedule[name], [])

    @cached_property
    def _inlined(self) -> dict[Stage, list[Stage]]:
        return provenance.inlined_into(self.schedule)


def divide(fresh: Callable[[], Schedule], target: Target, options: Options) -> Partition:
    """Fuses what it may, apart from the stages that the options store. `fresh` gives the plain loop nest."""

    def groups_after(schedule: Schedule) -> list[tuple[Group, Chain | None]]:
        schedule.strict, schedule.max_workspace = options.strict, options.max_workspace
        for stage in map(schedule.__getitem__, options.store):
            if not stage.is_output:
                stage.compute_root()
        linearize(schedule, options.atomics, options.allows("split"))
        passes: dict[str, Passes] = {}
        if options.allows("fusion"):
            has_cores = bool(instructions_for(target, options))
            may_split, may_cut = options.allows("split"), options.allows("pieces")
            passes = simplify(schedule, options.fused, options.allows_chains, may_split, has_cores, may_cut)
            if options.allows("padding"):
                pad_stored_operands(schedule)
            if options.allows("padding") and options.allows("halos") and instructions_for(target, options):
                turn_images(schedule)
        groups = [(_with(x, passes), chain) for x, chain in _groups(schedule, target, options, None)][::-1]
        return _merged(groups, schedule) if options.allows("fusion") else groups

    groups = groups_after(schedule := fresh())
    if len(schedule.outputs) > 1 and options.allows("fusion"):
        values = set(detach_outputs(joint := fresh()))
        fewer = groups_after(joint) if values else groups
        if len(fewer) < len(groups) and not any(group.root.name in values for group, _ in fewer):
            schedule, groups = joint, fewer

    alike: dict[Hashable, list[tuple[Group, Chain | None]]] = defaultdict(list)
    on_chip = {schedule[member.name] for group, _ in groups for member in group.inside}
    for group, chain in groups:
        alike[_key(group, schedule, on_chip)].append((group, chain))
    launches, stored = [], set(options.store)
    for key, own in alike.items():
        own.sort(key=lambda pair: schedule[pair[0].root.name].place)
        rule = rule_for(*own[0], _finisher(target, options))
        full_key = key, type(rule), *rule.knobs.items()
        launches.append(DistinctLaunch(rule, full_key, [group for group, _ in own], schedule))
        if not _can_walk(rule, own[0][1]):
            stored.update(name for group, chain in own for name in _scores_in(group, chain, schedule))
    if stored != set(options.store):
        return divide(fresh, target, replace(options, store=stored))
    return Partition(schedule, launches, target, options)


def _with(group: Group, passes: Mapping[str, Passes]) -> Group:
    return replace(group, passes=tuple(passes[x.name] for x in group.members if x.name in passes))


def _can_walk(rule: Rule, chain: Chain | None) -> bool:
    """False for a pass that does not fit the GPU, and for scores that are bound to a unit but in no pass."""
    if chain and chain.walks_in_rows:
        return bool(rule.sample(1, random.Random(0)))
    return not rule.group.unit


def _scores_in(group: Group, chain: Chain | None, schedule: Schedule) -> list[str]:
    """As the program names them."""
    own = (schedule[member.name] for member in (chain.products if chain else ()))
    return [schedule.names[stage.stem] for stage in [x.scores for x in group.passes] or own]


def _merged(groups: list[tuple[Group, Chain | None]], schedule: Schedule) -> list[tuple[Group, Chain | None]]:
    """A launch with several results cannot be repeated, so the layers of a long program stay as they are."""
    streaming = [group for group, chain in groups if not chain and is_streaming(group, schedule)]
    if len(streaming) < 2 or len(groups) > _MOST_MERGED:
        return groups
    if len(streaming) > _MOST_UNREPEATED:
        keys = [_key(group, schedule, ()) for group in streaming]
        streaming = [x for x, key in zip(streaming, keys, strict=True) if keys.count(key) <= _MOST_UNREPEATED]
    homes = merge_launches(streaming, [group for group, _ in groups], schedule)
    merged = ((homes.get(group.root.name, group), group, chain) for group, chain in groups)
    return [(home, chain) for home, group, chain in merged if home.root.name == group.root.name]


def _key(group: Group, schedule: Schedule, on_chip: Collection[Stage]) -> Hashable:
    """Equal where one group can repeat another."""
    members, results = {schedule[member.name] for member in group.members}, _results(group, schedule)
    form = form_of(results, lambda _, source: source in members)
    is_whole = len(results) == 1 and all(tensor.size for tensor in form.tensors)
    is_whole &= all(stage.written_out.where is not FALSE for stage in members)
    is_whole &= not any(stage.tensor.old or stage.formula.put for stage in members)
    # Another launch stores only a copy of what it keeps on the chip, which a repeat could not be given.
    given = filter(None, map(schedule.producer, form.tensors))
    is_whole &= not any(x in on_chip and x not in members and not x.is_output for x in given)
    wide = tuple(bool(schedule.uses.wide_result(stage.tensor)) for stage in form.stages)
    manner = tuple((bool(x.tensor.old), isinstance(x.tensor, Scatter), x.is_atomic) for x in form.stages)
    return form.key, wide, manner, group.unit, None if is_whole else group.root.name


def _results(group: Group, schedule: Schedule) -> list[Stage]:
    """The members that are needed outside the launch, the root first."""
    members = [schedule[member.name] for member in reversed(group.members)]
    return [x for x in members if x.is_output or schedule.computed_readers(x).keys() - set(members)]


def _finisher(target: Target, options: Options) -> Callable[[Schedule, Collection[str]], None]:
    """Schedules the stages that a rule has added and left, such as those that merge partial results."""

    def finish(begun: Schedule, names: Collection[str]) -> None:
        groups = _groups(begun, target, options.without("split", "reduction_fusion"), names)
        for rule in [rule_for(group, chain, finish) for group, chain in groups][::-1]:
            rule.apply(begun, rule.best_guesses(1)[0])

    return finish


def _groups(
    schedule: Schedule, target: Target, options: Options, only: Collection[str] | None
) -> Iterator[tuple[Group, Chain | None]]:
    """From the last to the first, each with its chain if it has one."""
    formulas = schedule.expanded() if only is None else schedule.formulas
    stages = list(formulas) if only is None else in_place_order(map(schedule.__getitem__, only))
    endings = find_endings(formulas, options.allows("split")) if options.allows_chains else {}
    around = (source for stage in stages for source in schedule.uses.sources(stage.written_out))
    taken = {stage.name for stage in around if only is not None and stage.name not in only}
    loose = _loose_outputs(formulas, endings) if only is None and len(schedule.outputs) > 1 else []
    near = neighbours(loose, formulas)
    names, safety = schedule.names, Safety(schedule)

    def free_ending(root: Stage) -> Ending | None:
        own = endings.get(root, ()) if root.formula.is_pure else ()
        return next((ending for ending in own if taken.isdisjoint(ending.names)), None)

    def group_of(stage: Stage, inside: Iterable[Member], companions: Iterable[Member] = ()) -> Group:
        root, dtype = Member(stage.name, stage.written_out, own_axes(stage.written_out)), stage.tensor.dtype
        return Group(root, tuple(inside), dtype, names, target, options, safety, tuple(companions))

    tails: dict[Stage, Group] = {}  # of convolutions, by root
    for stage in stages if only is None and options.allows_chains else ():
        tail = longest_tail(stage, formulas, options.allows("split"))
        if tail and taken.isdisjoint(member.name for member in tail.members):
            group = group_of(last := schedule[tail.members[-1].name], tail.inside)
            if convolution_rule(group, _finisher(target, options)):
                tails[last] = group
                taken.update(member.name for member in tail.members)

    # Chains with scores choose next, since a reduction that went elsewhere would have their scores stored.
    # Of those, the ones that walk come first: what a chain by tiles takes as its scores may be their host.
    claimed: dict[Stage, Ending] = {}
    for by_tiles, stage in itertools.product((False, True), reversed(stages)):
        ending = None if stage.name in taken else free_ending(stage)
        if ending and ending.chain.scores and ending.chain.by_tiles <= by_tiles:
            claimed[stage] = ending
            taken.update([stage.name, *ending.names])

    for stage in dict.fromkeys([*loose, *reversed(stages)]):
        formula = stage.written_out
        needed = stage.is_output or readers_of(stage, formulas)
        if stage in tails and needed:
            yield tails[stage], None
        if (stage.name in taken and stage not in claimed) or not stage.tensor.size or not needed:
            continue
        ending = claimed.get(stage) or free_ending(stage)
        taken.add(stage.name)
        inside, companions = list(ending.inside if ending else ()), list[Member]()
        if not ending and options.allows("fusion") and not formula.carried:
            inside = recurrence_before(stage, formulas, taken)
        if (
            not (ending or inside or formula.carried)
            and options.allows("fusion")
            and not Contraction.of(formula)
        ):
            others = [other for other in near.get(stage, ()) if other.name not in taken]
            inside, companions = members_with(stage, others, formulas, target, taken)
        taken.update(member.name for member in (*inside, *companions))
        yield group_of(stage, inside, companions), ending.chain if ending else None


def _loose_outputs(formulas: Mapping[Stage, Formula], chained: Collection[Stage]) -> list[Stage]:
    """Those that may share a launch. The largest come first, since they can store the smaller."""
    loose = (
        stage
        for stage, formula in formulas.items()
        if is_loose(stage, formula) and not Crossing.of(formula) and stage not in chained
    )
    return sorted(loose, key=lambda stage: stage.tensor.size)[::-1]
