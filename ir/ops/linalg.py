"""Products, factorisations and transforms."""

from typing import Any

from ..module import Instruction
from ..shapes import Shape
from ..types import F32, F64, ElementType, complex_of
from .rule import (
    UNDECLARED,
    RuleError,
    declared_array,
    require,
    require_axes,
    require_equal,
    require_kind,
    rule,
    shapes_of,
    windowed_dims,
)

_DOT = """lhs_batch_dims lhs_contracting_dims rhs_batch_dims rhs_contracting_dims
    operand_precision algorithm"""


def dot_axes(op: Instruction, side: int) -> tuple[tuple[int, ...], ...]:
    """Return the batch, free and contracting axes of the left (0) or right (1) operand."""
    prefix = ("lhs", "rhs")[side]
    batch, contracting = op.attr(f"{prefix}_batch_dims"), op.attr(f"{prefix}_contracting_dims")
    taken = batch + contracting + (op.attr("rhs_group_dims") if side else ())
    rank = op.operands[side].shape.rank
    require_axes(f"the {prefix} batch and contracting dimensions", taken, rank)
    return batch, tuple(axis for axis in range(rank) if axis not in taken), contracting


def _product_type(op: Instruction) -> ElementType:
    if op.shape is not UNDECLARED:
        return declared_array(op).type
    order = ["pred", "unsigned", "signed", "float", "complex"]
    return max((s.type for s in shapes_of(op)[:2]), key=lambda t: (order.index(t.kind), t.bits))


def side_config(op: Instruction, name: str, side: int) -> Any:
    """Return the left (0) or right (1) factor's scaling or sparsity config, or None."""
    return next((c for c in op.attr(name) if c.side == ("lhs", "rhs")[side]), None)


def _dense_dims(op: Instruction, side: int) -> list[int]:
    dims = list(op.operands[side].shape.dims)
    if sparse := side_config(op, "sparsity_config", side):
        require_axes("the sparse dimension", [sparse.dimension], len(dims))
        kept, group = (*sparse.sparsity, 0, 0)[:2]
        require(0 < kept < group and sparse.stride > 0, "sparsity must be nxm, with 0 < n < m")
        require(dims[sparse.dimension] % sparse.stride == 0, "the stride must divide its dimension")
        dims[sparse.dimension] = dims[sparse.dimension] * group // kept
    return dims


@rule("dot", 2, optional=_DOT)
def _dot(op: Instruction) -> Shape:
    lhs, rhs = (
        [[dims[axis] for axis in axes] for axes in dot_axes(op, side)]
        for side, dims in enumerate([_dense_dims(op, 0), _dense_dims(op, 1)])
    )
    require_equal("the rhs batch sizes", rhs[0], lhs[0])
    require_equal("the rhs contracting sizes", rhs[2], lhs[2])
    return Shape(_product_type(op), (*lhs[0], *lhs[1], *rhs[1]))


@rule("scaled-dot", 4, optional=_DOT)
def _scaled_dot(op: Instruction) -> Shape:
    shapes = shapes_of(op)
    for shape, scale in zip(shapes[:2], shapes[2:], strict=True):
        blocks = zip(shape.dims, scale.dims, strict=False)
        divides = scale.rank == shape.rank and all(n and size % n == 0 for size, n in blocks)
        require(divides or scale.size == 1, f"scale {scale} does not divide {shape} into blocks")
    return _dot(op)


