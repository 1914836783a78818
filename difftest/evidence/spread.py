"""How far rounding moves an array, as noisy runs show it, and whether a result lies that near.

Elements are pooled with others of about their size. So a few runs are enough, no run has to be
kept, and the large values of a mask lend no room to the small ones beside them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ...ir.types import BF16, ElementType
from ...ref.numerics import Array, native, type_of, widest
from ..bounds.interval import is_inexact, unit_roundoff
from ..bounds.pieces import blocks
from .measures import deviations, error_of, relative, sizes_of
from .patterns import Patterns

_FEWEST_IN_A_POOL = 32
_WIDEST_GAP = 8
"""Values that are more than this many binades apart are never pooled."""
_CONSERVATISM = 4
"""The noise stands for the worst honest order of a sum, so it may be this much over `small`."""
_BIAS = 1022
_RESIDUE = 1 / 3


class Fit(NamedTuple):
    """How an array's error compares with the noise.

    Both figures are relative to the array's norm.
    """

    holds: bool
    error: float
    resolution: float
    is_within_noise: bool = False
    """Rounding could have caused the error, though it may be too large to count as evidence."""
    has_pattern: bool = False
    """The error is small enough, but rounding would not have distributed it in this way."""


def small(unit: float, element: ElementType) -> float:
    """Return the largest error that counts as small, which leaves about half the digits right.

    `unit` is the coarsest rounding on the way to an array of this type.
    """
    own = unit_roundoff(element)
    return max(0.8 * math.sqrt(max(min(unit, unit_roundoff(BF16)), own)), 2.5 * own)


def _binades(x: Array) -> Array:
    """Return the exponent fields in f64: 0 for a zero, and 2047 for what is not finite."""
    wide = np.abs(x).astype(np.float64) if np.iscomplexobj(x) else widest(native(x))
    return np.ascontiguousarray(wide).reshape(-1).view(np.int64) >> 52 & 2047


def _pool_tops(reference: Array) -> Array:
    """Return the exponent above each pool's magnitudes."""
    found: Any = sum(
        np.bincount(_binades(reference[at]), minlength=2048) for at in blocks(reference.shape)
    )
    counts = {int(n) - _BIAS: int(found[n]) for n in np.flatnonzero(found) if 0 < n < 2047}
    exponents, tops, held = sorted(counts), [], 0
    for exponent, following in zip(exponents, [*exponents[1:], math.inf], strict=False):
        held += counts[exponent]
        if following - exponent > _WIDEST_GAP or held >= _FEWEST_IN_A_POOL:
            # The last few elements of a range of magnitudes join the pool below them.
            is_tail = held < _FEWEST_IN_A_POOL and tops and exponent - tops[-1] <= 2
            tops[len(tops) - bool(is_tail) :], held = [exponent], 0
    return np.array(tops or [0])


class _Distances(NamedTuple):
    """The distances of each pool's elements, in units of the pool's largest magnitude."""

    squares: Array
    largest: Array


