"""Prints a program as notation that parses back to the same graph.

The text leaves out what the type rules would put back: `float32(x) * 0.5` is printed `x * 0.5`. The printer
knows none of those rules. It builds each shorter spelling as the parser would, and keeps it if the very same
node comes out.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from nautilus.errors import DefinitionError
from nautilus.frontends.core.build import LARGEST_EXPANDED_POWER, apply
from nautilus.frontends.core.loads import load, place_in
from nautilus.frontends.core.operands import (
    Choice,
    Flexible,
    Operand,
    common_type,
    convert,
    own_value,
    truth_of,
    written_cast,
)
from nautilus.frontends.core.reductions import ReductionRange, reduction
from nautilus.frontends.values import Detached
from nautilus.ir import dtypes
from nautilus.ir.dtypes import Number
from nautilus.ir.expr import (
    COMPARISONS,
    SYMBOLS,
    Load,
    Op,
    Reduce,
    all_of,
    conjuncts,
    constant_value,
    exponent_of,
    loads,
    measure,
    shared_values,
    walk,
)
from nautilus.ir.index import Atom, Computed, Index, Quotient, Remainder, Var, index
from nautilus.ir.names import Namer, identifier
from nautilus.ir.node import Expr
from nautilus.ir.ordering import after_their_needs
from nautilus.ir.sizes import BySize, Size, plain
from nautilus.ir.tensor import Compute, Input, Program, Scatter, Tensor, in_order, with_own_reads

_LOOSEST_FIRST = (
    "where", "or", "and", "not", "lt le eq ne", "bitor", "bitxor", "bitand", "shl shr", "add sub",
    "mul div floordiv mod", "neg", "pow", "atom",
)  # fmt: skip
_BINDING = {name: level for level, names in enumerate(_LOOSEST_FIRST) for name in names.split()}
_MIRRORED = {"lt": ">", "le": ">="}
_LARGEST_PLAIN = 10_000  # operations, written out. Stored runs are found by their text, so this must stay.
_MOST_BRACKETS = 200  # that Python's parser takes
_DEEPEST_DEFINITION = 32


def to_notation(program: Program, brief: bool = False) -> str:
    """Equal graphs give equal text. Inputs and outputs keep their order, with the inputs first.

    `brief` is for reading: a stage is declared above its formula, and only if that leaves something open.
    """
    stages, names = _in_line_order(program.stages), dict(program.names)
    updated = {stage.old: names[stage] for stage in stages if stage.old}
    names |= updated
    namer = Namer([*names.values(), *(name for x in stages for name in x.axis_names.values())])
    sizes = {size: namer(identifier(size.name)) for size in program.dynamic}
    inputs = dict.fromkeys((*program.inputs, *(x for x in program.tensors if isinstance(x, Input))))
    lines = [f"{name} = {_dynamic(size)}" for size, name in sizes.items()]

    def declaration(tensor: Tensor) -> str:
        declared = tensor.dtype + _brackets(_Printer(tensor, names, sizes).extent(n) for n in tensor.shape)
        return f"{names[tensor]}: {f'inout[{declared}]' if tensor in updated else declared}"

    lines += map(declaration, inputs)
    lines += [""] if brief else [declaration(stage) for stage in stages if not stage.old]
    for stage in stages:
        printer = _Printer(stage.as_written, names, sizes)
        line = printer.line(stage, marked=True)
        if brief and not stage.old and (stage in program.outputs or not printer.is_evident(stage)):
            lines.append(declaration(stage))
        lines.append(line)
    read = {operand for stage in stages for operand in stage.operands}
    if program.outputs != tuple(stage for stage in stages if stage not in read and not stage.old):
        lines.append(f"outputs = {', '.join(names[output] for output in program.outputs) or '()'}")
    return "\n".join(lines) + "\n"


def fingerprint(outputs: Sequence[Tensor]) -> str:
    """Equal for graphs that differ in nothing but the names of their tensors, axes and sizes."""
    outputs = getattr(outputs, "results", outputs)
    names = {tensor: f"t{number}" for number, tensor in enumerate(in_order(outputs))}
    sizes = {size: f"n{number}" for number, size in enumerate(Program(tuple(outputs)).dynamic)}
    lines = [f"{name} = {_dynamic(size)}" for size, name in sizes.items()]
    for tensor, name in names.items():
        extents = [_Printer(tensor, names, sizes).extent(n) for n in tensor.shape]
        lines.append(f"{name}: {tensor.dtype}({', '.join(extents)}{',' * (len(extents) == 1)})")
    for stage in (tensor for tensor in names if isinstance(tensor, Compute)):
        axes = {axis: f"i{number}" for number, axis in enumerate(stage.as_written.axis_names)}
        lines.append(_Printer(stage.as_written, names, sizes, axes).line(stage))
        lines += [f"{names[stage]} overwrites {names.get(stage.old, 'an input')}"] if stage.old else []
    return "\n".join([*lines, *(names[output] for output in outputs)])


def index_text(value: Index, axes: Mapping[Var, str], sizes: Mapping[Size, str]) -> str:
    """Terms of equal weight stand in the order of `axes`."""
    return _Printer(Tensor("", (), "int32"), {}, sizes, axes)._index(value).text


def detached_text(right: str, custom: str) -> str:
    return f"custom_gradient({right}, {custom!r})" if custom else f"detach({right})"


def _in_line_order(stages: Sequence[Compute]) -> list[Compute]:
    """A line reads an input's old values only above the line that updates it."""

    def before(stage: Compute) -> list[Compute]:
        readers = (x for x in stages if stage.old in x.operands and x is not stage) if stage.old else ()
        return [*(x for x in stage.operands if isinstance(x, Compute)), *readers]

    ordered = list(after_their_needs(stages, before))
    position = {stage: number for number, stage in enumerate(ordered)}
    for stage in ordered:
        if any(position[other] > position[stage] for other in before(stage)):
            cause = (
                f"No order of lines lets {stage.name} and the updates in place read the values that they do."
            )
            raise DefinitionError(cause, "Copy the old values to a tensor of their own, and read that.")
    return ordered


