"""Gives a sum of products to the tensor cores: sorts its axes into m, n and k, and emits the steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from nautilus.errors import ScheduleError
from nautilus.ir import expr
from nautilus.ir.expr import Load, Op, op
from nautilus.ir.index import Var, index, unfuse
from nautilus.ir.layout import Layout, ThreadVar
from nautilus.ir.node import Expr
from nautilus.ir.origin import Origin
from nautilus.ir.tile import Allocate, Assign, Body, Multiply, Serial, Tile, is_shared
from nautilus.lower.tile.fragments import Fragments
from nautilus.lower.tile.masks import without_edge_guards
from nautilus.lower.tile.register_operands import computed_operand, interleaving, widest_vector
from nautilus.lower.tile.running import fill
from nautilus.lower.tile.tf32 import arrives_rounded
from nautilus.lower.tile.windows import is_matrix, through_window
from nautilus.schedule.factors import without_rescaling
from nautilus.schedule.pieces import kept_products, selection, summands
from nautilus.schedule.placed import Placed, Placement, refusal
from nautilus.schedule.record import StageRecord
from nautilus.target import Target
from nautilus.target.matrix_units import COLUMN_STEP, MATRIX_UNITS, MMA, MatrixForm, MatrixUnit


@dataclass(frozen=True)
class Tensorized:
    placed: Placed
    fragments: Fragments
    a: tuple[Load, ...]  # the operand's pieces from the largest down, or just itself
    b: tuple[Load, ...]
    scale: float  # of the sum, at its end
    computes_operand: bool  # in registers, for all of a warp's terms at once
    guard: Expr  # outside it, `a` counts as 0

    @staticmethod
    def match(launch: Placement, placed: Placed, term: Expr, thread: ThreadVar, target: Target) -> Tensorized:
        """`term` is the part of the stage's own that the instruction takes."""
        request = placed.stage.cooperation
        assert request and request.instruction and request.warps
        unit, warps = MATRIX_UNITS[request.instruction], request.warps
        if not unit.is_on(target):
            raise _unmet(placed, f"it needs {unit.needs}, which {target.name} is not")
        if not (placed.region and placed.accumulates_in_place and placed.formula.combiner == "add"):
            remedy = 'Apply it to the stage that cache_write(..., "local") returns, after compute_at.'
            raise _unmet(placed, "it must be a sum that is kept in registers", remedy)
        term, scale = without_rescaling(without_edge_guards(launch, term))
        sides, guards = [], {}
        for factor in term.children if isinstance(term, Op) and term.name == "mul" else ():
            factor, lowered = without_rescaling(factor)
            conditions, factor = selection(factor) or ([], factor)
            sides.append(_pieces(launch, factor))
            guards[sides[-1]] = expr.all_of(conditions)
            scale *= lowered
        reads = [side[0] for side in sides if side]
        if len(reads) != 2:
            raise _unmet(placed, "its term must be the product of two tiles", "cache_operands makes them.")
        types = " and ".join(read.dtype for read in reads)
        if not (form := unit.find(reads[0].dtype, reads[1].dtype)):
            cause = f"its operands are {types}, not both float16, bfloat16, float32, float8 or 8-bit integers"
            raise _unmet(placed, cause, "cache_operands can convert one.")
        if not form.is_on(target):
            raise _unmet(placed, f"its operands are {types}, which need sm_{form.since} or newer")
        if placed.formula.term.dtype != form.accumulator and not placed.stage.promotion:
            cause = f"it sums in {placed.formula.term.dtype}, and {types} are summed in {form.accumulator}"
            raise _unmet(placed, cause, "promote converts their sums.")
        if reads[0].dtype == "float32" and not request.tf32:
            raise _unmet(
                placed,
                "its float32 operands would be rounded to TF32",
                "Pass tf32=True to allow that, or cut them with cache_pieces.",
            )
        moving = [axis for axis in placed.axes if axis.extent > 1]
        spatial = [axis for axis in moving if axis not in placed.reduced]
        depth = [axis for axis in moving if axis in placed.reduced]
        users = [[side for side in sides if axis in side[0].vars] for axis in spatial]
        if len(spatial) == 1 and placed.stage.promotion:  # a vector fills each of the instruction's columns
            spatial.append(Var("column", COLUMN_STEP))
            users.append([side for side in sides if side not in users[0]])
            warps = math.prod(warps[:2]), 1, warps[2]
        if len(depth) != 1 or [len(own) for own in users] != [1, 1] or users[0] == users[1]:
            cause = "its loops must be one for each operand and one for the sum, and they are"
            raise _unmet(
                placed, f"{cause} {', '.join(map(str, moving))}", "Fuse loops, or move them outside."
            )
        (m, n), ((a,), (b,)), (k,), (down, across, deep) = spatial, users, depth, warps
        computed = [computed_operand(launch, side[0]) for side in (a, b)]
        is_a_shared = any(x.stage.tensor is a[0].source and x.stage.scope == "shared" for x in launch.stages)
        if computed[1] and is_a_shared and n in moving:
            m, n, a, b, down, across = n, m, b, a, across, down
        if guards[b] is not expr.TRUE or n in guards[a].vars or expr.loads(guards[a]):
            cause = "only the rows' operand may stand under a condition, and that on its own indices"
            raise _unmet(placed, cause, "cache_operands puts it into a tile.")
        fragments = Fragments(form, (down, across, deep), thread, m, n, k)
        _check_sizes(placed, fragments)
        run = interleaving(launch, form, (a[0], b[0]), k, k.extent // deep)
        return Tensorized(placed, replace(fragments, interleaved=run), a, b, scale, any(computed), guards[a])

    @property
    def form(self) -> MatrixForm:
        return self.fragments.form

    @property
    def unit(self) -> MatrixUnit:
        return self.form.unit

    def operand_layouts(self, operand: Placed) -> tuple[Layout, Layout]:
        """Of a stage that follows this reader: for its registers, and for the statement that fills them."""
        fragments, region = self.fragments, operand.region
        assert region
        sides = (self.a, fragments.m), (self.b, fragments.n)
        read, axis = next((x, axis) for side, axis in sides for x in side if x.source is operand.stage.tensor)
        held, positions = fragments.operand(axis), tuple(map(unfuse, region.positions[read.indices]))
        if operand.stage.cut:  # a lane holds all the pieces of its elements
            positions = (index(region.axes[0]), *positions[1:])
        outer = sorted({x for at in positions for x in at.vars} - {*held.places}, key=lambda var: var.serial)
        turns = {var: Var(var.name, var.extent) for var in outer}  # it may serve several turns of a loop

        def of_tile(layout: Layout) -> Layout:
            places = (at.substitute({**layout.places, **turns}) for at in positions)
            loops, unrolled = (*turns.values(), *layout.loops), layout.unrolled.union(turns.values())
            return Layout(dict(zip(region.axes, places, strict=True)), loops, unrolled, layout.vector)

        return of_tile(held), of_tile(fragments.in_runs(held, widest_vector(operand)))

    def steps(self, update: Assign, reading: Callable[[Expr], Expr]) -> Body:
        """`reading` turns a read of a stage into one of its tile."""
        if update.mask is not expr.TRUE:
            cause = f"its terms are masked by {update.mask}, and tensor cores take them all"
            raise _unmet(
                self.placed, cause, "Use sizes that the splits divide, or put the mask in an operand."
            )
        rows, columns, guard = map(reading, (self.a[0], self.b[0], self.guard))
        assert isinstance(rows, Load) and isinstance(columns, Load)
        if guard is not expr.TRUE or (
            len(self.a) == len(self.b) == 1 and not is_matrix(rows, self.fragments)
        ):
            return self._gathering(update, rows, guard, columns)
        pairs = [(self.a[p], self.b[q]) for p, q in kept_products(len(self.a), len(self.b))]
        # Each instruction cuts the sum short, which matters only once the largest products are in it.
        rounds = [pairs] if self.is_one_step else [pairs[:-1], pairs[-1:]]
        return tuple(step for own in rounds if own for step in self._products(update, own, reading))

    @property
    def is_one_step(self) -> bool:
        """Or else mma loads and multiplies the fragments of one instruction's depth at a time."""
        return self.unit is not MMA or self.computes_operand

    def _products(
        self, update: Assign, pairs: Sequence[tuple[Load, Load]], reading: Callable[[Expr], Expr]
    ) -> Body:
        whole = self.fragments
        k = whole.k if self.is_one_step else Var(whole.k.name, self.form.depth * whole.warps[2])
        step, fragments = Var(f"{k.name}_step", whole.k.extent // k.extent), replace(whole, k=k)
        body: Body = ()
        held: dict[Load, Load] = {}
        for pieces, axis in (self.a, whole.m), (self.b, whole.n):
            for number, piece in enumerate(pieces):
                read = expr.substitute(reading(piece), {whole.k: step * k.extent + k})
                assert isinstance(read, Load)
                if is_shared(read) and self.unit is MMA and any(piece in pair for pair in pairs):
                    name = f"{_stem(read)}_fragment"
                    name += f"_{number}" * (len(pieces) > 1)
                    read, loading = _in_registers(read, name, fragments, axis, update)
                    body += loading + self._rounding(piece, read, update.origin)
                held[piece] = read
        update = replace(update, point=update.point and update.point.at({whole.k: step * k.extent + k}))
        body += (_multiply(update, [(held[a], held[b]) for a, b in pairs], fragments),)
        return body if self.is_one_step else (Serial(step, body, update.origin, unroll=True),)

    def _gathering(self, update: Assign, rows: Load, guard: Expr, columns: Load) -> Body:
        """Threads pick their elements of the rows' operand from its tile, a few instructions at a time."""
        whole, origin = self.fragments, update.origin
        if len(self.a) + len(self.b) > 2 or whole.interleaved > 1:
            raise _unmet(self.placed, "an operand under a condition cannot meet pieces or a computed one")
        name = f"{_stem(rows)}_fragment"
        before, rows = through_window(rows, whole.operand(whole.m).places, origin)
        before += self._rounding(self.a[0], rows, origin) if before else ()
        k = Var(whole.k.name, whole.terms_at_once)
        step, fragments = Var(f"{k.name}_step", whole.k.extent // k.extent), replace(whole, k=k)
        within = {whole.k: step * k.extent + k}
        a, b = (Load(x.source, tuple(at.substitute(within) for at in x.indices)) for x in (rows, columns))
        a, body = _in_registers(a, name, fragments, whole.m, update, expr.substitute(guard, within))
        body += self._rounding(self.a[0], a, origin) if is_shared(rows) else ()
        if self.unit is MMA and is_shared(b):
            b, loading = _in_registers(b, f"{_stem(b)}_fragment", fragments, whole.n, update)
            body += loading + self._rounding(self.b[0], b, origin)
        if not update.combiner and step.hi:  # an instruction that starts the sum would do so in each turn
            sums = update.target.source
            assert isinstance(sums, Tile)
            before += (fill(sums, expr.const(0, sums.dtype), f"Start {sums.name}"),)
            update = replace(update, combiner="add")
        update = replace(update, point=update.point and update.point.at(within))
        body += (_multiply(update, [(a, b)], fragments),)
        return (*before, Serial(step, body, origin, unroll=True))

    def _rounding(self, operand: Load, loaded: Load, origin: Origin) -> Body:
        """Of the registers that were loaded from an operand's shared tile, unless that holds TF32 values."""
        tile, stage = loaded.source, self.placed.stage.schedule.producer(operand.source)
        if tile.dtype != "float32" or self.unit is not MMA or (stage and arrives_rounded(stage)):
            return ()
        assert isinstance(tile, Tile) and isinstance(tile.arrangement, Layout)
        held = Load(tile, tuple(map(index, tile.axes)))
        return (Assign(held, op("round_tf32", held), tile.arrangement, origin, f"Round {tile.name} to TF32"),)

    def rescaling(self, accumulator: Load, layout: Layout) -> Body:
        purpose, scale = f"Scale {accumulator.source.name}", expr.const(self.scale, accumulator.dtype)
        step = Assign(accumulator, scale, layout, self.placed.stage.origin(), purpose, "mul")
        return (step,) if self.scale != 1 else ()


def _check_sizes(placed: Placed, fragments: Fragments) -> None:
    (down, across, deep), form, n = fragments.warps, fragments.form, fragments.n
    if down % form.unit.warps:
        raise _unmet(
            placed, f"it takes warps in columns of {form.unit.warps} along {fragments.m}, not {down}"
        )
    steps = 16 * down, form.column_step(n.extent // across) * across, form.depth * deep
    for axis, warps, step in zip((fragments.m, n, fragments.k), fragments.warps, steps, strict=True):
        if axis.extent % step:
            cause = f"the extent of {axis}, which {warps} of the warps share, must be a multiple of {step}"
            raise _unmet(placed, f"{cause}, and it is {axis.extent}")


def _multiply(update: Assign, pairs: Sequence[tuple[Load, Load]], fragments: Fragments) -> Multiply:
    *smaller, (a, b) = pairs
    form, k, sums = fragments.form, fragments.k, update.layout
    own = Var(k.name, k.extent // fragments.warps[2])
    places = {axis: sums.places[axis] for axis in (fragments.m, fragments.n)} | {k: fragments.corner[2] + own}
    layout = replace(sums, places=places, loops=(own, *sums.loops[1:]))
    products = (op("mul", *(expr.cast(x, form.accumulator) for x in pair)) for pair in pairs)
    value = reduce(partial(op, "add"), products)
    purpose = f"Multiply {a.source.name} by {b.source.name} on the tensor cores"
    return Multiply(
        update.target, value, layout, update.origin, purpose, update.combiner, instruction=form.unit.name,
        point=update.point, a=a, b=b, corner=fragments.corner, interleaved=fragments.interleaved,
        smaller=tuple(smaller),
    )  # fmt: skip


def _pieces(launch: Placement, factor: Expr) -> tuple[Load, ...]:
    """The reads of tiles that a factor is the sum of; none if it is anything else."""
    tiles: dict[object, StageRecord] = {x.stage.tensor: x.stage for x in launch.stages if not x.is_stored}
    match factor:
        case Op("cast", (Load() as read,)):  # an integer may be summed as a float, or the reverse
            factor = read
    parts = summands(factor)
    reads = tuple(x for x in parts if isinstance(x, Load) and x.source in tiles)
    are_pieces = len(parts) == 1 or all(tiles[x.source].cut for x in reads)
    return reads if len(reads) == len(parts) and are_pieces else ()


def _in_registers(
    read: Load, name: str, fragments: Fragments, axis: Var, update: Assign, guard: Expr = expr.TRUE
) -> tuple[Load, Body]:
    """The fragment that an instruction takes of a tile, and the steps that load it."""
    fragment = fragments.operand(axis)
    tile = Tile(name, read.dtype, tuple(fragment.places), fragment, origin=update.origin)
    held, value = (
        Load(tile, tuple(map(index, tile.axes))),
        op("where", guard, read, expr.const(0, read.dtype)),
    )
    loading = fragments.in_runs(fragment, 16 // fragments.form.size)
    purpose = f"Copy {read.source.name} to {'registers' if is_shared(read) else name}"
    return held, (Allocate(tile), Assign(held, value, loading, update.origin, purpose))


def _stem(read: Load) -> str:
    return read.source.name.removesuffix("_shared")


def _unmet(placed: Placed, cause: str, remedy: str = "") -> ScheduleError:
    request = placed.stage.cooperation
    assert request
    return refusal(
        placed.stage, f"{placed.stage.name} cannot use {request.instruction}: {cause}.", remedy, request.first
    )
