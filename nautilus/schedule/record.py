"""What a schedule holds: for each stage its loops, where it is computed, and its memory.

The primitives edit these records and placement reads them. `Schedule` and `Stage` add the primitives as
methods. The two records refer to each other, and so share this file.
"""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, Generic, Self, TypeVar

from nautilus.errors import ScheduleError
from nautilus.ir import expr
from nautilus.ir.expr import TRUE, Load, Op
from nautilus.ir.index import Index, Var, index
from nautilus.ir.names import Namer, identifier
from nautilus.ir.node import Expr
from nautilus.ir.ordering import after_their_needs
from nautilus.ir.origin import Origin
from nautilus.ir.tensor import Compute, Tensor
from nautilus.schedule.arguments import none_named, one_of
from nautilus.schedule.formula import Formula
from nautilus.schedule.loops import THREAD_UNITS, Loop, LoopTree, listed
from nautilus.schedule.pieces import Cut, rejoined
from nautilus.schedule.ranges import Ranges
from nautilus.schedule.trace import Step
from nautilus.schedule.uses import Formulas, Uses, in_place_order, with_stages

Place = tuple[float, ...]  # sorts the stages of a schedule, and leaves room before each
MAX_LOOPS = 200
MAX_INLINED_TERMS = 8


@dataclass(frozen=True)
class Cooperation:
    """The loops from `first` inward, or all, are shared out among the block's threads by the compiler."""

    first: Loop | None = None
    threads: int | None = None
    width: int | None = None
    instruction: str | None = None  # a matrix instruction, or "tma"
    warps: tuple[int, int, int] | None = None  # that share the rows, the columns and the terms
    tf32: bool = False


@dataclass(frozen=True)
class Promoting:
    """The tensor cores' sum joins the total after each turn of `loop`, or else of the innermost one."""

    loop: Loop | None = None


@dataclass(frozen=True)
class Repeat:
    original: StageRecord
    inputs: Mapping[Tensor, Tensor]  # for each tensor that the original is given, the one given here
    inside: Mapping[
        StageRecord, StageRecord
    ]  # those that it stands for too, with their counterparts in the original
    formula: Formula  # the repeating stage's, which must stay as it is


