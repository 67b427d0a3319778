"""A guess at a launch's registers, for when the CUDA compiler has not been asked."""

from __future__ import annotations

from collections.abc import Sequence

from nautilus.analysis.accesses import Access
from nautilus.analysis.sites import Site
from nautilus.ir.thread import Buffer, Launch, Roles
from nautilus.target import Target
from nautilus.target.model import REGISTER_GRANULE, SCHEDULERS_PER_SM

REGISTER_BYTES = 4
_ALWAYS = 12  # counters, predicates and the like
_SLACK = 1.15  # given room, the compiler takes more than it must, to read ahead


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
    arrays = max(
        (sum(_registers(buffer) for buffer in site.live if buffer not in in_memory) for site in sites),
        default=0,
    )
    pointers = {(access.buffer, access.writes) for access in accesses if access.buffer.scope != "local"}
    needed = _ALWAYS + arrays + sum(2 if buffer.scope == "global" else 1 for buffer, _ in pointers)
    warps = -(-launch.threads // target.warp_size) * launch.min_blocks
    allowed = (
        target.registers_per_sm // SCHEDULERS_PER_SM // -(-warps // SCHEDULERS_PER_SM) // target.warp_size
    )
    allowed = min(allowed // REGISTER_GRANULE * REGISTER_GRANULE, target.max_registers_per_thread)
    roles = (role for site in sites if isinstance(site.statement, Roles) for role in site.statement.roles)
    if traded := max((role.registers or 0 for role in roles), default=0):
        return allowed, max(needed - traded, 0) * REGISTER_BYTES
    return min(round(needed * _SLACK + in_flight), allowed), max(needed - allowed, 0) * REGISTER_BYTES


def _registers(buffer: Buffer) -> int:
    return -(-buffer.nbytes // REGISTER_BYTES)
