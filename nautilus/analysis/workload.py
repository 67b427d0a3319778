"""What a program asks for, whatever its schedule: arithmetic, bytes, and the roofline's floor."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nautilus.analysis.footprint import distinct_values
from nautilus.analysis.masking import term_conditions
from nautilus.analysis.sampling import depends_on_data, evaluate, points
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load, Op, Reduce
from nautilus.ir.index import Index, Quotient, Var, flatten
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Program, Tensor
from nautilus.schedule.operands import Product
from nautilus.target import Target

_MOST_POINTS = 1 << 16
_COUNTED = {*expr.ARITHMETIC, *expr.BITWISE, *expr.FUNCTIONS} - {"neg"}


@dataclass(frozen=True)
class Roofline:
    compute_us: float
    memory_us: float
    peak_flops: float  # operations a second, for this program's mix of types
    peak_bytes: float  # a second

    @property
    def floor_us(self) -> float:
        return max(self.compute_us, self.memory_us)

    @property
    def limiter(self) -> str:
        return "arithmetic" if self.compute_us > self.memory_us else "memory"


@dataclass(frozen=True)
class Workload:
    """An operation is one operator or function on data; a multiply-add is two. Masked ones do not count."""

    operations: Mapping[str, int]  # by type; "tensor" and "tf32" are products that tensor cores could sum
    least_bytes: int  # the part of each input that is read, and each output, once

    @property
    def flops(self) -> int:
        return sum(self.operations.values())

    @property
    def intensity(self) -> float:
        """Operations a byte."""
        return self.flops / self.least_bytes if self.least_bytes else 0.0

    def roofline(self, target: Target, tf32: bool = False) -> Roofline:
        """At the maker's peak rates, with the data in DRAM at the start."""
        plain = target.peak_flops()
        peaks = {
            "float64": target.peak_flops("float64"),
            "tensor": target.peak_flops("float16", tensor_cores=True) or plain,
            "tf32": (tf32 and target.peak_flops("float32", tensor_cores=True)) or plain,
        }
        seconds: dict[float, float] = defaultdict(float)  # for each pipe, which its peak stands for
        for kind, operations in self.operations.items():
            seconds[peaks.get(kind, plain)] += operations / peaks.get(kind, plain)
        compute, bandwidth = max(seconds.values(), default=0), target.dram_gb_per_s * 1e9
        peak = self.flops / compute if compute else plain
        return Roofline(compute * 1e6, self.least_bytes / bandwidth * 1e6, peak, bandwidth)

    def floor_us(self, target: Target, tf32: bool = False) -> float:
        return self.roofline(target, tf32).floor_us


def workload(program: Program) -> Workload:
    operations: dict[str, float] = defaultdict(float)
    read: dict[object, dict[Load, float]] = defaultdict(dict)
    needed = term_conditions(program)
    for tensor in program.tensors:
        if tensor.body is None or not tensor.size:
            continue
        for node, axes, times in _evaluations(tensor.body, tensor.axis, needed[tensor]):
            match node:
                case Load(Tensor(shape=shape) as source, indices) if times:
                    running = {axis: axis.extent for axis in axes}
                    read[source][node] = min(distinct_values(flatten(indices, shape), running), times)
                case Op(name) if name in _COUNTED and depends_on_data(node):
                    operations[node.dtype] += times
                case Reduce(_, term) if pipe := _tensor_pipe(node):
                    operations[pipe] += 2 * times
                    operations[term.dtype] -= times * _products_a_term(term, term)  # counted above
                case Reduce(_, term):
                    operations[term.dtype] += times
    least = sum(tensor.nbytes for tensor in program.outputs)
    for tensor in program.inputs:
        least += round(min(sum(read[tensor].values()), tensor.size)) * dtypes.size_of(tensor.dtype)
    return Workload({kind: round(total) for kind, total in operations.items() if round(total)}, least)


def _evaluations(
    root: Expr, axes: tuple[Var, ...], conditions: tuple[Expr, ...]
) -> Iterator[tuple[Expr, tuple[Var, ...], float]]:
    """Each node, its axes, and how many values it has; for a reduction, how many terms it takes."""
    seen, stack = {root}, [root]
    while stack:
        node = stack.pop()
        outer = tuple(axis for axis in axes if axis in node.vars)
        kept = _within(conditions, node.vars)
        if isinstance(node, Reduce):
            inner = (
                outer + node.axes,
                _within(conditions, node.vars.union(node.axes)) + expr.conjuncts(node.where),
            )
            yield node, inner[0], _holding(*inner)
            yield from _evaluations(node.term, *inner)
            yield from _evaluations(node.where, inner[0], kept)
        else:
            yield node, outer, _holding(outer, kept)
            stack += [child for child in node.children if child not in seen]
            seen.update(node.children)


def _within(conditions: tuple[Expr, ...], axes: frozenset[Var]) -> tuple[Expr, ...]:
    return tuple(condition for condition in conditions if condition.vars <= axes)


def _holding(axes: tuple[Var, ...], conditions: tuple[Expr, ...]) -> float:
    known = expr.all_of(condition for condition in conditions if not depends_on_data(condition))
    share = float(np.mean(evaluate(known, points(known.vars, _MOST_POINTS))))
    return math.prod(axis.extent for axis in axes) * share


def _tensor_pipe(node: Reduce) -> str | None:
    """For a sum of products in which two factors are each used for many results."""
    if node.kind != "sum" or node.term.dtype != "float32":
        return None
    varying = [x for x in Product.of(node.term).factors if not x.vars.isdisjoint(node.axes)]
    uses = [_fine_axes(factor) - set(node.axes) for factor in varying]
    if any(one - other and other - one for one, other in itertools.combinations(uses, 2)):
        return "tensor" if any(load.dtype in dtypes.HALVES for load in expr.loads(node.term)) else "tf32"
    return None


def _products_a_term(node: Expr, term: Expr) -> int:
    """Those that are written between the two sides. Regrouped, all but one fall within a side."""
    if isinstance(node, Op) and node.name in ("mul", "div") and node.vars == term.vars:
        return 1 + sum(_products_a_term(operand, term) for operand in node.operands)
    return 0


def _fine_axes(factor: Expr) -> set[Var]:
    """Those that it depends on, except through a quotient, which is the same for a whole group."""
    atoms = (atom for node in expr.walk(factor) if isinstance(node, Index) for atom, _ in node.terms)
    return {var for atom in atoms if not isinstance(atom, Quotient) for var in atom.vars}
