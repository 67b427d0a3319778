import ctypes
import pickle
from types import SimpleNamespace

import pytest

from nautilus import runtime, target
from nautilus.errors import DeviceError
from nautilus.runtime import executable, tensor_maps
from nautilus.target.tensor_maps import MapFields
from tests.kernels import H100
from tests.tensor_cores import kernel_for

FIELDS = MapFields(element_type=1, shape=(512, 384), strides=(2, 1024), box=(64, 128), swizzle=3)


def plan_for(case):
    kernel = kernel_for(case)
    return pickle.loads(pickle.dumps(runtime.plan(kernel.lowered.module, kernel.printed.symbols)))


def test_a_plan_describes_each_map_from_the_innermost_axis():
    (launch,) = plan_for("producer").launches
    assert dict(launch.tensor_maps)[0] == FIELDS


def test_a_map_may_be_of_the_workspace():
    plan = plan_for("padded")
    assert {place for place, _ in plan.launches[-1].tensor_maps} == {3, 4}
    assert plan.argument_count == 3


def test_an_address_is_encoded_once_and_recalled(monkeypatch):
    asked = []

    def encode(into, element_type, rank, address, shape, strides, box, *_):
        asked.append((address.value, rank, list(shape), strides[0], list(box)))
        ctypes.memset(into, address.value // 16, 128)
        return address.value % 16

    monkeypatch.setattr(tensor_maps, "load_driver", lambda: SimpleNamespace(cuTensorMapEncodeTiled=encode))
    parameter = tensor_maps.MapParameter(FIELDS)
    assert parameter.address % 64 == 0
    for address in (16, 32, 16):
        parameter.point_at(address)
        assert ctypes.string_at(parameter.address, 128) == bytes([address // 16]) * 128
    assert asked == [(address, 2, [512, 384], 1024, [64, 128]) for address in (16, 32)]
    with pytest.raises(DeviceError, match=r"shape \(384, 512\)"):
        parameter.point_at(17)


@pytest.mark.parametrize(
    ("case", "gpu", "lack"),
    [
        ("producer", "b200", "Hopper"),
        ("producer", "a100", "Hopper"),
        ("mma", "t4", "has no"),
        ("mma", "a100", ""),
    ],
)
def test_another_gpu_runs_the_kernel_or_says_what_it_lacks(case, gpu, lack, monkeypatch):
    monkeypatch.setattr(executable, "present", lambda device: target.cuda(gpu))
    module = kernel_for(case).lowered.module
    if lack:
        with pytest.raises(DeviceError, match=f"built for h100.*{lack}"):
            runtime.host_for(module, H100, 0)
    else:
        assert runtime.host_for(module, H100, 0).name == gpu
