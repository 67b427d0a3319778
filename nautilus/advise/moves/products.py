"""Moves for a contraction: a reduction in which each operand serves a whole row or column of results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from nautilus.advise.editing import Entry
from nautilus.advise.mappings.threads import power_of_two, team_each, thread_each
from nautilus.advise.mappings.tiles import (
    TiledProduct,
    may_unpack,
    shared_tiles,
    tensor_tiles,
    unpacking_tiles,
)
from nautilus.advise.moves.rewriting import listed, rewritings
from nautilus.advise.situation import Launch, Move, Situation
from nautilus.errors import ScheduleError
from nautilus.graph.patterns.pieces import are_worth_cutting
from nautilus.graph.patterns.relations import own_axes
from nautilus.graph.patterns.structure import Contraction
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.pieces import PIECE_TYPE
from nautilus.target.matrix_units import MMA, WGMMA


def tile_product(launch: Launch) -> Iterator[Move]:
    if not (product := _product_of(launch)):
        return
    epilogue = product.root.name
    if not launch.tiles:
        rows, columns, _ = product.contraction.shape
        operands = listed(load.source.name for load in product.member.formula.loads)
        why = (
            f"Up to {int(max(rows, columns)):,} results need the same element, and each reads it from global "
            "memory. A block that computes a tile of them can load it once, for all its threads."
        )
        for make in _rewritings(launch, product, shared_tiles):
            yield Move(
                f"tile {epilogue}", f"Stage {operands} in shared memory", why, make, launch.estimate.time_us
            )
    elif (after := launch.now.launches_of([epilogue])) not in ([], [launch]):
        why = (
            f"{launch.root.name} is stored, only for {epilogue} to read it back. "
            "It can use the sums in registers."
        )
        for make in _rewritings(launch, product, lambda found: same_mapping(launch, found.stage)):
            title = f"Compute {epilogue} in the launch of {launch.root.name}"
            yield Move(f"fuse {epilogue}", title, why, make, after[0].estimate.time_us)


def use_tensor_cores(launch: Launch) -> Iterator[Move]:
    now, multiplying = launch.now, launch.estimate.counts.multiplying
    if multiplying and (multiplying.by_warpgroups or WGMMA.name not in now.instructions):
        return
    if not (product := _product_of(launch)) or not (typed := product.typed(now.target, now.options.tf32)):
        return
    dtype = typed.dtype or ""
    ratio = now.target.peak_flops(dtype, tensor_cores=True) / now.target.peak_flops()
    for name in now.instructions:
        title = f"Multiply on tensor cores, with {name}"
        why = (
            f"They multiply tiles of {dtype} from shared memory, at {ratio:.0f} times the rate of float32 "
            "units."
        )
        if launch.on_tensor_cores:
            why = (
                "With wgmma four warps multiply together, straight from shared memory, while they do other "
                "work."
            )
        if not launch.on_tensor_cores or name == WGMMA.name:
            for make in _rewritings(launch, product, partial(_on_tensor_cores, now, name)):
                yield Move(f"tensor cores {launch.root.name}", title, why, make, 2 * launch.estimate.time_us)


def multiply_in_pieces(launch: Launch) -> Iterator[Move]:
    now = launch.now
    if launch.on_tensor_cores or not (now.instructions and now.options.allows("pieces")):
        return
    if not (product := _product_of(launch)) or product.typed(now.target, now.options.tf32):
        return
    if not (are_worth_cutting([product.contraction]) and (typed := product.in_pieces())):
        return

    def apply(instruction: str, found: TiledProduct) -> None:
        if not (own := found.in_pieces()):
            raise ScheduleError(f"The factors of {found.stage.name} cannot be cut into pieces.")
        tensor_tiles(found, own, instruction)

    ratio = now.target.peak_flops(PIECE_TYPE, tensor_cores=True) / now.target.peak_flops()
    why = (
        f"Three {PIECE_TYPE} pieces hold a float32 exactly. Tensor cores then take {typed.multiplications} "
        f"products in the place of one, but at {ratio:.0f} times the rate, and no accuracy is lost."
    )
    for name in now.instructions:
        title = f"Multiply in pieces on tensor cores, with {name}"
        for make in _rewritings(launch, product, partial(apply, name)):
            yield Move(f"pieces {launch.root.name}", title, why, make, 2 * launch.estimate.time_us)


def unpack_in_registers(launch: Launch) -> Iterator[Move]:
    now, sums = launch.now, [stage for stage in launch.stages if stage.formula.combiner]
    is_done = any(stage.scope == "local" and not stage.formula.combiner for stage in launch.stages)
    found = (
        _find(now.simplified, sums[0]) if len(sums) == 1 and launch.on_tensor_cores and not is_done else None
    )
    if not (found and (typed := found.typed(now.target, False)) and may_unpack(typed, now.instructions)):
        return

    def apply(schedule: Schedule) -> Stage:
        if not ((own := _find(schedule, sums[0])) and (product := own.typed(now.target, False))):
            raise ScheduleError(f"Tensor cores cannot take {sums[0].name} as it is written.")
        if not may_unpack(product, now.instructions):
            raise ScheduleError(f"{sums[0].name} no longer reads a packed operand.")
        unpacking_tiles(own, product)
        return own.root

    why = (
        "The weights are unpacked on their way into shared memory, and are then moved at full size. They can "
        "stay packed until each lane unpacks the elements that it hands to the tensor cores."
    )
    launches, rewrites = now.around([found.root.name, found.stage.name])
    for make in rewritings(launches, apply, rewrites) if launches else ():
        stake = sum(x.estimate.time_us for x in launches)
        yield Move(f"unpack {found.stage.name}", "Unpack the weights in registers", why, make, stake)


def same_mapping(launch: Launch, stage: Stage) -> Stage:
    """Gives a reduction to the GPU in the way that `launch` had. Returns the root."""
    product = TiledProduct.of(stage, stage.schedule.expanded())
    shared = [x for own in launch.stages for x in launch.thread_loops(own) if x.reduces]
    if product and launch.on_tensor_cores:
        _, step = next(launch.steps("tensorize"))
        _on_tensor_cores(launch.now, step.given.get("instruction", MMA.name), product)
        return product.root
    if product and launch.tiles:
        shared_tiles(product)
        return product.root
    if shared:
        lanes = max(launch.extent(own, shared[0]) for own in launch.stages)
        team_each({stage: own_axes(stage.formula)}, power_of_two(lanes, 1024))
    else:
        thread_each(stage)
    return stage


def _on_tensor_cores(now: Situation, instruction: str, product: TiledProduct) -> None:
    if not (typed := product.typed(now.target, now.options.tf32)):
        raise ScheduleError(f"Tensor cores cannot take {product.stage.name} as it is written.")
    tensor_tiles(product, typed, instruction)


def _product_of(launch: Launch) -> TiledProduct | None:
    """The launch's one reduction, if that is a contraction once the launch has plain loops again."""
    sums = [stage for stage in launch.stages if stage.formula.combiner]
    if len(sums) != 1 or not (
        Contraction.of(launch.formulas[sums[0]]) or _find(launch.now.simplified, sums[0])
    ):
        return None
    return _find(launch.now.without(*_with_epilogue(launch)), sums[0])


