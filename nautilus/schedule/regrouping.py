"""A reduction over other axes than it was written with, so that its operands ignore some of them.

With f = 4 * f_group + f', a read of `X[f // 4]` depends on the group alone. With x = 32 * x_group + x' and
d' = x' + d, a read of `R[x + d]` becomes `R[32 * x_group + d']`: the band is cut into rectangles, whose
corners are computed and never used.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from nautilus.ir.index import Computed, Index, Var, index
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import in_bounds_everywhere

_ALIGNED = 8  # a skewed axis is rounded up to a multiple, so that its rows can be moved in vectors
_DERIVED: WeakKeyDictionary[Var, dict[tuple[str, int], Var]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Regrouped:
    formula: Formula
    place: tuple[Index, ...]  # of an element among the new axes, in terms of the old ones


def regrouped(formula: Formula, axis: Var, factor: int, band: Var | None = None) -> Regrouped | None:
    """None unless each read has `band` only in a sum with `axis`, or each only in a difference."""
    group, member = _derived(axis, "_group", axis.extent // factor), _derived(axis, "", factor)
    places = {own: {own: index(own)} for own in formula.axes}
    places[axis] = {group: axis // factor, member: axis % factor}
    moved = formula.at({axis: group * factor + member})
    if band is not None:
        wide = _derived(band, "_skewed", -(-(band.extent + factor - 1) // _ALIGNED) * _ALIGNED)
        if not (sign := _direction(formula, axis, band)):
            return None
        first = 0 if sign > 0 else band.extent - 1
        places[band] = {wide: axis % factor + band * sign + first}
        moved = moved.at({band: (wide - member - first) * sign}).map(in_bounds_everywhere)
    new = {own: at for old in places.values() for own, at in old.items()}
    return Regrouped(replace(moved, axes=tuple(new)), tuple(new.values()))


def _direction(formula: Formula, axis: Var, band: Var) -> int:
    """1 for `axis + band`, -1 for `axis - band`, else 0."""
    subscripts = [at for load in formula.loads for at in load.indices]
    if any(isinstance(atom, Computed) for at in subscripts for atom in at.atoms()):
        return 0  # its range is known only inside the band
    banded = [at for at in subscripts if band in at.vars]
    for sign in (1, -1) if banded else ():
        if all(axis not in at.substitute({band: band - axis * sign}).vars for at in banded):
            return sign
    return 0


def _derived(origin: Var, suffix: str, extent: int) -> Var:
    """An axis that is the same one in every replay of a trace, as its origin is."""
    return _DERIVED.setdefault(origin, {}).setdefault((suffix, extent), Var(origin.name + suffix, extent))
