"""The same steps on the same formula, with numbers so small that every element fits the screen."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any

from nautilus import frontends
from nautilus.errors import NautilusError, ScheduleError
from nautilus.frontends.notation.editing import whole_numbers, with_sizes, with_whole_numbers
from nautilus.ir import dtypes
from nautilus.ir.layout import SWIZZLE_SPANS
from nautilus.ir.tensor import Compute, Program, distinct_names, in_order
from nautilus.lower import Lowered, lower
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.loops import THREAD_UNITS, Loop, Split
from nautilus.schedule.trace import Step
from nautilus.target import Target
from nautilus.watch.extents import MATRIX_SIDE, Extents, Scale, has_halo, on_tensor_cores
from nautilus.watch.forest import Forest
from nautilus.watch.sizes import Axis, Numbers, smaller_numbers
from nautilus.watch.tracing import is_likely_whole

_SIDES = {0: 16, 1: 16, 2: 8}  # by the highest rank of a tensor
_SIDE_OF_MANY_AXES = 4
_SMALL = 256  # elements and threads of a kernel that is played as it is
_TEAM = 8  # threads that share out a tile
_STAGES = 2
_TURNS = 3, 4  # of a pipeline: the fewest in which its ring comes round, or else a power of two
_BYTE_DEPTHS = 32, 64  # terms that fill the narrowest swizzle, at one or two a byte; such tiles get two turns
_LARGEST_FOR_SHUFFLES = 512  # elements; beyond this, whole warps are not worth the room that they take
# These change how data is moved or laid out, and never who computes what.
_DISPENSABLE = ("swizzle", "pad_rows", "widen", "vectorize", "persist", "bulk_copy", "pipeline")

_Proposal = tuple[Numbers, Sequence[Step | None]]


@dataclass(frozen=True, eq=False)
class Miniature:
    program: Program
    schedule: Schedule
    lowered: Lowered
    sizes: tuple[tuple[str, int, int], ...]  # each that changed: its name if it has one, before, and after
    steps: tuple[tuple[Step, Step | None], ...]  # likewise; None where the step had to go


_Maker = Callable[[Numbers, Sequence[Step | None]], Miniature]


def shrink(program: Program, schedule: Schedule, target: Target) -> Miniature:
    """Gives up as little as it must. At worst that is the kernel as it is, which may be too large to show."""
    text, steps = _text_of(program), schedule.trace

    def miniature(numbers: Numbers, kept: Sequence[Step | None]) -> Miniature:
        small, written = frontends.parse(with_whole_numbers(text, numbers)), whole_numbers(text)
        shrunk = _replayed(small, [step for step in kept if step], schedule)
        shrunk.strict = schedule.strict
        sizes = tuple((key if isinstance(key, str) else "", written[key], n) for key, n in numbers.items())
        changes = tuple((old, new) for old, new in zip(steps, kept, strict=True) if old != new)
        return Miniature(small, shrunk, lower(shrunk, small.args, target), sizes, changes)

    if max(tensor.size for tensor in program.at().args) <= _SMALL and _is_small(
        whole := miniature({}, steps)
    ):
        return whole
    forest = Forest(schedule)
    roomy = _first_to_lower(_proposals(text, forest, target, is_spare=False), miniature, steps)
    if not any(map(on_tensor_cores, forest.launches)) or is_likely_whole(roomy.lowered.module, target):
        return roomy
    lost = [old for old, new in roomy.steps if new is None]  # which would work no better at smaller sizes
    proposals = (
        (numbers, [None if old in lost else new for old, new in zip(steps, kept, strict=True)])
        for numbers, kept in _proposals(text, forest, target, is_spare=True)
    )
    spare = _first_to_lower(proposals, miniature, steps)
    return min(roomy, spare, key=lambda kernel: sum(x.size for x in kernel.program.at().args))


def _first_to_lower(proposals: Iterator[_Proposal], miniature: _Maker, steps: Sequence[Step]) -> Miniature:
    first = next(proposals)
    for proposal in itertools.chain([first], proposals):
        with contextlib.suppress(NautilusError):
            return miniature(*proposal)
    if found := _without_refused(first, miniature, lambda step: step.primitive in _DISPENSABLE):
        return found
    for proposal in *_concessions(*first), (first[0], steps):
        with contextlib.suppress(NautilusError):
            return miniature(*proposal)
    # At other sizes, a stage that a step names may have been simplified away.
    return _without_refused(first, miniature, lambda _: True) or miniature({}, steps)


def _without_refused(
    proposal: _Proposal, miniature: _Maker, may_go: Callable[[Step], bool]
) -> Miniature | None:
    numbers, kept = proposal[0], list(proposal[1])
    while True:
        try:
            return miniature(numbers, kept)
        except NautilusError as refusal:
            if refusal.step is None:
                return None
            position, step = [(n, step) for n, step in enumerate(kept) if step][refusal.step]
            if not may_go(step):
                return None
            kept[position] = None


def _replayed(small: Program, steps: Sequence[Step], original: Schedule) -> Schedule:
    """A cache is named after what it computes, which other sizes may change. Later steps follow its name."""
    records = [step.to_json() for step in steps]
    try:
        return Schedule.from_json(small.outputs, records)
    except ScheduleError as refusal:
        if refusal.step is None or not (old := steps[refusal.step].stage):
            raise
        names = [stage.name for stage in Schedule.from_json(small.outputs, records[: refusal.step]).stages]
        known = {stage.name for stage in original.stages} | {step.stage for step in steps}
        if old in names or len(new := [name for name in names if name not in known]) != 1:
            raise
    moved = (replace(step, stage=new[0]) if step.stage == old else step for step in steps)
    return _replayed(small, [step.renamed({old: new[0]}) for step in moved], original)


def _is_small(kernel: Miniature) -> bool:
    return all(
        math.prod(launch.grid) * launch.threads <= _SMALL and all(x.size <= _SMALL for x in launch.shared)
        for launch in kernel.lowered.module.at().launches
    )


def _proposals(text: str, forest: Forest, target: Target, is_spare: bool) -> Iterator[_Proposal]:
    program, written, schedule = frontends.parse(text), whole_numbers(text), forest.schedule
    side = _SIDES.get(max(len(tensor.shape) for tensor in program.args), _SIDE_OF_MANY_AXES)
    for scale in _scales(forest, side, target.warp_size, is_spare):
        extents = Extents(forest, scale)
        numbers = smaller_numbers(text, _needs(forest, extents, side), side)
        small = frontends.parse(with_whole_numbers(text, numbers))
        if extents.keeps_shuffles and max(tensor.size for tensor in small.at().args) > _LARGEST_FOR_SHUFFLES:
            extents = Extents(forest, replace(scale, warp_size=None))
            numbers = smaller_numbers(text, _needs(forest, extents, side), side)
        renumbered = {written[key]: value for key, value in numbers.items()}
        steps = [_smaller(n, forest, extents, renumbered) for n in range(len(schedule.trace))]
        yield numbers, _without_overshoot(steps, small) if any(map(has_halo, forest.launches)) else steps


def _without_overshoot(steps: Sequence[Step], small: Program) -> list[Step]:
    """No split's factor exceeds its loop. How long a loop made by `reshape` is, only a replay tells."""
    schedule, fitted = Schedule.from_json(small.outputs, []), list(steps)
    with contextlib.suppress(NautilusError):  # the proposal is then refused in its turn
        for position, step in enumerate(steps):
            if step.primitive == "split" and step.stage and (factor := step.options.get("factor")):
                stage = schedule[step.stage]
                factor = min(factor, stage.tree.whole_extents[stage.find(step.arguments[0])])
                fitted[position] = replace(step, options={**step.options, "factor": factor})
            schedule.apply(fitted[position])
    return fitted


