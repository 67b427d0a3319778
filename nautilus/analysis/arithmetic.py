"""The instructions of a launch other than its accesses, by the pipe that runs them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from nautilus.analysis.sampling import Sampler
from nautilus.analysis.sites import Site
from nautilus.ir import dtypes, expr, thread
from nautilus.ir.bit_fields import BitField
from nautilus.ir.expr import Load, Named, Op
from nautilus.ir.field_pairs import FieldPair
from nautilus.ir.index import Index, Var, Xor
from nautilus.ir.instructions import LoadMatrices, Mma, StoreMatrices, Wgmma
from nautilus.ir.node import Expr
from nautilus.ir.thread import (
    Barrier,
    Buffer,
    Commit,
    Copy,
    For,
    If,
    Instruction,
    Let,
    Statement,
    Store,
    Wait,
)
from nautilus.target import Target
from nautilus.target.matrix_units import COLUMN_STEP, MATRIX_FORMS, MMA, WGMMA, MatrixForm

Cost = Mapping[str, float]  # instructions, by pipe

# Their work is counted in multiply-adds a lane, not in instructions.
TENSOR_PIPES = tuple(dict.fromkeys(form.pipe for form in MATRIX_FORMS))
_SIMPLE: Cost = {"integer": 1}  # this pipe also compares, selects, and takes the maximum of floats
# Read from the machine code of one call of each.
_FLOAT_COSTS: dict[str, Cost] = {
    "add": {"float32": 1}, "sub": {"float32": 1}, "mul": {"float32": 1}, "fma": {"float32": 1},
    "neg": {}, "abs": {}, "fast_tanh2": {"float32": 5, "special": 2, "integer": 1},
    "div": {"float32": 5, "special": 1, "integer": 2},
    "sqrt": {"float32": 4, "special": 1, "integer": 2}, "rsqrt": {"float32": 2, "special": 1},
    "exp": {"float32": 2, "special": 1}, "exp2": {"float32": 1, "special": 1},
    "log": {"float32": 14, "integer": 6}, "log2": {"float32": 14, "integer": 6},
    "sin": {"float32": 12, "integer": 8, "special": 2}, "cos": {"float32": 12, "integer": 8, "special": 2},
    "tanh": {"float32": 10, "special": 2, "integer": 3}, "erf": {"float32": 12, "special": 1, "integer": 9},
    "sigmoid": {"float32": 4, "special": 2}, "pow": {"float32": 40, "special": 2, "integer": 20},
    "fast_exp2": {"special": 1}, "fast_reciprocal": {"special": 1}, "fast_rsqrt": {"special": 1},
    **{name: {"special": 1} for name in expr.ROUNDINGS},
    "floordiv": {"float32": 20, "special": 2, "integer": 15},
    "mod": {"float32": 15, "special": 1, "integer": 15},
}  # fmt: skip
# These are guessed from the functions that they resemble.
_FLOAT_COSTS |= dict.fromkeys(("expm1", "log1p", "asin", "acos", "atan", "sinh", "cosh"), _FLOAT_COSTS["erf"])
_FLOAT_COSTS["erfc"] = _FLOAT_COSTS["pow"]
_FLOAT_COSTS |= dict.fromkeys(("tan", "atan2"), _FLOAT_COSTS["mod"])
_INTEGER_COSTS: dict[str, Cost] = {
    "uniform": {"integer": 40, "special": 1},
    "floordiv": {"integer": 20, "special": 3}, "mod": {"integer": 20, "special": 3}, "pow": {"integer": 20},
    "and": {}, "not": {},  # a comparison takes these in for nothing
}  # fmt: skip
_BIT_FIELD: Cost = {"integer": 1.375, "float32": 1}  # with its share of the shifts from byte to byte
_PAIRED_FIELD: Cost = {"integer": 1.5, "float32": 1.5}  # as timed: arithmetic on pairs is slower
_FLOAT64_FUNCTION: Cost = {"float64": 20, "integer": 8}


def lanes(target: Target) -> dict[str, float]:
    """For each pipe, the threads that it starts in a cycle on one SM."""
    return {
        "float32": target.float32_lanes,
        "float64": target.float64_lanes,
        "integer": 64,
        "special": 16,
        "shuffle": 32,
        "control": 128,
        **{form.pipe: form.lanes(target) for form in MATRIX_FORMS},
    }


def statement_cost(site: Site) -> Cost:
    """Of one execution, apart from the statement's expressions and accesses."""
    statement: Statement = site.statement
    match statement:
        case For() if site.loops[-1].unrolling != "whole":
            return {"integer": 2 / site.loops[-1].copies, "control": 1 / site.loops[-1].copies}
        case If():
            return {"control": 0.5}  # a short body is predicated, with no branch
        case Mma(_, _, b):
            return _multiplication(COLUMN_STEP, MMA.form(b.dtype))
        case Wgmma(_, _, b, n):
            return _multiplication(n, WGMMA.form(b.dtype))
        case LoadMatrices() | StoreMatrices():
            return {}
        case Barrier() | Commit() | Wait() | Instruction():
            return {"control": 1}
    return {}


