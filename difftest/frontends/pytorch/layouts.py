"""Reads and writes a strided view of an array, in JAX.

Every view that PyTorch makes is a layout over a block of memory, so these two functions stand for
all of its view ops, and for in-place ops on views.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax


class Strided(NamedTuple):
    """Where a tensor's elements lie in its storage, in units of elements."""

    dims: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def end(self) -> int:
        spans = ((n - 1) * s for n, s in zip(self.dims, self.strides, strict=True))
        return self.offset + sum(spans) + 1

    @property
    def order(self) -> list[int]:
        """The axes that move through memory, the slowest first."""
        moving = (d for d, n in enumerate(self.dims) if n > 1 and self.strides[d])
        return sorted(moving, key=lambda d: -self.strides[d])

    @property
    def is_dense(self) -> bool:
        """Whether the view covers its span of memory exactly once."""
        size = 1
        for axis in reversed(self.order):
            if self.strides[axis] != size:
                return False
            size *= self.dims[axis]
        return size == math.prod(self.dims)

    def contains(self, other: "Strided") -> bool:
        return self.offset <= other.offset and other.end <= self.end

    def overlaps(self, other: "Strided") -> bool:
        return self.offset < other.end and other.offset < self.end


def _in_memory_order(x: Any, layout: Strided) -> Any:
    order = layout.order
    if order == sorted(order):
        return x
    return lax.transpose(x, [*order, *(d for d in range(x.ndim) if d not in order)])


def _in_logical_order(x: Any, layout: Strided) -> Any:
    order = layout.order
    if order != sorted(order):
        x = x.reshape([layout.dims[d] for d in order])
        x = lax.transpose(x, [order.index(d) for d in sorted(order)])
    return x.reshape([n if d in order else 1 for d, n in enumerate(layout.dims)])


def _box(base: Strided, view: Strided) -> tuple[list[int], list[int], list[int]] | None:
    """A shape for the base's memory in which the view is a box, with the box's corner and size."""
    strides = [*(view.strides[d] for d in view.order), 1]
    sizes = [*(view.dims[d] for d in view.order), 1]
    spans, offset = [math.prod(base.dims), *strides[:-1]], view.offset - base.offset
    if any(span % stride for span, stride in zip(spans, strides, strict=True)):
        return None
    grid = [span // stride for span, stride in zip(spans, strides, strict=True)]
    corner = [offset % span // stride for span, stride in zip(spans, strides, strict=True)]
    if any(start + size > n for start, size, n in zip(corner, sizes, grid, strict=True)):
        return None
    kept = [d for d, n in enumerate(grid) if n > 1]
    return [grid[d] for d in kept], [corner[d] for d in kept], [sizes[d] for d in kept]


def _places(base: Strided, view: Strided) -> Any:
    places = jnp.full(view.dims, view.offset - base.offset, jnp.int64)
    for axis in view.order:
        places += lax.broadcasted_iota(jnp.int64, view.dims, axis) * view.strides[axis]
    return places


def read_view(x: Any, base: Strided, view: Strided) -> Any:
    """`x` is the value of `base`, which is dense."""
    memory, box = _in_memory_order(x, base), _box(base, view)
    if box is None:
        return memory.reshape(-1).at[_places(base, view)].get(mode="promise_in_bounds")
    grid, corner, sizes = box
    if sizes != grid:
        ends = [start + size for start, size in zip(corner, sizes, strict=True)]
        memory = lax.slice(memory.reshape(grid), corner, ends)
    return jnp.broadcast_to(_in_logical_order(memory, view), view.dims)


def write_view(x: Any, base: Strided, view: Strided, values: Any) -> Any:
    """The value of `base` once `view` holds these values."""
    memory, box = _in_memory_order(x, base), _box(base, view)
    if box is None or math.prod(box[2]) != values.size:
        memory = memory.reshape(-1).at[_places(base, view)].set(values)
    elif box[0] == box[2]:
        memory = _in_memory_order(values, view)
    else:
        update = _in_memory_order(values, view).reshape(box[2])
        memory = lax.dynamic_update_slice(memory.reshape(box[0]), update, box[1])
    return _in_logical_order(memory, base)
