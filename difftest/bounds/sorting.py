"""Bounds for sorts. A row is known if its order is, whatever values its elements take."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Builder, Computation, Instruction, Shape
from ...ir.types import S32
from ...ref.numerics import Array
from ...ref.ops.dynamic import common_extent
from ...ref.ops.sorting import sorting_order
from .interval import Interval, Value, of, simplest, unless
from .observer import Observer, bounds

_ALL_PAIRS_UP_TO = 64


def _picked(x: Value, index: Any) -> Value:
    return simplest(x[index]) if isinstance(x, Interval) else x[index]


def _order_is_settled(run: Observer, comparator: Computation, rows: Sequence[Value]) -> Array:
    """Whether the comparator is certainly a strict weak order on each row, and has it sorted."""
    length = rows[0].shape[-1]

    def relation(distance: int) -> tuple[Array, Array]:
        pairs = [
            (_picked(x, (..., slice(-distance))), _picked(x, (..., slice(distance, None))))
            for x in rows
        ]
        (less,), (greater,) = (
            run.lanes(comparator, [v for pair in pairs for v in pair[::step]]) for step in (1, -1)
        )
        return less.low & ~greater.high, less.is_point & greater.is_point & (
            less.low | ~greater.low
        )

    settled = np.ones(rows[0].shape[:-1], bool)
    if length > 1:
        rank = np.cumsum(np.insert(relation(1)[0], 0, False, -1), -1)
        for distance in (
            range(1, length)
            if length <= _ALL_PAIRS_UP_TO
            else (1 << n for n in range((length - 1).bit_length()))
        ):
            before, certain = relation(distance)
            settled &= (certain & (before == (rank[..., :-distance] < rank[..., distance:]))).all(
                -1
            )
    return settled


def _sorted_rows(run: Observer, comparator: Computation, rows: Sequence[Value]) -> list[Value]:
    order = sorting_order(
        run.plain, comparator, [x.sample if isinstance(x, Interval) else x for x in rows]
    )
    index = (*np.indices(order.shape, sparse=True)[:-1], order)
    results = [_picked(x, index) for x in rows]
    settled = _order_is_settled(run, comparator, results)
    return results if settled.all() else [unless(~settled[..., None], of(x)) for x in results]


def _moved(x: Value, source: int, destination: int) -> Value:
    def move(plane: Array) -> Array:
        return np.moveaxis(plane, source, destination)

    return x.map(move) if isinstance(x, Interval) else move(x)


@bounds("sort")
def _sort(run: Observer, op: Instruction, *operands: Any) -> Any:
    (axis,) = op.attr("dimensions")
    rows = [_moved(x, axis, -1) for x in common_extent(op, operands)]
    return op.shape.nest(_moved(x, -1, axis) for x in _sorted_rows(run, op.attr("to_apply"), rows))


def top_k(run: Observer, x: Value, k: int, largest: bool) -> tuple[Value, ...]:
    b, element = Builder("compare"), of(x).type
    left, right, *_ = (b.parameter(Shape(t)) for t in (element, element, S32, S32))
    b.op(
        "compare",
        left,
        right,
        direction="GT" if largest else "LT",
        **{"type": "TOTALORDER"} if element.is_float else {},
    )
    positions = np.broadcast_to(np.arange(x.shape[-1], dtype=np.int32), x.shape)
    return tuple(
        _picked(row, (..., slice(k))) for row in _sorted_rows(run, b.build(), [x, positions])
    )


@bounds("topk")
def _topk(run: Observer, op: Instruction, x: Value) -> Any:
    return top_k(run, x, op.attr("k"), op.attr("largest"))
