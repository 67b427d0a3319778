"""Builds conditions, and finds the one under which each part of an expression is evaluated."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import cache, lru_cache, partial, reduce

from nautilus.ir import dtypes
from nautilus.ir.expr.nodes import TRUE, Carried, Load, Op, Put, Reduce, const, constant_value, loads, op
from nautilus.ir.expr.operators import FUNCTIONS, ROUNDINGS
from nautilus.ir.expr.traversal import walk
from nautilus.ir.index import Computed, Index, IndexLike, Var, index, unfuse
from nautilus.ir.node import Expr
from nautilus.ir.sizes import ends, lower_bound

_MOST_PATHS = 8
_WITH_SLOW_PATHS = (
    "div", "sqrt", "pow", "sin", "cos", "tan", "tanh", "sigmoid", "log1p", "mod", "floordiv"
)  # fmt: skip
_Path = tuple[Expr, ...]  # the conditions on one way from the root to a node, outermost first


def less(left: IndexLike, right: IndexLike) -> Expr:
    return op("lt", index(left), index(right))


def at_most(left: IndexLike, right: IndexLike) -> Expr:
    return op("le", index(left), index(right))


def equal(left: IndexLike, right: IndexLike) -> Expr:
    return op("eq", index(left), index(right))


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = TRUE
    for condition in dict.fromkeys(part for whole in conditions for part in conjuncts(whole)):
        result = op("and", result, condition)
    return result


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    later: tuple[Expr, ...] = ()
    while isinstance(condition, Op) and condition.name == "and":  # a loop, since chains grow long on the left
        later = conjuncts(condition.operands[1]) + later
        condition = condition.operands[0]
    return later if condition is TRUE else (condition, *later)


def slack(condition: Expr) -> Index | None:
    """For an inequality of indices, the index that is at least 0 exactly where it holds."""
    match condition:
        case Op("lt" | "le" as order, (Index() as left, Index() as right)):
            return right - left - (order == "lt")
    return None


def holds_within(condition: Expr, edge: Index) -> bool:
    """Whether it holds wherever `edge` is at least 0, as `n < (T + 7) // 8` does for `T - 1 - n * 8`."""
    if (gap := slack(condition)) is None:
        return False
    gap, weights = unfuse(gap), dict(edge.terms)
    shared = ((own, weights[atom]) for atom, own in gap.terms if atom.vars and own * weights.get(atom, 0) > 0)
    own, other = map(abs, next(shared, (1, 1)))
    # The gap is a whole number, so it is enough that it lies above -1.
    return lower_bound((gap + 1) * other - 1 - edge * own) >= 0


def data_slack(condition: Expr) -> Index | None:
    """The same for an index and an integer from data. That is clamped to where it decides anything."""
    if not (isinstance(condition, Op) and condition.name in ("lt", "le")):
        return None
    if (gap := slack(condition)) is not None:
        return gap if loads(gap) else None
    left, right = (x.operands[0] if isinstance(x, Op) and x.name == "cast" else x for x in condition.operands)
    place, data = (left, condition.operands[1]) if isinstance(left, Index) else (right, condition.operands[0])
    if not isinstance(place, Index) or place.children or data.dtype not in ("int32", "int64"):
        return None
    if not loads(data) or any(isinstance(node, Carried | Reduce) for node in walk(data)):
        return None
    lowest, highest = map(int, dtypes.limits(data.dtype))
    low, high = max(place.lo - 1, lowest), min(place.hi + 1, highest)
    clamped = op("min", op("max", data, const(low, data.dtype)), const(high, data.dtype))
    gap = Computed(clamped, low, high) - place
    return (gap if place is left else -gap) - (condition.name == "lt") if low < high else None


def bounds_on(axis: Var, condition: Expr) -> tuple[list[Index], list[Index], list[Expr]]:
    """The inclusive lower and upper bounds of `axis` under `condition`, and what else that says."""
    lower, upper, rest = [index(axis.lo)], list(dict.fromkeys([index(axis.hi), ends(index(axis))[1]])), []
    for part in conjuncts(condition):
        gap = slack(part)
        if gap is not None and axis not in (gap - axis).vars:
            lower.append(axis - gap)
        elif gap is not None and axis not in (gap + axis).vars:
            upper.append(gap + axis)
        else:
            rest.append(part)
    return lower, upper, rest


def guarded_children(node: Expr) -> list[tuple[Expr, Expr]]:
    """Each child, with the condition under which `node` evaluates it."""
    match node:
        case Op("where", (condition, chosen, other)):
            return [(condition, TRUE), (chosen, condition), (other, op("not", condition))]
        case Op("and", (left, right)):
            return [(left, TRUE), (right, left)]
        case Op("or", (left, right)):
            return [(left, TRUE), (right, op("not", left))]
        case Reduce(_, term, _, where):
            return [(where, TRUE), (term, where), *((rank, TRUE) for rank in node.children[2:])]
        case Put(_, at, value, where):
            return [(where, TRUE), *((part, where) for part in (value, *at))]
    return [(child, TRUE) for child in node.children]


@lru_cache(maxsize=256)
def guarded_loads(root: Expr) -> tuple[tuple[Load, Expr], ...]:
    """Each load with the condition under which it happens; a load under two conditions appears twice."""
    paths = _paths(root, enters_reductions=True)
    return tuple(dict.fromkeys((x, all_of(path)) for x in paths if isinstance(x, Load) for path in paths[x]))


def guarded_reductions(root: Expr) -> dict[Reduce, Expr]:
    """The outermost reductions, each with the condition under which it is evaluated."""
    paths = _paths(root, enters_reductions=False)
    return {x: all_of(*_joined(paths[x], most=1)) for x in paths if isinstance(x, Reduce) and paths[x]}


def _paths(root: Expr, enters_reductions: bool) -> dict[Expr, list[_Path]]:
    paths: dict[Expr, list[_Path]] = {node: [] for node in walk(root)} | {root: [()]}
    for node in reversed(paths):
        own = paths[node] = _joined(paths[node], most=len(paths) if isinstance(node, Load) else _MOST_PATHS)
        if enters_reductions or not isinstance(node, Reduce):
            for child, condition in guarded_children(node):
                paths[child][:0] = own if condition is TRUE else [(*path, condition) for path in own]
    return paths


def _joined(paths: list[_Path], most: int) -> list[_Path]:
    """At most `most` paths that cover the same cases. Else each `where` over a shared value doubles them."""
    if () in paths or len(paths) == 1:
        return [min(paths, key=len)]
    kept: list[_Path] = []
    for path in dict.fromkeys(paths):
        while path and (twin := (*path[:-1], opposite(path[-1]))) in kept:
            kept.remove(twin)
            path = path[:-1]
        if not any(set(other).issubset(path) for other in kept):
            kept = [*(other for other in kept if not set(path).issubset(other)), path]
    if len(kept) <= most:
        return kept
    shared = next(depth for depth, steps in enumerate(zip(*kept, strict=False)) if len(set(steps)) > 1)
    return [(*kept[0][:shared], reduce(partial(op, "or"), (all_of(path[shared:]) for path in kept)))]


def opposite(condition: Expr) -> Expr:
    is_negation = isinstance(condition, Op) and condition.name == "not"
    return condition.children[0] if is_negation else op("not", condition)


def implied(condition: Expr, keeps: Callable[[Expr], bool]) -> Expr:
    """What follows from `condition` for those parts of it that pass `keeps`."""

    @cache
    def visit(node: Expr, holds: bool) -> Expr:
        if keeps(node):
            return node if holds else op("not", node)
        match node:
            case Op("not", (inner,)):
                return visit(inner, not holds)
            case Op("and" | "or" as joint, parts):
                return op("and" if (joint == "and") == holds else "or", *(visit(x, holds) for x in parts))
        return TRUE

    return visit(condition, True)


def may_branch(value: Expr, varying: Collection[Var]) -> bool:
    """Whether the machine code of what changes with these variables has a branch.

    Some operators have a slow path for rare operands, and a choice jumps over a function that it skips.
    """
    slow: set[Expr] = set()
    for node in walk(value):
        if not isinstance(node, Op) or node.vars.isdisjoint(varying):
            continue
        if node.dtype in dtypes.FLOATS and node.name in _WITH_SLOW_PATHS:
            if constant_value(node.operands[-1]) is None:
                return True
        elif node.name == "where" and not slow.isdisjoint(node.operands[1:]):
            return True
        if (node.name in FUNCTIONS and node.name not in ROUNDINGS) or not slow.isdisjoint(node.children):
            slow.add(node)
    return False
