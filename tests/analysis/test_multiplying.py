"""Counts and estimates of kernels on tensor cores."""

import pytest

from nautilus import analysis
from tests.kernels import H100
from tests.tensor_cores import BY_WARPS, CASES, LARGE_TILE, kernel_for, with_knobs

N = 4096


def estimate(knobs):
    kernel = with_knobs("gemm_bf16", dict.fromkeys("MNK", N), {"persistent": True} | knobs)
    return analysis.estimate(kernel.lowered.module, H100)


def test_the_large_tile_is_counted_as_by_hand():
    (launch,) = estimate(LARGE_TILE).launches
    counts, work = launch.counts, launch.counts.multiplying
    assert counts.instructions["tensor"] * 32 == pytest.approx(N**3)
    assert counts.l2_bytes == pytest.approx(2 * (N**3 / 128 + N**3 / 256 + N**2))
    assert (work.warps, work.tiles_ahead, work.end_sectors) == (8, 3, 0)
    assert work.busiest == pytest.approx(4 * 132 / 512)
    assert launch.bound == "tensor"


@pytest.mark.parametrize(
    "worse",
    [{"stages": 2}, {"store": "direct", "store_parts": 1}, {"block_n": 64, "store_parts": 1}, BY_WARPS],
    ids=["a short ring", "direct stores", "a narrow tile", "mma.sync"],
)
def test_the_large_tile_is_ranked_above(worse):
    assert estimate(LARGE_TILE | worse).time_us > 1.05 * estimate(LARGE_TILE).time_us


def test_fragments_of_16_bits_write_each_sector_in_two_halves():
    ways = (LARGE_TILE | BY_WARPS | {"store": way, "store_parts": 1} for way in ("direct", "shared"))
    direct, staged = (estimate(knobs).launches[0].counts.multiplying for knobs in ways)
    assert direct.split_sectors == pytest.approx(direct.end_sectors / 2) == staged.end_sectors
    assert staged.split_sectors == 0


@pytest.mark.parametrize("case", CASES)
def test_no_spill_is_guessed_where_arrays_take_turns(case):
    launches = analysis.count(kernel_for(case).lowered.module, H100).launches
    assert launches[-1].multiplying
    assert not any(launch.spilled_bytes for launch in launches)
