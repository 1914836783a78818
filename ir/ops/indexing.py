"""Ops that move elements to places given at run time."""

from collections.abc import Sequence

from ..module import Instruction
from ..shapes import Shape
from .rule import (
    RuleError,
    require,
    require_axes,
    require_equal,
    require_kind,
    require_reducer,
    rule,
    same_dims,
    shapes_of,
)


def _require_starts(starts: Sequence[Shape], rank: int) -> None:
    for start in starts:
        require_kind("a start index", start.type, "signed unsigned")
    # In the older form, the starts are one vector.
    if len(starts) == 1 and starts[0].dims == (rank,):
        return
    require_equal("the number of start indices", len(starts), rank)
    for start in starts:
        require_equal("each start index", start, Shape(starts[0].type))


def _require_fit(what: str, sizes: Sequence[int], dims: Sequence[int]) -> None:
    if len(sizes) != len(dims) or not all(0 <= s <= d for s, d in zip(sizes, dims, strict=True)):
        raise RuleError(f"{what} {list(sizes)} must fit within {list(dims)}")


@rule("dynamic-slice", (1, None), "dynamic_slice_sizes")
def _dynamic_slice(op: Instruction) -> Shape:
    shape, *starts = shapes_of(op)
    _require_starts(starts, shape.rank)
    _require_fit("dynamic_slice_sizes", op.attr("dynamic_slice_sizes"), shape.dims)
    return shape.with_dims(op.attr("dynamic_slice_sizes"))


@rule("dynamic-update-slice", (2, None))
def _dynamic_update_slice(op: Instruction) -> Shape:
    shape, update, *starts = shapes_of(op)
    _require_starts(starts, shape.rank)
    require_equal("the update's type", update.type, shape.type)
    _require_fit("the update", update.dims, shape.dims)
    return shape.with_type(shape.type)


def _batch_and_window(
    op: Instruction, operand: Shape, indices: Shape, names: Sequence[str]
) -> tuple[list[int], list[int]]:
    """Check what gather and scatter share, and return the batch sizes and the window's axes."""
    window, collapsed, index_map, operand_batch, index_batch = (op.attr(name) for name in names)
    vector = op.attr("index_vector_dim")
    require_kind("the indices", indices.type, "signed unsigned")
    require_axes("index_vector_dim", [vector], indices.rank + 1)
    require_equal(f"the length of {names[2]}", len(index_map), (*indices.dims, 1)[vector])
    require_axes(f"{names[1]} and {names[3]}", collapsed + operand_batch, operand.rank)
    require_axes(f"{names[2]} and {names[3]}", index_map + operand_batch, operand.rank)
    require_axes(names[4], index_batch, indices.rank)
    require(vector not in index_batch, f"{names[4]} must not hold index_vector_dim")
    require_equal(
        "the sizes of the indices' batching dimensions",
        [indices.dims[axis] for axis in index_batch],
        [operand.dims[axis] for axis in operand_batch],
    )
    batch = [size for axis, size in enumerate(indices.dims) if axis != vector]
    kept = [axis for axis in range(operand.rank) if axis not in collapsed + operand_batch]
    require_equal(f"the length of {names[0]}", len(window), len(kept))
    require_axes(names[0], window, len(batch) + len(kept))
    require(list(window) == sorted(window), f"{names[0]} must be sorted")
    return batch, kept


GATHER_ATTRIBUTES = """offset_dims collapsed_slice_dims start_index_map operand_batching_dims
    start_indices_batching_dims""".split()
SCATTER_ATTRIBUTES = """update_window_dims inserted_window_dims scatter_dims_to_operand_dims
    input_batching_dims scatter_indices_batching_dims""".split()
"""Gather's and scatter's names for the same five attributes."""


@rule(
    "gather",
    2,
    " ".join([*GATHER_ATTRIBUTES[:3], "index_vector_dim slice_sizes"]),
    " ".join([*GATHER_ATTRIBUTES[3:], "indices_are_sorted"]),
)
def _gather(op: Instruction) -> Shape:
    operand, indices = shapes_of(op)
    dims, kept = _batch_and_window(op, operand, indices, GATHER_ATTRIBUTES)
    sizes = op.attr("slice_sizes")
    require(all(isinstance(size, int) for size in sizes), "slice_sizes must be a list of integers")
    _require_fit("slice_sizes", sizes, operand.dims)
    dropped = [size for axis, size in enumerate(sizes) if axis not in kept]
    require(all(size <= 1 for size in dropped), "collapsed and batching slices must have size 1")
    for position, axis in zip(op.attr("offset_dims"), kept, strict=True):
        dims.insert(position, sizes[axis])
    return operand.with_dims(dims)


@rule(
    "scatter",
    (3, None),
    " ".join([*SCATTER_ATTRIBUTES[:3], "index_vector_dim to_apply"]),
    " ".join([*SCATTER_ATTRIBUTES[3:], "indices_are_sorted unique_indices"]),
)
def _scatter(op: Instruction) -> Shape:
    shapes = shapes_of(op)
    require(len(shapes) % 2, "takes N arrays, the indices and N updates")
    count = len(shapes) // 2
    arrays, indices, updates = shapes[:count], shapes[count], shapes[count + 1 :]
    dims, update_dims = same_dims(arrays), same_dims(updates)
    batch, kept = _batch_and_window(op, arrays[0], indices, SCATTER_ATTRIBUTES)
    window = op.attr("update_window_dims")
    require_equal("the updates' rank", len(update_dims), len(batch) + len(kept))
    scattered = [size for axis, size in enumerate(update_dims) if axis not in window]
    require_equal("the updates' scatter dimensions", scattered, batch)
    _require_fit("the window", [update_dims[a] for a in window], [dims[a] for a in kept])
    types = [array.type for array in arrays]
    require_equal("the updates' types", [update.type for update in updates], types)
    require_reducer(op.attr("to_apply"), types)
    return Shape.one_or_tuple(array.with_type(array.type) for array in arrays)
