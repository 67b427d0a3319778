"""Learn: one matrix product, made faster one idea at a time."""

import streamlit as st

from app import classroom, ladder, theme, widgets

st.html(theme.ASSETS / "live.css")
widgets.header(
    "Learn", "One matrix product, made faster one idea at a time. Every schedule is live.", subject=False
)
with st.container(key="nt-classroom"):
    steps, reading, workbench = st.columns([15, 31, 54], gap="medium")
with steps:
    lesson = ladder.choose_lesson()
desk = classroom.desk_for(lesson)
with reading:
    classroom.text(lesson, desk)
with workbench:
    classroom.figures(desk)
    classroom.views(lesson, desk)
