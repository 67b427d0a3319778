"""The tile map: who computes each element, from the grid down to one thread, and from which inputs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial

import streamlit as st

from app import state
from app.ui import fields, widgets, words
from app.ui.cells import Edge, Panel, Tone, cells
from app.work import Design
from nautilus.analysis import pictures
from nautilus.analysis.pictures import Mapping, Mark, Picture, Reading, Statement, Team, Zoom
from nautilus.analysis.pictures.plane import Plane
from nautilus.schedule import Stage

Subject = str | int  # the name of a result, or the position of a statement
Edges = Callable[[str, Plane], Iterable[Edge]]  # of a level's tile

_PALE = 0.24


def overview(
    design: Design, launch: int, edges: Callable[[Stage, str, Plane], Iterable[Edge]] | None = None
) -> None:
    """A launch that only zeroes or copies a tensor is no stage's, so its tiles cannot be resized."""
    stage = next((x for x in design.schedule.stages if x.name == design.launch_names[launch]), None)
    mapping = _mapping(design, launch, design.static.tiles[launch].output.name)
    _draw(design, mapping, 150, partial(edges, stage) if edges and stage else None)


def explorer(design: Design, launch: int) -> None:
    kernel, statements = design.static.tiles[launch], _statements(design, launch)
    results = dict.fromkeys(output.name for output in (kernel.output, *kernel.outputs))
    by_threads = [number for number, statement in enumerate(statements) if not statement.by_engine]

    def describe(subject: Subject) -> str:
        if isinstance(subject, str):
            return f"The result, {subject}"
        return f"{subject + 1}. {statements[subject].assign.purpose}"

    with st.container(horizontal=True, gap="xsmall", vertical_alignment="bottom"):
        subjects: list[Subject] = [*results, *by_threads]
        explanation = "A result over the whole grid, or how one statement's tile is shared out in a block."
        subject = next((each for each in subjects if str(each) == state.choice("show")), subjects[0])
        bound = widgets.bound_choice("show", subjects, subject, lambda new: state.choose({"show": str(new)}))
        st.selectbox("Show", format_func=describe, help=explanation, width=340, **bound)
        mapping = _mapping(design, launch, subject)
        view = zoom_of(design, mapping)
        _element_inputs(mapping, view)
        widgets.note("Or click any element below.", width="content")
    widgets.message(*_sentences(design, mapping, view))
    _draw(design, mapping, height=235)
    if isinstance(subject, str):
        _inputs(design, mapping, view)
    else:
        _digits(design, statements[subject])


def chosen(design: Design, launch: int) -> tuple[Mapping, Zoom]:
    """The launch's result, and its element that the visitor chose last."""
    mapping = _mapping(design, launch, design.static.tiles[launch].output.name)
    return mapping, zoom_of(design, mapping)


