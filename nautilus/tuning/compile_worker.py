"""The work on a candidate that needs no GPU. It runs in child processes, several at once."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

from nautilus import analysis, codegen, emulate, reference, runtime
from nautilus.auto import Space
from nautilus.ir import expr
from nautilus.ir.samples import SampleInputs
from nautilus.ir.tensor import Program
from nautilus.ir.thread import Module
from nautilus.lower import lower
from nautilus.schedule import Schedule
from nautilus.target import Target
from nautilus.tuning.problem import options_of, program_of, replay, target_of
from nautilus.tuning.records import Knobs, LaunchUse, Problem, Trace

KERNEL_NAME = "candidate"
_SHORT_CHAIN = 1 << 16  # additions to one running sum


@dataclass(frozen=True)
class Draft:
    """A legal schedule, before the CUDA compiler has seen it."""

    knobs: Knobs
    trace: Trace
    digest: str = ""
    predicted_us: float | None = None


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    plan: runtime.ModulePlan
    has_long_sums: bool = False  # which lose more digits, and so are held to a wider tolerance
    rounded_to: str | None = None  # the 16-bit type to which its schedule rounds factors


@dataclass(frozen=True)
class Built:
    predicted_us: float  # now from the true registers and spills
    launches: tuple[LaunchUse, ...]
    digest: str
    binary: Binary | None  # None where there is no CUDA compiler, and the registers are estimated


class CompileWorker:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._program, self._target = problem, program_of(problem), target_of(problem)

    @cached_property
    def _space(self) -> Space:
        return Space(self._program.outputs, self._target, options_of(self._problem))

    def assess(self, knobs: Knobs) -> Draft:
        schedule = self._space.schedule(knobs)
        module, source = self._generate(schedule)
        predicted_us = analysis.estimate(module, self._target).time_us
        return Draft(knobs, schedule.to_json(), _digest(module, source), float(predicted_us))

    def build(self, trace: Trace) -> Built:
        module, source = self._generate(replay(self._problem, trace))
        binary, true_use = None, None
        if self._target.platform == "cuda" and runtime.has_compiler():
            compiled = runtime.compile_source(source.text, self._target)
            plan, rounded_to = runtime.plan(module, source.symbols), emulate.freedoms_of(module).rounded_to
            binary = Binary(compiled.cubin, plan, self._has_long_sums(module), rounded_to)
            resources = [compiled.resources[symbol] for symbol in source.symbols]
            true_use = [(each.registers, each.spilled_bytes) for each in resources]
        estimate = analysis.estimate(module, self._target, registers=true_use)
        use = true_use or [(launch.registers, 0) for launch in estimate.launches]
        launches = []
        for launch, own, (registers, spilled) in zip(
            module.at().launches, estimate.launches, use, strict=True
        ):
            occupancy = self._target.occupancy(launch.threads, registers, launch.shared_bytes).fraction
            shape = launch.threads, launch.grid, launch.shared_bytes
            launches.append(LaunchUse(*shape, int(registers), spilled, occupancy, float(own.total_us)))
        return Built(float(estimate.time_us), tuple(launches), _digest(module, source), binary)

    def samples(self) -> tuple[SampleInputs, ...]:
        return emulate.affordable_samples(self._program)

    def answer(
        self, sample: SampleInputs, brief: bool = False, long_sums: bool = True, rounded_to: str | None = None
    ) -> reference.Answers:
        chain = math.inf if long_sums else _SHORT_CHAIN
        freedoms = reference.Freedoms(self._problem.tf32, self._problem.strict, chain, rounded_to)
        return reference.answer(self._program, sample, freedoms, brief)

    def _has_long_sums(self, module: Module) -> bool:
        """At any size that is checked."""
        checked = [sample.sizes for sample in self.samples()] if self._program.dynamic else [()]
        return any(_has_long_sums(self._program.at(sizes), module.at(sizes)) for sizes in set(checked))

    def _generate(self, schedule: Schedule) -> tuple[Module, codegen.Source]:
        module = lower(schedule, self._program.args, self._target).module
        return module, codegen.print_module(module, KERNEL_NAME, self._target)


def _has_long_sums(program: Program, module: Module) -> bool:
    reductions = (node for node in program.nodes() if isinstance(node, expr.Reduce))
    terms = max((math.prod(axis.extent for axis in node.axes) for node in reductions), default=0)
    return terms > _SHORT_CHAIN and emulate.longest_chain(module) > _SHORT_CHAIN


def code_digest(module: Module, target: Target) -> str:
    """What `Trial.digest` would be for this module."""
    return _digest(module, codegen.print_module(module, KERNEL_NAME, target))


def _digest(module: Module, source: codegen.Source) -> str:
    """Equal for candidates that would run alike."""
    code = [line.partition("//")[0].strip() for line in source.text.splitlines()]
    shapes = [(launch.grid, launch.block, launch.shared_bytes) for launch in module.launches]
    return hashlib.sha256(repr([list(filter(None, code)), shapes]).encode()).hexdigest()[:20]
