"""The lessons, which are data: one TOML file each in data/lessons, in the order of their names."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from nautilus import lang
from nautilus.errors import ArgumentError
from nautilus.ir.tensor import Program
from nautilus.ir.thread import Barrier, Block, Module, map_blocks, statements
from nautilus.lower import lower
from nautilus.schedule import Schedule
from nautilus.target import Target

FOLDER = Path(__file__).parent / "data" / "lessons"
_CHECKED_SIZE = 256


@dataclass(frozen=True)
class Experiment:
    """One kernel of a lesson: its own, a variant for its question, or whatever a student has made of it."""

    label: str = field(compare=False)
    notation: str
    schedule: str
    without_barrier: int = 0  # counted from 1 in the order of the text; 0 keeps them all
    sizes: tuple[tuple[str, int], ...] = ()  # override the notation's, for the emulator

    def program(self) -> Program:
        return lang.parse(self.notation, **dict(self.sizes))

    def module(self, target: Target) -> Module:
        program = self.program()
        module = lower(Schedule.from_python(program.outputs, self.schedule), program.args, target).module
        return without_barrier(module, self.without_barrier)

    def shrunk(self) -> Experiment:
        """On sizes that the emulator gets through in a moment, with the same remainders at the edges."""
        sizes = self.program().sizes.items()
        large = {name: size for name, size in sizes if isinstance(size, int) and size > 2 * _CHECKED_SIZE}
        small = {name: _CHECKED_SIZE + size % (_CHECKED_SIZE // 2) for name, size in large.items()}
        return replace(self, sizes=tuple(small.items()))


@dataclass(frozen=True)
class Lesson:
    name: str
    title: str
    level: str  # "grid", "block", "warp" or "thread", which gives the lesson its colour
    explanation: str  # Markdown, like the question and the answer
    question: str
    answer: str
    experiment: Experiment
    variants: tuple[Experiment, ...]
    builds_on: Lesson | None
    faster: bool  # than the lesson that it builds on, on the same product

    @property
    def experiments(self) -> tuple[Experiment, ...]:
        return self.experiment, *self.variants


@cache
def lessons() -> dict[str, Lesson]:
    found: dict[str, Lesson] = {}
    for path in sorted(FOLDER.glob("*.toml")):
        name, record = path.stem.partition("-")[2], tomllib.loads(path.read_text(encoding="utf-8"))
        earlier = found[record["builds_on"]] if "builds_on" in record else None
        own = {key: record[key] for key in ("notation", "schedule") if key in record}
        experiment = replace(earlier.experiment, **own) if earlier else Experiment("The lesson", **own)
        found[name] = Lesson(
            name=name,
            title=record["title"],
            level=record["level"],
            explanation=record["explanation"],
            question=record["question"],
            answer=record["answer"],
            experiment=experiment,
            variants=tuple(_variant(experiment, variant) for variant in record.get("variants", ())),
            builds_on=earlier,
            faster=record.get("faster", False),
        )
    return found


def barriers(module: Module) -> list[Barrier]:
    every = (statement for launch in module.launches for statement in statements(launch.body))
    return [statement for statement in every if isinstance(statement, Barrier)]


def _variant(experiment: Experiment, record: dict[str, Any]) -> Experiment:
    notation = record.get("notation", experiment.notation)
    schedule = record.get("schedule", experiment.schedule)
    for old, new in record.get("replace", ()):
        if old not in notation + schedule:
            raise ArgumentError(f"The variant {record['label']!r} replaces {old!r}, which is not there.")
        notation, schedule = notation.replace(old, new), schedule.replace(old, new)
    return Experiment(
        label=record["label"],
        notation=notation,
        schedule=(schedule + record.get("add", "")).rstrip() + "\n",
        without_barrier=record.get("without_barrier", 0),
    )


def without_barrier(module: Module, number: int) -> Module:
    if not number:
        return module
    every = barriers(module)
    if number > len(every):
        raise ArgumentError(f"This kernel has no barrier {number} to take out: it has {len(every)}.")

    def without(block: Block) -> Block:
        return tuple(map_blocks(each, without) for each in block if each is not every[number - 1])

    launches = (replace(launch, body=without(launch.body)) for launch in module.launches)
    return replace(module, launches=tuple(launches))
