"""Bounds for sorts. A row is known if its order is, whatever values its elements take."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Builder, Computation, Instruction, Shape
from ...ir.types import S32
from ...ref.numerics import Array
from ...ref.ops.dynamic import common_extent
from ...ref.ops.sorting import sorting_order
from .interpreter import IntervalInterpreter, bounds
from .interval import Interval, Value, join, of, simplest, unless

_ALL_PAIRS_UP_TO = 64


def _picked(x: Value, index: Any) -> Value:
    return simplest(x[index]) if isinstance(x, Interval) else x[index]


def _ranks(
    run: IntervalInterpreter, comparator: Computation, rows: Sequence[Value]
) -> tuple[Array, Array]:
    """Rank the elements, with equal ranks for ties.

    Also say, for each row, whether the comparator is certainly a strict weak order on it, and
    whether the row is sorted by it.
    """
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

    settled, rank = np.ones(rows[0].shape[:-1], bool), np.zeros(rows[0].shape, int)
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
    return rank, settled


def _with_ties_shuffled(value: Value, rank: Array) -> Value:
    """Let each element be any of those that it ties with."""
    x, first = of(value), np.diff(rank, prepend=-1).ravel() != 0
    if first.all():
        return value
    starts, group = np.flatnonzero(first), (np.cumsum(first) - 1).reshape(rank.shape)

    def over_ties(combine: np.ufunc, plane: Array) -> Array:
        return combine.reduceat(plane.ravel(), starts)[group]

    if x.type.is_complex:
        real, imag = (of(_with_ties_shuffled(part, rank)) for part in x.parts)
        return join(real, imag, x.type)
    low, high = over_ties(np.fmin, x.low), over_ties(np.fmax, x.high)
    if x.type.is_float:
        low = np.where((low == 0) & over_ties(np.logical_or, np.signbit(x.low)), -0.0, low)
        high = np.where((high == 0) & over_ties(np.logical_or, ~np.signbit(x.high)), 0.0, high)
    return simplest(Interval(x.type, low, high, over_ties(np.logical_or, x.nan)))


def _sorted_rows(
    run: IntervalInterpreter, comparator: Computation, rows: Sequence[Value], stable: bool = True
) -> list[Value]:
    order = sorting_order(
        run.plain, comparator, [x.sample if isinstance(x, Interval) else x for x in rows]
    )
    index = (*np.indices(order.shape, sparse=True)[:-1], order)
    results = [_picked(x, index) for x in rows]
    rank, settled = _ranks(run, comparator, results)
    results = results if stable else [_with_ties_shuffled(x, rank) for x in results]
    return results if settled.all() else [unless(~settled[..., None], of(x)) for x in results]


def _moved(x: Value, source: int, destination: int) -> Value:
    def move(plane: Array) -> Array:
        return np.moveaxis(plane, source, destination)

    return x.map(move) if isinstance(x, Interval) else move(x)


@bounds("sort")
def _sort(run: IntervalInterpreter, op: Instruction, *operands: Any) -> Any:
    (axis,) = op.attr("dimensions")
    rows = [_moved(x, axis, -1) for x in common_extent(op, operands)]
    stable = op.attr("is_stable") or run.profile.sorts_stably
    results = _sorted_rows(run, op.attr("to_apply"), rows, stable)
    return op.shape.nest(_moved(x, -1, axis) for x in results)


def top_k(run: IntervalInterpreter, x: Value, k: int, largest: bool) -> tuple[Value, ...]:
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
def _topk(run: IntervalInterpreter, op: Instruction, x: Value) -> Any:
    return top_k(run, x, op.attr("k"), op.attr("largest"))
