"""CUDA text to machine code, with the registers and spills of each function. This needs no GPU."""

import importlib
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from nautilus.errors import CompileError
from nautilus.target import Target

INSTALL_WHEELS = (
    "Install Nautilus with the extra that suits the driver, as in pip install '.[cuda13]' in the checkout: "
    "cuda13 for driver 580 or newer, else cuda12. Neither exists for macOS."
)
# With its cache on, NVRTC leaves out the report of ptxas. Older releases have neither cache nor switch.
_FIRST_WITH_CACHE = (12, 9)
_THREADS = 8  # that compile a kernel's functions side by side
_REPORT = re.compile(
    r"Compiling entry function '(?P<symbol>\w+)'.*?Function properties for (?P=symbol)\b.*?"
    r"(?P<stack>\d+) bytes stack frame, (?P<spilled>\d+) bytes spill stores.*?Used (?P<registers>\d+) reg",
    re.DOTALL,
)


@dataclass(frozen=True)
class Resources:
    """Of one thread. Bytes of stack are in local memory: spills, and arrays that are not in registers."""

    registers: int
    spilled_bytes: int
    stack_bytes: int


@dataclass(frozen=True, repr=False)
class Compiled:
    cubin: bytes
    ptx: str
    log: str
    resources: dict[str, Resources]  # by the function's symbol

    def sass(self) -> str | None:
        """The machine code as text, or None where nvdisasm is not installed."""
        nvdisasm = shutil.which("nvdisasm")
        if nvdisasm is None:
            return None
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.cubin")
            path.write_bytes(self.cubin)
            done = subprocess.run([nvdisasm, "--print-code", path], capture_output=True, text=True)
        if done.returncode:
            raise CompileError(f"nvdisasm failed: {done.stderr.strip()}", "It may be older than NVRTC.")
        return done.stdout


def has_compiler() -> bool:
    return _nvrtc() is not None


def compiler_version() -> tuple[int, int] | None:
    """Of the NVRTC that really loads, which need not be the wheel's."""
    if (nvrtc := _nvrtc()) is None:
        return None
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def compile_source(text: str, target: Target) -> Compiled:
    if target.platform != "cuda":
        raise CompileError(f"Nautilus does not compile for {target.name}.", "Export it, and use hipcc.")
    nvrtc, version = _nvrtc(), compiler_version()
    if version is None:
        raise CompileError("The CUDA compiler, NVRTC, is not installed.", INSTALL_WHEELS)
    options = [f"--gpu-architecture={target.architecture}", "--std=c++17", "--ptxas-options=-v"]
    options.append(f"--split-compile={_THREADS}")
    if version >= _FIRST_WITH_CACHE:
        options.append("--no-cache")

    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])

    def fetch(product: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{product}Size")(program)
        content = bytes(bytearray(size))
        getattr(nvrtc, f"nvrtcGet{product}")(program, content)
        return content

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _text(fetch("ProgramLog"))
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            cause = f"NVRTC {version[0]}.{version[1]} cannot compile for {target.architecture}."
            raise CompileError(cause, INSTALL_WHEELS)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC refused the source:\n{log.strip()}")
        return Compiled(fetch("CUBIN"), _text(fetch("PTX")), log, _resources(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _nvrtc() -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # the library itself loads at the first call
    except (ImportError, RuntimeError, OSError):
        return None
    return nvrtc


def _text(content: bytes) -> str:
    return content.replace(b"\0", b"").decode(errors="replace")


def _resources(log: str) -> dict[str, Resources]:
    return {
        report["symbol"]: Resources(int(report["registers"]), int(report["spilled"]), int(report["stack"]))
        for report in _REPORT.finditer(log)
    }
