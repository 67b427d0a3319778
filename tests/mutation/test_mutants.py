"""`nt.check` catches each mutant of the sample operators that is not equivalent, and refuses no right kernel.

Each operator gets one kind of mutation at each level, and in the long mode all.
`pytest -s` prints what became of them.
"""

import random
from collections import Counter
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

import nautilus as nt
from nautilus import emulate, frontends
from nautilus.auto import Space
from nautilus.errors import CheckError
from nautilus.ir import dtypes
from nautilus.kernel import Kernel, build
from tests.kernels import H100, best_guess, emulated
from tests.long import LONG
from tests.mutation import mutants, rewrites

TEXTS = {sample.name: sample.text for sample in frontends.samples()}
# No size is a multiple of a tile, but the rows of 16-bit operands are aligned, so that tensor cores are used.
SIZES = {
    "attention": {"B": 2, "H": 1, "L": 20, "T": 72, "D": 16},
    "attention_alibi": {"B": 1, "H": 2, "T": 40, "D": 16},
    "attention_backward": {"H": 1, "T": 40, "D": 16},
    "attention_causal": {"B": 1, "H": 1, "T": 72, "D": 16, "WINDOW": 30},
    "attention_softcap": {"B": 1, "H": 1, "T": 72, "D": 16},
    "conv2d": {"N": 2, "C": 3, "F": 5, "H": 6, "W": 7},
    "conv2d_bf16": {"N": 2, "C": 16, "F": 24, "H": 5, "W": 6},
    "depthwise": {"N": 2, "C": 3, "H": 9, "W": 11},
    "max_pool": {"N": 2, "C": 3, "H": 9, "W": 12},
    "nearest_centroid": {"POINTS": 200, "CLUSTERS": 24, "D": 12},
    "histogram": {"N": 600},
    "layernorm": {"M": 24, "N": 72},
    "rms_norm": {"M": 24, "N": 72},
    "adamw": {"N": 300},
    "n_body": {"N": 40},
    "paged_decoding": {"B": 3, "H": 4, "GROUP": 2, "D": 16, "PAGE": 8, "PAGES": 7, "LONGEST": 24},
    "sparse_matvec": {"ROWS": 60, "ENTRIES": 500},
    "top_k": {"T": 24, "EXPERTS": 20, "K": 2},
    "linear_recurrence": {"B": 2, "T": 20, "D": 12},
    "batched_gemm": {"BATCH": 2, "M": 12, "N": 20, "K": 24},
}
ANY_SIZES = 24, 72, 40  # for the first sizes of any other operator
QUICK_KINDS = 1
WITNESSES = 16 if LONG else 6


@cache
def original(name):
    sizes = SIZES.get(name) or dict(
        zip(frontends.plain_sizes(nt.parse(TEXTS[name])), ANY_SIZES, strict=False)
    )
    program = nt.parse(TEXTS[name], **sizes).at()
    return program, kernel_of(program)


def kernel_of(program):
    return build(best_guess(program), program.args, H100)


def witness_inputs(program, seed):
    """Nothing of the checks' own goes into these: normal or whole numbers, of any signs, at many scales."""
    generator = np.random.default_rng(seed)
    for tensor in program.inputs:
        values = generator.normal(size=tensor.shape)
        values = [values, abs(values), -abs(values), np.round(values)][generator.integers(4)]
        if tensor.dtype in dtypes.FLOATS:
            values = values * 2.0 ** generator.choice([-12, -6, -2, 0, 0, 1, 3])
        else:
            values = (values * generator.choice([3, 30, 100])).astype(np.int64)
        yield values.astype(dtypes.to_numpy(tensor.dtype))


def differs(program, right, wrong):
    """Whether some inputs move an output by clearly more than its rounding does."""
    for seed in range(WITNESSES):
        inputs = list(witness_inputs(program, seed))
        for output, ours, theirs in zip(program.results, right(inputs), wrong(inputs), strict=True):
            ours, theirs = ours.astype(float), theirs.astype(float)
            ours, theirs = ours[np.isfinite(ours)], theirs[np.isfinite(ours)]
            margin = {"bfloat16": 2**-5, "float16": 2**-7, "float32": 2**-12}.get(output.dtype, 0)
            if not (abs(ours - theirs) <= margin * abs(ours).max(initial=0) + 1e-7).all():
                return True
    return False


def runs_otherwise(name, mutant):
    """Not so if the mutant only writes out a rounding that the right kernel makes too."""
    program, right = original(name)
    return differs(program, *(partial(emulated, x.program, x.lowered.module) for x in (right, mutant)))


def formula_mutant(name, kind, draws):
    """The kernel, and how to compute the original's outputs and its own."""
    program, _ = original(name)
    if mutant := mutants.of_program(program, rewrites.IN_FORMULAS[kind], draws):
        return kernel_of(mutant), partial(emulate.evaluate, program), partial(emulate.evaluate, mutant)
    return None


def lowered_mutant(name, kind, draws):
    program, right = original(name)
    if module := mutants.of_module(right.lowered.module, mutants.IN_MODULES[kind], draws):
        kernel = Kernel(program, replace(right.lowered, module=module), H100, None, "")
        return kernel, partial(emulated, program, right.lowered.module), partial(emulated, program, module)
    return None


LEVELS = {"formula": (formula_mutant, rewrites.IN_FORMULAS), "lowered": (lowered_mutant, mutants.IN_MODULES)}


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    """A mutant that the emulator lets pass is harmless there too, but compiling it takes long."""
    monkeypatch.setattr("nautilus.runtime.gpu_name", lambda: None)


@pytest.mark.parametrize("level", LEVELS)
def test_every_mutant_is_caught_or_equivalent(level):
    (mutate, kinds), tried, caught, missed = LEVELS[level], Counter(), Counter(), []
    for name in TEXTS:
        draws, count = random.Random(f"{level} {name}"), 0
        for kind in sorted(kinds, key=lambda kind: (caught[kind], draws.random())):
            if (LONG or count < QUICK_KINDS) and (mutant := mutate(name, kind, draws)):
                kernel, right, wrong = mutant
                count, tried[kind] = count + 1, tried[kind] + 1
                try:
                    nt.check(kernel, against=original(name)[0])
                except CheckError:
                    caught[kind] += 1
                else:
                    is_wrong = differs(original(name)[0], right, wrong) and runs_otherwise(name, kernel)
                    missed += [f"{name}: {kind}"] * is_wrong
        assert count
    print(f"\n{caught.total()} of {tried.total()} caught; passed: {dict(tried - caught)}")
    assert not missed
    assert len(caught) >= 15


@pytest.mark.parametrize("name", TEXTS)
def test_no_right_kernel_is_refused(name):
    program, kernel = original(name)
    kernels = [kernel]
    if LONG:
        space = Space(program.outputs, H100)
        kernels += [build(space.schedule(point), program.args, H100) for point in space.sample(2)]
        if respelled := mutants.of_program(program, rewrites.commuted, random.Random(name)):
            kernels.append(kernel_of(respelled))
    for each in kernels:
        report = nt.check(each, against=program)
        assert "elements agree" in report and "Only" not in report


def test_the_judge_of_equivalence_can_tell():
    program, _ = original("layernorm")
    for change, verdict in (rewrites.other_constant, True), (rewrites.commuted, False):
        mutant = mutants.of_program(program, change, random.Random(0))
        assert (
            differs(program, partial(emulate.evaluate, program), partial(emulate.evaluate, mutant)) == verdict
        )
