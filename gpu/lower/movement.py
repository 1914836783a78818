"""Data movement, which follows the indexing maps, and the ops that read nothing."""

import numpy as np

from ...ir import Builder, Instruction
from ...ir.types import S32, S64
from ..analysis.indexing import Indices, linearize
from ..analysis.maps import MOVES
from ..codegen.code import holds
from ..codegen.elements import Elements, emits
from ..codegen.scalars import converted, ctype, literal
from ..options import Options
from .expanders import expanded, expands

_MOST_JOINED = 16


@emits("constant")
def _constant(e: Elements, op: Instruction, index: Indices) -> str:
    # Only scalars are fused; an array gets here from inside a reducer.
    values = [literal(op.shape.type, value) for value in np.ravel(op.attr("value"))]
    if len(values) == 1:
        return e.let(op.shape.type, values[0])
    table = e.code.fresh("table")
    e.code.line(f"const {ctype(op.shape.type)} {table}[] = {{{', '.join(values)}}};")
    return e.let(op.shape.type, f"{table}[{linearize(index, op.shape.dims)}]")


@emits("iota")
def _iota(e: Elements, op: Instruction, index: Indices) -> str:
    count = index[op.attr("iota_dimension")]
    source = S64 if count.wide else S32
    return e.let(op.shape.type, converted(source, op.shape.type, e.let(source, str(count))))


@emits("reshape")
def _reshape(e: Elements, op: Instruction, index: Indices) -> str:
    return e.at_position(op.operands[0], linearize(index, op.shape.dims))


@emits(" ".join(MOVES))
def _moved(e: Elements, op: Instruction, index: Indices) -> str:
    reads = MOVES[op.opcode](op, index, e)
    if reads and not holds(reads[-1].guards):
        return e.read(reads[-1])
    (result,) = e.variables([op.shape.type])
    for read in reads:
        with e.code.when(holds(read.guards)):
            e.code.assign([result], [e.read(read)])
    return result


@expands("concatenate")
def _join_in_stages(b: Builder, op: Instruction, options: Options) -> Instruction | None:
    """Bounds the branches that one element passes through, and a kernel's arguments."""
    if len(op.operands) <= _MOST_JOINED:
        return None
    groups = [op.operands[n : n + _MOST_JOINED] for n in range(0, len(op.operands), _MOST_JOINED)]
    parts = [b.op("concatenate", *group, dimensions=op.attr("dimensions")) for group in groups]
    return expanded(b, b.op("concatenate", *parts, dimensions=op.attr("dimensions")), options)


@expands("shuffle")
def _rotate(b: Builder, op: Instruction, _: Options) -> Instruction:
    (x,) = op.operands
    for axis, shift in zip(op.attr("dimensions"), op.attr("shifts"), strict=True):
        size = x.shape.dims[axis]
        if cut := shift % size:
            parts = b.slice(x, axis, cut, size), b.slice(x, axis, 0, cut)
            x = b.op("concatenate", *parts, dimensions=[axis])
    return x
