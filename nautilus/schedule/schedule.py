"""`Schedule` and `Stage` as users hold them: the records, with primitives and the replay of a trace."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from nautilus.errors import NautilusError, ScheduleError
from nautilus.ir.tensor import Compute, Outputs, Tensor, check_tensor_count, distinct_names, in_order
from nautilus.schedule import tvm_hints
from nautilus.schedule.arguments import one_of
from nautilus.schedule.nest import nest_lines
from nautilus.schedule.primitives import (
    axes,
    caches,
    expanding,
    hardware,
    loops,
    places,
    quantized,
    reductions,
    repeats,
    rereading,
    scans,
    scatters,
)
from nautilus.schedule.primitives.balancing import balance
from nautilus.schedule.primitives.base import primitives_of
from nautilus.schedule.record import ScheduleRecord, StageRecord
from nautilus.schedule.trace import Step, read_steps
from nautilus.schedule.unnesting import unnest
from nautilus.schedule.uses import Uses, in_place_order


class Stage(StageRecord):
    schedule: Schedule

    split = loops.split
    tile = loops.tile
    fuse = loops.fuse
    reorder = loops.reorder
    reverse = loops.reverse
    align = loops.align
    bind = loops.bind
    unroll = loops.unroll
    vectorize = loops.vectorize
    pipeline = hardware.pipeline
    cooperate = hardware.cooperate
    tensorize = hardware.tensorize
    promote = hardware.promote
    bulk_copy = hardware.bulk_copy
    persist = hardware.persist
    atomic = scatters.atomic
    approximate = hardware.approximate
    min_blocks = hardware.min_blocks
    double_buffer = hardware.double_buffer
    set_store_predicate = hardware.set_store_predicate
    compute_at = places.compute_at
    roll = places.roll
    store_with = places.store_with
    compute_inline = places.compute_inline
    compute_root = places.compute_root
    repeat = repeats.repeat
    set_scope = places.set_scope
    transpose = places.transpose
    pad_rows = places.pad_rows
    swizzle = places.swizzle
    widen = places.widen

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name):
            if not name.startswith("_") and (refusal := tvm_hints.refusal(name, other=Schedule)):
                raise refusal
            return super().__getattribute__(name)


class Schedule(ScheduleRecord[Stage]):
    """Starts as the plain loop nest: one launch of one thread for each stage."""

    stage_type = Stage

    def __init__(self, outputs: Tensor | Iterable[Tensor]) -> None:
        self.outputs = computed_tensors(outputs)
        self._begin(as_written=False)

    def _begin(self, as_written: bool) -> None:
        tensors = in_order(self.outputs)
        updated = [x.old for x in tensors if isinstance(x, Compute) and x.old]
        check_tensor_count(len(tensors := (*tensors, *(x for x in updated if x not in tensors))))
        self._empty(distinct_names(tensors), Uses(self.outputs))
        self._has_unit_axes = as_written
        for update in (x for x in tensors if isinstance(x, Compute) and x.old and x not in self.uses.outputs):
            raise ScheduleError(
                f"{update.name} is updated in place, so it must be scheduled with the outputs."
            )
        for tensor, name in list(self.names.items()):
            if not isinstance(tensor, Compute):
                continue
            for part in unnest(tensor, name, as_written):
                if part.tensor is not tensor:
                    self._name(part.tensor, self._namer(part.tensor.name))
                stage = self._append(part.tensor, part.formula, tensor)
                stage.compared = part.compared
                for loop in stage.tree.roots:
                    loop.name = tensor.axis_names.get(loop.axis.plain, loop.name) if loop.axis else loop.name

    def excerpt(self, stages: Collection[StageRecord], outputs: Iterable[StageRecord]) -> Schedule:
        """A schedule of just these stages, with their loops untouched. All else that they read is input."""
        part, ordered = Schedule.__new__(Schedule), in_place_order(stages)
        part.outputs = tuple(stage.tensor for stage in outputs)
        read = (self.tensor(load.source) for stage in ordered for load in stage.formula.loads)
        tensors = (*read, *(x for stage in ordered for x in (stage.tensor, stage.tensor.old) if x))
        part._empty({tensor: self.names[tensor] for tensor in tensors}, Uses(part.outputs, self.uses))
        part.strict, part.max_workspace = self.strict, self.max_workspace
        for stage in ordered:
            twin = part._append(stage.tensor, stage.formula, stage.stem)
            twin.inlined, twin.compared = stage.inlined, stage.compared
            twin.is_atomic = stage.is_atomic
            twin.stored_at, twin.stored_where = stage.stored_at, stage.stored_where
        return part

    # Primitives that add a stage

    cache_read = caches.cache_read
    cache_operands = caches.cache_operands
    cache_pieces = caches.cache_pieces
    cache_quantized = quantized.cache_quantized
    merge_sums = quantized.merge_sums
    expand = expanding.expand
    cache_common = caches.cache_common
    cache_write = caches.cache_write
    pad = caches.pad
    rfactor = reductions.rfactor
    factor_out = reductions.factor_out
    recentre = reductions.recentre
    regroup = reductions.regroup
    reshape = axes.reshape
    narrow = axes.narrow
    pad_terms = axes.pad_terms
    separate = axes.separate
    sum_first = reductions.sum_first
    unround = reductions.unround
    recompute = rereading.recompute
    reuse = rereading.reuse
    pick = rereading.pick
    rfactor_dependent = reductions.rfactor_dependent
    running = scans.running
    split_scan = scans.split_scan
    sort_updates = scatters.sort_updates
    last_updates = scatters.last_updates
    balance = balance

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name):
            if refusal := tvm_hints.refusal(name, other=Stage):
                raise refusal
            return super().__getattribute__(name)

    # The trace

    def apply(self, step: Step) -> None:
        owner = self if step.stage is None else self[step.stage]
        name = step.primitive
        if refusal := tvm_hints.refusal(name, other=Stage if owner is self else Schedule):
            raise refusal
        if owner is self or name != "double_buffer":  # which is short for a step on another stage
            one_of(name, primitives_of(Schedule if owner is self else Stage), "primitive")
        getattr(owner, name)(*step.arguments, **step.options)

    def restarted(self) -> Schedule:
        """The plain loop nest that this schedule began as."""
        plain = Schedule(self.outputs)
        if self._has_unit_axes:
            plain._begin(as_written=True)
        plain.strict = self.strict
        return plain

    def history(self) -> Iterator[tuple[Schedule, Step]]:
        """Each step, with a schedule that has taken just the steps before it."""
        earlier = self.restarted()
        for step in self.trace:
            yield earlier, step
            earlier.apply(step)

    def to_json(self) -> list[dict[str, Any]]:
        return [step.to_json() for step in self.trace]

    def to_python(self) -> str:
        return "".join(f"{step}\n" for step in self.trace)

    @classmethod
    def from_json(cls, outputs: Tensor | Iterable[Tensor], steps: Sequence[object]) -> Schedule:
        if not isinstance(steps, list | tuple):
            raise ScheduleError(f"A schedule in JSON is a list of steps, not {type(steps).__name__}.")
        return cls(outputs)._replay([(None, Step.from_json(record)) for record in steps])

    @classmethod
    def from_python(cls, outputs: Tensor | Iterable[Tensor], text: str) -> Schedule:
        """Reads what `to_python` prints. The text is parsed, never executed."""
        return cls(outputs)._replay(list(read_steps(text)))

    def _replay(self, steps: Sequence[tuple[int | None, Step]]) -> Schedule:
        """Steps that were made for other sizes may need axes that have extent 1 here, and have vanished."""
        try:
            return self._apply_all(steps)
        except ScheduleError as refusal:
            if not any(stage.stem.unfolded for stage in self.stages):
                raise
            first_refusal, reached = refusal, len(self.trace)
        self._begin(as_written=True)
        try:
            return self._apply_all(steps)
        except ScheduleError:
            if len(self.trace) < reached:
                raise first_refusal from None
            raise

    def _apply_all(self, steps: Sequence[tuple[int | None, Step]]) -> Schedule:
        for line, step in steps:
            if line:
                self.lines[len(self.trace)] = line
            try:
                self.apply(step)
            except NautilusError as error:
                error.line, error.step = line, len(self.trace)
                raise
        return self

    @contextmanager
    def blaming_steps(self) -> Iterator[None]:
        """An error that blames a step then quotes it, and has its line if it was read from text."""
        try:
            yield
        except NautilusError as error:
            if error.step is not None:
                blamed = (x for x in self.stages if error.step in x.origin(*x.tree.loops).steps)
                formula = next((stage.tensor.line for stage in blamed), None)
                place = f", for the formula on line {formula}" if formula else ""
                error.remedy = f"{error.remedy} See the step {self.trace[error.step]}{place}.".lstrip()
                error.line = self.lines.get(error.step, error.line)
            raise

    # Showing it

    def loop_nest(self) -> str:
        with self.blaming_steps():
            return "".join(f"{line.indented}\n" for line in nest_lines(self))

    def _repr_markdown_(self) -> str:
        return f"```python\n{self.loop_nest()}```"


def create_schedule(ops: Tensor | Iterable[Tensor]) -> Schedule:
    """The plain loop nest of one output or several."""
    return Schedule(ops)


def computed_tensors(outputs: Tensor | Iterable[Tensor]) -> tuple[Tensor, ...]:
    outputs = outputs.results if isinstance(outputs, Outputs) else outputs
    listed: list[Any] = list(outputs) if isinstance(outputs, Iterable) else [outputs]
    for tensor in listed or [None]:
        if not isinstance(tensor, Compute):
            remedy = "Pass a result of compute, its .op, or a program's .outputs."
            raise ScheduleError(f"Only computed tensors can be scheduled, which {tensor!r} is not.", remedy)
    return tuple(dict.fromkeys(listed))
