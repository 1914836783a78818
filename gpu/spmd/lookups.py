"""One device's share of the ops whose places are known only at run time."""

from collections.abc import Sequence
from typing import Any

from ...ir import Builder, Instruction
from ...ir.builder import scalar_computation
from ...ir.types import PRED, S64, U64
from ..lower.expanders import apply, compare, window_at
from .local import Share, shares
from .resharding import resharded
from .rules import combiner
from .tilings import WHOLE


def _signed(b: Builder, index: Instruction) -> Instruction:
    if index.shape.type is U64:
        index = apply(b, "minimum", index, S64.limits[1])
    return b.convert(index, S64)


def _starts(b: Builder, given: Sequence[Instruction], limits: Sequence[int]) -> list[Instruction]:
    """Clamped scalars, whichever way they were written."""
    if given and given[0].shape.dims:
        given = [b.reshape(b.slice(given[0], 0, n, n + 1), ()) for n in range(len(limits))]
    return [apply(b, "clamp", 0, _signed(b, x), n) for x, n in zip(given, limits, strict=True)]


def _is_below(b: Builder, index: Instruction, limit: Instruction | int) -> Instruction:
    return b.op("and", compare(b, index, "GE", 0), compare(b, index, "LT", limit))


def _local_sizes(s: Share, name: str) -> dict[str, Any]:
    dims, batching = s.operands[0].shape.dims, s.op.attr("operand_batching_dims")
    taken = {link.axis for link in s.links(0) if link.loop < s.rule.rank}.difference(batching)
    return s.changed(name, 0, lambda link, n: dims[link.axis] if link.axis in taken else n)


@shares("dynamic-slice")
def _dynamic_slice(s: Share) -> Instruction:
    b, dims, sizes = s.b, s.rule.operands[0].dims, _local_sizes(s, "dynamic_slice_sizes")
    if s.partial == WHOLE:
        return s.copy(**sizes)
    limits = [size - taken for size, taken in zip(dims, s.op.shape.dims, strict=True)]
    starts, is_here = _starts(b, s.operands[1:], limits), b.constant(True)
    for link in (link for link in s.links(0) if link.loop >= s.rule.rank):
        offset = s.ex.offset(s.work[link.loop], dims[link.axis])
        starts[link.axis] = b.op("subtract", starts[link.axis], offset)
        is_here = b.op("and", is_here, _is_below(b, starts[link.axis], s.trips(link)))
    s.operands[1:] = starts
    return s.picked(s.copy(**sizes), b.broadcast(is_here, s.shape.dims))


@shares("dynamic-update-slice")
def _dynamic_update_slice(s: Share) -> Instruction:
    """Each device writes back a window that it has read, with its part of the update in it."""
    b, (x, update), (dims, sizes) = s.b, s.operands[:2], (y.dims for y in s.rule.operands[:2])
    cut = [axis for axis, split in enumerate(s.work) if split != WHOLE and sizes[axis] < dims[axis]]
    if not cut:
        return s.copy()
    starts = _starts(b, s.operands[2:], [a - n for a, n in zip(dims, sizes, strict=True)])
    masks = {}
    for axis in cut:
        tile, length = x.shape.dims[axis], min(sizes[axis], x.shape.dims[axis])
        first = b.op("subtract", starts[axis], s.ex.offset(s.work[axis], dims[axis]))
        starts[axis] = apply(b, "clamp", 0, first, tile - length)
        skipped = b.op("subtract", starts[axis], first)
        masks[axis] = _is_below(b, apply(b, "add", b.iota(S64, [length], 0), skipped), sizes[axis])
        margins = [(length, length, 0) if d == axis else (0, 0, 0) for d in range(len(dims))]
        padded = b.op("pad", update, b.constant(0, x.shape.type), padding=margins)
        update = window_at(b, padded, axis, apply(b, "add", skipped, length), length)
    old = b.op("dynamic-slice", x, *starts, dynamic_slice_sizes=update.shape.dims)
    for axis, mask in masks.items():
        update = b.op("select", b.broadcast(mask, old.shape.dims, [axis]), update, old)
    s.operands[1:] = [update, *starts]
    return s.copy()


