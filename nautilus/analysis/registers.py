"""A guess at a launch's registers, for when the CUDA compiler has not been asked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from nautilus.analysis.accesses import Access
from nautilus.analysis.sites import Loop, Site
from nautilus.ir import expr
from nautilus.ir.thread import Buffer, Copy, Declare, Launch, Roles, Store, expressions_of
from nautilus.target import Target
from nautilus.target.model import REGISTER_BYTES

_ALWAYS = 12  # counters, predicates and the like
_SLACK = 1.15  # given room, the compiler takes more than it must, to read ahead
_STREAMING = 0.85  # with no loop over tiles it aims for many warps, and starts on an array before all is read


def arrays_in_memory(accesses: Sequence[Access]) -> set[Buffer]:
    """The local buffers with a subscript that is not known until run time, which registers cannot serve."""
    return {
        access.buffer
        for access in accesses
        if access.buffer.scope == "local"
        and not access.offset.vars
        <= {loop.counter for loop in access.site.loops if loop.unrolling == "whole"}
    }


def guess_registers(
    launch: Launch, sites: Sequence[Site], accesses: Sequence[Access], in_flight: float, target: Target
) -> tuple[int, int]:
    """Registers a thread, and the bytes that do not fit in them."""
    in_memory = arrays_in_memory(accesses)
    lives = {buffer: life for buffer, life in _lives(sites).items() if buffer not in in_memory}
    arrays = max(
        (
            sum(-(-x.nbytes // REGISTER_BYTES) for x, life in lives.items() if start.start in life)
            for start in lives.values()
        ),
        default=0,
    )
    pointers = {(access.buffer, access.writes) for access in accesses if access.buffer.scope != "local"}
    needed = _ALWAYS + arrays + sum(2 if buffer.scope == "global" else 1 for buffer, _ in pointers)
    allowed = target.register_budget(launch.threads, launch.min_blocks)
    roles = (role for site in sites if isinstance(site.statement, Roles) for role in site.statement.roles)
    if traded := max((role.registers or 0 for role in roles), default=0):
        return allowed, max(needed - traded, 0) * REGISTER_BYTES
    is_tiled = any(loop.has_barrier for site in sites for loop in site.loops)
    taken = needed * _SLACK + in_flight if is_tiled else needed * _STREAMING + in_flight / 4
    return min(round(taken), allowed), max(needed - allowed, 0) * REGISTER_BYTES


def _lives(sites: Sequence[Site]) -> dict[Buffer, range]:
    """The sites over which each local buffer holds values. Its last reader may reuse its registers."""
    spans: dict[Loop, list[int]] = defaultdict(list)
    for position, site in enumerate(sites):
        for loop in site.rolled:
            spans[loop].append(position)
    declared: dict[object, tuple[Buffer, int]] = {}  # with how many loops stand around the declaration
    uses: dict[Buffer, list[int]] = defaultdict(list)
    for position, site in enumerate(sites):
        step = site.statement
        if isinstance(step, Declare):
            declared[step.buffer] = step.buffer, len(site.loops)
        named = [load.source for load in expr.loads(*expressions_of(step))]
        named += [step.buffer] if isinstance(step, Store) else []
        named += [step.target, step.source] if isinstance(step, Copy) else []
        for buffer, depth in (declared[each] for each in named if each in declared):
            carried = site.rolled[depth:]  # a value may pass from one iteration of these to the next
            uses[buffer] += [spans[carried[0]][0], spans[carried[0]][-1] + 1] if carried else [position]
    return {buffer: range(min(at), max(*at, min(at) + 1)) for buffer, at in uses.items()}
