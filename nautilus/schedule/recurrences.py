"""Which recurrences can run as a parallel scan, and how blocks share one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import FALSE, TRUE, Carried, Op, Put, at_most, less, op
from nautilus.ir.index import index
from nautilus.ir.node import Expr
from nautilus.schedule.formula import Formula, NewStage, element_of
from nautilus.schedule.regrouping import derived_axis

_HUGE = 1e300


@dataclass(frozen=True)
class Affine:
    """One step takes h to `scale * h`, combined with a term; or unless it `keeps` h, to the term alone."""

    combiner: str | None = None  # None while nothing has been combined with h
    scale: Expr | None = None  # in float64, if h is a float: a product of many may leave float32
    keeps: Expr = TRUE

    @staticmethod
    def of(formula: Formula) -> Affine | None:
        """None if the steps cannot be composed before h is known."""
        if [node.offset for node in formula.carried] != [-1]:
            return None
        carried = formula.carried[0]
        if carried.dtype != dtypes.arithmetic_type(carried.dtype):
            return None  # it is rounded after every step
        forms: dict[Expr, Affine | None] = {carried: Affine()}
        for node in expr.walk(formula.term):
            if any(child in forms for child in node.children):
                forms[node] = _one_operator(node, forms)
        found = forms.get(formula.term)
        return found and replace(found, combiner=found.combiner or "add")

    def scaled(self, name: str, factor: Expr) -> Affine | None:
        if self.combiner not in (None, "add"):
            return None
        wide = expr.cast(factor, scale_type(factor.dtype))
        scale = wide if name == "mul" and not self.scale else op(name, self.scale or _one(wide.dtype), wide)
        return replace(self, combiner="add", scale=scale)

    def combined(self, combiner: str) -> Affine | None:
        return replace(self, combiner=combiner) if self.combiner in (None, combiner) else None


def scale_type(dtype: str) -> str:
    return "float64" if dtype in dtypes.FLOATS else dtype


def _one(dtype: str) -> Expr:
    return expr.const(1, dtype)


def _one_operator(node: Expr, forms: Mapping[Expr, Affine | None]) -> Affine | None:
    """One operand may hold h; or both sides of a choice or of a sum."""
    if not isinstance(node, Op):
        return None
    if node.name == "where":
        condition, *sides = node.operands
        return (
            None
            if condition in forms
            else _either(condition, *(forms.get(x, Affine(keeps=FALSE)) for x in sides))
        )
    (position, form), *others = [(n, forms[x]) for n, x in enumerate(node.operands) if x in forms]
    if form is None:
        return None
    if others:
        is_sum = node.name in ("add", "sub", "fma") and all(form for _, form in others)
        return _joined(node, [forms.get(x) for x in node.operands]) if is_sum else None
    other, minus = node.operands[(position + 1) % min(len(node.operands), 2)], expr.const(-1, node.dtype)
    match node.name, position:
        case ("add" | "max" | "min", _):
            return form.combined(node.name)
        case ("sub", 0) | ("fma", 2):
            return form.combined("add")
        case ("sub" | "neg", _):
            return form.scaled("mul", minus)
        case ("mul" | "fma", _):
            return form.scaled("mul", other)
        case ("div", 0):
            return form.scaled("div", other)
    return None


def _joined(node: Op, forms: Sequence[Affine | None]) -> Affine | None:
    """As in `h + z * (x - h)`. `forms` are those of the operands, with None for one that has no h."""
    first, last = forms[0], forms[-1]
    if node.name == "fma":
        if all(forms[:2]):
            return None
        first = (factor := first or forms[1]) and factor.scaled("mul", node.operands[forms[0] is not None])
    first, last = (form and form.combined("add") for form in (first, last))
    if not (first and last) or first.keeps is not last.keeps:
        return None
    scales = (form.scale or _one(scale_type(node.dtype)) for form in (first, last))
    return replace(first, scale=op("sub" if node.name == "sub" else "add", *scales))


def _either(condition: Expr, chosen: Affine | None, other: Affine | None) -> Affine | None:
    if not (chosen and other) or len({chosen.combiner, other.combiner} - {None}) > 1:
        return None
    scale = chosen.scale or other.scale
    if scale:
        scale = op("where", condition, *(side.scale or _one(scale.dtype) for side in (chosen, other)))
    if other.keeps is FALSE:
        keeps = op("and", condition, chosen.keeps)
    else:
        keeps = op("where", condition, chosen.keeps, other.keeps)
    return Affine(chosen.combiner or other.combiner, scale, keeps)


def applied(combiner: str, before: Expr, own: Expr, scale: Expr | None, keeps: Expr) -> Expr:
    """What some steps make of `before`. `own` is what they make of the combiner's identity."""
    if not scale:
        return op("where", keeps, op(combiner, before, own), own)
    wide = op(combiner, op("mul", scale, expr.cast(before, scale.dtype)), expr.cast(own, scale.dtype))
    counts = op(
        "and", keeps, op("ne", before, expr.const(0, before.dtype))
    )  # even an overflowed scale keeps a 0
    return op("where", counts, expr.cast(wide, own.dtype), own)


