"""Pictures come from Tile IR. The emulator's record of who wrote and read what says if they are true."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest

from benchmarks.advisor import is_plain
from nautilus import analysis, frontends, target
from nautilus.analysis import pictures
from nautilus.analysis.pictures import Mark
from nautilus.analysis.pictures.zoom import trace
from nautilus.analysis.sampling import depends_on_data
from nautilus.auto import Space
from nautilus.ir.expr import TRUE
from nautilus.ir.tensor import Scatter
from nautilus.ir.thread import Copy, For, Instruction, statements
from nautilus.lower import lower
from nautilus.schedule import Schedule
from tests.analysis.test_pictures import drawn
from tests.analysis.witness import NOBODY, Witness, random_inputs, run_block
from tests.emulate.test_record import BY_ENGINE
from tests.kernels import H100, ON_WGMMA, PRODUCT, TILED_PRODUCT
from tests.long import LONG, SCALE

SAMPLES = {sample.name: sample.text for sample in frontends.samples()}
QUICK = ("attention_causal", "gemv", "softmax", "transpose", "depthwise", "embedding")
MOST_SCENES = 5  # a ranking has one for each rank, all alike
CUT_IN_REGISTERS = """s.cache_pieces("A_shared", "local", ["C_local"])
s["A_pieces"].compute_at("C_local", "k_outer")
s["C_local"].promote()
"""
BY_HAND = {
    "persistent": (PRODUCT.replace("64, 64, 32", "70, 150, 20"), TILED_PRODUCT + 's["C"].persist(2)'),
    "persistent, from both ends": (
        "X: float32[40, 40]\ny[i] = sum(X[i, k] for k in range(40) if k <= i)",
        """s["y"].split("i", factor=4)
        s["y"].bind("i_outer", "blockIdx.x")
        s["y"].bind("i_inner", "threadIdx.x")
        s["y"].persist(3)""",
    ),
    "staged by other threads": (
        "X: float32[40, 50]\nY[i, j] = 2 * X[i, j]",
        """s.cache_write("Y", "shared")
        s["Y"].split("i", factor=16)
        s["Y"].bind("i_outer", "blockIdx.x")
        s["Y"].bind("j", "threadIdx.x")
        s["Y_shared"].compute_at("Y", "i_outer")
        s["Y_shared"].bind("i", "threadIdx.x")""",
    ),
    "more lanes than terms": (
        "X: float32[9, 21]\nb: float32[9]\nT[i] += X[i, k]\ny[i] = T[i] + b[i]",
        """s["y"].split("i", factor=2)
        s["y"].bind("i_outer", "blockIdx.x")
        s["y"].bind("i_inner", "threadIdx.y")
        s["T"].compute_at("y", "i_inner")
        s["T"].split("k", factor=32)
        s["T"].bind("k_inner", "threadIdx.x")""",
    ),
    "by the copy engine": (SAMPLES["gemm_bf16"].replace("4096, 4096, 4096", "136, 128, 128"), BY_ENGINE),
    "in pieces": (
        PRODUCT.replace("64, 64, 32", "72, 40, 64").replace("B: float32", "B: bfloat16"),
        ON_WGMMA.replace('s["C_local"].tensorize', CUT_IN_REGISTERS + 's["C_local"].tensorize'),
    ),
    "plain": (PRODUCT.replace("64, 64, 32", "5, 3, 4"), ""),
}


@dataclass
class Case:
    """An element of what a launch writes, and the run of its block."""

    schedule: Schedule
    kernel: object
    launch: object
    output: object

    @cached_property
    def axes(self):
        return pictures.axis_names(self.schedule.names)

    @cached_property
    def mapping(self):
        return pictures.output_mapping(self.kernel, self.output, self.axes[self.output.name])

    @cached_property
    def view(self):
        return pictures.zoom(self.mapping, [extent * 3 // 4 for extent in self.output.shape], 32)

    @cached_property
    def witness(self):
        return Witness(self.launch, self.view.owner.block)

    @cached_property
    def slice(self):
        return self.witness.slice(self.buffer(self.output.name), self.offset)

    @property
    def offset(self):
        return np.ravel_multi_index(self.view.element, self.output.shape) if self.output.shape else 0

    @property
    def statements(self):
        return pictures.flow_of(self.kernel).statements

    @property
    def has_instructions(self):
        return any(each.assign.instruction for each in self.statements)

    def buffer(self, name):
        return next(buffer for buffer in self.launch.reads + self.launch.writes if buffer.name == name)


def small(text, longest):
    """With ragged edges, and with room for tensor cores."""
    program = frontends.parse(text)
    sizes = frontends.plain_sizes(program) | {x: size for x, size in program.sizes.items() if size >= 2**20}
    shrunk = {x: longest if size > 128 else 64 if size > 60 else min(size, 10) for x, size in sizes.items()}
    if "PAGE" in sizes:  # whole pages, and whole groups of heads
        shrunk |= {"PAGE": 8, "H": 8}
    return frontends.parse(text, **shrunk).at()


def subjects():
    yield from (pytest.param((name, None, 0), id=name) for name in BY_HAND)
    yield pytest.param(("gemm_bf16", "a100", 0), id="mma")
    for name, text in SAMPLES.items():
        program = frontends.parse(text)
        if any(x.old or isinstance(x, Scatter) for x in program.stages):
            continue  # a witness sees one block, which does not settle what an update leaves in an element
        for draw in range(1 + SCALE * LONG * is_plain(program)):
            marks = [] if name in QUICK else pytest.mark.long
            yield pytest.param((name, "h100", draw), id=f"{name}-{draw}", marks=marks)


@pytest.fixture(scope="module", params=list(subjects()))
def cases(request):
    name, gpu, draw = request.param
    gpu = target.cuda(gpu) if gpu else H100
    if name in BY_HAND:
        program = frontends.parse(BY_HAND[name][0])
        schedule = Schedule.from_python(program.outputs, BY_HAND[name][1])
    else:
        program = small(SAMPLES[name], 200 if "attention" in name else 72)
        space = Space(program.outputs, gpu)
        schedule = space.schedule(space.sample(1, draw)[0] if draw else space.starts()[0])
    lowered = lower(schedule, program.args, gpu)
    launches = zip(lowered.tiles, lowered.module.launches, strict=True)
    return [
        Case(schedule, kernel, launch, output) for kernel, launch in launches for output in kernel.outputs
    ]


def test_each_element_is_shown_with_the_thread_that_computes_it(cases):
    for case in cases:
        view, buffer = case.view, case.buffer(case.output.name)
        storers, computers = case.witness.storers(buffer), case.witness.computers(buffer)
        assert storers[case.offset] == (0 if view.storer is None else view.storer)
        threads = np.where(computers == NOBODY, storers, computers)
        if view.storer is None and computers[case.offset] == NOBODY:
            continue  # no thread computes it, and none stores it
        own, shown = threads[case.offset], [at for at, _ in drawn(view.block)]
        assert view.owner.thread == own and (storers[shown] != NOBODY).all()
        assert len(shown) == (storers != NOBODY).sum() or case.mapping.turns or not view.whole
        assert dict(drawn(view.block)) == {at: threads[at] // 32 for at in shown}
        lanes, turns = dict(drawn(view.warp)), dict(drawn(view.thread))
        if not view.whole:  # each picture then has its own page
            shown = {*shown, *lanes, *turns}
        assert lanes == {at: threads[at] % 32 for at in shown if threads[at] // 32 == own // 32}
        assert set(turns) == {at for at in shown if threads[at] == own}


def test_a_team_is_every_thread_that_adds_to_the_element(cases):
    for case in (case for case in cases if not case.has_instructions):
        workers, teams = case.slice[1], pictures.teams(case.mapping, case.view)
        adding = {x.assign.origin.stage: workers[x.assign.origin] for x in case.statements if x.reduces}
        by_data = any(depends_on_data(x.assign.mask) for x in case.statements)
        for team in teams:
            threads = set(team.threads.tolist())
            assert threads >= adding[team.stage] if by_data else threads == adding[team.stage]
        if len(adding) == 1:
            assert bool(teams) == bool(set().union(*adding.values()) - {case.view.owner.thread})


def test_the_inputs_are_those_that_the_block_reads_and_the_element_needs(cases):
    for case in cases:
        view, demands = case.view, trace(case.mapping, case.view).demands
        skips_terms = any(x.assign.point and x.assign.point.matters is not TRUE for x in case.statements)
        is_scan = any(x.state for x in case.statements)  # its lanes see later steps too, and pass them over
        others = random_inputs(case.launch, 1)
        for reading in pictures.inputs_read(case.mapping, view, case.axes):
            buffer, picture = case.buffer(reading.picture.plane.name), reading.picture
            needed = np.zeros(buffer.shape, bool)
            for demand in (demand for source, demand in demands.items() if source.name == buffer.name):
                needed[tuple(demand.elements.T)] = True
            others[buffer][needed] = case.witness.inputs[buffer][needed]
            assert reading.count == needed.sum() or (reading.from_data and reading.count is None)

            read = np.zeros(picture.cells.shape, bool)
            elements = np.stack(np.unravel_index(case.witness.read(buffer), buffer.shape or (1,)), axis=1)
            read[tuple(picture.plane.project(elements) // np.array(picture.steps)[:, None])] = True
            marked = picture.cells != Mark.REST
            assert reading.from_data or (marked <= read).all()
            assert (read <= marked).all() or case.mapping.turns
            if not (case.has_instructions or reading.from_data):
                reached = case.slice[0][buffer]
                assert (needed.ravel() <= reached).all() and (
                    skips_terms or is_scan or (reached <= needed.ravel()).all()
                )

        output = case.buffer(case.output.name)
        changed = run_block(case.launch, view.owner.block, others)[output]
        assert changed[view.element] == case.witness.outputs[output][view.element]


def test_a_tile_holds_in_each_step_the_part_of_the_tensor_that_is_named(cases):
    for case in (case for case in cases if not case.has_instructions):
        for scene in pictures.scenes(case.kernel)[:MOST_SCENES]:
            first = pictures.first_visit(scene, case.mapping, case.view)
            assert not pictures.is_skipped(scene, case.view.owner, first)
            later = [min(at + 1, loop.hi) for at, loop in zip(first, scene.loops, strict=True)]
            for iteration in first, later:
                for holding in pictures.snapshot(scene, case.view.owner, iteration, case.axes)[:-1]:
                    if (box := named_box(case, holding.content)) is None:
                        continue
                    values = values_read(case, scene, iteration, holding.source.name)
                    assert np.isin(values, [0, *box.ravel()]).all()
                    if holding.source.name in ("A_local", "B_local") and iteration is first:
                        assert np.isin([box.flat[0], box.flat[-1]], values).all()


def named_box(case, content):
    """The values in a box such as A[0…31, 21], if the launch reads that tensor."""
    name, _, spans = content.rstrip("]").partition("[")
    if name not in [buffer.name for buffer in case.launch.reads] or spans == "()":
        return None
    ends = [[int(end) for end in span.split("…")] for span in spans.split(", ")]
    return case.witness.inputs[case.buffer(name)][tuple(slice(x[0], x[-1] + 1) for x in ends)].astype(float)


def values_read(case, scene, iteration, tile):
    """By the scene's statement in that iteration."""
    statement, now = scene.statement, dict(zip(scene.loops, iteration, strict=True))
    for var, place in statement.around.places.items():
        now[var] = place.evaluate(case.view.tile | now)
    found = (
        access.values.astype(float)
        for step, access in case.witness.record.accesses()
        if (access.buffer.name, access.writes, step.statement.origin)
        == (tile, False, statement.assign.origin)
        and all(
            step.values.get(x, [None])[0] == at for x, at in now.items() if x not in statement.around.turns
        )
    )
    return np.concatenate([[], *found])


