"""Folding never changes a value."""

import itertools
import math
import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nautilus.ir import dtypes
from nautilus.ir.expr import (
    Const,
    all_of,
    cast,
    conjuncts,
    const,
    exponent_of,
    holds_within,
    less,
    named,
    op,
    slack,
    substitute,
)
from nautilus.ir.index import Index, Var, index
from nautilus.ir.sizes import Size

A, B = Var("a", 6), Var("b", 4, lo=-1)
PLACES = [{A: a, B: b} for a, b in itertools.product(range(6), range(-1, 3))]
ARITHMETIC = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "max": max, "min": min,
    "floordiv": lambda x, y: x // y if y else 0, "mod": lambda x, y: x % y if y else 0,
}  # fmt: skip
COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")}
MEANINGS = ARITHMETIC | COMPARISONS | {"and": operator.and_, "or": operator.or_, "not": operator.not_}
MEANINGS |= {"neg": operator.neg, "where": lambda test, chosen, other: chosen if test else other}
fuzz = settings(max_examples=400, deadline=None, derandomize=True)


def meaning(name, *operands):
    result = MEANINGS[name](*operands)
    return result if isinstance(result, bool) else dtypes.represent(result, "int32")


def value(x, place):
    if isinstance(x, Index):
        return x.evaluate(place)
    return x.value if isinstance(x, Const) else meaning(x.name, *(value(part, place) for part in x.operands))


def built(name, *pairs):
    """A pair is an expression, folded as it is built, and its value at each place, which is not."""
    columns = zip(*(values for _, values in pairs), strict=True)
    return op(name, *(x for x, _ in pairs)), [meaning(name, *operands) for operands in columns]


def comparisons(integers):
    return st.builds(built, st.sampled_from(list(COMPARISONS)), integers, integers)


def grow(integers):
    tests = comparisons(integers)
    tests |= st.builds(built, st.just("not"), tests) | st.builds(
        built, st.sampled_from(["and", "or"]), tests, tests
    )
    return st.one_of(
        st.builds(built, st.sampled_from(list(ARITHMETIC)), integers, integers),
        st.builds(built, st.just("neg"), integers),
        st.builds(built, st.just("where"), tests, integers, integers),
    )


leaves = st.sampled_from([A, B, A, B, 0, 1, 2, 3, 5, -2, 2**30, 2**31 - 1, -(2**31)]).map(index)
integers = st.recursive(leaves.map(lambda x: (x, [x.evaluate(at) for at in PLACES])), grow, max_leaves=6)


@fuzz
@given(integers)
def test_folding_keeps_values_and_wraps_like_int32(pair):
    x, values = pair
    assert x.dtype == "int32"
    assert [value(x, place) for place in PLACES] == values
    assert [value(substitute(x, place), {}) for place in PLACES[::5]] == values[::5]


@fuzz
@given(comparisons(integers))
def test_slack_is_at_least_zero_just_where_the_condition_holds(pair):
    condition, truths = pair
    assert [value(op("not", condition), place) for place in PLACES] == [not truth for truth in truths]
    if (gap := slack(condition)) is not None:
        assert [gap.evaluate(place) >= 0 for place in PLACES] == truths


weights = st.integers(-9, 9)
sums = st.builds(
    lambda a, b, c, n, d: A * a + B * b + (A + B + c) // n * d + c, *[weights] * 3, st.integers(2, 4), weights
)


@fuzz
@given(sums, sums)
def test_what_holds_within_an_edge_holds_at_each_place_there(gap, edge):
    if holds_within(op("le", index(0), gap), edge):
        assert all(gap.evaluate(place) >= 0 for place in PLACES if edge.evaluate(place) >= 0)


@pytest.mark.parametrize("rows", [Size("T", 100, high=999).extent, 12345])
def test_a_tile_with_a_row_inside_the_tensor_is_among_its_tiles(rows):
    tile, row, count = Var("tile", 2000), Var("row", 8), -(-rows // 8)
    edge = index(rows) - 1 - tile * 8 - row
    assert holds_within(less(tile, count), edge)
    assert not holds_within(less(tile + 1, count), edge)


def test_floats_are_left_alone():
    x = named("x", "float32")
    assert op("sub", x, x).name == "sub"
    assert op("mul", x, const(0, "float32")).name == "mul"
    assert const(0.0, "float32") is not const(-0.0, "float32")
    assert const(math.nan, "float32") is pickle.loads(pickle.dumps(const(math.nan, "float32")))


def test_only_a_cast_that_loses_nothing_is_undone():
    half, single = named("half", "float16"), named("single", "float32")
    assert cast(cast(half, "float32"), "float16") is half
    assert cast(cast(single, "float16"), "float32") is not single
    assert cast(index(300), "int8") is const(44, "int8")


def test_powers_are_recognised():
    x, y = named("x", "float32"), named("y", "float32")
    square = op("mul", x, x)
    products = x, square, op("mul", square, x), op("mul", square, y), op("mul", op("mul", y, x), x)
    assert [exponent_of(product) for product in (*products, op("mul", square, square))] == [1, 2, 3, 1, 1, 2]


def test_long_conjunctions_and_deep_functions_are_cheap_to_read():
    tests = tuple(named("test", "bool") for _ in range(2000))
    assert conjuncts(all_of(tests)) == tests
    x = named("x", "float32")
    for _ in range(100):
        x = op("exp", x)
    assert repr(x) == "exp(" * 100 + "x" + ")" * 100
