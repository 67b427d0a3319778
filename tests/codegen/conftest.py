from functools import partial

import pytest

from nautilus import target
from tests.codegen.shim import run_on_cpu, run_on_gpu


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def run_text(request, tmp_path):
    """Runs a module's printed text, through g++ or on the GPU."""
    if request.param == "gpu":
        return partial(run_on_gpu, target=target.cuda())
    return partial(run_on_cpu, target=target.cuda("h100"), folder=tmp_path)
