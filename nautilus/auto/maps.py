"""The rules for stages in which each thread computes its own elements: maps, stencils and transposes."""

from __future__ import annotations

import math

from nautilus.auto.loops import arrange, cut, gather, pick
from nautilus.auto.rule import Group, Knobs, Member, Rule, ceil_div, powers_of_two
from nautilus.auto.structure import contiguous_axis, is_plain, size
from nautilus.ir import dtypes, expr
from nautilus.ir.expr import Load
from nautilus.ir.index import Computed
from nautilus.ir.layout import CHUNK_BYTES
from nautilus.ir.tensor import Tensor
from nautilus.schedule import Schedule, Stage
from nautilus.schedule.formula import Formula
from nautilus.schedule.loops import Loop

SHORT_REDUCTION = 64  # terms; up to here one thread takes them all, unrolled
_LARGEST_WINDOW = 64


def element_bytes(group: Group) -> int:
    """Of the narrowest type that the group reads in bulk; 4 if it reads nothing."""
    reads = [load for member in group.members for load in member.formula.loads]
    most = max((size(load.vars) for load in reads), default=0)
    return min((dtypes.size_of(load.dtype) for load in reads if size(load.vars) == most), default=4)


def streaming_guess(group: Group, threads: int, blocks: int, bytes_a_thread: int, access_bytes: int) -> float:
    """Memory answers at full speed when enough bytes are asked for at once, in few enough requests."""
    target = group.target
    resident = min(blocks, target.sm_count * target.occupancy(threads).blocks_per_sm) * threads
    in_flight = max(resident, 1) * min(bytes_a_thread, 64) / target.sm_count
    work = blocks * threads * bytes_a_thread / (target.dram_gb_per_s * 1e3)
    habit = 1 + 0.02 * abs(math.log2(threads / 256)) + 0.4 / access_bytes
    return 2 + habit * work * max(1, 48_000 / in_flight)


