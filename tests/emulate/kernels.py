"""Thread IR written by hand, so that the emulator is tested apart from the lowering."""

from dataclasses import replace

import numpy as np

from nautilus.ir.expr import Load, all_of, const, less, op
from nautilus.ir.index import Var, index
from nautilus.ir.thread import (
    Barrier,
    Buffer,
    Commit,
    Copy,
    Declare,
    For,
    If,
    Launch,
    Module,
    Store,
    Wait,
    blocks_of,
    map_blocks,
)


def load(buffer, offset):
    return Load(buffer, (index(offset),))


def store(buffer, offset, value, **origin):
    return Store(buffer, index(offset), value, **origin)


def indices(prefix, *extents):
    return tuple(Var(f"{prefix}.{axis}", n) for axis, n in zip("xyz", (*extents, 1, 1), strict=False))


def product(m, n, k, block=64, tile=4, depth=16):
    """A two-stage pipelined product. `k` and `n` are multiples of 4, and need not divide by the tiles."""
    a, b, c = (
        Buffer(name, "float32", shape, "global")
        for name, shape in (("A", (m, k)), ("B", (k, n)), ("C", (m, n)))
    )
    a_tile = Buffer("A_shared", "float32", (2, block, depth), "shared")
    b_tile = Buffer("B_shared", "float32", (2, depth, block), "shared", a_tile.nbytes)
    total = Buffer("total", "float32", (tile, tile), "local")
    a_part, b_part = (Buffer(name, "float32", (tile,), "local") for name in ("A_local", "B_local"))
    side = block // tile
    blocks, threads = indices("blockIdx", -(-n // block), -(-m // block)), indices("threadIdx", side, side)
    (block_x, block_y, _), (x, y, _) = blocks, threads
    step, inner, i, j = Var("step", -(-k // depth)), Var("inner", depth), Var("i", tile), Var("j", tile)
    turn = Var("turn", block * depth // (4 * side * side))

    def fetch(step):
        at, stage = ((turn * side + y) * side + x) * 4, step % 2 * (block * depth)
        a_row, a_column = block_y * block + at // depth, step * depth + at % depth
        b_row, b_column = step * depth + at // block, block_x * block + at % block
        a_mask, b_mask = (
            all_of([less(a_row, m), less(a_column, k)]),
            all_of([less(b_row, k), less(b_column, n)]),
        )
        copies = (
            Copy(a_tile, stage + at, a, a_row * k + a_column, 4, a_mask, asynchronous=True),
            Copy(b_tile, stage + at, b, b_row * n + b_column, 4, b_mask, asynchronous=True),
        )
        return For(turn, copies)

    stage = step % 2 * (block * depth)
    term = op("mul", load(a_part, i), load(b_part, j))
    multiply = (
        For(i, (store(a_part, i, load(a_tile, stage + (y * tile + i) * depth + inner)),)),
        For(j, (store(b_part, j, load(b_tile, stage + inner * block + x * tile + j)),)),
        For(i, (For(j, (store(total, i * tile + j, op("add", load(total, i * tile + j), term)),)),)),
    )
    row, column = block_y * block + y * tile + i, block_x * block + x * tile + j
    result = If(
        all_of([less(row, m), less(column, n)]), (store(c, row * n + column, load(total, i * tile + j)),)
    )
    body = (
        *map(Declare, (total, a_part, b_part)),
        For(i, (For(j, (store(total, i * tile + j, const(0, "float32")),)),)),
        fetch(index(0)),
        Commit(),
        For(
            step,
            (
                If(less(step + 1, step.extent), (fetch(step + 1),)),
                Commit(),
                Wait(1),
                Barrier("the tiles are complete"),
                For(inner, multiply),
                Barrier("the tiles may be overwritten"),
            ),
        ),
        For(i, (For(j, (result,)),)),
    )
    return Module((a, b, c), (), (Launch("C", blocks, threads, (a, b), (c,), (a_tile, b_tile), body),))


def blank_arrays(module):
    """Small whole numbers, whose sums are exact in any order."""
    random = np.random.default_rng(0)
    return [random.integers(1, 9, buffer.shape).astype(buffer.dtype) for buffer in module.args]


def mutants(module, mutations):
    """The module with one statement changed, for each block in `mutations(statement)` that can replace it."""

    def changed_blocks(block):
        for at, statement in enumerate(block):
            replacements = list(mutations(statement))
            for inner in blocks_of(statement):
                replacements += [
                    (map_blocks(statement, lambda old, inner=inner, new=new: new if old is inner else old),)
                    for new in changed_blocks(inner)
                ]
            yield from (block[:at] + replacement + block[at + 1 :] for replacement in replacements)

    for at, launch in enumerate(module.launches):
        for body in changed_blocks(launch.body):
            launches = (*module.launches[:at], replace(launch, body=body), *module.launches[at + 1 :])
            yield replace(module, launches=launches)
