"""Sorts the reductions over a product into passes, each of which can compute the product for itself.

The scores of attention's gradient have six readers, which make three passes:

    along j:  top, total, O        along j, once those are finished:  dQ        along i:  dK, dV

A later pass subtracts `top` from its own scores, so all passes must get the same bits for them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from nautilus.graph.patterns.chain_finder import Formulas, chain_or_none, waits_for_itself
from nautilus.graph.patterns.chains import WIDEST, Chain
from nautilus.graph.patterns.pieces import chain_in_pieces
from nautilus.graph.patterns.relations import readers_of, sources_of
from nautilus.schedule import Stage
from nautilus.schedule.formula import Formula
from nautilus.schedule.safety import Safety, may_recompute
from nautilus.schedule.uses import in_place_order

_MOST_READERS = 12


class Unit(Enum):
    FMA = auto()
    TENSOR_CORES = auto()


@dataclass(frozen=True)
class Passes:
    scores: Stage
    readers: list[list[Stage]]
    unit: Unit | None  # on which all must compute the product, if its roundings could meet


def passes_over(scores: Stage, formulas: Formulas, may_cut: bool) -> Passes | None:
    """None unless there are several, and the product then need not be stored for any of them."""
    readers = readers_of(scores, formulas)
    found = _walks(scores, readers, formulas) if len(readers) > 1 else []
    passes, chains = [sums for sums, _ in found], [chain for _, chain in found]
    if len(passes) < 2 or not any(chain.columns for chain in chains):
        return None
    if all(chain.columns for chain in chains) and may_recompute(scores):
        return Passes(scores, passes, None)
    unit = _common_unit(scores, chains, may_cut)
    return Passes(scores, passes, unit) if unit else None


def has_running_maximum(scores: Stage, formulas: Formulas) -> bool:
    """Whether passes with a running maximum would take it, but for its sums over several axes."""
    readers = [x for x in readers_of(scores, formulas) if len(formulas[x].reduce_axes) < 2]
    return any(chain.repairs for _, chain in _walks(scores, readers, formulas))


def _walks(scores: Stage, readers: Sequence[Stage], formulas: Formulas) -> list[tuple[list[Stage], Chain]]:
    """Each with the readers that it serves. Empty unless all are served."""
    if len(readers) > _MOST_READERS or not all(formulas[x].combiner for x in readers):
        return []
    alike: dict[object, list[Stage]] = defaultdict(list)
    for reader in in_place_order(readers):
        own = formulas[reader]
        read = next(load for load in own.loads if load.source is scores.tensor)
        alike[tuple(at.vars.isdisjoint(own.reduce_axes) for at in read.indices)].append(reader)
    walks = []
    for left in alike.values():
        while left:
            tried = ((left[:n], _walk(left[:n], scores, formulas)) for n in range(len(left), 0, -1))
            if not (found := next(((sums, chain) for sums, chain in tried if chain), None)):
                return []
            walks.append(found)
            left = left[len(found[0]) :]
    return walks


def _common_unit(scores: Stage, chains: Sequence[Chain], may_cut: bool) -> Unit | None:
    """On which every pass adds the same terms in the same way."""
    if scores.formula.terms > WIDEST or not all(chain.walks_in_rows for chain in chains):
        return None
    safety = Safety(scores.schedule)
    types = [next(iter(chain.verdicts(safety).values())).dtype for chain in chains]
    with_pieces = {
        own or (_uncut_type(chain, scores, safety) if may_cut else None)
        for own, chain in zip(types, chains, strict=True)
    }
    if len(with_pieces) == 1 and None not in with_pieces:
        return Unit.TENSOR_CORES
    return None if any(types) else Unit.FMA


def _uncut_type(chain: Chain, scores: Stage, safety: Safety) -> str | None:
    """Of the scores, if only the sums need pieces. In pieces, Q @ K and K @ Q would round differently."""
    own = chain_in_pieces(chain, safety).get(scores.name)
    return own.dtype if own and own.multiplications == 1 else None


def _walk(sums: Sequence[Stage], scores: Stage, formulas: Formulas) -> Chain | None:
    """The chain that they would be, if the products that they read had no other readers."""
    sources = (source for own in sums for source in sources_of(own, formulas))
    products = (x for x in sources if formulas[x].combiner and x.tensor.size == scores.tensor.size)
    others = {reader for product in products for reader in readers_of(product, formulas)}.difference(sums)
    chain = chain_or_none(sums[-1], alone := _Without(formulas, others))
    if not chain or chain.by_tiles or waits_for_itself(sums[-1], chain, alone):
        return None
    is_whole = {x.name for x in chain.reductions}.issuperset(x.name for x in sums)
    return chain if is_whole and any(x.name == scores.name for x in chain.scores) else None


class _Without(Mapping[Stage, Formula]):
    """A view, since a copy for each product would make long programs slow."""

    def __init__(self, formulas: Formulas, hidden: Collection[Stage]) -> None:
        self._formulas, self._hidden = formulas, hidden

    def __getitem__(self, stage: Stage) -> Formula:
        if stage in self._hidden:
            raise KeyError(stage)
        return self._formulas[stage]

    def __iter__(self) -> Iterator[Stage]:
        return (stage for stage in self._formulas if stage not in self._hidden)

    def __len__(self) -> int:
        return len(self._formulas) - len(self._hidden)
