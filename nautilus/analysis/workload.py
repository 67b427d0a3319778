"""What a program asks for, whatever its schedule: arithmetic, bytes, and the roofline's floor."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nautilus.analysis.constants import FITTED
from nautilus.analysis.evaluations import evaluations, holding, within
from nautilus.analysis.footprint import distinct_values
from nautilus.analysis.linearity import summed_early
from nautilus.analysis.masking import as_computed, is_pure, term_conditions
from nautilus.analysis.reuse import overflow, usable_l2
from nautilus.analysis.sampling import depends_on_data
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load, Op, Put, Reduce
from nautilus.ir.index import Index, Var, flatten
from nautilus.ir.node import Expr
from nautilus.ir.spans import span
from nautilus.ir.tensor import Compute, Program, Scatter, Tensor
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import Factors
from nautilus.schedule.pieces import kept_products
from nautilus.schedule.scales import spread
from nautilus.schedule.twins import spellings
from nautilus.target import Target
from nautilus.target.matrix_units import MMA

_MOST_WRITTEN_OUT = 500  # operations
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

    operations: Mapping[str, int]  # by type; or by pipe, the products that tensor cores could sum
    least_bytes: int  # the part of each input that is read, and of each result that is written, once

    @property
    def flops(self) -> int:
        return sum(self.operations.values())

    @property
    def intensity(self) -> float:
        """Operations a byte."""
        return self.flops / self.least_bytes if self.least_bytes else 0.0

    def roofline(
        self, target: Target, tf32: bool = False, pipes: Collection[str] = (), pieces: bool = True
    ) -> Roofline:
        """At the maker's peak rates. As in an estimate, data that fits L2 is found there.

        `pipes` are the tensor cores that a schedule uses, which may round further than `tf32` allows.
        Without `pieces`, a float32 product that is not rounded stays on the ordinary arithmetic units.
        """
        plain, halves = target.peak_flops(), target.peak_flops("float16", tensor_cores=True)
        rounded = (tf32 or "tf32" in pipes) and target.peak_flops("float32", tensor_cores=True)
        in_pieces = pieces and MMA.is_on(target) and halves / len(kept_products(3, 3))
        peaks = {
            "float64": target.peak_flops("float64"),
            "tensor": halves or plain,
            "fp8": target.peak_flops("float8_e4m3fn", tensor_cores=True) or halves or plain,
            "int8": target.peak_flops("int8", tensor_cores=True) or plain,
            "tf32": max("tensor" in pipes and halves, rounded, in_pieces, plain),
        }
        seconds: dict[tuple[float, bool], float] = defaultdict(float)  # for each pipe
        for kind, operations in self.operations.items():
            peak = peaks.get(kind, plain)
            seconds[peak, kind in dtypes.INTEGERS] += operations / peak
        compute = max(seconds.values(), default=0)
        cold = overflow(self.least_bytes, usable_l2(target))
        bandwidth = 1e9 * min(l2_peak_gb_per_s(target), target.dram_gb_per_s / cold if cold else math.inf)
        peak = self.flops / compute if compute else plain
        return Roofline(compute * 1e6, self.least_bytes / bandwidth * 1e6, peak, bandwidth)

    def floor_us(
        self, target: Target, tf32: bool = False, pipes: Collection[str] = (), pieces: bool = True
    ) -> float:
        return self.roofline(target, tf32, pipes, pieces).floor_us


def l2_peak_gb_per_s(target: Target) -> float:
    """The target's figure is an estimate, which the cost model's fit may exceed."""
    return target.l2_gb_per_s * max(FITTED.l2_efficiency, 1)


def workload(program: Program) -> Workload:
    """At the typical sizes. Later stages come first, since only what they read must be computed."""
    program = program.at()
    operations: dict[str, float] = defaultdict(float)
    reads: dict[object, list[_Read]] = defaultdict(list)
    counted: set[Hashable] = set()
    needed, written_out = term_conditions(program), _inliner(program)
    early = summed_early(program, written_out)
    for tensor in reversed(program.stages):
        if not tensor.size:
            continue
        least_share, (own_axes, body) = 1.0, as_computed(tensor)
        if tensor not in program.results and is_pure(tensor):
            unmasked = holding(tensor.axis, within(needed[tensor], frozenset(tensor.axis)))
            least_share = min(_elements(reads[tensor]) / max(unmasked, 1), 1)
        for node, times in evaluations(_without_twins(body, counted), own_axes, needed[tensor], written_out):
            share = max([least_share, *(x.density for x in reads[tensor] if node.vars <= x.swept)])
            share *= 1 if isinstance(node, Load) else early.get((tensor, node), 1)
            match node:
                case Load(Tensor() as source) if times and share:
                    reads[source].append(_Read.of(node, source, times, share))
                case Op(name) if name in _COUNTED and depends_on_data(node):
                    operations[node.dtype] += times * share
                case Reduce("sum", term, axes) if pipe := _tensor_pipe(term := written_out(term), axes):
                    operations[pipe] += 2 * times * share
                    operations[term.dtype] -= times * share * _products_a_term(term, term)  # counted as well
                case Reduce(_, term) | Put("add", _, term):
                    operations[term.dtype] += times * share
    least = sum(_elements_moved(x, reads[x]) * dtypes.size_of(x.dtype) for x in program.results)
    for given in program.inputs:
        least += round(min(_elements(reads[given]), given.size)) * dtypes.size_of(given.dtype)
    return Workload({kind: round(total) for kind, total in operations.items() if round(total) > 0}, least)


class _Read(NamedTuple):
    offset: Index
    times: float  # if all of the stage that makes it were needed
    share: float  # of that stage
    swept: frozenset[Var] = frozenset()  # the source's axes that it runs through, as a gather does its rows
    density: float = 0  # the share of their values that it reaches, at least

    @staticmethod
    def of(read: Load, source: Tensor, times: float, share: float) -> _Read:
        axes = source.axis if isinstance(source, Compute) else ()
        pairs = ((at.atom, own) for at, own in zip(read.indices, axes, strict=False))
        swept = {x: own for x, own in pairs if isinstance(x, Var) and x.extent == own.extent}
        density = times * share / max(math.prod(x.extent for x in read.vars), 1)
        return _Read(flatten(read.indices, source.shape), times, share, frozenset(swept.values()), density)


def _elements(reads: Iterable[_Read]) -> float:
    """How many the reads reach at least. Reads of one pattern at several offsets, as a stencil's, add up."""
    patterns: dict[object, list[_Read]] = defaultdict(list)
    for read in reads:
        digits = [(weight, atom.hi - atom.lo, type(atom)) for atom, weight in read.offset.terms]
        patterns[frozenset(digits), read.share].append(read)
    counts = []
    for alike in patterns.values():
        offset, shifts = alike[0].offset, {read.offset.offset for read in alike}
        reached = distinct_values(offset, {var: var.extent for var in offset.vars}, shifts)
        times = sum(max(read.times for read in alike if read.offset.offset == shift) for shift in shifts)
        counts.append(min(reached, times) * alike[0].share)
    return max(counts, default=0)


