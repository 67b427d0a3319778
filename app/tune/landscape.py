"""The tab Landscape: time over two knobs, as the cost model estimates it and as the optimizer learnt it."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, partial

import streamlit as st

from app import focus, state
from app.background import POLL_SECONDS, Job
from app.history import History, is_pieces_knob
from app.tune.heat_maps import Times, heat_map
from app.tune.terrain import Cell, Cells, Slice, survey
from app.tune.trial_charts import open_trial, open_work
from app.ui import glossary, theme, widgets, words
from app.ui.live_chart import live_chart
from app.work import Knobs, Work, default_knobs, design_of, work_of
from nautilus.errors import NautilusError
from nautilus.search import Belief, Prediction

_PLAY_SECONDS = 0.6
_MOST_FRAMES = 128  # a longer run is played several trials at a time
_HEIGHT = 340
_KEY = {
    "register-limit": "[[Register]] limit",
    "shared-limit": "[[Shared memory]] limit",
    "blocks-limit": "[[Occupancy]] changes",
    "trial": "Trial",
    "best": "Best so far",
    "latest": "Latest",
    "failed": "Failed",
}


def landscape(history: History) -> None:
    work = work_of(history.run.problem)
    try:
        knobs = work.space.knobs
    except NautilusError as error:  # a loaded run may be for a GPU that is not known here
        widgets.show_error(error)
        return
    if len(knobs) < 2 or not history.trials:
        widgets.empty_state("There is no landscape", "It takes two [[knobs]], and a trial.")
        return
    centre, whose = _centre(history, work)
    names = _by_interest(history, work, centre)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        across = _knob_choice("Across", names)
        up = _knob_choice("Up", [name for name in names if name != across])
        playing = st.toggle("Play", key="landscape-play", help="Replay the run, trial by trial.")
        widgets.note(f"Other [[knobs]] are as in {whose}. A click opens a cell or a trial on Schedule.")
    cut = Slice(work, centre, across, up)
    job = survey(cut)
    was_done = job.is_done

    @st.fragment(run_every=_PLAY_SECONDS if playing else None if was_done else 2 * POLL_SECONDS)
    def maps() -> None:
        if job.is_done != was_done or st.session_state.get("trial_opened"):
            st.rerun()
        for notice in state.take_notices():
            widgets.show_error(notice)
        if job.error:
            widgets.show_error(job.error)
        _maps(history, cut, job, _trial_choice(history, playing))

    maps()
    items = "".join(f'<li class="nt-{name}">{widgets.explained(text)}</li>' for name, text in _KEY.items())
    st.html(f'<style>{theme.asset("landscape.css")}</style><ul class="nt-map-key">{items}</ul>')
    widgets.note(
        "In each map, stronger colour is faster. A trial lies in the cell of these two knobs, whatever its "
        "others were. A * marks a cell in which other knobs had to move to fit, and a dash one where none do."
    )


def _centre(history: History, work: Work) -> tuple[Knobs, str]:
    """A run may be older than today's knobs, and its best trial may be hand-written."""
    knobs, usual = work.space.knobs, default_knobs(work)
    # A trial that has no such knob ran without pieces.
    without_pieces = dict.fromkeys(filter(is_pieces_knob, knobs), False)
    timed = (trial for trial in history.trials if trial.time_us and trial.knobs)
    for trial in sorted(timed, key=lambda trial: (trial.number != history.run.best_trial, trial.time_us))[:8]:
        own = {name: value for name, value in trial.knobs.items() if value in knobs.get(name, ())}
        point = usual | without_pieces | own
        if work.space.accepts(point):
            return tuple(point.items()), f"trial {trial.number}"
    return tuple(usual.items()), "the default schedule"


def _by_interest(history: History, work: Work, centre: Knobs) -> list[str]:
    """The longest launch's come first; of those the sizes, which meet the limits; then those that varied."""
    design, idle = design_of(replace(work, knobs=centre)), work.space.idle_knobs(dict(centre))
    longest = {"", *focus.knob_prefixes(design, design.longest_launch or 0)}

    def is_dull(name: str) -> tuple[bool, bool, bool]:
        choices, tried = work.space.knobs[name], {trial.knobs.get(name) for trial in history.trials}
        is_aside = name in idle or name.rpartition(".")[0] not in longest
        return is_aside, len(choices) < 3 or isinstance(choices[0], str), len(tried - {None}) < 2

    return sorted(work.space.knobs, key=is_dull)


