"""Bounds for flush-to-zero. Both outcomes are admitted, since a folded op does not flush."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Instruction
from ...ir.ops.elementwise import ELEMENTWISE
from ...ref.numerics import native, type_of
from .interval import Interval, join, of

FLUSHING = (ELEMENTWISE - {"bitcast-convert", "copy", "real", "imag", "complex"}) | frozenset(
    """dot convolution ragged-dot scaled-dot reduce reduce-window select-and-scatter scatter fft
    sort cholesky triangular-solve all-reduce all-reduce-start reduce-scatter dot-general
    collective-reduce""".split()
)

_SMALLEST_NORMAL = {
    **dict.fromkeys(["f8e8m0fnu", "bf16", "f32", "c64"], 2.0**-126),
    **dict.fromkeys(["f64", "c128"], 2.0**-1022),
}


def flushed(value: Any, is_result: bool = False) -> Any:
    if isinstance(value, tuple):
        return tuple(flushed(x, is_result) for x in value)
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
    # That type has no zero, so a result that was flushed in f32 is stored as NaN.
    is_lost = is_result and element.name == "f8e8m0fnu"
    return Interval(element, low, high, x.nan | (low == 0) if is_lost else x.nan)


def _has_subnormals(x: Interval, tiny: float) -> bool:
    return any(((np.abs(end) < tiny) & (end != 0)).any() for end in (x.low, x.high))


def with_ties_to_zero(op: Instruction, operands: Sequence[Any], result: Any) -> Any:
    """A maximum or a minimum that reads a subnormal as zero may still return it unchanged."""
    inside = [op, *(inner for callee in op.called for inner in callee.instructions)]
    if not any(x.opcode in ("maximum", "minimum", "clamp") for x in inside):
        return result

    def loosened(value: Any) -> Any:
        x = of(value)
        tiny = _SMALLEST_NORMAL.get(x.type.name, 0) * x.type.is_float
        alike = (y for y in map(of, operands) if y.type is x.type)
        if not (tiny and any(_has_subnormals(y, tiny) for y in alike)):
            return value
        low = np.where(np.abs(x.low) < tiny, -tiny, x.low)
        return Interval(x.type, low, np.where(np.abs(x.high) < tiny, tiny, x.high), x.nan)

    return tuple(map(loosened, result)) if isinstance(result, tuple) else loosened(result)
