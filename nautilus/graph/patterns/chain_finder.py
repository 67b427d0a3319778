"""Finds the chains of a program (see `chains`), by starting at each reduction as their host."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.graph.patterns.chain_forms import best_form
from nautilus.graph.patterns.chains import (
    Chain,
    Ending,
)
from nautilus.graph.patterns.member import Member
from nautilus.graph.patterns.relations import may_join, own_axes, read_as, readers_of, reads, sources_of
from nautilus.graph.patterns.structure import Contraction, Slide, size
from nautilus.ir.access import axis_map
from nautilus.ir.index import Var
from nautilus.ir.ordering import after_their_needs
from nautilus.schedule import Stage
from nautilus.schedule.formula import Formula
from nautilus.schedule.repairs import find_repair, is_search
from nautilus.schedule.safety import Safety
from nautilus.schedule.uses import in_place_order

Formulas = Mapping[Stage, Formula]
Placing = dict[Stage, dict[Var, Var]]  # each stage with its axes as the host's


def find_endings(formulas: Formulas, may_split: bool = True) -> dict[Stage, list[Ending]]:
    """By root: a chain ends in its host, or in the one stage that reads the host element for element."""
    found: dict[Stage, list[Ending]] = {}
    for host in reversed(list(formulas)):
        chain = chain_or_none(host, formulas)
        for root, ending in (
            _endings(host, chain, formulas) if chain and (may_split or not chain.by_tiles) else ()
        ):
            if not waits_for_itself(root, ending.chain, formulas):
                found.setdefault(root, []).append(ending)
    # A softmax's sum is worth more as the host of its own chain than as the scores of the next.
    hosts = {x.chain.host.name for own in found.values() for x in own if x.chain.repairs and x.chain.scores}
    free = {
        root: [x for x in own if hosts.isdisjoint(member.name for member in x.chain.scores)]
        for root, own in found.items()
    }
    return {root: sorted(own, key=lambda ending: ending.chain.by_tiles) for root, own in free.items() if own}


def obstacle(host: Stage, formulas: Formulas) -> str | None:
    """Why the stage's chain cannot be repaired, if it has such a chain."""
    try:
        _chain_of(host, formulas)
    except ScheduleError as error:
        return error.cause
    return None


def _endings(host: Stage, chain: Chain, formulas: Formulas) -> Iterator[tuple[Stage, Ending]]:
    apart = replace(chain, stored=tuple(member for member in chain.stored if not reads(member.formula, host)))
    yield host, Ending(apart, apart.members[:-1])
    readers = [x for x in readers_of(host, formulas) if all(x.name != own.name for own in chain.stored)]
    if len(readers) != 1 or formulas[root := readers[0]].combiner or not may_join(host):
        return
    own = own_axes(formulas[root])
    to_root = read_as(host, formulas, root, own)
    if to_root is None or set(to_root.values()) != set(own):
        return
    for member in chain.rolled:
        stage = host.schedule[member.name]
        as_host = {axis: to_root[theirs] for axis, theirs in member.to_root.items() if theirs in to_root}
        if reads(formulas[root], stage) and read_as(stage, formulas, root, own) != as_host:
            return
    yield root, Ending(chain, (*chain.members[:-1], replace(chain.host, to_root=to_root)))


def waits_for_itself(root: Stage, chain: Chain, formulas: Formulas) -> bool:
    """Whether the launch would need a stage outside it, which in turn needs one of its reductions."""
    members = {root.schedule[member.name] for member in chain.members} | {root}
    last = max(member.place for member in members)

    def readers(stage: Stage) -> list[Stage]:
        return [reader for reader in readers_of(stage, formulas) if reader.place <= last]

    waiting = set(after_their_needs(members, readers)) - members
    return any(reads(formulas[member], other) for member in members for other in waiting)


def chain_or_none(host: Stage, formulas: Formulas) -> Chain | None:
    try:
        return _chain_of(host, formulas)
    except ScheduleError:  # `obstacle` tells why
        return None


