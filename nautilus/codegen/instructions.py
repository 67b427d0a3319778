"""Prints the statements for tensor cores and the copy engine, as calls of their wrappers."""

from nautilus.codegen.expressions import ExpressionPrinter
from nautilus.codegen.syntax import Code, call, infix, number, prefix
from nautilus.codegen.wrappers import wrapper_for
from nautilus.ir import dtypes
from nautilus.ir import instructions as ops
from nautilus.ir.expr import TRUE, Load
from nautilus.ir.index import Index
from nautilus.ir.thread import Buffer, Instruction, TensorMap

_DESCRIPTOR_UNIT = 16  # bytes


class InstructionPrinter:
    def __init__(self, expressions: ExpressionPrinter) -> None:
        self._expressions = expressions

    def calls(self, step: Instruction) -> list[Code]:
        if wrapper := wrapper_for(step):
            return [call(wrapper.name, *self._operands(step))]
        match step:
            case ops.GroupFence(registers):
                return [*self._pins(registers), call("wgmma_fence")]
            case ops.GroupCommit():
                return [call("wgmma_commit")]
            case ops.GroupWait(pending, registers):
                return [call(f"wgmma_wait<{pending}>"), *self._pins(registers)]
            case ops.ProxyFence():
                return [call("proxy_fence")]
            case ops.SignalInit(signal, arrivals):
                return [call("signal_init", self._address(signal), number(str(arrivals)))]
            case ops.SignalExpect(signal, nbytes):
                return [call("signal_expect", self._address(signal), number(str(nbytes)))]
            case ops.SignalArrive(signal):
                return [call("signal_arrive", self._address(signal))]
            case ops.SignalWait(signal, parity):
                return [call("signal_wait", self._address(signal), self._expressions.code(parity))]
            case ops.BulkWait():
                return [call("bulk_wait")]
        raise AssertionError(f"the printer does not know {type(step).__name__}")

    def _operands(self, step: Instruction) -> list[Code]:
        match step:
            case ops.LoadMatrices(registers, row):
                return [self._address(registers), self._address(row)]
            case ops.StoreMatrices(registers, row):
                return [self._address(row), self._address(registers)]
            case ops.WarpMultiply(accumulator, a, b):
                return list(map(self._address, (accumulator, a, b)))
            case ops.GroupMultiply():
                keep = [] if step.accumulate is TRUE else [self._expressions.code(step.accumulate)]
                a_code = self._descriptor(step.a, step.a_layout) if step.a_layout else self._address(step.a)
                return [
                    self._address(step.accumulator),
                    a_code,
                    self._descriptor(step.b, step.b_layout),
                    *keep,
                ]
            case ops.BulkLoad(target, tensor_map, corner, signal):
                return [self._address(target), *self._box(tensor_map, corner), self._address(signal)]
            case ops.BulkStore(source, tensor_map, corner):
                return [*self._box(tensor_map, corner), self._address(source)]
        raise AssertionError(f"{type(step).__name__} has no wrapper")

    def _address(self, element: Load) -> Code:
        return prefix("&", self._expressions.code(element))

    def _box(self, tensor_map: TensorMap, corner: tuple[Index, ...]) -> list[Code]:
        return [Code(self._expressions.names[tensor_map]), *map(self._expressions.code, corner)]

    def _pins(self, registers: tuple[Buffer, ...]) -> list[Code]:
        return [call("pin", Code(self._expressions.names[buffer])) for buffer in registers]

    def _descriptor(self, start: Load, layout: ops.MatrixLayout) -> Code:
        """One descriptor serves all unrolled steps, each of which adds a constant to it."""
        (offset,), indices = start.indices, self._expressions.indices
        unit = _DESCRIPTOR_UNIT // dtypes.size_of(start.dtype)
        base = offset.part(lambda atom: not atom.vars <= indices.constants)
        if (offset - base).alignment % unit:
            base = offset
        function = f"matrix_descriptor<{layout.swizzle}, {layout.leading_bytes}, {layout.stride_bytes}>"
        descriptor = call(function, self._address(Load(start.source, (base,))))
        return (
            descriptor if base is offset else infix(descriptor, "+", indices.value((offset - base) // unit))
        )
