"""Weighs the difference between two arrays against samples of what rounding alone does."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ...ref.numerics import Array, native, widest
from ..evidence.measures import norm, relative

LOUD_GAIN = 4
"""Runs with this much more noise show which elements lie near a threshold, and so may jump."""
ROUNDING_RMS = 0.43
"""The root mean square of one rounding's relative error, in unit roundoffs."""

_HOLDS = 2.2
"""An error passes up to this multiple of the noise."""
_REFUTES = 3.0
_REFUTES_IF_FINE = 8.0
"""Fine noise leaves room to be surer, since real faults lie far above it."""
_FINE = 1e-4
_ELEMENT_ROOM = 5.0
_COARSEST_RESOLUTION = 0.2
_MOST_JUMPS = 0.05
_POOLED_RUNS = 4

Samples = Callable[[float], Sequence[Array]]
"""Takes a gain, and gives what each of some runs with that much noise added to the array."""


class Nearness(NamedTuple):
    verdict: Literal["pass", "fail", "inconclusive"]
    error: float
    resolution: float
    noise: float = 0.0
    """The usual error of honest rounding. All three figures are relative to the array's norm."""
    reason: str | None = None
    wrong: Array | None = None


def as_f64(x: Array) -> Array:
    """The parts of complex numbers lie along a last axis."""
    x = np.asarray(x)
    return widest(np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else native(x))


@np.errstate(all="ignore")
def difference(x: Array, y: Array) -> Array:
    """Zero where either is not finite. Integers that f64 cannot tell apart still differ."""
    x, y = np.asarray(x), np.asarray(y)
    if np.iscomplexobj(x) != np.iscomplexobj(y):
        x, y = x.astype(complex), y.astype(complex)
    apart = np.nan_to_num(as_f64(x) - as_f64(y), posinf=0, neginf=0)
    if x.dtype.kind in "iu" and y.dtype.kind in "iu":
        return np.where((apart == 0) & (x != y), 1.0, apart)
    return apart


def _rms(x: Array, axes: tuple[int, ...] | None = None) -> Array:
    return np.sqrt(np.mean(x * x, axes, keepdims=axes is not None))


def _slices(x: Array) -> list[tuple[int, ...]]:
    """The axes to sum over for each way to cut the array into rows, columns or planes."""
    axes = [d for d, n in enumerate(x.shape) if n > 1]
    others = {tuple(d for d in axes if d != axis) for axis in axes} | {(d,) for d in axes[-1:]}
    return [found for found in others if 8 <= math.prod(x.shape[d] for d in found) < x.size]


def _deviations(samples: Sequence[Array], truth: Array, unit: float, tiny: float) -> Array:
    """Estimate each element's deviation, from a few runs and from elements of like size."""
    own = np.asarray(sum(x * x for x in samples) / len(samples))
    pools = (np.frexp(truth)[1] + 1100) * (truth != 0)
    flat = np.ravel(pools)
    pooled = (np.bincount(flat, own.ravel()) / np.maximum(np.bincount(flat), 1))[pools]
    mixed = (len(samples) * own + _POOLED_RUNS * pooled) / (len(samples) + _POOLED_RUNS)
    return np.maximum(np.sqrt(mixed), np.maximum(ROUNDING_RMS * unit * np.abs(truth), tiny))


def _floor(deviations: Array, unit: float, tiny: float) -> float:
    """Another formula, such as 1 + erf(x), may give small elements the error of larger ones.

    The floor never comes from huge elements, such as those of a mask.
    """
    noisy = deviations[deviations > tiny]
    least = float(np.percentile(noisy, 2)) if noisy.size else 0.0
    return min(0.5 * float(_rms(deviations)), max(least, 8 * unit))


def _excess(
    error: Array, samples: Sequence[Array], truth: Array, scale: Array, unit: float
) -> float:
    """Return how many times too large the error is: overall, in a slice, on average, or as a
    scale."""
    found, runs = error / scale, [x / scale for x in samples]
    norms = np.array([_rms(x) for x in runs])
    # The norm of a few elements, or of noise that they share, varies from run to run.
    variation = max(float(norms.std() / (norms.mean() or 1)), 0.7 / math.sqrt(error.size))
    ratios = [float(_rms(found)) / (1 + 3 * variation)]
    for axes in _slices(error):
        usual = max(1.0, *(float(_rms(x, axes).max()) for x in runs))
        ratios.append(float(_rms(found, axes).max()) / (1.6 * usual))
    # Noise has no mean, though truncation has a small one.
    means = np.array([x.mean() for x in runs])
    ratios.append(
        abs(float(found.mean())) / (2.5 * max(float(_rms(means)), error.size**-0.5) + 0.3)
    )
    along = truth / scale
    if length := float(np.sum(along * along)):
        gains = np.array([np.sum(x * along) / length for x in (found, *runs)])
        room = 2.5 * max(float(_rms(gains[1:])), length**-0.5) + unit
        ratios.append(abs(float(gains[0])) / room)
    return max(ratios)


