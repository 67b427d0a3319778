"""What a formula says and asks for: its mathematics and its work."""

import streamlit as st

from app import focus
from app.ui import widgets, words
from app.ui.widgets import Fact
from app.work import Design
from nautilus import algebra

_MOST_FORMULAS = 24
_LONGEST_LATEX = 20_000


def typeset(design: Design, part: int | None) -> None:
    """The formulas of the launch `part`, or else all."""
    program = design.program
    stages = program.stages if part is None else focus.formulas(design, part)
    scope = f"For this [[launch]]: {len(stages):,} of the {len(program.stages):,} [[stages]]."
    widgets.section("Formula", "" if part is None else scope)
    with st.container(border=True, key="nt-typeset", gap=None):
        for tensor in stages[:_MOST_FORMULAS]:
            show_latex(algebra.latex(tensor, program.names), program.names[tensor])
        if len(stages) > _MOST_FORMULAS:
            widgets.note(f"… and {len(stages) - _MOST_FORMULAS} more stages.")


def show_latex(text: str, name: str) -> None:
    if len(text) <= _LONGEST_LATEX:
        st.latex(text, width="content")
    else:
        widgets.note(f"The formula of {name} is too long to typeset.")


def workload(design: Design) -> None:
    work = design.workload
    roofline = work.roofline(design.target, design.work.tf32, pieces=design.is_in_pieces)
    balance = roofline.peak_flops / roofline.peak_bytes
    is_cached = roofline.peak_bytes > 1e9 * design.target.dram_gb_per_s
    widgets.facts(
        [
            Fact(
                "[[Arithmetic|FLOP]]",
                words.operations(work.flops),
                f"{words.duration(roofline.compute_us)} at the peak"
                + ", in [[pieces]]" * design.is_in_pieces,
            ),
            Fact(
                "[[Least bytes]]",
                words.size(work.least_bytes),
                f"{words.duration(roofline.memory_us)} at the peak" + ", with [[L2]]'s help" * is_cached,
            ),
            Fact(
                "[[Intensity]]",
                f"{words.number(work.intensity)} FLOP/B",
                f"the GPU balances at {words.number(balance)}",
            ),
            Fact("[[Roofline]] floor", words.duration(roofline.floor_us), f"set by {roofline.limiter}"),
        ]
    )
