import csv
import pickle
from dataclasses import replace

import pytest

from nautilus import target
from nautilus.errors import ArgumentError
from nautilus.target import catalogue
from nautilus.target.probe import Device
from tests.stand_in_cuda import H100, PASCAL

L40S = Device("NVIDIA L40S", 2520000, 142, 9001000, 384, 96 << 20, 1536, 8, 9, 102400, 24, 1024)
A100 = Device("NVIDIA A100-SXM4-80GB", 1410000, 108, 1593000, 5120, 40 << 20, 2048, 8, 0, 167936, 32, 1024)
A100_40 = replace(A100, name="NVIDIA A100-SXM4-40GB", memory_clock_khz=1215000)
GH200 = replace(H100, name="NVIDIA GH200 480GB", memory_bus_bits=6144)
L4 = replace(L40S, name="NVIDIA L4", clock_khz=2040000, sm_count=58)


def test_occupancy_equals_the_toolkits_calculator(shared):
    with (shared / "data" / "occupancy.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 420
    for row in rows:
        block = {key: int(row[key]) for key in ("threads", "registers", "shared_bytes")}
        assert target.cuda(row["gpu"]).occupancy(**block).blocks_per_sm == int(row["blocks_per_sm"]), row


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "blocks", "limiter", "fraction"),
    [
        (1024, 32, 0, 2, "threads", 1.0),
        (32, 32, 0, 32, "blocks", 0.5),
        (256, 242, 0, 1, "registers", 0.125),
        (128, 32, 100_000, 2, "shared memory", 0.125),
        (1025, 16, 0, 0, "threads", 0.0),
        (32, 256, 0, 0, "registers", 0.0),
        (32, 32, 227 * 1024, 1, "shared memory", 1 / 64),
        (32, 32, 227 * 1024 + 1, 0, "shared memory", 0.0),
    ],
)
def test_the_limiter_is_named(threads, registers, shared_bytes, blocks, limiter, fraction):
    found = target.cuda("h100").occupancy(threads=threads, registers=registers, shared_bytes=shared_bytes)
    assert (found.blocks_per_sm, found.limiter, found.fraction) == (blocks, limiter, fraction)


@pytest.mark.parametrize("block", [{"threads": 0}, {"threads": 1.5}, {"threads": 32, "shared_bytes": -1}])
def test_a_block_that_makes_no_sense_is_refused(block):
    with pytest.raises(ArgumentError, match="whole number"):
        target.cuda("h100").occupancy(**block)


def test_targets_survive_pickling():
    for name in target.CUDA_NAMES + target.HIP_NAMES:
        assert pickle.loads(pickle.dumps(target.by_name(name))) in {target.by_name(name)}


def test_amd_has_wide_wavefronts_and_its_own_limits():
    gpu = target.hip("MI300X")
    assert (gpu.warp_size, gpu.max_shared_per_block, gpu.has_async_copy) == (64, 65536, False)
    assert gpu.occupancy(threads=256, registers=128).blocks_per_sm == 4


def test_names_are_read_as_people_type_them():
    assert target.cuda("RTX 4090") is target.cuda("NVIDIA GeForce RTX-4090") is target.cuda("rtx4090")


def test_a_wrong_name_lists_the_right_ones():
    with pytest.raises(ArgumentError, match="t4, a100"):
        target.cuda("h900")
    with pytest.raises(ArgumentError, match=r"target\.hip\('mi300x'\)"):
        target.cuda("mi300x")


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (None, "h100"),
        (PASCAL, "h100"),
        (H100, "h100"),
        (A100, "a100"),
        (A100_40, "a100sxm440gb"),
        (replace(H100, name="NVIDIA H200", memory_clock_khz=3201000, memory_bus_bits=6144), "h200"),
        (replace(H100, name="NVIDIA H100 PCIe", sm_count=114), "h100pcie"),
        (L40S, "l40s"),
    ],
)
def test_no_name_means_the_gpu_present(monkeypatch, device, name):
    monkeypatch.setattr(catalogue, "probe", lambda ordinal: device)
    assert target.cuda().name == name
    assert target.cuda(name) == target.cuda()


def test_an_unlisted_gpu_is_described_by_its_driver():
    gpu = catalogue.describe(L40S)
    assert (gpu.architecture, gpu.sm_count, gpu.max_shared_per_block) == ("sm_89", 142, 101376)
    assert gpu.dram_gb_per_s == pytest.approx(864, rel=0.01)
    assert gpu.peak_flops() == pytest.approx(91.6e12, rel=0.01)


@pytest.mark.parametrize(
    ("device", "gb_per_s"),
    [(A100_40, 1555), (GH200, 4023), (replace(H100, name="NVIDIA H100 NVL", memory_bus_bits=6016), 3939)],
)
def test_a_named_chip_with_other_memory_has_its_own_peak(device, gb_per_s):
    assert round(catalogue.describe(device).dram_gb_per_s) == gb_per_s


@pytest.mark.parametrize(
    ("device", "tflops"),
    [
        (L40S, 362),
        (L4, 121),
        (replace(L40S, name="NVIDIA L40"), 181),
        (replace(L40S, name="NVIDIA A10", minor=6, clock_khz=1695000, sm_count=72), 125),
        (replace(L40S, name="NVIDIA GeForce RTX 4080", clock_khz=2505000, sm_count=76), 97),
    ],
)
def test_dense_16_bit_peaks_are_the_data_sheets(device, tflops):
    gpu = catalogue.describe(device)
    assert round(gpu.peak_flops("float16", tensor_cores=True) / 1e12) == tflops
    assert gpu.peak_flops("float32", tensor_cores=True) == gpu.peak_flops("float16", tensor_cores=True) / 2


def test_a_gpu_measures_for_its_own_chip_whatever_speeds_a_stored_run_gave_it():
    l40s, a100_40 = catalogue.describe(L40S), catalogue.describe(A100_40)
    assert target.can_measure_for(l40s, replace(l40s, tensor_lanes=256))
    assert target.can_measure_for(a100_40, target.cuda("a100"))
    assert not target.can_measure_for(target.cuda("h200"), target.cuda("h100"))
    assert not target.can_measure_for(catalogue.describe(L4), l40s)


@pytest.mark.parametrize("threads", [32, 96, 160, 256, 384, 1024])
@pytest.mark.parametrize("blocks", [1, 2, 3, 5])
def test_the_register_budget_is_the_most_at_which_the_blocks_fit(threads, blocks):
    gpu = target.cuda("h100")
    budget = gpu.register_budget(threads, blocks)
    fitting = [gpu.occupancy(threads, count).blocks_allowed["registers"] for count in (budget, budget + 1)]
    assert fitting[0] >= blocks > fitting[1]
