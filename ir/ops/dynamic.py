"""Ops on bounded dynamic dimensions."""

from ..module import Instruction
from ..shapes import Shape
from ..types import S32
from .rule import declared_array, require_equal, rule, shapes_of, single_axis


@rule("get-dimension-size", 1, "dimensions")
def _get_dimension_size(op: Instruction) -> Shape:
    single_axis(op, op.operands[0].shape.rank)
    return Shape(S32)


@rule("set-dimension-size", 2, "dimensions")
def _set_dimension_size(op: Instruction) -> Shape:
    shape, size = shapes_of(op)
    require_equal("the size", size, Shape(S32))
    return Shape(shape.type, shape.dims, dynamic=shape.dynamic | {single_axis(op, shape.rank)})


@rule("dynamic-reshape", (1, None))
def _dynamic_reshape(op: Instruction) -> Shape:
    shape, *sizes = shapes_of(op)
    require_equal("the sizes", sizes, [Shape(S32)] * declared_array(op).rank)
    require_equal("the bound on the number of elements", op.shape.size, shape.size)
    return op.shape.with_type(shape.type)
