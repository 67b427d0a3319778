"""Runs: those in the store, and those that were recorded on a real GPU."""

import streamlit as st

from app import run_list, theme, widgets

st.html(theme.ASSETS / "live.css")
widgets.header("Runs", "Every search is kept, trial by trial.", subject=False)
run_list.stored_runs()
run_list.recorded_runs()
