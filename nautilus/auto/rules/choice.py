"""Gives a group its rule, by its structure."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nautilus.auto.group import Group
from nautilus.auto.rules.convolutions import convolution_rule
from nautilus.auto.rules.either import EitherRule
from nautilus.auto.rules.filters import FilterRule
from nautilus.auto.rules.maps import SHORT_REDUCTION, MapRule
from nautilus.auto.rules.packed_vectors import LONGEST_VECTORS, PackedVectorRule
from nautilus.auto.rules.pairs import Pairs, PairsRule
from nautilus.auto.rules.pieces import PiecesRule
from nautilus.auto.rules.quantized import QuantizedRule
from nautilus.auto.rules.register_tiles import RegisterTileRule
from nautilus.auto.rules.rolling import StreamRule
from nautilus.auto.rules.rolling_pieces import PiecesChainRule
from nautilus.auto.rules.rolling_products import MatrixChainRule
from nautilus.auto.rules.rolling_registers import RegisterChainRule
from nautilus.auto.rules.rows import RowRule
from nautilus.auto.rules.rule import Rule
from nautilus.auto.rules.scans import ScanRule
from nautilus.auto.rules.tensor_cores import TensorCoreRule
from nautilus.auto.rules.transposes import Crossing, TransposeRule
from nautilus.auto.rules.unpacking import UnpackingRule
from nautilus.auto.tactics.multiply import instructions_for
from nautilus.auto.tactics.split import Finisher
from nautilus.graph.patterns.chains import Chain
from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.passes import Unit
from nautilus.graph.patterns.pieces import chain_in_pieces, in_pieces
from nautilus.graph.patterns.products import Product
from nautilus.graph.patterns.quantized import (
    QuantizedProduct,
    for_tensor_cores,
    packed_side,
    packed_times_vector,
)
from nautilus.graph.patterns.structure import (
    SHORTEST_PART,
    Contraction,
    Slide,
    is_slow,
    largest_read,
    mapped,
    size,
)
from nautilus.ir import expr
from nautilus.ir.access import contiguous_axis

_ENOUGH_THREADS = 16_384  # to keep a GPU busy without sharing reductions out
_TINY_PRODUCT, _SMALL_WINDOW = 1024, 25  # terms


def rule_for(group: Group, chain: Chain | None, finish: Finisher) -> Rule:
    has_cores = bool(instructions_for(group.target, group.options))
    may_cut = has_cores and group.options.allows("pieces") and group.unit is not Unit.FMA
    if any(member.formula.carried for member in group.members):
        return ScanRule(group, finish)
    if not chain and (convolving := convolution_rule(group, finish)):
        return convolving
    if chain and not chain.by_tiles:
        if not chain.walks_in_rows:
            return StreamRule(group, chain, finish)
        verdicts = chain.verdicts(group.safety)
        if has_cores and all(verdict.dtype for verdict in verdicts.values()):
            return MatrixChainRule(group, chain, finish, verdicts)
        if not (may_cut and (named := chain_in_pieces(chain, group.safety))):
            return RegisterChainRule(group, chain, finish, {})
        by_pieces = PiecesChainRule(group, chain, finish, named)
        if group.unit is Unit.TENSOR_CORES:
            return by_pieces
        return EitherRule(RegisterChainRule(group, chain, finish, {}), by_pieces)
    if not group.reductions:
        crossing = None if group.root.formula.put else Crossing.of(group.root.formula)
        return TransposeRule(group, crossing) if crossing else MapRule(group)
    first, elements = group.reductions[0].formula, size(group.root.formula.axes)
    members = chain.products if chain else group.reductions
    if found := [(x, own) for x in members if (own := chain.tile(x) if chain else Contraction.of(x.formula))]:
        if not chain and _is_tiny(found[0][1]):
            return MapRule(group)
        if has_cores and (typed := for_tensor_cores(found, group.safety, group.target, group.options.tf32)):
            return _tensor_core_rule(typed)(group, typed, chain, finish)
        ordinary = RegisterTileRule(group, [Product(x, own) for x, own in found], chain, finish)
        if may_cut and (cut := in_pieces(found, group.safety)):
            return EitherRule(ordinary, PiecesRule(group, cut, chain, finish))
        return ordinary
    if has_cores and not chain and (typed := _with_vectors(group)):
        return PackedVectorRule(group, typed, None, finish)
    if (slide := Slide.of(first)) and _suits_a_filter(group):
        return FilterRule(group, slide)
    if all(_suits_one_thread(member, elements) for member in group.reductions):
        return MapRule(group)
    return PairsRule(group, pairs) if (pairs := Pairs.of(group)) else RowRule(group)


def _with_vectors(group: Group) -> list[Product]:
    """All its sums, if each multiplies packed weights by a vector for one element of the root."""
    found = [(x, own) for x in group.reductions if (own := packed_times_vector(x.formula))]
    elements, columns = size(group.root.formula.axes), {mapped(own.columns, x.to_root) for x, own in found}
    are_alike = len(columns) == 1 and all(size(x.formula.axes) == elements for x, _ in found)
    fit = sum(own.shape[2] for _, own in found) <= LONGEST_VECTORS
    if group.companions or len(found) < len(group.reductions) or not (are_alike and fit):
        return []
    typed = for_tensor_cores(found, group.safety, group.target, tf32=False)
    return (
        typed
        if typed and packed_side(typed[0]) is typed[0].columns and _tensor_core_rule(typed) is UnpackingRule
        else []
    )


def _tensor_core_rule(products: Sequence[Product]) -> type[TensorCoreRule]:
    packed = [packed_side(product) for product in products]
    sources = [read.source for x in packed if x and x.factor for read in expr.loads(x.factor)]
    if len({side and side.role for side in packed}) == 1 and packed[0] and len(set(sources)) == len(sources):
        return UnpackingRule
    return QuantizedRule if isinstance(products[0], QuantizedProduct) else TensorCoreRule


def _is_tiny(contraction: Contraction) -> bool:
    """Whether it is one of many, each of which would give a block too little to do."""
    rows, columns, depth = contraction.shape
    many = size(contraction.batch) * rows * columns >= _ENOUGH_THREADS
    return many and rows * columns * depth <= _TINY_PRODUCT and depth <= SHORT_REDUCTION


def _suits_a_filter(group: Group) -> bool:
    """One long reduction for each element, and enough elements, if need be by splitting it."""
    formula, elements = group.reductions[0].formula, size(group.root.formula.axes)
    alone = len(group.reductions) == 1 and size(formula.axes) == elements
    parts = min(formula.reduce_axes[0].extent // SHORTEST_PART, 64) if group.options.allows("split") else 1
    enough = elements * max(parts, 1) >= _ENOUGH_THREADS
    return alone and enough and group.may_reorder and size(formula.reduce_axes) > _SMALL_WINDOW


def _suits_one_thread(member: Member, elements: int) -> bool:
    formula = member.formula
    terms = formula.usual_terms if formula.usual_share == 1 else math.inf
    along_memory = contiguous_axis(largest_read(formula.term)) in formula.reduce_axes
    few = along_memory or is_slow(formula.term) or elements < _ENOUGH_THREADS
    return size(formula.axes) == elements and terms <= (8 if few else SHORT_REDUCTION)
