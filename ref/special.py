"""Functions that NumPy lacks, or computes poorly for some arguments. All take f64 or c128."""

import math
from functools import cache

import numpy as np

from .numerics import Array, make_complex

_ERF_STEPS, _ERF_LIMIT, _ERF_DEGREE = 64, 6, 8


@cache
def _erf_series() -> Array:
    """Return Taylor coefficients at evenly spaced points, from erf's Hermite derivatives."""
    points = np.arange(_ERF_LIMIT * _ERF_STEPS + 1) / _ERF_STEPS
    rows = [np.array([math.erf(x) for x in points])]
    previous, current = np.zeros_like(points), 2 / math.sqrt(math.pi) * np.exp(-points * points)
    for n in range(_ERF_DEGREE):
        rows.append(current / math.factorial(n + 1))
        previous, current = current, -2 * (points * current + n * previous)
    return np.array(rows)


def erf(x: Array) -> Array:
    magnitude = np.fmin(np.abs(x), _ERF_LIMIT)
    nearest = np.rint(magnitude * _ERF_STEPS).astype(np.intp)
    offset = magnitude - nearest / _ERF_STEPS
    total = np.zeros_like(magnitude)
    for coefficients in _erf_series()[::-1]:
        total = total * offset + coefficients[nearest]
    return np.where(np.isnan(x), x, np.copysign(total, x))


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    # The argument is at a pole, or the result is past the range.
    except (ValueError, OverflowError):
        return math.inf


lgamma = np.vectorize(_lgamma, [np.float64])


def digamma(x: Array) -> Array:
    """Reflect x to the right of a half, and step it up to where the asymptotic series is exact."""
    z = np.where(x < 0.5, 1 - x, x)
    steps, z = sum(1 / (z + n) for n in range(12)), z + 12
    series = np.polyval(
        [1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12, 0], z**-2
    )
    reflection = np.where(x < 0.5, np.pi / np.tan(np.pi * (x - np.rint(x))), 0)
    value = np.log(z) - 1 / (2 * z) - series - steps - reflection
    return np.where(x == 0, -1 / x, np.where((x < 0) & (x == np.rint(x)), np.nan, value))


def logistic(x: Array) -> Array:
    negative = x.real < 0
    small = np.exp(np.where(negative, x, -x))
    return np.where(negative, small, 1) / (1 + small)


def log1p(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.log1p(x)
    a, b = x.real, x.imag
    near_zero = np.log1p(a * (2 + a) + b * b) / 2
    real = np.where(np.abs(x) < 0.5, near_zero, np.log(np.hypot(1 + a, b)))
    return make_complex(real, np.arctan2(b, 1 + a))


def expm1(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.expm1(x)
    a, b = x.real, x.imag
    real = np.expm1(a) * np.cos(b) - 2 * np.sin(b / 2) ** 2
    near_zero = make_complex(real, np.exp(a) * np.sin(b))
    return np.where(np.abs(a) < 1, near_zero, np.exp(x) - 1)


def exp2(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.exp2(x)
    radius, angle = np.exp2(x.real), x.imag * math.log(2)
    return make_complex(radius * np.cos(angle), np.where(angle == 0, angle, radius * np.sin(angle)))


def log2(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.log2(x)
    return make_complex(np.log2(np.abs(x)), np.angle(x) / math.log(2))


def cbrt(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.cbrt(x)
    radius, angle = np.cbrt(np.abs(x)), np.angle(x) / 3
    return make_complex(radius * np.cos(angle), radius * np.sin(angle))


def atan2(y: Array, x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.arctan2(y, x)
    return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y))


def power(x: Array, y: Array) -> Array:
    if x.dtype.kind != "c":
        # NumPy takes a square root for a scalar exponent of 0.5, which differs at -0 and -inf.
        return np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), np.power(x, y))
    result = np.where((x == np.inf) & (y.imag == 0), np.where(y.real > 0, x, 0), np.power(x, y))
    return np.where((x == 1) | (y == 0), 1, result)
