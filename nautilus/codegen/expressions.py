"""Prints scalar expressions. The C++ type of each piece is exactly the expression's type."""

import math

import numpy as np

from nautilus.codegen.addresses import Addresses
from nautilus.codegen.dialect import TYPES, Dialect
from nautilus.codegen.indices import IndexPrinter, integer
from nautilus.codegen.names import Names
from nautilus.codegen.syntax import Code, call, conditional, infix, number, prefix
from nautilus.codegen.uniformity import ELECTED
from nautilus.ir import dtypes
from nautilus.ir.bit_fields import BitField
from nautilus.ir.expr import (
    APPROXIMATE,
    COMPARISONS,
    LOGICAL,
    SYMBOLS,
    TRUE,
    Const,
    Load,
    Named,
    Op,
    cast,
    constant_value,
    walk,
)
from nautilus.ir.field_pairs import FieldPair
from nautilus.ir.index import Index
from nautilus.ir.node import Expr
from nautilus.ir.spans import fits, span, spans, unwrapped
from nautilus.ir.thread import Buffer

_INFIX = SYMBOLS | {"and": "&&", "or": "||"}
_EAGER = {"and": "&", "or": "|"}
_PREFIX = {"neg": "-", "not": "!"}
_MIRRORED = {"<": ">", "<=": ">="}
_ADD_NOTHING = ("mul", "div", "fma", "exp", "exp2", "sqrt", "rsqrt", "erf", *APPROXIMATE, *COMPARISONS)


class ExpressionPrinter:
    def __init__(self, dialect: Dialect, names: Names) -> None:
        self.dialect, self.names = dialect, names
        self.indices = IndexPrinter(names, self.code)
        self.addresses = Addresses(names, self.indices)

    def code(self, x: Expr, may_be_added: bool = True) -> Code:
        """A product that `may_be_added` to something is printed so that the compiler cannot fuse the two."""
        match x:
            case Index():
                return self.indices.value(x)
            case Const(value):
                return literal(value, x.dtype)
            case Named():
                return call("elect_one") if x is ELECTED else Code(self.names[x])
            case Load(Buffer() as buffer, (offset,)):
                return self.addresses.element(buffer, offset)
            case Op("cast") if field := BitField.converted_by(x):
                return convert(self._bit_field(field), "float32", x.dtype)
            case Op("cast", (operand,)) if x.dtype == "bfloat16" and _is_exact_as_float(operand):
                return convert(convert(self.code(operand), operand.dtype, "float32"), "float32", x.dtype)
            case Op("cast", (Op("cast", (wide,)) as half,)) if (
                half.dtype == "bfloat16" and x.dtype == wide.dtype == "float32"
            ):
                return call("round_bfloat16", self.code(wide, may_be_added=False))
            case Op("cast", (operand,)):
                return convert(self.code(operand, may_be_added=False), operand.dtype, x.dtype)
            case Op("where", (condition, Op("cast", (wide,)), Const(value))) if _is_rounded(wide, x):
                # Choosing before rounding lets two neighbours be rounded by one instruction.
                chosen = conditional(self.code(condition), self.code(wide, False), literal(value, wide.dtype))
                return convert(chosen, wide.dtype, x.dtype)
            case Op("where", operands):
                return conditional(*(self.code(operand, may_be_added) for operand in operands))
            case Op():
                return self._operation(x, may_be_added)
        raise AssertionError(f"{x} does not belong in Thread IR")

    def function_for(self, x: Op, may_be_added: bool = True) -> str | None:
        """None where one of C's own signs means the same."""
        if x.dtype in dtypes.INTEGERS and _is_defined_in_c(x):
            return None
        calls, dtype = self.dialect.calls, x.operands[0].dtype
        unfused = calls.get(("unfused_mul", dtype)) if x.name == "mul" and may_be_added else None
        return unfused or calls.get((x.name, dtype))

    def _bit_field(self, field: BitField) -> Code:
        operands = field.operands[: 2 if constant_value(field.zero) == 0 else 3]
        form = f"{field.width}, {field.flip}" if field.flip else field.width
        return call(f"bit_field<{form}>", *map(self.code, operands))

    def word(self, array: Buffer, number: Index) -> Code:
        return Code(f"as_words({self.names[array]})[{self.indices.subscript(number)}]")

    def pair(self, pairs: FieldPair, dtype: str) -> Code:
        field = pairs.field
        word = self.word(*pairs.word) if isinstance(pairs.word, tuple) else self.code(pairs.word)
        form = ", ".join(map(str, [TYPES[dtype], field.width, *[field.flip] * bool(field.flip)]))
        zero = [field.zero] * (constant_value(field.zero) != 0)
        code = call(f"field_pair<{form}>", word, *map(self.code, (*pairs.shifts, *zero)))
        code = call("scale_pair", code, self.code(pairs.scale)) if pairs.scale else code
        return code if pairs.when is TRUE else conditional(self.code(pairs.when), code, number("0"))

    def _operation(self, x: Op, may_be_added: bool) -> Code:
        own_type = x.operands[0].dtype
        wide_type = dtypes.arithmetic_type(own_type)
        if own_type != wide_type and x.name not in LOGICAL:  # the narrow types have no operators
            widened = tuple(cast(operand, dtypes.arithmetic_type(operand.dtype)) for operand in x.operands)
            if x.name in COMPARISONS:
                return self.code(Op(x.name, widened, "bool"))
            return convert(self.code(Op(x.name, widened, wide_type)), wide_type, x.dtype)

        operands = [self.code(operand, x.name not in _ADD_NOTHING) for operand in x.operands]
        if function := self.function_for(x, may_be_added):
            return call(function, *operands)
        if x.name in _PREFIX:
            return prefix(_PREFIX[x.name], *operands)
        left, right = operands
        sign = _EAGER[x.name] if x.name in _EAGER and _tests_floats(x) else _INFIX[x.name]
        if sign in _MIRRORED and constant_value(x.operands[0]) is not None:
            return infix(right, _MIRRORED[sign], left)
        return infix(left, sign, right)


