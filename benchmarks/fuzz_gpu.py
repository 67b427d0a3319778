"""Runs random kernels on the GPU, and holds each against the reference.

python benchmarks/fuzz_gpu.py general --count 1000
python benchmarks/fuzz_gpu.py several_outputs --count 300
python benchmarks/fuzz_gpu.py tensor_cores --count 400
python benchmarks/fuzz_gpu.py attention --count 100
python benchmarks/fuzz_gpu.py quantized --count 300
python benchmarks/fuzz_gpu.py attention_gradients --count 100
python benchmarks/fuzz_gpu.py extreme --count 400
python benchmarks/fuzz_gpu.py convolutions --count 200
python benchmarks/fuzz_gpu.py pieces --count 300
compute-sanitizer --tool racecheck python benchmarks/fuzz_gpu.py samples --in-process

Parallel processes draw, lower and compile. One more launches, and is replaced if a kernel ruins it. With
--emulate the emulator stands in for the GPU. A case follows from its mode, seed, work and target alone.
"""

import argparse
import multiprocessing
import os
import random
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the processes fill the cores already
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nautilus import codegen, reference, runtime
from nautilus.auto import Options
from nautilus.frontends.gallery import samples
from nautilus.ir.freedoms import ATOMIC
from nautilus.ir.shapes import SizeReader
from nautilus.ir.tensor import Program
from nautilus.lower import lower
from nautilus.target import by_name
from tests import kernels
from tests.fuzz import cases, expressions

WORK = 200_000
SAMPLE_WORK = 20_000_000
KERNEL_SECONDS, BUILD_SECONDS = 30, 90
NAN_BYTE = 0xFF  # in every float type


@dataclass
class Job:
    seed: int
    skipped: bool = False
    description: str = ""
    features: set[str] = field(default_factory=set)
    cases: int = 0  # sets of inputs
    failure: str = ""
    launch: Callable[[], None] | None = None  # raises if the kernel is wrong


def draw(mode: str, seed: int, target: str, work: int) -> cases.Case:
    if mode != "samples":
        return cases.draw_case(mode, seed, [by_name(target)], work)
    draws, sample = random.Random(seed), samples()[seed % len(samples())]
    text = expressions.resized(sample.text, draws, SAMPLE_WORK, (40, 64, 72, 129, 136))
    return cases.schedule_for(text, by_name(target), "default", Options(), draws)


def prepare(options: argparse.Namespace, deadline: float, seed: int) -> Job:
    job = Job(seed, skipped=time.time() > deadline)
    if job.skipped:  # a pool that is ended while its workers write may hang, so it runs dry instead
        return job
    try:
        case = draw(options.mode, seed, options.target, options.work)
        job.description = str(case)
        lowered = kernels.verified(lower(case.schedule, case.program.args, case.target))
        job.features = cases.features_of(case, lowered)
        source = codegen.print_module(lowered.module, "kernel", case.target)
        if options.emulate:
            job.cases = cases.assert_right(case, lowered.module, seed, options.inputs)
            return job
        trials = list(cases.trials_of(case, lowered.module, seed, options.inputs))
        for inputs, expectations in trials if options.both else ():
            cases.verify(kernels.emulated(case.program, lowered.module, inputs), expectations)
        cubin = runtime.compile_source(source.text, case.target).cubin
        job.cases = len(trials)
        plan, is_steady = runtime.plan(lowered.module, source.symbols), ATOMIC not in lowered.module.freedoms
        job.launch = partial(launch, cubin, plan, [Trial.of(case.program, *x, is_steady) for x in trials])
    except Exception:
        job.failure = traceback.format_exc(limit=-4)
    return job


@dataclass
class Trial:
    inputs: list[Any]
    expectations: list[reference.Expected]  # of the updates in place, and then of the outputs
    updated: list[int]  # positions among the inputs
    sizes: tuple[int, ...]
    is_steady: bool  # every run gives the same bits

    @staticmethod
    def of(
        program: Program, inputs: list[Any], expectations: list[reference.Expected], is_steady: bool
    ) -> "Trial":
        sizes = SizeReader(program.inputs, program.dynamic).read([array.shape for array in inputs])
        return Trial(
            inputs, expectations, [program.args.index(x) for x in program.results if x.old], sizes, is_steady
        )


def launch(cubin: bytes, plan: runtime.ModulePlan, trials: list[Trial]) -> None:
    executable = runtime.Executable(cubin, plan)
    for trial in trials:
        run_twice(executable, trial)


