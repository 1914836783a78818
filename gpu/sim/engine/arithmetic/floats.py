"""IEEE arithmetic that NumPy lacks: fused multiply-add and directed rounding."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
TF32_BITS = np.uint32(0xFFFFE000)
_HARDWARE_NAN = np.uint32(0x7FFFFFFF).view(np.float32)


def bits_of(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def with_hardware_nans(x: Array) -> Array:
    """An f32 unit makes only one NaN, whatever went in."""
    squares = x.dot(x)  # The quickest way to learn whether there is any.
    return x if squares == squares else np.where(np.isnan(x), _HARDWARE_NAN, x)


def saturate(x: Array) -> Array:
    return np.where(x > 0, np.minimum(x, 1), 0).astype(x.dtype)


def relu(x: Array) -> Array:
    return np.where(x <= 0, 0, x)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error (Knuth). The error is NaN where the sum is not finite."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded product and its exact error (Dekker), away from overflow and underflow."""

    def split(x: Array) -> tuple[Array, Array]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low), product = split(a), split(b), a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def sum_to_odd(a: Array, b: Array) -> Array:
    """An f64 sum whose last bit is set if it is inexact, so that it can be rounded again."""
    total, error = two_sum(a, b)
    inexact = np.abs(error) > 0
    overshot = inexact & (np.signbit(error) != np.signbit(total))
    return (total.view(np.int64) - overshot | inexact).view(np.float64)


def redirect(nearest: Array, error: Array, mode: str) -> Array:
    """Round in another direction, given the nearest value and the sign of (exact - nearest)."""
    down, up = error < 0, error > 0
    if mode == "rz":
        down, up = down & (nearest > 0), up & (nearest < 0)
    step = np.where(down & (mode != "rp"), -np.inf, np.where(up & (mode != "rm"), np.inf, 0))
    return np.where(step != 0, np.nextafter(nearest, step.astype(nearest.dtype)), nearest)


def narrow(wide: Array, dtype: Any, mode: str) -> Array:
    nearest = wide.astype(dtype)
    return nearest if mode == "rn" else redirect(nearest, wide - nearest.astype(np.float64), mode)


def _zero_sign(total: Array, a: Array, b: Array, mode: str) -> Array:
    """When rounding down, terms that cancel give -0."""
    return np.where(total == 0, -(-a - b), total).astype(total.dtype) if mode == "rm" else total


def add(a: Array, b: Array, mode: str) -> Array:
    total, error = two_sum(a, b)
    overflowed = np.isinf(total) & np.isfinite(a) & np.isfinite(b)
    return _zero_sign(redirect(total, np.where(overflowed, -total, error), mode), a, b, mode)


def _exactly(
    formula: Callable[..., Fraction], mode: str, rough: Array, lanes: Array, *operands: Array
) -> Array:
    """Redo some lanes of an f64 result in rational arithmetic."""
    lanes = lanes & np.logical_and.reduce(np.isfinite(np.broadcast_arrays(*operands)))
    if not lanes.any():
        return rough
    nearest, error = rough.copy(), np.zeros(rough.shape)
    columns = [np.broadcast_to(x, rough.shape)[lanes].tolist() for x in operands]
    for lane, *values in zip(np.flatnonzero(lanes), *columns, strict=True):
        if exact := formula(*map(Fraction, values)):
            try:
                nearest[lane] = float(exact)
                error[lane] = (exact > nearest[lane].item()) - (exact < nearest[lane].item())
            except OverflowError:
                nearest[lane] = math.inf if exact > 0 else -math.inf
                error[lane] = -nearest[lane]
    return nearest if mode == "rn" else redirect(nearest, error, mode)


def fma(a: Array, b: Array, c: Array, mode: str) -> Array:
    if a.dtype == np.float32:
        product = a.astype(np.float64) * b
        if mode == "rn":
            # Rounding twice goes wrong only where the first lands on a tie, or among subnormals.
            total = product + c
            result = total.astype(np.float32)
            is_tie = total.view(np.uint64) << 35 == 1 << 63
            if not np.count_nonzero(is_tie | (result.view(np.uint32) * 2 - 1 < 1 << 24)):
                return result
        wide = c.astype(np.float64)
        return narrow(_zero_sign(sum_to_odd(product, wide), product, wide, mode), np.float32, mode)
    # Boldo and Melquiond's emulation, which needs the product's error to be representable.
    product, product_error = _two_product(a, b)
    total, sum_error = two_sum(c, product)
    result = total + sum_to_odd(sum_error, product_error)
    usual = np.isfinite(result) & (np.abs(product) > 1e-280) & (mode == "rn")
    if usual.all():
        return result
    plain = np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), c, product + c)
    rough = np.where(usual, result, _zero_sign(plain, product, c, mode))
    return _exactly(lambda x, y, z: x * y + z, mode, rough, ~usual & (a != 0) & (b != 0), a, b, c)


def multiply(a: Array, b: Array, mode: str) -> Array:
    if a.dtype == np.float32:
        return narrow(a.astype(np.float64) * b, np.float32, mode)
    return _exactly(lambda x, y: x * y, mode, a * b, np.ones(np.broadcast(a, b).shape, bool), a, b)


def divide(a: Array, b: Array, mode: str) -> Array:
    if a.dtype == np.float32:
        return narrow(a.astype(np.float64) / b, np.float32, mode)
    return _exactly(lambda x, y: x / y, mode, a / b, np.broadcast_to(b != 0, (a / b).shape), a, b)


def square_root(a: Array, mode: str) -> Array:
    root = np.sqrt(a)
    return redirect(
        root,
        fma(-root.astype(np.float64), root.astype(np.float64), a.astype(np.float64), "rn"),
        mode,
    )


def flush(x: Array) -> Array:
    """Subnormals become zeros of the same sign."""
    return np.where(np.abs(x) < np.finfo(x.dtype).smallest_normal, x * 0, x)


def _in_two_parts(x: Array) -> tuple[Array, Array]:
    return (x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64)


def integer_to_odd(x: Array) -> Array:
    return x.astype(np.float64) if x.itemsize < 8 else sum_to_odd(*_in_two_parts(x))


def from_integer(x: Array, dtype: Any, mode: str) -> Array:
    if x.itemsize < 8 or dtype != np.float64:
        return narrow(integer_to_odd(x), dtype, mode)
    high, low = _in_two_parts(x)
    return high + low if mode == "rn" else redirect(*two_sum(high, low), mode)


def to_bfloat16(x: Array) -> Array:
    """The bits of an f32 rounded to nearest even."""
    bits = x.view(np.uint32)
    return np.where(np.isnan(x), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16)


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_float16(x: Array) -> Array:
    return np.where(np.isnan(x), np.uint16(0x7FFF), x.astype(np.float16).view(np.uint16))


def from_float16(bits: Array) -> Array:
    return bits.view(np.float16).astype(np.float32)


HALVES = {"f16": (from_float16, to_float16), "bf16": (from_bfloat16, to_bfloat16)}


def to_tf32(x: Array, mode: str) -> Array:
    """The bits of an f32 rounded to ten bits of fraction. With `rna`, ties go away from zero."""
    bits = x.view(np.uint32)
    increment = {"rna": 0x1000, "rn": 0xFFF + (bits >> 13 & 1), "rz": 0}[mode]
    return np.where(np.isnan(x), np.uint32(0x7FFFFFFF), bits + increment) & TF32_BITS
