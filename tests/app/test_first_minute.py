"""What a newcomer meets: a short schedule, long ones in groups, and words that explain themselves."""

import re
from dataclasses import replace

import pytest

from app import links, starter
from app.document import judge
from app.schedule.groups import groups
from app.source import effects
from app.work import Work, design_of
from nautilus import frontends
from nautilus.schedule import Schedule
from nautilus.target import CUDA_NAMES, HIP_NAMES
from tests.app.browserless import arrive, listing, show
from tests.kernels import PRODUCT, TILED_PRODUCT

expect = pytest.importorskip("playwright.sync_api").expect

SAMPLES = {sample.name: sample.text for sample in frontends.samples()}
FIRST, STOCK = starter.first_work(), starter.stock_work()
TWO_LAUNCHES = Work(
    PRODUCT.replace("64, 64, 32", "512, 512, 500"),
    "h100",
    schedule='s.pad("A", [1, 8], ["C"])\ns["A_padded"].bind("i", "blockIdx.x")\ns["C"].unroll("k")',
)


def purposes(text, steps):
    schedule = Schedule.from_python(frontends.parse(text).outputs, steps)
    found = {str(schedule.trace[step]): x.purpose.title for x in groups(schedule) for step in x.steps}
    return [found[str(step)] for step in schedule.trace]


def test_only_an_empty_address_opens_on_the_starter():
    assert links.read_document({})[0].work == FIRST
    for address in ({"v": "1"}, {"lesson": "naive"}, {"target": STOCK.target}):
        assert links.read_document(address)[0].work == STOCK


@pytest.mark.parametrize("target", [*CUDA_NAMES, *HIP_NAMES])
def test_the_starter_is_one_launch_on_every_gpu(target):
    assert len(design_of(replace(FIRST, target=target)).lowered.module.launches) == 1


@pytest.mark.parametrize(
    ("old", "new", "stays"),
    [
        ("512, 512, 512", "100, 30, 7", True),
        ("# Matrix", "# My", True),
        ("B[k, j]", "B[k, ", True),
        ("B[k, j]", "B[k, j] * 2", False),
        ("A: float32", "A: float16", False),
    ],
)
def test_the_starter_gives_way_to_the_automatic_schedule_with_another_formula(old, new, stays):
    asked = judge(FIRST.changed(text=FIRST.text.replace(old, new).replace("512", "64")), (FIRST,)).asked
    assert (asked.schedule, asked.origin) == ((starter.STEPS, starter.ORIGIN) if stays else (None, ""))


def test_a_step_s_group_follows_from_what_becomes_of_its_loops_and_not_from_their_names():
    steps = {
        "s.cache_write(C, local)": "accumulate",
        "s[C].split(i, 16, names=[thread, block])": "block tile",
        "s[C].split(block, 2, names=[a, b])": "thread tile",
        "s.cache_read(A, shared, [C_local])": "stage operands",
        "s[C].bind(a, threadIdx.x)": "thread tile",
        "s[C_local].split(k, 8)": "reduction tile",
        "s[C].bind(thread, blockIdx.x)": "block tile",
        "s[C].unroll(b)": "inner loops",
        "s[A_shared].compute_at(C_local, k_outer)": "stage operands",
        "s[C_local].compute_at(C, a)": "accumulate",
        "s[C_local].pipeline(k_outer)": "pipeline",
    }
    assert purposes(PRODUCT, "\n".join(steps)) == list(steps.values())


@pytest.mark.long
@pytest.mark.parametrize("name", ["attention", "column_sum", "gemm", "gemm_bf16", "layernorm"])
def test_each_step_is_in_one_group_and_shows_its_loops(name):
    design = design_of(Work(SAMPLES[name], "h100"))
    trace, found = design.schedule.trace, groups(design.schedule)
    assert sorted(step for group in found for step in group.steps) == list(range(len(trace)))
    for step, note in zip(trace, effects.notes(design), strict=True):
        assert note.word == step.primitive and note.meaning
        if step.primitive in ("split", "fuse", "bind", "compute_at", "cache_write", "pipeline", "swizzle"):
            assert any(changed for _, changed in note.after), step


