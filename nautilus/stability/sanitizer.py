"""The kernel under NVIDIA's compute-sanitizer, which watches the real machine code."""

from __future__ import annotations

import re

from nautilus.stability.findings import Column, Findings, Row, Table
from nautilus.stability.lab import Failure, Lab, find_tool
from nautilus.stability.once import FINISHED
from nautilus.stability.subject import Subject, describe

_TOOLS = {
    "memcheck": "stray accesses",
    "racecheck": "races in shared memory",
    "synccheck": "misused barriers",
}
_LONGEST = 256  # the tools slow a kernel down a hundredfold
_PREFIX = "========= "
_TOTAL = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)")
_TOOL_TROUBLE = re.compile("not supported|Failed to initiali[sz]e|before first instrumented", re.IGNORECASE)
_COLUMNS = (
    Column("tool", "Tool"),
    Column("looks_for", "Looks for"),
    Column("outcome", "Outcome"),
    Column("detail", "Detail"),
)


def sanitizer(subject: Subject, lab: Lab) -> Findings:
    if not lab.gpu:
        return Findings("skipped", lab.no_gpu)
    if not (program := find_tool("compute-sanitizer")):
        return Findings("skipped", "compute-sanitizer is not installed. It comes with the CUDA toolkit.")
    case, sizes = subject.emulable(_LONGEST, ragged=True)
    rows = []
    for number, (tool, purpose) in enumerate(_TOOLS.items()):
        lab.progress(f"Running {tool}", number / len(_TOOLS))
        # Libraries try calls that fail as a matter of course, which is no fault of the kernel's.
        command = [program, "--tool", tool, "--report-api-errors", "no", "--print-limit", "3"]
        rows.append({"tool": tool, "looks_for": purpose, **read_verdict(lab.under_tool(command, case))})
    tables = (Table("tools", f"On {lab.gpu}, at {describe(sizes)}", _COLUMNS, tuple(rows)),)
    for outcome in ("faults", "not run"):
        if row := next((row for row in rows if row["outcome"] == outcome), None):
            if outcome == "faults":
                return Findings("failed", f"{row['tool']} found faults. {row['detail']}", tables)
            return Findings("skipped", f"{row['tool']} could not run. {row['detail']}", tables)
    return Findings("passed", f"{', '.join(_TOOLS)} found nothing.", tables)


def read_verdict(output: str | Failure) -> Row:
    if isinstance(output, Failure):
        return {"outcome": "not run", "detail": output.reason}
    own = [line.removeprefix(_PREFIX).strip() for line in output.splitlines() if line.startswith(_PREFIX)]
    said = [line for line in own if line and line != "COMPUTE-SANITIZER"]
    if trouble := next(filter(_TOOL_TROUBLE.search, said), None):
        return {"outcome": "not run", "detail": trouble}
    total = _TOTAL.search(output)
    if total and int(total[1]):
        return {"outcome": "faults", "detail": " ".join(said[:2])}
    if total and FINISHED in output:
        return {"outcome": "clean", "detail": ""}
    others = [line for line in output.splitlines() if line.strip() and not line.startswith(_PREFIX.strip())]
    return {"outcome": "not run", "detail": (others or said or ["It printed nothing."])[-1]}
