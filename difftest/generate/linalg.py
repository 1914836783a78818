"""Steps for products, factorisations and transforms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import ConvDims, Instruction, Shape
from ...ir.attributes import BlockScaling, Raw, Sparsity
from ...ir.types import C128, F32, F64, TYPES, ElementType, complex_of
from ...ref.numerics import convert
from .choices import grouped
from .draft import Draft, generates
from .movement import divisor
from .reduction import window_dim
from .relatives import partner
from .swarm import ANY, INTEGER

_ALGORITHMS = """f32_f32_f32 tf32_tf32_f32 tf32_tf32_f32_x3 bf16_bf16_f32 bf16_bf16_f32_x3
    bf16_bf16_f32_x6 bf16_bf16_f32_x9""".split()


@grouped
def _result_type(d: Draft, element: ElementType) -> ElementType:
    """Draws the result's type, which is the operands' or a wider one of the same kind."""
    wider = [t for t in TYPES.values() if t.kind == element.kind and t.bits > max(element.bits, 8)]
    if not d.chance(0.75 if element.bits < 16 else 0.25):
        return element
    return d.any_element([element.name, *[t.name for t in wider] * 4])


def _precision(d: Draft) -> dict[str, Any]:
    return {"operand_precision": Raw("{highest,highest}")} if d.chance(0.1) else {}


def _dot_precision(d: Draft, *types: ElementType) -> dict[str, Any]:
    if set(types) == {F32} and d.chance(0.15):
        return {"algorithm": Raw(f"dot_{d.pick(_ALGORITHMS)}")}
    return _precision(d)


@grouped
def _laid_out(
    d: Draft, element: ElementType, *groups: Sequence[int]
) -> tuple[Instruction, list[list[int]]]:
    """An operand with these groups of dimensions in some order, and each group's axes."""
    sizes = [size for group in groups for size in group]
    places = d.shuffled(range(len(sizes))) if d.chance(0.6) else list(range(len(sizes)))
    remaining = iter(places)
    operand = d.like(Shape(element, tuple(sizes[places.index(axis)] for axis in range(len(sizes)))))
    return operand, [[next(remaining) for _ in group] for group in groups]


