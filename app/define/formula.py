"""The Define page's controls. Sizes and types are written into the text, so that the text says everything."""

from functools import partial
from pathlib import PurePath

import streamlit as st

from app import focus, state
from app.define import gradient
from app.titles import MAX_TITLE
from app.ui import fields, listing, widgets, words
from nautilus import frontends
from nautilus.auto import FEATURES
from nautilus.errors import NautilusError
from nautilus.frontends.notation.editing import declared_types, literal_sizes, with_types
from nautilus.ir import dtypes
from nautilus.ir.sizes import Size
from nautilus.target import CUDA_NAMES, HIP_NAMES, by_name

_MOST_CONTROLS = 16  # of each kind
_LARGEST_INPUT = 2**53 - 1  # that a browser holds exactly
_ROUNDING_OPTIONS = ("tf32", "atomics", "strict")
_ROUNDINGS = {
    "Usual": set[str](),
    "TF32": {"tf32"},
    "Atomics": {"atomics"},
    "TF32, atomics": {"tf32", "atomics"},
    "Strict": {"strict"},
}
SUMMARY = """\
M, N = 64, 32                # constants
X: float32[M, N]             # declared, never assigned: an input
at: int32[M]
total[i] += X[i, j]          # += sums over the indices not on the left
top[i] = max(X[i, j] for j in range(N))    # or sum, prod, min, argmax
picked[i] = X[i, at[i]]      # data may be a subscript
E[i, j] = exp(X[i, j] - top[i]) if j <= i else 0
mean[()] += total[i] / M     # a scalar
T = dynamic(100, max=4096)   # given at run time; typically 100
slot: int32[T]
seen: inout[int32[M]]        # updated in place
seen[slot[t]] += 1           # a scatter
# What is assigned and never read is an output.
"""


def toolbar() -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall", key="nt-toolbar"):
        if st.button("Gallery", icon=":material/grid_view:", size="small"):
            _gallery()
        with st.popover("Open", icon=":material/folder_open:", size="small"):
            widgets.file_input("A formula in a .nt file", _open_file, "formula-file", max_upload_size=1)
        with st.popover("Einsum", icon=":material/functions:", size="small"):
            label, on_enter = "An einsum string, then Enter", state.reporting(_open_einsum)
            st.text_input(label, key="einsum", placeholder="bik,bkj->bij", on_change=on_enter)
        gradient.button()
        gradient.way_back()
        st.space("stretch")
        widgets.history_buttons()


def editor(part: int | None) -> None:
    """It marks the formulas of the launch `part`."""
    refusal = state.refusal()
    marked = [] if refusal or part is None else focus.formulas(state.design(), part)
    line = refusal.error.line if refusal and refusal.part == "formula" else None
    listing.editor(
        state.asked().text,
        "formula",
        key="formula",
        label="Formula",
        height=282,
        faults=[line] if line else [],
        marked=[tensor.line for tensor in marked if tensor.line],
        placeholder="A: float32[64, 32]\nrow_sum[i] += A[i, j]",
    )
    if refusal and refusal.part == "formula":
        widgets.show_error(refusal.error, f"The views show {refusal.shown}.")


def sizes_and_types(part: int | None) -> None:
    """They wait only while the text is past reading. A size that is refused can be corrected here.

    With `part`, the types are those of that launch's tensors.
    """
    text, waiting = state.asked().text, False
    try:
        sizes = literal_sizes(text)
    except NautilusError:
        text, waiting = state.design().work.text, True
        sizes = literal_sizes(text)

    def set_type(name: str, dtype: str) -> None:
        state.change(text=with_types(state.asked().text, {name: dtype}))

    dynamic = {size.name: size for size in state.design().program.dynamic}
    sizes = {name: sizes.get(name, size.typical) for name, size in dynamic.items()} | sizes
    types = declared_types(text)
    if part is not None:
        near = {tensor.name for tensor in focus.tensors(state.design(), part)}
        types = {name: dtype for name, dtype in types.items() if name in near}
    widgets.section("Sizes and types", "They are written into the text.")
    with st.container(horizontal=True, gap="xsmall", vertical_alignment="bottom"):
        for name, size in [pair for pair in sizes.items() if abs(pair[1]) <= _LARGEST_INPUT][:_MOST_CONTROLS]:
            _size_box(name, size, dynamic.get(name), waiting)
        for name, dtype in list(types.items())[:_MOST_CONTROLS]:
            bound = widgets.bound_choice(f"type-{name}", dtypes.ALL, dtype, partial(set_type, name))
            width = 150 if dtype in dtypes.FLOAT8 else 112  # their names are long
            st.selectbox(f"Type of {words.markdown(name)}", width=width, disabled=waiting, **bound)


