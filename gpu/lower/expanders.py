"""The table of expanders, and shorthand for writing HLO arithmetic."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ...ir import Builder, Instruction
from ...ir.registry import registrar
from ...ir.types import F32, S32, S64, ElementType
from ..analysis.indexing import INT_MAX
from ..options import Options

Expander = Callable[[Builder, Instruction, Options], Instruction | None]
"""Builds what replaces the instruction, or returns None if it has a kernel as it is."""

EXPANDERS: dict[str, Expander] = {}

expands = registrar(EXPANDERS)


def expanded(b: Builder, op: Instruction, options: Options) -> Instruction:
    """Expand further an instruction that an expander has just built."""
    return EXPANDERS[op.opcode](b, op, options) or op


def apply(b: Builder, opcode: str, *operands: Any, **attributes: Any) -> Instruction:
    """An elementwise op, in which Python numbers and scalars stand for arrays like the others."""
    given = [x for x in operands if isinstance(x, Instruction)]
    dims = max((x.shape.dims for x in given), key=len)
    values = [
        x if isinstance(x, Instruction) else b.constant(x, given[-1].shape.type) for x in operands
    ]
    return b.op(
        opcode, *(x if x.shape.dims == dims else b.broadcast(x, dims) for x in values), **attributes
    )


def compare(b: Builder, x: Instruction, direction: str, y: Any) -> Instruction:
    return apply(b, "compare", x, y, direction=direction)


def able_to_hold_zero(b: Builder, x: Instruction) -> Instruction:
    """A factor that is about to be masked. f8e8m0fnu has no zero."""
    return b.convert(x, F32) if x.shape.type.name == "f8e8m0fnu" else x


def index_type(limit: int) -> ElementType:
    return S32 if limit < INT_MAX else S64


def positions(b: Builder, element: ElementType, dims: Sequence[int]) -> Instruction:
    """Return each element's row-major position."""
    return b.reshape(b.iota(element, [math.prod(dims)], 0), dims)


def stack(b: Builder, arrays: Sequence[Instruction], axis: int) -> Instruction:
    dims = arrays[0].shape.dims
    parts = [b.reshape(x, (*dims[:axis], 1, *dims[axis:])) for x in arrays]
    return b.op("concatenate", *parts, dimensions=[axis])


def move_axis(b: Builder, x: Instruction, source: int, destination: int) -> Instruction:
    order = [axis for axis in range(x.shape.rank) if axis != source % x.shape.rank]
    order.insert(destination % x.shape.rank, source % x.shape.rank)
    return b.transpose(x, order)


def pad_axis(b: Builder, x: Instruction, axis: int, size: int, value: Any = 0) -> Instruction:
    """Extend one dimension at its end."""
    extra = size - x.shape.dims[axis]
    padding = [(0, extra * (d == axis), 0) for d in range(x.shape.rank)]
    return b.op("pad", x, b.constant(value, x.shape.type), padding=padding) if extra else x


def window_at(b: Builder, x: Instruction, axis: int, start: Instruction, size: int) -> Instruction:
    """A dynamic slice of one dimension."""
    zero = b.constant(0, start.shape.type)
    starts = [start if d == axis else zero for d in range(x.shape.rank)]
    sizes = [size if d == axis else n for d, n in enumerate(x.shape.dims)]
    return b.op("dynamic-slice", x, *starts, dynamic_slice_sizes=sizes)


def write_at(
    b: Builder, x: Instruction, update: Instruction, axis: int, start: Instruction
) -> Instruction:
    zero = b.constant(0, start.shape.type)
    return b.op(
        "dynamic-update-slice",
        x,
        update,
        *(start if d == axis else zero for d in range(x.shape.rank)),
    )


def take(b: Builder, x: Instruction, indices: Instruction) -> Instruction:
    """The rows of `x` at `indices`, clamped."""
    rank = indices.shape.rank
    return b.op(
        "gather",
        x,
        indices,
        offset_dims=range(rank, rank + x.shape.rank - 1),
        collapsed_slice_dims=[0],
        start_index_map=[0],
        index_vector_dim=rank,
        slice_sizes=[1, *x.shape.dims[1:]],
    )
