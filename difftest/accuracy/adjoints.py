"""Carries the blame for an error back from a step's result to its operands.

An adjoint is an array whose inner product with a value's error is that value's part of the
result's error. It is a gradient, but of secants in place of tangents, so the parts add up however
large the errors are, and across an overflow or a flipped comparison.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.linalg import dot_axes
from ...ref.numerics import Array, type_of, widest
from ...ref.scalar import monoids
from ..evidence.following import only_moves
from ..evidence.measures import error_of
from .steps import HUGE, Evaluation, gap, inner, products

Adjoints = Sequence[Array | None]


def _moved_back(step: Evaluation, adjoint: Array, erring: Sequence[int]) -> Iterator[Array]:
    assert step.evaluate
    given: list[Any] = []
    spans, end = {}, 1
    for n, x in enumerate(x.value for x in step.operands):
        if n in erring:
            spans[n], end = slice(end, end + x.size), end + x.size
            x = np.arange(spans[n].start, end, dtype=np.float64).reshape(x.shape)
        elif type_of(x).is_float:
            x = np.broadcast_to(0.0, x.shape)
        given.append(x)
    places = step.evaluate(given)[0].astype(np.intp)
    totals = np.bincount(places.ravel(), adjoint.ravel(), end)
    return (totals[spans[n]].reshape(step.operands[n].value.shape) for n in erring)


def _dot_back(step: Evaluation, adjoint: Array, side: int) -> Array:
    """With the other factor halfway between its two values, the two sides add up exactly."""
    (batch, free, summed), theirs = dot_axes(step.op, side), dot_axes(step.op, 1 - side)
    own, other = step.operands[side].value, step.operands[1 - side]
    factor = widest(other.value)
    factor = factor if other.shadow is None else (factor + other.shadow) / 2
    sizes = [math.prod(own.shape[a] for a in axes) for axes in (batch, free, summed)]
    factor = factor.transpose(theirs[0] + theirs[1] + theirs[2]).reshape(sizes[0], -1, sizes[2])
    rows = adjoint.reshape(sizes[0], -1, sizes[1]).mT if side else adjoint.reshape(*sizes[:2], -1)
    order = batch + free + summed
    return (rows @ factor).reshape([own.shape[a] for a in order]).transpose(np.argsort(order))


def _extreme_back(step: Evaluation, adjoint: Array) -> Array:
    """The error of a maximum lies between those of the two runs' winners."""
    x, axes = step.operands[0], step.op.attr("dimensions")
    error, winners = x.gap, []
    for values, best in ((widest(x.value), step.exact[0]), (x.shadow, step.results[0].truth)):
        wins = values == np.expand_dims(best, axes)
        winners.append(wins / np.maximum(wins.sum(axes, keepdims=True), 1))
    own, theirs = ((weights * error).sum(axes) for weights in winners)
    whole = gap(step.exact[0], step.results[0].truth)
    share = np.expand_dims(np.where(own == theirs, 1, (whole - theirs) / (own - theirs)), axes)
    return np.expand_dims(adjoint, axes) * (share * winners[0] + (1 - share) * winners[1])


def _by_linearity(step: Evaluation, adjoint: Any, erring: Sequence[int]) -> list[Array] | None:
    op = step.op
    if not (step.evaluate and op.shape.is_array and op.shape.type.is_float and adjoint.size):
        return None
    if op.shape.is_dynamic or not all(type_of(step.operands[n].value).is_float for n in erring):
        return None
    if only_moves(op):
        return list(_moved_back(step, adjoint, erring))
    if not all(np.isfinite(x).all() for x in (step.exact[0], step.results[0].truth)):
        return None
    if op.opcode == "dot" and not any(x.shape.is_dynamic for x in op.operands):
        return [_dot_back(step, adjoint, side) for side in erring]
    if op.opcode == "reduce" and monoids(op.attr("to_apply")) == ["add"]:
        spread = np.expand_dims(adjoint, op.attr("dimensions"))
        both = np.broadcast_to(spread, step.operands[0].value.shape), np.asarray(adjoint.sum())
        return [both[n] for n in erring]
    if op.opcode == "reduce" and monoids(op.attr("to_apply")) in (["maximum"], ["minimum"]):
        return [_extreme_back(step, adjoint)] if erring == [0] else None
    return None


def _parts(step: Evaluation, erring: Sequence[int]) -> Iterator[list[Array]]:
    """Return what each operand's error adds to the result's, taking the operands in turn."""
    truths = [x.truth for x in step.results]
    whole = [
        np.zeros(()) if y is None else gap(x, y) for x, y in zip(step.exact, truths, strict=True)
    ]
    if not step.evaluate:
        errors = [
            error_of(widest(x.value), widest(x.shadow))
            for x in step.operands
            if x.shadow is not None
        ]
        yield from ([x * (error / (sum(errors) or 1)) for x in whole] for error in errors)
        return
    given, before = [x.truth for x in step.operands], [0.0] * len(truths)
    for n in erring:
        given[n] = step.operands[n].value
        after = whole
        if n != erring[-1]:
            after = [
                gap(x, y) if y is not None and x.shape == y.shape else fallback
                for x, y, fallback in zip(step.evaluate(given), truths, whole, strict=True)
            ]
        yield [np.asarray(x - y) for x, y in zip(after, before, strict=True)]
        before = after


def along(error: Array, credit: float) -> Array:
    """The adjoint that blames each element for the square of its error."""
    return error * (credit / (inner(error, error) or HUGE))


def carried_back(step: Evaluation, adjoints: Adjoints) -> dict[int, Array]:
    """Return the adjoint of each operand that has an error, by its position."""
    erring = [n for n, x in enumerate(step.operands) if x.shadow is not None]
    if not erring:
        return {}
    if linear := _by_linearity(step, adjoints[0], erring):
        return dict(zip(erring, linear, strict=True))
    found = {}
    for n, parts in zip(erring, _parts(step, erring), strict=True):
        error = step.operands[n].gap
        pairs = [(a, part) for a, part in zip(adjoints, parts, strict=True) if a is not None]
        if step.op.opcode in ELEMENTWISE and error.shape == parts[0].shape:
            credits = products(*pairs[0])
            found[n] = np.where(error == 0, 0, credits / np.conj(error))
        else:
            found[n] = along(error, sum(inner(*pair) for pair in pairs))
    return found
