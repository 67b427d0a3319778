"""The views of a design that several pages show."""

from collections.abc import Callable, Collection

import streamlit as st

from app import crosslinks, fragments, gauges, listing, pipeline, widgets, words
from app.work import Design
from nautilus import analysis
from nautilus.emulate import KernelFault
from nautilus.ir.origin import Origin


def launch_choice(design: Design) -> int | None:
    """The position of the launch on show, at first the longest; None if there is no launch."""
    launches = design.estimate.launches
    if not launches:
        widgets.empty_state("Nothing is launched", "Every output is empty, so there is no [[grid]] to show.")
        return None
    names = [launch.name for launch in launches]
    if len(names) == 1:
        return 0
    longest = max(launches, key=lambda launch: launch.time_us).name
    remembered = st.session_state.get("launch-name")
    st.session_state.launch = remembered if remembered in names else longest
    with st.container(horizontal=True, vertical_alignment="center"):
        widgets.note(f"{len(names)} [[launches]], in order:", width="content")
        chosen = st.segmented_control(
            "Launch",
            names,
            key="launch",
            required=True,
            wrap=True,
            format_func=words.markdown,
            on_change=lambda: st.session_state.update({"launch-name": st.session_state.launch}),
            label_visibility="collapsed",
            size="small",
        )
    return names.index(chosen or longest)


def special(design: Design, launch: int) -> dict[str, Callable[[Design, int], None]]:
    """By their titles, the views of what only some launches have."""
    candidates = [
        ("Fragments", fragments.has_fragments, fragments.fragments),
        ("Pipeline", pipeline.has_pipeline, pipeline.pipeline),
    ]
    return {title: view for title, applies, view in candidates if applies(design, launch)}


def resources(design: Design, position: int) -> None:
    estimate = design.estimate
    floor = analysis.workload(design.program).floor_us(design.target, design.work.tf32)
    share, detail = floor / estimate.time_us, f"[[estimated]]; [[floor|roofline]] {words.duration(floor)}"
    label = "Time" if len(estimate.launches) == 1 else "Time of all launches"
    gauges.launch_resources(
        design, position, gauges.Gauge(label, words.duration(estimate.time_us), share, detail)
    )


def loop_nest(design: Design, height: int) -> None:
    text = "\n".join(line.indented for line in design.nest) or "# no loops: every output is empty"
    listing.listing(
        text, "python", key="nest", label="Loop nest", height=height, links=crosslinks.of_nest(design)
    )


def cuda(design: Design, height: int, fault: KernelFault | None = None, launch: int = 0) -> None:
    """It opens at that launch's function, past the helpers."""
    text = design.source.text
    starts = [number for number, line in enumerate(text.split("\n")) if "__global__" in line]
    listing.listing(
        text,
        key="cuda",
        label="CUDA",
        height=height,
        links=crosslinks.of_cuda(design),
        faults=cuda_lines(design, {fault.origin, fault.other}) if fault else (),
        first_line=starts[launch] if starts else 0,
    )


def cuda_lines(design: Design, origins: Collection[Origin | None]) -> list[int]:
    """The numbers of the lines with those origins, without constants, which may stand far ahead."""
    lines = zip(design.source.text.split("\n"), design.source.origins, strict=False)
    return [
        number
        for number, (text, origin) in enumerate(lines, 1)
        if origin.stage and origin in origins and text.strip() and not text.startswith("  const int")
    ]
