"""Which rewrites change rounding and nothing else. The auto-scheduler makes no others; a user may."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load, Op
from nautilus.ir.ordering import after_their_needs
from nautilus.schedule import factors, operands
from nautilus.schedule.arguments import as_list
from nautilus.schedule.elimination import fits_in_any_order
from nautilus.schedule.factors import ORDINARY, Operand
from nautilus.schedule.formula import Formula
from nautilus.schedule.order import launcher
from nautilus.schedule.placement import place
from nautilus.schedule.record import StageRef
from nautilus.schedule.recurrences import Affine
from nautilus.schedule.repairs import powers_of
from nautilus.schedule.reshaping import reorders_terms
from nautilus.schedule.schedule import Schedule, Stage
from nautilus.schedule.trace import Step
from nautilus.schedule.twins import counterparts

_JUDGED = (
    "factor_out", "cache_operands", "roll", "rfactor_dependent", "rfactor", "recompute", "repeat", "reshape",
    "narrow", "reuse", "sum_first", "unround",
)  # fmt: skip
_REORDERED = "The factors of {} are taken in another order, and might overflow."


class Safety:
    """Answers for a schedule as it stands now."""

    def __init__(self, schedule: Schedule) -> None:
        self.ranges, self._schedule = schedule.ranges(), schedule

    def against_operand(self, stage: str, operand: Operand) -> str | None:
        """Why the sum `stage` must not take this operand, if it must not."""
        if operand.may_vanish and operand.is_exact:
            return "its factors would be multiplied in another order, and small ones might vanish"
        if operand.is_exact:
            return None
        if wide := self._schedule.uses.wide_result(self._schedule.tensor(stage)):
            return f"a factor would be rounded to {operand.dtype}, and the output {wide.name} is {wide.dtype}"
        if operand.may_vanish or (operand.may_overflow and operand.dtype == "float16"):
            return f"a factor is not sure to fit {operand.dtype}"
        return None

    def may_read_early(self, formula: Formula, read: Load) -> bool:
        """Whether a sum's exponentials stay of ordinary size while the maximum `read` is unfinished."""
        known = self.ranges.of_parts(formula.term, formula.where)
        return all(known[power].most <= ORDINARY for power in powers_of(formula.term, read))

    def may_reorder(self, formula: Formula) -> bool:
        return not factors.may_overflow_by_order(formula, self.ranges)

    def may_scan_in_parallel(self, formula: Formula) -> bool:
        """The product of a stretch's scales is held in float64, which must have room to spare."""
        if not (affine := Affine.of(formula)):
            return False
        return not affine.scale or formula.term.dtype != "float64" or self.ranges.of(affine.scale).most <= 1

    def may_sum_in_steps(self, stage: Stage, dtype: str | None) -> bool:
        formula = stage.product
        return stage.stem.any_order or fits_in_any_order(formula, dtype or formula.term.dtype, self.ranges)

    def against_unrounding(self, stage: Stage) -> str | None:
        """Why the sum must keep the roundings of its factors, if it must."""
        if wide := self._schedule.uses.wide_result(stage.tensor):
            return f"the output {wide.name} is {wide.dtype}, and would show that a rounding is left out"
        sources = self._schedule.uses.sources
        for value in factors.rounded_products(formula := stage.written_out).values():
            common = operands.by_axes(value, formula.reduce_axes)[1]
            for source in sources(Formula((), common or value)):
                for reader, own in self._schedule.computed_readers(source).items():
                    if reader is not stage and _rounds(reader, own, source):
                        return f"{reader.name} may round the same value, and would see other bits"
        return None


def _rounds(reader: Stage, formula: Formula, source: Stage) -> bool:
    """Whether it rounds to 16 bits a value of its term that depends on `source`."""
    stored = formula.term if formula.combiner else expr.cast(formula.term, reader.tensor.dtype)
    casts = (
        x for x in expr.walk(stored) if isinstance(x, Op) and x.name == "cast" and x.dtype in dtypes.HALVES
    )
    return any(load.source is source.tensor for load in expr.loads(*casts))


def may_recompute(stage: Stage) -> bool:
    """Whether two roundings of it could never meet unsummed, as a maximum meets the values that it is of."""
    readers = stage.schedule.computed_readers(stage)
    last = max((reader.place for reader in readers), default=stage.place)

    def later(each: Stage) -> list[Stage]:
        return [reader for reader in stage.schedule.readers(each.tensor) if reader.place <= last]

    after = after_their_needs([x for reader in readers for x in later(reader)], later)
    return all(formula.combiner == "add" for formula in readers.values()) and readers.keys().isdisjoint(after)


