import numpy as np
import pytest

from tests.kernels import PRODUCT, TILED_PRODUCT, built


@pytest.fixture
def product():
    """A kernel with 16-byte loads, and arrays for it whose product is exact."""
    a, b = (
        np.random.default_rng(0).integers(1, 9, shape).astype("float32") for shape in ((64, 32), (32, 64))
    )
    return built(PRODUCT, TILED_PRODUCT, gpu=None), a, b, np.full((64, 64), np.nan, "float32")
