"""The pages on kernels that use tensor cores and the copy engine."""

import re
from dataclasses import replace

import pytest

from app.history import load_history
from app.lessons import lessons
from app.tune import landscape, model
from app.work import Work, default_knobs, design_of, work_of
from nautilus.analysis.workload import l2_peak_gb_per_s
from nautilus.tuning import Plan, Run, Store, Trial
from tests.app.browserless import VIEWS, arrive, html_of, is_drawn, listing, show
from tests.fusion.test_reduction_fusion import VARIANCE
from tests.tensor_cores import CASES, SAMPLES, kernel_for

expect = pytest.importorskip("playwright.sync_api").expect


def work_for(case):
    sample, sizes, _ = CASES[case]
    text = (SAMPLES / f"{sample}.nt").read_text(encoding="utf-8")
    return Work(text, "h100", sample, tuple(sizes.items()), schedule=kernel_for(case)._steps)


@pytest.mark.parametrize("case", ["padded", "mma", "attention"])
def test_every_view_draws(case):
    app = arrive(work_for(case))
    assert is_drawn(show(app, "schedule")) and is_drawn(show(app, "code"))
    for view in *VIEWS, "Fragments", "Pipeline":
        assert is_drawn(show(app, "see", **{"see-tab": view}))


def test_fragments_and_pipeline_are_offered_only_where_they_exist():
    for name, further in (
        ("naive", []),
        ("pipelining", ["Pipeline"]),
        ("tensor-cores", ["Fragments", "Pipeline"]),
    ):
        experiment = lessons()[name].experiment
        app = show(arrive(Work(experiment.notation, "h100", schedule=experiment.schedule)), "see")
        assert [tab.label for tab in app.tabs] == [*VIEWS, *further]


def test_a_click_chooses_a_lane_and_a_slow_load_starves_the_consumers(visit):
    visitor = visit("learn", lesson="tensor-cores").tab("Pipeline")
    page = visitor.page
    expect(page.get_by_role("group", name="Warp roles")).to_contain_text("Producer")
    stalls = page.locator(".nt-timeline .nt-waiting", has_text="A_B_full")
    expect(stalls).to_have_count(1)
    page.get_by_role("slider").press("End")
    expect(stalls.nth(1)).to_be_visible()

    visitor.press("Nor wgmma").tab("Fragments")
    expect(page.get_by_text("A_fragment[i, k_step]: r0 = [1, 2] [1, 3]")).to_be_visible()
    page.get_by_role("img", name="C_local").click(position={"x": 25, "y": 20})
    expect(page.get_by_role("heading", name="What lane 0 holds")).to_be_visible()


def sample(name, **options):
    return Work((SAMPLES / f"{name}.nt").read_text(encoding="utf-8"), "h100", name, **options)


def test_pieces_are_not_called_less_exact():
    app = show(arrive(), "compare", {"a": "lesson:coalesced", "b": "lesson:float32-in-pieces"})
    assert "Right multiplies on tensor cores" in html_of(app) and "not equally exact" not in html_of(app)


def test_a_float8_product_stays_under_the_roof_of_l2():
    work = sample("gemm_fp8")
    _, (_, from_l2) = model._traffic(work)
    design = design_of(work)
    assert from_l2 / design.first_estimate.time_us / 1e3 < l2_peak_gb_per_s(design.target)


def test_the_winner_opens_on_its_longest_launch_and_explains_the_knobs_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("NAUTILUS_HOME", str(tmp_path))
    work = sample("gemm")
    design, knobs = design_of(work), default_knobs(work)
    run = Run(0, design.problem, Plan(1), None, "finished", "", 1.0, 1.0, 1, 1, 1000.0)
    run = Store().insert(run, [(Trial(1, knobs, "ok", "", 1000.0), design.schedule.to_json())])
    app = show(arrive(work), "tune", {"run": str(run.id), "run-tab": "Winner"})
    code, shown = listing(app, "CUDA"), listing(app, "Knobs")
    assert code["text"].split("\n")[code["firstLine"] - 1].startswith("// C: a grid")
    assert "pieces = True" in shown["text"] and "thread_m" in knobs and "thread_m" not in shown["text"]
    assert len(shown["rows"]) == len(shown["text"].split("\n"))
    assert "of the roofline in pieces" in re.sub("<[^>]*>", "", html_of(app))


def test_a_run_without_pieces_gets_a_landscape_without_them():
    history = load_history("product")
    trials = [replace(x, knobs={k: v for k, v in x.knobs.items() if k != "pieces"}) for x in history.trials]
    work = work_of(replace(history.run.problem, disable=()))  # as the first release stored it
    centre, _ = landscape._centre(replace(history, trials=trials), work)
    assert default_knobs(work)["pieces"] and not dict(centre)["pieces"]


def test_fragments_count_every_product_of_pieces_and_no_thread_moves_a_tile():
    experiment = lessons()["float32-in-pieces"].experiment
    app = arrive(Work(experiment.notation, "h100", schedule=experiment.schedule))
    assert "24 instructions a warp" in html_of(show(app, "see", **{"see-tab": "Fragments"}))
    table = html_of(show(app, "learn", {"lesson": "float32-in-pieces", "lesson-tab": "Memory"}))
    assert max(map(int, re.findall(r"<td>(\d+) B</td>", table))) == 16


@pytest.mark.long
@pytest.mark.parametrize(("name", "sums"), [("gemm_int8", "in int32"), ("gemm_int4_weights", "in float32")])
def test_quantized_samples_draw(name, sums):
    app = arrive(sample(name))
    for view in *VIEWS, "Pipeline", "Fragments":
        assert is_drawn(show(app, "see", **{"see-tab": view}))
    assert sums in html_of(app)


@pytest.mark.parametrize("name", ["attention", "attention_causal"])
def test_the_derivation_keeps_the_users_names(name):
    app = arrive(sample(name))
    old, new = (rf"\text{{top}}_{{b,h,i}}^{{\,\text{{{age}}}}}" for age in ("old", "new"))
    quotients = [
        each.value for each in app.latex if rf"= \boxed{{\exp\left({old} - {new}\right)}}" in each.value
    ]
    assert len(quotients) == 2 and all(rf"S_{{b,h,i,j}} - {new}" in each for each in quotients)
    assert "16 GiB" in html_of(app) and "3 → 1" in html_of(app)


@pytest.mark.parametrize(
    ("work", "said"),
    [
        (Work(VARIANCE, "h100"), "each term would need a factor of its own"),
        (sample("attention", disable=("reduction_fusion",)), "reduction fusion is switched off"),
        (sample("attention", schedule=""), "it has no roll step"),
        (sample("gemm_bf16", disable=("tensor_cores",)), "not on tensor cores: they are switched off"),
    ],
)
def test_define_says_why_not(work, said):
    assert said in html_of(arrive(work))


def test_the_graph_of_stages_has_every_launch_and_the_stored_scores():
    (graph,) = arrive(sample("attention", disable=("reduction_fusion",))).get("graphviz_chart")
    assert re.findall(r'"launch (\d)"', graph.proto.spec) == ["1", "2", "3"]  # the maxima share the totals'
    assert '<b>S</b><br/><font point-size="10">float32' in graph.proto.spec
