"""The stages of one launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nautilus.auto.options import Options
from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.passes import Passes, Unit
from nautilus.schedule.safety import Safety
from nautilus.target import Target


@dataclass(frozen=True)
class Group:
    """A stage that is stored, and the reductions that are computed inside its launch."""

    root: Member
    inside: tuple[Member, ...]
    result_type: str
    names: Mapping[Any, str]  # of tensors
    target: Target
    options: Options
    safety: Safety
    companions: tuple[Member, ...] = ()  # other outputs that the launch stores
    passes: tuple[Passes, ...] = ()  # over those of its scores that other launches compute too

    @property
    def unit(self) -> Unit | None:
        """That must compute its scores, so that they get the same bits as in those launches."""
        return next((own.unit for own in self.passes if own.unit), None)

    @property
    def members(self) -> tuple[Member, ...]:
        return (*self.inside, *self.companions, self.root)

    @property
    def reductions(self) -> list[Member]:
        return [member for member in self.members if member.formula.combiner]

    @property
    def may_reorder(self) -> bool:
        formulas = [member.formula for member in self.members if member.formula.rounds_by_order]
        return not (formulas and self.options.strict) and all(map(self.safety.may_reorder, formulas))
