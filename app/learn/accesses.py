"""The tab Memory: what a warp pays for each access, as one table."""

from __future__ import annotations

import html

import streamlit as st

from app.see import memory
from app.ui import theme, widgets
from app.work import Design
from nautilus.analysis.accesses import AccessCount

_WASTEFUL = 1.2  # times the least that an access could cost


def access_table(design: Design) -> None:
    widgets.note(
        "What one [[warp]] pays for each access: [[sectors]] of global memory, or turns at the [[banks]] of "
        "shared memory. The width allows for neighbouring accesses that the CUDA compiler will join."
    )
    accesses = [access for launch in design.estimate.launches for access in launch.counts.accesses]
    if any(x.access.by_engine for x in accesses):
        widgets.note("The [[copy engine]] and wgmma reach memory by themselves, so they are not listed.")
    by_warps = (x for x in accesses if x.scope != "local" and x.requests and not x.access.by_engine)
    rows = dict.fromkeys(map(_access_row, by_warps))
    heading = "<tr><th>Access</th><th>Width a thread</th><th>Cost a warp</th><td></td></tr>"
    st.html(f'<table class="nt-table" aria-label="Accesses">{heading}{"".join(rows)}</table>')
    if rows and st.button("Draw the sectors and banks", icon=":material/grid_on:", size="small"):
        _draw_accesses(design)


def _access_row(access: AccessCount) -> str:
    unit, paid, least = "turn", access.wavefronts, access.least_wavefronts
    if access.scope == "global":
        unit, paid, least = "sector", access.sectors, access.least_sectors
    paid, least = paid / access.requests, least / access.requests
    verdict = f'<b class="nt-waste">{least:.3g} would do</b>' if paid > _WASTEFUL * least else "no waste"
    return (
        f'<tr><th><span class="nt-dot nt-{theme.LEVEL_OF_SCOPE[access.scope]}"></span>'
        f"{'Write' if access.writes else 'Read'} <code>{html.escape(access.buffer)}</code></th>"
        f"<td>{access.width} B</td><td>{paid:.3g} {unit}{'s' * (paid != 1)}</td><td>{verdict}</td></tr>"
    )


@st.dialog("What one warp touches", width="large")
def _draw_accesses(design: Design) -> None:
    memory.accesses(design, design.longest_launch or 0)
