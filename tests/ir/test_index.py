"""Index arithmetic against Python's integers, at every value of its variables."""

import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nautilus.ir.index import Fused, Quotient, Remainder, Var, flatten, index, unflatten, unfuse

VARS = Var("a", 12), Var("b", 4), Var("c", 7, lo=-3), Var("d", 1), Var("e", 33)
GRID = dict(zip(VARS, np.meshgrid(*(np.arange(x.lo, x.hi + 1) for x in VARS), sparse=True), strict=True))
fuzz = settings(max_examples=500, deadline=None, derandomize=True)

divisors = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16, 32, 96])


def both(function, *pairs):
    """A pair is an index and its values; `function` acts on both alike."""
    return tuple(map(function, *pairs))


def xor(left, right):
    left, right = (both(lambda x, low=pair[0].lo: x - low, pair) for pair in (left, right))
    return both(operator.xor, left, right)


def grow(pairs):
    return st.one_of(
        st.builds(both, st.sampled_from([operator.add, operator.sub]), pairs, pairs),
        st.builds(lambda x, y, n: both(lambda x, y: x * n + y, x, y), pairs, pairs, divisors),
        st.builds(lambda x, n: both(lambda x: x * n, x), pairs, st.integers(-8, 8)),
        st.builds(lambda x, n: both(lambda x: x // n, x), pairs, divisors),
        st.builds(lambda x, n: both(lambda x: x % n, x), pairs, divisors),
        st.builds(lambda x, n, m: both(lambda x: x // n % m * n + x % n, x), pairs, divisors, divisors),
        st.builds(lambda x: (index(Fused(x[0])), x[1]), pairs),
        st.builds(xor, pairs, pairs),
    )


leaves = st.sampled_from([(index(x), GRID[x]) for x in VARS]) | st.integers(-9, 40).map(
    lambda n: (index(n), n)
)
indices = st.recursive(leaves, grow, max_leaves=8)


def assert_same(x, values):
    assert np.all(x.evaluate(GRID) == values), x


@fuzz
@given(indices)
def test_values_ranges_and_alignment(pair):
    x, values = pair
    assert_same(x, values)
    assert_same(unfuse(x), values)
    assert x.lo <= np.min(values) and np.max(values) <= x.hi
    assert not np.any(values % x.alignment if x.alignment else values)
    assert np.all(eval(repr(x), {var.name: grid for var, grid in GRID.items()}) == values)


@fuzz
@given(indices)
def test_only_what_is_never_negative_is_divided(pair):
    """C rounds toward zero, so generated code is right only then."""
    for atom in pair[0].atoms():
        if isinstance(atom, Quotient | Remainder):
            assert np.min(atom.operand.evaluate(GRID)) >= 0


@fuzz
@given(indices, indices)
def test_substitution(pair, replacement):
    a = VARS[0]
    within, values = both(lambda x: x % a.extent, replacement)
    assert_same(pair[0].substitute({a: within}), pair[0].evaluate(GRID | {a: values}))


@fuzz
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_flatten_undoes_unflatten_by_form(shape):
    position = Var("position", int(np.prod(shape)))
    assert flatten(unflatten(position, shape), shape) is index(position)
    coordinates = tuple(index(Var(f"x{axis}", extent)) for axis, extent in enumerate(shape))
    assert unflatten(flatten(coordinates, shape), shape) == coordinates
