"""The special dots become plain ones, and factorisations of narrow floats work in f32."""

from typing import Any

from ...ir import Builder, Instruction, WindowDim
from ...ir.attributes import Sparsity
from ...ir.builder import scalar_computation
from ...ir.ops.linalg import dot_axes, ragged_axes, scale_blocks, side_config
from ...ir.types import F32, PRED, S64
from ..analysis.products import FULL_PRECISION, contraction_of, product_type
from ..codegen.scalars import is_narrow_float
from ..options import Options
from .expanders import able_to_hold_zero, apply, compare, expands

_LONG_VECTOR = 32


def _dot_numbers(op: Instruction) -> dict[str, Any]:
    names = (f"{side}_{kind}_dims" for side in ("lhs", "rhs") for kind in ("batch", "contracting"))
    return {name: op.attr(name) for name in names} | {"operand_precision": FULL_PRECISION}


@expands("dot")
def _vector_product(b: Builder, op: Instruction, options: Options) -> Instruction | None:
    """A product with a long vector is bound by memory, which suits the reduction emitters."""
    product = contraction_of(op)
    _, rows, columns, depth = product.sizes
    if (
        options.matmul
        or min(rows, columns) > 1
        or depth < _LONG_VECTOR
        or product.accumulator is PRED
    ):
        return None
    matrix = int(columns > 1)
    (x, vector), element = op.operands[:: -1 if matrix else 1], product.accumulator
    (batch, free, inner), (own_batch, own_free, own_inner) = (
        dot_axes(op, matrix),
        dot_axes(op, 1 - matrix),
    )
    vector = b.reshape(
        b.transpose(vector, own_batch + own_inner + own_free),
        [x.shape.dims[a] for a in batch + inner],
    )
    terms = b.op(
        "multiply",
        b.convert(x, element),
        b.broadcast(b.convert(vector, element), x.shape.dims, batch + inner),
    )
    total = b.op(
        "reduce",
        terms,
        b.constant(0, element),
        dimensions=inner,
        to_apply=scalar_computation("add", element),
    )
    kept = sorted(batch + free)
    return b.convert(
        b.reshape(b.transpose(total, map(kept.index, batch + free)), op.shape.dims), op.shape.type
    )


