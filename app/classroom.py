"""A lesson on the page: its text, its live schedule, and what the compiler and the emulator make of it."""

from __future__ import annotations

import html
import re
from dataclasses import dataclass, replace
from functools import lru_cache

import streamlit as st

from app import derivation, diff, gauges, levels, listing, memory, recordings, state, theme, widgets, words
from app.bars import Bar, bars
from app.gauges import Gauge
from app.lessons import Experiment, Lesson, without_barrier
from app.reasons import reasons
from app.views import special
from app.work import Design, Work, design_of
from nautilus import analysis, emulate
from nautilus.analysis.accesses import AccessCount
from nautilus.errors import DefinitionError, LimitError, NautilusError, ScheduleError

_WASTEFUL = 1.2  # times the least that an access could cost


@dataclass
class Desk:
    """What one visitor has made of one lesson."""

    asked: Experiment
    accepted: Experiment
    refusal: NautilusError | None = None
    checked: Experiment | None = None

    def attempt(self, experiment: Experiment) -> None:
        self.asked = experiment
        try:
            design_for(experiment)
            self.accepted, self.refusal = experiment, None
        except NautilusError as error:
            self.refusal = error


@lru_cache(maxsize=128)
def design_for(experiment: Experiment) -> Design:
    whole = design_of(
        Work(
            experiment.notation,
            recordings.lesson_target().name,
            "lesson",
            experiment.sizes,
            schedule=experiment.schedule,
        )
    )
    if not experiment.without_barrier:
        return whole
    lowered = replace(whole.lowered, module=without_barrier(whole.lowered.module, experiment.without_barrier))
    return Design(whole.work, whole.program, whole.target, whole.schedule, lowered)


def desk_for(lesson: Lesson) -> Desk:
    desk: Desk = st.session_state.setdefault(
        f"desk-{lesson.name}", Desk(lesson.experiment, lesson.experiment)
    )
    return desk


def time_of(experiment: Experiment) -> tuple[float | None, str]:
    """Recorded if this very code was, else estimated. A kernel that lacks a barrier has only a recording."""
    design = design_for(experiment)
    if kernel := _recording(design):
        return kernel.time_us, "recorded" if kernel.time_us else "wrong on the GPU"
    return (None, "not recorded") if experiment.without_barrier else (design.estimate.time_us, "estimated")


@lru_cache(maxsize=128)
def _recording(design: Design) -> recordings.RecordedKernel | None:
    return recordings.recorded(design.lowered.module, design.target)


def text(lesson: Lesson, desk: Desk) -> None:
    st.html(f'<h2 class="nt-lesson">{html.escape(lesson.title)}</h2>')
    _prose(lesson.explanation)
    with st.container(key="nt-question"):
        _prose(f"**Try it.** {lesson.question}")
        with st.container(horizontal=True, gap="xsmall"):
            for experiment in lesson.experiments:
                st.button(
                    experiment.label,
                    on_click=desk.attempt,
                    args=(experiment,),
                    type="primary" if _same(experiment, desk.asked) else "secondary",
                    size="small",
                )
        answer = st.expander("The answer", key=f"answer-{lesson.name}", type="compact", on_change="rerun")
        if answer.open:
            with answer:
                _prose(lesson.answer)
                _times(lesson)


def _prose(markdown: str) -> None:
    st.markdown(re.sub(r"\s×\s", "\u00a0×\u00a0", markdown))  # a shape stays on one line


def _times(lesson: Lesson) -> None:
    rows = []
    for experiment in lesson.experiments:
        time_us, kind = time_of(experiment)
        rows.append(
            Bar(experiment.label, time_us or 0, words.duration(time_us) if time_us else "", detail=kind)
        )
    bars(rows, "Times")


