"""The bytes that cross each level of memory: as counted, and as a formula in the tile sizes."""

from __future__ import annotations

from dataclasses import dataclass

from nautilus.algebra.traffic import TrafficFormula, traffic_formulas
from nautilus.analysis.counts import LaunchCounts
from nautilus.ir.tile import TileKernel


@dataclass(frozen=True)
class Traffic:
    level: str  # "dram", "l2" or "shared"
    title: str
    bytes: float  # by the model, with caches, sectors and masks
    formula: TrafficFormula  # without them
    note: str  # what the formula counts, and why the two may differ


def traffic(kernel: TileKernel, counts: LaunchCounts) -> list[Traffic]:
    """From the outermost level in. The arguments are one launch at two levels of the lowering."""
    formulas = traffic_formulas(kernel)
    levels = (
        ("dram", "Between DRAM and L2", counts.dram_bytes, formulas["dram"]),
        ("l2", "Between L2 and the SMs", counts.l2_bytes, formulas["global"]),
        ("shared", "To and from shared memory", counts.total("bytes", "shared"), formulas["shared"]),
    )
    return [
        Traffic(level, title, moved, formula, _note(level, moved, formula.bytes))
        for level, title, moved, formula in levels
    ]


_NOTES = {  # what the formula counts; why the model may find less; why more
    "dram": (
        "The formula counts each tensor once.",
        "Only part of a tensor is touched.",
        "L2 cannot hold all that is needed again later, so some is fetched more than once.",
    ),
    "l2": (
        "The formula counts what the threads ask for.",
        "L1, lanes that share a sector, and masks save some of that.",
        "Memory moves in sectors of 32 bytes, and these accesses use only part of each.",
    ),
    "shared": (
        "The formula counts what the threads read and write.",
        "Masks save some of that.",
        "Windows that overlap, or partial results that warps combine, add to it.",
    ),
}
_NOTICEABLE = 1.02


def _note(level: str, moved: float, by_formula: float) -> str:
    counted, less, more = _NOTES[level]
    if not moved and not by_formula:
        return "This launch does not use it."
    if moved * _NOTICEABLE < by_formula:
        return f"{counted} {less}"
    return f"{counted} {more}" if moved > by_formula * _NOTICEABLE else counted
