"""Compare: any two schedules, side by side."""

import streamlit as st

from app.compare import contenders
from app.compare.comparison import comparison
from app.ui import theme, widgets

st.html(theme.ASSETS / "compare.css")
widgets.header("Compare", "Two [[schedules]], and why one is faster.")
left, right = st.columns(2, gap="large")
with left:
    a = contenders.choose("a", contenders.usual_opponent)
with right:
    b = contenders.choose("b", lambda: "yours")
if a and b:
    comparison(a, b)
