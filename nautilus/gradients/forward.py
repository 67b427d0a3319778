"""Rebuilds a program from the four kinds of stage that have a rule for their gradient.

They are a map, one reduction of a map, a recurrence, and a scatter into zeros. So an update in place becomes
a stage of its own, and a reduction inside a formula gets a name:

    Y[i] = tanh(sum(X[i, k] for k in range(K)))       Y_sum[i] = sum(X[i, k] for k in range(K))
                                                      Y[i] = tanh(Y_sum[i])
"""

from __future__ import annotations

from collections.abc import Sequence

from nautilus.frontends.values import Detached
from nautilus.gradients.stages import Stages, reads_in_range
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import COMBINERS, TRUE, Load, Op, Put, Ranked, Reduce, all_of, cast, op
from nautilus.ir.index import Var
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Compute, Program, Scatter
from nautilus.schedule.formula import Formula, element_of
from nautilus.schedule.prefixes import Prefix


def forward(program: Program, stages: Stages) -> dict[object, Compute]:
    """The twin of each stage."""
    twins: dict[object, Compute] = {}

    def redirected(node: Expr) -> Expr | None:
        return (
            Load(twins[node.source], node.indices)
            if isinstance(node, Load) and node.source in twins
            else None
        )

    for stage in program.stages:
        name = program.names[stage] + "_new" * bool(stage.old)
        rebuilder = _Rebuilder(stages, name)
        if isinstance(stage, Scatter):
            twins[stage] = rebuilder.scatter(stage, expr.rewrite(stage.put, redirected))
        else:
            twin = twins[stage] = rebuilder.stage(name, stage.axis, expr.rewrite(stage.body, redirected))
            if isinstance(stage, Detached):  # for the gradient of the gradient too
                twins[stage] = Detached(
                    twin.name, twin.shape, twin.dtype, twin.axis, twin.body, custom=stage.custom
                )
    return twins


def reduction_of(body: Expr) -> Reduce | None:
    """If the formula is nothing else, but for a rounding that leaves its result fit to be read again."""
    match body:
        case Reduce():
            return body
        case Op("cast", (Reduce() as inner,)) if body.dtype in ("float64", "float32", *dtypes.HALVES):
            return inner
    return None


class _Rebuilder:
    def __init__(self, stages: Stages, name: str) -> None:
        self.stages, self.name = stages, name

    def stage(self, name: str, axes: Sequence[Var], body: Expr) -> Compute:
        if not (own := reduction_of(body)):
            return self.stages.compute(name, axes, self.outlined(body, axes))
        scope = (*axes, *own.axes)
        where = self.outlined(own.where, scope)
        reduction = own.over(own.axes, self.outlined(own.term, scope, where), where)
        return self.stages.compute(name, axes, cast(self.as_scan(reduction, axes), body.dtype))

    def outlined(self, value: Expr, scope: Sequence[Var], guard: Expr = TRUE) -> Expr:
        reads: dict[Expr, Expr] = {}
        for reduction, condition in expr.guarded_reductions(value).items():
            own = reduction
            if not reads_in_range(reduction):
                needed = expr.implied(all_of([guard, condition]), lambda part: not expr.loads(part))
                own = reduction.over(reduction.axes, reduction.term, all_of([needed, reduction.where]))
            axes = [axis for axis in scope if axis in own.vars]
            reads[reduction] = element_of(self.stage(f"{self.name}_{own.kind}", axes, own), *axes)
        return expr.replace_nodes(value, reads)

    def as_scan(self, reduction: Reduce, axes: Sequence[Var]) -> Expr:
        """The gradient of a running product or maximum is linear work only as that of a recurrence."""
        if reduction.kind not in ("prod", "max", "min") or isinstance(reduction, Ranked):
            return reduction
        combiner = COMBINERS[reduction.kind]
        formula = Formula(tuple(axes), reduction.term, combiner, reduction.axes, reduction.where)
        if reduction.dtype not in dtypes.FLOATS or not (prefix := Prefix.of(formula)):
            return reduction

        def new_stage(role: str, formula: Formula, shape: Sequence[int] | None = None) -> Compute:
            return self.stages.compute(f"{self.name}_{role}", formula.axes, formula.term)

        return prefix.as_recurrence(formula, new_stage, wide=False).term

    def scatter(self, stage: Scatter, put: Expr) -> Compute:
        put = self.outlined(put, stage.updates)
        assert isinstance(put, Put)
        if not stage.old and put.dtype == stage.dtype:
            return self.stages.scatter(self.name, stage.shape, stage.updates, put)

        def scattered(role: str, what: Put) -> Load:
            tensor = self.stages.scatter(f"{self.name}_{role}", stage.shape, stage.updates, what)
            return element_of(tensor, *stage.axis)

        value: Expr = scattered("updates", put)
        if stage.old and put.merge == "add":
            value = op("add", cast(element_of(stage.old, *stage.axis), put.dtype), value)
        elif stage.old:
            is_written = scattered("written", Put("last", put.at, TRUE, put.where))
            value = op("where", is_written, value, element_of(stage.old, *stage.axis))
        return self.stages.compute(self.name, stage.axis, cast(value, stage.dtype))
