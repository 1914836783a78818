"""Cuts the work on large arrays into pieces, so that its temporaries stay small."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...ir import Instruction
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.linalg import dot_axes
from .interval import Interval, Value, of

PIECE = 1 << 17
"""The elements in a piece, which are few enough for the temporaries to stay in a cache."""

Index = tuple[Any, ...]
_Axes = Sequence[int | None]
"""For each axis of an operand, the axis of the result that runs along with it."""


def _indices(
    dims: Sequence[int], operands: Sequence[tuple[_Axes, Sequence[int]]], most: int
) -> list[Index]:
    """Halve the leading axis of the largest piece, until each is small or cannot be cut."""
    steps, may_cut = list(dims), {a for axes, _ in operands for a in axes} or range(len(dims))
    while True:
        sizes = [
            (math.prod(n if a is None else steps[a] for a, n in zip(axes, own, strict=True)), cuts)
            for axes, own in [(range(len(dims)), dims), *operands]
            if (cuts := [a for a in axes if a is not None and a in may_cut and steps[a] > 1])
        ]
        size, cuts = max(sizes, default=(0, []))
        if size <= most:
            starts = [range(0, max(n, 1), max(s, 1)) for n, s in zip(dims, steps, strict=True)]
            return [
                (*(slice(n, n + step) for n, step in zip(at, steps, strict=True)), ...)
                for at in itertools.product(*starts)
            ]
        steps[cuts[0]] = -(-steps[cuts[0]] // 2)


def blocks(dims: Sequence[int]) -> list[Index]:
    """Return indices that cut an array into small blocks."""
    return [(...,)] if math.prod(dims) <= PIECE else _indices(dims, [], PIECE)


def _axes(op: Instruction) -> list[_Axes] | None:
    ranks = [x.shape.rank for x in op.operands]
    if op.opcode in ELEMENTWISE and set(ranks) <= {0, op.shape.rank}:
        return [range(rank) for rank in ranks]
    if op.opcode == "reduce":
        kept = [axis for axis in range(ranks[0]) if axis not in op.attr("dimensions")]
        return [[kept.index(a) if a in kept else None for a in range(ranks[0])], []]
    if op.opcode == "dot":
        (batch, left, _), (other_batch, right, _) = dot_axes(op, 0), dot_axes(op, 1)
        places = [[*batch, *left], [*other_batch, *[-1] * len(left), *right]]
        return [
            [own.index(a) if a in own else None for a in range(rank)]
            for own, rank in zip(places, ranks, strict=True)
        ]
    if op.opcode == "convolution" and op.attr("batch_group_count") == 1:
        labels = op.attr("dim_labels")
        batch = [labels.output[0] if a == labels.input[0] else None for a in range(ranks[0])]
        return [batch, [None] * ranks[1]]
    return None


def pieces(op: Instruction, operands: Sequence[Any]) -> Iterator[tuple[Index, list[Any]]]:
    """Cut the result into parts, each with the parts of the operands that it depends on."""
    # Inside a reducer, a scalar op is given whole arrays.
    is_as_declared = can_be_cut(op) and all(
        value.shape == x.shape.dims for value, x in zip(operands, op.operands, strict=True)
    )
    is_large = max(x.shape.size for x in (op, *op.operands)) > PIECE
    if not (is_as_declared and is_large and (axes := _axes(op))):
        yield (...,), list(operands)
        return
    given = list(zip(axes, operands, strict=True))
    # Each piece of a factor is read again for each piece of the other.
    most = PIECE * (16 if op.opcode in ("dot", "convolution") else 1)
    for at in _indices(op.shape.dims, [(own, x.shape) for own, x in given], most):
        yield (
            at,
            [x[(*(slice(None) if a is None else at[a] for a in own), ...)] for own, x in given],
        )


def can_be_cut(op: Instruction) -> bool:
    shapes = (op.shape, *(x.shape for x in op.operands))
    return all(s.is_array and not s.dynamic for s in shapes) and bool(op.shape.dims and _axes(op))


def in_pieces(op: Instruction, operands: Sequence[Any], apply: Callable[..., Value]) -> Any:
    """Compute `apply(op, operands)` piece by piece."""
    if op.shape.size <= PIECE and all(x.shape.size <= PIECE for x in op.operands):
        return apply(op, operands)
    return assembled(op.shape.dims, ((at, apply(op, parts)) for at, parts in pieces(op, operands)))


def assembled(dims: tuple[int, ...], parts: Iterable[tuple[Index, Any]]) -> Any:
    whole: Any = None
    for at, part in parts:
        if at == (...,):
            return part
        if whole is None:
            whole = _blank(dims, part)
        elif isinstance(part, Interval) and not isinstance(whole, Interval):
            exact, whole = whole, _blank(dims, part)
            for block in blocks(dims):
                _put(whole, block, exact[block])
            del exact
        _put(whole, at, part)
    return whole


def _blank(dims: tuple[int, ...], like: Value) -> Value:
    if isinstance(like, Interval):
        return like.map(lambda plane: np.zeros(dims, plane.dtype))
    return np.zeros(dims, like.dtype)


def _put(whole: Value, at: Index, part: Value) -> None:
    if isinstance(whole, Interval):
        for plane, values in zip(whole.planes, of(part).planes, strict=True):
            plane[at] = values
    else:
        whole[at] = part
