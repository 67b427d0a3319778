"""Stores an operand of products with aligned rows in the first place, so that none has to copy it."""

from __future__ import annotations

from nautilus.graph.patterns.relations import contractions_before
from nautilus.graph.patterns.structure import Contraction
from nautilus.graph.stages import computed, reads_of
from nautilus.ir import dtypes
from nautilus.ir.index import Var
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.schedule import Schedule, Stage

_ROW_BYTES = 128  # a line of the caches
_LEAST_BYTES, _LEAST_ROW_BYTES = 2**22, 8 * _ROW_BYTES


def pad_stored_operands(schedule: Schedule) -> None:
    for stage in computed(schedule):
        if _is_unaligned_operand(stage):
            multiples = [1] * (len(stage.shape) - 1) + [_ROW_BYTES // dtypes.size_of(stage.tensor.dtype)]
            schedule.pad(stage, multiples, list(schedule.computed_readers(stage)))
            stage.compute_inline()


def unpadded(stage: Stage) -> Stage:
    """The stage whose values this one stores."""
    sources = stage.schedule.uses.sources(stage.formula)
    return sources[0] if stage.tensor.unpadded and sources else stage


def _is_unaligned_operand(stage: Stage) -> bool:
    tensor = stage.tensor
    if stage.is_output or stage.compared or stage.formula.combiner or int(tensor.nbytes) < _LEAST_BYTES:
        return False
    last = stage.formula.axes[-1]
    row_bytes = last.most * dtypes.size_of(tensor.dtype)
    if last.is_dynamic or row_bytes % CHUNK_BYTES == 0 or row_bytes < _LEAST_ROW_BYTES:
        return False
    reads = reads_of(stage)
    are_products = all(Contraction.of(reader) and isinstance(x.indices[-1].atom, Var) for x, reader in reads)
    return bool(reads) and are_products and not contractions_before(stage, stage.schedule.formulas)
