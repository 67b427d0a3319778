"""Chooses which products are rounded together with a sum, as an FMA. The CUDA compiler is allowed no others.

A product that is fused is never rounded, so it may be only if nothing else reads it: in `x * c - max(x * c)`
the unrounded product could lie above its own maximum. A reduction's `total += a * b` is always fused, since
the order of its terms is free and that changes as much.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TypeGuard

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Op, op
from nautilus.ir.node import Expr
from nautilus.lower.passes.equal_values import value_numbers
from nautilus.schedule.calls import PlacedCall


def contract(calls: Sequence[PlacedCall]) -> None:
    numbers = value_numbers(calls, through_extremes=True)
    readers: dict[int, set[Hashable]] = defaultdict(set)
    for call in calls:
        for placed in call.launch.stages:
            for product, reader in _readers_of_products(placed.formula.term, placed.formula.where):
                match reader:
                    case Op("sub") as difference, position:  # equal ones are fused alike, in whichever launch
                        readers[numbers[call][product]].add((numbers[call][difference], position))
                    case _:
                        readers[numbers[call][product]].add((call, placed, reader))
    products = [(x, readers[at]) for own in numbers.values() for x, at in own.items() if _is_product(x)]
    private = {node for node, _ in products} - {node for node, own in products if len(own) != 1}
    for placed in dict.fromkeys(placed for call in calls for placed in call.launch.stages):
        formula = placed.formula
        placed.formula = replace(formula, term=_fused(_constants_first(formula.term), private))
        placed.is_fma = formula.combiner == "add" and _is_product(formula.term)


def _is_product(node: Expr) -> TypeGuard[Op]:
    return isinstance(node, Op) and node.name == "mul" and node.dtype in dtypes.FLOATS


def _readers_of_products(*roots: Expr) -> Iterator[tuple[Expr, Hashable]]:
    """A chain of additions is one reader, so that all of `x * x + y * y + z * z` can be fused."""
    nodes = list(expr.walk(*roots))
    uses = Counter(child for node in nodes for child in node.children)
    chains: dict[Expr, Expr] = {}
    yield from ((root, None) for root in roots if _is_product(root))
    for node in reversed(nodes):
        adds = isinstance(node, Op) and node.name == "add"
        for position, child in enumerate(node.children):
            if adds and uses[child] == 1:
                chains[child] = chains.get(node, node)
            if _is_product(child):
                yield child, chains.get(node, node) if adds else (node, position)


def _constants_first(root: Expr) -> Expr:
    """`0 + x * x + y * y + c` starts from c, which saves an addition. Nothing can cancel in it."""
    uses = expr.count_uses(root)

    def started(total: Expr, start: Expr) -> Expr | None:
        match total:
            case Op("add", (before, Op("mul", (x, y)) as square)) if x is y and uses[total] == 1:
                first = start if expr.constant_value(before) == 0 else started(before, start)
                return first and op("add", first, square)
        return None

    def moved(node: Expr) -> Expr | None:
        match node:
            case Op("add", (total, start)) if (expr.constant_value(start) or 0) > 0 and total in uses:
                return started(total, start)
        return None

    return expr.rewrite(root, moved)


def _fused(root: Expr, private: Container[Expr]) -> Expr:
    new: dict[Expr, Expr] = {}
    for node in expr.walk(root):
        new[node] = node.map_children(new.__getitem__)
        if not (isinstance(node, Op) and node.name in ("add", "sub")):
            continue
        left, right = node.operands
        # Given two products, fuse one that reads memory: the other may be common to several elements.
        if right in private and (left not in private or expr.loads(right)):
            a, b = new[right].children
            new[node] = op("fma", a if node.name == "add" else _negated(a), b, new[left])
        elif left in private:
            addend = new[right] if node.name == "add" else _negated(new[right])
            new[node] = op("fma", *new[left].children, addend)
    return new[root]


def _negated(value: Expr) -> Expr:
    constant = expr.constant_value(value)
    return op("neg", value) if constant is None else expr.const(-constant, value.dtype)
