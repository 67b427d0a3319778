"""Define, Schedule, See and Code in a real browser."""

import re
from dataclasses import replace

import pytest

from app import links
from app.work import Work
from nautilus import frontends, runtime
from tests.kernels import PRODUCT, TILED_PRODUCT

expect = pytest.importorskip("playwright.sync_api").expect

TILED = Work(PRODUCT, "h100", "product", schedule=TILED_PRODUCT)
SAMPLES = {sample.name: sample.text for sample in frontends.samples()}


def text_of(visitor):
    return visitor.page.get_by_test_id("stMain")


def picked(visitor, label):
    return visitor.listing(label).locator(".line.picked")


@pytest.mark.parametrize(
    ("name", "result", "size", "dark"),
    [
        ("conv2d", "Y", (1024, 768), True),
        ("softmax", "Y", (1440, 900), False),
    ],
)
def test_a_sample_through_every_page(visit, name, result, size, dark):
    visitor = visit("define", TILED, size=size, dark=dark).press("Gallery")
    page = visitor.page
    page.locator(f".st-key-sample-{name} button").filter(visible=True).click()
    expect(visitor.editor("Formula")).to_have_value(SAMPLES[name])
    expect(page.locator(".st-key-nt-typeset .katex").last).to_contain_text(result)
    expect(page.get_by_test_id("stGraphVizChart")).to_contain_text("launch")
    assert page.locator(".katex-error").count() == 0
    visitor.settle().screenshot(f"{name}-define")

    visitor.go("Schedule")
    expect(visitor.listing("Loop nest")).to_contain_text("blockIdx.x")
    expect(visitor.listing("CUDA")).to_contain_text(f"{name}_")
    expect(text_of(visitor)).to_contain_text("compiled" if runtime.has_compiler() else "estimated")
    visitor.screenshot(f"{name}-schedule")

    visitor.go("See")
    for tab, picture in (
        ("Who computes what", "Warp"),
        ("Step through", "now"),
        ("Sectors and banks", "lane"),
    ):
        visitor.tab(tab)
        expect(page.get_by_role("img", name=picture).first).to_be_visible()
        visitor.screenshot(f"{name}-{tab}")
    expect(text_of(visitor.tab("Traffic"))).to_contain_text("DRAM")
    assert page.locator(".katex-error").count() == 0
    visitor.screenshot(f"{name}-traffic")

    visitor.go("Code").screenshot(f"{name}-code")
    page.get_by_role("radio", name="Tile IR").click()
    expect(visitor.listing("Tile IR")).to_contain_text(f"kernel {result}")
    assert text_of(visitor).evaluate("main => main.scrollWidth <= main.clientWidth")


def test_a_bad_formula_is_explained_and_kept(visit):
    visitor = visit("define", TILED)
    for text, words in (
        ("A: float32[4]\nB[i] = A[i] +* 2", "Line 2: Syntax error"),
        ("A: float32[4]\n\nB[i] = Z[i]", "Line 3: Unknown tensor Z"),
        ("A: float32[4, 4]\nB[i] = A[i]", r"Line 2: A has 2"),
        ("A: float32[4]\nB: float32[4]\nB[i] = A[i + 1]", r"Line 3: .*i \+ 1"),
        ("A: float32[4]\nB[i] = __import__('os').getpid()", "Line 2"),
    ):
        visitor.type("Formula", text)
        expect(visitor.page.get_by_role("alert")).to_contain_text(re.compile(words))
        expect(visitor.editor("Formula")).to_have_value(text)
    expect(visitor.page.locator(".editable .line.fault")).to_contain_text("getpid")
    expect(visitor.go("Code").listing("CUDA")).to_contain_text("A_shared")
    expect(text_of(visitor)).to_contain_text("was refused")
    expect(visitor.go("Define").editor("Formula")).to_have_value(text)
    expect(visitor.page).to_have_url(re.compile(links.to_parameters(replace(TILED, text=text))["formula"]))


