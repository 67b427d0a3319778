"""Cuts the Math level into formulas with at most one reduction each, at the top."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import COMBINERS, TRUE, Carried, Load, Op, Put, Ranked, Reduce, all_of, op
from nautilus.ir.index import Atom, Computed, Index, Var, index
from nautilus.ir.inversion import inverse
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Compute, Input, Scatter, Tensor
from nautilus.schedule.formula import Formula, element_of
from nautilus.schedule.sorting import meeting_axes, sorted_updates, unmerged


@dataclass(frozen=True)
class Unnested:
    tensor: Compute
    formula: Formula
    compared: bool = False  # its values are searched for again, so all readers must see the same bits


def unnest(tensor: Compute, name: str, as_written: bool) -> list[Unnested]:
    """The formula of `tensor`, after one for each reduction that is nested in it."""
    if (key := ("unnested", name, as_written)) not in tensor.memo:
        tensor.memo[key] = list(_cut(tensor, name, as_written))
    found: list[Unnested] = tensor.memo[key]
    return found


def _cut(tensor: Compute, name: str, as_written: bool) -> Iterator[Unnested]:
    source = tensor.as_written if as_written else tensor
    cutter = _Cutter(name, tensor.line)
    whole = source.put if isinstance(source, Scatter) else source.body
    whole = expr.rewrite(whole, _as_division)
    if isinstance(source, Scatter) and isinstance(whole, Put):
        whole = _as_gather(whole, source) or whole
    match expr.map_indices(whole, lambda at: at.replace(_as_linear)):
        case Put() as put:
            assert isinstance(source, Scatter)
            formula = cutter.scatter(put, source)
        case Op("cast", (Reduce() as top,)) | (Reduce() as top) if _is_plain(top):
            formula = cutter.reduction(top, source.axis, TRUE)
        case body:
            formula = Formula(source.axis, cutter.cut(body, source.axis, TRUE))
    if formula.carried and formula.carried[0].offset > 0:
        formula = cutter.reversed(formula)
    yield from cutter.found
    yield Unnested(tensor, formula)


def _as_division(node: Expr) -> Expr | None:
    """`i >> 3` and `i & 7` as indices, whose ranges and steps the compiler can follow."""
    match node:
        case Op("shr", (Index() as value, Index(terms=(), offset=bits))) if 0 <= bits < 31:
            return op("floordiv", value, index(1 << bits))
        case Op("bitand", (Index() as value, Index(terms=(), offset=mask))) if 0 < mask < 2**30:
            return op("mod", value, index(mask + 1)) if (mask + 1).bit_count() == 1 else None
    return None


def _as_gather(put: Put, tensor: Scatter) -> Expr | None:
    """Where subscripts that meet can be solved, each element sums its own updates, and nothing is sorted."""
    is_meeting = put.merge == "add" and meeting_axes(Formula(tensor.updates, put))
    if tensor.old or not is_meeting or any(at.children for at in put.at):
        return None
    if not (solved := inverse(put.at, tensor.axis, tensor.updates)) or not solved.free:
        return None
    term, where = (expr.substitute(part, solved.values) for part in (put.value, put.where))
    total = Reduce("sum", term, solved.free, all_of([solved.condition, where]))
    if isinstance(term, Reduce) and term.kind == "sum":
        total = term.over(total.axes + term.axes, term.term, all_of([total.where, term.where]))
    return expr.cast(total, tensor.dtype)


def _is_plain(node: Reduce) -> bool:
    return node.kind in COMBINERS and not isinstance(node, Ranked)


def _as_linear(atom: Atom) -> Index | None:
    """A computed subscript that has become an index, as `k >> 7` has, or that has only one place to read."""
    match atom:
        case Computed() if atom.lo == atom.hi:
            return index(atom.lo)
        case Computed(Index() as value):
            return value
    return None


class _Cutter:
    def __init__(self, name: str, line: int | None) -> None:
        self.name, self.line = name, line
        self.found: list[Unnested] = []
        self.done: dict[tuple[Expr, Expr], Expr] = {}

    def cut(self, node: Expr, scope: tuple[Var, ...], guard: Expr) -> Expr:
        """`node` with loads in place of its reductions. It is evaluated only where `guard` holds."""
        if not isinstance(node, Reduce) and expr.needs_names(node):  # too many paths to follow one by one
            inner = expr.guarded_reductions(node).items()
            return expr.replace_nodes(
                node, {x: self.cut(x, scope, all_of([guard, _on_indices(own)])) for x, own in inner}
            )
        if (node, guard) not in self.done:
            if isinstance(node, Reduce):
                self.done[node, guard] = self.hoist(node, scope, guard)
            else:
                guards = _guards_on_indices(node, guard)
                self.done[node, guard] = node.map_children(
                    lambda child: self.cut(child, scope, guards.get(child, guard))
                )
        return self.done[node, guard]

    def reduction(self, node: Reduce, axes: tuple[Var, ...], guard: Expr) -> Formula:
        scope = axes + node.axes
        where = all_of([guard, self.cut(node.where, scope, guard)])
        term = self.cut(node.term, scope, all_of([guard, _on_indices(node.where)]))
        return Formula(axes, term, COMBINERS[node.kind], node.axes, where)

    def hoist(self, node: Reduce, scope: tuple[Var, ...], guard: Expr) -> Expr:
        # The guard may keep the reduction's loads in bounds, so the part that bears on it goes along.
        guard = TRUE if _needs_no_guard(node) else _bearing_on(node.vars, guard)
        axes = tuple(axis for axis in dict.fromkeys(scope) if axis in node.vars | guard.vars)
        if isinstance(node, Ranked):
            return self.ranked(node, scope, guard)
        if node.kind in COMBINERS:
            return self.stage(node.kind, self.reduction(node, axes, guard))
        return self.first_best(node, axes, guard)

    def first_best(self, node: Reduce, axes: tuple[Var, ...], guard: Expr) -> Expr:
        terms = self.compared_terms(node, axes, guard)
        return _place_or_zero(self.best_of(terms)[1], node.axes[0])

    def compared_terms(self, node: Reduce, axes: tuple[Var, ...], guard: Expr) -> Formula:
        """As a maximum or minimum whose terms have the same bits each time that they are read."""
        best = self.reduction(
            Reduce(node.kind.removeprefix("arg"), node.term, node.axes, node.where), axes, guard
        )
        if best.term.dtype not in dtypes.FLOATS or _is_stored(best.term):
            return best
        kept = op("where", best.where, best.term, expr.const(0, best.term.dtype))  # it may round two ways
        return replace(best, term=self.stage("term", Formula((*axes, *node.axes), kept), compared=True))

    def best_of(self, terms: Formula) -> tuple[Expr, Expr]:
        """The extreme, and the least index at which it stands; with a NaN, that is the first NaN."""
        (axis,), extreme = terms.reduce_axes, self.stage(terms.kind, terms)
        hit = all_of([terms.where, is_at(terms.term, extreme)])
        return extreme, self.stage("first", Formula(terms.axes, index(axis), "min", (axis,), hit))

    def ranked(self, node: Ranked, scope: tuple[Var, ...], guard: Expr) -> Expr:
        """Each rank is the best of the terms that come after the last rank's."""
        whole = Reduce(node.kind, node.term, node.axes, node.where)
        guard = TRUE if _needs_no_guard(whole) else _bearing_on(whole.vars, guard)
        axes = tuple(axis for axis in dict.fromkeys(scope) if axis in whole.vars | guard.vars)
        terms = left = self.compared_terms(whole, axes, guard)
        (axis,), term, results = node.axes, terms.term, []
        for _ in range(node.rank.hi + 1):
            extreme, place = self.best_of(left)
            results.append(extreme if node.kind in COMBINERS else _place_or_zero(place, axis))
            is_worse = op("lt", term, extreme) if terms.combiner == "max" else op("lt", extreme, term)
            is_tied = op("eq", term, extreme)
            if term.dtype in dtypes.FLOATS:
                was_nan, is_nan = op("ne", extreme, extreme), op("ne", term, term)
                is_worse = op("or", is_worse, op("and", was_nan, op("not", is_nan)))
                is_tied = op("or", is_tied, op("and", was_nan, is_nan))
            is_later = op("or", is_worse, op("and", is_tied, op("lt", place, index(axis))))
            left = replace(terms, where=all_of([terms.where, is_later]))
        chosen = results.pop()
        for rank, result in reversed(list(enumerate(results))):
            chosen = op("where", expr.equal(node.rank, rank), result, chosen)
        return chosen

    def scatter(self, put: Put, tensor: Scatter) -> Formula:
        """Updates that cannot meet need no merging. A sum that must be rounded is taken whole first."""
        formula = Formula(tensor.updates, self.cut(put, tensor.updates, TRUE))
        if formula.put and _rereads_little(formula.put, tensor):
            put = formula.put
            value = op("where", put.where, put.value, expr.const(0, put.dtype))
            value = self.stage("value", Formula(tensor.updates, value), compared=True)
            formula = replace(formula, term=Put(put.merge, put.at, value, put.where))
        if not meeting_axes(formula):
            assert formula.put
            return replace(formula, term=unmerged(formula.put, tensor))
        return sorted_updates(formula, tensor, self.new_stage) if put.dtype != tensor.dtype else formula

    def reversed(self, formula: Formula) -> Formula:
        """A recurrence that reads later elements is a view of one that runs forward."""
        (axis,) = formula.carried[0].vars
        mirror = {axis: axis.extent - 1 - index(axis)}

        def turned(node: Expr) -> Expr | None:
            return Carried(index(axis), -node.offset, node.dtype) if isinstance(node, Carried) else None

        forward = self.stage("reversed", formula.at(mirror).map(lambda part: expr.rewrite(part, turned)))
        return Formula(formula.axes, expr.substitute(forward, mirror))

    def stage(self, role: str, formula: Formula, compared: bool = False) -> Expr:
        return element_of(self.new_stage(role, formula, compared=compared))

    def new_stage(
        self, role: str, formula: Formula, shape: Sequence[int] | None = None, compared: bool = False
    ) -> Compute:
        tensor = formula.as_tensor(f"{self.name}_{role}", line=self.line, shape=shape)
        self.found.append(Unnested(tensor, formula, compared))
        return tensor


