"""The rule for stages in which each thread computes its own elements: maps, stencils and short reductions.

Y[i, j] = f(X[i, j], X[i + 1, j])

for block, thread:
    X_local = ...                       the window that this thread's elements share
    for i_rows, j_vector:               unrolled, and as one wide access
        Y[i, j] = f(X_local)
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from nautilus.auto.group import Group
from nautilus.auto.resources import element_bytes, streaming_guess
from nautilus.auto.rules.rule import Knobs, Rule, ceil_div, powers_of_two
from nautilus.auto.tactics.functions import approximate_narrow
from nautilus.auto.tactics.loops import (
    LEAST_ALIGNED,
    align_row,
    arrange,
    cut,
    exclusive_readers,
    gather,
    one_access,
    pick,
)
from nautilus.graph.patterns.structure import bytes_read, size
from nautilus.ir.access import Access
from nautilus.ir.expr import Load
from nautilus.ir.index import Atom, Var
from nautilus.ir.layout import CHUNK_BYTES, MOST_ELEMENTS_IN_REGISTERS
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.formula import Formula
from nautilus.schedule.loops import Loop
from nautilus.schedule.operands import has_computed_subscript

SHORT_REDUCTION = 64  # terms; up to here one thread takes them all, unrolled
_LARGEST_WINDOW = 64


class MapRule(Rule):
    """A thread takes `rows` × `vector` neighbouring elements, and keeps in registers what they share."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        axes = group.root.formula.axes
        self.windows = [(x, reads) for x in group.members for reads in _windows(x.formula).values()]
        widest, long = CHUNK_BYTES // element_bytes(group), [axis for axis in axes if axis.extent > 1]
        self.run = long[-1:] if self.windows or group.reductions else _run(group, long, widest)
        before = long[: -len(self.run)]
        self.moving = (before[-1:] if self.windows else _sharing(group, before, self.run)) + self.run[-1:]
        width, height = int(size(self.run)), int(size(self.moving[:-1]))
        # Vectors that straddle rows are no wide accesses, and only scatter the lanes.
        self.aligned = math.gcd(width, widest) if self.moving[:-1] else widest
        is_plain = group.root.formula.is_pure and not (self.windows or group.reductions)
        self.may_align = is_plain and self.aligned < widest and len(self.run) == 1 and width >= LEAST_ALIGNED
        self.knobs = {
            "threads": powers_of_two(group.target.warp_size, 512, size(axes)),
            "vector": powers_of_two(1, widest if self.windows or self.may_align else self.aligned, width),
            "rows": powers_of_two(1, 8 if self.aligned > 1 or self.windows else 16, height),
        }

    def accepts(self, knobs: Knobs) -> bool:
        each = dict(zip(reversed(self.moving), (knobs["vector"], knobs["rows"]), strict=False))
        kept = (
            _window_size(reads, member.formula, {own: each.get(x, 1) for own, x in member.to_root.items()})
            for member, reads in self.windows
        )
        return math.prod(each.values()) <= 32 and max(kept, default=0) <= MOST_ELEMENTS_IN_REGISTERS

    def features(self, knobs: Knobs) -> dict[str, float]:
        each, item = knobs["rows"] * knobs["vector"], element_bytes(self.group)
        steps = dict(zip(reversed(self.moving), (knobs["vector"], knobs["rows"]), strict=False))
        others = (axis for axis in self.group.root.formula.axes if axis not in self.run)
        threads = math.prod(ceil_div(axis.extent, steps.get(axis, 1)) for axis in others)
        threads *= ceil_div(size(self.run), knobs["vector"])
        blocks = ceil_div(threads, knobs["threads"])
        width = knobs["vector"] if self.may_align else math.gcd(knobs["vector"], self.aligned)
        guess = streaming_guess(self.group, knobs["threads"], blocks, each * item, width * item)
        guess *= 1 + (0.3 / knobs["rows"] + 0.01 * knobs["rows"] if self.windows else 0.01 * knobs["rows"])
        return {"blocks": blocks, "elements": each, "guess": guess * (1 if width == knobs["vector"] else 1.2)}

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        root = schedule[self.group.root.name]
        if not root.axis:
            return
        reductions = reductions_in_registers(schedule, self.group)
        roles = reversed(list(zip(reversed(self.moving), ("vector", "rows"), strict=False)))
        stored = [root, *(schedule[member.name] for member in self.group.companions)]
        if self.may_align and knobs["vector"] > self.aligned and not any(x.tensor.old for x in stored):
            align_row(root, root.leaf(self.run[0]), knobs["vector"])
        approximate_narrow(root, self.group)
        loops = {self.run[-1]: gather(root, self.run)} if self.run else {}
        digits: dict[Var, dict[str, Loop]] = {axis: {} for axis in self.run}
        digits |= {x: cut(root, loops.get(x, x), "outer", **{role: knobs[role]}) for x, role in roles}
        thread = share_outputs(root, digits, knobs["threads"])
        for stage in reductions:
            stage.compute_at(root, thread)
            if stage.formula.most_terms <= SHORT_REDUCTION and not any(
                x.is_dynamic for x in stage.formula.reduce_axes
            ):
                for loop in stage.reduce_axis:
                    stage.unroll(loop)
        for stage in (*reductions, root) if knobs["rows"] * knobs["vector"] > 1 else ():
            for source in _windows(stage.formula):
                keep_in_registers(source, stage, root, thread)
        keep_old_values(root, stored[1:], thread)


