"""The tab Knobs: which of them matter, and what the optimizer expects along each."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass, field
from functools import lru_cache

import streamlit as st

from app.history import History
from app.tune import figures
from app.tune.trial_charts import trial_chart
from app.ui import widgets
from app.ui.bars import Bar, bars
from app.ui.glossary import knob_meaning
from app.work import work_of
from nautilus.errors import NautilusError
from nautilus.search import Belief
from nautilus.tuning.records import Choice

_LEAST_FOR_BELIEF = 8
_MOST_ROWS = 12
_REFIT_GROWTH = 1.2  # a live run's belief is fitted again when its trials have grown by this factor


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
        rows = [Bar(x, share, f"{share:.0%}", meaning=knob_meaning(x)) for x, share in importance.items()]
        bars(rows[:_MOST_ROWS], "Knobs by importance")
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
        widgets.note(knob_meaning(knob))
        choices = _choices(history, knob)
        with fit.lock:
            predictions = belief.predict([best | {knob: choice} for choice in choices])
        trial_chart(history, figures.belief(history, knob, choices, predictions), "belief", 370)


def _choices(history: History, knob: str) -> list[Choice]:
    choices = {trial.knobs[knob] for trial in history.trials if knob in trial.knobs}
    with contextlib.suppress(NautilusError):  # a loaded run may be for a GPU that is not known here
        choices.update(work_of(history.run.problem).space.knobs.get(knob, ()))
    return sorted(choices, key=lambda choice: (isinstance(choice, str), choice))