def _concessions(numbers: Numbers, steps: Sequence[Step | None]) -> Iterator[_Proposal]:
    """Without more and more of the steps that it can spare."""
    for primitive in _DISPENSABLE:
        if any(step and step.primitive == primitive for step in steps):
            steps = [None if step and step.primitive == primitive else step for step in steps]
            yield numbers, steps


def _text_of(program: Program) -> str:
    if program.text is None:
        return frontends.to_notation(program)
    usual = frontends.parse(program.text).sizes
    return with_sizes(program.text, {name: n for name, n in program.sizes.items() if usual[name] != n})


def _scales(forest: Forest, side: int, warp_size: int, is_spare: bool) -> Iterator[Scale]:
    """A wgmma takes 64 rows. Which loop gives the rows is for the lowering to say, so each is tried."""
    by_warpgroups = (
        launch.root.stage
        for launch in itertools.filterfalse(has_halo, forest.launches)
        if any(x.stage.cooperation and x.stage.cooperation.instruction == "wgmma" for x in launch.stages)
    )
    choices = [[x for x in stage.tree.leaves if x.is_walked and not x.reduces] for stage in by_warpgroups]
    guesses = range(max(map(len, choices), default=0))
    rows = [frozenset(loops[guess % len(loops)] for loops in choices if loops) for guess in guesses]
    multiplying = [x.stage for launch in forest.launches if on_tensor_cores(launch) for x in launch.stages]
    has_bytes = any(x.scope == "shared" and dtypes.size_of(x.tensor.dtype) == 1 for x in multiplying)
    for depth in _BYTE_DEPTHS if has_bytes else (MATRIX_SIDE,):
        for tall in *rows, frozenset(itertools.chain(*choices)):
            for turns in (2,) if has_bytes or is_spare else _TURNS if multiplying else _TURNS[:1]:
                yield Scale(side, warp_size, tall, turns, depth, is_spare)


