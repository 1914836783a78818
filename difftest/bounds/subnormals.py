"""Flush-to-zero. Both outcomes are admitted, since a compiler that folds an op does not flush."""

from typing import Any

import numpy as np

from ...ir.ops.elementwise import ELEMENTWISE
from ...ref.numerics import native, type_of
from .interval import Interval, join, of

FLUSHING = (ELEMENTWISE - {"bitcast-convert", "copy", "real", "imag", "complex"}) | frozenset(
    """dot convolution ragged-dot scaled-dot reduce reduce-window select-and-scatter scatter fft
    sort cholesky triangular-solve all-reduce all-reduce-start reduce-scatter""".split()
)

_SMALLEST_NORMAL = {
    **dict.fromkeys(["f8e8m0fnu", "bf16", "f32", "c64"], 2.0**-126),
    **dict.fromkeys(["f64", "c128"], 2.0**-1022),
}


def flushed(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(flushed, value))
    if value is None:
        return None
    element = value.type if isinstance(value, Interval) else type_of(value)
    if not (tiny := _SMALLEST_NORMAL.get(element.name)):
        return value
    if not isinstance(value, Interval):
        parts = (value.real, value.imag) if element.is_complex else (native(value),)
        if not any(((np.abs(part) < tiny) & (part != 0)).any() for part in parts):
            return value
    x = of(value)
    if element.is_complex:
        return join(flushed(x.parts[0]), flushed(x.parts[1]), element)
    low = np.where((x.low > 0) & (x.low < tiny), 0.0, x.low)
    high = np.where((x.high < 0) & (x.high > -tiny), -0.0, x.high)
    return Interval(element, low, high, x.nan)
