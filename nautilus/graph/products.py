"""Rewrites of sums of products, each within the numeric rules."""

from __future__ import annotations

from dataclasses import replace

from nautilus.graph.patterns.chains import WIDEST
from nautilus.graph.patterns.passes import has_running_maximum
from nautilus.graph.patterns.quantized import Quantized
from nautilus.graph.patterns.structure import Contraction, size
from nautilus.graph.stages import computed, reductions_read
from nautilus.ir import dtypes, expr
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.elimination import cheapest_order, is_plain_sum
from nautilus.schedule.factors import Operand, movable_factor, rounded_products
from nautilus.schedule.formula import Formula
from nautilus.schedule.linearity import Expansion
from nautilus.schedule.operands import by_axes, narrowed
from nautilus.schedule.safety import Safety
from nautilus.schedule.scales import merged

_ELEMENT_COST, _LAUNCH_COST = 64, 2**22  # in terms: to store an element and read it back, and for a launch
_LEAST_SAVING = 4  # times fewer partial sums than scores
_LEAST_GAIN = {None: 2, "float64": 16}  # by the type that the steps are widened to
_LEAST_EXPANDED_GAIN = 256  # since the product might have had the tensor cores


def order_products(schedule: Schedule) -> None:
    """Takes each sum over several axes in its cheapest steps; in float64 if its type might not hold them."""
    safety = Safety(schedule)
    for stage in computed(schedule):
        formula = stage.product
        if len(formula.reduce_axes) > 1 and is_plain_sum(formula):
            order = cheapest_order(formula.term, formula.reduce_axes, _ELEMENT_COST, _LAUNCH_COST)
            gain = int(stage.tensor.size * formula.terms) / order.cost if order.axes else 1
            worthwhile = (dtype for dtype, least in _LEAST_GAIN.items() if gain >= least)
            for dtype in [dtype for dtype in worthwhile if safety.may_sum_in_steps(stage, dtype)][:1]:
                schedule.sum_first(stage, list(order.axes), **({"dtype": dtype} if dtype else {}))


def expand_sums(schedule: Schedule) -> None:
    """A sum of a product's rows needs no product: `order_products` then sums one operand's first."""
    for inner in computed(schedule):
        if inner.formula.combiner != "add" or inner.stays_stored:
            continue
        readers = schedule.computed_readers(inner)
        for outer, own in readers.items() if len(readers) == 1 else ():
            reads_once = size(own.axes + own.reduce_axes) <= inner.tensor.size
            if reads_once and (
                found := Expansion.of(own, inner.tensor, inner.written_out, schedule.ranges())
            ):
                order = cheapest_order(found.terms.term, found.terms.reduce_axes, _ELEMENT_COST, _LAUNCH_COST)
                if order.cost * _LEAST_EXPANDED_GAIN <= int(inner.tensor.size * inner.formula.terms):
                    schedule.expand(outer, inner)


def merge_block_sums(schedule: Schedule) -> None:
    """A sum of scaled blocks of a product becomes one product, with its scales in its term.

    P[i, j, b] += A[i, b, k] * B[j, b, k]
    C[i, j] += P[i, j, b] * s[i, b]                C[i, j] += A[i, b, k] * B[j, b, k] * s[i, b]
    """
    for inner in computed(schedule):
        if inner.formula.combiner == "add" and not inner.stays_stored and Contraction.of(inner.written_out):
            for outer, formula in (readers := schedule.computed_readers(inner)).items():
                if len(readers) == 1 and _is_block_of(inner, formula):
                    schedule.merge_sums(outer, inner)


def _is_block_of(inner: Stage, outer: Formula) -> bool:
    """A block of integers must stay whole, since its sum is exact."""
    whole = merged(outer, inner.tensor, inner.written_out)
    if not (
        whole and outer.terms * size(outer.axes) == inner.tensor.size and (found := Contraction.of(whole))
    ):
        return False
    own = next(Quantized.forms_of(whole, found, inner.schedule.ranges()), None)
    is_exact = inner.tensor.dtype in dtypes.INTEGERS
    return bool(
        own and own.varies and own.along not in outer.reduce_axes and (own.keeps_blocks or not is_exact)
    )


def sum_heads_last(schedule: Schedule) -> bool:
    """A pass over scores walks along one axis. So a sum over a second one, as over heads, comes after it.

    dK[j, d] += f(S[h, i, j]) * Q[h, i, d]        dK_partial[h, j, d] += f(S[h, i, j]) * Q[h, i, d]
                                                  dK[j, d] += dK_partial[h, j, d]

    So does a sum over both rows and columns, as in the gradient of a temperature.
    """
    steps = len(schedule.trace)
    for stage in computed(schedule):
        formula = stage.written_out
        if formula.combiner != "add" or len(formula.reduce_axes) < 2:
            continue
        *_, heads, walked = sorted(formula.reduce_axes, key=lambda axis: axis.extent)
        for read, scores in reductions_read(stage).items():
            is_cheap = Contraction.of(scores) and scores.terms <= WIDEST and {heads, walked} <= read.vars
            partial_size = stage.tensor.size * size(formula.reduce_axes) // size([walked])
            if not (is_cheap and size(scores.axes) >= _LEAST_SAVING * partial_size):
                continue
            product = schedule[schedule.tensor(read.source)]
            if (is_product := Contraction.of(formula)) or has_running_maximum(product, schedule.formulas):
                before = next(at.vars for at in read.indices if heads in at.vars)
                place = max((n for n, axis in enumerate(formula.axes, 1) if axis in before), default=0)
                partial = schedule[schedule.rfactor(stage, heads, factor_axis=place)]
                if not is_product:  # else the sum after it would take it in, and have the scores stored
                    partial.compute_root()
                break
    return len(schedule.trace) > steps


def unround_weights(schedule: Schedule) -> None:
    """A softmax's total can leave the sum, though the weights are cast; the sum then rounds what is left.

    O[i, d] += bfloat16(E[i, j] / total[i]) * V[j, d]        O[i, d] += E[i, j] / total[i] * V[j, d]
    """
    for stage in computed(schedule):
        if rounded_products(stage.written_out) and _frees_a_factor(stage):
            schedule.unround(stage)


def _frees_a_factor(stage: Stage) -> bool:
    """Whether a computed factor could then leave, and the rest be rounded again as the formula rounded it."""
    safety, values = Safety(stage.schedule), rounded_products(stage.written_out)
    formula = replace(stage.written_out, term=expr.replace_nodes(stage.written_out.term, values))
    if safety.against_unrounding(stage) or not (found := movable_factor(formula, safety.ranges)):
        return False
    rests = (
        (by_axes(value, formula.reduce_axes)[0], narrowed(factor).dtype) for factor, value in values.items()
    )
    operands = [Operand.of(rest, None, dtype, formula, safety.ranges) for rest, dtype in rests if rest]
    waits = any(stage.schedule.producer(load.source) for load in expr.loads(found[1].value()))
    return waits and not any(safety.against_operand(stage.name, operand) for operand in operands)
