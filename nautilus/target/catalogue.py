"""The named GPUs, and a description of any other that is present."""

import math
import re
from dataclasses import replace

from nautilus.errors import ArgumentError
from nautilus.target.model import Target
from nautilus.target.probe import Device, probe

KIB, MIB = 2**10, 2**20

# fmt: off
_H100 = Target(
    "h100", "NVIDIA H100 SXM", "cuda", 90, "sm_90a", sm_count=132, clock_ghz=1.98,
    float32_lanes=128, float64_lanes=64, tensor_lanes=2048,
    dram_gb_per_s=3352, l2_bytes=50 * MIB, l2_gb_per_s=5600,
    shared_per_sm=228 * KIB, max_warps_per_sm=64, max_blocks_per_sm=32,
)
_MI250X = Target(
    "mi250x", "AMD Instinct MI250X, one die", "hip", 0, "gfx90a", sm_count=110, clock_ghz=1.7,
    float32_lanes=64, float64_lanes=64, tensor_lanes=0,
    dram_gb_per_s=1638, l2_bytes=8 * MIB, l2_gb_per_s=3400,
    shared_per_sm=64 * KIB, max_warps_per_sm=32, max_blocks_per_sm=16, registers_per_sm=131072,
    shared_reserved=0, shared_granule=512, max_registers_per_thread=512, warp_size=64,
    max_block=(1024, 1024, 1024),
    max_grid=(2**22 - 1, 65535, 65535),  # HIP counts a grid's threads, not its blocks, in 32 bits
)
_TARGETS = (
    Target(
        "t4", "NVIDIA T4", "cuda", 75, "sm_75", sm_count=40, clock_ghz=1.59,
        float32_lanes=64, float64_lanes=2, tensor_lanes=512,
        dram_gb_per_s=320, l2_bytes=4 * MIB, l2_gb_per_s=1250,
        shared_per_sm=64 * KIB, max_warps_per_sm=32, max_blocks_per_sm=16,
        shared_reserved=0, shared_granule=256,
    ),
    Target(
        "a100", "NVIDIA A100 SXM", "cuda", 80, "sm_80", sm_count=108, clock_ghz=1.41,
        float32_lanes=64, float64_lanes=32, tensor_lanes=1024,
        dram_gb_per_s=2039, l2_bytes=40 * MIB, l2_gb_per_s=4000,
        shared_per_sm=164 * KIB, max_warps_per_sm=64, max_blocks_per_sm=32,
    ),
    Target(
        "rtx3090", "NVIDIA GeForce RTX 3090", "cuda", 86, "sm_86", sm_count=82, clock_ghz=1.695,
        float32_lanes=128, float64_lanes=2, tensor_lanes=256,
        dram_gb_per_s=936, l2_bytes=6 * MIB, l2_gb_per_s=2300,
        shared_per_sm=100 * KIB, max_warps_per_sm=48, max_blocks_per_sm=16,
    ),
    Target(
        "rtx4090", "NVIDIA GeForce RTX 4090", "cuda", 89, "sm_89", sm_count=128, clock_ghz=2.52,
        float32_lanes=128, float64_lanes=2, tensor_lanes=256,
        dram_gb_per_s=1008, l2_bytes=72 * MIB, l2_gb_per_s=5000,
        shared_per_sm=100 * KIB, max_warps_per_sm=48, max_blocks_per_sm=24,
    ),
    _H100,
    replace(_H100, name="h200", title="NVIDIA H200 SXM", dram_gb_per_s=4800),
    Target(
        "b200", "NVIDIA B200", "cuda", 100, "sm_100", sm_count=148, clock_ghz=1.965,
        float32_lanes=128, float64_lanes=64, tensor_lanes=4096,
        dram_gb_per_s=7700, l2_bytes=126 * MIB, l2_gb_per_s=12000,
        shared_per_sm=228 * KIB, max_warps_per_sm=64, max_blocks_per_sm=32,
    ),
    Target(
        "rtx5090", "NVIDIA GeForce RTX 5090", "cuda", 120, "sm_120", sm_count=170, clock_ghz=2.41,
        float32_lanes=128, float64_lanes=2, tensor_lanes=256,
        dram_gb_per_s=1792, l2_bytes=96 * MIB, l2_gb_per_s=8000,
        shared_per_sm=100 * KIB, max_warps_per_sm=48, max_blocks_per_sm=24,
    ),
    _MI250X,
    replace(
        _MI250X, name="mi300x", title="AMD Instinct MI300X", architecture="gfx942", sm_count=304,
        clock_ghz=2.1, float32_lanes=128, dram_gb_per_s=5300, l2_bytes=32 * MIB, l2_gb_per_s=17000,
    ),
)
# fmt: on
_CUDA = {target.name: target for target in _TARGETS if target.platform == "cuda"}
_HIP = {target.name: target for target in _TARGETS if target.platform == "hip"}
CUDA_NAMES, HIP_NAMES = tuple(_CUDA), tuple(_HIP)
_TENSOR_LANES = {"l40s": 506, "l40": 253, "l20": 256}  # whose data sheets give less than the chip's 512