def _run(group: Group, axes: Sequence[Var], widest: int) -> list[Var]:
    """The last axis; and if vectors do not fill it, those before it that go on from it in every read."""
    reads = [Access.of(x) for member in group.members for x in member.formula.loads if x.vars]
    is_plain = group.root.formula.is_pure and not any(axis.is_dynamic for axis in axes)
    run = list(axes[-1:])
    for axis in reversed(axes[:-1]) if is_plain else ():
        if size(run) % widest == 0 or not all(read.runs_on(axis, run[0]) for read in reads):
            break
        run.insert(0, axis)
    return run


def _sharing(group: Group, axes: list[Var], run: Sequence[Var]) -> list[Var]:
    """The axis of a thread's rows: the last, unless a read that is too large for L1 ignores another."""
    reads = (x for member in (group.root, *group.companions) for x in member.formula.loads)
    large = [
        x for x in reads if not x.vars.isdisjoint(run) and int(bytes_read(x)) > group.target.shared_per_sm
    ]
    return sorted(axes, key=lambda axis: sum(axis not in read.vars for read in large))[-1:]


def keep_old_values(root: Stage, companions: list[Stage], loop: Loop) -> None:
    """One statement updates an input in place, and a later one needs its old values. Else they are copied."""
    schedule, stored = root.schedule, [*companions, root]
    for at, update in enumerate(stored):
        old = update.tensor.old
        reads = [[x for x in stage.written_out.loads if x.source is old] for stage in stored]
        is_elementwise = all(Access.of(x).is_plain and len(own) == 1 for own in reads for x in own)
        if (
            old
            and is_elementwise
            and any(reads[:at] + reads[at + 1 :])
            and (readers := exclusive_readers(schedule, old, stored))
        ):
            schedule[schedule.cache_read(old, "local", readers)].compute_at(root, loop)


def reductions_in_registers(schedule: Schedule, group: Group) -> list[Stage]:
    """The group's reductions. If the root is one, a new stage takes its place."""
    root, inside = schedule[group.root.name], [schedule[member.name] for member in group.inside]
    return [*inside, schedule[schedule.cache_write(root, "local")]] if root.formula.combiner else inside


def share_outputs(root: Stage, digits: Mapping[Var, Mapping[str, Loop]], threads: int) -> Loop:
    """A thread takes the "rows" and "vector" digits of the cut axes. Returns the loop over threads."""
    whole = [digits[x] if x in digits else {"outer": root.leaf(x)} for x in root.formula.axes]
    outer = [loop for own in whole for loop in pick(own, "outer", "lane")]
    rows, vector = ([own[role] for own in digits.values() if role in own] for role in ("rows", "vector"))
    arrange(root, [*outer, *rows, *vector])
    spread = cut(root, gather(root, outer, "place"), "block", thread=threads)
    root.bind(spread["block"], "blockIdx.x")
    root.bind(spread["thread"], "threadIdx.x")
    for loop in rows:
        root.unroll(loop)
    for loop in vector:
        root.vectorize(loop)
    return spread["thread"]


def keep_in_registers(
    source: Tensor, reader: Stage, host: Stage, loop: Loop, only: Load | None = None
) -> None:
    """For all reads of it, or `only` one. Not if the launch computes it, and so has it there already."""
    schedule = reader.schedule
    producer = schedule.producer(source)
    if not (producer and producer.host):
        access = one_access(reader, only) if only else {}
        schedule[schedule.cache_read(source, "local", [reader], **access)].compute_at(host, loop)


def _windows(formula: Formula) -> dict[Tensor, list[Load]]:
    """The tensors of which each element reads a small window that moves with it."""
    reads: dict[Tensor, list[Load]] = {}
    for load in formula.loads:
        if isinstance(load.source, Tensor):
            reads.setdefault(load.source, []).append(load)
    return {x: own for x, own in reads.items() if 1 < _window_size(own, formula, {}) <= _LARGEST_WINDOW}


def _window_size(reads: list[Load], formula: Formula, neighbours: Mapping[Atom, int]) -> float:
    """Of what so many neighbouring elements read, along each axis."""
    if any(map(has_computed_subscript, reads)):
        return math.inf
    total = 1
    for subscripts in zip(*(read.indices for read in reads), strict=True):
        moving = {at.part(lambda atom: atom.vars.isdisjoint(formula.reduce_axes)) for at in subscripts}
        if len(moving) > 1:
            return math.inf
        offsets = [at - start for start in moving for at in subscripts]
        slide = sum(abs(weight) * (neighbours.get(atom, 1) - 1) for atom, weight in subscripts[0].terms)
        total *= max(at.hi for at in offsets) - min(at.lo for at in offsets) + 1 + slide
    return total
