"""What a stage computes: a formula with at most one reduction, at the top."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from nautilus.ir import dtypes, expr, ragged
from nautilus.ir.expr import COMBINERS, FALSE, TRUE, Carried, Load, Put, Reduce, all_of, cast, op
from nautilus.ir.index import IndexLike, Var, greatest, index
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Compute, Tensor

_KINDS = {combiner: kind for kind, combiner in COMBINERS.items()}


@dataclass(frozen=True)
class Formula:
    """`term` at each of `axes`; or with a combiner, its reduction over `reduce_axes` where `where` holds.

    The result is converted to the type of the stage's tensor.
    """

    axes: tuple[Var, ...]
    term: Expr
    combiner: str | None = None
    reduce_axes: tuple[Var, ...] = ()
    where: Expr = TRUE
    # Where `term` was rewritten so that it may overflow, or turn an excluded NaN into one that counts: the
    # term as it was. A sum that comes out not finite is then taken again with this.
    as_written: Expr | None = None

    def __post_init__(self) -> None:
        if any(axis.extent == 0 for axis in self.reduce_axes):  # lowering gives every loop at least one turn
            object.__setattr__(self, "where", FALSE)

    @property
    def kind(self) -> str:
        return _KINDS[self.combiner or ""]

    @property
    def terms(self) -> int:
        return math.prod(axis.extent for axis in self.reduce_axes)

    @property
    def most_terms(self) -> int:
        """At any size."""
        return math.prod(greatest(axis.extent) for axis in self.reduce_axes)

    @cached_property
    def usual_terms(self) -> int:
        """For estimates: at the typical sizes, and within the bounds that data is likely to set."""
        return max(ragged.usual_terms(self.reduce_axes, self.where), 1)

    @property
    def usual_share(self) -> float:
        return self.usual_terms / max(math.prod(int(axis.extent) for axis in self.reduce_axes), 1)

    @cached_property
    def carried(self) -> tuple[Carried, ...]:
        """The reads of its own earlier values, if it is a recurrence."""
        return tuple(node for node in expr.walk(self.term) if isinstance(node, Carried))

    @property
    def put(self) -> Put | None:
        """If it is a scatter. Its axes are then those of its updates."""
        return self.term if isinstance(self.term, Put) else None

    @property
    def is_pure(self) -> bool:
        """Whether any one element can be computed by itself, as most primitives assume."""
        return not (self.put or self.carried)

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(expr.loads(self.term, self.where))

    @cached_property
    def nodes(self) -> int:
        """Of its term."""
        return sum(1 for _ in expr.walk(self.term))

    @cached_property
    def operations(self) -> int:
        return expr.count_operations(self.term, self.where)

    @cached_property
    def depth(self) -> int:
        return max(expr.measure(part)[0] for part in (self.term, self.where))

    @property
    def copied(self) -> Tensor | None:
        """The tensor that this copies element for element, if it does nothing else."""
        match self.term:
            case Load(Tensor() as source, indices) if not self.combiner:
                whole = source.shape == tuple(axis.extent for axis in self.axes)
                return source if whole and indices == tuple(map(index, self.axes)) else None
        return None

    @property
    def rounds_by_order(self) -> bool:
        return self.combiner in ("add", "mul") and self.term.dtype in dtypes.FLOATS

    def map(self, change: Callable[[Expr], Expr]) -> Formula:
        term, written = (
            expr.in_type_of(self.term, change(self.term)),
            self.as_written and change(self.as_written),
        )
        return replace(self, term=term, where=change(self.where), as_written=written)

    def at(self, values: Mapping[Var, IndexLike]) -> Formula:
        return self.map(lambda part: expr.substitute(part, values))

    def term_by_term(self) -> Formula:
        """A reduction as one expression, with its terms in order."""
        assert self.combiner
        total = nothing = expr.identity(self.combiner, self.term.dtype)
        for values in itertools.product(*(range(greatest(axis.extent)) for axis in self.reduce_axes)):
            one = self.at(dict(zip(self.reduce_axes, values, strict=True)))
            counts = all_of([*map(expr.less, values, (axis.extent for axis in self.reduce_axes)), one.where])
            total = op(self.combiner, total, op("where", counts, one.as_written or one.term, nothing))
        return Formula(self.axes, total)

    def as_tensor(
        self, name: str, dtype: str | None = None, line: int | None = None, shape: Sequence[int] | None = None
    ) -> Compute:
        """Only a scatter needs a `shape`."""
        body = self.term
        if self.combiner:
            body = Reduce(self.kind, self.term, self.reduce_axes, self.where)
        dtype = dtype or body.dtype
        shape = [axis.extent for axis in self.axes] if shape is None else shape
        return Compute(name, tuple(shape), dtype, self.axes, cast(body, dtype), line=line)


class NewStage(Protocol):
    """Gives a formula a stage before the one that is being rewritten. `role` ends its name."""

    def __call__(self, role: str, formula: Formula, shape: Sequence[int] | None = None) -> Compute: ...


def element_of(tensor: Tensor, *subscripts: IndexLike) -> Load:
    """By default, at a stage's own axes."""
    own = tensor.axis if isinstance(tensor, Compute) else ()
    return Load(tensor, tuple(map(index, subscripts or own)))