def scale_blocks(op: Instruction, side: int) -> list[tuple[int, int, int]]:
    """Return, for each axis of a scaled factor, a block's size and its runs' stride and length."""
    config = side_config(op, "block_scaling_config", side)
    dims, counts = op.operands[side].shape.dims, op.operands[config.scale_idx].shape.dims
    require_equal("the rank of the scales", len(counts), len(dims))
    lists = config.block_sizes, config.strides, config.steps
    require(all(len(x) in (0, len(dims)) for x in lists), "blocks need an entry per dimension")
    blocks = []
    for axis, (size, count) in enumerate(zip(dims, counts, strict=True)):
        block, stride, step = (x[axis] if x else 0 for x in lists)
        require(block or size % (count or 1) == 0, f"{count} scales do not divide {size} elements")
        block = block or max(size // (count or 1), 1)
        require(block > 0 and block * count >= size, f"{count} blocks of {block} are too few")
        stride, step = stride or 1, step or 1
        tiles = min(stride, step) > 0 and block % step == stride % step == 0
        require(
            tiles and (stride == step or size % (block // step * stride) == 0),
            f"runs of {step}, {stride} apart, do not make blocks of {block} out of {size} elements",
        )
        blocks.append((block, stride, step))
    return blocks


@rule("dot-general", (2, None), optional=f"{_DOT} block_scaling_config sparsity_config")
def _dot_general(op: Instruction) -> Shape:
    scalings, sparsities = op.attr("block_scaling_config"), op.attr("sparsity_config")
    named = [n for c in scalings for n in (c.scale_idx, c.zero_idx) if n is not None]
    named += [-1 if c.idx is None else c.idx for c in sparsities]
    require_equal("the operands that it names", sorted(named), list(range(2, len(op.operands))))
    shapes = shapes_of(op)
    for side in (0, 1):
        if scaling := side_config(op, "block_scaling_config", side):
            scale_blocks(op, side)
            zeros, scales = shapes[scaling.zero_idx or scaling.scale_idx], shapes[scaling.scale_idx]
            require_equal("the zero points' dimensions", zeros.dims, scales.dims)
        if sparse := side_config(op, "sparsity_config", side):
            require_kind("the slots", shapes[sparse.idx].type, "signed unsigned")
            if sparse.sparsity[0] == 1:
                require_equal("the slots' dimensions", shapes[sparse.idx].dims, shapes[side].dims)
    return _dot(op)


def ragged_axes(op: Instruction) -> tuple[str, tuple[int, ...]]:
    """Return which kind of lhs axis is ragged, and the lhs axes that group_sizes may start with."""
    (ragged,), (batch, free, contracting) = op.attr("lhs_ragged_dims"), dot_axes(op, 0)
    if ragged in batch:
        return "batch", batch[: batch.index(ragged)]
    mode, axes = ("free", free) if ragged in free else ("contracting", contracting)
    return mode, batch + axes[: axes.index(ragged)]


@rule("ragged-dot", 3, "lhs_ragged_dims", f"{_DOT} rhs_group_dims")
def _ragged_dot(op: Instruction) -> Shape:
    lhs, rhs, sizes = shapes_of(op)
    require_equal("the number of ragged dimensions", len(op.attr("lhs_ragged_dims")), 1)
    require_axes("lhs_ragged_dims", op.attr("lhs_ragged_dims"), lhs.rank)
    require_kind("group_sizes", sizes.type, "signed unsigned")
    require(sizes.dims, "group_sizes must not be a scalar")
    result, (mode, leading) = _dot(op), ragged_axes(op)
    if sizes.rank > 1:
        expected = tuple(lhs.dims[axis] for axis in leading)
        require_equal("the leading dimensions of group_sizes", sizes.dims[:-1], expected)
    groups = tuple(rhs.dims[axis] for axis in op.attr("rhs_group_dims"))
    require_equal("the sizes of rhs_group_dims", groups, sizes.dims[-1:] if mode == "free" else ())
    return result.with_dims((sizes.dims[-1], *result.dims)) if mode == "contracting" else result


@rule(
    "convolution",
    (2, None),
    "dim_labels",
    """window feature_group_count batch_group_count operand_precision algorithm convolution_kind
    sparsity_config block_scaling_config""",
)
def _convolution(op: Instruction) -> Shape:
    if op.attr("sparsity_config") or op.attr("block_scaling_config"):  # No executor runs these.
        return declared_array(op)
    require(len(op.operands) == 2, f"takes 2 operands, not {len(op.operands)}")
    lhs, rhs = shapes_of(op)
    labels, window = op.attr("dim_labels"), op.attr("window")
    require("?" not in labels, "dim_labels must label every dimension")
    if {lhs.rank, rhs.rank, *map(len, labels)} != {len(window) + 2}:
        raise RuleError(f"dim_labels and a window of rank {len(window)} do not fit {lhs} and {rhs}")
    batch, features, *spatial = (lhs.dims[axis] for axis in labels.input)
    inputs, outputs, *kernel = (rhs.dims[axis] for axis in labels.kernel)
    feature_groups, batch_groups = op.attr("feature_group_count"), op.attr("batch_group_count")
    require(min(feature_groups, batch_groups) == 1, "one group count must be 1, the other positive")
    require_equal("the input's features", features, inputs * feature_groups)
    require(batch % batch_groups == 0, "batch_group_count must divide the batch")
    require(
        outputs % (feature_groups * batch_groups) == 0, "groups must divide the output features"
    )
    require_equal("the window's size", [w.size for w in window], kernel)
    sizes = [batch // batch_groups, outputs, *windowed_dims(spatial, window)]
    by_axis = sorted(zip(labels.output, sizes, strict=True))
    return Shape(_product_type(op), tuple(size for _, size in by_axis))


def _square(shape: Shape) -> int:
    require_kind("the matrix", shape.type, "float complex")
    require(shape.rank >= 2 and shape.dims[-1] == shape.dims[-2], f"{shape} is not square")
    return shape.dims[-1]


@rule("cholesky", 1, optional="lower")
def _cholesky(op: Instruction) -> Shape:
    _square(op.operands[0].shape)
    return op.operands[0].shape


@rule("triangular-solve", 2, optional="left_side lower unit_diagonal transpose_a")
def _triangular_solve(op: Instruction) -> Shape:
    a, b = shapes_of(op)
    order = _square(a)
    require_equal("the rank of b", b.rank, a.rank)
    matrix = (order, b.dims[-1]) if op.attr("left_side") else (b.dims[-2], order)
    require_equal("b", b, a.with_dims((*a.dims[:-2], *matrix)))
    return b


@rule("fft", 1, "fft_type fft_length")
def _fft(op: Instruction) -> Shape:
    shape, kind, lengths = op.operands[0].shape, op.attr("fft_type"), op.attr("fft_length")
    require(
        1 <= len(lengths) <= min(3, shape.rank), "fft_length must have 1 to 3 of the dimensions"
    )
    require(min(lengths) >= 0, "fft_length must not be negative")
    batch, halved = (
        shape.dims[: -len(lengths)],
        (*lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1),
    )
    if kind == "RFFT":
        require(shape.type in (F32, F64), f"RFFT takes f32 or f64, not {shape.type}")
    else:
        require_kind("the operand", shape.type, "complex")
    transformed = shape.dims[-len(lengths) :]
    require_equal("the transformed dimensions", transformed, halved if kind == "IRFFT" else lengths)
    if kind == "RFFT":
        return Shape(complex_of(shape.type), batch + halved)
    return Shape(shape.type.component if kind == "IRFFT" else shape.type, batch + lengths)
