"""What Nautilus knows about one GPU, and how many blocks fit on each of its SMs."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from nautilus.errors import ArgumentError
from nautilus.target.matrix_units import MMA

Limiter = Literal["threads", "blocks", "registers", "shared memory"]

# An SM has four schedulers. Each has its own quarter of the registers, and a warp lives in one quarter.
SCHEDULERS_PER_SM = 4
REGISTER_BYTES = 4
REGISTER_GRANULE = 8  # a thread's registers are handed out in multiples of this


@dataclass(frozen=True)
class Occupancy:
    blocks_per_sm: int  # 0 if the block cannot launch
    limiter: Limiter
    fraction: float  # resident warps over the most that an SM holds
    blocks_allowed: dict[Limiter, int]  # by each resource alone


@dataclass(frozen=True, repr=False)
class Target:
    """Sizes are in bytes. Speeds are the maker's peak figures, except where marked as estimates."""

    name: str
    title: str
    platform: Literal["cuda", "hip"]
    arch: int  # the compute capability, such as 90; 0 on AMD
    architecture: str  # as the compiler spells it, such as sm_90a or gfx942

    sm_count: int
    clock_ghz: float
    float32_lanes: int  # FMAs that an SM starts each cycle
    float64_lanes: int
    tensor_lanes: int  # the same on tensor cores, for 16-bit floats summed in float32
    dram_gb_per_s: float
    l2_bytes: int
    l2_gb_per_s: float  # an estimate: makers do not publish it

    shared_per_sm: int
    max_warps_per_sm: int
    max_blocks_per_sm: int
    registers_per_sm: int = 65536
    shared_reserved: int = 1024  # what the system takes from each block
    shared_granule: int = 128
    max_registers_per_thread: int = 255
    warp_size: int = 32
    max_threads_per_block: int = 1024
    max_block: tuple[int, int, int] = (1024, 1024, 64)
    max_grid: tuple[int, int, int] = (2**31 - 1, 65535, 65535)

    def __repr__(self) -> str:
        return f"{self.platform}({self.name!r})"

    @property
    def max_shared_per_block(self) -> int:
        return self.shared_per_sm - self.shared_reserved

    @property
    def has_async_copy(self) -> bool:
        return self.arch >= 80

    def peak_flops(self, dtype: str = "float32", tensor_cores: bool = False) -> float:
        """Operations a second, an FMA counting as two. On tensor cores, float32 means TF32."""
        lanes: float = self.float64_lanes if dtype == "float64" else self.float32_lanes
        if tensor_cores and (form := MMA.find(dtype)):
            # A T4 has tensor cores for float16, though not those of the table.
            lanes = form.lanes(self) if form.is_on(self) or form.rate == 1 else 0
        return 2e9 * lanes * self.sm_count * self.clock_ghz

    def register_budget(self, threads: int, blocks: int = 1) -> int:
        """The most registers that a thread may have, if so many such blocks are to share an SM."""
        warps = _round_up(-(-threads // self.warp_size) * blocks, SCHEDULERS_PER_SM)
        share = self.registers_per_sm // (warps * self.warp_size)
        return min(share - share % REGISTER_GRANULE, self.max_registers_per_thread)

    def occupancy(self, threads: int, registers: int = 32, shared_bytes: int = 0) -> Occupancy:
        """For a block of `threads` threads, each with `registers` registers."""
        for what, count, least in (
            ("threads", threads, 1),
            ("registers", registers, 0),
            ("shared_bytes", shared_bytes, 0),
        ):
            if not isinstance(count, int | Integral) or count < least:
                raise ArgumentError(f"{what} must be a whole number of at least {least}, not {count!r}.")

        warps = _round_up(threads, self.warp_size) // self.warp_size
        warp_registers = _round_up(max(registers, 1), REGISTER_GRANULE) * self.warp_size
        warps_by_registers = self.registers_per_sm // SCHEDULERS_PER_SM // warp_registers * SCHEDULERS_PER_SM
        shared = _round_up(shared_bytes + self.shared_reserved, self.shared_granule)
        allowed: dict[Limiter, int] = {
            "threads": self.max_warps_per_sm // warps if threads <= self.max_threads_per_block else 0,
            "blocks": self.max_blocks_per_sm,
            "registers": warps_by_registers // warps if registers <= self.max_registers_per_thread else 0,
            "shared memory": self.shared_per_sm // shared if shared else self.max_blocks_per_sm,
        }
        limiter = min(allowed, key=allowed.__getitem__)
        return Occupancy(allowed[limiter], limiter, allowed[limiter] * warps / self.max_warps_per_sm, allowed)


def _round_up(count: int, granule: int) -> int:
    return -(-int(count) // granule) * granule
