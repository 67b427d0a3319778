"""The pages on kernels that use tensor cores and the copy engine."""

import pytest

from app.lessons import lessons
from app.work import Work
from tests.app.browserless import VIEWS, arrive, html_of, is_drawn, show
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
    assert all(f'"launch {number}"' in graph.proto.spec for number in (1, 2, 3, 4))
    assert '<b>S</b><br/><font point-size="10">float32' in graph.proto.spec
