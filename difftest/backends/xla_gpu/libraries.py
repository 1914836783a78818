"""Stands in for cuBLAS, cuDNN and the like: `ref` evaluates the instruction on the call's buffers.

So XLA's rewrite into the call is checked, with its layouts and buffers, and the library is not.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .... import ref
from ....gpu.runtime.thunks import Buffer, HostCall
from ....ir import Builder, Instruction, Module, Shape, UnsupportedError
from ....ir.values import flatten
from .memory import GARBAGE, Proto, byte_size, from_bytes, to_bytes

Places = tuple[list[Proto], list[Proto]]
"""The buffers of the instruction's operands, and those of its results without the workspace."""


def _present(thunk: Proto, names: str) -> list[Proto]:
    return [thunk[name] for name in names.split() if name in thunk]


def _matmul(thunk: Proto, op: Instruction) -> Places:
    rest = _present(thunk, "group_sizes a_scale b_scale bias d_scale")
    addend = [thunk["c"]] * (len(op.operands) > 2 + len(rest))
    return _present(thunk, "a b") + addend + rest, _present(thunk, "d aux d_amax")


def _norm(thunk: Proto, _: Instruction) -> Places:
    if "dy" in thunk:
        operands = _present(thunk, "x scale dy expectation norm_factor")
        return operands, _present(thunk, "y_or_dx dscale dbias")
    return _present(thunk, "x scale bias"), _present(thunk, "y_or_dx expectation norm_factor")


def operands_first(thunk: Proto, op: Instruction) -> Places:
    return thunk["args"][: len(op.operands)], thunk["args"][len(op.operands) :]


LIBRARY_THUNKS: dict[str, Callable[[Proto, Instruction], Places]] = {
    "cublas_lt_matmul": _matmul,
    "gemm": lambda t, op: (
        _present(t, "lhs_buffer rhs_buffer output_buffer")[: len(op.operands)],
        [t["output_buffer"]],
    ),
    "convolution": lambda t, _: (t["operand_buffers"], t["result_buffers"]),
    "triangular_solve": lambda t, _: (_present(t, "a_buffer b_buffer"), [t["b_buffer"]]),
    "fft": lambda t, _: ([t["input_buffer"]], [t["output_buffer"]]),
    "custom_call": lambda t, _: (t.get("operands", []), t.get("results", [])),
    "norm": _norm,
    "cudnn": operands_first,
    "select_k": operands_first,
}


def library_name(op: Instruction) -> str:
    return op.attr("custom_call_target") or {"fft": "cuFFT", "fusion": "a cuDNN fusion"}.get(
        op.opcode, op.opcode
    )


def alone(op: Instruction) -> Module:
    b = Builder(op.name)
    return b.module(b.copy(op, [b.parameter(x.shape) for x in op.operands]))


def _without_workspace(op: Instruction, results: int) -> Instruction:
    """Drop a call's workspace, which may be tens of megabytes."""
    if not op.shape.is_tuple:
        return op
    spare = [shape.with_dims([0]) for shape in op.shape.elements[results:]]
    return replace(op, shape=Shape.tuple_of([*op.shape.elements[:results], *spare]))


def library_call(op: Instruction, reads: list[Buffer], writes: list[Buffer]) -> HostCall:
    operands = Shape.tuple_of(x.shape for x in op.operands)
    inputs, outputs = operands.leaves(), op.shape.leaves()[: len(writes)]
    sizes = [buffer.size for buffer in (*reads, *writes)]
    if [byte_size(shape) if shape.is_array else 0 for shape in (*inputs, *outputs)] != sizes:
        raise UnsupportedError(f"the buffers of {library_name(op)} do not fit %{op.name}")
    module = alone(_without_workspace(op, len(writes)))

    def evaluate(*data: Any) -> Sequence[Any]:
        # The padding of a dynamic array holds nothing, and is passed along with the rest.
        arrays = map(from_bytes, (x.filled(GARBAGE) for x in data), inputs)
        return [*map(to_bytes, flatten(ref.run(module, *operands.nest(arrays))), outputs)]

    return HostCall(op, reads, writes, evaluate, is_partial=True)
