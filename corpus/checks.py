"""The comparisons that a case can ask for."""

import re
from typing import Literal

import numpy as np

from ..ir import InputError, element_type
from .storage import Array


def _ordinal(x: Array) -> Array:
    bits, sign = x.view(f"u{x.itemsize}").astype(object), 1 << element_type(x.dtype).bits - 1
    return np.where(bits < sign, bits, sign - bits)


def _float_matches(actual: Array, expected: Array, kind: str, limit: float) -> Array:
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    equal, error = (got == want) | (np.isnan(got) & np.isnan(want)), np.abs(got - want)
    scale = np.abs(want).max(initial=0, where=np.isfinite(want))
    if kind == "bits":
        equal &= np.isnan(want) | (np.signbit(got) == np.signbit(want))
    elif kind != "eq":
        distance = np.abs(_ordinal(actual) - _ordinal(expected)) if kind == "ulp" else error
        equal |= np.isfinite(error) & (distance <= limit * (scale if kind == "scaled" else 1))
    return equal


def compare(
    actual: Array, expected: Array, check: str
) -> tuple[Literal["pass", "miss", "fail"], str]:
    """Return `miss` if only floats differ, under a check that other rounding may excuse."""
    asked = re.fullmatch(r"(bits|eq)|(ulp|abs|scaled):(\d+\.?\d*(?:e[-+]?\d+)?)", check)
    if not asked:
        raise InputError(f"check must be bits, eq, ulp:N, abs:X or scaled:X, not {check!r}")
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return (
            "fail",
            f"got {actual.dtype}{list(actual.shape)}, expected "
            f"{expected.dtype}{list(expected.shape)}",
        )
    element = element_type(expected.dtype).component
    got, want = (
        np.ascontiguousarray(x).reshape(-1).view(element.dtype) for x in (actual, expected)
    )
    with np.errstate(all="ignore"):
        kind, limit = asked[1] or asked[2], float(asked[3] or 0)
        right = _float_matches(got, want, kind, limit) if element.is_float else got == want
    if right.all():
        return "pass", ""
    first = int(right.argmin())
    return (
        "miss" if element.is_float and kind not in ("bits", "scaled") else "fail",
        f"{(~right).sum()} of {right.size} values differ under {check}; "
        f"at {first}, got {got[first]} for {want[first]}",
    )
