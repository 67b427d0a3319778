"""The plots of a tuning run. Up is faster in all of them, and a point that is a trial carries its number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from plotly.graph_objects import Figure

from app.history import Floats, History
from app.ui import theme, words
from nautilus.analysis.workload import l2_peak_gb_per_s
from nautilus.search import Prediction
from nautilus.tuning.records import Choice

Trace = dict[str, Any]
Rows = NDArray[np.intp]

_MOST_POINTS = 400  # beyond this, points that would be drawn over one another are drawn once
_CELLS = 16
_LEAST_ROOM = 128  # trials on the axis of a live run
_DASHES = ("dash", "dot", "dashdot")


@dataclass(frozen=True)
class _Resource:
    title: str
    values: Floats
    limit: float
    colour: str


def progress(history: History, rivals: Sequence[History]) -> Figure:
    numbers, speeds = history.columns.number, history.speeds
    worked, failed = np.flatnonzero(np.isfinite(speeds)), np.flatnonzero(np.isnan(speeds))
    # A good search's trials lie close together, so the axis starts just below the slowest.
    library = [history.speed.work / history.library_us] if history.library_us else []
    floor = 0.92 * min([*speeds[worked], *library], default=0)
    planned = history.run.plan.trials if history.run.active and not history.run.plan.time_limit else 0
    planned = min(planned, max(_LEAST_ROOM, 2 ** len(numbers).bit_length()))  # the axis grows by doubling
    if history.run.active:  # so that a browser keeps up
        along = 6 * numbers / max(planned, len(numbers), 1)
        worked = _visible(along, speeds / (np.nan_to_num(speeds).max(initial=0) or 1))
        failed = _visible(along, np.where(np.isnan(speeds), 0, np.nan))
    traces = [
        _trials(history, numbers, speeds, worked, theme.MUTED) | {"name": "Trial"},
        _best_so_far(history, theme.ACCENT, "solid")
        | {"name": _strategy(history) if rivals else "Best so far"},
        *(
            _best_so_far(rival, theme.MUTED, dash) | {"name": _strategy(rival)}
            for rival, dash in zip(rivals, _DASHES, strict=False)
        ),
        _winner(history, numbers, speeds),
    ]
    if failed.size:
        traces.append(
            {
                "x": numbers[failed],
                "y": np.full(failed.size, floor),
                "mode": "markers",
                "marker": {"symbol": "x-thin", "size": 7, "line": {"color": theme.FAULT, "width": 1.5}},
                "customdata": [[int(row) + 1, history.trials[row].status] for row in failed],
                "hovertemplate": _hover("%{customdata[1]}"),
                "cliponaxis": False,
                "name": "Failed",
            }
        )
    last = max(planned, *(len(each.trials) for each in (history, *rivals)), 4)
    if library:
        name = f"cuBLAS, {words.number(library[0])} {history.speed.unit}"
        traces.append(_guide([0, 2 * last], library * 2, theme.MUTED, "solid") | {"name": name})
    top = 1.03 * max(np.nanmax(trace["y"], initial=0) for trace in traces)
    y = _speed_axis(history) | {"range": [floor, top or 1]}
    whole_numbers = 1 if last < 10 else None
    return _figure(traces, _axis("Trial", range=[0, last * 1.015 + 0.5], dtick=whole_numbers), y)


def _resources(history: History) -> list[_Resource]:
    columns, target = history.columns, history.target
    return [
        _Resource("Threads a block", columns.threads, target.max_threads_per_block, theme.THREAD),
        _Resource("Registers a thread", columns.registers, target.max_registers_per_thread, theme.REGISTERS),
        _Resource(
            "Shared memory (KiB)",
            columns.shared_bytes / 1024,
            target.max_shared_per_block / 1024,
            theme.SHARED,
        ),
        _Resource("Occupancy (%)", columns.occupancy * 100, 100, theme.WARP),
    ]


def speed_against_resources(history: History) -> Figure:
    """Side by side, on one axis of speed. A dotted line marks each limit."""
    resources = _resources(history)
    traces: list[Trace] = []
    layout: dict[str, Any] = {"yaxis": _speed_axis(history), "shapes": [], "annotations": []}
    speeds, width = np.nan_to_num(history.speeds), 1 / len(resources)
    for position, resource in enumerate(resources):
        suffix, values = str(position + 1) if position else "", resource.values
        rows = _visible(values / resource.limit, history.speeds / (speeds.max(initial=0) or 1))
        panel = [_trials(history, values, speeds, rows, resource.colour), _winner(history, values, speeds)]
        traces += [trace | {"xaxis": f"x{suffix}", "showlegend": False} for trace in panel]
        domain = [position * width, (position + 1) * width - 0.025 * (resource is not resources[-1])]
        extent = [-0.04 * resource.limit, 1.05 * resource.limit]
        layout[f"xaxis{suffix}"] = _axis(resource.title, domain=domain, range=extent, anchor="y")
        at = {"xref": f"x{suffix}", "yref": "paper"}
        line = {"color": theme.MUTED, "width": 1, "dash": "dot"}
        layout["shapes"].append(
            at | {"type": "line", "x0": resource.limit, "x1": resource.limit, "y0": 0, "y1": 1, "line": line}
        )
        label = {"text": f"limit {resource.limit:,.0f}", "showarrow": False, "font": {"size": 11}}
        layout["annotations"].append(
            at | label | {"x": resource.limit, "y": 1, "xanchor": "right", "yanchor": "bottom"}
        )
    return Figure(traces, layout | {"hovermode": "closest", "dragmode": "zoom"})


def roofline(history: History, traffic: dict[int, tuple[float, float]]) -> Figure:
    """`traffic` has the bytes that some trials move from DRAM and from L2."""
    target, workload = history.target, history.workload
    peak = history.roofline.peak_flops / 1e12
    levels = [
        ("DRAM", target.dram_gb_per_s / 1e3, "solid", "circle"),
        ("L2", l2_peak_gb_per_s(target) / 1e3, "dash", "diamond-open"),
    ]
    points = {number: [workload.flops / max(moved, 1) for moved in both] for number, both in traffic.items()}
    spread = [workload.intensity, peak / levels[0][1], *(x for both in points.values() for x in both)]
    low, high = min(spread) / 8, max(spread) * 3
    traces = []
    for position, (name, bandwidth, dash, symbol) in enumerate(levels):
        corners = [low, min(max(peak / bandwidth, low), high), high]
        roof = _guide(corners, [min(peak, x * bandwidth) for x in corners], theme.GLOBAL, dash)
        times = [history.trial(number).time_us or 1 for number in points]
        traces.append(roof | {"name": f"{name} roof"})
        traces.append(
            {
                "x": [both[position] for both in points.values()],
                "y": [workload.flops / 1e6 / time_us for time_us in times],
                "mode": "markers",
                "marker": {
                    "symbol": symbol,
                    "size": 9,
                    "color": [
                        theme.ACCENT if number == history.run.best_trial else theme.MUTED for number in points
                    ],
                },
                "customdata": [[number] for number in points],
                "hovertemplate": _hover("%{y:.3~r} TFLOP/s, %{x:.3~r} FLOP a byte"),
                "name": f"By {name} bytes",
            }
        )
    figure = _figure(
        traces,
        _log_axis("Intensity (FLOP a byte, as the cost model counts them)"),
        _log_axis(f"TFLOP/s, {history.run.timing_kind}"),
    )
    label = f"Peak{' in pieces' * history.has_pieces}: {words.number(peak)} TFLOP/s"
    place = {"xref": "paper", "x": 1, "y": np.log10(peak), "xanchor": "right", "yanchor": "bottom"}
    return figure.add_annotation(text=label, showarrow=False, **place)


def predicted_against_measured(history: History) -> Figure:
    speed = history.speed
    predicted, measured = speed.work / history.columns.predicted_us, history.speeds
    ends = [0.95 * float(np.nanmin([predicted, measured])), 1.03 * float(np.nanmax([predicted, measured]))]
    top = ends[1]
    traces = [
        _guide(ends, ends, theme.MUTED, "dot") | {"name": "A perfect model"},
        _trials(history, predicted, measured, _visible(predicted / top, measured / top), theme.MUTED)
        | {"name": "Trial"},
        _winner(history, predicted, measured),
    ]
    return _figure(traces, _axis(f"{speed.unit}, estimated"), _speed_axis(history))


def belief(
    history: History, knob: str, choices: Sequence[Choice], predictions: Sequence[Prediction]
) -> Figure:
    places = {choice: float(position) for position, choice in enumerate(choices)}
    along = np.array([places.get(trial.knobs.get(knob, ""), np.nan) for trial in history.trials])
    along += (history.columns.number * 0.618 % 1 - 0.5) * 0.3  # apart, so that they can be told and clicked
    speeds, x = history.speeds, list(places.values())
    mean, upper, lower = (history.speed.work / np.array([[p.time, p.low, p.high] for p in predictions])).T
    band = {"fill": "toself", "fillcolor": theme.faded(theme.ACCENT, 0.16), "line": {"width": 0}}
    rows = _visible(along / len(choices), speeds / np.nanmax(speeds))
    traces = [
        _guide([*x, *x[::-1]], [*upper, *lower[::-1]], theme.ACCENT, "solid")
        | band
        | {"name": "Uncertainty (±1 σ)"},
        _trials(history, along, speeds, rows, theme.MUTED) | {"name": "Trial"},
        _guide(x, list(mean), theme.ACCENT, "solid") | {"mode": "lines+markers"} | {"name": "Belief"},
        _winner(history, along, speeds),
    ]
    ticks = {"tickvals": x, "ticktext": [words.plotly(choice) for choice in choices]}
    return _figure(traces, _axis(words.plotly(knob), uirevision=knob, **ticks), _speed_axis(history))


def _trials(history: History, x: Floats, y: Floats, rows: Rows, colour: str) -> Trace:
    columns = history.columns
    return {
        "x": x[rows],
        "y": y[rows],
        "mode": "markers",
        "marker": {"color": colour, "size": 7 if len(history.trials) < _MOST_POINTS else 5, "opacity": 0.6},
        "customdata": np.column_stack([columns.number[rows], columns.time_us[rows]]),
        "hovertemplate": _hover(f"%{{customdata[1]:,.4~r}} µs, {history.run.timing_kind}"),
    }


def _winner(history: History, x: Floats, y: Floats) -> Trace:
    rows = np.array([history.run.best_trial - 1] if history.run.best_trial else [], np.intp)
    marker = {"color": theme.ACCENT, "size": 14, "symbol": "star", "line": {"color": "white", "width": 0.7}}
    return (
        _trials(history, x, y, rows, theme.ACCENT)
        | {"marker": marker, "cliponaxis": False}
        | {"name": "Best"}
    )


def _best_so_far(history: History, colour: str, dash: str) -> Trace:
    rows = history.improvements
    x, y = [*(rows + 1).tolist(), len(history.trials)], [*history.speeds[rows], *history.speeds[rows[-1:]]]
    return _guide(x, y, colour, dash) | {"line": {"color": colour, "dash": dash, "shape": "hv", "width": 2}}


def _visible(x: Floats, y: Floats) -> Rows:
    """The rows to draw, of points whose coordinates are shares of their axes."""
    rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if len(rows) <= _MOST_POINTS:
        return rows
    cells = np.round(x[rows] * _CELLS) * 2 * _CELLS + np.round(y[rows] * _CELLS)
    return rows[np.unique(cells, return_index=True)[1]]


def _guide(x: Sequence[float], y: Sequence[float], colour: str, dash: str) -> Trace:
    return {
        "x": x,
        "y": y,
        "mode": "lines",
        "line": {"color": colour, "dash": dash, "width": 1.5},
        "hoverinfo": "skip",
    }


def _hover(detail: str) -> str:
    return f"Trial %{{customdata[0]}}<br>{detail}<extra></extra>"


def _strategy(history: History) -> str:
    return f"{history.run.plan.strategy.title()}, {history.title.lower()}"


def _axis(title: str, **options: Any) -> dict[str, Any]:
    return {"title": {"text": title, "standoff": 8, "font": {"size": 13}}, **options}


def _log_axis(title: str) -> dict[str, Any]:
    ticks = [digit * 10.0**power for power in range(-4, 7) for digit in (1, 2, 5)]
    return _axis(title, type="log", tickvals=ticks, ticktext=list(map(words.number, ticks)))


def _speed_axis(history: History) -> dict[str, Any]:
    return _axis(f"{history.speed.unit}, {history.run.timing_kind}")


def _figure(traces: list[Trace], x: dict[str, Any], y: dict[str, Any]) -> Figure:
    return Figure(traces, {"xaxis": x, "yaxis": y, "hovermode": "closest", "dragmode": "zoom"})
