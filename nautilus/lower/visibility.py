"""Range analysis of masks: which iterations of a loop are wholly masked, and which not at all."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from dataclasses import replace

from nautilus.ir import expr
from nautilus.ir.expr import FALSE, TRUE, all_of, at_most, op
from nautilus.ir.index import Computed, Index, Var, index, unfuse
from nautilus.ir.node import Expr
from nautilus.ir.tile import Assign, Tile

_LEAST_WORTH_A_BRANCH = 16  # elements a thread


def over_tile(condition: Expr, outer: Collection[Var], best: bool) -> Index | None:
    """An inequality's slack at its best, or worst, place in the tile that the `outer` variables pick."""
    slack = expr.slack(condition)
    if slack is None or slack.children:
        return None
    slack = unfuse(slack)
    still = slack.part(lambda atom: all(var in outer for var in atom.vars))
    return still + ((slack - still).hi if best else (slack - still).lo)


def visible_range(var: Var, slacks: Iterable[Index]) -> tuple[Index | None, Index | None]:
    """The start and stop of the iterations at which every slack can be 0 or more; None for the loop's own."""
    starts: list[Expr] = [index(0)]
    stops: list[Expr] = [index(var.extent)]
    for slack in slacks:
        weight = dict(slack.terms).get(var, 0)
        if weight and var not in (rest := slack - var * weight).vars:
            if weight > 0:
                starts.append(-(rest // weight))
            else:
                stops.append(rest // -weight + 1)
    start, stop = (_extreme(name, bounds) for name, bounds in (("max", starts), ("min", stops)))
    return (None if start is starts[0] else start), (None if stop is stops[0] else stop)


def _extreme(name: str, bounds: list[Expr]) -> Index:
    value = functools.reduce(functools.partial(op, name), bounds)
    if isinstance(value, Index):
        return value
    pick = max if name == "max" else min
    ranges = [expr.as_index(bound) for bound in bounds]
    return index(Computed(value, pick(x.lo for x in ranges), pick(x.hi for x in ranges)))


def without_masks(assign: Assign) -> tuple[Expr, Assign] | None:
    """The condition under which a large statement on registers has every mask true, and its form then."""
    tile = assign.target.source
    if not (isinstance(tile, Tile) and tile.scope == "local") or assign.layout.slots < _LEAST_WORTH_A_BRANCH:
        return None
    axes = assign.layout.places.keys()
    worst: dict[Expr, Index] = {}
    for node in expr.walk(assign.value, assign.mask):
        outer = node.vars - axes
        if outer and outer != node.vars and (slack := over_tile(node, outer, best=False)) is not None:
            worst[node] = slack
    whole = all_of(at_most(0, slack) for slack in worst.values())
    if whole in (TRUE, FALSE):
        return None
    value, mask = (
        expr.replace_nodes(part, dict.fromkeys(worst, TRUE)) for part in (assign.value, assign.mask)
    )
    return whole, replace(assign, value=value, mask=mask)
