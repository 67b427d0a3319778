"""Works out one stage's loop variables, layout and formula, once its region is known."""

from __future__ import annotations

from math import prod

from nautilus.ir import expr
from nautilus.ir.expr import TRUE, at_most
from nautilus.ir.index import Atom, Fused, Index, IndexLike, Var, flatten, index, unfuse
from nautilus.ir.layout import Layout, ThreadVar
from nautilus.ir.names import Namer
from nautilus.ir.node import Expr
from nautilus.schedule.formula import Formula
from nautilus.schedule.loops import BLOCK_UNITS, THREAD_UNITS, VIRTUAL_THREAD, Loop, Resolved, below
from nautilus.schedule.placed import Placed, Placement, refusal
from nautilus.schedule.region import Coordinates, Region, cover


class Placer:
    """Fills in one `Placed`."""

    def __init__(self, launch: Placement, placed: Placed, formula: Formula) -> None:
        self.launch, self.placed, self.formula = launch, placed, formula
        self.stage, self.region = placed.stage, placed.region
        self.inner: set[Var] = set()  # the variables of the layout
        self.axes: dict[Index, Var] = {}  # the statement's, by their place
        self.namer = Namer()
        self.leads = {
            x.axis: at for x, at in self.stage.leads.items() if x.axis and x in self.stage.tree.roots
        }

    def run(self) -> None:
        placed, stage, region = self.placed, self.stage, self.region
        is_ordered = self.formula.combiner or self.formula.carried
        walks_its_layout = region and region.layout and is_ordered
        if region and stage.loops_are_untouched and not walks_its_layout:
            values, inside = self.follow_region(region)
        else:
            values, inside = self.follow_loops()
        if stage.rolls:
            values, inside = self.follow_host()
        coordinates = placed.position
        if region:
            along = dict(zip(region.axes, placed.position, strict=True))
            coordinates = tuple(at.substitute(along) for at in region.coordinates)
        if self.leads:
            coordinates, values = self.started_early(coordinates, values, inside)
        for at, extent in zip(coordinates, stage.shape, strict=True):
            placed.in_tensor += [bound for bound in (at_most(0, at), below(at, extent)) if bound is not TRUE]
        if not region:
            placed.in_tile = [bound for bound in placed.in_tile if bound not in placed.in_tensor]
        formula = self.formula
        placed.values = dict(zip(formula.axes + formula.reduce_axes, coordinates + values, strict=True))
        placed.in_tensor += expr.conjuncts(expr.substitute(stage.stored_where, placed.values))
        formula = formula.at(placed.values)
        where = expr.all_of([*inside, formula.where])
        placed.formula = Formula(placed.axes, formula.term, formula.combiner, (), where)

    def started_early(
        self, coordinates: Coordinates, values: Coordinates, inside: list[Expr]
    ) -> tuple[Coordinates, Coordinates]:
        """Moves the aligned axes back by their leads. `inside` gets the bounds of those that reduce."""
        stage, formula = self.stage, self.formula
        if stage.rolls or (self.region and not self.leads.keys().isdisjoint(formula.axes)):
            cause = f"{stage.name} takes its loops from the stage around it, so it cannot align them."
            raise refusal(stage, cause, "Align that stage.")
        at = dict(zip(formula.axes + formula.reduce_axes, coordinates + values, strict=True))
        at |= {axis: at[axis] - lead.substitute(at) for axis, lead in self.leads.items()}
        for axis in (axis for axis in formula.reduce_axes if axis in self.leads):
            inside += at_most(0, at[axis]), below(at[axis], axis.extent)
        coordinates = tuple(at[axis] for axis in formula.axes)
        self.placed.position = self.placed.position if self.region else coordinates
        return coordinates, tuple(at[axis] for axis in formula.reduce_axes)

    def follow_region(self, region: Region) -> tuple[Coordinates, list[Expr]]:
        """A stage whose loops were left alone works on its whole tile at once."""
        reduced = tuple(Var(axis.name, axis.most) for axis in self.formula.reduce_axes)
        inside = [
            below(index(own), x.extent)
            for own, x in zip(reduced, self.formula.reduce_axes, strict=True)
            if x.is_dynamic
        ]
        self.placed.position = tuple(map(index, region.axes))
        self.placed.axes, self.placed.reduced = region.axes + reduced, frozenset(reduced)
        self.placed.layout, self.placed.reorders = region.layout, bool(reduced)
        return tuple(map(index, reduced)), inside

    def follow_host(self) -> tuple[Coordinates, list[Expr]]:
        """A reduction that rolls takes, in each iteration, the same stretch of its axis as its host."""
        placed, stage, (own,) = self.placed, self.stage, self.formula.reduce_axes
        assert stage.host and self.region
        host = self.launch.of(stage.host[0])
        assert host
        stretch = cover([(host.values[host.stage.formula.reduce_axes[0]],)], placed.enclosing, [own.name])
        (value,), length = stretch.coordinates, stretch.size
        turns = {host.vars[loop] for loop in host.serial}
        apart = all(weight % length == 0 for atom, weight in value.terms if not atom.vars.isdisjoint(turns))
        only_reduces = all(loop.reduces or not host.vars[loop].hi for loop in host.serial)
        if not (apart and only_reduces and stage.loops_are_untouched and stage.scope == "local"):
            cause = (
                f"{stage.name} can roll only in registers, with its own loops left alone, and while the "
                f"serial loops of {host.stage.name} cut its reduction into equal tiles."
            )
            raise refusal(stage, cause)
        placed.axes, placed.reduced = self.region.axes + stretch.axes, frozenset(stretch.axes)
        return (value,), [at_most(0, value), below(value, own.extent)]

    def follow_loops(self) -> tuple[Coordinates, list[Expr]]:
        """Returns the values of the reduction's axes, and the conditions that keep them in range."""
        placed, stage, region = self.placed, self.stage, self.region
        axes = self.formula.axes + self.formula.reduce_axes
        extents = [axis.extent + self.leads.get(axis, index(0)).hi for axis in axes]
        if region:
            walked = map(region.walks, range(len(stage.axis)))
            extents[: len(stage.axis)] = [prod(var.extent for var in digits) for digits in walked]
        resolved = stage.tree.resolve(stage.tree.extents(extents), self.launch.make_var)
        placed.vars = resolved.vars
        placed.overshoot = prod(int(var.extent) for var in placed.vars.values()) / max(
            prod(map(int, extents)), 1
        )
        self.sort_loops(resolved)

        position = tuple(resolved.values[loop] for loop in stage.axis)
        names = [loop.name for loop in stage.axis]
        if region:
            position, names = region.position(position), [axis.name for axis in region.axes]
        placed.position = tuple(map(self.in_axes, position, names))
        overshoots = [
            (loop, bound) for loop, bound in resolved.overshoots.items() if loop.axis not in self.leads
        ]
        placed.in_tile += [self.condition(bound, loop) for loop, bound in overshoots if not loop.reduces]
        spatial = set(self.axes.values())
        values = tuple(self.in_axes(resolved.values[loop], loop.name) for loop in stage.reduce_axis)
        inside = [self.condition(bound, loop) for loop, bound in overshoots if loop.reduces]
        placed.reorders = bool(placed.reduced) or not self.reduces_in_order(resolved)
        if self.inner or not stage.cooperation:
            placed.axes = tuple(self.axes.values())
            placed.reduced = frozenset(placed.axes) - spatial
            placed.layout = self.layout(resolved)
        return values, inside

    def sort_loops(self, resolved: Resolved) -> None:
        """Each loop is a block index, a serial loop, a digit of the layout, or an axis left to cooperate."""
        placed, stage, leaves = self.placed, self.stage, self.stage.tree.leaves
        cut = max((number + 1 for number, loop in enumerate(leaves) if stage.guests(loop)), default=0)
        if self.formula.combiner and not placed.accumulates_in_place:
            # An accumulator starts at the reduction.
            cut = max(cut, next((number for number, loop in enumerate(leaves) if loop.reduces), len(leaves)))
        if stage.cooperation:
            first = stage.cooperation.first
            free = leaves[leaves.index(first) :] if first else [loop for loop in leaves if loop.is_walked]
            for loop in leaves:
                if loop.unit in (*THREAD_UNITS, VIRTUAL_THREAD) or (loop in free and stage.guests(loop)):
                    cause = f"{stage.name} leaves its threads to cooperate, so {loop} cannot be bound or host"
                    raise refusal(stage, f"{cause} a stage.", "Use one or the other.", loop)
            free = [loop for loop in free if loop.is_walked]
            cut = leaves.index(free[0]) if free else len(leaves)
            placed.axes = tuple(resolved.vars[loop] for loop in free)
            placed.reduced = frozenset(resolved.vars[loop] for loop in free if loop.reduces)
        for loop, var in resolved.vars.items():
            is_fixed = (
                loop.unit in (*THREAD_UNITS, VIRTUAL_THREAD) or loop.mode != "serial" or var in placed.axes
            )
            if is_fixed and var.is_dynamic:
                cause = f"{loop} has {var.extent} iterations, which is known only at run time."
                raise refusal(
                    stage, cause, "Split it by a factor. Threads and vectors take the inner part.", loop
                )
        placed.serial = tuple(loop for loop in leaves[:cut] if loop.unit is None)
        blocks = [loop for loop in leaves if loop.unit in BLOCK_UNITS]
        if blocks and self.region:
            cause = f"{stage.name} is computed inside a block, so its {blocks[0]} cannot be bound to blocks."
            raise refusal(stage, cause, "Bind it to threads, or use compute_root.", blocks[0])
        placed.enclosing += tuple(resolved.vars[loop] for loop in blocks)
        if not stage.cooperation:
            self.inner = {var for loop, var in resolved.vars.items() if loop not in (*blocks, *placed.serial)}
            self.inner.update(self.inherited_threads(resolved))
        placed.labels = {
            at: loop.name for loop, at in resolved.values.items() if at.atom and at.atom.operands
        }

    def reduces_in_order(self, resolved: Resolved) -> bool:
        extents = [max(axis.extent, 1) for axis in self.formula.reduce_axes]
        position = unfuse(flatten((resolved.values[loop] for loop in self.stage.reduce_axis), extents))
        walked = [var for loop, var in resolved.vars.items() if loop.reduces and not loop.unit and var.hi]
        return [atom for atom, weight in position.terms if weight > 0 and atom.hi] == walked

    def inherited_threads(self, resolved: Resolved) -> list[ThreadVar]:
        inherited = self.region.layout.thread_vars if self.region and self.region.layout else []
        for loop in resolved.vars:
            if loop.unit in [THREAD_UNITS[var.dimension or 0] for var in inherited]:
                name, remedy = self.stage.name, "Bind it to another dimension."
                cause = f"Each {loop.unit} already has its own elements of {name}, so they cannot also share"
                raise refusal(self.stage, f"{cause} {loop}.", remedy, loop)
        return inherited

    def layout(self, resolved: Resolved) -> Layout:
        leaves = self.stage.tree.leaves
        walked = [loop for loop in leaves if loop.is_walked and loop not in self.placed.serial]
        for loop in leaves:
            if loop.mode == "vectorize" and loop not in walked[-1:]:
                rule = "Only the innermost loop can be vectorized, with nothing computed at it"
                raise refusal(self.stage, f"{rule}; {loop} is not.", "Reorder it to the inside.", loop)
        return Layout(
            {axis: at for at, axis in self.axes.items()},
            tuple(resolved.vars[loop] for loop in walked),
            frozenset(resolved.vars[loop] for loop in walked if loop.mode != "serial" or loop.unit),
            next((resolved.vars[loop] for loop in walked if loop.mode == "vectorize"), None),
        )

    def in_axes(self, value: Index, name: str) -> Index:
        """With an axis of the statement in the place of the layout's digits."""

        def is_digit(atom: Atom) -> bool:
            return (
                bool(atom.vars)
                and atom.vars <= self.inner
                and not any(isinstance(x, Fused) for x in index(atom).atoms())
            )

        def inside(atom: Atom) -> IndexLike:
            return atom.rebuild(*(self.in_axes(operand, name) for operand in atom.operands))

        digits = value.part(is_digit)
        if digits.terms and digits not in self.axes:
            self.axes[digits] = Var(self.namer(name), digits.hi - digits.lo + 1, digits.lo)
        return (value - digits).replace(inside) + self.axes.get(digits, 0)

    def condition(self, bound: Expr, loop: Loop) -> Expr:
        return expr.map_indices(bound, lambda value: self.in_axes(value, loop.name))
