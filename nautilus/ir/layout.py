"""Layouts: which thread holds which element of a tile, and where shared memory keeps it.

A scheduled loop nest is a layout. Cut an axis of 128 into two warps, four strips, four lanes and four
neighbours, and its place is

    i = thread // 128 * 64 + strip * 16 + thread // 8 % 4 * 4 + element

Each term is a digit: a hardware unit, an extent and a stride. `strip` and `element` are loops that one thread
walks through. A part of the thread index that no axis uses means replication.

A place is an `Index`, so one formula serves for code (`substitute`) and for pictures (`evaluate`).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from nautilus.ir.expr import TRUE, all_of, conjuncts, substitute
from nautilus.ir.index import Atom, Index, Quotient, Remainder, Var, flatten, index
from nautilus.ir.node import Expr

CHUNK_BYTES = 16  # the widest access, and the unit that a swizzle moves
BANK_ROW_BYTES = 128
SWIZZLE_SPANS = (32, 64, 128)  # bytes, that TMA and wgmma take
MOST_ELEMENTS_IN_REGISTERS = 512  # of one thread's array; a larger one lives in memory whatever is done


class ThreadVar(Var):
    """threadIdx along dimension 0, 1 or 2, or with None the thread's number in its block.

    A stage may use fewer threads than the block has; those past `extent` are idle in its statements.
    """

    def __init__(self, name: str, extent: int, dimension: int | None) -> None:
        super().__init__(name, extent)
        self.dimension = dimension


def is_thread_part(atom: Atom) -> bool:
    return all(isinstance(var, ThreadVar) for var in atom.vars)


@dataclass(frozen=True)
class ThreadDigit:
    """`var // step % extent`."""

    var: ThreadVar
    step: int
    extent: int

    @staticmethod
    def of(atom: Atom) -> ThreadDigit | None:
        extent = atom.hi + 1
        if isinstance(atom, Remainder) and atom.operand.atom:
            atom = atom.operand.atom
        match atom:
            case ThreadVar():
                return ThreadDigit(atom, 1, extent)
            case Quotient(Index(atom=ThreadVar() as var), step):
                return ThreadDigit(var, step, extent)
        return None

    @property
    def bits(self) -> list[ThreadDigit]:
        """The same, cut into halves as far as that goes."""
        if self.extent % 2 or self.extent == 2:
            return [self]
        return [
            ThreadDigit(self.var, self.step, 2),
            *ThreadDigit(self.var, 2 * self.step, self.extent // 2).bits,
        ]


@dataclass(frozen=True)
class Digit:
    unit: Literal["warp", "lane", "thread", "register"]
    extent: int
    stride: int


@dataclass(frozen=True, eq=False)
class Layout:
    places: Mapping[Var, Index]  # for each axis, a function of thread variables and `loops`
    loops: tuple[Var, ...] = ()  # outermost first
    unrolled: frozenset[Var] = frozenset()
    vector: Var | None = None  # the innermost loop, if its accesses should become one
    active: Expr = TRUE  # false for a thread and iteration that have no element

    @property
    def thread_vars(self) -> list[ThreadVar]:
        used = {var for place in self.places.values() for var in place.vars if isinstance(var, ThreadVar)}
        return sorted(used, key=lambda var: var.serial)

    @property
    def slots(self) -> int:
        """How many elements fall to one thread."""
        return math.prod(loop.most for loop in self.loops)

    def only(self, axes: Collection[Var]) -> Layout:
        """The projection onto some of the axes."""
        places = {axis: place for axis, place in self.places.items() if axis in axes}
        loops = tuple(loop for loop in self.loops if any(loop in place.vars for place in places.values()))
        used = frozenset().union(*(place.vars for place in places.values()))
        active = all_of(part for part in conjuncts(self.active) if part.vars <= used)
        return Layout(places, loops, self.unrolled, self.vector if self.vector in loops else None, active)

    def vectorized(self, loop: Var, width: int) -> Layout:
        """With `width` neighbouring iterations of `loop` as the vector."""
        outer, vector = Var(loop.name, loop.extent // width), Var("element", width)
        split = {loop: outer * width + vector}
        places = {axis: at.substitute(split) for axis, at in self.places.items()}
        loops = (*(outer if other is loop else other for other in self.loops), vector)
        return Layout(places, loops, self.unrolled | {outer}, vector, substitute(self.active, split))

    def joined(self, outer: Var, inner: Var) -> tuple[Layout, Var]:
        """With one loop in the place of these two, and that loop."""
        both = Var(inner.name, outer.extent * inner.extent)
        digits = {outer: both // inner.extent, inner: both % inner.extent}
        places = {axis: at.substitute(digits) for axis, at in self.places.items()}
        loops = tuple(both if loop is inner else loop for loop in self.loops if loop is not outer)
        return Layout(places, loops, self.unrolled | {both}, None, substitute(self.active, digits)), both

    def in_digits(self) -> Layout:
        """With a loop of its own for each digit that the places take of a loop, in the same registers."""
        atoms = [atom for place in self.places.values() for atom in place.atoms()]
        loops, values = list[Var](), {}
        for loop in self.loops:
            cuts = (x for x in atoms if isinstance(x, Quotient | Remainder) and x.vars == {loop})
            ends = {
                x.divisor * math.prod(y.divisor for y in x.operand.atoms() if isinstance(y, Quotient))
                for x in cuts
            }
            strides = sorted({1, loop.extent, *ends}, reverse=True)
            if len(strides) > 2 and not any(a % b for a, b in itertools.pairwise(strides)):
                own = [
                    Var(f"{loop.name}_{n}", a // b) for n, (a, b) in enumerate(itertools.pairwise(strides))
                ]
                values[loop] = flatten(own, (digit.extent for digit in own))
                loops += own
            else:
                loops.append(loop)
        places = {axis: place.substitute(values) for axis, place in self.places.items()}
        is_regular = all(x in loops or is_thread_part(x) for place in places.values() for x, _ in place.terms)
        if not (values and is_regular):
            return self
        return Layout(places, tuple(loops), frozenset(loops), None, substitute(self.active, values))

    def slot(self, coordinates: Sequence[Index]) -> Index | None:
        """Which of a thread's registers holds `coordinates`; None if that might be another thread's."""
        if list(coordinates) == list(self.places.values()):
            return flatten(self.loops, (loop.most for loop in self.loops))
        digits: dict[Atom, Index] = {}
        for place, coordinate in zip(self.places.values(), coordinates, strict=True):
            rest = coordinate - place.part(is_thread_part) - place.offset
            for loop, stride in place.terms:
                if not is_thread_part(loop):
                    digits[loop], rest = rest // stride, rest % stride
                    if loop not in self.loops or digits[loop].lo < 0 or digits[loop].hi > loop.hi:
                        return None
            if rest is not index(0):
                return None
        return flatten((digits.get(loop, 0) for loop in self.loops), (loop.most for loop in self.loops))

    def digits(self, axis: Var, block: Sequence[int], warp_size: int) -> list[Digit]:
        """The axis's digits from the largest stride down, with thread digits cut where warps meet."""
        found: list[Digit] = []
        for atom, stride in self.places[axis].terms:
            digit, extent = ThreadDigit.of(atom), atom.hi - atom.lo + 1
            if digit is None:
                shared_out = any(isinstance(var, ThreadVar) for var in atom.vars)
                found.append(Digit("thread" if shared_out else "register", extent, stride))
                continue
            step = digit.step * math.prod(block[: digit.var.dimension or 0])
            lanes = math.gcd(extent, warp_size // step) if warp_size % step == 0 else 1
            unit: Literal["warp", "thread"] = "thread" if step * lanes % warp_size else "warp"
            found += [Digit(unit, extent // lanes, stride * lanes), Digit("lane", lanes, stride)]
        return [digit for digit in found if digit.extent > 1]


@dataclass(frozen=True)
class Storage:
    """How a tile lies in shared memory.

    A swizzle cuts the rows into panels `swizzle` bytes wide, stored one after another, and within a panel
    moves each 16-byte chunk by an XOR with its row, so that a column is spread over all banks. This is also
    the arrangement that TMA writes and the tensor cores read.
    """

    order: tuple[int, ...]  # the tile's axes from the slowest to the fastest
    padding: int = 0  # elements after each row
    swizzle: int = 0  # 0, 32, 64 or 128

    def shape(self, tile_shape: Sequence[int]) -> tuple[int, ...]:
        *rows, length = [tile_shape[axis] for axis in self.order] or [1]
        return (*rows, length + self.padding)

    def offset(self, coordinates: Sequence[Index], tile_shape: Sequence[int], element_bytes: int) -> Index:
        *rows, length = self.shape(tile_shape)
        *row_coordinates, column = [coordinates[axis] for axis in self.order] or [index(0)]
        row = flatten(row_coordinates, rows)
        if not self.swizzle:
            return row * length + column
        width, chunk = self.swizzle // element_bytes, CHUNK_BYTES // element_bytes
        twist = row // (BANK_ROW_BYTES // self.swizzle) % (width // chunk)
        panel_row = column // width * math.prod(rows) + row
        return panel_row * width + (column % width // chunk ^ twist) * chunk + column % chunk


def thread_digits(places: Iterable[Index]) -> list[ThreadDigit]:
    """The parts of the thread index that `places` use. An irregular use counts as all of its variable."""
    found: dict[ThreadDigit, None] = {}
    for place in places:
        for atom, _ in place.terms:
            whole = (ThreadDigit(var, 1, var.extent) for var in atom.vars if isinstance(var, ThreadVar))
            digit = ThreadDigit.of(atom)
            found.update(dict.fromkeys([digit] if digit else whole))
    return sorted(found, key=lambda digit: (digit.var.dimension or 0, digit.step))
