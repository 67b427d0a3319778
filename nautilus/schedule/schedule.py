"""The schedule: every stage's record, the primitives that add stages, and the trace of how it came about."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nautilus.errors import LimitError, NautilusError, ScheduleError
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load, all_of, less, op
from nautilus.ir.index import Var, index
from nautilus.ir.names import Namer
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor, distinct_names, in_order
from nautilus.schedule import common, operands, parts
from nautilus.schedule.formula import Formula, pieces
from nautilus.schedule.inlining import with_inlined
from nautilus.schedule.loops import Loop
from nautilus.schedule.primitive import ThreadAxis, one_of, primitive, primitives_of, whole_number
from nautilus.schedule.repairs import find_repair
from nautilus.schedule.stage import SCOPES, LoopRef, Stage
from nautilus.schedule.trace import Step, read_steps

StageRef = Stage | Tensor | str
REORDERED = "sums and products are taken in another order"


class Schedule:
    """Starts as the plain loop nest: one launch of one thread for each stage."""

    def __init__(self, outputs: Tensor | Iterable[Tensor]) -> None:
        self.outputs = _computed_tensors(outputs)
        self.trace: list[Step] = []
        self.lines: dict[int, int] = {}  # of the steps that were read from text, by position
        self.stages: list[Stage] = []  # each after those that it reads
        self.freedoms: dict[str, None] = {}  # the numeric freedoms that primitives took
        self.strict = False
        self.names = distinct_names(in_order(self.outputs))
        self._namer = Namer(self.names.values())
        for tensor, name in list(self.names.items()):
            for piece in pieces(tensor, name) if tensor.body else ():
                if piece.tensor is not tensor:
                    self.names[piece.tensor] = self._namer(piece.tensor.name)
                self.stages.append(Stage(self, self.names[piece.tensor], piece.tensor, piece.formula))
                self.stages[-1].compared = piece.compared
                for loop in self.stages[-1].tree.roots:
                    loop.name = tensor.axis_names[loop.axis] if loop.axis else loop.name

    # Looking things up

    def __getitem__(self, reference: StageRef) -> Stage:
        tensor = self.tensor(reference)
        if stage := self.producer(tensor):
            return stage
        remedy = f"cache_read({self.names[tensor]}, ...) gives a stage that copies it."
        raise ScheduleError(f"{self.names[tensor]} is an input, so it has no loops.", remedy)

    def tensor(self, reference: object) -> Tensor:
        wanted = reference.tensor if isinstance(reference, Stage) else reference
        if isinstance(wanted, Tensor):
            if wanted not in self.names:
                raise ScheduleError(f"The tensor {wanted.name} is not part of this schedule.")
            return wanted
        by_name = {name: tensor for tensor, name in self.names.items()}
        return by_name[one_of(wanted, by_name, "tensor")]

    def producer(self, source: object) -> Stage | None:
        return next((stage for stage in self.stages if stage.tensor is source), None)

    def readers(self, tensor: Tensor) -> list[Stage]:
        return [stage for stage in self.stages if any(load.source is tensor for load in stage.formula.loads)]

    @property
    def is_plain(self) -> bool:
        return not self.trace

    def expanded(self, through_tiles: bool = False) -> dict[Stage, Formula]:
        """The formula of each stage that is not inlined, with the inlined ones written into it.

        `through_tiles` treats the elementwise stages that are computed on the chip as inlined too.
        """
        written_out = self._written_out(through_tiles).items()
        return {stage: formula for stage, formula in written_out if not _is_inlined(stage, through_tiles)}

    def _written_out(self, through_tiles: bool) -> dict[Stage, Formula]:
        inlined: dict[object, Formula] = {}
        formulas: dict[Stage, Formula] = {}
        for stage in self.stages:
            sources = dict.fromkeys(load.source for load in stage.formula.loads)
            producers = [(source, inlined[source]) for source in sources if source in inlined]
            try:
                formula = with_inlined(stage.name, stage.formula, *producers)
            except LimitError as error:
                steps = (step for other in self.stages if other.tensor in sources for step in other.steps)
                raise LimitError.at(steps, error.cause, error.remedy, stage.tensor.line) from None
            formulas[stage] = formula
            if _is_inlined(stage, through_tiles):
                inlined[stage.tensor] = formula
        return formulas

    # Primitives that add a stage

    @primitive
    def cache_read(
        self, tensor: StageRef, scope: str, readers: Sequence[StageRef], access: int | None = None
    ) -> Tensor:
        """A copy of `tensor` in "shared" or "local" memory, which `readers` use instead.

        With `access`, only that one of their distinct reads does, counted from 0: X[i, k] * X[j, k] wants a
        tile for each.
        """
        source, scope = self.tensor(tensor), one_of(scope, SCOPES, "scope")
        stages, reads = self._reads(source, readers)
        if access is not None:
            reads = [reads[whole_number(access, "access", 0, len(reads) - 1)]]
        return self._cache(source, scope, stages, reads)

    @primitive
    def cache_operands(
        self, tensor: StageRef, axes: Sequence[LoopRef], scope: str, dtype: str | None = None
    ) -> tuple[Tensor, ...]:
        """Tiles, in "shared" or "local" memory, of whatever a reduction's term computes from `axes` alone.

        Where cache_read copies a tensor, this stores values ready for use: padded, gathered or scaled. With
        `dtype`, a sum's factors and masks that use only `axes` become one tile of that type.
        """
        stage, scope = self[tensor], one_of(scope, SCOPES, "scope")
        formula = self._reduction(stage)
        chosen = [loop.axis for loop in map(stage.find, _listed(axes)) if loop.axis]
        staged = dict(self._shared_tiles(scope))
        found = operands.operands_within(formula, chosen)
        found = [part for part in found if not (isinstance(part, Load) and part.source in staged)]
        if dtype is not None and found:
            formula, part = operands.joined(formula, chosen, one_of(dtype, dtypes.FLOATS, "float type"))
            found = [part] if part else []
            if part and not operands.is_exact(part):
                self.freedoms[f"a computed factor is rounded to {dtype}"] = None
        if not found:
            cause = f"No part of the term of {stage.name} reads memory through just these axes."
            raise ScheduleError(cause, "Name a reduction axis and the other axes of one operand.")
        stage.formula = formula
        return tuple(self._cache_operand(stage, part, scope, dtype is not None) for part in found)

    @primitive
    def cache_common(self, tensor: StageRef, scope: str, readers: Sequence[StageRef]) -> Tensor:
        """A stage for the largest value that all `readers` compute alike from one element of `tensor`."""
        source, scope = self.tensor(tensor), one_of(scope, SCOPES, "scope")
        formulas, _ = self._reads(source, readers, always_expand=True)
        own = list(formulas.values())
        aligned = common.alignments(own, source)
        part = common.largest_common_part(own, aligned, source) if aligned else None
        if not aligned or part is None or (isinstance(part, Load) and self.producer(source)):
            raise ScheduleError(f"These stages compute nothing alike from {self.names[source]}.")
        axes = operands.axes_in_memory_order(part, own[0].axes + own[0].reduce_axes)
        name, value = self._name_of(part, axes) or self.names[source], operands.in_bounds_everywhere(part)
        cache = self._add(f"{name}_{scope}", Formula(axes, value), next(iter(formulas)))
        cache.declared_scope = scope
        for (stage, formula), pairs in zip(formulas.items(), aligned, strict=True):
            read = Load(cache.tensor, tuple(index(pairs[axis]) for axis in axes))
            _redirect({stage: formula}, {expr.substitute(part, pairs): read})
        return cache.tensor

    def _name_of(self, value: Expr, axes: Sequence[Var]) -> str | None:
        """Of the inlined stage that this value is."""
        for stage, formula in self._written_out(through_tiles=False).items():
            moving = [axis for axis in formula.axes if axis.extent > 1]
            alike = stage.inlined and len(moving) == len(axes)
            if alike and formula.at(dict(zip(moving, axes, strict=True))).term is value:
                return stage.name
        return None

    @primitive
    def cache_write(self, tensor: StageRef, scope: str) -> Tensor:
        """A stage in "local" or "shared" memory that takes over the computing. `tensor` copies from it."""
        stage, scope = self[tensor], one_of(scope, SCOPES, "scope")
        self._require_unscheduled_reduction(stage, "cache_write")
        dtype = (
            None if stage.formula.combiner else stage.tensor.dtype
        )  # a sum is rounded only as it is stored
        cache = self._add(f"{stage.name}_{scope}", stage.formula, stage, dtype)
        cache.declared_scope = scope
        stage.formula = Formula(stage.formula.axes, Load(cache.tensor, tuple(map(index, stage.formula.axes))))
        stage.tree.drop_reduction()
        return cache.tensor

    @primitive
    def rfactor(self, tensor: StageRef, axis: LoopRef, factor_axis: int = 0) -> Tensor:
        """Keeps a partial result for each value of the reduction loop `axis`, in a new stage.

        The partial results are independent, so blocks can share them out; `tensor` then only combines them.
        The new axis stands at position `factor_axis`.
        """
        stage = self[tensor]
        loop, formula = stage.leaf(axis), stage.formula
        position = whole_number(factor_axis, "factor_axis", -len(formula.axes) - 1, len(formula.axes))
        if not loop.reduces:
            raise ScheduleError(f"{stage.name} does not reduce over {loop}.", "Name a loop of its reduction.")
        for leaf in stage.tree.leaves:
            if leaf.reduces and (claim := stage.claim_on(leaf)):
                raise ScheduleError(
                    claim, "Apply rfactor before that, and schedule the stage that it returns."
                )
        extents = stage.tree.extents(var.extent for var in formula.axes + formula.reduce_axes)
        resolved = stage.tree.resolve(extents, lambda leaf, extent: Var(leaf.name, extent))
        values = zip(formula.reduce_axes, stage.reduce_axis, strict=True)
        inner = formula.at({var: resolved.values[root] for var, root in values})
        inside = [condition for parent, condition in resolved.overshoots.items() if parent.reduces]
        kept, axes = resolved.vars[loop], list(formula.axes)
        axes.insert(position % (len(axes) + 1), kept)
        rest = tuple(var for leaf, var in resolved.vars.items() if leaf.reduces and leaf is not loop)
        inner = replace(inner, axes=tuple(axes), reduce_axes=rest, where=all_of([*inside, inner.where]))
        partial = self._add(f"{stage.name}_partial", inner, stage)

        stage.formula = Formula(
            formula.axes, Load(partial.tensor, tuple(map(index, axes))), formula.combiner, (kept,)
        )
        stage.tree.drop_reduction()
        stage.add_axes([kept], reduces=True)
        self.note_reordering(formula)
        return partial.tensor

    @primitive
    def pad(
        self,
        tensor: StageRef,
        multiples: Sequence[int],
        readers: Sequence[StageRef],
        order: Sequence[int] | None = None,
    ) -> Tensor:
        """A copy of `tensor`, made by a launch of its own, with each extent rounded up and zeros in the gap.

        Its rows are aligned, so that `readers` can use wide and asynchronous copies on any size. With
        `order`, such as [1, 0], its axes are also permuted, as by NumPy's transpose.
        """
        source = self.tensor(tensor)
        stages, reads = self._reads(source, readers)
        if not isinstance(multiples, list | tuple) or len(multiples) != len(source.shape):
            raise ScheduleError(f"pad takes a list with one multiple for each axis of {source!r}.")
        steps = [whole_number(multiple, "A multiple", most=4096) for multiple in multiples]
        axes = _axes_like(
            reads[0], [-(-size // step) * step for size, step in zip(source.shape, steps, strict=True)]
        )
        inside = all_of(less(axis, extent) for axis, extent in zip(axes, source.shape, strict=True))
        term = op("where", inside, Load(source, tuple(map(index, axes))), expr.const(0, source.dtype))
        unchanged = list(range(len(axes)))
        order = [whole_number(x, "An axis", 0) for x in _listed(unchanged if order is None else order)]
        if sorted(order) != unchanged:
            raise ScheduleError(f"order must name each axis of {source!r} once, such as {unchanged[::-1]}.")
        formula = Formula(tuple(axes[axis] for axis in order), term)
        padded = self._add(f"{self.names[source]}_padded", formula, next(iter(stages)))
        padded.data_shape = tuple(source.shape[axis] for axis in order)
        _redirect(
            stages, {read: Load(padded.tensor, tuple(read.indices[axis] for axis in order)) for read in reads}
        )
        return padded.tensor

    @primitive
    def factor_out(self, tensor: StageRef) -> Tensor:
        """Moves what all terms share out of a reduction, and returns the reduction that remains.

        That is any common factor of a sum, or a positive constant factor of a maximum or minimum.
        """
        stage = self[tensor]
        formula = self._reduction(stage)
        if not (found := operands.common_factor(formula)):
            raise ScheduleError(
                f"{stage.name} has no common factor, or no plain bounds to say when it is empty."
            )
        self._require_unscheduled_reduction(stage, "factor_out")
        term, factor = found
        rest = self._add(f"{stage.name}_{formula.kind}", replace(formula, term=term), stage)
        whole = factor.value(Load(rest.tensor, tuple(map(index, formula.axes))))
        if formula.combiner == "add" and (nonempty := operands.has_terms(formula)):
            whole = op("where", nonempty, whole, expr.const(0, whole.dtype))
        stage.formula = Formula(formula.axes, whole)
        stage.tree.drop_reduction()
        if whole.dtype in dtypes.FLOATS:
            self.freedoms["a factor is moved out of a reduction"] = None
        return rest.tensor

    @primitive
    def recompute(self, tensor: StageRef, reader: StageRef) -> Tensor:
        """Gives `reader` a stage of its own for just the elements that it reads of a reduction.

        Where those are few, the reduction's other readers are then free to keep it on the chip.
        """
        stage = self[tensor]
        formula, (formulas, _) = (
            self._reduction(stage),
            self._reads(stage.tensor, [reader], always_expand=True),
        )
        ((user, own),) = formulas.items()
        reads = [pair for pair in expr.guarded_loads(own.term) if pair[0].source is stage.tensor]
        if len(reads) != 1 or own.where is not expr.TRUE:
            raise ScheduleError(
                f"{user.name} must read {stage.name} in one place, with no bound on its range."
            )
        ((read, guard),) = reads
        axes = tuple(axis for axis in own.axes + own.reduce_axes if axis in read.vars | guard.vars)
        # An axis is kept unless the reader has it too, so that it is the same one in every replay.
        fresh = {x: Var(x.name, x.extent) if x in axes else x for x in formula.reduce_axes}
        picked = formula.at({**fresh, **dict(zip(formula.axes, read.indices, strict=True))})
        picked = replace(
            picked, axes=axes, reduce_axes=tuple(fresh.values()), where=all_of([guard, picked.where])
        )
        private = self._add(f"{stage.name}_picked", picked, user, stage.tensor.dtype)
        _redirect(formulas, {read: Load(private.tensor, tuple(map(index, axes)))})
        return private.tensor

    @primitive
    def rfactor_dependent(self, tensor: StageRef, factor: int) -> tuple[Tensor, ...]:
        """Cuts a maximum's axis into parts of `factor`, for it and for all sums that read it along that axis.

        Each part reads its own maximum, so parts are independent; the stages themselves then only merge them,
        with a repair. Returns the new stages, the maximum's first. Their first axis is the part.
        """
        stage, span = self[tensor], whole_number(factor, "factor")
        formulas, source = self.expanded(), self._reduction(stage)
        lengths = [axis.extent for axis in source.reduce_axes]
        sums = {
            other: find_repair(other.name, formula, stage.tensor, source)
            for other, formula in formulas.items()
            if [axis.extent for axis in formula.reduce_axes] == lengths
            and any(load.source is stage.tensor for load in formula.loads)
        }
        if len(lengths) != 1 or not sums:
            raise ScheduleError(
                f"No sum reads {stage.name} along its one axis.", "Use rfactor, or inline first."
            )
        for other in (stage, *sums):
            self._require_unscheduled_reduction(other, "rfactor_dependent")
        part = Var("part", max(-(-lengths[0] // span), 1))
        made: list[Tensor] = []
        for other in (stage, *sums):
            formula = parts.partial(formulas[other], part, span)
            formula = parts.reading_part(formula, sums[other].read, made[0]) if made else formula
            made.append(self._add(f"{other.name}_part", formula, other).tensor)
            other.formula = parts.merged(formulas[other], made[-1])
            if other in sums:
                other.formula = parts.repaired(other.formula, sums[other], made[0], source.combiner or "")
            other.tree.drop_reduction()
            other.add_axes([part], reduces=True)
        self.freedoms["the parts of a sum are repaired as they are merged"] = None
        return tuple(made)

    def _reduction(self, stage: Stage) -> Formula:
        if not stage.formula.combiner:
            raise ScheduleError(f"{stage.name} is not a reduction.")
        return self.expanded()[stage]

    def _require_unscheduled_reduction(self, stage: Stage, action: str) -> None:
        if any(loop.reduces and (loop.steps or stage.guests(loop)) for loop in stage.tree.loops):
            cause = f"The reduction of {stage.name} has been scheduled already."
            raise ScheduleError(cause, f"Apply {action} first, and schedule the stage that it returns.")

    def _cache(
        self, source: Tensor, scope: str, stages: Mapping[Stage, Formula], reads: Sequence[Load]
    ) -> Tensor:
        axes = _axes_like(reads[0], source.shape)
        name = f"{self.names[source].removesuffix('_shared').removesuffix('_padded')}_{scope}"
        copy = self._add(name, Formula(axes, Load(source, tuple(map(index, axes)))), next(iter(stages)))
        copy.declared_scope = scope
        if producer := self.producer(source):
            copy.data_shape = producer.data_shape
        _redirect(stages, {read: Load(copy.tensor, read.indices) for read in reads})
        return copy.tensor

    def _shared_tiles(self, scope: str) -> list[tuple[object, Formula]]:
        """Those that a new tile in `scope` should compute again, and not read."""
        tiles = (stage for stage in self.stages if stage.declared_scope == scope == "shared")
        return [(tile.tensor, tile.formula) for tile in tiles if not (tile.formula.combiner or tile.compared)]

    def _cache_operand(self, stage: Stage, part: Expr, scope: str, unmasked: bool) -> Tensor:
        """A tile for `unmasked` use spans just the reduction's range, so that it holds zeros past its end."""
        formula, largest = stage.formula, max(expr.loads(part), key=lambda load: len(load.vars))
        source = self.tensor(largest.source)
        moving = [at.atom for at in largest.indices if at.terms]
        depth = [axis for axis in formula.reduce_axes if unmasked and axis.extent > 1]
        shape = producer.data_shape if (producer := self.producer(source)) else source.shape
        is_plain = part is largest and len(moving) == len(part.vars) and set(moving) == part.vars
        if is_plain and operands.spans(largest, shape, depth):
            return self._cache(source, scope, {stage: formula}, [largest])
        axes = tuple(axis for axis in depth if axis not in part.vars)
        axes += operands.axes_in_memory_order(part, formula.axes + formula.reduce_axes)
        value = operands.in_bounds_everywhere(part) if operands.is_guarded(part, formula) else part
        stem, own = self.names[source].removesuffix("_local"), Formula(axes, value)
        own = with_inlined(stem, own, *self._shared_tiles(scope))  # so it is filled from global memory
        cache = self._add(f"{stem}_{'operand' if scope == 'local' else scope}", own, stage)
        cache.declared_scope = scope
        read = Load(cache.tensor, tuple(map(index, axes)))
        stage.formula = replace(formula, term=expr.replace_nodes(formula.term, {part: read}))
        return cache.tensor

    def note_reordering(self, formula: Formula) -> None:
        if formula.rounds_by_order:
            self.freedoms[REORDERED] = None

    def _reads(
        self, source: Tensor, readers: Sequence[StageRef], always_expand: bool = False
    ) -> tuple[dict[Stage, Formula], list[Load]]:
        """The readers' formulas, written out if they read `source` through inlined stages; and the reads."""
        actual = self.readers(source)
        stages = sorted({self[reader] for reader in _listed(readers)}, key=self.stages.index)
        indirect = [stage for stage in stages if always_expand or stage not in actual]
        written_out = self._written_out(through_tiles=False) if indirect else {}
        formulas = {stage: written_out[stage] if stage in indirect else stage.formula for stage in stages}
        reads = [[load for load in formula.loads if load.source is source] for formula in formulas.values()]
        if not reads or not all(reads):
            remedy = f"It is read by: {', '.join(stage.name for stage in actual) or 'nothing'}."
            raise ScheduleError(f"Each reader must be a stage that reads {self.names[source]}.", remedy)
        return formulas, list(dict.fromkeys(load for own in reads for load in own))

    def _add(self, name: str, formula: Formula, before: Stage, dtype: str | None = None) -> Stage:
        tensor = formula.as_tensor(self._namer(name), dtype, before.tensor.line)
        self.names[tensor] = tensor.name
        stage = Stage(self, tensor.name, tensor, formula)
        self.stages.insert(self.stages.index(before), stage)
        return stage

    # The trace

    def apply(self, step: Step) -> None:
        owner = self if step.stage is None else self[step.stage]
        if step.primitive in primitives_of(Stage if owner is self else Schedule):
            form = f's["C"].{step.primitive}(...)' if owner is self else f"s.{step.primitive}(...)"
            raise ScheduleError(f"{step.primitive} is written {form}.")
        name = one_of(step.primitive, primitives_of(type(owner)), "primitive")
        getattr(owner, name)(*step.arguments, **step.options)

    def to_json(self) -> list[dict[str, Any]]:
        return [step.to_json() for step in self.trace]

    def to_python(self) -> str:
        return "".join(f"{step}\n" for step in self.trace)

    @classmethod
    def from_json(cls, outputs: Tensor | Iterable[Tensor], steps: Sequence[object]) -> Schedule:
        if not isinstance(steps, list | tuple):
            raise ScheduleError(f"A schedule in JSON is a list of steps, not {type(steps).__name__}.")
        return cls(outputs)._replay((None, Step.from_json(record)) for record in steps)

    @classmethod
    def from_python(cls, outputs: Tensor | Iterable[Tensor], text: str) -> Schedule:
        """Reads what `to_python` prints. The text is parsed, never executed."""
        return cls(outputs)._replay(read_steps(text))

    def _replay(self, steps: Iterable[tuple[int | None, Step]]) -> Schedule:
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

    def name_of_axis(self, axis: object, likely_owner: Stage | None = None) -> str:
        var = getattr(axis, "var", axis)
        stages = [likely_owner] if likely_owner else []
        loops = (loop for stage in stages + self.stages for loop in stage.tree.roots)
        return next((loop.name for loop in loops if loop.axis is var), str(var))

    def _spell(self, argument: object) -> Any:
        match argument:
            case bool() | str() | None:
                return argument
            case numbers.Integral():
                return int(argument)
            case Loop(name=name) | ThreadAxis(name):
                return name
            case Stage() | Tensor():
                return self.names[self.tensor(argument)]
            case list() | tuple():
                return [self._spell(item) for item in argument]
        return self.name_of_axis(argument)

    def _record(self, name: str, arguments: list[Any], options: dict[str, Any], result: object) -> None:
        for tensor in _listed(result):
            self[tensor].steps.append(len(self.trace))
        self.trace.append(Step(name, None, tuple(arguments), options))

    # Showing it

    def loop_nest(self) -> str:
        from nautilus.schedule.nest import nest_lines  # it builds on this module

        with self.blaming_steps():
            return "".join(f"{line.indented}\n" for line in nest_lines(self))

    def _repr_markdown_(self) -> str:
        return f"```python\n{self.loop_nest()}```"


