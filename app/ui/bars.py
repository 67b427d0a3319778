"""Labelled horizontal bars, for labels too long for a chart's axis."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

import streamlit as st

from app.ui.widgets import with_meaning


@dataclass(frozen=True)
class Bar:
    label: str
    amount: float
    value: str
    tone: str = "accent"  # a key of theme.LEVELS, or "accent", "muted" or "fault"
    detail: str = ""
    meaning: str = ""  # of the label


def bars(rows: Sequence[Bar], label: str) -> None:
    longest = max((row.amount for row in rows), default=0) or 1
    items = (
        f'<li class="nt-{row.tone}"><span>{with_meaning(html.escape(row.label), row.meaning)} '
        f"<small>{html.escape(row.detail)}</small></span>"
        f'<div class="nt-bar"><i style="width: {row.amount / longest:.1%}"></i></div>'
        f"<b>{html.escape(row.value)}</b></li>"
        for row in rows
    )
    st.html(f'<ul class="nt-bars" aria-label="{html.escape(label)}">{"".join(items)}</ul>')
