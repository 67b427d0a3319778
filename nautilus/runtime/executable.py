"""Loads machine code and launches it. A `ModulePlan` is all that this needs of the IR, and it pickles."""

from collections.abc import Sequence
from dataclasses import dataclass
from threading import Lock, get_ident
from typing import Any, NamedTuple

from nautilus.errors import DeviceError
from nautilus.ir import instructions
from nautilus.ir.shapes import calculator
from nautilus.ir.sizes import Size
from nautilus.ir.thread import Copy, Instruction, Module, Roles, Statement, statements
from nautilus.runtime import graphs
from nautilus.runtime.device import (
    DeviceArray,
    context_of,
    device_errors,
    load_cupy,
    on_device,
    outside_capture,
    working_on,
)
from nautilus.runtime.parameters import Parameters, Pointers, Sizes
from nautilus.runtime.timing import is_timing_stream
from nautilus.target import Target
from nautilus.target.catalogue import present
from nautilus.target.matrix_units import MMA, WGMMA
from nautilus.target.probe import OLDEST_ARCH
from nautilus.target.tensor_maps import MapFields, fields_of

_MOST_GRAPHS = 16  # for each kernel; calls on further sets of arrays launch one by one
_PER_THREAD_STREAM = 2
# Never unloaded: we would learn of a graph's end during another capture, which unloading would break.
_CAPTURED_CODE: set[Any] = set()


@dataclass(frozen=True)
class PlannedLaunch:
    symbol: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    parameters: tuple[int, ...]  # positions among the kernel's arguments, followed by the workspace's buffers
    tensor_maps: tuple[tuple[int, MapFields], ...]  # further parameters, each with its tensor's position


@dataclass(frozen=True)
class ModulePlan:
    argument_count: int
    workspace_starts: tuple[int, ...]
    workspace_bytes: int
    launches: tuple[PlannedLaunch, ...]
    sizes: tuple[Size, ...] = ()  # given at run time; the numbers above may follow from them


def plan(module: Module, symbols: Sequence[str]) -> ModulePlan:
    """`symbols` name the launches' functions, as `Source.symbols` does."""
    positions = {buffer: at for at, buffer in enumerate((*module.args, *module.workspace))}
    launches = tuple(
        PlannedLaunch(
            symbols[call.launch],
            launch.grid,
            launch.block,
            launch.shared_bytes,
            tuple(positions[buffer] for buffer in call.bound(launch.reads + launch.writes)),
            tuple(
                (positions[call.instead.get(x.buffer, x.buffer)], fields_of(x)) for x in launch.tensor_maps
            ),
        )
        for call, launch in module.calls
        if all(launch.grid)
    )
    starts = tuple(buffer.start for buffer in module.workspace)
    return ModulePlan(len(module.args), starts, module.workspace_bytes, launches, module.sizes)


def host_for(module: Module, target: Target, device: int) -> Target:
    """The GPU with that number, if it can run what was lowered for `target`."""
    if (gpu := present(device)) is None:
        cause = f"GPU {device} is older than sm_{OLDEST_ARCH}, which Nautilus needs."
        raise DeviceError(cause, "kernel.emulate(...) runs a kernel on the CPU.")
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
        case instructions.Mma(_, a) if MMA.is_on(gpu) and not MMA.form(a.dtype).is_on(gpu):
            return f"tensor cores for {a.dtype}"
        case instructions.LoadMatrices() | instructions.Mma():
            return None if MMA.is_on(gpu) else "tensor cores of the kind that Ampere brought"
        case instructions.StoreMatrices():
            return None if gpu.arch >= 90 else "stmatrix, which came with Hopper"
        case Instruction() | Roles() if not WGMMA.is_on(gpu):
            return "support for the Hopper instructions that it uses"
    return None


class Workspace(NamedTuple):
    memory: DeviceArray
    last_use: Any = None  # an event, where the next use may be on another stream


class _Extents(NamedTuple):
    """What a call's sizes make of the plan."""

    sizes: Sizes
    grids: tuple[tuple[int, ...], ...]
    workspace_starts: tuple[int, ...]
    workspace_bytes: int


