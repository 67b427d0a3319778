"""One line of the notation that has a tensor on its left side: a formula, an update or a scatter."""

import ast
from collections import ChainMap
from collections.abc import Mapping, Sequence

from nautilus.errors import DefinitionError
from nautilus.frontends.core import limits
from nautilus.frontends.core.build import apply
from nautilus.frontends.core.loads import check_rank, load
from nautilus.frontends.core.operands import Operand, common_type, convert
from nautilus.frontends.core.reductions import ReductionRange, reduction
from nautilus.frontends.notation.extents import Extents
from nautilus.frontends.notation.formula import FormulaReader, excerpt, subscripts_of
from nautilus.frontends.values import Compute, define, define_scatter
from nautilus.ir import dtypes
from nautilus.ir.expr import all_of
from nautilus.ir.index import Var, greatest, index
from nautilus.ir.tensor import Tensor


class StageReader:
    def __init__(
        self,
        name: str,
        declared: Tensor | None,
        is_inout: bool,
        constants: Mapping[str, Operand],
        tensors: Mapping[str, Tensor],
    ) -> None:
        self.name, self.declared, self.constants = name, declared, constants
        self.old = declared if is_inout else None
        self.tensors = ChainMap({name: declared} if declared else {}, tensors)  # type: ignore[arg-type]
        self.read: set[str] = set()  # the names of tensors

    def stage(self, left: ast.Subscript, right: ast.expr, is_sum: bool) -> Compute:
        subscripts, whole = subscripts_of(left), right
        right, custom = _custom_gradient(right)
        right, detached = (right, True) if custom else _inside("detach", right)
        right, any_order = _inside("any_order", right)
        scattered = whole if detached else right  # a scatter takes no `detach`, and says so
        if self.declared:
            check_rank(self.declared, len(subscripts))
        names = [x.id for x in subscripts if isinstance(x, ast.Name) and self._is_index(x.id)]
        if len(set(names)) < len(subscripts) or (self.declared and isinstance(right, ast.GeneratorExp)):
            return self._scatter(left, scattered, is_sum)
        limits.check_shape(self.name, [1] * len(names))
        extents = self._extents([right], names)
        if self.old and any(map(extents.falls_short, names, self.old.shape)):
            return self._scatter(left, scattered, is_sum)
        summed = extents.of_summed(names, is_sum)

        def build(shape: Sequence[int]) -> tuple[list[Var], Operand]:
            formula = FormulaReader(self.constants, self.tensors)
            axes = [formula.bind(*axis) for axis in zip(names, shape, strict=True)]
            return axes, _right_side(formula, right, summed, is_sum)

        shape = self.declared.shape if self.declared else extents.of_left_side(self.name, names, build)
        axes, value = build(shape)
        if self.old and is_sum:
            if detached:
                raise DefinitionError("+= adds to old values, which detach would leave out.", "Write =.")
            value = apply("add", load(self.old, list(map(index, axes))), value)
        own = self.declared if self.name in self.read and not self.old else None
        dtype = self.declared.dtype if self.declared else None
        return define(self.name, axes, value, dtype, left.lineno, any_order, self.old, own, detached, custom)

    def _scatter(self, left: ast.Subscript, right: ast.expr, is_sum: bool) -> Compute:
        subscripts, formula = subscripts_of(left), FormulaReader(self.constants, self.tensors)
        if not (target := self.declared):
            raise DefinitionError(
                f"{excerpt(left)} is a scatter, since its subscripts are not just distinct indices, "
                f"and {self.name} is not declared.",
                f"Declare it: {self.name}: float32[M, N]. For cases, write x if condition else y.",
            )
        clauses, term = (right.generators, right.elt) if isinstance(right, ast.GeneratorExp) else ([], right)
        ranged = [clause.target.id for clause in clauses if isinstance(clause.target, ast.Name)]
        on_left = self._extents(subscripts, ranged).uses
        names = [name for name in on_left if self._is_index(name) and name not in ranged]
        extents = self._extents([*subscripts, right], [*names, *ranged])
        if self.name in self.read and not self.old:
            cause = f"{self.name} is read in its own formula, which is a scatter."
            remedy = "Updates that meet are added, or the last wins; none sees another. "
            raise DefinitionError(cause, remedy + "To read its old values, declare it as inout.")
        alone = {x.id: n for x, n in zip(subscripts, target.shape, strict=True) if isinstance(x, ast.Name)}
        summed = extents.of_summed([*names, *ranged], is_sum)
        updates = [formula.bind(name, extents.of_update(name, alone.get(name))) for name in names]
        loops, condition = formula.enter(clauses)
        if any(loop.is_open for loop in loops):
            raise DefinitionError("A scatter's range needs a fixed limit.", "Write range(min(length[b], N)).")
        places = [formula.read(subscript) for subscript in subscripts]
        for place, extent in zip(places, target.shape, strict=True) if not clauses else ():
            if isinstance(place, int) and not 0 <= place < max(greatest(extent), 1):
                cause = f"The subscript {place} of {self.name} is out of range, so nothing would be written."
                raise DefinitionError(cause, "Subscripts count from 0, and never wrap.")
        return define_scatter(
            target,
            [*updates, *(loop.var for loop in loops)],
            places,
            _right_side(formula, term, summed, is_sum),
            adds=is_sum,
            in_place=bool(self.old),
            condition=apply("and", all_of(loop.condition for loop in loops), condition),
            line=left.lineno,
        )

    def _is_index(self, name: str) -> bool:
        """An index may share its name with a tensor, but a scalar's name stands for its value."""
        is_scalar = self.declared and name in self.tensors and not self.tensors[name].shape
        return name not in self.constants and not is_scalar

    def _extents(self, parts: Sequence[ast.expr], indices: Sequence[str]) -> Extents:
        extents = Extents(parts, FormulaReader(self.constants, self.tensors))
        self.read.update(tensor.name for tensor in extents.tensors)
        bare = (name for name in extents.uses if name not in indices and name in self.tensors)
        self.read.update(name for name in bare if not self.tensors[name].shape)
        return extents


def _right_side(formula: FormulaReader, right: ast.expr, summed: Mapping[str, int], is_sum: bool) -> Operand:
    loops = [ReductionRange(formula.bind(*axis)) for axis in summed.items()]
    value = formula.read(right)
    if loops:
        return reduction("sum", value, loops)
    is_narrow = (dtype := common_type(value)) != dtypes.arithmetic_type(dtype)
    return convert(value, dtypes.arithmetic_type(dtype)) if is_sum and is_narrow else value


def _custom_gradient(right: ast.expr) -> tuple[ast.expr, str]:
    """The formula, and the name if it stands in `custom_gradient(..., "name")`."""
    match right:
        case ast.Call(ast.Name("custom_gradient"), [formula, ast.Constant(str(custom))], []) if custom:
            return formula, custom
    return right, ""


def _inside(word: str, right: ast.expr) -> tuple[ast.expr, bool]:
    """The formula, and whether `word(...)` stands around it."""
    match right:
        case ast.Call(ast.Name(name), [formula], []) if name == word:
            return formula, True
    return right, False
