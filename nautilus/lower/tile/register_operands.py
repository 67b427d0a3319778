"""An operand that is computed in registers, by the very lanes that hand it to the tensor cores.

    for k_tile:
        W_shared[j, k] = W[j, k]                                  packed, as it is stored
        weight[j, k] = (W_shared[j, k // 2] >> 4 * (k % 2) & 15) * scale[j]
        C_local[i, j] += X_shared[i, k] * weight[j, k]

It becomes the instruction's first operand, which is the one that wgmma can take from registers. mma takes
both from there, so their terms may come in any order that they share. A lane then gets a run of neighbours,
which it reads in one access.
"""

from __future__ import annotations

from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Quotient, Var
from nautilus.schedule.placed import Placed, Placement
from nautilus.target.matrix_units import MMA, MatrixForm

_LONGEST_RUN = 16  # terms; longer ones of a 16-bit operand would meet in the banks of shared memory


def tensorized_reader(launch: Placement, placed: Placed) -> Placed | None:
    """The sum whose instruction says which thread computes what of this stage, if nothing else does."""
    stage = placed.stage
    is_free = stage.scope == "local" and stage.loops_are_untouched and not (placed.layout or placed.is_stored)
    if not is_free or placed.formula.combiner or placed.formula.carried:
        return None
    held = {other.stage.tensor for other in launch.stages if other.stage.scope == "local"}
    readers = [x for x in launch.stages if any(load.source is stage.tensor for load in x.formula.loads)]
    are_tensorized = all(x.stage.cooperation and x.stage.cooperation.warps for x in readers)
    reads_registers = any(load.source in held for load in placed.formula.loads)
    return readers[0] if readers and are_tensorized and not reads_registers else None


def computed_operand(launch: Placement, read: Load) -> Placed | None:
    """The stage behind an operand, if it is one that follows its reader."""
    placed = _stage_of(launch, read)
    return placed if placed and tensorized_reader(launch, placed) else None


def widest_vector(placed: Placed) -> int:
    """The most of a stage's elements that 16 bytes of its largest read can serve."""
    return 16 // dtypes.size_of(read.dtype) * _packing(read) if (read := _largest_read(placed)) else 1


def interleaving(launch: Placement, form: MatrixForm, reads: tuple[Load, Load], k: Var, share: int) -> int:
    """For how many instructions a lane takes neighbouring terms, of the `share` that its warp has."""
    computed = [computed_operand(launch, read) for read in reads]
    if form.unit is not MMA or not any(x and not isinstance(x.formula.term, Load) for x in computed):
        return 1
    for read, placed in zip(reads, computed, strict=True):
        if not (_runs_along(placed, read, k) if placed else _is_stored_along(launch, read, k)):
            return 1
    steps = max(_LONGEST_RUN * 4 // form.depth, 1)
    while share % (steps * form.depth):
        steps //= 2
    return steps


def _stage_of(launch: Placement, read: Load) -> Placed | None:
    return next((placed for placed in launch.stages if placed.stage.tensor is read.source), None)


def _largest_read(placed: Placed) -> Load | None:
    """The one that takes the most values within the stage's tile."""

    def values(read: Load) -> int:
        digits = (
            atom for at in read.indices for atom, _ in at.terms if not atom.vars.isdisjoint(placed.axes)
        )
        return sum((atom.hi - atom.lo).bit_length() for atom in digits)

    return max(expr.loads(placed.formula.term), key=values, default=None)


def _packing(read: Load) -> int:
    """How many elements one stored value holds."""
    atoms = (atom for at in read.indices for atom, _ in at.terms)
    return min((atom.divisor for atom in atoms if isinstance(atom, Quotient)), default=1)


def _runs_along(placed: Placed, read: Load, k: Var) -> bool:
    """Whether neighbouring terms of a computed operand come from neighbouring bytes."""
    assert placed.region
    pairs = zip(placed.region.axes, placed.region.positions[read.indices], strict=True)
    own, stored = next((axis for axis, at in pairs if k in at.vars), None), _largest_read(placed)
    return bool(stored and stored.indices and (own in stored.indices[-1].vars or _packing(stored) > 2))


def _is_stored_along(launch: Placement, read: Load, k: Var) -> bool:
    """Whether it is a shared tile whose rows run along the sum."""
    placed = _stage_of(launch, read)
    if not (placed and placed.stage.scope == "shared"):
        return False
    return k in read.indices[(placed.stage.storage_order or (-1,))[-1]].vars
