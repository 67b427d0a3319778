"""Chooses a layout for a statement whose schedule leaves that open."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Computed, Index, Var, index, unflatten
from nautilus.ir.layout import CHUNK_BYTES, Layout, ThreadVar
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.ir.tile import Tile, memory_offset
from nautilus.lower.vectors import is_contiguous, is_uniform, ragged_edges

_MOST_UNROLLED_STEPS = 32


@dataclass(frozen=True)
class LeadingAccess:
    """The access that a layout should suit, and the conditions under which it happens."""

    access: Load
    condition: Expr

    @staticmethod
    def of(target: Load | None, value: Expr, mask: Expr) -> LeadingAccess | None:
        """Picks a write to global memory, else the widest read from there, else a shared access."""
        accesses = [(target, expr.TRUE)] if target else []
        accesses += sorted(expr.guarded_loads(value), key=lambda pair: -len(pair[0].vars))
        accesses.sort(key=lambda pair: not isinstance(pair[0].source, Tensor))
        usable = (LeadingAccess(load, expr.all_of([mask, guard])) for load, guard in accesses)
        return next((traffic for traffic in usable if memory_offset(traffic.access) is not None), None)

    def stride(self, axis: Var) -> float:
        offset = memory_offset(self.access)
        if offset is None or any(isinstance(atom, Computed) and axis in atom.vars for atom in offset.atoms()):
            return math.inf
        origin = {var: var.lo for var in offset.vars}
        first, second = (offset.evaluate(origin | {axis: at}, lambda _: 0) for at in (axis.lo, axis.lo + 1))
        return abs(second - first) or math.inf

    def widths(self, most: int | None) -> list[int]:
        widest = min(most or CHUNK_BYTES, CHUNK_BYTES // dtypes.size_of(self.access.dtype))
        return [width for width in (16, 8, 4, 2) if width <= widest]

    def suits(self, layout: Layout, any_edge: bool) -> bool:
        """Without `any_edge`, only a size that is given at run time may end inside a vector."""
        access, element = expr.substitute(self.access, layout.places), layout.vector
        assert isinstance(access, Load) and element
        offset = memory_offset(access)
        condition = expr.substitute(self.condition, layout.places)
        whole = expr.replace_nodes(
            condition, dict.fromkeys(ragged_edges(element, condition, static=any_edge), expr.TRUE)
        )
        uniform = is_uniform(whole, element)
        return offset is not None and is_contiguous(offset, element) and uniform


def coalesced(
    axes: Sequence[Var], thread: ThreadVar, traffic: LeadingAccess | None, width: int | None, regular: bool
) -> Layout:
    """Neighbouring threads take neighbouring addresses, in the widest accesses that keep them all busy.

    A `regular` layout gives each axis whole digits of the thread index, as registers and reductions need.
    """
    axes = [axis for axis in axes if axis.extent > 1]
    if traffic and axes:
        axes.sort(key=traffic.stride, reverse=True)
        busy = math.prod(axis.extent for axis in axes) // thread.extent
        for count in traffic.widths(width or max(busy, 1)):
            if axes[-1].extent % count == 0 and traffic.suits(
                layout := _deal(axes, thread, count, regular), regular
            ):
                return layout
    return _deal(axes, thread, 1, regular)


def _deal(axes: Sequence[Var], thread: ThreadVar, width: int, regular: bool) -> Layout:
    element = Var("element", width)
    extents = [axis.extent // (width if axis is axes[-1] else 1) for axis in axes]
    places: list[Index] = []
    loops: list[Var] = []
    used, active = 1, expr.TRUE
    for axis, extent in reversed(list(zip(axes, extents, strict=True))):
        share = math.gcd(extent, thread.extent // used)
        loops.insert(0, Var(f"{axis.name}_step", extent // share))
        places.insert(0, loops[0] * share + thread // used % share)
        used *= share
    total = math.prod(extents)
    if not regular and used < min(total, thread.extent):  # the threads run on from one row into the next
        loops = [Var("step", -(-total // thread.extent))]
        position = loops[0] * thread.extent + thread
        places, active = list(unflatten(position, extents)), expr.less(position, total)
    if width > 1:
        places[-1] = places[-1] * width + element
    few = math.prod(loop.extent for loop in loops) <= _MOST_UNROLLED_STEPS
    return Layout(
        dict(zip(axes, places, strict=True)),
        tuple(loop for loop in (*loops, element) if loop.extent > 1),
        frozenset(loops if few else ()),
        element if width > 1 else None,
        active,
    )


def undivided(axes: Sequence[Var]) -> Layout:
    """The layout in which one thread holds every element."""
    loops = {axis: Var(axis.name, axis.extent) for axis in axes if axis.extent > 1}
    return Layout({axis: index(loop) for axis, loop in loops.items()}, tuple(loops.values()))


def adopted(axes: Sequence[Var], value: Expr) -> Layout | None:
    """The layout of a register tile that `value` reads, so that each thread works on what it holds."""
    held = (_as_read(load, axes) for load in expr.loads(value))
    best = max(filter(None, held), key=lambda layout: len(layout.places), default=None)
    if best is None or not best.places:
        return None
    rest = undivided([axis for axis in axes if axis not in best.places])
    return replace(best, places={**best.places, **rest.places}, loops=(*rest.loops, *best.loops))


def finds_registers(layout: Layout, value: Expr) -> bool:
    """Whether under `layout` each thread holds the elements of register tiles that `value` reads."""
    for load in expr.loads(expr.substitute(value, layout.places)):
        held = load.source.arrangement if isinstance(load.source, Tile) else None
        if isinstance(held, Layout) and held.slot(load.indices) is None:
            return False
    return True


def _as_read(load: Load, axes: Sequence[Var]) -> Layout | None:
    """A register tile's layout, on the reader's axes. To read a slice, its outermost loop is cut short."""
    if not (isinstance(load.source, Tile) and isinstance(held := load.source.arrangement, Layout)):
        return None
    places, loops = {}, held.loops
    for subscript, place, whole in zip(load.indices, held.places.values(), load.source.shape, strict=True):
        axis = subscript.part(lambda atom: atom in axes).atom
        if not isinstance(axis, Var) or axis in places:
            return None
        if axis.extent != whole:
            outermost, stride = place.terms[0]
            if outermost not in loops or axis.extent % stride or held.active is not expr.TRUE:
                return None
            shorter = Var(str(outermost), axis.extent // stride)
            place += (shorter - outermost) * stride
            loops = tuple(shorter if loop is outermost else loop for loop in loops)
        places[axis] = place
    return replace(held, places=places, loops=loops, unrolled=frozenset(loops))


def widened(layout: Layout, traffic: LeadingAccess | None) -> Layout:
    """With a vector taken from whichever of the thread's loops walks through memory, or from two that do."""
    if traffic and not layout.vector:
        for width in traffic.widths(None):
            for loop in reversed(layout.loops):
                if (
                    not loop.is_dynamic
                    and loop.extent % width == 0
                    and traffic.suits(wide := layout.vectorized(loop, width), any_edge=True)
                ):
                    return wide
            pairs = [loop for loop in layout.loops if loop.extent == 2 and width == 4]
            for joined, loop in itertools.starmap(layout.joined, itertools.permutations(pairs, 2)):
                if traffic.suits(wide := joined.vectorized(loop, width), any_edge=False):
                    return wide
    return layout
