"""The tab Progress: every trial's speed, and what it takes from the GPU."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache

from plotly.graph_objects import Figure

from app.history import History, rivals_of
from app.tune import figures
from app.tune.trial_charts import trial_chart
from app.ui import widgets


@dataclass(frozen=True)
class _Plotted:
    """Equal where the plots would be, so that all who watch a run share them."""

    identity: Hashable
    history: History = field(compare=False)
    rivals: list[History] = field(compare=False)


def progress(history: History) -> None:
    rivals = [rival.settled() for rival in rivals_of(history)]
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
    history = plotted.history
    return figures.progress(history, plotted.rivals), figures.speed_against_resources(history)
