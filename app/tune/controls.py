"""Starting, stopping and resuming a run, and which run the Tune page shows."""

from __future__ import annotations

import html
import os

import streamlit as st

from app import cublas, state
from app.history import History, named_runs
from app.runs.actions import status_badge
from app.ui import widgets, words
from app.work import work_of
from nautilus import runtime, tuning
from nautilus.cli.subject import CLUSTER_VARIABLE
from nautilus.errors import NautilusError
from nautilus.search import STRATEGIES
from nautilus.tuning import Plan, Run, Store

_MOST_TRIALS = 100_000
_STRATEGY_HELP = (
    "Bayesian search fits a model to the trials so far, and tries what looks fast or is uncertain. "
    "Annealing and random search are yardsticks: run one on the same task, and the curves are overlaid."
)


def shown_run() -> str | None:
    """The one that the address names, else the latest for the visitor's problem."""
    if "run" not in st.query_params:
        own = named_runs(state.design().problem)
        if not own:
            return None
        st.query_params["run"] = next(iter(own))
    return st.query_params["run"]


def start_form() -> None:
    with st.container(horizontal=True, vertical_alignment="bottom", key="nt-start"):
        st.number_input(
            "Trials",
            1,
            _MOST_TRIALS,
            128,
            32,
            key="trials",
            width=130,
            persist_state="session",
            help="A trial builds one candidate schedule and finds its time.",
        )
        st.number_input(
            "Time limit (s)",
            1,
            86_400,
            None,
            30,
            key="seconds",
            placeholder="none",
            width=130,
            persist_state="session",
        )
        st.selectbox(
            "Strategy",
            list(STRATEGIES),
            format_func=str.title,
            key="strategy",
            help=_STRATEGY_HELP,
            width=130,
            persist_state="session",
        )
        st.number_input("Seed", 0, 2**31 - 1, 0, key="seed", width=80, persist_state="session")
        st.button(
            "Start tuning",
            type="primary",
            icon=":material/play_arrow:",
            on_click=state.reporting(_start),
            disabled=state.design().target.platform != "cuda",
        )
        widgets.note(_how_trials_are_timed())


def run_heading(history: History) -> None:
    """Which run this is and how it stands, with what can be done about that."""
    run = history.run
    with st.container(horizontal=True, vertical_alignment="center"):
        about = [
            run.problem.title,
            words.sizes(run.problem.sizes),
            f"{run.plan.strategy.title()} search",
            "" if run.status == "failed" else run.message,
        ]
        details = html.escape(" · ".join(filter(None, about)))
        st.html(
            f'<div class="nt-run"><h2>{history.title}</h2>{"" if history.recorded else status_badge(run)}'
            f'<span title="{details}">{details}</span></div>'
        )
        if run.problem.key != state.design().problem.key:
            st.button(
                "Work on this formula",
                size="small",
                on_click=_adopt,
                args=(history,),
                help="This run tuned another formula, size or GPU than yours, which Start tuning would use.",
            )
        if run.active:
            st.toggle("Live", True, key="live", help="Switch off to hold the plots still.")
            st.button(
                "Stop", icon=":material/stop:", size="small", on_click=state.reporting(_stop), args=(run,)
            )
        elif not history.recorded:
            st.button(
                "Resume",
                icon=":material/resume:",
                size="small",
                on_click=state.reporting(_resume),
                args=(run,),
                help="Goes on where it ended. If its budget is spent, it gets the one above on top.",
            )


def _how_trials_are_timed() -> str:
    target = state.design().target
    if target.platform != "cuda":
        return f"Nautilus does not tune for the {target.title}. The Code page exports its schedule as it is."
    if cluster := _cluster():
        return _how_the_cluster_times(cluster, target.name)
    if gpu := tuning.LocalSite().gpu(target):
        return f"Each candidate is checked, then measured on the {gpu}."
    missing = f"The {target.title} is not the GPU here" if runtime.gpu_name() else "There is no GPU here"
    return f"{missing}, so times will be [[estimated]]."


def _cluster() -> str | None:
    """Named by whoever starts the server, and never by a visitor: Dask runs what a scheduler sends it."""
    return os.environ.get(CLUSTER_VARIABLE) or None


@st.cache_data(ttl=30, show_spinner="Asking the cluster for its GPUs")
def _how_the_cluster_times(cluster: str, target_name: str) -> str:
    try:
        gpus = tuning.cluster_gpus(cluster)
    except NautilusError as error:
        return str(error)
    for model, target in gpus.items():
        if target.name == target_name:
            return f"Each candidate is checked, then measured on the cluster's {model}."
    others = f"only {', '.join(gpus)}" if gpus else "no GPU"
    return f"The cluster has {others}, so times for {target_name} will be [[estimated]]."


def _start() -> None:
    design, chosen = state.design(), st.session_state
    by_hand = design.schedule.to_json() if design.work.schedule is not None or design.work.knobs else None
    plan = Plan(chosen.trials, chosen.seconds, chosen.seed, chosen.strategy, by_hand or None)
    store = Store()
    with tuning.open_site(_cluster()) as site:
        run = tuning.create(store, design.problem, plan, site)
    cublas.timing(run)  # before the worker takes the GPU
    st.query_params["run"] = str(tuning.detach(store, run, _cluster()).id)


def _stop(run: Run) -> None:
    tuning.stop(Store(), run.id, wait_seconds=0.5)


def _resume(run: Run) -> None:
    chosen, plan = st.session_state, run.plan
    trials = (
        run.trials + chosen.trials
        if run.trials >= plan.trials and run.status in ("finished", "failed")
        else None
    )
    out_of_time = plan.time_limit is not None and run.seconds >= plan.time_limit
    time_limit = run.seconds + chosen.seconds if out_of_time and chosen.seconds else None
    tuning.resume(Store(), run.id, trials, time_limit, _cluster())


def _adopt(history: History) -> None:
    state.open_work(work_of(history.run.problem))