def _multiplication(columns: int, form: MatrixForm) -> Cost:
    """A warp takes 16 rows."""
    return {form.pipe: 16 * columns * form.depth / 32, "control": 1}


def operator_cost(node: Op, in_mad: bool = False) -> Cost:
    """An integer product that is `in_mad` is one instruction with the sum that reads it."""
    operand = node.operands[-1].dtype
    if node.name == "shuffle_xor":
        return {"shuffle": -(-dtypes.size_of(node.dtype) // 4)}
    if BitField.converted_by(node):
        return _BIT_FIELD
    if node.name == "cast":
        if operand not in dtypes.FLOATS and node.dtype == "int32" and operand != "bool":
            return {}  # a register holds a narrower integer widened already
        crosses = (operand in dtypes.FLOATS) != (node.dtype in dtypes.FLOATS)
        return {"special": 1} if crosses or "float64" in (operand, node.dtype) else _SIMPLE
    if operand not in dtypes.FLOATS:
        return {} if in_mad else _INTEGER_COSTS.get(node.name, _SIMPLE)
    cost = _FLOAT_COSTS.get(node.name, _SIMPLE)
    if operand == "float64" and cost and node.name != "where":
        return {"float64": 1} if sum(cost.values()) == 1 else _FLOAT64_FUNCTION
    return cost


def count_instructions(sites: Sequence[Site], sampler: Sampler) -> dict[str, float]:
    """The mean for one warp."""
    tally = _Tally(sites)
    for site in sites:
        tally.statement(site, sampler.share(site.guards).warps)
    return dict(tally.pipes)


class _Tally:
    def __init__(self, sites: Sequence[Site]) -> None:
        self.pipes: dict[str, float] = defaultdict(float)
        self.written: dict[object, set[Var]] = defaultdict(set)  # by buffer, the counters of loops that do
        for site in sites:
            if isinstance(step := site.statement, Store | Copy):
                buffer = step.buffer if isinstance(step, Store) else step.target
                self.written[buffer].update(loop.counter for loop in site.loops)
        self.named: dict[Expr, frozenset[Var]] = {}  # what each name changes with
        self.computed: set[Hashable] = set()

    def add(self, cost: Cost, times: float) -> None:
        for pipe, instructions in cost.items():
            self.pipes[pipe] += instructions * times

    def statement(self, site: Site, share: float) -> None:
        statement = site.statement
        self.add(statement_cost(site), site.trips * share)
        nodes = list(expr.walk(*thread.expressions_of(statement)))
        sums = (node for node in nodes if isinstance(node, Op) and node.name in ("add", "sub"))
        fused = {_product_in(node) for node in sums if node.dtype not in dtypes.FLOATS}
        on_data, unpacking = set[Expr](), _within_bit_fields(nodes)
        if site.loops and FieldPair.of(statement, site.loops[-1].counter):
            self.add(_PAIRED_FIELD, site.trips * share)
            unpacking = {node for node in nodes if site.loops[-1].counter in node.vars}
        changes = self.changes(nodes, site)
        unrolled = site.loops[len(site.rolled) :]
        for node in nodes:
            if _may_change(node, statement) or not on_data.isdisjoint(node.children):
                on_data.add(node)
            match node:
                case Op() if node in unpacking:
                    pass
                case Op() if node in on_data:
                    alike = math.prod(x.counter.extent for x in unrolled if x.counter not in changes[node])
                    self.add(operator_cost(node, node in fused), site.trips / max(alike, 1) * share)
                case Op():
                    self.once(node, operator_cost(node, node in fused), node.vars, site, share)
                case Load(Buffer() as buffer, (offset,)):
                    self.address(buffer, offset, site, share)
                case Index():
                    self.digits(node, site, share)
        match statement:
            case Store(buffer, offset):
                self.address(buffer, offset, site, share)
            case Copy(target, to, source, start):
                self.address(target, to, site, share)
                self.address(source, start, site, share)

    def changes(self, nodes: Sequence[Expr], site: Site) -> dict[Expr, frozenset[Var]]:
        """The counters with which each value changes. Unrolled code computes it once for the other loops."""
        found: dict[Expr, frozenset[Var]] = {}
        for node in nodes:
            own = self.written[node.source] if isinstance(node, Load) else self.named.get(node, ())
            found[node] = node.vars.union(own, *map(found.__getitem__, node.children))
        if isinstance(step := site.statement, Let) and isinstance(step.name, Named):
            self.named[step.name] = found[step.value]
        return found

    def once(self, key: Hashable, cost: Cost, variables: frozenset[Var], site: Site, share: float) -> None:
        """For what depends on indices alone, which the compiler lifts out of loops and does not repeat."""
        used = [depth for depth, loop in enumerate(site.loops, 1) if loop.counter in variables]
        loops = site.loops[: max(used, default=0)]
        rolled = tuple(loop for loop in loops if loop.unrolling != "whole")
        if (key, rolled) not in self.computed:
            self.computed.add((key, rolled))
            counters = (loop.counter for loop in loops if loop in rolled or loop.counter in variables)
            self.add(cost, share * math.prod(counter.extent for counter in counters))

    def digits(self, value: Index, site: Site, share: float) -> None:
        constants = {loop.counter for loop in site.loops if loop.unrolling == "whole"}
        for atom in value.atoms():
            if atom.operands and not atom.vars <= constants:
                cheap = isinstance(atom, Xor) or getattr(atom, "divisor", 1).bit_count() == 1
                self.once(atom, {"integer": 2 if cheap else 4}, atom.vars, site, share)

    def address(self, buffer: Buffer, offset: Index, site: Site, share: float) -> None:
        """An instruction adds a constant to a register for nothing; the rest must be summed."""
        if buffer.scope != "local":
            constants = {loop.counter for loop in site.loops if loop.unrolling == "whole"}
            moving = offset.part(lambda atom: not atom.vars <= constants)
            copies = site.rolled[-1].copies if site.rolled else 1
            cost = {"integer": (2 if buffer.scope == "global" else 1) / copies}
            self.once((buffer, moving), cost, moving.vars, site, share)


def _within_bit_fields(nodes: Sequence[Expr]) -> set[Expr]:
    """The shifts and masks that the conversion of a bit field takes in."""
    fields = ((node, field) for node in nodes if (field := BitField.converted_by(node)))
    return {x for node, field in fields for x in {*expr.walk(*node.children)} - {*expr.walk(*field.operands)}}


def _may_change(node: Expr, statement: Statement) -> bool:
    """From one iteration to the next. A lone register that is only read, such as a row's mean, does not."""
    if isinstance(node, Load) and isinstance(statement, Store) and isinstance(node.source, Buffer):
        return bool(node.vars) or node.source is statement.buffer or node.source.scope != "local"
    return isinstance(node, Load | Named)


def _product_in(total: Op) -> Expr | None:
    return next((part for part in total.operands if isinstance(part, Op) and part.name == "mul"), None)
