"""Small integers that are cut out of a word and converted to float, as quantized weights are.

    float32((W[j, k // 2] >> 4 * (k % 2) & 15) - zero[j])

The printer spells such a value without a conversion instruction, and the cost model counts it so.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Op, constant_value, op
from nautilus.ir.index import Index, index
from nautilus.ir.node import Expr
from nautilus.ir.spans import span

_WIDEST, _LARGEST_ZERO = 8, 2**12
_NOTHING = index(0)


@dataclass(frozen=True)
class BitField:
    """`((word >> shift & 2**width - 1) ^ flip) - zero`"""

    word: Expr
    shift: Expr
    width: int
    flip: int = 0  # a signed field has its top bit flipped, and that bit as its zero
    zero: Expr = _NOTHING

    @staticmethod
    def converted_by(node: Expr) -> BitField | None:
        match node:
            case Op("cast", (value,)) if node.dtype in ("float32", *dtypes.HALVES):
                field = _with_zero(value) if value.dtype in ("int32", "int8", "uint8") else None
                return field if field and field._is_in_range else None
        return None

    @property
    def operands(self) -> tuple[Expr, Expr, Expr]:
        return self.word, self.shift, self.zero

    @property
    def _is_in_range(self) -> bool:
        first, last = span(self.shift)
        return first >= 0 and last + self.width <= 32 and max(map(abs, span(self.zero))) <= _LARGEST_ZERO


def _with_zero(value: Expr) -> BitField | None:
    match value:
        case Op("sub", (left, zero)) if field := _with_zero(left):
            return replace(field, zero=zero if field.zero is _NOTHING else op("add", zero, field.zero))
        case Op("cast", (inner,)) if inner.dtype == "int8" and value.dtype == "int32":
            return _with_zero(inner)
    if value.dtype == "int8":
        return BitField(expr.cast(value, "int32"), _NOTHING, 8, 128, index(128))
    return _unsigned(value)


def _unsigned(value: Expr) -> BitField | None:
    match value:
        case Op("bitxor", (left, right)) if (field := _unsigned(left)) and (flip := constant_value(right)):
            return replace(field, flip=field.flip ^ int(flip)) if 0 < flip < 2**field.width else None
        case Op("bitand", (left, right)) if width := _exponent(right, plus=1):
            return BitField(*_shifted(left), width)
        case Op("mod", (left, right)) if width := _exponent(right):
            return BitField(*_shifted(left), width)
        case Op("where", (condition, *choices)) if value.dtype == "int32" and not expr.loads(condition):
            one, other = map(_unsigned, choices)
            if one and other and replace(one, shift=other.shift) == other:
                return replace(one, shift=op("where", condition, one.shift, other.shift))
            return None
    word, shift = _shifted(expr.cast(value, "int32"))
    is_byte = isinstance(word, Op) and word.name == "cast" and word.operands[0].dtype == "uint8"
    dropped = shift.offset if isinstance(shift, Index) and not shift.terms else -1
    return BitField(word, shift, 8 - dropped) if is_byte and 0 <= dropped < 8 else None


def _shifted(value: Expr) -> tuple[Expr, Expr]:
    match value:
        case Op("shr", (word, shift)):
            return word, shift
        case Op("floordiv", (word, divisor)) if shift_count := _exponent(divisor):
            return word, index(shift_count)
    return value, _NOTHING


def _exponent(value: Expr, plus: int = 0) -> int | None:
    """n, if the constant `value + plus` is 2ⁿ and no more than a byte's range."""
    number = int(constant_value(value) or 0) + plus
    return number.bit_length() - 1 if 0 < number <= 2**_WIDEST and number.bit_count() == 1 else None
