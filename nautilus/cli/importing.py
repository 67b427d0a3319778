"""`nautilusc import`: a PyTorch module as notation. This is the one command that runs a user's Python."""

from __future__ import annotations

import contextlib
import itertools
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated, Any

import typer

from nautilus.cli.output import say, say_code, write_output
from nautilus.errors import ArgumentError, NautilusError

_WANTED = "It must return a module and its example inputs, as in: return model, (x, y)"


def import_module(
    source: Annotated[
        str, typer.Argument(metavar="FILE.py:NAME", help="NAME() returns a module and its example inputs.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.nt", help="By default it is printed.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that exists.")] = False,
) -> None:
    """Write a PyTorch module as notation. This runs FILE.py, as pytest would."""
    from nautilus.frontends.core.names import count_of
    from nautilus.frontends.importing import from_torch, require_torch
    from nautilus.ir.tensor import Program

    file, _, name = source.rpartition(":")
    if not file or not name.isidentifier():
        raise ArgumentError(f"{source} names no function.", "Write FILE.py:NAME, as in model.py:build.")
    if not (path := Path(file)).is_file():
        raise ArgumentError(f"There is no file {path}.")
    if output and output.exists() and output.samefile(path):
        raise ArgumentError(f"The notation would overwrite {path}.", "Name another file after -o.")
    require_torch()
    with contextlib.redirect_stdout(sys.stderr):  # what it prints is no part of the notation
        match _returned_by(path, name):
            case Program(text=str()) as program:
                pass
            case [module, dict() as keywords] if callable(module):
                program = from_torch(module, **keywords)
            case [module, tuple() | list() as inputs, dict() as keywords] if callable(module):
                program = from_torch(module, *inputs, **keywords)
            case [module, tuple() | list() as inputs] | [module, *inputs] if callable(module):
                program = from_torch(module, *inputs)
            case other:
                raise ArgumentError(f"{name}() returned a {type(other).__name__}.", _WANTED)
    if not output:
        say_code(program.text or "", "python")
        return
    write_output(output, (program.text or "").encode(), replace=force)
    counts = count_of(len(program.inputs), "input"), count_of(len(program.stages), "formula")
    say(f"Wrote {output}, with {' and '.join(counts)}.")


def _returned_by(path: Path, name: str) -> Any:
    """The file may import those beside it and those of its package, and sees no command-line arguments."""
    folders = path.resolve().parents
    packages = list(itertools.takewhile(lambda x: (x / "__init__.py").is_file(), folders))
    sys.path[:0] = map(str, dict.fromkeys([folders[len(packages)], folders[0]]))
    module = ".".join([*(x.name for x in reversed(packages)), "imported"])
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        if not callable(function := runpy.run_path(str(path), run_name=module).get(name)):
            raise ArgumentError(f"{path} has no function {name}.", _WANTED)
        return function()
    except NautilusError:
        raise
    except (Exception, SystemExit) as error:
        lines = [x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)]
        place = f", line {lines[-1]}," if lines else ""
        raise ArgumentError(f"{path}{place} raised {type(error).__name__}: {error}") from None
    finally:
        sys.argv = arguments
