"""Optimizers over any candidates. They know nothing of kernels.

    result = minimize(lambda point: (point["x"] - 7) ** 2, [{"x": x} for x in range(100)], trials=20)
    result.best  # {"x": 7}

Beneath `minimize` lies ask and tell, for callers that measure several candidates at once or find new ones:

    search = create_search("bayesian", seed=0)
    search.add(candidates)
    for candidate in search.ask(4):
        search.tell(candidate, measure(candidate))
"""

from nautilus.search.belief import Belief, Prediction
from nautilus.search.driver import STRATEGIES, Result, create_search, minimize
from nautilus.search.pool import Candidate, Search, key_of

__all__ = [
    "STRATEGIES",
    "Belief",
    "Candidate",
    "Prediction",
    "Result",
    "Search",
    "create_search",
    "key_of",
    "minimize",
]
