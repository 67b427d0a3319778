"""Code: the kernel at every level, its check, and its downloads."""

import streamlit as st

from app import exports, levels, state, widgets

widgets.header("Code", "Follow a line from the formula to the machine.")
design = state.design()
left, right = st.columns([35, 65], gap="medium")
with left:
    levels.sources(design)
with right:
    with st.container(horizontal=True, gap="xsmall"):
        exports.buttons(design)
        st.space("stretch")
        levels.check_button(design)
    with st.container():
        fault = levels.verdict(design)
    levels.code(design, height=610, fault=fault)
