"""Stability: whether the schedule stays right and fast when shapes, knobs and GPUs change."""

import streamlit as st

from app import state, theme, widgets
from app.stability import stability_report

st.html(theme.ASSETS / "live.css")
st.html(theme.ASSETS / "stability.css")
widgets.header("Stability", "Does this [[schedule]] stay right and fast on other shapes and other GPUs?")
stability_report(state.design())
