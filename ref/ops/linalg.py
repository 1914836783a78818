"""Products, factorisations and Fourier transforms."""

import math
from typing import Any

import numpy as np

from ...ir import Instruction
from ...ir.attributes import Sparsity
from ...ir.ops.linalg import dot_axes, ragged_axes, scale_blocks, side_config
from ...ir.types import PRED, complex_of
from ..interpreter import Interpreter, evaluates
from ..numerics import Array, accumulator_type, convert, type_of, widest
from ..windows import output_size, taps
from .indexing import as_index


def _promoted(op: Instruction, *factors: Array) -> list[Array]:
    if op.shape.type is PRED:
        return [convert(x, PRED) for x in factors]
    wide = accumulator_type(op.shape.type, *map(type_of, factors))
    return [convert(x, wide) for x in factors]


def _matmul(a: Array, b: Array) -> Array:
    if a.dtype.kind == "i" and a.size and b.size:
        largest = float(np.abs(widest(a)).max()) * float(np.abs(widest(b)).max())
        # These integers are exact in f64, for which there is a fast routine.
        if largest * a.shape[-1] < 2.0**53:
            return (widest(a) @ widest(b)).astype(np.int64)
    if a.dtype.kind in "fc" and a.shape[-1] == 1:
        return a * b  # BLAS may skip a zero factor here, and so lose the NaN of 0 * inf.
    return a @ b


def contract(op: Instruction, lhs: Array, rhs: Array) -> Array:
    """Return the dot of two arrays of one type, by the dimension numbers of `op`."""
    (lhs_batch, lhs_free, lhs_inner), (rhs_batch, rhs_free, rhs_inner) = (
        dot_axes(op, 0),
        dot_axes(op, 1),
    )
    lhs = lhs.transpose(lhs_batch + lhs_inner + lhs_free)
    rhs = rhs.transpose(rhs_batch + rhs_inner + rhs_free + op.attr("rhs_group_dims"))
    split, shared = len(lhs_batch), len(lhs_batch + lhs_inner)
    extent = [min(pair) for pair in zip(lhs.shape[:shared], rhs.shape[:shared], strict=True)]
    batch, inner = math.prod(extent[:split]), math.prod(extent[split:])
    a, b = (
        x[(*map(slice, extent), ...)].reshape(batch, inner, math.prod(x.shape[shared:]))
        for x in (lhs, rhs)
    )
    dims = (*extent[:split], *lhs.shape[shared:], *rhs.shape[shared : shared + len(rhs_free)])
    return _matmul(a.swapaxes(1, 2), b).reshape(dims)


@evaluates("dot")
def _dot(_: Interpreter, op: Instruction, lhs: Array, rhs: Array) -> Array:
    return convert(contract(op, *_promoted(op, lhs, rhs)), op.shape.type)


