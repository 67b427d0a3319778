"""Shows the CUDA compiler what a warp does as one, so that it can use uniform registers and branches.

wgmma and TMA take their operands from uniform registers. Where the compiler cannot prove that the
lanes agree, it moves each operand there anew, and wraps each bulk copy in a loop over the lanes.
"""

import itertools
from dataclasses import replace

from nautilus.ir import expr, thread
from nautilus.ir.index import Var, index
from nautilus.ir.instructions import MbarrierWait, TmaLoad, TmaStore, TmaWait, Wgmma
from nautilus.ir.thread import Block, Comment, Declare, If, Launch, Let, Roles, Statement, Store

WARP = 32
ELECTED = expr.named("elected", "bool")  # true in one lane of a warp, always the same
_BULK = TmaLoad | TmaStore | TmaWait


def thread_numbers(launch: Launch) -> tuple[Var, ...]:
    """The variables that hold the thread's number in its block, if the launch needs to know its warp's."""
    steps, first = list(thread.statements(launch.body)), launch.thread_index[0]
    needed = any(isinstance(step, Roles | Wgmma | _BULK) for step in steps)
    if not needed or first.extent != launch.threads or launch.threads % WARP:
        return ()
    aliases = (step.name for step in steps if isinstance(step, Let) and step.value is index(first))
    return first, *(name for name in aliases if isinstance(name, Var))


def with_elections(launch: Launch) -> Launch:
    """Where a warp's first thread drives TMA, the warp elects a lane instead."""
    numbers = thread_numbers(launch)
    warps = {expr.equal(var, at): at // WARP for var in numbers for at in range(0, var.extent, WARP)}

    def visit(block: Block) -> Block:
        return tuple(map(change, block))

    def change(step: Statement) -> Statement:
        if isinstance(step, If) and step.condition in warps and not step.otherwise:
            inside = list(thread.statements(step.body))
            used = {var for each in inside for part in thread.expressions_of(each) for var in part.vars}
            if used.isdisjoint(numbers) and any(isinstance(each, _BULK) for each in inside):
                in_warp = expr.equal(numbers[0] // WARP, warps[step.condition])
                return replace(step, condition=in_warp, body=_by_one_lane(step.body))
        return thread.map_blocks(step, visit)

    return replace(launch, body=visit(launch.body)) if numbers else launch


def _by_one_lane(block: Block) -> Block:
    """All lanes still wait together: once one has spun alone, the compiler takes the warp to be split."""
    changed: list[Statement] = []
    for by_all, run in itertools.groupby(block, _is_for_all_lanes):
        steps = tuple(run)
        if by_all:
            changed += [thread.map_blocks(step, _by_one_lane) for step in steps]
        else:
            changed.append(If(ELECTED, steps, origin=steps[0].origin))
    return tuple(changed)


def _is_for_all_lanes(step: Statement) -> bool:
    if isinstance(step, Declare | Store):
        return step.buffer.scope == "local"
    return isinstance(step, MbarrierWait | Let | Comment) or bool(thread.blocks_of(step))
