"""Says what the auto-scheduler made of an expression, where a user might have expected something else."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nautilus.algebra import Derivation, derive_repair
from nautilus.auto.options import Options
from nautilus.auto.rules.convolutions import ConvolutionRule
from nautilus.auto.rules.either import EitherRule
from nautilus.auto.rules.products import ProductRule
from nautilus.auto.rules.register_tiles import RegisterTileRule
from nautilus.auto.rules.rolling import ChainRule
from nautilus.auto.rules.rolling_products import MatrixChainRule
from nautilus.auto.rules.rolling_registers import RegisterChainRule
from nautilus.auto.rules.tensor_cores import TensorCoreRule
from nautilus.auto.space import Space
from nautilus.auto.tactics.multiply import instructions_for
from nautilus.graph.patterns.chain_finder import obstacle
from nautilus.graph.patterns.chains import LONGEST_KEPT_ROW, WIDEST_SLICED
from nautilus.graph.patterns.operand_types import UNREAD_SIDE, Verdict, has_unread_side, operand_type
from nautilus.graph.patterns.pieces import are_worth_cutting
from nautilus.graph.patterns.products import Product
from nautilus.graph.patterns.quantized import Quantized
from nautilus.graph.patterns.structure import size
from nautilus.ir import dtypes
from nautilus.ir.expr import Load, Op
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import Factors
from nautilus.schedule.safety import Safety
from nautilus.target import Target
from nautilus.target.matrix_units import MMA

_UNCHAINED = (
    f"one pass needs an axis of rows, results of at most {WIDEST_SLICED} elements a row, "
    "and scores that are computed here and needed nowhere else"
)


@dataclass(frozen=True)
class Dependence:
    """A sum that reads the result of another reduction over the same axis."""

    total: Stage
    needed: Stage
    read: Load  # of `needed`, in the term of `total` with its inlined stages written out
    derivation: Derivation
    fused: bool
    verdict: str  # a sentence
    bytes_saved: int  # of scores that are neither written nor read back, and of passes that are not made


def dependences(
    outputs: Tensor | Iterable[Tensor], target: Target, options: Options | None = None
) -> tuple[Schedule, list[Dependence]]:
    """The schedule after inlining and moving factors, and the dependent reductions that are left in it."""
    return _dependences(Space(outputs, target, options))


def _dependences(space: Space) -> tuple[Schedule, list[Dependence]]:
    schedule = space.begin()
    formulas = schedule.expanded()
    rules = space.default_rules
    chains = [rule.chain for rule in rules if isinstance(rule, ChainRule | ProductRule) and rule.chain]
    found = []
    for stage, formula in formulas.items():
        for read in formula.loads if formula.combiner == "add" else ():
            needed = schedule.producer(read.source)
            if not (
                needed
                and _share_an_axis(formula, formulas[needed])
                and read.vars.isdisjoint(formula.reduce_axes)
            ):
                continue
            derivation = derive_repair(formula.term, read, rising=formulas[needed].combiner != "min")
            chain = next((chain for chain in chains if stage.name in chain.repairs), None)
            verdict = (
                f"{stage.name} is summed in one pass with {needed.name}, and repaired when that changes."
            )
            saved = 0
            if chain:
                # Apart, the scores would be written once, and each reduction would read them.
                stream = (chain.scores[0].formula if chain.scores else formulas[needed]).term.dtype
                passes = len(chain.rolled) + (2 if chain.scores else 0)
                saved = int(needed.tensor.size * chain.axis.extent) * dtypes.size_of(stream) * passes
            else:
                verdict = obstacle(stage, formulas) or _why_apart(stage, formula, needed, space.options)
            found.append(Dependence(stage, needed, read, derivation, bool(chain), verdict, saved))
    return schedule, found


def _share_an_axis(one: Formula, other: Formula) -> bool:
    return [axis.extent for axis in one.reduce_axes] == [axis.extent for axis in other.reduce_axes]


def _why_apart(stage: Stage, formula: Formula, needed: Stage, options: Options) -> str:
    reason = _UNCHAINED
    if size(formula.reduce_axes) <= LONGEST_KEPT_ROW and size(formula.axes) == needed.tensor.size:
        reason = "a row is short enough to be read once and kept, or its scores are needed elsewhere"
    if rooted := next((x.name for x in stage.schedule.uses.sources(formula) if x.is_rooted), None):
        why = "as you asked" if rooted in options.store else "since that is estimated to be faster"
        reason = f"{rooted} is stored, {why}"
    if not options.allows_chains:
        reason = "reduction fusion is switched off"
    return f"{stage.name} waits for {needed.name}: {reason}."


def notes(outputs: Tensor | Iterable[Tensor], target: Target, options: Options | None = None) -> list[str]:
    """Sentences on dependent reductions, and on products that do not reach the tensor cores."""
    _, found, others = findings(Space(outputs, target, options))
    return list(dict.fromkeys([*(dependence.verdict for dependence in found), *others]))


def findings(space: Space) -> tuple[Schedule, list[Dependence], list[str]]:
    """What `dependences` gives and the rest of `notes`, for a caller that has the space already."""
    return *_dependences(space), list(dict.fromkeys(_on_tensor_cores(space)))


def _verdict(product: Product, safety: Safety, tf32: bool) -> Verdict:
    exact = next(Quantized.forms_of(product.member.formula, product.contraction, safety.ranges), None)
    return (
        Verdict(exact.types[0]) if exact else operand_type(product.member, product.contraction, safety, tf32)
    )


def _against_pieces(rule: RegisterTileRule) -> dict[str, Verdict]:
    """For the float32 products that pieces would have been tried for, had they been written otherwise."""
    is_large = are_worth_cutting([x.contraction for x in rule.products])
    if not (is_large and rule.options.allows("pieces") and instructions_for(rule.target, rule.options)):
        return {}
    products = (x for x in rule.products if _adds_products(x.member.formula))
    found = {x.name: operand_type(x.member, x.contraction, rule.group.safety, tf32=True) for x in products}
    return {name: verdict for name, verdict in found.items() if not verdict.dtype}


def _adds_products(formula: Formula) -> bool:
    """Whether its term is made of float32 products, unlike that of a distance."""

    def multiplies(term: Expr) -> bool:
        match term:
            case Op("add" | "sub", operands):
                return all(map(multiplies, operands))
        return len(set(Factors.of(term).factors)) > 1

    return formula.combiner == "add" and formula.term.dtype == "float32" and multiplies(formula.term)


def _on_tensor_cores(space: Space) -> Iterator[str]:
    """For each sum of products that runs without them: of narrow values, or large enough to go in pieces."""
    for offered, rule in zip(space.rules, space.default_rules, strict=True):
        group, tf32 = rule.group, space.options.tf32
        if isinstance(rule, RegisterChainRule):
            verdicts = {rule.chain.host.name: [*rule.chain.verdicts(group.safety).values()][-1]}
        elif isinstance(rule, RegisterTileRule):
            verdicts = {x.name: _verdict(x, group.safety, tf32) for x in rule.products}
        elif isinstance(rule, TensorCoreRule | MatrixChainRule | ConvolutionRule):
            continue
        else:
            verdicts = {x.name: UNREAD_SIDE for x in group.reductions if has_unread_side(x.formula)}
        reads = (load for each in group.members for load in each.formula.loads)
        if not (tf32 or any(load.dtype in (*dtypes.NARROW_FLOATS, "int8", "uint8") for load in reads)):
            verdicts = _against_pieces(rule) if isinstance(rule, RegisterTileRule) else {}
        for name, verdict in verdicts.items():
            reason = f"{verdict.obstacle}. {verdict.remedy}".rstrip()
            if not MMA.is_on(space.target):
                reason = f"Nautilus needs {MMA.needs} for them, which {space.target.name} is not."
            elif verdict.dtype:
                reason = "they are switched off."
            elif isinstance(offered, EitherRule):
                reason += " They could take it in pieces, but that is estimated to be slower."
            yield f"{name} runs on the ordinary arithmetic units, not on tensor cores: {reason}"
