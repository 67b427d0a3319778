"""Pictures come from Tile IR. Thread IR and the reference evaluator say whether they are true."""

import itertools

import numpy as np
import pytest

from nautilus import emulate, frontends, target
from nautilus.analysis import pictures
from nautilus.analysis.accesses import accesses_at
from nautilus.analysis.pictures import NOBODY, Mark
from nautilus.analysis.pictures.reach import Reach
from nautilus.analysis.sampling import evaluate, points
from nautilus.analysis.sites import sites_of
from nautilus.auto import Space, default_schedule, sample_schedules
from nautilus.ir.expr import TRUE
from nautilus.ir.index import Var
from nautilus.lower import lower
from tests.kernels import H100, PRODUCT, TILED_PRODUCT, lowered

SAMPLES = {sample.name: sample.text for sample in frontends.samples()}
PIPELINED = TILED_PRODUCT + 's["C_local"].pipeline("k_outer", 3)'
INTERLEAVED = """
s["C"].fuse("i", "j")
s["C"].split("i_j", factor=21)
s["C"].split("i_j_inner", factor=3)
s["C"].reorder("i_j_inner_inner", "i_j_inner_outer", "i_j_outer")
s["C"].bind("i_j_inner_inner", "blockIdx.x")
s["C"].bind("i_j_inner_outer", "threadIdx.x")
"""


def automatic(text, gpu=H100, disable=(), **sizes):
    program = frontends.parse(text, **sizes)
    return lower(default_schedule(program.outputs, gpu, disable=disable), program.args, gpu)


def mapping_of(kernel):
    return pictures.output_mapping(
        kernel, kernel.output, [f"x{axis}" for axis in range(len(kernel.output.shape))]
    )


def readings_of(text, element, steps=""):
    mapping = mapping_of(lowered(text, steps).tiles[-1])
    axes = pictures.axis_names(frontends.parse(text).names)
    return pictures.inputs_read(mapping, pictures.zoom(mapping, element, 32), axes)


def writers_in_thread_ir(launch):
    """(block number, thread number) for each flat offset of the output."""
    writers = {}
    hardware = {*launch.block_index, *launch.thread_index}
    for access in (access for site in sites_of(launch) for access in accesses_at(site, launch)):
        if access.writes and access.buffer in launch.writes:
            point = points(hardware.union(access.offset.vars, *(x.vars for x in access.guards)), 10**7)
            happens = np.ones(len(point[launch.block_index[0]]), bool)
            for guard in access.guards:
                happens &= evaluate(guard, point)
            block = np.ravel_multi_index([point[var] for var in launch.block_index], launch.grid, order="F")
            thread = np.ravel_multi_index(
                [point[var] for var in launch.thread_index], launch.block, order="F"
            )
            offsets = np.broadcast_to(evaluate(access.offset, point), happens.shape)
            for offset, *writer in zip(offsets[happens], block[happens], thread[happens], strict=True):
                writers |= {offset + element: tuple(writer) for element in range(access.elements)}
    return writers


