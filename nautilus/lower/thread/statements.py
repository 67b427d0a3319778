"""Turns one tile statement into a thread's loops, with wide accesses where its layout has a vector."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from nautilus.ir import dtypes, expr, thread
from nautilus.ir.expr import FALSE, TRUE, Load, Op, all_of
from nautilus.ir.index import Index, Quotient, Var, flatten, index, least
from nautilus.ir.layout import CHUNK_BYTES, Layout
from nautilus.ir.node import Expr
from nautilus.ir.origin import Origin
from nautilus.ir.thread import AtomicAdd, Block, Buffer, Copy, Declare, For, If, Statement, Store
from nautilus.lower.vectors import is_contiguous, is_uniform, ragged_edges
from nautilus.lower.visibility import range_from_data

_LEAST_ASYNC_BYTES = 4
_LEAST_BRANCHED = 4  # elements, whose tests cost more than one branch around them
_MOST_AHEAD = 64  # elements that a thread reads before it works on the first


@dataclass(frozen=True)
class Work:
    """A statement in one thread's terms: `target` and the loads in `value` are buffer accesses."""

    target: Load
    value: Expr
    conditions: tuple[Expr, ...]
    layout: Layout  # of which only the loops matter now
    origin: Origin
    is_atomic: bool = False  # `value` is added to the target
    usual_share: float = 1  # see Assign

    @property
    def element(self) -> Var:
        """The loop over a vector's elements. It has extent 1 if there is no vector, or a mask splits it."""
        vector = self.layout.vector
        whole = vector and all(is_uniform(condition, vector) for condition in self.conditions)
        return vector if vector and whole and vector.extent.bit_count() == 1 else Var("element", 1)

    def through(self, name: str) -> tuple[Buffer, Work, Work]:
        """Splits the statement into a load into new registers and a store from them."""
        loops = self.layout.loops
        held = Buffer(name, self.target.dtype, (self.layout.slots,), "local")
        slot = Load(held, (flatten(loops, (loop.most for loop in loops)),))
        value, rounds = unrounded(self.value)  # rounding it in the first half would wait for the load
        second = replace(self, value=expr.op("round_tf32", slot) if rounds else slot)
        return held, replace(self, target=slot, value=value), second


def emit(work: Work) -> Block:
    if work.is_atomic:
        add = AtomicAdd(_buffer(work.target), work.target.indices[0], work.value, origin=work.origin)
        return loops_around(work, (add,), None)
    return _reading_first(work) or _by_whole_vectors(work) or _plainly(work)


def _reading_first(work: Work) -> Block:
    """The CUDA compiler moves no read across a branch, so unrolled turns would each wait for their own."""
    layout, vector = work.layout, work.layout.vector
    unrolled = itertools.takewhile(lambda x: x in layout.unrolled or x is vector, reversed(layout.loops))
    inner = [loop for loop in unrolled if loop.extent > 1][::-1]
    if not (expr.may_branch(work.value, inner) or _edges(work)) or expr.loads(*work.conditions):
        return ()
    if isinstance(zero_filled(work.value)[0], Load) and _buffer(work.target).scope == "local":
        return ()  # it does nothing but read
    reads = [pair for pair in expr.guarded_loads(work.value) if _is_streamed(pair[0], work)]
    if any(_buffer(x).scope == "local" and _buffer(x).size > _MOST_AHEAD for x in expr.loads(work.value)):
        return ()  # there are no registers to spare
    streams = list(dict.fromkeys(load for load, _ in reads))
    while (
        inner
        and math.prod(x.extent for x in inner) * sum(x.vars >= set(inner) for x in streams) > _MOST_AHEAD
    ):
        inner.pop(0)
    if set(inner) <= {vector} or not (streams := [load for load in streams if load.vars >= set(inner)]):
        return ()
    outside = tuple(x for x in work.conditions if x.vars.isdisjoint(inner))
    inside = tuple(x for x in work.conditions if x not in outside)
    stretch = replace(work, conditions=inside, layout=replace(layout, loops=tuple(inner)))
    body, slots = list[Statement](), dict[Expr, Expr]()
    for load in streams:
        guards = (expr.implied(guard, lambda x: not expr.loads(x)) for own, guard in reads if own is load)
        when = all_of([*inside, reduce(partial(expr.op, "or"), dict.fromkeys(guards))])
        value = expr.op("where", when, load, expr.const(0, load.dtype))
        held, fill, _ = replace(stretch, target=load, value=value, conditions=()).through(
            f"{load.source.name}_read"
        )
        body += [Declare(held, origin=work.origin), *(_by_whole_vectors(fill) or _plainly(fill))]
        slots[load] = fill.target
    rest = replace(stretch, value=expr.replace_nodes(work.value, slots))
    body += _by_whole_vectors(rest) or _plainly(rest)
    around = replace(layout, loops=tuple(loop for loop in layout.loops if loop not in inner))
    return loops_around(replace(work, conditions=outside, layout=around), tuple(body), None)