def _needs(forest: Forest, extents: Extents, side: int) -> dict[Axis, int]:
    """A guest's own axes cover what its host reads, so they ask for nothing. No sum is left one term."""
    needs: dict[object, int] = {}
    multiplying = {x.stage for launch in forest.launches if on_tensor_cores(launch) for x in launch.stages}
    for loop, stage in forest.owner.items():
        if loop.axis and loop.reduces and _sums_over_halo(stage, forest):
            needs[loop.axis.plain] = MATRIX_SIDE  # all taps, and one tile of channels
        is_own = extents.covers(loop) and not isinstance(forest.fate.get(loop), Loop)
        is_guest = stage.host or all(forest.owner[piece].host for piece in forest.pieces(loop))
        if loop.axis and is_own and (loop.reduces or not is_guest):
            need, split = extents[loop], forest.fate.get(loop)
            is_plain = all(forest.owner[piece] not in multiplying for piece in forest.pieces(loop))
            if is_plain and isinstance(split, Split) and forest.full[loop] % forest.full[split.inner]:
                need -= extents[split.inner] > 1  # a ragged edge stays ragged
            if is_plain and multiplying:  # tensor cores make the tensors large enough
                need = min(need, 1 if extents.scale.is_spare else 2)
            needs[loop.axis.plain] = max(need, needs.get(loop.axis.plain, 1))
    return {
        (name, label): needs.get(axis.plain, 1 if axis in tensor.axis else side)
        for tensor, name in distinct_names(in_order(forest.schedule.outputs)).items()
        if isinstance(tensor, Compute)
        for axis, label in tensor.axis_names.items()
    }