def _dynamic(size: Size) -> str:
    usual = {"min": size.multiple_of, "multiple_of": 1}
    given = {"max": size.hi, "min": size.lo, "multiple_of": size.multiple_of}
    return f"dynamic({size.typical}{''.join(f', {k}={n}' for k, n in given.items() if n != usual.get(k))})"


def _brackets(parts: Iterable[str]) -> str:
    return f"[{', '.join(parts) or '()'}]"


def _nesting(text: str) -> int:
    return max(itertools.accumulate((sign in "([") - (sign in ")]") for sign in text))


@dataclass(frozen=True)
class _Spelling:
    text: str
    operand: Operand  # what the parser makes of the text
    outermost: str = "atom"
    chain: tuple[str, ...] = ()  # its words, if it ends in `a < b` or `a <= b`, which `b < c` could continue

    def within(self, name: str, tighter: bool = False) -> str:
        return self.text if _BINDING[self.outermost] >= _BINDING[name] + tighter else f"({self.text})"


def _becomes(spelling: _Spelling, node: Expr, conversion: Callable[[Operand, str], Expr]) -> bool:
    try:
        return conversion(spelling.operand, node.dtype) is node
    except DefinitionError:
        return False


def _is_cast(spelling: _Spelling, cast: Expr) -> bool:
    """Whether it gives `cast` with nothing written around what is cast."""
    is_flexible = isinstance(spelling.operand, Flexible)
    return spelling.operand is cast or (is_flexible and _becomes(spelling, cast, convert))


