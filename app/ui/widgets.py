"""Small pieces that every page uses. Text given to them is shown as text, whatever it holds."""

import html
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import streamlit as st
from streamlit.elements.lib.mutable_tab_container import TabContainer

from app import links, state
from app.ui import theme, words
from app.ui.glossary import CODE_WORDS, TERMS
from nautilus.errors import NautilusError

Tone = Literal["fault", "caution", "good", "plain"]

_TERM = re.compile(r"\[\[(?P<shown>[^\]|]+)(?:\|(?P<term>[^\]]+))?\]\]")
_EDITORS = {"formula": "Define", "schedule": "Schedule"}
_LEVEL_OF_TERM = {
    "grid": "grid", "global memory": "grid", "block": "block", "shared memory": "block",
    "warp": "warp", "thread": "thread", "register": "thread",
}  # fmt: skip


@dataclass(frozen=True)
class Fact:
    label: str  # may name [[terms]]
    value: str
    detail: str = ""


@dataclass
class _Control:
    widget: str  # its key
    number: int
    value: Any
    on_change: Callable[[Any], None]

    def hear(self, value: Any) -> None:
        if value != self.value:
            self.value = value
            self.on_change(value)


def header(title: str, purpose: str, *, subject: bool = True) -> None:
    """The top of a page. With `subject`, it says which work is on show, and whether that lags the editors."""
    with st.container():  # so that a message moves nothing below, which would lose the focus
        if subject:
            with st.container(key="nt-busy"), st.spinner("Finding a schedule…", show_time=True):
                state.design()
        st.html(
            f'<div class="nt-header"><div><h1>{html.escape(title)}</h1><p>{explained(purpose)}</p></div>'
            f'<div class="nt-chips">{_chips() if subject else ""}</div></div>'
        )
        for notice in state.take_notices():
            show_error(notice)
        if subject and (refusal := state.refusal()) and title != (editor := _EDITORS[refusal.part]):
            headline = f"The {refusal.part} on the {editor} page was refused, so this shows {refusal.shown}."
            message(headline, str(refusal.error), "caution")
        if not links.fits(links.write_document(state.portable())):
            message(
                "This work is too long for an address, so this browser keeps it.",
                "A reload finds it, but a link will not open elsewhere.",
                "caution",
            )


def _chips() -> str:
    design = state.design()
    work = design.work
    kind = "schedule from knobs" if work.knobs else "automatic schedule"
    kind = kind if work.schedule is None else "edited schedule"
    caveat = "not run on AMD hardware" if design.target.platform == "hip" else ""
    kind = work.origin or (kind if design.schedule.trace else "plain loop nest")
    parts = (work.title, words.sizes(design.program.sizes), design.target.title, caveat, kind)
    return "".join(f'<span title="{part}">{part}</span>' for part in map(html.escape, parts) if part)


def show_error(error: NautilusError, after: str = "") -> None:
    place = "" if error.line is None else f"Line {error.line}: "
    message(place + error.cause, f"{error.remedy} {after}".strip(), "fault")


def message(headline: str, detail: str = "", tone: Tone = "plain") -> None:
    role = "alert" if tone == "fault" else "status"
    text = f"<strong>{html.escape(headline)}</strong> {html.escape(detail)}"
    st.html(f'<div class="nt-message nt-{tone}" role="{role}">{text}</div>')


def empty_state(headline: str, advice: str) -> None:
    st.html(f'<div class="nt-empty"><strong>{html.escape(headline)}</strong><p>{explained(advice)}</p></div>')


def section(title: str, explanation: str = "") -> None:
    st.html(f'<div class="nt-section"><h2>{explained(title)}</h2><span>{explained(explanation)}</span></div>')


def note(text: str, width: Literal["stretch", "content"] = "stretch") -> None:
    """A quiet sentence. `[[warp]]`, `[[warps]]` or `[[its threads|thread]]` explains a term on hover."""
    st.html(f'<p class="nt-note">{explained(text)}</p>', width=width)


def facts(items: Iterable[Fact]) -> None:
    """A row of figures that wraps to fit."""
    cells = (
        f"<div><dt>{explained(fact.label)}</dt><dd>{html.escape(fact.value)}</dd>"
        f"<small>{explained(fact.detail)}</small></div>"
        for fact in items
    )
    st.html(f'<dl class="nt-facts">{"".join(cells)}</dl>')


