"""One tuning run, live: its figures, its plots and its winner."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable
from typing import NamedTuple

import streamlit as st

from app import cublas, state
from app.history import History, load_history, main_launch
from app.tune import controls
from app.tune.failures import failures
from app.tune.knobs import knobs
from app.tune.landscape import landscape
from app.tune.model import roofline_and_model
from app.tune.progress import progress
from app.tune.table import table
from app.tune.trial_charts import follow_click
from app.tune.winner import winner
from app.ui import widgets, words
from app.ui.gauges import Gauge, gauges
from nautilus.errors import ArgumentError, NautilusError

_REFRESH_SECONDS = 1.5
_LONG_RUN = 1000  # trials, beyond which it is polled half as often
_MOST_PATIENCE = 4  # polls that a long run's new trials may wait, so that visitors do not all draw at once


class _Mark(NamedTuple):
    trials: int
    state: Hashable


def run_view(name: str) -> None:
    """Only the figures at the top are polled. The plots are drawn again when they would differ."""
    follow_click()
    try:
        history = load_history(name)
    except ArgumentError as error:
        widgets.message(error.cause, "It may have been deleted. The Runs page lists the others.", "fault")
        widgets.page_link("runs", "Past and recorded runs")
        return
    drawn: _Mark | None = None
    is_long = len(history.trials) > _LONG_RUN
    patience = random.randrange(_MOST_PATIENCE + 1) * is_long

    @st.fragment(run_every=_REFRESH_SECONDS * (1 + is_long) if _is_live(history) else None)
    def status() -> None:
        nonlocal patience
        try:
            latest = load_history(name)
        except NautilusError:  # the page says why, and stops polling
            st.rerun()
        if drawn and (mark := _plot_mark(latest)) != drawn:
            if not patience or mark.state != drawn.state:
                st.rerun()
            patience -= 1
        for notice in state.take_notices():
            widgets.show_error(notice)
        controls.run_heading(latest)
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
    library = None if history.recorded else cublas.timing(history.run)
    changing = history.run.active or bool(library and not library.done())
    return changing and bool(st.session_state.get("live", True))


def _summary(history: History) -> None:
    run, speed = history.run, history.speed
    limit = f" of {run.plan.time_limit:,.0f}" if run.plan.time_limit else ""
    failed = sum(trial.status != "ok" for trial in history.trials)
    spent = f"{run.seconds:,.0f}{limit} s" + (f", {failed:,} failed" if failed else "")
    shown = [Gauge("Trials", f"{run.trials:,} of {run.plan.trials:,}", run.progress, spent, "muted")]
    if run.best_us and run.best_trial:
        best = speed.work / run.best_us
        share, roof = best / speed.peak, "[[roofline]]" + " in [[pieces]]" * history.has_pieces
        against_peak = f"of the {roof}, {run.timing_kind}"
        shown += [
            Gauge("Best time", words.duration(run.best_us), 0, run.timing_label, "barless"),
            Gauge("Speed", f"{words.number(best)} {speed.unit}", share, f"{share:.0%} {against_peak}"),
        ]
        if library_us := history.library_us:
            ratio = library_us / run.best_us
            shown.append(
                Gauge("Against cuBLAS", f"{ratio:.2f} ×", ratio, f"which takes {words.duration(library_us)}")
            )
        if use := main_launch(history.trial(run.best_trial)):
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
        "Progress": progress,
        "Winner": winner,
        "Knobs": knobs,
        "Landscape": landscape,
        "Roofline and model": roofline_and_model,
        "Failures": failures,
        "All trials": table,
    }
    for tab, view in zip(widgets.tabs(list(views), "run-tab"), views.values(), strict=True):
        if tab.open:
            with tab:
                view(history)
