"""Miniatures, and their traces read back as the player reads them."""

import base64
import re
import zlib
from functools import cache

import numpy as np

from app import lessons
from nautilus import codegen, emulate, frontends, watch
from nautilus.auto import Options, Space
from nautilus.ir import dtypes
from nautilus.ir.expr import Op, walk
from nautilus.ir.thread import AtomicAdd
from nautilus.schedule import Schedule
from nautilus.target import by_name
from tests.long import LONG

H100 = by_name("h100")
SAMPLES = {sample.name: sample.text for sample in frontends.samples()}
_QUICK = ["attention_causal", "column_sum", "embedding", "gemm_bf16", "max_pool", "softmax", "transpose"]
_QUICK += ["batched_gemm", "conv2d", "gram"]  # in pieces
NAMES = [*(SAMPLES if LONG else _QUICK), "naive", "pipelining", "ragged-edges:2", "reduction-fusion"]
ARITHMETIC = re.compile(r"[-+*/%() \d.e]*")


@cache
def original(name):
    """A sample with its default schedule; or a lesson, with a variant's position after a colon."""
    if name in SAMPLES:
        program = frontends.parse(SAMPLES[name])
        space = Space(program.outputs, H100, Options())
        return program, space.schedule(space.default())
    lesson, _, variant = name.partition(":")
    experiment = lessons.lessons()[lesson].experiments[int(variant or 0)]
    return by_hand(experiment.notation, experiment.schedule)


def by_hand(text, steps=""):
    program = frontends.parse(text)
    return program, Schedule.from_python(program.outputs, steps)


@cache
def miniature(name):
    return watch.shrink(*original(name), H100)


class Run:
    def __init__(self, small, module=None, target=H100):
        self.small, self.target, self.module = small, target, (module or small.lowered.module).at()
        self.trace = watch.record_trace(small.program, self.module)
        self.packed = packed = watch.packed(self.trace, "kernel", target)
        block, start = zlib.decompress(base64.b64decode(packed["block"])), 8 * packed["count"]
        self.number = np.frombuffer(block[:start])
        for name, length in packed["columns"]:
            setattr(self, name, np.frombuffer(block, "<i4", length, start).cumsum())
            start += 4 * length
        self.starts = np.r_[0, self.operandCount.cumsum()]

    def operands_of(self, value):
        return self.operands[self.starts[value] : self.starts[value + 1]]

    def site(self, event):
        return self.packed["sites"][self.eventSite[event]]

    def line(self, event):
        site = self.site(event)
        return " ".join(self.packed["launches"][site["launch"]]["lines"][n].strip() for n in site["lines"])

    def values_in(self, name, at_first=False):
        """The values that a global buffer has in the end, or at first, in its shape."""
        (number,) = (n for n, x in enumerate(self.packed["holders"]) if x["name"] == name and x.get("role"))
        values = np.flatnonzero(self.holder == number)[:: 1 if at_first else -1]
        _, chosen = np.unique(self.offset[values], return_index=True)
        return values[chosen].reshape(self.packed["holders"][number]["shape"])

    def ancestors(self, value):
        found, latest = set(), {int(value)}
        while latest:
            found |= latest
            latest = {int(x) for each in latest for x in self.operands_of(each) if x >= 0} - found
        return found

    def assert_true(self):
        assert self.trace.fault is None, self.trace.fault
        self._assert_it_is_the_printed_program()
        for event in range(len(self.eventSite)):
            self._assert_made_from_its_operands(event)
        if not self.trace.is_cut:
            self._assert_it_ends_with_the_reference()

    def _assert_it_is_the_printed_program(self):
        calls = zip(self.module.calls, self.packed["launches"], strict=True)
        functions = {call.launch: launch["lines"] for (call, _), launch in calls}
        shown = [line for number in sorted(functions) for line in ["", *functions[number]]]
        assert shown == codegen.print_module(self.module, "kernel", self.target).functions.splitlines()[1:]

    def _assert_made_from_its_operands(self, event):
        site, made = self.site(event), range(self.eventStart[event], self.eventStart[event + 1])
        takes_turns = isinstance(self.trace.flow.events[event].site.statement, AtomicAdd)
        assert site["lines"] or site["kind"] in ("start", "end")
        for value in [*made[:: max(len(made) // 3, 1)], *made[-1:]]:
            operands, number = self.operands_of(value), self.number[value]
            numbers = np.where(operands < 0, 0, self.number[operands])
            assert (operands < (value if takes_turns else made.start)).all()
            if not np.isfinite(numbers).all() or not np.isfinite(number):
                continue
            if site["kind"] == "matrix":
                terms = numbers[1::2] * numbers[2::2]
                assert abs(number - numbers[0] - terms.sum()) <= 2e-3 * (abs(numbers[0]) + abs(terms).sum())
            elif site["kind"] in ("copy", "async"):
                assert np.isclose(number, numbers[0], rtol=1e-3), self.line(event)  # TMA may round to TF32
            elif site["kind"] == "index" or (site["kind"] == "compute" and self._is_float(event)):
                words = (x if isinstance(x, str) else f"({numbers[x]:.17g})" for x in site["equation"])
                text = " ".join(words).replace("×", "*").replace("−", "-")
                if ARITHMETIC.fullmatch(text):
                    text = text.replace("/", "//") if site["kind"] == "index" else text
                    slack = 0 if site["kind"] == "index" else 0.01 * max(abs(number), *abs(numbers), 1e-3)
                    assert abs(eval(text) - number) <= slack, (self.line(event), text, number)

    def _is_float(self, event):
        """With no whole numbers or 8-bit floats on the way, which would round far, wrap or saturate."""
        parts = walk(self.trace.flow.events[event].site.statement.value)
        return all("float" in x.dtype and "float8" not in x.dtype for x in parts if isinstance(x, Op))

    def _assert_it_ends_with_the_reference(self):
        program = self.small.program.at()
        names = program.names | {x.old: program.names[x] for x in program.results if x.old}
        given = ((x, self.values_in(names[x], at_first=True)) for x in program.inputs)
        inputs = [self.number[values].astype(dtypes.to_numpy(x.dtype)) for x, values in given]
        tf32 = emulate.freedoms_of(self.module).tf32
        for output, expected in zip(program.results, emulate.expect(program, inputs, tf32=tf32), strict=True):
            numbers = self.number[self.values_in(names[output])].astype(dtypes.to_numpy(output.dtype))
            expected.verify(numbers.reshape(-1)[expected.places])