class _Vectors:
    """The index vectors of a gather or a scatter, of which some components lead to split axes."""

    def __init__(self, s: Share, n: int, axes: Sequence[int]) -> None:
        b, x, self.s, self.axes = s.b, s.operands[n], s, axes
        self.axis, self.tiling = s.op.attr("index_vector_dim"), s.rule.operand_tiling(0, s.work)
        dims = x.shape.dims + (1,) * (self.axis == x.shape.rank)
        self.indices = _signed(b, b.reshape(x, dims))

    def spread(self, components: Sequence[int] | Instruction) -> Instruction:
        b = self.s.b
        row = components if isinstance(components, Instruction) else b.constant(components, S64)
        return b.broadcast(row, self.indices.shape.dims, [self.axis])

    def local(self, low: int, highs: Sequence[int]) -> Instruction:
        """Clamped, and then counted from the start of this device's tile."""
        s, b, dims = self.s, self.s.b, self.s.rule.operands[0].dims
        offsets = [b.reshape(s.ex.offset(self.tiling[a], dims[a]), [1]) for a in self.axes]
        clamped = apply(b, "clamp", low, self.indices, self.spread(highs))
        return b.op("subtract", clamped, self.spread(b.op("concatenate", *offsets, dimensions=[0])))


def _unpromised(s: Share) -> dict[str, Any]:
    """Drop a promise about indices, which need not hold of a tile's padding or after clamping."""
    return {name: False for name in ("indices_are_sorted", "unique_indices") if s.op.attr(name)}


@shares("gather")
def _gather(s: Share) -> Instruction:
    b, dims, axes = s.b, s.rule.operands[0].dims, s.op.attr("start_index_map")
    s.fill(0, None)
    changes = _local_sizes(s, "slice_sizes") | _unpromised(s)
    if s.partial == WHOLE:
        return s.copy(**changes)
    vectors, sizes = _Vectors(s, 1, axes), s.op.attr("slice_sizes")
    looked_up = {link.axis: s.trips(link) for link in s.links(0) if link.loop >= s.rule.rank}
    vectors.tiling = tuple(x if a in looked_up else WHOLE for a, x in enumerate(vectors.tiling))
    s.operands[1] = vectors.local(0, [dims[axis] - max(sizes[axis], 1) for axis in axes])
    limits = vectors.spread([looked_up.get(axis) or dims[axis] for axis in axes])
    every = {"dimensions": [vectors.axis], "to_apply": scalar_computation("and", PRED)}
    is_here = b.op("reduce", _is_below(b, s.operands[1], limits), b.constant(True), **every)
    batch = [axis for axis in range(s.shape.rank) if axis not in s.op.attr("offset_dims")]
    return s.picked(s.copy(**changes), b.broadcast(is_here, s.shape.dims, batch))


@shares("scatter")
def _scatter(s: Share) -> Instruction:
    b, count, dims = s.b, len(s.operands) // 2, s.rule.operands[0].dims
    axes, shared = s.op.attr("scatter_dims_to_operand_dims"), s.links(len(s.operands) - 1)
    looked_up = set(axes).difference(link.loop for link in shared)
    if any(s.work[axis] != WHOLE for axis in looked_up):
        vectors = _Vectors(s, count, axes)
        vectors.tiling = tuple(x if a in looked_up else WHOLE for a, x in enumerate(vectors.tiling))
        s.operands[count] = vectors.local(-1, [dims[axis] for axis in axes])
    if s.partial == WHOLE:
        return s.copy(**_unpromised(s))
    (opcode,), first, tiling = combiner(s.op.attr("to_apply")) or [], s.operands[0], s.tiling
    s.operands[0] = b.broadcast(s.identity(opcode, 0), first.shape.dims)
    s.fill(2, s.identity(opcode, 0))
    (total,) = s.totals([s.copy(**_unpromised(s))], [opcode])
    return b.op(opcode, resharded(s.ex, first, s.op.shape, tiling, s.tiling), total)