def _find(schedule: Schedule, like: Stage) -> TiledProduct | None:
    formulas = schedule.expanded()
    own = (x for x in formulas if x.stem is like.stem and x.loops_are_untouched and not x.host)
    return next(filter(None, (TiledProduct.of(stage, formulas) for stage in own)), None)


def _with_epilogue(launch: Launch) -> tuple[list[Launch], list[Entry]]:
    """The launches of a product and of the elementwise stages after it, and the rewrites that join them."""
    now, names = launch.now, {stage.name for stage in launch.stages}
    found = _find(now.simplified, next(stage for stage in launch.stages if stage.formula.combiner))
    after = [found.stage] if found else []
    for stage in after:  # which grows
        after += (x for x in now.simplified.readers(stage.tensor) if found and (x.inlined or x is found.root))
    names |= {stage.name for stage in after} if found and found.root in after else set()
    return now.launches_of(names), [entry for entry in now.rewrites if entry.subject in names]


def _rewritings(
    launch: Launch, product: TiledProduct, mapping: Callable[[TiledProduct], object]
) -> Iterator[Callable[[], Schedule]]:
    def apply(schedule: Schedule) -> Stage:
        found = _find(schedule, product.stage)
        assert found
        mapping(found)
        return found.root

    launches, rewrites = _with_epilogue(launch)
    return rewritings(
        list(dict.fromkeys([*launches, *launch.now.launches_of([product.root.name])])), apply, rewrites
    )
