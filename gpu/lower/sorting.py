"""Every sort becomes stable, and top-k becomes a sort."""

from collections.abc import Sequence

from ...ir import Builder, Computation, Instruction, Shape
from ...ir.types import S32, ElementType
from ..options import Options
from .expanders import expanded, expands, index_type


def comparator_builder(types: Sequence[ElementType]) -> tuple[Builder, list[Instruction]]:
    b = Builder("compare")
    return b, [b.parameter(Shape(element)) for element in types for _ in range(2)]


def ascending_by_first(types: Sequence[ElementType], direction: str = "LT") -> Computation:
    b, (left, right, *_) = comparator_builder(types)
    order = {"type": "TOTALORDER"} if types[0].is_float else {}
    return b.build(b.op("compare", left, right, direction=direction, **order))


@expands("sort")
def _break_ties(b: Builder, op: Instruction, _: Options) -> Instruction:
    """Positions decide wherever the comparator says the same both ways round."""
    dims, (axis,) = op.operands[0].shape.dims, op.attr("dimensions")
    operands = [*op.operands, b.iota(index_type(dims[axis]), dims, axis)]
    inner, (*values, left, right) = comparator_builder([x.shape.type for x in operands])
    forwards = inner.inline(op.attr("to_apply"), values)
    backwards = inner.inline(op.attr("to_apply"), [values[n ^ 1] for n in range(len(values))])
    inner.op(
        "select",
        inner.compare(forwards, "EQ", backwards),
        inner.compare(left, "LT", right),
        forwards,
    )
    result = b.op("sort", *operands, dimensions=[axis], to_apply=inner.build())
    return b.one_or_tuple(b.leaves(result)[:-1])


@expands("topk")
def _topk(b: Builder, op: Instruction, options: Options) -> Instruction:
    (x,), last = op.operands, op.operands[0].shape.rank - 1
    comparator = ascending_by_first([x.shape.type, S32], "GT" if op.attr("largest") else "LT")
    ordered = b.op(
        "sort", x, b.iota(S32, x.shape.dims, last), dimensions=[last], to_apply=comparator
    )
    return b.op(
        "tuple",
        *(b.slice(y, last, 0, op.attr("k")) for y in b.leaves(expanded(b, ordered, options))),
    )
