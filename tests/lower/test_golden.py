"""Tile IR and CUDA of a few hand-written schedules, so that any change to what people read is seen."""

from pathlib import Path

import pytest

from tests.golden import assert_matches_file
from tests.kernels import PRODUCT, TILED_PRODUCT, assert_steps_right, built

GOLDEN = Path(__file__).with_name("golden")

KERNELS = {
    "ragged_product": (
        PRODUCT.replace("64, 64, 32", "50, 64, 36"),
        TILED_PRODUCT + "s[C_local].pipeline(k_outer, stages=2)",
    ),
    "normalised_rows": (
        "X: float32[6, 512]\ntotal[i] += X[i, j]\nY[i, j] = X[i, j] / total[i]",
        """
        s[Y].bind(i, blockIdx.x)
        s[Y].cooperate(j, threads=128)
        s[total].compute_at(Y, i)
        s[total].cooperate()
        """,
    ),
    "transpose": (
        "X: float32[64, 96]\nY[j, i] = X[i, j]",
        """
        s[Y].tile(j, i, 32, 32)
        s[Y].bind(j_outer, blockIdx.y)
        s[Y].bind(i_outer, blockIdx.x)
        s[Y].cooperate(j_inner, threads=256)
        s.cache_read(X, shared, [Y])
        s[X_shared].compute_at(Y, i_outer)
        s[X_shared].pad_rows(1)
        """,
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_what_is_printed(name):
    assert_steps_right(*KERNELS[name])
    kernel = built(*KERNELS[name])
    assert_matches_file(kernel.lowered.snapshots["Tile IR"]() + "\n", GOLDEN / f"{name}.tiles.txt")
    assert_matches_file(kernel.source, GOLDEN / f"{name}.cu")
