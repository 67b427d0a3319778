"""A student's state in a lesson, and the design and the time of any experiment."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import streamlit as st

from app import recordings
from app.lessons import Experiment, Lesson, without_barrier
from app.work import Design, Work, design_of
from nautilus.errors import NautilusError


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
    if kernel := recording_of(design):
        return kernel.time_us, "recorded" if kernel.time_us else "wrong on the GPU"
    return (None, "not recorded") if experiment.without_barrier else (design.estimate.time_us, "estimated")


@lru_cache(maxsize=128)
def recording_of(design: Design) -> recordings.RecordedKernel | None:
    return recordings.recorded(design.lowered.module, design.target)
