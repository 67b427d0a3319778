"""The ideas. Each looks at the counts and the formulas, and offers ways to carry itself out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from nautilus.advise.mappings.threads import independent_parts
from nautilus.advise.moves import (
    formulas,
    fusion,
    hardware,
    memory,
    parallel,
    products,
    scans,
    sizes,
    threads,
)
from nautilus.advise.situation import Launch, Move, Situation
from nautilus.errors import LimitError, ScheduleError

_FOR_THE_PROGRAM = (fusion.inline, formulas.rewrite, fusion.one_pass)
_FIRST = (parallel.bind_loops, parallel.share_reduction, scans.share_steps)
_FOR_A_LAUNCH = (
    *_FIRST,
    parallel.coalesce,
    parallel.split_reduction,
    fusion.fuse_rows,
    products.tile_product,
    products.use_tensor_cores,
    products.multiply_in_pieces,
    products.unpack_in_registers,
    threads.vectorize,
    threads.coarsen,
    threads.unroll,
    memory.turn_in_shared,
    memory.stage_in_shared,
    memory.keep_in_registers,
    memory.avoid_conflicts,
    memory.store_whole_rows,
    memory.align_rows,
    hardware.pipeline,
    hardware.copy_in_bulk,
    hardware.approximate,
    hardware.persist,
    hardware.cap_registers,
    sizes.resize,
)
_MOST_LAUNCHES = 4  # the longest; a move in any other gains little


def moves_for(now: Situation) -> Iterator[Move]:
    """While a launch that matters has one thread, that comes first: its counts say nothing else."""
    serial = [launch for launch in now.launches if launch.is_serial and independent_parts(launch.root) > 1]
    longest = sorted(now.launches, key=lambda launch: -launch.estimate.time_us)[:_MOST_LAUNCHES]
    if serial:
        yield from parallel.spread(now, serial)
    yield from _possible(scans.linear_work(now))
    for launch in longest:
        for idea in _FIRST if launch in serial else _FOR_A_LAUNCH:
            yield from (_naming(launch, move) for move in _possible(idea(launch)))
    for whole in () if set(longest[:1]) & set(serial) else _FOR_THE_PROGRAM:
        yield from _possible(whole(now))


def _possible(moves: Iterator[Move]) -> Iterator[Move]:
    with contextlib.suppress(ScheduleError, LimitError):  # other steps may need those that an idea would drop
        yield from moves


def _naming(launch: Launch, move: Move) -> Move:
    """With several launches, a title must say which it means."""
    words = set(move.title.replace(",", "").split())
    is_clear = len(launch.now.launches) == 1 or any(stage.name in words for stage in launch.stages)
    return move if is_clear else replace(move, title=f"{move.title}, for {launch.root.name}")
