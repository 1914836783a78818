"""Splits a long reduction or a deep dot with few results in two, so that it fills the GPU."""

import math

from ...ir import Builder, Instruction, Module
from ...ir.builder import scalar_computation
from ...ir.ops.linalg import dot_axes
from ...ir.rewrite import rewrite_module
from ...ir.types import PRED
from ..analysis.maps import reduced_length, reduces_minor_axis
from ..analysis.monoids import identity, monoid_opcodes
from ..analysis.products import FULL_PRECISION, TF32_ALGORITHM, contraction_of, may_use_tf32
from ..lower.expanders import pad_axis
from ..options import Options
from ..schemes.cost import LAUNCH_SECONDS
from ..targets import WARP, Target

_BLOCKS_PER_MULTIPROCESSOR = 4
_BLOCK_SHARE = 2
"""One block can draw about this many times a multiprocessor's share of the bandwidth."""
_WORTH_LAUNCHES = 3
"""A split adds a launch, and may keep a softmax or a norm from being one kernel."""
_DOT_TILE, _SHALLOWEST_DOT, _FEWEST_DOT_PARTS = 64, 1024, 4


def _part_length(op: Instruction, target: Target) -> int:
    outputs, length = op.shape.leaves()[0].size, reduced_length(op)
    blocks, shortest = (
        (outputs, 8192) if reduces_minor_axis(op) else (math.ceil(outputs / WARP), 256)
    )
    busy = min(1, _BLOCK_SHARE * blocks / target.multiprocessors)
    seconds = sum(x.shape.nbytes for x in op.operands) / target.memory_bandwidth
    if seconds / busy - seconds <= _WORTH_LAUNCHES * LAUNCH_SECONDS:
        return length
    wanted = _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors
    return 1 << max(shortest, length * blocks // wanted).bit_length() - 1


def _dot_parts(op: Instruction, extent: int, options: Options) -> int:
    """Return how many parts to make of a contracting dimension of this extent."""
    if part := options.split_length:
        return extent // part if extent % part == 0 else 1
    batches, rows, columns, depth = contraction_of(op).sizes
    tiles = batches * math.ceil(rows / _DOT_TILE) * math.ceil(columns / _DOT_TILE)
    most = min(2 * options.machine.multiprocessors // tiles, depth // _SHALLOWEST_DOT)
    return next(
        (parts for parts in range(most, _FEWEST_DOT_PARTS - 1, -1) if extent % parts == 0), 1
    )


def _split_dot(b: Builder, op: Instruction, options: Options) -> Instruction | None:
    """The parts become a new first batch dimension, over which the sums are then added."""
    axes, element = [dot_axes(op, side) for side in range(2)], contraction_of(op).accumulator
    extents = [op.operands[0].shape.dims[axis] for axis in axes[0][2]]
    if not extents or element is PRED or not op.shape.size:
        return None
    chosen = extents.index(max(extents))
    if (parts := _dot_parts(op, extents[chosen], options)) < 2:
        return None
    operands, numbers = [], {}
    for name, x, (batch, _, inner) in zip(("lhs", "rhs"), op.operands, axes, strict=True):
        axis, dims = inner[chosen], x.shape.dims
        operands.append(b.reshape(x, [*dims[:axis], parts, dims[axis] // parts, *dims[axis + 1 :]]))
        numbers[f"{name}_batch_dims"] = [axis, *(n + (n > axis) for n in batch)]
        numbers[f"{name}_contracting_dims"] = [n + (n >= axis) for n in inner]
    precision = (
        {"algorithm": TF32_ALGORITHM}
        if may_use_tf32(op, options.tf32)
        else {"operand_precision": FULL_PRECISION}
    )
    partial = b.op("dot", *operands, result_type=element, **numbers, **precision)
    add = scalar_computation("add", element)
    total = b.op("reduce", partial, b.constant(0, element), dimensions=[0], to_apply=add)
    return b.convert(total, op.shape.type)


def split_reductions(module: Module, options: Options) -> Module:
    def rewrite(b: Builder, op: Instruction) -> Instruction | None:
        if op.opcode == "dot":
            return _split_dot(b, op, options)
        opcodes = (
            op.opcode == "reduce"
            and op.operands[0].shape.size
            and monoid_opcodes(op.attr("to_apply"))
        )
        if not opcodes:
            return None
        length, part = reduced_length(op), options.split_length or _part_length(op, options.machine)
        if length <= (part if options.split_length else 2 * part):
            return None
        reduced, dims, count = (
            sorted(op.attr("dimensions")),
            list(op.shape.leaves()[0].dims),
            math.ceil(length / part),
        )
        kept = [axis for axis in range(op.operands[0].shape.rank) if axis not in reduced]
        order, axis = (kept + reduced, len(dims)) if reduces_minor_axis(op) else (reduced + kept, 0)
        arrays, neutrals = [], []
        for x, opcode in zip(op.operands, opcodes, strict=False):
            neutral = identity(opcode, x.shape.type)
            flat = b.reshape(b.transpose(x, order), [*dims[:axis], length, *dims[axis:]])
            arrays.append(
                b.reshape(
                    pad_axis(b, flat, axis, count * part, neutral),
                    [*dims[:axis], count, part, *dims[axis:]],
                )
            )
            neutrals.append(b.constant(neutral, x.shape.type))
        partial = b.op(
            "reduce", *arrays, *neutrals, dimensions=[axis + 1], to_apply=op.attr("to_apply")
        )
        return b.copy(op, [*b.leaves(partial), *op.operands[len(arrays) :]], dimensions=(axis,))

    return rewrite_module(module, rewrite)
