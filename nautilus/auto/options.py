"""What the user allows the auto-scheduler."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from nautilus.errors import ArgumentError

FEATURES = {
    "tensor_cores": "any matrix instruction",
    "wgmma": "Hopper's warpgroup matrix instruction",
    "tma": "Hopper's copy engine, and with it producer warps",
    "persistent": "blocks that work through several tiles",
    "block_order": "ordering blocks for the L2 cache",
    "pipelining": "loading tiles ahead of their use",
    "split": "sharing one reduction among several blocks",
    "padding": "copying unaligned operands into aligned ones first",
    "fusion": "computing one stage inside another's launch",
    "reduction_fusion": "running dependent reductions in one loop",
}


@dataclass(frozen=True)
class Options:
    tf32: bool = False
    strict: bool = False
    disable: Iterable[str] = ()

    def __post_init__(self) -> None:
        given = self.disable or ()
        names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        for name in names:
            if not isinstance(name, str) or name not in FEATURES:
                raise ArgumentError(
                    f"There is no feature {name!r} to disable.", f"There are: {', '.join(FEATURES)}."
                )
        if self.tf32 and self.strict:
            raise ArgumentError("tf32 rounds the operands, which strict forbids.", "Ask for one of the two.")
        object.__setattr__(self, "disable", tuple(sorted(set(names))))

    def allows(self, feature: str) -> bool:
        assert feature in FEATURES
        return feature not in self.disable

    @property
    def allows_chains(self) -> bool:
        return self.allows("fusion") and self.allows("reduction_fusion") and not self.strict

    def without(self, *features: str) -> Options:
        return replace(self, disable=(*self.disable, *features))
