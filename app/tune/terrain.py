"""A slice of the search space along two knobs, with each cell lowered and estimated. It draws nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations, islice, product

from app.background import Job
from app.history import is_pieces_knob
from app.work import Knobs, Work
from nautilus import analysis
from nautilus.auto import Space
from nautilus.auto.space import Point
from nautilus.errors import LimitError, ScheduleError
from nautilus.lower import lower
from nautilus.target import Target, by_name
from nautilus.tuning.records import Choice

_ROOM = 64  # times the GPU's registers and shared memory
_MOST_MOVED, _MOST_TRIED = 3, 8000  # other knobs, and their combinations, for one cell


@dataclass(frozen=True)
class Cell:
    """Registers and occupancy are those of the longest launch, and bytes the most that any launch has."""

    knobs: Knobs
    time_us: float | None  # estimated; None where it passes a limit, so that the search does not offer it
    registers: int
    spilled_bytes: int
    shared_bytes: int
    blocks_per_sm: int
    occupancy: float
    has_too_much_shared: bool


Cells = Mapping[tuple[int, int], Cell | None]  # by column and row; None where the knobs do not go together


@dataclass(frozen=True)
class Slice:
    work: Work
    centre: Knobs  # which gives all other knobs their values
    across: str
    up: str

    @property
    def columns(self) -> tuple[Choice, ...]:
        return self.work.space.knobs[self.across]

    @property
    def rows(self) -> tuple[Choice, ...]:
        return self.work.space.knobs[self.up]

    @property
    def places(self) -> list[tuple[int, int]]:
        return list(product(range(len(self.columns)), range(len(self.rows))))

    def point(self, column: int, row: int) -> Point:
        return dict(self.centre) | {self.across: self.columns[column], self.up: self.rows[row]}

    def place_of(self, knobs: Mapping[str, Choice]) -> tuple[int, int] | None:
        """Of any point, seen from above: its other knobs may differ from the centre's."""
        x, y = knobs.get(self.across), knobs.get(self.up)
        return (self.columns.index(x), self.rows.index(y)) if x in self.columns and y in self.rows else None


@lru_cache(maxsize=32)
def survey(cut: Slice) -> Job[Cells]:
    return Job(_cells(cut), {})


def _cells(cut: Slice) -> Iterator[Cells]:
    """The search never offers what passes a limit. A GPU with far more room shows by how much it would."""
    work, found = cut.work, dict[tuple[int, int], Cell | None]()
    target = by_name(work.target)
    roomy = replace(
        target,
        shared_per_sm=target.shared_per_sm * _ROOM,
        registers_per_sm=target.registers_per_sm * _ROOM,
        max_registers_per_thread=target.max_registers_per_thread * _ROOM,
    )
    space = Space(work.program.outputs, roomy, work.options)
    for place in cut.places:
        point = _nearest(space, cut.point(*place), (cut.across, cut.up), work.space)
        found = found | {place: _cell(work, work.space, point, target) or _cell(work, space, point, target)}
        yield found


def _nearest(space: Space, point: Point, fixed: tuple[str, str], preferred: Space) -> Point:
    """The point itself if its knobs fit together; else with as few others moved as little as will do."""
    if space.knobs != preferred.knobs or space.accepts(point) or preferred.accepts(point):
        return point
    others = [name for name in point if name not in fixed and not is_pieces_knob(name)]  # one kind of kernel

    def distance(near: Point) -> tuple[int, bool, float]:
        notches = (space.knobs[x].index(near[x]) - space.knobs[x].index(point[x]) for x in others)
        return sum(map(abs, notches)), not preferred.accepts(near), space.features(near)["guess"]

    for count in range(1, _MOST_MOVED + 1):
        choices = (
            (names, product(*map(space.knobs.__getitem__, names))) for names in combinations(others, count)
        )
        moved = (point | dict(zip(names, values, strict=True)) for names, own in choices for values in own)
        if fitting := list(filter(space.accepts, islice(moved, _MOST_TRIED))):
            return min(fitting, key=distance)
    return point


def _cell(work: Work, space: Space, point: Point, target: Target) -> Cell | None:
    try:
        module = lower(space.schedule(point), work.program.args, space.target).module
    except (ScheduleError, LimitError):
        return None
    estimate = analysis.estimate(module, target)
    if not (longest := max(estimate.launches, key=lambda launch: launch.time_us, default=None)):
        return None
    shared_bytes = max(launch.counts.shared_bytes for launch in estimate.launches)
    return Cell(
        tuple(point.items()),
        estimate.time_us if space.target == target else None,
        longest.registers,
        max(launch.counts.spilled_bytes for launch in estimate.launches),
        shared_bytes,
        longest.counts.blocks_per_sm,
        longest.occupancy,
        shared_bytes > target.max_shared_per_block,
    )