def figures(desk: Desk) -> None:
    design = design_for(desk.accepted)
    time_us, _ = time_of(desk.accepted)
    if not design.lowered.module.launches:
        return
    kernel = _recording(design)
    if time_us is None:
        timing = Gauge("Time", "–", 0, "it gave wrong results" if kernel else "a race has no time", "fault")
    else:
        share = analysis.workload(design.program).floor_us(design.target) / time_us
        detail = f"recorded on {kernel.gpu}" if kernel else "[[estimated]]; this code has no recording"
        timing = Gauge("Time", words.duration(time_us), share, detail)
    gauges.launch_resources(design, _longest_launch(design), timing)


def editors(lesson: Lesson, desk: Desk, earlier: Experiment | None) -> None:
    """What is new since `earlier` is marked, until the student starts to type."""
    asked, refusal = desk.asked, desk.refusal
    before = earlier if earlier and any(_same(asked, each) for each in lesson.experiments) else asked
    at_fault = [refusal.line] if refusal and refusal.line else []
    in_formula = isinstance(refusal, DefinitionError)
    listing.editor(
        asked.notation,
        lambda typed: desk.attempt(replace(desk.asked, notation=typed)),
        key=f"formula-{lesson.name}",
        label="Formula",
        height=114,
        marked=diff.new_lines(before.notation, asked.notation),
        faults=at_fault if in_formula else (),
    )
    listing.editor(
        asked.schedule,
        lambda typed: desk.attempt(replace(desk.asked, schedule=typed)),
        key=f"schedule-{lesson.name}",
        label="Schedule",
        height=400,
        marked=diff.new_lines(before.schedule, asked.schedule),
        faults=at_fault if isinstance(refusal, ScheduleError) else (),
    )


def views(lesson: Lesson, desk: Desk) -> None:
    design = design_for(desk.accepted)
    edited = not _same(desk.accepted, lesson.experiment)
    earlier = lesson.experiment if edited else lesson.builds_on.experiment if lesson.builds_on else None
    if desk.refusal:
        widgets.show_error(desk.refusal, "The last schedule that worked is still on show.")
    _verdict(desk)
    tabs = ["Schedule", "What changed", "Memory", "CUDA", "Loop nest"]
    launch = _longest_launch(design) if design.lowered.module.launches else None
    further = {} if launch is None else special(design, launch)
    if derivation.has_derivation(design):
        further["Derivation"] = lambda design, _: derivation.derivation(design)
    edit, change, traffic, cuda, nest, *others = st.tabs(
        [*tabs, *further], key="lesson-tab", on_change="rerun"
    )
    for tab, view in zip(others, further.values(), strict=True):
        if tab.open:
            with tab:
                view(design, launch or 0)
    with edit:
        editors(lesson, desk, earlier)
    if change.open:
        with change:
            names = ("Original", "Edited") if edited else ((lesson.builds_on or lesson).title, lesson.title)
            _changes(earlier, desk.accepted, names)
    if traffic.open:
        with traffic:
            _accesses(design)
    if cuda.open:
        with cuda:
            start = diff.function_line(design.source.text)
            before = design_for(earlier).source.text if earlier else design.source.text
            listing.listing(
                design.source.text,
                key="lesson-cuda",
                label="CUDA",
                height=530,
                first_line=start,
                marked=[line for line in diff.new_lines(before, design.source.text) if line >= start],
            )
    if nest.open:
        with nest:
            listing.listing(
                design.schedule.loop_nest(), "python", key="lesson-nest", label="Loop nest", height=530
            )
    with st.container(horizontal=True):
        if st.button("Check in the emulator", icon=":material/fact_check:", size="small"):
            desk.checked = desk.accepted
            st.rerun()
        if st.button(
            "Take it to the studio",
            icon=":material/arrow_forward:",
            size="small",
            help="Makes this your formula and schedule, and opens the page See. Undo brings yours back.",
        ):
            state.open_work(design.work)
            state.go("see")


