"""Steps for sort and top-k."""

from ...ir import Builder, Shape
from .draft import REAL, Draft, generates


@generates("sort")
def _sort(d: Draft, opcode: str) -> None:
    x = d.operand(REAL, rank=1, most=4096)
    arrays = [
        x,
        *(d.like(x.shape.with_type(d.element())) for _ in range(d.random.choice([0, 0, 1, 1, 2]))),
    ]
    b = Builder("comparator")
    pairs = [[b.parameter(Shape(array.shape.type)) for _ in range(2)] for array in arrays]
    keys = [pair for pair in pairs[: d.random.randint(1, 2)] if not pair[0].shape.type.is_complex]
    result = None
    for pair in reversed(keys):
        element = pair[0].shape.type
        if element.kind in ("signed", "float") and d.chance(0.2):
            pair = [b.op("abs", side) for side in pair]
        order = {"type": "TOTALORDER"} if element.is_float and d.chance(0.8) else {}
        less = b.op("compare", *pair, direction=d.random.choice(["LT", "GT"]), **order)
        result = (
            b.op("or", less, b.op("and", b.op("compare", *pair, direction="EQ", **order), result))
            if result
            else less
        )
    d.keep(
        d.b.op(
            opcode,
            *arrays,
            dimensions=[d.random.randrange(x.shape.rank)],
            to_apply=b.build(result),
            is_stable=True,
        )
    )


@generates("topk")
def _topk(d: Draft, opcode: str) -> None:
    x = d.operand(REAL, rank=1, most=4096)
    k = min(d.size(), x.shape.dims[-1])
    d.keep(d.b.op(opcode, x, k=k, largest=d.chance(0.7)))
