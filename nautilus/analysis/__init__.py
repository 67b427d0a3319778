"""What a lowered program does to the hardware, and about how long that takes. Nothing here needs a GPU."""

from nautilus.analysis.cost import Estimate, LaunchEstimate, estimate
from nautilus.analysis.counts import Counts, LaunchCounts, count
from nautilus.analysis.workload import Roofline, Workload, workload

__all__ = [
    "Counts",
    "Estimate",
    "LaunchCounts",
    "LaunchEstimate",
    "Roofline",
    "Workload",
    "count",
    "estimate",
    "workload",
]
