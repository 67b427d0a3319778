"""Goes through a program from its outputs back, and gives each tensor on the way its adjoint, `d_X`."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nautilus import frontends
from nautilus.errors import ArgumentError
from nautilus.frontends.core.names import did_you_mean
from nautilus.frontends.core.recurrences import carrying
from nautilus.frontends.values import Detached
from nautilus.gradients.arithmetic import any_of, only_if, plus
from nautilus.gradients.flows import Adjoint, Backward
from nautilus.gradients.forward import forward
from nautilus.gradients.shifts import idle_maxima
from nautilus.gradients.stages import Stages
from nautilus.gradients.transposing import Flow, Share, Transposer
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import FALSE, TRUE, Load, cast, const
from nautilus.ir.index import Var, index
from nautilus.ir.names import Namer, identifier
from nautilus.ir.node import Expr
from nautilus.ir.tensor import Compute, Input, Program, Scatter, Tensor, in_order
from nautilus.schedule.formula import element_of

_MOST_SHARES = 32  # in one formula
_LARGEST_SUPPORT = 40  # operations; along a chain of selections it would grow without end


def grad(
    program: Program | Sequence[Tensor],
    wrt: Iterable[str | Tensor] | str | None = None,
    *,
    of_updates: bool = False,
) -> Program:
    """The program that takes the inputs, then `d_Y` for each float output, and gives `d_X` for each of `wrt`.

    `program` may also be a list of arguments, as `nt.build` takes it. By default `wrt` is every float input.
    With `of_updates`, the new values of the `inout` tensors count as further outputs.
    """
    program = _as_program(program)
    names = {tensor: program.names[tensor] for tensor in program.inputs}
    names |= {stage.old: program.names[stage] for stage in program.results if stage.old}
    chosen = _chosen(names, wrt)
    results = [*program.outputs, *(stage for stage in program.results if stage.old and of_updates)]
    if not (outputs := [output for output in results if output.dtype in dtypes.FLOATS]):
        remedy = "An update in place is no output, except with of_updates=True." * bool(
            program.results[0].old
        )
        raise ArgumentError("The program has no float output, so it has no gradient.", remedy)

    stages = Stages([*names.values(), *(size.name for size in program.dynamic)])
    seeds = [
        Input(stages.name(f"d_{program.names[x]}{'_new' * bool(x.old)}"), x.shape, _adjoint_type(x))
        for x in outputs
    ]
    titles = [stages.name(f"d_{names[tensor]}") for tensor in chosen]
    twins = forward(program, stages)
    sweep = _Sweep({twins[output]: seed for output, seed in zip(outputs, seeds, strict=True)}, chosen, stages)
    gradients = [replace(sweep.gradient(x), name=title) for x, title in zip(chosen, titles, strict=True)]

    subject = f"{_listed(program.names[x] for x in outputs)} by {_listed(names[x] for x in chosen)}"
    text = frontends.to_notation(Program((*program.inputs, *seeds, *gradients)), brief=True)
    return frontends.parse(f"# The gradient of {subject}.\n{text}")


def _as_program(given: object) -> Program:
    if isinstance(given, Sequence) and given and all(isinstance(tensor, Tensor) for tensor in given):
        given = Program(tuple(given))
        if missing := [x for x in given.tensors if isinstance(x, Input) and x not in given.inputs]:
            raise ArgumentError(f"The input {missing[0].name} is not among the arguments.")
    if not isinstance(given, Program) or not given.results:
        raise ArgumentError(
            f"grad takes a program, or a list of its inputs and outputs, not this {type(given).__name__}.",
            "nt.parse makes a program from text.",
        )
    return given


def _chosen(names: dict[Tensor, str], wrt: Iterable[str | Tensor] | str | None) -> list[Tensor]:
    floats = {name: tensor for tensor, name in names.items() if tensor.dtype in dtypes.FLOATS}
    if not floats:
        raise ArgumentError("The program has no float input, so it has no gradient.")
    if wrt is None:
        return list(floats.values())
    listed = wrt if isinstance(wrt, Iterable) and not isinstance(wrt, str | Tensor) else [wrt]
    wanted = [names.get(each, each.name) if isinstance(each, Tensor) else str(each) for each in listed]
    choices = f"The float inputs are {_listed(floats)}."
    if not wanted:
        raise ArgumentError("wrt names no input.", choices)
    for name in wanted:
        if name not in floats:
            cause = "is not a float" if name in names.values() else "is no input"
            raise ArgumentError(
                f"{name} {cause}, so it gets no gradient.", did_you_mean(name, floats, choices)
            )
    if len(set(wanted)) < len(wanted):
        raise ArgumentError(f"wrt names {max(wanted, key=wanted.count)} twice.")
    return [floats[name] for name in wanted]


def _listed(names: Iterable[str]) -> str:
    first = list(itertools.islice(names, 9))
    return ", ".join(first[:8]) + " and others" * (len(first) > 8)


def _custom(stage: Compute) -> str:
    return stage.custom if isinstance(stage, Detached) and stage.dtype in dtypes.FLOATS else ""


def _adjoint_type(tensor: Tensor) -> str:
    return "float32" if tensor.dtype in dtypes.FLOAT8 else tensor.dtype


class _Sweep:
    def __init__(self, seeds: dict[Compute, Input], chosen: Sequence[Tensor], stages: Stages) -> None:
        self.seeds, self.stages, self.transposer = seeds, stages, Transposer(stages)
        self.flows: dict[object, list[Flow]] = defaultdict(list)
        tensors = in_order(seeds)
        self.hidden = [tensor.name for tensor in tensors if not tensor.shape]  # an index cannot be named so
        computed = [tensor for tensor in tensors if isinstance(tensor, Compute)]
        idle, self.active = idle_maxima(computed, seeds), set(chosen)
        for stage in computed:
            passes_on = stage.dtype in dtypes.FLOATS and stage not in idle and not isinstance(stage, Detached)
            # A custom gradient may reach an input that the formula does not even read.
            if _custom(stage) or (passes_on and not self.active.isdisjoint(stage.operands)):
                self.active.add(stage)
        for stage in reversed(computed):
            if stage in self.active and (stage in seeds or self.flows[stage]):
                if custom := _custom(stage):
                    raise ArgumentError(
                        f"The gradient of {stage.name} is set by {custom}, and is not in the program.",
                        "In the text, take custom_gradient(...) away for the formula's own derivative, "
                        "or write the gradient with detach. torch.compile runs PyTorch's own.",
                    )
                for flow in Backward(stage, self.adjoint(stage), self.active, stages).flows():
                    self.flows[flow.read.source].append(flow)

    def gradient(self, tensor: Tensor) -> Compute:
        axes = self.axes_for(tensor)
        total = self.total(tensor, axes, self.shares(tensor, axes))
        if isinstance(whole := _whole_tensor(total, axes), Scatter):
            return replace(whole, dtype=_adjoint_type(tensor))
        return self.stages.compute("d", axes, cast(total, _adjoint_type(tensor)))

    def adjoint(self, stage: Compute) -> Adjoint:
        axes = self.axes_for(stage)
        shares = self.shares(stage, axes)
        if stage in self.seeds:
            shares.insert(0, Share(TRUE, element_of(self.seeds[stage], *axes), False))
        support = any_of(share.guard for share in shares)
        is_dense = any(share.guard is TRUE and not share.has_gaps for share in shares)
        has_gaps = not is_dense and any(share.has_gaps for share in shares)
        if stage.carried:
            return Adjoint(self.recurrence(stage, axes, shares), has_gaps=not is_dense)
        if expr.measure(support)[1] > _LARGEST_SUPPORT:
            support, has_gaps = TRUE, True
        total = cast(self.total(stage, axes, shares), _adjoint_type(stage))
        tensor = _whole_tensor(total, axes) or self.stages.compute(f"d_{stage.name}", axes, total)
        return Adjoint(tensor, expr.substitute(support, dict(zip(axes, stage.axis, strict=True))), has_gaps)

    def recurrence(self, stage: Compute, axes: Sequence[Var], shares: list[Share]) -> Compute:
        """The adjoint of a recurrence is one that runs the other way."""
        own = Input(f"d_{stage.name}", stage.shape, dtypes.arithmetic_type(stage.dtype))
        flows = Backward(stage, Adjoint(own), {stage}, self.stages).flows()
        later = [self.transposer.share(flow, axes) for flow in flows]
        total = cast(self.total(stage, axes, [*shares, *later]), own.dtype)
        return self.stages.compute(own.name, axes, carrying(total, own, axes))

    def shares(self, tensor: Tensor, axes: Sequence[Var]) -> list[Share]:
        flows = (piece for flow in reversed(self.flows.pop(tensor, [])) for piece in flow.pieces())
        return [self.transposer.share(flow, axes) for flow in flows]

    def total(self, tensor: Tensor, axes: Sequence[Var], shares: Sequence[Share]) -> Expr:
        values = [only_if(share.guard, share.value) for share in shares if share.guard is not FALSE]
        if len(values) < 2:
            return values[0] if values else const(0, "float32")
        dtype = "float64" if any(value.dtype == "float64" for value in values) else "float32"
        total = cast(values[0], dtype)
        for count, value in enumerate(values[1:], 1):
            if count % _MOST_SHARES == 0 and not (isinstance(tensor, Compute) and tensor.carried):
                total = self.stages.element(f"d_{tensor.name}_part", axes, total)
            total = plus(total, cast(value, dtype))
        return total

    def axes_for(self, tensor: Tensor) -> list[Var]:
        """Named as in the tensor's own formula, or else as in a read of it."""
        reads = [flow.read.indices for flow in self.flows[tensor]]
        name, axes = Namer(self.hidden), []
        for dimension, extent in enumerate(tensor.shape):
            own = [tensor.axis[dimension]] if isinstance(tensor, Compute) else []
            used = (
                sorted(at[dimension].vars, key=lambda x: -x.most)
                for at in reads
                if not at[dimension].children
            )
            wish = next((axis.name for axis in itertools.chain(own, *used)), "ijklmnpqrstuvwxy"[dimension])
            axes.append(Var(name(identifier(wish)), extent))
        return axes


def _whole_tensor(value: Expr, axes: Sequence[Var]) -> Tensor | None:
    """The tensor that `value` only copies."""
    match value:
        case Load(Tensor() as source, at) if at == tuple(map(index, axes)):
            return source if source.shape == tuple(axis.extent for axis in axes) else None
    return None
