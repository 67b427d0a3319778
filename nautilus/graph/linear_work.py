"""Rewrites that come before all others, since without them the work is not linear, or not parallel."""

import math
from collections import Counter
from dataclasses import replace

from nautilus.graph.patterns.relations import own_axes
from nautilus.graph.patterns.structure import Contraction, size
from nautilus.graph.stages import may_reorder, reads_of
from nautilus.ir import dtypes, expr
from nautilus.ir.index import greatest
from nautilus.ir.scatter import riding
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.factors import movable_factor
from nautilus.schedule.prefixes import Prefix
from nautilus.schedule.primitives.balancing import ragged_rows
from nautilus.schedule.primitives.rereading import may_glance
from nautilus.schedule.primitives.scatters import ATOMIC_TYPES
from nautilus.schedule.sorting import MOST_PAIRED, meeting_axes

_SHORT = 8  # terms; a prefix of no more is cheaper as it stands
_CHUNK, _LEAST_UNEVEN = (
    1024,
    16,
)  # terms of a ragged row that one team takes; and chunks that make it worth it
_PAIRS_A_RIDER, _FEW_UPDATES = 16, 2048


def linearize(schedule: Schedule, atomics: bool, may_split: bool) -> None:
    for stage in list(schedule.stages):
        if meeting_axes(stage.formula) and not stage.is_atomic:
            _settle_updates(stage, atomics)
        elif stage.formula.most_terms > _SHORT:
            stage = _as_read(stage)
            if not _runs(stage) and may_split and _may_be_uneven(stage):
                schedule.balance(stage, _CHUNK)


def _as_read(stage: Stage) -> Stage:
    """A prefix that is only read shifted, as an exclusive one is, is computed where it is read."""
    schedule = stage.schedule
    if stage.stays_stored or not Prefix.of(stage.formula) or len(reads := reads_of(stage)) != 1:
        return stage
    (read, formula), (reader,) = reads[0], schedule.computed_readers(stage)
    axes = [(at - at.offset).atom for at in read.indices if at.terms]
    is_shifted = any(at.offset for at in read.indices) and Counter(axes) == Counter(own_axes(formula).keys())
    is_plain = all(not expr.loads(guard) for load, guard in expr.guarded_loads(formula.term) if load is read)
    if is_shifted and is_plain and formula.is_pure and not formula.combiner and may_glance(stage, reader):
        return schedule[schedule.recompute(stage, reader)]
    return stage


def _settle_updates(stage: Stage, atomics: bool) -> None:
    put, schedule = stage.formula.put, stage.schedule
    assert put
    riders = riding(put, stage.formula.axes)
    updates = math.prod(greatest(axis.extent) for axis in stage.formula.axes if axis not in riders)
    if put.merge == "add" and put.dtype in ATOMIC_TYPES and (atomics or put.dtype in dtypes.INTEGERS):
        stage.atomic()
    elif put.merge == "last" and updates <= min(
        max(_PAIRS_A_RIDER * size(riders), _FEW_UPDATES), MOST_PAIRED
    ):
        schedule.last_updates(stage)
    else:
        schedule.sort_updates(stage)


def _runs(stage: Stage) -> bool:
    """Makes a recurrence of a prefix, once a factor such as a mean's 1 / (i + 1) is out of the way."""
    schedule, formula = stage.schedule, stage.formula
    freed = None if Prefix.of(formula) or schedule.strict else movable_factor(formula, schedule.ranges())
    prefix = Prefix.of(replace(formula, term=freed[0]) if freed else formula)
    if not prefix or (
        prefix.backward and not may_reorder(stage) and (schedule.strict or formula.term.dtype != "float32")
    ):
        return False
    schedule.running(schedule.factor_out(stage, safe=True) if freed else stage)
    return True


def _may_be_uneven(stage: Stage) -> bool:
    formula = stage.formula
    is_long = formula.most_terms >= _CHUNK * _LEAST_UNEVEN
    if not (is_long and (ragged := ragged_rows(formula))) or Contraction.of(formula):
        return False
    # Rows with entries of their own, as scores have, are as long as the axis at worst, and as many.
    entries = {ragged[0], ragged[1].axis}
    return may_reorder(stage) and not any(entries <= load.vars for load in formula.loads)
