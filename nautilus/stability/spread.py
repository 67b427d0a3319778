"""How much the time varies between repeats, with the data in L2 and without."""

from __future__ import annotations

import numpy as np

from nautilus.stability import tasks
from nautilus.stability.findings import Column, Findings, Row, Table
from nautilus.stability.lab import Failure, Lab
from nautilus.stability.subject import Subject

_UNSTEADY = 0.1
_COLUMNS = (
    Column("l2", "L2"),
    Column("median_us", "Median µs", ",.1f"),
    Column("least_us", "Least", ",.1f"),
    Column("most_us", "Most", ",.1f"),
    Column("spread", "Spread, 10th to 90th percentile", ".1%"),
    Column("repeats", "Repeats"),
)


def spread(subject: Subject, lab: Lab) -> Findings:
    if not lab.gpu:
        return Findings("skipped", lab.no_gpu)
    if not subject.lower().module.launches:
        return Findings("skipped", "The kernel launches nothing.")
    [times] = lab.on_gpu("Timing repeats", tasks.repeated_times, [(subject.case,)])
    if isinstance(times, Failure):
        return Findings("failed" if times.is_fault else "skipped", times.reason)
    warm, cold = _row("warm", times[0]), _row("cold", times[1])
    summary = (
        f"A call takes {warm['median_us']:,.1f} µs among other calls, with a spread of {warm['spread']:.1%}, "
        f"and {cold['median_us']:,.1f} µs after L2 has been flushed."
    )
    table = Table("repeats", f"Measured on {lab.gpu}", _COLUMNS, (warm, cold))
    return Findings("caution" if warm["spread"] > _UNSTEADY else "passed", summary, (table,))


def _row(l2: str, samples: list[float]) -> Row:
    least, low, median, high, most = np.percentile(samples, [0, 10, 50, 90, 100]).tolist()
    figures = {
        "median_us": median,
        "least_us": least,
        "most_us": most,
        "spread": (high - low) / (median or 1),
    }
    return {"l2": l2, **figures, "repeats": len(samples), "samples_us": samples}
