"""The comparisons that a case can ask for."""

import re
from typing import Literal

import numpy as np

from ..ir import InputError, element_type
from .storage import Array

_CLOSE = {"f64": 1e-10, "f32": 1e-4, "f16": 4e-3, "bf16": 2e-2}
"""Relative errors that another right implementation's rounding may cause."""


def _ordinal(x: Array) -> Array:
    bits, sign = x.view(f"u{x.itemsize}").astype(object), 1 << element_type(x.dtype).bits - 1
    return np.where(bits < sign, bits, sign - bits)


def _float_matches(actual: Array, expected: Array, kind: str, limit: float) -> tuple[Array, Array]:
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    equal, error = (got == want) | (np.isnan(got) & np.isnan(want)), np.abs(got - want)
    scale = np.abs(want).max(initial=0, where=np.isfinite(want))
    if kind == "bits":
        equal &= np.isnan(want) | (np.signbit(got) == np.signbit(want))
    elif kind != "eq":
        distance = np.abs(_ordinal(actual) - _ordinal(expected)) if kind == "ulp" else error
        equal |= np.isfinite(error) & (distance <= limit * (scale if kind == "scaled" else 1))
    slack = 0 if kind in ("bits", "scaled") else _CLOSE.get(element_type(expected.dtype).name, 0)
    return equal, equal | (error < slack * np.maximum(np.abs(want), scale / 100))


def compare(
    actual: Array, expected: Array, check: str
) -> tuple[Literal["pass", "close", "fail"], str]:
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
        right, close = (
            _float_matches(got, want, asked[1] or asked[2], float(asked[3] or 0))
            if element.is_float
            else [got == want] * 2
        )
    if right.all():
        return "pass", ""
    wrong = ~right if close.all() else ~close
    first = int(wrong.argmax())
    return (
        "close" if close.all() else "fail",
        f"{wrong.sum()} of {wrong.size} values differ under {check}; "
        f"at {first}, got {got[first]} for {want[first]}",
    )
