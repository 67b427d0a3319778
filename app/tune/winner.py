"""The tab Winner: the best trial's code, its knobs and its download."""

from __future__ import annotations

from functools import partial

import streamlit as st

from app import state
from app.history import History, main_launch
from app.runs.actions import compare_winner
from app.source.exports import cuda_file
from app.tune.trial_charts import open_trial
from app.ui import diff, gauges, glossary, listing, widgets, words
from app.work import Design
from nautilus import tuning
from nautilus.codegen.names import ascii_name
from nautilus.tuning import Trial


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
    risks = tuning.objections(run.problem, design.schedule)
    code, facts = st.columns([11, 9], gap="medium")
    with facts:
        widgets.section(f"Trial {number}", timing or "")
        if risks:
            widgets.message(
                "This schedule may change results, so it is not reused.", " ".join(risks), "caution"
            )
        elif not unchanged:
            widgets.message(
                "This code has not been timed.",
                "The schedule is the winner's, but the compiler has changed since the run.",
                "caution",
            )
        with st.container(horizontal=True):
            name = f"{ascii_name(run.problem.title)}.cu"
            st.download_button(
                "Download .cu",
                partial(cuda_file, design, name, timing),
                name,
                "text/plain",
                type="primary",
                icon=":material/download:",
                on_click="ignore",
                disabled=bool(risks) and trial.source != "hand-written",
            )
            st.button("Open in the editor", on_click=state.reporting(open_trial), args=(history, number))
            if st.button("Compare"):
                compare_winner(history.name, run)
        if unchanged and (use := main_launch(trial)):
            compiled = not trial.registers_estimated
            gauges.gauges(
                gauges.resource_gauges(
                    design.target, use.threads, use.registers, use.shared_bytes, use.spilled_bytes, compiled
                )[:3]  # its occupancy is at the top of the page
            )
        _knobs(design, trial)
    with code:
        listing.listing(
            design.source.text,
            key="winner-cuda",
            label="CUDA",
            height=470,
            first_line=diff.function_line(design.source.text, design.longest_launch or 0),
        )


def _knobs(design: Design, trial: Trial) -> None:
    """Those that had a part in it; or its steps, if it was written by hand."""
    space = design.work.space
    is_of_today = trial.knobs.keys() == space.knobs.keys() and space.accepts(trial.knobs)
    idle = space.idle_knobs(trial.knobs) if is_of_today else set()
    names = [name for name in trial.knobs if name not in idle]
    text = "".join(f"{name} = {trial.knobs[name]}\n" for name in names) or design.schedule.to_python()
    notes = (listing.Note(name.rpartition(".")[2], glossary.knob_meaning(name)) for name in names)
    rows = {line: listing.Row(note=note) for line, note in enumerate(notes, 1) if note.meaning}
    listing.listing(text, "python", key="winner-knobs", label="Knobs", height=260, rows=rows)