def test_a_note_marks_the_lines_that_its_step_changes():
    split, bind = effects.notes(
        design_of(Work(PRODUCT, "h100", schedule="s[C].split(j, 8); s[C].bind(i, blockIdx.x)"))
    )

    def changed(excerpt):
        return [line.strip() for line, is_changed in excerpt if is_changed]

    assert changed(split.before) == ["for j in range(64):"]
    assert changed(split.after) == ["for j_outer in range(8):", "for j_inner in range(8):"]
    assert changed(bind.after) == ["for i in range(64):  # blockIdx.x"]


@pytest.mark.parametrize(
    ("level", "start"),
    [("CUDA", "// C: a grid"), ("Tile IR", "kernel C "), ("Thread IR", r"launch C\(")],
)
def test_code_opens_on_the_launch_that_takes_the_time(level, start):
    app = show(arrive(TWO_LAUNCHES), "code", level=level)
    shown, nest = listing(app, level), listing(app, "Loop nest")
    assert re.match(start, shown["text"].split("\n", shown["firstLine"] - 1)[-1])
    assert nest["firstLine"] == 4  # past the copy's two loops and its statement


@pytest.mark.parametrize(
    ("size", "dark"), [((1440, 900), False), pytest.param((1024, 768), True, marks=pytest.mark.long)]
)
def test_a_first_visit_sees_the_tiles_and_a_short_schedule_that_explains_itself(visit, size, dark):
    visitor = visit(size=size, dark=dark)
    page, card = visitor.page, visitor.page.get_by_role("tooltip")
    expect(visitor.main).to_contain_text("One launch, from a schedule of 12 steps")
    expect(page.get_by_role("img", name="16 × 16 in 8 warps")).to_be_in_viewport(ratio=1)
    visitor.screenshot(f"first-define-{size[0]}")

    editor = visitor.go("Schedule").editor("Schedule steps")
    expect(editor).to_have_value(starter.STEPS)
    visitor.screenshot(f"first-schedule-{size[0]}")
    page.locator(".editable .noted", has_text="tile").hover(force=True)
    expect(card).to_contain_text(re.compile(r"Splits two loops.*Before.*for i in.*After.*for i_outer in"))
    expect(card).to_be_in_viewport(ratio=1)
    visitor.screenshot(f"first-card-{size[0]}")
    visitor.listing("Loop nest").get_by_text("blockIdx.y").hover()
    expect(card).to_contain_text("block · Threads that run together")
    for key in ("Control+End", "ArrowUp", "F1"):
        editor.press(key)
    expect(card).to_contain_text("compute_at · Computes this stage inside")
    editor.press("Escape")
    expect(card).to_have_count(0)


def test_a_long_schedule_opens_folded_and_a_typed_one_folds_too(visit):
    visitor = visit("schedule", replace(STOCK, disable=("pieces",)))
    outline, stage = visitor.listing("Outline"), visitor.button("stage operands")
    expect(outline.locator(".noted").filter(visible=True)).to_have_count(0)
    visitor.screenshot("outline")
    stage.click()
    expect(stage).to_have_attribute("aria-expanded", "true")
    expect(outline.locator(".noted").filter(visible=True).first).to_have_text("cache_operands")
    expect(visitor.listing("CUDA").locator(".line.picked").filter(has_text="shared").first).to_be_attached()
    visitor.screenshot("outline-open")

    visitor = visit("schedule", Work(PRODUCT, "h100", schedule=TILED_PRODUCT))
    expect(visitor.editor("Schedule steps")).to_be_visible()
    visitor.tab("Outline").button("block tile").press("Enter")
    expect(outline.get_by_text('split("i", factor=32')).to_be_visible()
    expect(outline.get_by_text('split("i_rest"')).to_be_hidden()
