"""Structures that get a rule or a form of their own: that they do, and that it is right at awkward shapes."""

import random

import pytest

import nautilus as nt
from nautilus.auto import Options, Space
from nautilus.auto.partition import divide
from nautilus.auto.rules import choice
from nautilus.auto.rules.filters import FilterRule
from nautilus.auto.rules.maps import MapRule
from nautilus.auto.rules.pieces import PiecesRule
from nautilus.auto.rules.rows import RowRule
from nautilus.auto.rules.transposes import TransposeRule
from nautilus.lower import lower
from nautilus.schedule import Schedule
from tests.kernels import H100, assert_right


def checked(text, **wanted):
    """The space, and the launches of a point with the wanted knobs, which gives the right result."""
    program = nt.parse(text)
    space = Space(program.outputs, H100)
    point = next(filter(space.accepts, (point | wanted for point in space.sample(20))))
    assert_right(program, schedule := space.schedule(point))
    return space, schedule, lower(schedule, program.args, H100).module.launches


def rules(space):
    return [type(rule) for rule in space.default_rules]


def test_a_long_filter_along_memory():
    text = """
    X: float32[16411]
    h: float32[37]
    Y: float32[16411]
    Y[i] = sum(X[i - r] * h[r] for r in range(37) if i >= r)
    """
    space, _, _ = checked(text, rows=4, spacing=8, taps=3)
    assert rules(space) == [FilterRule]


def test_a_large_window_across_memory():
    text = """
    X: float16[91, 47, 10]
    G: float16[7, 4, 10]
    Y: float32[43, 41, 10]
    Y[y, x, c] += X[2 * y + r, x + 2 * s, c] * G[r, s, c]
    """
    space, _, _ = checked(text, rows=4, vector=2, taps=4)
    assert rules(space) == [FilterRule]


def test_a_thread_takes_tiny_products_by_itself():
    space, _, _ = checked(
        "A: float32[821, 4, 5]\nB: float32[821, 5, 5]\nY[b, i, j] += A[b, i, k] * B[b, k, j]"
    )
    assert rules(space) == [MapRule]


@pytest.mark.parametrize(
    ("shape", "formula"),
    [
        ([2, 3, 13, 11], "Y[n, y, x, c] = X[n, c, y, x]"),
        ([2, 13, 11, 3], "Y[n, c, y, x] = X[n, y, x, c]"),
        ([2, 3, 5, 9], "Y[n, c, y, x] = X[n, y, x, c]"),
    ],
)
def test_neighbouring_axes_are_transposed_as_one(shape, formula):
    space, _, _ = checked(f"X: uint8{shape}\n{formula}")
    assert rules(space) == [TransposeRule]


@pytest.mark.parametrize(("shape", "read"), [([3, 5, 6007], "n, c, s"), ([3, 3001, 6], "n, s, c")])
def test_reductions_side_by_side_are_split_in_one_launch(shape, read):
    text = f"X: float32{shape}\ntotal[c] += X[{read}]\nsquares[c] += X[{read}] ** 2"
    _, _, launches = checked(text, parts=8)
    assert len(launches) == 2


def test_a_convolution_gets_its_channels_last_for_the_tensor_cores():
    text = """
    X: float16[2, 24, 7, 5]
    G: float16[19, 24, 3, 3]
    P: float16[2, 24, 9, 7]
    Y: float16[2, 19, 7, 5]
    P[n, c, y, x] = X[n, c, y - 1, x - 1] if 1 <= y <= 7 and 1 <= x <= 5 else 0
    Y[n, f, y, x] += P[n, c, y + r, x + s] * G[f, c, r, s]
    """
    _, schedule, _ = checked(text, pad=True)
    assert schedule.to_python().count("order=[0, 2, 3, 1]") == 2


def test_an_aligned_plane_needs_no_padding_though_its_rows_are_not():
    space, _, _ = checked(
        "X: float16[3, 16, 6, 4]\nG: float16[19, 16]\nY[n, f, y, x] += X[n, c, y, x] * G[f, c]"
    )
    assert "pad" not in space.knobs


def test_a_table_of_slow_functions_is_stored_for_a_product():
    text = (
        "X: float32[3700, 190]\nW: float32[900, 190]\nW[f, t] = cos(f * t / 7)\nY[b, f] += X[b, t] * W[f, t]"
    )
    assert rules(Space(nt.parse(text).outputs, H100)) == [MapRule, PiecesRule]
    checked(text.replace("00,", ",").replace("190", "19"))


def test_lanes_share_a_block_whose_terms_are_neighbours():
    text = "X: float16[3, 410]\nY: float32[3, 41]\nY[i, g] = sum(X[i, 10 * g + k] for k in range(10))"
    space, _, _ = checked(text)
    assert space.rules[0].across is None


def test_a_correlation_at_few_lags_is_split(monkeypatch):
    monkeypatch.setattr(choice, "_ENOUGH_THREADS", 256)
    text = "X: float32[1250]\nR: float32[131]\nR[l] = sum(X[t] * X[t + l] for t in range(1103))"
    space, _, launches = checked(text, rows=4, spacing=32, taps=9, parts=2)
    assert (rules(space), len(launches)) == ([FilterRule], 2)


def test_a_quadratic_form_is_a_product_and_a_sum():
    _, schedule, _ = checked("X: float32[37, 19]\nA: float32[19, 19]\nq[b] += X[b, i] * A[i, j] * X[b, j]")
    assert "cache_operands" in schedule.to_python()


def test_a_row_keeps_the_total_that_an_earlier_launch_stored_beside_its_result():
    text = """
    X: float32[32, 40]
    W: float32[40, 3]
    top[i] = max(X[i, k] for k in range(40))
    E[i, k] = exp(X[i, k] - top[i])
    total[i] = sum(E[i, k] for k in range(40))
    O[i, j] = sum(E[i, k] / total[i] * W[k, j] for k in range(40))
    norm[j] = sum(O[i, j] ** 2 for i in range(32))
    Y[i, j] = O[i, j] / (norm[j] + 1)
    """
    program, draws = nt.parse(text), random.Random(0)
    partition = divide(lambda: Schedule(program.outputs), H100, Options())

    def knobs_of(launch):
        points = launch.rule.sample(12, draws)
        return max(points, key=lambda x: isinstance(launch.rule, RowRule) and launch.rule.keeps(x))

    schedule = partition.schedule_with(knobs_of)
    assert 's.cache_read("total_global", "local"' in schedule.to_python()
    assert_right(program, schedule)
