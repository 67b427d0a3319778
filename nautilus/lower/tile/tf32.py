"""Where float32 operands are rounded to TF32. Tensor cores cut the lower bits off, which would bias a sum.

The earliest place is the cheapest: a pre-pass rounds each element once, and plain copies do the rest.
Otherwise wgmma's tiles are rounded as they are filled, and mma's fragments as they are loaded.
"""

from __future__ import annotations

from nautilus.schedule.pieces import selection
from nautilus.schedule.placed import Placed
from nautilus.schedule.record import StageRecord
from nautilus.target.matrix_units import MMA


def rounds_as_it_fills(placed: Placed) -> bool:
    stage = placed.stage
    if stage.tensor.dtype != "float32" or placed.is_stored:
        return _is_pre_pass(stage)
    by_mma = any(x.cooperation and x.cooperation.instruction == MMA.name for x in _readers(stage))
    return _is_operand(stage) and not (by_mma and stage.scope != "local") and not arrives_rounded(stage)


def arrives_rounded(tile: StageRecord) -> bool:
    found = selection(tile.written_out.term)
    source = found and tile.schedule.producer(found[1].source)
    return bool(source and _is_pre_pass(source))


def _is_pre_pass(stage: StageRecord) -> bool:
    """Whether it is stored only for tiles of operands to copy. A repeat may serve other readers."""
    if stage.tensor.dtype != "float32" or stage.is_output or stage.host or not _only_copies(stage):
        return False
    if not all(x.host and not x.stored_along and _only_copies(x) and _is_operand(x) for x in _readers(stage)):
        return False
    repeats = (x.repeats for x in stage.schedule.stages if x.repeats)
    passed = ({x.original.tensor, *x.inputs, *x.inputs.values()} for x in repeats)
    return not stage.repeats and not any(stage.tensor in own for own in passed)


def _only_copies(stage: StageRecord) -> bool:
    return not stage.formula.combiner and selection(stage.written_out.term) is not None


def _is_operand(tile: StageRecord) -> bool:
    return all(reader.cooperation and reader.cooperation.tf32 for reader in _readers(tile))


def _readers(stage: StageRecord) -> list[StageRecord]:
    return list(stage.schedule.computed_readers(stage))
