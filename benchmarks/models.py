"""GPT-2 small and ResNet-50 under torch.compile's `nautilus` backend, beside eager PyTorch and Inductor.

python benchmarks/models.py [gpt2] [resnet50] [--modes inference training] [--dtype bfloat16] [--trials 0]
python benchmarks/models.py --no-gpu      # on fake tensors: what is taken, and how long building takes

The models are built from their configurations by `transformers`, with random weights and no dropout, so that
all contenders compute the same function. Each runs in a process of its own with empty caches, which gives its
cold compile and its peak memory. Those of one mode compile at the same time, and then take turns on the GPU.
The exit status is 1 if Nautilus disagrees with eager.
"""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from benchmarks.model_worker import BATCHES, MODELS, TRAINING_STEPS, Contender, Workload
from nautilus.processes.child import Child

CONTENDERS = "eager", "inductor", "nautilus"
ROUNDS, STEPS_IN_A_ROUND, PATIENCE_SECONDS = 7, 5, 3600
# Nautilus may be this many times as far from the exact result as eager is; or this near, as a share of it.
ERROR_FACTOR, ERROR_FLOOR = 1.5, 1e-5
MOST_ERROR = 0.5  # whatever eager's is, since a result of zeros has an error of 1
LOSS_TOLERANCE = {"float32": 1e-3, "bfloat16": 1e-2}  # relative, at each step


class Entrant:
    """A contender's process, once it has taken its first step."""

    def __init__(self, caches: Path, name: str, mode: str, contender: str, given: argparse.Namespace) -> None:
        self.child = Child(partial(Contender, caches), niceness=0)
        self.first = self.child.call("start", (name, mode, given.dtype, contender, given), PATIENCE_SECONDS)

    def ask(self, method: str, *arguments: object) -> object:
        return self.child.call("ask", (method, *arguments), PATIENCE_SECONDS)


def compare(name: str, mode: str, entrants: dict[str, Entrant], given: argparse.Namespace) -> bool:
    """Errors against float64 first, since only then does a time count."""
    exact = Workload(name, mode, "float64", "eager", given).results()
    torch.cuda.empty_cache()
    errors = {each: ((x.ask("results") - exact).norm() / exact.norm()).item() for each, x in entrants.items()}
    rounds = [
        {each: x.ask("seconds", STEPS_IN_A_ROUND) for each, x in entrants.items()} for _ in range(ROUNDS)
    ]
    seconds = {each: statistics.median(times[each] for times in rounds) for each in entrants}
    print("| | Step | Speed beside eager | Peak memory | First step | Error against float64 |")
    print("| --- |" + " ---: |" * 5)
    for each, entrant in entrants.items():
        step = f"{seconds[each] * 1e3:.2f} ms | {seconds['eager'] / seconds[each]:.2f}"
        memory = f"{entrant.ask('peak_bytes') / 2**30:.2f} GiB"
        print(f"| {each} | {step} | {memory} | {entrant.first['seconds']:.1f} s | {errors[each]:.1e} |")
    agrees = errors["nautilus"] <= min(max(ERROR_FACTOR * errors["eager"], ERROR_FLOOR), MOST_ERROR)
    print(f"\nNautilus {'agrees' if agrees else 'DISAGREES'} with eager.")
    return agrees & (follows_eager(entrants, given) if (name, mode) == ("gpt2", "training") else True)


def follows_eager(entrants: dict[str, Entrant], given: argparse.Namespace) -> bool:
    losses = {each: entrant.ask("losses") for each, entrant in entrants.items()}
    for each, own in losses.items():
        print(f"Losses of {each}:", *(f"{loss:.4f}" for loss in own))
    pairs = zip(losses["nautilus"], losses["eager"], strict=True)
    follows = all(abs(ours - theirs) <= LOSS_TOLERANCE[given.dtype] * theirs for ours, theirs in pairs)
    print(f"Its loss {'follows' if follows else 'DOES NOT FOLLOW'} eager's for {TRAINING_STEPS} steps.")
    return follows


def race(mode: str, given: argparse.Namespace) -> bool:
    has_gpu, agrees = given.device == "cuda", True
    contenders = CONTENDERS if has_gpu else CONTENDERS[-1:]
    with ExitStack() as stack:
        caches = given.caches or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with ThreadPoolExecutor(len(given.models) * len(contenders)) as threads:
            enter = partial(threads.submit, Entrant)
            starts = {
                x: {y: enter(caches / x / mode, x, mode, y, given) for y in contenders} for x in given.models
            }
        for name, own in starts.items():
            entrants = {each: start.result() for each, start in own.items()}
            where = f"measured on {torch.cuda.get_device_name()}" if has_gpu else "built, but not run"
            first = entrants["nautilus"].first
            print(f"\n## {name}, {mode}, {given.dtype}: {where}\n\n{first['report']}\n", flush=True)
            if has_gpu:
                agrees &= compare(name, mode, entrants, given)
            else:
                print(
                    "The first step takes {seconds:.1f} s, and {processor:.1f} s of a core.".format(**first)
                )
            for entrant in entrants.values():
                entrant.child.end()
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=(modes := ["inference", "training"]), default=modes)
    parser.add_argument("--dtype", choices=list(LOSS_TOLERANCE), default="bfloat16")
    parser.add_argument("--batch", type=int, help=f"by default {BATCHES}")
    parser.add_argument("--trials", type=int, default=0)
    parser.add_argument("--no-gpu", dest="device", action="store_const", const="cpu", default="cuda")
    parser.add_argument("--caches", type=Path, help="a folder that keeps them, so that a second run is warm")
    given = parser.parse_args()
    if unknown := set(given.models) - MODELS.keys():
        parser.error(f"There is no model {unknown.pop()}. There are: {', '.join(MODELS)}.")
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. --no-gpu builds the kernels without running them.")
    verdicts = [race(mode, given) for mode in given.modes]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
