"""The stability report: does a schedule stay right and fast when shapes, knobs and GPUs change?

subject = Subject.of(program, schedule, target)
for section in report(subject):              # or only some: report(subject, ["shapes", "portability"])
    section.result, section.summary, section.tables, section.to_json()
"""

from nautilus.stability.findings import Column, Section, Table
from nautilus.stability.sections import SECTIONS, report
from nautilus.stability.subject import Subject

__all__ = ["SECTIONS", "Column", "Section", "Subject", "Table", "report"]
