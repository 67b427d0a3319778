"""Primitives that say where a stage is computed, and how it is kept."""

from __future__ import annotations

from collections.abc import Sequence

from nautilus.errors import ScheduleError
from nautilus.ir.layout import SWIZZLE_SPANS
from nautilus.schedule.arguments import as_list, one_of, whole_number
from nautilus.schedule.loops import Loop, listed
from nautilus.schedule.primitives.base import SCOPES, LoopRef, primitive
from nautilus.schedule.primitives.checks import distinct, require_pure, require_shared
from nautilus.schedule.record import MAX_INLINED_TERMS, StageRecord, StageRef


@primitive
def compute_at(stage: StageRecord, parent: StageRef, scope: LoopRef) -> None:
    """Computes this stage inside a loop of another: there, just the region that one iteration reads."""
    host = stage.schedule[parent]
    loop = host.leaf(scope)
    _require_intermediate(stage, "computed inside another stage")
    if host.place <= stage.place:
        readers = ", ".join(reader.name for reader in stage.schedule.readers(stage.tensor))
        remedy = f"Compute it at a loop of a stage that reads it: {readers}."
        raise ScheduleError(f"{stage.name} is not needed for {host.name}.", remedy)
    _require_outside(stage, host)
    _move(stage, (host, loop))


@primitive
def roll(stage: StageRecord, parent: StageRef, scope: LoopRef) -> None:
    """Takes this reduction tile by tile in a reduction loop of another stage, in one pass with it.

    Sums in that loop may read it unfinished, if it is a maximum or minimum and a factor can repair them.
    """
    host = stage.schedule[parent]
    loop = host.leaf(scope)
    _require_intermediate(stage, "rolled into another stage")
    own, theirs = ([axis.extent for axis in one.formula.reduce_axes] for one in (stage, host))
    if len(own) != 1 or own != theirs or not loop.reduces:
        cause = f"{stage.name} and {host.name} must each reduce over one axis, of one length, cut by {loop}."
        raise ScheduleError(cause, "Use compute_at.")
    _require_outside(stage, host)
    _move(stage, (host, loop), rolls=True)


@primitive
def store_with(stage: StageRecord, parent: StageRef, scope: LoopRef, axes: Sequence[LoopRef]) -> None:
    """Has the launch of `parent` store this stage too, at a loop: the elements at the parent's `axes`."""
    host = stage.schedule[parent]
    require_pure(stage, "stored by another stage's launch")
    loop, along = host.leaf(scope), tuple(map(host.find, as_list(axes)))
    shape = [own.axis.extent for own in along if own.axis and not own.reduces]
    are_axes = len(set(along)) == len(along) == len(shape)
    alike = [extent for extent in shape if extent != 1] == [x for x in stage.shape if x != 1]
    if not (are_axes and alike) or stage.formula.combiner:
        cause = f"{stage.name} must be elementwise, and have the shape of these axes of {host.name}."
        raise ScheduleError(cause, 'For a reduction, apply it to cache_read(..., "global", ...).')
    _require_outside(stage, host)
    _move(stage, (host, loop), stored_along=along)


@primitive
def compute_inline(stage: StageRecord) -> None:
    """Puts the formula in the place of every read, so that nothing is stored.

    A short reduction that is read in one place is written out term by term. Where an argmax searches a mere
    copy of another stage, that one can no longer be inlined.
    """
    _require_intermediate(stage, "inlined")
    require_pure(stage, "inlined")
    if stage.formula.combiner and not stage.is_short_reduction:
        cause = f"{stage.name} is a reduction, which can be inlined only if it is unscheduled, has at most"
        raise ScheduleError(f"{cause} {MAX_INLINED_TERMS} terms and is read once.", "Use compute_at.")
    if stage.compared and not stage.copied:
        cause = f"An argmax or argmin reads {stage.name} twice and must see the same bits both times."
        raise ScheduleError(cause, "Use compute_at.")
    if guests := stage.guests():
        raise ScheduleError(f"{guests[0].name} is computed inside {stage.name}.", "Move it first.")
    if stage.compared and stage.copied and (source := stage.schedule.producer(stage.copied.source)):
        source.compared = True
    if stage.formula.combiner:
        stage.formula = stage.formula.term_by_term()
        stage.tree.drop_reduction()
    _move(stage, None, inlined=True)


