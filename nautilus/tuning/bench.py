"""The work on a candidate that needs the GPU. It runs in one child process, which a fault may ruin."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from nautilus import emulate, runtime
from nautilus.errors import CheckError
from nautilus.ir import dtypes
from nautilus.runtime import DeviceArray, Executable, Timing
from nautilus.tuning.problem import program_of
from nautilus.tuning.records import Problem
from nautilus.tuning.workshop import INPUT_SEED, Binary

_NAN_BYTE = 0xFF  # in every float type


class Bench:
    def __init__(self, problem: Problem) -> None:
        self._program = program_of(problem)
        self._outputs = [DeviceArray(output.shape, output.dtype) for output in self._program.outputs]
        self._upload_inputs()
        # CuPy compiles its own small kernels at their first use, which must not count against a candidate.
        DeviceArray((1,), "uint8").fill(_NAN_BYTE)
        for output in self._outputs:
            output.fill(0)
            output.count(0)
            output.download(np.arange(min(2, int(np.prod(output.shape)))))

    def ready(self) -> None:
        """Answers once the bench is set up, so that a fault in that is not blamed on a candidate."""

    def measure(self, binary: Binary, expectations: list[emulate.Expected], slow_us: float) -> Timing:
        """Raises CheckError for a wrong result, which is never timed."""
        executable = Executable(binary.cubin, binary.plan)
        try:
            self._check(executable, expectations)
        except CheckError:
            self._upload_inputs()  # a kernel that is wrong may have written anywhere
            raise
        return runtime.time_us(self._launcher(executable), rounds=5, burst_us=1000, slow_us=slow_us)[0]

    def compare(self, binaries: list[Binary]) -> list[Timing]:
        executables = [Executable(binary.cubin, binary.plan) for binary in binaries]
        return runtime.time_us(*map(self._launcher, executables), rounds=11)

    def _upload_inputs(self) -> None:
        self._inputs: list[DeviceArray] = []  # frees the old ones first
        self._inputs = [
            DeviceArray.upload(array) for array in emulate.sample_inputs(self._program, INPUT_SEED)
        ]

    def _launcher(self, executable: Executable) -> Callable[[], None]:
        return partial(executable.launch, [array.pointer for array in (*self._inputs, *self._outputs)])

    def _run_on_poison(self, executable: Executable, second: bool = False) -> None:
        """Leaves nothing that an earlier candidate computed, in the outputs or in the workspace."""
        for output in self._outputs:
            output.fill(emulate.poison(output.dtype.name, second))
        if executable.plan.workspace_starts:
            executable.workspace().fill(_NAN_BYTE)
        self._launcher(executable)()

    def _check(self, executable: Executable, expectations: list[emulate.Expected]) -> None:
        self._run_on_poison(executable)
        for output, expected in zip(self._outputs, expectations, strict=True):
            unwritten = output.count(emulate.poison(expected.dtype))
            if unwritten and expected.dtype not in dtypes.FLOATS:
                # Any integer may be a true result. Only an element that follows the poison is unwritten.
                self._run_on_poison(executable, second=True)
                other = output.download()
                self._run_on_poison(executable)
                unwritten = int(np.count_nonzero(output.download() != other))
            if unwritten:
                raise CheckError(f"{unwritten} elements of {expected.name} were never written.")
            expected.verify(output.download(expected.places))
