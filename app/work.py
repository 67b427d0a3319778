"""What a visitor works on, and everything that the compiler makes of it. Nothing here knows about visitors.

A `Work` is plain text and numbers, so it serves as the key of the caches, which all visitors share.
"""

from __future__ import annotations

import contextlib
import logging
import re
import threading
from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

from nautilus import analysis, codegen, frontends, runtime, tuning
from nautilus.analysis import Estimate, Workload
from nautilus.auto import Options, Space
from nautilus.errors import LimitError, NautilusError, ScheduleError
from nautilus.ir.freedoms import PIECES
from nautilus.ir.specialise import at_sizes
from nautilus.ir.tensor import Compute, Program
from nautilus.lower import Lowered, lower
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.nest import NestLine, nest_lines
from nautilus.schedule.trace import read_steps
from nautilus.target import Target, by_name
from nautilus.tuning.compile_worker import code_digest

Sizes = tuple[tuple[str, int | float], ...]
Knobs = tuple[tuple[str, int | str | bool], ...]
Registers = tuple[tuple[int, int], ...]  # of each launch, with its spilled bytes

_WORD, _TELLING_WORDS = re.compile(r"[^\W\d]\w*"), 6  # two refusals that start alike are of one kind
_OPTIONS = ("tf32", "strict", "atomics", "disable", "store", "max_workspace", "fuse")
_PROBLEM_FIELDS = ("text", "target", "sizes", *_OPTIONS)
_LOG = logging.getLogger(__name__)
_COMPILERS = ThreadPoolExecutor(2, "nvrtc")  # NVRTC releases the interpreter's lock


@dataclass(frozen=True)
class Work:
    text: str
    target: str
    title: str = "kernel"
    sizes: Sizes = ()  # override the text's constants
    tf32: bool = False
    strict: bool = False
    disable: tuple[str, ...] = ()
    schedule: str | None = None  # steps as text; None asks for the automatic schedule
    knobs: Knobs = ()  # of the automatic schedule; none for the default one
    origin: str = ""  # of the schedule, such as "run 3, trial 12", until it is edited
    store: tuple[str, ...] = ()
    max_workspace: int | None = None
    fuse: tuple[str, ...] = ()
    atomics: bool = False

    def changed(self, **fields: Any) -> Work:
        new = replace(self, **fields)
        is_edited = replace(new, title=self.title) != self
        return replace(new, origin=fields.get("origin", "")) if is_edited else new

    def with_formula(self, text: str, title: str) -> Work:
        """Another operator, on the same GPU and with the same options."""
        return self.changed(text=text, title=title, sizes=(), schedule=None, knobs=(), store=(), fuse=())

    def same_problem(self, other: Work) -> bool:
        return all(getattr(self, name) == getattr(other, name) for name in _PROBLEM_FIELDS)

    @property
    def program(self) -> Program:
        return _parsed(self.text, self.sizes)

    @property
    def options(self) -> Options:
        """A stage that the formula has lost is passed over, but counts again if it comes back."""
        stages: set[str] = set()
        if self.store or self.fuse:
            with contextlib.suppress(NautilusError):
                stages = {name for tensor, name in self.program.names.items() if isinstance(tensor, Compute)}
        store, fuse = stages.intersection(self.store), stages.intersection(self.fuse)
        return Options(self.tf32, self.strict, self.disable, store, self.max_workspace, fuse, self.atomics)

    def placing(self, stage: str, stored: bool) -> Work:
        """With the automatic schedule, in which this stage is stored, or else fused."""
        store, fuse = ([name for name in own if name != stage] for own in (self.store, self.fuse))
        (store if stored else fuse).append(stage)
        return self.changed(store=tuple(sorted(store)), fuse=tuple(sorted(fuse)), schedule=None, knobs=())

    @property
    def space(self) -> Space:
        return _space(self.program, by_name(self.target), self.options)


@dataclass(eq=False)
class Design:
    """A schedule that lowers. It is shared between visitors, so nothing may change it."""

    work: Work
    program: Program
    target: Target
    schedule: Schedule
    lowered: Lowered
    _compilation: Future[runtime.Compiled] | None = field(default=None, repr=False)

    @cached_property
    def static(self) -> Lowered:
        """What pictures and estimates show: `lowered`, with each dynamic size at its typical value."""
        return at_sizes(self.lowered, {}) if self.program.dynamic else self.lowered

    @cached_property
    def source(self) -> codegen.Source:
        return codegen.print_module(self.lowered.module, self.work.title, self.target)

    @cached_property
    def nest(self) -> list[NestLine]:
        return nest_lines(self.schedule)

    @cached_property
    def digest(self) -> str:
        """Of its code, as a trial or a recording has it."""
        return code_digest(self.lowered.module, self.target)

    @cached_property
    def problem(self) -> tuning.Problem:
        return tuning.pose(self.program, self.target, self.work.options, self.work.title)

    @cached_property
    def workload(self) -> Workload:
        return analysis.workload(self.program.at())

    @property
    def is_in_pieces(self) -> bool:
        return PIECES in self.lowered.module.freedoms

    @property
    def floor_us(self) -> float:
        """On the units that this schedule uses."""
        pipes = () if self.is_in_pieces else self.estimate.tensor_pipes
        return self.workload.floor_us(self.target, self.work.tf32, pipes, self.is_in_pieces)

    @cached_property
    def launch_names(self) -> list[str]:
        """A scatter's result is written by two launches, of which the first fills it with zeros."""
        names = [launch.name for launch in self.lowered.module.launches]
        last = {name: position for position, name in enumerate(names)}
        return [name if last[name] == position else f"zeros of {name}" for position, name in enumerate(names)]

    @property
    def longest_launch(self) -> int | None:
        """Its position; None where nothing is launched."""
        times = [launch.total_us for launch in self.estimate.launches]
        return times.index(max(times)) if times else None

    @property
    def steps(self) -> str:
        """As typed, with any comments."""
        return self.schedule.to_python() if self.work.schedule is None else self.work.schedule

    def line_of(self, position: int) -> int:
        """In `steps`, of a step of the trace."""
        return self.schedule.lines.get(position, position + 1)

    def compilation(self) -> Future[runtime.Compiled]:
        """Starts NVRTC in the background, once. Where there is none, the result raises CompileError."""
        if self._compilation is None or self._compilation.cancelled():
            self._compilation = _COMPILERS.submit(runtime.compile_source, self.source.text, self.target)
        return self._compilation

    def abandon_compilation(self) -> None:
        """Frees the queue of a design that is no longer on show."""
        if self._compilation:
            self._compilation.cancel()

    @property
    def resources(self) -> list[runtime.Resources] | None:
        """The compiler's figures for each launch, if they have arrived."""
        future = self._compilation
        if future is None or not future.done() or future.cancelled() or future.exception():
            return None
        return [future.result().resources[symbol] for symbol in self.source.symbols]

    @property
    def first_estimate(self) -> Estimate:
        """With guessed registers, and so the same whether or not anyone has had it compiled."""
        return _estimate(self, None)

    @property
    def registers(self) -> Registers | None:
        return tuple((use.registers, use.spilled_bytes) for use in self.resources or ()) or None

    @property
    def estimate(self) -> Estimate:
        """With the compiler's registers once they have arrived."""
        return _estimate(self, self.registers)


