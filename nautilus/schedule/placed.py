"""What placement gives: each stage with its region, loops and formula, and the stages of each launch."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from nautilus.errors import ScheduleError
from nautilus.ir import expr
from nautilus.ir.index import Index, Var
from nautilus.ir.layout import Layout, ThreadVar
from nautilus.ir.node import Expr
from nautilus.ir.ordering import after_their_needs
from nautilus.ir.origin import Origin
from nautilus.ir.tensor import Tensor
from nautilus.schedule.formula import Formula
from nautilus.schedule.loops import THREAD_UNITS, Loop
from nautilus.schedule.record import StageRecord
from nautilus.schedule.region import Coordinates, Region
from nautilus.schedule.repairs import Repair


@dataclass(eq=False)
class Placed:
    stage: StageRecord
    region: Region | None  # None for the stage that a launch writes to global memory
    enclosing: tuple[Var, ...]  # the block indices and the serial loops around it
    vars: dict[Loop, Var] = field(default_factory=dict)  # empty if it follows its region's axes instead
    serial: tuple[Loop, ...] = ()  # the loops that have other statements inside; the rest are its layout's
    axes: tuple[Var, ...] = ()  # of its statement
    reduced: frozenset[Var] = frozenset()  # those of `axes` that are reduced over
    layout: Layout | None = None  # None leaves the choice to the lowering
    position: Coordinates = ()  # in its tile, or in global memory
    formula: Formula = field(init=False)  # in `enclosing`, `serial` and `axes`
    in_tile: list[Expr] = field(default_factory=list)  # false where a split overshoots
    overshoot: float = 1  # how many times as many turns its loops have as its axes need
    in_tensor: list[Expr] = field(default_factory=list)  # false where the tile hangs over the tensor's edge
    labels: dict[Index, str] = field(default_factory=dict)
    reorders: bool = False  # its reduction takes the terms in another order than the formula's
    values: dict[Var, Index] = field(default_factory=dict)  # of the axes of the stage's own formula
    is_fma: bool = False  # its term is a product that is rounded only with the sum
    repair: Repair | None = None  # if it is a sum that reads a running maximum
    needs: list[Expr] = field(default_factory=list)  # conditions without which a term may be skipped
    inlined: tuple[Origin, ...] = ()  # of the stages that are written into its formula

    @property
    def is_stored(self) -> bool:
        return self.region is None or self.stage.stored_along is not None

    def around(self, loop: Loop) -> tuple[Var, ...]:
        """The variables that stand still during one iteration of `loop`."""
        outside = self.stage.tree.leaves[: self.stage.tree.leaves.index(loop) + 1]
        return (*self.enclosing, *(self.vars[own] for own in self.serial if own in outside))

    @property
    def accumulates_in_place(self) -> bool:
        return self.stage.scope == "local" and self.stage.tensor.dtype == self.stage.formula.term.dtype


@dataclass(eq=False)
class Placement:
    """The stages of one launch, each after those that it reads."""

    stages: list[Placed] = field(default_factory=list)
    thread_vars: dict[tuple[int, int], ThreadVar] = field(default_factory=dict)

    @property
    def root(self) -> Placed:
        return self.stages[-1]

    @property
    def approximates(self) -> bool:
        return any(placed.stage.approximates for placed in self.stages)

    @cached_property
    def reads(self) -> list[Tensor]:
        """Of global memory, by the formulas: an edge or a mask may leave the code with fewer."""
        stages = [placed.stage for placed in self.stages]
        read = [x.schedule.tensor(load.source) for x in stages for load in x.written_out.loads]
        read += [x for stage in stages if stage.formula.as_written for x in _read_again(stage)]
        return [x for x in dict.fromkeys(read) if not any(x is stage.tensor for stage in stages)]

    @property
    def writes(self) -> list[Tensor]:
        return [placed.stage.tensor for placed in self.stages if placed.is_stored]

    def of(self, stage: StageRecord) -> Placed | None:
        return next((placed for placed in self.stages if placed.stage is stage), None)

    def guests(self, placed: Placed, loop: Loop) -> list[Placed]:
        return [guest for guest in self.stages if guest.stage.host == (placed.stage, loop)]

    def make_var(self, loop: Loop, extent: int) -> Var:
        """Stages that bind as many threads share a variable, so that their layouts can be compared."""
        if loop.unit not in THREAD_UNITS:
            return Var(loop.name, extent)
        dimension = THREAD_UNITS.index(loop.unit)
        return self.thread_vars.setdefault((dimension, extent), ThreadVar(loop.name, extent, dimension))


def _read_again(stage: StageRecord) -> list[Tensor]:
    """What a sum reads if it is taken again as written, which computes all that is not stored."""
    schedule = stage.schedule

    def sources(tensor: Tensor) -> list[Tensor]:
        own = schedule.producer(tensor)
        if not own or not (own is stage or own.inlined or own.scope != "global"):
            return []
        reads = expr.loads(own.formula.as_written or own.formula.term, own.formula.where)
        return [schedule.tensor(read.source) for read in reads]

    reached = after_their_needs([schedule.tensor(stage)], sources)
    return [
        x for x in reached if not ((own := schedule.producer(x)) and (own.inlined or own.scope != "global"))
    ]


def refusal(stage: StageRecord, cause: str, remedy: str = "", loop: Loop | None = None) -> ScheduleError:
    """An error that points at the last step to touch the loop or the stage."""
    return ScheduleError.at((loop or stage).steps, cause, remedy)
