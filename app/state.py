"""One visitor's work: what they asked for, the last of it that the compiler accepted, and their history.

state.design()                    # always lowers: .work, .program, .target, .schedule, .lowered, .source
state.change(schedule=text)       # if that is refused, state.refusal() says why and the design stays
state.open_work(Work(...))        # everything at once; then state.go("schedule")
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, NoReturn

import streamlit as st

from app import links
from app.work import Design, Work, by_knobs_or_steps, design_of
from nautilus import lang
from nautilus.errors import NautilusError
from nautilus.lang.editing import with_sizes
from nautilus.target import by_name

_MAX_UNDO = 200


@dataclass(frozen=True)
class Refusal:
    part: Literal["formula", "schedule"]
    error: NautilusError


@dataclass(frozen=True)
class Moment:
    asked: Work  # what the editors show
    accepted: Work  # what the views show
    refusal: Refusal | None = None


@dataclass
class Visit:
    now: Moment
    past: list[Moment] = field(default_factory=list)
    future: list[Moment] = field(default_factory=list)
    notices: list[NautilusError] = field(default_factory=list)


def design() -> Design:
    return design_of(_visit().now.accepted)


def asked() -> Work:
    return _visit().now.asked


def refusal() -> Refusal | None:
    return _visit().now.refusal


def change(**fields: Any) -> None:
    """Sets fields of the visitor's `Work`."""
    open_work(replace(asked(), **fields))


def open_work(work: Work) -> None:
    visit, work = _visit(), _with_sizes_written(work)
    if work != visit.now.asked:
        visit.past, visit.future = [*visit.past[-_MAX_UNDO:], visit.now], []
        _move(visit, judge(work, visit.now.accepted))


def open_formula(text: str, title: str) -> None:
    """Another operator, on the same GPU and with the same options."""
    change(text=text, title=title, sizes=(), schedule=None, knobs=())


def can_undo() -> bool:
    return bool(_visit().past)


def can_redo() -> bool:
    return bool(_visit().future)


def undo() -> None:
    if (visit := _visit()).past:
        visit.future.append(visit.now)
        _move(visit, visit.past.pop())


def redo() -> None:
    if (visit := _visit()).future:
        visit.past.append(visit.now)
        _move(visit, visit.future.pop())


def reporting(action: Callable[..., None]) -> Callable[..., None]:
    """As a callback, which cannot draw. The top of the page shows its error, once."""

    def callback(*arguments: object) -> None:
        try:
            action(*arguments)
        except NautilusError as error:
            _visit().notices.append(error)

    return callback


def take_notices() -> list[NautilusError]:
    visit = _visit()
    notices, visit.notices = visit.notices, []
    return notices


def page_file(name: str) -> Path:
    return Path(__file__).resolve().parents[1] / "pages" / f"{name}.py"


def go(page: str, **parameters: str) -> NoReturn:
    st.switch_page(page_file(page), query_params=parameters)


def address() -> dict[str, str] | None:
    """The parameters of a link to this work; None if it is too long for one."""
    work = asked()
    if work.knobs and not refusal():
        work = replace(work, schedule=design().steps)
    parameters = links.to_parameters(work)
    return parameters if sum(map(len, parameters.values())) <= links.MAX_CHARACTERS else None


def write_address() -> None:
    """Parameters that a page has set for itself stay."""
    wanted, present = address() or {}, st.query_params.to_dict()
    others = {name: value for name, value in present.items() if name not in links.PARAMETERS}
    if present != others | wanted:
        st.query_params.from_dict(others | wanted)


def judge(work: Work, accepted: Work) -> Moment:
    """Accepts `work`, or as much of it as can be, or else stays with `accepted`."""
    try:
        design_of(work)
    except NautilusError as error:
        for fallback in _with_other_schedules(work, accepted):
            with contextlib.suppress(NautilusError):
                design_of(fallback)
                return Moment(work, fallback, Refusal("schedule", error))
        return Moment(work, accepted, Refusal("formula", error))
    return Moment(work, work)


def _with_other_schedules(work: Work, accepted: Work) -> Iterator[Work]:
    yield replace(work, schedule=accepted.schedule, knobs=accepted.knobs)
    yield replace(work, schedule=None, knobs=())
    yield replace(work, schedule="", knobs=())


def _with_sizes_written(work: Work) -> Work:
    """So that the editor never shows other sizes than those in use."""
    if work.sizes:
        with contextlib.suppress(NautilusError):
            return replace(work, text=with_sizes(work.text, dict(work.sizes)), sizes=())
    return replace(work, sizes=())


def _move(visit: Visit, moment: Moment) -> None:
    if moment.accepted != visit.now.accepted:
        design_of(visit.now.accepted).abandon_compilation()
    visit.now = moment


def _visit() -> Visit:
    if "visit" not in st.session_state:
        st.session_state.visit = _arrive()
    visit: Visit = st.session_state.visit
    return visit


def _arrive() -> Visit:
    usual, notices = _first_work(), []
    work = usual
    try:
        work = links.from_parameters(st.query_params.to_dict(), usual)
        work = replace(work, target=by_name(work.target).name, disable=tuple(work.options.disable))
    except NautilusError as error:  # a GPU or an option that is unknown here need not cost the formula
        work = replace(work, target=usual.target, tf32=False, disable=())
        notices.append(error)
    return Visit(judge(by_knobs_or_steps(_with_sizes_written(work)), usual), notices=notices)


@cache
def _first_work() -> Work:
    product = next(sample for sample in lang.samples() if sample.name == "gemm")
    return Work(product.text, by_name().name, product.name)
