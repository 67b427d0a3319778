"""Which blocks the emulator runs, how many at a time, and whether that is too much work."""

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from nautilus.errors import ArgumentError, LimitError
from nautilus.ir import dtypes
from nautilus.ir.expr import Load, Op, walk
from nautilus.ir.index import Index
from nautilus.ir.instructions import (
    LoadMatrices,
    Mma,
    StoreMatrices,
    TmaLoad,
    TmaStore,
    Wgmma,
)
from nautilus.ir.node import Expr
from nautilus.ir.thread import (
    AtomicAdd,
    Block,
    Buffer,
    Call,
    Copy,
    Declare,
    For,
    If,
    Instruction,
    Launch,
    Module,
    Roles,
    Statement,
    Store,
    blocks_of,
    expressions_of,
    statements,
)
from nautilus.reference.semantics import Value

Blocks = Literal["first", "last", "edges"] | Sequence[Sequence[int]] | None

# Work counts operations times the threads that do them. NumPy's cost for a call, however short its arrays,
# is counted as so many more threads; a lone thread works on scalars, which is cheaper.
WORK_LIMIT = 10**11
_CALL_COST, _SCALAR_CALL_COST = 2000, 1000
_LOAD_COSTS = {"local": 1, "global": 6, "shared": 30}  # in operations, checks included
_STORE_COSTS = {"local": 1, "global": 40, "shared": 60}
_CHEAP_WORK = WORK_LIMIT // 50
_PRODUCTS_A_STEP = 16  # that tensor cores add to a sum

_BATCH_THREADS = 1 << 14  # so that a value stays in the processor's cache
_BATCH_BYTES = 1 << 24  # of shared and local memory


