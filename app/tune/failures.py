"""The tab Failures: the candidates that were refused and the trials that failed, by reason."""

from __future__ import annotations

from collections import Counter

import streamlit as st

from app.history import History
from app.ui import widgets
from app.ui.bars import Bar, bars
from nautilus.tuning import without_numbers

_MOST_ROWS = 12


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
