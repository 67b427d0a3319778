"""What See, Code, Schedule, Compare and Stability say is true, in a real browser."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from app.learn.desk import time_of
from app.lessons import lessons
from app.work import Work, design_of
from nautilus import frontends, tuning
from nautilus.processes.child import child_environment
from tests.kernels import PRODUCT, TILED_PRODUCT

expect = pytest.importorskip("playwright.sync_api").expect

TILED = Work(PRODUCT, "h100", "product", schedule=TILED_PRODUCT)
SAMPLES = {sample.name: Work(sample.text, "h100", sample.name) for sample in frontends.samples()}
ROW_SUMS = """
s["y"].split("k", factor=64)
s["y"].bind("k_inner", "threadIdx.x")
s["y"].bind("i", "blockIdx.x")
"""


def picture(visitor, name):
    return visitor.page.get_by_role("img", name=name)


def marked_by(visitor, listing, text):
    visitor.listing(listing).locator(".line", has_text=text).first.click()
    return visitor.listing("CUDA").locator(".line.picked")


def test_the_thread_that_computes_an_element_is_told_from_its_copier(visit):
    steps = design_of(SAMPLES["attention_causal"]).schedule.to_python()
    by_threads = steps.replace('s["O"].bulk_copy(', 's["O"].cooperate(')
    visitor = visit("see", replace(SAMPLES["attention_causal"], schedule=by_threads))
    expect(visitor.main).to_contain_text("O[1, 6, 1638, 51] is computed by thread 217 (warp 6, lane 25)")
    expect(visitor.main).to_contain_text("Then thread 102 (warp 3, lane 6) only copies the element")
    expect(picture(visitor, "Thread 217")).to_be_visible()
    expect(picture(visitor, "V[1, 6, 0…1638, 51]")).to_be_visible()
    expect(picture(visitor, "Q[1, 6, 1638, 0…127]: 128 elements")).to_be_visible()
    visitor.screenshot("true-attention")
    visitor.tab("Step through").choose("Reduction", "4. Multiply").screenshot("true-attention-steps")
    expect(picture(visitor, "now V[1, 6, 0…127, 0…127]")).to_be_visible()


def test_every_lane_that_adds_to_an_element_is_shown(visit):
    visitor = visit(
        "see", replace(SAMPLES["gemv"], schedule=ROW_SUMS, sizes=(("K", 50),)), size=(1024, 768), dark=True
    )
    expect(visitor.main).to_contain_text("y[6553] is computed by 50 threads (0…49) of block 6553.")
    expect(picture(visitor, "Who adds to it: 50 lanes in 2 warps")).to_be_visible()
    picture(visitor, "Who adds to it").click(position={"x": 60, "y": 20})  # its cells are no elements
    expect(visitor.settle().main).to_contain_text("y[6553]")
    visitor.screenshot("true-gemv")


def test_the_registers_follow_the_step(visit):
    visitor = visit("see", TILED).tab("Step through")
    expect(picture(visitor, "A_local: 32, now A[0…31, 0]")).to_be_visible()
    before = picture(visitor, "A_local").evaluate("canvas => canvas.toDataURL()")
    visitor.page.get_by_role("slider", name="k_outer").press("ArrowRight")
    visitor.page.get_by_role("slider", name="k_inner").press("ArrowRight")
    expect(picture(visitor, "A_local: 32, now A[0…31, 9]")).to_be_visible()
    expect(picture(visitor, "B_local: 32, now B[9, 0…31]")).to_be_visible()
    expect(picture(visitor, "now C_local[0…31, 0…31], taking k = 9")).to_be_visible()
    assert picture(visitor.settle(), "A_local").evaluate("canvas => canvas.toDataURL()") != before
    visitor.screenshot("true-steps")


def test_a_persistent_block_steps_through_the_tile_of_the_chosen_element(visit):
    visitor = visit("see", SAMPLES["gemm_bf16"])
    expect(visitor.main).to_contain_text(re.compile(r"C\[1638, 1638\] .* The block is persistent"))
    label = picture(visitor.tab("Step through"), "now C_local").get_attribute("aria-label")
    top, bottom, left, right = map(int, re.search(r"\[(\d+)…(\d+), (\d+)…(\d+)\]", label).groups())
    assert top <= 1638 <= bottom and left <= 1638 <= right
    visitor.screenshot("true-persistent")


def test_single_reads_are_drawn_as_single(visit):
    steps = [x for x in TILED_PRODUCT.split("\n") if not re.search('A_local|"A_shared", "local"', x)]
    work = replace(TILED, schedule="\n".join([*steps, 's["C_local"].unroll("k_inner")']))
    visitor = visit("see", work).tab("Sectors and banks")
    visitor.page.get_by_text("Read A_shared").click()
    marked = visitor.settle().listing("CUDA").locator(".line.marked")
    expect(marked.filter(has_text=re.compile(r"fmaf\(A_shared\w*\["))).to_have_count(1)
    expect(visitor.main).to_contain_text("32 lanes of 4 bytes")
    expect(visitor.main).to_contain_text("expects the CUDA compiler to join 4 in a row")
    visitor.screenshot("true-banks")


def test_inlined_lines_and_storage_steps_mark_their_cuda(visit):
    text = PRODUCT + "bias: float32[N]\nZ[i, j] = C[i, j] + bias[j]\nY[i, j] = exp(Z[i, j])\n"
    steps = """s["Z"].compute_inline()
