"""The floats of 16 bits and fewer, which registers hold as bits."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from .floats import Array


class FloatFormat(NamedTuple):
    exponent: int
    mantissa: int
    has_infinity: bool = True
    has_nan: bool = True

    @property
    def sign(self) -> int:
        return 1 << self.exponent + self.mantissa

    @property
    def lowest_exponent(self) -> int:
        return 2 - (1 << self.exponent - 1)

    @property
    def largest(self) -> int:
        """The bits of the largest finite value."""
        return self.sign - 1 - (1 << self.mantissa if self.has_infinity else self.has_nan)

    def decode(self, bits: Array) -> Array:
        return _values(self).take(bits, mode="wrap")

    def encode(self, x: Array, mode: str = "rn", saturates: bool = False) -> Array:
        """Round f64 values. Every NaN becomes the one that hardware makes."""
        size, negative = np.abs(x), np.signbit(x)
        exponent = np.frexp(np.maximum(size, 2.0**self.lowest_exponent))[1] - 1
        units = np.ldexp(size, self.mantissa - exponent)
        outward = {"rn": True, "rz": False, "rm": negative, "rp": ~negative}[mode]
        units = np.rint(units) if mode == "rn" else np.where(outward, np.ceil(units), units // 1)
        bits = units + ((exponent - self.lowest_exponent) << self.mantissa)
        limit = self.largest + (0 if saturates else outward | np.isinf(x))
        bits = np.where(np.isnan(x), self.sign - 1, np.fmin(bits, limit) + negative * self.sign)
        return bits.astype(np.uint16 if self.sign > 128 else np.uint8)

    def flush(self, bits: Array) -> Array:
        return np.where(bits % self.sign >> self.mantissa, bits, bits & self.sign)


@cache
def _values(form: FloatFormat) -> Array:
    bits = np.arange(form.sign)
    exponent, units = np.divmod(bits, 1 << form.mantissa)
    scale = np.maximum(exponent - 1, 0) + form.lowest_exponent - form.mantissa
    values = np.ldexp(np.float64(1) * (units + ((exponent > 0) << form.mantissa)), scale)
    values[form.largest + 1 :] = np.nan
    if form.has_infinity:
        values[form.largest + 1] = np.inf
    return np.concatenate([values, -values])


FORMATS = {
    "f16": FloatFormat(5, 10),
    "bf16": FloatFormat(8, 7),
    "e5m2": FloatFormat(5, 2),
    "e4m3": FloatFormat(4, 3, has_infinity=False),
    "e3m2": FloatFormat(3, 2, has_infinity=False, has_nan=False),
    "e2m3": FloatFormat(2, 3, has_infinity=False, has_nan=False),
    "e2m1": FloatFormat(2, 1, has_infinity=False, has_nan=False),
}


def halves(pairs: Array) -> Array:
    """A row for each pair, low half first."""
    return pairs[:, None].view(f"u{pairs.itemsize // 2}")


def paired(rows: Array) -> Array:
    return np.ascontiguousarray(rows).view(f"u{2 * rows.itemsize}")[:, 0]


def on_pairs(compute: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands: paired(compute(*map(halves, operands)))
