"""The emulator gives, bit for bit, what a GPU gave. `benchmarks/record_instructions.py` records that."""

from itertools import product

import numpy as np
import pytest

from nautilus.ir.instructions import Mma, Wgmma
from nautilus.ir.thread import statements
from nautilus.ir.thread_verify import verify
from nautilus.target.matrix_units import MATRIX_FORMS
from tests.emulate.specimens import RECORDING, SPECIMENS


def test_each_row_of_the_table_has_been_recorded():
    steps = [x for each in SPECIMENS.values() for x in statements(each.module.launches[0].body)]
    recorded = {
        (type(x).__name__.lower(), x.a.dtype, x.b.dtype, x.accumulator.dtype)
        for x in steps
        if isinstance(x, Mma | Wgmma)
    }
    pairs = ((form, *pair) for form in MATRIX_FORMS for pair in product(form.operands, repeat=2))
    assert recorded == {(form.unit.name, a, b, form.accumulator) for form, a, b in pairs}


@pytest.mark.parametrize("name", SPECIMENS)
def test_an_instruction_does_what_it_did_on_the_gpu(name):
    verify(SPECIMENS[name].module)
    output = SPECIMENS[name].emulated()
    with np.load(RECORDING) as recorded:
        np.testing.assert_array_equal(output, recorded[name])
