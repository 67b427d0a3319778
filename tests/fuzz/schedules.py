"""Random schedules: points of the auto-scheduler's space, and primitives applied as a curious user might."""

import contextlib

from nautilus.auto import Space
from nautilus.auto.partition import divide
from nautilus.emulate.plan import whole_work
from nautilus.errors import NautilusError
from nautilus.lower import lower
from nautilus.schedule import Schedule, Step
from nautilus.schedule.loops import BLOCK_UNITS, THREAD_UNITS
from nautilus.schedule.safety import unsafe_steps
from tests.kernels import verified

_FACTORS = (1, 2, 2, 3, 4, 4, 5, 8, 8, 16, 32)
_QUICK_WORK = 10**9  # about a second in the emulator


def sampled(program, target, options, draws):
    """Nothing filters these: whatever the space offers must lower."""
    space = Space(program.outputs, target, options)
    points = space.sample(6, draws.randrange(2**32))
    assert points, "the space is empty"
    return space.schedule(max(points, key=lambda point: "wgmma" in point.values()))


def fused(program, target, options, draws):
    """As `sampled`, but nothing is stored for speed's sake, and so nothing need be priced."""

    def knobs(launch):
        points = launch.rule.sample(6, draws)
        return max(points, key=lambda x: ("wgmma" in x.values(), "producer" in x.values()))

    schedule = divide(lambda: Schedule(program.outputs), target, options).schedule_with(knobs)
    assert unsafe_steps(schedule) == []
    bound = (x for x in schedule.stages if any(loop.unit == "blockIdx.x" for loop in x.tree.leaves))
    for stage in (x for x in bound if x.approximates and draws.random() < 0.3):
        stage.persist(draws.choice([1, 3, 7]))
    return schedule


def work_of(schedule, program, target):
    return whole_work(verified(lower(schedule, program.args, target)).module)


def most_work(start, program, target):
    """A stage that is computed again deep inside another can multiply the work past all bounds."""
    return max(_QUICK_WORK, 4 * work_of(start, program, target))


def improvised(program, target, draws, moves, start=()):
    """The steps `start`, then random moves of a few primitives each. A refused or slow one is undone."""
    schedule = Schedule.from_json(program.outputs, start)
    most = most_work(schedule, program, target)
    for _ in range(moves):
        before = schedule.to_json()
        try:
            _Mover(schedule, draws).move()
            if work_of(schedule, program, target) <= most:
                continue
        except NautilusError:
            pass
        except Exception as error:
            error.add_note(schedule.to_python())
            raise
        schedule = Schedule.from_json(program.outputs, before)
    return schedule


def mutated(program, target, options, draws):
    """An automatic schedule, with a step left out or a factor changed wherever it still lowers after that."""
    start = sampled(program, target, options, draws)
    steps, most = start.to_json(), most_work(start, program, target)
    for _ in range(4 if steps else 0):
        changed, position = list(steps), draws.randrange(len(steps))
        step = changed.pop(position)
        if "factor" in step.get("options", {}):
            changed.insert(position, step | {"options": step["options"] | {"factor": draws.choice(_FACTORS)}})
        try:
            if work_of(Schedule.from_json(program.outputs, changed), program, target) <= most:
                steps = changed or steps
        except NautilusError:
            continue
        except Exception as error:
            error.add_note("\n".join(str(Step.from_json(step)) for step in changed))
            raise
    return improvised(program, target, draws, 3, steps)


def state_of(schedule):
    """Everything that a primitive may change."""

    def fields(record):
        return {
            name: list(value) if isinstance(value, list) else value for name, value in vars(record).items()
        }

    stages = [[fields(x) for x in (stage, stage.tree, *stage.tree.loops)] for stage in schedule.stages]
    return stages, list(schedule.trace), dict(schedule.names), dict(schedule.freedoms)