def drawn(picture):
    """Each cell's flat offset in the tensor, and its number."""
    places = np.stack([side.ravel() for side in np.meshgrid(picture.rows, picture.columns, indexing="ij")])
    elements, shape = picture.plane.elements(places), picture.plane.shape
    offsets = np.ravel_multi_index(tuple(elements.T), shape) if shape else [0]
    return [pair for pair in zip(offsets, picture.cells.ravel(), strict=True) if pair[1] != NOBODY]


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: lowered(PRODUCT, TILED_PRODUCT, M=70, N=45), id="ragged tiles"),
        pytest.param(lambda: lowered(PRODUCT, INTERLEAVED, M=10, N=13), id="interleaved blocks"),
        pytest.param(lambda: lowered(PRODUCT, M=5, N=3), id="plain"),
        pytest.param(lambda: automatic(SAMPLES["conv2d"], N=3, C=8, F=40, H=9, W=7), id="convolution"),
        pytest.param(lambda: automatic(SAMPLES["softmax"], M=9, N=300), id="softmax"),
        pytest.param(
            lambda: automatic(SAMPLES["gemm_bf16"], target.cuda("a100"), M=72, N=40, K=64), id="mma"
        ),
        pytest.param(lambda: automatic(SAMPLES["transpose"], M=70, N=50), id="transpose"),
        pytest.param(lambda: automatic("X: float32[90000]\ns[()] += X[i]"), id="scalar"),
    ],
)
def test_every_cell_names_the_writer_in_thread_ir(make):
    made = make()
    for kernel, launch in zip(made.tiles, made.module.launches, strict=True):
        writers, shape = writers_in_thread_ir(launch), kernel.output.shape
        for offset in {0, kernel.output.size // 3, kernel.output.size - 1}:
            view = pictures.zoom(mapping_of(kernel), np.unravel_index(offset, shape), 32)
            block, thread = writers[offset]
            assert np.ravel_multi_index(view.owner.block, launch.grid, order="F") == block
            assert view.storer == thread and view.whole
            own = {at: writer[1] for at, writer in writers.items() if writer[0] == block}
            assert all(writers[at][0] == number for at, number in drawn(view.grid))
            assert len(drawn(view.grid)) == view.grid.cells.size
            if len(mapping_of(kernel).relay) > 1:
                continue  # other threads compute it; see test_pictures_against_runs
            assert dict(drawn(view.block)) == {at: number // 32 for at, number in own.items()}
            assert dict(drawn(view.warp)) == {at: n % 32 for at, n in own.items() if n // 32 == thread // 32}
            assert {at for at, _ in drawn(view.thread)} == {at for at, n in own.items() if n == thread}


def test_a_persistent_block_shows_one_of_its_tiles():
    made = lowered(PRODUCT, TILED_PRODUCT + 's["C"].persist(3)', N=250)
    writers = writers_in_thread_ir(made.module.launches[0])
    view = pictures.zoom(mapping_of(made.tiles[0]), (40, 249), 32)
    assert (view.owner.block, view.owner.thread) == ((1, 1, 0), writers[40 * 250 + 249][1])
    assert [number for _, number in drawn(view.grid)] == [writers[at][0] for at, _ in drawn(view.grid)]
    assert view.block.columns.tolist() == list(range(224, 250)) and not view.sampled


def test_what_the_copy_engine_stores_belongs_to_the_thread_that_computed_it():
    program = frontends.parse(SAMPLES["gemm_bf16"], M=256, N=256, K=256)
    space = Space(program.outputs, H100)
    point = next(
        x
        for x in space.sample(200)
        if x["store"] == "tma" and space.accepts(x | {"store": "direct", "store_parts": 1})
    )
    by_engine, direct = (
        mapping_of(lower(space.schedule(knobs), program.args, H100).tiles[0])
        for knobs in (point, point | {"store": "direct", "store_parts": 1})
    )
    assert by_engine.relay[0].by_engine and not direct.relay[0].by_engine
    views = [pictures.zoom(mapping, (77, 131), 32) for mapping in (by_engine, direct)]
    assert views[0].owner == views[1].owner and drawn(views[0].warp) == drawn(views[1].warp)


def test_the_tensor_cores_show_their_accumulator():
    (kernel,) = automatic(SAMPLES["gemm_bf16"], target.cuda("a100"), M=128, N=128, K=64).tiles
    product = next(each for each in pictures.flow_of(kernel).statements if each.assign.instruction == "mma")
    lanes = pictures.zoom(pictures.layout_mapping(product), (0, 0), 32).warp.cells
    assert lanes[:16, :8].tolist() == [
        [row % 8 * 4 + column // 2 for column in range(8)] for row in range(16)
    ]


def test_a_tensor_core_fragment_is_inverted():
    lane, half, pair = Var("lane", 32), Var("half", 2), Var("pair", 2)
    reach = Reach.of([half * 8 + lane // 4, (lane % 4 ^ lane // 8) * 2 + pair], (16, 8), TRUE)
    elements = np.array(list(itertools.product(range(16), range(8))))
    found, values = reach.backward(elements)
    assert found.tolist() == list(range(128))
    assert values[lane].tolist() == [row % 8 * 4 + (column // 2 ^ row % 8 // 2) for row, column in elements]


def test_a_convolution_is_seen_as_the_matrix_that_it_is_tiled_as():
    plane = mapping_of(automatic(SAMPLES["conv2d"], disable=["pieces"]).tiles[-1]).plane
    assert (plane.row_axes, plane.column_axes) == ((1,), (0, 2, 3))


def test_a_huge_plain_nest_is_shown_in_part():
    view = pictures.zoom(mapping_of(lowered(PRODUCT, M=2**20, N=2**20).tiles[0]), (777_777, 5), 32)
    assert not view.whole and view.owner == pictures.Owner((0, 0, 0), 0)
    assert view.block.rows.tolist() == [777_777] and view.block.cells.size <= 2**16


def test_a_nest_of_more_iterations_than_an_integer_holds_can_be_stepped_through():
    steps = 's.cache_read("A", "local", ["C"])\ns["A_local"].compute_at("C", "k")'
    (kernel,) = lowered(PRODUCT, steps, M=2**22, N=2**22, K=2**22).tiles
    mapping, (scene,) = mapping_of(kernel), pictures.scenes(kernel)
    view = pictures.zoom(mapping, (2**22 - 1, 5), 32)
    first = pictures.first_visit(scene, mapping, view)
    assert first == [2**22 - 1, 5, 0]
    assert pictures.snapshot(scene, view.owner, first, {"A": "ik", "B": "kj"})[1].content == "A[4194303, 0]"


def test_a_replicated_tile_shows_the_chosen_thread_s_share():
    (kernel,) = lowered(PRODUCT, TILED_PRODUCT).tiles
    copy = next(
        each for each in pictures.flow_of(kernel).statements if each.assign.target.source.name == "A_local"
    )
    view = pictures.zoom(pictures.layout_mapping(copy), (19,), 32)
    assert view.grid is None and view.owner.thread == 8
    assert view.thread.columns.tolist() == [2, 3, 18, 19]


@pytest.mark.parametrize(
    ("text", "element"),
    [
        ("A: float32[6, 5]\nB: float32[5, 7]\nC[i, j] += A[i, k] * B[k, j]", (2, 3)),
        ("X: float32[4, 9]\nY: float32[4, 9]\nY[i, j] = sum(X[i, k] for k in range(j + 1))", (1, 4)),
        (
            "X: float32[6, 6]\nP: float32[8, 8]\nY: float32[3, 3]\n"
            "P[y, x] = X[y - 1, x - 1] if 1 <= y <= 6 and 1 <= x <= 6 else 0\n"
            "Y[y, x] = sum(P[2 * y + 2 * r, 2 * x + s] for r in range(2) for s in range(3))",
            (0, 2),
        ),
    ],
)
def test_an_element_reads_the_inputs_whose_nan_reaches_it(text, element):
    program = frontends.parse(text)
    readings = readings_of(text, element, 's["P"].compute_inline()' if "P" in text else "")
    for number, (tensor, reading) in enumerate(zip(program.inputs, readings, strict=True)):
        reaches = np.zeros(tensor.shape, bool)
        for place in np.ndindex(tensor.shape):
            inputs = [np.ones(each.shape, np.float32) for each in program.inputs]
            inputs[number][place] = np.nan
            reaches[place] = np.isnan(emulate.evaluate(program, inputs)[0][element])
        assert np.array_equal(reading.picture.cells == Mark.CHOSEN, reaches)
        assert reading.count == reaches.sum() > 0


def test_a_gather_may_read_any_row():
    readings = readings_of("T: float32[50, 4]\nat: int32[9]\nY[i, j] = T[at[i], j]", (3, 1))
    assert {(each.region, each.from_data) for each in readings} == {("T[0…49, 1]", True), ("at[3]", False)}


def test_a_scatter_is_drawn_by_its_updates():
    text = "T = dynamic(9, max=99)\nX: int32[T, 4]\nat: int32[T]\nY: int32[50, 4]\nY[at[t], d] += X[t, d]"
    steps = "s[Y].atomic()\ns[Y].bind(t, blockIdx.x)\ns[Y].bind(d, threadIdx.x)"
    zeros, updates = map(mapping_of, lowered(text, steps).tiles)
    assert (zeros.of_updates, zeros.plane.shape) == (False, (200,))
    assert (updates.of_updates, updates.plane.shape, updates.plane.axis_names) == (True, (9, 4), ("t", "d"))
    assert pictures.zoom(updates, (7, 2), 32).owner == pictures.Owner((7, 0, 0), 2)
    assert {each.region for each in readings_of(text, (7, 2), steps)} == {"X[7, 2]", "at[7]"}


@pytest.mark.parametrize("steps", ["", "s[h].bind(d, blockIdx.x)\ns[h].bind(t, threadIdx.x)"])
def test_a_recurrence_needs_the_steps_before_and_no_others(steps):
    text = "x: float32[3, 32]\nh: float32[3, 32]\nh[d, t] = x[d, t] + (h[d, t - 1] / 2 if t > 0 else 0)"
    assert [(each.region, each.count) for each in readings_of(text, (1, 20), steps)] == [("x[1, 0…20]", 21)]


def test_bounds_from_data_may_take_any_term():
    text = "at: int32[9]\nv: float32[70]\ny: float32[8]\ny[i] = sum(v[p] for p in range(at[i], at[i + 1]))"
    steps = "s[y].bind(i, blockIdx.x)\ns[y].split(p, factor=32)\ns[y].bind(p_inner, threadIdx.x)"
    readings = {each.region: each.from_data for each in readings_of(text, (3,), steps)}
    assert readings.keys() == {"v[0…69]", "at[3…4]"} and readings["v[0…69]"]


def test_tiles_move_through_the_pipeline():
    (scene,) = pictures.scenes(lowered(PRODUCT, PIPELINED).tiles[0])
    assert [loop.name for loop in scene.loops] == ["k_outer", "k_inner"]
    holdings = pictures.snapshot(scene, pictures.Owner((1, 0, 0), 9), [2, 5], {"A": "ik", "B": "kj"})
    assert [(each.scope, each.region) for each in holdings] == [
        ("global", "A[0…31, 16…23]"),
        ("shared", "A_shared[0…31, 5]"),
        ("local", "A_local[0…31]"),
        ("global", "B[16…23, 32…63]"),
        ("shared", "B_shared[5, 0…31]"),
        ("local", "B_local[0…31]"),
        ("local", "C_local[0…31, 0…31]"),
    ]
    assert [holdings[number].content for number in (2, 5, 6)] == [
        "A[0…31, 21]",
        "B[21, 32…63]",
        "C_local[0…31, 32…63]",
    ]
    assert [*pictures.terms(scene, pictures.Owner((1, 0, 0), 9), [2, 5]).values()] == [[21]]
    assert (holdings[1].ring, holdings[1].stage_in_use) == ((3, None, 2), 2)
    assert np.unique(np.nonzero(holdings[0].picture.cells == Mark.AHEAD)[1]).tolist() == list(range(24, 32))
    assert np.argwhere(holdings[2].picture.cells == Mark.CHOSEN).tolist() == [[i, 5] for i in (2, 3, 18, 19)]


@pytest.mark.parametrize("name", SAMPLES)
def test_every_sample_can_be_drawn_at_full_size(name):
    program = frontends.parse(SAMPLES[name])
    (schedule,) = sample_schedules(program.outputs, H100, count=1)
    axes = pictures.axis_names(schedule.names)
    for kernel in lower(schedule, program.args, H100).tiles:
        mapping = mapping_of(kernel)
        last = tuple(extent - 1 for extent in mapping.plane.shape)
        view = pictures.zoom(mapping, last, 32)
        assert view.element == last and (view.grid.cells != NOBODY).all()
        for scene in pictures.scenes(kernel):
            layout = pictures.layout_mapping(scene.statement)
            assert pictures.zoom(layout, [0] * len(layout.plane.shape), 32).thread.cells.min() == 0
            assert pictures.snapshot(scene, view.owner, [0] * len(scene.loops), axes)[-1].is_result


def test_the_grid_has_its_tiles_where_persistent_blocks_go_back_and_forth():
    program = frontends.parse(SAMPLES["attention_backward"], H=16, D=64)
    low = lower(default_schedule(program.outputs, H100), program.args, H100)
    view = pictures.zoom(mapping_of(low.tiles[-1]), (3, 700, 5), 32)
    assert mapping_of(low.tiles[-1]).turns and view.owner.block[0] in view.grid.cells
    assert len(np.unique(view.grid.cells)) > 16
