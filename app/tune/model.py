"""The tab Roofline and model: a run's leaders against the GPU's limits, and its times against estimates."""

from __future__ import annotations

import contextlib
from functools import lru_cache

import numpy as np
import streamlit as st

from app.history import Floats, History
from app.tune import figures
from app.tune.trial_charts import trial_chart
from app.ui import widgets
from app.work import Work, design_of
from nautilus import analysis
from nautilus.analysis.constants import FITTED
from nautilus.errors import NautilusError

_ROOFLINE_TRIALS = 6


def roofline_and_model(history: History) -> None:
    left, right = st.columns(2, gap="large")
    with left:
        widgets.section("[[Roofline]]", "The last few leaders. One near a slope is held back by that memory.")
        if not history.workload.flops:
            widgets.empty_state(
                "There is no arithmetic to plot",
                "This formula only moves data, so its roof is the bandwidth, as under Speed above.",
            )
        elif traffic := _leaders_traffic(history):
            trial_chart(history, figures.roofline(history, traffic), "roofline", 400)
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
        widgets.section(f"Estimated against {history.run.timing_kind}", agreement)
        trial_chart(history, figures.predicted_against_measured(history), "model", 400)


def _rank_correlation(first: Floats, second: Floats) -> float:
    """Spearman's. Equal values share the mean of their ranks."""
    ranks = [np.sort(x).searchsorted(x) + np.sort(x).searchsorted(x, "right") for x in (first, second)]
    with np.errstate(invalid="ignore"):
        return float(np.corrcoef(ranks)[0, 1])


def _leaders_traffic(history: History) -> dict[int, tuple[float, float]]:
    leaders = [int(row) + 1 for row in history.improvements[-_ROOFLINE_TRIALS:]]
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
    launches = analysis.count(design.static.module, design.target).launches
    from_l2 = sum(launch.l2_served(FITTED.l2_sharing) for launch in launches)
    return design.digest, (sum(launch.dram_bytes for launch in launches), from_l2)