def run_twice(executable: runtime.Executable, trial: Trial) -> None:
    """From different poison: a kernel must write everything, and give the same bits every time."""
    outputs = [runtime.DeviceArray(x.shape, x.dtype) for x in trial.expectations[len(trial.updated) :]]
    results = []
    for second in (False, True):
        arrays = [runtime.DeviceArray.upload(array) for array in trial.inputs]
        for output in outputs:
            output.fill(reference.poison(output.dtype.name, second))
        if executable.plan.workspace_bytes:
            executable.workspace(sizes=trial.sizes).fill(NAN_BYTE)
        executable.launch([array.pointer for array in (*arrays, *outputs)], sizes=trial.sizes)
        written = (*(arrays[at] for at in trial.updated), *outputs)
        results.append([array.download().reshape(-1) for array in written])
    for first, again, expected in zip(*results, trial.expectations, strict=True):
        expected.verify(first[expected.places])
        assert not reference.is_poison(first).any(), f"part of {expected.name} was never written"
        assert first.tobytes() == again.tobytes() or not trial.is_steady, (
            f"{expected.name} differs between two runs"
        )


def attempt(run: Callable[[], None]) -> str:
    try:
        run()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


class Child:
    """Launches in another process. After a failure it starts afresh, since a fault ruins the CUDA context."""

    def __init__(self) -> None:
        self.pool = multiprocessing.get_context("spawn").Pool(1)

    def attempt(self, run: Callable[[], None]) -> str:
        try:
            failure = self.pool.apply_async(attempt, (run,)).get(KERNEL_SECONDS)
        except multiprocessing.TimeoutError:
            failure = f"No answer in {KERNEL_SECONDS} s: the kernel hangs, or its process died."
        if failure and not failure.startswith(("CheckError", "AssertionError")):
            self.pool.terminate()
            self.pool = multiprocessing.get_context("spawn").Pool(1)
        return failure


def prepared(seeds: range, make: Callable[[int], Job], processes: int) -> Iterator[Job]:
    waiting = set(seeds)
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        jobs = pool.imap_unordered(make, seeds)
        try:
            while waiting:
                job = jobs.next(BUILD_SECONDS)
                waiting.remove(job.seed)
                yield job
        except multiprocessing.TimeoutError:
            yield from (Job(seed, failure=f"Not built after {BUILD_SECONDS} s.") for seed in sorted(waiting))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=[*cases.MODES, "samples"])
    parser.add_argument("--count", type=int, help="of kernels; by default 1,000, or one for each sample")
    parser.add_argument("--seed", type=int, default=0, help="of the first kernel")
    parser.add_argument("--seconds", type=float, default=300, help="after which it draws no more")
    parser.add_argument("--target", help="by default the GPU that is present")
    parser.add_argument("--work", type=int, default=WORK, help="operations in a general case")
    parser.add_argument("--inputs", type=int, default=1, help="the most sets of inputs for each kernel")
    parser.add_argument("--processes", type=int, default=max(min(os.cpu_count() or 1, 16) - 1, 1))
    parser.add_argument("--in-process", action="store_true", help="launch here, as compute-sanitizer needs")
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--both", action="store_true", help="hold the emulator to the same answers")
    options = parser.parse_args()
    if not (options.emulate or runtime.gpu_name()):
        parser.error("there is no GPU here; --emulate uses the emulator instead")

    count = options.count or (len(samples()) if options.mode == "samples" else 1000)
    make = partial(prepare, options, time.time() + options.seconds)
    run = attempt if options.in_process or options.emulate else Child().attempt
    started, done, tried, failed = time.monotonic(), 0, 0, []
    right: Counter[str] = Counter()
    for job in prepared(range(options.seed, options.seed + count), make, options.processes):
        if job.skipped:
            continue
        done += 1
        if failure := job.failure or (job.launch and run(job.launch)):
            failed.append(job.seed)
            print(
                f"FAILED: {options.mode} --seed {job.seed} --count 1\n{job.description}{failure}\n",
                flush=True,
            )
        else:
            right.update(job.features)
            tried += job.cases
    print("Right kernels by feature:", ", ".join(f"{name} {n}" for name, n in right.most_common()))
    place = "in the emulator" if options.emulate else f"on {runtime.gpu_name()}"
    place += " and in the emulator" * options.both
    extent = f"on {tried} sets of inputs, in {time.monotonic() - started:.0f} s"
    print(f"{done - len(failed)} of {done} kernels are right {place}, {extent}.")
    if failed:
        print("Failed seeds:", *sorted(failed))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
