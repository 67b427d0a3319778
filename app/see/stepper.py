"""Steps through a launch's loops, and shows the tiles move from global memory to the registers."""

import streamlit as st

from app.see import tile_map
from app.ui import theme, widgets, words
from app.ui.cells import Panel, Tone, cells
from app.work import Design
from nautilus.analysis import pictures
from nautilus.analysis.pictures import Holding, Mark, Owner, Scene

_PLAY_SECONDS = 0.8
_HEADINGS = {"global": "Global memory", "shared": "→ Shared memory", "local": "→ Registers"}


def stepper(design: Design, launch: int) -> None:
    scenes, owner = pictures.scenes(design.lowered.tiles[launch]), tile_map.chosen_owner(design, launch)
    number = 0
    with st.container(horizontal=True, vertical_alignment="center"):
        if len(scenes) > 1:
            purposes = [f"{n}. {scene.statement.assign.purpose}" for n, scene in enumerate(scenes, 1)]
            number = st.selectbox(
                "Reduction",
                range(len(scenes)),
                format_func=purposes.__getitem__,
                width=440,
                label_visibility="collapsed",
            )
        scene = scenes[number]
        playing = bool(scene.loops) and st.toggle("Play")
        order = (
            "Each slider is a loop."
            if scene.loops
            else "This statement runs once: there is no loop to step through."
        )
        widgets.note(
            f"{order} Orange is what the [[block]] reads now, and green its [[thread]] {owner.thread}'s part."
        )
    st.fragment(_frame, run_every=_PLAY_SECONDS if playing else None)(design, scene, owner, playing)


def _frame(design: Design, scene: Scene, owner: Owner, playing: bool) -> None:
    keys = [f"iteration-{depth}-{loop.name}-{loop.extent}" for depth, loop in enumerate(scene.loops)]
    if playing:  # the loop that brings in tiles, rather than that of a persistent block
        depth = min(len(scene.statement.around.turns), len(keys) - 1)
        key, extent = keys[depth], scene.loops[depth].extent
        st.session_state[key] = (st.session_state.get(key, -1) + 1) % extent
    with st.container(horizontal=True, gap="large"):
        iteration = [
            st.slider(words.markdown(loop.name), 0, loop.extent - 1, key=key)
            for loop, key in zip(scene.loops, keys, strict=True)
        ]
    if pictures.is_skipped(scene, owner, iteration):
        reason = "All its terms are masked, or it lies past the last [[tile]]. Nothing is loaded or computed."
        widgets.empty_state("This block skips this iteration", reason)
        return
    holdings = pictures.snapshot(scene, owner, iteration, pictures.axis_names(design.schedule.names))
    columns = {
        heading: [_panel(each) for each in holdings if each.scope == scope and not each.is_result]
        for scope, heading in _HEADINGS.items()
    }
    columns["→ Result"] = [_panel(each) for each in holdings if each.is_result]
    columns = {heading: panels for heading, panels in columns.items() if panels}
    cells(list(columns.values()), key="movement", height=165, headings=list(columns), least_width=190)
    if any(holding.ring for holding in holdings):
        widgets.note(
            "The loop is a [[pipeline]]. The labels under a shared [[tile]] are its ring of buffers, "
            "and the pale orange cells in [[global memory]] are on their way into it."
        )


def _panel(holding: Holding) -> Panel:
    level, plane = theme.LEVEL_OF_SCOPE[holding.scope], holding.picture.plane
    tones: dict[int, Tone] = {
        Mark.AHEAD: ("block", 0.35),
        Mark.BLOCK: ("thread", 0.3) if holding.scope == "local" else ("block", 0.9),
        Mark.CHOSEN: ("thread", 1.0),
    }
    now = f"now {holding.region.removeprefix(plane.name)}" if holding.region else "not used now"
    caption = f"{words.shape(plane.shape)}, {now}" if plane.shape else "one value"
    if holding.from_data:
        caption += ", as the data says"
    ring = [
        ("free", 0.06)
        if held is None
        else (f"tile {held} in use", 0.7)
        if stage == holding.stage_in_use
        else (f"{held} loading", 0.22)
        for stage, held in enumerate(holding.ring)
    ]
    return Panel(plane.name, caption, holding.picture, (level, 0.14), tones, level=level, ring=ring)
