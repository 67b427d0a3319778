"""How a read walks through memory: which axes it uses, with which strides, and which axes it pairs up.

A reshape moves no data, so an access is normalised to the shape in which its subscripts are simplest:

    X[m // 8, m % 8, k]  of [4, 8, 16]   is   [m, k]        of [32, 16]
    W[k, h * 64 + d]     of [16, 256]    is   [k, h, d]     of [16, 4, 64], around d
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from nautilus.ir.expr import Load, as_index, substitute
from nautilus.ir.index import (
    Atom,
    Fused,
    Index,
    Quotient,
    Remainder,
    Var,
    flatten,
    index,
    separate,
    unflatten,
    unfuse,
)
from nautilus.ir.sizes import BySize, extent_of
from nautilus.ir.tensor import Tensor

MAX_BOX_RANK = 5  # of a tensor that TMA moves boxes of
MAX_BOX_EXTENT = 256
_FAR = 8  # elements; a stride of as many leaves its sector


@dataclass(frozen=True)
class Access:
    """Subscripts into a row-major array of `shape`."""

    subscripts: tuple[Index, ...]
    shape: tuple[int, ...]

    @staticmethod
    def of(read: Load) -> Access:
        """Neighbouring dimensions that hold the digits of one index become one."""
        assert isinstance(read.source, Tensor)
        subscripts, shape = list[Index](), list[int]()
        for at, extent in zip(read.indices, read.source.shape, strict=True):
            while subscripts and _divisions(at) and extent:
                joined = subscripts[-1] * extent + at
                if _divisions(joined) >= _divisions(subscripts[-1]) + _divisions(at):
                    break
                subscripts.pop()
                at, extent = joined, shape.pop() * extent
            subscripts.append(at)
            shape.append(extent)
        return Access(tuple(subscripts), tuple(shape))

    @staticmethod
    def along(read: Load, runs: Iterable[Sequence[Var]]) -> tuple[Access, list[Var]]:
        """As a tile sees it, whose axes are each a run of the read's axes, fused; and those axes."""
        wholes = []
        for run in runs:
            extents = [axis.extent for axis in run]
            wholes.append(run[0] if len(run) == 1 else Var("fused", math.prod(extents)))
            digits = dict(zip(run, unflatten(wholes[-1], extents), strict=True))
            read = Load(read.source, tuple(as_index(substitute(at, digits)) for at in read.indices))
        return Access.of(read).around(wholes), wholes

    @staticmethod
    def of_tile(read: Load, values: Mapping[Var, Index], inner: Collection[Var]) -> Access:
        """As `along`, where loops give the axes these `values`, and those of `inner` run through the tile."""
        moving = [axis for axis, at in values.items() if not at.vars.isdisjoint(inner)]
        runs: dict[Index, list[Var]] = defaultdict(list)
        for axis in moving:
            fused = [atom for atom in values[axis].atoms() if isinstance(atom, Fused)]
            runs[index(fused[0]) if fused else values[axis]].append(axis)
        for run in runs.values():
            run.sort(key=lambda axis: -_stride_in_fused(values[axis]))
        access, wholes = Access.along(read, runs.values())
        fixed = {axis: at for axis, at in values.items() if axis not in moving}
        for whole, run in zip(wholes, runs.values(), strict=True):
            fixed[whole] = flatten(map(values.__getitem__, run), (axis.extent for axis in run))
        subscripts = (unfuse(as_index(substitute(at, fixed))) for at in access.subscripts)
        return Access(tuple(subscripts), access.shape)

    def unpadded(self, source: Tensor) -> Access:
        """Within the data of a tensor whose rows are padded, if it sees those rows as they are."""
        keeps_rows = self.shape[-1:] == source.shape[-1:] and source.data_shape[:-1] == source.shape[:-1]
        return Access(self.subscripts, self.shape[:-1] + source.data_shape[-1:]) if keeps_rows else self

    def in_digits(self) -> Access:
        """With a dimension for each axis of a subscript such as `h * 64 + d`."""
        finer = self.around([axis for at in self.subscripts for axis in at.vars])
        return self if finer == self else finer.in_digits()

    def around(self, axes: Collection[Var]) -> Access:
        """With a dimension of its own for each of `axes` that is the lowest digit of a subscript."""
        subscripts, shape = list[Index](), list[int]()
        for at, extent in zip(self.subscripts, self.shape, strict=True):
            low = next((x for x, weight in at.terms if weight == 1 and x in axes), None)
            if (
                isinstance(low, Var)
                and at.atom is not low
                and not low.is_dynamic
                and low.extent
                and extent % low.extent == 0
            ):
                high, rest = separate(at, low.extent)
                if rest.atom is low:
                    subscripts.append(high)
                    shape.append(extent // low.extent)
                    at, extent = rest, low.extent
            subscripts.append(at)
            shape.append(extent)
        return Access(tuple(subscripts), tuple(shape))

    def joined(self, inner: int) -> Access:
        """With that dimension and the one before it as one."""
        pair = slice(inner - 1, inner + 1)
        subscripts, shape = list(self.subscripts), list(self.shape)
        subscripts[pair], shape[pair] = [flatten(subscripts[pair], shape[pair])], [math.prod(shape[pair])]
        return Access(tuple(subscripts), tuple(shape))

    @cached_property
    def address(self) -> Index:
        return flatten(self.subscripts, self.shape)

    def stride(self, axis: Var) -> int | None:
        """In elements; 0 if it ignores the axis, and None if its steps along it are uneven."""
        stride = dict(self.address.terms).get(axis, 0)
        return None if axis in (self.address - axis * stride).vars else stride

    def runs_on(self, outer: Var, inner: Var) -> bool:
        """Whether a step of `outer` goes on where `inner` ends, so that the two could be one axis."""
        stride = self.stride(inner)
        return stride is not None and self.stride(outer) == stride * inner.extent

    def widest_run(self, axes: Sequence[Var]) -> int | None:
        """The most elements that one aligned access can take, as these axes count up. None if unknown."""
        length, rest = 1, self.address
        for axis in reversed(axes):
            if (stride := self.stride(axis)) is None or axis.is_dynamic:
                return None
            if stride != length:
                break
            length, rest = length * axis.extent, rest - axis * stride
        return math.gcd(length, rest.alignment) if length > 1 else None

    def is_dense_in(self, axes: Collection[Var]) -> bool:
        """Whether the subscripts are sums of axes, in which these count up with no gap and no overlap."""
        are_sums = all(isinstance(atom, Var) for at in self.subscripts for atom, _ in at.terms)
        parts = (at.part(axes.__contains__) for at in self.subscripts)
        return are_sums and all(not at.terms or at.atom or run_in(at) for at in parts)

    @property
    def axes(self) -> tuple[Var | None, ...]:
        """For each dimension, the axis that is its whole subscript."""
        return tuple(at.atom if isinstance(at.atom, Var) else None for at in self.subscripts)

    @property
    def is_plain(self) -> bool:
        """Whether each subscript is one axis or a constant."""
        return all(axis or not at.terms for axis, at in zip(self.axes, self.subscripts, strict=True))

    def spans(self, axes: Iterable[Var]) -> bool:
        """Whether each of `axes` runs through a whole dimension."""
        pairs = zip(self.axes, self.shape, strict=True)
        return {
            axis for axis, extent in pairs if axis and axis.lo + max(axis.extent, 1) == max(extent, 1)
        }.issuperset(axes)

    def is_box(self, axes: Collection[Var]) -> bool:
        """Whether each of `axes` subscripts one dimension by itself, the last dimension among them."""
        walked = [at.atom for at in self.subscripts if not at.vars.isdisjoint(axes)]
        return len(walked) == len(axes) and set(walked) == set(axes) and self.axes[-1] in axes

    @property
    def along_memory(self) -> frozenset[Var]:
        """The axes of the last subscript that moves; of `32 * g + k`, only k."""
        last = next((at for at in reversed(self.subscripts) if at.terms), index(0))
        return last.part(lambda atom: abs(dict(last.terms)[atom]) < _FAR).vars or last.vars

    def row_length(self, fused: Sequence[Var]) -> int:
        """Last dimensions that are the last of the `fused` axes make up one row."""
        length = 1
        for own, extent, axis in zip(self.axes[::-1], self.shape[::-1], fused[::-1], strict=False):
            if own is not axis or axis.extent != extent:
                break
            length *= extent
        return max(length, self.shape[-1])


def contiguous_axis(read: Load | None) -> Var | None:
    """The axis along which a read walks through memory."""
    axes = Access.of(read).along_memory if read else ()
    return max(axes, key=lambda axis: (axis.extent, axis.serial), default=None)


def axis_map(read: Load, axes: Sequence[Var], partly: Collection[Var] = ()) -> dict[Var, Var] | None:
    """For each of the `axes` of what is read, the reader's axis for it; None unless they pair off.

    The reader's axes `partly` may be the shorter of a pair.
    """
    pairs = {axis: at.atom for axis, at in zip(axes, read.indices, strict=True) if axis.extent != 1}
    plain = {axis: at for axis, at in pairs.items() if isinstance(at, Var)}
    matched = {axis: at for axis, at in plain.items() if at.extent == axis.extent or at in partly}
    return matched if len(set(matched.values())) == len(pairs) else None


class Digit(NamedTuple):
    """`axis % end // stride`"""

    axis: Var
    stride: int
    end: int


def digit_of(at: Index) -> Digit | None:
    """If the subscript is a digit of an axis, and less than all of it."""
    match at.atom:
        case Quotient(Index(atom=Var() as axis), stride):
            return Digit(axis, stride, axis.extent)
        case Remainder(Index(atom=Var() as axis), base):
            return Digit(axis, 1, base)
        case Remainder(Index(atom=Quotient(Index(atom=Var() as axis), stride)), base):
            return Digit(axis, stride, stride * base)
    return None


def run_in(at: Index) -> tuple[Var, ...] | None:
    """The axes, outermost first, if the subscript has several as its digits, as `h * 128 + d` has."""
    axes = tuple(atom for atom, _ in at.terms if isinstance(atom, Var))
    return axes if len(axes) > 1 and at is flatten(axes, (axis.extent for axis in axes)) else None


def slides(read: Load, reduced: Collection[Var]) -> bool:
    """Whether it reads windows that overlap, as `X[y + r]` and `X[2 * y + r]` for three values of r do."""
    mixed = (at for at in read.indices if at.vars.intersection(reduced) and at.vars.difference(reduced))
    return any(overlaps(at) and not at.children for at in mixed)


def overlaps(at: Index) -> bool:
    """Whether a step of one term stays within the reach of the finer ones."""
    reach = 0
    moving = (term for term in at.terms if term[0].vars)  # a size is the same at every step
    for atom, weight in sorted(moving, key=lambda term: abs(term[1])):
        if abs(weight) <= reach:
            return True
        reach += abs(weight) * (atom.hi - atom.lo)
    return False


def by_users(axes: Iterable[Var], operands: Sequence[Load]) -> dict[frozenset[Load], tuple[Var, ...]]:
    """The axes, grouped by the operands that use them. Those that none uses are left out."""
    groups: dict[frozenset[Load], tuple[Var, ...]] = {}
    for axis in axes:
        if users := frozenset(operand for operand in operands if axis in operand.vars):
            groups[users] = (*groups.get(users, ()), axis)
    return groups


def _stride_in_fused(digit: Index) -> int:
    above = (x for x in digit.atoms() if any(isinstance(y, Fused) for at in x.operands for y in at.atoms()))
    return math.prod(map(_divisor, above))


def _divisor(atom: Atom) -> int:
    match atom:
        case Quotient(_, divisor):
            return divisor
        case BySize("floordiv", _, size):
            return int(extent_of(size))
    return 1


def _divisions(at: Index) -> int:
    return sum(
        isinstance(x, Quotient | Remainder) or (isinstance(x, BySize) and x.name != "mul")
        for x in at.atoms()
        if x.vars
    )
