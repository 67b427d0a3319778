"""Which stages are stored and which fused: a sentence for each, and what the visitor's last change did."""

import contextlib
from collections.abc import Mapping
from functools import partial

import streamlit as st

from app import state
from app.ui import widgets, words
from app.ui.widgets import Fact
from app.work import Design, design_of
from nautilus import auto
from nautilus.errors import NautilusError

_MOST_LISTED = 12


def move(name: str, is_stored: bool) -> dict[str, object]:
    """The edit that a click on one of the stage's edges makes."""
    return {"field": f"stage:{name}", "value": "fuse" if is_stored else "store", "choices": {"moved": name}}


def decisions(design: Design, stored: Mapping[str, bool]) -> None:
    """`stored` says of each stage that is no output whether it is in global memory."""
    work = design.work
    if not stored:
        return
    widgets.note("Click an arrow out of a stage, or a button below, to store or fuse that stage.")
    if (moved := state.choice("moved")) in stored and moved in (*work.store, *work.fuse):
        _effect(design, moved)
    is_default = work.schedule is None and not work.knobs
    found = auto.decisions(work.space) if is_default else {}
    listed = list(stored)[:_MOST_LISTED]
    for name in listed + [moved] * (moved in stored and moved not in listed):
        sentence = f"This schedule {'stores' if stored[name] else 'fuses'} {name}."
        if decision := found.get(name):
            in_part = f"The reduction in {name} is stored, and its readers do the rest of its formula."
            sentence = in_part if stored[name] > decision.is_stored else decision.sentence
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            st.button(
                f"{'Fuse' if stored[name] else 'Store'} {words.markdown(name)}",
                key=f"once-move-{name}-{stored[name]}",
                help=None if is_default else "This replaces your steps. Undo brings them back.",
                on_click=state.reporting(partial(_move, name, stored[name])),
            )
            widgets.note(sentence)
    if work.store or work.fuse:
        st.button(
            "Let the compiler decide", on_click=state.reporting(partial(state.change, store=(), fuse=()))
        )


def _move(name: str, is_stored: bool) -> None:
    state.open_work(state.asked().placing(name, stored=not is_stored))
    state.choose({"moved": name})


def _effect(design: Design, name: str) -> None:
    is_stored = name in design.work.store
    with contextlib.suppress(NautilusError):
        other = design_of(design.work.placing(name, stored=not is_stored))
        without = f"with {name} {'fused' if is_stored else 'stored'}"
        now, then = _figures(design), _figures(other)
        widgets.facts(Fact(label, value, f"{then[label]} {without}") for label, value in now.items())


def _figures(design: Design) -> dict[str, str]:
    estimate = design.first_estimate
    traffic = sum(launch.counts.dram_bytes * launch.counts.calls for launch in estimate.launches)
    return {
        "Estimated time": words.duration(estimate.time_us),
        "Estimated DRAM traffic": words.size(traffic),
        "Workspace": words.size(design.static.module.workspace_bytes),
    }
