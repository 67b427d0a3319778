"""What many tests do: schedule some notation, emulate it, and hold the result against the reference."""

import numpy as np

from nautilus import emulate, frontends, target
from nautilus.auto import Options, Space
from nautilus.emulate.plan import whole_work
from nautilus.ir import thread_verify, tile_verify
from nautilus.kernel import build
from nautilus.lower import lower
from nautilus.reference.arguments import for_arrays
from nautilus.schedule import Schedule

H100 = target.cuda("h100")
QUICK_WORK = 10**8

PRODUCT = """
M, N, K = 64, 64, 32
A: float32[M, K]
B: float32[K, N]
C[i, j] += A[i, k] * B[k, j]
"""

# 64 × 32 outputs a block, for 16-bit operands.
ON_WGMMA = """
s.cache_read("A", "shared", ["C"])
s.cache_read("B", "shared", ["C"])
s.cache_write("C", "local")
s["C"].tile("i", "j", 64, 32)
s["C"].fuse("i_outer", "j_outer", name="block")
s["C"].bind("block", "blockIdx.x")
s["C"].cooperate("i_inner")
s["C"].persist(2)
s["C_local"].compute_at("C", "block")
s["C_local"].split("k", factor=32)
s["C_local"].reorder("k_outer", "k_inner", "i", "j")
s["A_shared"].compute_at("C_local", "k_outer")
s["B_shared"].compute_at("C_local", "k_outer")
s["A_shared"].swizzle()
s["B_shared"].swizzle()
s["A_shared"].bulk_copy()
s["B_shared"].bulk_copy()
s["C_local"].tensorize("k_inner", "wgmma", [4, 1])
s["C_local"].pipeline("k_outer", 3, producer=True)
"""

# 32 × 32 outputs a block, and 4 × 4 a thread in strips of two.
NIBBLES = """
M, N, K = 13, 72, 352
X: bfloat16[M, K]
W: uint8[N, K // 2]
scale: bfloat16[N, K // 32]
weight: bfloat16[N, K]
weight[j, k] = ((W[j, k // 2] >> 4 * (k % 2) & 15) - 8) * scale[j, k // 32]
C[i, j] += X[i, k] * weight[j, k]
"""
UNPACKED = """
s.cache_read("X", "shared", ["C"])
s.cache_read("W", "shared", ["weight"])
s["weight"].set_scope("local")
s.cache_write("C", "local")
s["C"].tile("i", "j", 16, 64)
s["C"].fuse("i_outer", "j_outer", name="block")
s["C"].bind("block", "blockIdx.x")
s["C"].cooperate("i_inner")
s["C_local"].compute_at("C", "block")
s["C_local"].split("k", factor=128)
s["C_local"].reorder("k_outer", "k_inner", "i", "j")
s["X_shared"].compute_at("C_local", "k_outer")
s["W_shared"].compute_at("C_local", "k_outer")
s["weight"].compute_at("C_local", "k_outer")
s["X_shared"].swizzle()
s["W_shared"].swizzle()
s["C_local"].tensorize("k_inner", "mma", [1, 2, 2])
s["C_local"].pipeline("k_outer", 2)
"""
TILED_PRODUCT = """
s.cache_read("A", "shared", ["C"])
s.cache_read("B", "shared", ["C"])
s.cache_read("A_shared", "local", ["C"])
s.cache_read("B_shared", "local", ["C"])
s.cache_write("C", "local")
s["C"].split("i", factor=32, names=["i_block", "i_tile"])
s["C"].split("j", factor=32, names=["j_block", "j_tile"])
s["C"].split("i_tile", factor=16, names=["i_strip", "i_rest"])
s["C"].split("j_tile", factor=16, names=["j_strip", "j_rest"])
s["C"].split("i_rest", factor=2, names=["i_thread", "i_element"])
s["C"].split("j_rest", factor=2, names=["j_thread", "j_element"])
s["C"].reorder("i_block", "j_block", "i_thread", "j_thread", "i_strip", "j_strip", "i_element", "j_element")
s["C"].bind("i_block", "blockIdx.y")
s["C"].bind("j_block", "blockIdx.x")
s["C"].bind("i_thread", "threadIdx.y")
s["C"].bind("j_thread", "threadIdx.x")
s["C"].vectorize("j_element")
s["C_local"].compute_at("C", "j_thread")
s["C_local"].split("k", factor=8)
s["C_local"].reorder("k_outer", "k_inner", "i", "j")
s["A_shared"].compute_at("C_local", "k_outer")
s["B_shared"].compute_at("C_local", "k_outer")
s["A_local"].compute_at("C_local", "k_inner")
s["B_local"].compute_at("C_local", "k_inner")
"""


def lowered(text, steps="", gpu=H100, **sizes):
    program = frontends.parse(text, **sizes)
    return verified(lower(Schedule.from_python(program.outputs, steps), program.args, gpu))


def verified(result):
    tile_verify.verify(result.tiles)
    thread_verify.verify(result.module)
    return result


def built(text, steps="", gpu=H100, **sizes):
    program = frontends.parse(text, **sizes)
    return build(Schedule.from_python(program.outputs, steps), program.args, gpu, name="demo")


def best_guess(program, gpu=H100, **options):
    """Where the default schedule starts from, which takes a fraction of the time to find."""
    space = Space(program.outputs, gpu, Options(**options))
    return space.schedule(space.starts()[0])


def run(program, schedule, inputs, gpu=H100):
    """The outputs that the emulator gives, with all its checks."""
    return emulated(program, verified(lower(schedule, program.args, gpu)).module, inputs)


def emulated(program, module, inputs):
    """The updates in place and the outputs."""
    program, given = for_arrays(program, inputs), iter(inputs)
    arrays = {
        x: np.full(x.shape, emulate.poison(x.dtype)) if x in program.outputs else next(given)
        for x in program.args
    }
    arrays |= {x: arrays[x].copy() for x in program.results if x.old}
    emulate.run(module, list(arrays.values()))
    return [arrays[x] for x in program.results]


def positive_inputs(program, seed=0):
    """Nothing cancels in these, so a result can be held to a relative error."""
    (sample,) = (each for each in emulate.choose_samples(program, seed) if each.kind == "positive")
    return emulate.draw(program, sample)


def assert_right(program, schedule, gpu=H100, seed=None, tf32=False):
    """On the sample that `seed` picks, or else on as many as are quick."""
    module = verified(lower(schedule, program.args, gpu)).module
    samples = emulate.choose_samples(program, seed or 0)
    quick = samples[: max(QUICK_WORK // max(whole_work(module), 1), 1)]
    for sample in quick if seed is None else [samples[seed % len(samples)]]:
        inputs = emulate.draw(program, sample)
        expectations = emulate.expect(program, inputs, tf32=tf32, strict=schedule.strict)
        for output, expected in zip(emulated(program, module, inputs), expectations, strict=True):
            expected.verify(output.reshape(-1)[expected.places], sample.kind)


def assert_steps_right(text, steps, gpu=H100, **sizes):
    program = frontends.parse(text, **sizes)
    assert_right(program, Schedule.from_python(program.outputs, steps), gpu)
