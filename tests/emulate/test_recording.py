"""The emulator gives, bit for bit, what a GPU gave. `benchmarks/record_instructions.py` records that."""

import numpy as np
import pytest

from nautilus.ir.thread_verify import verify
from tests.emulate.specimens import RECORDING, SPECIMENS


@pytest.mark.parametrize("name", SPECIMENS)
def test_an_instruction_does_what_it_did_on_the_gpu(name):
    verify(SPECIMENS[name].module)
    output = SPECIMENS[name].emulated()
    with np.load(RECORDING) as recorded:
        np.testing.assert_array_equal(output, recorded[name])
