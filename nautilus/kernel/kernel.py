"""A lowered schedule that can be called, emulated, read and exported. It compiles when it first must."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nautilus import analysis, codegen, emulate, reference, runtime
from nautilus.auto import default_schedule
from nautilus.codegen.names import ascii_name
from nautilus.errors import ArgumentError
from nautilus.files import write_file
from nautilus.frontends import to_notation
from nautilus.frontends.values import Detached
from nautilus.gradients import grad
from nautilus.ir import freedoms
from nautilus.ir.shapes import check_readable
from nautilus.ir.sizes import typical
from nautilus.ir.tensor import Program, Tensor
from nautilus.kernel import pytorch
from nautilus.kernel.arguments import Signature, unwrap
from nautilus.kernel.launcher import Launcher
from nautilus.lower import Lowered, lower
from nautilus.lower.driver import with_updates
from nautilus.runtime.arrays import HOST, NUMPY, library_of
from nautilus.schedule import Schedule
from nautilus.target import Target, by_name


@dataclass(frozen=True)
class LaunchFacts:
    name: str  # of the CUDA function
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    registers: int  # of one thread
    spilled_bytes: int
    estimated: bool  # those two are the compiler's own figures, unless there is no compiler


def build(
    schedule: Schedule, args: Sequence[Tensor], target: Target | str | None = None, name: str | None = None
) -> "Kernel":
    """`args` are the kernel's parameters, in order.

    With no name, the kernel is named after its first output, and exported functions after their file.
    """
    if not isinstance(schedule, Schedule):
        remedy = "Make one with create_schedule or default_schedule."
        raise ArgumentError(f"build takes a schedule first, not {type(schedule).__name__}.", remedy)
    if not isinstance(args, Sequence) or not all(isinstance(tensor, Tensor) for tensor in args):
        raise ArgumentError("args must be a list of tensors: the inputs and the outputs.")
    if not isinstance(name, str | None):
        raise ArgumentError(f"name must be text, not {type(name).__name__}.")
    target = target if isinstance(target, Target) else by_name(target)
    program = Program(with_updates(schedule, args))
    lowered = lower(schedule, program.args, target)
    check_readable(program.args, program.dynamic)
    return Kernel(program, lowered, target, name, schedule.to_python())


class Kernel:
    def __init__(
        self, program: Program, lowered: Lowered, target: Target, name: str | None, steps: str
    ) -> None:
        self.program, self.lowered, self.target = program, lowered, target
        self.name, self._given_name = name or (program.outputs or program.results)[0].name, name
        self._steps = steps
        self._signature = Signature(program)
        self._launcher = Launcher(self._signature, self.load)

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(map(repr, self.program.args))}) for {self.target.name}>"

    def __call__(self, *arrays: Any, stream: Any = None) -> Any:
        """Runs on the GPU, filling the outputs in place. Given only the inputs, it returns the outputs."""
        return unwrap(self._launcher.run(arrays, stream))

    def emulate(self, *arrays: Any) -> Any:
        """The same on the CPU, thread by thread, with checks for races, bounds and unwritten values."""
        signature, outputs = self._signature, []
        call = signature.check(given := signature.with_scalars(arrays))
        if (device := call.device) != HOST:
            name = next(
                x.name
                for x, array in zip(signature.tensors_for(given), given, strict=True)
                if library_of(array, "") is not NUMPY
            )
            raise ArgumentError(f"{name} is on GPU {device}, but emulate takes NumPy arrays.")
        if len(arrays) < len(signature.args):
            shapes = zip(signature.output_shapes(*call.sizes), signature.outputs, strict=True)
            outputs = [NUMPY.empty(shape, output.dtype, HOST) for shape, output in shapes]
            signature.check(given := signature.with_outputs(given, outputs))
        emulate.run(self.lowered.module.at(call.sizes), given)
        return unwrap(outputs)

    @cached_property
    def printed(self) -> codegen.Source:
        """The source, with the origin of each line."""
        return codegen.print_module(self.lowered.module, self.name, self.target)

    @property
    def source(self) -> str:
        return self.printed.text

    @property
    def workspace_bytes(self) -> int:
        """Of the scratch memory that passes results between launches, at the typical sizes."""
        return typical(self.lowered.module.workspace_bytes)

    @cached_property
    def compiled(self) -> runtime.Compiled:
        """The machine code, with `.ptx` and `.sass()`."""
        return runtime.compile_source(self.source, self.target)

    @cached_property
    def launches(self) -> tuple[LaunchFacts, ...]:
        module, symbols = self.lowered.module.at(), self.printed.symbols
        estimated = self.target.platform != "cuda" or not runtime.has_compiler()
        if estimated:
            uses = [(x.registers, x.spilled_bytes) for x in analysis.count(module, self.target).launches]
        else:
            uses = [(x.registers, x.spilled_bytes) for x in map(self.compiled.resources.__getitem__, symbols)]
        return tuple(
            LaunchFacts(symbols[call.launch], x.grid, x.block, x.shared_bytes, *uses[call.launch], estimated)
            for call, x in module.calls
        )

    def standalone(self, file_name: str, timing: str | None = None) -> str:
        """The text that `export` writes to a file of that name."""
        provenance = codegen.Provenance(to_notation(self.program), self._steps, timing or self._timing())
        name = self._given_name or Path(file_name).stem
        module, samples = self.lowered.module, reference.choose_samples(self.program)
        return codegen.print_file(self.program, module, name, self.target, provenance, file_name, samples)

    def export(self, path: str | os.PathLike[str], timing: str | None = None, *, force: bool = False) -> Path:
        """Writes one file that needs only the CUDA toolkit. `timing` replaces the header's estimate.

        Without `force`, it replaces only an exported file that nobody has edited.
        """
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"export takes the path of a file, not {type(path).__name__}.")
        path = Path(path)
        refusal = "It is no unedited export of Nautilus's. Name another file, or pass force=True."
        replace = force or codegen.is_unedited_export(path)
        write_file(path, self.standalone(path.name, timing).encode(), None if replace else refusal)
        return path

    def gradient(self, wrt: Sequence[str | Tensor] | None = None, of_updates: bool = False) -> "Kernel":
        """Of `grad(program, wrt)`, by its default schedule, under the numeric rules that this one follows."""
        program, module = grad(self.program, wrt, of_updates=of_updates), self.lowered.module
        tf32, atomics = (freedom in module.freedoms for freedom in (freedoms.TF32, freedoms.ATOMIC))
        schedule = default_schedule(
            program.outputs, self.target, tf32=tf32, strict=module.strict, atomics=atomics
        )
        return build(schedule, program.args, self.target, f"{self.name}_gradient")

    def torch_op(self, *, emulate: bool = False) -> Any:
        """A differentiable PyTorch operator from the inputs to the outputs. torch.compile can trace it.

        With `emulate` it takes tensors on the CPU, and runs in the emulator.
        """
        # PyTorch caches compiled graphs on disk by the operator's name, so the name follows the code.
        ranges = [(size.lo, size.hi, size.multiple_of) for size in self.program.dynamic]
        detached = [isinstance(stage, Detached) and (stage.custom or True) for stage in self.program.stages]
        facts = f"{self!r}{ranges}{detached}{self.source}"
        digest = hashlib.sha256(facts.encode(errors="replace")).hexdigest()[:12]
        return pytorch.register(f"{ascii_name(self.name)}_{digest}{'_emulated' * emulate}", self, emulate)

    def _timing(self) -> str:
        time_us = analysis.estimate(self.lowered.module, self.target).time_us
        return f"{time_us:,.1f} us, estimated for {self.target.name}. The self-test measures it."

    def load(self, device: int) -> runtime.Executable:
        """On a GPU of another architecture than the target, the same program is compiled for that GPU."""
        module, gpu = self.lowered.module, runtime.host_for(self.lowered.module, self.target, device)
        if gpu.architecture == self.target.architecture:
            compiled = self.compiled
        else:
            compiled = runtime.compile_source(codegen.print_module(module, self.name, gpu).text, gpu)
        return runtime.Executable(compiled.cubin, runtime.plan(module, self.printed.symbols), device)
