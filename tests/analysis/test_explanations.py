"""What the app shows: a warp's access, traffic formulas, and the reasons why a schedule wins."""

import pytest

from nautilus import analysis, auto, frontends
from nautilus.algebra.traffic import traffic_formulas
from nautilus.errors import ArgumentError
from nautilus.lower import lower
from tests.analysis.test_counts import COPY, PIPELINED, estimated, one_thread_an_element
from tests.kernels import H100, PRODUCT, TILED_PRODUCT, lowered

SIZES = {"M": 512, "N": 256, "K": 128}
TRANSPOSE = "X: float32[4096, 4096]\nY[j, i] = X[i, j]"
THROUGH_SHARED = """
s.cache_read("X", "shared", ["Y"])
s["Y"].split("j", factor=32)
s["Y"].split("i", factor=32)
s["Y"].reorder("j_outer", "i_outer", "j_inner", "i_inner")
s["Y"].bind("j_outer", "blockIdx.y")
s["Y"].bind("i_outer", "blockIdx.x")
s["Y"].bind("j_inner", "threadIdx.y")
s["Y"].bind("i_inner", "threadIdx.x")
s["X_shared"].compute_at("Y", "i_outer")
"""
PADDED = THROUGH_SHARED + 's["X_shared"].pad_rows(1)'


def pattern(text, steps, buffer, writes=False, **sizes):
    patterns = analysis.access_patterns(lowered(text, steps, **sizes).module.launches[0])
    return next(x for x in patterns if (x.count.buffer, x.count.writes) == (buffer, writes))


