"""Tune: start a search, and watch it."""

import streamlit as st

from app import run_controls, theme, widgets
from app.run_view import run_view

st.html(theme.ASSETS / "live.css")
widgets.header("Tune", "Search the [[knobs]] for the fastest [[schedule]].")
run_controls.start_form()
if name := run_controls.shown_run():
    run_view(name)
else:
    widgets.empty_state(
        "This formula has not been tuned yet",
        "Start tuning, and every trial appears here as it ends. A schedule of your own becomes the first.",
    )
    widgets.page_link("runs", "Past and recorded runs")
