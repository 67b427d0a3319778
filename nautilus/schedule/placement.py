"""Places every stage: which region it covers, how long its loops are, and its formula in their terms.

Stages are placed from the last to the first, since a stage that is computed inside another covers what its
readers need.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from nautilus.errors import ScheduleError
from nautilus.ir import expr
from nautilus.ir.access import overlaps
from nautilus.ir.expr import Load
from nautilus.ir.index import Index, Var, index, unfuse
from nautilus.ir.layout import Layout
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Tensor
from nautilus.schedule.formula import Formula
from nautilus.schedule.operands import in_bounds_everywhere
from nautilus.schedule.order import in_running_order, is_inside
from nautilus.schedule.placed import Placed, Placement, refusal
from nautilus.schedule.placer import Placer
from nautilus.schedule.provenance import inlined_into
from nautilus.schedule.record import AnySchedule, StageRecord
from nautilus.schedule.region import Coordinates, Region, cover, widened
from nautilus.schedule.repairs import Repair, find_repair, needed_conditions


def place(schedule: AnySchedule) -> list[Placement]:
    """The launches in order. A stage that nothing needs, or that has no elements, gets none."""
    return [step for step in place_with_repeats(schedule) if isinstance(step, Placement)]


def place_with_repeats(schedule: AnySchedule) -> list[Placement | StageRecord]:
    """As `place`, and among the launches the stages that repeat others."""
    launches: list[Placement | StageRecord] = []
    passed: set[Tensor] = set()  # to repeats
    found: dict[StageRecord, tuple[Placement, Placed]] = {}
    reads: dict[object, list[tuple[Placed, Coordinates]]] = defaultdict(list)  # by tensor, the last first
    formulas, written_out = schedule.expanded(), schedule.expanded(through_tiles=True)
    inlined = inlined_into(schedule)

    def is_needed(stage: StageRecord) -> bool:
        """For its own values, or for those that its launch stores beside them."""
        if reads[stage.tensor] or stage.is_output or stage.tensor in passed:
            return True
        return any(guest.stored_along is not None and is_needed(guest) for guest in stage.guests())

    for stage in reversed(in_running_order(formulas)):
        if not is_needed(stage):
            continue
        if stage.repeats:
            passed.update(
                (stage.repeats.original.tensor, *stage.repeats.inputs, *stage.repeats.inputs.values())
            )
            launches.append(stage)
            continue
        if stage.tensor in passed and stage.scope != "global":
            raise refusal(stage, f"{stage.name} must be stored, since a repeat needs it.")
        if stage.host:
            launch, placed = _attach(stage, reads[stage.tensor][::-1], found)
        else:
            if stage.scope != "global":
                remedy = f's["{stage.name}"].compute_at(...) says in which loop of its reader it is filled.'
                raise refusal(stage, f"{stage.name} is in {stage.scope} memory but in no launch.", remedy)
            if not stage.tensor.size:
                continue
            launch, placed = Placement(), Placed(stage, None, ())
            launches.append(launch)
        Placer(launch, placed, formulas[stage]).run()
        placed.inlined = tuple(each.origin(*each.tree.loops) for each in inlined.get(stage, ()))
        if placed.formula.combiner:
            _examine_terms(placed, written_out)
        launch.stages.insert(0, placed)
        found[stage] = launch, placed
        for load in reversed([*placed.formula.loads, *([placed.repair.read] if placed.repair else [])]):
            reads[load.source].append((placed, load.indices))
    return launches[::-1]


def _examine_terms(placed: Placed, formulas: Mapping[StageRecord, Formula]) -> None:
    """Finds a reduction's masks, and its repair if it reads a stage that is unfinished where it runs."""
    stage, formula = placed.stage, formulas[placed.stage]
    placed.needs = [expr.substitute(condition, placed.values) for condition in needed_conditions(formula)]
    sources = filter(None, (stage.schedule.producer(load.source) for load in formula.loads))
    unfinished = (x for x in sources if x.rolls and x.host and is_inside(stage, *x.host))
    own_loops = [(stage, loop) for loop in placed.vars] + ([stage.host] if stage.rolls else [])
    for source in dict.fromkeys(unfinished):
        if placed.repair or source.host not in own_loops:
            cause = f"{stage.name} reads {source.name} while that is unfinished, and cannot be repaired."
            raise refusal(source, cause, "Only the loop's own sums can be, for one running stage each.")
        try:
            repair = find_repair(stage.name, formula, source.tensor, formulas[source])
        except ScheduleError as error:
            raise refusal(source, error.cause, error.remedy) from None
        read, has_terms = (expr.substitute(part, placed.values) for part in (repair.read, repair.has_terms))
        assert isinstance(read, Load)
        placed.repair = Repair(read, repair.derivation, in_bounds_everywhere(has_terms))


