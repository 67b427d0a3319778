"""Inlines stages and moves factors, before what is left is cut into launches."""

from __future__ import annotations

import contextlib
from collections.abc import Container

from nautilus.errors import ScheduleError
from nautilus.graph.alignment import align_axes
from nautilus.graph.equal_stages import reuse_equal_stages
from nautilus.graph.inlining import inline
from nautilus.graph.long_rows import cut_long_rows
from nautilus.graph.patterns.chains import LONGEST_KEPT_ROW, WIDEST
from nautilus.graph.patterns.passes import Passes, Unit, passes_over
from nautilus.graph.patterns.relations import may_join, readers_of
from nautilus.graph.patterns.structure import (
    Contraction,
    hidden_band,
    hidden_columns,
    hidden_groups,
    size,
)
from nautilus.graph.phases import split_by_phase
from nautilus.graph.products import (
    expand_sums,
    merge_block_sums,
    order_products,
    sum_heads_last,
    unround_weights,
)
from nautilus.graph.views import compute_what_is_read, inline_views, separate_slices
from nautilus.ir import dtypes, expr
from nautilus.ir.index import Var
from nautilus.ir.node import Expr
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.factors import movable_factor
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import common_factor, operands_within
from nautilus.schedule.primitives.rereading import may_glance

_GLANCE = 32  # times fewer elements than there are


def simplify(
    schedule: Schedule,
    fused: Container[str],
    allows_chains: bool,
    may_split: bool = False,
    has_cores: bool = False,
    may_cut: bool = False,
) -> dict[str, Passes]:
    """The stages named in `fused` are inlined if that is legal. Returns the scores that it has recomputed."""
    inline_views(schedule, fused)
    reuse_equal_stages(schedule)
    inline(schedule, fused)
    split_by_phase(schedule)
    separate_slices(schedule)
    compute_what_is_read(schedule)
    if has_cores:
        merge_block_sums(schedule)
    if not schedule.strict:
        expand_sums(schedule)
        order_products(schedule)
    _tidy(schedule, fused, allows_chains)
    while _uncover_contractions(schedule) or (allows_chains and sum_heads_last(schedule)):
        inline(schedule, fused)
        _tidy(schedule, fused, allows_chains)
    recomputed = _recompute_scores(schedule, has_cores and may_cut) if allows_chains else {}
    if allows_chains and may_split and cut_long_rows(schedule):
        reuse_equal_stages(schedule)
        inline(schedule, fused)
    return recomputed


def _tidy(schedule: Schedule, fused: Container[str], allows_chains: bool) -> None:
    align_axes(schedule)
    if reuse_equal_stages(schedule):
        inline(schedule, fused)
    if allows_chains:
        unround_weights(schedule)
    if not schedule.strict:
        _move_factors(schedule)
    inline(schedule, fused)
    if _name_epilogues(schedule):
        align_axes(schedule)
    if allows_chains:
        _round_late(schedule)
        _pick_glances(schedule)


def _move_factors(schedule: Schedule) -> None:
    """Worth a stage where it frees a contraction's operands, or a reduction that waits for another."""
    ranges = schedule.ranges()
    for stage, formula in schedule.expanded().items():
        if found := movable_factor(formula, ranges):
            held = found[1].value() if formula.combiner == "add" else found[0]
            if Contraction.of(formula) or any(schedule.producer(load.source) for load in expr.loads(held)):
                schedule.factor_out(stage, **({} if found == common_factor(formula) else {"safe": True}))


def _name_epilogues(schedule: Schedule) -> bool:
    """What one contraction computes from a deep one's result becomes a stage, at the end of the deep one."""
    steps = len(schedule.trace)
    for stage, formula in schedule.expanded().items():
        if not (found := Contraction.of(formula)) or formula.where is not expr.TRUE:
            continue
        for axes in (found.batch + side + found.depth for side in (found.rows, found.columns)):
            match operands_within(stage.written_out, axes):
                case [expr.Op() as operand] if _is_epilogue(operand, stage):
                    schedule.cache_operands(stage, axes, "global")
    return len(schedule.trace) > steps