def _changes(earlier: Experiment | None, experiment: Experiment, names: tuple[str, str]) -> None:
    if earlier is None:
        widgets.empty_state(
            "This is where it starts",
            "Edit the schedule, and this shows what the edit changed and why that matters.",
        )
        return
    before, after = design_for(earlier), design_for(experiment)
    widgets.note(f"{names[0]} is on the left, and {names[1]} on the right.")
    texts = [f"{each.notation}\n{each.schedule}" for each in (earlier, experiment)]
    if texts[0] == texts[1]:
        texts = [before.source.text, after.source.text]
    diff.side_by_side(texts[0], texts[1], "Changes", height=260)
    if not experiment.without_barrier:
        reasons(before, after, *names)


def _accesses(design: Design) -> None:
    widgets.note(
        "What one [[warp]] pays for each access: [[sectors]] of global memory, or turns at the [[banks]] of "
        "shared memory. The width allows for neighbouring accesses that the CUDA compiler will join."
    )
    accesses = (access for launch in design.estimate.launches for access in launch.counts.accesses)
    rows = dict.fromkeys(_access_row(x) for x in accesses if x.scope != "local" and x.requests)
    heading = "<tr><th>Access</th><th>Width a thread</th><th>Cost a warp</th><td></td></tr>"
    st.html(f'<table class="nt-table" aria-label="Accesses">{heading}{"".join(rows)}</table>')
    if rows and st.button("Draw the sectors and banks", icon=":material/grid_on:", size="small"):
        _draw_accesses(design)


def _access_row(access: AccessCount) -> str:
    unit, paid, least = "turn", access.wavefronts, access.least_wavefronts
    if access.scope == "global":
        unit, paid, least = "sector", access.sectors, access.least_sectors
    paid, least = paid / access.requests, least / access.requests
    verdict = f'<b class="nt-waste">{least:.3g} would do</b>' if paid > _WASTEFUL * least else "no waste"
    return (
        f'<tr><th><span class="nt-dot nt-{theme.LEVEL_OF_SCOPE[access.scope]}"></span>'
        f"{'Write' if access.writes else 'Read'} <code>{html.escape(access.buffer)}</code></th>"
        f"<td>{access.width} B</td><td>{paid:.3g} {unit}{'s' * (paid != 1)}</td><td>{verdict}</td></tr>"
    )


def _verdict(desk: Desk) -> None:
    experiment = desk.accepted
    if desk.checked != experiment and not experiment.without_barrier:
        return
    small = experiment.shrunk()
    try:
        outcome = levels.check_of(design_for(small))
    except NautilusError as error:  # a formula need not make sense at other sizes
        widgets.message(f"Not checked. {error.cause}", "Make the sizes small yourself.", "caution")
        return
    if isinstance(outcome, str):
        sizes = ", ".join(f"{name}={size}" for name, size in small.sizes)
        widgets.message(f"The emulator found no fault{sizes and ' at '}{sizes}.", outcome, "good")
        return
    widgets.message(outcome.cause, outcome.remedy, "caution" if isinstance(outcome, LimitError) else "fault")
    if isinstance(outcome, emulate.KernelFault):
        _point_at(outcome, design_for(experiment))


def _point_at(fault: emulate.KernelFault, design: Design) -> None:
    source = design.source
    lines = enumerate(zip(source.text.splitlines(), source.origins, strict=True), 1)
    faults = [
        number
        for number, (line, origin) in lines
        if origin in (fault.origin, fault.other) and f"{fault.buffer}[" in line
    ]
    listing.listing(source.text, key="lesson-fault", label="The fault", height=290, faults=faults)
    if kernel := _recording(design):
        luck = "it happened to give the right values, which the next run may not."
        widgets.message(f"When it was recorded on the {kernel.gpu},", kernel.wrong or luck)


@st.dialog("What one warp touches", width="large")
def _draw_accesses(design: Design) -> None:
    memory.accesses(design, _longest_launch(design))


def _longest_launch(design: Design) -> int:
    launches = design.estimate.launches
    return max(range(len(launches)), key=lambda position: launches[position].time_us)


def _same(one: Experiment, other: Experiment) -> bool:
    return replace(one, label=other.label) == other
