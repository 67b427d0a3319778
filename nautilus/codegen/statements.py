"""Prints one launch as a `__global__` function, each line with the origin of its statement."""

import re
from collections import Counter
from typing import NamedTuple

from nautilus.codegen.addresses import is_scalar
from nautilus.codegen.dialect import BIT_VECTORS, TYPES, VECTORS, Dialect
from nautilus.codegen.expressions import ExpressionPrinter
from nautilus.codegen.instructions import InstructionPrinter
from nautilus.codegen.names import Names, comment
from nautilus.codegen.syntax import INDENT, WIDTH, Code, call, conditional, infix, prefix, wrap
from nautilus.codegen.uniformity import WARP, thread_numbers, with_elections
from nautilus.ir import dtypes, thread
from nautilus.ir.expr import TRUE, Load, Op, const, loads, op
from nautilus.ir.field_pairs import FieldPair
from nautilus.ir.index import INT32_MAX, Index, Var, index
from nautilus.ir.origin import Origin
from nautilus.ir.sizes import Size
from nautilus.ir.thread import Block, Buffer, Launch, Statement

SHARED_MEMORY = "shared_memory"
_UPDATES = {"add": "+=", "sub": "-=", "mul": "*=", "div": "/="}
_LARGE_TILE_BYTES = 256
_UNROLL = {True: "#pragma unroll", False: "#pragma unroll 1"}


class Line(NamedTuple):
    text: str
    origin: Origin


def describe_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def size_type(size: Size) -> str:
    """A kernel takes the low half of a size that needs no more, so that its indices stay in 32 bits."""
    return "int" if size.hi <= INT32_MAX else "int64"


