"""Tune, Runs and Compare, in a real browser."""

import csv
import io
import json
import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from app import recordings
from app.work import Work
from nautilus import lang, tuning
from tests.app.made_up import GPU, made_up_run

SAMPLES = {sample.name: sample.text for sample in lang.samples()}
WORKS = {
    "product": Work(SAMPLES["gemm"], "h100", "product", (("M", 256), ("N", 256), ("K", 128))),
    "convolution": Work(SAMPLES["conv2d"], "h100", "convolution", (("N", 2), ("C", 16), ("F", 32))),
    "softmax": Work(SAMPLES["softmax"], "h100", "softmax", (("M", 512), ("N", 1024))),
}
MARKUP = "=1+1 <img src=x> **b** %{x} [[warp]] :red[r]"


@pytest.fixture
def store(server):
    store = tuning.Store(server.home)
    yield store
    for run in store.runs():
        if run.active:  # after a failure
            tuning.stop(store, run.id)


def tab(visitor, name):
    visitor.page.get_by_role("tab", name=name).click()
    return visitor.settle()


def fill(visitor, label, value):
    field = visitor.page.get_by_role("spinbutton", name=label, exact=True)
    field.fill(str(value))
    field.press("Enter")
    visitor.settle()


def text_of(download):
    return download.path().read_text(encoding="utf-8-sig")


def test_a_run_is_started_reloaded_stopped_resumed_and_exported(visit, store):
    visitor = visit("tune", replace(WORKS["product"], sizes=(("M", 128), ("N", 128), ("K", 64))))
    page = visitor.page
    expect(page.get_by_text("has not been tuned yet")).to_be_visible()
    fill(visitor, "Trials", 5000)
    visitor.press("Start tuning")
    expect(page.get_by_text("Best time")).to_be_visible(timeout=120_000)
    run = store.runs()[0]

    page.reload()
    expect(page.get_by_role("heading", name=f"Run {run.id}", exact=True)).to_be_visible()
    expect(page.locator(".nt-badge")).to_have_text("running")
    expect(page.locator(".nt-facts")).to_contain_text(run.timing_label)
    expect(page.locator(".st-key-progress")).to_contain_text(run.timing)
    seen = page.locator(".nt-facts dd").first.inner_text()
    plot = page.locator(".st-key-progress .js-plotly-plot").element_handle()
    drawn = page.locator(".st-key-progress .point").count()
    expect(page.locator(".nt-facts dd").first).not_to_have_text(seen)
    expect(page.locator(".st-key-progress .point")).not_to_have_count(drawn)
    assert plot.evaluate("plot => plot.isConnected")  # so it did not blink, and kept any zoom
    visitor.screenshot("tune-live")

    page.get_by_role("button", name="Stop").last.click()
    expect(page.locator(".nt-badge")).to_have_text("stopped")
    kept = store.trials(run.id)
    visitor.press("Resume")
    expect(page.locator(".nt-badge")).to_have_text("running")
    tuning.stop(store, run.id)
    expect(page.locator(".nt-badge")).to_have_text("stopped")
    assert store.trials(run.id)[: len(kept)] == kept

    expect(tab(visitor, "Winner").listing("CUDA")).to_contain_text("__global__")
    exported = text_of(visitor.download("Download .cu"))
    assert "product_launch" in exported and run.timing_label in exported


@pytest.mark.parametrize("name", WORKS)
def test_every_view_of_a_measured_run(visit, store, name):
    made_up_run(store, WORKS[name], strategy="random")
    run = made_up_run(
        store, WORKS[name], refusals={"A block has 2048 threads.": 3, "A block has 4096 threads.": 1}
    )
    visitor = visit("tune", WORKS[name])
    page = visitor.page
    expect(page.locator(".nt-facts")).to_contain_text(f"measured on {GPU}")
    expect(page.locator(".st-key-progress .legend")).to_contain_text(f"Random, run {run.id - 1}")
    expect(page.locator(".st-key-resources")).to_contain_text("limit 255")

    expect(tab(visitor, "Knobs").page.locator(".st-key-belief")).to_contain_text("Uncertainty")
    expect(tab(visitor, "Roofline").page.locator(".st-key-roofline")).to_contain_text("DRAM roof")
    expect(page.get_by_text("Rank correlation: 1.00")).to_be_visible()
    reasons = tab(visitor, "Failures").page.get_by_role("list", name="Reasons")
    expect(reasons).to_have_text([re.compile(r"2048 threads\.\s*4$"), re.compile(r"wrong\s*2$")])

    tab(visitor, "Winner").press("Compare")
    expect(page.get_by_role("table", name="Figures")).to_contain_text(f"18.3 µs, measured on {GPU}")
    expect(page.get_by_role("list", name="Reasons")).not_to_be_empty()
    expect(page.get_by_role("region", name="CUDA diff")).to_contain_text("__global__")


