"""A stage's record (its loops, where it is computed, its memory) and the primitives that edit it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from nautilus.errors import ScheduleError
from nautilus.ir.index import Var
from nautilus.ir.names import Namer, identifier
from nautilus.ir.origin import Origin
from nautilus.ir.tensor import Tensor
from nautilus.schedule.formula import Formula
from nautilus.schedule.loops import THREAD_UNITS, VIRTUAL_THREAD, Fuse, Loop, LoopTree, Split
from nautilus.schedule.primitive import ThreadAxis, one_of, primitive, thread_axis, whole_number, yes_or_no
from nautilus.schedule.trace import Step
from nautilus.target.matrix_units import MATRIX_UNITS

if TYPE_CHECKING:
    from nautilus.schedule.schedule import Schedule

SCOPES = ("global", "shared", "local")
MAX_PIPELINE_STAGES = 16
MAX_LOOPS = 200
MAX_INLINED_TERMS = 8


class HasVar(Protocol):
    """What `nt.reduce_axis` returns."""

    @property
    def var(self) -> Var: ...


LoopRef = Loop | Var | HasVar | str


@dataclass(frozen=True)
class Cooperation:
    """The loops from `first` inward, or all, are shared out among the block's threads by the compiler."""

    first: Loop | None = None
    threads: int | None = None
    width: int | None = None
    instruction: str | None = None  # a matrix instruction, or "tma"
    warps: tuple[int, int] | None = None
    tf32: bool = False


