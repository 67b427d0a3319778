"""What a visitor works on, and everything that the compiler makes of it. Nothing here knows about visitors.

A `Work` is plain text and numbers, so it serves as the key of the caches, which all visitors share.
"""

from __future__ import annotations

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from nautilus import codegen, lang, runtime
from nautilus.errors import NautilusError
from nautilus.ir.tensor import Program
from nautilus.lower import Lowered, lower
from nautilus.schedule import Schedule
from nautilus.target import Target, by_name

if TYPE_CHECKING:
    from nautilus.analysis import Estimate
    from nautilus.auto import Options, Space

Sizes = tuple[tuple[str, int | float], ...]
Knobs = tuple[tuple[str, int | str | bool], ...]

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

    @property
    def program(self) -> Program:
        return _parsed(self.text, self.sizes)

    @property
    def options(self) -> Options:
        from nautilus.auto import Options

        return Options(tf32=self.tf32, strict=self.strict, disable=self.disable)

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
    def source(self) -> codegen.Source:
        return codegen.print_module(self.lowered.module, self.work.title, self.target)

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
    def estimate(self) -> Estimate:
        """With the compiler's registers once they have arrived."""
        resources = self.resources
        return _estimate(
            self, resources and tuple((use.registers, use.spilled_bytes) for use in resources) or None
        )


@lru_cache(maxsize=128)
def design_of(work: Work) -> Design:
    """Raises NautilusError where the formula, the target or the schedule is refused."""
    try:
        program, target = work.program, by_name(work.target)
        schedule = _schedule(work, target)
        return Design(work, program, target, schedule, lower(schedule, program.args, target))
    except NautilusError:
        raise
    except Exception as error:  # a visitor's edits must outlive even a fault of ours
        _LOG.exception("The compiler failed on %r", work)
        cause = f"Nautilus failed on this, through a fault of its own ({type(error).__name__})."
        raise NautilusError(cause, "The terminal has the details. Please report them.") from error


def _schedule(work: Work, target: Target) -> Schedule:
    outputs = work.program.outputs
    if work.schedule is not None:
        schedule = Schedule.from_python(outputs, work.schedule)
        schedule.strict = work.strict
        return schedule
    if work.knobs:
        return work.space.schedule(dict(work.knobs))
    from nautilus.auto import default_schedule

    return default_schedule(outputs, target=target, tf32=work.tf32, strict=work.strict, disable=work.disable)


@lru_cache(maxsize=64)
def _parsed(text: str, sizes: Sizes) -> Program:
    return lang.parse(text, **dict(sizes))


@lru_cache(maxsize=32)
def _space(program: Program, target: Target, options: Options) -> Space:
    from nautilus.auto import Space

    return Space(program.outputs, target, options)


@lru_cache(maxsize=128)
def _estimate(design: Design, registers: tuple[tuple[int, int], ...] | None) -> Estimate:
    from nautilus import analysis

    return analysis.estimate(design.lowered.module, design.target, registers)
