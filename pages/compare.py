"""Compare: any two schedules, side by side."""

import streamlit as st

from app import contenders, theme, widgets
from app.comparison import comparison

st.html(theme.ASSETS / "live.css")
widgets.header("Compare", "Two [[schedules]], and why one is faster.")
left, right = st.columns(2, gap="large")
with left:
    a = contenders.choose("a", contenders.usual_opponent)
with right:
    b = contenders.choose("b", lambda: "yours")
if a and b:
    comparison(a, b)
