"""An index of who reads and hosts whom, so that a step costs the same in a long program as in a short one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from nautilus.errors import LimitError
from nautilus.ir import dtypes
from nautilus.ir.ordering import after_their_needs
from nautilus.ir.tensor import Compute, Tensor
from nautilus.schedule.formula import Formula
from nautilus.schedule.inlining import with_inlined
from nautilus.schedule.ranges import Ranges


class Indexed(Hashable, Protocol):
    """What the index needs of a stage."""

    name: str
    tensor: Compute
    place: tuple[float, ...]
    inlined: bool
    steps: list[int]

    @property
    def formula(self) -> Formula: ...
    @property
    def written_out(self) -> Formula: ...


S = TypeVar("S", bound=Indexed)


class Uses(Generic[S]):
    """Stages report their changes here. What was derived from a changed stage is worked out again."""

    def __init__(self, outputs: Iterable[Tensor], outer: Uses[S] | None = None) -> None:
        """`outer` is the whole program's, if this one is of an excerpt."""
        self.outputs, self._outer = dict.fromkeys(outputs), outer
        self.producers: dict[object, S] = {}
        self.readers: dict[object, set[S]] = defaultdict(set)
        self.guests: dict[S, set[S]] = defaultdict(set)
        self._formulas: dict[object, Formula] = {}
        self._written_out: dict[S, Formula] = {}
        self._wide_results: dict[object, Tensor | None] = {}
        self.ranges: Ranges = outer.ranges.within(self._formulas) if outer else Ranges(self._formulas)

    def set_formula(self, stage: S, formula: Formula) -> None:
        old = self._formulas.get(stage.tensor)
        for load in old.loads if old else ():
            self.readers[load.source].discard(stage)
        for load in formula.loads:
            self.readers[load.source].add(stage)
        self.producers[stage.tensor], self._formulas[stage.tensor] = stage, formula
        self._wide_results.clear()
        self.forget_written_out(stage)
        waiting = [stage]
        while waiting:
            if self.ranges.forget((changed := waiting.pop()).tensor):
                waiting += self.readers[changed.tensor]

    def forget_written_out(self, stage: S) -> None:
        self._written_out.pop(stage, None)
        waiting = [*self.readers[stage.tensor]]
        while waiting:
            if self._written_out.pop(reader := waiting.pop(), None) and reader.inlined:
                waiting += self.readers[reader.tensor]

    def sources(self, formula: Formula) -> list[S]:
        """The stages that a formula reads."""
        read = dict.fromkeys(load.source for load in formula.loads)
        return [self.producers[source] for source in read if source in self.producers]

    def written_out(self, stage: S) -> Formula:
        """Its formula, with those of the inlined stages written into it."""
        if stage not in self._written_out:
            for each in after_their_needs([stage], self._inlined_sources, done=self._written_out):
                inlined = {source: self._written_out[source] for source in self._inlined_sources(each)}
                self._written_out[each] = with_stages(each, inlined)
        return self._written_out[stage]

    def wide_result(self, tensor: object) -> Tensor | None:
        """An output of more than 16 bits that depends on the tensor, if there is one."""
        known = self._wide_results
        for each in after_their_needs([tensor], self._results_of, done=known):
            own = self._as_wide_output(each) if each in self.outputs else None
            known[each] = own or next(filter(None, map(known.get, self._results_of(each))), None)
        return known[tensor]

    def _as_wide_output(self, output: object) -> Tensor | None:
        assert isinstance(output, Tensor)
        if self._outer:
            return self._outer.wide_result(output)
        return None if output.dtype in dtypes.HALVES else output

    def _results_of(self, tensor: object) -> list[object]:
        return [reader.tensor for reader in in_place_order(self.readers[tensor])]

    def _inlined_sources(self, stage: S) -> list[S]:
        return [source for source in self.sources(stage.formula) if source.inlined]


class Formulas(Mapping[S, Formula]):
    """Those of the stages that are not inlined, with the inlined ones written into them. A live view."""

    def __init__(self, stages: Sequence[S]) -> None:
        self._stages = stages

    def __getitem__(self, stage: S) -> Formula:
        if stage.inlined:
            raise KeyError(stage)
        return stage.written_out

    def __iter__(self) -> Iterator[S]:
        return iter([stage for stage in self._stages if not stage.inlined])

    def __len__(self) -> int:
        return sum(not stage.inlined for stage in self._stages)


def in_place_order(stages: Iterable[S]) -> list[S]:
    """As they stand in their schedule, where each comes after those that it reads."""
    return sorted(stages, key=lambda stage: stage.place)


def with_stages(stage: S, inlined: Mapping[S, Formula], formula: Formula | None = None) -> Formula:
    try:
        return with_inlined(
            stage.name, formula or stage.formula, *((x.tensor, own) for x, own in inlined.items())
        )
    except LimitError as error:
        steps = (step for source in inlined for step in source.steps)
        raise LimitError.at(steps, error.cause, error.remedy, stage.tensor.line) from None
