"""The stability report's pictures."""

from __future__ import annotations

from collections.abc import Callable

from plotly.graph_objects import Bar, Box, Figure, Heatmap

from app.ui import theme, words
from nautilus.stability import Table
from nautilus.stability.cliffs import CLIFF

_ROW_HEIGHT, _FRAME_HEIGHT = 26, 70


def _shape_map(table: Table) -> None:
    cells = {(row["size"], row["change"]): row for row in table.rows}
    sizes, changes = list(dict.fromkeys(size for size, _ in cells)), sorted({change for _, change in cells})
    grid = [[cells.get((size, change)) for change in changes] for size in sizes]
    calm = theme.faded(theme.MUTED, 0.15)
    figure = Figure(
        Heatmap(
            x=[f"{change:+}" if change else "as given" for change in changes],
            y=[words.plotly(size) for size in sizes],
            z=[[row and (row["speed"] or 0) for row in line] for line in grid],
            hoverinfo="skip",
            colorscale=[[0, theme.FAULT], [CLIFF, theme.faded(theme.FAULT, 0.45)], [1, calm]],
            zmin=0,
            zmax=1,
            showscale=False,
            xgap=3,
            ygap=3,
        )
    )
    for (size, change), row in cells.items():  # unlike a heatmap's own text, these follow the theme
        text = row.get("outcome") or f"{row['speed']:.0%}"
        figure.add_annotation(x=changes.index(change), y=sizes.index(size), text=text, showarrow=False)
    figure.update_xaxes(
        type="category", title="Change of one size (elements); cells show speed for the work done"
    )
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False)
    theme.chart(figure, key="cliff-shapes", height=_FRAME_HEIGHT + 44 * len(sizes))


def _knob_turns(table: Table) -> None:
    rows = sorted(table.rows, key=lambda row: -(row["speed"] or 0))
    speeds = [row["speed"] or 0 for row in rows]
    texts = [row.get("outcome") or f"{row['speed']:.0%}" for row in rows]
    colours = [theme.FAULT if speed < CLIFF else theme.ACCENT for speed in speeds]
    bar = Bar(x=speeds, y=[words.plotly(row["turn"]) for row in rows], text=texts, marker_color=colours)
    bar.update(orientation="h", textposition="auto", hoverinfo="skip")
    figure = Figure(bar).update_yaxes(type="category", autorange="reversed", dtick=1)
    figure.add_vline(1, line={"color": theme.MUTED, "dash": "dot", "width": 1}, layer="below")
    figure.update_xaxes(
        title="Speed, relative to this schedule", tickformat=".0%", range=[0, max(1, *speeds) * 1.12]
    )
    theme.chart(figure, key="cliff-knobs", height=_FRAME_HEIGHT + _ROW_HEIGHT * len(rows))


def _repeats(table: Table) -> None:
    figure = Figure()
    for row in table.rows:
        figure.add_trace(Box(x=row["samples_us"], name=f"{row['l2']} L2", boxpoints="all", pointpos=0))
    figure.update_xaxes(title="Time of one call (µs)").update_layout(showlegend=False)
    theme.chart(figure, key="spread", height=220)


FIGURES: dict[tuple[str, str], Callable[[Table], None]] = {
    ("cliffs", "shapes"): _shape_map,
    ("cliffs", "knobs"): _knob_turns,
    ("spread", "repeats"): _repeats,
}