class _Mover:
    def __init__(self, schedule, draws):
        self.schedule, self.draws = schedule, draws
        self.stage = draws.choice([x for x in schedule.stages if not x.inlined or draws.random() < 0.2])

    def move(self):
        often = (self.distribute, self.distribute, self.split, self.cache_read, self.attach, self.reorder)
        seldom = (
            self.fuse, self.tile, self.bind, self.mark, self.cache_write, self.cache_operands, self.rfactor,
            self.pad, self.store, self.pipeline, self.cooperate, self.simple, self.vectorize, self.join,
            self.reshape, self.rewrite,
        )  # fmt: skip
        self.draws.choice(often * 2 + seldom)()

    def call(self, owner, name, *arguments, **options):
        before = state_of(self.schedule)
        try:
            return getattr(owner, name)(*arguments, **options)
        except NautilusError:
            assert state_of(self.schedule) == before, (
                f"{name}{arguments} was refused, but changed the schedule"
            )
            raise

    def pick(self, choices):
        return self.draws.choice(list(choices) or ["nothing"])

    def loop(self, stage=None):
        return self.pick((stage or self.stage).leaf_iter_vars)

    def factor(self):
        return self.pick(_FACTORS)

    def operand(self):
        return self.pick(load.source for load in self.stage.formula.loads)

    def split(self):
        way = self.pick(["factor", "factor", "nparts"])
        return self.call(self.stage, "split", self.loop(), **{way: self.factor()})

    def tile(self):
        self.call(self.stage, "tile", self.loop(), self.loop(), self.factor(), self.factor())

    def fuse(self):
        leaves = self.stage.leaf_iter_vars
        first = self.draws.randrange(max(len(leaves) - 1, 1))
        self.call(self.stage, "fuse", *leaves[first : first + self.pick([2, 2, 3])])

    def reorder(self):
        leaves = self.stage.leaf_iter_vars
        self.call(self.stage, "reorder", *self.draws.sample(leaves, min(len(leaves), self.pick([2, 3, 9]))))

    def bind(self):
        self.call(self.stage, "bind", self.loop(), self.pick([*BLOCK_UNITS, *THREAD_UNITS, "vthread"]))

    def distribute(self):
        outer, inner = self.split()
        used = [loop.unit for loop in self.stage.leaf_iter_vars]
        threads, blocks = (
            [unit for unit in units if unit not in used] for units in (THREAD_UNITS, BLOCK_UNITS)
        )
        if self.stage.host or outer.reduces or self.draws.random() < 0.2:
            self.call(self.stage, "bind", self.pick([outer, inner]), self.pick(threads[:2]))
        else:
            self.call(self.stage, "bind", outer, self.pick(blocks))
            self.call(self.stage, "bind", inner, self.pick(threads[:2]))

    def mark(self):
        self.call(self.stage, self.pick(["unroll", "vectorize"]), self.loop())

    def vectorize(self):
        last, width = self.pick(self.stage.leaf_iter_vars[-1:]), self.pick([2, 4, 8])
        if self.draws.random() < 0.4:
            self.call(self.stage, "align", last, width, self.pick([None, self.operand()]))
        self.call(self.stage, "vectorize", self.call(self.stage, "split", last, width)[1])

    def place(self, tensor):
        """At a loop of one of its readers, or of a stage that the reader is computed in."""
        hosts = self.schedule.readers(tensor)
        for host in hosts:
            hosts += [host.host[0]] if host.host else self.schedule.readers(host.tensor) * host.inlined
        host = self.draws.choice([stage for stage in hosts if not stage.inlined] or [self.stage])
        self.call(self.schedule[tensor], "compute_at", host, self.loop(host))

    def attach(self):
        if self.stage.tensor in self.schedule.outputs:
            return self.cache_write()
        if self.draws.random() < 0.5:
            self.call(self.stage, "set_scope", self.pick(["shared", "local"]))
        return self.place(self.stage.tensor)

    def cache_read(self):
        scope, access = self.pick(["shared", "shared", "local"]), self.pick([None, None, None, 0, 1])
        self.place(
            self.call(
                self.schedule,
                "cache_read",
                self.operand(),
                scope,
                [self.stage],
                access,
                self.draws.random() < 0.2,
            )
        )

    def cache_write(self):
        self.place(
            self.call(self.schedule, "cache_write", self.stage, self.pick(["local", "local", "shared"]))
        )

    def cache_operands(self):
        axes = [*(loop for loop in self.stage.axis if self.draws.random() < 0.6), *self.stage.reduce_axis]
        for tile in self.call(
            self.schedule, "cache_operands", self.stage, axes, self.pick(["shared", "local"])
        ):
            self.place(tile)

    def rfactor(self):
        loop = self.pick(loop for loop in self.stage.leaf_iter_vars if loop.reduces)
        if self.draws.random() < 0.7:
            loop = self.pick(self.call(self.stage, "split", loop, self.factor()))
        self.call(self.schedule, "rfactor", self.stage, loop, self.pick([0, 0, -1, 1]))

    def pad(self):
        source = self.operand()
        multiples = [self.factor() for _ in getattr(source, "shape", ())]
        order = self.pick([None, self.draws.sample(range(len(multiples)), len(multiples))])
        self.call(self.schedule, "pad", source, multiples, [self.stage], order)

    def store(self):
        tile = self.draws.choice([x for x in self.schedule.stages if x.scope == "shared"] or [self.stage])
        ways = [("transpose",), ("pad_rows", self.factor()), ("swizzle",), ("swizzle", 32)]
        ways += [("widen", loop, self.factor(), self.pick([1, 4])) for loop in tile.axis[-1:]]
        self.call(tile, *self.pick(ways))

    def pipeline(self):
        hosts = [stage.host for stage in self.schedule.stages if stage.host and stage.scope == "shared"]
        host, loop = self.draws.choice(hosts or [(self.stage, self.loop())])
        self.call(host, "pipeline", loop, self.pick([2, 2, 3, 4]))

    def cooperate(self):
        first, threads = self.pick([None, self.loop()]), self.pick([None, None, 32, 64, 96, 7])
        self.call(self.stage, "cooperate", first, threads, self.pick([None, None, 1, 2, 3, 4]))

    def join(self):
        """The primitives that bring dependent stages into one loop or launch."""
        way, source = (
            self.pick(["roll", "roll", "reverse", "cache_common", "dependent", "pick"]),
            self.operand(),
        )
        if way == "reverse":
            self.call(self.stage, way, self.loop())
        elif way == "dependent":
            self.call(self.schedule, "rfactor_dependent", self.stage, self.factor())
        elif way == "pick":
            reader = self.pick(self.schedule.readers(self.stage.tensor))
            self.call(self.schedule, way, self.stage, reader, self.pick(self.stage.axis))
        elif way == "cache_common":
            readers = self.schedule.readers(source)
            self.place(self.call(self.schedule, way, source, self.pick(["shared", "local"]), readers))
        else:
            loop = self.pick(loop for loop in self.stage.leaf_iter_vars if loop.reduces)
            self.call(self.draws.choice(self.schedule.stages), way, self.stage, loop)

    def reshape(self):
        for _ in range(self.pick([1, 1, 2, 3])):
            self.pick([self.split, self.split, self.fuse, self.reorder])()
        if self.draws.random() < 0.1:
            self.call(self.stage, "reverse", self.loop())
        self.call(self.schedule, "reshape", self.stage)

    def rewrite(self):
        """The primitives of the graph level apply to few stages, so each is tried wherever it might."""
        steps = []
        for stage in self.schedule.stages:
            steps += [("unround", stage), ("recentre", stage), ("reuse", self.stage, stage)]
            steps += [("expand", stage, inner) for inner in self.schedule.uses.sources(stage.written_out)]
            steps += [("separate", stage, loop) for loop in stage.axis]
            steps += [("narrow", stage, loop, self.pick([False, True])) for loop in stage.tree.roots]
            steps += [("pad_terms", stage, loop, self.factor()) for loop in stage.reduce_axis]
            steps += [
                ("sum_first", stage, [loop], self.pick([None, "float64"])) for loop in stage.reduce_axis
            ]
        for step in self.draws.sample(steps, len(steps)):
            with contextlib.suppress(NautilusError):
                return self.call(self.schedule, *step)
        return None

    def simple(self):
        if self.draws.random() < 0.2:
            self.call(self.schedule, "factor_out", self.stage, self.pick([False, True]))
        elif self.draws.random() < 0.2:
            axis, band = self.pick(self.stage.axis), self.pick([None, *self.stage.axis])
            self.call(self.schedule, "regroup", self.stage, axis, self.factor(), band=band)
        else:
            steps = [("compute_inline",)] * 4 + [
                ("compute_root",),
                ("min_blocks", 2),
                ("persist", self.factor()),
            ]
            self.call(self.stage, *self.pick(steps))
