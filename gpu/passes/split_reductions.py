"""Splits a long reduction with few results in two, so that the first half fills the GPU."""

import math

from ...ir import Builder, Instruction, Module
from ...ir.rewrite import rewrite_module
from ..lower.expanders import pad_axis
from ..lower.monoids import identity, monoid_opcodes
from ..lower.reduction import reduced_length, reduces_minor_axis
from ..options import Options

_ENOUGH_BLOCKS = 256


def _part_length(op: Instruction) -> int:
    outputs, length = op.shape.leaves()[0].size, reduced_length(op)
    blocks, shortest = (outputs, 8192) if reduces_minor_axis(op) else (math.ceil(outputs / 32), 256)
    if blocks >= _ENOUGH_BLOCKS:
        return length
    target = max(shortest, length * blocks // (4 * _ENOUGH_BLOCKS))
    return 1 << target.bit_length() - 1


def split_reductions(module: Module, options: Options) -> Module:
    def rewrite(b: Builder, op: Instruction) -> Instruction | None:
        opcodes = (
            op.opcode == "reduce"
            and op.operands[0].shape.size
            and monoid_opcodes(op.attr("to_apply"))
        )
        if not opcodes:
            return None
        length, part = reduced_length(op), options.split_length or _part_length(op)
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
