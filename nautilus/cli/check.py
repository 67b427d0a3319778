"""`nautilusc check`: is a schedule's kernel right?"""

from __future__ import annotations

import contextlib
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Literal

import typer

from nautilus.cli import subject
from nautilus.cli.output import say, say_json, say_table
from nautilus.errors import CheckError, LimitError

if TYPE_CHECKING:
    from nautilus.emulate import Coverage
    from nautilus.emulate.semantics import Value
    from nautilus.ir.thread import Module

_QUICK_WORK, _BEARABLE_WORK = 3e9, 3e10  # in the emulator's units
_NO_NVRTC = "NVRTC is not installed. `nautilusc doctor` says how to add it."


@dataclass(frozen=True)
class Verdict:
    check: str
    result: Literal["passed", "failed", "skipped"]
    detail: str


def check(
    file: subject.File,
    schedule: subject.ScheduleFile = None,
    size: subject.Sizes = None,
    target: subject.TargetName = None,
    tf32: subject.Tf32 = False,
    strict: subject.Strict = False,
    disable: subject.Disable = None,
    as_json: subject.Json = False,
) -> None:
    """Check a kernel in the emulator, the compiler and on the GPU."""
    from nautilus.lower import lower

    given = subject.load_subject(file, size, target, tf32, strict, disable)
    chosen = given.choose_schedule(schedule)
    module = lower(chosen.schedule, given.program.args, given.target).module
    verdicts = [_in_emulator(given, module), *_on_hardware(given, chosen)]
    passed = all(verdict.result != "failed" for verdict in verdicts)
    if as_json:
        say_json(chosen.to_json() | {"passed": passed, "checks": [asdict(verdict) for verdict in verdicts]})
    else:
        say(f"{file.name} for the {given.target.title}, with {chosen.description}.\n")
        say_table(["Check", "Result", "Detail"], [[*asdict(verdict).values()] for verdict in verdicts])
    raise typer.Exit(0 if passed else 1)


def _in_emulator(given: subject.Subject, module: Module) -> Verdict:
    import numpy as np

    from nautilus import emulate

    program, options = given.program, given.options
    try:
        inputs = emulate.sample_inputs(program)
        outputs = [np.full(output.shape, emulate.poison(output.dtype)) for output in program.outputs]
        coverage = _emulate(module, [*inputs, *outputs])
        expectations = emulate.expect(program, inputs, tf32=options.tf32, strict=options.strict)
        filled = [pair for pair in zip(outputs, expectations, strict=True) if pair[0].size]
        compared = 0
        for (output, expected), computed in zip(
            filled, [c for c in coverage.computed if c.size], strict=True
        ):
            kept = computed.ravel()[expected.places]
            places, values, tolerance = expected.places[kept], expected.values[kept], expected.tolerance[kept]
            replace(expected, places=places, values=values, tolerance=tolerance).verify(
                output.ravel()[places]
            )
            compared += len(places)
    except CheckError as error:
        return Verdict("emulator", "failed", str(error))
    except LimitError as error:
        return Verdict("emulator", "skipped", str(error))
    except MemoryError:
        return Verdict(
            "emulator", "skipped", "The tensors do not fit this machine's memory. Use smaller sizes."
        )
    blocks = f"No race or stray access in {coverage.blocks_run:,} of {coverage.blocks:,} blocks"
    agreement = f"{compared:,} elements agree with the reference"
    if filled and not compared:
        agreement = (
            "values were not compared, since these blocks need the results of others (use smaller sizes)"
        )
    return Verdict("emulator", "passed", f"{blocks}; {agreement}.")


def _emulate(module: Module, arrays: list[Value]) -> Coverage:
    """As much of the grid as is quick."""
    from nautilus import emulate
    from nautilus.emulate.plan import plan_launches

    # Part of a later launch has no values to compare unless the earlier launches ran whole.
    most_work = _BEARABLE_WORK if len(module.launches) > 1 else _QUICK_WORK
    with contextlib.suppress(LimitError):
        if sum(plan.work for plan in plan_launches(module, None)) <= most_work:
            return emulate.run(module, arrays)
    with contextlib.suppress(LimitError):
        return emulate.run(module, arrays, "edges")
    return emulate.run(module, arrays, "last")


def _on_hardware(given: subject.Subject, chosen: subject.Chosen) -> list[Verdict]:
    from nautilus import runtime
    from nautilus.tuning import try_schedule

    if given.target.platform != "cuda" or not runtime.has_compiler():
        lack = f"{given.target.name} is for export only." if given.target.platform != "cuda" else _NO_NVRTC
        return [Verdict("compiler", "skipped", lack), Verdict("gpu", "skipped", lack)]
    trial, gpu = try_schedule(given.problem, chosen.schedule.to_json())
    if trial.status in ("refused", "not compiled", "does not fit"):
        return [
            Verdict("compiler", "failed", trial.reason),
            Verdict("gpu", "skipped", "There is nothing to run."),
        ]
    uses = "; ".join(
        f"{use.registers} registers, {use.spilled_bytes} bytes spilled" for use in trial.launches
    )
    compiled = Verdict("compiler", "passed", f"For {given.target.architecture}: {uses or 'no launch'}.")
    if gpu is None:
        return [compiled, Verdict("gpu", "skipped", f"There is no usable {given.target.title} here.")]
    if trial.time_us is None:
        return [compiled, Verdict("gpu", "failed", trial.reason)]
    timing = f"{trial.time_us:,.1f} µs, measured on {gpu}"
    return [
        compiled,
        Verdict("gpu", "passed", f"Every element is written, and those checked are right. {timing}."),
    ]