def _attach(
    stage: StageRecord,
    reads: list[tuple[Placed, Coordinates]],
    found: Mapping[StageRecord, tuple[Placement, Placed]],
) -> tuple[Placement, Placed]:
    assert stage.host
    host_stage, loop = stage.host
    # What rolls outlives the loop: it may be read wherever its host may.
    reach = host_stage.host if stage.rolls and host_stage.host else stage.host
    outside = [reader.stage for reader, _ in reads if not is_inside(reader.stage, *reach)]
    if outside and stage.stored_along is None:
        cause = f"{stage.name} is computed at {loop} of {host_stage.name}, but {outside[0].name} reads it"
        remedy = f"Compute {stage.name} further out, or {outside[0].name} further in."
        raise refusal(stage, f"{cause} outside that loop.", remedy)
    if host_stage not in found:
        raise refusal(stage, f"{stage.name} is computed inside {host_stage.name}, which nothing needs.")
    launch, host = found[host_stage]
    enclosing, names = host.around(loop), [axis.name for axis in stage.axis]
    accesses = [indices for _, indices in reads]
    if stage.stored_along is not None:
        accesses = [_stored_element(stage, host, enclosing)]
        if beside := _beside(stage, host, accesses[0], enclosing):
            beside.in_tile += _first_of_its_blocks(stage, host, enclosing)
            return launch, beside
    places = _readers_places(stage, [reader.layout for reader, _ in reads])
    region = cover(accesses, host.enclosing if stage.rolls else enclosing, names, places)
    for dimension, sizes in stage.widths.items():
        if stage.scope != "shared" or not (wider := widened(region, dimension, *sizes)):
            cause = f"{stage.name} cannot be widened: it is no shared tile with an axis of its own for"
            raise refusal(stage, f"{cause} {stage.axis[dimension]}.")
        region = wider
    if stage.stored_along is not None and any(map(overlaps, region.coordinates)):
        cause = f"{stage.name} would be stored more than once, since its tiles overlap."
        raise refusal(stage, cause, "Cut the blocks and the outer loops from the outside of each axis.")
    return launch, Placed(stage, region, enclosing, in_tile=_first_of_its_blocks(stage, host, enclosing))


def _first_of_its_blocks(stage: StageRecord, host: Placed, enclosing: tuple[Var, ...]) -> list[Expr]:
    """Blocks that differ only in an axis which a stored stage lacks have the same values. One stores them."""
    if stage.stored_along is None:
        return []
    lacking = (
        host.values[own.axis] + host.stage.leads.get(own, index(0)).substitute(host.values)
        for own in host.stage.axis
        if own.axis and own not in stage.stored_along
    )
    starts = (unfuse(value).part(lambda atom: atom.vars <= set(enclosing)) for value in lacking)
    return [expr.equal(start, start.lo) for start in starts if start.terms]


def _readers_places(stage: StageRecord, layouts: list[Layout | None]) -> dict[Var, Index] | None:
    """Where a stage in registers has no layout of its own, each thread computes just what it reads."""
    if stage.scope != "local" or not all(layouts) or stage.binds_elements or stage.cooperation or stage.rolls:
        return None
    return {axis: at for layout in layouts if layout for axis, at in layout.places.items()}


def _stored_element(stage: StageRecord, host: Placed, enclosing: tuple[Var, ...]) -> Coordinates:
    """Of a stage that its host's launch stores too."""
    axes = (own.axis for own in stage.stored_along or ())
    along = (host.values[axis] for axis in axes if axis and axis.extent != 1)
    element = tuple(index(0) if extent == 1 else next(along) for extent in stage.shape)
    placing = frozenset().union(*(host.values[axis].vars for axis in host.stage.formula.axes))
    if host.region or not all(var in placing for var in enclosing if var.hi):
        cause = f"{stage.name} would be stored more than once, or {host.stage.name} has no launch of its own."
        raise refusal(stage, cause, "Name a loop outside the reduction.")
    return element


def _beside(
    stage: StageRecord, host: Placed, coordinates: Coordinates, enclosing: tuple[Var, ...]
) -> Placed | None:
    """Where the host's loops say which thread stores what, the same threads store this stage."""
    used = frozenset(enclosing).union(*(at.vars for at in coordinates))
    axes = tuple(axis for axis in host.axes if axis in used)
    if not (host.layout and stage.loops_are_untouched and used <= {*enclosing, *axes}):
        return None
    dimensions = tuple(next(n for n, at in enumerate(coordinates) if axis in at.vars) for axis in axes)
    placed = Placed(stage, Region(axes, dimensions, coordinates, {}, host.layout.only(axes)), enclosing)
    placed.in_tile = [bound for bound in host.in_tile if bound.vars <= used]
    return placed
