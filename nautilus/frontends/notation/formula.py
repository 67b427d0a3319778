"""The right side of a line of notation, from syntax to an expression.

Where a name stands says what it is: `x[...]` is a tensor, `x(...)` a function, and a bare `x` an index or a
constant. So a tensor may be called `max`, or share its name with an index.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce

from nautilus.errors import DefinitionError, NautilusError
from nautilus.frontends.core import limits
from nautilus.frontends.core.build import apply, where
from nautilus.frontends.core.functions import ARGUMENT_COUNTS, call_function
from nautilus.frontends.core.literals import literal
from nautilus.frontends.core.loads import load
from nautilus.frontends.core.names import TYPES, did_you_mean
from nautilus.frontends.core.operands import Operand, written_cast
from nautilus.frontends.core.reductions import KINDS, ReductionRange, loop, reduction
from nautilus.ir.index import Var, index, lasting_axis
from nautilus.ir.names import Namer
from nautilus.ir.tensor import Tensor

BUILT_IN_CONSTANTS = {"inf": math.inf, "pi": math.pi, "nan": math.nan}

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.BitAnd: "bitand", ast.BitOr: "bitor", ast.BitXor: "bitxor", ast.LShift: "shl",
    ast.RShift: "shr", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq",
    ast.NotEq: "ne", ast.And: "and", ast.Or: "or", ast.Not: "not", ast.USub: "neg", ast.Invert: "invert",
}  # fmt: skip
_OTHER_SPELLINGS = {
    "where": "Write x if condition else y.",
    "clip": "Write clamp(x, low, high).",
    "pow": "Write x ** y.",
    "maximum": "Write max(a, b).",
    "minimum": "Write min(a, b).",
    "ln": "Write log(x).",
    "detach": "It stands around a whole right side, and not in a scatter: D[i] = detach(X[i]).",
    "custom_gradient": 'It stands around a whole right side: D[i] = custom_gradient(X[i], "its name").',
    "mean": "Write sum(X[i, j] for j in range(N)) / N.",
}
_INSTEAD: dict[type[ast.AST], str] = {
    ast.Slice: "Give each axis an index, and reduce over it as in sum(X[i, j] for j in range(N)).",
    ast.Attribute: "Functions need no prefix, as in exp(x), and a transpose swaps subscripts, as in A[j, i].",
    ast.BinOp: "A matrix product is written C[i, j] += A[i, k] * B[k, j].",
    ast.GeneratorExp: "Put it inside a reduction, such as sum(...).",
    ast.Tuple: "One value is needed here. Decimals take a point, and thousands no comma.",
}


@contextmanager
def at_line(line: int) -> Iterator[None]:
    """Gives errors this line, unless they have one already."""
    try:
        yield
    except NautilusError as error:
        raise _placed(error, line) from None


def _placed(error: NautilusError, line: int) -> NautilusError:
    return error if error.line else type(error)(error.cause, error.remedy, line)


def excerpt(node: ast.AST) -> str:
    is_small = sum(1 for _ in ast.walk(node)) < 60
    return text if is_small and len(text := ast.unparse(node)) <= 80 else "This"


def subscripts_of(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def check_size(statement: ast.stmt) -> None:
    """Before anything recurses on the syntax, or spends time on it."""
    level: list[ast.AST] = [statement]
    operations = 0
    for _ in range(limits.MAX_DEPTH + 8):  # the statement and a subscript take a few levels of their own
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        operations += sum(
            isinstance(node, ast.operator | ast.cmpop | ast.Call | ast.Subscript) for node in level
        )
        if operations > 4 * limits.MAX_OPERATIONS:  # index arithmetic folds, so the exact check comes later
            raise limits.too_long()
        if not level:
            return
    raise limits.too_deep()


class FormulaReader:
    """Reads the expressions of one statement."""

    def __init__(self, constants: Mapping[str, Operand], tensors: Mapping[str, Tensor]) -> None:
        self.constants, self.tensors = constants, tensors
        self.indices: dict[str, Operand] = {}  # those in scope
        self.values: dict[str, Operand] = {}  # those that := has named, in scope
        self._open: list[Var] = []
        self._axes: dict[tuple[str, int], list[Var]] = {}
        self._namer = Namer()

    def bind(self, name: str, extent: int) -> Var:
        """An index for the whole statement."""
        var = self._axis(name, extent)
        self.indices[name] = index(var)
        return var

    def _axis(self, name: str, extent: int) -> Var:
        """Reductions side by side share an axis of one name and extent. Other axes get names of their own."""
        alike = self._axes.setdefault((name, extent), [])
        var = next((axis for axis in alike if axis not in self._open), None)
        if var is None:
            alike.append(var := lasting_axis(self._namer(name), extent))
        self._open.append(var)
        return var

    def read(self, node: ast.expr) -> Operand:
        try:
            return self._read(node)
        except NautilusError as error:
            raise _placed(error, node.lineno) from None

    def _read(self, node: ast.expr) -> Operand:
        match node:
            case ast.Constant(int() | float() as number):
                return literal(number)
            case ast.Name(name):
                return self._name(name)
            case ast.Subscript(ast.Name(name)):
                return load(self.tensor(name), [self.read(subscript) for subscript in subscripts_of(node)])
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.read(operand)
            case ast.UnaryOp(operator, operand):
                return apply(_OPERATORS[type(operator)], self.read(operand))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return apply(_OPERATORS[type(operator)], self.read(left), self.read(right))
            case ast.BoolOp(operator, values):
                return self._chain(_OPERATORS[type(operator)], values)
            case ast.Compare(first, operators, rest) if all(type(x) in _OPERATORS for x in operators):
                sides = [self.read(side) for side in (first, *rest)]
                tests = map(apply, [_OPERATORS[type(x)] for x in operators], sides, sides[1:])
                return reduce(partial(apply, "and"), tests)
            case ast.IfExp(test, chosen, other):
                return where(self.read(test), self.read(chosen), self.read(other))
            case ast.NamedExpr(ast.Name(name), value):
                return self._define(name, self.read(value))
            case ast.Tuple([*steps, last]) if steps and all(isinstance(x, ast.NamedExpr) for x in steps):
                for step in steps:
                    self.read(step)
                return self.read(last)
            case ast.Call(ast.Name(name), arguments, []):
                return self._call(name, arguments)
            case ast.Call(
                ast.Name(name),
                [ast.GeneratorExp(term, clauses) | ast.ListComp(term, clauses)],
                [ast.keyword("rank", rank)],
            ) if name in KINDS:
                return self._reduction(name, term, clauses, self.read(rank))
            case ast.Call(ast.Name("dynamic")):
                raise DefinitionError(
                    "A dynamic size needs a name.", "Write T = dynamic(4096, max=131072) on a line above."
                )
            case ast.Call(ast.Attribute() as function):
                return self.read(function)
            case ast.Call(keywords=[_, *_]):
                raise DefinitionError("Functions take no named arguments.", _instead_of_keywords(node))
            case ast.Subscript(ast.Subscript()):
                raise DefinitionError("Subscripts go in one pair of brackets.", "Write A[i, j], not A[i][j].")
        raise DefinitionError(f"{excerpt(node)} is not part of the notation.", _INSTEAD.get(type(node), ""))

    def _define(self, name: str, value: Operand) -> Operand:
        if name in self.indices or name in self.constants:
            kind = "an index" if name in self.indices else "a constant"
            raise DefinitionError(f"{name} is {kind}, so := cannot give it a value.", "Choose another name.")
        self.values[name] = value
        return value

    def _chain(self, name: str, values: list[ast.expr]) -> Operand:
        result = self.read(values[0])
        for value in values[1:]:
            result = apply(name, result, self.read(value))
        return result

    def tensor(self, name: str) -> Tensor:
        if name in self.tensors:
            return self.tensors[name]
        if name in self.constants or name in self.indices or name in self.values:
            raise DefinitionError(f"{name} is a number, not a tensor.", "Leave out the subscripts.")
        if name in (*ARGUMENT_COUNTS, *KINDS):
            raise DefinitionError(f"{name} is a function, not a tensor.", f"Write {name}(...).")
        remedy = did_you_mean(
            name, self.tensors, f"Declare it on an earlier line, as in {name}: float32[M, N]."
        )
        raise DefinitionError(f"Unknown tensor {name}.", remedy)

    def knows(self, name: str) -> bool:
        return any(
            name in names for names in (self.indices, self.constants, self.tensors, BUILT_IN_CONSTANTS)
        )

    def unknown(self, name: str) -> DefinitionError:
        known = (*BUILT_IN_CONSTANTS, *self.tensors, *self.constants, *self.indices, *self.values)
        remedy = did_you_mean(name, known, f"Give it a value on an earlier line, as in {name} = 64.")
        return DefinitionError(f"Unknown name {name}.", remedy)

    def _name(self, name: str) -> Operand:
        for numbers in (self.indices, self.values, self.constants):
            if name in numbers:
                return numbers[name]
        if name in self.tensors:
            return load(self.tensors[name], [])
        if name in BUILT_IN_CONSTANTS:
            return BUILT_IN_CONSTANTS[name]
        raise self.unknown(name)

    def _call(self, name: str, arguments: list[ast.expr]) -> Operand:
        match arguments:
            case [ast.GeneratorExp(term, clauses) | ast.ListComp(term, clauses)] if name in KINDS:
                return self._reduction(name, term, clauses)
            case [_, _, *_] if name in ("max", "min"):
                return self._chain(name, arguments)
            case _ if name in ARGUMENT_COUNTS:
                return call_function(name, *map(self.read, arguments))
            case [only] if name in TYPES:
                return written_cast(self.read(only), TYPES[name])
        self.check_function(name)
        if name in KINDS:
            pair = ", or two values" if name in ("max", "min") else ""
            remedy = f"Write {name}(X[i, k] for k in range(K))."
            raise DefinitionError(f"{name} takes a generator{pair}.", remedy)
        if name == "range":
            raise DefinitionError("A range is not a value.", "It belongs in a reduction: for k in range(K).")
        raise DefinitionError(f"{name} takes one argument, not {len(arguments)}.")

    def check_function(self, name: str) -> None:
        functions = (*ARGUMENT_COUNTS, *KINDS)
        if name in (*functions, *TYPES, "range", "dynamic"):
            return
        if name in self.tensors:
            raise DefinitionError(f"{name} is a tensor, not a function.", f"Write {name}[...].")
        remedy = did_you_mean(name, (*functions, *TYPES), f"The functions are {', '.join(functions)}.")
        raise DefinitionError(f"Unknown function {name}.", _OTHER_SPELLINGS.get(name, remedy))

    def _reduction(
        self, kind: str, term: ast.expr, clauses: list[ast.comprehension], rank: Operand | None = None
    ) -> Operand:
        outside = dict(self.indices), dict(self.values), list(self._open)
        loops, condition = self.enter(clauses)
        result = reduction(kind, self.read(term), loops, condition, rank)
        self.indices, self.values, self._open = outside
        return result

    def enter(self, clauses: list[ast.comprehension]) -> tuple[list[ReductionRange], Operand]:
        """Binds a generator's indices. Gives their ranges, and the generator's conditions."""
        limits.check_shape("A reduction", [1] * len(clauses))
        loops = []
        condition: Operand = True
        for clause in clauses:
            loops.append(self._loop(clause))
            for test in clause.ifs:
                condition = apply("and", condition, self.read(test))
        return loops, condition

    def _loop(self, clause: ast.comprehension) -> ReductionRange:
        match clause:
            case ast.comprehension(
                ast.Name(name), ast.Call(ast.Name("range"), [_, *more] as given, []), _, 0
            ) if len(more) < 3:
                bounds = [self.read(bound) for bound in given]
                result = loop(partial(self._axis, name), *(bounds if more else [0, *bounds]))
                self.indices[name] = result.value
                return result
        raise DefinitionError(
            "A reduction runs one name over a range.",
            "Write for k in range(stop), range(start, stop) or range(start, stop, step).",
        )


def _instead_of_keywords(call: ast.Call) -> str:
    is_along_an_axis = any(keyword.arg in ("axis", "dim") for keyword in call.keywords)
    return _INSTEAD[ast.Slice] if is_along_an_axis else "Give all its arguments in order, or write it out."