def zoom_of(design: Design, mapping: Mapping) -> Zoom:
    element = tuple(
        state.chosen_number(choice, extent * 2 // 5, 0, extent - 1)  # a corner would show less
        for choice, extent in zip(_choices(mapping), mapping.plane.shape, strict=True)
    )
    return _zoom(mapping, element, design.target.warp_size)


def _choices(mapping: Mapping) -> list[str]:
    """The document's, one for each coordinate of the chosen element."""
    stem = f"{'element' if mapping.spans_grid else 'tile'}.{mapping.plane.name}"
    return [f"{stem}.{axis}" for axis in range(len(mapping.plane.shape))]


def _choose(mapping: Mapping, element: tuple[int, ...]) -> None:
    state.choose(dict(zip(_choices(mapping), map(str, element), strict=False)))


def _element_inputs(mapping: Mapping, view: Zoom) -> None:
    plane = mapping.plane
    for name, choice, at, extent in zip(
        plane.axis_names, _choices(mapping), view.element, plane.shape, strict=True
    ):
        fields.number(name, choice, at, 0, extent - 1, width=90)


def _sentences(design: Design, mapping: Mapping, view: Zoom) -> tuple[str, str]:
    owner = _thread(design, view.owner.thread)
    position = f"threadIdx is {view.owner.thread_index(mapping.kernel)}"
    point = ", ".join(
        f"{name} = {at}" for name, at in zip(mapping.plane.axis_names, view.element, strict=True)
    )
    if mapping.of_updates:
        update = f"The update {point}" if point else "The one update"
        return (
            f"{update} is taken by {owner} of block {_block_number(mapping, view)}.",
            f"blockIdx is {view.owner.block}, and {position}. The pictures show a scatter's updates, "
            "since an element of its result may get none or many.",
        )
    if not mapping.spans_grid:
        return (
            f"In each block, {owner} takes {point or 'the one value'}.",
            f"Its {position}. Others may hold copies.",
        )
    element = f"{mapping.plane.name}[{', '.join(map(str, view.element)) or '()'}]"
    block, teams = f"block {_block_number(mapping, view)}", _teams(mapping, view)
    stores = view.storer == view.owner.thread
    headline = f"{element} is {'written' if stores else 'computed'} by {owner} of {block}."
    details = [f"blockIdx is {view.owner.block}, and {position}."]
    for team in teams:
        if team.is_result:
            headline = f"{element} is computed by {_members(team)} of {block}."
            ending = "writes the result" if stores else "has the result"
            details[0] = f"Each takes some of its terms, and {owner} {ending}: {details[0]}"
        else:
            details.append(f"It reads {team.stage}, which is computed by {_members(team)}.")
    if mapping.relay[-1].by_engine:
        headline, details = f"{element} is copied by the copy engine for {block}.", ["No thread touches it."]
    elif view.storer is None:
        details.append("The element goes through shared memory, and the copy engine stores it.")
    elif not stores:
        details.append(
            f"Then {_thread(design, view.storer)} only copies the element from shared to global memory."
        )
    if mapping.turns:
        details.append("The block is persistent: this is one of its tiles.")
    return headline, " ".join(details)


def _thread(design: Design, number: int) -> str:
    warp, lane = divmod(number, design.target.warp_size)
    return f"thread {number} (warp {warp}, lane {lane})"


def _members(team: Team) -> str:
    listed = words.series(team.threads.tolist())
    return f"{len(team.threads):,} threads ({listed})" if len(team.threads) > 1 else f"thread {listed}"


def _block_number(mapping: Mapping, view: Zoom) -> int:
    (x, y, z), grid = view.owner.block, mapping.kernel.grid
    return x + grid[0] * (y + grid[1] * z)


def _draw(design: Design, mapping: Mapping, height: int, edges: Edges | None = None) -> None:
    cells(
        [[panel] for panel in zoom_panels(design, mapping, zoom_of(design, mapping), edges)],
        key="tile-map",
        height=height,
        least_width=130,
        on_pick=state.reporting(partial(_choose, mapping)),
    )


def zoom_panels(design: Design, mapping: Mapping, view: Zoom, edges: Edges | None = None) -> list[Panel]:
    kernel, warp_size = mapping.kernel, design.target.warp_size
    block, (warp, lane) = _block_number(mapping, view), divmod(view.owner.thread, warp_size)
    warps, lanes = _holders(view.block, "warp"), _holders(view.warp, "lane")

    def panel(
        level: str, title: str, picture: Picture, noun: str, within: str, tones: dict[int, Tone]
    ) -> Panel:
        rows, columns = picture.cells.shape
        size = f"{rows} × {columns}" if min(rows, columns) > 1 else words.counted(rows * columns, "element")
        caption = f"{size}{'' if view.whole else ' of its share,'} {within}"
        own = [*edges(level, picture.plane)] if edges else []
        return Panel(title, caption, picture, (level, _PALE), tones, noun, view.element, level, edges=own)

    panels = [
        panel(
            "block",
            f"Block {block}" if view.grid else "A block",
            view.block,
            "warp",
            f"in {warps}",
            {warp: ("warp", 1)},
        ),
        panel("warp", f"Warp {warp}", view.warp, "lane", f"in {lanes}", {lane: ("thread", 1)}),
        panel("thread", f"Thread {view.owner.thread}", view.thread, "turn", "in turn", {}),
    ]
    if team := next((each for each in _teams(mapping, view) if each.is_result), None):
        panels[:] = [
            replace(panels[0], caption=f"{panels[0].caption} at the end"),
            _team_panel(team, kernel.threads, warp_size, view.owner.thread),
        ]
    if view.grid:
        blocks = math.prod(kernel.grid)
        caption = f"{mapping.plane.name} in {words.counted(blocks, 'block')}"
        title = "Grid, sampled" if view.sampled else "Grid"
        panels.insert(
            0, Panel(title, caption, view.grid, ("grid", _PALE), {block: ("block", 1)}, "block", level="grid")
        )
    return panels


def _team_panel(team: Team, block_threads: int, warp_size: int, owner: int) -> Panel:
    warps = words.counted(len(set((team.threads // warp_size).tolist())), "warp")
    caption = f"{words.counted(len(team.threads), 'lane')} in {warps}"
    picture, tones = team.picture(block_threads, warp_size), {owner: ("thread", 1.0)}
    return Panel(
        "Who adds to it", caption, picture, ("thread", 0.45), tones, "thread", level="thread", pickable=False
    )


def _holders(picture: Picture, noun: str) -> str:
    return words.counted(len(set(picture.cells.ravel().tolist()) - {pictures.NOBODY}), noun)


def _inputs(design: Design, mapping: Mapping, view: Zoom) -> None:
    inputs = {design.schedule.names.get(tensor) for tensor in design.program.inputs}

    def panel(reading: Reading) -> Panel:
        plane = reading.picture.plane
        amount = "" if reading.count is None else words.counted(reading.count, "element")
        if reading.from_data:
            amount = "the data says which"
        caption = (amount or "too many to count") if reading.region else "not needed for this element"
        caption = "read only if a sum is not finite" if reading.is_spare else caption
        caption += ", from an earlier launch" * (plane.name not in inputs)
        tones: dict[int, Tone] = {Mark.BLOCK: ("block", 0.45), Mark.CHOSEN: ("thread", 1.0)}
        return Panel(
            reading.region or plane.name, caption, reading.picture, ("grid", 0.16), tones, level="grid"
        )

    readings = _readings(design, mapping, view)
    widgets.section(
        "What it is computed from",
        "Green is needed for this element. Orange is all else that its [[block]] reads for this [[tile]].",
    )
    if readings:
        cells([[panel(reading)] for reading in readings], key="inputs", height=170, least_width=230)
    else:
        widgets.note("No input: its formula uses only indices and constants.")


def _digits(design: Design, statement: Statement) -> None:
    layout = statement.assign.layout
    widgets.section(
        "Its [[layout]]", "Each axis is cut into digits, and each digit given to a part of the hardware."
    )
    for axis in layout.places:
        digits = layout.digits(axis, statement.kernel.block, design.target.warp_size)
        parts = (f"{digit.extent} [[{digit.unit}s]], {digit.stride} apart" for digit in digits)
        widgets.note(f"{axis.name} ({axis.extent}): {'  ×  '.join(parts) or 'one value'}")


def _statements(design: Design, launch: int) -> list[Statement]:
    return pictures.flow_of(design.static.tiles[launch]).statements


@lru_cache(maxsize=64)
def _mapping(design: Design, launch: int, subject: Subject) -> Mapping:
    if isinstance(subject, int):
        return pictures.layout_mapping(_statements(design, launch)[subject])
    kernel = design.static.tiles[launch]
    output = next(output for output in kernel.outputs if output.name == subject)
    return pictures.output_mapping(kernel, output, pictures.axis_names(design.schedule.names)[subject])


_zoom = lru_cache(maxsize=32)(pictures.zoom)
_teams = lru_cache(maxsize=32)(pictures.teams)


@lru_cache(maxsize=32)
def _readings(design: Design, mapping: Mapping, view: Zoom) -> list[Reading]:
    return pictures.inputs_read(mapping, view, pictures.axis_names(design.schedule.names))
