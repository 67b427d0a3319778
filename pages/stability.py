"""Stability: whether the schedule stays right and fast when shapes, knobs and GPUs change."""

import streamlit as st

from app import state
from app.stability.report import stability_report
from app.ui import theme, widgets

st.html(theme.ASSETS / "stability.css")
widgets.header("Stability", "Does this [[schedule]] stay right and fast on other shapes and other GPUs?")
stability_report(state.design())