def _integers(error: Array, samples: Samples) -> Nearness:
    """An element may differ only by taking a value that rounding was seen to give it."""
    share = relative(int(np.count_nonzero(error)), error.size)
    if not share:
        return Nearness("pass", 0.0, 0.0)
    runs = [*samples(1), *samples(LOUD_GAIN)]
    varies = np.any([x != 0 for x in runs], 0)
    unseen = (error != 0) & ~np.any([x == error for x in runs], 0)
    if (unseen & ~varies).any():
        is_clear = not varies.any() or (unseen & ~varies).sum() > 0.1 * varies.sum()
        if is_clear:
            return Nearness("fail", share, 0.0, wrong=unseen & ~varies)
    if unseen.any() or share > 0.5:
        return Nearness("inconclusive", share, float(varies.mean()), reason="ill-conditioned")
    return Nearness("pass", share, float(varies.mean()))


@np.errstate(all="ignore")
def weigh(
    error: Array, truth: Array, samples: Samples, unit: float | None, tiny: float = 0
) -> Nearness:
    """Judge a difference from `truth`. `unit` is the result's unit roundoff, or None for integers.

    Differences below `tiny` are lost in underflow.
    """
    if unit is None:
        return _integers(error, samples)
    if not error.any():
        return Nearness("pass", 0.0, 2 * unit)
    runs, truth = samples(1), np.nan_to_num(truth, posinf=0, neginf=0)
    tiny = max(tiny, 1e-150)
    deviations = _deviations(runs, truth, unit, tiny)
    floor = _floor(deviations, unit, tiny)
    scale, size, noise = np.maximum(deviations, floor), norm(truth), norm(deviations)
    # What is zero in exact arithmetic is measured against the terms that cancel in it.
    is_residue = size < noise * (0.05 if unit < 1e-12 else 1e-4)
    size = noise / max(unit, 1e-12) if is_residue else size
    figures = relative(norm(error), size), relative(_HOLDS * norm(scale), size), noise / size
    refutes = _REFUTES if noise > _FINE * size else _REFUTES_IF_FINE

    def ratios(error: Array) -> tuple[float, float]:
        excess = _excess(error, runs, truth, scale, unit)
        return excess, float(np.abs(error / scale).max()) / _ELEMENT_ROOM

    excess, peak = ratios(error)
    if max(excess, peak) > _HOLDS:
        reach = np.max([np.abs(x) for x in (*runs, *samples(LOUD_GAIN))], 0)
        # A jump in an ordinary run inflates the deviations, but not the medians.
        medians = 3 * np.median(np.abs(runs), 0)
        calm = np.minimum(scale, np.maximum(medians, np.median(medians)))
        jumped = (reach > 3 * LOUD_GAIN * calm) & (np.abs(error) <= 1.5 * reach)
        jumped &= np.abs(error) > _HOLDS * scale
        error = np.where(jumped, 0, error)
        excess, peak = ratios(error)
        if max(excess, peak / 1.5) > refutes:
            far = np.abs(error / scale)
            wrong = far > min(_HOLDS * _ELEMENT_ROOM, far.max() / 2)
            return Nearness("fail", *figures, wrong=wrong)
        if not max(excess, peak) <= _HOLDS or jumped.sum() > max(_MOST_JUMPS * error.size, 1):
            return Nearness("inconclusive", *figures, reason="beyond rounding")
    if not figures[1] <= _COARSEST_RESOLUTION or not np.isfinite(scale).all():
        return Nearness("inconclusive", *figures, reason="ill-conditioned")
    for axes in _slices(error):
        # The floor must not hide a whole row that is small and has no right digit.
        errors, sizes = _rms(error, axes), _rms(truth, axes)
        lost = (errors > 0.25 * sizes) & (errors > 10 * _rms(deviations, axes)) & (sizes > 0)
        if lost.any() and unit > 1e-12:
            return Nearness("inconclusive", *figures, reason="beyond rounding")
    return Nearness("pass", *figures)