def _rereads_little(put: Put, tensor: Scatter) -> bool:
    """Then the updates are stored first, which is less than a copy of the old values would be."""
    reads = [read for read in expr.loads(put.value) if read.source is tensor.old]
    is_own = not meeting_axes(Formula(tensor.updates, put)) and all(x.indices == put.at for x in reads)
    return bool(reads) and not is_own and math.prod(axis.extent for axis in tensor.updates) < tensor.size


def _place_or_zero(place: Expr, axis: Var) -> Expr:
    return op("where", op("lt", place, index(axis.extent)), place, index(0))


def is_at(value: Expr, extreme: Expr) -> Expr:
    """Whether a value is the extreme of those that it is among. A NaN always is."""
    return op("or", op("eq", value, extreme), op("ne", value, value))


def _is_stored(term: Expr) -> bool:
    """Whether the term is read from an input or from a reduction's result, neither of which is inlined."""
    match term:
        case Op("cast", (inner,)):
            return _is_stored(inner)
        case Load(Input()):
            return True
        case Load(Compute(body=Reduce() as body)):
            return not isinstance(body, Ranked)
    return False


def _guards_on_indices(node: Expr, guard: Expr) -> dict[Expr, Expr]:
    guards: dict[Expr, Expr] = {}
    for child, condition in expr.guarded_children(node):
        own = all_of([guard, _on_indices(condition)])
        guards[child] = op("or", guards[child], own) if child in guards else own
    return guards


def _on_indices(condition: Expr) -> Expr:
    """What follows from it for the indices alone. Data never keeps a load in bounds."""
    return expr.implied(
        condition, lambda part: not any(isinstance(x, Load | Reduce | Carried) for x in expr.walk(part))
    )


def _needs_no_guard(node: Expr) -> bool:
    for load in expr.loads(node):
        assert isinstance(load.source, Tensor)
        for at, extent in zip(load.indices, load.source.shape, strict=True):
            if at.children or at.lo < 0 or expr.less(at, extent) is not TRUE:
                return False
    return True


def _bearing_on(variables: frozenset[Var], guard: Expr) -> Expr:
    parts = expr.conjuncts(guard)
    while True:
        kept = [part for part in parts if part.vars & variables or not part.vars]
        reached = variables.union(*(part.vars for part in kept))
        if reached == variables:
            return all_of(kept)
        variables = reached