def unsafe_steps(schedule: Schedule) -> list[str]:
    """A sentence for each thing that the schedule does and that might change more than rounding."""
    found = [risk for earlier, step in schedule.history() for risk in _risks(earlier, step, schedule)]
    safety, formulas = Safety(schedule), schedule.expanded()
    for placed in (placed for launch in place(schedule) for placed in launch.stages):
        if placed.reorders and not safety.may_reorder(formulas[schedule[placed.stage]]):
            found.append(_REORDERED.format(placed.stage.name))
    return list(dict.fromkeys(found))


def _gets_the_same_bits(stage: Stage, reader: StageRef, final: Schedule) -> bool:
    """Whether it has no other reader, or it and its copy both take the terms in turn, on one kind of unit."""
    if list(stage.schedule.computed_readers(stage)) == [stage.schedule[reader]]:
        return True
    copy = next(x for x in final.stages if x.steps[:1] == [len(stage.schedule.trace)])
    placed = {x.stage: x for launch in place(final) for x in launch.stages}
    units = set()
    for own in map(_summing, (final[stage.name], copy)):
        units.add(is_on_cores := bool(own.cooperation and own.cooperation.instruction))
        is_shared_out = own in placed and placed[own].reorders and not is_on_cores
        is_in_pieces = any(source.cut for source in final.uses.sources(own.formula))
        if own.formula.terms != stage.formula.terms or is_shared_out or is_in_pieces:
            return False
    return len(units) == 1


def _summing(stage: Stage) -> Stage:
    """The stage itself, or the one whose copy it has become."""
    while not stage.formula.combiner and (sources := stage.schedule.uses.sources(stage.formula)):
        stage = sources[0]
    return stage


def _risks(schedule: Schedule, step: Step, final: Schedule) -> Iterator[str]:
    """Of taking `step` next, on the way to `final`."""
    if step.primitive not in _JUDGED:
        return
    primitive = getattr(schedule[step.stage] if step.stage else schedule, step.primitive)
    given = inspect.signature(primitive).bind(*step.arguments, **step.options).arguments
    stage, safety = schedule[step.stage or given["tensor"]], Safety(schedule)
    formula = stage.written_out
    match step.primitive:
        case "factor_out" if not given.get("safe"):
            if factors.movable_factor(formula, safety.ranges) != operands.common_factor(formula):
                yield f"Without its common factor, the sum of {stage.name} might overflow or vanish."
        case "cache_operands" if given.get("dtype") in dtypes.FLOATS:
            axes = [loop.axis for loop in map(stage.find, as_list(given["axes"])) if loop.axis]
            operand = factors.operand_within(formula, axes, given["dtype"], safety.ranges)
            if operand and (reason := safety.against_operand(stage.name, operand)):
                yield f"In {stage.name}, {reason}."
        case "roll" | "rfactor_dependent":
            for reader, own in schedule.computed_readers(stage).items():
                reads = (x for x in own.loads if x.source is stage.tensor and own.combiner == "add")
                if step.primitive == "roll":
                    is_early = launcher(_summing(final[reader.name])) is launcher(final[stage.name])
                else:
                    is_early = own.terms == formula.terms
                if is_early and not all(safety.may_read_early(own, read) for read in reads):
                    yield f"A term of {reader.name} might overflow while {stage.name} is unfinished."
        case "rfactor" | "narrow" if not safety.may_reorder(formula):
            yield _REORDERED.format(stage.name)
        case "reshape" if not safety.may_reorder(formula) and reorders_terms(stage.tree):
            yield _REORDERED.format(stage.name)
        case "reuse" if not safety.may_reorder(formula):
            if counterparts(formula, schedule[given["twin"]].written_out, in_order=True) is None:
                yield _REORDERED.format(stage.name)
        case "sum_first" if not safety.may_sum_in_steps(stage, given.get("dtype")):
            yield f"Taken in steps, the sum of {stage.name} might overflow or vanish."
        case "unround" if reason := safety.against_unrounding(stage):
            yield f"In {stage.name}, {reason}."
        case "recompute" if not (may_recompute(stage) or _gets_the_same_bits(stage, given["reader"], final)):
            yield f"{stage.name} is computed twice, and its readers may see different roundings."
        case "repeat" if wide := schedule.uses.wide_result(stage.tensor):
            if not schedule.uses.wide_result((original := schedule[given["original"]]).tensor):
                yield f"{stage.name} may be rounded like {original.name}, but {wide.name} is {wide.dtype}."
