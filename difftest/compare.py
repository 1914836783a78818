"""Holds actual values against their bounds."""

from dataclasses import dataclass

import numpy as np

from ..ref.numerics import Array, native, type_of, widest
from .bounds.interval import Value, of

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


def tight_elements(bound: Value) -> Array:
    """A float's bound is tight if it is narrow beside its value, or is lost in underflow."""
    x = of(bound)
    if not x.is_inexact_type:
        return x.is_point
    width, size = np.abs(x.high - x.low), np.abs(x.low / 2 + x.high / 2)
    info = x.type.finfo
    underflow = 1024 * info.smallest_normal if info.nexp >= 8 else 8 * info.smallest_subnormal
    floor = np.maximum(TIGHT * size, float(underflow) * (x.type.bits > 8))
    return x.is_point | (~x.nan & ((x.low == x.high) | (np.isfinite(width) & (width <= floor))))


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
