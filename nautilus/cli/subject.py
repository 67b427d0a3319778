"""The options that every command on a formula takes, and what they add up to."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nautilus.cli.output import complain, read_file
from nautilus.errors import ArgumentError, NautilusError, StoreError

if TYPE_CHECKING:
    from nautilus.auto import Options
    from nautilus.ir.tensor import Program
    from nautilus.schedule import Schedule
    from nautilus.target import Target
    from nautilus.tuning import Problem, Run

CLUSTER_VARIABLE = "NAUTILUS_CLUSTER"

File = Annotated[Path, typer.Argument(metavar="FILE", help="A formula in the notation (.nt).")]
Sizes = Annotated[
    list[str] | None, typer.Option("--size", metavar="M=512", help="Override a constant. Repeatable.")
]
TargetName = Annotated[
    str | None,
    typer.Option("--target", metavar="NAME", help="A GPU, such as a100. By default the one here, else h100."),
]
Tf32 = Annotated[bool, typer.Option("--tf32", help="Let tensor cores round float32 operands to TF32.")]
Strict = Annotated[bool, typer.Option("--strict", help="Take no numeric freedoms.")]
Disable = Annotated[
    list[str] | None,
    typer.Option("--disable", metavar="FEATURE", help="Do without a feature, such as wgmma. Repeatable."),
]
ScheduleFile = Annotated[
    Path | None, typer.Option("--schedule", metavar="FILE", help="A hand-written schedule, one step a line.")
]
Cluster = Annotated[
    str | None,
    typer.Option(
        "--cluster", metavar="ADDRESS", envvar=CLUSTER_VARIABLE, help="Tune on this Dask scheduler's workers."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_MOST_SCHEDULE_BYTES = 2**20


@dataclass(frozen=True)
class Chosen:
    schedule: Schedule
    kind: str  # "hand-written", "stored" or "default"
    description: str
    run: Run | None = None

    def to_json(self) -> dict[str, object]:
        return {"schedule": self.kind, "run": self.run and self.run.id, "steps": self.schedule.to_python()}


@dataclass(frozen=True)
class Subject:
    file: Path
    program: Program
    target: Target
    options: Options

    @property
    def problem(self) -> Problem:
        from nautilus.tuning import pose

        return pose(self.program, self.target, self.options, self.file.stem)

    @property
    def kernel_name(self) -> str:
        """The file's name, as far as C allows."""
        return re.sub(r"^[^A-Za-z]+|_+$", "", re.sub(r"[^A-Za-z0-9]+", "_", self.file.stem)) or "kernel"

    def read_schedule(self, path: Path) -> Schedule:
        from nautilus.lang import decode
        from nautilus.schedule import Schedule

        content = read_file(path, _MOST_SCHEDULE_BYTES)
        try:
            schedule = Schedule.from_python(self.program.outputs, decode(content))
        except NautilusError as error:
            raise ArgumentError(f"{path}: {error}") from error
        schedule.strict = self.options.strict
        return schedule

    def choose_schedule(self, path: Path | None) -> Chosen:
        """The one in the file, else the best stored one, else the default."""
        from nautilus.auto import default_schedule
        from nautilus.tuning import best_stored

        if self.target.platform == "hip":
            complain("note: The HIP that Nautilus prints has not been run on AMD hardware.")
        if path is not None:
            return Chosen(self.read_schedule(path), "hand-written", f"the schedule in {path}")
        try:
            if stored := best_stored(self.program, self.target, self.options):
                run = stored.run
                description = (
                    f"the best stored schedule (run {run.id}, {run.best_us:,.1f} µs, {run.timing_label})"
                )
                return Chosen(stored.schedule, "stored", description, run)
        except StoreError as error:
            complain(f"warning: {error}")
        options = self.options
        schedule = default_schedule(
            self.program.outputs,
            target=self.target,
            tf32=options.tf32,
            strict=options.strict,
            disable=options.disable,
        )
        advice = " (`nautilusc tune` may find a better one)" if self.target.platform == "cuda" else ""
        return Chosen(schedule, "default", f"the default schedule{advice}")


def load_subject(
    file: Path,
    sizes: list[str] | None,
    target: str | None,
    tf32: bool,
    strict: bool,
    disable: list[str] | None,
    cluster: str | None = None,
) -> Subject:
    from nautilus.auto import Options
    from nautilus.lang import read_program
    from nautilus.target import by_name

    program = read_program(file, dict(map(_size, _listed(sizes))))
    options = Options(tf32, strict, tuple(_listed(disable)))
    if cluster is None:
        gpu = by_name(target)
    else:
        from nautilus.tuning import cluster_target

        gpu = cluster_target(cluster, target)
    return Subject(file, program, gpu, options)


def _listed(values: list[str] | None) -> list[str]:
    """`--size M=1,N=2` is as good as two options. A comma before a digit is no separator, but a mistake."""
    return [part.strip() for value in values or () for part in re.split(r",(?!\d)", value)]


def _size(setting: str) -> tuple[str, int | float]:
    name, _, value = setting.partition("=")
    for number in (int, float) if name.strip() else ():
        with contextlib.suppress(ValueError):
            return name.strip(), number(value)
    raise ArgumentError(f"--size takes a name and a number, not {setting!r}.", "Write it as --size M=512.")
