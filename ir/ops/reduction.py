"""Ops that combine or order the elements along some dimensions."""

from ..module import Instruction
from ..shapes import Shape
from ..types import PRED, S32
from .rule import (
    require,
    require_axes,
    require_equal,
    require_kind,
    require_reducer,
    require_signature,
    rule,
    same_dims,
    shapes_of,
    single_axis,
    windowed_dims,
)


def _reduced_arrays(op: Instruction) -> list[Shape]:
    shapes = shapes_of(op)
    require(len(shapes) % 2 == 0, "takes N arrays and N init values")
    arrays, inits = shapes[: len(shapes) // 2], shapes[len(shapes) // 2 :]
    same_dims(arrays)
    require_equal("the init values", inits, [Shape(array.type) for array in arrays])
    require_reducer(op.attr("to_apply"), [array.type for array in arrays])
    return arrays


@rule("reduce", (2, None), "dimensions to_apply")
def _reduce(op: Instruction) -> Shape:
    arrays, axes = _reduced_arrays(op), op.attr("dimensions")
    require_axes("dimensions", axes, arrays[0].rank)
    dims = [size for axis, size in enumerate(arrays[0].dims) if axis not in axes]
    return Shape.one_or_tuple(array.with_dims(dims) for array in arrays)


@rule("reduce-window", (2, None), "to_apply", "window")
def _reduce_window(op: Instruction) -> Shape:
    arrays = _reduced_arrays(op)
    dims = windowed_dims(arrays[0].dims, op.attr("window"))
    return Shape.one_or_tuple(array.with_dims(dims) for array in arrays)


@rule("select-and-scatter", 3, "select scatter", "window")
def _select_and_scatter(op: Instruction) -> Shape:
    operand, source, init = shapes_of(op)
    require_equal("the init value", init, Shape(operand.type))
    require_equal(
        "the source", source, operand.with_dims(windowed_dims(operand.dims, op.attr("window")))
    )
    require_signature("select", op.attr("select"), [init, init], Shape(PRED))
    require_reducer(op.attr("scatter"), [operand.type])
    return operand.with_type(operand.type)


@rule("sort", (1, None), "dimensions to_apply", "is_stable")
def _sort(op: Instruction) -> Shape:
    arrays = shapes_of(op)
    single_axis(op, len(same_dims(arrays)))
    pairs = [Shape(array.type) for array in arrays for _ in range(2)]
    require_signature("comparator", op.attr("to_apply"), pairs, Shape(PRED))
    return Shape.one_or_tuple(array.with_type(array.type) for array in arrays)


@rule("topk", 1, "k", "largest is_stable")
def _topk(op: Instruction) -> Shape:
    shape, k = op.operands[0].shape, op.attr("k")
    require_kind("the operand", shape.type, "pred signed unsigned float")
    require(
        shape.dims and 0 <= k <= shape.dims[-1], f"k={k} must fit the last dimension of {shape}"
    )
    values = shape.with_dims((*shape.dims[:-1], k))
    return Shape.tuple_of([values, values.with_type(S32)])


def _feature_vector(op: Instruction, vectors: list[Shape]) -> Shape:
    shape = op.operands[0].shape
    require_kind("the operand", shape.type, "float")
    require_axes("feature_index", [op.attr("feature_index")], shape.rank)
    expected = shape.with_dims([shape.dims[op.attr("feature_index")]])
    require_equal("the per-feature operands", vectors, [expected] * len(vectors))
    return expected


@rule("batch-norm-inference", 5, "epsilon feature_index")
def _batch_norm_inference(op: Instruction) -> Shape:
    shape, *vectors = shapes_of(op)
    _feature_vector(op, vectors)
    return shape


@rule("batch-norm-training", 3, "epsilon feature_index")
def _batch_norm_training(op: Instruction) -> Shape:
    shape, *vectors = shapes_of(op)
    vector = _feature_vector(op, vectors)
    return Shape.tuple_of([shape, vector, vector])


@rule("batch-norm-grad", 5, "epsilon feature_index")
def _batch_norm_grad(op: Instruction) -> Shape:
    shape, *vectors, gradient = shapes_of(op)
    vector = _feature_vector(op, vectors)
    require_equal("the output's gradient", gradient, shape)
    return Shape.tuple_of([shape, vector, vector])
