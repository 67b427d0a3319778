"""The standalone file: a header comment, the kernels, a C launcher and a self-test."""

import shlex
from dataclasses import dataclass
from pathlib import PurePath

from nautilus.codegen.dialect import TYPES, Dialect, sections
from nautilus.codegen.leeway import Leeway
from nautilus.codegen.module import dialect_for, global_names, join_helpers, print_module
from nautilus.codegen.names import Names, ascii_name, comment
from nautilus.codegen.reference import ReferencePrinter, kept_tensors, value_type, work_of
from nautilus.codegen.syntax import wrap
from nautilus.ir import dtypes
from nautilus.ir.tensor import Program
from nautilus.ir.thread import Buffer, Launch, Module
from nautilus.target import Target
from nautilus.target.tensor_maps import fields_of

SELF_TEST = "NAUTILUS_SELF_TEST"
DEFAULT_SHARED_LIMIT = 48 * 1024  # a launch that needs more must ask for it
FEWEST_SAMPLES = 1024
FLOPS_AN_INTERVAL_OPERATION = 50  # a guess, which only sets how large an output is compared whole
_SELF_TEST_HEADERS = ("algorithm", "cstdio", "cstdlib", "functional", "vector")


@dataclass(frozen=True)
class Provenance:
    """What the header says about the kernel, as text."""

    expression: str
    schedule: str
    timing: str


def print_file(
    program: Program, module: Module, name: str, target: Target, provenance: Provenance, file_name: str
) -> str:
    """The launcher is named after `name`. `file_name` goes into the line that compiles the file."""
    dialect, name = dialect_for(module, target), ascii_name(name)
    source = print_module(module, name, target)
    launcher = "\n".join(_launcher(module, name, source.symbols, target, dialect))
    self_test = "\n".join(_self_test(program, module, name, target, dialect))

    in_source, in_launcher = dialect.helpers_for(source.text), dialect.helpers_for(source.text + launcher)
    for_launcher = {helper: text for helper, text in in_launcher.items() if helper not in in_source}
    in_test = dialect.helpers_for(self_test)
    for_test = {helper: text for helper, text in in_test.items() if helper not in in_launcher}
    includes = "\n".join(f"#include <{header}>" for header in _SELF_TEST_HEADERS)
    return (
        "".join(f"{line}\n" for line in _header(program, provenance, _command(dialect, file_name)))
        + f"{source.text.rstrip()}{join_helpers(for_launcher)}\n\n{launcher}\n\n"
        + f"#ifdef {SELF_TEST}\n{includes}{join_helpers(for_test)}\n\n{self_test}\n#endif\n"
    )


def _command(dialect: Dialect, file_name: str) -> str:
    path = PurePath(file_name)
    source, program = (f"./{x}" if x.startswith("-") else x for x in (path.name, f"{path.stem}_test"))
    language = "" if path.suffix == f".{dialect.language}" else f" -x {dialect.language}"
    return (
        f"{dialect.compile_command} -D{SELF_TEST}{language} {shlex.quote(source)} -o {shlex.quote(program)}"
    )


def _header(program: Program, provenance: Provenance, command: str) -> list[str]:
    arguments = [f"{'input ' if tensor.body is None else 'output'} {tensor!r}" for tensor in program.args]
    lines = []
    # Users' text is indented, so none of it can pass for the line that compiles the file.
    for title, body in (
        ("Expression:", provenance.expression.strip().splitlines()),
        ("Arguments, each contiguous, row-major and aligned to 16 bytes:", arguments),
        ("Schedule:", provenance.schedule.strip().splitlines() or ["the plain loop nest"]),
    ):
        lines += [title, *(f"  {line}" for line in body), ""]
    lines += [f"Timing: {provenance.timing}", ""]
    lines += [
        f"This builds the self-test. For an object file, put -c in place of -D{SELF_TEST}.",
        command,
        "",
    ]
    return list(map(comment, lines))


