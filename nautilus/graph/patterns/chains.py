"""Reductions that can share one pass over an axis, though each needs the one before.

    S[i, j] += Q[i, k] * K[j, k]                   scores: a value for each place on the axis, never stored
    top[i] = max(S[i, j] for j)                    rolled: other reductions over that axis
    total[i] += exp(S[i, j] - top[i])
    O[i, d] += exp(S[i, j] - top[i]) * V[j, d]     the host; d is its column
    lse[i] = top[i] + log(total[i])                stored: a further result

Two products in a row have only scores, and a log-sum-exp has only a maximum. There may be several scores,
and a second sum with columns may roll.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.operand_types import Verdict, operand_type
from nautilus.graph.patterns.structure import Contraction
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Var, index
from nautilus.ir.ragged import Stretch
from nautilus.schedule.operands import is_length
from nautilus.schedule.repairs import Repair, needed_conditions
from nautilus.schedule.safety import Safety

WIDEST = 256  # elements of a row that fit in registers beside the scores
WIDEST_SLICED = 4 * WIDEST  # blocks share out a wider row, and each computes the scores again
SLICED_LENGTH = 8  # times as long as wide: from here on that beats storing them, even with no softmax
LONGEST_KEPT_ROW = 32_768  # a shorter row is read once and kept, which needs no repair


@dataclass(frozen=True)
class Chain:
    """Each member's axes are given as the host's, the reduced ones too."""

    host: Member
    scores: tuple[Member, ...]
    rolled: tuple[Member, ...]
    stored: tuple[Member, ...]
    waits: Mapping[str, str]  # for a reduction that reads an extreme, that extreme
    repairs: Mapping[str, Repair]  # of those that are sums. The others search for its place, as argmax does
    columns: tuple[Var, ...]  # the host's axes that the scores lack
    may_split: bool
    by_tiles: bool = False  # each block reduces one tile of the scores, and does not walk along the axis

    @property
    def axis(self) -> Var:
        return self.host.formula.reduce_axes[0]

    @property
    def kept(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.host.formula.axes if axis not in self.columns)

    @property
    def products(self) -> list[Member]:
        return [member for member in self.scores if member.formula.combiner]

    @property
    def reductions(self) -> tuple[Member, ...]:
        return (*self.rolled, self.host)

    @property
    def members(self) -> tuple[Member, ...]:
        return (*self.scores, *self.rolled, *self.stored, self.host)

    @property
    def sums(self) -> list[Member]:
        """Those that have the columns."""
        return [x for x in self.reductions if not set(self.columns).isdisjoint(x.to_root.values())]

    @property
    def walks_in_rows(self) -> bool:
        """Whether a block takes a tile of the scores' rows through the whole axis."""
        return not self.by_tiles and bool(self.scores and self.row(self.scores[0]))

    @cached_property
    def has_length_from_data(self) -> bool:
        """Whether all that its conditions say of the axis is where it ends, and data decides that."""
        ends = []
        for formula in (member.formula for member in self.reductions):
            axis, ranges = formula.reduce_axes[0], expr.conjuncts(formula.where)
            needs = (x for x in needed_conditions(formula) if axis in x.vars)
            ends += [(x, axis) for x in needs if x in ranges or Stretch.of(axis, x) or not expr.loads(x)]
        from_data = any(expr.loads(need) for need, _ in ends)
        return from_data and not self.axis.is_dynamic and all(is_length(*end) for end in ends)

    @property
    def vectors(self) -> list[Load]:
        """Floats that the weights read along the axis alone, in one way, such as a bias for each key."""
        row = self.row(self.products[0])
        reads: dict[object, set[Load]] = defaultdict(set)
        for member in self.members:
            for read in member.formula.loads:
                reads[read.source].add(
                    Load(read.source, tuple(at.substitute(member.to_root) for at in read.indices))
                )
        batch = set(self.kept) - {row}
        return [
            read
            for read, *others in reads.values()
            if not others and read.dtype in dtypes.FLOATS and read.indices[-1:] == (index(self.axis),)
            if all(at.vars <= batch and not at.children for at in read.indices[:-1])
        ]

    def row(self, scores: Member) -> Var | None:
        """The longest axis along which the scores share the operands that go with the chain's axis."""
        found, (along,) = Contraction.of(scores.formula), scores.own([self.axis])
        if not found or along not in found.rows + found.columns:
            return None
        return scores.to_root[
            max(found.columns if along in found.rows else found.rows, key=lambda x: x.extent)
        ]

    def contraction(self, member: Member) -> Contraction:
        """Of scores or a sum, for a block that takes a tile of rows along the axis."""
        rows = member.own([self.row(self.products[0])])
        return Contraction.between(member.formula, rows, member.own(self.columns) or member.own([self.axis]))

    def tile(self, scores: Member) -> Contraction | None:
        """For `by_tiles`: a side that is reduced over keeps only the axes that are."""
        found, summed = Contraction.of(scores.formula), scores.own(self.host.formula.reduce_axes)
        if not found or set(summed) <= set(found.batch):
            return None
        rows, columns = (
            tuple(x for x in side if x in summed) or side for side in (found.rows, found.columns)
        )
        return Contraction.between(scores.formula, rows, columns)

    def verdicts(self, safety: Safety) -> dict[str, Verdict]:
        """Tensor cores take all the products in one type, or none. Then there is one verdict, on why not."""
        sums = {x.name: operand_type(x, self.contraction(x), safety, on_chip=True) for x in self.sums}
        found = {x.name: operand_type(x, self.contraction(x), safety) for x in self.products} | sums
        refusal = next((verdict for verdict in found.values() if not verdict.dtype), None)
        if not refusal and len(types := sorted({str(verdict.dtype) for verdict in found.values()})) > 1:
            refusal = Verdict(
                None, f"one product is of {types[0]} and another of {types[1]}", "Use one type."
            )
        return {self.host.name: refusal} if refusal else found


@dataclass(frozen=True)
class Ending:
    """A way for a stage to be the root of a chain's launch."""

    chain: Chain
    inside: tuple[Member, ...]  # the chain's members but the root; the host has its axes as the root's

    @property
    def names(self) -> set[str]:
        return {member.name for member in self.chain.members}