@primitive
def compute_root(stage: StageRecord) -> None:
    """Gives the stage a launch of its own again."""
    _move(stage, None)
    stage.is_rooted = True


@primitive
def set_scope(stage: StageRecord, scope: str) -> None:
    """Keeps the stage in "global" or "shared" memory, or in "local" registers."""
    if one_of(scope, SCOPES, "scope") != "global":
        _require_intermediate(stage, f"kept in {scope} memory")
    stage.declared_scope = scope


@primitive
def transpose(stage: StageRecord, *axes: LoopRef) -> None:
    """Stores a shared tile with its axes in this order, by default reversed. The last is contiguous."""
    require_shared(stage, "transposed")
    order = distinct([stage.find(axis) for axis in axes]) or list(reversed(stage.axis))
    if set(order) != set(stage.axis):
        raise ScheduleError(f"transpose takes each axis once: {listed(stage.axis)}.")
    stage.storage_order = tuple(map(stage.axis.index, order))


@primitive
def pad_rows(stage: StageRecord, elements: int) -> None:
    """Leaves a gap after each row of a shared tile, so that a column falls into different banks."""
    require_shared(stage, "padded")
    stage.row_padding, stage.swizzle_bytes = whole_number(elements, "elements", 0, 1024), 0


@primitive
def swizzle(stage: StageRecord, span: int | None = None) -> None:
    """Spreads a shared tile's columns over the banks with no gap, within spans of 32, 64 or 128 bytes."""
    require_shared(stage, "swizzled")
    if span is not None and whole_number(span, "span") not in SWIZZLE_SPANS:
        raise ScheduleError(f"A swizzle spans 32, 64 or 128 bytes, not {str(span)[:40]}.")
    stage.row_padding, stage.swizzle_bytes = 0, span and int(span)


@primitive
def widen(stage: StageRecord, axis: LoopRef, extent: int, multiple: int = 1) -> None:
    """Has a shared tile cover at least `extent` of an axis, and start and end at a `multiple`.

    A halo can so be copied in whole vectors, and a tile that has no gaps can still be spread over the banks.
    """
    require_shared(stage, "widened")
    require_pure(stage, "widened")
    if (loop := stage.find(axis)) not in stage.axis or stage.formula.combiner:
        raise ScheduleError(
            f"widen takes an axis of an elementwise stage. {stage.name} has {listed(stage.axis)}."
        )
    sizes = whole_number(extent, "extent", most=4096), whole_number(multiple, "multiple", most=4096)
    stage.widths[stage.axis.index(loop)] = sizes


def _require_intermediate(stage: StageRecord, fate: str) -> None:
    require_pure(stage, fate, or_recurrence=True)
    if stage.is_output:
        remedy = f"cache_write({stage.name}, ...) gives a stage that can."
        raise ScheduleError(f"{stage.name} is an output, so it cannot be {fate}.", remedy)


def _move(
    stage: StageRecord,
    host: tuple[StageRecord, Loop] | None,
    inlined: bool = False,
    rolls: bool = False,
    stored_along: tuple[Loop, ...] | None = None,
) -> None:
    uses = stage.schedule.uses
    if stage.host:
        uses.guests[stage.host[0]].remove(stage)
    if host:
        uses.guests[host[0]].add(stage)
    if inlined != stage.inlined:
        uses.forget_written_out(stage)
    stage.host, stage.inlined, stage.rolls, stage.stored_along = host, inlined, rolls, stored_along
    stage.repeats, stage.is_rooted = None, False


def _require_outside(stage: StageRecord, host: StageRecord) -> None:
    if host is stage or host.inlined:
        raise ScheduleError(f"{host.name} is inlined, or is computed inside {stage.name}.")
    if host.host:
        _require_outside(stage, host.host[0])
