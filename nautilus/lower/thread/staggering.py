"""Keeps mma instructions flowing across a pipeline's barrier.

Each step multiplies the fragments that the step before it loaded. A tile's last product thus falls after the
barrier, where it hides the next tile's first loads. The fetch waits for the second step, so that it does not
hold those loads up, and each tile's has a step of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nautilus.ir import expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Index, Var, index
from nautilus.ir.thread import Block, Buffer, Comment, Store
from nautilus.ir.tile import Allocate, Body, Multiply, Pipeline, Serial, Tile
from nautilus.lower.thread.emitter import Emitter
from nautilus.lower.thread.statements import guarded, unrolled


@dataclass(frozen=True)
class ProductSteps:
    """A loop that does nothing but load two fragments and multiply them."""

    loop: Serial
    fragments: tuple[Tile, ...]
    loads: Body
    product: Multiply

    @staticmethod
    def filling(pipeline: Pipeline) -> ProductSteps | None:
        match pipeline.body:
            case (Serial(body=(*steps, Multiply() as product)) as loop,):
                fragments = tuple(step.tile for step in steps if isinstance(step, Allocate))
                loads = tuple(step for step in steps if not isinstance(step, Allocate))
                if fragments == (product.a.source, product.b.source):
                    return ProductSteps(loop, fragments, loads, product)
        return None

    def staggered(self, emitter: Emitter, fetches: Sequence[Block], use: Index) -> tuple[Block, Block, Block]:
        """What goes before the pipeline's loop, into it, and after it."""
        product, origin, buffers = self.product, self.product.origin, emitter.memory.buffers
        twins = [replace(tile, name=f"{tile.name}_before") for tile in self.fragments]
        before: Block = (Comment("The first product is of zeros", origin=origin),)
        before += emitter.body(tuple(map(Allocate, self.fragments)), use)
        step: Block = (Comment("Keep the last step's fragments", origin=origin),)
        step += emitter.body(tuple(map(Allocate, twins)), use)
        for tile, twin in zip(self.fragments, twins, strict=True):
            before += self._fill(buffers[tile], None)
            step += self._fill(buffers[twin], buffers[tile])

        a, b = Load(twins[0], product.a.indices), Load(twins[1], product.b.indices)
        late = replace(product, a=a, b=b, purpose=f"{product.purpose}, one step late")
        step += emitter.body(self.loads, use)
        for number, fetch in enumerate(fetches, 1):
            step += guarded(expr.equal(self.loop.var, min(number, self.loop.var.hi)), fetch, origin)
        step += emitter.body((late,), use)
        return before, emitter.loop(self.loop, step), emitter.body((product,), use)

    def _fill(self, target: Buffer, source: Buffer | None) -> Block:
        slot, origin = Var("slot", target.size), self.product.origin
        value = Load(source, (index(slot),)) if source else expr.const(0, target.dtype)
        return unrolled((slot,), (Store(target, index(slot), value, origin=origin),), origin)
