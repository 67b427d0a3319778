"""Prints Tile IR."""

from collections.abc import Iterable, Iterator

from nautilus.ir.expr import SYMBOLS, TRUE
from nautilus.ir.layout import Layout, Storage
from nautilus.ir.tile import (
    Allocate,
    AllReduce,
    AllScan,
    Assign,
    Body,
    Pipeline,
    Retry,
    Serial,
    Tile,
    TileKernel,
)

_INDENT = "    "


def to_text(kernels: Iterable[TileKernel], warp_size: int) -> str:
    return "\n\n".join("\n".join(_Printer(kernel, warp_size).lines()) for kernel in kernels)


def _range(loop: Serial) -> str:
    start, step = f"{loop.start} <= " * bool(loop.start), f" in steps of {loop.step}" * (loop.step > 1)
    step += " from both ends" * loop.from_both_ends
    gap = f" except {loop.gap[0]} <= {loop.var} < {loop.gap[1]}" if loop.gap else ""
    return f"{start}{loop.var} < {loop.end}{step}{gap}"


class _Printer:
    def __init__(self, kernel: TileKernel, warp_size: int) -> None:
        self.kernel, self.warp_size = kernel, warp_size

    def lines(self) -> Iterator[str]:
        blocks = ", ".join(f"{var} < {var.extent}" for var in self.kernel.blocks) or "one block"
        yield f"kernel {self.kernel.output.name} ({blocks}; {self.kernel.threads} threads):"
        yield from self.body(self.kernel.body)

    def body(self, body: Body) -> Iterator[str]:
        for step in body:
            lines: list[str]
            match step:
                case Allocate(tile):
                    lines = [self.tile(tile)]
                case Assign():
                    lines = [self.assign(step), *(f"  # {line}" for line in self.layout(step.layout))]
                case AllScan(tile, combiner, across):
                    lines = [f"{tile.name} = {combiner} of {tile.name} in the threads before"]
                case AllReduce(tile, combiner, across):
                    threads = " × ".join(str(digit.extent) for digit in across)
                    lines = [f"{tile.name} = {combiner} of {tile.name} across {threads} threads"]
                case Pipeline(body=inner, copies=copies):
                    producer = ", by a producer warp" * step.producer
                    head = f"pipeline {_range(step)}, {step.stages} stages{producer}:"
                    lines = [head, *self.body(copies), "  then", *self.body(inner)]
                case Retry(tile, inner):
                    lines = [f"if {tile.name} is not finite:", *self.body(inner)]
                case Serial(body=inner):
                    lines = [f"for {_range(step)}:", *self.body(inner)]
            if isinstance(step, Serial):
                lines[:0] = [f"{name} = {value}" for name, value in step.given]
            yield from (_INDENT + line for line in lines)

    def tile(self, tile: Tile) -> str:
        notes = [f"{tile.stages} stages"] if tile.stages > 1 else []
        match tile.arrangement:
            case Storage(order, padding, swizzle):
                notes.append(f"stored as [{', '.join(tile.axes[axis].name for axis in order)}]")
                notes += [f"rows padded by {padding}"] * bool(padding)
                notes += [f"{swizzle}-byte swizzle"] * bool(swizzle)
            case Layout(slots=slots):
                notes.append(f"{slots} a thread")
        return f"{tile.scope} {tile.name}: {tile.dtype}{list(tile.shape)}, {', '.join(notes)}"

    def assign(self, assign: Assign) -> str:
        combiner = SYMBOLS.get(assign.combiner or "", assign.combiner or "")
        mask = "" if assign.mask is TRUE else f"  where {assign.mask}"
        means = (
            f"  by {assign.instruction}"
            if assign.instruction
            else "  by fma" * assign.is_fma + "  atomically" * assign.is_atomic
        )
        return f"{assign.target} {combiner}= {assign.value}{mask}{means}"

    def layout(self, layout: Layout) -> Iterator[str]:
        for axis in layout.places:
            digits = layout.digits(axis, self.kernel.block, self.warp_size)
            yield f"{axis}: " + ", ".join(f"{d.extent} {d.unit}s × {d.stride}" for d in digits)
