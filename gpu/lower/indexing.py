"""Scatter as a scatter of single elements, or as a select."""

import math
from collections.abc import Sequence

from ...ir import Builder, Computation, Instruction, Shape
from ...ir.types import PRED, S64, U64
from ..analysis import marks
from ..analysis.monoids import monoid_opcodes
from ..options import Options
from .expanders import apply, compare, expanded, expands, index_type
from .sorting import ascending_by_first

FLAT_SCATTER = {
    "update_window_dims": (),
    "inserted_window_dims": (0,),
    "scatter_dims_to_operand_dims": (0,),
    "index_vector_dim": 1,
}


def is_flat_scatter(op: Instruction) -> bool:
    return op.attr("backend_config") == marks.FLAT


def flat_scatter(
    b: Builder,
    arrays: Sequence[Instruction],
    places: Instruction,
    updates: Sequence[Instruction],
    combiner: Computation,
    unique: bool,
    options: Options,
) -> list[Instruction]:
    """Fold each update into the element at its row-major place; -1 drops it.

    Atomics serve where order cannot matter. Otherwise a stable sort brings each place's updates
    together.
    """
    flat = [b.reshape(x, [x.shape.size]) for x in (*arrays, places, *updates)]
    count, element = len(arrays), arrays[0].shape.type
    commutes = count == 1 and element.bits <= 64 and monoid_opcodes(combiner) is not None
    rounds = element.is_float or element.is_complex
    ordered = not unique and (
        not commutes or options.scatter == "sorted" or (options.deterministic and rounds)
    )
    if ordered:
        comparator = ascending_by_first([x.shape.type for x in flat[count:]])
        together = b.op("sort", *flat[count:], dimensions=[0], to_apply=comparator, is_stable=True)
        flat[count:] = b.leaves(expanded(b, together, options))
    flags = {"unique_indices": unique, "indices_are_sorted": ordered, "backend_config": marks.FLAT}
    result = b.op("scatter", *flat, to_apply=combiner, **{**FLAT_SCATTER, **flags})
    return [b.reshape(leaf, x.shape.dims) for leaf, x in zip(b.leaves(result), arrays, strict=True)]


def _is_one_hot(op: Instruction) -> bool:
    """Say whether a scatter puts one element into each row of a freshly filled array."""
    x, *_, update = op.operands
    rows = math.prod(x.shape.dims[axis] for axis in op.attr("input_batching_dims"))
    is_simple = len(op.operands) == 3 and len(op.attr("to_apply").instructions) <= 3
    return is_simple and x.opcode == "broadcast" and update.shape.size == rows


def _one_hot(b: Builder, op: Instruction, places: Instruction, updates: Instruction) -> Instruction:
    """Rewrite such a scatter, as in a loss's gradient, as elementwise ops that can be fused."""
    x, dims = op.operands[0], op.shape.dims
    pairs = zip(
        op.attr("scatter_indices_batching_dims"), op.attr("input_batching_dims"), strict=True
    )
    axes = [axis for _, axis in sorted(pairs)]
    places, updates = (
        b.broadcast(b.reshape(y, [dims[axis] for axis in axes]), dims, axes)
        for y in (places, updates)
    )
    own_place = b.reshape(b.iota(places.shape.type, [op.shape.size], 0), dims)
    combined = b.op("map", x, updates, dimensions=range(len(dims)), to_apply=op.attr("to_apply"))
    return b.op("select", b.compare(own_place, "EQ", places), combined, x)


@expands("scatter")
def _flatten_scatter(b: Builder, op: Instruction, options: Options) -> Instruction:
    count = len(op.operands) // 2
    arrays, indices, updates = op.operands[:count], op.operands[count], op.operands[count + 1 :]
    dims, vector, window_axes = (
        arrays[0].shape.dims,
        op.attr("index_vector_dim"),
        op.attr("update_window_dims"),
    )
    batch = [size for axis, size in enumerate(indices.shape.dims) if axis != vector]
    window = [updates[0].shape.dims[axis] for axis in window_axes]
    dropped = op.attr("inserted_window_dims") + op.attr("input_batching_dims")
    kept = [axis for axis in range(len(dims)) if axis not in dropped]
    strides = [arrays[0].shape.with_dims(dims[axis + 1 :]).size for axis in range(len(dims))]
    element = index_type(arrays[0].shape.size)
    first, fits = b.full(0, Shape(element, tuple(batch))), b.full(True, Shape(PRED, tuple(batch)))
    for n, axis in enumerate(op.attr("scatter_dims_to_operand_dims")):
        start = (
            b.reshape(b.slice(indices, vector, n, n + 1), batch)
            if vector < indices.shape.rank
            else indices
        )
        # Seen as unsigned, a negative start is too large.
        limit = dims[axis] - (window[kept.index(axis)] if axis in kept else 1)
        fits = apply(b, "and", fits, compare(b, b.convert(b.convert(start, S64), U64), "LE", limit))
        first = apply(
            b, "add", first, apply(b, "multiply", b.convert(start, element), strides[axis])
        )
    for axis, paired in zip(
        op.attr("input_batching_dims"), op.attr("scatter_indices_batching_dims"), strict=True
    ):
        own = b.iota(element, batch, paired if paired < vector else paired - 1)
        first = apply(b, "add", first, apply(b, "multiply", own, strides[axis]))
    places = b.broadcast(first, batch + window, range(len(batch)))
    for n, axis in enumerate(kept):
        offsets = b.iota(element, batch + window, len(batch) + n)
        places = apply(b, "add", places, apply(b, "multiply", offsets, strides[axis]))
    places = apply(
        b,
        "select",
        b.broadcast(fits, batch + window, range(len(batch))),
        places,
        b.constant(-1, element),
    )
    order = [axis for axis in range(updates[0].shape.rank) if axis not in window_axes] + list(
        window_axes
    )
    unique = op.attr("unique_indices") or first.shape.size == 1
    rows = [b.transpose(update, order) for update in updates]
    if _is_one_hot(op):
        return _one_hot(b, op, places, rows[0])
    return b.one_or_tuple(
        flat_scatter(b, arrays, places, rows, op.attr("to_apply"), unique, options)
    )
