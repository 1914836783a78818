"""Says whether a result is clearly wrong, by comparing it with several honest ones.

This file imports nothing of hlocheck, so it cannot share a mistake with the judge.
"""

import ml_dtypes
import numpy as np

_MOST_HONEST_SHARE = 0.2
_FEWEST_DEVIATIONS = 8
_NOT_FINITE = 1e6


def least_error(dtypes):
    """The relative error below which nothing is clearly wrong, given the types on the way."""
    formats = [ml_dtypes.finfo(dtype) for dtype in dtypes]
    return max((float(x.eps) * (2 if x.bits < 32 else 256) for x in formats), default=0.0)


def _arrays(value):
    if isinstance(value, tuple | list):
        return [array for item in value for array in _arrays(item)]
    return [] if value is None else [np.atleast_1d(value)]


def _is_exact(x):
    return x.dtype == bool or "int" in x.dtype.name


def _off(wrong, right, honest, least):
    """The relative error of one array where it differs, or 0 if that is not clearly wrong."""
    if any(x.shape != right.shape for x in honest):
        return 0.0
    if wrong.shape != right.shape:
        return 1.0
    if _is_exact(right):
        touched = wrong != right
        disputed = np.any([x != right for x in honest], 0)
        return float(touched.any() and disputed[touched].mean() == 0 and disputed.mean() < 0.01)
    tiny = float(ml_dtypes.finfo(right.dtype).smallest_normal)
    wrong, right, *honest = (x.astype(complex) for x in (wrong, right, *honest))
    is_finite = np.all([np.isfinite(x) for x in (right, *honest)], 0)
    is_infinite = np.all([np.isinf(right) & (x == right) for x in honest], 0)
    is_nan = np.all([np.isnan(x) for x in (right, *honest)], 0)
    if (is_finite & ~np.isfinite(wrong)).any() or (
        (is_infinite | is_nan) & np.isfinite(wrong)
    ).any():
        return _NOT_FINITE
    touched = is_finite & (abs(wrong - right) > 2 * tiny)
    if not touched.any():
        return 0.0
    scale = max(abs(wrong[touched]).max(), abs(right[touched]).max())
    error = (wrong / scale - right / scale)[touched]
    noises = [np.where(is_finite, x / scale - right / scale, 0) for x in honest]
    size = np.linalg.norm(error)
    off = size / (np.linalg.norm(right[touched] / scale) or size)
    share = max(abs(np.vdot(error, noise[touched])) for noise in noises) / size**2
    rows = touched.any(-1)
    deviation = max(np.sqrt(np.mean(abs(noise[rows]) ** 2)) for noise in noises)
    is_clear = share <= _MOST_HONEST_SHARE and size >= _FEWEST_DEVIATIONS * deviation
    return float(off) if is_clear and off >= least else 0.0


@np.errstate(all="ignore")
def clear_error(wrong, right, honest, least):
    """The largest relative error of a clearly wrong array in `wrong`, or 0 if there is none.

    `right` is the reference's result, and `honest` is a list of other right results.
    """
    columns = zip(_arrays(wrong), _arrays(right), *map(_arrays, honest), strict=True)
    return max((_off(a, b, others, least) for a, b, *others in columns), default=0.0)
