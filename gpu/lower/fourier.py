"""Fourier transforms as small dots, transposes and twiddle factors computed on the device."""

import math
from collections.abc import Sequence

from ...ir import Builder, Instruction
from ...ir.types import F64, S64, ElementType, complex_of
from ..codegen.kernel import power_of_two_at_least
from ..options import Options
from .expanders import apply, compare, expands, move_axis, pad_axis

_LARGEST_RADIX = 32


def _roots(
    b: Builder, exponents: Instruction, order: int, sign: int, element: ElementType
) -> Instruction:
    """exp(sign × 2πi × exponents / order), with the angle reduced in integers."""
    turns = b.convert(apply(b, "remainder", exponents, order), F64)
    angle = apply(b, "multiply", turns, sign * 2 * math.pi / order)
    return b.op(
        "complex", *(b.convert(b.op(f, angle), element.component) for f in ("cosine", "sine"))
    )


def _root_table(
    b: Builder, dims: Sequence[int], order: int, sign: int, element: ElementType
) -> Instruction:
    return _roots(
        b, b.op("multiply", b.iota(S64, dims, 0), b.iota(S64, dims, 1)), order, sign, element
    )


def _times_trailing(b: Builder, x: Instruction, factors: Instruction) -> Instruction:
    axes = range(x.shape.rank - factors.shape.rank, x.shape.rank)
    return b.op("multiply", x, b.broadcast(factors, x.shape.dims, axes))


def _scaled(b: Builder, x: Instruction, divisor: int) -> Instruction:
    return b.op(
        "complex", *(apply(b, "divide", b.op(part, x), divisor) for part in ("real", "imag"))
    )


def _bluestein(b: Builder, x: Instruction, sign: int) -> Instruction:
    """A transform of any length, as a convolution with a chirp at a power-of-two length."""
    length, element = x.shape.dims[1], x.shape.type
    size = power_of_two_at_least(2 * length - 1)
    position = b.iota(S64, [size], 0)
    distance = apply(b, "minimum", position, apply(b, "subtract", size, position))
    squares = b.op("multiply", distance, distance)
    chirp = b.slice(_roots(b, squares, 2 * length, sign, element), 0, 0, length)
    kernel = apply(
        b,
        "select",
        compare(b, distance, "LT", length),
        _roots(b, squares, 2 * length, -sign, element),
        0,
    )
    spectrum = b.reshape(_transform_rows(b, b.reshape(kernel, [1, size]), -1), [size])
    signal = _transform_rows(b, pad_axis(b, _times_trailing(b, x, chirp), 1, size), -1)
    convolved = _scaled(b, _transform_rows(b, _times_trailing(b, signal, spectrum), 1), size)
    return _times_trailing(b, b.slice(convolved, 1, 0, length), chirp)


def _transform_rows(b: Builder, x: Instruction, sign: int) -> Instruction:
    """Cooley and Tukey's splitting, on each row of a matrix."""
    (rows, length), element = x.shape.dims, x.shape.type
    if length == 1:
        return x
    radix = max(n for n in range(1, _LARGEST_RADIX + 1) if length % n == 0)
    if radix == 1:
        return _bluestein(b, x, sign)
    rest = length // radix
    table = _root_table(b, [radix, radix], radix, sign, element)
    x = b.op(
        "dot",
        b.reshape(x, [rows, radix, rest]),
        table,
        lhs_contracting_dims=[1],
        rhs_contracting_dims=[0],
    )
    if rest > 1:
        x = _times_trailing(
            b, b.transpose(x, [0, 2, 1]), _root_table(b, [radix, rest], length, sign, element)
        )
        x = _transform_rows(b, b.reshape(x, [rows * radix, rest]), sign)
        x = b.transpose(b.reshape(x, [rows, radix, rest]), [0, 2, 1])
    return b.reshape(x, [rows, length])


def _transform(b: Builder, x: Instruction, axis: int, sign: int) -> Instruction:
    moved = move_axis(b, x, axis, -1)
    length = moved.shape.dims[-1]
    rows = _transform_rows(b, b.reshape(moved, [moved.shape.size // length, length]), sign)
    return move_axis(b, b.reshape(rows, moved.shape.dims), -1, axis)


def _with_mirror_half(b: Builder, x: Instruction, length: int) -> Instruction:
    last = x.shape.rank - 1
    mirror = b.op(
        "reverse", b.slice(x, last, 1, length - x.shape.dims[last] + 1), dimensions=[last]
    )
    conjugate = b.op("complex", b.op("real", mirror), b.op("negate", b.op("imag", mirror)))
    return b.op("concatenate", x, conjugate, dimensions=[last])


@expands("fft")
def _fft(b: Builder, op: Instruction, _: Options) -> Instruction:
    kind, lengths, rank = op.attr("fft_type"), op.attr("fft_length"), op.shape.rank
    x = b.convert(op.operands[0], complex_of(op.shape.type.component))
    sign = 1 if kind.startswith("I") else -1
    for axis, length in enumerate(lengths, rank - len(lengths)):
        if kind == "IRFFT" and axis == rank - 1:
            x = _with_mirror_half(b, x, length)
        x = _transform(b, x, axis, sign)
    if kind == "RFFT":
        return b.slice(x, rank - 1, 0, op.shape.dims[-1])
    return b.convert(_scaled(b, x, math.prod(lengths)), op.shape.type) if sign > 0 else x
