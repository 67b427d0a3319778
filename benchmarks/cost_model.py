"""Holds the cost model against times that were recorded on a GPU. Only `record` needs one.

python benchmarks/cost_model.py                   # the table of docs/cost-model.md
python benchmarks/cost_model.py fit               # new constants, from the operators in FITTING
python benchmarks/cost_model.py add RUN.json ...  # takes in the trials of saved tuning runs
python benchmarks/cost_model.py record [NAME ...] # times each operator's starts and some random schedules
"""

from __future__ import annotations

import argparse
import json
import lzma
import random
import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import spearmanr

from nautilus import analysis, tuning
from nautilus.analysis.constants import FITTED, Constants
from nautilus.analysis.cost import time_counts
from nautilus.auto import Space
from nautilus.errors import DeviceError, NautilusError
from nautilus.lower import lower
from nautilus.schedule import Schedule
from nautilus.tuning.backend import gpu_reserved
from nautilus.tuning.decoding import decode
from nautilus.tuning.records import Knobs, Problem, Trace, Trial
from nautilus.tuning.trial_pipeline import Limits, TrialPipeline

DATA = Path(__file__).with_name("measured_schedules.json.xz")
# At any sizes. Every other operator is held out.
FITTING = (
    "gemm", "gemm_bf16", "gemm_fp8", "gemm_int4_weights", "conv2d", "attention", "softmax", "transpose",
    "depthwise", "column_sum", "gemv", "cumulative_sum",
)  # fmt: skip
LIMITS = {  # within which a constant still means what its name says
    "issue_efficiency": (0.5, 1), "dram_efficiency": (0.5, 1), "l2_efficiency": (0.5, 1.5),
    "wait_overlap": (1, 8), "memory_overlap": (1, 12), "block_latency": (100, 3000),
    "shared_latency": (10, 40), "l2_latency": (250, 500),
}  # fmt: skip
UNFITTED = ("late_tile", "torn_sector")  # too few of the recorded schedules depend on them
DRAWN, STARTS, COMPARED, SEARCHED = 32, 8, 40, 64


@dataclass(frozen=True)
class Measured:
    steps: str
    knobs: Knobs
    uses: list[list[int]]  # registers and spilled bytes, for each launch
    time_us: float
    drawn: bool  # at random; the others were chosen by a search, with the model's help


@dataclass
class Operator:
    problem: Problem
    gpu: str
    schedules: list[Measured] = field(default_factory=list)

    @property
    def name(self) -> str:
        problem = self.problem
        flags = ["--tf32"] * problem.tf32 + [f"--disable {feature}" for feature in problem.disable]
        return " ".join([problem.title, "×".join(map(str, problem.sizes.values())), *flags])

    @property
    def space(self) -> Space:
        outputs = tuning.program_of(self.problem).outputs
        return Space(outputs, tuning.target_of(self.problem), tuning.options_of(self.problem))

    def take(self, trials: Iterable[tuple[Trial, Trace]], drawn: bool) -> None:
        """A schedule that is measured again keeps only its new time."""
        known = {each.steps: each for each in self.schedules}
        for trial, trace in trials:
            if trial.time_us:
                steps = tuning.replay(self.problem, trace).to_python()
                uses = [[use.registers, use.spilled_bytes] for use in trial.launches]
                was_drawn = drawn or (steps in known and known[steps].drawn)
                known[steps] = Measured(steps, trial.knobs, uses, float(f"{trial.time_us:.4g}"), was_drawn)
        self.schedules = list(known.values())

    def compared(self) -> list[Measured]:
        """The random schedules if there are enough, else a random part of what the search tried."""
        drawn = [each for each in self.schedules if each.drawn]
        pool = drawn if len(drawn) >= DRAWN // 2 else self.schedules
        return random.Random(0).sample(pool, min(len(pool), COMPARED))


def load(path: Path) -> list[Operator]:
    return [decode(Operator, each) for each in json.loads(lzma.decompress(path.read_bytes()))]


def save(operators: Sequence[Operator], path: Path) -> None:
    path.write_bytes(lzma.compress(json.dumps(list(map(asdict, operators))).encode()))


def add(operators: list[Operator], path: Path) -> None:
    run, trials = tuning.read_run(path.read_bytes())
    if run.gpu is None:
        raise DeviceError(f"The times in {path} are estimates.", "Add only runs that were measured.")
    same = (each for each in operators if (each.problem.key, each.gpu) == (run.problem.key, run.gpu))
    if (operator := next(same, None)) is None:
        operators.append(operator := Operator(run.problem, run.gpu))
    operator.take(trials, run.plan.strategy == "random")


def record(operator: Operator) -> None:
    backend, space = tuning.LocalBackend(), operator.space
    if backend.gpu(space.target) != operator.gpu:
        raise DeviceError(f"{operator.name} was recorded on an {operator.gpu}, and there is none here.")
    with (
        gpu_reserved(backend),
        closing(TrialPipeline(operator.problem, backend, True, backend.cores, Limits())) as pipeline,
    ):
        for drawn, points in ((False, space.starts()[:STARTS]), (True, space.sample(DRAWN, 0))):
            drafts = [draft for draft in pipeline.assess(points) if not isinstance(draft, str)]
            outcomes = [
                each.result() for each in [pipeline.attempt(draft, "search", None) for draft in drafts]
            ]
            operator.take(((outcome.trial, outcome.trace) for outcome in outcomes), drawn)