class Spread:
    """The noise of one array, by pools of magnitude.

    Pool 0 has the zeros and the non-finite values.
    """

    @np.errstate(all="ignore")
    def __init__(self, reference: Array, tiny: float = 0, unit: float = 0) -> None:
        """Differences below `tiny` are lost in underflow.

        `unit` is the coarsest rounding on the way to the array. Without it, no pattern is sought.
        """
        self.reference, self.element = reference, type_of(reference)
        self.varies = False
        """Some run gave other integers, or another shape."""
        self._count = 0
        self._runs: list[_Distances] = []
        self._patterns: Patterns | None = None
        if not is_inexact(self.element):
            return
        tops = _pool_tops(reference)
        self._exponents = np.concatenate([tops[:1], tops])
        self._pool_of_binade = np.searchsorted(tops, np.arange(2048) - _BIAS) + 1
        self._pool_of_binade[[0, -1]] = 0
        self._counts = np.zeros(len(tops) + 1)
        for at in blocks(reference.shape):
            self._counts += np.bincount(self._pools(at), minlength=len(tops) + 1)
        self._weights = np.ldexp(1.0, 2 * (self._exponents - tops[-1]))
        tiny = max(tiny, float(self.element.finfo.smallest_subnormal))
        self._tiny = np.minimum(np.ldexp(tiny, -self._exponents), 1e100)
        self._own = self._measured(reference, None, keeps_infinite=False)
        self._size = math.sqrt(self._own.squares @ self._weights)
        self._underflow = math.sqrt(self._counts * self._tiny**2 @ self._weights)
        if unit and reference.size > 1:
            self._patterns = Patterns(reference, math.ldexp(0.5, int(tops[-1])), unit, tiny)

    def _pools(self, at: tuple[slice, ...]) -> Array:
        return self._pool_of_binade[_binades(self.reference[at])]

    def _measured(self, values: Array, centre: Array | None, keeps_infinite: bool) -> _Distances:
        squares, largest = np.zeros((2, len(self._counts)))
        for at in blocks(values.shape):
            pools = self._pools(at)
            apart = sizes_of(values[at]) if centre is None else deviations(values[at], centre[at])
            apart = apart if keeps_infinite else np.where(np.isinf(apart), 0, apart)
            apart = apart * np.ldexp(1.0, -self._exponents)[pools]
            squares += np.bincount(pools, apart * apart, len(squares))
            np.maximum.at(largest, pools, apart)
        return _Distances(np.minimum(squares, 1e250), np.minimum(largest, 1e125))

    @np.errstate(all="ignore")
    def add(self, values: Array, may_overflow: bool = False) -> None:
        """Record a noisy run's result.

        With `may_overflow`, a NaN in it lets its pool have any value.
        """
        self._count += 1
        if values.shape != self.reference.shape:
            self.varies = True
        elif is_inexact(self.element):
            self._runs.append(self._measured(values, self.reference, may_overflow))
            if self._patterns:
                self._patterns.add(values)
        else:
            self.varies |= bool((values != self.reference).any())

    @property
    def noise(self) -> float:
        """The usual relative distance of a noisy run. It is infinite for an array of zeros."""
        if not self._runs:
            return 0.0
        usual = math.sqrt(np.mean([run.squares @ self._weights for run in self._runs]))
        return usual / self._size if self._size else math.inf if usual else 0.0

    @property
    def is_residue(self) -> bool:
        """Whether the whole array could be rounding error."""
        return self.noise >= _RESIDUE

    def grows_into(self, louder: "Spread") -> bool:
        """Say whether the error grows with the noise, as residue does and chaos does not.

        Eight times the noise gives residue 64 times the variance. It flips only about eight times
        as many choices, so an error that comes from flipped choices grows far less.
        """
        # A run that overflowed says nothing of how the error grows.
        usual = [
            np.mean([r.squares @ s._weights for r in s._runs if r.largest.max() < 1e100] or 0)
            for s in (self, louder)
        ]
        return bool(usual[1] >= 25 * usual[0] > 0)

    def _reaches(self) -> Array:
        """Return the most that one element of each pool may be off by."""
        seen = np.max([run.largest for run in self._runs], 0)
        seen = seen * (1.5 + 8 / np.sqrt(np.maximum(self._counts, 1) * len(self._runs)))
        one_ulp = np.maximum(2.01 * unit_roundoff(self.element) * self._own.largest, 2 * self._tiny)
        reaches = np.maximum(seen, one_ulp)
        reaches[0] = reaches[:2].max()
        return reaches

    @np.errstate(all="ignore")
    def far_out(self, actual: Array) -> Array:
        """Return the elements that lie well beyond every run."""
        wrong = np.zeros(actual.shape, bool)
        if self.varies or not self._count or actual.shape != self.reference.shape:
            return wrong
        if not is_inexact(self.element):
            return np.asarray(actual != self.reference)
        reaches = self._reaches()
        reaches = np.where(reaches < 1e100, np.ldexp(reaches, self._exponents), np.inf)
        for at in blocks(actual.shape):
            is_far = deviations(actual[at], self.reference[at]) > reaches[self._pools(at)]
            wrong[at] = is_far.reshape(wrong[at].shape)
        return wrong

    def _multiple(self, norms: Array) -> float:
        """Return the multiple of the noise that is allowed.

        Few elements vary more, and so get more.
        """
        variation = float(norms.std() / norms.mean()) if norms.mean() > 0 else 0
        return 1.5 + 3.5 * max(variation, 0.75 / math.sqrt(max(self.reference.size, 1)))

    @np.errstate(all="ignore")
    def fit(
        self, actual: Array, limit: float, centre: Array | None = None, terms_unit: float = 0
    ) -> Fit:
        """Say whether the array lies within a small multiple of the noise, and within `limit`.

        With `terms_unit`, the array is measured against the size of the terms that would leave this
        much noise when rounded to that unit.
        """
        centre = self.reference if centre is None else centre
        if not is_inexact(self.element) or not self._runs or actual.shape != centre.shape:
            error = error_of(actual, centre)
            return Fit(
                not error,
                error,
                2 * unit_roundoff(self.element) if is_inexact(self.element) else 0.0,
            )
        found, unit = self._measured(actual, centre, True), unit_roundoff(self.element)
        runs, counts = np.array([run.squares for run in self._runs]), np.maximum(self._counts, 1)
        # A few runs may all round alike by chance.
        variances = np.maximum(runs.mean(0), (0.6 * unit) ** 2 * self._own.squares) / counts
        variances = np.maximum(variances, self._tiny**2)
        # Zeros of the reference get the tolerance of its smallest nonzero values.
        largest, variances[0] = self._reaches(), variances[:2].max()
        scaled = 1 / np.maximum(variances, 1e-250)
        usual = math.sqrt(variances * self._counts @ self._weights)
        multiples = [self._multiple(np.sqrt(runs @ w)) for w in (scaled, self._weights)]
        size = max(self._size, self._underflow / unit, usual / terms_unit if terms_unit else 0)
        error = relative(math.sqrt(found.squares @ self._weights), size)
        tolerance = min(relative(multiples[1] * usual, size), limit)
        if not terms_unit and relative(usual, size) > _CONSERVATISM * limit:
            tolerance = 0
        is_within_noise = bool(
            error <= relative(multiples[1] * usual, size)
            and (found.largest <= largest).all()
            and found.squares @ scaled <= multiples[0] ** 2 * self.reference.size
        )
        holds = is_within_noise and error <= tolerance
        error = error if error < 1e50 else max(error_of(actual, centre), 1.0)
        patterns = self._patterns if holds and error and not terms_unit else None
        has_pattern = bool(patterns and patterns.are_in(actual, centre, limit))
        holds, is_within_noise = holds and not has_pattern, is_within_noise and not has_pattern
        resolution = max(tolerance + error * holds, 0) + 2 * unit
        return Fit(holds, error, resolution, is_within_noise, has_pattern)
