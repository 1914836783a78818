"""Norms and relative errors, which neither overflow nor copy a large array whole."""

import math
from typing import Any

import numpy as np

from ...ir.values import flatten
from ...ref.numerics import Array, native, type_of, widest
from ..bounds.interval import is_inexact
from ..bounds.pieces import blocks


def deviations(values: Array, centre: Array) -> Array:
    """Return each element's distance from the reference's.

    It is infinite where only one of the two is finite, or where they are different non-finite
    values.
    """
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
    """Return the 2-norm of the finite elements, with no overflow on the way."""
    parts = []
    for at in blocks(x.shape):
        largest = float((sizes := sizes_of(x[at])).max(initial=0))
        parts.append(largest and largest * float(np.linalg.norm(sizes / largest)))
    return math.hypot(*parts)


def relative(amount: float, size: float) -> float:
    """Divide an error by a size.

    Any error counts as 1 if there is no size to measure it against.
    """
    ratio = amount / size if size else float(amount > 0)
    return ratio if math.isfinite(ratio) else 1.0


@np.errstate(all="ignore")
def error_of(actual: Array, reference: Array, size: float | None = None) -> float:
    """Return the error in the 2-norm, relative to `size` or else to the reference's norm.

    For integers it is the share of elements that differ. A stray NaN or infinity counts as 1.
    """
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
    error = relative(math.hypot(*apart), size or norm(reference)) if any(apart) else 0.0
    return error if is_finite else max(error, 1.0)


def worst_error(actual: Any, reference: Any) -> float:
    """Return the greatest `error_of` among the arrays of a result."""
    pairs = zip(flatten(actual), flatten(reference), strict=True)
    return max((error_of(np.asarray(x), y) for x, y in pairs if y is not None), default=0.0)