class Stage:
    def __init__(self, schedule: Schedule, name: str, tensor: Tensor, formula: Formula) -> None:
        self.schedule, self.name, self.tensor, self.formula = schedule, name, tensor, formula
        self.tree = LoopTree([], [])
        self.add_axes(formula.axes, reduces=False)
        self.add_axes(formula.reduce_axes, reduces=True)
        self.inlined = False
        self.host: tuple[Stage, Loop] | None = None
        self.rolls = False  # its reduction advances with its host's loop
        self.stored_along: tuple[Loop, ...] | None = (
            None  # the host's axes, if the host's launch stores it too
        )
        self.declared_scope = "global"
        self.cooperation: Cooperation | None = None
        self.storage_order: tuple[int, ...] | None = None
        self.row_padding = 0
        self.swizzle_bytes: int | None = 0  # None asks for the widest that fits
        self.resident_blocks = 1
        self.persistent_blocks: int | None = None
        self.approximates = False
        self.compared = False  # see Piece
        self.data_shape = tensor.shape  # past this, a padded copy holds zeros
        self.steps: list[int] = []

    # Looking things up

    @property
    def op(self) -> Stage:
        return self

    @property
    def axis(self) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.tree.roots if not loop.reduces)

    @property
    def reduce_axis(self) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.tree.roots if loop.reduces)

    @property
    def leaf_iter_vars(self) -> tuple[Loop, ...]:
        """The loops as they now stand, outermost first."""
        return tuple(self.tree.leaves)

    @property
    def binds_elements(self) -> bool:
        """Whether its own loops say which thread computes which element."""
        return any(loop.unit in THREAD_UNITS and not loop.reduces for loop in self.tree.leaves)

    @property
    def scope(self) -> str:
        """A stage that is computed inside another lives on the chip, even if nobody said where."""
        if self.host and self.declared_scope == "global" and self.stored_along is None:
            return "shared" if self.binds_elements else "local"
        return self.declared_scope

    @property
    def loops_are_untouched(self) -> bool:
        plain = all(loop.unit is None and loop.mode == "serial" for loop in self.tree.leaves)
        return plain and self.tree.leaves == self.tree.roots and not self.guests()

    @property
    def is_short_reduction(self) -> bool:
        """One that can be inlined. With two reads, an argmax might see two roundings of it."""
        terms = math.prod(axis.extent for axis in self.formula.reduce_axes)
        reads = [x for stage in self.schedule.stages for x in stage.formula.loads if x.source is self.tensor]
        unscheduled = not (self.cooperation or self.host or any(loop.steps for loop in self.tree.loops))
        return bool(self.formula.combiner) and terms <= MAX_INLINED_TERMS and len(reads) == 1 and unscheduled

    def guests(self, loop: Loop | None = None) -> list[Stage]:
        """The stages that are computed inside this one, or just at `loop`."""
        inside = [stage for stage in self.schedule.stages if stage.host and stage.host[0] is self]
        return [stage for stage in inside if stage.host and loop in (None, stage.host[1])]

    def origin(self, *loops: Loop) -> Origin:
        steps = sorted({*self.steps, *(step for loop in loops for step in loop.steps)})
        return Origin(self.name, self.tensor.line, tuple(loop.name for loop in loops), tuple(steps))

    def find(self, reference: object) -> Loop:
        """Any loop that the stage has had."""
        loops, wanted = self.tree.loops, getattr(reference, "var", reference)
        for loop in loops:
            if loop is wanted or loop.axis is wanted is not None or loop.name == wanted:
                return loop
        if isinstance(wanted, Loop | Var):
            remedy = f"Its loops are {', '.join(map(str, self.tree.leaves))}."
            raise ScheduleError(f"The loop {wanted} belongs to another stage than {self.name}.", remedy)
        return self.find(
            one_of(wanted, [loop.name for loop in self.tree.leaves], f"loop of {self.name} named")
        )

    def leaf(self, reference: object) -> Loop:
        loop = self.find(reference)
        if loop not in self.tree.leaves:
            remedy = (
                f"Use one of the loops that {self.name} has now: {', '.join(map(str, self.tree.leaves))}."
            )
            raise ScheduleError(f"The loop {loop} has already been split or fused.", remedy)
        return loop

    def __repr__(self) -> str:
        return f"<stage {self.name}>"

    # Loops

    @primitive
    def split(
        self, parent: LoopRef, factor: int | None = None, nparts: int | None = None, names: Sequence[str] = ()
    ) -> tuple[Loop, Loop]:
        """Cuts a loop in two: `factor` iterations inside, or `nparts` outside. It need not divide."""
        if (factor is None) == (nparts is None):
            raise ScheduleError("split takes either factor (the inner extent) or nparts (the outer one).")
        factor = None if factor is None else whole_number(factor, "factor")
        nparts = None if nparts is None else whole_number(nparts, "nparts")
        return self._split(self._unclaimed(parent, "split"), factor, nparts, names)

    @primitive
    def tile(
        self, x_parent: LoopRef, y_parent: LoopRef, x_factor: int, y_factor: int
    ) -> tuple[Loop, Loop, Loop, Loop]:
        """Splits two loops and puts both outer parts outside: x_outer, y_outer, x_inner, y_inner."""
        x, y = self._distinct([self._unclaimed(loop, "tile") for loop in (x_parent, y_parent)])
        factors = whole_number(x_factor, "x_factor"), whole_number(y_factor, "y_factor")
        x_outer, x_inner = self._split(x, factors[0], None, ())
        y_outer, y_inner = self._split(y, factors[1], None, ())
        self._reorder([x_outer, y_outer, x_inner, y_inner])
        return x_outer, y_outer, x_inner, y_inner

    @primitive
    def fuse(self, *loops: LoopRef, name: str = "") -> Loop:
        """Joins neighbouring loops into one."""
        parts = self._distinct([self._unclaimed(loop, "fuse") for loop in loops])
        if not parts:
            raise ScheduleError("fuse needs the loops to join.")
        parts.sort(key=self.tree.leaves.index)
        first, listed = self.tree.leaves.index(parts[0]), ", ".join(map(str, parts))
        if self.tree.leaves[first : first + len(parts)] != parts:
            raise ScheduleError(
                f"Only neighbours can be fused, which {listed} are not.", "Reorder them first."
            )
        if len({loop.reduces for loop in parts}) > 1:
            raise ScheduleError(f"Some of {listed} are reduced over and some not.", "Fuse each kind apart.")
        if len(parts) == 1:
            return parts[0]
        (fused,) = self._new_loops([name or "_".join(loop.name for loop in parts)], parts[0].reduces)
        self.tree.add(Fuse(tuple(parts), fused))
        return fused

    @primitive
    def reorder(self, *loops: LoopRef) -> None:
        """Puts these loops in this order, in the positions that they held among the others."""
        self._reorder(self._distinct([self.leaf(loop) for loop in loops]))

    @primitive
    def reverse(self, var: LoopRef) -> Loop:
        """Runs a loop backwards, for instance so that the blocks with the most to do start first."""
        loop = self._unclaimed(var, "reverse")
        (backwards,) = self._new_loops([f"{loop}_back"], loop.reduces)
        self.tree.add(Fuse((loop,), backwards, backwards=True))
        return backwards

    @primitive
    def bind(self, ivar: LoopRef, thread_ivar: ThreadAxis | str) -> None:
        """Gives each iteration to another block or thread. A reduction may be bound to threads."""
        loop = self._unmarked(ivar)
        unit = (thread_ivar if isinstance(thread_ivar, ThreadAxis) else thread_axis(thread_ivar)).unit
        if loop.reduces and unit not in THREAD_UNITS:
            remedy = f"Use rfactor on {loop} first, which keeps one partial result for each of its values."
            raise ScheduleError(f"{loop} is reduced over, so it cannot be bound to {unit}.", remedy)
        for other in self.tree.leaves:
            if other.unit == unit != VIRTUAL_THREAD:
                remedy = f"Use another dimension, or fuse {other} and {loop} before binding."
                raise ScheduleError(f"{other} is already bound to {unit}.", remedy)
        loop.unit = unit

    @primitive
    def unroll(self, var: LoopRef) -> None:
        """Has the CUDA compiler write out every iteration."""
        self._unmarked(var).mode = "unroll"

    @primitive
    def vectorize(self, var: LoopRef) -> None:
        """Makes one wide access of the innermost loop's, wherever they are contiguous and aligned."""
        self._unmarked(var).mode = "vectorize"

    @primitive
    def pipeline(self, var: LoopRef, stages: int = 2, producer: bool = False) -> None:
        """Keeps `stages` copies of the shared tiles that are loaded at this loop, and loads ahead.

        With `producer`, a further warp starts the bulk copies, and the others only compute.
        """
        count, loop = whole_number(stages, "stages", 2, MAX_PIPELINE_STAGES), self._unmarked(var)
        loop.pipeline_stages, loop.has_producer = count, yes_or_no(producer, "producer")

    @primitive
    def cooperate(
        self, first: LoopRef | None = None, threads: int | None = None, width: int | None = None
    ) -> None:
        """Leaves the loops from `first` inward (by default all) to the compiler to share out among threads.

        Neighbouring threads get neighbouring addresses, at most `width` elements each at a time. A shared
        stage whose loops were left alone does this anyway. `threads` sets the size of the block.
        """
        self.cooperation = Cooperation(
            None if first is None else self._unmarked(first),
            None if threads is None else whole_number(threads, "threads"),
            None if width is None else whole_number(width, "width", most=16),
        )

    @primitive
    def tensorize(
        self,
        first: LoopRef | None = None,
        instruction: str = "mma",
        warps: Sequence[int] = (2, 2),
        tf32: bool = False,
    ) -> None:
        """Gives the loops from `first` inward (by default all) to the tensor cores, as "mma" or "wgmma".

        The stage must sum products of two tiles into registers. `warps` says how many share the rows and the
        columns. float32 operands are cut short to TF32, which `tf32` must allow.
        """
        if not isinstance(warps, list | tuple) or len(warps) != 2:
            raise ScheduleError("warps takes two numbers, for the rows and the columns, such as [4, 1].")
        down, across = (whole_number(count, "A number of warps", most=32) for count in warps)
        loop = None if first is None else self._unmarked(first)
        unit = one_of(instruction, MATRIX_UNITS, "matrix instruction")
        self.cooperation = Cooperation(
            loop, 32 * down * across, None, unit, (down, across), yes_or_no(tf32, "tf32")
        )

    @primitive
    def bulk_copy(self, first: LoopRef | None = None) -> None:
        """Gives the loops from `first` inward (by default all) to Hopper's copy engine, TMA.

        The stage must copy a box of a tensor to shared memory, or back.
        """
        self.cooperation = Cooperation(None if first is None else self._unmarked(first), instruction="tma")

    @primitive
    def persist(self, blocks: int) -> None:
        """Launches at most `blocks` blocks, which work through the iterations bound to blockIdx.x."""
        self.persistent_blocks = whole_number(blocks, "blocks")

    @primitive
    def approximate(self) -> None:
        """Lets the launch use the hardware's quick exponential and reciprocal on float32."""
        self.approximates = True

    # Where it is computed

    @primitive
    def compute_at(self, parent: Stage | Tensor | str, scope: LoopRef) -> None:
        """Computes this stage inside a loop of another: there, just the region that one iteration reads."""
        host = self.schedule[parent]
        loop = host.leaf(scope)
        self._require_intermediate("computed inside another stage")
        if self.schedule.stages.index(host) <= self.schedule.stages.index(self):
            remedy = f"Compute it at a loop of a stage that reads it: {self._readers()}."
            raise ScheduleError(f"{self.name} is not needed for {host.name}.", remedy)
        self._require_outside(host)
        self._move((host, loop))

    @primitive
    def roll(self, parent: Stage | Tensor | str, scope: LoopRef) -> None:
        """Takes this reduction tile by tile in a reduction loop of another stage, in one pass with it.

        Sums in that loop may read it unfinished, if it is a maximum or minimum and a factor can repair them.
        """
        host = self.schedule[parent]
        loop = host.leaf(scope)
        self._require_intermediate("rolled into another stage")
        own, theirs = ([axis.extent for axis in stage.formula.reduce_axes] for stage in (self, host))
        if len(own) != 1 or own != theirs or not loop.reduces:
            cause = (
                f"{self.name} and {host.name} must each reduce over one axis, of one length, cut by {loop}."
            )
            raise ScheduleError(cause, "Use compute_at.")
        self._require_outside(host)
        self._move((host, loop), rolls=True)

    @primitive
    def store_with(self, parent: Stage | Tensor | str, scope: LoopRef, axes: Sequence[LoopRef]) -> None:
        """Has the launch of `parent` store this stage too, at a loop: the elements at the parent's `axes`."""
        host = self.schedule[parent]
        loop, along = (
            host.leaf(scope),
            tuple(map(host.find, axes if isinstance(axes, list | tuple) else [axes])),
        )
        shape = tuple(own.axis.extent for own in along if own.axis and not own.reduces)
        if shape != self.tensor.shape or len(set(along)) != len(shape) or self.formula.combiner:
            cause = f"{self.name} must be elementwise, and have the shape of these axes of {host.name}."
            raise ScheduleError(cause, 'For a reduction, apply it to cache_read(..., "global", ...).')
        self._require_outside(host)
        self._move((host, loop), stored_along=along)

    @primitive
    def compute_inline(self) -> None:
        """Puts the formula in the place of every read, so that nothing is stored.

        A short reduction that is read in one place is written out term by term.
        """
        self._require_intermediate("inlined")
        if self.formula.combiner and not self.is_short_reduction:
            cause = f"{self.name} is a reduction, which can be inlined only if it is unscheduled, has at most"
            raise ScheduleError(f"{cause} {MAX_INLINED_TERMS} terms and is read once.", "Use compute_at.")
        if self.compared:
            cause = f"An argmax or argmin reads {self.name} twice and must see the same bits both times."
            raise ScheduleError(cause, "Use compute_at.")
        if guests := self.guests():
            raise ScheduleError(f"{guests[0].name} is computed inside {self.name}.", "Move it first.")
        if self.formula.combiner:
            self.formula = self.formula.term_by_term()
            self.tree.drop_reduction()
        self._move(None, inlined=True)

    @primitive
    def compute_root(self) -> None:
        """Gives the stage a launch of its own again."""
        self._move(None)

    # Memory

    @primitive
    def set_scope(self, scope: str) -> None:
        """Keeps the stage in "global" or "shared" memory, or in "local" registers."""
        if one_of(scope, SCOPES, "scope") != "global":
            self._require_intermediate(f"kept in {scope} memory")
        self.declared_scope = scope

    @primitive
    def transpose(self, *axes: LoopRef) -> None:
        """Stores a shared tile with its axes in this order, by default reversed. The last is contiguous."""
        self._require_shared("transposed")
        order = self._distinct([self.find(axis) for axis in axes]) or list(reversed(self.axis))
        if set(order) != set(self.axis):
            raise ScheduleError(f"transpose takes each axis once: {', '.join(map(str, self.axis))}.")
        self.storage_order = tuple(map(self.axis.index, order))

    @primitive
    def pad_rows(self, elements: int) -> None:
        """Leaves a gap after each row of a shared tile, so that a column falls into different banks."""
        self._require_shared("padded")
        self.row_padding, self.swizzle_bytes = whole_number(elements, "elements", 0, 1024), 0

    @primitive
    def swizzle(self, span: int | None = None) -> None:
        """Spreads a shared tile's columns over the banks with no gap, within spans of 32, 64 or 128 bytes."""
        self._require_shared("swizzled")
        if span is not None and whole_number(span, "span") not in (32, 64, 128):
            raise ScheduleError(f"A swizzle spans 32, 64 or 128 bytes, not {str(span)[:40]}.")
        self.row_padding, self.swizzle_bytes = 0, span and int(span)

    @primitive
    def min_blocks(self, count: int) -> None:
        """Has the CUDA compiler use few enough registers for `count` blocks to share a multiprocessor."""
        self.resident_blocks = whole_number(count, "count", most=32)

    # TVM's spellings, which leave no step of their own

    def double_buffer(self) -> None:
        """Pipelines the loop at which this shared stage is computed, in two stages."""
        self._require_shared("double-buffered")
        if not self.host:
            raise ScheduleError(f"{self.name} is not computed at any loop yet.", "Apply compute_at first.")
        host, loop = self.host
        if loop.pipeline_stages == 1:
            host.pipeline(loop, stages=2)

    def set_store_predicate(self, predicate: object) -> None:
        """Accepts what happens anyway: of the threads that share a reduction, the first stores it."""
        if predicate not in [(loop.unit, 0) for loop in self.tree.leaves if loop.reduces and loop.unit]:
            cause = (
                "A store predicate must be axis.var.equal(0), for a thread axis that shares the reduction."
            )
            raise ScheduleError(cause, "Leave it out: each element is stored once in any case.")

    # What the primitives share

    def add_axes(self, axes: Sequence[Var], reduces: bool) -> None:
        for axis, loop in zip(axes, self._new_loops([axis.name for axis in axes], reduces), strict=True):
            loop.axis = axis
            self.tree.roots.append(loop)
            self.tree.leaves.append(loop)

    def _new_loops(self, names: Sequence[object], reduces: bool) -> list[Loop]:
        if len(self.tree.loops) > MAX_LOOPS:
            raise ScheduleError(f"{self.name} has had {MAX_LOOPS} loops, which is the limit.")
        namer = Namer(loop.name for loop in self.tree.loops)
        return [Loop(namer(identifier(str(name))), reduces) for name in names]

    def _split(
        self, loop: Loop, factor: int | None, nparts: int | None, names: Sequence[str]
    ) -> tuple[Loop, Loop]:
        if not isinstance(names, list | tuple) or len(names) not in (0, 2):
            raise ScheduleError('names takes two names, such as ["i_block", "i_tile"].')
        outer, inner = self._new_loops(names or [f"{loop}_outer", f"{loop}_inner"], loop.reduces)
        self.tree.add(Split(loop, outer, inner, factor, nparts))
        return outer, inner

    def _reorder(self, loops: list[Loop]) -> None:
        incoming = iter(loops)
        self.tree.leaves = [next(incoming) if loop in loops else loop for loop in self.tree.leaves]

    def _distinct(self, loops: list[Loop]) -> list[Loop]:
        for position, loop in enumerate(loops):
            if loop in loops[:position]:
                raise ScheduleError(f"The loop {loop} is named twice.")
        return loops

    def claim_on(self, loop: Loop) -> str:
        """A sentence on why the loop must stay as it is; empty if it need not."""
        guests = self.guests(loop)
        return self._mark_of(loop) or (f"{guests[0].name} is computed at {loop}." if guests else "")

    def _mark_of(self, loop: Loop) -> str:
        marks = {
            f"bound to {loop.unit}": loop.unit,
            "unrolled": loop.mode == "unroll",
            "vectorized": loop.mode == "vectorize",
            "pipelined": loop.pipeline_stages > 1,
            "left to cooperate": self.cooperation and self.cooperation.first is loop,
        }
        return next((f"{loop} is already {mark}." for mark, present in marks.items() if present), "")

    def _unmarked(self, reference: LoopRef) -> Loop:
        if mark := self._mark_of(loop := self.leaf(reference)):
            raise ScheduleError(mark, "Split it before that, and use the parts.")
        return loop

    def _unclaimed(self, reference: LoopRef, action: str) -> Loop:
        loop = self._unmarked(reference)
        if claim := self.claim_on(loop):
            raise ScheduleError(claim, f"First {action}, then compute_at.")
        return loop

    def _require_intermediate(self, fate: str) -> None:
        if self.tensor in self.schedule.outputs:
            remedy = f"cache_write({self.name}, ...) gives a stage that can."
            raise ScheduleError(f"{self.name} is an output, so it cannot be {fate}.", remedy)

    def _move(
        self,
        host: tuple[Stage, Loop] | None,
        inlined: bool = False,
        rolls: bool = False,
        stored_along: tuple[Loop, ...] | None = None,
    ) -> None:
        self.host, self.inlined, self.rolls, self.stored_along = host, inlined, rolls, stored_along

    def _require_outside(self, host: Stage) -> None:
        if host is self or host.inlined:
            raise ScheduleError(f"{host.name} is inlined, or is computed inside {self.name}.")
        if host.host:
            self._require_outside(host.host[0])

    def _require_shared(self, fate: str) -> None:
        if self.scope != "shared":
            remedy = 'Apply this to the result of cache_read(..., "shared", ...).'
            raise ScheduleError(f"{self.name} is not in shared memory, so it cannot be {fate}.", remedy)

    def _readers(self) -> str:
        return ", ".join(stage.name for stage in self.schedule.readers(self.tensor))

    def _spell(self, argument: object) -> Any:
        if isinstance(getattr(argument, "var", argument), Var):
            return self.schedule.name_of_axis(argument, self)
        return self.schedule._spell(argument)

    def _record(self, name: str, arguments: list[Any], options: dict[str, Any], result: object) -> None:
        position = len(self.schedule.trace)
        self.schedule.trace.append(Step(name, self.name, tuple(arguments), options))
        made = list(result) if isinstance(result, tuple) else [result]
        named = [] if name in ("compute_at", "roll", "store_with") else [*arguments, *options.values()]
        touched = [loop for loop in self.tree.leaves if loop in made or loop.name in named]
        for steps in [loop.steps for loop in touched] or [self.steps]:
            steps.append(position)
