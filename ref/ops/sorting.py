"""Sort and top-k. Every sort is stable."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import Computation, Instruction
from ..interpreter import Interpreter, evaluates
from ..numerics import Array, native, total_order_key
from ..scalar import is_lanewise, lane_values, vectorize
from .dynamic import common_extent
from .elementwise import is_total_order


def _key_comparisons(comparator: Computation) -> list[Instruction] | None:
    """Return the steps of a comparator of the form `f(a) < f(b) or (f(a) == f(b) and …)`."""
    # Number each value by what it computes, both as written and with a and b swapped.
    numbers: dict[Any, int] = {}
    plain: dict[Instruction, int] = {}
    swapped: dict[Instruction, int] = {}
    sides: dict[Instruction, set[int]] = {}
    for op in comparator.instructions:
        for swap, table in enumerate((plain, swapped)):
            detail: Any = {k: v for k, v in op.attributes.items() if k != "metadata"}
            if op.opcode == "parameter":
                detail = op.attr("number") ^ swap
            elif op.opcode == "constant" and op.shape.is_array:
                detail = op.attr("value").tobytes()
            elif op.called:
                detail = id(op.called[0])
            meaning = op.opcode, op.shape, repr(detail), tuple(table[o] for o in op.operands)
            table[op] = numbers.setdefault(meaning, len(numbers))
        own = {op.attr("number") % 2} if op.opcode == "parameter" else set()
        sides[op] = own.union(*(sides[o] for o in op.operands))

    def compares_keys(op: Instruction, *directions: str) -> bool:
        if op.opcode != "compare" or op.attr("direction") not in directions:
            return False
        a, b = op.operands
        return sides[a] == {0} and swapped[a] == plain[b] and not a.shape.type.is_complex

    steps, op = [], comparator.root
    while not compares_keys(op, "LT", "GT"):
        if op.opcode != "or" or op.operands[1].opcode != "and":
            return None
        less, (equal, op) = op.operands[0], op.operands[1].operands
        if not (compares_keys(less, "LT", "GT") and compares_keys(equal, "EQ")):
            return None
        if (plain[less.operands[0]], is_total_order(less)) != (
            plain[equal.operands[0]],
            is_total_order(equal),
        ):
            return None
        steps.append(less)
    return [*steps, op]


def _stable_order(key: Array) -> Array:
    if key.dtype.kind in "iu" and key.itemsize == 4 and key.shape[-1] < 1 << 31:
        # With the position in its low half, every key is distinct and the fast sort is stable.
        return np.sort((key.astype(np.int64) << 31) + np.arange(key.shape[-1])) & (1 << 31) - 1
    return np.argsort(key, kind="stable")


def sort_keys(
    run: Interpreter, comparator: Computation, rows: Sequence[Array]
) -> list[Array] | None:
    """Return arrays whose ascending order, most significant first, is the comparator's."""
    steps = _key_comparisons(comparator) if is_lanewise(comparator) else None
    if steps is None:
        return None
    # Only the left keys are wanted, so the right side and the comparisons get no real work.
    idle = [np.zeros((), row.dtype) for row in rows]
    values = lane_values(
        run.apply, comparator, [x for pair in zip(rows, idle, strict=True) for x in pair]
    )
    keys = []
    for step in steps:
        key = (total_order_key if is_total_order(step) else native)(values[step.operands[0]])
        if key.dtype.kind == "f" and np.isnan(key).any():
            return None
        keys.append(
            key if step.attr("direction") == "LT" else -key if key.dtype.kind == "f" else ~key
        )
    return keys


def _merge_order(before: Callable[[Array, Array], Array], count: int, length: int) -> Array:
    """Merge-sort `count` rows from the bottom up, given a test on pairs of flat positions."""
    order, position = np.arange(count * length).reshape(count, length), np.arange(length)
    width = 1
    while width < length:
        # Each element of a right-hand run finds by bisection how many of the left run precede it.
        right = position[position // width % 2 == 1]
        start, moving = right - right % (2 * width), order[:, right]
        ahead, step = np.zeros(moving.shape, np.intp), width
        while step:
            trial = np.minimum(ahead + step, width)
            rival = np.take_along_axis(order, start + trial - 1, 1)
            ahead = np.where(before(moving, rival), ahead, trial)
            step //= 2
        # The running maximum keeps this a permutation even if the comparator is inconsistent.
        places = np.maximum.accumulate(start + ahead, axis=1) + right % width
        merged = np.full(order.shape, -1)
        np.put_along_axis(merged, places, moving, 1)
        merged[merged < 0] = np.delete(order, right, 1).ravel()
        order, width = merged, 2 * width
    return order % max(length, 1)


def sorting_order(run: Interpreter, comparator: Computation, rows: Sequence[Array]) -> Array:
    """Return the permutation that sorts the last axis."""
    if keys := sort_keys(run, comparator, rows):
        return _stable_order(keys[0]) if len(keys) == 1 else np.lexsort(keys[::-1])
    compare, flat = vectorize(run, comparator), [row.ravel() for row in rows]

    def less(a: Array, b: Array) -> Array:
        return compare(*(x[side] for x in flat for side in (a, b)))[0]

    dims = rows[0].shape
    # Asking both ways lets a comparator such as >= count as the strict one that it stands for.
    order = _merge_order(lambda a, b: less(a, b) & ~less(b, a), int(np.prod(dims[:-1])), dims[-1])
    return order.reshape(dims)


@evaluates("sort")
def _sort(run: Interpreter, op: Instruction, *arrays: Array) -> Any:
    (axis,) = op.attr("dimensions")
    rows = [np.moveaxis(x, axis, -1) for x in common_extent(op, arrays)]
    order = sorting_order(run, op.attr("to_apply"), rows)
    return op.shape.nest(np.moveaxis(np.take_along_axis(row, order, -1), -1, axis) for row in rows)


def top_k(x: Array, k: int, largest: bool) -> tuple[Array, Array]:
    key = total_order_key(x)
    order = _stable_order(~key if largest else key)[..., :k]
    return np.take_along_axis(x, order, -1), order.astype(np.int32)


@evaluates("topk")
def _topk(_: Interpreter, op: Instruction, x: Array) -> Any:
    return top_k(x, op.attr("k"), op.attr("largest"))
