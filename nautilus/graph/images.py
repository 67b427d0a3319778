"""Turns an image whose few channels come last, as a colour picture's do, so that its rows are copied whole.

X_padded[c, y, x] = X[y, x, c]
Y[y, x, f] += X_padded[c, y + r, x + s] * W[f, r, s, c]
"""

from __future__ import annotations

from dataclasses import replace

from nautilus.graph.patterns.convolutions import Convolution
from nautilus.graph.stages import computed
from nautilus.ir import dtypes, expr
from nautilus.ir.access import slides
from nautilus.ir.expr import Load
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Input
from nautilus.schedule import Schedule

_LEAST_WORK = 2**24  # terms; fewer are done sooner than a further launch is


def turn_images(schedule: Schedule) -> None:
    for stage in computed(schedule):
        formula, summed = stage.formula, stage.formula.reduce_axes
        if formula.combiner != "add" or int(stage.tensor.size * formula.terms) < _LEAST_WORK:
            continue
        for read in (x for x in formula.loads if x.dtype in dtypes.HALVES and slides(x, summed)):
            source, rank = schedule.tensor(read.source), len(read.indices)
            lanes, channel = CHUNK_BYTES // dtypes.size_of(read.dtype), read.indices[-1].atom
            first = next(n for n, at in enumerate(read.indices) if not at.vars.isdisjoint(summed))
            if channel not in summed or not channel or channel.hi + 1 >= lanes:
                continue
            order = [*range(first), rank - 1, *range(first, rank - 1)]
            turned = Input(source.name, tuple(source.shape[x] for x in order), source.dtype)
            reads: dict[Expr, Expr] = {read: Load(turned, tuple(read.indices[x] for x in order))}
            if Convolution.of(replace(formula, term=expr.replace_nodes(formula.term, reads))):
                schedule.pad(
                    source, [lanes if x == rank - 2 else 1 for x in range(rank)], [stage], order=order
                )
                break
