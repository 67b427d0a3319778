"""An operand that is computed in registers follows the instruction's layout, and warps can share a sum."""

import pytest

from nautilus.errors import ScheduleError
from nautilus.ir import instructions, thread
from tests.kernels import NIBBLES, UNPACKED, assert_steps_right, lowered


@pytest.mark.parametrize(
    "request_",
    ['"mma", [1, 2, 2]', '"mma", [2, 1, 4]', '"mma", [1, 4]', '"wgmma", [1, 4]', '"wgmma", [1, 4, 2]'],
)
def test_packed_weights_are_unpacked_where_the_instruction_wants_them(request_):
    assert_steps_right(NIBBLES, UNPACKED.replace('"mma", [1, 2, 2]', request_))


def test_a_lane_reads_its_packed_weights_in_one_access():
    (launch,) = lowered(NIBBLES, UNPACKED).module.launches
    steps = list(thread.statements(launch.body))
    reads = {
        (x.source.name, x.count) for x in steps if isinstance(x, thread.Copy) and x.source.scope == "shared"
    }
    assert reads == {("W_shared", 8), ("X_shared", 8)}
    assert {x.a.source.name for x in steps if isinstance(x, instructions.Mma)} == {"weight"}


def test_warps_that_share_the_terms_need_an_instruction_s_depth_each():
    with pytest.raises(ScheduleError, match="multiple of 256"):
        lowered(NIBBLES, UNPACKED.replace("[1, 2, 2]", "[1, 1, 16]"))
