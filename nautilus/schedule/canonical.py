"""The canonical form of some stages: what they compute, whatever their tensors and axes are called."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from nautilus.ir import expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Var
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule.formula import Formula
from nautilus.schedule.ranges import Ranges
from nautilus.schedule.record import StageRecord


@dataclass(frozen=True)
class Form:
    """Stages with equal keys can run the same code, each on its own `tensors`."""

    key: Hashable
    tensors: tuple[Tensor, ...]  # the roots', then the others as they are first read
    stages: tuple[StageRecord, ...]  # of those tensors that are computed inside


@dataclass(frozen=True)
class _Slot:
    name: str
    shape: tuple[int, ...]
    dtype: str
    unpadded: tuple[int, ...] | None = None


def form_of(roots: Iterable[StageRecord], is_inside: Callable[[int, StageRecord], bool]) -> Form:
    """Of the roots, and of the stages behind them that pass `is_inside`, which also gets their position.

    The key holds the ranges of all values too, since they decide which instructions are safe.
    """
    stages = list(roots)
    slots: dict[Tensor, _Slot] = {
        x.tensor: _Slot(f"t{at}", x.tensor.shape, x.tensor.dtype) for at, x in enumerate(stages)
    }
    key: list[Hashable] = []
    for stage in stages:  # which grow as it goes
        schedule, formula = stage.schedule, stage.written_out
        for tensor in (schedule.tensor(load.source) for load in formula.loads):
            if tensor not in slots:
                if (source := schedule.producer(tensor)) and is_inside(len(slots), source):
                    stages.append(source)
                slots[tensor] = _Slot(f"t{len(slots)}", tensor.shape, tensor.dtype, tensor.unpadded)
        own, known = schedule.ranges().remembered(stage.tensor, formula, _described)
        read = (slots[tensor] for tensor in dict.fromkeys(schedule.tensor(x.source) for x in formula.loads))
        key.append((own, known, stage.compared, slots[stage.tensor], _store_of(stage), *read))
    return Form(tuple(key), tuple(slots), tuple(stages))


def _store_of(stage: StageRecord) -> tuple[Expr, ...]:
    """Where a reshaped output puts its elements."""
    parts = (*stage.stored_at, stage.stored_where) if stage.stored_at else ()
    return tuple(expr.substitute(part, _numbered(stage.formula)) for part in parts)


def _described(ranges: Ranges, formula: Formula) -> tuple[Formula, Hashable]:
    """With its tensors and axes numbered; and the ranges of its parts."""
    known = tuple(ranges.of_parts(formula.term, formula.where).values())
    return _renamed(formula), (known, formula.combiner == "add" and ranges.at_peak(formula.term, formula))


def _renamed(formula: Formula) -> Formula:
    sources = dict.fromkeys(load.source for load in formula.loads)
    slots = {source: _Slot(f"t{at}", (), source.dtype) for at, source in enumerate(sources)}

    def read(node: Expr) -> Expr | None:
        match node:
            case Load(source, indices) if source in slots:
                return Load(slots[source], indices)
        return None

    axes = _numbered(formula)
    renamed = formula.map(lambda part: expr.rewrite(expr.substitute(part, axes), read))
    kept, reduced = (tuple(axes[x] for x in own) for own in (formula.axes, formula.reduce_axes))
    return replace(renamed, axes=kept, reduce_axes=reduced)


def _numbered(formula: Formula) -> dict[Var, Var]:
    return {x: _axis(at, x.extent, x.lo) for at, x in enumerate(formula.axes + formula.reduce_axes)}


@lru_cache(maxsize=4096)
def _axis(position: int, extent: int, lo: int) -> Var:
    return Var(f"x{position}", extent, lo)
