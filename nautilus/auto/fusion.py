"""Decides which stages share a launch, and gives each group its rule."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from nautilus.auto.chains import Chain, find_chain, obstacle
from nautilus.auto.companions import detach_outputs, find_companions, is_loose
from nautilus.auto.maps import SHORT_REDUCTION, MapRule, TransposeRule, crossing_reads
from nautilus.auto.options import Options
from nautilus.auto.register_tiles import RegisterTileRule
from nautilus.auto.relations import (
    contraction_before,
    may_join,
    own_axes,
    read_alike,
    read_as,
    readers_of,
    reads,
    stored_together,
)
from nautilus.auto.rolling import StreamRule
from nautilus.auto.rolling_products import product_rule
from nautilus.auto.rows import RowRule
from nautilus.auto.rule import Group, Member, Rule
from nautilus.auto.simplification import simplify
from nautilus.auto.structure import Contraction, contiguous_axis, hidden_groups, largest_read, size
from nautilus.auto.tensor_cores import TensorCoreRule, instructions_for, operand_type
from nautilus.ir import expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.formula import Formula
from nautilus.target import Target

_ENOUGH_THREADS = 16_384  # to keep a GPU busy without sharing reductions out
_LONGEST_FUSED_ROW = 32_768  # when there are too few rows to fill the GPU


def divide(
    outputs: Tensor | Iterable[Tensor], target: Target, options: Options
) -> tuple[Schedule, list[Rule]]:
    """The steps that every schedule of the space starts with, and a rule for each launch, in order."""

    def rules_after(schedule: Schedule) -> list[Rule]:
        if options.allows("fusion"):
            simplify(schedule, options)
            _regroup(schedule, options)
        return list(rules_for(schedule, target, options))[::-1]

    rules = rules_after(plain := Schedule(outputs))
    if len(plain.outputs) > 1 and options.allows("fusion"):
        values = detach_outputs(joint := Schedule(plain.outputs))
        fewer = rules_after(joint) if values else rules
        if len(fewer) < len(rules) and not any(rule.group.root.name in values for rule in fewer):
            return joint, fewer
    return plain, rules


def _regroup(schedule: Schedule, options: Options) -> None:
    """A reduction that is a contraction within each group of an axis, and in no chain, becomes one."""
    for stage, formula in (formulas := schedule.expanded()).items():
        if found := hidden_groups(formula):
            chains = filter(None, (_chain_under(root, formulas) for root in formulas))
            if all(member.name != stage.name for chain, _ in chains for member in chain.members):
                schedule.regroup(stage, *found)
                simplify(schedule, options)
                return _regroup(schedule, options)
    return None


def _row_chain(
    root: Stage,
    formulas: Mapping[Stage, Formula],
    target: Target,
    companions: Sequence[Member],
    taken: Collection[str],
) -> list[Member]:
    """The reductions over the same rows that only the root, its companions or one another read."""
    joined, members = stored_together(root, formulas, companions), list[Member]()
    rows = set(joined[root]) if formulas[root].combiner else None
    for stage, formula in reversed(list(formulas.items())[: list(formulas).index(root)]):
        is_free = stage.name not in taken and may_join(stage) and readers_of(stage, formulas)
        if not (formula.combiner and is_free) or Contraction.of(formula):
            continue
        to_root = read_alike(stage, formulas, joined)
        if not to_root or rows not in (None, set(to_root.values())):
            continue
        alone = size(to_root) == root.tensor.size and not members and not formulas[root].combiner
        longest = max(size(formula.reduce_axes), root.tensor.size // size(to_root))
        lengths = [size(formulas[other].reduce_axes) for other in joined]
        across = contiguous_axis(largest_read(formula.term)) in formula.axes  # then a warp takes many rows
        teams = size(to_root) // (target.warp_size if across else 1)
        if alone or teams >= target.sm_count // 2 or max(longest, *lengths) <= _LONGEST_FUSED_ROW:
            joined[stage], rows = to_root, set(to_root.values())
            members.insert(0, Member(stage.name, formula, to_root))
    return members


def _gather(
    root: Stage,
    loose: Sequence[Stage],
    formulas: Mapping[Stage, Formula],
    target: Target,
    taken: Collection[str],
) -> tuple[list[Member], list[Member]]:
    """The reductions that are computed inside the root's launch, and those of `loose` that it stores too."""
    free = [stage for stage in loose if not contraction_before(stage, formulas)]
    found = list(find_companions(root, free, formulas)) if free else []
    whole = [member for member in found if size(member.formula.axes) == root.tensor.size]
    for companions in whole, []:
        if not formulas[root].combiner and (before := contraction_before(root, formulas, companions)):
            return [before], companions
    inside = _row_chain(root, formulas, target, found, taken)
    rows = set(inside[0].to_root.values()) if inside else None
    if all(member in whole or set(member.formula.axes) == rows for member in found):
        return inside, found
    return _row_chain(root, formulas, target, whole, taken), whole


