"""The invariants of roles and of the statements in `instructions`, for `thread_verify`."""

from collections.abc import Iterator

from nautilus.ir import dtypes
from nautilus.ir import instructions as ptx
from nautilus.ir.expr import Load
from nautilus.ir.index import Var
from nautilus.ir.layout import SWIZZLE_SPANS
from nautilus.ir.thread import Barrier, Block, Buffer, Launch, Let, Module, Roles, Scope, statements

_FACTORS = (("float16",), ("bfloat16",), ("float32",), tuple(dtypes.FLOAT8), ("int8", "uint8"))  # that mix
_MOST_COUNTED = 2**20 - 1  # arrivals or bytes, in one phase of an mbarrier


def _roles_part_the_block(launch: Launch, module: Module) -> Iterator[str]:
    for statement in statements(launch.body):
        if not isinstance(statement, Roles):
            continue
        sizes = [role.threads for role in statement.roles]
        if statement is not launch.body[-1]:
            yield "roles are not the launch's last statement"
        if sum(sizes) != launch.threads or any(size < 1 or size % module.warp_size for size in sizes):
            yield f"roles of {sizes} threads do not part {launch.threads} threads into whole warps"
        if trades := [role.registers for role in statement.roles if role.registers is not None]:
            if any(size % ptx.WARPGROUP for size in sizes):
                yield f"roles of {sizes} threads trade registers, which only whole warpgroups can"
            if any(count % 8 or not 24 <= count <= 256 for count in trades):
                yield f"roles ask for {trades} registers, not multiples of 8 from 24 to 256"


def _barriers_count_their_threads(launch: Launch, module: Module) -> Iterator[str]:
    def breaches(block: Block, threads: int) -> Iterator[str]:
        for barrier in statements(block):
            if isinstance(barrier, Barrier) and (barrier.threads or launch.threads) != threads:
                yield f"{threads} threads reach a barrier for {barrier.threads or launch.threads}"

    for statement in launch.body:
        if isinstance(statement, Roles):
            for role in statement.roles:
                yield from breaches(role.body, role.threads)
        else:
            yield from breaches((statement,), launch.threads)


def _warp_instructions_are_well_formed(launch: Launch, module: Module) -> Iterator[str]:
    for statement in statements(launch.body):
        match statement:
            case ptx.LoadMatrices() | ptx.StoreMatrices():
                yield from _operand(statement.row, "shared")
                yield from _operand(statement.registers, "local", statement.row.dtype)
                size = dtypes.size_of(statement.row.dtype)
                if statement.count not in (1, 2, 4) or size > 4 or (statement.transposed and size != 2):
                    turned = "transposed " * statement.transposed
                    yield f"no instruction moves {statement.count} {turned}matrices of {statement.row.dtype}"
            case ptx.Mma():
                yield from _product(statement, "local", "local")
            case _:
                continue
        if module.warp_size != 32 or launch.threads % 32:
            yield f"{type(statement).__name__} needs a block of whole warps of 32"


def _group_multiplies_are_well_formed(launch: Launch, module: Module) -> Iterator[str]:
    varying: set[Var] = {var for var in launch.thread_index if var.extent > 1}
    for statement in statements(launch.body):
        if isinstance(statement, Let) and isinstance(statement.name, Var) and statement.value.vars & varying:
            varying.add(statement.name)
        if not isinstance(statement, ptx.Wgmma):
            continue
        a, n = statement.a, statement.n
        yield from _product(statement, "shared" if statement.a_layout else "local", "shared")
        if n % (16 if a.dtype in dtypes.INTEGERS and n > 32 else 8) or not 8 <= n <= 256:
            yield f"no wgmma has {n} columns"
        if statement.accumulate.dtype != "bool":
            yield f"the condition {statement.accumulate} is {statement.accumulate.dtype}"
        for registers in (statement.accumulator,) if statement.a_layout else (statement.accumulator, a):
            if registers.vars & varying:
                yield f"{registers} names other registers in each thread"
        for layout in filter(None, (statement.a_layout, statement.b_layout)):
            if layout.swizzle not in SWIZZLE_SPANS or layout.leading_bytes % 16 or layout.stride_bytes % 16:
                yield f"no descriptor has {layout}"
            if layout.transposed and a.dtype not in dtypes.HALVES:
                yield f"a wgmma cannot transpose {a.dtype}"


def _signals_are_well_formed(launch: Launch, module: Module) -> Iterator[str]:
    for statement in statements(launch.body):
        if isinstance(signal := getattr(statement, "signal", None), Load):
            yield from _operand(signal, "shared", "int64")
        match statement:
            case ptx.MbarrierInit(_, count) | ptx.MbarrierExpect(_, count) if not 1 <= count <= _MOST_COUNTED:
                yield f"{statement.signal} cannot count to {count}"


def _boxes_suit_the_copy_engine(launch: Launch, module: Module) -> Iterator[str]:
    for tensor_map in launch.tensor_maps:
        buffer, box, size = tensor_map.buffer, tensor_map.box, dtypes.size_of(tensor_map.buffer.dtype)
        if not 1 <= len(box) == len(tensor_map.shape) <= 5 or not all(1 <= extent <= 256 for extent in box):
            yield f"{buffer.name}, of shape {tensor_map.shape}, cannot have boxes of {box}"
        elif box[-1] * size % 16 or (len(box) > 1 and tensor_map.shape[-1] * size % 16):
            yield f"the rows of {buffer.name} or of its boxes are no multiple of 16 bytes"
        elif tensor_map.swizzle and not (box[-1] * size == tensor_map.swizzle in SWIZZLE_SPANS):
            yield f"{buffer.name} has swizzle {tensor_map.swizzle}, but boxes {box[-1] * size} bytes wide"
    for statement in statements(launch.body):
        match statement:
            case ptx.TmaLoad(tile, tensor_map, corner) | ptx.TmaStore(tile, tensor_map, corner):
                yield from _operand(tile, "shared", tensor_map.buffer.dtype)
                if tensor_map not in launch.tensor_maps:
                    yield f"a tensor map of {tensor_map.buffer.name} is no parameter"
                if len(corner) != len(tensor_map.box):
                    yield f"a box of {tensor_map.box} has a corner of {len(corner)} coordinates"


CHECKS = (
    _roles_part_the_block,
    _barriers_count_their_threads,
    _warp_instructions_are_well_formed,
    _group_multiplies_are_well_formed,
    _signals_are_well_formed,
    _boxes_suit_the_copy_engine,
)


def _product(product: ptx.Mma | ptx.Wgmma, a_scope: Scope, b_scope: Scope) -> Iterator[str]:
    dtype = product.a.dtype
    yield from _operand(product.accumulator, "local", dtypes.arithmetic_type(dtype))
    yield from _operand(product.a, a_scope, *(each for kind in _FACTORS for each in kind))
    yield from _operand(product.b, b_scope, *next((kind for kind in _FACTORS if dtype in kind), ()))


def _operand(address: Load, scope: Scope, *types: str) -> Iterator[str]:
    if not (isinstance(address.source, Buffer) and address.source.scope == scope):
        yield f"{address} is not in {scope} memory"
    if types and address.dtype not in types:
        yield f"{address} is {address.dtype}, not {' or '.join(types)}"
