"""The lowering, from top to bottom.

Schedule    place, approximate, contract (FMAs), reduce_strength
Tile IR     make_tiles, find_barriers
Thread IR   make_threads with emit_pipeline, unroll_register_loops, name_addresses, name_values
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nautilus.errors import ArgumentError, ScheduleError
from nautilus.ir import dtypes, expr, freedoms, thread_text, tile_text
from nautilus.ir.index import Index
from nautilus.ir.sizes import Size, sizes_in
from nautilus.ir.tensor import Compute, Input, Program, Tensor
from nautilus.ir.thread import Buffer, Call, Launch, Module
from nautilus.ir.tile import TileKernel
from nautilus.lower.in_place import Transfer
from nautilus.lower.memory import GlobalMemory
from nautilus.lower.passes import limits
from nautilus.lower.passes.approximation import approximate
from nautilus.lower.passes.barriers import find_barriers
from nautilus.lower.passes.fma import contract
from nautilus.lower.passes.naming import name_addresses
from nautilus.lower.passes.shared_values import name_values
from nautilus.lower.passes.strength import reduce_strength
from nautilus.lower.passes.unrolling import unroll_register_loops
from nautilus.lower.thread.builder import make_threads
from nautilus.lower.thread.pipeline import emit_pipeline
from nautilus.lower.tile.builder import make_tiles
from nautilus.schedule import Schedule
from nautilus.schedule.calls import calls_of
from nautilus.schedule.formula import Formula
from nautilus.schedule.placed import Placement
from nautilus.schedule.placement import place_with_repeats
from nautilus.target import Target

# Unrolling looks for loop variables in register offsets, and so comes before any naming. Addresses are
# named before values, so that a repeated load is seen with its short subscript.
_THREAD_PASSES: dict[str, Callable[[Launch, TileKernel], Launch]] = {
    "Register loops unrolled": lambda launch, _: unroll_register_loops(launch),
    "Addresses named": lambda launch, kernel: name_addresses(launch, kernel.labels),
    "Values named": lambda launch, _: name_values(launch),
}


@dataclass(frozen=True)
class Lowered:
    tiles: tuple[TileKernel, ...]  # one for each launch
    module: Module
    snapshots: dict[str, Callable[[], str]]  # the text after each pass, in order


def lower(schedule: Schedule, args: Sequence[Tensor], target: Target) -> Lowered:
    check_arguments(schedule, args := with_updates(schedule, args))
    with schedule.blaming_steps():
        return _run_passes(schedule, args, target, Program(args).dynamic)


def _run_passes(
    schedule: Schedule, args: Sequence[Tensor], target: Target, sizes: tuple[Size, ...]
) -> Lowered:
    steps = place_with_repeats(schedule)
    placements, calls = [step for step in steps if isinstance(step, Placement)], calls_of(steps)
    approximates = any(launch.approximates for launch in placements)
    slopes = approximate(calls, schedule.ranges()) if approximates else {}
    if not schedule.strict:
        contract(calls)
        reduce_strength(calls)
    memory = GlobalMemory(schedule, args, calls)
    kernels: dict[object, TileKernel] = {x: make_tiles(x, memory.twins, slopes, target) for x in placements}
    for placement in placements:
        limits.check_shape(kernels[placement], placement, target)
    runs = memory.with_transfers(calls, kernels)
    kernels |= {run: run.kernel(memory.flat) for run in runs if isinstance(run, Transfer)}
    launched = [run if isinstance(run, Transfer) else run.launch for run in runs]
    positions = {launch: position for position, launch in enumerate(dict.fromkeys(launched))}
    tiles = tuple(kernels[launch] for launch in positions)
    buffers = memory.allocate(runs)
    limits.check_workspace(memory.workspace, schedule.max_workspace)
    order = (
        Call(positions[launch])
        if isinstance(run, Transfer)
        else Call(positions[launch], {memory[own]: memory[x] for own, x in run.instead.items()}, run.stage)
        for run, launch in zip(runs, launched, strict=True)
    )
    module = Module(
        args=tuple(memory[tensor] for tensor in args),
        workspace=memory.workspace,
        launches=tuple(_to_threads(kernel, buffers, target, sizes) for kernel in tiles),
        warp_size=target.warp_size,
        strict=schedule.strict,
        freedoms=_freedoms(schedule, placements),
        order=tuple(order) if len(runs) > len(tiles) else None,
        sizes=sizes,
        inout=frozenset(memory[x] for x in args if isinstance(x, Compute) and x.old),
    )
    snapshots: dict[str, Callable[[], str]] = {
        "Loop nest": schedule.loop_nest,
        "Tile IR": partial(tile_text.to_text, tiles, target.warp_size),
        "Thread IR": partial(thread_text.to_text, module),
    }
    for name, run in _THREAD_PASSES.items():
        module = replace(module, launches=tuple(map(run, module.launches, tiles)))
        snapshots[name] = partial(thread_text.to_text, module)
    for launch, kernel in zip(module.launches, tiles, strict=True):
        limits.check_resources(launch, kernel, target)
    return Lowered(tiles, module, snapshots)


def _to_threads(
    kernel: TileKernel, buffers: Mapping[Tensor, Buffer], target: Target, sizes: tuple[Size, ...]
) -> Launch:
    barriers = find_barriers(kernel, target.warp_size)
    return replace(make_threads(kernel, buffers, target, barriers, pipelining=emit_pipeline), sizes=sizes)


def lower_excerpt(excerpt: Schedule, target: Target) -> Lowered:
    """Whatever it reads of the whole program is an argument."""
    args = with_updates(excerpt, [*(x for x in excerpt.names if not excerpt.producer(x)), *excerpt.outputs])
    formulas = [stage.formula for stage in excerpt.stages]
    axes = (axis for own in formulas for axis in own.axes + own.reduce_axes if axis.is_dynamic)
    nodes = expr.walk(*(part for own in formulas for part in (own.term, own.where)))
    indices = (node for node in nodes if isinstance(node, Index) and node.is_dynamic)
    sizes = sizes_in([*axes, *indices, *(extent for tensor in args for extent in tensor.shape)])
    return _run_passes(excerpt, args, target, tuple(sizes))


def with_updates(schedule: Schedule, args: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """An update in place takes its input's place among the arguments, whichever of the two are listed."""
    updates: dict[object, Tensor] = {}
    for update in (x for x in schedule.outputs if isinstance(x, Compute) and x.old):
        if updates.setdefault(update.old, update) is not update:
            raise ArgumentError(f"{update.name} is updated in place twice.", "Give it one formula.")
    listed = {id(tensor) for tensor in args}
    own = (x for x in args if not (isinstance(x, Compute) and x.old in updates and id(x.old) in listed))
    return tuple(updates.get(x, x) if isinstance(x, Tensor) else x for x in own)


