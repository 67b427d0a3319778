"""The list of lessons, which doubles as the picture of how much each one gains."""

import streamlit as st

from app import recordings
from app.learn.desk import design_for, time_of
from app.lessons import Lesson, lessons
from app.ui import widgets, words


def choose_lesson() -> Lesson:
    """The address names it."""
    every = lessons()
    chosen = every.get(st.query_params.get("lesson", ""), next(iter(every.values())))
    times = {name: time_of(lesson.experiment) for name, lesson in every.items()}
    kinds = {kind for _, kind in times.values()}
    styles = []
    with st.container(key="nt-ladder", gap=None):
        for number, (name, lesson) in enumerate(every.items(), 1):
            time_us, kind = times[name]
            timing = f"{'≈ ' * (kind == 'estimated')}{words.duration(time_us)}" if time_us else ""
            st.button(
                f"{number}\\. {lesson.title} *{timing}*",
                key=f"rung-{name}",
                type="primary" if lesson is chosen else "tertiary",
                width="stretch",
                on_click=st.query_params.update,
                args=({"lesson": name},),
            )
            floor_us = design_for(lesson.experiment).floor_us
            share = min(floor_us / time_us, 1) if time_us else 0
            styles.append(f".st-key-rung-{name} {{--share: {share:.1%}; --level: var(--nt-{lesson.level});}}")
    st.html(f"<style>{''.join(styles)}</style>")
    gpu = next((kernel.gpu for kernel in recordings.kernels().values()), "")
    recorded = (
        f"Times were recorded on an {gpu}. "
        if "recorded" in kinds
        else "There are no recordings of this code. "
    )
    estimated = (
        f"≈ marks a time [[estimated]] for the {recordings.lesson_target().title}. "
        if "estimated" in kinds
        else ""
    )
    widgets.note(f"{recorded}{estimated}A bar is the share of the [[roofline]].")
    return chosen
