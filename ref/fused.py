"""The fused multiply-add, which NumPy lacks. Everything here takes and gives f64."""

import math
from fractions import Fraction

import numpy as np

from .numerics import Array

_SPLITTER = 2.0**27 + 1
_SAFE = 2.0**400
"""Between this and its inverse, no step of the exact product overflows or underflows."""


def _exact_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """Return the rounded sum, and what the rounding lost."""
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


def _exact_product(x: Array, y: Array) -> tuple[Array, Array]:
    x_high, y_high = (v * _SPLITTER - (v * _SPLITTER - v) for v in (x, y))
    x_low, y_low, product = x - x_high, y - y_high, x * y
    return product, (x_high * y_high - product + x_high * y_low + x_low * y_high) + x_low * y_low


def sum_rounded_to_odd(x: Array, y: Array) -> Array:
    """An inexact sum gets an odd significand, so a further rounding sees no false tie."""
    total, lost = _exact_sum(x, y)
    moves = np.isfinite(total) & (lost != 0) & (np.asarray(total).view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _with_fractions(x: float, y: float, z: float) -> float:
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def fma(x: Array, y: Array, z: Array) -> Array:
    """Use Boldo and Melquiond's method, and exact fractions near the ends of the range."""
    x, y, z = np.broadcast_arrays(x, y, z)
    product, product_lost = _exact_product(x, y)
    total, total_lost = _exact_sum(z, product)
    rounds = np.isfinite(x) & np.isfinite(y) & (x != 0) & (y != 0)
    result = np.where(rounds, total + sum_rounded_to_odd(total_lost, product_lost), product + z)
    result = np.where(rounds & ~np.isfinite(z), z, result)
    sizes = np.abs([x, y, np.where(z == 0, 1, z)])
    extreme = rounds & np.isfinite(z) & ((sizes > _SAFE) | (sizes < 1 / _SAFE)).any(0)
    result[extreme] = list(map(_with_fractions, *(v[extreme].tolist() for v in (x, y, z))))
    return result
