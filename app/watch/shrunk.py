"""Says how the kernel that is played differs from the real one."""

import html

import streamlit as st

from app.ui import widgets
from nautilus.watch import Miniature


def summary(small: Miniature) -> None:
    if not (small.sizes or small.steps):
        widgets.note("This very kernel, run in the [[emulator]] on small whole numbers.")
        return
    sizes = ", ".join(
        f"{name} = {new}" if name else f"{new} in place of {old}" for name, old, new in small.sizes
    )
    kept = {step.primitive for step in small.schedule.trace}
    lost = sorted({old.primitive for old, new in small.steps if new is None})
    named = (f"some {primitive} steps" if primitive in kept else primitive for primitive in lost)
    steps = f"without {' and '.join(named)}" if lost else "with the same steps"
    shrunk = f"Shrunk to {sizes}" if sizes else "Shrunk to smaller tiles"
    widgets.note(f"{shrunk}, {steps}, and run in the [[emulator]].")
    with st.popover("What was shrunk", width="content"):
        rows = [(f"{name or 'size'} = {old}", f"{name or 'size'} = {new}") for name, old, new in small.sizes]
        rows += [
            (str(old), str(new or "left out: it does not work at this size")) for old, new in small.steps
        ]
        cells = ("".join(f'<td class="nt-step">{html.escape(text)}</td>' for text in row) for row in rows)
        body = "".join(f"<tr>{row}</tr>" for row in cells)
        st.html(
            f'<table class="nt-table"><tr><th>The real kernel</th><th>The one played</th></tr>{body}</table>'
        )
        widgets.note("Nothing else differs. The CUDA in the player is compiled from these numbers.")