@expands("scaled-dot")
def _scaled_dot(b: Builder, op: Instruction, _: Options) -> Instruction:
    element, scaled = product_type(op.shape.type, *(x.shape.type for x in op.operands)), []
    for x, scale in zip(op.operands[:2], op.operands[2:], strict=True):
        counts = [1] * x.shape.rank if scale.shape.size == 1 else scale.shape.dims
        blocks = [
            n
            for size, count in zip(x.shape.dims, counts, strict=True)
            for n in (count, size // count)
        ]
        spread = b.broadcast(
            b.reshape(b.convert(scale, element), counts), blocks, range(0, len(blocks), 2)
        )
        scaled.append(b.op("multiply", b.convert(x, element), b.reshape(spread, x.shape.dims)))
    return b.op("dot", *scaled, shape=op.shape, **_dot_numbers(op))


def _interleaved(
    b: Builder, x: Instruction, axis: int, count: int, copies: int, run: int
) -> Instruction:
    """Along `axis`, each element `run` times over, and each `count` of those `copies` times."""
    before, size, after = x.shape.dims[:axis], x.shape.dims[axis], x.shape.dims[axis + 1 :]
    dims = (*before, size // count, copies, count, run, *after)
    kept = [d for d in range(len(dims)) if d not in (axis + 1, axis + 3)]
    spread = b.broadcast(b.reshape(x, [dims[d] for d in kept]), dims, kept)
    return b.reshape(spread, (*before, size * copies * run, *after))


def _per_element(b: Builder, op: Instruction, side: int, x: Instruction) -> Instruction:
    for axis, (block, stride, step) in enumerate(scale_blocks(op, side)):
        size = op.operands[side].shape.dims[axis]
        used = b.slice(x, axis, 0, -(-size // block))
        x = b.slice(_interleaved(b, used, axis, stride // step, block // step, step), axis, 0, size)
    return x


def _densified(b: Builder, sparse: Sparsity, slots: Instruction, x: Instruction) -> Instruction:
    axis, stride, group = sparse.dimension, sparse.stride, sparse.sparsity[1]
    x, slots = (_interleaved(b, v, axis, stride, group, 1) for v in (x, b.convert(slots, S64)))
    slot = apply(b, "remainder", apply(b, "divide", b.iota(S64, x.shape.dims, axis), stride), group)
    return apply(b, "select", compare(b, slots, "EQ", slot), x, 0)


@expands("dot-general")
def _dot_general(b: Builder, op: Instruction, _: Options) -> Instruction:
    slots = [sparse.idx for sparse in op.attr("sparsity_config")]
    numbers = {n: x for n, x in enumerate(op.operands) if n not in slots}
    element = product_type(op.shape.type, *(x.shape.type for x in numbers.values()))
    wide = {n: b.convert(x, element) for n, x in numbers.items()}
    for side in (0, 1):
        if scaling := side_config(op, "block_scaling_config", side):
            for opcode, n in (("subtract", scaling.zero_idx), ("multiply", scaling.scale_idx)):
                if n:
                    wide[side] = b.op(opcode, wide[side], _per_element(b, op, side, wide[n]))
        if sparse := side_config(op, "sparsity_config", side):
            wide[side] = _densified(b, sparse, op.operands[sparse.idx], wide[side])
    return b.op("dot", wide[0], wide[1], shape=op.shape, **_dot_numbers(op))


@expands("ragged-dot")
def _ragged_dot(b: Builder, op: Instruction, _: Options) -> Instruction:
    lhs, rhs, sizes = op.operands
    (mode, leading), (batch, free, inner) = ragged_axes(op), dot_axes(op, 0)
    if mode == "batch":
        return b.op("dot", lhs, rhs, shape=op.shape, **_dot_numbers(op))
    sizes, groups, last = b.convert(sizes, S64), sizes.shape.dims[-1], sizes.shape.rank - 1
    if groups == 0:
        return b.full(0, op.shape)
    window = [*[WindowDim(1)] * last, WindowDim(groups, low=groups - 1)]
    ends = b.op(
        "reduce-window",
        sizes,
        b.constant(0, S64),
        window=window,
        to_apply=scalar_computation("add", S64),
    )
    starts, (ragged,) = b.op("subtract", ends, sizes), op.attr("lhs_ragged_dims")

    def only_group(
        x: Instruction, group: int, axis_of: dict[int, int], otherwise: Any
    ) -> Instruction:
        """Keep the elements of one group. `axis_of` maps axes of the lhs to those of `x`."""
        position, tests = b.iota(S64, x.shape.dims, axis_of[ragged]), []
        for limits, direction in ((starts, "GE"), (ends, "LT")):
            limit = b.reshape(b.slice(limits, last, group, group + 1), sizes.shape.dims[:-1])
            tests.append(
                compare(
                    b,
                    position,
                    direction,
                    b.broadcast(limit, x.shape.dims, [axis_of[a] for a in leading[:last]]),
                )
            )
        return apply(b, "select", b.op("and", *tests), x, otherwise)

    if mode == "contracting":
        lhs, rhs = able_to_hold_zero(b, lhs), able_to_hold_zero(b, rhs)
        rhs_batch, _free, rhs_inner = dot_axes(op, 1)
        on_left = {axis: axis for axis in range(lhs.shape.rank)}
        on_right = dict(zip(batch + inner, rhs_batch + rhs_inner, strict=True))
        one = op.shape.with_dims(op.shape.dims[1:])
        products = [
            b.op(
                "dot",
                only_group(lhs, g, on_left, 0),
                only_group(rhs, g, on_right, 0),
                shape=one,
                **_dot_numbers(op),
            )
            for g in range(groups)
        ]
        return b.op(
            "concatenate", *(b.reshape(p, (1, *one.dims)) for p in products), dimensions=[0]
        )
    result, (group_axis,) = b.full(0, op.shape), op.attr("rhs_group_dims")
    on_result = {axis: n for n, axis in enumerate(batch + free)}
    for g in range(groups):
        product = b.op(
            "dot",
            lhs,
            b.slice(rhs, group_axis, g, g + 1),
            result_type=op.shape.type,
            **_dot_numbers(op),
        )
        result = only_group(b.reshape(product, op.shape.dims), g, on_result, result)
    return result


@expands("cholesky triangular-solve")
def _factor_in_f32(b: Builder, op: Instruction, _: Options) -> Instruction | None:
    if not is_narrow_float(op.shape.type):
        return None
    return b.convert(
        b.op(op.opcode, *(b.convert(x, F32) for x in op.operands), **op.attributes), op.shape.type
    )
