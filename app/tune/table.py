"""The tab All trials."""

from __future__ import annotations

from typing import Any

import numpy as np
import streamlit as st
from numpy.typing import NDArray

from app import state
from app.history import History
from app.runs.actions import download_buttons
from app.tune.trial_charts import open_trial
from app.ui import widgets
from app.ui.glossary import knob_meaning


def table(history: History) -> None:
    columns, time = history.columns, f"{history.run.timing_kind.title()} time (µs)"
    second_times = {finalist.number: finalist.time_us for finalist in history.run.finalists}
    finals = np.array([second_times.get(trial.number, np.nan) for trial in history.trials])
    figures: dict[str, NDArray[Any]] = {
        "Trial": columns.number,
        "Status": np.array([trial.status for trial in history.trials]),
        "Result": np.array([_result(history, trial.number) for trial in history.trials]),
        time: columns.time_us.round(1),
        **({"Final time (µs)": finals.round(1)} if history.run.finalists else {}),
        "Threads": columns.threads,
        "Registers": columns.registers,
        "Spilled (B)": columns.spilled_bytes,
        "Shared (KiB)": (columns.shared_bytes / 1024).round(1),
        "Occupancy (%)": (columns.occupancy * 100).round(),
    }
    knobs = dict.fromkeys(knob for trial in history.trials for knob in trial.knobs)
    for knob in knobs:
        figures.setdefault(knob, np.array([str(trial.knobs.get(knob, "")) for trial in history.trials]))
    order = np.lexsort((columns.time_us, finals, columns.number != history.run.best_trial))

    def chosen() -> None:
        for row in st.session_state["trial-table"].selection.rows:
            open_trial(history, int(order[row]) + 1)

    again = " Finalists were timed again, in turns, and that time decides." * bool(history.run.finalists)
    widgets.note(f"The best first.{again} Tick a row to open that trial in the editor.")
    st.dataframe(
        {heading: column[order] for heading, column in figures.items()},
        column_config={knob: st.column_config.Column(help=knob_meaning(knob)) for knob in knobs},
        height=390,
        hide_index=True,
        key="trial-table",
        on_select=state.reporting(chosen),
        selection_mode="single-row",
        placeholder="",
    )
    with st.container(horizontal=True):  # below the table, since its toolbar floats above it
        download_buttons(history.name, history.run)


def _result(history: History, number: int) -> str:
    run = history.run
    if number == run.best_trial:
        return "best so far" if run.active else "winner"
    return "finalist" if any(finalist.number == number for finalist in run.finalists) else ""
