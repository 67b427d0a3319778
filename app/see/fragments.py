"""One instruction of the tensor cores: which lane and register holds each element of its three matrices."""

from functools import partial

import numpy as np
import streamlit as st

from app.ui import widgets, words
from app.ui.cells import Panel, cells
from app.ui.widgets import Fact
from app.work import Design
from nautilus.analysis.pictures.fragments import LANES, Fragment, InRegisters, InShared, MatrixStep, products

_ROLES = "First operand", "× Second operand", "→ Accumulator"
_FIRST_LANE = 5  # lane 0 would show less


def has_fragments(design: Design, launch: int) -> bool:
    return bool(products(design.static.tiles[launch]))


def fragments(design: Design, launch: int) -> None:
    found, number = products(design.static.tiles[launch]), 0
    with st.container(horizontal=True, gap="xsmall", vertical_alignment="bottom"):
        if len(found) > 1:
            labels = [f"{each.step.a.source.name} × {each.step.b.source.name}" for each in found]
            number = st.selectbox("Product", range(len(found)), format_func=labels.__getitem__, width=230)
        product = found[number]
        warp = st.number_input("Warp", 0, product.warps - 1, key=f"fragment-warp-{product.warps}", width=125)
        chosen = widgets.bound("lane-input", st.session_state.get("lane", _FIRST_LANE), _choose_lane)
        lane = st.number_input("Lane", 0, LANES - 1, width=125, **chosen)
        numbers = st.selectbox("Numbers show", ["Lanes", "Registers"], width=125)
    _facts(product)
    three = product.fragments(warp)
    _summary(product, three, warp)
    with st.grid(3, min_column_width=215):
        for role, fragment in zip(_ROLES, three, strict=True):
            cells(
                [[fragment_panel(fragment, lane, numbers == "Registers")]],
                key=f"fragment-{role}",
                height=290,
                headings=[role],
                on_pick=partial(_pick, fragment) if isinstance(fragment, InRegisters) else None,
            )
    _holdings([fragment for fragment in three if isinstance(fragment, InRegisters)], lane)


def _choose_lane(lane: int) -> None:
    st.session_state.lane = lane


def _pick(fragment: InRegisters, element: tuple[int, ...]) -> None:
    _choose_lane(int(fragment.lanes.cells[fragment.lanes.cell_of(element)]))


def _facts(product: MatrixStep) -> None:
    unit, step = product.unit, product.step
    issuers = "by one [[warp]]" if unit.warps == 1 else f"by {unit.warps} [[warps]] together"
    operands = (
        "TF32" if step.a.dtype == "float32" else " × ".join(dict.fromkeys((step.a.dtype, step.b.dtype)))
    )
    widgets.facts(
        [
            Fact(f"One {unit.name}", words.shape(product.shape), f"{operands}, {issuers}"),
            Fact(
                "The [[block]]'s step",
                words.shape(product.tile_shape),
                f"{words.counted(product.instructions, 'instruction')} a warp",
            ),
            Fact(
                "Accumulator",
                words.counted(product.sums, "register"),
                f"of each [[thread]], in {step.target.dtype}",
            ),
        ]
    )


def _summary(product: MatrixStep, three: tuple[Fragment, ...], warp: int) -> None:
    text = f"This is [[warp]] {warp}'s part of {'one' if product.pairs > 1 else 'its first'} instruction."
    accumulator = three[-1]
    assert isinstance(accumulator, InRegisters)
    if (shown := len(accumulator.lanes.columns)) < product.shape[1]:
        text += f" The pattern goes on like these {shown} columns, through all {product.shape[1]}."
    if product.pairs > 1:
        text += f" The step multiplies {product.pairs} pairs of [[pieces]], and this is the largest."
    if product.step.interleaved > 1:
        text += " Its terms lie apart, so that a lane reads those of several instructions in one access."
    if any(isinstance(fragment, InShared) for fragment in three):
        text += (
            " No [[lane]] holds an orange operand: the [[tensor cores]] read it from [[shared memory]]."
            " Its numbers say in which group of four [[banks]] the [[swizzle]] has put each 16 bytes."
        )
    widgets.note(f"{text} Click a green element to choose its lane.")


def fragment_panel(fragment: Fragment, lane: int = _FIRST_LANE, by_register: bool = False) -> Panel:
    name = fragment.tile.name
    if isinstance(fragment, InShared):
        caption = f"shared, {fragment.swizzle}-byte swizzle"
        return Panel(name, caption, fragment.chunks, ("block", 0.24), noun="bank group", level="block")
    if by_register:
        caption = "each element's register"
        return Panel(name, caption, fragment.registers, ("thread", 0.2), noun="register", level="thread")
    tones = {lane: ("thread", 1.0)}
    return Panel(name, "each element's lane", fragment.lanes, ("thread", 0.2), tones, "lane", level="thread")


def _holdings(held: list[InRegisters], lane: int) -> None:
    widgets.section(
        f"What [[lane]] {lane} holds", "In the part shown. Each tile's [[registers]] are counted from r0."
    )
    for fragment in held:
        picture, by_register = fragment.lanes, dict[int, list[str]]()
        for row, column in np.argwhere(picture.cells == lane):
            element = f"[{picture.rows[row]}, {picture.columns[column]}]"
            by_register.setdefault(int(fragment.registers.cells[row, column]), []).append(element)
        parts = (f"r{register} = {' '.join(elements)}" for register, elements in sorted(by_register.items()))
        widgets.note(f"{fragment.tile.name}[{', '.join(picture.plane.axis_names)}]: {';  '.join(parts)}.")
