"""Epilogue: from the registers that hold a block's results to global memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from nautilus.auto.group import Group
from nautilus.auto.tactics.grid import Grid
from nautilus.auto.tactics.loops import arrange, cut
from nautilus.graph.patterns.member import Member
from nautilus.ir import expr
from nautilus.ir.index import Var
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.loops import Loop
from nautilus.schedule.order import launcher
from nautilus.schedule.reshaping import stores_boxes

_SLOW = ("div", "exp", "exp2", "tanh", "sigmoid")


def store_ways(may_stage: bool, may_use_tma: bool) -> tuple[str, ...]:
    return ("direct", "shared", "tma")[: 1 + may_stage + (may_stage and may_use_tma)]


def ends_in_rows(axes: Sequence[Var], rows: Sequence[Var], columns: Sequence[Var]) -> bool:
    """Whether a result with these axes has each side's next to one another, and the columns last."""
    first = axes.index(rows[0])
    return tuple(axes[first : first + len(rows)]) == tuple(rows) and tuple(axes[-len(columns) :]) == tuple(
        columns
    )


def store_result(grid: Grid, way: str, columns: int | None = None) -> None:
    """Straight from the fragments, or through shared memory in whole rows, perhaps `columns` at a time."""
    root, schedule, host = grid.root, grid.root.schedule, grid.block
    if way == "direct":
        root.cooperate(grid.inner[0] if grid.inner else None)
        return
    rows, whole = grid.inner
    if columns:
        host, within = cut(root, whole, "part", inner=columns).values()
        arrange(root, [host, rows, within])
        root.unroll(host)
    staging = schedule[schedule.cache_write(root, "shared")]
    staging.compute_at(root, host)
    staging.swizzle()
    (root.bulk_copy if way == "tma" and stores_boxes(root, rows) else root.cooperate)(rows)


def store_others(grid: Grid, way: str) -> None:
    """The same way for one further result that is stored beside the root, and has its rows and its type."""
    root, schedule = grid.root, grid.root.schedule
    stored = (x for x in root.guests() if x.stored_along is not None and not x.stored_at)
    alike = [x for x in stored if (x.tensor.shape, x.tensor.dtype) == (root.tensor.shape, root.tensor.dtype)]
    for stage in alike[: way != "direct"]:
        staging = schedule[schedule.cache_write(stage, "shared")]
        staging.compute_at(root, grid.block)
        staging.swizzle()
        if root.cooperation and root.cooperation.instruction and not root.stored_at:
            stage.bulk_copy()


def quicken(root: Stage, epilogue: Iterable[Member]) -> None:
    """Few warps run beside the tensor cores, so there the hardware's approximate functions pay."""
    nodes = expr.walk(*(member.formula.term for member in epilogue))
    if any(isinstance(node, expr.Op) and node.name in _SLOW for node in nodes):
        root.approximate()


def store_beside(stage: Stage, root: Stage, loop: Loop, to_root: Mapping[Var, Var]) -> None:
    """Stores a further result of the launch: itself if it is elementwise, or else a copy for later launches.

    An axis that `to_root` lacks is the part of a split reduction, which is the root's first.
    """
    schedule = stage.schedule
    axes = [to_root.get(axis, root.formula.axes[0]) for axis in stage.formula.axes if axis.extent > 1]
    if not stage.formula.combiner:
        stage.store_with(root, loop, axes)
    elif later := [x for x in schedule.computed_readers(stage) if launcher(x) is not root]:
        schedule[schedule.cache_read(stage, "global", later)].store_with(root, loop, axes)


def store_companions(schedule: Schedule, group: Group) -> None:
    """After the group's rule: where its reductions are computed, or else at its last bound loop."""
    root = schedule[group.root.name]
    for member in group.companions:
        hosting = [guest.host[1] for guest in root.guests() if guest.host and guest.formula.combiner]
        *_, loop = hosting or [loop for loop in root.tree.leaves if loop.unit]
        schedule[member.name].store_with(root, loop, list(member.formula.axes))
