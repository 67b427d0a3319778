"""The tensor-core instructions, as data. A row of `MATRIX_FORMS` is one instruction on one kind of operand.

The lowering, the printer, the cost model and the pictures know no more of them than stands here.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from nautilus.ir import dtypes
from nautilus.ir.index import Index, IndexLike, Var, index

DEPTH_BYTES = 32  # of each operand's row, in one instruction
COLUMN_STEP = 8
_WORD_BYTES = 4
_NEWEST = 1000


class Gpu(Protocol):
    """What the table needs to know of a `Target`."""

    @property
    def arch(self) -> int: ...

    @property
    def tensor_lanes(self) -> int: ...

    @property
    def title(self) -> str: ...


@dataclass(frozen=True)
class MatrixUnit:
    name: str
    warps: int  # that issue one instruction together, each for 16 rows
    most_columns: int  # in one instruction
    architectures: range
    needs: str

    @property
    def rows(self) -> int:
        return 16 * self.warps

    def is_on(self, target: Gpu) -> bool:
        return target.arch in self.architectures

    def find(self, a: str, b: str | None = None) -> MatrixForm | None:
        """Its row for operands of these types."""
        own = (form for form in MATRIX_FORMS if form.unit is self)
        return next((form for form in own if {a, b or a} <= set(form.operands)), None)

    def form(self, a: str, b: str | None = None) -> MatrixForm:
        """For operands that are known to have one."""
        form = self.find(a, b)
        assert form, f"{self.name} does not multiply {a} by {b}"
        return form


def in_square(lane: IndexLike, element: Var) -> tuple[Index, Index]:
    """The row and the column of a lane's elements, in the square of 8 rows that all fragments are made of."""
    return index(lane) // 4 % 8, index(lane) % 4 * element.extent + element


@dataclass(frozen=True)
class Fragment:
    """A warp's share of one matrix: so many squares `down` and `across`, with a lane's `run` of each."""

    down: int
    across: int
    run: int

    def digits(self, across: str = "across") -> tuple[Var, Var, Var]:
        """New variables that count through a lane's elements, in the order of its registers."""
        return Var(across, self.across), Var("half", self.down), Var("element", self.run)

    def place(self, lane: IndexLike, digits: tuple[Var, Var, Var]) -> tuple[Index, Index]:
        across, down, element = digits
        row, column = in_square(lane, element)
        return down * 8 + row, across * 4 * self.run + column


@dataclass(frozen=True)
class MatrixForm:
    unit: MatrixUnit
    operands: tuple[str, ...]  # each of the two may have any of these types; float32 is taken as TF32
    accumulator: str
    pipe: str  # its name in the cost model
    rate: float  # of multiply-adds, where 16-bit floats have 1
    since: int = 80  # the first architecture that has it
    reads_across: bool = False  # whether the rows of a shared tile may run across the sum, at no cost
    sum_bits: int = 24  # that it keeps as it adds

    @property
    def size(self) -> int:
        return dtypes.size_of(self.operands[0])

    @property
    def depth(self) -> int:
        return DEPTH_BYTES // self.size

    @property
    def a(self) -> Fragment:
        return Fragment(2, 2, _WORD_BYTES // self.size)

    @property
    def b(self) -> Fragment:
        """Of the operand's transpose, whose rows run along the sum too."""
        return Fragment(1, 2, _WORD_BYTES // self.size)

    @property
    def sums(self) -> Fragment:
        return Fragment(2, 1, 2)

    def steps(self, name: str, terms: int, interleaved: int = 1) -> tuple[Var, Var]:
        """New variables that count through the instructions for so many terms."""
        return Var(f"{name}_step", terms // (self.depth * interleaved)), Var(f"{name}_turn", interleaved)

    def along(self, lane: IndexLike, steps: tuple[Var, Var], digits: tuple[Var, Var, Var]) -> Index:
        """Which term a lane's element of either operand is.

        A sum takes its terms in any order. So where several instructions are interleaved, a lane may have
        neighbouring terms for all of them, if it has so in both operands.
        """
        (step, turn), (half, _, element) = steps, digits
        if turn.extent == 1:
            return step * self.depth + self.b.place(lane, digits)[1]
        run = (turn * half.extent + half) * element.extent + element
        return (step * 4 + index(lane) % 4) * (run.hi + 1) + run

    def column_step(self, columns: int) -> int:
        """Of which the columns of a warp must be a multiple. wgmma has fewer shapes for integers."""
        is_coarse = self.unit.warps > 1 and self.accumulator in dtypes.INTEGERS and columns > 32
        return COLUMN_STEP * (1 + is_coarse)

    def is_on(self, target: Gpu) -> bool:
        return self.unit.is_on(target) and target.arch >= self.since

    def lanes(self, target: Gpu) -> float:
        """The multiply-adds that an SM starts each cycle. A GeForce halves only the rate of float sums."""
        is_spared = "GeForce" in target.title and self.accumulator in dtypes.INTEGERS
        return target.tensor_lanes * self.rate * (1 + is_spared)


MMA = MatrixUnit("mma", 1, 8, range(80, _NEWEST), "sm_80 or newer")
WGMMA = MatrixUnit("wgmma", 4, 256, range(90, 91), "a Hopper GPU (sm_90)")
MATRIX_UNITS = {unit.name: unit for unit in (MMA, WGMMA)}

_FLOAT8, _BYTES = tuple(dtypes.FLOAT8), ("int8", "uint8")
# fmt: off
MATRIX_FORMS = (
    MatrixForm(MMA,   ("float16",),  "float32", "tensor", 1, reads_across=True),
    MatrixForm(MMA,   ("bfloat16",), "float32", "tensor", 1, reads_across=True),
    MatrixForm(MMA,   ("float32",),  "float32", "tf32",   0.5),
    MatrixForm(MMA,   _FLOAT8,       "float32", "fp8",    2, since=89, sum_bits=14),
    MatrixForm(MMA,   _BYTES,        "int32",   "int8",   2, sum_bits=32),
    MatrixForm(WGMMA, ("float16",),  "float32", "tensor", 1, reads_across=True),
    MatrixForm(WGMMA, ("bfloat16",), "float32", "tensor", 1, reads_across=True),
    MatrixForm(WGMMA, ("float32",),  "float32", "tf32",   0.5),
    MatrixForm(WGMMA, _FLOAT8,       "float32", "fp8",    2, sum_bits=14),
    MatrixForm(WGMMA, _BYTES,        "int32",   "int8",   2, sum_bits=32),
)
# fmt: on


def has_tma(target: Gpu) -> bool:
    """Later GPUs have one too, but Nautilus's use of it has been checked on Hopper alone."""
    return target.arch == 90
