"""`build` as users know it: a schedule that was left plain gives way to a stored winner."""

import contextlib
from collections.abc import Sequence

from nautilus import kernel
from nautilus.auto import Options
from nautilus.errors import NautilusError
from nautilus.ir.tensor import Program, Tensor
from nautilus.schedule import Schedule
from nautilus.target import Target, by_name
from nautilus.tuning.recall import best_stored


def build(
    schedule: Schedule, args: Sequence[Tensor], target: Target | str | None = None, name: str | None = None
) -> kernel.Kernel:
    """The kernel of `schedule`, with `args` as its parameters in order.

    For a plain loop nest, the best stored schedule of the same expression and target is used if there is one.
    """
    if isinstance(schedule, Schedule) and schedule.is_plain and isinstance(args, Sequence):
        # Whatever is wrong with the arguments, the plain build below names it.
        with contextlib.suppress(NautilusError):
            if all(isinstance(tensor, Tensor) for tensor in args):
                program, gpu = Program(tuple(args)), target if isinstance(target, Target) else by_name(target)
                same = set(program.outputs) == set(schedule.outputs)
                if same and (stored := best_stored(program, gpu, Options(strict=schedule.strict))):
                    return kernel.build(stored.schedule, args, gpu, name)
    return kernel.build(schedule, args, target, name)