def _smaller(position: int, forest: Forest, extents: Extents, renumbered: dict[int, int]) -> Step:
    step, splits = forest.schedule.trace[position], forest.splits.get(position, [])
    owner = forest.schedule if step.stage is None else forest.schedule[step.stage]
    call = signature(getattr(owner, step.primitive)).bind(*step.arguments, **step.options)
    given = call.arguments
    new: dict[str, Any] = {}
    trace, has_halos = forest.schedule.trace, any(map(has_halo, forest.launches))
    match step.primitive, owner:
        case "split", _ if given.get("nparts"):
            new["nparts"] = extents[splits[0].outer]
        case "split", _ if _makes_groups(position, trace):
            new["factor"] = renumbered.get(given["factor"], given["factor"])
        case "split", Stage() as stage if splits[0].inner.reduces and _sums_over_halo(stage, forest):
            pass  # the packed filters follow the order of these terms
        case "split", _ if _makes_axes(position, trace) and (
            has_halos or not extents.covers(splits[0].inner)
        ):
            pass  # nothing is known of what the new axes need
        case "split" | "rfactor_dependent", _:
            new["factor"] = extents[splits[0].inner]
        case "tile", _:
            new = {"x_factor": extents[splits[0].inner], "y_factor": extents[splits[1].inner]}
        case "regroup", _:
            new["factor"] = renumbered.get(given["factor"], given["factor"])
        case "pad", _:
            least_tile = MATRIX_SIDE // 2 if extents.scale.is_spare else MATRIX_SIDE
            most = least_tile if any(map(on_tensor_cores, forest.launches)) else 4
            new["multiples"] = [min(multiple, most) for multiple in given["multiples"]]
        case "pipeline", _ if "stages" in given:
            new["stages"] = _STAGES
        case "widen", _:
            new["extent"] = 1  # the tile still covers all that is read
        case "swizzle", _ if given.get("span") and has_halos:
            new["span"] = min(SWIZZLE_SPANS)
        case "persist", _:
            new["blocks"] = 1
        case "tensorize", _:
            stage = forest.schedule[step.stage or ""]
            new["warps"] = _warps(given.get("instruction"))[:: -1 if _takes_columns_first(stage) else 1]
        case "cooperate", Stage() as stage:
            threads = _block_size(stage, forest, extents)
            if given.get("threads") or not (threads or stage.host):
                new["threads"] = min(threads or _TEAM, given.get("threads") or _TEAM)
    names = list(given)[: len(step.arguments)]
    by_position = {names.index(name): new.pop(name) for name in names if name in new}
    arguments = tuple(by_position.get(place, value) for place, value in enumerate(step.arguments))
    return replace(step, arguments=arguments, options={**step.options, **new})


def _sums_over_halo(stage: Stage, forest: Forest) -> bool:
    is_product = stage.cooperation and stage.cooperation.instruction
    return bool(is_product) and any(has_halo(launch) and launch.of(stage) for launch in forest.launches)


def _makes_axes(position: int, trace: Sequence[Step]) -> bool:
    """Whether `reshape` turns the loops of this split into its stage's axes."""
    later = trace[position + 1 :]
    return any(step.primitive == "reshape" and trace[position].stage in step.arguments for step in later)


def _makes_groups(position: int, trace: Sequence[Step]) -> bool:
    """Whether this split gives its stage the axes that `regroup` gave another, and so follows the formula."""
    factors = (step.arguments[-1] for step in trace if step.primitive == "regroup")
    return _makes_axes(position, trace) and trace[position].options.get("factor") in factors


def _warps(instruction: object) -> list[int]:
    return [4, 1] if instruction == "wgmma" else [1, 1]


def _takes_columns_first(stage: Stage) -> bool:
    """Whether only the operand of its columns is computed in registers, and so has the instruction's rows."""
    columns = stage.formula.axes[-1:]
    held = (
        x for x in stage.formula.loads if (own := stage.schedule.producer(x.source)) and own.scope == "local"
    )
    return {x.vars.issuperset(columns) for x in held} == {True}


def _block_size(stage: Stage, forest: Forest, extents: Extents) -> int | None:
    """What the other stages of its launch make it, if they do."""
    beside = [x.stage for launch in forest.launches if launch.of(stage) for x in launch.stages]
    for other in reversed(beside):
        if other.cooperation and other.cooperation.warps:
            return 32 * math.prod(_warps(other.cooperation.instruction))
        if bound := [leaf for leaf in other.tree.leaves if leaf.unit in THREAD_UNITS]:
            return math.prod(map(extents.of_leaf, bound))
    return None