def _chain_of(host: Stage, formulas: Formulas) -> Chain | None:
    """Raises ScheduleError, with the reason, if there is one that cannot be repaired."""
    formula, summed = formulas[host], set(formulas[host].reduce_axes)
    if formula.combiner not in ("add", "max", "min") or size(summed) < 2:
        return None
    whole = {own: own for own in formula.axes + formula.reduce_axes}
    inner = _read_by(host, whole, formulas)
    along = (stage for stage, to_host in inner.items() if summed <= set(to_host.values()))
    main = max(along, key=lambda stage: stage.tensor.size, default=None)
    rolled = _rolled_with(host, main, inner, formulas) if len(summed) == 1 else {}
    if not main and (not rolled or Contraction.of(formula) or Slide.of(formula)):
        return None  # tiles of its operands save more than one pass would
    kept = set((inner[main] if main else next(iter(rolled.values()))).values())
    columns = tuple(own for own in formula.axes if own not in kept and own.extent > 1)
    if any(own.is_dynamic for own in columns):  # they are held whole, in registers
        return None
    if len(columns) > 1 or any(set(to_host.values()) - set(columns) != kept for to_host in rolled.values()):
        return None
    reducing = rolled | {host: whole}
    scores = _scores_of(reducing, kept, formulas) if main else {}
    waits = {x: source for x in reducing for source in rolled if reads(formulas[x], source)}
    rounded = (x for x in rolled if x.tensor.dtype != formulas[x].term.dtype)
    if main not in (None, *scores) or any(x in waits.values() or not main for x in rounded):
        return None
    if any(
        reads(formulas[stage], host) or (stage.is_rooted if main else stage.stays_stored) for stage in rolled
    ):
        return None
    repairs = {
        reader.name: find_repair(reader.name, formulas[reader], source.tensor, formulas[source])
        for reader in reducing
        for source in rolled
        if reads(formulas[reader], source)
        and not is_search(formulas[reader], source.tensor, formulas[source])
    }
    for name, repair in repairs.items():
        if not Safety(host.schedule).may_read_early(formulas[host.schedule[name]], repair.read):
            running = repair.read.source.name
            cause = f"{name} cannot be summed while {running} is unfinished: {running} is not sure to be"
            raise ScheduleError(
                f"{cause} the extreme of just what it is taken from, so a term might overflow."
            )
    extremes = set(waits.values())
    waiting = (x for extreme in extremes for x in readers_of(extreme, formulas))
    may_split = len(extremes) < 2 and all(
        x in reducing or _lengths(formulas[x]) != _lengths(formula) for x in waiting
    )

    def members(placing: Placing) -> tuple[Member, ...]:
        return tuple(Member(x.name, formulas[x], placing[x]) for x in in_place_order(placing))

    stored = _stored_with(reducing, formulas) if main else {}
    names = {reader.name: source.name for reader, source in waits.items()}
    parts = members(scores), members(rolled), members(stored)
    return best_form(
        Chain(Member(host.name, formula, whole), *parts, names, repairs, columns, may_split), host
    )


def _scores_of(reducing: Placing, axes: set[Var], formulas: Formulas) -> Placing:
    """What the reductions read at each place of `axes`, all in one way, and nothing else reads."""
    readers, scores, host = dict(reducing), Placing(), list(reducing)[-1]
    for reader in (waiting := list(reducing)):
        for stage, to_host in _read_by(reader, readers[reader], formulas).items():
            alike = (
                x in readers and _read_by(x, readers[x], formulas).get(stage) == to_host
                for x in readers_of(stage, formulas)
            )
            is_free = may_join(stage) and stage not in readers and stage.place < host.place
            if set(to_host.values()) == axes and is_free and all(alike):
                scores[stage] = to_host
                if stage.compared:
                    readers[stage] = to_host
                    waiting.append(stage)
    return scores


