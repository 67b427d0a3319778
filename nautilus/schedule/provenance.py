"""Which stages do the arithmetic of the inlined ones, which have no statement of their own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from nautilus.ir import expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule.record import ScheduleRecord, StageRecord
from nautilus.schedule.uses import in_place_order

S = TypeVar("S", bound=StageRecord)


def inlined_into(schedule: ScheduleRecord[S]) -> dict[S, list[S]]:
    """For each stage that is computed, the inlined stages that are written into it.

    Mostly it reads them. But a primitive such as cache_operands writes a formula out and cuts it up. An
    inlined stage is then in each part that reads all it needs, or, if it was itself cut, in the last part.
    """
    inlined: dict[object, S] = {stage.tensor: stage for stage in schedule.stages if stage.inlined}
    if not inlined:
        return {}
    originals: dict[object, object] = {}  # of the copies
    parts: dict[Tensor, list[S]] = defaultdict(list)
    for stage in schedule.stages:
        if source := stage.written_out.copied:
            originals[stage.tensor] = originals.get(source, source)
        if not stage.inlined:
            parts[stage.stem].append(stage)

    def needs(stage: S) -> set[object]:
        return {originals.get(load.source, load.source) for load in stage.written_out.loads}

    read: dict[S, set[S]] = {}  # the inlined stages that each reads now, at any depth
    named: dict[Tensor, set[S]] = {}  # and those that each formula of the program reads
    for stage in schedule.stages:
        again = expr.loads(stage.formula.as_written) if stage.formula.as_written else ()
        now = _among(inlined, (load.source for load in (*stage.formula.loads, *again)))
        read[stage] = now.union(*(read[each] for each in now))
        first = _among(inlined, stage.stem.operands)
        named[stage.stem] = first.union(*(read.get(each, ()) for each in first))
    for stem, own in parts.items():
        computing = [stage for stage in own if stage.tensor not in originals]
        for written_out in named[stem].difference(*(read[stage] for stage in own)):
            hosts = [stage for stage in computing if needs(written_out) <= needs(stage)]
            for host in hosts or (computing or own)[-1:]:
                read[host].add(written_out)
    return {stage: in_place_order(read[stage]) for own in parts.values() for stage in own}


def _among(stages: dict[object, S], sources: Iterable[object]) -> set[S]:
    return {stages[source] for source in sources if source in stages}
