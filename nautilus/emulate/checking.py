"""The whole check: sample inputs, as much of the grid as is quick, and the comparison with the reference."""

import contextlib
from dataclasses import replace

import numpy as np

from nautilus.emulate.expected import expect
from nautilus.emulate.machine import Coverage, run
from nautilus.emulate.plan import longest_chain, whole_work
from nautilus.emulate.samples import poison, sample_inputs
from nautilus.emulate.semantics import Value
from nautilus.errors import LimitError
from nautilus.ir import dtypes, freedoms
from nautilus.ir.tensor import Program
from nautilus.ir.thread import Module

_QUICK_WORK, _BEARABLE_WORK = 3e9, 3e10  # in the emulator's units
_NOT_COMPARED = "values were not compared, since these blocks need the results of others (use smaller sizes)"


def check(program: Program, module: Module, tf32: bool = False) -> str:
    """Says how much was checked. Raises CheckError at a fault, and LimitError if nothing can be checked."""
    rounded = [dtype for dtype in dtypes.HALVES if freedoms.rounded_to(dtype) in module.freedoms]
    try:
        inputs = sample_inputs(program)
        outputs = [np.full(output.shape, poison(output.dtype)) for output in program.outputs]
        coverage = _run_what_is_quick(module, [*inputs, *outputs])
        expectations = expect(
            program,
            inputs,
            tf32=tf32 or freedoms.TF32 in module.freedoms,
            strict=module.strict,
            longest_chain=longest_chain(module),
            rounded_to=min(rounded, default=None),  # bfloat16, the coarser, if there are both
        )
    except MemoryError:
        raise LimitError("The tensors do not fit this machine's memory.", "Use smaller sizes.") from None
    filled = [pair for pair in zip(outputs, expectations, strict=True) if pair[0].size]
    compared = 0
    for (output, expected), computed in zip(filled, [c for c in coverage.computed if c.size], strict=True):
        kept = computed.ravel()[expected.places]
        places, values, tolerance = expected.places[kept], expected.values[kept], expected.tolerance[kept]
        replace(expected, places=places, values=values, tolerance=tolerance).verify(output.ravel()[places])
        compared += len(places)
    agreement = f"{compared:,} elements agree with the reference"
    if filled and not compared:
        agreement = _NOT_COMPARED
    return f"No race or stray access in {coverage.blocks_run:,} of {coverage.blocks:,} blocks; {agreement}."


def _run_what_is_quick(module: Module, arrays: list[Value]) -> Coverage:
    # Part of a later launch has no values to compare unless the earlier launches ran whole.
    most_work = _BEARABLE_WORK if len(module.launches) > 1 else _QUICK_WORK
    if whole_work(module) <= most_work:
        return run(module, arrays)
    with contextlib.suppress(LimitError):
        return run(module, arrays, "edges")
    return run(module, arrays, "last")
