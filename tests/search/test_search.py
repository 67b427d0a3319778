import itertools
import math
import subprocess
import sys

import numpy as np
import pytest

from nautilus.errors import NautilusError
from nautilus.search import STRATEGIES, Belief, create_search, key_of, minimize

SIZES = [2**power for power in range(1, 9)]
GRID = [
    {"rows": rows, "columns": columns, "path": path, "idle": idle}
    for rows, columns, path, idle in itertools.product(SIZES, SIZES, ["plain", "async", "staged"], range(6))
]
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def bowl(point):
    """Least, at 1, for 32 rows, 8 columns and the asynchronous path."""
    away = (math.log2(point["rows"]) - 5) ** 2 + (math.log2(point["columns"]) - 3) ** 2
    return 1 + 0.1 * away + (0 if point["path"] == "async" else 0.3)


def tried(result):
    return [key_of(candidate) for candidate, _ in result.history]


def test_bayesian_search_finds_an_optimum_that_random_search_misses():
    def optima(strategy):
        return sum(minimize(bowl, GRID, 32, seed, strategy).time == 1 for seed in range(4))

    assert optima("bayesian") == 4
    assert optima("random") <= 2


def test_annealing_walks_towards_the_optimum():
    def late_mean(strategy):
        return np.mean([time for _, time in minimize(bowl, GRID, 80, 0, strategy).history[40:]])

    assert late_mean("annealing") < 0.7 * late_mean("random")


@every_strategy
def test_a_seed_fixes_a_search_and_nothing_is_tried_twice(strategy):
    first, again, other = (minimize(bowl, GRID, 24, seed, strategy) for seed in (1, 1, 2))
    assert tried(first) == tried(again) != tried(other)
    assert len(set(tried(first))) == 24
    assert first.time == bowl(first.best) == min(time for _, time in first.history)


@every_strategy
@pytest.mark.parametrize(("trials", "expected"), [(1, 1), (3, 3), (500, 20)])
def test_a_small_pool_ends_when_it_is_spent(strategy, trials, expected):
    twice = [{"x": x} for x in range(20)] * 2
    result = minimize(lambda point: 1 + point["x"], twice, trials, 0, strategy)
    assert len(set(tried(result))) == len(result.history) == expected


@every_strategy
@pytest.mark.parametrize("failure", [None, math.nan, math.inf])
def test_where_everything_fails_there_is_no_best(strategy, failure):
    result = minimize(lambda point: failure, GRID, 20, 0, strategy)
    assert result.best is None
    assert [time for _, time in result.history] == [None] * 20


def test_failures_steer_the_search_away():
    result = minimize(lambda point: bowl(point) if point["idle"] < 3 else None, GRID, 60, 0)
    assert result.time == 1
    assert sum(time is None for _, time in result.history[12:]) < 12  # chance gives 24


@pytest.mark.parametrize("offset", [0, -50])
def test_values_need_not_be_positive(offset):
    result = minimize(lambda point: (point["x"] - 7) ** 2 + offset, [{"x": x} for x in range(100)], 24)
    assert result.best == {"x": 7}


def test_equal_times_do_not_break_the_fit():
    assert len(minimize(lambda point: 2.0, GRID, 20).history) == 20


def test_knobs_may_be_missing_or_of_any_kind():
    values = [None, True, "16", 16, -3, 0.5, (1, 2), [3], math.nan]
    candidates = [{"a": a, "b": b} for a in values for b in range(3)] + [{"a": 1}, {}]
    result = minimize(lambda point: 1 + len(point), candidates, 100)
    assert (result.best, len(result.history)) == ({}, len(candidates))


def run(search, trials):
    times = []
    while len(times) < trials:
        for candidate in search.ask(2):
            times.append(bowl(candidate))
            search.tell(candidate, times[-1])
    return times


def test_a_good_prior_leads_to_the_optimum_at_once():
    search = create_search("bayesian", 0)
    search.add(GRID, priors=[40 * bowl(point) for point in GRID])
    assert run(search, 2)[0] == 1


def test_a_misleading_prior_is_overcome():
    search = create_search("bayesian", 0)
    search.add(GRID, priors=[1 / bowl(point) for point in GRID])
    assert min(run(search, 50)) == 1


def test_features_show_what_the_knobs_hide():
    shuffled = np.random.default_rng(0).permutation(len(GRID))
    names = [{"name": int(number)} for number in shuffled]
    point_of = {key_of(name): point for name, point in zip(names, GRID, strict=True)}
    search = create_search("bayesian", 0)
    search.add(names, features=[{"slowness": bowl(point)} for point in GRID])
    times = []
    for _ in range(20):
        (name,) = search.ask()
        times.append(bowl(point_of[key_of(name)]))
        search.tell(name, times[-1])
    assert min(times) == 1


@every_strategy
def test_the_pool_grows_while_candidates_are_pending(strategy):
    search = create_search(strategy, 0)
    search.add(GRID[:20])
    run(search, 14)
    pending = search.ask(4)
    search.withdraw(GRID[21])
    search.add([*GRID[:30], {"rows": 2, "columns": 2, "path": "new", "extra": 1}])
    rest = search.ask(100)
    assert len({key_of(point) for point in pending + rest}) == 4 + len(rest) == 16
    assert GRID[21] not in rest
    assert search.untried == 0


def test_belief_is_sure_near_trials_and_names_the_knobs_that_matter():
    seen = [GRID[position] for position in np.random.default_rng(0).permutation(len(GRID))[:120]]
    belief = Belief([*seen, GRID[0]], [*map(bowl, seen), None])
    line = [{"rows": rows, "columns": 8, "path": "async", "idle": 0} for rows in SIZES]
    predictions = belief.predict(line)
    assert all(0 < each.low <= each.time <= each.high for each in predictions)
    assert min(zip((each.time for each in predictions), SIZES, strict=True))[1] == 32
    best = min(seen, key=bowl)
    known, unknown = belief.predict([best, {**best, "path": "never tried"}])
    assert known.time == pytest.approx(bowl(best), rel=0.05)
    assert known.high - known.low < unknown.high - unknown.low

    importance = belief.importance()
    assert sum(importance.values()) == pytest.approx(1)
    assert list(importance)[-1] == "idle"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"candidates": []}, "one or more dicts"),
        ({"candidates": [1, 2]}, "one or more dicts"),
        ({"trials": 0}, "at least 1"),
        ({"measure": lambda point: (1.0, 0.1)}, "one time as a number"),
        ({"seed": "x"}, "whole number"),
        ({"strategy": "genetic"}, "bayesian, annealing, random"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(NautilusError, match=message):
        minimize(**{"measure": bowl, "candidates": GRID, **arguments})


def test_importing_the_search_leaves_the_slow_packages_alone():
    code = "import sys, nautilus.search; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
