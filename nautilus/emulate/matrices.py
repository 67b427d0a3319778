"""The instructions of a whole warp: ldmatrix, stmatrix and mma, and the tensor cores' arithmetic.

A fragment table has an entry for each register element and lane: its place in the matrix, counted row by row.
The tables restate the figures of the PTX manual, and on purpose share nothing with the compiler's layouts.
"""

from functools import cache

import numpy as np

from nautilus.emulate.batch import Mask
from nautilus.emulate.expressions import Frame, Step, Translator
from nautilus.ir import dtypes
from nautilus.ir.instructions import LoadMatrices, Mma, StoreMatrices
from nautilus.reference.semantics import Value

WARP = 32
DEPTH_BYTES = 32  # of one multiplication, along k
_ROW_BYTES = 16
_TF32_BITS = np.uint32(0xFFFFE000)
_FLOAT8_EXPONENTS, _FLOAT16_EXPONENT = {"float8_e4m3fn": -6, "float8_e5m2": -14}, -14  # the lowest
_FLOAT8_FRACTION, _FLOAT16_FRACTION = 13, 25  # bits after the point, while products are added


def _coordinates(elements: int, lanes: int) -> tuple[Value, Value, Value, Value]:
    """The element's number; and the lane's warp, its group of four, and its place in that."""
    element, lane = np.ogrid[:elements, :lanes]
    return element, lane // WARP, lane % WARP // 4, lane % 4


