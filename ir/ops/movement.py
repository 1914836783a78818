"""Ops that move elements to places known when the module is written."""

from ..module import Instruction
from ..shapes import Shape
from .rule import (
    RuleError,
    declared,
    declared_array,
    require,
    require_axes,
    require_equal,
    rule,
    shapes_of,
    single_axis,
)


@rule("iota", 0, "iota_dimension")
def _iota(op: Instruction) -> Shape:
    require_axes("iota_dimension", [op.attr("iota_dimension")], declared_array(op).rank)
    return op.shape


@rule("broadcast", 1, optional="dimensions")
def _broadcast(op: Instruction) -> Shape:
    shape, result, axes = op.operands[0].shape, declared_array(op), op.attr("dimensions")
    require_axes("dimensions", axes, result.rank)
    require_equal("the operand's dimensions", shape.dims, tuple(result.dims[a] for a in axes))
    return result.with_type(shape.type)


@rule("reshape", 1, optional="inferred_dimension")
def _reshape(op: Instruction) -> Shape:
    shape = op.operands[0].shape
    require_equal("the number of elements", declared_array(op).size, shape.size)
    return op.shape.with_type(shape.type)


@rule("bitcast", 1)
def _bitcast(op: Instruction) -> Shape:
    shape, result = op.operands[0].shape, declared_array(op)
    if shape.size * shape.type.bits != result.size * result.type.bits:
        require_equal("the size in bytes", result.nbytes, shape.nbytes)
    return result


@rule("copy", 1, arrays_only=False)
def _copy(op: Instruction) -> Shape:
    return op.operands[0].shape


@rule("transpose", 1, "dimensions")
def _transpose(op: Instruction) -> Shape:
    shape, order = op.operands[0].shape, op.attr("dimensions")
    require_axes("dimensions", order, shape.rank)
    require_equal("the number of dimensions", len(order), shape.rank)
    return shape.with_dims(shape.dims[axis] for axis in order)


@rule("reverse", 1, "dimensions")
def _reverse(op: Instruction) -> Shape:
    shape = op.operands[0].shape
    require_axes("dimensions", op.attr("dimensions"), shape.rank)
    return shape.with_type(shape.type)


@rule("shuffle", 1, "dimensions mode shifts")
def _shuffle(op: Instruction) -> Shape:
    require_equal("mode", op.attr("mode"), "rotate")
    require_equal("the number of shifts", len(op.attr("shifts")), len(op.attr("dimensions")))
    return _reverse(op)


@rule("slice", 1, "slice")
def _slice(op: Instruction) -> Shape:
    shape, ranges = op.operands[0].shape, op.attr("slice")
    require_equal("the number of ranges", len(ranges), shape.rank)
    for size, (start, limit, stride) in zip(shape.dims, ranges, strict=True):
        if not (0 <= start <= limit <= size and stride > 0):
            raise RuleError(f"[{start}:{limit}:{stride}] is not a range within {size} elements")
    return shape.with_dims(len(range(*r)) for r in ranges)


@rule("pad", 2, optional="padding")
def _pad(op: Instruction) -> Shape:
    shape, value = shapes_of(op)
    require_equal("the padding value", value, Shape(shape.type))
    require_equal("the padding's rank", len(op.attr("padding")), shape.rank)
    dims = []
    for size, (low, high, interior) in zip(shape.dims, op.attr("padding"), strict=True):
        require(interior >= 0, "interior padding must not be negative")
        dims.append(low + size + max(size - 1, 0) * interior + high)
        require(dims[-1] >= 0, "the padding removes more elements than there are")
    return shape.with_dims(dims)


@rule("concatenate", (1, None), "dimensions")
def _concatenate(op: Instruction) -> Shape:
    first, *rest = shapes_of(op)
    axis = single_axis(op, first.rank)
    before, after = first.dims[:axis], first.dims[axis + 1 :]
    for shape in rest:
        if (
            shape != first.with_dims((*before, *shape.dims[axis:][:1], *after))
            or not shape.dims[axis:]
        ):
            raise RuleError(f"cannot join {first} and {shape} along dimension {axis}")
    return first.with_dims((*before, sum(s.dims[axis] for s in (first, *rest)), *after))


@rule("constant", 0, "value")
def _constant(op: Instruction) -> Shape:
    return declared(op)
