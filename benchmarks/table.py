"""Tunes each row of the speed table from an empty store, and times the winner beside its peer. Needs PyTorch.

    python benchmarks/table.py                      every row that has no result yet
    python benchmarks/table.py memory "gemm 512³"   a group, an operator or a row

Results go to benchmarks/results.json row by row, and `report.py` writes them into docs/performance.md.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import numpy as np
import torch

import nautilus as nt
from benchmarks import report
from benchmarks.rows import ROWS, Row
from nautilus import analysis, frontends, reference, runtime, tuning
from nautilus.ir import dtypes
from nautilus.ir.tensor import Program, Tensor
from nautilus.schedule import Schedule

Result = dict[str, Any]
COUNTED_TRIALS, EARLY_TRIALS = 256, 64
HOST_BURSTS, HOST_CALLS = 5, 12


def run_tuner(row: Row, home: Path, trials: int) -> int:
    """The number of the run."""
    command = [sys.executable, "-m", "nautilus", "tune", str(row.path), "--json"]
    command += [f"--trials={trials}", *row.flags, *(f"--size={name}={n}" for name, n in row.sizes.items())]
    environment = os.environ | {"NAUTILUS_HOME": str(home)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise nt.NautilusError(f"Tuning failed: {(done.stdout + done.stderr)[-1500:]}")
    return json.loads(done.stdout)["run"]


def tune(row: Row, program: Program, trials: int, keep: Path | None) -> tuple[Schedule, Result]:
    """Trials beyond the counted ones only show what a longer search would have found."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        number = run_tuner(row, Path(folder), trials)
        seconds, store = time.monotonic() - began, tuning.Store(Path(folder))
        run, tried = store.run(number), store.trials(number)
        assert run.best_trial and run.timing == "measured"
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
            name = re.sub("[^A-Za-z0-9]+", "_", row.name)
            (keep / f"{name}.json").write_bytes(tuning.dump_run(store, number))
        times = [trial.time_us or math.inf for trial in tried]
        winner = tried[run.best_trial - 1]
        if winner.number > COUNTED_TRIALS:
            winner = tried[times.index(min(times[:COUNTED_TRIALS]))]
        result = {"gpu": run.gpu, "trials": run.trials, "tuning_s": seconds, "knobs": winner.knobs}
        result["outcomes"] = Counter(trial.status for trial in tried)
        if trials > COUNTED_TRIALS:
            result["first_64"] = min(times) / min(times[:EARLY_TRIALS])
        return tuning.replay(run.problem, store.trace(number, winner.number), program), result


def random_input(tensor: Tensor) -> torch.Tensor:
    dtype = getattr(torch, tensor.dtype)
    if dtype.is_floating_point:
        drawn = torch.float32 if tensor.dtype in dtypes.FLOAT8 else dtype  # randn has no float8
        return torch.randn(tensor.shape, device="cuda", dtype=drawn).to(dtype)
    return torch.randint(0, 32000, tensor.shape, device="cuda").to(dtype)


def poisoned(tensor: Tensor) -> torch.Tensor:
    return random_input(tensor).fill_(math.nan if tensor.dtype in dtypes.FLOATS else -1)


def to_numpy(array: torch.Tensor) -> Any:
    dtype = dtypes.to_numpy(str(array.dtype).removeprefix("torch."))
    return array.reshape(-1).view(torch.uint8).cpu().numpy().view(dtype).reshape(array.shape)


def check(outputs: list[torch.Tensor], expectations: list[reference.Expected]) -> None:
    for output, expected in zip(outputs, expectations, strict=True):
        if output.isnan().any():
            raise nt.NautilusError(f"{expected.name} holds NaN.")
        expected.verify(to_numpy(output.reshape(-1)[torch.as_tensor(expected.places)]))


def host_us(launch: Callable[[], object], calls: int) -> float:
    """What a call costs the host while the GPU's queue has room."""
    samples = []
    for _ in range(calls):
        began = time.perf_counter()
        launch()
        samples.append(time.perf_counter() - began)
    torch.cuda.synchronize()
    return float(np.median(samples)) * 1e6


def in_rotation(calls: list[Any]) -> Callable[[], object]:
    """Each call is the next of these."""
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


