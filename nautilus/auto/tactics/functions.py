"""Which instructions compute a launch's functions."""

from __future__ import annotations

from nautilus.auto.group import Group
from nautilus.ir import dtypes, expr
from nautilus.schedule import Stage

_COSTLY = ("exp", "exp2", "tanh", "sigmoid", "div")


def approximate_narrow(root: Stage, group: Group) -> None:
    """For 16-bit results, exact functions take longer than memory does, and their last bits are lost."""
    if group.options.strict or root.tensor.dtype not in dtypes.HALVES:
        return
    nodes = (node for node in expr.walk(group.root.formula.term) if isinstance(node, expr.Op))
    if any(x.name in _COSTLY and x.dtype == "float32" and expr.loads(x.operands[-1]) for x in nodes):
        root.approximate()