def test_a_late_answer_undoes_neither_typing_nor_a_choice(visit):
    visitor = visit("define", TILED).hold_answers()
    editor, text = visitor.editor("Formula"), PRODUCT.replace("64, 64, 32", "40, 24, 32")
    visitor.type("Formula", PRODUCT.replace("64, 64", "40, 64")).enter("N", "24").deliver()
    expect(editor).to_have_value(text)

    first_answer = visitor.hold_answers().enter("K", "48").answers_held()
    visitor.choose("Type of A", "bfloat16").deliver(first_answer).enter("K", "16").deliver()
    text = text.replace("24, 32", "24, 16").replace("A: float32", "A: bfloat16")
    expect(editor).to_have_value(text)

    visitor.hold_answers().type("Formula", f"{text}D[i, j] = C[i, j]")
    editor.press_sequentially(" + 1")
    visitor.deliver()
    expect(visitor.page.locator(".katex").last).to_contain_text("+1")
    expect(editor).to_have_value(f"{text}D[i, j] = C[i, j] + 1")
    editor.press("7")  # and away at once
    expect(visitor.go("Code").listing("Formula")).to_contain_text("+ 17")


def test_controls_files_and_einsum_write_the_text(visit):
    visitor = visit("define", TILED)
    page = visitor.page
    visitor.enter("K", "48").choose("Type of A", "bfloat16").choose("GPU", "NVIDIA T4")
    edited = PRODUCT.replace("64, 32", "64, 48").replace("A: float32", "A: bfloat16")
    expect(visitor.editor("Formula")).to_have_value(edited)
    expect(page).to_have_url(re.compile("target=t4"))

    saved = "# für später\r\nX: f32[8]\r\nY[i] = 2 × X[i]\r\n"
    visitor.press("Open")
    page.locator("input[type=file]").set_input_files(
        {"name": "twice.nt", "mimeType": "text/plain", "buffer": saved.encode("utf-16")}
    )
    expect(visitor.editor("Formula")).to_have_value(saved.replace("\r", ""))
    page.keyboard.press("Escape")
    visitor.press("Einsum").enter("An einsum string, then Enter", "ij,j->k")
    expect(page.get_by_role("alert")).to_contain_text("k")
    visitor.enter("An einsum string, then Enter", "ij,j->i")
    expect(visitor.editor("Formula")).to_have_value(re.compile(r"\+= A\[i, j\] \* B\[j\]"))
    page.keyboard.press("Escape")
    expect(visitor.press("Undo").press("Undo").editor("Formula")).to_have_value(edited)
    expect(page.get_by_role("spinbutton", name="K", exact=True)).to_have_value("48")
    expect(visitor.press("Undo").press("Undo").page.get_by_role("combobox", name="Type of A")).to_have_value(
        "float32"
    )


def test_a_refused_schedule_keeps_the_last_good_one(visit):
    visitor = visit("schedule", replace(TILED, sizes=(("M", 4096), ("N", 4096), ("K", 4096))))
    for steps, words in (
        (TILED_PRODUCT.replace("factor=16", "factor=128"), r"Line \d+: C has too many threads"),
        (TILED_PRODUCT.replace("factor=8", "factor=4096"), r"Line \d+: C needs too much shared memory"),
        ("import os", "Line 1: This is not a schedule step"),
    ):
        visitor.type("Schedule steps", steps)
        expect(visitor.page.get_by_role("alert")).to_contain_text(re.compile(words))
        expect(visitor.editor("Schedule steps")).to_have_value(steps)
        expect(visitor.listing("Loop nest")).to_contain_text("k_inner in range(8)")
    visitor.screenshot("refusal")
    visitor.type("Schedule steps", TILED_PRODUCT.replace("factor=8", "factor=16"))
    expect(visitor.listing("CUDA")).to_contain_text("k_inner < 16")
    expect(visitor.page.get_by_role("alert")).to_have_count(0)

    visitor.page.goto(visitor.go("Code").page.url)  # the address carries the edit to a new visitor
    expect(visitor.listing("Loop nest")).to_contain_text("k_inner in range(16)")