def _is_epilogue(operand: Expr, reader: Stage) -> bool:
    schedule, reads = reader.schedule, expr.guarded_loads(operand)
    for source in schedule.uses.sources(Formula((), operand)):
        own = [guard for load, guard in reads if load.source is source.tensor]
        is_deep = Contraction.of(source.written_out) and source.formula.terms > WIDEST
        if is_deep and may_join(source) and own == [expr.TRUE] and size(operand.vars) == source.tensor.size:
            return list(schedule.computed_readers(source)) == [reader]
    return False


def _uncover_contractions(schedule: Schedule) -> bool:
    """A reduction may be one within each group of an axis, along a band, or if it kept a summed axis.

    The stages around it then follow its new axes, so that a chain stays one.
    """
    steps = len(schedule.trace)
    for stage in schedule.expanded():
        if found := hidden_groups(formula := stage.written_out):
            schedule.regroup(stage, *found)
        elif banded := hidden_band(formula):
            axis, factor, band = banded
            schedule.regroup(stage, axis, factor, band=band)
        elif not schedule.strict and (summed := hidden_columns(formula)):
            schedule.rfactor(stage, summed, factor_axis=-1)
    return len(schedule.trace) > steps


def _round_late(schedule: Schedule) -> None:
    """A reduction can roll only unrounded, so its rounding to a 16-bit type moves to its readers."""
    formulas = schedule.expanded()
    for stage, formula in formulas.items():
        rounded = stage.tensor.dtype in dtypes.HALVES and stage.tensor.dtype != formula.term.dtype
        if rounded and formula.combiner and may_join(stage) and not Contraction.of(formula):
            along = (load for load in formula.loads if not load.vars.isdisjoint(formula.reduce_axes))
            if size(formula.reduce_axes) > LONGEST_KEPT_ROW or any(
                schedule.producer(x.source) for x in along
            ):
                schedule.cache_write(stage, "global")
                stage.compute_inline()


def _pick_glances(schedule: Schedule) -> None:
    """A contraction should not be stored for the sake of a stage that looks at a few of its elements."""
    formulas = schedule.expanded()
    for stage, formula in formulas.items():
        readers = readers_of(stage, formulas) if Contraction.of(formula) and may_join(stage) else []
        work = {reader: size(formulas[reader].axes + formulas[reader].reduce_axes) for reader in readers}
        glancing = [reader for reader in readers if _GLANCE * work[reader] < stage.tensor.size]
        others = [formulas[reader] for reader in readers if reader not in glancing]
        passed = {_axis_passed(stage, other) for other in others}
        if len(passed) == 1 and (axis := passed.pop()):
            for reader in glancing:
                with contextlib.suppress(ScheduleError):  # it may look in several places
                    schedule.pick(stage, reader, axis)


def _recompute_scores(schedule: Schedule, may_cut: bool) -> dict[str, Passes]:
    """Sums that cannot share a pass over a product each compute it, so that it is never stored."""
    formulas, units, by_copy = schedule.expanded(), dict[Stage, Unit](), dict[str, Passes]()
    for stage in [stage for stage, formula in formulas.items() if Contraction.of(formula)]:
        if not (passes := passes_over(stage, formulas, may_cut)):
            continue
        sums = [reader for own in passes.readers for reader in own]
        bound = dict.fromkeys(sums, passes.unit) if passes.unit else {}
        agrees = all(units.get(reader, unit) is unit for reader, unit in bound.items())
        if not (agrees and all(may_glance(stage, reader) for reader in sums)):
            continue
        units |= bound
        for readers in sorted(passes.readers, key=len, reverse=True)[1:]:
            first, *others = (schedule[schedule.recompute(stage, reader)] for reader in readers)
            for twin in others:
                schedule.reuse(first, twin)
                twin.compute_inline()
            formulas |= {each: each.written_out for each in (first, *readers)}
            by_copy[stage.name] = by_copy[first.name] = passes
    return by_copy


def _axis_passed(stage: Stage, reader: Formula) -> Var | None:
    """The axis of the stage along which the reader reduces."""
    read = next(load for load in reader.loads if load.source is stage.tensor)
    pairs = zip(stage.formula.axes, read.indices, strict=True)
    return next((axis for axis, at in pairs if (at.atom,) == reader.reduce_axes), None)