def _rolled_with(host: Stage, scores: Stage | None, inner: Placing, formulas: Formulas) -> Placing:
    """What the host reads of other reductions over its axis; then those that read the same as they do."""
    (axis,) = formulas[host].reduce_axes
    rolled = {
        stage: to_host | {formulas[stage].reduce_axes[0]: axis}
        for stage, to_host in inner.items()
        if _lengths(formulas[stage]) == [axis.extent] and axis not in to_host.values()
        if not (scores and _has_other_scores(stage, scores, inner, formulas))
    }
    alike = {
        x: own for x, own in inner.items() if scores and set(own.values()) == set(inner[scores].values())
    }
    for source, to_host in list((alike or rolled).items()):
        columns = [own for own in own_axes(formulas[host]) if own not in to_host.values()]
        for stage in readers_of(source, formulas):
            formula, pairs = formulas[stage], _pairs(formulas[stage], source, formulas[source]) or {}
            mapping = {theirs: to_host[own] for own, theirs in pairs.items()}
            if stage is host or not pairs or _lengths(formula) != [axis.extent]:
                continue
            extra, is_sum = (
                [own for own in own_axes(formula) if own not in mapping],
                formula.combiner == "add",
            )
            if scores:
                is_second_sum = is_sum and stage.place < host.place and extra == [*own_axes(formula)][-1:]
                joins = not extra or (
                    is_second_sum and [x.extent for x in extra] == [x.extent for x in columns]
                )
            else:  # only the sums that are needed together with the host
                joins = (
                    is_sum
                    and not extra
                    and any(reads(formulas[x], stage) for x in readers_of(host, formulas))
                )
            if joins and mapping.get(formula.reduce_axes[0]) is (axis if scores else None):
                rolled[stage] = (
                    mapping | dict(zip(extra, columns, strict=False)) | {formula.reduce_axes[0]: axis}
                )
    return rolled


def _has_other_scores(stage: Stage, scores: Stage, inner: Placing, formulas: Formulas) -> bool:
    """Then it belongs to an earlier pass, which has its own copy of them."""
    products = [x for x in sources_of(stage, formulas) if x in formulas and formulas[x].combiner]
    alike = [x for x in products if x.tensor.size == scores.tensor.size]
    return bool(alike) and inner.keys().isdisjoint(alike)


def _stored_with(reducing: Placing, formulas: Formulas) -> Placing:
    """Elementwise stages of the reductions and of inputs. The host's last reader is left to be the root."""
    *_, host = reducing
    after = readers_of(host, formulas)
    has_epilogue = may_join(host) and not any(formulas[reader].combiner for reader in after)
    sources = {x: own for x, own in reducing.items() if x is not host or has_epilogue}
    stored = Placing()
    for stage in dict.fromkeys(
        x for source in sources for x in readers_of(source, formulas) if x not in after[-1:]
    ):
        formula, placings = formulas[stage], []
        for source in sources_of(stage, formulas):
            pairs = _pairs(formula, source, formulas[source]) if source in sources else None
            placings.append(pairs and {theirs: sources[source][own] for own, theirs in pairs.items()})
        whole = max(placings, key=lambda own: len(own or ()))
        if (
            whole
            and whole.keys() == own_axes(formula).keys()
            and all(x and x.items() <= whole.items() for x in placings)
        ):
            is_needed = any(reads(formulas[x], stage) for x in (*reducing, *after))
            stored |= {} if formula.combiner or is_needed else {stage: whole}
    return stored


def _lengths(formula: Formula) -> list[int]:
    return [axis.extent for axis in formula.reduce_axes]


def _read_by(reader: Stage, to_host: Mapping[Var, Var], formulas: Formulas) -> Placing:
    """The reductions that it reads in one way, and the values that an argmax compares."""
    found = {}
    for stage in sources_of(reader, formulas):
        if stage in formulas and (formulas[stage].combiner or stage.compared) and stage.tensor.size:
            pairs = _pairs(formulas[reader], stage, formulas[stage])
            if pairs is not None and set(pairs.values()) <= to_host.keys():
                found[stage] = {own: to_host[theirs] for own, theirs in pairs.items()}
    return found


def _pairs(reader: Formula, stage: Stage, formula: Formula) -> dict[Var, Var] | None:
    own = [load for load in reader.loads if load.source is stage.tensor]
    return axis_map(own[0], formula.axes, reader.reduce_axes) if len(own) == 1 else None