s.cache_read("A", "shared", ["C"])
s["A_shared"].compute_at("C", "i")
s["A_shared"].transpose("k", "i")
"""
    visitor = visit("code", Work(text, "h100", "layer", schedule=steps))
    expect(marked_by(visitor, "Formula", "+ bias").filter(has_text="bias[")).to_have_count(1)
    expect(marked_by(visitor, "Steps", "transpose").filter(has_text="Copy A to shared")).to_have_count(1)
    expect(marked_by(visitor, "Steps", "compute_inline").filter(has_text="bias[")).to_have_count(1)
    visitor.screenshot("true-marks")


@pytest.mark.parametrize("size", ["M", "N"])
def test_the_script_runs_where_an_axis_has_extent_one(visit, size):
    work = replace(TILED, sizes=((size, 1),))
    script = visit("code", work).download("Python script").path()
    run = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=child_environment(), check=False
    )
    assert (run.stderr, run.stdout.strip()) == ("", design_of(work).source.text.strip())


def test_forms_have_the_right_labels_and_open_on_accepted_values(visit):
    visitor = visit("schedule", replace(TILED, schedule=""))
    visitor.choose("Primitive", "reorder").page.get_by_role("button", name="Clear all").click()
    expect(visitor.settle().press("Add step").page.get_by_role("alert")).to_contain_text("at least two loops")
    visitor.choose("Primitive", "tile").press("Add step").choose("Primitive", "cache_read").press("Add step")
    visitor.choose("Primitive", "compute_at").choose("at loop", "j_outer").screenshot("true-form")
    expect(visitor.page.get_by_role("combobox", name="inside stage")).to_have_value("C")
    steps = """s["C"].tile("i", "j", 4, 4)
s.cache_read("A", "shared", ["C"])
s["A_shared"].compute_at("C", "j_outer")
"""
    expect(visitor.press("Add step").editor("Schedule steps")).to_have_value(steps)
    expect(visitor.page.get_by_role("alert")).to_have_count(0)


def test_compare_holds_like_against_like(visit):
    # Recordings go stale whenever the code changes, and the page must be true then too.
    naive, coalesced = (time_of(lessons()[x].experiments[0])[1] == "recorded" for x in ("naive", "coalesced"))
    basis = "On the NVIDIA H.*" if naive and coalesced else "By the model's estimate"
    visitor = visit("compare", a="lesson:naive", b="lesson:coalesced")
    expect(visitor.main).to_contain_text(re.compile(rf"{basis}, Right is [\d.]+ times as fast"))
    expect(visitor.main).to_contain_text("limited by the bandwidth of L1")
    expect(visitor.page.get_by_role("list", name="Reasons")).not_to_contain_text("shared memory")
    visitor.screenshot("true-compare-timed")

    visitor = visit("compare", replace(SAMPLES["gemm"], tf32=True), a="lesson:coalesced", b="yours")
    expect(visitor.main).to_contain_text("By the model's estimate")
    assert ("Only Left was timed on a GPU." in visitor.main.inner_text()) == coalesced
    expect(visitor.main).to_contain_text("Only in Right: float32 factors are rounded to TF32")
    expect(visitor.page.get_by_role("table", name="Figures").get_by_role("row").nth(1)).to_contain_text(
        "estimated"
    )
    visitor.screenshot("true-compare")


@pytest.mark.long
def test_a_stability_verdict_follows_from_the_schedule_s_own_findings(visit, store):
    work = replace(SAMPLES["cross_entropy"], text=SAMPLES["cross_entropy"].text.replace("4096", "2048"))
    run = store.create(design_of(work).problem, tuning.Plan(), None)
    store.add_trial(run.id, tuning.Trial(1, {}, "crashed", "It died."), [])
    store.update(run.id, status="finished")
    visitor = visit("stability", work, section="cliffs")
    page, verdict = visitor.page, visitor.page.locator(".nt-message")

    def examine(section, outcome):
        visitor.press(section).button("Run this section").click()
        expect(verdict).to_contain_text(re.compile(outcome), timeout=240_000)
        visitor.screenshot(f"true-stability-{section}")
        return verdict.evaluate("message => getComputedStyle(message).borderLeftColor")

    assert examine("Cliffs", r"Caution\. .*knob turns?: a cliff") != examine("Spread", "Skipped|Passed")
    examine("Candidates", r"Passed\.|Skipped\.")
    expect(page.get_by_role("table", name="stored")).to_contain_text("It died.")
    store.delete(run.id)
    subject = json.loads(visitor.download("Report as JSON").path().read_text())["subject"]
    assert (subject["name"], subject["sizes"]["BATCH"], subject["target"]) == ("cross_entropy", 2048, "h100")
    assert subject["formula"] == work.text
    assert subject["steps"] == design_of(work).steps
