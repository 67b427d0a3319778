"""How far the first advice leads from the plain loop nest, on each plain sample whose default is one launch.

python benchmarks/advisor.py [SAMPLE...]

All speeds are estimates, so the table is the same on any machine. Only the last line is a timing.
"""

import statistics
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nautilus import frontends
from nautilus.advise import Advice, Advisor
from nautilus.analysis import Estimate, estimate
from nautilus.auto import default_schedule
from nautilus.ir.expr import Reduce, loads
from nautilus.ir.expr.nodes import Ranked
from nautilus.ir.tensor import Program, Scatter
from nautilus.lower import lower
from nautilus.target import Target, cuda

TARGET = cuda("h100")
WANTED_SHARE, MOST_MOVES, MOST_SECONDS = 0.7, 12, 2


def default_estimate(program: Program, target: Target = TARGET) -> Estimate:
    return estimate(lower(default_schedule(program.outputs, target), program.args, target).module, target)


def has_one_main_launch(default: Estimate) -> bool:
    """Beside those that cut operands into pieces."""
    return sum("_pieces" not in launch.name for launch in default.launches) == 1


def is_plain(program: Program) -> bool:
    """Without updates in place, scatters, recurrences, ranks and bounds from data, which have few moves."""
    has_effects = any(x.old or x.carried or isinstance(x, Scatter) for x in program.stages)
    reductions = (node for node in program.nodes() if isinstance(node, Reduce))
    return not has_effects and not any(isinstance(x, Ranked) or loads(x.where) for x in reductions)


def following(program: Program, target: Target = TARGET) -> Iterator[tuple[Advice, float]]:
    """Each first advice, with the processor's seconds until the advisor had anything to show."""
    steps = ""
    while True:
        started, waited, found = time.process_time(), 0.0, list[Advice]()
        for found in Advisor(program, steps, target).search():
            waited = waited or (time.process_time() - started if found else 0)
        if not found:
            return
        yield found[0], waited
        steps = found[0].schedule


def main(names: list[str]) -> int:
    print(f"| Sample | Moves to {WANTED_SHARE} | Those moves | Moves in all | Share then |\n{'| --- ' * 5}|")
    missed, waits = False, list[float]()
    for sample in (sample for sample in frontends.samples() if sample.name in names or not names):
        program = frontends.parse(sample.text)
        if not (names or is_plain(program)):
            continue
        if not has_one_main_launch(default := default_estimate(program)) and not names:
            continue
        path = list(islice(following(program), MOST_MOVES))
        shares = [default.time_us / advice.estimated_us for advice, _ in path]
        needed = next((number for number, share in enumerate(shares, 1) if share >= WANTED_SHARE), None)
        missed |= needed is None
        waits += [waited for _, waited in path]
        moves = "; ".join(advice.title for advice, _ in path[:needed])
        print(
            f"| `{sample.name}` | {needed or 'missed'} | {moves} | {len(path)} | {shares[-1]:.2f} |",
            flush=True,
        )
    print(f"\nSeconds to the first advice: median {statistics.median(waits):.2f}, longest {max(waits):.2f}.")
    return 1 if missed or max(waits) > MOST_SECONDS else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
