"""A case is a program, a target and a schedule, all of which follow from a mode and a seed."""

import random
from dataclasses import dataclass, replace

from nautilus import codegen, emulate, frontends
from nautilus.auto import FEATURES, Options, Space
from nautilus.emulate.plan import whole_work
from nautilus.ir import expr, thread, tile
from nautilus.ir.tensor import Compute, Program
from nautilus.lower import lower
from nautilus.schedule import Schedule
from nautilus.target import Target
from tests import kernels
from tests.fuzz import (
    attention,
    convolutions,
    expressions,
    extremes,
    forms,
    graphs,
    pieces,
    quantized,
    schedules,
)

_ANY_FAMILY = (expressions.arbitrary, expressions.familiar, expressions.contraction)
# For each mode: its families of programs, its ways to schedule them, and how much more work they may be.
MODES = {
    "general": (_ANY_FAMILY, ("sampled", "mutated", "improvised"), 1),
    "several_outputs": ((expressions.exposed,), ("sampled",) * 3 + ("mutated",), 5),
    "tensor_cores": ((expressions.for_tensor_cores,), ("sampled",) * 5 + ("mutated",), 50),
    "attention": ((expressions.attention,), ("sampled",) * 5 + ("default",), 100),
    "attention_gradients": ((attention.gradient,), ("fused",), 100),
    "convolutions": ((convolutions.convolution,), ("sampled",) * 7 + ("default",), 1),
    "composed": ((expressions.composed,), ("sampled",), 300),
    "extreme": ((expressions.delicate,) * 2 + _ANY_FAMILY, ("default", "sampled", "sampled"), 1),
    "pieces": ((pieces.product,) * 6 + (pieces.convolution,) * 2 + (pieces.attention,), ("in_pieces",), 1),
    "quantized": (
        (quantized.both_narrow, quantized.packed_weights) * 5
        + (quantized.packed_times_vector, quantized.convolution),
        ("sampled",) * 7 + ("default",),
        1,
    ),
    "forms": (
        (forms.chain,) * 7 + (expressions.sample_beyond_a_formula,),
        ("sampled",) * 4 + ("improvised", "mutated"),
        1,
    ),
    "graphs": ((graphs.graph,), ("sampled",) * 7 + ("default",), 1),
}
_QUICK_WORK = 10**8
_MOST_IMPROVISED_WORK = 4000  # one thread may be left with all of it


@dataclass(frozen=True)
class Case:
    program: Program
    target: Target
    schedule: Schedule
    tf32: bool
    is_extreme: bool = False  # its inputs

    def __str__(self):
        return f"# on {self.target.name}\n{self.program.text}\n{self.schedule.to_python()}"


