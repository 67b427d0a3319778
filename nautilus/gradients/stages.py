"""Makes the stages of a gradient, each under a name of its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from nautilus.errors import DefinitionError
from nautilus.frontends.core.bounds import check_bounds
from nautilus.frontends.core.loads import load
from nautilus.frontends.values import define_scatter
from nautilus.ir.expr import Load, Op, Put, all_of, rewrite
from nautilus.ir.index import Var, as_written
from nautilus.ir.names import Namer
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Compute, Input, Scatter, Tensor
from nautilus.schedule.formula import element_of


class Stages:
    def __init__(self, taken: Iterable[str]) -> None:
        self.name = Namer(taken)

    def compute(self, name: str, axes: Sequence[Var], body: Expr) -> Compute:
        shape = tuple(axis.extent for axis in axes)
        return Compute(self.name(name), shape, body.dtype, tuple(axes), _tidied(body))

    def element(self, name: str, axes: Sequence[Var], body: Expr) -> Load:
        """A read of a new stage that holds `body`."""
        return element_of(self.compute(name, axes, body), *axes)

    def scatter(self, name: str, shape: Sequence[int], updates: Sequence[Var], put: Put) -> Scatter:
        target, tidy = Input(self.name(name), tuple(shape), put.dtype), _tidied(put)
        assert isinstance(tidy, Put)
        subscripts, adds = list(map(as_written, tidy.at)), put.merge == "add"
        return define_scatter(
            target, updates, subscripts, tidy.value, adds=adds, in_place=False, condition=tidy.where
        )


def is_gather(node: Expr) -> bool:
    """Whether it is a read with the guard that the front ends give to subscripts from data."""
    match node:
        case Op("where", (_, Load(Tensor() as source, subscripts), _)) if any(
            at.children for at in subscripts
        ):
            return node is load(source, list(map(as_written, subscripts)))
    return False


def reads_in_range(value: Expr) -> bool:
    """Whether the notation would take it, with no further guard around it."""
    try:
        check_bounds(value, ())
    except DefinitionError:
        return False
    return True


def _tidied(formula: Expr) -> Expr:
    """Substitution may leave a condition twice in a conjunction, which no text could say."""
    return rewrite(formula, lambda x: all_of([x]) if isinstance(x, Op) and x.name == "and" else None)