@grouped
def _dot_operands(
    d: Draft, element: ElementType, groups: Sequence[int] = (), least: int = 0
) -> tuple[Instruction, Instruction, dict[str, Any]]:
    batch = d.dims(d.pick([least, least, 1, 2]), 6)
    inner = d.dims(d.pick([least, 1, 1, 1, 1, 2]), 300 if d.chance(0.15) else 70)
    rows, columns = (
        d.dims(d.pick([least, 1, 1, 1, 2]), 70 // (1 + 2 * (math.prod(batch) > 1)))
        for _ in range(2)
    )
    lhs, (lhs_batch, lhs_inner, _) = _laid_out(d, element, batch, inner, rows)
    rhs, (rhs_batch, rhs_inner, _, rhs_groups) = _laid_out(
        d, element, batch, inner, columns, groups
    )
    numbers = {
        "lhs_batch_dims": lhs_batch,
        "lhs_contracting_dims": lhs_inner,
        "rhs_batch_dims": rhs_batch,
        "rhs_contracting_dims": rhs_inner,
    }
    return lhs, rhs, numbers | ({"rhs_group_dims": rhs_groups} if groups else {})


@grouped
def _dot_with(d: Draft, x: Instruction) -> tuple[Instruction, Instruction, dict[str, Any]]:
    """Draws operands of which one is `x` itself, so that its producer can fold into the dot."""
    dims, axes = x.shape.dims, d.shuffled(range(x.shape.rank))
    count = d.pick([1, 1, 1, 1, 1, 0, 2])
    inner, batch = axes[:count], d.subset(axes[count:], 0.3)
    rows = math.prod(dims[axis] for axis in axes[count:])
    if d.chance(0.2) and rows * rows <= d.room():
        other, other_batch, other_inner = partner(d, x), batch, inner
    else:
        most = min(d.room(70), 2 * d.room() // max(rows, 1), 32 * d.room() // max(x.shape.size, 1))
        columns = d.dims(d.pick([0, 1, 1, 1, 2]), most)
        other, (other_batch, other_inner, _) = _laid_out(
            d, x.shape.type, [dims[n] for n in batch], [dims[n] for n in inner], columns
        )
    sides = d.shuffled([(x, batch, inner), (other, other_batch, other_inner)])
    numbers = {}
    for side, (_, batch_axes, inner_axes) in zip(("lhs", "rhs"), sides, strict=True):
        numbers |= {f"{side}_batch_dims": batch_axes, f"{side}_contracting_dims": inner_axes}
    return sides[0][0], sides[1][0], numbers


@generates("dot")
def _dot(d: Draft, opcode: str) -> None:
    if d.usually(0.75 if d.pool or d.swarm.growth > 1 else 0.3):
        lhs, rhs, numbers = _dot_with(d, d.operand(rank=1, most=min(d.room(), 1 << 18)))
    else:
        lhs, rhs, numbers = _dot_operands(d, d.element())
    element = _result_type(d, lhs.shape.type)
    precision = _dot_precision(d, lhs.shape.type, rhs.shape.type, element)
    d.keep(d.b.op(opcode, lhs, rhs, result_type=element, **numbers, **precision))


@generates("scaled-dot")
def _scaled_dot(d: Draft, opcode: str) -> None:
    lhs, rhs, numbers = _dot_operands(d, d.element("float"), least=1)
    scales = [
        d.like(
            Shape(
                d.element("float"),
                tuple(
                    d.pick([n for n in (1, 2, 4, size) if n and size % n == 0])
                    for size in x.shape.dims
                ),
            )
        )
        for x in (lhs, rhs)
    ]
    d.keep(d.b.op(opcode, lhs, rhs, *scales, result_type=F32, **numbers))


@generates("dot-general")
def _dot_general(d: Draft, opcode: str) -> None:
    """Draws a depth of `count` blocks. Each side may store only a part, and scale each block."""
    element, operands, extra = d.element("float"), [], []
    count, block, group = (d.pick(sizes) for sizes in ([1, 2, 4], [1, 2, 4], [2, 4]))
    scalings, sparsities, inner = [], [], [d.below(2), d.below(2)]
    for side, axis in zip(("lhs", "rhs"), inner, strict=True):
        is_sparse, free = d.chance(0.4), d.integer(1, 9)
        stored = block * (1 if is_sparse else group)
        dims, counts = ((n, free) if axis == 0 else (free, n) for n in (count * stored, count))
        operands.append(d.like(Shape(element, dims)))
        if not is_sparse or d.chance(0.5):
            first, has_zeros = 2 + len(extra), d.chance(0.3)
            extra += [d.like(Shape(d.element("float"), counts)) for _ in range(1 + has_zeros)]
            scaling = BlockScaling(side, first, first + 1 if has_zeros else None)
            if d.chance(0.3):
                step = d.pick([1, stored])
                strides, steps = ((n, 0) if axis == 0 else (0, n) for n in (count * step, step))
                scaling = scaling._replace(strides=strides, steps=steps)
            scalings.append(scaling)
        if is_sparse:
            stride = d.pick([1, count])
            sparsities.append(Sparsity(side, (1, group), axis, stride, 2 + len(extra)))
            slots = [d.below(group) for _ in range(math.prod(dims))]
            extra.append(d.b.constant(np.reshape(slots, dims), "s8"))
    configs = {"block_scaling_config": scalings, "sparsity_config": sparsities}
    numbers = {"lhs_contracting_dims": inner[:1], "rhs_contracting_dims": inner[1:]}
    given: dict[str, Any] = {name: sides for name, sides in configs.items() if sides} | numbers
    d.keep(d.b.op(opcode, *operands, *extra, result_type=F32, **given))


@generates("ragged-dot")
def _ragged_dot(d: Draft, opcode: str) -> None:
    element, groups = d.element(f"{INTEGER} float"), d.integer(1, 3)
    mode = d.pick(["free", "free", "contracting", "batch"])
    lhs, rhs, numbers = _dot_operands(d, element, [groups] * (mode == "free"), least=1)
    batch, inner = numbers["lhs_batch_dims"], numbers["lhs_contracting_dims"]
    axes = {"batch": batch, "contracting": inner}.get(mode) or [
        a for a in range(lhs.shape.rank) if a not in batch + inner
    ]
    position = d.below(len(axes))
    leading = (
        [lhs.shape.dims[a] for a in batch * (mode != "batch") + axes[:position]]
        if d.chance(0.5)
        else []
    )
    extent = lhs.shape.dims[axes[position]]
    cuts = np.sort(
        np.reshape(
            [d.integer(0, extent) for _ in range(math.prod(leading) * groups)],
            (*leading, groups),
        )
    )
    if mode == "batch":
        cuts[..., -1] = extent
    sizes = d.given([np.diff(cuts, prepend=0).astype(d.pick([np.int32, np.int64]))])
    d.keep(
        d.b.op(
            opcode,
            lhs,
            rhs,
            sizes,
            lhs_ragged_dims=[axes[position]],
            result_type=_result_type(d, element),
            **numbers,
        )
    )


@grouped
def _convolved(d: Draft) -> tuple[Instruction, list[int]]:
    """An input, with its batch, feature and spatial axes."""
    kinds, most = ANY.removeprefix("pred "), min(d.room(1024), 1 << 15)
    if d.usually(0.6 * bool(d.pool)):
        x = d.operand(kinds, rank=2, most=most)
        return x, d.shuffled(range(x.shape.rank))
    spatial = d.dims(d.pick([0, 1, 1, 2, 2, 2, 3]), most // 16)
    features = d.size(8) * d.pick([1, 1, 2, 3])
    x, (axes,) = _laid_out(d, d.element(kinds), [d.size(4), features, *spatial])
    if d.chance(0.3):  # Channels last, which libraries have kernels for.
        x = d.like(x.shape.with_dims([x.shape.dims[axes[0]], *spatial, features]))
        axes = [0, x.shape.rank - 1, *range(1, x.shape.rank - 1)]
    return x, axes


@generates("convolution")
def _convolution(d: Draft, opcode: str) -> None:
    x, x_axes = _convolved(d)
    element, (batch, features, *spatial) = x.shape.type, (x.shape.dims[n] for n in x_axes)
    by_batch = d.chance(0.25)
    grouped = batch if by_batch else features
    groups = d.pick([1, divisor(d, grouped, 16), divisor(d, grouped, 16)])
    inputs = features if by_batch else features // groups
    outputs = d.size(17 if d.chance(0.3) and x.shape.size < 1024 else 4)
    widest = 9 if len(spatial) == 1 else 3
    with d.group():
        window = [
            window_dim(d, n, widest=widest)._replace(reversed=d.chance(0.15)) for n in spatial
        ]
    kernel, (kernel_axes,) = _laid_out(
        d, element, [inputs, outputs * groups, *(w.size for w in window)]
    )
    output_axes = d.shuffled(x_axes) if d.chance(0.6) else x_axes
    counts: dict[str, Any] = {"batch_group_count" if by_batch else "feature_group_count": groups}
    d.keep(
        d.b.op(
            opcode,
            x,
            kernel,
            window=window,
            dim_labels=ConvDims(tuple(x_axes), tuple(kernel_axes), tuple(output_axes)),
            result_type=_result_type(d, element),
            **counts,
            **_precision(d),
        )
    )


def _dominant_matrices(d: Draft, element: ElementType) -> Instruction:
    """Draws a well conditioned Hermitian matrix, with noise in the triangle that is not read."""
    order, generator = (
        d.size(min(d.room(40), 130) if d.chance(0.2) or d.swarm.growth > 1 else 8),
        d.choices.generator(),
    )
    dims = (*d.dims(d.pick([0, 0, 1, 2]), 4), order, order)
    values = generator.uniform(-1, 1, dims) + 1j * generator.uniform(-1, 1, dims) * ~np.eye(
        order, dtype=bool
    )
    return d.given([convert(values / max(1, order) + 3 * np.eye(order), element)])


@generates("cholesky triangular-solve")
def _triangular(d: Draft, opcode: str) -> None:
    a = _dominant_matrices(d, d.element("float complex", lambda t: t.bits >= 16))
    if opcode == "cholesky":
        d.keep(d.b.op(opcode, a, lower=d.chance(0.5)))
        return
    *batch, order, _ = a.shape.dims
    flags: dict[str, Any] = {
        name: d.chance(0.5) for name in ("left_side", "lower", "unit_diagonal")
    }
    sides = d.like(
        a.shape.with_dims([*batch, *[order, d.size()][:: 1 if flags["left_side"] else -1]])
    )
    d.keep(
        d.b.op(
            opcode,
            a,
            sides,
            transpose_a=d.pick(["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]),
            **flags,
        )
    )


@generates("fft")
def _fft(d: Draft, opcode: str) -> None:
    kind, rank = d.pick(["FFT", "IFFT", "RFFT", "IRFFT"]), d.pick([1, 1, 1, 2, 3])
    lengths = (
        [d.pick([37, 64, 66, 67, 100])] if rank == 1 and d.chance(0.2) else list(d.dims(rank, 64))
    )
    real = F64 if d.chance(0.5 * (C128 in d.swarm.types)) else F32
    stored = [*lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1] if kind == "IRFFT" else lengths
    x = d.like(
        Shape(
            real if kind == "RFFT" else complex_of(real),
            (*d.dims(d.integer(0, 2), 6), *stored),
        )
    )
    d.keep(d.b.op(opcode, x, fft_type=kind, fft_length=lengths))
