"""Two texts side by side, with what differs marked and long like stretches folded."""

import difflib
import html
import re
from collections.abc import Iterator
from itertools import zip_longest

import streamlit as st

from app.ui import widgets

_CONTEXT_LINES = 3
_MOST_LINES = 3000
_WORD = re.compile(r"\w+|\s+|.")


def side_by_side(left: str, right: str, label: str, height: int = 480) -> None:
    """CUDA is compared from its first kernel on, since the helpers above it follow from that."""
    firsts = [function_line(text) for text in (left, right)]
    texts = [text.splitlines()[first - 1 :] for text, first in zip((left, right), firsts, strict=True)]
    if texts[0] == texts[1]:
        widgets.empty_state("The two are the same", "")
        return
    if max(map(len, texts)) > _MOST_LINES:
        widgets.note(f"Only the first {_MOST_LINES:,} lines are compared.")
    rows = "".join(_rows(texts[0][:_MOST_LINES], texts[1][:_MOST_LINES], firsts))
    st.html(
        f'<div class="nt-diff" role="region" tabindex="0" aria-label="{html.escape(label)}" '
        f'style="max-height: {height}px">{rows}</div>'
    )


def function_line(source: str, launch: int = 0) -> int:
    """The line of the comment above that launch's kernel; 1 for any text that has none."""
    starts = [n for n, line in enumerate(source.split("\n")) if line.startswith('extern "C" __global__')]
    return max([1, *starts[: launch + 1]])


def new_lines(before: str, after: str) -> list[int]:
    """The lines of `after`, counted from 1, that `before` lacks."""
    changes = difflib.SequenceMatcher(None, before.splitlines(), after.splitlines(), False).get_opcodes()
    return [line + 1 for kind, _, _, start, stop in changes if kind != "equal" for line in range(start, stop)]


def _rows(left: list[str], right: list[str], firsts: list[int]) -> Iterator[str]:
    shown = 0
    for group in difflib.SequenceMatcher(None, left, right, False).get_grouped_opcodes(_CONTEXT_LINES):
        yield _fold(group[0][1] - shown)
        for kind, *bounds in group:
            for old, new in zip_longest(range(*bounds[:2]), range(*bounds[2:])):
                before, after = ("" if at is None else lines[at] for at, lines in ((old, left), (new, right)))
                yield _cell(old, firsts[0], _marked(before, after), "" if kind == "equal" else "nt-a")
                yield _cell(new, firsts[1], _marked(after, before), "" if kind == "equal" else "nt-b")
        shown = group[-1][2]
    yield _fold(len(left) - shown)


def _fold(count: int) -> str:
    return f'<div class="nt-fold">{count:,} the same</div>' if count else ""


def _cell(line: int | None, first: int, content: str, tone: str) -> str:
    if line is None:
        return '<div class="nt-gap"></div>'
    return f'<div class="{tone}"><i>{line + first}</i><span>{content}</span></div>'


def _marked(line: str, other: str) -> str:
    """Where a line has only been touched up, the words that changed stand out."""
    own = _WORD.findall(line)
    matcher = difflib.SequenceMatcher(None, own, _WORD.findall(other), False)
    if line == other or matcher.ratio() < 0.7:
        return html.escape(line)
    parts = (
        (kind, html.escape("".join(own[start:stop]))) for kind, start, stop, _, _ in matcher.get_opcodes()
    )
    return "".join(text if kind == "equal" or not text else f"<mark>{text}</mark>" for kind, text in parts)
