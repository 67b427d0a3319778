import pickle
from dataclasses import replace

import numpy as np
import pytest

from nautilus import runtime, target
from nautilus.errors import CompileError, DeviceError
from nautilus.runtime import executable
from tests.codegen.modules import product
from tests.kernels import H100, lowered

LEAN_AND_SPILLING = """
extern "C" __global__ void lean(double* x) { x[0] = sin(x[1]); }
extern "C" __global__ void __launch_bounds__(1024, 2) lean_not(volatile float* x) {
  float held[64];
  for (int i = 0; i < 64; ++i) held[i] = x[i];
  for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
}
"""


def test_each_function_has_its_own_figures_every_time(nvrtc):
    for _ in range(2):
        compiled = pickle.loads(pickle.dumps(runtime.compile_source(LEAN_AND_SPILLING, H100)))
        assert compiled.resources["lean"].spilled_bytes == 0
        assert compiled.resources["lean_not"].registers == 32
        assert compiled.resources["lean_not"].spilled_bytes > 0
    assert compiled.cubin.startswith(b"\x7fELF")
    assert ".entry lean_not" in compiled.ptx


def test_machine_code_is_shown_where_nvdisasm_is_installed(nvrtc):
    sass = runtime.compile_source(LEAN_AND_SPILLING, H100).sass()
    if sass is None:
        pytest.skip("needs nvdisasm")
    assert "STG.E" in sass


@pytest.mark.parametrize(
    ("text", "gpu", "message"),
    [
        ("__global__ void f() { missing(); }", H100, '"missing" is undefined'),
        ("", replace(H100, architecture="sm_61"), "cannot compile for sm_61"),
        ("", target.hip("mi250x"), "hipcc"),
    ],
)
def test_a_refusal_says_why(nvrtc, text, gpu, message):
    with pytest.raises(CompileError, match=message):
        runtime.compile_source(text, gpu)


def test_a_plan_finds_each_parameter_among_arguments_and_workspace():
    module = lowered("X: float32[8, 4]\nrow[i] += X[i, j]\ntotal[()] += row[i]").module
    plan = pickle.loads(pickle.dumps(runtime.plan(module, ["first", "second"])))
    assert [(launch.symbol, launch.parameters) for launch in plan.launches] == [
        ("first", (0, 2)),
        ("second", (2, 1)),
    ]
    assert (plan.argument_count, plan.workspace_starts, plan.workspace_bytes) == (2, (0,), 32)


def test_a_gpu_that_lacks_what_a_kernel_needs_is_named(monkeypatch):
    monkeypatch.setattr(executable, "present", lambda device: target.cuda("t4"))
    assert runtime.host_for(product(64, 64, asynchronous=False), H100, 0).name == "t4"
    with pytest.raises(DeviceError, match=r"built for h100.*T4, has no asynchronous copies"):
        runtime.host_for(product(64, 64), H100, 0)


@pytest.mark.gpu
def test_device_arrays_fill_count_and_sample():
    array = runtime.DeviceArray.upload(np.arange(6, dtype="float16").reshape(2, 3))
    assert list(array.download(np.array([5, 1]))) == [5, 1]
    array.fill(np.nan)
    assert (array.count(np.nan), array.count(0), array.download().shape) == (6, 0, (2, 3))
