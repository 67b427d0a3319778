"""Moves that overlap loads with arithmetic, or use a part of the GPU that was idle."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from nautilus.advise.situation import Launch, Move
from nautilus.auto.tactics.multiply import may_use_tma
from nautilus.errors import ScheduleError
from nautilus.ir import expr
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.order import launcher

_APPROXIMABLE = ("div", "exp", "exp2", "tanh")


def pipeline(launch: Launch) -> Iterator[Move]:
    now, root = launch.now, launch.root
    if not (_refilled(now.schedule, root) and now.options.allows("pipelining")) or launch.has("pipeline"):
        return
    why = (
        "A block stands still while it loads a tile. With room for several, it loads the next ones as it "
        "computes."
    )
    for stages in (3, 2, 4):
        make = now.plus(partial(pipeline_tiles, root=root, stages=stages))
        yield Move(
            f"pipeline {root.name}", f"Pipeline the loads, {stages} deep", why, make, launch.estimate.time_us
        )


def pipeline_tiles(schedule: Schedule, root: Stage, stages: int = 2) -> Schedule:
    if not (tiles := _refilled(schedule, schedule[root.name])) or not tiles[0].host:
        raise ScheduleError(f"No loop of {root.name} loads tiles.")
    host, loop = tiles[0].host
    host.pipeline(loop, stages=stages)
    return schedule


def _refilled(schedule: Schedule, root: Stage) -> list[Stage]:
    """The shared tiles that are loaded anew in a serial loop."""
    shared = (
        x for x in schedule.stages if x.scope == "shared" and launcher(x) is root and not x.formula.combiner
    )
    return [tile for tile in shared if tile.host and not tile.host[1].unit]


def copy_in_bulk(launch: Launch) -> Iterator[Move]:
    now, name, stake = launch.now, launch.root.name, launch.estimate.time_us
    if not may_use_tma(now.target, now.options):
        return
    copies = [x for x in launch.tiles if launch.formulas[x].copied and not x.row_padding]
    by_threads = [tile.name for tile in copies if not tile.cooperation and tile.loops_are_untouched]

    def copy(tiles: Sequence[str], schedule: Schedule) -> None:
        for tile in tiles:
            schedule[tile].bulk_copy()

    if by_threads and launch.on_tensor_cores:
        why = (
            "The threads spend instructions and registers on addresses. "
            "One instruction has TMA fetch a whole tile."
        )
        yield Move(f"tma {name}", "Load the tiles with TMA", why, now.plus(partial(copy, by_threads)), stake)
    for position, entry in launch.steps("pipeline"):
        if launch.has("bulk_copy") and not entry.given.get("producer"):
            why = (
                "A warp that does nothing but start copies keeps them flowing, and the others need no "
                "barrier."
            )
            make = now.setting({position: {"producer": True}})
            yield Move(f"producer {name}", "Add a producer warp", why, make, stake)


def approximate(launch: Launch) -> Iterator[Move]:
    """Only where operands are rounded for the tensor cores, which errs far more."""
    nodes = expr.walk(*(formula.term for formula in launch.formulas.values()))
    slow = any(isinstance(node, expr.Op) and node.name in _APPROXIMABLE for node in nodes)
    is_rounded = launch.on_tensor_cores and not any(stage.cut for stage in launch.stages)
    if slow and is_rounded and not launch.has("approximate"):
        name = launch.root.name
        why = (
            "An exact exponential or quotient takes many instructions. "
            "The hardware's take one or two, and differ only in the last bits."
        )
        make = launch.now.plus(lambda schedule: schedule[name].approximate())
        yield Move(
            f"approximate {name}",
            "Use the hardware's exponential and reciprocal",
            why,
            make,
            launch.estimate.time_us,
        )


def persist(launch: Launch) -> Iterator[Move]:
    now, name = launch.now, launch.root.name
    is_allowed = now.options.allows("persistent") and not launch.has("persist")
    if is_allowed and launch.estimate.waves > 1 and launch.has("pipeline"):
        blocks = now.target.sm_count * max(launch.estimate.counts.blocks_per_sm, 1)
        why = (
            "Each new block starts with an empty pipeline. "
            "One that stays can load its next tile's operands early."
        )
        make = now.plus(lambda schedule: schedule[name].persist(blocks))
        yield Move(f"persist {name}", f"Keep {blocks} blocks running", why, make, launch.estimate.time_us / 4)


def cap_registers(launch: Launch) -> Iterator[Move]:
    counts, name = launch.estimate.counts, launch.root.name
    if counts.occupancy_limiter == "registers" and launch.estimate.waves > 1:
        blocks = counts.blocks_per_sm + 1
        why = (
            f"With {counts.registers} registers a thread, too few warps fit on a multiprocessor to fill its "
            "waits."
        )
        make = launch.now.plus(lambda schedule: schedule[name].min_blocks(blocks))
        title = f"Leave registers for {blocks} blocks"
        yield Move(f"registers {name}", title, why, make, launch.spent_on("latency") / 3)
