"""The Code page's views: every level of the lowering, and the emulator's check."""

from functools import lru_cache

import streamlit as st

from app import crosslinks, gauges, glossary, listing, views, widgets, words
from app.work import Design
from nautilus import emulate
from nautilus.emulate import KernelFault
from nautilus.errors import CheckError, CompileError, LimitError

_MOST_CHECKED_BYTES = 2**31  # the emulator shares the server's memory with every visitor
_MEANINGS = {
    "Tile IR": "One [[block]]'s program: [[tiles]] and their [[layouts]], with no [[barriers]] yet.",
    "Thread IR": "One [[thread]]'s program. Each later pass only rewrites it.",
    "CUDA": "Click a line to mark where it came from.",
    "PTX": glossary.TERMS["PTX"],
    "SASS": glossary.TERMS["SASS"],
}


def sources(design: Design) -> None:
    widgets.section("Formula", "Click any line to mark its CUDA.")
    listing.listing(
        design.work.text,
        "python",
        key="formula-view",
        label="Formula",
        height=135,
        links=crosslinks.of_formula(design),
    )
    widgets.section("Steps")
    steps = design.steps or "# no steps: the plain loop nest"
    listing.listing(
        steps, "python", key="steps-view", label="Steps", height=215, links=crosslinks.of_steps(steps)
    )
    widgets.section("Loop nest")
    views.loop_nest(design, height=255)


def check_button(design: Design) -> None:
    if st.button("Check", icon=":material/fact_check:", help=glossary.TERMS["emulator"], size="small"):
        st.session_state.checked = design.work
        st.session_state.level = "CUDA"


def verdict(design: Design) -> KernelFault | None:
    """Shows the check's result, if the visitor asked for that of this design."""
    if st.session_state.get("checked") != design.work:
        return None
    with st.spinner("Running the kernel on the CPU, thread by thread…"):
        result = check_of(design)
    if isinstance(result, str):
        widgets.message("The emulator found no fault.", result, "good")
    elif isinstance(result, LimitError):
        widgets.message(f"Not checked. {result.cause}", result.remedy, "caution")
    else:
        widgets.show_error(result)
    return result if isinstance(result, KernelFault) else None


def code(design: Design, height: int, fault: KernelFault | None) -> None:
    passes = {name: text for name, text in design.lowered.snapshots.items() if name != "Loop nest"}
    levels = [*passes, "CUDA", "PTX", "SASS"]
    st.session_state.setdefault("level", "CUDA")
    level = (
        st.segmented_control(
            "Level", levels, key="level", required=True, wrap=True, label_visibility="collapsed", size="small"
        )
        or "CUDA"
    )
    widgets.note(_MEANINGS.get(level, "Thread IR after this pass."))
    if level == "CUDA":
        views.cuda(design, height, fault)
    elif level in passes:
        listing.listing(passes[level](), "python", key=f"level-{level}", label=level, height=height)
    elif not design.compilation().done():
        gauges.await_compiler(design)
        widgets.empty_state("Compiling…", "This takes about a second.")
    else:
        try:
            listing.listing(
                _machine_code(design, level), "asm", key=f"level-{level}", label=level, height=height
            )
        except CompileError as error:
            widgets.empty_state(error.cause, error.remedy)


@lru_cache(maxsize=8)
def _machine_code(design: Design, level: str) -> str:
    compiled = design.compilation().result()
    if (text := compiled.ptx if level == "PTX" else compiled.sass()) is None:
        raise CompileError(
            "SASS needs nvdisasm, which is not on the PATH.", "It comes with the CUDA toolkit."
        )
    return text


@lru_cache(maxsize=32)
def check_of(design: Design) -> str | CheckError | LimitError:
    module = design.lowered.module
    if (size := sum(buffer.nbytes for buffer in module.args) + module.workspace_bytes) > _MOST_CHECKED_BYTES:
        cause = (
            f"The tensors take {words.size(size)}, and the limit here is {words.size(_MOST_CHECKED_BYTES)}."
        )
        return LimitError(cause, "Check the same schedule at smaller sizes.")
    try:
        return emulate.check(design.program, module, design.work.tf32)
    except (CheckError, LimitError) as error:
        return error.with_traceback(None)  # whose frames hold the arrays
