"""Which conditions a statement needs, where tiles hang over the edge of a tensor.

An elementwise tile holds zeros beyond its tensor, wherever a reader could tell. So work on the chip needs no
mask for elements that will never be stored, and a sum needs none for the terms that those zeros wipe out.
Everything else is masked.
"""

from nautilus.ir import expr
from nautilus.ir.expr import Load, Op, all_of, op
from nautilus.ir.index import Computed, Index, Var, index, unfuse
from nautilus.ir.node import Expr
from nautilus.schedule.factors import without_rescaling
from nautilus.schedule.loops import below
from nautilus.schedule.pieces import selection
from nautilus.schedule.placed import Placed, Placement

_KEEP_ZEROS = ("cast", "neg", "abs", "add", "sub", "mul", "fma", "max", "min")


def stored_value(launch: Placement, placed: Placed) -> Expr:
    """An elementwise stage's term, which in a tile is zero beyond the tensor."""
    term = expr.cast(placed.formula.term, placed.stage.tensor.dtype)
    source = _tile_stage(launch, term)
    copies_zeros = (
        source and source.stage.tensor is placed.stage.formula.copied and not source.formula.combiner
    )
    if placed.is_stored or copies_zeros:
        return term
    edges = placed.in_tensor
    may_retry = any(other.stage.formula.as_written for other in launch.stages)  # a stray NaN would start one
    if edges and placed.stage.formula.is_pure and _reads_only_tiles(launch, term) and not may_retry:
        values = [placed.values[axis] for axis in _zeroed_axes(launch, placed)]
        zeroed = set(placed.axes).intersection(var for value in values for var in value.vars)
        edges = [x for x in edges if zeroed & x.vars or x.vars.isdisjoint(placed.axes)]
        edges = [x for x in edges if not _is_zero_past(launch, term, x)]
    return op("where", all_of(edges), term, expr.const(0, term.dtype))


def _zeroed_axes(launch: Placement, placed: Placed) -> set[Var]:
    """Those past whose end a reader may count on zeros. Along any other, what lies there is never stored."""
    found, axes = set[Var](), placed.stage.formula.axes
    for reader in launch.stages:
        formula = reader.stage.written_out
        if reads := [load for load in formula.loads if load.source is placed.stage.tensor]:
            kept = set(formula.axes if formula.is_pure else ())
            if not (reader.is_stored or formula.combiner):
                kept -= _zeroed_axes(launch, reader)
            pairs = (pair for read in reads for pair in zip(axes, read.indices, strict=True))
            whole = {index(own): own.extent for own in kept}
            found.update(axis for axis, at in pairs if at not in whole or whole[at] != axis.extent)
    return found


def store_mask(placed: Placed) -> Expr:
    return all_of(placed.in_tile + (placed.in_tensor if placed.is_stored else []))


def term_mask(launch: Placement, placed: Placed, term: Expr) -> Expr:
    """Where a reduction takes its term, of which the statement computes this part."""
    formula = placed.formula
    conditions = expr.conjuncts(formula.where)
    if not _reads_only_tiles(launch, term, formula.where):
        return all_of([*placed.in_tile, *placed.in_tensor, *conditions])
    if formula.combiner == "add" and not expr.loads(formula.where):
        term, _ = without_rescaling(term)
        conditions = tuple(bound for bound in conditions if not _is_zero_past(launch, term, bound))
    return all_of([*placed.in_tile, *conditions])


def without_edge_guards(launch: Placement, term: Expr) -> Expr:
    """A read of a tile needs no condition that gives 0 only where the tile holds 0 anyway."""

    def unguarded(node: Expr) -> Expr | None:
        found = selection(node) if isinstance(node, Op) and node.name == "where" else None
        if not (found and (source := _tile_stage(launch, found[1])) and not source.formula.combiner):
            return None
        conditions, read = found
        pairs = zip(map(unfuse, read.indices), source.stage.shape, strict=True)
        edges = [slack for at, extent in pairs for slack in (at, extent - 1 - at)]
        needed = (x for x in conditions if not any(expr.holds_within(x, edge) for edge in edges))
        return op("where", all_of(needed), expr.cast(read, node.dtype), expr.const(0, node.dtype))

    return expr.rewrite(term, unguarded)


def _tile_stage(launch: Placement, node: Expr) -> Placed | None:
    source = node.source if isinstance(node, Load) else None
    return next((placed for placed in launch.stages if placed.stage.tensor is source), None)


def _reads_only_tiles(launch: Placement, *parts: Expr) -> bool:
    """Whether it is safe to evaluate past the tensor's edge, because no read can leave its tile."""
    for node in expr.walk(*parts):
        if isinstance(node, Load) and not _tile_stage(launch, node):
            return False
        if isinstance(node, Index) and any(isinstance(atom, Computed) for atom in node.atoms()):
            return False
    return True


def _is_zero_past(launch: Placement, term: Expr, bound: Expr) -> bool:
    """A product needs both factors to be zero, since 0 · inf is not."""
    zeros: set[Expr] = set()
    for node in expr.walk(term):
        match node:
            case Load(_, indices) if (source := _tile_stage(launch, node)) and not source.formula.combiner:
                if any(
                    below(*pair) is bound
                    for pair in zip(indices, source.stage.tensor.data_shape, strict=True)
                ):
                    zeros.add(node)
            case Op(name, operands) if name in _KEEP_ZEROS and zeros.issuperset(operands):
                zeros.add(node)
            case Op() if without_rescaling(node)[0] in zeros:
                zeros.add(node)
    return term in zeros