def _size_box(name: str, value: int | float, dynamic: Size | None, disabled: bool) -> None:
    box = partial(fields.text, field=f"size:{name}", value=str(value), type="number", disabled=disabled)
    if dynamic is None:
        box(name, width=84, min="", max="", step="1" if isinstance(value, int) else "any")
        return
    least, most, step = dynamic.lo, dynamic.hi, dynamic.multiple_of
    span = f"from {least:,} to {most:,}" + f" in multiples of {step}" * (step > 1)
    explanation = f"A call may give any {name} {span}. Schedules, pictures and estimates are for this one."
    box(f"Typical {name}", width=112, explanation=explanation, min=least, max=most, step=step)


def target_and_options() -> None:
    work = state.asked()
    targets = dict.fromkeys([*CUDA_NAMES, *HIP_NAMES, by_name().name])
    chosen = {option for option in _ROUNDING_OPTIONS if getattr(work, option)}
    numerics = next((name for name, options in _ROUNDINGS.items() if options == chosen), "Usual")

    def set_numerics(name: str) -> None:
        state.change(**{option: option in _ROUNDINGS[name] for option in _ROUNDING_OPTIONS})

    widgets.section("Target")
    with st.container(horizontal=True, gap="xsmall"):
        st.selectbox(
            "GPU",
            format_func=lambda name: by_name(name).title,
            help="It need not be in this machine. AMD's get HIP, which has not been run on AMD hardware.",
            width=215,
            **widgets.bound_choice("target", targets, work.target, lambda name: state.change(target=name)),
        )
        st.selectbox(
            "Rounding",
            help="Usual lets a schedule reorder sums and fuse a product with a sum. TF32 also lets tensor "
            "cores round float32 operands to 10 bits. Atomics lets a scatter add floats in any order, "
            "so that the last bits change from run to run. Strict allows none of that.",
            width=130,
            **widgets.bound_choice("numerics", _ROUNDINGS, numerics, set_numerics),
        )
        st.multiselect(
            "Do without",
            FEATURES,
            placeholder="Nothing",
            help="Switch a feature off to see what it is worth.\n\n"
            + "\n".join(f"- `{name}`: {meaning}" for name, meaning in FEATURES.items()),
            width=162,
            **widgets.bound(
                "disable",
                [name for name in work.disable if name in FEATURES],
                lambda names: state.change(disable=tuple(sorted(names))),
                "default",
            ),
        )
        explanation = "Of the kernel, its files and its runs."
        fields.text("Name", "name", work.title, width=130, explanation=explanation, maxLength=MAX_TITLE)


def summary() -> None:
    listing.listing(SUMMARY, "python", key="summary", label="The notation in brief")


@st.dialog("Gallery", width="large")
def _gallery() -> None:
    with st.grid(min_column_width=230, gap="xsmall", key="nt-gallery"):
        for sample in frontends.samples():
            label = f"**{words.markdown(sample.name)}** {words.markdown(sample.summary)}"
            if st.button(label, key=f"sample-{sample.name}", width="stretch", wrap=True):
                state.open_formula(sample.text, sample.name)
                st.rerun()


def _open_file(name: str, content: bytes) -> None:
    state.open_formula(frontends.decode(content), PurePath(name).stem[:MAX_TITLE] or "kernel")


def _open_einsum() -> None:
    if equation := st.session_state.einsum.strip():
        state.open_formula(frontends.einsum_notation(equation), "einsum")
