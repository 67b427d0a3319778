"""What a section of the report finds, as plain data that prints, draws and turns into JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

Result = Literal["passed", "caution", "failed", "skipped"]
Row = dict[str, Any]  # by column; a value that is missing or None was not found


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    form: str = ""  # as `format` takes it

    def text(self, row: Row) -> str:
        value = row.get(self.key)
        return "–" if value is None else format(value, self.form)


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    columns: tuple[Column, ...]
    rows: tuple[Row, ...]


@dataclass(frozen=True)
class Findings:
    """Only a wrong result, a crash or a failure to compile fails. A refusal or a cliff is a caution."""

    result: Result
    summary: str
    tables: tuple[Table, ...] = ()
    notes: tuple[str, ...] = ()  # what could not be done here, and why


@dataclass(frozen=True, kw_only=True)
class Section(Findings):
    name: str
    title: str

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"tables": {table.name: list(table.rows) for table in self.tables}}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
