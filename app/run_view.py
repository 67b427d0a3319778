"""One tuning run, live: its figures, its plots and its winner."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import streamlit as st
from plotly.graph_objects import Figure

from app import history as histories
from app import run_controls, run_figures, run_insight, state, widgets, words
from app.gauges import Gauge, gauges
from app.history import History
from app.run_insight import trial_chart

_REFRESH_SECONDS = 1.5
_LONG_RUN = 1000  # trials, beyond which it is polled half as often
_MOST_PATIENCE = 4  # polls that a long run's new trials may wait, so that visitors do not all draw at once


class _Mark(NamedTuple):
    trials: int
    state: Hashable


def run_view(name: str) -> None:
    """Only the figures at the top are polled. The plots are drawn again when they would differ."""
    run_insight.follow_click()
    history = histories.load(name)
    drawn: _Mark | None = None
    is_long = len(history.trials) > _LONG_RUN
    patience = random.randrange(_MOST_PATIENCE + 1) * is_long

    @st.fragment(run_every=_REFRESH_SECONDS * (1 + is_long) if _is_live(history) else None)
    def status() -> None:
        nonlocal patience
        latest = histories.load(name)
        if drawn and (mark := _plot_mark(latest)) != drawn:
            if not patience or mark.state != drawn.state:
                st.rerun()
            patience -= 1
        for notice in state.take_notices():
            widgets.show_error(notice)
        run_controls.run_heading(latest)
        _summary(latest)

    status()
    if history.trials or history.run.refusals:
        _tabs(history.settled())
    elif history.run.active:
        waiting = (
            "Waiting for its turn" if history.run.status == "queued" else "Building the first candidates"
        )
        widgets.empty_state(waiting, "The run goes on by itself. You may reload this page, or leave it.")
    drawn = _plot_mark(history)


def _plot_mark(history: History) -> _Mark:
    """The tab is part of it, since a poll can overtake the run of the page that a click asked for."""
    tab = st.session_state.get("run-tab")
    return _Mark(len(history.settled().trials), (history.run.status, _is_live(history), tab))


def _is_live(history: History) -> bool:
    library = None if history.recorded else histories.library_timing(history.run)
    changing = history.run.active or bool(library and not library.done())
    return changing and bool(st.session_state.get("live", True))


def _summary(history: History) -> None:
    run, speed = history.run, history.speed
    limit = f" of {run.plan.time_limit:,.0f}" if run.plan.time_limit else ""
    failed = sum(trial.status != "ok" for trial in history.trials)
    spent = f"{run.seconds:,.0f}{limit} s" + (f", {failed:,} failed" if failed else "")
    shown = [Gauge("Trials", f"{run.trials:,} of {run.plan.trials:,}", run.progress, spent, "muted")]
    if run.best_us and run.best_trial:
        share = speed.work / run.best_us / speed.peak
        shown += [
            Gauge("Best time", words.duration(run.best_us), 0, run.timing_label, "barless"),
            Gauge(
                "Speed", speed.text(run.best_us), share, f"{share:.0%} of the [[roofline]], {history.kind}"
            ),
        ]
        if library_us := history.library_us:
            ratio = library_us / run.best_us
            shown.append(
                Gauge("Against cuBLAS", f"{ratio:.2f} ×", ratio, f"which takes {words.duration(library_us)}")
            )
        if use := histories.main_launch(history.trial(run.best_trial)):
            block = f"{use.threads} threads, {use.registers} registers, {words.size(use.shared_bytes)}"
            shown.append(
                Gauge("[[Occupancy]] of the best", f"{use.occupancy:.0%}", use.occupancy, block, "warp")
            )
    gauges(shown)
    if run.status == "failed":
        widgets.message("The run failed.", run.message, "fault")
    elif run.status == "interrupted":
        widgets.message(
            "The run's worker ended before its time.",
            "Every finished trial is kept. Resume goes on from there.",
            "caution",
        )


def _tabs(history: History) -> None:
    views: dict[str, Callable[[History], None]] = {
        "Progress": _progress,
        "Winner": run_insight.winner,
        "Knobs": run_insight.knobs,
        "Roofline and model": run_insight.limits,
        "Failures": run_insight.failures,
        "All trials": run_insight.table,
    }
    for tab, view in zip(st.tabs(list(views), key="run-tab", on_change="rerun"), views.values(), strict=True):
        if tab.open:
            with tab:
                view(history)


@dataclass(frozen=True)
class _Plotted:
    """Equal where the plots would be, so that all who watch a run share them."""

    identity: Hashable
    history: History = field(compare=False)
    rivals: list[History] = field(compare=False)


def _progress(history: History) -> None:
    rivals = [rival.settled() for rival in histories.rivals(history)]
    marks = [
        (x.name, x.run.created, x.run.active, x.run.best_trial, len(x.trials)) for x in (history, *rivals)
    ]
    trials, resources = _figures(
        _Plotted((*marks, history.run.plan.trials, history.library_us), history, rivals)
    )
    widgets.section("Every trial", "Click one, in any plot, to open its [[schedule]] in the editor.")
    trial_chart(history, trials, "progress", 235)
    guessed = any(trial.registers_estimated for trial in history.trials)
    origin = "estimated, as there was no CUDA compiler" if guessed else "the CUDA compiler's figures"
    widgets.section("What each takes from the GPU", f"For its main [[launch]]. [[Registers]] are {origin}.")
    trial_chart(history, resources, "resources", 190)


@lru_cache(maxsize=16)
def _figures(plotted: _Plotted) -> tuple[Figure, Figure]:
    return run_figures.progress(plotted.history, plotted.rivals), run_figures.speed_against_resources(
        plotted.history
    )