def _is_streamed(load: Load, work: Work) -> bool:
    is_own = load.source is work.target.source
    return _buffer(load).scope == "global" and not is_own and not load.indices[0].children


def _edges(work: Work) -> dict[Expr, Expr]:
    vector = work.layout.vector
    return ragged_edges(vector, work.value, *work.conditions, static=True) if vector else {}


def _by_whole_vectors(work: Work) -> Block:
    """Where a tensor may end inside a vector, only that last vector goes element by element."""
    vector = work.layout.vector
    if not vector or not (edges := _edges(work)):
        return ()
    outer = tuple(itertools.takewhile(lambda x: vector not in x.vars, work.conditions))
    slow = replace(
        work, conditions=work.conditions[len(outer) :], layout=replace(work.layout, loops=(vector,))
    )
    value, inside = (
        expr.replace_nodes(x, dict.fromkeys(edges, TRUE)) for x in (work.value, all_of(slow.conditions))
    )
    fast = _plainly(replace(slow, value=value, conditions=expr.conjuncts(inside)))
    is_wide = any(isinstance(statement, Copy) for statement in thread.statements(fast))
    if not is_wide and (vector.extent < _LEAST_BRANCHED or edges.keys().isdisjoint(slow.conditions)):
        return ()
    branch = If(all_of(edges.values()), fast, _plainly(slow), origin=work.origin)
    return loops_around(replace(work, conditions=outer), (branch,), vector)


def _plainly(work: Work) -> Block:
    element = work.element
    if element.extent == 1:
        return loops_around(work, (_store(work.target, work.value, work.origin),), None)
    return loops_around(work, _as_copy(work, element) or _by_element(work, element), element)


def emit_asynchronous(work: Work) -> Block | None:
    """As cp.async, if it is nothing but a copy of aligned runs of at least 4 bytes."""
    element = work.element
    copies = _as_copy(work, element, asynchronous=True)
    if not copies or element.extent * dtypes.size_of(work.target.dtype) < _LEAST_ASYNC_BYTES:
        return None
    return loops_around(work, copies, element)


def loops_around(work: Work, body: Block, element: Var | None) -> Block:
    """Each condition goes outside every loop on which it does not depend."""
    if FALSE in work.conditions:
        return ()
    loops = [loop for loop in work.layout.loops if loop is not element and loop.extent > 1]
    at_depth: list[list[Expr]] = [[] for _ in range(len(loops) + 1)]
    deepest = max((number + 1 for number, loop in enumerate(loops) if not least(loop.extent)), default=0)
    for condition in work.conditions:
        depth = max((number + 1 for number, loop in enumerate(loops) if loop in condition.vars), default=0)
        deepest = max(deepest, depth)
        # A condition that reads memory stays inside what may guard that read: earlier ones, and empty loops.
        at_depth[deepest if expr.loads(condition) else depth].append(_first(condition, element))
    for depth in reversed(range(len(loops) + 1)):
        body = guarded(all_of(at_depth[depth]), body, work.origin)
        if depth:
            body = (_loop(work, loops[depth - 1], loops[depth:], body),)
    return body


def _loop(work: Work, var: Var, inner: Sequence[Var], body: Block) -> For:
    """Where data bounds the terms, the loop takes only the turns in which some may count."""
    if var in work.layout.unrolled:
        return For(var, body, True, origin=work.origin)
    start, stop = range_from_data(var, inner, work.conditions, _safely)
    trips = math.ceil(int(var.extent) * work.usual_share) if start or stop else None
    return For(var, body, None, start, stop, usual_trips=trips, origin=work.origin)


def _safely(node: Expr) -> Expr | None:
    """A bound is read before the conditions inside its loop, which may have been its guard."""
    if not isinstance(node, Load) or _buffer(node).scope == "local":
        return None
    (offset,) = node.indices
    inside = all_of([expr.at_most(0, offset), expr.less(offset, _buffer(node).size)])
    return expr.op("where", inside, node, expr.const(0, node.dtype))


def guarded(condition: Expr, body: Block, origin: Origin) -> Block:
    if condition is FALSE or not body:
        return ()
    return body if condition is TRUE else (If(condition, body, origin=origin),)


def unrolled(loops: Sequence[Var], body: Block, origin: Origin) -> Block:
    for loop in reversed(loops):
        body = (For(loop, body, unroll=True, origin=origin),) if loop.extent > 1 else body
    return body


