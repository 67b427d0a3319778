"""Launches one kernel once, for compute-sanitizer or ncu to watch: `python -m nautilus.stability CASE`."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

from nautilus.runtime.device import load_cupy
from nautilus.stability.subject import Case
from nautilus.stability.tasks import OnDevice
from nautilus.tuning.decoding import decode
from nautilus.tuning.records import Problem

FINISHED = "The kernel has finished."


def write_case(case: Case, path: Path) -> None:
    path.write_text(json.dumps({"problem": asdict(case.problem), "trace": case.trace}), encoding="utf-8")


def read_case(path: Path) -> Case:
    stored = json.loads(path.read_text(encoding="utf-8"))
    return Case(decode(Problem, stored["problem"]), stored["trace"])


def main(path: str) -> None:
    load_cupy().cuda.set_allocator(None)  # within a pool's block, a stray access would go unseen
    OnDevice(read_case(Path(path))).outputs()
    print(FINISHED)