def design_of(work: Work) -> Design:
    """Raises NautilusError where the formula, the target or the schedule is refused."""
    with _turns(work):  # a change of page asks again while the last page is still at it
        return _design(work)


@lru_cache(maxsize=128)
def _turns(work: Work) -> threading.Lock:
    return threading.Lock()


@lru_cache(maxsize=128)
def _design(work: Work) -> Design:
    with own_faults_reported(work):
        program, target = work.program, by_name(work.target)
        if work.schedule is None:
            schedule = work.space.schedule(dict(work.knobs) or default_knobs(work))
            return Design(work, program, target, schedule, lower(schedule, program.args, target))
        return _by_hand(work, target, work.schedule)


@contextlib.contextmanager
def own_faults_reported(work: Work) -> Iterator[None]:
    """As a NautilusError, since a visitor's edits must outlive even a fault of ours."""
    try:
        yield
    except NautilusError:
        raise
    except Exception as error:
        _LOG.exception("The compiler failed on %r", work)
        cause = f"Nautilus failed on this, through a fault of its own ({type(error).__name__})."
        raise NautilusError(cause, "The terminal has the details. Please report them.") from error


def work_of(problem: tuning.Problem) -> Work:
    """In the user's own words, unless those are not what was tuned, as may be in a loaded file."""
    options = {name: getattr(problem, name) for name in _OPTIONS}
    work = Work(problem.notation, problem.target, problem.title, **options)
    with contextlib.suppress(NautilusError):
        usual = replace(work, text=problem.text).program.sizes
        changed = tuple((name, size) for name, size in problem.sizes.items() if usual.get(name) != size)
        written = replace(work, text=problem.text, sizes=changed)
        if frontends.to_notation(written.program) == problem.notation:
            return written
    return work


def by_knobs_or_steps(work: Work) -> Work:
    """Of a work that has both: its knobs while they still give its steps, so that the editor's sliders apply.
    Else the steps, which mean the same in every release."""
    if work.schedule is None or not work.knobs:
        return work
    with contextlib.suppress(NautilusError):
        if work.space.schedule(dict(work.knobs)).to_python() == work.schedule:
            return replace(work, schedule=None)
    return replace(work, knobs=())


def root_of(stage: Stage) -> Stage:
    return root_of(stage.host[0]) if stage.host else stage


def default_knobs(work: Work) -> dict[str, int | str | bool]:
    return work.space.default()


def _by_hand(work: Work, target: Target, text: str) -> Design:
    """An error's line is one of `text`, also where only the lowering finds the fault."""
    program = work.program

    def design(schedule: Schedule) -> Design:
        schedule.strict = work.options.strict
        return Design(work, program, target, schedule, lower(schedule, program.args, target))

    def fails_alike(error: NautilusError, steps: int) -> bool:
        try:
            design(Schedule.from_json(program.outputs, schedule.to_json()[:steps]))
        except NautilusError as other:
            return _WORD.findall(other.cause)[:_TELLING_WORDS] == _WORD.findall(error.cause)[:_TELLING_WORDS]
        return False

    schedule = Schedule.from_python(program.outputs, text)
    try:
        return design(schedule)
    except (ScheduleError, LimitError) as error:
        lines = [line for line, _ in read_steps(text)]
        step = getattr(error, "step", None)
        if step is None:  # so the step with which this refusal begins
            step = bisect_left(range(1, len(lines)), True, key=partial(fails_alike, error))
        error.line = lines[step] if lines else None
        raise


@lru_cache(maxsize=64)
def _parsed(text: str, sizes: Sizes) -> Program:
    return frontends.parse(text, **dict(sizes))


@lru_cache(maxsize=32)
def _space(program: Program, target: Target, options: Options) -> Space:
    return Space(program.outputs, target, options)


@lru_cache(maxsize=128)
def _estimate(design: Design, registers: Registers | None) -> Estimate:
    return analysis.estimate(design.static.module, design.target, registers)