class StageRecord:
    def __init__(
        self,
        schedule: ScheduleRecord[Self],
        name: str,
        tensor: Compute,
        formula: Formula,
        stem: Compute,
        place: Place,
    ) -> None:
        self.schedule: ScheduleRecord[Self] = schedule
        self.name, self.tensor, self.place = name, tensor, place
        self.formula = formula
        self.stem = stem  # the program's tensor, of whose formula this is a part
        self.tree = LoopTree([], [])
        self.add_axes(formula.axes, reduces=False)
        self.add_axes(formula.reduce_axes, reduces=True)
        self.inlined = False
        self.host: tuple[Self, Loop] | None = None
        self.rolls = False  # its reduction advances with its host's loop
        self.stored_along: tuple[Loop, ...] | None = None  # the host's axes, if its launch stores this too
        self.is_rooted = False  # by compute_root, and not merely because nothing has moved it
        self.repeats: Repeat | None = None
        self.declared_scope = "global"
        self.cooperation: Cooperation | None = None
        self.promotion: Promoting | None = None
        self.storage_order: tuple[int, ...] | None = None
        self.row_padding = 0
        self.widths: dict[int, tuple[int, int]] = {}  # by dimension: the least extent, and what divides it
        self.swizzle_bytes: int | None = 0  # None asks for the widest that fits
        self.resident_blocks = 1
        self.persistent_blocks: int | None = None
        self.approximates = False
        self.leads: dict[Loop, Index] = {}  # how far before its start each aligned axis begins
        self.is_atomic = False
        self.compared = False  # see Unnested
        self.cut: Cut | None = None  # if its first axis counts through the pieces of a value
        self.stored_at: tuple[Index, ...] | None = None  # of a reshaped output: the subscripts of `element`
        self.stored_where: Expr = TRUE  # and the values of its axes that stand for an element
        self.steps: list[int] = []

    @property
    def formula(self) -> Formula:
        return self._formula

    @formula.setter
    def formula(self: Self, formula: Formula) -> None:
        self._formula = formula
        self.schedule.uses.set_formula(self, formula)

    # Looking things up

    @property
    def written_out(self: Self) -> Formula:
        """Its formula as it now stands, with those of the inlined stages written into it."""
        return self.schedule.uses.written_out(self)

    @property
    def product(self) -> Formula:
        """The formula whose factors `sum_first` regroups. A user's leave to do so stops at the operands."""
        return self.formula if self.stem.any_order else self.written_out

    @property
    def is_output(self) -> bool:
        return self.tensor in self.schedule.uses.outputs

    @property
    def element(self) -> Load:
        """What it computes at each value of its axes."""
        put = self.formula.put
        return Load(self.tensor, put.at if put else self.stored_at or tuple(map(index, self.formula.axes)))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its axes. That is its tensor's, unless it is a reshaped output."""
        return tuple(axis.extent for axis in self.formula.axes)

    @property
    def stays_stored(self) -> bool:
        """Whether the auto-scheduler must leave it in global memory."""
        return self.is_output or self.is_rooted or bool(self.formula.put)

    @property
    def op(self) -> Self:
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
        plain = not self.leads and all(
            loop.unit is None and loop.mode == "serial" for loop in self.tree.leaves
        )
        return plain and self.tree.leaves == self.tree.roots and not self.guests()

    @property
    def is_short_reduction(self) -> bool:
        """One that can be inlined. With two reads, an argmax might see two roundings of it."""
        readers = self.schedule.readers(self.tensor)
        reads = [x for stage in readers for x in stage.formula.loads if x.source is self.tensor]
        unscheduled = not (self.cooperation or self.host or any(loop.steps for loop in self.tree.loops))
        is_short = bool(self.formula.combiner) and self.formula.most_terms <= MAX_INLINED_TERMS
        return is_short and len(reads) == 1 and unscheduled

    @property
    def copied(self) -> Load | None:
        """The one read whose bits it holds, wherever a condition on indices does not make it a constant."""
        formula = self.written_out
        match formula.term:
            case Op("where", (condition, read, other)) if not expr.loads(condition, other):
                pass
            case read:
                pass
        while isinstance(read, Op) and read.name == "cast":
            (read,) = read.operands
        return read if isinstance(read, Load) and formula.is_pure and not formula.combiner else None

    def guests(self, loop: Loop | None = None) -> list[Self]:
        """The stages that are computed inside this one, or just at `loop`."""
        inside = in_place_order(self.schedule.uses.guests[self])
        return [stage for stage in inside if stage.host and loop in (None, stage.host[1])]

    def origin(self, *loops: Loop) -> Origin:
        steps = sorted({*self.steps, *(step for loop in loops for step in loop.steps)})
        return Origin(self.name, self.tensor.line, tuple(loop.name for loop in loops), tuple(steps))

    def find(self, reference: object) -> Loop:
        """Any loop that the stage has had."""
        loops, wanted = self.tree.loops, getattr(reference, "var", reference)
        for loop in loops:
            if loop is wanted or loop.is_of(wanted) or (isinstance(wanted, str) and loop.name == wanted):
                return loop
        if isinstance(wanted, Loop | Var):
            remedy = f"Its loops are {listed(self.tree.leaves)}."
            raise ScheduleError(f"The loop {wanted} belongs to another stage than {self.name}.", remedy)
        raise none_named(wanted, [loop.name for loop in self.tree.leaves], f"loop of {self.name} named")

    def leaf(self, reference: object) -> Loop:
        loop = self.find(reference)
        if loop not in self.tree.leaves:
            remedy = f"Use one of the loops that {self.name} has now: {listed(self.tree.leaves)}."
            raise ScheduleError(f"The loop {loop} has already been split or fused.", remedy)
        return loop

    def __repr__(self) -> str:
        return f"<stage {self.name}>"

    # For the primitives

    def add_axes(self, axes: Sequence[Var], reduces: bool, names: Mapping[Any, str] | None = None) -> None:
        wanted = [(names or {}).get(axis, axis.name) for axis in axes]
        for axis, loop in zip(axes, self.new_loops(wanted, reduces), strict=True):
            loop.axis = axis
            self.tree.roots.append(loop)
            self.tree.leaves.append(loop)

    def set_reduction(self, formula: Formula) -> None:
        """To a formula with the same kept axes. Its reduction gets plain loops, with their old names."""
        names = {loop.axis: loop.name for loop in self.tree.roots}
        self.formula = formula
        self.tree.drop_reduction()
        self.add_axes(formula.reduce_axes, reduces=True, names=names)

    def start_over(self, formula: Formula) -> None:
        """With one plain loop for each axis of the new formula. An axis that stays keeps its name."""
        names = {loop.axis: loop.name for loop in self.tree.roots}
        self.formula, self.tree = formula, LoopTree([], [])
        self.add_axes(formula.axes, reduces=False, names=names)
        self.add_axes(formula.reduce_axes, reduces=True, names=names)

    def new_stage(self, role: str, formula: Formula, shape: Sequence[int] | None = None) -> Compute:
        """Before this one, and named after it."""
        return self.schedule.add_stage(f"{self.name}_{role}", formula, self, shape=shape).tensor

    def new_loops(self, names: Sequence[object], reduces: bool) -> list[Loop]:
        if len(self.tree.loops) > MAX_LOOPS:
            raise ScheduleError(f"{self.name} has had {MAX_LOOPS} loops, which is the limit.")
        namer = Namer(loop.name for loop in self.tree.loops)
        return [Loop(namer(identifier(str(name))), reduces) for name in names]

    def claim_on(self, loop: Loop) -> str:
        """A sentence on why the loop must stay as it is; empty if it need not."""
        if self.promotion and self.promotion.loop is loop:
            return f"{self.name} promotes its sums at {loop}."
        guests = self.guests(loop)
        return self.mark_of(loop) or (f"{guests[0].name} is computed at {loop}." if guests else "")

    def mark_of(self, loop: Loop) -> str:
        marks = {
            f"bound to {loop.unit}": loop.unit,
            "unrolled": loop.mode == "unroll",
            "vectorized": loop.mode == "vectorize",
            "pipelined": loop.pipeline_stages > 1,
            "left to cooperate": self.cooperation and self.cooperation.first is loop,
        }
        return next((f"{loop} is already {mark}." for mark, present in marks.items() if present), "")


