"""How near each search strategy comes to the optimum of a recorded table, and what it costs.

    python benchmarks/search.py [--seeds 20] [--strategies bayesian random] [--data ../shared/data]

A table holds a time for every candidate, so no GPU is needed and the optimum is known.
"""

import argparse
import csv
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from nautilus.search import STRATEGIES, Candidate, key_of, minimize

KNOB_COLUMNS = 10
LONG_SEARCH = 1000
MOST_MILLISECONDS = 50


@dataclass(frozen=True)
class Table:
    file: str
    time_column: str
    trials: int
    goal: float  # the share of the optimum's speed that the median Bayesian search must reach


TABLES = (Table("gemm_rtx3090.csv", "time_ms", 100, 0.95), Table("sgemm_4096_h100.csv", "us", 128, 0.99))


class Recording:
    def __init__(self, path: Path, time_column: str) -> None:
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        knobs = list(rows[0])[:KNOB_COLUMNS]
        self.candidates = [{knob: int(row[knob]) for knob in knobs} for row in rows]
        self.times = {
            key_of(candidate): float(row[time_column])
            for candidate, row in zip(self.candidates, rows, strict=True)
        }

    def measure(self, candidate: Candidate) -> float:
        return self.times[key_of(candidate)]

    def search(self, strategy: str, trials: int, seed: int) -> tuple[float, float]:
        """The share of the optimum's speed that was found, and the processor milliseconds a trial."""
        start = time.process_time()
        result = minimize(self.measure, self.candidates, trials=trials, seed=seed, strategy=strategy)
        assert result.time is not None
        return min(self.times.values()) / result.time, (time.process_time() - start) * 1e3 / trials


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--strategies", nargs="+", choices=list(STRATEGIES), default=list(STRATEGIES))
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    arguments = parser.parse_args()

    met = True
    print("| Table | Strategy | Trials | Median | Worst | Seeds at the goal | ms a trial |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for table in TABLES:
        if not (arguments.data / table.file).exists():
            parser.error(f"{arguments.data} has no {table.file}; name its folder with --data")
        recording = Recording(arguments.data / table.file, table.time_column)
        for strategy in arguments.strategies:
            budgets = [(table.trials, arguments.seeds)]
            budgets += [(LONG_SEARCH, 1)] if strategy == "bayesian" else []
            for trials, seeds in budgets:
                results = [recording.search(strategy, trials, seed) for seed in range(seeds)]
                shares, costs = zip(*results, strict=True)
                share, cost = statistics.median(shares), statistics.median(costs)
                reached = f"{sum(share >= table.goal for share in shares)} of {seeds}"
                cells = [table.file, strategy, trials, f"{share:.3f}", f"{min(shares):.3f}", reached]
                print("|", " | ".join(map(str, cells)), f"| {cost:.1f} |", flush=True)
                met &= strategy != "bayesian" or (share >= table.goal and cost <= MOST_MILLISECONDS)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