def bound(key: str, value: Any, on_change: Callable[[Any], None], argument: str = "value") -> dict[str, Any]:
    """Arguments for a widget that shows `value`, and reports the visitor's changes.

    The browser sends every widget's value with each request, and may be some answers behind. So a value is
    never written into a widget, where it would undo a choice made meanwhile. One that has changed elsewhere
    gets a new widget, and the old one is no longer heard.
    """
    controls: dict[str, _Control] = st.session_state.setdefault("controls", {})
    last = controls.get(key)
    number = last.number + (last.value != value) if last else 0
    controls[key] = control = _Control(f"{key}-{number}", number, value, on_change)
    return {argument: value, "key": control.widget, "on_change": hear_controls}


def hear_controls() -> None:
    """Reports each bound widget that differs from what it last reported. Every run starts with this, since a
    request that overtakes another cancels its callbacks."""
    for control in list(st.session_state.get("controls", {}).values()):
        if (chosen := st.session_state.get(control.widget, control.value)) != control.value:
            state.reporting(control.hear)(chosen)


def bound_choice(
    key: str, options: Iterable[Any], value: Any, on_change: Callable[[Any], None]
) -> dict[str, Any]:
    """Likewise for a select box, which is blank where `value` is not among its options."""
    options = list(options)
    arguments = bound(key, value if value in options else None, on_change, "index")
    return arguments | {"options": options, "index": options.index(value) if value in options else None}


def tabs(labels: Sequence[str], key: str, usual: str = "") -> Sequence[TabContainer]:
    """The document remembers which is open, as the choice `key`. Draw only in the one that is `.open`.

    Until one is chosen, `usual` is open, or else the first.
    """
    usual = usual or labels[0]

    def remember() -> None:
        label = st.session_state[key]
        state.choose({key: None if label == usual else label})

    if key not in st.session_state:
        st.session_state[key] = state.choice(key) if state.choice(key) in labels else usual
    containers = st.tabs(labels, key=key, on_change=remember)
    remember()
    return containers


def file_input(label: str, on_file: Callable[[str, bytes], None], key: str, **options: Any) -> None:
    """Hands over a file's name and content, and is then empty again."""
    taken = st.session_state.get(f"{key}-taken", 0)

    def take() -> None:
        if st.session_state.get(f"{key}-taken", 0) == taken and (file := st.session_state[f"{key}-{taken}"]):
            st.session_state[f"{key}-taken"] = taken + 1
            on_file(file.name, file.getvalue())

    st.file_uploader(label, key=f"{key}-{taken}", on_change=state.reporting(take), **options)


def history_buttons() -> None:
    st.button(
        "Undo",
        key="history-undo",
        icon=":material/undo:",
        on_click=state.reporting(state.undo),
        disabled=not state.can_undo(),
        size="small",
    )
    st.button(
        "Redo",
        key="history-redo",
        icon=":material/redo:",
        on_click=state.reporting(state.redo),
        disabled=not state.can_redo(),
        size="small",
    )


def page_link(page: str, label: str) -> None:
    arrow = ":material/arrow_forward:"
    st.page_link(state.page_file(page), label=words.markdown(label), icon=arrow, icon_position="right")


def explainer() -> None:
    """Once a page. It draws the cards in which the words of listings explain themselves."""
    terms = [(pattern, term, TERMS[term]) for pattern, term in CODE_WORDS.items()]
    theme.component("explainer")(key="explainer", data={"terms": terms})


def explained(text: str) -> str:
    """As HTML, with its [[terms]] explained."""
    return _TERM.sub(_explain, html.escape(text))


def _explain(match: re.Match[str]) -> str:
    wanted = match["term"] or match["shown"]
    spellings = (form.removesuffix(ending) for form in (wanted, wanted.lower()) for ending in ("", "s", "es"))
    term = next((spelling for spelling in spellings if spelling in TERMS), None)
    if term is None:
        return match[0]
    return with_meaning(match["shown"], TERMS[term], _LEVEL_OF_TERM.get(term))


def with_meaning(markup: str, meaning: str, level: str | None = None) -> str:
    """HTML that shows its meaning, if it has one, when the pointer rests on it."""
    classes = f"nt-term nt-level nt-{level}" if level else "nt-term"
    opening = f'<span class="{classes}" tabindex="0" data-meaning="{html.escape(meaning)}">'
    return f"{opening}{markup}</span>" if meaning else markup
