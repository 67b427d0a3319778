"""Loads machine code and launches it. A `Plan` is all that this needs of the IR, and it pickles."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from nautilus.errors import DeviceError
from nautilus.ir import instructions
from nautilus.ir.thread import Copy, Instruction, Module, Roles, Statement, statements
from nautilus.runtime.device import DeviceArray, device_errors, load_cupy, outside_capture, working_on
from nautilus.runtime.parameters import Parameters, Pointers
from nautilus.target import Target
from nautilus.target.catalogue import present
from nautilus.target.matrix_units import MMA, WGMMA
from nautilus.target.tensor_maps import MapFields, fields_of

_MOST_GRAPHS = 16  # for each kernel; calls on further sets of arrays launch one by one


@dataclass(frozen=True)
class PlannedLaunch:
    symbol: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    parameters: tuple[int, ...]  # positions among the kernel's arguments, followed by the workspace's buffers
    tensor_maps: tuple[tuple[int, MapFields], ...]  # further parameters, each with its tensor's position


@dataclass(frozen=True)
class Plan:
    argument_count: int
    workspace_starts: tuple[int, ...]
    workspace_bytes: int
    launches: tuple[PlannedLaunch, ...]


def plan(module: Module, symbols: Sequence[str]) -> Plan:
    """`symbols` name the launches' functions, as `Source.symbols` does."""
    buffers = (*module.args, *module.workspace)
    launches = tuple(
        PlannedLaunch(
            symbol,
            launch.grid,
            launch.block,
            launch.shared_bytes,
            tuple(map(buffers.index, (*launch.reads, *launch.writes))),
            tuple((buffers.index(each.buffer), fields_of(each)) for each in launch.tensor_maps),
        )
        for launch, symbol in zip(module.launches, symbols, strict=True)
        if all(launch.grid)
    )
    starts = tuple(buffer.start for buffer in module.workspace)
    return Plan(len(module.args), starts, module.workspace_bytes, launches)


def host_for(module: Module, target: Target, device: int) -> Target:
    """The GPU with that number, if it can run what was lowered for `target`."""
    gpu = present(device)
    assert gpu is not None
    steps = (statement for launch in module.launches for statement in statements(launch.body))
    if target.platform != gpu.platform:
        lack = "is another maker's"
    elif missing := next(filter(None, (_missing_for(step, gpu) for step in steps)), None):
        lack = f"has no {missing}"
    elif any(launch.shared_bytes > gpu.max_shared_per_block for launch in module.launches):
        lack = f"has only {gpu.max_shared_per_block:,} bytes of shared memory for a block"
    else:
        return gpu
    cause = f"The kernel was built for {target.name}, and this GPU, the {gpu.title}, {lack}."
    raise DeviceError(cause, "Build it for target.cuda(), or run it with kernel.emulate(...).")


def _missing_for(step: Statement, gpu: Target) -> str | None:
    match step:
        case Copy(asynchronous=True) if not gpu.has_async_copy:
            return "asynchronous copies"
        case instructions.LoadMatrices() | instructions.WarpMultiply():
            return None if MMA.is_on(gpu) else "tensor cores of the kind that Ampere brought"
        case instructions.StoreMatrices():
            return None if gpu.arch >= 90 else "stmatrix, which came with Hopper"
        case Instruction() | Roles() if not WGMMA.is_on(gpu):
            return "support for the Hopper instructions that it uses"
    return None


class Executable:
    """A kernel's launches, loaded on one GPU, with one workspace for each stream that it has run on."""

    def __init__(self, cubin: bytes, plan: Plan, device: int = 0) -> None:
        self.plan, self.device = plan, device
        self._cuda = cuda = load_cupy().cuda
        self._workspaces: dict[int, tuple[DeviceArray, Pointers]] = {}
        maps = [each for launch in plan.launches for each in launch.tensor_maps]
        self._parameters = Parameters(plan.argument_count + len(plan.workspace_starts), maps)
        self._lock = threading.Lock()
        self._thread = threading.local()
        self._graphs: dict[tuple[int, Pointers], Any] = {}
        self._launches = []
        with device_errors(), cuda.Device(device), outside_capture():
            self._module = cuda.function.Module()
            if plan.launches:
                self._module.load(cubin)
            for launch in plan.launches:
                function = self._module.get_function(launch.symbol).ptr
                most_shared = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cuda.driver.funcSetAttribute(function, most_shared, launch.shared_bytes)
                shape = (*launch.grid, *launch.block, launch.shared_bytes)
                table = self._parameters.table(launch.parameters, launch.tensor_maps)
                self._launches.append((partial(cuda.driver.launchKernel, function, *shape), table))

    def launch(self, pointers: Sequence[int], stream: int | None = None) -> None:
        """Queues the launches on a stream's handle, by default CuPy's current one. Checks nothing."""
        runtime, stream, pointers = self._cuda.runtime, self._or_current(stream), tuple(pointers)
        if self.plan.workspace_starts:
            pointers += self._workspace(stream)[1]
        try:
            previous = runtime.getDevice()
            if previous != self.device or not hasattr(self._thread, "has_context"):
                runtime.setDevice(self.device)
                self._thread.has_context = True
            try:
                with self._lock:
                    if len(self._launches) > 1 and (graph := self._graph(pointers, stream)):
                        runtime.graphLaunch(graph.graphExec, stream)
                    else:
                        self._queue(pointers, stream)
            finally:
                if previous != self.device:
                    runtime.setDevice(previous)
        except RuntimeError:
            with device_errors():  # entered only now, since entering costs a microsecond
                raise

    def _queue(self, pointers: Pointers, stream: int) -> None:
        self._parameters.fill(pointers)
        for launch, table in self._launches:
            launch(stream, table, 0)

    def _graph(self, pointers: Pointers, stream: int) -> Any:
        """The launches on these addresses as one CUDA graph, which costs the host no more than one launch."""
        if self._cuda.runtime.streamIsCapturing(stream):
            return None
        key = stream, pointers
        if key not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            with outside_capture():
                recorder = self._cuda.Stream(non_blocking=True)
                recorder.begin_capture()
                try:
                    self._queue(pointers, recorder.ptr)
                finally:
                    graph = recorder.end_capture()
            self._graphs[key] = graph
        return self._graphs.get(key)

    def workspace(self, stream: int | None = None) -> DeviceArray:
        """The bytes that pass results between the launches on a stream."""
        return self._workspace(self._or_current(stream))[0]

    def _or_current(self, stream: int | None) -> int:
        return self._cuda.get_current_stream(self.device).ptr if stream is None else stream

    def _workspace(self, stream: int) -> tuple[DeviceArray, Pointers]:
        if stream not in self._workspaces:
            with working_on(self.device, stream), outside_capture():
                memory = DeviceArray((self.plan.workspace_bytes,), "uint8")
            pointers = tuple(memory.pointer + start for start in self.plan.workspace_starts)
            self._workspaces.setdefault(stream, (memory, pointers))
        return self._workspaces[stream]