class _Printer:
    """Gives each node a short spelling, which becomes the node when converted to the node's type."""

    def __init__(
        self,
        tensor: Tensor,
        tensors: Mapping[Tensor, str],
        sizes: Mapping[Size, str],
        axes: Mapping[Var, str] | None = None,
    ) -> None:
        self.tensor, self.tensors, self.sizes = tensor, tensors, sizes
        self.axes = axes or (tensor.axis_names if isinstance(tensor, Compute) else {})
        self.short: dict[Expr, _Spelling] = {}
        self.definitions: dict[Expr, str] = {}

    @cached_property
    def hidden(self) -> set[str]:
        return {*self.axes.values(), *self.tensors.values(), *self.sizes.values()}

    def extent(self, extent: int) -> str:
        return self._index(index(extent)).text

    def line(self, stage: Compute, marked: bool = False) -> str:
        """`stage` is the tensor, of which this printer may have the twin that is as written.

        With `marked`, the words that change no value stand around the right side.
        """
        written, name = stage.as_written, self.tensors[stage]
        if isinstance(stage, Scatter):
            return self._scatter(stage)

        right = self._right_side(with_own_reads(stage))
        if marked and stage.any_order:
            right = f"any_order({right})"
        if marked and isinstance(stage, Detached):
            right = detached_text(right, stage.custom)
        return f"{name}{_brackets(self.axes[axis] for axis in written.axis)} = {right}"

    def is_evident(self, stage: Compute) -> bool:
        """Whether the line just printed gives the stage its shape, and the type float32, undeclared."""
        if isinstance(stage, Scatter) or stage.carried or stage.dtype != "float32":
            return False
        body, extents = stage.as_written.body, defaultdict(set)
        for read in loads(body):
            assert isinstance(read.source, Tensor)
            for subscript, extent in zip(read.indices, read.source.shape, strict=True):
                extents[subscript].add(extent)
        is_shaped = all(x.extent != 1 and extents[index(x)] == {x.extent} for x in stage.as_written.axis)
        return is_shaped and own_value(self.short[body].operand) is body

    def _scatter(self, stage: Scatter) -> str:
        put = stage.put
        for node in walk(*put.at):
            self.short[node] = self._shortest(node)
        _, inside = place_in(stage, [self.short[at].operand for at in put.at], guards_all=True)
        implied = conjuncts(truth_of(inside))
        left = self.tensors[stage] + _brackets(self.short[at].text for at in put.at)
        condition = all_of(part for part in conjuncts(put.where) if part not in implied)
        loops = self._loops(stage.updates) or " for once in range(1)"
        mask = f" if ({self._right_side(condition)})" if conjuncts(condition) else ""
        value = self._right_side(put.value)
        if put.dtype != stage.dtype and put.dtype != dtypes.arithmetic_type(stage.dtype):
            value = f"{put.dtype}({value})"
        return f"{left} {'+' * (put.merge == 'add')}= ({value}{loops}{mask})"

    def _loops(self, axes: Iterable[Var]) -> str:
        return "".join(f" for {self.axes[axis]} in range({self.extent(axis.extent)})" for axis in axes)

    def _right_side(self, body: Expr) -> str:
        if measure(body)[1] <= _LARGEST_PLAIN and _nesting(text := self._text(body, set())) <= _MOST_BRACKETS:
            return text
        to_name = set(shared_values(body, deepest=_DEEPEST_DEFINITION)) - {body}
        return self._text(body, to_name)

    def _text(self, body: Expr, to_name: set[Expr]) -> str:
        names = (name for count in itertools.count(1) if (name := f"t{count}") not in self.hidden)
        for node in walk(body):
            self.short[node] = spelling = self._shortest(node)
            if node in to_name:
                self.short[node] = _Spelling(next(names), spelling.operand)
                self.definitions[node] = f"{self.short[node].text} := {spelling.text}"
        steps = [*self._definitions_for(body), self._implied(body).text]
        return steps[0] if len(steps) == 1 else "(\n" + "".join(f"    {step},\n" for step in steps) + ")"

    def _definitions_for(self, part: Expr, axes: Sequence[Var] = ()) -> list[str]:
        """Each stands in the innermost reduction whose `axes` it uses, or else at the formula's start."""
        named = (node for node in walk(part) if node in self.definitions) if self.definitions else ()
        own = (node for node in named if node.vars <= part.vars)
        return [self.definitions[node] for node in own if not axes or not node.vars.isdisjoint(axes)]

    def _inside(self, reduction: Reduce, part: Expr, text: str) -> str:
        definitions = self._definitions_for(part, reduction.axes)
        return f"({', '.join(definitions)}, {text})" if definitions else text

    def _implied(self, node: Expr) -> _Spelling:
        """For a place that converts it to its type with no written cast."""
        return self.short[node] if _becomes(self.short[node], node, convert) else self._exact(node)

    def _exact(self, node: Expr) -> _Spelling:
        short = self.short[node]
        return short if short.operand is node else _Spelling(f"{node.dtype}({short.text})", node)

    def _shortest(self, node: Expr) -> _Spelling:
        if (number := constant_value(node)) is not None:
            return self._number(number, node.dtype)
        match node:
            case Index():
                return self._index(node)
            case Load():
                return self._load(node)
            case Op("where", (_, Load() as gather, _)) if self.short[gather].operand is node:
                return self.short[gather]
            case Op("cast", (inner,)):
                selects = isinstance(inner, Op) and inner.name in ("max", "min")
                spellings = self._spellings(inner) if selects or isinstance(inner, Reduce) else ()
                candidates = itertools.chain(spellings, [self.short[inner]])
                return next((each for each in candidates if _is_cast(each, node)), self._exact(inner))
        for spelling in self._spellings(node):
            is_open = isinstance(spelling.operand, Choice | Flexible)
            if spelling.operand is node or (is_open and _becomes(spelling, node, written_cast)):
                return spelling
        raise AssertionError(f"The notation cannot express {node}")

    def _spellings(self, node: Expr) -> Iterator[_Spelling]:
        """From the one with the fewest casts to the one with all of them."""
        parts = [(self.short[child], self._exact(child)) for child in node.children]
        name = node.name if isinstance(node, Op) else ""
        if 1 < (exponent := exponent_of(node)) <= LARGEST_EXPANDED_POWER:
            power = self._number(exponent, "int32")
            name, parts = "pow", [parts[1], (power, power)]
        for choice in itertools.product(*parts):
            with suppress(DefinitionError):
                if isinstance(node, Reduce):
                    yield self._reduction(node, *choice)
                else:
                    yield self._operator(name, choice)

    def _number(self, value: Number, dtype: str) -> _Spelling:
        if dtype in dtypes.FLOATS and math.isfinite(value):
            digits = (float(f"{value:.{count}g}") for count in range(1, 18))
            value = next(near for near in digits if dtypes.represent(near, dtype) == value)
            if value.is_integer() and abs(value) < 1e9 and repr(value) != "-0.0":
                value = int(value)
        text = repr(value)
        if text.lstrip("-") in self.hidden:
            text = text.replace("inf", "1e999").replace("nan", "(1e999 - 1e999)")
        return _Spelling(text, value, "neg" if text.startswith("-") else "atom")

    def _index(self, value: Index) -> _Spelling:
        if isinstance(value.atom, Computed):
            computed = value.atom.value
            is_implied = dtypes.arithmetic_type(common_type(self.short[computed].operand)) == computed.dtype
            return self._implied(computed) if is_implied else self._exact(computed)
        terms = [(weight, self._term(atom, abs(weight)), atom.vars) for atom, weight in plain(value).terms]
        terms.sort(key=lambda term: (-abs(term[0]), [axis not in term[2] for axis in self.axes], term[1]))
        parts = [(weight, text) for weight, text, _ in terms]
        if value.offset or not parts:
            parts.append((value.offset, str(abs(value.offset))))
        (sign, text), *rest = sorted(parts, key=lambda part: part[0] < 0)
        if sign < 0:
            text = f"-{text}" if text.isidentifier() else f"-({text})"
        text += "".join(f" {'-' if weight < 0 else '+'} {part}" for weight, part in rest)
        return _Spelling(
            text, value, "add" if rest else "atom" if isinstance(plain(value).atom, Var | Size) else "mul"
        )

    def _term(self, atom: Atom, weight: int) -> str:
        if isinstance(atom, Quotient | Remainder):
            symbol = "//" if isinstance(atom, Quotient) else "%"
            text = f"{self._index(atom.operand).within('mul')} {symbol} {atom.divisor}"
        elif isinstance(atom, BySize):
            left, right = (self._index(x).within("mul", x is atom.size) for x in (atom.operand, atom.size))
            text = f"{left} {SYMBOLS[atom.name]} {right}"
        elif isinstance(atom, Size):
            text = self.sizes[atom]
        else:
            assert isinstance(atom, Var)
            text = self.axes[atom]
        return text if weight == 1 else f"{text} * {weight}"

    def _load(self, node: Load) -> _Spelling:
        assert isinstance(node.source, Tensor)
        subscripts = [self.short[subscript] for subscript in node.indices]
        text = self.tensors[node.source] + _brackets(subscript.text for subscript in subscripts)
        return _Spelling(text, load(node.source, [subscript.operand for subscript in subscripts]))

    def _reduction(
        self, node: Reduce, condition: _Spelling, term: _Spelling, rank: _Spelling | None = None
    ) -> _Spelling:
        mask = (
            f" if {self._inside(node, node.where, condition.within('or'))}" if conjuncts(node.where) else ""
        )
        ranges = [ReductionRange(axis) for axis in node.axes]
        built = reduction(node.kind, term.operand, ranges, condition.operand, rank.operand if rank else None)
        generator = f"{self._inside(node, node.term, term.text)}{self._loops(node.axes)}{mask}"
        return _Spelling(
            f"{node.kind}(({generator}), rank={rank.text})" if rank else f"{node.kind}({generator})", built
        )

    def _operator(self, name: str, parts: Sequence[_Spelling]) -> _Spelling:
        built = apply(name, *(part.operand for part in parts))
        first, last = parts[0], parts[-1]
        if name == "where":
            return _Spelling(f"{parts[1].within('or')} if {first.within('or')} else {last.text}", built, name)
        if name in ("neg", "not"):
            sign = "-" if name == "neg" else "not "
            return _Spelling(sign + first.within(name, tighter=True), built, name)
        if name not in SYMBOLS:
            return _Spelling(f"{name}({', '.join(part.text for part in parts)})", built)
        left = first.within(name, tighter=name in (*COMPARISONS, "pow"))
        right = last.within(name, tighter=True)
        text = f"{left} {SYMBOLS[name]} {right}"
        if name in _MIRRORED:
            mirrored = f"{right} {_MIRRORED[name]} {left}" if isinstance(first.operand, Number) else text
            return _Spelling(mirrored, built, name, (left, SYMBOLS[name], right))
        if name == "and" and last.chain:
            if first.chain[-1:] == last.chain[:1]:
                words = first.chain + last.chain[1:]
                return _Spelling(" ".join(words), built, name, words)
            return _Spelling(text, built, name, (left, "and", *last.chain))
        return _Spelling(text, built, name)
