"""How each value of a formula would be distributed, in a time that does not depend on the sizes.

A value is a row of random draws, and there is a row for each of several candidate sets of inputs. Operators
act draw by draw. A sum follows the central limit theorem, and a maximum takes an upper quantile. This only
guides the choice of inputs: no result is ever judged by it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from nautilus.ir import dtypes
from nautilus.ir.expr import COMBINERS, Carried, Const, Load, Op, Reduce, identity, walk
from nautilus.ir.index import Index
from nautilus.ir.node import Expr
from nautilus.ir.ragged import usual_terms
from nautilus.ir.tensor import Program, Tensor
from nautilus.reference.semantics import OPERATORS, Value
from nautilus.reference.tolerance import held_cast, held_type

DRAWS = 256
_HEADROOM = {"float16": 2.0**13, "bfloat16": 2.0**110, "float32": 2.0**110, "float64": 2.0**1000}
_HEADROOM |= dtypes.FLOAT8


def forecast(program: Program, inputs: Mapping[Tensor, Value]) -> Iterator[tuple[Expr, Value, list[Value]]]:
    """Each node that depends on data, with its draws and its operands'. What nearly overflows is NaN."""
    random = np.random.default_rng(0)
    tensors: dict[Tensor, Value] = dict(inputs.items())
    for tensor in program.stages:
        values: dict[Expr, Value] = {}
        varying: set[Expr] = set()
        reads = Counter[object]()
        for node in walk(tensor.body):
            operands = [values[child] for child in node.children]
            if isinstance(node, Load):  # at other subscripts it meets other draws
                assert isinstance(node.source, Tensor)
                values[node] = np.roll(tensors[node.source], 37 * reads[node.source], axis=-1)
                reads[node.source] += 1
            elif node.dtype == "bool" and node.vars and varying.isdisjoint(node.children):
                values[node] = random.random(DRAWS) < 0.5  # a mask, of which true indices might leave nothing
            else:
                values[node] = _within_type(_compute(node, operands, random), node.dtype)
            if isinstance(node, Load) or not varying.isdisjoint(node.children):
                varying.add(node)
                yield node, values[node], operands
        tensors[tensor] = values[tensor.body]


def _compute(node: Expr, operands: list[Value], random: np.random.Generator) -> Value:
    match node:
        case Const(value):
            return np.full(DRAWS, value, held_type(node.dtype))
        case Index():
            return random.integers(node.lo, node.hi + 1, DRAWS).astype(node.dtype)
        case Carried():  # of ordinary size, as in a recurrence that forgets
            return random.normal(size=DRAWS).astype(held_type(node.dtype))
        case Op("cast", (inner,)):
            return held_cast(_within_type(operands[0], node.dtype), inner.dtype, node.dtype)
        case Op(name):
            return OPERATORS[name](*operands)
        case Reduce(kind, _, axes):
            count = usual_terms(axes, node.where)
            if kind not in COMBINERS:
                return random.integers(max(count, 1), size=DRAWS, dtype=np.int32)
            nothing = _compute(identity(COMBINERS[kind], node.dtype), [], random)
            terms: Value = np.where(operands[0], operands[1], nothing)
            if kind == "sum" and count > DRAWS and node.dtype in dtypes.FLOATS:
                terms = np.where(_tail(terms) > _HEADROOM[node.dtype], np.nan, terms)
            return _reduce(kind, terms, count, random).astype(terms.dtype) if count else nothing
    raise AssertionError(f"the Math level has no such expression as {node}")


def _tail(terms: Value) -> Value:
    """How large a term may be that was not drawn. The draws of an exponent show a third of its spread."""
    sizes = np.abs(terms, dtype=np.float64)
    largest = sizes.max(axis=-1, keepdims=True, where=sizes < np.inf, initial=0)
    return largest**3 / np.maximum(np.median(sizes, axis=-1, keepdims=True), 1) ** 2


def _reduce(kind: str, terms: Value, count: int, random: np.random.Generator) -> Value:
    """Each draw is one of its own terms, so that `x - max(x)` and `x / sum(x)` keep their ranges."""
    if kind in ("max", "min"):
        ranks = (random.random(DRAWS) ** (1 / count) * (DRAWS - 0.5)).astype(int)
        return OPERATORS[kind](terms, np.sort(terms)[..., ranks if kind == "max" else -1 - ranks])
    terms = terms.astype(np.float64)
    if kind == "prod":
        return np.sign(terms) * np.exp(_reduce("sum", np.log(np.abs(terms) + 1e-300), count, random))
    mean, deviation = terms.mean(axis=-1, keepdims=True), terms.std(axis=-1, keepdims=True)
    least, most = terms.min(axis=-1, keepdims=True), terms.max(axis=-1, keepdims=True)
    is_noise = (least < 0) & (most > 0) & (np.abs(mean) < 4 * deviation / math.sqrt(DRAWS))
    others = count - 1
    rest = others * np.where(is_noise, 0, mean) + math.sqrt(others) * deviation * random.normal(size=DRAWS)
    # Terms of one sign do not add up to 0, however lopsided they are: a softmax's total has a term of 1.
    low, high = np.where(least >= 0, mean / 8, least), np.where(most <= 0, mean / 8, most)
    return terms + np.clip(rest, others * low, others * high)


def _within_type(value: Value, dtype: str) -> Value:
    if dtype not in dtypes.FLOATS:
        return value
    size = np.abs(value)
    return np.where((size > _HEADROOM[dtype]) & (size < np.inf), np.nan, value)
