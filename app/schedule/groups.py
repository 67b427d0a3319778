"""Sorts a schedule's steps by what they are for.

A step's purpose is read from what became of the stage and the loops that it names: a split is for the block
tile if its outer part ends up bound to blocks. So it does not matter who wrote the steps, or in which order.
"""

from dataclasses import dataclass
from enum import Enum

from app.work import root_of
from nautilus.schedule import Schedule, Stage, Step
from nautilus.schedule.loops import BLOCK_UNITS, THREAD_UNITS


class Purpose(Enum):
    REWRITE = "rewrite formulas", "the same values, in a form that schedules better"
    REPEAT = "repeat launches", "run the launches of an equal stage again, on other tensors"
    PAD = "pad operands", "a launch that copies an input into a handier shape"
    CUT = "cut into pieces", "a launch that cuts float32 into bfloat16 pieces"
    PARTS = "split the reduction", "partial results, which are combined later"
    CONFLICTS = "settle conflicts", "what happens where several updates go to one element"
    BLOCK = "block tile", "which part of the result each block takes"
    THREAD = "thread tile", "which part of that each thread takes"
    FUSE = "fuse stages", "compute a stage where it is needed"
    ACCUMULATE = "accumulate", "keep the running results on the chip"
    REDUCE = "reduction tile", "the terms that are taken at one time, and by whom"
    STAGE = "stage operands", "copy tiles into shared memory"
    REGISTERS = "operands in registers", "read a value once, and use it often"
    MATRIX = "tensor cores", "multiply whole tiles in one instruction"
    PIPELINE = "pipeline", "load the next tiles while computing"
    STORE = "store the result", "send it through shared memory"
    INNER = "inner loops", "the order and the width of a thread's own work"
    LAUNCH = "launch settings", "blocks, registers and quick functions"

    def __init__(self, title: str, meaning: str) -> None:
        self.title, self.meaning = title, meaning


@dataclass(frozen=True)
class Group:
    launch: str  # the stage that it writes; empty for steps that belong to no launch
    purpose: Purpose
    steps: list[int]  # positions in the trace


_OF_PRIMITIVE = {
    "pipeline": Purpose.PIPELINE,
    "tensorize": Purpose.MATRIX,
    "merge_sums": Purpose.REWRITE,
    "expand": Purpose.REWRITE,
    "pad_terms": Purpose.REDUCE,
    "promote": Purpose.MATRIX,
    "compute_inline": Purpose.REWRITE,
    "repeat": Purpose.REPEAT,
    "rfactor": Purpose.PARTS,
    "rfactor_dependent": Purpose.PARTS,
    "recentre": Purpose.PARTS,
    "split_scan": Purpose.PARTS,
    "balance": Purpose.PARTS,
    "atomic": Purpose.CONFLICTS,
    "sort_updates": Purpose.CONFLICTS,
    "last_updates": Purpose.CONFLICTS,
    "running": Purpose.REWRITE,
    "cache_common": Purpose.FUSE,
    "persist": Purpose.LAUNCH,
    "min_blocks": Purpose.LAUNCH,
    "approximate": Purpose.LAUNCH,
}
_OF_PRE_PASS = {"pad": Purpose.PAD, "cache_pieces": Purpose.CUT}
_PLACING = ("compute_at", "compute_root", "roll", "store_with", "set_scope")
_OF_STORAGE = ("transpose", "pad_rows", "swizzle", "widen")


def groups(schedule: Schedule) -> list[Group]:
    """Launch by launch, and within one from the outside in."""
    trace = schedule.trace
    makers = {x: x.steps[0] for x in schedule.stages if x.steps and trace[x.steps[0]].stage is None}
    made = {position: stage for stage, position in makers.items()}
    made_by = {stage: trace[position].primitive for stage, position in makers.items()}
    found: dict[tuple[Stage | None, Purpose], list[int]] = {}
    for position, step in enumerate(trace):
        stage = made.get(position) or _named(schedule, step)
        purpose = _purpose(step, stage, made_by) if stage else Purpose.REWRITE
        launch = None if stage is None or purpose in (Purpose.REWRITE, Purpose.REPEAT) else root_of(stage)
        found.setdefault((launch, purpose), []).append(position)
    order = {key: number for number, key in enumerate([None, *schedule.stages, *Purpose])}
    return [
        Group(launch.name if launch else "", purpose, found[launch, purpose])
        for launch, purpose in sorted(found, key=lambda pair: (order[pair[0]], order[pair[1]]))
    ]


def _named(schedule: Schedule, step: Step) -> Stage | None:
    name = step.stage or next(iter(step.arguments), step.options.get("tensor"))
    return schedule.producer(schedule.tensor(name))


def _purpose(step: Step, stage: Stage, made_by: dict[Stage, str]) -> Purpose:
    if stage.inlined and made_by.get(stage) in ("pad", "cache_operands"):  # its pieces have taken its place
        return Purpose.REWRITE
    if made_by.get(root_of(stage)) in _OF_PRE_PASS:
        return _OF_PRE_PASS[made_by[root_of(stage)]]
    if step.primitive in _OF_PRIMITIVE:
        return _OF_PRIMITIVE[step.primitive]
    is_shared, is_written = stage.scope == "shared", made_by.get(stage) == "cache_write"
    if made_by.get(stage) in ("cache_read", "cache_operands", "cache_pieces") and stage.scope != "global":
        return Purpose.STAGE if is_shared else Purpose.REGISTERS
    if step.primitive == "bulk_copy" or (is_written and is_shared and not stage.formula.combiner):
        return Purpose.STORE
    if step.stage is None or step.primitive in (*_PLACING, *_OF_STORAGE):
        return Purpose.ACCUMULATE if is_written else Purpose.FUSE if step.stage else Purpose.REWRITE
    return _of_loops(step, stage)


def _of_loops(step: Step, stage: Stage) -> Purpose:
    tree, names = stage.tree, [*step.arguments, *step.options.values()]
    named = [loop for loop in tree.loops if loop.name in names]
    units = {leaf.unit for loop in named for leaf in tree.leaves_from(loop)}
    if units.intersection(BLOCK_UNITS):
        return Purpose.BLOCK
    if any(loop.reduces for loop in named):
        return Purpose.REDUCE
    if units.intersection(THREAD_UNITS) or step.primitive == "cooperate":
        return Purpose.THREAD
    return Purpose.INNER if named else Purpose.PARTS  # rfactor has taken its loops to another stage
