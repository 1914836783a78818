"""Steps for dynamic slices, gather and scatter."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Builder, Instruction, Shape
from ...ir.ops.indexing import GATHER_ATTRIBUTES, SCATTER_ATTRIBUTES
from ...ir.types import ElementType
from .arrays import draw_indices
from .choices import grouped
from .draft import Draft, generates, produces
from .movement import seams, with_size
from .reducers import monoid_for, reducer

_INDEX_TYPES = "s32 s32 s32 s32 s32 s64 u32 u64 s8 u8 s16 u16".split()
_NARROW_INDEX_TYPES = "s4 u4 s2 u2 s1 u1".split()
_INDEX_ARITHMETIC = "add add subtract multiply clamp maximum minimum remainder and".split()


@grouped
def _indices(d: Draft, shape: Shape, limit: int) -> Instruction:
    """Draws an index that is given, or computed from a loop's counter, an iota or a value."""
    earlier = d.recent(lambda s: s.type.is_integer and s.size > 0)
    habits = {"given": 70, "splat": 8, "iota": 10, "earlier": 12, "counter": 150 * bool(d.counter)}
    habit = d.weighted(habits)
    if habit == "counter" and d.counter:
        x = d.fitted(d.counter, shape)
    elif habit == "earlier" and earlier:
        x = d.fitted(earlier, shape)
    elif habit == "iota" and shape.dims and d.allows("iota"):
        x = d.b.iota(shape.type, shape.dims, d.below(shape.rank))
    elif habit == "splat":
        x = d.splat(shape)
    else:
        x = d.indices(shape, limit)
    while d.chance(0.15):
        opcode = d.pick(_INDEX_ARITHMETIC)
        if not d.allows(opcode):
            continue
        if opcode == "clamp":
            top = min(limit + d.pick([0, 0, 1]), shape.type.limits[1])
            x = d.b.op(opcode, d.b.full(0, shape), x, d.b.full(top, shape))
        else:
            x = d.b.op(opcode, x, d.splat(shape))
    return x


def index_type(d: Draft) -> ElementType:
    if d.counter and d.chance(0.7):
        return d.counter.shape.type
    own = Counter(t.name for t in d.swarm.types * 3 if t.is_integer)
    return d.any_element(_INDEX_TYPES + _NARROW_INDEX_TYPES, Counter(_INDEX_TYPES) + own)


@grouped
def _part(d: Draft, size: int, most: int = 1 << 16) -> int:
    least, most = min(size, not d.swarm.empty_arrays), min(size, most)
    return d.pick([most, most, min(1, most), *[d.integer(least, most)] * 3])


@grouped
def _starts(d: Draft, x: Instruction, sizes: Sequence[int]) -> list[Instruction]:
    scalar, starts = Shape(index_type(d)), []
    for axis, (size, part) in enumerate(zip(x.shape.dims, sizes, strict=True)):
        if d.chance(0.6 if size == part else 0.1):
            seam = 0 if size == part else d.pick(seams(x, axis))
            starts.append(d.b.constant(min(seam, scalar.type.limits[1]), scalar.type))
        else:
            starts.append(_indices(d, scalar, size - part))
    return starts


@generates("dynamic-slice dynamic-update-slice")
def _dynamic_slice(d: Draft, opcode: str) -> None:
    x = d.operand(rank=1)
    if opcode == "dynamic-update-slice" and d.chance(0.3):  # `x` is the update.
        whole = d.like(x.shape.with_dims(n + d.pick([0, 0, 1, 3]) for n in x.shape.dims))
        d.keep(d.b.op(opcode, whole, x, *_starts(d, whole, x.shape.dims)))
        return
    sizes = [_part(d, size) for size in x.shape.dims]
    starts = _starts(d, x, sizes)
    if x.opcode == "dynamic-update-slice" and d.chance(0.5):  # Where the last one wrote.
        starts = list(x.operands[2:])
        sizes = list(x.operands[1].shape.dims) if d.chance(0.7) else sizes
    if opcode == "dynamic-slice":
        d.keep(d.b.op(opcode, x, *starts, dynamic_slice_sizes=sizes))
        return
    if d.chance(0.3):  # Reading what is being overwritten is the hazard of working in place.
        origin = starts if d.chance(0.4) else _starts(d, x, sizes)
        update = d.b.op("dynamic-slice", x, *origin, dynamic_slice_sizes=sizes)
        if d.allows("reverse") and d.chance(0.3):
            update = d.b.op("reverse", update, dimensions=range(x.shape.rank))
        update = d.b.op("add", update, d.like(update.shape)) if d.chance(0.5) else update
    else:
        update = d.like(x.shape.with_dims(sizes))
    d.keep(d.b.op(opcode, x, update, *starts))