def test_steps_by_controls_and_knobs_with_undo(visit):
    visitor = visit("schedule", replace(TILED, schedule=""))
    visitor.enter("factor", "8").press("Add step")
    visitor.choose("Primitive", "bind").choose("loop", "i_inner").choose("to", "threadIdx.x").press(
        "Add step"
    )
    steps = 's["C"].split("i", factor=8)\ns["C"].bind("i_inner", "threadIdx.x")\n'
    expect(visitor.editor("Schedule steps")).to_have_value(steps)
    expect(visitor.press("Add step").page.get_by_role("alert")).to_contain_text("i_inner")
    expect(visitor.press("Undo").listing("Loop nest")).not_to_contain_text("threadIdx.x")
    expect(visitor.press("Redo").listing("Loop nest")).to_contain_text("i_inner in range(8):  # threadIdx.x")

    visitor.tab("Knobs").page.get_by_role("slider", name="block_m").press("ArrowRight")
    expect(visitor.page).to_have_url(re.compile("knobs="))
    assert dict(visitor.work.knobs)["block_m"] == 32
    visitor.settle().screenshot("knobs")
    expect(text_of(visitor)).not_to_contain_text("replaces your steps")


def test_choosing_a_line_marks_what_belongs_to_it(visit):
    visitor = visit("code", TILED)
    visitor.listing("Loop nest").locator(".line", has_text="k_inner in").click()
    expect(picked(visitor, "CUDA").filter(has_text="for (int k_inner")).to_be_in_viewport()
    visitor.listing("Steps").locator(".line", has_text='cache_read("B", "shared"').click()
    expect(picked(visitor, "CUDA").filter(has_text="Copy B to shared")).to_have_count(1)
    expect(picked(visitor, "CUDA").filter(has_text="Copy A to shared")).to_have_count(0)
    visitor.listing("CUDA").locator(".line", has_text="Sum the terms").click()
    expect(picked(visitor, "Formula")).to_have_text("C[i, j] += A[i, k] * B[k, j]")
    expect(text_of(visitor.press("Check"))).to_contain_text("4,096 elements agree with the reference")
    visitor.screenshot("checked")
    if runtime.has_compiler():
        visitor.page.get_by_role("radio", name="PTX").click()
        expect(visitor.listing("PTX")).to_contain_text("fma.rn.f32")


def test_an_element_shows_its_thread_its_inputs_and_its_tiles(visit):
    visitor = visit("see", replace(TILED, schedule=TILED_PRODUCT + 's["C_local"].pipeline("k_outer", 2)'))
    page = visitor.page
    visitor.enter("i", "41").enter("j", "7")
    expect(text_of(visitor)).to_contain_text("C[41, 7] is written by thread 35 (warp 1, lane 3) of block 2.")
    expect(page.get_by_role("img", name="B[0…31, 7]")).to_be_visible()
    page.get_by_role("img", name="Block 2").click(position={"x": 23, "y": 17})  # its first cell
    expect(text_of(visitor)).to_contain_text("C[32, 0] is written by thread 0")
    expect(text_of(visitor.choose("Show", "Copy B to shared"))).to_contain_text("8 lanes, 4 apart")

    visitor.tab("Step through").page.get_by_role("slider", name="k_outer").press("ArrowRight")
    expect(page.get_by_role("img", name="A: 64 × 32, now [32…63, 8…15]")).to_be_visible()
    expect(page.locator(".ring").first).to_have_text("2 loadingtile 1 in use")
    page.get_by_text("Play").click()
    expect(page.get_by_role("img", name="now [32…63, 24…31]")).to_be_visible()


def test_names_stay_text(visit):
    title = "<img src=x> **b** :red[r] $x$"
    text = f"# {title}\n__n__ = 8\n_α_b_: float32[__n__, 4]\n__out__[_i_] += _α_b_[_i_, j]"
    visitor = visit("define", Work(text, "h100", title))
    expect(visitor.page.get_by_role("spinbutton", name="n")).to_have_count(1)
    for page, name in (
        ("Define", "Type of _α_b_"),
        ("Schedule", "__out__"),
        ("See", "_i_"),
        ("Code", "_α_b_"),
    ):
        expect(text_of(visitor.go(page))).to_contain_text(name)
        expect(visitor.page.locator(".nt-chips")).to_contain_text(title)
        assert text_of(visitor).locator("img, em, .katex-error").count() == 0
    download = visitor.download("Python script")
    assert re.fullmatch(r"\w+\.py", download.suggested_filename) and text in download.path().read_text()
