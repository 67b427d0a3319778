"""Makes all the app's recordings again, on a GPU: each lesson's kernels, and a few small tuning runs.

python benchmarks/record.py app/data/recordings
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # app/ is not an installed package

from app import recordings
from app.lessons import lessons
from app.recordings import RecordedKernel
from nautilus import codegen, frontends, runtime, tuning
from nautilus.auto import Options
from nautilus.course import Experiment
from nautilus.errors import CheckError, DeviceError, NautilusError
from nautilus.frontends.gallery import samples
from nautilus.ir.thread import Module
from nautilus.target import CUDA_NAMES, Target, cuda
from nautilus.tuning.compile_worker import Binary, CompileWorker, code_digest
from nautilus.tuning.cublas_baseline import CublasWorker, as_product
from nautilus.tuning.measure_worker import MeasureWorker

SLOW_US = 50_000  # a kernel that takes longer is timed once
PRODUCT_SIZES = {"M": 1024, "N": 1024, "K": 1024}
RUNS = {  # the sample, its sizes and the strategy
    "product": ("gemm", PRODUCT_SIZES, "bayesian"),
    "softmax": ("softmax", {"M": 4096}, "bayesian"),
    "convolution": ("conv2d", {}, "bayesian"),
    "product-random": ("gemm", PRODUCT_SIZES, "random"),
}


def compile_module(module: Module, target: Target) -> Binary:
    source = codegen.print_module(module, "lesson", target)
    return Binary(runtime.compile_source(source.text, target).cubin, runtime.plan(module, source.symbols))


@dataclass(frozen=True)
class Subject:
    label: str
    problem: tuning.Problem
    module: Module
    may_be_wrong: bool


def subjects(target: Target) -> dict[str, Subject]:
    """Each distinct kernel of the lessons, by the digest of its code."""
    found: dict[str, Subject] = {}
    for lesson in lessons().values():
        for experiment in lesson.experiments:
            problem, module = tuning.pose(experiment.program(), target), experiment.module(target)
            label, racy = f"{lesson.title}: {experiment.label}", bool(experiment.without_barrier)
            found.setdefault(code_digest(module, target), Subject(label, problem, module, racy))
    return found


def record_lessons(target: Target, gpu: str) -> dict[str, RecordedKernel]:
    kernels = subjects(target)
    problems = {subject.problem.key: subject.problem for subject in kernels.values()}
    with ThreadPoolExecutor() as pool:  # NVRTC and NumPy let go of the GIL
        binaries = {key: pool.submit(compile_module, each.module, target) for key, each in kernels.items()}
        compilers = {key: CompileWorker(problem) for key, problem in problems.items()}
        expected = {
            key: pool.submit(compiler.answer, compiler.samples()[0]) for key, compiler in compilers.items()
        }
    measure_workers = {key: MeasureWorker(problem) for key, problem in problems.items()}

    recorded = {}
    for digest, subject in kernels.items():
        label, key = subject.label, subject.problem.key
        try:
            timing = measure_workers[key].measure(binaries[digest].result(), expected[key].result(), SLOW_US)
        except CheckError as error:
            if not subject.may_be_wrong:
                raise CheckError(f"{label}: {error}") from error
            recorded[digest] = RecordedKernel(label, gpu, target.name, None, wrong=error.cause)
            print(f"{label:44} wrong, as it may be: {error.cause}")
        else:
            spread = round(timing.spread_us, 2) if timing.samples > 1 else None
            recorded[digest] = RecordedKernel(label, gpu, target.name, round(timing.median_us, 2), spread)
            print(f"{label:44} {timing.median_us:12,.1f} µs")
    return recorded


def broken_steps(target: Target, recorded: dict[str, RecordedKernel]) -> list[str]:
    """The lessons that say they are faster than the one before, and were not."""

    def time_us(experiment: Experiment) -> float:
        return recorded[code_digest(experiment.module(target), target)].time_us or 0

    return [
        f"{lesson.title} is not faster than {earlier.title}."
        for lesson in lessons().values()
        if lesson.faster
        and (earlier := lesson.builds_on)
        and time_us(lesson.experiment) >= time_us(earlier.experiment)
    ]


def record_run(name: str, target: Target, trials: int, seconds: float) -> tuple[bytes, float | None]:
    sample, sizes, strategy = RUNS[name]
    program = frontends.parse(next(each.text for each in samples() if each.name == sample), **sizes)
    problem = tuning.pose(
        program, target, Options(disable=["pieces"]), sample
    )  # the pages explain one rule's knobs
    with tempfile.TemporaryDirectory() as home:  # an empty store, so that no earlier run helps
        store = tuning.Store(home)
        run = tuning.create(store, problem, tuning.Plan(trials, seconds, strategy=strategy))
        run = tuning.execute(store, run.id)
        if run.best_us is None:
            raise DeviceError(f"{name}: {run.summary}")
        content = tuning.dump_run(store, run.id)
    library_us = None
    if as_product(program):
        try:
            library_us = CublasWorker(problem).measure()
        except NautilusError as error:
            print(f"{name}: there is no time for cuBLAS. {error}")
    print(f"{name}: {run.summary}" + (f" cuBLAS takes {library_us:,.1f} µs." if library_us else ""))
    return content, library_us


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the two files go")
    parser.add_argument("--only", choices=("lessons", "runs"))
    parser.add_argument("--trials", type=int, default=96, help="of each tuning run, at most")
    parser.add_argument("--seconds", type=float, default=60, help="of each tuning run, at most")
    arguments = parser.parse_args()

    began, target, broken = time.monotonic(), cuda(), []
    gpu = tuning.LocalBackend().gpu(target)
    if gpu is None or target.name not in CUDA_NAMES:
        raise DeviceError("Recording needs CuPy, NVRTC and one of these GPUs: " + ", ".join(CUDA_NAMES) + ".")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if arguments.only != "runs":
        recorded = record_lessons(target, gpu)
        recordings.write_kernels(arguments.folder, recorded)
        broken = broken_steps(target, recorded)
    if arguments.only != "lessons":
        runs = {}
        for name in RUNS:
            runs[name] = record_run(name, target, arguments.trials, arguments.seconds)
            recordings.write_runs(arguments.folder, runs)
    print(*broken, f"Recorded on {gpu} in {time.monotonic() - began:.0f} s.", sep="\n")
    return 1 if broken else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except NautilusError as error:
        sys.exit(str(error))