def create_schedule(ops: Tensor | Iterable[Tensor]) -> Schedule:
    """The plain loop nest of one output or several."""
    return Schedule(ops)


def _computed_tensors(outputs: Tensor | Iterable[Tensor]) -> tuple[Tensor, ...]:
    for tensor in _listed(outputs) or [None]:
        if not isinstance(tensor, Tensor) or tensor.body is None:
            remedy = "Pass a result of compute, its .op, or a program's .outputs."
            raise ScheduleError(f"Only computed tensors can be scheduled, which {tensor!r} is not.", remedy)
    return tuple(dict.fromkeys(_listed(outputs)))


def _is_inlined(stage: Stage, through_tiles: bool) -> bool:
    return stage.inlined or (through_tiles and stage.scope != "global" and not stage.formula.combiner)


def _listed(items: Any) -> Sequence[Any]:
    return items if isinstance(items, list | tuple) else [items]


def _axes_like(read: Load, shape: Sequence[int]) -> tuple[Var, ...]:
    """Axes for a copy, named after the indices with which it is read."""
    namer = Namer()
    widest = (max(at.vars, key=lambda var: (var.extent, var.name), default=None) for at in read.indices)
    names = (namer(var.name if var else f"axis{position}") for position, var in enumerate(widest))
    return tuple(Var(name, extent) for name, extent in zip(names, shape, strict=True))


def _redirect(formulas: Mapping[Stage, Formula], copies: Mapping[Expr, Expr]) -> None:
    for stage, formula in formulas.items():
        stage.formula = formula.map(lambda part: expr.replace_nodes(part, copies))
