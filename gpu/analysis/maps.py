"""Indexing maps: which elements of its operands one element of an op's result comes from.

The emitters follow them to write code, and the planner to see what that code would do.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ...ir import Instruction, WindowDim
from ...ir.ops.elementwise import is_elementwise
from ...ir.registry import registrar
from .indexing import ZERO, Index, Indices, delinearize, linearize, placed, unflatten

Guards = tuple[tuple[Index, int], ...]
"""Pairs of an index and a size. They hold if each index is in [0, size)."""


@dataclass(frozen=True, slots=True)
class Read:
    """An element of an operand, which is read only where the guards hold."""

    operand: Instruction
    index: Indices = ()
    guards: Guards = ()
    peer: Index | None = None
    """For a collective, the place in the replica group of the device that has the element."""

    @property
    def position(self) -> Index:
        return linearize(self.index, self.operand.shape.dims)


class Offsets(Protocol):
    def start(self, read: Read, limit: int) -> Index:
        """An offset from memory, clamped to [0, limit]."""
        ...


class Symbols(Offsets, Protocol):
    def step(self, *sizes: int) -> Index:
        """A position that runs over an array of these sizes."""
        ...


MOVES: dict[str, Callable[[Instruction, Indices, Offsets], list[Read]]] = {}
"""The maps of ops whose element is that of the last read whose guards hold."""
MAPS: dict[str, Callable[[Instruction, Indices, Symbols], list[Read]]] = {}
_moves, maps = registrar(MOVES), registrar(MAPS)


def keeps_position(op: Instruction) -> bool:
    """Say whether each element comes from the same row-major position, or from a scalar."""
    return op.opcode in ("reshape", "map") or is_elementwise(op)


def reads_of(op: Instruction, index: Indices, symbols: Symbols) -> list[Read]:
    """The reads for one element, but for those of offsets, which go through `symbols`."""
    if known := MOVES.get(op.opcode) or MAPS.get(op.opcode):
        return known(op, index, symbols)
    return [Read(x, index if x.shape.dims else ()) for x in op.operands]


@_moves("broadcast")
def _broadcast(op: Instruction, index: Indices, _: Offsets) -> list[Read]:
    return [Read(op.operands[0], tuple(index[axis] for axis in op.attr("dimensions")))]


@maps("reshape")
def _reshape(op: Instruction, index: Indices, _: Symbols) -> list[Read]:
    (x,) = op.operands
    return [Read(x, delinearize(linearize(index, op.shape.dims), x.shape.dims))]


@_moves("transpose")
def _transpose(op: Instruction, index: Indices, _: Offsets) -> list[Read]:
    return [Read(op.operands[0], placed(len(index), (op.attr("dimensions"), index)))]


def mirrored(op: Instruction, index: Indices) -> Indices:
    """The map of a reverse, which is its own inverse."""
    axes, dims = op.attr("dimensions"), op.shape.dims
    return tuple(i * -1 + (dims[d] - 1) if d in axes else i for d, i in enumerate(index))


@_moves("reverse")
def _reverse(op: Instruction, index: Indices, _: Offsets) -> list[Read]:
    return [Read(op.operands[0], mirrored(op, index))]


@_moves("slice")
def _slice(op: Instruction, index: Indices, _: Offsets) -> list[Read]:
    ranges = zip(index, op.attr("slice"), strict=True)
    return [Read(op.operands[0], tuple(i * stride + start for i, (start, _, stride) in ranges))]


def _undilated(shifted: Indices, steps: list[int], dims: Sequence[int]) -> tuple[Guards, Indices]:
    """Say when an index into an array dilated by `steps` hits an element, and which one."""
    guards, source = [], []
    for i, step, size in zip(shifted, steps, dims, strict=True):
        guards += [(i, (size - 1) * step + 1), (i % step, 1)]
        source.append(i // step)
    return tuple(guards), tuple(source)


@_moves("pad")
def _pad(op: Instruction, index: Indices, _: Offsets) -> list[Read]:
    (x, value), padding = op.operands, op.attr("padding")
    shifted = tuple(i - low for i, (low, _, _) in zip(index, padding, strict=True))
    guards, source = _undilated(shifted, [interior + 1 for _, _, interior in padding], x.shape.dims)
    return [Read(value), Read(x, source, guards)]


@_moves("concatenate")
def _concatenate(op: Instruction, index: Indices, _: Offsets) -> list[Read]:
    (axis,), start, reads = op.attr("dimensions"), 0, []
    for x in op.operands:
        own, size = index[axis] - start, x.shape.dims[axis]
        if size and own.high >= 0 and own.low < size:
            reads.append(Read(x, (*index[:axis], own, *index[axis + 1 :]), ((own, size),)))
        start += size
    return reads


@maps("bitcast-convert")
def _bitcast_convert(op: Instruction, index: Indices, symbols: Symbols) -> list[Read]:
    (x,) = op.operands
    if x.shape.rank > op.shape.rank:
        return [Read(x, (*index, symbols.step(x.shape.dims[-1])))]
    return [Read(x, index[: x.shape.rank])]


def clamped_starts(
    symbols: Offsets, starts: Sequence[Instruction], dims: Sequence[int], sizes: Sequence[int]
) -> list[Index]:
    """Return where a window of `sizes` begins. `starts` are scalars, or one vector."""
    result = []
    for axis, (extent, size) in enumerate(zip(dims, sizes, strict=True)):
        is_vector = bool(starts[0].shape.dims)
        read = Read(starts[0], (Index(constant=axis),)) if is_vector else Read(starts[axis])
        result.append(symbols.start(read, extent - size) if extent > size else ZERO)
    return result


@_moves("dynamic-slice")
def _dynamic_slice(op: Instruction, index: Indices, symbols: Offsets) -> list[Read]:
    x, *starts = op.operands
    offsets = clamped_starts(symbols, starts, x.shape.dims, op.shape.dims)
    return [Read(x, tuple(i + offset for i, offset in zip(index, offsets, strict=True)))]


@maps("dynamic-update-slice")
def _dynamic_update_slice(op: Instruction, index: Indices, symbols: Symbols) -> list[Read]:
    x, update, *starts = op.operands
    offsets = clamped_starts(symbols, starts, x.shape.dims, update.shape.dims)
    inner = tuple(i - offset for i, offset in zip(index, offsets, strict=True))
    return [Read(x, index), Read(update, inner, tuple(zip(inner, update.shape.dims, strict=True)))]


@_moves("gather")
def _gather(op: Instruction, index: Indices, symbols: Offsets) -> list[Read]:
    x, indices = op.operands
    vector, offset_dims = op.attr("index_vector_dim"), op.attr("offset_dims")
    batch = [i for axis, i in enumerate(index) if axis not in offset_dims]
    dropped = op.attr("collapsed_slice_dims") + op.attr("operand_batching_dims")
    offsets = iter(index[axis] for axis in offset_dims)
    source = [ZERO if axis in dropped else next(offsets) for axis in range(x.shape.rank)]
    for n, axis in enumerate(op.attr("start_index_map")):
        at = (*batch[:vector], Index(constant=n), *batch[vector:])[: indices.shape.rank]
        limit = x.shape.dims[axis] - max(1, op.attr("slice_sizes")[axis])
        source[axis] += symbols.start(Read(indices, at), limit)
    for axis, paired in zip(
        op.attr("operand_batching_dims"), op.attr("start_indices_batching_dims"), strict=True
    ):
        source[axis] = batch[paired if paired < vector else paired - 1]
    return [Read(x, tuple(source))]


def reduced_length(op: Instruction) -> int:
    return math.prod(op.operands[0].shape.dims[axis] for axis in op.attr("dimensions"))


def reduces_minor_axis(op: Instruction) -> bool:
    real = [axis for axis, size in enumerate(op.operands[0].shape.dims) if size > 1]
    return not real or real[-1] in op.attr("dimensions")


def reduced_index(op: Instruction, output: Index, step: Index) -> Indices:
    """A reduce's operand index, for a position among the kept axes and one among the others."""
    dims, reduced = op.operands[0].shape.dims, sorted(op.attr("dimensions"))
    kept = [axis for axis in range(len(dims)) if axis not in reduced]
    return placed(len(dims), unflatten(output, dims, kept), unflatten(step, dims, reduced))


