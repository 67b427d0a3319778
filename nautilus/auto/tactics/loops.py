"""Short sequences of primitives that all rules use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nautilus.ir.access import Access
from nautilus.ir.expr import Load
from nautilus.ir.index import Var
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.loops import Loop
from nautilus.schedule.primitives.base import LoopRef

LEAST_ALIGNED = 512  # elements of a row


def accumulator_of(stage: Stage, root: Stage) -> Stage:
    """The stage that keeps a reduction in registers. Only then is it stored, or rounded as declared."""
    if stage is not root and stage.tensor.dtype == stage.formula.term.dtype:
        return stage
    local = stage.schedule[stage.schedule.cache_write(stage, "local")]
    if stage is not root:
        stage.compute_inline()
    return local


def gather(stage: Stage, loops: Sequence[LoopRef], name: str = "") -> Loop:
    """One loop for several, which are first made neighbours."""
    wanted = [stage.leaf(loop) for loop in loops]
    if len(wanted) == 1:
        return wanted[0]
    leaves = stage.tree.leaves
    first = min(map(leaves.index, wanted))
    arrange(stage, [*leaves[:first], *wanted, *(loop for loop in leaves[first:] if loop not in wanted)])
    return stage.fuse(*wanted, name=name) if name else stage.fuse(*wanted)


def arrange(stage: Stage, loops: Iterable[LoopRef | None]) -> None:
    """`reorder`, unless the loops stand in that order already."""
    wanted = [stage.leaf(loop) for loop in loops if loop is not None]
    if wanted != [loop for loop in stage.tree.leaves if loop in wanted]:
        stage.reorder(*wanted)


def cut(stage: Stage, loop: LoopRef, outer: str, **inner: int) -> dict[str, Loop]:
    """Splits a loop into named digits, given the extents of all but the first. Extents of 1 are left out."""
    rest = stage.leaf(loop)
    stem, digits = rest.name, {}
    wanted = [(role, extent) for role, extent in inner.items() if extent > 1]
    for number, (role, extent) in reversed(list(enumerate(wanted))):
        remainder = f"{stem}_{outer}" if number == 0 else f"{stem}_above_{role}"
        rest, digits[role] = stage.split(rest, factor=extent, names=[remainder, f"{stem}_{role}"])
    return {outer: rest, **dict(reversed(digits.items()))}


def is_worth_aligning(access: Load, axis: Var) -> bool:
    """Whether the axis walks through memory, in rows that are long beside the turns that `align` adds."""
    view = Access.of(access)
    return axis.extent >= LEAST_ALIGNED and view.stride(axis) == 1 and not view.address.children


def align_row(stage: Stage, loop: Loop, width: int, tensor: str | None = None) -> None:
    """To the tensor's rows if the stage walks through them, and else to its own if it stores any."""
    source = as_stored(stage.schedule, tensor) if tensor and tensor in stage.schedule.names.values() else None
    reads = (x for x in stage.written_out.loads if x.source is source)
    if loop.axis and any(is_worth_aligning(read, loop.axis) for read in reads):
        stage.align(loop, width, source)
    elif loop.axis and stage.formula.is_pure and is_worth_aligning(stage.element, loop.axis):
        stage.align(loop, width)


class Digit(NamedTuple):
    """`axis // stride % extent`"""

    axis: Var
    stride: int
    extent: int


def in_digits(
    stage: Stage, axes: Sequence[Var], digits: Sequence[Digit], outer: str = ""
) -> tuple[list[Loop], list[Loop]]:
    """Splits the axes into `digits`. Returns what is left of each above those, and the digits' loops.

    With no name for that `outer` part, an axis ends with its highest digit.
    """
    rests, loops = list[Loop](), dict[Digit, Loop]()
    for axis in axes:
        own = sorted((digit for digit in digits if digit.axis is axis), key=lambda digit: -digit.stride)
        named = {f"by{digit.stride}": digit for digit in own}
        top, *lower = [outer] * bool(outer or not own) + list(named)
        made = cut(stage, axis, top, **{role: named[role].extent for role in lower})
        rests += [made[top]] * (top not in named)
        loops |= {digit: made[role] for role, digit in named.items()}
    return rests, [loops[digit] for digit in digits]


def pick(digits: Mapping[str, Loop], *roles: str) -> list[Loop]:
    return [digits[role] for role in roles if role in digits]


def write_out(reader: Stage, source: str) -> None:
    """Has it read `source` directly, not through views whose subscripts a ragged split would spoil."""
    schedule = reader.schedule
    if reader not in schedule.readers(schedule.tensor(source)):
        schedule[schedule.cache_read(source, "local", [reader])].compute_inline()


def one_access(reader: Stage, read: Load) -> dict[str, Any]:
    """The argument that has `cache_read` serve just this read, where the tensor is read in several ways."""
    same = [load for load in reader.formula.loads if load.source is read.source]
    return {"access": same.index(read)} if len(same) > 1 else {}


def as_stored(schedule: Schedule, name: str) -> Tensor:
    """A tensor that earlier launches made. Of a reduction that stayed on the chip, they stored a copy."""
    tensor = schedule.tensor(name)
    producer = schedule.producer(tensor)
    readers = schedule.readers(tensor) if producer and producer.host and producer.formula.combiner else []
    copies = (x.tensor for x in readers if x.stored_along is not None and x.formula.copied is tensor)
    return next(filter(schedule.readers, copies), tensor)


def exclusive_readers(schedule: Schedule, tensor: Tensor, members: list[Stage]) -> list[Stage]:
    """The readers of `tensor` that are members, or are inlined into members alone."""

    def is_inside(stage: Stage) -> bool:
        return stage in members or (stage.inlined and all(map(is_inside, schedule.readers(stage.tensor))))

    def is_read(stage: Stage) -> bool:
        return stage in members or any(map(is_read, schedule.readers(stage.tensor)))

    return [stage for stage in schedule.readers(tensor) if is_inside(stage) and is_read(stage)]
