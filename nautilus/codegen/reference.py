"""Prints the Math level as plain loops, for the exported file's self-test.

The schedule and the lowering have no part in this. Floats become the intervals of text/self_test.cuh.
"""

import math
from functools import cache

from nautilus.codegen.dialect import TYPES, Dialect, identifiers
from nautilus.codegen.expressions import ExpressionPrinter, convert, literal
from nautilus.codegen.names import Names
from nautilus.codegen.self_test_tolerance import Tolerance
from nautilus.codegen.syntax import Code, call, infix, prefix, wrap
from nautilus.ir import dtypes
from nautilus.ir.expr import (
    COMBINERS,
    TRUE,
    Const,
    Load,
    Op,
    Reduce,
    const,
    identity,
    measure,
    named,
    needs_names,
    op,
    shared_values,
    walk,
)
from nautilus.ir.expr.nodes import Carried, Ranked
from nautilus.ir.index import Index, Var, flatten, index, unflatten
from nautilus.ir.node import Expr
from nautilus.ir.ragged import Stretch, usual_terms
from nautilus.ir.tensor import Compute, Input, Program, Tensor

KEPT_ELEMENTS = 2**27  # of intermediates, at up to 24 bytes each; any others are computed where they are read
_DEEPEST = 64  # of one expression, since compilers limit the nesting of brackets

# How the struct Arithmetic spells each operator on floats. T stands for the type that the kernel uses.
_OPERATORS = {
    "lt": "lt", "le": "le", "eq": "eq", "ne": "ne", "neg": "neg", "abs": "absolute",
    "max": "maximum", "min": "minimum", "floor": "round_down", "ceil": "round_up", "pow": "power<T>",
    **{name: f"{name}<T>" for name in ("add", "sub", "mul", "div", "floordiv", "mod")},
    **{name: f"wave<T>({{}}, [](double x) {{ return {name}(x); }})" for name in ("sin", "cos")},
    **{
        name: f"monotonic<T>({{}}, [](double x) {{ return {name}(x); }}, {before}, {after})"
        for name, before, after in (  # roundoffs of the argument and of the result
            ("exp", 4, 16), ("exp2", 4, 16), ("sigmoid", 4, 16), ("tanh", 0, 256), ("erf", 0, 16),
            ("sqrt", 0, 16), ("rsqrt", 0, 16), ("log", 0, 16), ("log2", 0, 16),
            *((name, 0, 16) for name in ("expm1", "log1p", "asin", "acos", "atan", "sinh", "erfc")),
        )
    },
    "round": "at_ends({}, [](double x) { return rint(x); })",
    "trunc": "at_ends({}, [](double x) { return trunc(x); })",
    "tan": "tangent<T>", "cosh": "catenary<T>", "atan2": "angle<T>",
}  # fmt: skip
_MEMBERS = """
    Real Sum Which Once once memory place compute recall exactly is_nan at_ends at_both_ends include total_of
"""


def value_type(dtype: str) -> str:
    return "Real" if dtype in dtypes.FLOATS else TYPES[dtype]


def kept_tensors(program: Program) -> list[Tensor]:
    """The intermediates that the reference stores, in order. The smallest are chosen first."""
    read = {
        operand for tensor in program.tensors for operand in tensor.operands if isinstance(operand, Compute)
    }
    room, kept = KEPT_ELEMENTS, set()
    for tensor in sorted(filter(read.__contains__, program.stages), key=lambda tensor: tensor.size):
        if not tensor.carried and (room := room - tensor.size) >= 0:
            kept.add(tensor)
    return list(filter(kept.__contains__, program.tensors))


def work_of(tensor: Tensor, kept: list[Tensor]) -> int:
    """About how many operations the reference spends on one element."""

    @cache
    def work(*roots: Expr) -> int:
        return sum(map(own_work, _outside_reductions(*roots)))

    def own_work(node: Expr) -> int:
        match node:
            case Reduce(_, term, _, where):
                terms = usual_terms(node.axes, where) * (node.rank.hi + 1 if isinstance(node, Ranked) else 1)
                return (work(where, term) + 1) * terms
            case Load(Compute(body=body) as source) if source not in kept:
                return 1 + work(body) * _steps(source)
        return int(not isinstance(node, Index))

    return max(work(tensor.body), 1) * _steps(tensor) if isinstance(tensor, Compute) else 1


