"""Splits a transposed convolution by phase, so that its loops skip the zeros between its inputs.

    Y[y] += X[(y - r) // 2] * W[r]  if (y - r) % 2 == 0         as written: every second term is left out
    Y[y] += X[y // 2 - r] * W[y % 2 + 2 * r]                    after narrow
    Y[y, phase] += X[y - r] * W[phase + 2 * r]                  after split and reshape: a plain convolution

Zeros that are put between the inputs, and an equation `y == 2 * i + r`, come to the same.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from nautilus.graph.stages import computed, may_reorder, may_reshape, operands_of, sides_of, split_axes
from nautilus.graph.views import inline_view
from nautilus.ir.index import Quotient, Remainder, Var
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.formula import Formula
from nautilus.schedule.narrowing import Progression, progression
from nautilus.schedule.safety import Safety


def split_by_phase(schedule: Schedule) -> None:
    for stage in computed(schedule):
        if stage.formula.combiner and Safety(schedule).may_reorder(stage.written_out):
            while kept := _sparse_axis(stage.written_out):
                view, stage = stage, schedule[schedule.narrow(stage, kept)]
                inline_view(view)
            aligned: set[Var] = set()  # and so not as short as they could be
            while found := _shortest_loop(stage, aligned):
                if _pays_to_align(stage, found):
                    before = stage.formula.reduce_axes
                    schedule.narrow(stage, found.axis, aligned=True)
                    aligned.update(set(stage.formula.reduce_axes).difference(before))
                else:
                    schedule.narrow(stage, found.axis)
            if may_reshape(stage):
                split_axes(stage, _periods(stage.written_out))


def _sparse_axis(formula: Formula) -> Var | None:
    """Along which only one phase has any terms, as where a dilation is a multiple of the stride."""
    runs = (progression(formula, axis) for axis in formula.axes if not axis.is_dynamic)
    return next((run.axis for run in runs if run and run.is_fixed), None)


def _pays_to_align(stage: Stage, run: Progression) -> bool:
    """Phases along memory that read one window are computed together, and so are stored in whole sectors."""
    formula = stage.written_out
    is_last = any(axis in run.start.vars for axis in formula.axes[-1:])
    aligned = is_last and not run.is_aligned and progression(formula, run.axis, aligned=True)
    return bool(aligned and sides_of(formula) and 2 * aligned.count <= 3 * run.count)


def _shortest_loop(stage: Stage, settled: Container[Var]) -> Progression | None:
    """A filter's own axes go first: once an equation has settled them, they bound the others."""
    formula = stage.written_out
    found = (progression(formula, axis) for axis in formula.reduce_axes if axis not in settled)
    useful = (x for x in found if x and not _is_band(formula, x))
    allowed = [x for x in useful if not x.reorders(formula) or may_reorder(stage)]
    return min(allowed, key=lambda x: (x.count, -int(x.count) / int(x.axis.extent)), default=None)


def _is_band(formula: Formula, run: Progression) -> bool:
    """Along the diagonal of a matrix, as in a sliding window of scores. There whole tiles are skipped."""
    if run.step > 1:
        return False
    followed = run.start.vars.intersection(formula.axes)
    return any(
        load.vars & followed and any(at.atom is run.axis for at in load.indices) for load in formula.loads
    )


def _periods(formula: Formula) -> dict[Var, set[int]]:
    """The axes whose quotient picks the place in one operand, and whose remainder that in another."""
    users: dict[tuple[Var, int], dict[type, set[object]]] = defaultdict(lambda: defaultdict(set))
    for load in operands_of(formula):
        for atom in (atom for at in load.indices if not at.children for atom in at.atoms()):
            if isinstance(atom, Quotient | Remainder) and len(atom.vars) == 1:
                users[next(iter(atom.vars)), atom.divisor][type(atom)].add(load)
    periods: dict[Var, set[int]] = defaultdict(set)
    for (axis, period), own in users.items():
        if axis in formula.axes and own[Quotient] and own[Remainder] - own[Quotient]:
            periods[axis].add(period)
    return periods
