"""Holds the default schedules' estimates against their times in the speed table. Needs PyTorch."""

from __future__ import annotations

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import nautilus as nt
from benchmarks import report
from benchmarks.rows import ROWS, Row
from nautilus import analysis, frontends
from nautilus.lower import lower


def estimate_over_time(row: Row, result: dict[str, Any]) -> float:
    target = nt.target.cuda(result["gpu"].split()[1].lower())
    program = frontends.read_program(row.path, row.sizes)
    module = lower(row.untuned(program, target), program.args, target).module.at(row.timed_sizes(program))
    return analysis.estimate(module, target).time_us / float(result.get("default_us", result["us"]))


def error(ratio: float) -> float:
    return max(ratio, 1 / ratio) - 1


def cells(title: str, ratios: dict[str, float]) -> list[str]:
    worst = max(ratios, key=lambda name: error(ratios[name]))
    typical = statistics.median(map(error, ratios.values()))
    return [title, str(len(ratios)), f"{typical:.0%}", f"{report.label(worst)}, {ratios[worst]:.2f}"]


def main() -> None:
    results = json.loads(report.RESULTS.read_bytes())
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for row in (row for row in ROWS if row.name in results):
        groups[report.title(row.group)][row.name] = estimate_over_time(row, results[row.name])
    groups["**All**"] = {name: ratio for own in groups.values() for name, ratio in own.items()}
    headings = "Group", "Rows", "Typical error", "Furthest off, and its estimate over its time"
    print(*report.table(headings, (cells(*group) for group in groups.items())), sep="\n")


if __name__ == "__main__":
    main()