StageRef = StageRecord | Tensor | str
S = TypeVar("S", bound=StageRecord, covariant=True)


class ScheduleRecord(Generic[S]):
    stage_type: type[S]
    outputs: tuple[Tensor, ...]

    def _empty(self, names: dict[Tensor, str], uses: Uses[S]) -> None:
        self.trace: list[Step] = []
        self.lines: dict[int, int] = {}  # of the steps that were read from text, by position
        self.stages: list[S] = []  # each after those that it reads
        self.freedoms: dict[str, None] = {}  # the numeric freedoms that primitives took
        self.strict, self._has_unit_axes = False, False
        self.max_workspace: int | None = None  # bytes; lowering refuses more
        self.names, self.uses = names, uses
        self._named = {name: tensor for tensor, name in names.items()}
        self._namer = Namer(self._named)

    def _name(self, tensor: Tensor, name: str) -> None:
        self.names[tensor], self._named[name] = name, tensor

    def _append(self, tensor: Compute, formula: Formula, stem: Compute) -> S:
        place = len(self.stages), inf
        self.stages.append(self.stage_type(self, self.names[tensor], tensor, formula, stem, place))
        return self.stages[-1]

    # Looking things up

    def __getitem__(self, reference: StageRef) -> S:
        tensor = self.tensor(reference)
        if stage := self.producer(tensor):
            return stage
        remedy = f"cache_read({self.names[tensor]}, ...) gives a stage that copies it."
        raise ScheduleError(f"{self.names[tensor]} is an input, so it has no loops.", remedy)

    __iter__ = None  # or Python would look for stages named 0, 1, 2, ...

    def tensor(self, reference: object) -> Tensor:
        wanted = reference.tensor if isinstance(reference, StageRecord) else reference
        if isinstance(wanted, Tensor):
            if wanted not in self.names:
                raise ScheduleError(f"The tensor {wanted.name} is not part of this schedule.")
            return wanted
        return self._named[one_of(wanted, self._named, "tensor")]

    def producer(self, source: object) -> S | None:
        return self.uses.producers.get(source)

    def readers(self, tensor: Tensor) -> list[S]:
        return in_place_order(self.uses.readers[tensor])

    def computed_readers(self, stage: StageRecord) -> dict[S, Formula]:
        """Those that are not inlined, and read it directly or through inlined ones; with their formulas."""
        first = self[stage]
        reached = after_their_needs([first], lambda x: self.readers(x.tensor) * (x is first or x.inlined))
        formulas = {x: x.written_out for x in in_place_order(reached) if not x.inlined}
        return {x: own for x, own in formulas.items() if any(y.source is stage.tensor for y in own.loads)}

    @property
    def is_plain(self) -> bool:
        return not self.trace

    @property
    def formulas(self) -> Formulas[S]:
        return Formulas(self.stages)

    def expanded(self, through_tiles: bool = False) -> dict[S, Formula]:
        """The formula of each stage that is not inlined, with the inlined ones written into it.

        `through_tiles` treats the elementwise stages that are computed on the chip as inlined too, and
        values that they cut into pieces as whole.
        """
        if not through_tiles:
            return dict(self.formulas)
        formulas, inlined = dict[S, Formula](), dict[S, Formula]()
        for stage in self.stages:
            formula = stage.formula
            for x in self.uses.sources(formula):
                if x.cut and x in inlined:
                    formula = replace(formula, term=rejoined(formula.term, inlined[x], x.tensor, x.cut))
            sources = {x: inlined[x] for x in self.uses.sources(formula) if x in inlined}
            is_tile = stage.scope != "global" and not stage.formula.combiner and stage.formula.is_pure
            (inlined if stage.inlined or is_tile else formulas)[stage] = with_stages(stage, sources, formula)
        return formulas

    def ranges(self) -> Ranges:
        """They follow the schedule as it changes."""
        return self.uses.ranges

    def add_stage(
        self,
        name: str,
        formula: Formula,
        before: StageRecord,
        dtype: str | None = None,
        shape: Sequence[int] | None = None,
        unpadded: tuple[int, ...] | None = None,
    ) -> S:
        tensor = formula.as_tensor(self._namer(name), dtype, before.tensor.line, shape)
        tensor = replace(tensor, unpadded=unpadded) if unpadded and unpadded != tensor.shape else tensor
        self._name(tensor, tensor.name)
        place = (*before.place[:-1], len(self.stages), inf)
        stage = self.stage_type(self, tensor.name, tensor, formula, before.stem, place)
        bisect.insort(self.stages, stage, key=lambda each: each.place)
        return stage


AnySchedule = ScheduleRecord[StageRecord]