def _elements_moved(result: Compute, reads: Iterable[_Read]) -> int:
    """All of it, but for a scatter in place: what that writes and adds to, and what later stages read."""
    if not (isinstance(result, Scatter) and result.old):
        return result.size
    updates = holding(result.updates, expr.conjuncts(result.put.where))
    touched = min(_elements([_Read(flatten(result.put.at, result.shape), updates, 1)]), result.size)
    return round(max(touched, min(_elements(reads), result.size)) + touched * (result.put.merge == "add"))


def _inliner(program: Program) -> Callable[[Expr], Expr]:
    """Writes out the short elementwise stages, behind which a product or a narrow type may hide."""
    bodies: dict[object, Expr] = {}

    def expand(node: Expr) -> Expr | None:
        if isinstance(node, Load) and isinstance(node.source, Compute) and node.source in bodies:
            return expr.substitute(
                bodies[node.source], dict(zip(node.source.axis, node.indices, strict=True))
            )
        return None

    for tensor in filter(is_pure, program.stages):
        if not any(isinstance(node, Reduce) for node in expr.walk(tensor.body)):
            body = expr.rewrite(tensor.body, expand)
            bodies[tensor] = body if expr.measure(body)[1] <= _MOST_WRITTEN_OUT else tensor.body
    return lambda term: expr.rewrite(term, expand)


def _without_twins(body: Expr, counted: set[Hashable]) -> Expr:
    """A reduction that is written twice is computed once. `counted` has the keys of those met so far."""
    twins: dict[Expr, Expr] = {}
    for node in (node for node in expr.walk(body) if isinstance(node, Reduce)):
        formula = Formula(tuple(node.vars), node.term, node.kind, node.axes, node.where)
        keys = [key for key, _ in spellings(formula, in_order=False)]
        if counted.intersection(keys):
            twins[node] = expr.const(0, node.dtype)
        counted.add(keys[0])
    return expr.replace_nodes(body, twins)


def _tensor_pipe(term: Expr, axes: Collection[Var]) -> str | None:
    """For a sum of products that uses each element which it reads in several terms."""
    varying = [x for x in Factors.of(spread(term)).factors if not x.vars.isdisjoint(axes)]
    narrow = [pipe for x in varying if (pipe := _byte_pipe(x))]
    if term.dtype != "float32" and (term.dtype == "float64" or len(narrow) < 2):
        return None
    running = {var: var.extent for var in term.vars}
    reads = [(x.indices, x.source.shape) for x in expr.loads(*varying) if isinstance(x.source, Tensor)]
    reached = (distinct_values(flatten(*read), running) for read in reads)
    if len(varying) < 2 or 2 * max(reached, default=0) > math.prod(running.values()):
        return None
    if len(narrow) > 1:
        return min(narrow)
    return "tensor" if any(dtypes.size_of(x.dtype) <= 2 for x in _values(*varying)) else "tf32"


def _byte_pipe(factor: Expr) -> str | None:
    """Of the 8-bit tensor cores, if they may be able to take it."""
    match factor:
        case _ if factor.dtype in dtypes.FLOAT8:
            return "fp8"
        case _ if factor.dtype not in dtypes.FLOATS:
            return "int8" if max(map(abs, span(factor))) < 512 else None
        case Op("cast", (inner,)) | Op("where", (_, inner, _)):
            return _byte_pipe(inner)
    return None


def _values(*roots: Expr) -> Iterator[Expr]:
    """Without the conditions, which only choose among them."""
    return (x for x in expr.walk(*roots) if x.dtype != "bool" or isinstance(x, Load))


def _products_a_term(node: Expr, term: Expr) -> int:
    """Those that are written between the two sides. Regrouped, all but one fall within a side."""
    is_product = isinstance(node, Op) and node.name in ("mul", "div") and node.vars == term.vars
    if is_product and expr.count_factors(node) <= expr.MOST_FACTORS:
        return 1 + sum(_products_a_term(operand, term) for operand in node.children)
    return 0
