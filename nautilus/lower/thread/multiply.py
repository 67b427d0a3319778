"""Emits a `Multiply` as mma or wgmma instructions."""

from __future__ import annotations

import math
from collections.abc import Mapping

from nautilus.errors import ScheduleError
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import TRUE, Load
from nautilus.ir.index import IndexLike, Var, flatten
from nautilus.ir.instructions import (
    MatrixLayout,
    Mma,
    Wgmma,
    WgmmaCommit,
    WgmmaFence,
    WgmmaWait,
)
from nautilus.ir.layout import Storage, ThreadVar
from nautilus.ir.thread import Block, Buffer
from nautilus.ir.tile import Multiply, Tile, is_shared
from nautilus.lower.thread.memory import Buffers
from nautilus.lower.thread.statements import unrolled
from nautilus.target.matrix_units import COLUMN_STEP, MATRIX_UNITS, WGMMA, MatrixForm


def emit_multiply(step: Multiply, memory: Buffers, thread: ThreadVar, waits: bool) -> Block:
    """wgmma runs in the background; unless it `waits`, the caller must."""
    (m, n, k), (row, column, start) = step.layout.places, step.corner
    terms, row_step, column_step, half, element = step.layout.loops
    form = MATRIX_UNITS[step.instruction or ""].form(step.a.dtype, step.b.dtype)
    k_steps = k_step, _ = form.steps(k.name, terms.extent, step.interleaved)
    digits = k_half, _, pair = form.b.digits()  # both operands are cut alike along the sum
    own_column, along = form.b.place(thread, digits)[0], start + form.along(thread, k_steps, digits)
    first_term = start + k_step * form.depth

    def locate(access: Load, places: Mapping[Var, IndexLike], *fragment: Var) -> Load:
        """The address of the first element, given that the others must follow it in this order."""
        placed = expr.substitute(access, places)
        assert isinstance(placed, Load)
        found = memory.locate(placed)
        start = found.indices[0] - flatten(fragment, (digit.extent for digit in fragment))
        if not start.vars.isdisjoint(fragment):
            raise _unmet(step, f"the registers of {access.source.name} are not in the order that it takes")
        return Load(found.source, (start,))

    def in_registers(a: Load) -> Load:
        return locate(a, {m: step.layout.places[m], k: along}, k_half, half, pair)

    pairs = (*step.smaller, (step.a, step.b))
    block: Block = ()
    if step.instruction != WGMMA.name:
        accumulator = locate(step.target, step.layout.places, half, element)
        for a, b in pairs:
            b = locate(b, {n: column + column_step * COLUMN_STEP + own_column, k: along}, k_half, pair)
            product = Mma(accumulator, in_registers(a), b, origin=step.origin)
            block += unrolled((*k_steps, row_step, column_step), (product,), step.origin)
        return block

    accumulator = locate(step.target, step.layout.places, column_step, half, element)
    columns = column_step.extent * COLUMN_STEP
    a_layout = _descriptor(step, form, step.a, k, WGMMA.rows) if is_shared(step.a) else None
    b_layout = _descriptor(step, form, step.b, k, columns)
    for a, b in pairs:
        a = locate(a, {m: row + row_step * WGMMA.rows, k: first_term}) if a_layout else in_registers(a)
        keeps = TRUE if step.combiner or block else expr.less(0, k_step)
        group: Block = ()
        for done in range(0, columns, WGMMA.most_columns):  # a thread holds two values for each four columns
            sums = Load(accumulator.source, (accumulator.indices[0] + done // 2,))
            part = locate(b, {n: column + done, k: first_term})
            count = min(columns - done, WGMMA.most_columns)
            group += (Wgmma(sums, a, part, count, a_layout, b_layout, keeps, origin=step.origin),)
        block += unrolled((k_step, row_step), group, step.origin)
    held = tuple(
        x.source for x in (accumulator, a) if isinstance(x.source, Buffer) and x.source.scope == "local"
    )
    return (
        WgmmaFence(held, origin=step.origin),
        *block,
        WgmmaCommit(origin=step.origin),
        *([WgmmaWait(0, held, origin=step.origin)] if waits else []),
    )


def _descriptor(step: Multiply, form: MatrixForm, operand: Load, k: Var, extent: int) -> MatrixLayout:
    tile = operand.source
    assert isinstance(tile, Tile)
    storage, size = tile.arrangement, dtypes.size_of(tile.dtype)
    order = storage.order if isinstance(storage, Storage) else ()
    is_matrix = len(order) >= 2 and not any(operand.indices[axis].terms for axis in order[:-2])  # or a stack
    if not (isinstance(storage, Storage) and storage.swizzle and is_matrix):
        raise _unmet(
            step, f"{tile.name} must be a swizzled matrix in shared memory", f's["{tile.name}"].swizzle()'
        )
    *stack, rows, _ = storage.shape(tile.shape)
    transposed = k not in operand.indices[storage.order[-1]].vars
    if transposed and not form.reads_across:
        raise _unmet(step, f"the rows of a {tile.dtype} {tile.name} must run along the sum", "Transpose it.")
    if transposed and extent * size % storage.swizzle:
        raise _unmet(
            step, f"{extent} elements of {tile.name} are not whole panels", "Use a narrower swizzle."
        )
    subscripts = (operand.indices[axis] for axis in order[-2:])
    starts = (at.part(lambda atom: atom not in step.layout.places) + at.offset for at in subscripts)
    wholes = 8, storage.swizzle // size if transposed else form.depth
    if rows % 8 or any(start.alignment % whole for start, whole in zip(starts, wholes, strict=True)):
        raise _unmet(step, f"{tile.name} must be read in whole groups of 8 rows")
    panel_bytes = math.prod(stack) * rows * storage.swizzle
    return MatrixLayout(storage.swizzle, panel_bytes if transposed else 16, 8 * storage.swizzle, transposed)


def _unmet(step: Multiply, cause: str, remedy: str = "") -> ScheduleError:
    return ScheduleError.at(
        step.origin.steps, f"{step.origin.stage} cannot use {step.instruction}: {cause}.", remedy
    )
