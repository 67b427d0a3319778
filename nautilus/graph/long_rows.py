"""Cuts a row that is too long for a block's registers into parts that fit, so that it is read only once.

    mean[i] += X[i, j] / N                      total[i, p] += X[i, p * 4096 + j]
    spread[i] += (X[i, j] - mean[i]) ** 2       own[i, p] += (X[i, p * 4096 + j] - total[i, p] / 4096) ** 2

Short sums over `p` then merge the parts. A maximum and the search for its place are cut likewise.
"""

from __future__ import annotations

import itertools

from nautilus.graph.patterns.chains import LONGEST_KEPT_ROW
from nautilus.graph.patterns.relations import is_across
from nautilus.graph.patterns.structure import Contraction, largest_read, size
from nautilus.graph.stages import computed, fuse_axes, operands_of
from nautilus.ir import expr
from nautilus.ir.access import Access, contiguous_axis
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.deviations import Deviation
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import has_computed_subscript
from nautilus.schedule.repairs import is_search

_ALONG, _ACROSS = 4096, 128  # terms of a part, where memory runs along the row and across it
_SIDE_BY_SIDE = 64  # rows that a block takes where memory runs across them
_LEAST_WORK = 2**20  # terms; fewer are read again from a cache


def cut_long_rows(schedule: Schedule) -> bool:
    """Says whether it found any."""
    steps = len(schedule.trace)
    for stage in computed(schedule):
        formula = stage.written_out
        if not (span := _span(formula)):
            continue
        extents = [axis.extent for axis in formula.reduce_axes]
        needed = [
            source
            for source in _awaited(stage)
            if [x.extent for x in source.formula.reduce_axes] == extents and _span(source.written_out) == span
        ]
        if len(needed) != 1 or needed[0].formula.where is not expr.TRUE:
            continue
        if needed[0].formula.combiner == "add" and Deviation.of(formula) and formula.where is expr.TRUE:
            _in_parts(needed[0], span)
            schedule.recentre(_in_parts(stage, span))
        elif len(extents) == 1 and _searches(stage, needed[0]):
            schedule.rfactor_dependent(needed[0], span)
    return len(schedule.trace) > steps


def _awaited(stage: Stage) -> list[Stage]:
    """The reductions that it reads, also through a stored stage of their size, such as a sum's mean."""
    sources = stage.schedule.uses.sources
    read = sources(stage.written_out)
    between = (x for x in read if not x.formula.combiner and x.tensor.size == stage.tensor.size)
    read += [source for x in between for source in sources(x.written_out)]
    return [source for source in dict.fromkeys(read) if source.formula.combiner]


def _span(formula: Formula) -> int | None:
    """The terms of a part, if the rows are long."""
    terms, read = int(size(formula.reduce_axes)), largest_read(formula.term, formula.where)
    if not (formula.combiner and read) or terms * int(size(formula.axes)) < _LEAST_WORK:
        return None
    if Contraction.of(formula) or has_computed_subscript(formula.term):
        return None
    if (across := contiguous_axis(read)) and across in formula.axes:
        together = min(int(across.extent), _SIDE_BY_SIDE)
        return _ACROSS * (_SIDE_BY_SIDE // together) if terms * together > LONGEST_KEPT_ROW else None
    return _ALONG if terms > LONGEST_KEPT_ROW else None


def _searches(stage: Stage, extreme: Stage) -> bool:
    """Not through a product, whose own tiles are the better parts."""
    readers = extreme.schedule.computed_readers(extreme)
    is_only = stage in readers and all(reader is stage or not own.combiner for reader, own in readers.items())
    is_plain = not any(extreme.schedule.producer(load.source) for load in extreme.written_out.loads)
    return is_only and is_plain and is_search(stage.written_out, extreme.tensor, extreme.written_out)


def _in_parts(stage: Stage, span: int) -> Stage:
    """A part is one run of memory, or several whole ones. Gives the stage of the partial results."""
    formula = stage.written_out
    row = Access.of(max(operands_of(formula), key=lambda load: size(load.vars)))
    pairs = itertools.pairwise(formula.reduce_axes[::-1])
    joined = sum(1 for _ in itertools.takewhile(lambda pair: row.runs_on(pair[1], pair[0]), pairs))
    if joined:
        fuse_axes(stage, [formula.reduce_axes[-joined - 1 :]])
    *outer, loop = stage.reduce_axis
    while outer and loop.axis and 2 * int(loop.axis.extent) <= span:
        span //= max(int(loop.axis.extent), 1)
        *outer, loop = outer
    if not (outer and loop.axis and int(loop.axis.extent) <= 2 * span):
        outer.append(stage.split(loop, factor=span, names=[f"{loop}_part", f"{loop}_rest"])[0])
    part = stage.fuse(*outer, name="part") if len(outer) > 1 else outer[0]
    return stage.schedule[stage.schedule.rfactor(stage, part, factor_axis=0 if is_across(formula) else -1)]
