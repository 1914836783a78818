"""Norms and relative errors, which neither overflow nor copy a large array whole."""

import math

import numpy as np

from ...ref.numerics import Array, native, type_of, widest
from ..bounds.interval import is_inexact
from ..bounds.pieces import blocks


def deviations(values: Array, centre: Array) -> Array:
    """Infinite where only one is finite, or where they are different kinds of non-finite."""
    x, y = widest(native(values)).ravel(), widest(native(centre)).ravel()
    apart = np.abs(x - y)
    if not np.isfinite(apart).all():
        apart[np.isnan(apart)] = np.inf
        apart[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
    return apart


def sizes_of(x: Array) -> Array:
    sizes = np.abs(widest(native(x))).ravel()
    sizes[~np.isfinite(sizes)] = 0
    return sizes


@np.errstate(all="ignore")
def norm(x: Array) -> float:
    """Of the finite elements, with no overflow on the way."""
    parts = []
    for at in blocks(x.shape):
        largest = float((sizes := sizes_of(x[at])).max(initial=0))
        parts.append(largest and largest * float(np.linalg.norm(sizes / largest)))
    return math.hypot(*parts)


def relative(amount: float, size: float) -> float:
    """1 where there is nothing to measure it against."""
    ratio = amount / size if size else float(amount > 0)
    return ratio if math.isfinite(ratio) else 1.0


@np.errstate(all="ignore")
def error_of(actual: Array, reference: Array) -> float:
    """Relative, in the 2-norm; for integers, the share that differ. A stray NaN counts as 1."""
    if actual.shape != reference.shape or actual.dtype != reference.dtype:
        return 1.0
    parts = blocks(actual.shape)
    if not is_inexact(type_of(reference)):
        differing = sum(int((actual[at] != reference[at]).sum()) for at in parts)
        return relative(differing, actual.size)
    apart, is_finite = [], True
    for at in parts:
        if actual[at].tobytes() == reference[at].tobytes():
            continue
        apart_here = deviations(actual[at], reference[at])
        apart.append(norm(apart_here))
        is_finite &= bool(np.isfinite(apart_here).all())
    error = relative(math.hypot(*apart), norm(reference)) if any(apart) else 0.0
    return error if is_finite else max(error, 1.0)
