"""A lesson's live schedule, and what the compiler makes of it."""

from __future__ import annotations

import streamlit as st

from app import state
from app.define import derivation
from app.learn.accesses import access_table
from app.learn.desk import Desk, design_for, recording_of, refusal_of, time_of
from app.learn.pictures import picture
from app.learn.verdict import verdict
from app.see.launches import further_views
from app.ui import diff, gauges, listing, widgets, words
from app.ui.gauges import Gauge
from app.ui.reasons import reasons
from app.watch.player import player
from app.work import Design
from nautilus.course import Experiment, Lesson
from nautilus.errors import DefinitionError, ScheduleError


def figures(desk: Desk) -> None:
    design = design_for(desk.accepted)
    last, st.session_state["lesson-design"] = st.session_state.get("lesson-design", design), design
    if last is not design:  # or a class that types would fill the compiler's queue with its past
        last.abandon_compilation()
    time_us, _ = time_of(desk.accepted)
    if (launch := design.longest_launch) is None:
        return
    if desk.lesson.goals is not None:
        _estimated_figures(design, launch)
        return
    kernel = recording_of(design)
    if time_us is None:
        timing = Gauge("Time", "–", 0, "it gave wrong results" if kernel else "a race has no time", "fault")
    else:
        share = design.floor_us / time_us
        detail = f"recorded on {kernel.gpu}" if kernel else "[[estimated]]; this code has no recording"
        timing = Gauge("Time", words.duration(time_us), share, detail)
    gauges.launch_resources(design, launch, timing)


def _estimated_figures(design: Design, launch: int) -> None:
    """Those that the goals are judged by, for which the CUDA compiler is never asked."""
    time_us, counts = design.first_estimate.time_us, design.first_estimate.launches[launch].counts
    timing = Gauge("Time", words.duration(time_us), design.floor_us / time_us, "[[estimated]]")
    uses = counts.threads, counts.registers, counts.shared_bytes, counts.spilled_bytes
    gauges.gauges([timing, *gauges.resource_gauges(design.target, *uses, False, counts.blocks)])


def _editors(lesson: Lesson, desk: Desk, earlier: Experiment | None) -> None:
    """What is new since `earlier` is marked, until the student starts to type."""
    asked, refusal = desk.asked, desk.refusal
    before = earlier if earlier and asked in lesson.experiments else asked
    at_fault = [refusal.line] if refusal and refusal.line else []
    in_formula = isinstance(refusal, DefinitionError)
    if lesson.goals is not None:
        listing.listing(asked.notation, "python", key=f"task-{lesson.name}", label="Formula", height=132)
    else:
        listing.editor(
            asked.notation,
            desk.field("notation"),
            key=f"formula-{lesson.name}",
            label="Formula",
            height=114,
            marked=diff.new_lines(before.notation, asked.notation),
            faults=at_fault if in_formula else (),
            choices=desk.choices,
        )
    listing.editor(
        asked.schedule,
        desk.field("schedule"),
        key=f"schedule-{lesson.name}",
        label="Schedule",
        height=300,
        marked=diff.new_lines(before.schedule, asked.schedule),
        faults=at_fault if isinstance(refusal, ScheduleError) else (),
        choices=desk.choices,
    )


def views(lesson: Lesson, desk: Desk) -> None:
    design = design_for(desk.accepted)
    edited = desk.accepted != lesson.experiment
    earlier = lesson.experiment if edited else lesson.builds_on.experiment if lesson.builds_on else None
    earlier = None if earlier and refusal_of(earlier) else earlier
    _picture(lesson, design, earlier, edited)
    with st.container():  # so that a message moves nothing below, which would lose the focus
        if desk.refusal:
            widgets.show_error(desk.refusal, f"The views show {desk.instead}.")
        if barrier := desk.accepted.without_barrier:
            widgets.note(f"[[Barrier]] {barrier} is taken out of this kernel, and stays out as you edit it.")
        verdict(desk)
    tabs = ["Schedule", "What changed", "Memory", "CUDA", "Loop nest"]
    launch = design.longest_launch
    further = {} if launch is None else further_views(design, launch)
    if not desk.accepted.without_barrier:  # whose verdict plays it
        further["Watch it run"] = lambda design, first: player(
            design, "lesson-watch", change=desk.accepted.with_its_barriers, launch=first
        )
    if derivation.has_derivation(design):
        further["Derivation"] = lambda design, _: derivation.derivation(design)
    edit, change, traffic, cuda, nest, *others = widgets.tabs([*tabs, *further], "lesson-tab")
    for tab, view in zip(others, further.values(), strict=True):
        if tab.open:
            with tab:
                view(design, launch or 0)
    with edit:
        _editors(lesson, desk, earlier)
    if change.open:
        with change:
            names = ("Original", "Edited") if edited else ((lesson.builds_on or lesson).title, lesson.title)
            _changes(earlier, desk.accepted, names)
    if traffic.open:
        with traffic:
            access_table(design)
    if cuda.open:
        with cuda:
            start = diff.function_line(design.source.text, launch or 0)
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
        is_checked = lesson.goals is not None  # at each edit
        if not is_checked and st.button("Check in the emulator", icon=":material/fact_check:", size="small"):
            st.session_state["lesson-checked"] = desk.asked
            st.rerun()
        if st.button(
            "Take it to the studio",
            icon=":material/arrow_forward:",
            size="small",
            disabled=desk.accepted.may_race,
            help="The studio would derive the barriers, since only a lesson can take one out."
            if desk.accepted.may_race
            else "Makes this your formula and schedule, and opens the page See. Undo brings yours back.",
        ):
            state.open_work(design.work.changed(text=desk.asked.notation, schedule=desk.asked.schedule))
            state.go("see")


def _picture(lesson: Lesson, design: Design, earlier: Experiment | None, edited: bool) -> None:
    called = lesson.experiment.label.lower() if edited else f"“{(lesson.builds_on or lesson).title}”"
    if not edited and lesson.contrast and not refusal_of(lesson.contrast):
        earlier, called = lesson.contrast, f"“{lesson.contrast.label}”"
    picture(lesson, design, design_for(earlier) if earlier else None, called)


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
    if experiment.may_race:
        return
    # The reasons rest on the registers, so they would differ by which kernel had been compiled before.
    if [design for design in dict.fromkeys((before, after)) if gauges.await_compiler(design)]:
        widgets.note("Compiling both, to learn their [[registers]]…")
    else:
        reasons(before, after, *names)
