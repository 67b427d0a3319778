"""Lets one launch store several outputs, such as a normalisation and its mean, or an optimizer's state."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.relations import own_axes
from nautilus.graph.patterns.structure import Contraction
from nautilus.graph.views import are_compared_windows, final_readers
from nautilus.ir.access import axis_map
from nautilus.ir.index import Var
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.formula import Formula

Footprint = set[tuple[object, tuple[Var | None, ...]]]
_MOST_COMPANIONS, _FARTHEST = 32, 64  # the second in reads, upstream of an output


def detach_outputs(schedule: Schedule) -> list[str]:
    """Makes outputs that are read, or reduce, into mere copies. Their values, named here, can then fuse."""
    values = []
    for stage in [stage for stage in schedule.stages if stage.is_output and not stage.formula.put]:
        readers = schedule.readers(stage.tensor)
        if (readers or stage.formula.combiner) and not _is_better_read(stage):
            also = {"readers": readers} if readers else {}
            values.append(schedule[schedule.cache_write(stage, "global", **also)].name)
    return values


def _is_better_read(stage: Stage) -> bool:
    """A product had better read an operand from memory than compute it again, and a pooling's argmax must."""
    return any(Contraction.of(x.formula) or are_compared_windows(x) for x in final_readers(stage))


def is_loose(stage: Stage, formula: Formula) -> bool:
    """An elementwise output that nothing waits for."""
    schedule = stage.schedule
    is_last = stage.is_output and not schedule.readers(stage.tensor)
    return is_last and formula.is_pure and not formula.combiner and stage.tensor.size > 1


def neighbours(loose: Sequence[Stage], formulas: Mapping[Stage, Formula]) -> dict[Stage, list[Stage]]:
    """For each, a few later ones of `loose` that rest on one of its tensors. A launch takes no more."""
    resting: dict[object, list[int]] = defaultdict(list)
    found = {}
    for position, stage in reversed(list(enumerate(loose))):
        sources = {source for source, _ in _footprint(stage, {}, formulas)}
        near = sorted({other for source in sources for other in resting[source][-_MOST_COMPANIONS:]})
        found[stage] = [loose[other] for other in near[:_MOST_COMPANIONS]]
        for source in sources:
            resting[source].append(position)
    return found


def find_companions(
    root: Stage, others: Iterable[Stage], formulas: Mapping[Stage, Formula]
) -> Iterator[Member]:
    """Those that read something as the root does, with their formulas in its axes."""
    theirs = own_axes(formulas[root])
    shared = _footprint(root, theirs, formulas)
    for stage in others:
        own = own_axes(formula := formulas[stage])
        reading = frozenset().union(*(load.vars for load in formula.loads))  # a rank, say, is in no subscript
        for axes in itertools.combinations(theirs, len(own)):
            to_root = dict(zip(own, axes, strict=True))
            if all(axis.extent == other.extent for axis, other in to_root.items()) and any(
                {to_root[x] for x in reading} <= set(at)
                for _, at in shared & _footprint(stage, to_root, formulas)
            ):
                yield Member(stage.name, replace(formula.at(to_root), axes=axes), to_root)
                break


def _footprint(stage: Stage, to_root: Mapping[Var, Var], formulas: Mapping[Stage, Formula]) -> Footprint:
    """Each tensor that the stage rests on, with the root's axes that subscript it."""
    found: Footprint = set()
    waiting = [(stage, to_root)]
    while waiting and len(found) < _FARTHEST:
        reader, theirs = waiting.pop(0)
        for load in formulas[reader].loads:
            read = (
                load.source,
                tuple(theirs.get(at.atom) if isinstance(at.atom, Var) else None for at in load.indices),
            )
            producer = stage.schedule.producer(load.source)
            if (
                read not in found
                and producer
                and not producer.formula.put
                and (pairs := axis_map(load, formulas[producer].axes))
            ):
                waiting.append(
                    (producer, {own: theirs[axis] for own, axis in pairs.items() if axis in theirs})
                )
            found.add(read)
    return found