@produces("dynamic-slice")
def _dynamically_sliced(d: Draft, opcode: str, shape: Shape) -> Instruction | None:
    if not shape.dims:
        return None
    axis = d.below(shape.rank)
    x = d.source(with_size(shape, axis, shape.dims[axis] + d.integer(1, 3)))
    return d.b.op(opcode, x, *_starts(d, x, shape.dims), dynamic_slice_sizes=shape.dims)


@grouped
def _dimension_numbers(
    d: Draft, dims: tuple[int, ...], names: Sequence[str]
) -> tuple[dict[str, Any], list[int], list[int], list[int]]:
    """The attributes, the indices' dimensions, each operand axis's window size, and the windows'
    dimensions.
    """
    real = [axis for axis, size in enumerate(dims) if size]
    batching = [axis for axis in d.subset(real, 0.15) if dims[axis] <= 300][:2]
    collapsed = [axis for axis in d.subset(real) if axis not in batching]
    free = d.shuffled([axis for axis in range(len(dims)) if axis not in batching])
    indexed = d.subset(free, 0.6) or free[: d.usually(0.9)]
    widest = 8 if d.usually(0.7) else 300
    sizes = [
        1 if axis in batching + collapsed else _part(d, size, widest)
        for axis, size in enumerate(dims)
    ]
    slots = d.shuffled([*batching, *[None] * d.integer(0, 2)])
    room = max(
        1, d.room(2048) // max(1, math.prod(sizes) * math.prod(dims[axis] for axis in batching))
    )
    batch = [
        d.size(math.isqrt(room) if slots.count(None) > 1 else min(room, d.room(300)))
        if slot is None
        else dims[slot]
        for slot in slots
    ]
    implicit = len(indexed) == 1 and d.chance(0.5)
    vector = len(batch) if implicit else d.integer(0, len(batch))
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


def _ascending(d: Draft, shape: Shape, limit: int) -> Instruction:
    values = sorted(draw_indices(d.choices, shape, limit).ravel().tolist())
    return d.given([np.array(values, shape.type.dtype).reshape(shape.dims)])


@generates("gather")
def _gather(d: Draft, opcode: str) -> None:
    x = d.operand(rank=1)
    attributes, index_dims, sizes, _ = _dimension_numbers(d, x.shape.dims, GATHER_ATTRIBUTES)
    limit = max((x.shape.dims[axis] for axis in attributes["start_index_map"]), default=0)
    shape = Shape(index_type(d), tuple(index_dims))
    if d.chance(0.15) and len(attributes["start_index_map"]) == 1:
        indices = _ascending(d, shape, limit)
        attributes["indices_are_sorted"] = True
    else:
        indices = _indices(d, shape, limit)
    d.keep(d.b.op(opcode, x, indices, slice_sizes=sizes, **attributes))


@generates("scatter")
def _scatter(d: Draft, opcode: str) -> None:
    x = d.operand(rank=1)
    arrays = [x, *(d.like(x.shape.with_type(d.element())) for _ in range(d.chance(0.15)))]
    attributes, index_dims, sizes, windows = _dimension_numbers(d, x.shape.dims, SCATTER_ATTRIBUTES)
    indexed, shape = (
        attributes["scatter_dims_to_operand_dims"],
        Shape(index_type(d), tuple(index_dims)),
    )
    limit = min((max(0, x.shape.dims[axis] - sizes[axis]) for axis in indexed), default=0)
    starts = (
        range(0, min(x.shape.dims[indexed[0]], shape.type.limits[1]), sizes[indexed[0]] or 1)
        if len(indexed) == 1
        else ()
    )
    if d.chance(0.5) and len(starts) >= shape.size > 0:
        indices = d.given(
            [
                np.reshape(
                    d.choices.generator().permutation(starts)[: shape.size], shape.dims
                ).astype(shape.type.dtype)
            ]
        )
        attributes["unique_indices"] = d.chance(0.7)
    elif d.chance(0.15) and len(indexed) == 1:
        indices = _ascending(d, shape, limit)
        attributes["indices_are_sorted"] = True
    else:
        indices = _indices(d, shape, limit)
    types = [array.shape.type for array in arrays]
    if len(types) == 1 and d.chance(0.35):
        b = Builder("combiner")
        old, new = b.parameter(Shape(types[0])), b.parameter(Shape(types[0]))
        combiner = b.build(
            b.op("subtract", *d.shuffled([old, new]))
            if d.chance(0.3)
            else d.pick([new] * 5 + [old])
        )
    else:
        combiner = reducer(d, [monoid_for(d, element) for element in types], types)
    updates = [d.like(Shape(element, tuple(windows))) for element in types]
    d.keep_some(d.b.op(opcode, *arrays, indices, *updates, to_apply=combiner, **attributes))
