"""Names what holds a schedule back, from the counts of its longest launch."""

from __future__ import annotations

from dataclasses import dataclass

from nautilus.analysis import AccessCount, Estimate, LaunchEstimate
from nautilus.analysis.arithmetic import TENSOR_PIPES
from nautilus.analysis.explain import in_bytes, in_words
from nautilus.target import Target

_WASTEFUL = 1.5  # times the least that would do
_MOSTLY_IDLE = 0.4
_MEMORY = ("l1", "l2", "dram", "latency")


@dataclass(frozen=True)
class Bottleneck:
    name: str
    sentence: str


def bottleneck(estimate: Estimate, target: Target) -> Bottleneck:
    if not estimate.launches:
        return Bottleneck("None", "Nothing is launched.")
    longest = max(estimate.launches, key=lambda launch: launch.total_us)
    found = _cause(longest, target) or _busiest_resource(longest, target)
    if estimate.calls == 1:
        return found
    share = f"{longest.name} takes {longest.total_us / estimate.time_us:.0%} of the time"
    return Bottleneck(found.name, f"Of {estimate.calls} launches, {share}. {found.sentence}")


def uncoalesced(launch: LaunchEstimate) -> list[AccessCount]:
    """The accesses to global memory that use little of the sectors that they touch, worst first."""
    found = (x for x in launch.counts.accesses if x.sectors > _WASTEFUL * x.least_sectors)
    return sorted(found, key=lambda x: x.least_sectors - x.sectors)


def conflicting(launch: LaunchEstimate) -> list[AccessCount]:
    """The accesses to shared memory with bank conflicts, worst first."""
    shared = (x for x in launch.counts.accesses if x.scope == "shared")
    found = (x for x in shared if x.wavefronts > _WASTEFUL * x.least_wavefronts)
    return sorted(found, key=lambda x: x.least_wavefronts - x.wavefronts)


def describe_waste(access: AccessCount) -> str:
    what = f"A warp's {'write to' if access.writes else 'read of'} {access.buffer}"
    if access.scope == "global":
        paid, least = access.sectors / access.requests, access.least_sectors / access.requests
        return f"{what} touches {paid:.3g} sectors where {least:.3g} would do."
    paid, least = access.wavefronts / access.requests, access.least_wavefronts / access.requests
    return f"{what} takes {paid:.3g} turns where {least:.3g} would do."


def _cause(launch: LaunchEstimate, target: Target) -> Bottleneck | None:
    """A fault that makes a resource busier than it need be says more than that resource's name."""
    counts, sms = launch.counts, f"{target.sm_count} multiprocessors"
    if launch.bound == "launch":
        return None
    if counts.blocks * counts.threads == 1:
        return Bottleneck("One thread", f"One thread does all the work, on a GPU with {sms}.")
    if counts.blocks < target.sm_count and launch.idle_share > _MOSTLY_IDLE:
        return Bottleneck("Too few blocks", f"Only {counts.blocks} of the {sms} get a block.")
    if counts.threads < target.warp_size:
        lanes = f"{counts.threads} of a warp's {target.warp_size} lanes"
        return Bottleneck("Idle lanes", f"A block uses only {lanes}.")
    if counts.spilled_bytes and launch.bound not in TENSOR_PIPES:  # which spills make no busier
        spilled = in_bytes(counts.spilled_bytes)
        return Bottleneck(
            "Register spills",
            f"By the estimate, a thread runs out of registers, and keeps {spilled} in memory.",
        )
    for name, wasteful, paid in (
        ("Uncoalesced accesses", uncoalesced(launch), "sectors"),
        ("Bank conflicts", conflicting(launch), "wavefronts"),
    ):
        if launch.bound in _MEMORY and sum(getattr(x, paid) for x in wasteful) > counts.total(paid) / 2:
            return Bottleneck(name, describe_waste(wasteful[0]))
    return None


def _busiest_resource(launch: LaunchEstimate, target: Target) -> Bottleneck:
    counts = launch.counts
    busy = f"{min(launch.bounds_us[launch.bound] / launch.time_us, 1):.0%} of the time"
    match launch.bound:
        case "launch":
            return Bottleneck("Launch overhead", f"The work is so small that starting it takes {busy}.")
        case "blocks":
            return Bottleneck("Tiny blocks", f"Starting {in_words(counts.blocks)} blocks takes {busy}.")
        case "dram":
            return Bottleneck("DRAM bandwidth", f"Moving {in_bytes(counts.dram_bytes)} takes {busy}.")
        case "l2":
            moved = f"{in_bytes(counts.l2_bytes)} between L2 and the multiprocessors"
            return Bottleneck("L2 bandwidth", f"Moving {moved} takes {busy}.")
        case "l1":
            name = "Shared memory bandwidth" if counts.shared_bytes else "L1 bandwidth"
            return Bottleneck(name, f"Serving {in_words(counts.total('requests'))} requests takes {busy}.")
        case "latency":
            warps = f"{launch.resident_warps} of {target.max_warps_per_sm} warps"
            return Bottleneck("Latency", f"A warp waits for {busy}, and a multiprocessor runs only {warps}.")
        case "issue":
            return Bottleneck(
                "Instruction issue", f"Issuing {in_words(counts.issued)} instructions takes {busy}."
            )
        case pipe if pipe in TENSOR_PIPES:
            return Bottleneck("Tensor cores", f"They are busy for {busy}.")
    count = in_words(counts.instructions.get(launch.bound, 0))
    return Bottleneck(launch.limiter.capitalize(), f"{count} such instructions take {busy}.")
