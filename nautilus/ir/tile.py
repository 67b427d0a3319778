"""Tile IR: one block's program. It has no barriers, and only its layouts know about threads.

    C_local[i, j] = 0
    pipeline k_outer < 128, 2 stages:
        A_shared[i, k] = A[i_block * 128 + i, k_outer * 32 + k]
        B_shared[k, j] = B[k_outer * 32 + k, j_block * 256 + j]
      then
        C_local[i, j] += A_shared[i, k] * B_shared[k, j]
    C[i_block * 128 + i, j_block * 256 + j] = C_local[i, j]

A `Load` reads a `Tensor`, which is in global memory, or a `Tile`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from nautilus.ir import dtypes, expr
from nautilus.ir.access import Access
from nautilus.ir.expr import TRUE, Load, Source, loads, substitute
from nautilus.ir.index import Computed, Index, Var, flatten, index, least
from nautilus.ir.layout import Layout, Storage, ThreadDigit, ThreadVar
from nautilus.ir.node import Expr
from nautilus.ir.origin import Origin
from nautilus.ir.specialise import at_sizes
from nautilus.ir.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Tile:
    """A block's piece of a tensor: in shared memory (`Storage`), or spread over registers (`Layout`)."""

    name: str
    dtype: str
    axes: tuple[Var, ...]
    arrangement: Storage | Layout
    stages: int = 1  # copies in a pipeline's ring
    origin: Origin = field(default_factory=Origin)

    @property
    def scope(self) -> Literal["shared", "local"]:
        return "shared" if isinstance(self.arrangement, Storage) else "local"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)


@dataclass(frozen=True, eq=False)
class Point:
    """Where a statement is in its stage's formula. It makes no code, and is there for the pictures."""

    element: Mapping[Var, Index]  # the value of each axis of the stage's tensor
    term: Mapping[Var, Index]  # and of each that the formula reduces over
    matters: Expr  # false for a term that leaves the reduction as it is, such as one with a score of -inf
    along: Var | None = None  # the axis on which a recurrence takes its steps

    def at(self, values: Mapping[Var, Index]) -> Point:
        element, term = (
            {axis: at.substitute(values) for axis, at in x.items()} for x in (self.element, self.term)
        )
        return Point(element, term, substitute(self.matters, values), self.along)


@dataclass(frozen=True, eq=False)
class Assign:
    """`target = value`, or with a combiner such as "add" `target += value`, at each point of the layout.

    Where `mask` is false nothing is read or written.
    """

    target: Load
    value: Expr
    layout: Layout
    origin: Origin
    purpose: str  # a sentence for the reader
    combiner: str | None = None
    mask: Expr = TRUE
    instruction: str | None = None  # "tma", "mma" or "wgmma", if the threads do not do it element by element
    is_fma: bool = False  # `target += a * b` rounds once
    is_atomic: bool = False  # other threads may add to the same element
    usual_share: float = 1  # of a reduction's terms, that its bounds from data are taken to leave
    point: Point | None = None  # only on the statement that evaluates the formula
    far: Access | None = None  # of a bulk copy: its side in global memory, in the shape that has boxes

    @property
    def in_background(self) -> bool:
        return self.instruction in ("tma", "wgmma")


@dataclass(frozen=True, eq=False, kw_only=True)
class Multiply(Assign):
    """`target += a * b` on the tensor cores; with no combiner, the sum replaces the target.

    The layout's axes are m, n and k, and its loops k, the steps along m and n, `half` and `element`.
    """

    a: Load
    b: Load
    corner: tuple[Index, Index, Index]  # where the part begins that one warp or warpgroup computes
    interleaved: int = 1  # instructions in a row, for which a lane holds neighbouring terms
    smaller: tuple[tuple[Load, Load], ...] = ()  # of operands in pieces, the pairs that are summed first


@dataclass(frozen=True, eq=False)
class AllReduce:
    """Threads that differ only in the digits `across` hold partial results. After this each has the whole."""

    tile: Tile
    combiner: str
    across: tuple[ThreadDigit, ...]
    origin: Origin


@dataclass(frozen=True, eq=False, kw_only=True)
class AllScan(AllReduce):
    """Each thread holds what its steps of a recurrence make of a value h: `scale * h` combined with `tile`,
    or `tile` alone unless it `keeps` h. After this, `tile` holds the h that the earlier threads leave it.
    """

    scale: Tile | None
    keeps: Tile | None
    carry: Tile | None  # the h before the first thread, and afterwards that after the last


@dataclass(frozen=True, eq=False)
class Allocate:
    """The tile lives from here to the end of the enclosing body."""

    tile: Tile


Gap = tuple[Index, Index]  # the iterations from the first, and before the second, are left out


