"""The Schedule level's printer: the loop nest, as Python would read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from nautilus.ir import expr
from nautilus.ir.expr import SYMBOLS, TRUE, Carried, Load
from nautilus.ir.node import Expr
from nautilus.ir.origin import Origin
from nautilus.ir.tensor import Tensor
from nautilus.schedule.formula import Formula
from nautilus.schedule.loops import Fuse, Loop, Split
from nautilus.schedule.placed import Placed, Placement
from nautilus.schedule.placement import place_with_repeats
from nautilus.schedule.record import AnySchedule, StageRecord

_MEMORIES = {"global": "global memory", "shared": "shared memory", "local": "registers"}


@dataclass(frozen=True)
class NestLine:
    depth: int
    text: str
    origin: Origin
    unit: str | None = None  # for a loop, what it is bound to
    extent: int = 0  # of a loop

    @property
    def indented(self) -> str:
        return "  " * self.depth + self.text


def nest_lines(schedule: AnySchedule) -> list[NestLine]:
    lines: list[NestLine] = []
    for step in place_with_repeats(schedule):
        lines += _stage_lines(step, step.root, 0) if isinstance(step, Placement) else [_repeat_line(step)]
    return lines


def _repeat_line(stage: StageRecord) -> NestLine:
    assert stage.repeats
    names = stage.schedule.names
    given = "".join(f", {names[own]}={names[x]}" for own, x in stage.repeats.inputs.items() if own is not x)
    return NestLine(0, f"{stage.name} = repeat({stage.repeats.original.name}{given})", stage.origin())


def _stage_lines(launch: Placement, placed: Placed, depth: int) -> Iterator[NestLine]:
    stage = placed.stage
    instruction, sharing = stage.cooperation and stage.cooperation.instruction, _sharing(stage)
    note = ""
    if placed.region and not placed.is_stored:
        shape = " × ".join(str(axis.extent) for axis in placed.region.axes) or "1"
        share = f", {placed.region.size} a thread" if placed.region.layout else ""
        note = f"  # {shape} in {_MEMORIES[stage.scope]}{share}"
        note += ", running on from tile to tile" * stage.rolls
        note += f", {sharing}" if instruction and not placed.vars else ""
        note += "".join(f", {remark}" for remark in _storage_remarks(stage))
    elif stage.resident_blocks > 1:
        note = f"  # with registers for {stage.resident_blocks} blocks on a multiprocessor"
    for loop, var in placed.vars.items():
        if placed.region and loop.axis and var.extent == 1 and not stage.claim_on(loop):
            continue  # the tile does not extend along this axis
        remark = _remark(loop, sharing if var in placed.axes else "")
        if stage.persistent_blocks and loop.unit == "blockIdx.x":
            remark += f", in turns by at most {stage.persistent_blocks} persistent blocks"
        text = f"for {loop} in range({var.extent}):{f'  # {remark}' if remark else ''}"
        yield NestLine(depth, text, stage.origin(loop), loop.unit, int(var.extent))
        depth += 1
        for guest in launch.guests(placed, loop):
            yield from _stage_lines(launch, guest, depth)
    if stage.promotion:
        note += f"{',' if note else '  #'} promoted after each {stage.promotion.loop or 'tile'}"
    if placed.repair:
        note += f"{',' if note else '  #'} repaired when {placed.repair.read.source.name} changes"
    *definitions, statement = _statements(stage, stage.written_out)
    for text in (*definitions, statement + note):
        yield NestLine(depth, text, replace(stage.origin(), inlined=placed.inlined))


def sketch(stage: StageRecord) -> list[str]:
    """A stage's loops with all that is inside them, even midway through a schedule, where stages cannot be
    placed yet. An extent that depends on the placing is given as `tile`."""
    if stage.inlined:
        return []
    if stage.repeats:
        return [_repeat_line(stage).text]
    tree, lines = stage.tree, list[str]()
    extents = tree.whole_extents
    on_tile = {root for root in tree.roots if stage.host and (stage.rolls or not root.reduces)}
    for relation in tree.relations:
        if isinstance(relation, Split) and relation.parent in on_tile:
            on_tile.add(relation.outer if relation.factor else relation.inner)
        elif isinstance(relation, Fuse) and on_tile.intersection(relation.parts):
            on_tile.add(relation.fused)
    is_shared_out = False
    for depth, loop in enumerate(tree.leaves):
        is_shared_out |= stage.cooperation is not None and stage.cooperation.first in (None, loop)
        remark = _remark(loop, _sharing(stage) * is_shared_out)
        span = "tile" if loop in on_tile else f"range({extents[loop]})"
        lines.append(f"{'  ' * depth}for {loop} in {span}:{f'  # {remark}' if remark else ''}")
        lines += ["  " * (depth + 1) + line for guest in stage.guests(loop) for line in sketch(guest)]
    remarks = [f"in {_MEMORIES[stage.scope]}"] * (stage.scope != "global") + [*_storage_remarks(stage)]
    *definitions, statement = _statements(stage, stage.written_out)
    statement += f"  # {', '.join(remarks)}" if remarks else ""
    return lines + ["  " * len(tree.leaves) + text for text in (*definitions, statement)]


def _sharing(stage: StageRecord) -> str:
    instruction = stage.cooperation and stage.cooperation.instruction
    return f"by {instruction}" if instruction else "shared out among the threads"


def _storage_remarks(stage: StageRecord) -> Iterator[str]:
    if stage.storage_order:
        yield f"stored as [{', '.join(stage.axis[axis].name for axis in stage.storage_order)}]"
    for dimension, (extent, _) in stage.widths.items():
        yield f"{stage.axis[dimension].name} widened to {extent}"
    if stage.row_padding:
        yield f"rows padded by {stage.row_padding}"
    if stage.swizzle_bytes != 0:
        yield "swizzled"


def _remark(loop: Loop, sharing: str) -> str:
    if loop.pipeline_stages > 1:
        return f"pipelined, {loop.pipeline_stages} stages{', by a producer warp' * loop.has_producer}"
    return sharing or loop.unit or {"unroll": "unrolled", "vectorize": "vectorized", "serial": ""}[loop.mode]


@lru_cache(maxsize=32)  # sketches of one step after another print the same ones
def _statements(stage: StageRecord, formula: Formula) -> tuple[str, ...]:
    """The stage's statement, after the values that it shares, if they need names."""

    def renamed(node: Expr) -> Expr | None:
        if isinstance(node, Load) and isinstance(node.source, Tensor):
            name = stage.schedule.names[node.source]
            return Load(Tensor(name, node.source.shape, node.dtype), node.indices)
        if isinstance(node, Carried):
            at = tuple(axis + node.offset * (axis in node.vars) for axis in stage.formula.axes)
            return Load(Tensor(stage.name, stage.shape, node.dtype), at)
        return None

    formula = formula.map(lambda part: expr.rewrite(part, renamed))
    put = formula.put
    target = (
        f"{stage.name}[{', '.join(map(str, put.at if put else stage.stored_at or formula.axes)) or '()'}]"
    )
    if put:
        formula = Formula(formula.axes, put.value, "add" if put.merge == "add" else None, (), put.where)
    definitions, (where, term) = expr.with_names(formula.where, formula.term)
    condition = "" if where is TRUE else f"if {where}: "
    if formula.combiner in ("max", "min"):
        statement = f"{target} = {formula.combiner}({target}, {term})"
    else:
        statement = f"{target} {SYMBOLS.get(formula.combiner or '', '')}= {term}"
    return *(f"{name} = {value}" for name, value in definitions.items()), condition + statement
