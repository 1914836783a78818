"""Steps for sort and top-k."""

from ...ir import Builder, Shape
from .draft import Draft, generates
from .indexing import index_type
from .swarm import REAL

_MOST = 1 << 16


@generates("sort")
def _sort(d: Draft, opcode: str) -> None:
    x = d.operand(REAL, rank=1, most=min(d.room(), _MOST))
    axis = d.pick([x.shape.rank - 1, d.below(x.shape.rank)])
    arrays = [x]
    for _ in range(d.pick([0, 0, 1, 1, 2])):
        if d.chance(0.4):
            along = axis if d.chance(0.8) else d.below(x.shape.rank)
            arrays.append(d.b.iota(index_type(d), x.shape.dims, along))
        else:
            arrays.append(d.like(x.shape.with_type(d.element())))
    b = Builder("comparator")
    pairs = [[b.parameter(Shape(array.shape.type)) for _ in range(2)] for array in arrays]
    keys = [pair for pair in pairs if not pair[0].shape.type.is_complex]
    keys = (d.shuffled(keys) if d.chance(0.2) else keys)[: d.pick([1, 1, 2])]
    result, ties_are_alike = None, len(keys) == len(pairs)
    for pair in reversed(keys):
        element = pair[0].shape.type
        if element.kind in ("signed", "float") and d.chance(0.2):
            key, ties_are_alike = d.pick(["abs", "negate"]), False
            pair = [b.op(key, side) for side in pair]
        order = {"type": "TOTALORDER"} if element.is_float and d.usually(0.65) else {}
        ties_are_alike &= bool(order) or not element.is_float
        sides = pair[::-1] if d.chance(0.2) else pair
        less = b.op("compare", *sides, direction=d.pick(["LT", "GT"]), **order)
        result = (
            b.op("or", less, b.op("and", b.op("compare", *pair, direction="EQ", **order), result))
            if result
            else less
        )
    # An unstable sort has one right result only if nothing tells tied elements apart.
    is_stable = not ties_are_alike or d.chance(0.5)
    d.keep_some(
        d.b.op(opcode, *arrays, dimensions=[axis], to_apply=b.build(result), is_stable=is_stable)
    )


@generates("topk")
def _topk(d: Draft, opcode: str) -> None:
    x = d.operand(REAL, rank=1, most=min(d.room(), _MOST))
    k = min(d.size(130), x.shape.dims[-1])
    d.keep_some(d.b.op(opcode, x, k=k, largest=d.usually(0.7)))