def check_arguments(schedule: Schedule, args: Sequence[Tensor]) -> None:
    counts = Counter(tensor for tensor in args if isinstance(tensor, Tensor))
    for tensor in args:
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"A kernel's arguments are tensors, which {tensor!r} is not.")
        if counts[tensor] > 1:
            raise ArgumentError(f"{tensor.name} is listed twice among the kernel's arguments.")
        if isinstance(tensor, Compute) and tensor not in schedule.uses.outputs:
            remedy = "Pass it to create_schedule with the others."
            raise ArgumentError(f"{tensor.name} is an argument, but no output of the schedule.", remedy)
    counts.update(x.old for x in args if isinstance(x, Compute) and x.old)
    for tensor in schedule.names:
        if (isinstance(tensor, Input) or tensor in schedule.uses.outputs) and tensor not in counts:
            role = "an output" if isinstance(tensor, Compute) else "an input"
            raise ArgumentError(f"{tensor.name} is {role}, but is missing from the kernel's arguments.")


def _multiplies_float8(formula: Formula) -> bool:
    return sum(load.dtype in dtypes.FLOAT8 for load in formula.loads) > 1


def _freedoms(schedule: Schedule, placements: Sequence[Placement]) -> tuple[str, ...]:
    taken = dict(schedule.freedoms)
    stages = [placed for placement in placements for placed in placement.stages]
    if any(
        placed.reorders and (placed.formula.rounds_by_order or placed.formula.carried) for placed in stages
    ):
        taken[freedoms.REORDERED] = None
    if any(placed.repair for placed in stages):
        taken[freedoms.RUNNING_MAXIMUM] = None
    for stage in (placed.stage for placed in stages):
        if stage.approximates:
            taken[freedoms.APPROXIMATED] = None
        if stage.cooperation and stage.cooperation.tf32:
            taken[freedoms.TF32] = None
        if stage.cooperation and stage.cooperation.warps and _multiplies_float8(stage.formula):
            taken[freedoms.FLOAT8_SUMS] = None
    if schedule.strict and taken:
        raise ScheduleError(f"The schedule is strict, but {' and '.join(taken)}.")
    nodes = expr.walk(*(placed.formula.term for placed in stages))
    if any(placed.is_fma for placed in stages) or any(
        isinstance(x, expr.Op) and x.name == "fma" for x in nodes
    ):
        taken[freedoms.FMA] = None
    return tuple(taken)
