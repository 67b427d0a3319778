"""A lesson's text, with its question, the buttons that load its variants, and the answer."""

from __future__ import annotations

import html
import re

import streamlit as st

from app.learn.desk import Desk, time_of
from app.lessons import Lesson
from app.ui import words
from app.ui.bars import Bar, bars


def text(lesson: Lesson, desk: Desk) -> None:
    st.html(f'<h2 class="nt-lesson">{html.escape(lesson.title)}</h2>')
    _prose(lesson.explanation)
    with st.container(key="nt-question"):
        _prose(f"**Try it.** {lesson.question}")
        with st.container(horizontal=True, gap="xsmall"):
            for experiment in lesson.experiments:
                st.button(
                    experiment.label,
                    on_click=desk.attempt,
                    args=(experiment,),
                    type="primary" if experiment == desk.asked else "secondary",
                    size="small",
                )
        answer = st.expander("The answer", key=f"answer-{lesson.name}", type="compact", on_change="rerun")
        if answer.open:
            with answer:
                _prose(lesson.answer)
                _times(lesson)


def _prose(markdown: str) -> None:
    st.markdown(re.sub(r"\s×\s", "\u00a0×\u00a0", markdown))  # a shape stays on one line


def _times(lesson: Lesson) -> None:
    rows = []
    for experiment in lesson.experiments:
        time_us, kind = time_of(experiment)
        rows.append(
            Bar(experiment.label, time_us or 0, words.duration(time_us) if time_us else "", detail=kind)
        )
    bars(rows, "Times")
