"""A call like an earlier one skips work, and one that differs in any way does not."""

from types import SimpleNamespace

import pytest

import nautilus as nt
from nautilus.errors import ArgumentError
from nautilus.kernel.arguments import Signature
from nautilus.runtime import arrays

PROGRAM = nt.parse("X: float32[4]\nY[i] = X[i] + 1")


class OnGpu:
    """What CuPy's arrays show of themselves."""

    def __init__(self, pointer, shape=(4,), dtype="float32", device=0):
        self.shape, self.dtype = shape, dtype
        self.data = SimpleNamespace(ptr=pointer, device_id=device)
        self.flags = SimpleNamespace(c_contiguous=True)


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (OnGpu(32, shape=(2, 2)), "must have shape"),
        (OnGpu(32, dtype="int32"), "must be float32"),
        (OnGpu(32, device=1), "is on GPU 1"),
        (OnGpu(16), "overlaps"),
    ],
)
def test_a_call_that_passed_vouches_for_no_other(monkeypatch, other, complaint):
    monkeypatch.setitem(arrays._LIBRARIES, OnGpu, arrays.CUPY)
    signature = Signature(PROGRAM)
    first = signature.check([OnGpu(16), OnGpu(32)])
    assert signature.check([OnGpu(16), OnGpu(32)]) is first
    with pytest.raises(ArgumentError, match=complaint):
        signature.check([OnGpu(16), other])
    assert signature.check([OnGpu(16), OnGpu(48)]).pointers == (16, 48)
    assert signature.check([OnGpu(16), OnGpu(32)]) is first