def _knob_choice(label: str, names: list[str]) -> str:
    key = label.lower()
    chosen = state.choice(key) if state.choice(key) in names else names[0]
    choice = widgets.bound_choice(key, sorted(names), chosen, lambda name: state.choose({key: name}))
    st.selectbox(label, width=200, help=glossary.knob_meaning(chosen), **choice)
    return chosen


def _trial_choice(history: History, playing: bool) -> int:
    """How many trials are on show. At the end of a live run, it stays at the end."""
    last, key = len(history.trials), f"landscape-trial-{history.name}"
    shown = min(st.session_state.get(key) or last, last)
    if playing:
        shown = 1 if shown == last else min(shown + -(-last // _MOST_FRAMES), last)
        st.session_state[key] = shown

    def move(number: int) -> None:
        st.session_state[key] = None if number == last else number

    if last > 1:
        st.slider("Trials so far", 1, last, disabled=playing, **widgets.bound("replay", shown, move))
    return int(shown)


def _maps(history: History, cut: Slice, job: Job[Cells], count: int) -> None:
    is_done, cells = job.is_done, job.look()
    offered = {place: cell for place, cell in cells.items() if cell and cell.time_us}
    on_click = partial(state.reporting(_open), history, cut, offered)

    def draw(key: str, times: Times, scale: list[float]) -> None:
        figure = heat_map(history, cut, cells, times, scale, count)
        live_chart(figure, on_click, key=key, height=_HEIGHT, scope=f"{cut.across} {cut.up}")

    left, right = st.columns(2, gap="large")
    with left:
        progress = "" if is_done else f" Working it out: {len(cells)} of {len(cut.places)} cells…"
        widgets.section("[[Estimated]]", f"By the cost model, with no trial.{progress}")
        estimates = {place: cell.time_us or 0 for place, cell in offered.items()}
        times = {place: (time, f"{words.duration(time)}, estimated") for place, time in estimates.items()}
        draw("estimated-map", times, list(estimates.values()))
    with right:
        belief = _belief(_Trials(history), count)
        source = f"From the {history.run.timing_kind} times of {words.counted(count, 'trial')}."
        widgets.section("The optimizer's belief", source if belief else "It needs two trials that worked.")
        guesses = belief.predict([dict(cell.knobs) for cell in offered.values()]) if belief else []
        believed = {place: (x.time, _in_words(x)) for place, x in zip(offered, guesses, strict=False)}
        # The colours are the same in every frame, and tell the better part of the trials apart.
        timed = sorted(trial.time_us for trial in history.trials if trial.time_us)
        draw("belief-map", believed, timed[: len(timed) * 3 // 4 + 1])


def _in_words(guess: Prediction) -> str:
    time, low, high = map(words.duration, (guess.time, guess.low, guess.high))
    return f"Believed: {time}, likely from {low} to {high}"


class _Trials:
    """A history as a cache's key. A run's first trials never change."""

    def __init__(self, history: History) -> None:
        self.trials, self._key = history.trials, (history.name, history.run.created)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Trials) and self._key == other._key


@lru_cache(maxsize=256)
def _belief(run: _Trials, count: int) -> Belief | None:
    """Fitted to the first `count` trials alone, so that it knows nothing of the later ones."""
    searched = [trial for trial in run.trials[:count] if trial.knobs]
    if sum(bool(trial.time_us) for trial in searched) < 2:
        return None
    return Belief([trial.knobs for trial in searched], [trial.time_us for trial in searched])


def _open(history: History, cut: Slice, offered: dict[tuple[int, int], Cell], number: int) -> None:
    if number > 0:
        open_trial(history, number)
    elif cell := offered.get(cut.places[-1 - number]):
        open_work(history, replace(cut.work, knobs=cell.knobs))
    else:
        raise NautilusError("The search does not offer that cell.", "Choose one that has a time.")
