"""The Schedule page's controls: the steps as text, and the automatic schedule's knobs."""

from functools import partial

import streamlit as st

from app import crosslinks, glossary, listing, state, widgets, words
from app.work import default_knobs
from nautilus.errors import NautilusError

_STARTS = {"The automatic schedule": None, "The plain loop nest": ""}
_TUNED = "The best tuned schedule"


def toolbar() -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        st.menu_button("Start from", [*_STARTS, _TUNED], key="start", on_click=_start_from, size="small")
        st.space("stretch")
        widgets.history_buttons()


def _start_from() -> None:
    if st.session_state.start != _TUNED:
        state.change(schedule=_STARTS[st.session_state.start], knobs=())
        return
    from nautilus.tuning import best_stored

    design = state.design()
    try:
        if not (stored := best_stored(design.program, design.target, design.work.options)):
            raise NautilusError("This formula has not been tuned for this GPU.", "The Tune page does that.")
        state.change(schedule=stored.schedule.to_python(), knobs=())
    except NautilusError as error:
        state.notify(error)


def current_text() -> str:
    asked = state.asked().schedule
    return state.design().schedule.to_python() if asked is None else asked


def editor(height: int) -> None:
    text, refusal = current_text(), state.refusal()
    refused = refusal is not None and refusal.part == "schedule" and state.asked().schedule is not None
    line = refusal.error.line if refusal and refused else None
    listing.editor(
        text,
        lambda text: state.change(schedule=text, knobs=()),
        key="steps",
        label="Schedule steps",
        height=height,
        faults=[line] if line else [],
        links=crosslinks.of_steps(text) if text == state.design().steps else (),
        placeholder='# One thread does it all. Add steps, such as\ns["C"].split("i", factor=32)',
    )


def refusal() -> None:
    if (refused := state.refusal()) and refused.part == "schedule":
        widgets.show_error(refused.error, "The views show the last good schedule.")


def knobs() -> None:
    work, space = state.asked(), state.design().work.space
    if not space.knobs:
        widgets.empty_state("No knobs", "The automatic [[schedule]] has no choice to make here.")
        return
    chosen = {name: value for name, value in work.knobs if value in space.knobs.get(name, ())}
    point = default_knobs(state.design().work) | chosen

    def turn(name: str, value: int | str | bool) -> None:
        state.change(schedule=None, knobs=tuple((point | {name: value}).items()))

    replaces = " Moving one replaces your steps; Undo brings them back." * (work.schedule is not None)
    widgets.note(f"[[Knobs]] write the automatic schedule's steps.{replaces}")
    with st.grid(2, min_column_width=150, gap=("xsmall", "medium"), vertical_alignment="center"):
        for name, choices in space.knobs.items():
            label, bound = (
                words.markdown(name),
                widgets.bound(f"knob-{name}", point[name], partial(turn, name)),
            )
            bound["help"] = glossary.KNOBS.get(name.rpartition(".")[2])
            if isinstance(choices[0], bool):
                st.toggle(label, **bound)
            elif all(isinstance(choice, int) for choice in choices):
                st.select_slider(label, choices, **bound)
            else:
                st.selectbox(label, choices, **bound)