def _chain_under(
    root: Stage, formulas: Mapping[Stage, Formula], taken: Collection[str] = ()
) -> tuple[Chain, list[Member]] | None:
    """The chain that ends in this stage, or in a sum that only it reads, element for element."""
    own = own_axes(formulas[root])
    for host in [root] if formulas[root].combiner else reversed(list(formulas)):
        to_root = own if host is root else read_as(host, formulas, root, own)
        sole = host is root or (readers_of(host, formulas) == [root] and may_join(host))
        if not sole or to_root is None or set(to_root.values()) != set(own) or obstacle(host, formulas):
            continue
        chain = find_chain(host, formulas)
        if (
            chain
            and not any(member.name in taken for member in chain.members)
            and not _waits_for_itself(root, chain, formulas)
            and all(
                read_as(host.schedule[member.name], formulas, root, own)
                == {axis: to_root[theirs] for axis, theirs in member.to_root.items() if theirs in to_root}
                for member in chain.rolled
                if host is not root and root in readers_of(host.schedule[member.name], formulas)
            )
        ):
            return chain, [
                *chain.members[:-1],
                *([] if host is root else [replace(chain.host, to_root=to_root)]),
            ]
    return None


def _waits_for_itself(root: Stage, chain: Chain, formulas: Mapping[Stage, Formula]) -> bool:
    """Whether the launch would need a stage outside it, which in turn needs one of its reductions."""
    members = {root.schedule[member.name] for member in chain.members} | {root}
    waiting: set[Stage] = set()
    for stage, formula in formulas.items():
        if stage not in members and any(reads(formula, other) for other in members | waiting):
            waiting.add(stage)
    return any(reads(formulas[member], other) for member in members for other in waiting)


def rules_for(
    schedule: Schedule, target: Target, options: Options, only: Collection[str] | None = None
) -> Iterator[Rule]:
    """One rule for each group, from the last group to the first."""

    def finish(begun: Schedule, names: Collection[str]) -> None:
        plainer = replace(options, disable=(*options.disable, "split", "reduction_fusion"))
        for rule in reversed(list(rules_for(begun, target, plainer, names))):
            rule.apply(begun, rule.best_guesses(1)[0])

    formulas = schedule.expanded()
    may_chain = options.allows("fusion") and options.allows("reduction_fusion") and not options.strict
    taken = {stage.name for stage in formulas if only is not None and stage.name not in only}
    loose = _loose_outputs(formulas, may_chain) if only is None and len(schedule.outputs) > 1 else []
    claimed = _claim_chains_of_scores(formulas, taken) if may_chain else {}
    names: dict[object, str] = dict(schedule.names.items())
    for stage in dict.fromkeys([*loose, *reversed(list(formulas))]):
        formula, companions = formulas[stage], list[Member]()
        needed = stage.tensor in schedule.outputs or readers_of(stage, formulas)
        if (stage.name in taken and stage not in claimed) or not stage.tensor.size or not needed:
            continue
        chain, inside = (
            claimed.get(stage) or (may_chain and _chain_under(stage, formulas, taken)) or (None, [])
        )
        taken.add(stage.name)
        if not chain and options.allows("fusion") and not Contraction.of(formula):
            others = [other for other in loose if stage in loose and other.name not in taken]
            inside, companions = _gather(stage, others, formulas, target, taken)
        taken.update(member.name for member in (*inside, *companions))
        root = Member(stage.name, formula, own_axes(formula))
        group = Group(root, tuple(inside), stage.tensor.dtype, names, target, options, tuple(companions))
        yield (
            (product_rule(group, chain, finish) or StreamRule(group, chain, finish))
            if chain
            else _rule(group)
        )


def _claim_chains_of_scores(
    formulas: Mapping[Stage, Formula], taken: set[str]
) -> dict[Stage, tuple[Chain, list[Member]]]:
    """By root. They choose first, since a reduction that went elsewhere would have their scores stored."""
    claimed = {}
    for root in reversed(list(formulas)):
        found = _chain_under(root, formulas, taken) if root.name not in taken else None
        if found and found[0].scores:
            claimed[root] = found
            taken.update([root.name, *(member.name for member in found[1])])
    return claimed


def _loose_outputs(formulas: Mapping[Stage, Formula], may_chain: bool) -> list[Stage]:
    """Those that may share a launch. The largest come first, since they can store the smaller."""
    loose = (
        stage
        for stage, formula in formulas.items()
        if is_loose(stage, formula) and not crossing_reads(formula)
    )
    unchained = [stage for stage in loose if not (may_chain and _chain_under(stage, formulas))]
    return sorted(unchained, key=lambda stage: stage.tensor.size)[::-1]


def _rule(group: Group) -> Rule:
    if not group.reductions:
        return TransposeRule(group) if crossing_reads(group.root.formula) else MapRule(group)
    if contraction := Contraction.of(group.reductions[0].formula):
        dtype = operand_type(group.reductions[0].formula, contraction, group.options.tf32)
        if dtype and instructions_for(group.target, group.options):
            return TensorCoreRule(group, contraction, dtype)
        return RegisterTileRule(group, contraction)
    elements = size(group.root.formula.axes)
    return (
        MapRule(group)
        if all(_suits_one_thread(member, elements) for member in group.reductions)
        else RowRule(group)
    )


def _suits_one_thread(member: Member, elements: int) -> bool:
    formula = member.formula
    terms = size(formula.reduce_axes)
    along_memory = contiguous_axis(largest_read(formula.term)) in formula.reduce_axes
    slow = any(isinstance(node, expr.Op) and node.name in expr.FUNCTIONS for node in expr.walk(formula.term))
    few = along_memory or slow or elements < _ENOUGH_THREADS
    return size(formula.axes) == elements and terms <= (8 if few else SHORT_REDUCTION)
