"""Whether the iterations of a loop can share one wide access."""

from nautilus.ir import expr
from nautilus.ir.index import Index, Var, index
from nautilus.ir.node import Expr


def is_contiguous(offset: Index, element: Var) -> bool:
    """Whether `offset` walks through one aligned run of memory as `element` counts up."""
    start = offset - element
    if element in start.vars:
        return False
    # The remainder drops what whole vectors make up, also in `x - x % 8`, as `align` has it.
    return start.alignment % element.extent == 0 or start % element.extent is index(0)


def is_uniform(condition: Expr, element: Var) -> bool:
    """Whether `condition` is the same for every `element`, as `4 * x + element < 4 * n` is."""
    if element not in condition.vars:
        return True
    if (slack := expr.slack(condition)) is not None:
        return element not in (slack // element.extent).vars
    joins = isinstance(condition, expr.Op) and condition.name in expr.LOGICAL
    return joins and all(is_uniform(part, element) for part in condition.children)


def ragged_edges(element: Var, *roots: Expr, static: bool = False) -> dict[Expr, Expr]:
    """The bounds that a dynamic size may put inside a vector; for each, when it holds for the whole.

    With `static`, those of fixed sizes too.
    """
    edges = {}
    for node in expr.walk(*roots):
        slack = expr.slack(node)
        is_edge = slack is not None and (static or slack.is_dynamic) and not slack.children
        if slack is not None and is_edge and not is_uniform(node, element):
            weight = dict(slack.terms).get(element, 0)
            if element not in (rest := slack - element * weight).vars:
                edges[node] = expr.at_most(0, rest + min(weight, 0) * element.hi)
    return edges
