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


def table(history: History) -> None:
    columns, time = history.columns, f"{history.run.timing_kind.title()} time (µs)"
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
        on_select=state.reporting(chosen),
        selection_mode="single-row",
        placeholder="",
    )