def block_scales(scale: Array, dims: tuple[int, ...]) -> Array:
    """Return one scale for each element."""
    if scale.size == 1:
        return scale.reshape(())
    for axis, size in enumerate(dims):
        scale = np.repeat(scale, size // scale.shape[axis], axis)
    return scale


@evaluates("scaled-dot")
def _scaled_dot(_: Interpreter, op: Instruction, *operands: Array) -> Array:
    lhs, rhs, lhs_scale, rhs_scale = _promoted(op, *operands)
    lhs, rhs = lhs * block_scales(lhs_scale, lhs.shape), rhs * block_scales(rhs_scale, rhs.shape)
    return convert(contract(op, lhs, rhs), op.shape.type)


def per_element(op: Instruction, side: int, per_block: Array) -> Array:
    """Return the scale or the zero point of each element of a dot-general's factor."""
    for axis, (block, stride, step) in enumerate(scale_blocks(op, side)):
        k = np.arange(op.operands[side].shape.dims[axis])
        interleaved = stride // step
        per_block = per_block.take(
            k // (block * interleaved) * interleaved + k % stride // step, axis
        )
    return per_block


def densified(sparse: Sparsity, slots: Array, x: Array) -> Array:
    """Each stored element goes to its slot in its group, and the other slots hold zero."""
    group, stride, axis = sparse.sparsity[1], sparse.stride, sparse.dimension
    k = np.arange(x.shape[axis] * group)
    stored, slot = k // (group * stride) * stride + k % stride, k // stride % group
    filled = as_index(slots).take(stored, axis) == slot.reshape(-1, *[1] * (x.ndim - 1 - axis))
    return np.where(filled, x.take(stored, axis), np.zeros((), x.dtype))


def value_operands(op: Instruction) -> list[int]:
    """Return the operands of a dot-general that hold numbers, and not a sparse factor's slots."""
    slots = [sparse.idx for sparse in op.attr("sparsity_config")]
    return [n for n in range(len(op.operands)) if n not in slots]


@evaluates("dot-general")
def _dot_general(_: Interpreter, op: Instruction, *operands: Array) -> Array:
    numbers = value_operands(op)
    wide = dict(zip(numbers, _promoted(op, *(operands[n] for n in numbers)), strict=True))
    for side in (0, 1):
        if scaling := side_config(op, "block_scaling_config", side):
            if scaling.zero_idx:
                wide[side] = wide[side] - per_element(op, side, wide[scaling.zero_idx])
            wide[side] = wide[side] * per_element(op, side, wide[scaling.scale_idx])
        if sparse := side_config(op, "sparsity_config", side):
            wide[side] = densified(sparse, operands[sparse.idx], wide[side])
    return convert(contract(op, wide[0], wide[1]), op.shape.type)


def _group_masks(op: Instruction, dims: tuple[int, ...], sizes: Array) -> list[Array]:
    """Return each group's mask of the elements of the lhs. Each mask broadcasts to the lhs."""
    axes = (*(ragged_axes(op)[1] if sizes.ndim > 1 else ()), *op.attr("lhs_ragged_dims"))
    ends = np.cumsum(as_index(sizes), -1)[..., None]
    position = np.arange(dims[axes[-1]])
    inside = (position >= ends - as_index(sizes)[..., None]) & (position < ends)
    placed = [dims[axis] if axis in axes else 1 for axis in range(len(dims))]
    return [m.transpose(np.argsort(axes)).reshape(placed) for m in np.moveaxis(inside, -2, 0)]


def ragged_contract(op: Instruction, lhs: Array, rhs: Array, sizes: Array) -> Array:
    mode, (batch, free, inner) = ragged_axes(op)[0], dot_axes(op, 0)
    if mode == "batch":
        return contract(op, lhs, rhs)
    result, zero = np.zeros(op.shape.dims, lhs.dtype), np.zeros((), lhs.dtype)
    for group, mask in enumerate(_group_masks(op, lhs.shape, sizes)):
        if mode == "free":
            product = contract(op, lhs, rhs.take([group], op.attr("rhs_group_dims")[0]))
            rows = [mask.shape[axis] for axis in batch + free]
            rows += [1] * (result.ndim - len(rows))
            result = np.where(mask.transpose(batch + free + inner).reshape(rows), product, result)
        else:
            rhs_batch, rhs_free, rhs_inner = dot_axes(op, 1)
            shared = [mask.shape[axis] for axis in batch + inner] + [1] * len(rhs_free)
            rhs_mask = mask.transpose(batch + inner + free).reshape(shared)
            rhs_mask = rhs_mask.transpose(np.argsort(rhs_batch + rhs_inner + rhs_free))
            result[group] = contract(op, np.where(mask, lhs, zero), np.where(rhs_mask, rhs, zero))
    return result


@evaluates("ragged-dot")
def _ragged_dot(_: Interpreter, op: Instruction, lhs: Array, rhs: Array, sizes: Array) -> Array:
    lhs, rhs = _promoted(op, lhs, rhs)
    return convert(ragged_contract(op, lhs, rhs, sizes), op.shape.type)


def convolve(op: Instruction, x: Array, kernel: Array) -> Array:
    """Return the convolution of two arrays of one type, by the attributes of `op`."""
    labels, window = op.attr("dim_labels"), op.attr("window")
    feature_groups, batch_groups = op.attr("feature_group_count"), op.attr("batch_group_count")
    groups = feature_groups * batch_groups
    x = np.moveaxis(x.transpose(labels.input), 1, -1)
    kernel = np.moveaxis(kernel.transpose(labels.kernel), (0, 1), (-2, -1))
    kernel = np.flip(kernel, tuple(axis for axis, w in enumerate(window) if w.reversed))
    batch, spatial = x.shape[0] // batch_groups, x.shape[1:-1]
    inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
    # Both become [group, …, features].
    x = np.moveaxis(x.reshape(batch_groups, batch, *spatial, feature_groups, inputs), -2, 0)
    x = x.reshape(groups, batch, *spatial, inputs)
    kernel = np.moveaxis(kernel.reshape(*kernel.shape[:-1], groups, outputs), -2, 0)
    dims = list(map(output_size, spatial, window))
    result = np.zeros((groups, batch, *dims, outputs), x.dtype)
    every = slice(None)
    for offsets, places, sources in taps(spatial, window):
        patch = x[every, every, *sources]
        rows = patch.reshape(groups, math.prod(patch.shape[1:-1]), inputs)
        product = _matmul(rows, kernel[every, *offsets])
        result[every, every, *places] += product.reshape(*patch.shape[:-1], outputs)
    result = np.moveaxis(result, (0, -1), (1, 2)).reshape(batch, groups * outputs, *dims)
    return result.transpose(np.argsort(labels.output))


@evaluates("convolution")
def _convolution(_: Interpreter, op: Instruction, x: Array, kernel: Array) -> Array:
    return convert(convolve(op, *_promoted(op, x, kernel)), op.shape.type)


def adjoint(a: Array) -> Array:
    return a.swapaxes(-1, -2).conj()


def cholesky(a: Array, lower: bool) -> tuple[Array, Array]:
    """Return the factor, and each matrix's first pivot (from 1) that is not positive, or 0."""
    factor = np.tril(widest(a) if lower else adjoint(widest(a)))
    failed = np.zeros(a.shape[:-2], np.int32)
    for j in range(a.shape[-1]):
        column = (
            factor[..., j:, j] - (factor[..., j:, :j] @ adjoint(factor[..., j : j + 1, :j]))[..., 0]
        )
        pivot = np.real(column[..., 0])
        failed = np.where((failed == 0) & ~(pivot > 0), np.int32(j + 1), failed)
        factor[..., j:, j] = column / np.sqrt(pivot)[..., None]
        factor[..., j, j] = np.sqrt(pivot)
    return factor if lower else adjoint(factor), failed


@evaluates("cholesky")
def _cholesky(_: Interpreter, op: Instruction, a: Array) -> Array:
    factor, failed = cholesky(a, op.attr("lower"))
    nan = complex(np.nan, np.nan) if op.shape.type.is_complex else np.nan
    return convert(np.where(failed[..., None, None] != 0, nan, factor), op.shape.type)


def solve_triangular(
    a: Array, b: Array, left: bool, lower: bool, unit: bool, transpose: str
) -> Array:
    a, x = widest(a), widest(b).copy()
    a = a.conj() if transpose == "ADJOINT" else a
    if (transpose != "NO_TRANSPOSE") == left:  # x a = b is the transpose of aᵀ xᵀ = bᵀ.
        a, lower = a.swapaxes(-1, -2), not lower
    rows, order = x if left else x.swapaxes(-1, -2), a.shape[-1]
    for i in range(order) if lower else reversed(range(order)):
        known = slice(i) if lower else slice(i + 1, None)
        rows[..., i, :] -= _matmul(a[..., i : i + 1, known], rows[..., known, :])[..., 0, :]
        if not unit:
            rows[..., i, :] /= a[..., i, i, None]
    return x


@evaluates("triangular-solve")
def _triangular_solve(_: Interpreter, op: Instruction, a: Array, b: Array) -> Array:
    options: Any = map(op.attr, ("left_side", "lower", "unit_diagonal", "transpose_a"))
    return convert(solve_triangular(a, b, *options), op.shape.type)


def fourier(op: Instruction, x: Array) -> Array:
    lengths = op.attr("fft_length")
    if x.size == 0 or 0 in lengths:
        return np.zeros(op.shape.dims, complex_of(type_of(x).component).dtype)
    transform = getattr(np.fft, f"{op.attr('fft_type').lower()}n")
    return transform(x, lengths, tuple(range(-len(lengths), 0)))


@evaluates("fft")
def _fft(_: Interpreter, op: Instruction, x: Array) -> Array:
    return convert(fourier(op, widest(x)), op.shape.type)
