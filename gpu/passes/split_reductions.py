"""Splits a long reduction with few results in two, so that the first half fills the GPU."""

import math

from ...ir import Builder, Instruction, Module
from ...ir.rewrite import rewrite_module
from ..cost import LAUNCH_SECONDS
from ..lower.expanders import pad_axis
from ..lower.monoids import identity, monoid_opcodes
from ..maps import reduced_length, reduces_minor_axis
from ..options import Options
from ..targets import WARP, Target

_BLOCKS_PER_MULTIPROCESSOR = 4
_BLOCK_SHARE = 2
"""One block can draw about this many times a multiprocessor's share of the bandwidth."""
_WORTH_LAUNCHES = 3
"""A split adds a launch, and may keep a softmax or a norm from being one kernel."""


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


def split_reductions(module: Module, options: Options) -> Module:
    def rewrite(b: Builder, op: Instruction) -> Instruction | None:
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
