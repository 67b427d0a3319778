"""Imports the 200 modules of KernelBench's levels 1 and 2, and builds each one's default kernel.

    python benchmarks/kernelbench.py PATH              on a GPU: checks each, and times it beside PyTorch
    python benchmarks/kernelbench.py PATH --estimate   with no GPU: launches, estimated time and the floor
    python benchmarks/kernelbench.py PATH --small      with no GPU: values, with the sizes made small
    python benchmarks/kernelbench.py PATH 1/19 2       one module, and a whole level

PATH is a checkout of github.com/ScalingIntelligence/KernelBench, whose files this runs. A ratio is the peer's
time divided by ours. As in PyTorch by default, convolutions may round to TF32 and other products may not.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from benchmarks.kernelbench_worker import Result, Worker
from nautilus.processes.pool import Pool

DTYPES = "float32", "bfloat16"
MODULE_SECONDS = 300


def modules(root: Path, names: list[str]) -> dict[str, Path]:
    found = {
        f"{level}/{path.name.partition('_')[0]}": path
        for level in "12"
        for path in sorted(
            root.glob(f"KernelBench/level{level}/*.py"), key=lambda x: int(x.name.split("_")[0])
        )
    }
    return {key: path for key, path in found.items() if not names or key in names or key[0] in names}


def name_of(path: Path) -> str:
    return path.stem.partition("_")[2].strip("_")


def attempt(pool: Pool, path: Path, dtype: str, options: argparse.Namespace) -> Result:
    ask = partial(pool.call, seconds=MODULE_SECONDS)
    try:
        if options.estimate:
            return ask("estimate", path, getattr(torch, dtype))
        if options.small:
            return ask("small", path, getattr(torch, dtype), options.emulate)
        return ask("measure", path, getattr(torch, dtype), options.compile)
    except Exception as error:  # one module's fault must not cost the others' results
        return {"error": f"{type(error).__name__}: {str(error)[-400:]}"}


def with_ratio(result: Result, earlier: Result) -> Result:
    """torch.compile is slow to build, so its gain over eager is kept from an earlier run on the same GPU."""
    if "eager_us" not in result:
        return result
    if "compile_gain" in earlier and earlier["gpu"] == result["gpu"]:
        result = {"compile_gain": earlier["compile_gain"]} | result
    peer_us = result["eager_us"] / max(result.get("compile_gain", 1), 1)
    return result | {"peer_us": peer_us, "ratio": peer_us / result["us"]}


def summarise(results: dict[str, Result], peer: str) -> None:
    failed, skipped = ([key for key, x in results.items() if word in x] for word in ("error", "skipped"))
    done = len(results) - len(failed) - len(skipped)
    print(f"{done} of {len(results)} done. Failed: {failed}. Skipped: {skipped}.")
    if ratios := {key: x["ratio"] for key, x in results.items() if "ratio" in x}:
        mean, launches = statistics.geometric_mean(ratios.values()), [results[x]["launches"] for x in ratios]
        print(
            f"Geometric mean against {peer}: {mean:.2f}; {sum(x < 0.5 for x in ratios.values())} under 0.5."
        )
        print(f"{sum(launches)} launches; {launches.count(1)} modules take one.")
        print(
            "Slowest:", ", ".join(f"{key} {ratios[key]:.3f}" for key in sorted(ratios, key=ratios.get)[:20])
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("names", nargs="*", help="levels or modules, such as 2 or 1/19; by default all")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--estimate", action="store_true")
    mode.add_argument("--small", action="store_true")
    mode.add_argument("--compile", action="store_true", help="time torch.compile too")
    parser.add_argument("--emulate", action="store_true", help="with --small: run kernels, not the formulas")
    parser.add_argument(
        "--dtype", choices=DTYPES, action="append", help="by default float32; may be repeated"
    )
    parser.add_argument("--results", type=Path, help="a JSON file that keeps them, row by row")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 16))
    options = parser.parse_intermixed_args()
    if not (chosen := modules(options.path, options.names)):
        parser.error(f"{options.path} has no such module under KernelBench/level1 or level2")
    if not (options.estimate or options.small or torch.cuda.is_available()):
        parser.error("there is no GPU; --estimate and --small need none")

    kept = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    kind = "estimated" if options.estimate else "small" if options.small else "measured"
    tables = {dtype: kept.setdefault(f"{kind} {dtype}", {}) for dtype in options.dtype or DTYPES[:1]}
    # Neighbours are alike, and the largest would not fit the GPU together.
    jobs = [(key, dtype) for dtype in tables for key in random.Random(0).sample(list(chosen), len(chosen))]
    count = min(options.processes, len(jobs))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(count) as threads:
        pool = Pool(partial(Worker, Path(folder, "gpu.lock")), count)
        futures = {
            threads.submit(attempt, pool, chosen[key], dtype, options): (key, dtype) for key, dtype in jobs
        }
        for future in as_completed(futures):
            key, dtype = futures[future]
            result, name = with_ratio(future.result(), tables[dtype].get(key, {})), name_of(chosen[key])
            tables[dtype][key] = {"name": name, **result}
            figures = (
                f"{what} {x:.4g}" if isinstance(x, float) else f"{what} {x}" for what, x in result.items()
            )
            print(f"{key} {name[:50]} ({kind}, {dtype}):", ", ".join(figures), flush=True)
            if options.results:
                options.results.write_text(json.dumps(kept, indent=1) + "\n")
        pool.close()
    for dtype, table in tables.items():
        gains = all("compile_gain" in table[key] for key in chosen if "ratio" in table[key])
        peer = "the faster of eager and torch.compile" if gains else "eager"
        print(f"{dtype}: ", end="")
        summarise(
            {key: table[key] for key in chosen}, "the roofline floor, estimated" if options.estimate else peer
        )
    sys.exit(any("error" in tables[dtype][key] for key, dtype in jobs))


if __name__ == "__main__":
    main()
