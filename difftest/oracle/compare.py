"""Holds actual values against their bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir.values import flatten
from ...ref.numerics import Array, convert, native, type_of, widest
from ..bounds.interval import Value, of

TIGHT = 0.1
"""A bound is tight if it would not admit an error of this share of the value."""
_WORST_SHOWN = 3


@dataclass(frozen=True)
class Mismatch:
    """The wrong elements of one array."""

    where: str
    count: int
    total: int
    worst: tuple[str, ...] = ()
    pattern: str = ""

    def __str__(self) -> str:
        head = (
            f"{self.where}: {self.count} of {self.total} elements are "
            f"wrong{self.pattern and ', ' + self.pattern}"
        )
        return "\n".join([head, *(f"  {line}" for line in self.worst)])


def wrong_elements(bound: Value, actual: Array) -> Array:
    x = of(bound)
    if x.type.is_complex:
        return wrong_elements(x.parts[0], actual.real) | wrong_elements(x.parts[1], actual.imag)
    if not x.type.is_float:
        return (native(actual) < x.low) | (native(actual) > x.high)
    value = widest(actual)
    wrong_zero = (value == 0) & np.where(
        np.signbit(value), (x.low == 0) & ~np.signbit(x.low), (x.high == 0) & np.signbit(x.high)
    )
    has_signed_zero = "fnu" not in x.type.name
    return np.where(
        np.isnan(value),
        ~x.nan,
        ~((x.low <= value) & (value <= x.high)) | (wrong_zero & has_signed_zero),
    )


def tight_elements(bound: Value, actual: Array | None = None, normwise: bool = False) -> Array:
    """Where a value would fail if it were off by `TIGHT` of itself, or is lost in underflow.

    The value is `actual`, or else the middle of the bound. With `normwise`, the error may be that
    share of the array's typical value instead.
    """
    x = of(bound)
    if not x.is_inexact_type:
        return x.is_point
    low, high, info = x.low, x.high, x.type.finfo
    if x.type.is_float and x.type.bits < 32:  # Excess precision is gone once a value is stored.
        stored = [widest(convert(end, x.type)) for end in (low, high)]
        low, high = (np.where(np.isnan(a), b, a) for a, b in zip(stored, (low, high), strict=True))
    value = low / 2 + high / 2
    if actual is not None and (actual.shape, actual.dtype) == (x.shape, x.type.dtype):
        value = np.where(wrong_elements(x, actual), value, widest(native(actual)))
    reach, size = np.maximum(np.abs(high - value), np.abs(value - low)), np.abs(value)
    if normwise and np.isfinite(size).any():
        size = np.maximum(size, size[np.isfinite(size)].mean())
    underflow = 1024 * info.smallest_normal if info.nexp >= 8 else 8 * info.smallest_subnormal
    is_narrow = (reach < TIGHT * size) | (reach <= float(underflow) * (x.type.bits > 8))
    return x.is_point | (~x.nan & ((low == high) | (np.isfinite(reach) & is_narrow)))


def _pattern(wrong: Array) -> str:
    """Where the wrong elements lie, if they keep to part of some dimension."""
    if wrong.all():
        return ""
    parts = []
    for axis, size in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong.any(tuple(d for d in range(wrong.ndim) if d != axis)))
        first, last, steps = hit[0], hit[-1], set(np.diff(hit).tolist())
        if hit.size == 1 < size:
            parts.append(f"index {first} of dimension {axis}")
        elif steps == {1} and hit.size < size:
            parts.append(
                f"{f'the last {hit.size}' if last == size - 1 else f'{first} to {last}'} "
                f"of dimension {axis}"
            )
        elif len(steps) == 1 and 2 < hit.size < size:
            parts.append(f"steps of {steps.pop()} from {first} in dimension {axis}")
    return f"all at {' and '.join(parts)}" if parts else "scattered"


def compare(where: str, bound: Value, actual: Array) -> Mismatch | None:
    x = of(bound)
    if actual.shape != x.shape or actual.dtype != x.type.dtype:
        found = f"expected {x.type}{list(x.shape)}, got {type_of(actual)}{list(actual.shape)}"
        return Mismatch(where, x.low.size, x.low.size, (found,))
    with np.errstate(all="ignore"):
        wrong = np.asarray(wrong_elements(x, actual))
        if not wrong.any():
            return None
        value = widest(native(actual))
        distance = np.minimum(np.abs(value - widest(x.low)), np.abs(value - widest(x.high)))
    ranked = np.argsort(
        -np.where(wrong, np.nan_to_num(distance, nan=np.inf), -1), axis=None, kind="stable"
    )
    worst = []
    for at in zip(
        *np.unravel_index(ranked[: min(_WORST_SHOWN, wrong.sum())], wrong.shape or (1,)),
        strict=True,
    ):
        at = at[: wrong.ndim]
        allowed = (
            str(x.low[at])
            if x.is_point[at]
            else f"{x.low[at]} to {x.high[at]}{' or NaN' * bool(x.nan[at])}"
        )
        worst.append(f"{list(map(int, at))}: got {native(actual)[at].item()}, allowed {allowed}")
    return Mismatch(where, int(wrong.sum()), wrong.size, tuple(worst), _pattern(wrong))


def _pairs(first: Sequence[Any], second: Sequence[Any]) -> list[tuple[Array, Array]] | None:
    """None unless they have the same shapes and types."""
    left, right = (
        [np.asarray(x) for x in flatten(tuple(v)) if x is not None] for v in (first, second)
    )
    alike = [(x.shape, x.dtype) for x in left] == [(x.shape, x.dtype) for x in right]
    return list(zip(left, right, strict=True)) if alike else None


def _differs(x: Array, y: Array) -> Array:
    with np.errstate(all="ignore"):
        return (native(x) != native(y)) & ~(np.isnan(native(x)) & np.isnan(native(y)))


def same_bits(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """But that any NaN matches any NaN."""
    pairs = _pairs(first, second)
    with np.errstate(all="ignore"):
        return pairs is not None and all(
            x.tobytes() == y.tobytes() or not wrong_elements(x, y).any() for x, y in pairs
        )


def _relative_errors(actual: Array, expected: Array) -> Array:
    """As a share of the array's largest finite magnitude, and at most 1."""
    x, y = widest(native(actual)), widest(native(expected))
    with np.errstate(all="ignore"):
        errors = np.abs(x - y) / np.abs(y)[np.isfinite(y)].max(initial=0)
    return np.where(_differs(actual, expected), np.fmin(errors, 1), 0)


def distance(first: Sequence[Any], second: Sequence[Any]) -> float:
    """Between two results, with each array on its own scale."""
    if (pairs := _pairs(first, second)) is None:
        return math.inf
    return math.sqrt(sum(float((_relative_errors(x, y) ** 2).sum()) for x, y in pairs))


def differences(actual: Sequence[Any], reference: Sequence[Any]) -> str:
    pairs = _pairs(actual, reference) or []
    count = sum(int(_differs(x, y).sum()) for x, y in pairs)
    worst = max((float(_relative_errors(x, y).max(initial=0)) for x, y in pairs), default=0)
    return (
        f"{count:,} of {sum(x.size for x, _ in pairs):,} elements differ from the reference's, "
        f"by up to {worst:.1e} of the largest"
    )
