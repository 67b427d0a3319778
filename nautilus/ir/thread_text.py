"""Prints Thread IR for people, in the manner of Python."""

from collections.abc import Iterator

from nautilus.ir.expr import TRUE
from nautilus.ir.index import Var
from nautilus.ir.thread import (
    Barrier,
    Block,
    Buffer,
    Comment,
    Commit,
    Copy,
    Declare,
    For,
    If,
    Launch,
    Let,
    Module,
    Statement,
    Store,
    Wait,
)

_INDENT = "    "


def to_text(module: Module) -> str:
    lines = [f"# freedom: {freedom}" for freedom in module.freedoms]
    lines += [f"argument {_declaration(buffer)}" for buffer in module.args]
    lines += [f"workspace {_declaration(buffer)} at byte {buffer.start}" for buffer in module.workspace]
    for launch in module.launches:
        lines += ["", *_launch(launch)]
    return "".join(f"{' '.join(line.splitlines())}\n" for line in lines)  # a name may hold a line break


def _declaration(buffer: Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype}[{', '.join(map(str, buffer.shape)) or '()'}]"


def _launch(launch: Launch) -> Iterator[str]:
    reads, writes = (", ".join(buffer.name for buffer in each) for each in (launch.reads, launch.writes))
    yield f"launch {launch.name}({reads}) -> {writes}:"
    for level, variables in (("blocks", launch.block_index), ("threads", launch.thread_index)):
        used = [f"{var} < {var.extent}" for var in variables if var.extent != 1]
        yield f"{_INDENT}{level} {', '.join(used) or 1}"
    for buffer in launch.shared:
        yield f"{_INDENT}shared {_declaration(buffer)} at byte {buffer.start}"
    yield from _indented(launch.body)


def _indented(block: Block) -> Iterator[str]:
    lines = [line for statement in block for line in _statement(statement)]
    return (_INDENT + line for line in lines or ["pass"])


def _statement(statement: Statement) -> list[str]:
    match statement:
        case Comment(text):
            return [f"# {text}"]
        case Declare(buffer):
            return [f"local {_declaration(buffer)}"]
        case Let(name, value):
            return [f"{name}: {f'{name.lo}..{name.hi}' if isinstance(name, Var) else name.dtype} = {value}"]
        case Store(buffer, offset, value):
            return [f"{buffer.name}[{offset}] = {value}"]
        case Copy(target, target_offset, source, source_offset, count, when, asynchronous):
            copy = f"{target.name}[{target_offset} :+ {count}] = {source.name}[{source_offset} :+ {count}]"
            return [f"{'async ' if asynchronous else ''}{copy}{'' if when is TRUE else f' if {when} else 0'}"]
        case Commit():
            return ["commit"]
        case Wait(pending):
            return [f"wait until {pending} pending"]
        case Barrier(reason):
            return [f"barrier  # {reason}"]
        case For():
            return [_loop_head(statement), *_indented(statement.body)]
        case If(condition, body, otherwise):
            return [
                f"if {condition}:",
                *_indented(body),
                *(["else:", *_indented(otherwise)] if otherwise else []),
            ]
    raise AssertionError(f"no text for {type(statement).__name__}")


def _loop_head(loop: For) -> str:
    bounds: list[object] = [loop.var.extent if loop.stop is None else loop.stop]
    if loop.start is not None or loop.step != 1:
        bounds.insert(0, 0 if loop.start is None else loop.start)
    if loop.step != 1:
        bounds.append(loop.step)
    note = {None: "", True: "  # unrolled", False: "  # not unrolled"}[loop.unroll]
    return f"for {loop.var} in range({', '.join(map(str, bounds))}):{note}"