class LaunchPrinter:
    """`names` already holds the global buffers, so that they are named alike in every launch."""

    def __init__(self, launch: Launch, dialect: Dialect, names: Names) -> None:
        launch = with_elections(launch)
        self._launch, self._dialect, self._names = launch, dialect, names
        self._expressions = ExpressionPrinter(dialect, names)
        self._indices, self._addresses = self._expressions.indices, self._expressions.addresses
        self._instructions = InstructionPrinter(self._expressions)
        self._lines: list[Line] = []
        self._role_barrier = 0
        self._depth = 0
        self._origin = Origin(launch.name)

        self._built_ins = {
            var: f"{unit}.{axis}"
            for unit, variables in (("blockIdx", launch.block_index), ("threadIdx", launch.thread_index))
            for axis, var in zip("xyz", variables, strict=True)
        }
        self._uses: Counter[Var] = Counter()
        self._vectorised: set[object] = set()
        for statement in thread.statements(launch.body):
            self._uses.update(var for x in thread.expressions_of(statement) for var in x.vars)
            if isinstance(statement, thread.Copy) and statement.count > 1:
                self._vectorised |= {statement.source, statement.target}
            if isinstance(statement, thread.Instruction):
                self._vectorised |= {load.source for load in loads(*thread.expressions_of(statement))}

    def function(self, symbol: str) -> list[Line]:
        with self._names.scope():
            self._signature(symbol)
            self._depth = 1
            self._shared_buffers()
            self._hardware_indices()
            self._warp_index()
            self._statements(self._launch.body)
        self._depth = 0
        self._write("}")
        return self._lines

    def _signature(self, symbol: str) -> None:
        launch = self._launch
        shared = f", {launch.shared_bytes:,} bytes of shared memory" if launch.shared else ""
        grid, block = _describe_extents(launch.grid), _describe_extents(launch.block)
        self._write(comment(f"{launch.name}: a grid of {grid}, blocks of {block}{shared}."))
        blocks = f", {launch.min_blocks}" if self._dialect.bounds_blocks and _states_blocks(launch) else ""
        self._write(f'extern "C" __global__ void __launch_bounds__({launch.threads}{blocks})')
        parameters = [
            f"{qualifier}{TYPES[buffer.dtype]}* __restrict__ {self._names[buffer]}"
            for qualifier, buffers in (("const ", launch.reads), ("", launch.writes))
            for buffer in buffers
        ]
        parameters += [
            f"const __grid_constant__ TensorMap {self._names.declare(each, f'{each.buffer.name}_map')}"
            for each in launch.tensor_maps
        ]
        parameters += [f"const {size_type(size)} {self._names[size]}" for size in launch.sizes]
        self._write(f"{symbol}({', '.join(parameters)}) {{")

    def _shared_buffers(self) -> None:
        if self._launch.shared:
            self._write(f"extern __shared__ __align__(1024) char {SHARED_MEMORY}[];")
        for buffer in self._launch.shared:
            pointer, name = f"{TYPES[buffer.dtype]}*", self._names.declare(buffer, buffer.name)
            place = f"{SHARED_MEMORY} + {buffer.start}" if buffer.start else SHARED_MEMORY
            declaration = f"{pointer} const {name} = reinterpret_cast<{pointer}>({place});"
            self._write_with_remark(declaration, describe_shape(buffer.shape))

    def _hardware_indices(self) -> None:
        """One that the program only gives another name is declared there instead."""
        renamed = {let.value for let in self._launch.body if isinstance(let, thread.Let)}
        for var, built_in in self._built_ins.items():
            if self._uses[var] > (index(var) in renamed):
                self._hardware_index(var, re.sub(r"Idx\.", "_", var.name), built_in)

    def _hardware_index(self, var: Var, wish: str, built_in: str) -> None:
        self._write(f"const {self._indices.declare(var, wish, natural=True)} = {built_in};")
        # Only an unsigned bound, on one variable at a time, spares its divisions the fix-up for a sign.
        self._write(f"__builtin_assume({self._names[var]} < {var.most}u);")

    def _warp_index(self) -> None:
        if numbers := thread_numbers(self._launch):
            warp = Var("warp", self._launch.threads // WARP)
            self._hardware_index(warp, warp.name, "warp_index()")
            self._indices.warps = dict.fromkeys(numbers, warp)

    def _statements(self, block: Block) -> None:
        outer = self._origin
        for statement in _comments_first(block):
            self._origin = statement.origin
            if not thread.blocks_of(statement) or (isinstance(statement, thread.For) and statement.unroll):
                pointers = self._addresses.declare_pointers(statement, self._launch.reads)
                for declaration in (*pointers, *self._instructions.declare_descriptors(statement)):
                    self._write(declaration)
            self._statement(statement)
        self._origin = outer

    def _nested(self, block: Block) -> None:
        self._depth += 1
        with self._names.scope():
            self._statements(block)
        self._depth -= 1

    def _statement(self, statement: Statement) -> None:
        match statement:
            case thread.Comment(text):
                previous = self._lines[-1].text
                if not previous.endswith("{") and not previous.lstrip().startswith("//"):
                    self._lines.append(Line("", self._origin))
                self._write(comment(text))
            case thread.Declare(buffer):
                self._declare(buffer)
            case thread.Let(Var() as name, Index(atom=Var() as var)) if var not in self._names:
                self._hardware_index(name, name.name, self._built_ins[var])
            case thread.Let():
                self._let(statement)
            case thread.AtomicAdd(buffer, offset, value):
                element = prefix("&", self._addresses.element(buffer, offset))
                self._write(f"{call('atomic_add', element, self._expressions.code(value))};")
            case thread.Store():
                self._store(statement)
            case thread.Copy():
                self._copy(statement)
            case thread.Commit():
                self._write("commit_copies();")
            case thread.Wait(pending):
                self._write(f"wait_copies<{pending}>();")
            case thread.Barrier(reason, None):
                self._write_with_remark("__syncthreads();", reason)
            case thread.Barrier(reason, threads):
                self._write_with_remark(f"sync_role<{self._role_barrier}, {threads}>();", reason)
            case thread.Instruction():
                for code in self._instructions.calls(statement):
                    self._write(f"{code};")
            case thread.Roles(roles):
                self._roles(roles)
            case thread.For():
                self._for(statement)
            case thread.If():
                self._if(statement, "if")
            case _:
                raise AssertionError(f"the printer does not know {type(statement).__name__}")

    def _declare(self, buffer: Buffer) -> None:
        alignment = "__align__(16) " if buffer in self._vectorised else ""
        extent = "" if is_scalar(buffer) else f"[{max(buffer.size, 1)}]"
        declaration = f"{alignment}{TYPES[buffer.dtype]} {self._names.declare(buffer, buffer.name)}{extent};"
        is_tile = sum(extent > 1 for extent in buffer.shape) > 1
        self._write_with_remark(declaration, describe_shape(buffer.shape) if is_tile else "")

    def _let(self, let: thread.Let) -> None:
        name, value = let.name, let.value
        code = self._expressions.code(value)
        if isinstance(name, Var):
            constant = isinstance(value, Index) and self._indices.is_constant(value)
            natural = isinstance(value, Index) and self._indices.is_natural(value)
            declaration = self._indices.declare(name, name.name, constant=constant, natural=natural)
        else:
            declaration = f"{TYPES[name.dtype]} {self._names.declare(name, name.name)}"
        self._write(f"const {declaration} = {code};")

    def _store(self, store: thread.Store) -> None:
        sign, value = "=", store.value
        match value:
            case Op(name, (left, right)) if name in _UPDATES and left is Load(store.buffer, (store.offset,)):
                if value.dtype in ("float32", "float64") and not self._expressions.function_for(value):
                    sign, value = _UPDATES[name], right
        element = self._addresses.element(store.buffer, store.offset)
        code = self._expressions.code(value, may_be_added=store.buffer.scope != "global")
        self._write(f"{element} {sign} {code};")

    def _copy(self, copy: thread.Copy) -> None:
        dtype = copy.source.dtype
        if copy.count == 1 and not copy.asynchronous:
            value = op("where", copy.when, Load(copy.source, (copy.source_offset,)), const(0, dtype))
            self._store(thread.Store(copy.target, copy.target_offset, value))
            return
        target = prefix("&", self._addresses.element(copy.target, copy.target_offset))
        source = prefix("&", self._addresses.element(copy.source, copy.source_offset))
        function, conditions = "copy", []
        if copy.when is not TRUE:
            function, conditions = "copy_or_zero", [self._expressions.code(copy.when)]
            if copy.source_offset.children:  # the offset itself reads memory, which the condition guards
                source = conditional(conditions[0], source, Code(self._names[copy.source]))
        size = copy.count * dtypes.size_of(dtype)
        if copy.asynchronous:
            function += f"_async<{size}>"
        else:
            function += f"_as<{VECTORS.get((dtype, size), BIT_VECTORS[size])}>"
        self._write(f"{call(function, target, source, *conditions)};")

    def _for(self, loop: thread.For) -> None:
        pairs = (
            FieldPair.of(loop.body[0], loop.var)
            if loop.unroll and len(loop.body) == 1 and not (loop.start or loop.stop)
            else None
        )
        if pairs and "field_pair" in self._dialect.helpers and self._vectorised.issuperset(pairs.arrays):
            self._by_pairs(loop, pairs)
            return
        var = loop.var
        start = index(var.lo) if loop.start is None else loop.start
        stop = index(var.lo + var.extent) if loop.stop is None else loop.stop
        for bound, end in (loop.start, "start"), (loop.stop, "stop"):
            for declaration in self._indices.declare_computed(bound, f"{var.name}_{end}"):
                self._write(declaration)
        start_code, stop_code = self._expressions.code(start), self._expressions.code(stop)
        fixed = all(isinstance(bound, Index) and self._indices.is_constant(bound) for bound in (start, stop))
        if loop.unroll is not None:
            self._write(_UNROLL[loop.unroll])
        with self._names.scope():
            counter = self._indices.declare(
                var, var.name, constant=fixed and bool(loop.unroll), past=loop.step
            )
            name = self._names[var]
            advance = f"++{name}" if loop.step == 1 else f"{name} += {loop.step}"
            self._write(f"for ({counter} = {start_code}; {infix(Code(name), '<', stop_code)}; {advance}) {{")
            self._nested(loop.body)
        self._write("}")

    def _by_pairs(self, loop: thread.For, pairs: FieldPair) -> None:
        store, var = pairs.store, pairs.pair
        with self._names.scope():
            if var.extent > 1:
                self._write(_UNROLL[True])
                counter, name = self._indices.declare(var, var.name, constant=True), self._names[var]
                self._write(f"for ({counter} = 0; {name} < {var.extent}; ++{name}) {{")
            target, value = (
                self._expressions.word(store.buffer, pairs.target),
                self._expressions.pair(pairs, store.buffer.dtype),
            )
            self._origin = store.origin
            self._write(f"{target} = {value};", deeper=var.extent > 1)
        self._origin = loop.origin
        if var.extent > 1:
            self._write("}")

    def _if(self, branch: thread.If, opening: str) -> None:
        self._write(f"{opening} ({self._expressions.code(branch.condition)}) {{")
        self._nested(branch.body)
        match branch.otherwise:
            case (thread.If() as following,):
                self._origin = following.origin
                self._if(following, "} else if")
                return
            case (_, *_):
                self._write("} else {")
                self._nested(branch.otherwise)
        self._write("}")

    def _roles(self, roles: tuple[thread.Role, ...]) -> None:
        warp, end = self._names[self._indices.warps[self._launch.thread_index[0]]], 0
        equal_share = sum(role.threads * (role.registers or 0) for role in roles) / self._launch.threads
        for number, role in enumerate(roles):
            end += role.threads // WARP
            test = "" if role is roles[-1] else f"if ({warp} < {end}) "
            remark = f"{role.name.capitalize()}: {role.threads} threads"
            self._write_with_remark(f"{'} else ' * bool(number)}{test}{{", remark)
            if role.registers:
                change = "grow" if role.registers > equal_share else "shrink"
                self._write(f"{change}_registers<{role.registers}>();", deeper=1)
            self._role_barrier = number + 1  # 0 is the whole block's
            self._nested(role.body)
        self._write("}")

    def _write(self, code: str, deeper: int = 0) -> None:
        self._lines += [Line(text, self._origin) for text in wrap(code, self._depth + deeper)]

    def _write_with_remark(self, code: str, remark: str) -> None:
        """The remark goes beside the code if it fits, else above."""
        if remark:
            both = f"{code}  {comment(remark)}"
            if len(INDENT * self._depth + both) <= WIDTH:
                code = both
            else:
                self._write(comment(remark))
        self._write(code)


def _states_blocks(launch: Launch) -> bool:
    """Told of one block an SM, the compiler spends registers freely. That suits only a large register tile.

    A kernel that waits on memory needs its occupancy instead. Roles trade registers only under such a bound.
    """
    steps = list(thread.statements(launch.body))
    has_tile = any(isinstance(x, thread.Declare) and x.buffer.nbytes >= _LARGE_TILE_BYTES for x in steps)
    return launch.min_blocks > 1 or has_tile or any(isinstance(x, thread.Roles) for x in steps)


def _comments_first(block: Block) -> list[Statement]:
    """A phase's comment goes above the declarations that lead up to it."""
    ordered: list[Statement] = []
    for statement in block:
        place = len(ordered)
        if isinstance(statement, thread.Comment):
            while place and isinstance(ordered[place - 1], thread.Declare):
                place -= 1
        ordered.insert(place, statement)
    return ordered


def _describe_extents(extents: tuple[int, ...]) -> str:
    while len(extents) > 1 and extents[-1] == 1:
        extents = extents[:-1]
    return describe_shape(extents)