class Executable:
    """A kernel's launches, loaded on one GPU. Calls that may run at the same time get a workspace each."""

    def __init__(self, cubin: bytes, plan: ModulePlan, device: int = 0) -> None:
        self.plan, self.device = plan, device
        self._cuda = cuda = load_cupy().cuda
        self._context = context_of(device)
        self._workspaces: dict[object, Workspace] = {}
        self._outgrown: list[Workspace] = []
        maps = [each for launch in plan.launches for each in launch.tensor_maps]
        self._parameters = Parameters(plan.argument_count + len(plan.workspace_starts), maps, plan.sizes)
        numbers = tuple(launch.grid for launch in plan.launches), plan.workspace_starts, plan.workspace_bytes
        self._calculate = calculator(numbers, plan.sizes)
        self._typical = self._at(tuple(size.typical for size in plan.sizes))
        self._lock = Lock()
        self._graphs: dict[tuple[int, Pointers], Any] = {}
        self._launches = []
        with on_device(device), outside_capture():
            self._module = cuda.function.Module()
            if plan.launches:
                self._module.load(cubin)
            for launch in plan.launches:
                function = self._module.get_function(launch.symbol).ptr
                most_shared = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cuda.driver.funcSetAttribute(function, most_shared, launch.shared_bytes)
                table = self._parameters.table(launch.parameters, launch.tensor_maps)
                self._launches.append((function, (*launch.block, launch.shared_bytes), table))

    def launch(
        self, pointers: Sequence[int], stream: int | None = None, sizes: Sizes = (), lent: int | None = None
    ) -> None:
        """Queues the launches on a stream's handle, by default CuPy's current one. Checks nothing.

        Sizes that are given at run time are by default the typical ones. `lent` is the address of a workspace
        of the caller's, to use instead of the kernel's own.
        """
        stream, pointers = self._or_current(stream), tuple(pointers)
        extents = self._at(sizes) if sizes else self._typical
        try:
            with self._lock:
                if self._cuda.driver.ctxGetCurrent() == self._context:
                    self._launch(pointers, stream, extents, lent)
                else:
                    with on_device(self.device):
                        self._launch(pointers, stream, extents, lent)
        except RuntimeError:
            with device_errors():  # entered only now, since entering costs a microsecond
                raise

    def workspace(self, stream: int | None = None, sizes: Sizes = ()) -> DeviceArray:
        """The bytes that pass results between the launches on a stream."""
        extents = self._at(sizes) if sizes else self._typical
        return self._workspace(self._or_current(stream), extents.workspace_bytes).memory

    def workspace_bytes(self, sizes: Sizes = ()) -> int:
        return (self._at(sizes) if sizes else self._typical).workspace_bytes

    def _at(self, sizes: Sizes) -> _Extents:
        return _Extents(sizes, *self._calculate(*sizes))

    def _launch(self, pointers: Pointers, stream: int, extents: _Extents, lent: int | None) -> None:
        runtime, last_use = self._cuda.runtime, None
        is_captured = stream and runtime.streamIsCapturing(stream)
        if is_captured and not is_timing_stream(stream):
            _CAPTURED_CODE.add(self._module)
        if lent is not None:
            pointers += tuple([lent + start for start in extents.workspace_starts])
        elif extents.workspace_starts:
            workspace = self._for_capture if is_captured else self._workspace
            memory, last_use = workspace(stream, extents.workspace_bytes)
            pointers += tuple([memory.pointer + start for start in extents.workspace_starts])
        if is_captured:
            self._queue(pointers, stream, extents)
            return
        if last_use:
            runtime.streamWaitEvent(stream, last_use.ptr)
        # Sizes may change with every call, and recording a graph costs far more than it saves once.
        if len(self._launches) > 1 and not extents.sizes and (graph := self._graph(pointers, stream)):
            runtime.graphLaunch(graph.graphExec, stream)
        else:
            self._queue(pointers, stream, extents)
        if last_use:
            runtime.eventRecord(last_use.ptr, stream)

    def _queue(self, pointers: Pointers, stream: int, extents: _Extents) -> None:
        self._parameters.fill(pointers, extents.sizes)
        launch = self._cuda.driver.launchKernel
        for (function, block, table), grid in zip(self._launches, extents.grids, strict=True):
            if 0 not in grid:
                launch(function, *grid, *block, stream, table, 0)

    def _graph(self, pointers: Pointers, stream: int) -> Any:
        """The launches on these addresses as one CUDA graph, which costs the host no more than one launch."""
        key = stream, pointers
        if key not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            with outside_capture():
                recorder = self._cuda.Stream(non_blocking=True)
                recorder.begin_capture()
                try:
                    self._queue(pointers, recorder.ptr, self._typical)
                finally:
                    graph = recorder.end_capture()
            self._graphs[key] = graph
        return self._graphs.get(key)

    def _or_current(self, stream: int | None) -> int:
        return self._cuda.get_current_stream(self.device).ptr if stream is None else stream

    def _workspace(self, stream: int, nbytes: int) -> Workspace:
        """The per-thread stream has one handle in all threads. A new thread may get the number of an ended
        one whose work still runs, hence the event. A workspace grows when a call needs more."""
        key = (stream, get_ident()) if stream == _PER_THREAD_STREAM else stream
        if key not in self._workspaces:
            self._workspaces.setdefault(key, self._allocate(stream, nbytes, stream == _PER_THREAD_STREAM))
        held = self._workspaces[key]
        if (room := held.memory.shape[0]) < nbytes:
            if is_timing_stream(stream):  # a graph that was captured there still uses it
                self._outgrown.append(held)
            # By half at least, or a length that grows with every call would allocate with every call.
            larger = self._allocate(stream, max(nbytes, room * 3 // 2))
            held = self._workspaces[key] = larger._replace(last_use=held.last_use)
        return held

    def _for_capture(self, stream: int, nbytes: int) -> Workspace:
        """A graph may be replayed on any stream, beside other graphs, and after the kernel is gone."""
        if is_timing_stream(stream):
            return self._workspace(stream, nbytes)
        held, key = graphs.holdings(stream), (self._module, stream, nbytes)
        if key not in held:
            held[key] = self._allocate(stream, nbytes)
        workspace: Workspace = held[key]
        return workspace

    def _allocate(self, stream: int, nbytes: int, with_event: bool = False) -> Workspace:
        graphs.free_ended()
        with working_on(self.device, stream), outside_capture():
            memory = DeviceArray((nbytes,), "uint8")
            event = self._cuda.Event(disable_timing=True) if with_event else None
        return Workspace(memory, event)
