"""Learn: one matrix product, made faster one idea at a time."""

import streamlit as st

from app.learn import ladder, reading, workbench
from app.learn.desk import desk_for
from app.ui import theme, widgets

st.html(theme.ASSETS / "learn.css")
widgets.header(
    "Learn", "One matrix product, made faster one idea at a time. Every schedule is live.", subject=False
)
with st.container(key="nt-classroom"):
    left, middle, right = st.columns([15, 31, 54], gap="medium")
with left:
    lesson = ladder.choose_lesson()
desk = desk_for(lesson)
with middle:
    reading.text(lesson, desk)
with right:
    workbench.figures(desk)
    workbench.views(lesson, desk)