def test_a_warps_sectors():
    read = pattern(COPY, one_thread_an_element("j"), "X")
    warp = read.warp(2, block=(1, 5, 0))
    assert [lane.element for lane in warp.lanes] == [(5, 128 + 64 + lane) for lane in range(32)]
    assert warp.sectors == tuple((5 * 4096 + 192) // 8 + number for number in range(4))
    assert (warp.least_sectors, read.count.origin.stage) == (4, "Y")


@pytest.mark.parametrize(("steps", "degree"), [(THROUGH_SHARED, 32), (PADDED, 1)])
def test_a_warps_banks(steps, degree):
    read = pattern(TRANSPOSE, steps, "X_shared")
    warp = read.example()
    assert warp.conflict_degree == degree == read.count.wavefronts / read.count.requests
    assert len({lane.banks for lane in warp.lanes}) == 32 // degree
    assert max(lane.turn for lane in warp.lanes) == degree - 1


def test_a_loop_moves_the_access_and_a_mask_idles_lanes():
    [launch] = lowered(PRODUCT, one_thread_an_element("j", "C"), M=4, N=133, K=300).module.launches
    reads = [each for each in analysis.access_patterns(launch) if each.count.buffer == "B"]
    lanes = [lane for read in reads for lane in read.warp(0, (1, 0, 0), {"k": 7}).lanes]
    assert [lane.element for lane in lanes] == [(7, 128 + lane) for lane in range(5)]
    assert all(read.example().lanes for read in reads)
    for wrong in ({"warp": 4}, {"block": (2, 0, 0)}, {"iteration": {"k": 300}}, {"iteration": {"z": 0}}):
        with pytest.raises(ArgumentError):
            reads[0].warp(**wrong)


def bytes_counted(low):
    launches = analysis.count(low.module, H100).launches
    return [{scope: launch.total("bytes", scope) for scope in ("global", "shared")} for launch in launches]


@pytest.mark.parametrize(
    ("text", "steps", "sizes"),
    [
        (PRODUCT, TILED_PRODUCT, SIZES),
        (PRODUCT, PIPELINED, SIZES),
        (PRODUCT, one_thread_an_element("j", "C"), SIZES),
        (PRODUCT, "", SIZES),
        (TRANSPOSE, PADDED, {}),
    ],
    ids=["tiled", "pipelined", "naive", "plain", "transpose"],
)
def test_formulas_equal_the_counts(text, steps, sizes):
    low = lowered(text, steps, **sizes)
    formulas, [counts] = traffic_formulas(low.tiles[0]), bytes_counted(low)
    assert {scope: formulas[scope].bytes for scope in counts} == pytest.approx(counts)
    assert formulas["dram"].bytes == analysis.workload(frontends.parse(text, **sizes)).least_bytes


@pytest.mark.parametrize("name", ["gemm", "batched_gemm", "min_plus", "transpose", "gemv"])
def test_formulas_equal_the_counts_of_automatic_schedules(name):
    program = frontends.parse(next(sample.text for sample in frontends.samples() if sample.name == name))
    for schedule in auto.sample_schedules(program.outputs, H100, count=3):
        low = lower(schedule, program.args, H100)
        for kernel, counts in zip(low.tiles, bytes_counted(low), strict=True):
            assert traffic_formulas(kernel)["global"].bytes == pytest.approx(counts["global"], rel=0.02)


def test_a_piece_is_read_for_each_of_its_products_and_sizes_say_what_they_are():
    program = frontends.parse(next(sample.text for sample in frontends.samples() if sample.name == "conv2d"))
    low = lower(auto.default_schedule(program.outputs, H100), program.args, H100)
    formulas, counts = traffic_formulas(low.tiles[-1]), bytes_counted(low)[-1]
    assert formulas["shared"].bytes == pytest.approx(counts["shared"], rel=0.02)
    meanings = {size.value: size.meaning for size in formulas["global"].sizes if size.name[0] == "N"}
    assert meanings[32 * 28 * 28] == "the extent of Y's dimension 1 × 3 × 4"


def test_a_formula_holds_at_other_tile_sizes():
    formulas = traffic_formulas(lowered(PRODUCT, TILED_PRODUCT, **SIZES).tiles[0])
    taller = TILED_PRODUCT.replace('"i", factor=32', '"i", factor=128')
    [counts] = bytes_counted(lowered(PRODUCT, taller, M=1024, N=256, K=64))
    sizes = {"N_i": 1024, "N_k": 64, "B_i": 128, "T_i": 16}
    assert {scope: formulas[scope].at(sizes) for scope in counts} == pytest.approx(counts)
    assert formulas["global"].terms[0].latex == r"\frac{4 N_{i} N_{j} N_{k}}{B_{j}}"


def test_traffic_says_where_count_and_formula_part():
    low = lowered(COPY, one_thread_an_element("i"))
    _, l2, shared = analysis.traffic(low.tiles[0], analysis.count(low.module, H100).launches[0])
    assert l2.bytes == 8 * l2.formula.bytes
    assert "sectors" in l2.note
    assert (shared.bytes, shared.formula.latex) == (0, "0")


@pytest.mark.parametrize(
    ("text", "slow", "fast", "reason"),
    [
        (COPY, one_thread_an_element("i"), one_thread_an_element("j"), "touches 32 sectors where 4 would do"),
        (TRANSPOSE, THROUGH_SHARED, PADDED, "read of X_shared has bank conflicts: it takes 32 turns where 1"),
    ],
    ids=["coalescing", "conflicts"],
)
def test_the_first_reason_is_the_cause(text, slow, fast, reason):
    a, b = estimated(text, slow), estimated(text, fast)
    sentences = analysis.explain(a, b, ("old", "new"))
    assert "new is" in sentences[0]
    assert "In old" in sentences[2]
    assert reason in sentences[2]
    assert analysis.explain(b, a, ("new", "old")) == sentences


def test_a_pipeline_is_given_its_credit():
    plain, pipelined = (
        estimated(PRODUCT, steps, M=256, N=256, K=4096) for steps in (TILED_PRODUCT, PIPELINED)
    )
    assert any("B fetches the next tile" in sentence for sentence in analysis.explain(plain, pipelined))
    assert "about the same time" in analysis.explain(plain, plain)[0]
    assert analysis.explain(plain, estimated(COPY, "", M=0)) == ["B launches nothing."]