def _steps(tensor: Compute) -> int:
    """A recurrence is run from its start for each element."""
    return math.prod(axis.extent for node in tensor.carried[:1] for axis in node.vars)


class ReferencePrinter(ExpressionPrinter):
    """Prints the members of the struct Reference. A tensor's number is its place in `program.tensors`."""

    def __init__(self, program: Program, dialect: Dialect, tolerance: Tolerance) -> None:
        operators = identifiers(" ".join(_OPERATORS.values())) - {"x", "T"}
        super().__init__(dialect, Names({*dialect.words, *operators, *_MEMBERS.split()}))
        self._program, self._kept, self._tolerance = program, kept_tensors(program), tolerance
        self._lines: list[str] = []
        self._reach = 1  # of the recurrence that is being printed

    def members(self) -> list[str]:
        self._write(1, f"const void* memory[{len(self._program.tensors)}] = {{}};")
        for number, tensor in enumerate(self._program.tensors):
            self._lines.append("")
            if isinstance(tensor, Compute):
                self._lift_reductions(tensor.body, tensor.name)
                self._compute(number, tensor)
            if any(tensor in reader.operands for reader in self._program.tensors):
                self._accessor(number, tensor)
        return self._lines

    def code(self, x: Expr, may_be_added: bool = True) -> Code:
        if ("shared", x) in self.names:
            return call(self.names["shared", x])
        if isinstance(x, Reduce):
            return call(self.names[x], *(Code(self.names[var]) for var in _parameters(x)))
        return self._spell(x)

    def _spell(self, x: Expr) -> Code:
        match x:
            case Load(Tensor() as tensor, indices):
                return call(self.names[tensor], self.indices.subscript(flatten(indices, tensor.shape)))
            case Carried(at, offset):
                return Code(f"{self.names['earlier']}[{self.indices.subscript((at + offset) % self._reach)}]")
            case Const(value) if x.dtype in dtypes.FLOATS:
                return call("exactly", literal(value, "float64"))
            case Op("cast", (operand,)) if x.dtype in dtypes.FLOATS or operand.dtype in dtypes.FLOATS:
                return self._cast(operand, x.dtype)
            case Op("eq" | "ne" as name, (left, right)) if left is right and left.dtype in dtypes.FLOATS:
                is_nan = call("is_nan", self.code(left))
                return is_nan if name == "ne" else prefix("!", is_nan)
            case Op("uniform"):
                return call("exactly", super().code(x))
            case Op(name, operands) if operands[0].dtype in dtypes.FLOATS:
                own_type = TYPES[dtypes.arithmetic_type(operands[0].dtype)]
                return call(_OPERATORS[name].replace("<T>", f"<{own_type}>"), *map(self.code, operands))
        return super().code(x)

    def _cast(self, operand: Expr, dtype: str) -> Code:
        source = operand.dtype
        if source not in dtypes.FLOATS:
            return call("exactly", convert(convert(self.code(operand), source, dtype), dtype, "float64"))
        if dtype == "bool":
            return self.code(op("ne", operand, const(0, source)))
        end = convert(Code("x"), "float64", dtype)
        if dtype not in dtypes.FLOATS:
            return call("at_both_ends", self.code(operand), Code(f"[](double x) {{ return {end}; }}"))
        if dtypes.size_of(dtype) > dtypes.size_of(source):
            return self.code(operand)
        rounding = Code(f"[](double x) {{ return {convert(end, dtype, 'float64')}; }}")
        return call("at_ends", self.code(operand), rounding)

    def _accessor(self, number: int, tensor: Tensor) -> None:
        result = value_type(tensor.dtype)
        if isinstance(tensor, Input):
            value = Code(f"static_cast<const {TYPES[tensor.dtype]}*>(memory[{number}])[place]")
            if tensor.dtype in dtypes.FLOATS:
                value = call("exactly", convert(value, tensor.dtype, "float64"))
        elif tensor in self._kept:
            value = Code(f"recall<{result}>(memory[{number}], place)")
        else:
            value = Code(f"compute(Which<{number}>(), place)")
        name = self.names.declare(tensor, f"{tensor.name}_at")
        self._write(1, f"__device__ {result} {name}(int64 place) {{ return {value}; }}")

    def _compute(self, number: int, tensor: Compute) -> None:
        self._write(1, f"__device__ {value_type(tensor.dtype)} compute(Which<{number}>, int64 place) {{")
        with self.names.scope():
            position, body = Var("position", tensor.size), tensor.body
            if body.vars:
                self._write(2, f"const {self.indices.declare(position, position.name)} = place;")
            for axis, coordinate in zip(tensor.axis, unflatten(position, tensor.shape), strict=True):
                if axis in body.vars:
                    value = self.code(coordinate)
                    self._write(2, f"const {self.indices.declare(axis, axis.name)} = {value};")
            if tensor.carried:
                self._recurrence(tensor)
            else:
                self._share(2, body)
                self._write(2, f"return {self.code(body)};")
        self._write(1, "}")

    def _recurrence(self, tensor: Compute) -> None:
        (axis,), is_forward = tensor.carried[0].vars, tensor.carried[0].offset < 0
        self._reach = max(abs(node.offset) for node in tensor.carried)
        last, earlier = self.names[axis], self.names.declare("earlier", "earlier")
        self._write(2, f"{value_type(tensor.dtype)} {earlier}[{self._reach}] = {{}};")
        with self.names.scope():
            counter, step = self.indices.declare(axis, "step", past=1), self.names[axis]
            course = (
                f"0; {step} <= {last}; ++{step}" if is_forward else f"{axis.hi}; {step} >= {last}; --{step}"
            )
            self._write(2, f"for ({counter} = {course}) {{")
            self._share(3, tensor.body)
            self._write(3, f"{earlier}[{step} % {self._reach}] = {self.code(tensor.body)};")
        self._write(2, "}")
        self._write(2, f"return {earlier}[{last} % {self._reach}];")

    def _lift_reductions(self, body: Expr, owner: str) -> None:
        """Gives each a function of its free indices."""
        for node in walk(body):
            if isinstance(node, Reduce) and node not in self.names:
                name = self.names.declare(node, f"{owner}_{node.kind}")
                with self.names.scope():
                    parameters = ", ".join(self.indices.declare(var, var.name) for var in _parameters(node))
                    self._write(1, f"__device__ {value_type(node.dtype)} {name}({parameters}) {{")
                    self._ranked(node) if isinstance(node, Ranked) else self._reduction(node)
                self._write(1, "}")

    def _share(self, depth: int, *roots: Expr) -> None:
        """Names the shared values of a long formula. Each is computed when it is first needed, if ever."""
        if needs_names(*roots) or max(measure(root)[0] for root in roots) > _DEEPEST:
            own = _outside_reductions(*roots)
            for node in shared_values(*roots, deepest=_DEEPEST):
                if node in own:
                    value = f"once<{value_type(node.dtype)}>([&] {{ return {self.code(node)}; }})"
                    self._write(depth, f"auto {self.names.declare(('shared', node), 'value')} = {value};")

    def _reduction(self, reduction: Reduce) -> None:
        dtype, depth = reduction.term.dtype, 2
        best, term = named("result", dtype), named("term", dtype)
        result, term_name = self.names.declare(best, best.name), self.names.declare(term, term.name)
        counters = [self.indices.declare(axis, axis.name, past=1) for axis in reduction.axes]
        if reduction.kind == "sum" and dtype in dtypes.FLOATS:
            start, step = f"Sum {result};", f"include({result}, {term_name});"
            further = self._tolerance.roundoffs(reduction)
            answer = f"total_of<{TYPES[dtypes.arithmetic_type(dtype)]}>({result}, {further})"
        elif combiner := COMBINERS.get(reduction.kind):
            start = f"{value_type(dtype)} {result} = {self.code(identity(combiner, dtype))};"
            step, answer = f"{result} = {self.code(op(combiner, best, term))};", result
        else:
            beats = _beats(reduction, term, best)
            found, axis = self.names.declare(object(), "found"), self.names[reduction.axes[0]]
            start, answer = f"{value_type(dtype)} {result} = {{}}; int {found} = -1;", f"max({found}, 0)"
            step = f"if ({found} < 0 || {self.code(beats)}) {result} = {term_name}, {found} = {axis};"

        self._write(depth, start)
        for var, counter in zip(reduction.axes, counters, strict=True):
            name = self.names[var]
            stretch = Stretch.of(var, reduction.where, reduction.axes)
            first, end = map(
                self.code, (stretch.start, stretch.stop) if stretch else (index(0), index(var.extent))
            )
            self._write(depth, f"for ({counter} = {first}; {infix(Code(name), '<', end)}; ++{name}) {{")
            depth += 1
        self._share(depth, reduction.where, reduction.term)
        if reduction.where is not TRUE:
            self._write(depth, f"if ({prefix('!', self.code(reduction.where))}) continue;")
        self._write(depth, f"const {value_type(dtype)} {term_name} = {self.code(reduction.term)};")
        self._write(depth, step)
        for closing in reversed(range(2, depth)):
            self._write(closing, "}")
        self._write(2, f"return {answer};")

    def _ranked(self, node: Ranked) -> None:
        """The terms so far stand in order, and each new one is sorted in."""
        (axis,), dtype, room = node.axes, node.term.dtype, node.rank.hi + 2
        term, other = named("term", dtype), named("other", dtype)
        new, old = (self.names.declare(x, x.name) for x in (term, other))
        best, at, count, slot = (self.names.declare(object(), x) for x in ("best", "at", "count", "slot"))
        counter, name, rank = (
            self.indices.declare(axis, axis.name, past=1),
            self.names[axis],
            self.code(node.rank),
        )
        self._write(2, f"{value_type(dtype)} {best}[{room}]; int {at}[{room}], {count} = 0;")
        self._write(2, f"for ({counter} = 0; {name} < {axis.extent}; ++{name}) {{")
        self._share(3, node.where, node.term)
        if node.where is not TRUE:
            self._write(3, f"if ({prefix('!', self.code(node.where))}) continue;")
        self._write(3, f"const {value_type(dtype)} {new} = {self.code(node.term)};")
        self._write(3, f"int {slot} = {count};")
        self._write(3, f"for (; {slot} > 0; --{slot}) {{")
        self._write(4, f"const {value_type(dtype)} {old} = {best}[{slot} - 1];")
        self._write(4, f"if ({prefix('!', self.code(_beats(node, term, other)))}) break;")
        self._write(4, f"{best}[{slot}] = {old}, {at}[{slot}] = {at}[{slot} - 1];")
        self._write(3, "}")
        self._write(3, f"{best}[{slot}] = {new}, {at}[{slot}] = {name}, {count} += {count} < {room - 1};")
        self._write(2, "}")
        found, nothing = (
            (best, self.code(identity(node.kind, dtype))) if node.kind in COMBINERS else (at, Code("0"))
        )
        self._write(2, f"return {count} > {rank} ? {found}[{rank}] : {nothing};")

    def _write(self, depth: int, code: str) -> None:
        self._lines += wrap(code, depth)


def _beats(node: Reduce, term: Expr, best: Expr) -> Expr:
    """The first NaN wins."""
    beats = op("lt", best, term) if node.kind.endswith("max") else op("lt", term, best)
    if term.dtype not in dtypes.FLOATS:
        return beats
    return op("or", beats, op("and", op("ne", term, term), op("eq", best, best)))


def _parameters(node: Expr) -> list[Var]:
    return sorted(node.vars, key=lambda var: var.serial)


def _outside_reductions(*roots: Expr) -> set[Expr]:
    """The nodes of one function: the reductions among them are calls."""
    own = set(roots)
    for node in reversed(list(walk(*roots))):
        if node in own and not isinstance(node, Reduce):
            own.update(node.children)
    return own
