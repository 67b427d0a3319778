"""Two schedules side by side: their figures, why one is faster, and how their code differs."""

from __future__ import annotations

import html
from collections.abc import Callable

import streamlit as st

from app import state
from app.compare.contenders import SIDES, Contender
from app.compare.occupancy import Block, occupancy_curves
from app.ui import diff, gauges, widgets, words
from app.ui.reasons import reasons
from app.work import Design
from nautilus.analysis import LaunchCounts
from nautilus.ir import freedoms

Cell = tuple[float, str]  # an amount, for its bar, and its words

_HARMLESS = (  # they change the last bits, and lose no accuracy
    freedoms.REORDERED,
    freedoms.FMA,
    freedoms.FACTOR_MOVED,
    freedoms.RUNNING_MAXIMUM,
    freedoms.PARTS_REPAIRED,
    freedoms.PIECES,
)
_ON_A_GPU = "Time on a GPU"


def comparison(a: Contender, b: Contender) -> None:
    designs = a.design, b.design
    for design in dict.fromkeys(designs):
        gauges.await_compiler(design)
    first, second = a.design.problem, b.design.problem
    figures, why = st.columns(2, gap="large")
    with figures:
        widgets.section("Figures")
        _table(a, b)
    with why:
        widgets.section("Why", "From the counts of the cost model.")
        if first.notation != second.notation or first.target != second.target:
            widgets.message("These do different work.", difference(*designs), "caution")
        if shortcuts := _shortcuts(*designs):
            widgets.message("These are not equally exact.", shortcuts, "caution")
        _times(a, b)
        reasons(a.design, b.design, *SIDES.values())

    texts: dict[str, Callable[[Design], str]] = {
        "CUDA": lambda design: design.source.text,
        "Schedule": lambda design: design.schedule.to_python(),
        "Loop nest": lambda design: design.schedule.loop_nest(),
    }
    *tabs, curves = widgets.tabs([*texts, "Occupancy curves"], "compare-tab")
    for tab, (label, text_of) in zip(tabs, texts.items(), strict=True):
        if tab.open:
            with tab:
                diff.side_by_side(text_of(a.design), text_of(b.design), f"{label} diff")
    if curves.open:
        with curves:
            longest = {side: _longest(design) for side, design in zip(SIDES.values(), designs, strict=True)}
            blocks = {side: Block(x.threads, x.registers, x.shared_bytes) for side, x in longest.items() if x}
            occupancy_curves(blocks, state.design().target)


def _times(a: Contender, b: Contender) -> None:
    """A time from a GPU is held only against another from the same kind of GPU."""
    left, right = SIDES.values()
    if a.time_us and b.time_us and a.gpu == b.gpu:
        (quick, winner), (slow, loser) = sorted([(a.time_us, left), (b.time_us, right)])
        ratio = words.number(slow / quick)
        headline = f"On the {a.gpu}, {winner} is {ratio} times as fast as {loser}."
        if ratio == "1":
            widgets.message(f"On the {a.gpu}, both take the same time.")
        elif (a.time_us < b.time_us) != (a.design.estimate.time_us < b.design.estimate.time_us):
            widgets.message(headline, "The GPU disagrees with the model here. Trust the GPU.", "caution")
        else:
            widgets.message(headline)
    elif a.time_us or b.time_us:
        headline = f"Only {left if a.time_us else right} was timed on a GPU."
        if a.time_us and b.time_us:
            headline = "These were timed on different GPUs."
        widgets.message(headline, "So what follows holds one estimate against the other.", "caution")


def _shortcuts(a: Design, b: Design) -> str:
    """Of the numeric freedoms that only one side takes, those that cost precision or break a promise."""
    sentences = []
    for side, own, other in zip(SIDES.values(), (a, b), (b, a), strict=True):
        harmless = () if other.schedule.strict else _HARMLESS
        taken = own.lowered.module.freedoms
        if only := [x for x in taken if x not in (*other.lowered.module.freedoms, *harmless)]:
            sentences.append(f"Only in {side}: {'; '.join(only)}.")
    return " ".join(sentences)


def difference(a: Design, b: Design) -> str:
    def types(design: Design) -> list[str]:
        return [f"{tensor.dtype} {tensor.name}" for tensor in design.program.args]

    common = set(types(a)) & set(types(b))

    def subject(design: Design) -> str:
        own = (x for x in types(design) if x not in common)
        facts = ", ".join(filter(None, [words.sizes(design.problem.sizes), *own]))
        return f"{design.problem.title}{facts and f' ({facts})'} on {design.problem.target}"

    first, second = subject(a), subject(b)
    return "Their formulas differ." if first == second else f"Left is {first}, and Right is {second}."


def _table(a: Contender, b: Contender) -> None:
    columns = [_figures(contender) for contender in (a, b)]
    rows, labels = [], list(dict.fromkeys([*max(columns, key=len), *columns[0], *columns[1]]))
    if _ON_A_GPU in labels and a.gpu != b.gpu:  # it is no comparison, so it has no bars and does not lead
        labels.insert(1, labels.pop(labels.index(_ON_A_GPU)))
        for column in columns:
            column[_ON_A_GPU] = 0, column.get(_ON_A_GPU, (0, "not timed"))[1]
    for label in labels:
        cells = [column.get(label, (0, "–")) for column in columns]
        most = max(amount for amount, _ in cells) or 1
        drawn = (
            f'<td class="nt-{side}"><i style="width: {amount / most:.1%}"></i>{html.escape(text)}</td>'
            for side, (amount, text) in zip("ab", cells, strict=True)
        )
        rows.append(f"<tr><th>{widgets.explained(label)}</th>{''.join(drawn)}</tr>")
    heading = "<tr><td></td><th>Left</th><th>Right</th></tr>"
    st.html(f'<table class="nt-table nt-versus" aria-label="Figures">{heading}{"".join(rows)}</table>')


def _figures(contender: Contender) -> dict[str, Cell]:
    design, figures = contender.design, {}
    launches = [launch.counts for launch in design.estimate.launches]
    if contender.time_us:
        figures[_ON_A_GPU] = (
            contender.time_us,
            f"{words.duration(contender.time_us)}, {contender.timing}",
        )
    figures["Time, [[estimated]]"] = design.estimate.time_us, words.duration(design.estimate.time_us)
    if longest := _longest(design):
        several = f", in the longest of {len(launches)} launches" if len(launches) > 1 else ""
        registers = f"{longest.registers}{'' if design.resources else ', estimated'}"
        spilled = f", {words.size(longest.spilled_bytes)} spilled" if longest.spilled_bytes else ""
        figures |= {
            "[[Blocks]] × [[threads]]": (
                longest.blocks * longest.threads,
                f"{longest.blocks:,} × {longest.threads:,}{several}",
            ),
            "[[Registers]] a thread": (longest.registers, registers + spilled),
            "[[Shared memory]] a block": (longest.shared_bytes, words.size(longest.shared_bytes)),
            "[[Occupancy]]": (longest.occupancy, f"{longest.occupancy:.0%}, by {longest.occupancy_limiter}"),
        }
    for label, scope in (("[[Global memory]] traffic", "global"), ("Shared memory traffic", "shared")):
        moved = sum(launch.total("bytes", scope) for launch in launches)
        figures[label] = moved, words.size(moved)
    return figures


def _longest(design: Design) -> LaunchCounts | None:
    position = design.longest_launch
    return None if position is None else design.estimate.launches[position].counts
