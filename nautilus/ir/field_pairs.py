"""A loop that unpacks bit fields into 16-bit floats, in a form that works on two at once.

    for element < 16:
        weight[element] = bfloat16(((W[element // 2] >> 4 * (element % 2) & 15) - zero) * scale)

The difference is exact in 16 bits and the product in 32, so arithmetic on pairs gives the very same bits.
"""

from __future__ import annotations

from dataclasses import dataclass

from nautilus.ir import dtypes, expr, intervals
from nautilus.ir.bit_fields import BitField
from nautilus.ir.expr import TRUE, Load, Op, op
from nautilus.ir.index import Index, Var
from nautilus.ir.node import Expr
from nautilus.ir.spans import span
from nautilus.ir.thread import Buffer, Statement, Store

_WORD_BYTES = 4


@dataclass(frozen=True)
class FieldPair:
    """What one turn of the loop over `pair` does."""

    store: Store
    pair: Var
    target: Index  # counted in words
    word: Expr | tuple[Buffer, Index]  # a value, or the number of a word in an array of bytes
    shifts: tuple[Expr, Expr]
    field: BitField  # the first
    scale: Expr | None
    when: Expr  # elsewhere both are 0

    @property
    def arrays(self) -> list[Buffer]:
        """Those that are taken as words, and so must be aligned."""
        return [self.store.buffer, *(self.word[:1] if isinstance(self.word, tuple) else ())]

    @staticmethod
    def of(store: Statement, element: Var) -> FieldPair | None:
        if not (
            isinstance(store, Store) and store.buffer.scope == "local" and store.buffer.dtype in dtypes.HALVES
        ):
            return None
        if element.is_dynamic or element.lo or element.extent % 2:
            return None
        pair = Var("pair", element.extent // 2)
        places = [{element: pair * 2 + number} for number in range(2)]
        start, following = (store.offset.substitute(place) for place in places)
        first, second = (_Unpacking.of(expr.substitute(store.value, place)) for place in places)
        if not (first and second and following is start + 1 and start.alignment % 2 == 0):
            return None
        (word, shift), (other, other_shift) = _in_word(first.field), _in_word(second.field)
        if word != other or first.common != second.common:
            return None
        return FieldPair(
            store, pair, start // 2, word, (shift, other_shift), first.field, first.scale, first.when
        )


@dataclass(frozen=True)
class _Unpacking:
    field: BitField
    scale: Expr | None
    when: Expr

    @staticmethod
    def of(value: Expr) -> _Unpacking | None:
        half, when = value.dtype, TRUE
        if isinstance(value, Op) and value.name == "where" and value.operands[2] is expr.const(0, half):
            when, value, _ = value.operands
        readings: list[tuple[Expr, Expr | None]] = [(value, None)]
        match value:
            case Op("cast", (Op("mul", (left, right)),)) if left.dtype == "float32":
                readings = [(left, expr.cast(right, half)), (right, expr.cast(left, half))]
        for converted, scale in readings:
            is_narrow = scale is None or (expr.cast(scale, "float32") in value.children[0].children)
            if is_narrow and (field := _converted(converted, half)) and _is_exact(field, half):
                return _Unpacking(field, scale, when)
        return None

    @property
    def common(self) -> tuple[object, ...]:
        return self.field.width, self.field.flip, self.field.zero, self.scale, self.when


def _converted(value: Expr, half: str) -> BitField | None:
    """Through any casts between float32 and the 16-bit type."""
    while isinstance(value, Op) and value.name == "cast" and value.dtype in ("float32", half):
        if field := BitField.converted_by(value):
            return field
        (value,) = value.operands
    return None


def _is_exact(field: BitField, half: str) -> bool:
    """Whether the field fits the type's fraction, and the type holds all that is added or results."""
    whole, largest = 1 << intervals.of_type(half).bits, (1 << field.width) - 1
    ends = (start - zero for start in (0, largest, whole // 2 + largest) for zero in span(field.zero))
    return largest < whole // 2 and max(map(abs, ends)) <= whole


def _in_word(field: BitField) -> tuple[Expr | tuple[Buffer, Index], Expr]:
    """A byte of an array in registers is taken from its word, which saves cutting it out."""
    match field.word:
        case Op("cast", (Load(Buffer(scope="local") as array, (offset,)),)) if array.nbytes == array.size:
            if array.size % _WORD_BYTES == 0 and span(field.shift)[1] + field.width <= 8:
                return (array, offset // _WORD_BYTES), op("add", field.shift, offset % _WORD_BYTES * 8)
    return field.word, field.shift