@cache
def a_fragment(size: int, lanes: int = WARP) -> Value:
    """In a matrix of m × k elements of `size` bytes."""
    packed = 4 // size
    element, warp, group, member = _coordinates(4 * packed, lanes)
    register = element // packed
    row = 16 * warp + group + 8 * (register % 2)
    return row * 8 * packed + (member + 4 * (register // 2)) * packed + element % packed


@cache
def b_fragment(size: int) -> Value:
    """In a matrix of 8 × k, which is B transposed."""
    packed = 4 // size
    element, _, group, member = _coordinates(2 * packed, WARP)
    return group * 8 * packed + (member + 4 * (element // packed)) * packed + element % packed


@cache
def accumulator_fragment(columns: int, lanes: int = WARP) -> Value:
    element, warp, group, member = _coordinates(columns // 2, lanes)
    row = 16 * warp + group + 8 * (element // 2 % 2)
    return row * columns + 8 * (element // 4) + 2 * member + element % 2


def assemble(registers: Value, fragment: Value, columns: int) -> Value:
    """From (element, team, lane) to (team, row, column), where a team is a warp or a warpgroup."""
    matrices = np.empty((registers.shape[1], fragment.size), registers.dtype)
    matrices[:, fragment] = registers.swapaxes(0, 1)
    return matrices.reshape(len(matrices), -1, columns)


def distribute(matrices: Value, fragment: Value) -> Value:
    """The reverse of `assemble`."""
    return matrices.reshape(len(matrices), -1).take(fragment, axis=1).swapaxes(0, 1)


def multiply_add(a: Value, b_transposed: Value, accumulator: Value, by_warpgroup: bool) -> Value:
    """The products and their sum are exact. The result wraps, or if it is a float is cut toward zero.

    FP8 is added as an H100 was measured to: wgmma keeps few bits, and mma goes by way of float16.
    """
    if a.dtype.name in _FLOAT8_EXPONENTS:
        if by_warpgroup:
            lowest = _FLOAT8_EXPONENTS[a.dtype.name], _FLOAT8_EXPONENTS[b_transposed.dtype.name]
            return _cut(
                _aligned_sum(a, b_transposed, accumulator, lowest, _FLOAT8_FRACTION), _FLOAT8_FRACTION
            )
        total = np.zeros_like(accumulator)
        for pairs in (np.arange(DEPTH_BYTES) % 4 // 2 == half for half in range(2)):
            sides = a[..., pairs], b_transposed[..., pairs]
            total = _cut(_aligned_sum(*sides, total, (_FLOAT16_EXPONENT,) * 2, _FLOAT16_FRACTION))
        return total + accumulator
    products = _factor(a) @ _factor(b_transposed).swapaxes(-1, -2)
    if accumulator.dtype == np.int32:
        return products.astype(np.int32) + accumulator
    return _cut(products + accumulator)


def _aligned_sum(
    a: Value, b_transposed: Value, start: Value, lowest: tuple[int, int], fraction: int
) -> Value:
    """Each term is cut to so many bits after the point of the largest. A product is not normalised first."""
    a, b = a.astype(np.float32)[..., None, :], b_transposed.astype(np.float32)[..., None, :, :]
    exponents = (_exponent(a, lowest[0]) + _exponent(b, lowest[1])).max(axis=-1)
    unit = np.ldexp(1.0, np.maximum(exponents, _exponent(start, -126)).clip(-100) - fraction)
    terms = np.trunc(a * b * (1 / unit).astype(np.float32)[..., None])
    return (terms.sum(axis=-1, dtype=np.float64) + np.trunc(start / unit)) * unit


def _exponent(values: Value, lowest: int) -> Value:
    """A subnormal number has the `lowest`, and 0 has none that counts."""
    return np.where(values == 0, -1000, np.maximum(np.frexp(values)[1] - 1, lowest)).astype(np.int16)


def _cut(total: Value, fraction: int = 23) -> Value:
    """A float64 as a float32 with so many bits after its point, toward zero."""
    kept = ~np.uint64(2 ** (52 - fraction) - 1)
    return (total.view(np.uint64) & kept).view(np.float64).astype(np.float32)


def _factor(matrix: Value) -> Value:
    if matrix.dtype == np.float32:
        matrix = (matrix.view(np.uint32) & _TF32_BITS).view(np.float32)
    return matrix.astype(np.float64)


def warp_multiply(statement: Mma, translator: Translator) -> Step:
    size, origin = dtypes.size_of(statement.a.dtype), statement.origin
    accumulator, sums = translator.address(statement.accumulator), accumulator_fragment(8)
    operands = (
        (translator.address(statement.a), a_fragment(size), DEPTH_BYTES // size),
        (translator.address(statement.b), b_fragment(size), DEPTH_BYTES // size),
        (accumulator, sums, 8),
    )

    def step(frame: Frame, mask: Mask) -> None:
        batch, matrices = frame.batch, []
        batch.teams(WARP, mask, "an mma", origin)
        for address, fragment, columns in operands:
            memory, offset = address(frame, mask)
            registers = batch.stack(memory.read_run(offset, len(fragment), mask, origin))
            matrices.append(assemble(registers.reshape(len(fragment), -1, WARP), fragment, columns))
        (memory, offset), (a, b, before) = accumulator(frame, mask), matrices
        results = distribute(multiply_add(a, b, before, by_warpgroup=False), sums).reshape(-1, *batch.shape)
        memory.write_run(offset, results, mask, origin)

    return step


def move_matrices(statement: LoadMatrices | StoreMatrices, translator: Translator) -> Step:
    loading, origin = isinstance(statement, LoadMatrices), statement.origin
    name, verb = ("an ldmatrix", "reads") if loading else ("an stmatrix", "writes")
    registers, row = translator.address(statement.registers), translator.address(statement.row)
    size = dtypes.size_of(statement.row.dtype)
    packed = 4 // size
    element, _, group, member = _coordinates(statement.count * packed, WARP)
    across = member * packed + element % packed
    rows, columns = np.broadcast_arrays(*((across, group) if statement.transposed else (group, across)))
    givers = 8 * (element // packed) + rows  # the lane that gives the address of each element's row

    def step(frame: Frame, mask: Mask) -> None:
        batch, shared = frame.batch, frame.shared(statement.row)
        batch.teams(WARP, mask, name, origin)
        giving = np.arange(batch.shape[1])[None] % WARP < 8 * statement.count
        giving = giving if mask is None else giving & mask
        starts = row(frame, giving)[1]
        shared.check_alignment(verb, starts, _ROW_BYTES // size, giving, origin)
        starts = batch.spread(shared.run_in_bounds(verb, starts, _ROW_BYTES // size, giving, origin))
        offsets = starts.reshape(-1, WARP).take(givers, axis=1) + columns
        offsets = offsets.swapaxes(0, 1).reshape(-1, *batch.shape)
        local, slot = registers(frame, mask)
        if loading:
            local.write_run(slot, shared.gather(offsets, mask, origin), mask, origin)
        else:
            shared.scatter(
                offsets, batch.stack(local.read_run(slot, len(givers), mask, origin)), mask, origin
            )

    return step
