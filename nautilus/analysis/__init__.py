"""What a lowered program does to the hardware, and about how long that takes. Nothing here needs a GPU."""

from nautilus.analysis.accesses import AccessCount
from nautilus.analysis.cost import Estimate, LaunchEstimate, estimate
from nautilus.analysis.counts import Counts, LaunchCounts, count
from nautilus.analysis.explain import explain
from nautilus.analysis.patterns import AccessPattern, Lane, WarpAccess, access_patterns
from nautilus.analysis.traffic import Traffic, traffic
from nautilus.analysis.workload import Roofline, Workload, workload

__all__ = [
    "AccessCount",
    "AccessPattern",
    "Counts",
    "Estimate",
    "Lane",
    "LaunchCounts",
    "LaunchEstimate",
    "Roofline",
    "Traffic",
    "WarpAccess",
    "Workload",
    "access_patterns",
    "count",
    "estimate",
    "explain",
    "traffic",
    "workload",
]