def _launcher(
    module: Module, name: str, symbols: tuple[str, ...], target: Target, dialect: Dialect
) -> list[str]:
    api = target.platform
    names = global_names(module, dialect, *symbols, "workspace", "stream", "status")
    written = {buffer for launch in module.launches for buffer in launch.writes}
    parameters = [
        f"{'const ' if buffer not in written and buffer.size else ''}{_outside_type(buffer)}* {names[buffer]}"
        for buffer in module.args
    ]
    pointers = [names[buffer] for buffer in module.args if buffer.size]
    if module.workspace_bytes:
        pointers.append("workspace")

    body = []
    if pointers:
        any_null = " || ".join(f"!{pointer}" for pointer in pointers)
        body.append(f"if ({any_null}) return {api}ErrorInvalidValue;")
        low_bits = " | ".join(f"size_t({pointer})" for pointer in pointers)
        body.append(f"if (({low_bits}) % 16 != 0) return {dialect.misaligned_error};")
    for buffer in module.workspace:
        pointer, place = f"{TYPES[buffer.dtype]}*", f"static_cast<char*>(workspace) + {buffer.start}"
        body.append(f"{pointer} const {names[buffer]} = reinterpret_cast<{pointer}>({place});")
    body.append(f"{api}Error_t status = {api}Success;")
    for launch, symbol in zip(module.launches, symbols, strict=True):
        if all(launch.grid):
            body += _launch(launch, symbol, names, module, api)
    body.append("return status;")

    signature = ", ".join([*parameters, "void* workspace", f"{api}Stream_t stream"])
    return [
        f'extern "C" size_t {name}_workspace_bytes() {{ return {module.workspace_bytes}; }}',
        "",
        "// Queues the kernel on `stream`. Calls that may run at the same time need a workspace each.",
        *wrap(f'extern "C" {api}Error_t {name}_launch({signature}) {{', 0),
        *(line for statement in body for line in wrap(statement, 1)),
        "}",
    ]


def _launch(launch: Launch, symbol: str, names: Names, module: Module, api: str) -> list[str]:
    def argument(buffer: Buffer) -> str:
        if buffer not in module.args or _outside_type(buffer) != "void":
            return names[buffer]
        return f"static_cast<{'const ' * (buffer in launch.reads)}{TYPES[buffer.dtype]}*>({names[buffer]})"

    statements, check = [], f"if (status != {api}Success) return status;"
    # This call also gives the thread the context that encoding a tensor map needs.
    if api == "cuda" and (launch.shared_bytes > DEFAULT_SHARED_LIMIT or launch.tensor_maps):
        attribute = f"cudaFuncAttributeMaxDynamicSharedMemorySize, {launch.shared_bytes}"
        statements += [f"status = cudaFuncSetAttribute({symbol}, {attribute});", check]
    arguments = list(map(argument, (*launch.reads, *launch.writes)))
    for tensor_map in launch.tensor_maps:
        name, fields = names.declare(tensor_map, f"{tensor_map.buffer.name}_map"), fields_of(tensor_map)
        axes = ", ".join(f"{{{', '.join(map(str, x))}}}" for x in (fields.shape, fields.strides, fields.box))
        details = f"{names[tensor_map.buffer]}, {fields.element_type}, {axes}, {fields.swizzle}"
        statements += [f"TensorMap {name};", f"status = encode_tensor_map(&{name}, {details});", check]
        arguments.append(name)
    shape = f"dim3{launch.grid}, dim3{launch.block}, {launch.shared_bytes}, stream"
    statements.append(f"{symbol}<<<{shape}>>>({', '.join(arguments)});")
    statements.append(f"status = {api}GetLastError();")
    return statements if launch is module.launches[-1] else [*statements, check]


def _outside_type(buffer: Buffer) -> str:
    """Callers have their own types for 16-bit floats."""
    return "void" if buffer.dtype in dtypes.HALVES else TYPES[buffer.dtype]


def _self_test(program: Program, module: Module, name: str, target: Target, dialect: Dialect) -> list[str]:
    parts, kept = sections("self_test.cuh"), kept_tensors(program)
    budget = int(target.peak_flops("float64")) // FLOPS_AN_INTERVAL_OPERATION  # about a second's work
    main = ["self_test::Test test;"]
    for position, tensor in enumerate(program.args):
        template = f"<{program.tensors.index(tensor)}, {TYPES[tensor.dtype]}>"
        if tensor.body is None:
            main.append(f"auto* argument{position} = test.input{template}({tensor.size});")
        else:
            samples = min(tensor.size, max(budget // work_of(tensor, kept), FEWEST_SAMPLES))
            details = f'"{ascii_name(tensor.name)}", {tensor.size}, {samples}'
            main.append(f"auto* argument{position} = test.output{template}({details});")
    for tensor in kept:
        held = value_type(tensor.dtype).replace("Real", "self_test::Real")
        main.append(f"test.intermediate<{program.tensors.index(tensor)}, {held}>({tensor.size});")
    arguments = "".join(f"argument{position}, " for position in range(len(program.args)))
    main.append(
        f"const auto launch = [&](void* workspace) {{ return {name}_launch({arguments}workspace, 0); }};"
    )
    main.append(f"return test.run({name}_workspace_bytes(), launch);")
    return [
        "namespace self_test {",
        "",
        parts["arithmetic"],
        "",
        "// The expression as plain loops. A place is a row-major position in a tensor.",
        "struct Reference : Arithmetic {",
        *ReferencePrinter(program, dialect, Leeway(module)).members(),
        "};",
        "",
        parts["harness"].replace("cuda", target.platform),
        "",
        "}  // namespace self_test",
        "",
        "int main() {",
        *(line for statement in main for line in wrap(statement, 1)),
        "}",
    ]
