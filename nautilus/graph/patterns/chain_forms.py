"""The first guess at the form of a legal chain. `ranking` may still store its scores, by cost."""

from __future__ import annotations

from dataclasses import replace

from nautilus.graph.patterns.chains import (
    LONGEST_KEPT_ROW,
    SLICED_LENGTH,
    WIDEST,
    WIDEST_SLICED,
    Chain,
)
from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.structure import SHORTEST_PART, Contraction, mapped, size
from nautilus.ir import dtypes
from nautilus.schedule import Stage
from nautilus.schedule.safety import Safety

_LONG_AXIS = 64  # an extreme over fewer scores would leave most of a tile idle
_TILE = 16  # rows, columns and terms of one step of a tensor core
_ENOUGH_ROWS, _LITTLE_WORK, _MANY_SCORES = 2048, 2**22, 2**20


def best_form(chain: Chain, host: Stage) -> Chain | None:
    """A block walks along the axis, or takes one tile of it, or else the chain is not worth having."""
    formula, products = chain.host.formula, chain.products
    if (chain.scores and not products) or not all(
        Safety(host.schedule).may_reorder(x.formula) for x in products
    ):
        return None
    walks = bool(formula.axes) and len(formula.reduce_axes) == 1 and len(chain.scores) == len(products)
    walks = walks and chain.waits.keys() == chain.repairs.keys() and len(set(map(chain.row, products))) < 2
    walks = walks and not any(axis.is_dynamic for x in products for axis in x.formula.reduce_axes)
    if walks and len(chain.sums) > 1:  # only the tensor cores can take a sum that rolls
        walks = bool(chain.row(products[0])) and len(chain.verdicts(Safety(host.schedule))) > 1
    is_deep = any(member.formula.terms > 2 * WIDEST for member in products)
    by_tiles = all(host.schedule[x.name].place < host.place for x in chain.rolled) and _tiles_pay(chain)
    if walks and _walking_pays(chain) and not (is_deep and by_tiles):
        return chain
    return replace(chain, by_tiles=True) if by_tiles else None


def _walking_pays(chain: Chain) -> bool:
    """Whether one pass is likely to beat several."""
    scores, length, width = chain.products, chain.axis.extent, size(chain.columns)
    is_cheap = (
        bool(scores) and len(chain.rolled) <= len(chain.sums[1:]) and all(map(_is_cheap_product, scores))
    )
    if any(
        (own := Contraction.of(x.formula)) and not chain.row(x) and min(own.shape) >= _TILE for x in scores
    ):
        return False  # the axis is the product's batch, and a walk along it would give up the product's tiles
    if chain.host.formula.combiner != "add" and (chain.columns or not is_cheap or length < _LONG_AXIS):
        return False
    if not (scores or chain.columns or length > LONGEST_KEPT_ROW):
        return False
    may_slice = scores and len(chain.sums) == 1 and (chain.repairs or length >= SLICED_LENGTH * width)
    if width * len(chain.sums) > (WIDEST_SLICED if may_slice else WIDEST):
        return False
    work = size(chain.kept) * length * (width + sum(member.formula.terms for member in scores))
    parts = max(length // SHORTEST_PART, 1) if is_cheap else 1
    fills_the_gpu = bool(chain.repairs) or size(chain.kept) * parts >= _ENOUGH_ROWS  # repairs let it be split
    return fills_the_gpu or work <= _LITTLE_WORK


def _is_cheap_product(scores: Member) -> bool:
    """Whether storing a score would cost more than computing it. A deeper product is faster by itself."""
    narrow = any(load.dtype in dtypes.HALVES for load in scores.formula.loads)
    return bool(Contraction.of(scores.formula)) and scores.formula.terms <= (
        WIDEST if narrow else WIDEST // 4
    )


def _tiles_pay(chain: Chain) -> bool:
    """Few deep scores are better split along their own sum, and a short row is better kept whole."""
    tiles = [(member, tile) for member in chain.products if (tile := chain.tile(member))]
    sides = {(mapped(tile.rows, x.to_root), mapped(tile.columns, x.to_root)) for x, tile in tiles}
    if chain.columns or not chain.may_split or len(tiles) < len(chain.products) or len(sides) != 1:
        return False
    (scores, tile), terms = tiles[0], chain.host.formula.terms
    enough = size(scores.formula.axes) >= _MANY_SCORES or scores.formula.terms <= 2 * WIDEST
    return enough and min(tile.shape) >= 16 and terms >= (WIDEST + 1 if chain.waits else _LONG_AXIS // 2)
