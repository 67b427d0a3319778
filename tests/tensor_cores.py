"""Small kernels that between them use every instruction for tensor cores and the copy engine."""

from pathlib import Path

from nautilus import frontends
from nautilus.auto import Options, Space
from nautilus.kernel import build
from tests.kernels import H100

SAMPLES = Path(__file__).parents[1] / "sample_ops"

LARGE_TILE = {
    "instruction": "wgmma", "block_m": 128, "block_n": 256, "block_k": 64, "warps_m": 8, "warps_n": 1,
    "stages": 4, "load": "producer", "store": "tma", "store_parts": 2, "blocks_per_sm": 1,
}  # fmt: skip
BY_WARPS = LARGE_TILE | {
    "instruction": "mma", "block_n": 128, "warps_m": 2, "warps_n": 2, "stages": 3, "load": "threads",
    "store": "direct", "store_parts": 1,
}  # fmt: skip
_ATTENTION = {
    "instruction": "wgmma", "block_m": 128, "block_j": 128, "warp_rows": 16, "stages": 2, "load": "producer",
    "store": "shared", "blocks_per_sm": 1,
}  # fmt: skip
_EVEN, _ODD = {"M": 384, "N": 512, "K": 512}, {"M": 301, "N": 523, "K": 403}

# The sample, its sizes, and the knobs that differ from the space's first point.
CASES = {
    "producer": ("gemm_bf16", _EVEN, LARGE_TILE),
    "no producer": ("gemm_bf16", _EVEN, LARGE_TILE | {"load": "tma"}),
    "padded": ("gemm_bf16", _ODD, LARGE_TILE | {"store": "shared", "pad": True}),
    "mma": ("gemm_bf16", _EVEN, BY_WARPS),
    "tf32": ("gemm", _EVEN, LARGE_TILE | {"block_k": 32, "store": "direct", "store_parts": 1, "pad": True}),
    "attention": ("attention", {"B": 1, "H": 2, "L": 256, "T": 512}, _ATTENTION),
}


def with_knobs(sample, sizes, knobs, gpu=H100):
    program = frontends.parse((SAMPLES / f"{sample}.nt").read_text(encoding="utf-8"), **sizes)
    space = Space(program.outputs, gpu, Options(tf32=sample == "gemm", disable=["halos"]))
    unsplit = {"parts": 1} if "parts" in space.knobs else {}
    return build(space.schedule(space.starts()[0] | unsplit | knobs), program.args, gpu, name="demo")


def kernel_for(case):
    return with_knobs(*CASES[case])