def with_carried(formula: Formula, value: Expr) -> Formula:
    """With `value` for the one earlier element that it reads."""
    return formula.map(lambda part: expr.replace_nodes(part, {formula.carried[0]: value}))


def in_parts(formula: Formula, affine: Affine, span: int, new_stage: NewStage, reduce: bool) -> Formula:
    """The recurrence, started afresh every `span` steps from what a scan over the parts gives."""
    (carried,), combiner = formula.carried, affine.combiner or ""
    (axis,), nothing = carried.vars, expr.identity(combiner, carried.dtype)
    rows = tuple(own for own in formula.axes if own is not axis)
    # The last part leads nowhere, but keeps this axis from being empty.
    part, inner = derived_axis(axis, "part", -(-axis.extent // span)), derived_axis(axis, axis.name, span)
    within, along = axis % span, {axis: part * span + inner}

    def afresh(first: Expr) -> Formula:
        return with_carried(formula, op("where", less(0, within), Carried(within, -1, carried.dtype), first))

    def over_part(role: str, term: Expr, combiner: str) -> Expr:
        axes = (part, *(own for own in rows if own in term.vars))
        inside = less(along[axis], axis.extent)
        return element_of(
            new_stage(role, Formula(axes, expr.substitute(term, along), combiner, (inner,), inside))
        )

    def last_of_part() -> Expr:
        alone = element_of(new_stage("alone", afresh(nothing)))
        is_last = op("or", expr.equal(within, span - 1), expr.equal(axis, axis.extent - 1))
        ends = Put("none", (axis // span, *map(index, rows)), alone, is_last)
        totals = new_stage("totals", Formula(formula.axes, ends), [own.extent for own in (part, *rows)])
        return element_of(totals, part, *rows)

    is_plain = not affine.scale and affine.keeps is less(0, axis)  # then the order of the steps is no matter
    step = with_carried(formula, nothing).term
    total = over_part("totals", step, combiner) if reduce and is_plain else last_of_part()
    scale = affine.scale and over_part("scale", affine.scale, "mul")
    keeps = less(0, part)
    if affine.keeps is not less(0, axis):
        keeps = op(
            "and", keeps, op("lt", index(0), over_part("keeps", expr.cast(affine.keeps, "int32"), "min"))
        )
    before: Expr = Carried(index(part), -1, carried.dtype)
    if scale:  # in one type, so that this recurrence is affine too
        before, total = Carried(index(part), -1, scale.dtype), expr.cast(total, scale.dtype)
        before = op("mul", kept_finite(scale) if scale.dtype in dtypes.FLOATS else scale, before)
    carries = new_stage(
        "carries", Formula((part, *rows), op("where", keeps, op(combiner, before, total), total))
    )
    carry = expr.cast(element_of(carries, axis // span - 1, *rows), carried.dtype)
    return afresh(op("where", at_most(span, axis), carry, nothing))


def kept_finite(product: Expr) -> Expr:
    """Far beyond float32, and yet a factor of 0 undoes it."""
    return op("min", op("max", product, expr.const(-_HUGE, "float64")), expr.const(_HUGE, "float64"))
