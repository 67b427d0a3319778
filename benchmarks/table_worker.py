"""The work on one row of the speed table. Several processes tune at once, and take turns on the GPU."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

import nautilus as nt
from benchmarks import shared_gpu
from benchmarks.peers import release_memory, work_in_one_thread
from benchmarks.rows import ROWS, Row
from nautilus import analysis, frontends, reference, runtime, tuning
from nautilus.ir import dtypes
from nautilus.ir.tensor import Program, Tensor
from nautilus.schedule import Schedule

Result = dict[str, Any]
COUNTED_TRIALS, EARLY_TRIALS = 256, 64
HOST_BURSTS, HOST_CALLS = 5, 12


def winner_of(run_file: bytes, program: Program) -> tuple[Schedule, Result]:
    """Trials beyond the counted ones only show what a longer search would have found."""
    run, tried = tuning.read_run(run_file)
    assert run.best_trial and run.timing == "measured"
    times = [trial.time_us or math.inf for trial, _ in tried]
    is_counted = run.best_trial <= COUNTED_TRIALS
    winner, trace = tried[run.best_trial - 1 if is_counted else times.index(min(times[:COUNTED_TRIALS]))]
    facts = {"trials": run.trials, "knobs": winner.knobs, "outcomes": Counter(x.status for x, _ in tried)}
    if run.trials > COUNTED_TRIALS:
        facts["first_64"] = min(times) / min(times[:EARLY_TRIALS])
    return tuning.replay(run.problem, trace, program), facts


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
    """A row's kernels, with their data, the right answers and the peer. Only `measure` runs any of them."""

    def __init__(self, row: Row, program: Program, tuned: Schedule | None, turn: FileLock) -> None:
        self.row, self.timed = row, program.at(row.timed_sizes(program))
        self.default = nt.build(row.untuned(program), program.args)
        self.kernel = nt.build(tuned, program.args) if tuned else self.default
        self.launches = [len(kernel.launches) for kernel in (self.kernel, self.default)]  # which compiles
        with turn:
            self.inputs = inputs = [random_input(tensor) for tensor in self.timed.inputs]
            if row.prepare:
                row.prepare(*inputs)
            on_host = [to_numpy(array) for array in inputs]
            self.outputs = [poisoned(tensor) for tensor in self.timed.outputs]
            self.copies = [inputs, *([x.clone() for x in inputs] for _ in range(row.copies - 1))]
            torch.cuda.synchronize()
        self.expectations = reference.expect(self.timed, on_host, tf32=row.options.tf32)
        torch.backends.cuda.matmul.allow_tf32 = row.options.tf32
        self.peer = row.peer_function(inputs)

    def check(self) -> None:
        self.kernel(*self.inputs, *self.outputs)
        arrays = dict(zip(self.timed.args, [*self.inputs, *self.outputs], strict=True))
        for tensor, expected in zip(self.timed.results, self.expectations, strict=True):
            if arrays[tensor].isnan().any():
                raise nt.NautilusError(f"{expected.name} holds NaN.")
            expected.verify(to_numpy(arrays[tensor].reshape(-1)[torch.as_tensor(expected.places)]))

    def calls_of(self, kernel: nt.Kernel) -> Callable[[], object]:
        return in_rotation([partial(kernel, *own, *self.outputs) for own in self.copies])

    def work(self) -> tuple[Result, float]:
        """With its floor."""
        target, row = self.kernel.target, self.row
        if row.least_bytes:  # the count of operations would be a guess, and such rows are bound by memory
            return {"bytes": (least := row.least_bytes(*self.inputs))}, least / target.dram_gb_per_s / 1e3
        work = analysis.workload(self.timed)
        floor_us = work.roofline(target, pieces="pieces" not in row.options.disable).floor_us
        return {"flops": work.flops, "bytes": work.least_bytes}, floor_us

    def measure(self) -> Result:
        row, inputs, ours, (work, floor_us) = self.row, self.inputs, self.calls_of(self.kernel), self.work()
        result = {"gpu": torch.cuda.get_device_name()} | work
        self.check()
        if self.peer:
            peers = [row.peer_call(self.peer, own) for own in self.copies]
            for peer in peers:
                peer()
            timings = runtime.time_us(ours, in_rotation(peers), rounds=15)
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
        result |= {"group": row.group, "peer": row.peer, "must": row.must, "aim": row.aim}
        return result | {"dram_gb_per_s": self.kernel.target.dram_gb_per_s}


class Worker:
    def __init__(self, lock: Path, runs: Path, trials: int) -> None:
        self.lock, self.turn, self.runs, self.trials = lock, shared_gpu.turn_on_gpu(lock), runs, trials
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        work_in_one_thread()

    def run_file(self, row: Row, program: Program) -> bytes:
        """Rows that differ only in the sizes at which they are timed share one."""
        problem = tuning.pose(program, nt.target.cuda(), row.options, row.operator)
        path = self.runs / f"{row.operator}-{problem.key[:8]}.json"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                path.write_bytes(shared_gpu.tune(problem, self.trials, self.lock))
        return path.read_bytes()

    def measure(self, name: str) -> Result:
        row = next(row for row in ROWS if row.name == name)
        program = frontends.read_program(row.path, row.sizes)
        tuned, facts = (
            winner_of(self.run_file(row, program), program) if self.trials else (None, {"trials": 0})
        )
        entry = Entry(row, program, tuned, self.turn)
        with self.turn:
            try:
                return facts | entry.measure()
            finally:
                del entry
                release_memory()