def draw_case(mode, seed, targets, work):
    draws = random.Random(f"{mode} {seed}")
    families, ways, scale = MODES[mode]
    way = draws.choice(ways)
    text = draws.choice(families)(draws, _MOST_IMPROVISED_WORK if way == "improvised" else work * scale)
    if mode in ("general", "several_outputs"):
        return schedule_for(text, draws.choice(targets), way, any_options(draws), draws)
    if mode == "forms":
        options = any_options(draws)
        options = replace(options, atomics=not options.strict and draws.random() < 0.2)
        text = text if way == "sampled" else forms.chain(draws, _MOST_IMPROVISED_WORK // 25)
        return schedule_for(text, draws.choice(targets), way, options, draws)
    if mode == "graphs":
        stages = [tensor.name for tensor in frontends.parse(text).tensors if isinstance(tensor, Compute)]
        store, fuse = ([name for name in stages if draws.random() < 0.08] for _ in range(2))
        options = replace(any_options(draws), store=store, fuse=set(fuse).difference(store))
        return schedule_for(text, draws.choice(targets), way, options, draws)
    by_warps = seed % (4 if mode == "pieces" else 2) == 1
    disable = ["wgmma"] * by_warps + [name for name in ("tma", "padding") if draws.random() < 0.1]
    options = Options(mode in ("tensor_cores", "convolutions"), False, disable)
    case = schedule_for(text, draws.choice(targets), way, options, draws)
    is_plain = not (case.program.dynamic or any(x.old for x in case.program.results))
    is_due = {"pieces": seed % 3 > 0, "quantized": seed % 5 == 0, "convolutions": seed % 4 == 0}.get(
        mode, False
    )
    return replace(case, is_extreme=mode == "extreme" or (is_plain and is_due))


def trials_of(case, module, seed, count=1):
    """Sets of inputs, each with what the outputs must then be. Only extreme ones never run out."""
    program, samples = case.program, _samples_of(case.program, module, seed)
    for number in range(seed, seed + (count if case.is_extreme else min(count, len(samples)))):
        inputs = emulate.draw(program, samples[number % len(samples)])
        if case.is_extreme:
            inputs = extremes.made_extreme(program, inputs, [seed, number])
            yield inputs, extremes.expect(program, module, inputs, case.tf32)
        else:
            yield inputs, emulate.expect(program, inputs, tf32=case.tf32, strict=case.schedule.strict)


def _samples_of(program, module, seed):
    """Without those at sizes that the emulator would be slow at."""
    usual = max(whole_work(module), _QUICK_WORK)
    samples = emulate.choose_samples(program, seed)
    return [x for x in samples if not x.sizes or whole_work(module.at(x.sizes)) <= 2 * usual]


def verify(outputs, expectations):
    for output, expected in zip(outputs, expectations, strict=True):
        expected.verify(output.reshape(-1)[expected.places])


def assert_right(case, module, seed, count=1):
    """Returns how many sets of inputs it tried."""
    tried = 0
    for inputs, expectations in trials_of(case, module, seed, count):
        verify(kernels.emulated(case.program, module, inputs), expectations)
        tried += 1
    return tried


def any_options(draws):
    return Options(strict=draws.random() < 0.15, disable=[name for name in FEATURES if draws.random() < 0.06])


def schedule_for(text, target, way, options, draws):
    program = frontends.parse(text)
    try:
        if way == "improvised":
            schedule = schedules.improvised(program, target, draws, draws.randint(4, 16))
        elif way == "default":
            space = Space(program.outputs, target, options)
            schedule = space.schedule(space.default())
        elif way == "in_pieces":
            schedule = pieces.in_pieces(program, target, options, draws)
        else:
            schedule = getattr(schedules, way)(program, target, options, draws)
    except Exception as error:
        error.add_note(f"# {way} on {target.name} with {options}\n{text}")
        raise
    return Case(program, target, schedule, options.tf32)


def assert_round_trips(case, module):
    """As JSON on the same tensors, and as text on the program printed and read again."""
    program, schedule, reread = (
        case.program,
        case.schedule,
        frontends.parse(frontends.to_notation(case.program)),
    )
    source = codegen.print_module(module, "kernel", case.target).text
    from_json = Schedule.from_json(program.outputs, schedule.to_json())
    from_text = Schedule.from_python(reread.outputs, schedule.to_python())
    for copy, args in (from_json, program.args), (from_text, reread.args):
        copy.strict = schedule.strict
        assert copy.to_python() == schedule.to_python()
        assert (
            codegen.print_module(lower(copy, args, case.target).module, "kernel", case.target).text == source
        )


def features_of(case, lowered):
    """The primitives that the schedule uses, and what the lowering made of them."""
    schedule, launches = case.schedule, lowered.module.launches
    loops = [loop for stage in schedule.stages for loop in stage.leaf_iter_vars]
    steps = [step for kernel in lowered.tiles for step in tile.steps(kernel.body)]
    assigns = [step for step in steps if isinstance(step, tile.Assign)]
    statements = [statement for launch in launches for statement in thread.statements(launch.body)]
    copies = [statement for statement in statements if isinstance(statement, thread.Copy)]
    found = {
        "strict": schedule.strict,
        "64-lane warps": case.target.warp_size == 64,
        "vthread": any(loop.unit == "vthread" for loop in loops),
        "empty tensor": any(not tensor.size for tensor in case.program.tensors),
        "several launches": len(launches) > 1,
        "ragged edge": any(assign.mask is not expr.TRUE for assign in assigns),
        "reduction across threads": any(isinstance(step, tile.AllReduce) for step in steps),
        "retry": any(isinstance(step, tile.Retry) for step in steps),
        "dynamic": bool(lowered.module.sizes),
        "in place": bool(lowered.module.inout),
        "scan across threads": any(isinstance(step, tile.AllScan) for step in steps),
        "barrier": any(isinstance(statement, thread.Barrier) for statement in statements),
        "producer warp": any(isinstance(statement, thread.Roles) for statement in statements),
        "wide access": any(copy.count > 1 for copy in copies),
        "cp.async": any(copy.asynchronous for copy in copies),
    }
    return {
        *(step.primitive for step in schedule.trace),
        *(assign.instruction for assign in assigns if assign.instruction),
        *(name for name, present in found.items() if present),
    }
