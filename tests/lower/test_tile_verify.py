"""Each check of Tile IR objects to a kernel that is damaged in its own way."""

from dataclasses import replace

import pytest

from nautilus.ir import expr, tile, tile_verify
from nautilus.ir.expr import Load
from nautilus.ir.index import Var, index
from nautilus.ir.tile import Allocate, Assign, Pipeline
from tests.kernels import PRODUCT, TILED_PRODUCT, lowered


def first(kernel, kind):
    return next(step for step in tile.steps(kernel.body) if isinstance(step, kind))


def without(kernel, kind):
    return replace(kernel, body=tuple(step for step in kernel.body if step is not first(kernel, kind)))


def with_changed(kernel, step, **changes):
    return replace(kernel, body=tuple(replace(x, **changes) if x is step else x for x in kernel.body))


def with_last(kernel, **changes):
    return with_changed(kernel, kernel.body[-1], **changes)


DAMAGES = [
    ("accesses_are_whole", lambda k: with_last(k, target=Load(k.output, (index(0),)))),
    ("statements_are_typed", lambda k: with_last(k, value=expr.const(0, "float16"))),
    ("names_are_in_scope", lambda k: with_last(k, mask=expr.less(Var("stray", 4), 2))),
    ("names_are_in_scope", lambda k: without(k, Allocate)),
    ("writes_precede_reads", lambda k: without(k, Assign)),
    ("results_gather_in_registers", lambda k: with_last(k, combiner="add")),
    ("layouts_fit_the_block", lambda k: replace(k, block=(2, 2, 1))),
    ("pipelines_only_fetch", lambda k: with_changed(k, first(k, Pipeline), stages=3)),
]


@pytest.mark.parametrize(("check", "damage"), DAMAGES, ids=[check for check, _ in DAMAGES])
def test_damage_is_found(check, damage):
    (kernel,) = lowered(PRODUCT, TILED_PRODUCT + "s[C_local].pipeline(k_outer)").tiles
    with pytest.raises(tile_verify.InvalidTileIR, match=f"{check} fails in kernel C"):
        tile_verify.verify([damage(kernel)])
