"""Which reductions and outputs join a stage's launch, where no chain of reductions ends in it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from nautilus.graph.multi_output import find_companions
from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.relations import (
    are_side_by_side,
    contractions_before,
    is_across,
    may_join,
    own_axes,
    read_alike,
    readers_of,
    sources_of,
    stored_together,
    teams,
)
from nautilus.graph.patterns.structure import Contraction, size
from nautilus.graph.stages import operands_of
from nautilus.ir.access import axis_map
from nautilus.ir.expr import Load
from nautilus.schedule import Stage
from nautilus.schedule.formula import Formula
from nautilus.target import Target

_LONGEST_FUSED_ROW = 32_768  # when there are too few rows to fill the GPU
_SECTOR = 8  # elements


def members_with(
    root: Stage,
    loose: Sequence[Stage],
    formulas: Mapping[Stage, Formula],
    target: Target,
    taken: Collection[str],
) -> tuple[list[Member], list[Member]]:
    """The reductions that are computed inside the root's launch, and those of `loose` that it stores too."""
    free = [stage for stage in loose if not contractions_before(stage, formulas)]
    found = list(find_companions(root, free, formulas)) if free else []
    whole = [member for member in found if size(member.formula.axes) == root.tensor.size]
    for companions in whole, []:
        before = (
            []
            if formulas[root].combiner or formulas[root].put
            else contractions_before(root, formulas, companions)
        )
        if before and not any(member.name in taken for member in before):
            return before, companions
    inside = _over_same_rows(root, formulas, target, found, taken)
    rows = set(inside[0].to_root.values()) if inside else None
    if all(member in whole or set(member.formula.axes) == rows for member in found):
        return inside, found
    return _over_same_rows(root, formulas, target, whole, taken), whole


def _over_same_rows(
    root: Stage,
    formulas: Mapping[Stage, Formula],
    target: Target,
    companions: Sequence[Member],
    taken: Collection[str],
) -> list[Member]:
    """The reductions over the same rows that only the root, its companions or one another read."""
    joined, members = stored_together(root, formulas, companions), list[Member]()
    rows = set(joined[root]) if formulas[root].combiner else None
    waiting = {
        source for stage in joined for source in sources_of(stage, formulas) if source.place < root.place
    }
    while waiting:
        waiting.remove(stage := max(waiting, key=lambda each: each.place))
        formula = formulas[stage]
        is_free = stage.name not in taken and may_join(stage) and readers_of(stage, formulas)
        if not (formula.combiner and is_free) or Contraction.of(formula):
            continue
        to_root = read_alike(stage, formulas, joined)
        if not to_root or rows not in (None, set(to_root.values())):
            continue
        member = Member(stage.name, formula, to_root)
        elements = size(formulas[root].axes)
        only_finishes = size(to_root) == elements and not formulas[root].combiner
        can_split = only_finishes and are_side_by_side([member, *members], root.schedule.names)
        longest = max(formula.usual_terms, elements // size(to_root))
        lengths = [formulas[other].usual_terms for other in joined]
        # Only a reduction that reads it too is a reason to leave a long row to one block.
        is_swept = members or (operands_of(formula) and 2 * formula.usual_terms > longest)
        are_many = is_swept and teams(formula, target) >= target.sm_count // 2
        together = _SECTOR if is_across(formula) else 1  # the fewest rows that a block can take
        if can_split or are_many or max(longest, *lengths) * together <= _LONGEST_FUSED_ROW:
            joined[stage], rows = to_root, set(to_root.values())
            members.insert(0, member)
            waiting.update(sources_of(stage, formulas))
    return members


def recurrence_before(root: Stage, formulas: Mapping[Stage, Formula], taken: Collection[str]) -> list[Member]:
    """One that only this stage reads, element for element, perhaps from the end of its axis."""
    reader = formulas[root]
    for stage in [] if reader.combiner else sources_of(root, formulas)[::-1]:
        formula = formulas[stage]
        if (
            not formula.carried
            or stage.name in taken
            or not may_join(stage)
            or readers_of(stage, formulas) != [root]
        ):
            continue
        read, *others = (load for load in reader.loads if load.source is stage.tensor)
        subscripts = tuple(
            own.extent - 1 - at if own in formula.carried[0].vars and at.terms and at.terms[0][1] < 0 else at
            for own, at in zip(formula.axes, read.indices, strict=True)
        )
        to_root = axis_map(Load(read.source, subscripts), formula.axes)
        if not others and to_root and set(to_root.values()) == set(own_axes(reader)):
            return [Member(stage.name, formula, to_root)]
    return []
