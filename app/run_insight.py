"""The closer looks at a run: its winner, its knobs, its roofline and model, its failures and its table."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import streamlit as st
from numpy.typing import NDArray
from plotly.graph_objects import Figure

from app import diff, gauges, listing, run_figures, state, widgets, words
from app import history as histories
from app.bars import Bar, bars
from app.history import Floats, History
from app.live_chart import live_chart
from app.run_controls import compare_winner, reporting
from app.run_list import download_buttons
from app.work import Design, Work, design_of
from nautilus import analysis, kernel
from nautilus.codegen.names import ascii_name
from nautilus.errors import NautilusError
from nautilus.search import Belief
from nautilus.tuning import without_numbers
from nautilus.tuning.records import Choice

_ROOFLINE_TRIALS = 6
_LEAST_FOR_BELIEF = 8
_MOST_ROWS = 12
_REFIT_GROWTH = 1.2  # a live run's belief is fitted again when its trials have grown by this factor


def trial_chart(history: History, figure: Figure, key: str, height: int) -> None:
    live_chart(figure, partial(reporting(open_trial), history), key=key, height=height, scope=history.name)


def open_trial(history: History, number: int) -> None:
    state.open_work(history.work(number))
    st.session_state.trial_opened = True


def follow_click() -> None:
    """A callback cannot change the page."""
    if st.session_state.pop("trial_opened", False):
        state.go("schedule")


def winner(history: History) -> None:
    run, number = history.run, history.run.best_trial
    if number is None or run.best_us is None:
        widgets.empty_state(
            "No winner yet", "The fastest trial's CUDA appears here as soon as one has worked."
        )
        return
    design, trial = history.design(number), history.trial(number)
    unchanged = history.is_timed_code(number, design)
    timing = f"{words.duration(run.best_us)}, {run.timing_label}." if unchanged else None
    code, facts = st.columns([11, 9], gap="medium")
    with facts:
        widgets.section(f"Trial {number}", timing or "")
        if not unchanged:
            widgets.message(
                "This code has not been timed.",
                "The schedule is the winner's, but the compiler has changed since the run.",
                "caution",
            )
        with st.container(horizontal=True):
            name = f"{ascii_name(run.problem.title)}.cu"
            st.download_button(
                "Download .cu",
                partial(_standalone, design, name, timing),
                name,
                "text/plain",
                type="primary",
                icon=":material/download:",
                on_click="ignore",
            )
            st.button("Open in the editor", on_click=reporting(open_trial), args=(history, number))
            if st.button("Compare"):
                compare_winner(history.name, run)
        if unchanged and (use := histories.main_launch(trial)):
            compiled = not trial.registers_estimated
            gauges.gauges(
                gauges.resource_gauges(
                    design.target, use.threads, use.registers, use.shared_bytes, use.spilled_bytes, compiled
                )[:3]  # its occupancy is at the top of the page
            )
        settings = "".join(f"{knob} = {value}\n" for knob, value in trial.knobs.items())
        listing.listing(
            settings or design.schedule.to_python(), "python", key="winner-knobs", label="Knobs", height=260
        )
    with code:
        listing.listing(
            design.source.text,
            key="winner-cuda",
            label="CUDA",
            height=470,
            first_line=diff.function_line(design.source.text),
        )


def _standalone(design: Design, file_name: str, timing: str | None) -> str:
    built = kernel.build(design.schedule, design.program.args, design.target, design.work.title)
    return built.standalone(file_name, timing)


@dataclass
class _Fit:
    belief: Belief | None = None
    trials: int = 0
    importance: dict[str, float] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


@lru_cache(maxsize=16)
def _fit_of(name: str, created: float) -> _Fit:
    return _Fit()


def knobs(history: History) -> None:
    searched = [trial for trial in history.trials if trial.knobs]
    timed = [trial for trial in searched if trial.time_us]
    if len(timed) < _LEAST_FOR_BELIEF:
        widgets.empty_state(
            "Too few trials to tell",
            f"After {_LEAST_FOR_BELIEF} have worked, this shows which [[knobs]] matter "
            "and what the optimizer expects of each.",
        )
        return
    fit = _fit_of(history.name, history.run.created)
    with fit.lock:
        if fit.belief is None or len(searched) > fit.trials * (_REFIT_GROWTH if history.run.active else 1):
            fit.belief = Belief([trial.knobs for trial in searched], [trial.time_us for trial in searched])
            fit.trials, fit.importance = len(searched), fit.belief.importance()
        belief, importance = fit.belief, fit.importance
    best = min(timed, key=lambda trial: trial.time_us or 0).knobs
    left, right = st.columns([2, 3], gap="large")
    with left:
        widgets.section("Which [[knobs]] matter", "Their shares of the changes in speed.")
        bars(
            [Bar(knob, share, f"{share:.0%}") for knob, share in [*importance.items()][:_MOST_ROWS]],
            "Knobs by importance",
        )
    with right:
        widgets.section(
            "What the optimizer believes", "Along one knob, with the others as in the best trial."
        )
        # The order is fixed, since a select box starts afresh when its options change.
        first = next(knob for knob in [*importance, *best] if knob in best)
        knob = (
            st.selectbox(
                "Knob",
                sorted(best),
                None,
                key="knob",
                placeholder=first,
                label_visibility="collapsed",
                width=240,
            )
            or first
        )
        choices = _choices(history, knob)
        with fit.lock:
            predictions = belief.predict([best | {knob: choice} for choice in choices])
        trial_chart(history, run_figures.belief(history, knob, choices, predictions), "belief", 370)


def _choices(history: History, knob: str) -> list[Choice]:
    choices = {trial.knobs[knob] for trial in history.trials if knob in trial.knobs}
    with contextlib.suppress(NautilusError):  # a loaded run may be for a GPU that is not known here
        choices.update(histories.work_of(history.run.problem).space.knobs.get(knob, ()))
    return sorted(choices, key=lambda choice: (isinstance(choice, str), choice))


def limits(history: History) -> None:
    left, right = st.columns(2, gap="large")
    with left:
        widgets.section("[[Roofline]]", "The last few leaders. One near a slope is held back by that memory.")
        if not histories.workload_of(history.run.problem.notation).flops:
            widgets.empty_state(
                "There is no arithmetic to plot",
                "This formula only moves data, so its roof is the bandwidth, as under Speed above.",
            )
        elif traffic := _leaders_traffic(history):
            trial_chart(history, run_figures.roofline(history, traffic), "roofline", 400)
        else:
            widgets.empty_state(
                "No trial to place",
                "None has worked, or the compiler has changed since, so that their bytes cannot be counted.",
            )
    with right:
        columns = history.columns
        both = np.isfinite(columns.time_us) & np.isfinite(columns.predicted_us)
        if history.run.gpu is None or both.sum() < 2:
            widgets.section("Estimated against measured")
            widgets.empty_state(
                "Nothing has been measured",
                "This plot holds the cost model against a real GPU. Open a recorded run to see it.",
            )
            return
        ranks = _rank_correlation(columns.time_us[both], columns.predicted_us[both])
        agreement = f"Rank correlation: {ranks:.2f} of 1." if np.isfinite(ranks) else ""
        widgets.section(f"Estimated against {history.kind}", agreement)
        trial_chart(history, run_figures.predicted_against_measured(history), "model", 400)


def _rank_correlation(first: Floats, second: Floats) -> float:
    """Spearman's. Equal values share the mean of their ranks."""
    ranks = [np.sort(x).searchsorted(x) + np.sort(x).searchsorted(x, "right") for x in (first, second)]
    with np.errstate(invalid="ignore"):
        return float(np.corrcoef(ranks)[0, 1])