def test_a_warp_s_access_is_drawn_as_the_cuda_makes_it(cases):
    for case in cases:
        made = defaultdict(set)  # threads and offsets, by buffer, direction and elements at once
        for step in case.witness.record.steps:
            for access in (access for access in step.accesses if access.buffer.scope != "local"):
                copy = step.statement
                count = (
                    copy.count
                    if isinstance(copy, Copy) and access.buffer in (copy.source, copy.target)
                    else 1
                )
                threads = (access.lanes % case.launch.threads).tolist()
                made[access.buffer, access.writes, count] |= set(
                    zip(threads, access.offsets.tolist(), strict=True)
                )
        is_ragged = any(isinstance(x, For) and x.usual_trips for x in statements(case.launch.body))
        for pattern in analysis.access_patterns(case.launch):
            count, example = pattern.count, pattern.example()
            buffer = count.access.buffer
            if pattern.scattered or isinstance(count.access.site.statement, Instruction):
                continue
            if is_ragged and pattern.loops:
                continue  # the data says which turns are taken
            run = made[buffer, count.writes, count.width * buffer.size // buffer.nbytes]
            for lane in pattern.warp(example.warp, case.view.owner.block, example.iteration).lanes:
                offset = np.ravel_multi_index(lane.element, buffer.shape) if buffer.shape else 0
                assert (example.warp * 32 + lane.lane, offset) in run or has_guard_on_data(count.access)


def has_guard_on_data(access):
    return any(map(depends_on_data, access.guards))