def _folded(op: Instruction, index: Indices, guards: Guards = ()) -> list[Read]:
    count = len(op.operands) // 2
    return [Read(x, index, guards) for x in op.operands[:count]] + [
        Read(init) for init in op.operands[count:]
    ]


def reduced_reads(op: Instruction, output: Index, step: Index) -> list[Read]:
    return _folded(op, reduced_index(op, output, step))


@maps("reduce")
def _reduce(op: Instruction, index: Indices, symbols: Symbols) -> list[Read]:
    output = linearize(index, op.shape.leaves()[0].dims)
    sizes = (op.operands[0].shape.dims[axis] for axis in sorted(op.attr("dimensions")))
    return reduced_reads(op, output, symbols.step(*sizes))


def window_source(
    window: Sequence[WindowDim],
    output: Sequence[Index],
    offsets: Sequence[Index],
    dims: Sequence[int],
) -> tuple[Guards, Indices]:
    """When a window position holds an element and not padding, and which element."""
    places = zip(window, output, offsets, strict=True)
    shifted = tuple(o * w.stride + k * w.window_dilation - w.low for w, o, k in places)
    return _undilated(shifted, [w.base_dilation for w in window], dims)


@maps("reduce-window")
def _reduce_window(op: Instruction, index: Indices, symbols: Symbols) -> list[Read]:
    window = op.attr("window")
    sizes = [w.size for w in window]
    offsets = delinearize(symbols.step(*sizes), sizes)
    guards, source = window_source(window, index, offsets, op.operands[0].shape.dims)
    return _folded(op, source, guards)


@maps("all-gather")
def _all_gather(op: Instruction, index: Indices, _: Symbols) -> list[Read]:
    (axis,), (x,) = op.attr("dimensions"), op.operands
    size = x.shape.dims[axis]
    own = (*index[:axis], index[axis] % size, *index[axis + 1 :])
    return [Read(x, own, peer=index[axis] // size)]
