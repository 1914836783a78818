"""Judges an op that picks among values. Lying between two allowed values is no evidence there."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Instruction
from ...ir.ops import RULES
from ...ir.types import ElementType
from ...ir.values import flatten
from ...ref.numerics import Array, native, type_of, widest
from ...ref.ops.indexing import scatter_places
from ..bounds import Interval
from ..bounds.interval import Value, is_inexact, of
from ..bounds.reduction import can_round
from .compare import differs

ROUNDS_TO_A_GRID = frozenset(
    "floor ceil round-nearest-even round-nearest-afz sign reduce-precision".split()
)
CHOICES = ROUNDS_TO_A_GRID | {"sort", "topk"}


def is_choice(op: Instruction, element: ElementType) -> bool:
    """Say whether a tie or a threshold decides this op's result of this type."""
    if RULES[op.opcode].family in ("control", "random"):
        return False
    reducer = op.attr("to_apply")
    picks = op.attr("custom_call_target") == "TopK" or (reducer and not can_round(reducer))
    return bool(op.opcode in CHOICES or picks or not is_inexact(element))


def is_unspecified(x: Interval) -> Array:
    """Return the elements that may have any value at all."""
    if x.is_inexact_type:
        return ~x.is_point & ~(np.isfinite(x.low) & np.isfinite(x.high))
    least, greatest = x.type.limits
    return (x.low == least) & (x.high == greatest) & (x.type.bits > 1)


def _keys(x: Array) -> list[Array]:
    """Return real arrays that identify the elements. A move may flush a subnormal."""
    if not is_inexact(element := type_of(x)):
        return [native(x)]
    parts = [widest(x.real), widest(x.imag)] if element.is_complex else [widest(x)]
    tiny = float(element.finfo.smallest_normal) if element.finfo.nexp >= 8 else 0
    return [np.where(np.abs(part) < tiny, 0, part) for part in parts]


def _unpermuted_rows(op: Instruction, operands: Sequence[Value], results: Sequence[Array]) -> Array:
    """Return the rows whose known operands have not been moved by one permutation."""
    (axis,) = op.attr("dimensions")
    known = [(x, y) for x, y in zip(operands, results, strict=True) if not isinstance(x, Interval)]
    if not known or any(x.shape != y.shape for x, y in known):
        return np.array(False)

    def canonical(arrays: Sequence[Array]) -> list[Array]:
        keys = [key for x in arrays for key in _keys(x)]
        order = np.lexsort(keys, axis)
        return [np.take_along_axis(key, order, axis) for key in keys]

    before, after = map(canonical, zip(*known, strict=True))
    return np.any(list(map(differs, before, after)), 0).any(axis, keepdims=True)


def _overwrites(op: Instruction) -> bool:
    combiner = op.attr("to_apply")
    return (
        op.opcode == "scatter" and len(op.operands) == 3 and combiner.root is combiner.parameters[1]
    )


def _from_no_update(op: Instruction, operands: Sequence[Value], result: Array) -> Array:
    """Return the updated elements that equal none of their updates."""
    _, indices, updates = operands
    if isinstance(indices, Interval) or isinstance(updates, Interval):
        return np.array(False)
    places, (values,) = scatter_places(op, result.shape, indices, [updates])
    pairs = zip(_keys(values), _keys(result.ravel()[places]), strict=True)
    has_won = ~np.any([differs(*pair) for pair in pairs], 0)
    updated, won = (np.bincount(x, minlength=result.size) > 0 for x in (places, places[has_won]))
    return (updated & ~won).reshape(result.shape)


def strangers(op: Instruction, operands: Sequence[Any], bound: Any, actual: Any) -> Array:
    """Return the elements that lie within their bounds, but that no order of work could give."""
    results = flatten(actual)
    if op.opcode == "sort":
        (axis,) = op.attr("dimensions")
        has_no_order = np.any([is_unspecified(of(x)) for x in flatten(bound)], 0)
        wrong = _unpermuted_rows(op, operands, results) & ~has_no_order.any(axis, keepdims=True)
        return np.broadcast_to(wrong, results[0].shape)
    return _from_no_update(op, operands, results[0]) if _overwrites(op) else np.array(False)


def is_attained(op: Instruction, bound: Value, actual: Array) -> bool:
    """Say whether each element is one that the op can give, granted that none is a stranger.

    The bound must come from exact operands. Its ends are then values that some choice gives.
    """
    if op.opcode == "sort" or _overwrites(op):
        return True
    x, value = of(bound), native(actual)
    is_end = (value == x.low) | (value == x.high) | (x.nan & np.isnan(value))
    return bool(is_end.all())