class Entry:
    """A row's kernel, built and checked, with its data and its peer."""

    def __init__(self, row: Row, trials: int, keep: Path | None) -> None:
        self.row, tf32 = row, "--tf32" in row.flags
        program = frontends.read_program(row.path, row.sizes)
        self.timed = timed = program.at(row.timed_sizes(program))
        self.inputs = inputs = [random_input(tensor) for tensor in timed.inputs]
        if row.prepare:
            row.prepare(*inputs)
        self.on_host = [to_numpy(array) for array in inputs]
        self.kernel = self.default = nt.build(row.untuned(program), program.args)
        self.facts: Result = {"gpu": torch.cuda.get_device_name(), "trials": 0}
        with ThreadPoolExecutor(1) as meanwhile:
            expectations = meanwhile.submit(reference.expect, timed, self.on_host, tf32=tf32)
            if trials:
                schedule, self.facts = tune(row, program, trials, keep)
                self.kernel = nt.build(schedule, program.args)
        self.outputs = [poisoned(tensor) for tensor in timed.outputs]
        self.kernel(*inputs, *self.outputs)
        arrays = dict(zip(timed.args, [*inputs, *self.outputs], strict=True))
        check([arrays[tensor] for tensor in timed.results], expectations.result())

        self.copies = [inputs, *([x.clone() for x in inputs] for _ in range(row.copies - 1))]
        torch.backends.cuda.matmul.allow_tf32 = tf32
        self.peers = list(filter(None, map(row.peer_call, self.copies)))
        for peer in self.peers:
            peer()

    def calls_of(self, kernel: nt.Kernel) -> Callable[[], object]:
        return in_rotation([partial(kernel, *own, *self.outputs) for own in self.copies])

    def work(self) -> tuple[Result, float]:
        """With its floor."""
        target, row = self.kernel.target, self.row
        if row.least_bytes:  # the count of operations would be a guess, and such rows are bound by memory
            return {"bytes": (least := row.least_bytes(*self.inputs))}, least / target.dram_gb_per_s / 1e3
        work = analysis.workload(self.timed)
        floor_us = work.roofline(target, pieces="--disable=pieces" not in row.flags).floor_us
        return {"flops": work.flops, "bytes": work.least_bytes}, floor_us

    def measure(self) -> Result:
        row, inputs, ours, (work, floor_us) = self.row, self.inputs, self.calls_of(self.kernel), self.work()
        result = self.facts | work
        torch.backends.cuda.matmul.allow_tf32 = "--tf32" in row.flags
        if self.peers:
            timings = runtime.time_us(ours, in_rotation(self.peers), rounds=15)
            result["us"], result["peer_us"] = (timing.median_us for timing in timings)
        else:
            result["us"], result["peer_us"] = runtime.time_us(ours)[0].median_us, floor_us
        if self.default is not self.kernel:
            tuned, default = runtime.time_us(ours, self.calls_of(self.default))
            result["default_us"] = result["us"] * default.median_us / tuned.median_us
        spare = [torch.empty_like(x) for x in self.outputs]
        in_turn = in_rotation([partial(self.kernel, *inputs, *own) for own in (self.outputs, spare)])
        result["host_us"] = float(np.median([host_us(in_turn, HOST_CALLS) for _ in range(HOST_BURSTS)]))
        if row.eager and row.is_compiled:
            result["eager_us"] = runtime.time_us(partial(row.eager, *inputs), rounds=3)[0].median_us
        elif row.eager:
            result["eager_us"] = result["peer_us"]
        if row.numpy:
            result["numpy_us"] = host_us(partial(row.numpy, *self.on_host), 1 if result["us"] > 50 else 9)
        result |= {"group": row.group, "peer": row.peer, "must": row.must, "aim": row.aim}
        return result | {"dram_gb_per_s": self.kernel.target.dram_gb_per_s}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="groups, operators or rows; by default all that are missing")
    parser.add_argument("--trials", type=int, default=COUNTED_TRIALS, help="0 times the default schedule")
    parser.add_argument("--results", type=Path, default=report.RESULTS)
    parser.add_argument("--keep-runs", type=Path, help="a folder for each row's run file")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False

    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    named = (row for name in options.names for row in ROWS if name in (row.group, row.operator, row.name))
    for row in named if options.names else [row for row in ROWS if row.name not in results]:
        began = time.monotonic()
        try:
            results[row.name] = result = Entry(row, options.trials, options.keep_runs).measure()
        except nt.NautilusError as error:
            print(f"{row.name}: {error}", flush=True)
            continue
        ordered = {row.name: results[row.name] for row in ROWS if row.name in results}
        options.results.write_text(json.dumps(ordered, indent=1, ensure_ascii=False) + "\n")
        figures = (
            f"{result['us']:.1f} µs, {result['peer_us'] / result['us']:.3f} of {row.peer} (must {row.must})"
        )
        knobs = result.get("knobs", {}).values()
        print(f"{row.name}: {figures}, in {time.monotonic() - began:.0f} s;", *knobs, flush=True)
        torch.cuda.empty_cache()
    if options.results == report.RESULTS:
        report.write()


if __name__ == "__main__":
    main()
