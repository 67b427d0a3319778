"""The stability report, as `nautilusc check` prints it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from nautilus.cli import subject
from nautilus.cli.output import console, say, say_table
from nautilus.errors import ArgumentError

if TYPE_CHECKING:
    from nautilus.stability import Section

Sections = Annotated[
    list[str] | None,
    typer.Option(
        "--section", metavar="NAME", help="Only this part of the report, such as shapes. Repeatable."
    ),
]
Quick = Annotated[bool, typer.Option("--quick", help="Check these sizes only, with no stability report.")]

_STYLES = {"passed": "bold green", "caution": "bold yellow", "failed": "bold red", "skipped": "bold"}


def examine(
    given: subject.Subject, chosen: subject.Chosen, names: list[str] | None, quick: bool
) -> Iterator[Section]:
    """Refuses bad options at once. The work starts when the first section is asked for."""
    from nautilus import stability, tuning
    from nautilus.auto import Space

    if quick:
        if names:
            raise ArgumentError("--quick leaves the report out, so --section has no meaning with it.")
        return iter(())
    knobs = {}
    if chosen.run and chosen.run.best_trial:
        knobs = tuning.Store().trial(chosen.run.id, chosen.run.best_trial).knobs
    elif chosen.kind == "default":
        knobs = Space(given.program.outputs, given.target, given.options).default()
    status = console(stderr=True).status("Examining")
    sections = stability.report(
        stability.Subject(given.problem, chosen.schedule.to_json(), knobs),
        [name.strip() for listed in names for name in listed.split(",")] if names else None,
        lambda doing, done: status.update(f"{doing}: {done:.0%}"),
    )

    def with_progress() -> Iterator[Section]:
        while True:
            with status:
                section = next(sections, None)
            if section is None:
                return
            yield section

    return with_progress()


def say_findings(section: Section) -> None:
    say(f"\n{section.title}: {section.result}", _STYLES[section.result])
    say(section.summary)
    for table in section.tables:
        say(f"\n{table.title}" if table.title else "")
        rows = ([column.text(row) for column in table.columns] for row in table.rows)
        say_table([column.heading for column in table.columns], rows)
    for note in section.notes:
        say(note, "dim")