def _leaders_traffic(history: History) -> dict[int, tuple[float, float]]:
    leaders = [int(row) + 1 for row in run_figures.improvements(history)[-_ROOFLINE_TRIALS:]]
    traffic = {}
    for number in dict.fromkeys([*leaders, *filter(None, [history.run.best_trial])]):
        with contextlib.suppress(NautilusError):
            digest, moved = _traffic(history.work(number))
            if digest == history.trial(number).digest:
                traffic[number] = moved
    return traffic


@lru_cache(maxsize=256)
def _traffic(work: Work) -> tuple[str, tuple[float, float]]:
    design = design_of(work)
    launches = analysis.count(design.lowered.module, design.target).launches
    moved = sum(launch.dram_bytes for launch in launches), sum(launch.l2_bytes for launch in launches)
    return histories.digest_of(design), moved


def failures(history: History) -> None:
    failed = [trial for trial in history.trials if trial.status != "ok"]
    left, right = st.columns(2, gap="large")
    with left:
        widgets.section("Refused", "The compiler ruled these candidates out at once. They cost no trial.")
        _reasons(
            Counter({(reason, ""): count for reason, count in history.run.refusals.items()}),
            "muted",
            "No candidate was refused",
        )
    with right:
        widgets.section("Failed", "Each of these cost a trial, and steers the search away.")
        _reasons(Counter((trial.reason, trial.status) for trial in failed), "fault", "No trial has failed")


def _reasons(counts: Counter[tuple[str, str]], tone: str, otherwise: str) -> None:
    """Reasons that differ only in their figures count as one, and the commonest stands for them."""
    examples: dict[tuple[str, str], tuple[str, str]] = {}
    totals: Counter[tuple[str, str]] = Counter()
    for (reason, status), count in counts.most_common():
        totals[examples.setdefault((without_numbers(reason), status), (reason, status))] += count
    rows = [
        Bar(reason, count, f"{count:,}", tone, status)
        for (reason, status), count in totals.most_common(_MOST_ROWS)
    ]
    if rest := totals.total() - sum(round(row.amount) for row in rows):
        rows.append(Bar("Other reasons", rest, f"{rest:,}", tone))
    if rows:
        bars(rows, "Reasons")
    else:
        widgets.empty_state(otherwise, "")


def table(history: History) -> None:
    columns, time = history.columns, f"{history.kind.title()} time (µs)"
    figures: dict[str, NDArray[Any]] = {
        "Trial": columns.number,
        "Status": np.array([trial.status for trial in history.trials]),
        time: columns.time_us.round(1),
        "Threads": columns.threads,
        "Registers": columns.registers,
        "Spilled (B)": columns.spilled_bytes,
        "Shared (KiB)": (columns.shared_bytes / 1024).round(1),
        "Occupancy (%)": (columns.occupancy * 100).round(),
    }
    for knob in dict.fromkeys(knob for trial in history.trials for knob in trial.knobs):
        figures.setdefault(knob, np.array([str(trial.knobs.get(knob, "")) for trial in history.trials]))
    order = np.argsort(columns.time_us)

    def chosen() -> None:
        for row in st.session_state["trial-table"].selection.rows:
            open_trial(history, int(order[row]) + 1)

    with st.container(horizontal=True, vertical_alignment="center"):
        widgets.note("The fastest first. Tick a row to open that trial in the editor.")
        download_buttons(history.name, history.run)
    st.dataframe(
        {heading: column[order] for heading, column in figures.items()},
        height=440,
        hide_index=True,
        key="trial-table",
        on_select=reporting(chosen),
        selection_mode="single-row",
        placeholder="",
    )