def unrounded(value: Expr) -> tuple[Expr, bool]:
    """(x, True) for `round_tf32(x)`."""
    rounds = isinstance(value, Op) and value.name == "round_tf32"
    return value.children[0] if rounds else value, rounds


def zero_filled(value: Expr) -> tuple[Expr, Expr]:
    """(x, condition) for `x if condition else 0`."""
    when = TRUE
    while isinstance(value, Op) and value.name == "where" and value.operands[2] is expr.const(0, value.dtype):
        when, value = all_of([when, value.operands[0]]), value.operands[1]
    return value, when


def _as_copy(work: Work, element: Var, asynchronous: bool = False) -> Block:
    source, when = zero_filled(work.value)
    if not (
        isinstance(source, Load) and _is_run(source, when, element) and _is_run(work.target, TRUE, element)
    ):
        return ()
    if _buffer(source).scope == _buffer(work.target).scope == "local":
        return ()
    return _copies(work.target, source, when, element, work.origin, asynchronous)


def _by_element(work: Work, element: Var) -> Block:
    """Wide loads into registers, the arithmetic element by element, and a wide store."""
    before: list[Statement] = []
    after: Block = ()
    held: dict[Expr, Expr] = {}

    def registers_for(access: Load, run: Var = element) -> Load:
        buffer = Buffer(f"{access.source.name}_vector", access.dtype, (run.extent,), "local")
        before.append(Declare(buffer, origin=work.origin))
        return Load(buffer, (index(run),))

    reads = expr.guarded_loads(work.value)
    places = Counter(load for load, _ in reads)
    for load, guard in reads:
        if (load, TRUE) in reads:
            guard, places[load] = TRUE, 1
        usable = load not in held and places[load] == 1 and not expr.loads(guard)
        stored, run = _unpacked(load, element)
        stored, place = _rising(stored, run, element // (element.extent // run.extent))
        if (
            usable
            and _buffer(load).scope != "local"
            and _is_run(stored, TRUE, run)
            and is_uniform(guard, element)
        ):
            vector = registers_for(load, run)
            held[load] = Load(vector.source, (place,))
            before += _copies(vector, stored, _first(guard, element), run, work.origin)
    target, (stored, place) = work.target, _rising(work.target, element, index(element))
    if _buffer(target).scope != "local" and _is_run(stored, TRUE, element):
        after = _copies(stored, vector := registers_for(target), TRUE, element, work.origin)
        target = Load(vector.source, (place,))
    store = _store(target, expr.replace_nodes(work.value, held), work.origin)
    return (*before, For(element, (store,), unroll=True, origin=work.origin), *after)


def _rising(access: Load, run: Var, place: Index) -> tuple[Load, Index]:
    """An access that walks backwards is made forwards, and `place` counted from the end of its run."""
    (offset,) = access.indices
    if dict(offset.terms).get(run) != -1 or run in (offset + run).vars:
        return access, place
    return Load(access.source, (offset + run * 2 - run.hi,)), run.hi - place


def _unpacked(access: Load, element: Var) -> tuple[Load, Var]:
    """Where several elements read one stored value, as in `W[k // 2]`: the same reads by a shorter loop."""
    (offset,) = access.indices
    for atom, _ in offset.terms:
        if isinstance(atom, Quotient) and atom.operand.atom is element and element.extent % atom.divisor == 0:
            run = Var(element.name, element.extent // atom.divisor)
            if element not in (shorter := offset - atom + run).vars:
                return Load(access.source, (shorter,)), run
    return access, element


def _copies(
    target: Load, source: Load, when: Expr, element: Var, origin: Origin, asynchronous: bool = False
) -> Block:
    count = min(element.extent, CHUNK_BYTES // dtypes.size_of(target.dtype))
    to, start = (expr.as_index(_first(access.indices[0], element)) for access in (target, source))
    when = _first(when, element)
    into, out_of = _buffer(target), _buffer(source)
    return tuple(
        Copy(into, to + done, out_of, start + done, count, when, asynchronous, origin=origin)
        for done in range(0, element.extent, count)
    )


def _is_run(access: Load, when: Expr, element: Var) -> bool:
    return is_contiguous(access.indices[0], element) and is_uniform(when, element)


def _first(value: Expr, element: Var | None) -> Expr:
    return expr.substitute(value, {element: 0}) if element else value


def _buffer(access: Load) -> Buffer:
    assert isinstance(access.source, Buffer)
    return access.source


def _store(target: Load, value: Expr, origin: Origin) -> Store:
    return Store(_buffer(target), target.indices[0], value, origin=origin)
