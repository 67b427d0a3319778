"""How stages read one another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.operand_types import operand_type
from nautilus.graph.patterns.structure import Contraction, largest_read, mapped, size
from nautilus.ir.access import axis_map, contiguous_axis
from nautilus.ir.index import Var
from nautilus.schedule import Stage
from nautilus.schedule.formula import Formula
from nautilus.schedule.safety import Safety
from nautilus.schedule.uses import in_place_order
from nautilus.target import Target

_MOST_PRODUCTS = 4  # in one launch; each needs registers for a whole tile


def reads(formula: Formula, stage: Stage) -> bool:
    return any(load.source is stage.tensor for load in formula.loads)


def readers_of(stage: Stage, formulas: Mapping[Stage, Formula]) -> list[Stage]:
    return [reader for reader in stage.schedule.computed_readers(stage) if reader in formulas]


def sources_of(stage: Stage, formulas: Mapping[Stage, Formula]) -> list[Stage]:
    return in_place_order(stage.schedule.uses.sources(formulas[stage]))


def contractions_before(
    root: Stage, formulas: Mapping[Stage, Formula], companions: Sequence[Member] = ()
) -> list[Member]:
    """Those that only this stage and its companions read, element for element, and that one rule can take."""
    stored, found = stored_together(root, formulas, companions), list[tuple[Member, Contraction]]()
    for stage in reversed(sources_of(root, formulas)):
        if (contraction := Contraction.of(formula := formulas[stage])) and may_join(stage):
            to_root = read_alike(stage, formulas, stored)
            if to_root is not None and set(to_root.values()) == set(stored[root]):
                found.append((Member(stage.name, formula, to_root), contraction))

    def kind(member: Member, contraction: Contraction) -> object:
        sides = [mapped(side, member.to_root) for side in (contraction.rows, contraction.columns)]
        return (
            sides,
            member.formula.term.dtype,
            operand_type(member, contraction, Safety(root.schedule)).dtype,
        )

    alike = found[:1] + [other for other in found[1:] if kind(*other) == kind(*found[0])]
    return [member for member, _ in alike[:_MOST_PRODUCTS]][::-1]


def stored_together(
    root: Stage, formulas: Mapping[Stage, Formula], companions: Sequence[Member]
) -> dict[Stage, Mapping[Var, Var]]:
    """Each with its axes as the root's."""
    return {root: own_axes(formulas[root]), **{root.schedule[x.name]: x.to_root for x in companions}}


def read_alike(
    stage: Stage, formulas: Mapping[Stage, Formula], group: Mapping[Stage, Mapping[Var, Var]]
) -> dict[Var, Var] | None:
    """The stage's axes as the root's, if only the group reads it, and all in one way."""
    first, *others = (
        read_as(stage, formulas, reader, group[reader]) if reader in group else None
        for reader in readers_of(stage, formulas)
    )
    return first if all(other == first for other in others) else None


def may_join(stage: Stage) -> bool:
    return not stage.stays_stored and stage.tensor.size > 0


def own_axes(formula: Formula) -> dict[Var, Var]:
    return {axis: axis for axis in formula.axes if axis.extent != 1}


def read_as(
    stage: Stage, formulas: Mapping[Stage, Formula], reader: Stage, to_root: Mapping[Var, Var]
) -> dict[Var, Var] | None:
    """The stage's axes as the root's, if `reader` reads it in one way, through axes of the root."""
    loads = [load for load in formulas[reader].loads if load.source is stage.tensor]
    to_reader = axis_map(loads[0], formulas[stage].axes) if len(loads) == 1 else None
    if to_reader is None or not loads[0].vars <= to_root.keys():
        return None
    return {axis: to_root[theirs] for axis, theirs in to_reader.items()}


def teams(formula: Formula, target: Target) -> int:
    """How many can share out a reduction's rows. Where memory runs across them, a warp takes many."""
    return size(formula.axes) // (target.warp_size if is_across(formula) else 1)


def is_across(formula: Formula) -> bool:
    """Whether a reduction's neighbours in memory belong to different rows."""
    return contiguous_axis(largest_read(formula.term)) in formula.axes


def are_side_by_side(reductions: Sequence[Member], names: Mapping[Any, str]) -> bool:
    """Whether they walk through memory alike and none waits for another, so that they can be split alike."""
    own = {member.name for member in reductions}
    walks = set()
    for member in reductions:
        along = contiguous_axis(largest_read(member.formula.term))
        walks.add((size(member.formula.reduce_axes), along and member.to_root.get(along)))
    waits = any(names.get(load.source) in own for member in reductions for load in member.formula.loads)
    return len(walks) == 1 and not waits
