"""One tiny kernel for each form of each instruction, whose outputs on a GPU pin the emulator's semantics.

They know no layout: memory is filled in order, and registers are written out in order.
benchmarks/record_instructions.py makes the recording.
"""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nautilus import emulate
from nautilus.ir import dtypes
from nautilus.ir import instructions as ptx
from nautilus.ir.expr import TRUE, equal, less
from nautilus.ir.index import Var, index
from nautilus.ir.thread import Barrier, Buffer, Declare, For, If, Launch, Module, Role, Roles, TensorMap
from tests.emulate.kernels import indices, load, store

RECORDING = Path(__file__).with_name("instructions_on_gpu.npz")


@dataclass(frozen=True)
class Specimen:
    module: Module
    inputs: list

    def blank(self) -> np.ndarray:
        result = self.module.args[-1]
        return np.zeros(result.shape, dtypes.to_numpy(result.dtype))

    def emulated(self) -> np.ndarray:
        output = self.blank()
        emulate.run(self.module, [*self.inputs, output])
        return recorded(output)


def recorded(output):
    """In a type that NumPy can store, and that loses nothing."""
    return output if output.dtype == np.int32 else output.astype(np.float32)


class Bench:
    """Builds a kernel of one block, statement by statement."""

    def __init__(self, threads):
        self.threads, self.thread_index = threads, indices("threadIdx", threads)
        self.thread = self.thread_index[0]
        self.inputs, self.shared, self.body = {}, [], []
        self.random = np.random.RandomState(0)  # whose stream NumPy never changes

    def tensor(self, name, dtype, shape, largest=3, offset=0, octaves=0):
        """Whole numbers; or with `octaves`, such numbers over a power of two up to that."""
        buffer = Buffer(name, dtype, shape, "global")
        values = self.random.randint(-largest, largest + 1, shape) + offset
        if octaves:
            values = values / 2.0 ** self.random.randint(0, octaves + 1, shape)
        self.inputs[buffer] = values.astype(dtypes.to_numpy(dtype))
        return buffer

    def tile(self, name, dtype, size):
        used = max((buffer.start + buffer.nbytes for buffer in self.shared), default=0)
        self.shared.append(Buffer(name, dtype, (size,), "shared", -(-used // 1024) * 1024))
        return self.shared[-1]

    def local(self, name, dtype, size):
        self.body.append(Declare(Buffer(name, dtype, (size,), "local")))
        return self.body[-1].buffer

    def filled_tile(self, name, dtype, size, **values):
        tile = self.tile(f"{name}_shared", dtype, size)
        self.body.append(self.copy(tile, self.tensor(name, dtype, (size,), **values), size))
        return tile

    def filled_local(self, name, dtype, size, **values):
        registers, slot = self.local(f"{name}_local", dtype, size), Var("slot", size)
        source = load(self.tensor(name, dtype, (self.threads, size), **values), self.thread * size + slot)
        self.body.append(For(slot, (store(registers, slot, source),), unroll=True))
        return registers

    def copy(self, target, source, size):
        turn = Var("turn", size // self.threads)
        at = turn * self.threads + self.thread
        return For(turn, (store(target, at, load(source, at)),))

    def by_one_thread(self, *statements):
        return If(equal(self.thread, 0), statements)

    def showing(self, buffer, tensor_maps=()):
        """The kernel, with the contents of a local or shared buffer as its output."""
        if buffer.scope == "shared":
            result = Buffer("result", buffer.dtype, buffer.shape, "global")
            self.body.append(self.copy(result, buffer, buffer.size))
        else:
            result = Buffer("result", buffer.dtype, (self.threads, buffer.size), "global")
            slot = Var("slot", buffer.size)
            write = store(result, self.thread * buffer.size + slot, load(buffer, slot))
            self.body.append(For(slot, (write,), unroll=True))
        return self.finish(result, tensor_maps)

    def finish(self, result, tensor_maps=()):
        buffers = tuple(self.inputs), (result,), tuple(self.shared)
        levels = indices("blockIdx", 1), self.thread_index
        launch = Launch("result", *levels, *buffers, tuple(self.body), tensor_maps=tensor_maps)
        return Specimen(Module((*self.inputs, result), (), (launch,)), list(self.inputs.values()))


def load_matrices(dtype, count, transposed):
    bench, packed = Bench(32), 4 // dtypes.size_of(dtype)
    tile = bench.filled_tile("X", dtype, 128 * packed, largest=99)
    registers = bench.local("held", dtype, count * packed)
    row = load(tile, bench.thread * 5 % 32 * 4 * packed)
    bench.body += [Barrier("filled"), ptx.LoadMatrices(load(registers, 0), row, count, transposed)]
    return bench.showing(registers)


def store_matrices(dtype, count, transposed):
    bench, packed = Bench(32), 4 // dtypes.size_of(dtype)
    registers = bench.filled_local("X", dtype, count * packed, largest=99)
    tile = bench.tile("tile", dtype, 32 * count * packed)
    row = load(tile, bench.thread * 5 % (8 * count) * 4 * packed)
    bench.body += [ptx.StoreMatrices(load(registers, 0), row, count, transposed), Barrier("filled")]
    return bench.showing(tile)


def warp_multiply(dtype, largest=3, offset=0):
    bench, packed = Bench(32), 4 // dtypes.size_of(dtype)
    a, b = (
        bench.filled_local("A", dtype, 4 * packed, largest=largest),
        bench.filled_local("B", dtype, 2 * packed),
    )
    total = bench.filled_local("C", "float32", 4, offset=offset)
    bench.body.append(ptx.Mma(load(total, 0), load(a, 0), load(b, 0)))
    return bench.showing(total)


def group_multiply(dtype, swizzle, a_way="k", b_way="k", overwrite=False, largest=3, offset=0):
    """Two steps along k. An operand lies along "k", or "across" it, or is in "registers"."""
    bench, size = Bench(128), dtypes.size_of(dtype)
    n = 8 if b_way == "k" and overwrite else 16 if b_way == "k" else swizzle  # across: two panels

    def operand(name, way, rows, **values):
        """With gaps between groups of rows and between panels, so that no stride passes for another."""
        if way == "registers":
            return bench.filled_local(name, dtype, 32 // size, **values), None, 16 // size
        group = 16 * swizzle
        if way == "across":
            layout, step, extent = (5 * group, group, True), 2 * group, -(-rows * size // swizzle) * 5 * group
        else:
            layout, step, extent = (16, group, False), 32 if swizzle > 32 else group // 2, rows // 8 * group
        tile = bench.filled_tile(name, dtype, extent // size, **values)
        return tile, ptx.MatrixLayout(swizzle, *layout), step // size

    a, a_layout, a_step = operand("A", a_way, 64, largest=largest)
    b, b_layout, b_step = operand("B", b_way, n)
    total, k = bench.filled_local("C", "float32", n // 2, offset=offset), Var("k", 2)
    held, keeps = (total,) if a_layout else (total, a), less(0, k) if overwrite else TRUE
    operands = load(total, 0), load(a, k * a_step), load(b, k * b_step)
    bench.body += [
        ptx.ProxyFence(),
        Barrier("filled"),
        ptx.WgmmaFence(held),
        For(k, (ptx.Wgmma(*operands, n, a_layout, b_layout, keeps),), unroll=True),
        ptx.WgmmaCommit(),
        ptx.WgmmaWait(0, held),
    ]
    return bench.showing(total)


def byte_multiply(by_group, a_type, b_type, a_way="k", swizzle=128, factors=None, sums=None):
    """One instruction on 8-bit operands. `factors` and `sums` say how their values are drawn."""
    bench, n = Bench(128 if by_group else 32), 32 if by_group else 8
    factors, sums = factors or {"largest": 127}, sums or {"largest": 999}
    total = bench.filled_local("C", dtypes.arithmetic_type(a_type), n // 2, **sums)
    if not by_group:
        a, b = (bench.filled_local(*x, **factors) for x in (("A", a_type, 16), ("B", b_type, 8)))
        bench.body.append(ptx.Mma(load(total, 0), load(a, 0), load(b, 0)))
        return bench.showing(total)
    layout = ptx.MatrixLayout(swizzle, 16, 8 * swizzle, False)
    if a_way == "registers":
        a, a_layout = bench.filled_local("A", a_type, 16, **factors), None
    else:
        a, a_layout = bench.filled_tile("A", a_type, 64 * swizzle, **factors), layout
    b, held = bench.filled_tile("B", b_type, n * swizzle, **factors), (total,) if a_layout else (total, a)
    bench.body += [
        ptx.ProxyFence(),
        Barrier("filled"),
        ptx.WgmmaFence(held),
        ptx.Wgmma(load(total, 0), load(a, 0), load(b, 0), n, a_layout, layout, TRUE),
        ptx.WgmmaCommit(),
        ptx.WgmmaWait(0, held),
    ]
    return bench.showing(total)


def _byte_forms():
    e4m3, e5m2 = dtypes.FLOAT8
    yield "ldmatrix x4 int8", load_matrices("int8", 4, False)
    yield "stmatrix x4 int8", store_matrices("int8", 4, False)
    ranging, tiny = {"largest": 15, "octaves": 9}, {"largest": 3, "octaves": 30}
    for unit, by_group in ("mma", False), ("wgmma", True):
        for a, b in (
            *itertools.product(("int8", "uint8"), repeat=2),
            *itertools.product((e4m3, e5m2), repeat=2),
        ):
            floats = (
                {"factors": ranging, "sums": {"largest": 2**23, "octaves": 40}} if a in dtypes.FLOAT8 else {}
            )
            yield f"{unit} {a} by {b}", byte_multiply(by_group, a, b, **floats)
        wrapping = {"largest": 999, "offset": 2**31 - 1000}
        yield f"{unit} wraps integers", byte_multiply(by_group, "int8", "int8", sums=wrapping)
        positive, nothing = {"largest": 7, "offset": 8, "octaves": 3}, {"largest": 0}
        yield f"{unit} on positive FP8", byte_multiply(by_group, e4m3, e4m3, factors=positive, sums=nothing)
        for dtype in e4m3, e5m2:
            yield f"{unit} on tiny {dtype}", byte_multiply(by_group, dtype, dtype, factors=tiny, sums=nothing)
    for dtype in "int8", e4m3:
        yield f"wgmma {dtype} from registers", byte_multiply(True, dtype, dtype, "registers")
        yield f"wgmma swizzle 32 {dtype}", byte_multiply(True, dtype, dtype, swizzle=32)


def bulk_load(dtype, shape, box, corner, swizzle):
    bench = Bench(32)
    tensor_map = TensorMap(bench.tensor("X", dtype, shape, largest=99), shape, box, swizzle)
    tile, full = bench.tile("tile", dtype, math.prod(box)), load(bench.tile("full", "int64", 1), 0)
    copy = ptx.TmaLoad(load(tile, 0), tensor_map, tuple(map(index, corner)), full)
    bench.body += [
        bench.by_one_thread(ptx.MbarrierInit(full, 1)),
        Barrier("set up"),
        bench.by_one_thread(ptx.MbarrierExpect(full, tile.nbytes), copy),
        ptx.MbarrierWait(full, index(0)),
    ]
    return bench.showing(tile, (tensor_map,))


def bulk_store(dtype, swizzle):
    """Four boxes, of which three hang over an edge."""
    bench, size = Bench(32), dtypes.size_of(dtype)
    width = (swizzle or 48) // size
    result = Buffer("result", dtype, (21, width + 16 // size), "global")
    tensor_map, tile = (
        TensorMap(result, result.shape, (16, width), swizzle),
        bench.filled_tile("X", dtype, 16 * width, largest=99),
    )
    corners = [(index(row), index(column)) for row in (0, 16) for column in (0, width)]
    copies = (ptx.TmaStore(load(tile, 0), tensor_map, corner) for corner in corners)
    bench.body += [ptx.ProxyFence(), Barrier("filled"), bench.by_one_thread(*copies, ptx.TmaWait())]
    return bench.finish(result, (tensor_map,))


def ring():
    """A producer warp hands five rows to two consumer warps, through two stages."""
    bench, rows, width = Bench(96), 5, 64
    tensor_map = TensorMap(
        bench.tensor("X", "float32", (rows, width), largest=99), (rows, width), (1, width), 0
    )
    result, tile = (
        Buffer("result", "float32", (rows, width), "global"),
        bench.tile("tile", "float32", 2 * width),
    )
    row, stage, thread = Var("row", rows), Var("stage", 2), bench.thread
    full, empty = (bench.tile(name, "int64", 2) for name in ("full", "empty"))
    setup = For(stage, (ptx.MbarrierInit(load(full, stage), 1), ptx.MbarrierInit(load(empty, stage), 2)))
    full, empty, start = load(full, row % 2), load(empty, row % 2), row % 2 * width
    consume = (
        ptx.MbarrierWait(full, row // 2 % 2),
        store(result, row * width + thread, load(tile, start + (thread + 33) % width)),
        ptx.ProxyFence(),
        ptx.MbarrierArrive(empty),
    )
    produce = (
        ptx.MbarrierWait(empty, (row // 2 + 1) % 2),
        ptx.MbarrierExpect(full, 4 * width),
        ptx.TmaLoad(load(tile, start), tensor_map, (index(row), index(0)), full),
    )
    consumer = Role("consumer", width, None, (For(row, consume),))
    producer = Role("producer", 32, None, (If(equal(thread, width), (For(row, produce),)),))
    bench.body += [bench.by_one_thread(setup), Barrier("set up"), Roles((consumer, producer))]
    return bench.finish(result, (tensor_map,))


def _forms():
    for count in (1, 2, 4):
        for dtype, transposed in (("float16", False), ("bfloat16", True), ("float32", False)):
            form = f"x{count} {dtype}{' transposed' * transposed}"
            yield f"ldmatrix {form}", load_matrices(dtype, count, transposed)
            yield f"stmatrix {form}", store_matrices(dtype, count, transposed)
    for dtype in ("float16", "bfloat16", "float32"):
        yield f"mma {dtype}", warp_multiply(dtype)
        yield f"wgmma {dtype} from registers", group_multiply(dtype, 128, a_way="registers")
    for swizzle in (32, 64, 128):
        yield f"wgmma swizzle {swizzle}", group_multiply("bfloat16", swizzle)
        yield f"wgmma swizzle {swizzle} TF32", group_multiply("float32", swizzle)
        yield f"wgmma swizzle {swizzle} A transposed", group_multiply("float16", swizzle, a_way="across")
        yield f"wgmma swizzle {swizzle} B transposed", group_multiply("bfloat16", swizzle, b_way="across")
    yield "wgmma overwriting", group_multiply("float16", 64, overwrite=True)
    # TF32 holds 11 bits of these 13; and beyond 2**24, float32 holds only even numbers.
    yield "mma cuts factors to TF32", warp_multiply("float32", largest=8191)
    yield "wgmma cuts factors to TF32", group_multiply("float32", 32, largest=8191)
    yield "mma cuts sums short", warp_multiply("bfloat16", offset=2**24 + 1000)
    yield "wgmma cuts sums short", group_multiply("bfloat16", 32, offset=-(2**24) - 1000)
    for dtype, swizzle in (("float32", 0), ("float16", 32), ("float32", 64), ("bfloat16", 128)):
        size = dtypes.size_of(dtype)
        box = 16, (swizzle or 48) // size
        yield (
            f"bulk load swizzle {swizzle}",
            bulk_load(dtype, (20, 192 // size), box, (3, 16 // size), swizzle),
        )
        yield f"bulk store swizzle {swizzle}", bulk_store(dtype, swizzle)
    yield "bulk load over every edge", bulk_load("float16", (2, 5, 16), (4, 8, 32), (-1, -2, -8), 64)
    yield "ring", ring()


SPECIMENS = dict([*_forms(), *_byte_forms()])