class MapRule(Rule):
    """A thread takes `rows` × `vector` neighbouring elements, and keeps in registers what they share."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        axes = group.root.formula.axes
        self.moving = [axis for axis in axes if axis.extent > 1][-2:]
        width, height = ([axis.extent for axis in reversed(self.moving)] + [1, 1])[:2]
        self.knobs = {
            "threads": powers_of_two(group.target.warp_size, 512, size(axes)),
            "vector": powers_of_two(1, CHUNK_BYTES // element_bytes(group), width),
            "rows": powers_of_two(1, 8, height),
        }

    def accepts(self, knobs: Knobs) -> bool:
        return bool(knobs["rows"] * knobs["vector"] <= 32)

    def features(self, knobs: Knobs) -> dict[str, float]:
        each, item = knobs["rows"] * knobs["vector"], element_bytes(self.group)
        blocks = ceil_div(size(self.group.root.formula.axes), each * knobs["threads"])
        width = math.gcd(knobs["vector"], self.moving[-1].extent) if self.moving else 1
        guess = streaming_guess(self.group, knobs["threads"], blocks, each * item, width * item)
        shares = any(_windows(member.formula) for member in self.group.members)
        guess *= 1 + (0.3 / knobs["rows"] + 0.01 * knobs["rows"] if shares else 0.01 * knobs["rows"])
        return {"blocks": blocks, "elements": each, "guess": guess * (1 if width == knobs["vector"] else 1.2)}

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        root, members = schedule[self.group.root.name], list(self.group.inside)
        if not root.axis:
            return
        if root.formula.combiner:
            local = schedule[schedule.cache_write(root, "local")]
            members.append(Member(local.name, self.group.root.formula, {}))
        outer: list[Loop] = list(root.axis)
        inner: list[Loop] = []
        for axis, role in reversed(list(zip(reversed(self.moving), ("vector", "rows"), strict=False))):
            digits = cut(root, axis, "outer", **{role: knobs[role]})
            outer[outer.index(root.find(axis))] = digits["outer"]
            inner += pick(digits, role)
        arrange(root, outer + inner)
        spread = cut(root, gather(root, outer, "place"), "block", thread=knobs["threads"])
        root.bind(spread["block"], "blockIdx.x")
        root.bind(spread["thread"], "threadIdx.x")
        for loop in inner:
            (root.vectorize if loop is inner[-1] and knobs["vector"] > 1 else root.unroll)(loop)
        for stage in (schedule[member.name] for member in members):
            stage.compute_at(root, spread["thread"])
            if size(stage.formula.reduce_axes) <= SHORT_REDUCTION:
                for loop in stage.reduce_axis:
                    stage.unroll(loop)
        for stage in (*(schedule[member.name] for member in members), root) if inner else ():
            self.keep_windows(schedule, stage, root, spread["thread"])

    def keep_windows(self, schedule: Schedule, reader: Stage, root: Stage, thread: Loop) -> None:
        for source in _windows(reader.formula):
            producer = schedule.producer(source)
            if not (producer and producer.host):
                schedule[schedule.cache_read(source, "local", [reader])].compute_at(root, thread)


def _windows(formula: Formula) -> list[Tensor]:
    """The tensors of which each element reads a small window that moves with it."""
    reads: dict[Tensor, list[Load]] = {}
    for load in formula.loads:
        if isinstance(load.source, Tensor):
            reads.setdefault(load.source, []).append(load)
    return [source for source, own in reads.items() if 1 < _window_size(own, formula) <= _LARGEST_WINDOW]


def _window_size(reads: list[Load], formula: Formula) -> float:
    total = 1
    for subscripts in zip(*(read.indices for read in reads), strict=True):
        moving = {at.part(lambda atom: atom.vars.isdisjoint(formula.reduce_axes)) for at in subscripts}
        if len(moving) > 1 or any(isinstance(atom, Computed) for at in subscripts for atom in at.atoms()):
            return math.inf
        offsets = [at - start for start in moving for at in subscripts]
        total *= max(at.hi for at in offsets) - min(at.lo for at in offsets) + 1
    return total


def crossing_reads(formula: Formula) -> list[Load]:
    """The reads of a map that walk through memory along another axis than its writes do."""
    last = next((axis for axis in reversed(formula.axes) if axis.extent > 1), None)
    plain = filter(is_plain, formula.loads)
    crossing = [load for load in plain if last in load.vars and contiguous_axis(load) is not last]
    along = contiguous_axis(crossing[0]) if crossing else None
    worthwhile = along and last and min(along.extent, last.extent) >= 8
    return [load for load in crossing if contiguous_axis(load) is along][:4] if worthwhile else []


class TransposeRule(Rule):
    """Reads that cut across the writes go through a padded tile, so that both are coalesced."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        formula = group.root.formula
        self.reads = crossing_reads(formula)
        self.across = contiguous_axis(self.reads[0]) or formula.axes[0]
        self.along = next(axis for axis in reversed(formula.axes) if axis.extent > 1)
        self.knobs = {
            "tile_read": powers_of_two(8, 128, self.across.extent),
            "tile_written": powers_of_two(8, 128, self.along.extent),
            "threads": powers_of_two(group.target.warp_size, 512),
            "vector": powers_of_two(1, CHUNK_BYTES // element_bytes(group)),
        }

    def accepts(self, knobs: Knobs) -> bool:
        elements = knobs["tile_read"] * knobs["tile_written"]
        shared = (elements + 4 * knobs["tile_written"]) * sum(
            dtypes.size_of(read.dtype) for read in self.reads
        )
        return bool(knobs["vector"] <= elements // knobs["threads"] <= 64 and shared <= 48 * 1024)

    def features(self, knobs: Knobs) -> dict[str, float]:
        elements, item = knobs["tile_read"] * knobs["tile_written"], element_bytes(self.group)
        blocks = ceil_div(size(self.group.root.formula.axes), elements)
        each = elements // knobs["threads"]
        guess = streaming_guess(self.group, knobs["threads"], blocks, each * item, knobs["vector"] * item)
        short_rows = sum(8 / (item * knobs[side]) for side in ("tile_read", "tile_written"))
        return {"blocks": blocks, "elements": each, "guess": guess * (1 + short_rows + each / 400)}

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        root = schedule[self.group.root.name]
        tiles = [cache for read in self.reads if (cache := _cache_of(schedule, root, read))]
        others = [loop for loop in root.axis if loop.axis not in (self.across, self.along)]
        across = cut(root, self.across, "block", tile=knobs["tile_read"])
        along = cut(root, self.along, "block", tile=knobs["tile_written"])
        blocks = [*others, across["block"], along["block"]]
        arrange(root, [*blocks, across["tile"], along["tile"]])
        block = gather(root, blocks, "block")
        root.bind(block, "blockIdx.x")
        root.cooperate(across["tile"], threads=knobs["threads"], width=knobs["vector"])
        for tile in tiles:
            tile.compute_at(root, block)
            tile.cooperate(width=knobs["vector"])
            tile.pad_rows(max(4 // dtypes.size_of(tile.tensor.dtype), 1))


def _cache_of(schedule: Schedule, reader: Stage, wanted: Load) -> Stage | None:
    """A shared copy of the tensor through which `reader` makes that read, perhaps via inlined stages."""
    for read in reader.formula.loads:
        source = schedule.tensor(read.source)
        producer = schedule.producer(source)
        crosses = read.vars >= wanted.vars and contiguous_axis(read) is contiguous_axis(wanted)
        through = producer and producer.inlined and read.vars >= wanted.vars and not crosses
        if crosses or through:
            same = [load for load in expr.loads(reader.formula.term) if load.source is source]
            access = {"access": same.index(read)} if len(same) > 1 else {}
            if not (producer and producer.declared_scope == "shared"):
                return schedule[schedule.cache_read(source, "shared", [reader], **access)]
    return None
