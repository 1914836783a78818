"""The indexing maps of static data movement."""

import numpy as np

from ...ir import Builder, Instruction
from ...ir.types import S32, S64
from ..emit.code import within
from ..emit.elements import Elements, emits
from ..emit.scalars import converted, ctype, literal
from ..indexing import Indices, linearize, placed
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


@emits("broadcast")
def _broadcast(e: Elements, op: Instruction, index: Indices) -> str:
    return e.at(op.operands[0], tuple(index[axis] for axis in op.attr("dimensions")))


@emits("reshape")
def _reshape(e: Elements, op: Instruction, index: Indices) -> str:
    return e.at_position(op.operands[0], linearize(index, op.shape.dims))


@emits("transpose")
def _transpose(e: Elements, op: Instruction, index: Indices) -> str:
    return e.at(op.operands[0], placed(len(index), (op.attr("dimensions"), index)))


@emits("reverse")
def _reverse(e: Elements, op: Instruction, index: Indices) -> str:
    axes, dims = op.attr("dimensions"), op.shape.dims
    return e.at(
        op.operands[0],
        tuple(i * -1 + (dims[d] - 1) if d in axes else i for d, i in enumerate(index)),
    )


@emits("slice")
def _slice(e: Elements, op: Instruction, index: Indices) -> str:
    ranges = zip(index, op.attr("slice"), strict=True)
    return e.at(op.operands[0], tuple(i * stride + start for i, (start, _, stride) in ranges))


def undilated(
    shifted: Indices, steps: list[int], dims: tuple[int, ...]
) -> tuple[list[str], Indices]:
    """For an index into an array spread out by `steps`: when it hits an element, and which."""
    conditions, source = [], []
    for i, step, size in zip(shifted, steps, dims, strict=True):
        gap = i % step
        conditions += [within(i, (size - 1) * step + 1), f"{gap} == 0" if gap.high else ""]
        source.append(i // step)
    return conditions, tuple(source)


@emits("pad")
def _pad(e: Elements, op: Instruction, index: Indices) -> str:
    (x, value), padding = op.operands, op.attr("padding")
    shifted = tuple(i - low for i, (low, _, _) in zip(index, padding, strict=True))
    conditions, source = undilated(
        shifted, [interior + 1 for _, _, interior in padding], x.shape.dims
    )
    if not any(conditions):
        return e.at(x, source)
    (result,) = e.variables([op.shape.type], [e.at(value)])
    with e.code.when(*conditions):
        e.code.assign([result], [e.at(x, source)])
    return result


@emits("concatenate")
def _concatenate(e: Elements, op: Instruction, index: Indices) -> str:
    (axis,), start, parts = op.attr("dimensions"), 0, []
    for x in op.operands:
        own, size = index[axis] - start, x.shape.dims[axis]
        if size and own.high >= 0 and own.low < size:
            parts.append((x, within(own, size), (*index[:axis], own, *index[axis + 1 :])))
        start += size
    if len(parts) == 1:
        return e.at(parts[0][0], parts[0][2])
    (result,) = e.variables([op.shape.type])
    for x, condition, source in parts:
        with e.code.when(condition):
            e.code.assign([result], [e.at(x, source)])
    return result


@expands("concatenate")
def _join_in_stages(b: Builder, op: Instruction, options: Options) -> Instruction | None:
    """Bounds the branches that one element passes through, and a kernel's arguments."""
    if len(op.operands) <= _MOST_JOINED:
        return None
    groups = [op.operands[n : n + _MOST_JOINED] for n in range(0, len(op.operands), _MOST_JOINED)]
    parts = [b.op("concatenate", *group, dimensions=op.attr("dimensions")) for group in groups]
    return expanded(b, b.op("concatenate", *parts, dimensions=op.attr("dimensions")), options)