def literal(value: dtypes.Number, dtype: str) -> Code:
    if dtype == "bool":
        return Code("true" if value else "false")
    if dtype in dtypes.INTEGERS:
        return convert(integer(int(value), dtype == "int64"), dtypes.arithmetic_type(dtype), dtype)
    if math.isfinite(value):
        if dtype == "float64":
            return number(repr(value))
        return convert(number(f"{np.float32(value)!s}f"), "float32", dtype)
    special = call("not_a_number" if math.isnan(value) else "infinity")
    return convert(prefix("-", special) if value < 0 else special, "float32", dtype)


def convert(code: Code, source: str, target: str) -> Code:
    if source == target:
        return code
    if source in dtypes.NARROW_FLOATS:
        return convert(call("float", code), "float32", target)
    if target == "bool":
        return infix(code, "!=", number("0"))
    if target in ("bfloat16", *dtypes.FLOAT8) and source in ("float64", "int64", "int32"):
        code = call("round_to_odd", code)
    elif target in dtypes.NARROW_FLOATS and (source, target) != ("float64", "float16"):
        code = convert(code, source, "float32")
    elif source in dtypes.FLOATS and target in dtypes.INTEGERS:
        wide_type = dtypes.arithmetic_type(target)
        return convert(call(f"saturate_cast<{TYPES[wide_type]}>", code), wide_type, target)
    return call(TYPES[target], code)


def _tests_floats(x: Expr) -> bool:
    """Whether it compares floats, and then only what is at hand, so that && and || would be idle branches."""
    match x:
        case Op("not" | "and" | "or", (first, *rest)):
            return _tests_floats(first) and all(map(_is_at_hand, walk(*rest)))
        case Op(name, (first, _)) if name in COMPARISONS:
            return first.dtype in dtypes.FLOATS
    return False


def _is_at_hand(x: Expr) -> bool:
    match x:
        case Load(Buffer() as buffer, (offset,)):
            return buffer.scope == "local" and offset.lo >= 0 and offset.hi < buffer.size
        case Op(name):
            return name in (*COMPARISONS, *LOGICAL, "cast")
    return x is not ELECTED


def _is_exact_as_float(x: Expr) -> bool:
    return x.dtype in dtypes.INTEGERS and max(map(abs, span(x))) <= 2**24


def _is_rounded(wide: Expr, narrow: Expr) -> bool:
    return wide.dtype == "float32" and narrow.dtype in dtypes.HALVES


def _is_defined_in_c(x: Op) -> bool:
    """Whether an integer operation is sure to stay clear of overflow and of overlong shifts."""
    if x.name == "shr":
        lo, hi = span(x.operands[1])
        return lo >= 0 and hi < 8 * dtypes.size_of(x.dtype)
    exact = unwrapped(x, spans({}, *x.operands)) if x.name in ("add", "sub", "mul") else None
    return exact is not None and fits(exact, x.dtype)
