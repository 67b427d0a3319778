"""Decides which stages are inlined and which share a launch, and gives each group its rule."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from nautilus.auto.chains import WIDEST, Chain, find_chain, obstacle
from nautilus.auto.maps import SHORT_REDUCTION, MapRule, TransposeRule, crossing_reads
from nautilus.auto.options import Options
from nautilus.auto.register_tiles import RegisterTileRule
from nautilus.auto.rolling import StreamRule
from nautilus.auto.rolling_products import product_rule
from nautilus.auto.rows import RowRule
from nautilus.auto.rule import Group, Member, Rule
from nautilus.auto.structure import Contraction, axis_map, contiguous_axis, largest_read, size
from nautilus.auto.tensor_cores import TensorCoreRule, instructions_for, operand_type
from nautilus.errors import ScheduleError
from nautilus.ir import expr
from nautilus.ir.index import Var
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.formula import Formula
from nautilus.schedule.inlining import MAX_INLINED_OPERATIONS
from nautilus.schedule.operands import common_factor
from nautilus.target import Target

_MOST_REPEATED_NODES = 200  # that inlining may add by writing a formula out more than once
_MOST_REPEATED_READS = 32  # of memory, for one element
_MOST_INLINED_DEPTH, _MOST_INLINED_OPERATIONS = 100, 500  # lowering time grows with both
_GLANCE = 32  # times fewer elements than there are
_ENOUGH_THREADS = 16_384  # to keep a GPU busy without sharing reductions out
_LONGEST_FUSED_ROW = 32_768  # when there are too few rows to fill the GPU


def simplify(schedule: Schedule, options: Options) -> None:
    """The steps that every schedule of the space starts with."""
    if not options.allows("fusion"):
        return
    _inline(schedule)
    for stage, formula in schedule.expanded().items():
        if (found := common_factor(formula)) and not options.strict:
            # Worth a stage where it frees a contraction's operands, or a reduction that waits for another.
            held = found[1].value() if formula.combiner == "add" else found[0]
            if Contraction.of(formula) or any(schedule.producer(load.source) for load in expr.loads(held)):
                schedule.factor_out(stage)
    _inline(schedule)
    if options.allows("reduction_fusion") and not options.strict:
        _recompute_glances(schedule)


def _recompute_glances(schedule: Schedule) -> None:
    """A contraction should not be stored for the sake of a map that looks at a few of its elements."""
    formulas = schedule.expanded()
    for stage, formula in formulas.items():
        readers = _readers(stage, formulas) if Contraction.of(formula) and _may_join(stage) else []
        maps = [reader for reader in readers if not formulas[reader].combiner]
        if len(maps) < len(readers) and all(
            _GLANCE * reader.tensor.size < stage.tensor.size for reader in maps
        ):
            for reader in maps:
                with contextlib.suppress(ScheduleError):  # it may look in several places
                    schedule.recompute(stage, reader)


def _inline(schedule: Schedule) -> None:
    formulas = schedule.expanded()
    for stage in schedule.stages:
        formula = formulas.get(stage)
        if not formula or stage.compared or stage.tensor in schedule.outputs:
            continue
        if formula.combiner:
            if not (stage.is_short_reduction and _outgrows_its_readers(stage, formulas)):
                continue
            formula = formula.term_by_term()
        if _is_cheap_to_inline(stage, formula, formulas) and not _is_better_as_epilogue(stage, formulas):
            stage.compute_inline()
            formulas = schedule.expanded()


def _is_cheap_to_inline(stage: Stage, formula: Formula, formulas: Mapping[Stage, Formula]) -> bool:
    nodes = sum(isinstance(node, expr.Op | expr.Load) for node in expr.walk(formula.term))
    operations, copies = expr.measure(formula.term)[1], 0
    for reader in _readers(stage, formulas):
        own = formulas[reader]
        places = [
            dict(zip(formula.axes, x.indices, strict=True)) for x in own.loads if x.source is stage.tensor
        ]
        copies += len(places)
        if formula.depth + own.depth > _MOST_INLINED_DEPTH:
            return False
        if operations * expr.measure(own.term)[1] > MAX_INLINED_OPERATIONS:  # it may stand at every leaf
            return False
        if len(places) > 1:
            reads = {expr.substitute(load, place) for load in formula.loads for place in places}
            if len(reads) > max(_MOST_REPEATED_READS, len(places)):
                return False
    return operations <= _MOST_INLINED_OPERATIONS and nodes * (copies - 1) <= _MOST_REPEATED_NODES


def _outgrows_its_readers(stage: Stage, formulas: Mapping[Stage, Formula]) -> bool:
    """As the distances between all pairs of points do, which are better computed where they are used."""
    largest = max(tensor.size for tensor in stage.schedule.outputs + stage.tensor.operands)
    readers = _readers(stage, formulas)
    return stage.tensor.size > _GLANCE * largest and all(formulas[reader].combiner for reader in readers)


def _is_better_as_epilogue(stage: Stage, formulas: Mapping[Stage, Formula]) -> bool:
    """Between two contractions it is computed once at the end of the first, not once a tile in the second."""
    before = _contraction_before(stage, formulas)
    after = [found for reader in _readers(stage, formulas) if (found := Contraction.of(formulas[reader]))]
    if not (before and after):
        return False
    return (
        max(size(before.formula.reduce_axes), min(after[0].shape[:2])) > WIDEST
    )  # else they can be one chain


def _readers(stage: Stage, formulas: Mapping[Stage, Formula]) -> list[Stage]:
    return [
        other for other, formula in formulas.items() if any(x.source is stage.tensor for x in formula.loads)
    ]


def _contraction_before(root: Stage, formulas: Mapping[Stage, Formula]) -> Member | None:
    """A contraction that only this stage reads, element for element."""
    for stage, formula in reversed(list(formulas.items())):
        if Contraction.of(formula) and _readers(stage, formulas) == [root] and _may_join(stage):
            to_root = _read_as(stage, formulas, root, _own_axes(formulas[root]))
            if to_root is not None and set(to_root.values()) == set(_own_axes(formulas[root])):
                return Member(stage.name, formula, to_root)
    return None


def _may_join(stage: Stage) -> bool:
    return stage.tensor not in stage.schedule.outputs and stage.tensor.size > 0


def _own_axes(formula: Formula) -> dict[Var, Var]:
    return {axis: axis for axis in formula.axes if axis.extent != 1}


def _read_as(
    stage: Stage, formulas: Mapping[Stage, Formula], reader: Stage, to_root: Mapping[Var, Var]
) -> dict[Var, Var] | None:
    """The stage's axes as the root's, if `reader` reads it in one way, through axes of the root."""
    reads = [load for load in formulas[reader].loads if load.source is stage.tensor]
    to_reader = axis_map(reads[0], formulas[stage]) if len(reads) == 1 else None
    if to_reader is None or not set(to_reader.values()) <= to_root.keys():
        return None
    return {axis: to_root[theirs] for axis, theirs in to_reader.items()}


def _row_chain(root: Stage, formulas: Mapping[Stage, Formula], target: Target) -> list[Member]:
    """The reductions over the same rows that only the root, or one another, read."""
    joined: dict[Stage, Mapping[Var, Var]] = {root: _own_axes(formulas[root])}
    rows = set(joined[root]) if formulas[root].combiner else None
    for stage, formula in reversed(list(formulas.items())):
        readers = _readers(stage, formulas)
        if not (formula.combiner and readers and _may_join(stage)) or Contraction.of(formula):
            continue
        maps = [
            _read_as(stage, formulas, reader, joined[reader]) if reader in joined else None
            for reader in readers
        ]
        if (
            maps[0] is None
            or any(other != maps[0] for other in maps)
            or rows not in (None, set(maps[0].values()))
        ):
            continue
        alone = size(maps[0]) == root.tensor.size and len(joined) == 1 and not formulas[root].combiner
        longest = max(size(formula.reduce_axes), root.tensor.size // size(maps[0]))
        lengths = [size(formulas[other].reduce_axes) for other in joined]
        across = contiguous_axis(largest_read(formula.term)) in formula.axes  # then a warp takes many rows
        teams = size(maps[0]) // (target.warp_size if across else 1)
        if maps[0] and (
            alone or teams >= target.sm_count // 2 or max(longest, *lengths) <= _LONGEST_FUSED_ROW
        ):
            joined[stage], rows = maps[0], set(maps[0].values())
    return [
        Member(stage.name, formula, joined[stage]) for stage, formula in formulas.items() if stage in joined
    ][:-1]


def _chain_under(root: Stage, formulas: Mapping[Stage, Formula]) -> tuple[Chain, list[Member]] | None:
    """The chain that ends in this stage, or in a sum that only it reads, element for element."""
    own = _own_axes(formulas[root])
    for host in [root] if formulas[root].combiner else reversed(list(formulas)):
        to_root = own if host is root else _read_as(host, formulas, root, own)
        sole = host is root or (_readers(host, formulas) == [root] and _may_join(host))
        if not sole or to_root is None or set(to_root.values()) != set(own) or obstacle(host, formulas):
            continue
        if (chain := find_chain(host, formulas)) and all(
            _read_as(host.schedule[member.name], formulas, root, own)
            == {axis: to_root[theirs] for axis, theirs in member.to_root.items() if theirs in to_root}
            for member in chain.rolled
            if host is not root and root in _readers(host.schedule[member.name], formulas)
        ):
            return chain, [
                *chain.members[:-1],
                *([] if host is root else [replace(chain.host, to_root=to_root)]),
            ]
    return None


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
    for stage, formula in reversed(list(formulas.items())):
        needed = stage.tensor in schedule.outputs or _readers(stage, formulas)
        if stage.name in taken or not stage.tensor.size or not needed:
            continue
        chain, inside = (may_chain and _chain_under(stage, formulas)) or (None, [])
        if not chain and options.allows("fusion") and not Contraction.of(formula):
            before = None if formula.combiner else _contraction_before(stage, formulas)
            inside = [before] if before else _row_chain(stage, formulas, target)
        taken.update(member.name for member in inside)
        root = Member(stage.name, formula, _own_axes(formula))
        group = Group(root, tuple(inside), stage.tensor.dtype, dict(schedule.names.items()), target, options)
        yield (
            (product_rule(group, chain, finish) or StreamRule(group, chain, finish))
            if chain
            else _rule(group)
        )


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
