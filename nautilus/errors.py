"""The errors that a user can cause. Anything else that escapes is a fault in Nautilus."""

from collections.abc import Iterable
from typing import Self


class NautilusError(Exception):
    """Says what is wrong, on which line of the user's text if there is one, and what would help."""

    step: int | None = None  # the position in a schedule's trace of the step at fault, where one is

    def __init__(self, cause: str, remedy: str = "", line: int | None = None) -> None:
        super().__init__(cause, remedy, line)
        self.cause, self.remedy, self.line = cause, remedy, line

    def __str__(self) -> str:
        place = "" if self.line is None else f"line {self.line}: "
        return f"{place}{self.cause} {self.remedy}".rstrip()

    @classmethod
    def at(cls, steps: Iterable[int], cause: str, remedy: str = "", line: int | None = None) -> Self:
        """Blames the last of a schedule's `steps`."""
        error = cls(cause, remedy, line)
        error.step = max(steps, default=None)
        return error


class DefinitionError(NautilusError):
    """The expression has no meaning."""


class ScheduleError(NautilusError):
    """A schedule step is illegal, or the steps do not fit together."""


class LimitError(NautilusError):
    """The request is past a limit of the GPU or of Nautilus."""


class ArgumentError(NautilusError):
    """An argument of a call is of the wrong kind, shape, type or place."""


class CompileError(NautilusError):
    """The CUDA compiler refused the source, or is not installed."""


class DeviceError(NautilusError):
    """There is no usable GPU, or it reported a fault."""


class CheckError(NautilusError):
    """A kernel misbehaved in the emulator, or its result is wrong."""


class ClusterError(NautilusError):
    """A Dask cluster cannot be reached, or has no worker that can be used."""


class StoreError(NautilusError):
    """The run store or a run file cannot be read or written."""