@dataclass(frozen=True)
class LaunchPlan:
    call: Call
    launch: Launch
    chosen: Sequence[int]  # the numbers of the blocks to run, in which x counts fastest

    @property
    def is_whole(self) -> bool:
        return len(self.chosen) == math.prod(self.launch.grid)

    @cached_property
    def has_background_work(self) -> bool:
        in_step = LoadMatrices | StoreMatrices | Mma
        body = statements(self.launch.body)
        return any(isinstance(each, Roles | Instruction) and not isinstance(each, in_step) for each in body)

    @property
    def batches(self) -> range:
        """Where each batch starts in `chosen`."""
        if self.has_background_work:  # a block that waits for a signal must hold up no other
            return range(len(self.chosen))
        launch = self.launch
        local = sum(each.buffer.nbytes for each in statements(launch.body) if isinstance(each, Declare))
        block_bytes = max(launch.shared_bytes + local * launch.threads, 1)
        blocks = min(_BATCH_THREADS // launch.threads, _BATCH_BYTES // block_bytes)
        return range(0, len(self.chosen), max(blocks, 1))

    @property
    def work(self) -> int:
        threads = len(self.chosen) * self.launch.threads
        calls = len(self.batches) * (_SCALAR_CALL_COST if threads == 1 else _CALL_COST)
        return max(_operations(self.launch.body), _LOAD_COSTS["shared"]) * (threads + calls)


def plan_launches(module: Module, blocks: Blocks) -> list[LaunchPlan]:
    plans = [LaunchPlan(call, launch, _choose(launch.grid, blocks)) for call, launch in module.calls]
    if blocks is not None and plans and not any(plan.chosen for plan in plans):
        grids = " and ".join(str(launch.grid) for launch in module.launches)
        raise ArgumentError(f"None of the blocks {blocks} is in the grid {grids}.")
    read = {buffer for call, launch in module.calls for buffer in call.bound(launch.reads)}
    for position, (call, launch) in enumerate(module.calls):
        whole = LaunchPlan(call, launch, _choose(launch.grid, None))
        if read.intersection(call.bound(launch.writes)) and whole.work <= _CHEAP_WORK:
            plans[position] = whole  # so that the chosen blocks of later launches get true inputs
    if (work := sum(plan.work for plan in plans)) > WORK_LIMIT:
        fewer = ", or only some blocks, as nt.check(kernel) and `nautilusc check` do"
        raise LimitError(
            f"Emulating this takes {work:.1e} units of work; the limit on emulated work is {WORK_LIMIT:.0e}.",
            f"Emulate smaller sizes{fewer if blocks is None else ''}.",
        )
    return plans


def whole_work(module: Module) -> int:
    """Of running every block, whether or not that is past the limit."""
    module = module.at()
    return sum(LaunchPlan(call, launch, _choose(launch.grid, None)).work for call, launch in module.calls)


def longest_chain(module: Module) -> int:
    """No term of any sum goes through more additions than this, which counts all that one thread makes."""
    if any(isinstance(x, AtomicAdd) for launch in module.launches for x in statements(launch.body)):
        return sys.maxsize
    return sum(_additions(launch.body) for _, launch in module.calls)


def _additions(block: Block) -> int:
    total = 0
    for statement in block:
        inner = sum(map(_additions, _usual_blocks(statement)))
        total += _trips(statement) * inner if isinstance(statement, For) else inner
        nodes = (node for node in walk(*expressions_of(statement)) if node.dtype in dtypes.FLOATS)
        total += sum(isinstance(node, Op) and node.name in ("add", "sub", "fma") for node in nodes)
        total += _PRODUCTS_A_STEP * isinstance(statement, Mma | Wgmma)
    return total


def _usual_blocks(statement: Statement) -> tuple[Block, ...]:
    return () if isinstance(statement, If) and statement.is_rare else blocks_of(statement)


def _choose(grid: tuple[int, ...], blocks: Blocks) -> Sequence[int]:
    every = range(math.prod(grid))
    picks: Sequence[Sequence[int]]
    match blocks:
        case None:
            return every
        case "first":
            return every[:1]
        case "last":
            return every[-1:]
        case "edges":  # the middle too, where a kernel may take a path without masks
            picks = [*itertools.product(*((0, extent - 1) for extent in grid)), [n // 2 for n in grid]]
        case [*picks] if all(map(_is_block_index, picks)):
            picks = [(*pick, 0, 0)[:3] for pick in picks]
        case _:
            raise ArgumentError(
                f"blocks={blocks!r} names no blocks.",
                'Give "first", "last", "edges" or a list of block indices such as [(0, 0), (3, 1)].',
            )
    inside = [pick for pick in picks if all(0 <= at < n for at, n in zip(pick, grid, strict=True))]
    return sorted({int(x + grid[0] * (y + grid[1] * z)) for x, y, z in inside})


def _is_block_index(pick: Value) -> bool:
    return (
        isinstance(pick, tuple | list)
        and 1 <= len(pick) <= 3
        and all(isinstance(coordinate, int | np.integer) for coordinate in pick)
    )


def _operations(block: Block) -> int:
    """An upper estimate of what one thread does, if it takes both sides of every branch."""
    total = 0
    for statement in block:
        inner = sum(map(_operations, _usual_blocks(statement)))
        total += 1 + _access_cost(statement) + sum(map(_expression_cost, expressions_of(statement)))
        total += (
            (statement.usual_trips or _trips(statement)) * (1 + inner)
            if isinstance(statement, For)
            else inner
        )
    return total


def _access_cost(statement: Statement) -> int:
    match statement:
        case Store(buffer):
            return _STORE_COSTS[buffer.scope]
        case Copy(target, _, source, _, count):
            return count * (_STORE_COSTS[target.scope] + _LOAD_COSTS[source.scope])
        case LoadMatrices(count=count) | StoreMatrices(count=count):
            return 2 * count * _STORE_COSTS["shared"]
        case Wgmma(n=n):
            return 300 + 4 * n
        case TmaLoad(tensor_map=tensor_map) | TmaStore(tensor_map=tensor_map):
            return 150 + math.prod(tensor_map.box) // 64
        case Instruction():
            return 100
    return 0


def _expression_cost(root: Expr) -> int:
    """A node that is used twice is computed twice."""
    costs: dict[Expr, int] = {}
    for node in walk(root):
        own = int(bool(node.children))
        if isinstance(node, Load) and isinstance(node.source, Buffer):
            own = _LOAD_COSTS[node.source.scope]
        costs[node] = own + sum(costs[child] for child in node.children)
    return costs[root]


def _trips(loop: For) -> int:
    span = loop.var.most if loop.var.is_dynamic else loop.var.extent
    if isinstance(loop.start, Index) and isinstance(loop.stop, Index):
        span = min(span, (loop.stop - loop.start).hi)
    return max(-(-span // loop.step), 0)