def test_a_recorded_run_says_so_and_has_the_library_and_its_rival(visit):
    gpu = recordings.runs()["product"].run.gpu
    visitor = visit("runs")
    row = visitor.page.locator(".st-key-nt-row-product")
    expect(row).to_contain_text(f"recorded on {gpu}")
    row.get_by_role("button", name="Open").click()
    expect(visitor.page.locator(".st-key-progress .legend")).to_contain_text(re.compile("Random.*cuBLAS"))
    expect(visitor.page.locator(".nt-facts")).to_contain_text(f"recorded on {gpu}")


def test_a_click_on_a_trial_opens_it_in_the_editor(visit, store):
    run = made_up_run(store, WORKS["product"])
    visitor = visit("tune", run=run.id)
    point = visitor.page.locator(".st-key-progress .scatter").first.locator(".point").nth(2)
    point.hover(force=True)
    point.click(force=True)
    visitor.page.get_by_role("heading", name="Schedule", exact=True, level=1).wait_for()
    steps = tuning.replay(run.problem, store.trace(run.id, 3)).to_python()
    expect(visitor.settle().editor("Schedule steps")).to_have_value(steps)


def test_a_time_is_not_shown_for_code_that_has_changed(visit, store):
    run = made_up_run(store, WORKS["product"], best_trial=11)  # whose digest is of no code at all
    visitor = tab(visit("tune", run=run.id), "Winner")
    expect(visitor.page.get_by_text("This code has not been timed.")).to_be_visible()
    assert GPU not in text_of(visitor.download("Download .cu"))
    visitor.press("Compare")
    expect(visitor.page.get_by_role("table", name="Figures")).not_to_contain_text(GPU)


def test_a_run_is_saved_deleted_and_loaded_and_its_text_stays_text(visit, store, tmp_path):
    run = made_up_run(store, replace(WORKS["softmax"], title=MARKUP), reason=MARKUP, message=MARKUP)
    visitor = visit("runs")
    page = visitor.page
    expect(page.locator(f".st-key-nt-row-{run.id}")).to_contain_text(MARKUP)
    visitor.press("More")
    rows = list(csv.DictReader(io.StringIO(text_of(visitor.download("Trials as CSV")))))
    assert len(rows) == 12 and rows[4]["reason"] == f"'{MARKUP}"
    saved = json.loads(text_of(visitor.download("Save the run")))
    visitor.press("Delete").press("Delete for good")
    expect(page.locator(f".st-key-nt-row-{run.id}")).to_have_count(0)

    for trial in saved["trials"]:
        trial["knobs"][MARKUP] = f"{MARKUP}{trial['number'] % 2}"
    for content, outcome in (
        (json.dumps(saved)[:500], "The run file is damaged"),
        (json.dumps(saved), "Loaded as run"),
    ):
        (tmp_path / "run.json").write_text(content)
        page.keyboard.press("Escape")
        visitor.press("Load a run")
        page.locator("input[type=file]").set_input_files(tmp_path / "run.json")
        expect(page.get_by_text(outcome)).to_be_visible()
    page.keyboard.press("Escape")

    visitor.settle().press("Open")
    expect(page.locator(".nt-facts")).to_contain_text(f"recorded on {GPU}")
    expect(page.locator(".nt-run")).to_contain_text(f"Bayesian search · {MARKUP}")
    expect(tab(visitor, "Failures").page.get_by_role("list", name="Reasons")).to_contain_text(MARKUP)
    tab(visitor, "Knobs").choose("Knob", "=1+1")
    expect(page.locator(".st-key-belief .xtitle")).to_have_text(MARKUP)
    expect(page.locator(".st-key-belief .xtick").first).to_have_text(f"{MARKUP}0")
    assert page.locator("img[src=x]").count() == 0


def test_two_schedules_are_compared_and_a_refusal_keeps_the_text(visit):
    visitor = visit("compare", a="lesson:naive", b="lesson:coalesced")
    page = visitor.page
    expect(page.get_by_role("list", name="Reasons")).to_contain_text("sectors")
    marks = tab(visitor, "Schedule").page.get_by_role("region", name="Schedule diff").locator(".nt-b mark")
    expect(marks).to_have_text(["y", "x"])

    tab(visitor, "Occupancy curves").choose("GPU", "NVIDIA T4")
    for label, value in (("Threads a block", 256), ("Registers a thread", 128)):
        fill(visitor, label, value)
    expect(page.get_by_text("2 such blocks: 50%")).to_contain_text("limited by its registers")

    visitor.choose("Schedule B", "A schedule that you type").type("Steps of B", 's["C"].split("z", factor=2)')
    expect(page.get_by_role("alert")).to_contain_text("Line 1")
    expect(visitor.editor("Steps of B")).to_have_value('s["C"].split("z", factor=2)')


@pytest.mark.parametrize(
    ("page", "parameters"), [("tune", {"run": "<b>"}), ("compare", {"a": "trial:999999:1"})]
)
def test_an_address_that_names_no_run_says_so(visit, page, parameters):
    expect(visit(page, **parameters).page.get_by_role("alert")).to_contain_text("There is no run")
