"""Writes a small function for each instruction whose PTX depends on a shape or a type."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from nautilus.codegen.dialect import TYPES
from nautilus.codegen.syntax import INDENT, WIDTH, wrap
from nautilus.ir import instructions as ops
from nautilus.ir.thread import Module, Statement, statements
from nautilus.target.matrix_units import MMA, WGMMA

_PTX_TYPES = {
    "float16": "f16", "bfloat16": "bf16", "float32": "tf32", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2",
    "int8": "s8", "uint8": "u8",
}  # fmt: skip
_SUMS = {"float32": ("f32", "+f", "FOUR_SUMS"), "int32": ("s32", "+r", "FOUR_INTEGER_SUMS")}
_PTX_WIDTH = WIDTH - 2 * len(INDENT) - len('" "')


class Wrapper(NamedTuple):
    name: str
    text: str


def wrappers_in(module: Module) -> dict[str, str]:
    steps = (statement for launch in module.launches for statement in statements(launch.body))
    return dict(filter(None, map(wrapper_for, steps)))


def wrapper_for(statement: Statement) -> Wrapper | None:
    match statement:
        case ops.LoadMatrices() | ops.StoreMatrices():
            return _matrices(statement)
        case ops.Mma():
            return _warp_multiply(statement)
        case ops.Wgmma():
            return _group_multiply(statement)
        case ops.TmaLoad():
            return _bulk_load(len(statement.corner))
        case ops.TmaStore():
            return _bulk_store(len(statement.corner))
    return None


class _Assembly:
    """Numbers the operands of an asm statement. Those that it writes must be given first."""

    def __init__(self) -> None:
        self._written: list[str] = []
        self._read: list[str] = []
        self._numbers = itertools.count()

    def operand(self, constraint: str, value: str) -> str:
        (self._written if constraint[0] in "=+" else self._read).append(f'"{constraint}"({value})')
        return f"%{next(self._numbers)}"

    def vector(self, constraint: str, values: Sequence[str]) -> str:
        return "{" + ", ".join(self.operand(constraint, value) for value in values) + "}"

    def array(self, constraint: str, array: str, count: int) -> str:
        return self.vector(constraint, [f"{array}[{place}]" for place in range(count)])

    def many_sums(self, macro: str, count: int) -> str:
        self._written += [f"{macro}({first})" for first in range(0, count, 4)]
        return "{" + ", ".join(f"%{next(self._numbers)}" for _ in range(count)) + "}"

    def wrapper(self, remark: str, name: str, parameters: str, ptx: str, touches_memory: bool) -> Wrapper:
        *pieces, last = textwrap.wrap(ptx, _PTX_WIDTH, break_long_words=False)
        lines = [f'"{piece} "' for piece in pieces] + [f'"{last}"']
        groups = self._written, self._read, *[['"memory"']] * touches_memory
        operands = " ".join(f": {', '.join(group)}".strip() for group in groups)
        lines += textwrap.wrap(operands, _PTX_WIDTH, subsequent_indent=INDENT)
        body = [f"{INDENT}asm volatile(", *(2 * INDENT + line for line in lines)]
        head = wrap(f"__device__ __forceinline__ void {name}({parameters}) {{", 0)
        return Wrapper(name, "\n".join([f"// {remark}", *head, *body]) + ");\n}")


def _matrices(move: ops.LoadMatrices | ops.StoreMatrices) -> Wrapper:
    asm, loads = _Assembly(), isinstance(move, ops.LoadMatrices)
    words = asm.array("=r" if loads else "r", "as_words(registers)", move.count)
    address = f"[{asm.operand('r', 'shared_address(row)')}]"
    opcode, operands = ("ldmatrix", f"{words}, {address}") if loads else ("stmatrix", f"{address}, {words}")
    squares = "1 square" if move.count == 1 else f"{move.count} squares"
    return asm.wrapper(
        f"The warp {'loads' if loads else 'stores'} {squares} of 8 rows of 16 bytes. A lane names one row.",
        f"{opcode}_x{move.count}{'_transposed' * move.transposed}",
        "void* registers, const void* row" if loads else "void* row, void* registers",
        f"{opcode}.sync.aligned.m8n8.x{move.count}{'.trans' * move.transposed}.shared.b16 {operands};",
        touches_memory=True,
    )


def _types(product: ops.Mma | ops.Wgmma) -> tuple[str, str]:
    """The operands' types, as a wrapper's name and as PTX have them."""
    kinds = [_PTX_TYPES[operand.dtype] for operand in (product.a, product.b)]
    return "_".join(dict.fromkeys(kinds)), ".".join(kinds)


def _warp_multiply(product: ops.Mma) -> Wrapper:
    asm, form = _Assembly(), MMA.form(product.a.dtype, product.b.dtype)
    (name, kinds), (total, constraint, _), depth = _types(product), _SUMS[form.accumulator], form.depth
    sums = asm.array(constraint, "sums", 4)
    a, b = asm.array("r", "as_words(a)", 4), asm.array("r", "as_words(b)", 2)
    return asm.wrapper(
        f"The warp adds a (16 x {depth}) times b ({depth} x 8) to its sums, on a tensor core.",
        f"mma_m16n8k{depth}_{name}",
        f"{TYPES[form.accumulator]}* sums, {TYPES[product.a.dtype]}* a, {TYPES[product.b.dtype]}* b",
        f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{kinds}.{total} {sums}, {a}, {b}, {sums};",
        touches_memory=False,
    )


def _group_multiply(product: ops.Wgmma) -> Wrapper:
    asm, form, a_layout = _Assembly(), WGMMA.form(product.a.dtype, product.b.dtype), product.a_layout
    (name, kinds), (total, _, macro), depth = _types(product), _SUMS[form.accumulator], form.depth
    sums = asm.many_sums(macro, product.n // 2)
    a = asm.operand("l", "a") if a_layout else asm.array("r", "as_words(a)", 4)
    b, keep = asm.operand("l", "b"), asm.operand("r", "int(keep)")
    layouts = [layout for layout in (a_layout, product.b_layout) if layout]
    flags = ", 1, 1" * (form.accumulator == "float32")  # neither operand is negated
    flags += "".join(f", {int(layout.transposed)}" for layout in layouts if form.reads_across)
    ways = "r" * (not a_layout) + "".join("t" if layout.transposed else "n" for layout in layouts)
    shape, a_type = f"m64n{product.n}k{depth}", "uint64" if a_layout else f"{TYPES[product.a.dtype]}*"
    return asm.wrapper(
        f"The warpgroup starts adding a (64 x {depth}) times b ({depth} x {product.n}) to its sums, "
        "or to zero unless `keep`.\n"
        "// The last letters say how a and b lie: n with rows along k, t transposed, r in registers.",
        f"wgmma_{shape}_{name}_{ways}",
        f"{TYPES[form.accumulator]}* sums, {a_type} a, uint64 b, bool keep = true",
        f"{{ .reg .pred keep; setp.ne.b32 keep, {keep}, 0; "
        f"wgmma.mma_async.sync.aligned.{shape}.{total}.{kinds} {sums}, {a}, {b}, keep{flags}; }}",
        touches_memory=False,
    )


def _box(asm: _Assembly, rank: int) -> tuple[str, str]:
    """The parameters for a box of a tensor, and its operand. PTX counts axes from the innermost."""
    axes = [f"at{axis}" for axis in range(rank)]
    parameters = ", ".join(["const TensorMap& tensor", *(f"int {axis}" for axis in axes)])
    return parameters, f"[{asm.operand('l', '&tensor')}, {asm.vector('r', axes[::-1])}]"


def _bulk_load(rank: int) -> Wrapper:
    asm = _Assembly()
    to = asm.operand("r", "shared_address(to)")
    parameters, box = _box(asm, rank)
    signal = asm.operand("r", "shared_address(signal)")
    return asm.wrapper(
        "The copy engine fetches the box at this corner, with zeros outside the tensor, then signals.",
        f"bulk_load_{rank}d",
        f"void* to, {parameters}, int64* signal",
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes "
        f"[{to}], {box}, [{signal}];",
        touches_memory=True,
    )


def _bulk_store(rank: int) -> Wrapper:
    asm = _Assembly()
    parameters, box = _box(asm, rank)
    source = asm.operand("r", "shared_address(from)")
    return asm.wrapper(
        "The copy engine writes the box at this corner, leaving out what is outside the tensor.",
        f"bulk_store_{rank}d",
        f"{parameters}, const void* from",
        f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group {box}, [{source}]; "
        "cp.async.bulk.commit_group;",
        touches_memory=True,
    )
