"""What the user allows the auto-scheduler."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from textwrap import shorten
from typing import Any

from nautilus.errors import ArgumentError
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule

FEATURES = {
    "tensor_cores": "any matrix instruction",
    "wgmma": "Hopper's warpgroup matrix instruction",
    "pieces": "float32 on the tensor cores, cut into bfloat16 pieces",
    "tma": "Hopper's copy engine, and with it producer warps",
    "persistent": "blocks that work through several tiles",
    "block_order": "ordering blocks for the L2 cache",
    "pipelining": "loading tiles ahead of their use",
    "split": "sharing one reduction among several blocks",
    "padding": "copying unaligned operands into aligned ones first",
    "halos": "loading a box of an image once, for all taps of a convolution",
    "fusion": "computing one stage inside another's launch",
    "reduction_fusion": "running dependent reductions in one loop",
}


@dataclass(frozen=True)
class Options:
    tf32: bool = False
    strict: bool = False
    disable: Iterable[str] = ()
    store: Iterable[str] = ()  # stages that stay in global memory
    max_workspace: int | None = None  # bytes
    fuse: Iterable[str] = ()  # stages that are fused if that is legal, whatever it costs
    atomics: bool = False  # floats may be added atomically, so that their last bits change from run to run

    def __post_init__(self) -> None:
        for name in (names := _listed(self.disable)):
            if not isinstance(name, str) or name not in FEATURES:
                raise ArgumentError(
                    f"There is no feature {name!r} to disable.", f"There are: {', '.join(FEATURES)}."
                )
        if self.tf32 and self.strict:
            raise ArgumentError("tf32 rounds the operands, which strict forbids.", "Ask for one of the two.")
        if self.atomics and self.strict:
            raise ArgumentError("atomics adds in any order, which strict forbids.", "Ask for one of the two.")
        object.__setattr__(self, "disable", tuple(sorted(set(names))))
        for option in ("store", "fuse"):
            stages = [x.name if isinstance(x, Tensor) else x for x in _listed(getattr(self, option))]
            if not all(isinstance(name, str) for name in stages):
                raise ArgumentError(f"{option} takes the names of stages, not {stages!r}.")
            object.__setattr__(self, option, tuple(sorted(set(stages))))
        if (most := self.max_workspace) is not None:
            if not isinstance(most, Integral) or isinstance(most, bool) or most < 0:
                raise ArgumentError(f"max_workspace is a whole number of bytes, at least 0, not {most!r}.")
            object.__setattr__(self, "max_workspace", int(most))

    @cached_property
    def fused(self) -> frozenset[str]:
        return frozenset(self.fuse)

    def check_names(self, outputs: Iterable[Tensor]) -> None:
        if not (self.store or self.fuse):
            return
        plain = Schedule(outputs)
        stages = {stage.name: None for stage in plain.stages}
        for name in (*self.store, *self.fuse):
            if name not in stages:
                what = (
                    "is an input, and so is stored already" if name in plain.names.values() else "is no stage"
                )
                raise ArgumentError(f"{name} {what}.", f"The stages are: {shorten(', '.join(stages), 400)}.")

    def allows(self, feature: str) -> bool:
        assert feature in FEATURES
        return feature not in self.disable

    @property
    def allows_chains(self) -> bool:
        return self.allows("fusion") and self.allows("reduction_fusion") and not self.strict

    def without(self, *features: str) -> Options:
        return replace(self, disable=(*self.disable, *features))


def _listed(given: Any) -> list[Any]:
    """One name stands for a list of it."""
    given = given or ()
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
