"""Pieces of C++ that know how tightly they bind, and the breaking of long lines."""

import re
from typing import NamedTuple

WIDTH = 110
INDENT = "  "

# C's operators, from the loosest to the tightest.
_LEVELS = (
    ("=", "+=", "-=", "*=", "/="), ("?", ":"), ("||",), ("&&",), ("|",), ("^",), ("&",), ("==", "!="),
    ("<", "<=", ">", ">="), ("<<", ">>"), ("+", "-"), ("*", "/", "%"),
)  # fmt: skip
_BINDING = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs}
PREFIX, PRIMARY = len(_LEVELS), len(_LEVELS) + 1
# Few readers know how these rank against other operators, so their operands are always bracketed.
_EASILY_MISREAD = ("|", "^", "&", "<<", ">>")


class Code(NamedTuple):
    text: str
    binding: int = PRIMARY

    def __str__(self) -> str:
        return self.text

    def binding_at_least(self, level: int) -> str:
        return self.text if self.binding >= level else f"({self.text})"


def number(text: str) -> Code:
    return Code(text, PREFIX if text.startswith("-") else PRIMARY)


def call(function: str, *operands: Code) -> Code:
    """`function` is a name, or a whole call with {} where the operands go."""
    listed = ", ".join(map(str, operands))
    return Code(function.replace("{}", listed) if "{}" in function else f"{function}({listed})")


def prefix(sign: str, operand: Code) -> Code:
    return Code(sign + operand.binding_at_least(PRIMARY), PREFIX)


def infix(left: Code, sign: str, right: Code) -> Code:
    level = _BINDING[sign]
    left_level, right_level = level, level + 1
    if sign in _EASILY_MISREAD:
        left_level = right_level = PREFIX
    elif level in (_BINDING["=="], _BINDING["<"]):
        left_level = right_level = _BINDING["+"]
    elif sign in ("&&", "||"):
        left_level, right_level = (
            level if side.binding == level else _BINDING["=="] for side in (left, right)
        )
    return Code(f"{left.binding_at_least(left_level)} {sign} {right.binding_at_least(right_level)}", level)


def conditional(condition: Code, chosen: Code, other: Code) -> Code:
    level = _BINDING["?"]
    return Code(
        f"{condition.binding_at_least(level + 1)} ? {chosen.binding_at_least(level + 1)} : {other}", level
    )


def wrap(code: str, depth: int) -> list[str]:
    """The indented lines of a statement, broken outside brackets and at loose operators where it can be."""
    lines, indent = [], INDENT * depth
    start, gaps = 0, _gaps(code) if len(indent + code) > WIDTH else {}
    while len(code) - start > (room := max(WIDTH - len(indent), WIDTH // 2)):
        fitting = [place for place in range(start + room // 4, start + room + 1) if place in gaps]
        later = (place for place in gaps if place > start + room)
        end = min(reversed(fitting), key=gaps.__getitem__) if fitting else next(later, None)
        if end is None:
            break
        lines.append(indent + code[start:end])
        start, indent = end + 1, INDENT * (depth + 2)
    return [*lines, indent + code[start:]]


def _gaps(code: str) -> dict[int, tuple[int, int]]:
    """The spaces at which a line may break, each with its depth in brackets and its operator's binding."""
    gaps, depth = {}, 0
    for token in re.finditer(r'"[^"]*"|//.*|\w<[\d, ]+>|[][()]| (?=(\S*))', code):
        if token[0] != " ":
            depth += (token[0] in "([") - (token[0] in ")]")
        elif code[token.start() - 1] in ",;" and token[1] and not token[1].startswith("//"):
            gaps[token.start()] = depth, 0
        elif token[1] in _BINDING and _BINDING[token[1]] > 0:
            gaps[token.start()] = depth, _BINDING[token[1]]
    return gaps
