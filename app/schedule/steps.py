"""The Schedule page's controls: the steps as text, and the automatic schedule's knobs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import streamlit as st

from app import focus, state
from app.source import crosslinks, listings
from app.ui import glossary, listing, widgets, words
from app.work import default_knobs
from nautilus.auto.rules.rule import Choice
from nautilus.errors import NautilusError
from nautilus.tuning import best_stored

_STARTS = {"The automatic schedule": None, "The plain loop nest": ""}
_TUNED = "The best tuned schedule"
_LONG = 16  # steps


def toolbar() -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        starts = [*_STARTS, _TUNED]
        st.menu_button("Start from", starts, key="start", on_click=state.reporting(_start_from), size="small")
        st.space("stretch")
        widgets.history_buttons()


def _start_from() -> None:
    design, start = state.design(), st.session_state.start
    if start != _TUNED:
        state.change(schedule=_STARTS[start], knobs=())
    elif stored := best_stored(design.program, design.target, design.work.options):
        origin = f"run {stored.run.id}, trial {stored.run.best_trial}"
        state.change(schedule=stored.schedule.to_python(), knobs=(), origin=origin)
    else:
        raise NautilusError("This formula has not been tuned for this GPU.", "The Tune page does that.")


def current_text() -> str:
    asked = state.asked().schedule
    return state.design().schedule.to_python() if asked is None else asked


def editor(part: int | None, height: int) -> None:
    """It has all the steps, and opens at those of the launch `part`."""
    text, refusal = current_text(), state.refusal()
    own = () if refusal or part is None else listings.step_lines(state.design(), part)
    refused = refusal is not None and refusal.part == "schedule" and state.asked().schedule is not None
    line = refusal.error.line if refusal and refused else None
    listing.editor(
        text,
        "schedule",
        key="steps",
        label="Schedule steps",
        height=height,
        faults=[line] if line else [],
        links=crosslinks.of_steps(text) if text == state.design().steps else (),
        rows=listings.explained_steps(state.design()) if text == state.design().steps else None,
        first_line=min(own, default=1),
        placeholder='# One thread does it all. Add steps, such as\ns["C"].split("i", factor=32)',
    )


def usual_tab() -> str:
    """A long schedule opens folded, unless the visitor is writing it."""
    work = state.asked()
    is_given = work.schedule is None or bool(work.origin)
    return "Outline" if is_given and len(state.design().schedule.trace) > _LONG else "Steps"


def refusal() -> None:
    if (refused := state.refusal()) and refused.part == "schedule":
        widgets.show_error(refused.error, f"The views show {refused.shown}.")


def knobs(part: int | None) -> None:
    """With `part`, each launch's are folded, but for that one's."""
    space = state.design().work.space
    if not space.knobs:
        widgets.empty_state("No knobs", "The automatic [[schedule]] has no choice to make here.")
        return
    usual = default_knobs(state.design().work)

    def present() -> dict[str, int | str | bool]:
        chosen = state.asked().knobs
        rest = {name: choices[0] for name, choices in space.knobs.items()} if chosen else usual
        return rest | {name: value for name, value in chosen if value in space.knobs.get(name, ())}

    def turn(name: str, value: int | str | bool) -> None:
        state.change(schedule=None, knobs=tuple(space.turned(present(), name, value).items()))

    def controls(names: Iterable[str]) -> None:
        with st.grid(2, min_column_width=150, gap=("xsmall", "medium"), vertical_alignment="center"):
            for name in names:
                _knob(name, space.knobs[name], point[name], partial(turn, name))

    work, point = state.asked(), present()
    replaces = " Moving one replaces your steps; Undo brings them back." * (work.schedule is not None)
    widgets.note(f"[[Knobs]] write the automatic schedule's steps.{replaces}")
    idle = space.idle_knobs(point)
    in_use = [name for name in space.knobs if name not in idle]
    if part is None:
        controls(in_use)
        return
    by_launch: dict[str, list[str]] = {}
    for name in in_use:
        by_launch.setdefault(name.rpartition(".")[0], []).append(name)
    controls(by_launch.pop("", ()))
    design = state.design()
    own = focus.knob_prefixes(design, part)
    if by_launch and own.isdisjoint(by_launch):
        widgets.note(
            f"{design.launch_names[part]} has no knobs of its own. Only the longest [[launches]] do."
        )
    for launch in sorted(by_launch, key=lambda name: name not in own):
        key = f"knobs-of-{launch}-{part}"
        fold = st.expander(words.markdown(launch), expanded=launch in own, key=key, on_change="rerun")
        if fold.open:
            with fold:
                controls(by_launch[launch])


def _knob(name: str, choices: Sequence[Choice], value: Choice, on_change: Callable[[Choice], None]) -> None:
    key, label, meaning = f"knob-{name}", words.markdown(name), glossary.knob_meaning(name)
    if isinstance(choices[0], bool):
        st.toggle(label, help=meaning, **widgets.bound(key, value, on_change))
    elif all(isinstance(choice, int) for choice in choices):
        st.select_slider(label, choices, help=meaning, **widgets.bound(key, value, on_change))
    else:
        st.selectbox(label, help=meaning, **widgets.bound_choice(key, choices, value, on_change))
