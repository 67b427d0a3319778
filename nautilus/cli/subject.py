"""The options that every command on a formula takes, and what they add up to."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nautilus.cli.output import complain
from nautilus.errors import ArgumentError, NautilusError, StoreError
from nautilus.files import read_file

if TYPE_CHECKING:
    from nautilus.auto import Options
    from nautilus.ir.tensor import Program
    from nautilus.schedule import Schedule
    from nautilus.target import Target
    from nautilus.tuning import Problem, Run

CLUSTER_VARIABLE = "NAUTILUS_CLUSTER"

File = Annotated[
    Path, typer.Argument(metavar="FILE", help="A formula in the notation (.nt), or a sample such as gemm.")
]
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
Stored = Annotated[
    list[str] | None,
    typer.Option("--store", metavar="NAME", help="Keep a stage in global memory. Repeatable."),
]
Atomics = Annotated[
    bool,
    typer.Option("--atomics", help="Let a scatter add floats atomically: faster, but the last bits vary."),
]
MaxWorkspace = Annotated[
    int | None, typer.Option("--max-workspace", metavar="BYTES", help="The most scratch memory to use.")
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

_MOST_SCHEDULE_BYTES = 2**24
_OTHER_CODE = "whose time no longer holds, since the compiler has changed"


@dataclass(frozen=True)
class Chosen:
    schedule: Schedule
    kind: str  # "hand-written", "stored" or "default"
    description: str
    run: Run | None = None
    time_us: float | None = None  # the run's, if that is of the code which the schedule now gives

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
        from nautilus.schedule import Schedule

        with reading_steps(path) as steps:
            schedule = Schedule.from_python(self.program.outputs, steps)
        schedule.strict, schedule.max_workspace = self.options.strict, self.options.max_workspace
        return schedule

    def choose_schedule(self, path: Path | None) -> Chosen:
        """The one in the file, else the best stored one, else the default."""
        from nautilus.auto import Space
        from nautilus.tuning import best_stored

        if self.target.platform == "hip":
            complain("note: The HIP that Nautilus prints has not been run on AMD hardware.")
        if path is not None:
            for flag in (x for x in ("store", "disable") if getattr(self.options, x)):
                complain(f"warning: --{flag} steers automatic schedules, and has no effect on {path}.")
            return Chosen(self.read_schedule(path), "hand-written", f"the schedule in {path}")
        try:
            if stored := best_stored(self.program, self.target, self.options):
                run, time_us = stored.run, stored.run.best_us if stored.same_code else None
                timing = _OTHER_CODE if time_us is None else f"{time_us:,.1f} µs, {run.timing_label}"
                description = f"the best stored schedule (run {run.id}, {timing})"
                return Chosen(stored.schedule, "stored", description, run, time_us)
        except StoreError as error:
            complain(f"warning: {error}")
        schedule = Space(self.program.outputs, self.target, self.options).default_schedule()
        advice = " (`nautilusc tune` may find a better one)" if self.target.platform == "cuda" else ""
        return Chosen(schedule, "default", f"the default schedule{advice}")


@contextlib.contextmanager
def reading_steps(path: Path | None) -> Iterator[str]:
    """The file's text, or none for the plain loop nest. An error in its steps then names the file."""
    from nautilus.frontends import decode

    if path is None:
        yield ""
        return
    content = read_file(path, _MOST_SCHEDULE_BYTES)
    try:
        yield decode(content)
    except NautilusError as error:
        raise ArgumentError(f"{path}: {error}") from error


def load_subject(
    file: Path,
    sizes: list[str] | None,
    target: str | None,
    tf32: bool,
    strict: bool,
    disable: list[str] | None,
    store: list[str] | None,
    max_workspace: int | None,
    atomics: bool,
    cluster: str | None = None,
) -> Subject:
    from nautilus.auto import Options
    from nautilus.target import by_name

    program = load_formula(file, sizes)
    options = Options(tf32, strict, listed(disable), listed(store), max_workspace, atomics=atomics)
    options.check_names(program.outputs)
    if cluster is None:
        gpu = by_name(target)
    else:
        from nautilus.tuning import cluster_target

        gpu = cluster_target(cluster, target)
    return Subject(file, program, gpu, options)


def load_formula(file: Path, settings: list[str] | None) -> Program:
    """A bare name that is no file is that of a sample, since an installed package has no sample_ops/."""
    from nautilus import frontends

    sizes = dict(map(_size, listed(settings)))
    if not re.fullmatch(r"\w+", str(file)) or os.path.lexists(file):
        return frontends.read_program(file, sizes)
    texts = {sample.name: sample.text for sample in frontends.samples()}
    if str(file) not in texts:
        raise ArgumentError(f"There is no file or sample {file}.", f"The samples are {', '.join(texts)}.")
    return frontends.parse(texts[str(file)], **sizes)


def listed(values: list[str] | None) -> list[str]:
    """`--size M=1,N=2` is as good as two options. A comma before a digit is no separator, but a mistake."""
    return [part.strip() for value in values or () for part in re.split(r",(?!\d)", value)]


def _size(setting: str) -> tuple[str, int | float]:
    name, _, value = setting.partition("=")
    for number in (int, float) if name.strip() else ():
        with contextlib.suppress(ValueError):
            return name.strip(), number(value)
    raise ArgumentError(f"--size takes a name and a number, not {setting!r}.", "Write it as --size M=512.")