@dataclass(frozen=True, eq=False)
class Serial:
    """`var` runs through its range, or from `start` to `stop`, which are the same for the whole block."""

    var: Var
    body: Body
    origin: Origin
    unroll: bool = False
    start: Index | None = None
    stop: Index | None = None
    step: int = 1
    gap: Gap | None = None
    given: tuple[tuple[Var, Index], ...] = ()  # bounds from data, which are read once, before the loop
    usual_trips: int | None = None  # if there are any such
    from_both_ends: bool = False  # every other stride counts down from the end, which evens out a slope

    @property
    def first(self) -> Index:
        return self.start or index(0)

    @property
    def end(self) -> Index:
        return self.stop or index(self.var.extent)

    @property
    def is_static(self) -> bool:
        """Whether it is sure to take all its turns, and at least one."""
        return not (self.start or self.stop or self.gap) and least(self.var.extent) > 0

    @cached_property
    def turn(self) -> Var:
        """Counts from `first` to `last_turn` without a gap."""
        return Var(f"{self.var.name}_turn", self.var.extent) if self.gap or self.from_both_ends else self.var

    @property
    def last_turn(self) -> Index:
        """Exclusive, like `end`."""
        return self.end - (self.gap[1] - self.gap[0]) if self.gap else self.end

    def at(self, turn: Index) -> Index:
        """The value of `var` in a turn."""
        if self.from_both_ends:
            stride, place = turn // self.step, turn // (2 * self.step) * self.step + turn % self.step
            value = expr.op("where", expr.equal(stride % 2, 0), place, self.var.extent - 1 - place)
        elif self.gap:
            pause, resume = self.gap
            value = expr.op("where", expr.less(turn, pause), turn, turn + resume - pause)
        else:
            return turn
        return value if isinstance(value, Index) else index(Computed(value, 0, self.var.hi))


@dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline(Serial):
    """A serial loop whose `copies`, from global to shared memory, run `stages - 1` iterations ahead."""

    copies: tuple[Assign, ...]
    stages: int
    producer: bool = False  # a warp of its own starts the kernel's bulk loads

    @property
    def copies_by_threads(self) -> list[Assign]:
        return [copy for copy in self.copies if not copy.instruction]


@dataclass(frozen=True, eq=False)
class Retry:
    """A thread that holds an infinity or a NaN in the tile runs `body`, which needs no other thread."""

    tile: Tile
    body: Body
    origin: Origin


Step = Assign | AllReduce | Allocate | Serial | Retry
Body = tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class TileKernel:
    output: Tensor
    blocks: Mapping[Var, int]  # the loops that are bound to the grid, with their dimension
    block: tuple[int, int, int]
    thread: ThreadVar  # the thread's number in the block
    body: Body
    min_blocks: int
    labels: Mapping[Index, str]  # the names of loops that were fused, for their parts of the fused index
    origin: Origin
    in_place: frozenset[Tensor] = frozenset()  # outputs that come with values, or are not written whole

    @cached_property
    def typical(self) -> TileKernel:
        """Its static twin, at the typical values of the sizes that are given at run time."""
        return at_sizes(self, {})

    @property
    def grid(self) -> tuple[int, ...]:
        extents = {dimension: var.extent for var, dimension in self.blocks.items()}
        return tuple(extents.get(dimension, 1) for dimension in range(3))

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def outputs(self) -> list[Tensor]:
        targets = (step.target.source for step in steps(self.body) if isinstance(step, Assign))
        return [target for target in targets if isinstance(target, Tensor)]

    @property
    def tiles(self) -> list[Tile]:
        return [step.tile for step in steps(self.body) if isinstance(step, Allocate)]


def steps(body: Body, retries: bool = False) -> Iterator[Step]:
    """The steps at every depth, in order. Those inside a `Retry` count only with `retries`."""
    for step in body:
        yield step
        if isinstance(step, Pipeline):
            yield from step.copies
        if isinstance(step, Serial) or (retries and isinstance(step, Retry)):
            yield from steps(step.body, retries)


def reads(assign: Assign) -> list[Load]:
    return loads(assign.value, assign.mask, *assign.target.indices)


def sources(body: Body) -> list[Source]:
    """The tensors and tiles that are read, each once."""
    found: list[Load] = []
    for step in steps(body, retries=True):
        if isinstance(step, Assign):
            found += reads(step)
        elif isinstance(step, Serial):
            found += loads(*(value for _, value in step.given))
    return list(dict.fromkeys(load.source for load in found))


def is_bulk_load(step: Step) -> bool:
    return isinstance(step, Assign) and step.instruction == "tma" and isinstance(step.target.source, Tile)


def is_bulk_store(step: Step) -> bool:
    return isinstance(step, Assign) and step.instruction == "tma" and isinstance(step.target.source, Tensor)


def is_shared(access: Load) -> bool:
    return isinstance(access.source, Tile) and access.source.scope == "shared"


def memory_offset(access: Load) -> Index | None:
    """In elements from the start of the tensor or shared tile; None for registers."""
    match access.source:
        case Tensor(shape=shape):
            return flatten(access.indices, shape)
        case Tile(arrangement=Storage() as storage) as tile:
            return storage.offset(access.indices, tile.shape, dtypes.size_of(tile.dtype))
    return None
