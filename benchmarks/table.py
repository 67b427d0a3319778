"""Tunes each row of the speed table from an empty store, and times the winner beside its peer. Needs PyTorch.

    python benchmarks/table.py                      every row that has no result yet
    python benchmarks/table.py memory "gemm 512³"   a group, an operator or a row

Results go to benchmarks/results.json row by row, and `report.py` writes them into docs/performance.md.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import report
from benchmarks.rows import ROWS
from benchmarks.shared_gpu import CORES_A_RUN
from benchmarks.table_worker import COUNTED_TRIALS, Result, Worker
from nautilus.processes.pool import Pool

ROW_SECONDS = 1800


def summary(result: Result) -> str:
    ratio, untuned = result["peer_us"] / result["us"], result["us"] / result.get("default_us", result["us"])
    figures = f"{result['us']:.1f} µs, {ratio:.3f} of {result['peer']} (must {result['must']})"
    return f"{figures}, untuned {untuned:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="groups, operators or rows; by default all that are missing")
    parser.add_argument("--trials", type=int, default=COUNTED_TRIALS, help="0 times the default schedule")
    parser.add_argument("--results", type=Path, default=report.RESULTS)
    parser.add_argument("--runs", type=Path, help="keeps the run files; a row with one is not tuned again")
    parser.add_argument("--processes", type=int, default=max(2 * (os.cpu_count() or 1) // CORES_A_RUN, 1))
    options = parser.parse_args()

    if options.runs:
        options.runs.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    named = [row for name in options.names for row in ROWS if name in (row.group, row.operator, row.name)]
    chosen = named if options.names else [row for row in ROWS if row.name not in results]
    began, failed = time.monotonic(), False
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.processes) as threads:
        worker = partial(Worker, Path(folder, "gpu.lock"), options.runs or Path(folder), options.trials)
        pool = Pool(worker, options.processes)
        ask = partial(threads.submit, pool.call, "measure", seconds=ROW_SECONDS)
        futures = {ask(row.name): row.name for row in chosen}
        for future in as_completed(futures):
            name = futures[future]
            if error := future.exception():  # one row's fault must not cost the others' results
                print(f"{name}: {error}", flush=True)
                failed = True
                continue
            results[name] = future.result()
            ordered = {row.name: results[row.name] for row in ROWS if row.name in results}
            options.results.write_text(json.dumps(ordered, indent=1, ensure_ascii=False) + "\n")
            print(f"{time.monotonic() - began:3.0f} s  {name}: {summary(results[name])}", flush=True)
        pool.close()
    if options.results == report.RESULTS:
        report.write()
    sys.exit(failed)


if __name__ == "__main__":
    main()