def counts_of(operator: Operator, schedules: Iterable[Measured]) -> list[tuple[analysis.Counts, float]]:
    """With their times. A schedule that this release refuses, or lowers to other launches, is left out."""
    program, target = tuning.program_of(operator.problem), tuning.target_of(operator.problem)
    pairs = []
    for each in schedules:
        try:
            schedule = Schedule.from_python(program.outputs, each.steps)
            schedule.strict = operator.problem.strict
            module = lower(schedule, program.args, target).module
            uses = [(registers, spilled) for registers, spilled in each.uses]
            pairs.append((analysis.count(module, target, uses), each.time_us))
        except NautilusError:
            continue
    return pairs


@dataclass(frozen=True)
class Score:
    schedules: int
    drawn: bool
    spread: float  # the slower quartile's time over the faster's
    rank: float  # Spearman's correlation
    error: float  # the median factor by which an estimate is off


def score(operator: Operator) -> Score:
    target, compared = tuning.target_of(operator.problem), operator.compared()
    counts, measured = zip(*counts_of(operator, compared), strict=True)
    estimated = [time_counts(each, target).time_us for each in counts]
    return Score(
        len(counts),
        all(each.drawn for each in compared),
        float(np.percentile(measured, 75) / np.percentile(measured, 25)),
        float(spearmanr(estimated, measured).statistic),
        float(np.exp(np.median(np.abs(np.log(np.divide(estimated, measured)))))),
    )


def report(operators: Sequence[Operator]) -> None:
    with ProcessPoolExecutor(tuning.LocalBackend().cores) as workers:
        scores = list(zip(operators, workers.map(score, operators), strict=True))
    print(f"Recorded on {', '.join(sorted({operator.gpu for operator in operators}))}.")
    for title, fitted in (("Held out", False), ("Fitted to", True)):
        chosen = [pair for pair in scores if (pair[0].problem.title in FITTING) == fitted]
        if not chosen:
            continue
        print(f"\n| {title} | Schedules | Quartiles apart | Rank correlation | Typical error |")
        print("| --- | --- | --- | --- | --- |")
        for operator, each in chosen:
            print(
                f"| {operator.name} | {each.schedules} {'drawn' if each.drawn else 'searched'} "
                f"| {each.spread - 1:.0%} | {each.rank:.2f} | {each.error - 1:.0%} |"
            )
        rank, error = (statistics.median(getattr(x, key) for _, x in chosen) for key in ("rank", "error"))
        print(f"| **Median** | | | **{rank:.2f}** | **{error - 1:.0%}** |")


def fitting_counts(operator: Operator) -> list[tuple[analysis.Counts, float]]:
    searched = [each for each in operator.schedules if not each.drawn]
    drawn = [each for each in operator.schedules if each.drawn][:COMPARED]
    return counts_of(operator, drawn + random.Random(0).sample(searched, min(len(searched), SEARCHED)))


def fit(operators: Sequence[Operator]) -> Constants:
    chosen = [operator for operator in operators if operator.problem.title in FITTING]
    with ProcessPoolExecutor(tuning.LocalBackend().cores) as workers:
        return fit_counts(chosen, list(workers.map(fitting_counts, chosen)))


def fit_counts(
    operators: Sequence[Operator], samples: Sequence[list[tuple[analysis.Counts, float]]]
) -> Constants:
    """Least squares on the logarithm of time. Errors within an operator weigh more than its common one, and
    fast schedules more than slow ones."""
    names = [each.name for each in fields(Constants) if each.name not in UNFITTED]
    start = np.log([getattr(FITTED, name) for name in names])
    limits = np.log([LIMITS.get(name, (1e-3, 1e5)) for name in names]).T

    def constants_at(logarithms: np.ndarray) -> Constants:
        return Constants(**dict(zip(names, np.exp(logarithms).tolist(), strict=True)))

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        constants, parts = constants_at(logarithms), [0.05 * (logarithms - start)]
        for operator, pairs in zip(operators, samples, strict=True):
            target = tuning.target_of(operator.problem)
            times = np.array([time_us for _, time_us in pairs])
            errors = np.log([time_counts(x, target, constants).time_us for x, _ in pairs] / times)
            parts.append((errors - 0.5 * np.median(errors)) * np.sqrt(times.min() / times))
        return np.concatenate(parts)

    best = least_squares(
        residuals, start, bounds=limits, loss="soft_l1", f_scale=0.05, max_nfev=15, diff_step=1e-3
    )
    return Constants(*(float(f"{value:.3g}") for value in astuple(constants_at(best.x))))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", nargs="?", default="report", choices=["report", "fit", "add", "record"])
    parser.add_argument("names", nargs="*", help="run files for `add`; otherwise operators, by default all")
    parser.add_argument("--data", type=Path, default=DATA)
    options = parser.parse_args()
    operators = load(options.data) if options.data.exists() else []
    named = [each for each in operators if not options.names or each.problem.title in options.names]
    if options.action == "add":
        for name in options.names:
            add(operators, Path(name))
        save(operators, options.data)
    elif not named:
        parser.error(f"{options.data} holds no such operator")
    elif options.action == "record":
        for operator in named:
            record(operator)
            save(operators, options.data)
            print(f"{operator.name}: {len(operator.schedules)} schedules", flush=True)
    elif options.action == "fit":
        constants = fit(named)
        print(*(f"{each.name} = {getattr(constants, each.name)}" for each in fields(constants)), sep="\n")
    else:
        report(named)


if __name__ == "__main__":
    try:
        main()
    except NautilusError as error:
        raise SystemExit(str(error)) from None
