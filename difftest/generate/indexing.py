"""Steps for dynamic slices, gather and scatter."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Builder, Instruction, Shape
from ...ir.ops.indexing import GATHER_ATTRIBUTES, SCATTER_ATTRIBUTES
from .arrays import draw_indices
from .draft import INTEGER, Draft, generates
from .reducers import monoid_for, reducer


def _indices(d: Draft, shape: Shape, limit: int) -> Instruction:
    computed = d.recent(lambda s: s.type.is_integer and s.size > 0) if d.chance(0.25) else None
    return (
        d.fitted(computed, shape) if computed else d.given([draw_indices(d.random, shape, limit)])
    )


def _part(d: Draft, size: int, most: int = 1 << 16) -> int:
    return (
        min(size, most)
        if d.chance(0.4)
        else d.random.randint(min(size, not d.swarm.empty_arrays), min(size, most))
    )


@generates("dynamic-slice dynamic-update-slice")
def _dynamic_slice(d: Draft, opcode: str) -> None:
    x, scalar = d.operand(rank=1), Shape(d.element(INTEGER))
    sizes = [_part(d, size) for size in x.shape.dims]

    def starts() -> list[Instruction]:
        return [
            _indices(d, scalar, size - part) for size, part in zip(x.shape.dims, sizes, strict=True)
        ]

    if opcode == "dynamic-slice":
        d.keep(d.b.op(opcode, x, *starts(), dynamic_slice_sizes=sizes))
        return
    own = d.chance(0.3) and d.b.op("dynamic-slice", x, *starts(), dynamic_slice_sizes=sizes)
    d.keep(d.b.op(opcode, x, own or d.like(x.shape.with_dims(sizes)), *starts()))


def _dimension_numbers(
    d: Draft, dims: tuple[int, ...], names: Sequence[str]
) -> tuple[dict[str, Any], list[int], list[int], list[int]]:
    """The attributes, the indices' dimensions, each operand axis's window size, and the windows'
    dimensions.
    """
    real = [axis for axis, size in enumerate(dims) if size]
    batching = [axis for axis in d.subset(real, 0.15) if dims[axis] <= 300][:2]
    collapsed = [axis for axis in d.subset(real) if axis not in batching]
    indexed = d.shuffled(
        [axis for axis in range(len(dims)) if axis not in batching and d.chance(0.7)]
    )
    sizes = [
        1 if axis in batching + collapsed else _part(d, size, 8) for axis, size in enumerate(dims)
    ]
    slots = d.shuffled([*batching, *[None] * d.random.randint(0, 2)])
    room = max(1, 2048 // max(1, math.prod(sizes) * math.prod(dims[axis] for axis in batching)))
    batch = [
        d.size(math.isqrt(room) if slots.count(None) > 1 else min(room, 300))
        if slot is None
        else dims[slot]
        for slot in slots
    ]
    implicit = len(indexed) == 1 and d.chance(0.5)
    vector = len(batch) if implicit else d.random.randint(0, len(batch))
    kept = [size for axis, size in enumerate(sizes) if axis not in batching + collapsed]
    window_axes = sorted(d.shuffled(range(len(batch) + len(kept)))[: len(kept)])
    paired = [slots.index(axis) + (slots.index(axis) >= vector) for axis in batching]
    attributes = dict(
        zip(names, (window_axes, collapsed, indexed, batching, paired), strict=True),
        index_vector_dim=vector,
    )
    windows = list(batch)
    for axis, size in zip(window_axes, kept, strict=True):
        windows.insert(axis, size)
    return (
        attributes,
        batch if implicit else [*batch[:vector], len(indexed), *batch[vector:]],
        sizes,
        windows,
    )


@generates("gather")
def _gather(d: Draft, opcode: str) -> None:
    x = d.operand(rank=1)
    attributes, index_dims, sizes, _ = _dimension_numbers(d, x.shape.dims, GATHER_ATTRIBUTES)
    limit = max((x.shape.dims[axis] for axis in attributes["start_index_map"]), default=0)
    d.keep(
        d.b.op(
            opcode,
            x,
            _indices(d, Shape(d.element(INTEGER), tuple(index_dims)), limit),
            slice_sizes=sizes,
            **attributes,
        )
    )


@generates("scatter")
def _scatter(d: Draft, opcode: str) -> None:
    x = d.operand(rank=1)
    arrays = [x, *(d.like(x.shape.with_type(d.element())) for _ in range(d.chance(0.15)))]
    attributes, index_dims, sizes, windows = _dimension_numbers(d, x.shape.dims, SCATTER_ATTRIBUTES)
    indexed, shape = (
        attributes["scatter_dims_to_operand_dims"],
        Shape(d.element(INTEGER), tuple(index_dims)),
    )
    starts = (
        range(0, min(x.shape.dims[indexed[0]], shape.type.limits[1]), sizes[indexed[0]] or 1)
        if len(indexed) == 1
        else ()
    )
    if len(starts) >= shape.size > 0 and d.chance(0.5):
        indices = d.given(
            [np.reshape(d.random.sample(starts, shape.size), shape.dims).astype(shape.type.dtype)]
        )
        attributes["unique_indices"] = d.chance(0.7)
    else:
        indices = _indices(
            d, shape, min((max(0, x.shape.dims[axis] - sizes[axis]) for axis in indexed), default=0)
        )
    types = [array.shape.type for array in arrays]
    if len(types) == 1 and d.chance(0.35):
        b = Builder("combiner")
        old, new = b.parameter(Shape(types[0])), b.parameter(Shape(types[0]))
        combiner = b.build(b.op("subtract", *d.shuffled([old, new])) if d.chance(0.3) else new)
    else:
        combiner = reducer(d, [monoid_for(d, element) for element in types], types)
    updates = [d.like(Shape(element, tuple(windows))) for element in types]
    d.keep(d.b.op(opcode, *arrays, indices, *updates, to_apply=combiner, **attributes))