def cuda(name: str | None = None) -> Target:
    """An NVIDIA GPU. With no name: the one that is present, whatever its model, else the H100."""
    return (present() or _H100) if name is None else _find(name, _CUDA)


def hip(name: str) -> Target:
    """An AMD GPU, for export only. The HIP that Nautilus prints has not been run on AMD hardware."""
    return _find(name, _HIP)


def by_name(name: str | None = None) -> Target:
    """A GPU of either maker."""
    return cuda() if name is None else _find(name, _CUDA | _HIP)


def present(ordinal: int = 0) -> Target | None:
    """None also for a GPU that is too old."""
    device = probe(ordinal)
    return describe(device) if device and device.is_supported else None


def can_measure_for(gpu: Target, target: Target) -> bool:
    """Whether `gpu` is the target, or the same chip with other memory, as an A100 of 40 GB is for `a100`."""
    same_chip = (gpu.arch, gpu.sm_count) == (target.arch, target.sm_count)
    return same_chip and (target.name == gpu.name or target.name in _plain(gpu.title))


def describe(device: Device) -> Target:
    """The named target that `device` is, else one with its limits and the lanes of its nearest relative."""
    arch, name = device.arch, _plain(device.name)
    dram_gb_per_s = 2 * device.memory_clock_khz * device.memory_bus_bits / 8e6  # 0 if the driver does not say
    for known in _CUDA.values():
        same_memory = math.isclose(dram_gb_per_s or known.dram_gb_per_s, known.dram_gb_per_s, rel_tol=0.04)
        if known.name in name and (known.arch, known.sm_count) == (arch, device.sm_count) and same_memory:
            return known
    relative = min(_CUDA.values(), key=lambda known: abs(known.arch - arch))
    return replace(
        relative,
        name=f"{name}x{device.sm_count}" if name in _CUDA else name,
        title=device.name,
        arch=arch,
        architecture=relative.architecture if relative.arch == arch else f"sm_{arch}",
        sm_count=device.sm_count,
        clock_ghz=device.clock_khz / 1e6 or relative.clock_ghz,
        tensor_lanes=_tensor_lanes(device, relative),
        dram_gb_per_s=dram_gb_per_s or relative.dram_gb_per_s,
        l2_bytes=device.l2_bytes,
        l2_gb_per_s=relative.l2_gb_per_s * device.sm_count / relative.sm_count,
        shared_per_sm=device.shared_per_sm,
        max_warps_per_sm=device.max_threads_per_sm // relative.warp_size,
        max_blocks_per_sm=device.max_blocks_per_sm,
        shared_reserved=device.shared_reserved,
    )


def _tensor_lanes(device: Device, relative: Target) -> int:
    """A GeForce sums in float32 at half the rate of the professional cards with the same chip."""
    usual = relative.tensor_lanes * (1 + ("GeForce" in relative.title)) // (1 + ("GeForce" in device.name))
    return _TENSOR_LANES.get(_plain(device.name), usual)


def _plain(name: str) -> str:
    """`NVIDIA GeForce RTX 4090` and `rtx-4090` both give `rtx4090`."""
    return re.sub(r"nvidia|geforce|tesla|amd|instinct|[^a-z0-9]", "", name.lower())


def _find(name: str, targets: dict[str, Target]) -> Target:
    wanted = _plain(str(name))
    if wanted in targets:
        return targets[wanted]
    if targets is not _HIP and (own := present()) and own.name == wanted:
        return own
    for platform, others in (("cuda", _CUDA), ("hip", _HIP)):
        if wanted in others:
            raise ArgumentError(f"{name} is another maker's GPU.", f"Use target.{platform}({wanted!r}).")
    raise ArgumentError(f"There is no target named {name!r}.", f"Choose one of {', '.join(targets)}.")
