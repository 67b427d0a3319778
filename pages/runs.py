"""Runs: those in the store, and those that were recorded on a real GPU."""

import streamlit as st

from app.runs import lists
from app.ui import theme, widgets

st.html(theme.ASSETS / "runs.css")
widgets.header("Runs", "Every search is kept, trial by trial.", subject=False)
lists.stored_runs()
lists.recorded_runs()
